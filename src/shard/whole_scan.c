/*
 * whole_scan.c
 *		The plan node "Shard Statement": chooses the leaves, and has postgres_fdw run
 *		the SQL on their server.
 *
 * The node's child is a ForeignScan that we make for the occasion, like one for a join
 * that postgres_fdw has planned; or core's own plan, if no one server has the rows.
 * Only that child is initialized, so no other shard needs to be up.
 */
#include "postgres.h"

#include "access/table.h"
#include "executor/executor.h"
#include "foreign/foreign.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"

#include "common/compat.h"
#include "planner/hint.h"
#include "shard.h"
#include "whole.h"

#define DEFAULT_FETCH_SIZE 100 /* postgres_fdw's */

typedef struct WholeScan
{
	CustomScanState base;
	List *values;	   /* ExprStates of custom_exprs; NULL for the SQL's parameters */
	bool chooses_late; /* the leaves depend on another part of the plan */
	int flags;
	List *choices;	  /* for each of custom_ps, its leaves, or NIL for core's plan */
	PlanState *child; /* NULL until chosen */
	bool is_remote;
} WholeScan;

static CustomScan *
plan_of(const WholeScan *scan)
{
	return (CustomScan *) scan->base.ss.ps.plan;
}

static void *
private_of(const WholeScan *scan, WholePrivate which)
{
	return list_nth(plan_of(scan)->custom_private, which);
}

static Datum
value_at(WholeScan *scan, int position, bool *isnull)
{
	return ExecEvalExpr(list_nth(scan->values, position), scan->base.ss.ps.ps_ExprContext,
						isnull);
}

/* The one partition that a predicate allows, or InvalidOid. */
static Oid
selected_partition(WholeScan *scan, Relation table, List *selector)
{
	const Rule *rule =
		&rule_of_support_function(RelationGetPartitionKey(table)->partsupfunc)->rule;
	int upper_at = list_nth_int(selector, SELECTOR_UPPER);
	bool isnull;
	Datum value = value_at(scan, list_nth_int(selector, SELECTOR_VALUE), &isnull);
	Datum upper = isnull || upper_at < 0 ? (Datum) 0 : value_at(scan, upper_at, &isnull);
	Predicate predicate;
	SlotSet set = {0};
	PartitionDesc partitions;
	int found = -1;

	if (isnull)
		return InvalidOid;
	(void) hint_unpack(list_nth_int(selector, SELECTOR_PREDICATE),
					   (Oid) list_nth_int(selector, SELECTOR_COLLATION), &predicate);
	predicate_slots(rule, &predicate, value, upper_at < 0 ? NULL : DatumGetTextPP(upper),
					&set);
	partitions = RelationGetPartitionDesc(table, true);
	for (int i = 0; !set.open && partitions->nparts > 0 && i < set.count; i++)
	{
		PartitionBoundInfo bounds = partitions->boundinfo;
		int index = bounds->indexes[set.slots[i] % bounds->nindexes];

		if (i > 0 && index != found)
			return InvalidOid;
		found = index;
	}
	return found < 0 ? InvalidOid : partitions->oids[found];
}

static Oid
choose_leaf(WholeScan *scan, List *description)
{
	List *leaves = list_nth(description, TABLE_LEAVES);
	List *selectors = list_nth(description, TABLE_SELECTORS);
	Oid leaf = InvalidOid;
	Relation table;
	ListCell *cell;

	if (selectors == NIL)
		return lsecond_oid(leaves);
	table = table_open(linitial_oid(leaves), NoLock);
	foreach(cell, selectors)
	{
		if (!OidIsValid(leaf))
			leaf = selected_partition(scan, table, lfirst(cell));
	}
	table_close(table, NoLock);
	return list_member_oid(leaves, leaf) && remote_name(leaf) ? leaf : InvalidOid;
}

