/*
 * start.c
 *		Finds and locks the leaves that a statement uses, as the executor starts.
 *
 * The executor gets a copy of the plan that names those leaves.  If the plan does
 * not fit them, the statement is planned afresh for this one run.
 */
#include "postgres.h"

#include "access/table.h"
#include "executor/executor.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"
#include "utils/partcache.h"
#include "utils/snapmgr.h"

#include "bind.h"
#include "common/snapshot.h"
#include "common/table_cache.h"

/* A leaf of more than so many times the model's size deserves a plan of its own. */
#define MAX_GROWTH 4
#define SMALL_LEAF_PAGES 16

/* One start of a statement.  It lives as long as the executor's state. */
typedef struct Start
{
	QueryDesc *query;
	PlannedStmt *original;
	int flags;
	SelectorInput input;
	const Binding *first;  /* the one that has the query */
	BoundScan **by_relid;  /* of the plan that is to run */
	List *subselects;	   /* of all the bindings of the plan that is to run */
	bool may_be_rewritten; /* some leaf, since the snapshot was taken */
	MemoryContextCallback cleanup;
} Start;

/* The leaf that the binding's values select now, or InvalidOid. */
static Oid
select_leaf(Start *start, const Binding *binding)
{
	Relation table = table_open(binding->table, NoLock);
	FmgrInfo *hash = RelationGetPartitionKey(table)->partsupfunc;

	/* As for the planner, a partition that is being detached is gone. */
	PartitionDesc partitions = RelationGetPartitionDesc(table, true);
	int partition = MANY_PARTITIONS;
	Oid leaf = InvalidOid;

	start->input.rule = &rule_of_support_function(hash)->rule;
	start->input.bounds = partitions->boundinfo;
	if (partitions->nparts > 0)
		partition = selector_run(binding->selector, &start->input);

	/* Where no row can match, any leaf gives the right answer. */
	if (partition != MANY_PARTITIONS)
		leaf = partitions->oids[Max(partition, 0)];
	table_close(table, NoLock);
	return leaf;
}

/* Taking a lock accepts invalidation messages, which may change the choice. */
static const Leaf *
lock_leaf(Start *start, const Binding *binding, LOCKMODE mode)
{
	Oid locked = InvalidOid;
	uint64 generation;

	do
	{
		Oid leaf;

		generation = relation_generation;
		leaf = lacks_params(start->flags) ? binding->model : select_leaf(start, binding);
		if (leaf == locked)
			break;
		if (OidIsValid(locked))
			UnlockRelationOid(locked, mode);
		if (OidIsValid(leaf))
			LockRelationOid(leaf, mode);
		locked = leaf;
	} while (generation != relation_generation);
	return OidIsValid(locked) ? leaf_describe(locked) : NULL;
}

static Fit
bind_scan(Start *start, BoundScan *scan, LOCKMODE mode)
{
	const Binding *binding = &scan->binding;
	const Leaf *leaf = lock_leaf(start, binding, mode);
	ListCell *cell;

	if (!leaf_can_stand_in(leaf, binding))
		return FIT_WRONG;
	scan->leaf = leaf->oid;
	scan->pages = leaf->pages;
	scan->indexes = palloc(list_length(binding->index_oids) * sizeof(Oid));
	foreach(cell, binding->index_definitions)
		scan->indexes[foreach_current_index(cell)] = leaf_index(leaf, lfirst_int(cell));
	start->may_be_rewritten |= is_after_snapshot(leaf->xmin, start->query->snapshot);
	if (binding->subselects != NIL)
		start->subselects = list_concat(start->subselects, binding->subselects);

	/* An index that the model lacks may make for a far better plan. */
	for (int i = 0; i < leaf->nindexes; i++)
	{
		if (!list_member_int(binding->index_definitions, leaf->indexes[i].definition))
			return FIT_POOR;
	}
	return leaf->pages > MAX_GROWTH * (int64) Max(binding->pages, SMALL_LEAF_PAGES)
			   ? FIT_POOR
			   : FIT_GOOD;
}

