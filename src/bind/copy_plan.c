/*
 * copy_plan.c
 *		Makes a plan that scans the bound leaves' indexes in place of the models'.
 *
 * A cached plan is read-only.  Only the nodes on the way to an index scan are
 * copied, and they share their expressions with the original.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "bind.h"

/* Reading so many pages costs about as much as planning a statement. */
#define CHEAP_SCAN_PAGES 32

typedef struct PlanCopy
{
	BoundScan **by_relid;
	Fit fit;
} PlanCopy;

#define COPY_AS(type)                                                                    \
	case T_##type:                                                                       \
		return memcpy(palloc(sizeof(type)), plan, sizeof(type))

static void *
copy_node(const Plan *plan)
{
	switch (nodeTag(plan))
	{
		COPY_AS(Agg);
		COPY_AS(BitmapHeapScan);
		COPY_AS(BitmapIndexScan);
		COPY_AS(Hash);
		COPY_AS(HashJoin);
		COPY_AS(IndexOnlyScan);
		COPY_AS(IndexScan);
		COPY_AS(Limit);
		COPY_AS(LockRows);
		COPY_AS(Material);
		COPY_AS(Memoize);
		COPY_AS(MergeJoin);
		COPY_AS(ModifyTable);
		COPY_AS(NestLoop);
		COPY_AS(Result);
		COPY_AS(Sort);
		default:
			return copyObjectImpl(plan);
	}
}

/* The field with the index that a node scans, or NULL. */
static Oid *
index_of(Plan *plan)
{
	if (IsA(plan, IndexScan))
		return &((IndexScan *) plan)->indexid;
	if (IsA(plan, IndexOnlyScan))
		return &((IndexOnlyScan *) plan)->indexid;
	return IsA(plan, BitmapIndexScan) ? &((BitmapIndexScan *) plan)->indexid : NULL;
}

/* The field with a node's list of children, or NULL. */
static List **
members_of(Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_Append:
			return &((Append *) plan)->appendplans;
		case T_MergeAppend:
			return &((MergeAppend *) plan)->mergeplans;
		case T_BitmapAnd:
			return &((BitmapAnd *) plan)->bitmapplans;
		case T_BitmapOr:
			return &((BitmapOr *) plan)->bitmapplans;
		default:
			return NULL;
	}
}

static Plan **
outer_of(Plan *plan)
{
	return IsA(plan, SubqueryScan) ? &((SubqueryScan *) plan)->subplan : &plan->lefttree;
}

static Plan *
copy_index_scan(Plan *plan, PlanCopy *copy)
{
	const BoundScan *scan = copy->by_relid[((Scan *) plan)->scanrelid];
	Oid index = InvalidOid;
	ListCell *cell;

	if (scan == NULL)
		return plan;
	foreach(cell, scan->binding.index_oids)
	{
		if (lfirst_oid(cell) == *index_of(plan))
			index = scan->indexes[foreach_current_index(cell)];
	}
	if (!OidIsValid(index))
		copy->fit = FIT_WRONG;
	plan = copy_node(plan);
	*index_of(plan) = index;
	return plan;
}

static Plan *copy_tree(Plan *plan, PlanCopy *copy);

static List *
copy_trees(List *plans, PlanCopy *copy)
{
	List *copies = NIL;
	ListCell *cell;

	foreach(cell, plans)
		copies = lappend(copies, copy_tree(lfirst(cell), copy));
	return copies;
}

static void
judge_node(const Plan *plan, PlanCopy *copy)
{
	/* Another extension's node may have the model in its private data. */
	if (IsA(plan, CustomScan))
		copy->fit = FIT_WRONG;
	else if (IsA(plan, SeqScan))
	{
		const BoundScan *scan = copy->by_relid[((const Scan *) plan)->scanrelid];

		/* The model may be tiny, or all one tenant's, and this leaf not. */
		if (scan && scan->leaf != scan->binding.model && scan->pages > CHEAP_SCAN_PAGES)
			copy->fit = Max(copy->fit, FIT_POOR);
	}
}

static Plan *
copy_tree(Plan *plan, PlanCopy *copy)
{
	Plan *outer;
	Plan *inner;
	List **members;

	if (plan == NULL || is_binding(plan))
		return NULL;
	if (index_of(plan))
		return copy_index_scan(plan, copy);
	check_stack_depth();
	judge_node(plan, copy);
	outer = copy_tree(*outer_of(plan), copy);
	inner = copy_tree(plan->righttree, copy);
	members = members_of(plan);
	if (outer == *outer_of(plan) && inner == plan->righttree && members == NULL)
		return plan;

	plan = copy_node(plan);
	*outer_of(plan) = outer;
	plan->righttree = inner;
	if (members)
		*members_of(plan) = copy_trees(*members, copy);
	return plan;
}

/*
 * Gives the statement, which is the caller's own, its copies of the plan trees, without
 * the bindings.  "by_relid" is NULL at the range table indexes of other tables.
 */
Fit
copy_plan_for_leaves(PlannedStmt *statement, BoundScan **by_relid)
{
	PlanCopy copy = {by_relid, FIT_GOOD};

	statement->planTree = copy_tree(statement->planTree, &copy);
	statement->subplans = copy_trees(statement->subplans, &copy);
	return copy.fit;
}