/* A leaf for each table, all on one server; or NIL. */
static List *
choose_leaves(WholeScan *scan)
{
	List *leaves = NIL;
	ListCell *cell;

	foreach(cell, private_of(scan, WHOLE_TABLES))
	{
		Oid leaf = choose_leaf(scan, lfirst(cell));

		if (!OidIsValid(leaf) ||
			(leaves && GetForeignTable(leaf)->serverid !=
						   GetForeignTable(linitial_oid(leaves))->serverid))
			return NIL;
		leaves = lappend_oid(leaves, leaf);
	}
	return leaves;
}

static int
fetch_size(const ForeignTable *leaf)
{
	const char *option = option_value(
		list_concat_copy(leaf->options, GetForeignServer(leaf->serverid)->options),
		"fetch_size");
	int size = DEFAULT_FETCH_SIZE;

	if (option)
		(void) parse_int(option, &size, 0, NULL);
	return size;
}

static int
entry_of_leaf(EState *estate, Oid leaf, Oid user)
{
	for (Index i = 1; i <= estate->es_range_table_size; i++)
	{
		const RangeTblEntry *entry = exec_rt_fetch(i, estate);

		if (entry->rtekind == RTE_RELATION && entry->relid == leaf &&
			entry_is_read_as(entry, user))
			return (int) i;
	}
	elog(ERROR, "partition %u is not in the plan", leaf);
}

/* postgres_fdw would check even the NULLs of an outer join against a column's domain. */
static TargetEntry *
without_domain(TargetEntry *column)
{
	Node *value = (Node *) column->expr;
	int32 typmod = exprTypmod(value);
	Oid type = getBaseTypeAndTypmod(exprType(value), &typmod);

	if (type == exprType(value))
		return column;
	column = flatCopyTargetEntry(column);
	column->expr = (Expr *) makeRelabelType(column->expr, type, typmod,
											exprCollation(value), COERCE_IMPLICIT_CAST);
	return column;
}

static ForeignScan *
make_foreign_scan(WholeScan *scan, List *leaves)
{
	const CustomScan *plan = plan_of(scan);
	const ForeignTable *first = GetForeignTable(linitial_oid(leaves));
	Oid user = (Oid) intVal(private_of(scan, WHOLE_USER));
	ForeignScan *remote = makeNode(ForeignScan);
	List *names = NIL;
	List *numbers = NIL;
	ListCell *cell;

	remote->scan.plan = plan->scan.plan;
	remote->scan.plan.type = T_ForeignScan;
	remote->scan.plan.targetlist = remote->scan.plan.initPlan = NIL;
	foreach(cell, plan->custom_scan_tlist)
	{
		TargetEntry *column = without_domain(lfirst(cell));

		remote->fdw_scan_tlist = lappend(remote->fdw_scan_tlist, column);
		numbers = lappend_int(numbers, column->resno);
		remote->scan.plan.targetlist =
			lappend(remote->scan.plan.targetlist,
					makeTargetEntry((Expr *) makeVarFromTargetEntry(INDEX_VAR, column),
									column->resno, NULL, false));
	}
	foreach(cell, leaves)
	{
		names = lappend(names, remote_name(lfirst_oid(cell)));
		remote->fs_relids =
			bms_add_member(remote->fs_relids,
						   entry_of_leaf(scan->base.ss.ps.state, lfirst_oid(cell), user));
	}
	set_scan_user(remote, user);
	remote->operation = CMD_SELECT;
	remote->fs_server = first->serverid;
	remote->fdw_exprs = list_truncate(list_copy(plan->custom_exprs),
									  intVal(private_of(scan, WHOLE_PARAMETERS)));

	/* In the order of postgres_fdw's FdwScanPrivateIndex. */
	remote->fdw_private =
		list_make3(makeString(finish_sql(strVal(private_of(scan, WHOLE_SQL)), names)),
				   numbers, makeInteger(fetch_size(first)));
	return remote;
}