/* Gives the query a bound copy of the statement, which may run unless it is FIT_WRONG. */
static Fit
bind_statement(Start *start, const PlannedStmt *statement)
{
	PlannedStmt *copy = palloc(sizeof(PlannedStmt));
	BoundScan **by_relid =
		palloc0((list_length(statement->rtable) + 1) * sizeof(BoundScan *));
	Fit fit = FIT_GOOD;
	Fit plan_fit;
	ListCell *cell;

	start->by_relid = by_relid;
	start->subselects = NIL;
	*copy = *statement;
	copy->rtable = list_copy(statement->rtable);
	foreach(cell, copy->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);
		BoundScan *scan;
		Fit scan_fit;

		if (!is_model_entry(entry))
			continue;
		scan = by_relid[foreach_current_index(cell) + 1] = palloc(sizeof(BoundScan));
		scan->binding = binding_read(binding_of(statement, entry));
		if (scan->binding.query)
			start->first = &scan->binding;
		scan_fit = bind_scan(start, scan, entry->rellockmode);
		if (scan_fit == FIT_WRONG)
			return FIT_WRONG;
		fit = Max(fit, scan_fit);

		entry = memcpy(palloc(sizeof(RangeTblEntry)), entry, sizeof(RangeTblEntry));
		entry->relid = scan->leaf;
		binding_number(entry) = 0;
		lfirst(cell) = entry;
	}
	plan_fit = copy_plan_for_leaves(copy, by_relid);
	start->query->plannedstmt = copy;
	return Max(fit, plan_fit);
}

/* A plan that was stored as text has lost its entries' binding numbers. */
static bool
has_binding_with_query(const PlannedStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->subplans)
	{
		if (is_binding(lfirst(cell)) && binding_read(lfirst(cell)).query)
			return true;
	}
	return false;
}

static void
bind_or_plan_afresh(Start *start)
{
	Fit fit = bind_statement(start, start->original);
	const Binding *first = start->first;

	if (first == NULL && has_binding_with_query(start->original))
		elog(ERROR, "plan has lost the numbers of its bindings");
	if (fit == FIT_GOOD || (fit == FIT_POOR && first == NULL))
		return;
	if (first == NULL)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("a partition has changed since this statement was planned"),
				errhint("The transaction might succeed if retried."));

	/* Parameters are constants now.  A stable function's leaf can be its own model. */
	start->may_be_rewritten = true;
	if (bind_statement(start, bind_plan_afresh(start->query, first, start->flags,
											   true)) == FIT_WRONG)
		(void) bind_statement(start,
							  bind_plan_afresh(start->query, first, start->flags, false));
}

static void
restore_plan(void *argument)
{
	Start *start = argument;

	start->query->plannedstmt = start->original;
}

bool
needs_binding(const PlannedStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->subplans)
	{
		if (is_binding(lfirst(cell)))
			return true;
	}
	return false;
}

/* Binds the query's plan, and passes it on to the executor. */
void
bind_and_start(QueryDesc *query, int flags, ExecutorStart_hook_type next)
{
	MemoryContext memory = AllocSetContextCreate(
		CurrentMemoryContext, "prefixroute bound plan", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(memory);
	Start *start = palloc(sizeof(Start));

	*start = (Start){.query = query,
					 .original = query->plannedstmt,
					 .flags = flags,
					 .input = {.params = query->params},
					 .cleanup = {.func = restore_plan, .arg = start}};
	do
	{
		bool pushed = push_replaced_snapshot(query);

		bind_or_plan_afresh(start);
		if (pushed)
			PopActiveSnapshot();
	} while (start->may_be_rewritten && catch_up_with_rewrites(query, start->original));
	if (start->input.expressions)
		FreeExprContext(start->input.expressions, true);
	MemoryContextSwitchTo(caller);

	next(query, flags);
	skip_bound_check_for_same_key(query, start->by_relid);
	if (start->subselects != NIL && !(flags & EXEC_FLAG_EXPLAIN_ONLY))
	{
		bool pushed = push_replaced_snapshot(query);

		subselects_run(query, start->subselects);
		if (pushed)
			PopActiveSnapshot();
	}

	/* The caller's memory can outlive many runs, as in an SQL function. */
	MemoryContextSetParent(memory, query->estate->es_query_cxt);
	MemoryContextRegisterResetCallback(memory, &start->cleanup);
}