/* Sets "child", which it makes unless an earlier scan has. */
static void
use_child(WholeScan *scan, List *leaves)
{
	EState *estate = scan->base.ss.ps.state;
	MemoryContext caller;
	ListCell *cell;

	scan->is_remote = leaves != NIL;
	foreach(cell, scan->choices)
	{
		if (equal(lfirst(cell), leaves))
		{
			scan->child = list_nth(scan->base.custom_ps, foreach_current_index(cell));
			return;
		}
	}
	caller = MemoryContextSwitchTo(estate->es_query_cxt);
	scan->child =
		leaves
			? init_scan_with_values(make_foreign_scan(scan, leaves), estate, scan->flags)
			: ExecInitNode(linitial(plan_of(scan)->custom_plans), estate, scan->flags);
	if (!(scan->flags & EXEC_FLAG_EXPLAIN_ONLY))
		(void) reads_watch_plan(scan->child, NULL);
	scan->choices = lappend(scan->choices, list_copy(leaves));
	scan->base.custom_ps = lappend(scan->base.custom_ps, scan->child);
	MemoryContextSwitchTo(caller);
}

static void
choose_child(WholeScan *scan)
{
	MemoryContext caller =
		MemoryContextSwitchTo(scan->base.ss.ps.ps_ExprContext->ecxt_per_tuple_memory);
	List *leaves = choose_leaves(scan);

	MemoryContextSwitchTo(caller);
	use_child(scan, leaves);
}

static void
begin(CustomScanState *node, EState *estate, int flags)
{
	WholeScan *scan = (WholeScan *) node;
	ListCell *cell;

	scan->flags = flags;
	foreach(cell, plan_of(scan)->custom_exprs)
	{
		bool selects =
			foreach_current_index(cell) >= intVal(private_of(scan, WHOLE_PARAMETERS));

		scan->values = lappend(scan->values,
							   selects ? ExecInitExpr(lfirst(cell), &node->ss.ps) : NULL);
		scan->chooses_late |= selects && has_exec_param(lfirst(cell), NULL);
	}
	if (!scan->chooses_late &&
		!(lacks_params(flags) && plan_of(scan)->custom_plans != NIL))
		choose_child(scan);
	else if (flags & EXEC_FLAG_EXPLAIN_ONLY)
		use_child(scan, NIL);
}

static TupleTableSlot *
run(CustomScanState *node)
{
	WholeScan *scan = (WholeScan *) node;
	PlanState *self = &node->ss.ps;
	TupleTableSlot *row;

	ResetExprContext(self->ps_ExprContext);
	if (scan->child == NULL)
		choose_child(scan);
	row = ExecProcNode(scan->child);
	if (TupIsNull(row))
		return NULL;

	/* Core expects slots of the kind that it has given us. */
	if (!scan->is_remote)
		return ExecCopySlot(self->ps_ResultTupleSlot, row);
	self->ps_ExprContext->ecxt_scantuple = ExecCopySlot(node->ss.ss_ScanTupleSlot, row);
	return self->ps_ProjInfo ? ExecProject(self->ps_ProjInfo) : node->ss.ss_ScanTupleSlot;
}

static void
rescan(CustomScanState *node)
{
	WholeScan *scan = (WholeScan *) node;
	ListCell *cell;

	foreach(cell, node->custom_ps)
	{
		PlanState *child = lfirst(cell);

		if (node->ss.ps.chgParam)
			UpdateChangedParamSet(child, node->ss.ps.chgParam);
		if (child->chgParam == NULL)
			ExecReScan(child);
	}
	if (scan->chooses_late)
		scan->child = NULL;
}

static void
end(CustomScanState *node)
{
	ListCell *cell;

	foreach(cell, node->custom_ps)
		ExecEndNode(lfirst(cell));
}

static const CustomExecMethods exec_methods = {
	.CustomName = "Shard Statement",
	.BeginCustomScan = begin,
	.ExecCustomScan = run,
	.EndCustomScan = end,
	.ReScanCustomScan = rescan,
};

static Node *
create_state(CustomScan *plan)
{
	WholeScan *scan = palloc0(sizeof(WholeScan));

	NodeSetTag(scan, T_CustomScanState);
	scan->base.methods = &exec_methods;
	return (Node *) scan;
}

const CustomScanMethods whole_scan_methods = {"Shard Statement", create_state};
