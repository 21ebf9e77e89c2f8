/*
 * send.c
 *		Has postgres_fdw run a statement of ours for rows of one foreign partition.
 *
 * postgres_fdw runs whatever SQL a plan holds, on its own connection and in its own
 * transaction.  We make up as much of a plan as its callbacks read.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "nodes/makefuncs.h"

#include "common/compat.h"
#include "send.h"

/* The parent's entry in the range table says whose user mapping applies. */
static ResultRelInfo *
make_target(const Destination *to)
{
	ResultRelInfo *target = makeNode(ResultRelInfo);

	target->ri_RelationDesc = to->leaf;
	target->ri_RootResultRelInfo = to->modify->rootResultRelInfo;
	target->ri_RangeTableIndex = to->modify->rootResultRelInfo->ri_RangeTableIndex;
	return target;
}

/* Returns what the wrapper's ExecForeignInsert and the like take. */
ResultRelInfo *
send_prepare(const Destination *to, const RowStatement *statement)
{
	ResultRelInfo *target = make_target(to);
	ModifyTableState modify = *to->modify;
	Plan source_plan = {.targetlist = list_make1(makeTargetEntry(NULL, 1, "ctid", true))};
	PlanState source = {.plan = &source_plan};

	modify.operation = statement->type;
	outerPlanState(&modify) = &source;

	/* In the order of postgres_fdw's FdwModifyPrivateIndex. */
	to->fdw->BeginForeignModify(
		&modify, target,
		list_make5(makeString(statement->sql), statement->parameters,
				   makeInteger(statement->values_end),
				   makeBoolean(statement->returned != NIL), statement->returned),
		0, 0);
	return target;
}

static List *
values_of(TupleTableSlot *row, TupleDesc columns, List *numbers)
{
	List *values = NIL;
	ListCell *cell;

	foreach(cell, numbers)
	{
		Form_pg_attribute column = TupleDescAttr(columns, lfirst_int(cell) - 1);
		Const *value = makeNullConst(column->atttypid, -1, InvalidOid);

		value->constvalue = slot_getattr(row, lfirst_int(cell), &value->constisnull);
		if (!column->attgenerated)
			values = lappend(values, value);
	}
	return values;
}

/*
 * Runs the statement for one row, without the two round trips that prepare and
 * deallocate it.  Returns the row, as the shard has returned it, or NULL if the shard
 * did nothing.
 */
TupleTableSlot *
send_once(const Destination *to, const RowStatement *statement, TupleTableSlot *row)
{
	EState *estate = to->modify->ps.state;
	ForeignScan *plan = makeNode(ForeignScan);
	ForeignScanState *node = makeNode(ForeignScanState);
	ProjectionInfo *returning = makeNode(ProjectionInfo);
	TupleTableSlot *stored;

	node->resultRelInfo = make_target(to);
	node->ss.ps.plan = &plan->scan.plan;
	node->ss.ps.state = estate;
	node->ss.ps.ps_ExprContext = CreateExprContext(estate);
	node->ss.ss_currentRelation = to->leaf;
	node->ss.ss_ScanTupleSlot =
		ExecInitExtraTupleSlot(estate, RelationGetDescr(to->leaf), &TTSOpsHeapTuple);

	/* Without a RETURNING list, postgres_fdw would not tell us of the row. */
	returning->pi_exprContext = node->ss.ps.ps_ExprContext;
	node->resultRelInfo->ri_projectReturning = returning;

	plan->operation = statement->type;
	plan->scan.scanrelid = node->resultRelInfo->ri_RangeTableIndex;
	plan->fdw_exprs = values_of(row, RelationGetDescr(to->leaf), statement->parameters);
	set_scan_user(plan, write_user(node->resultRelInfo, estate));

	/* In the order of postgres_fdw's FdwDirectModifyPrivateIndex. */
	plan->fdw_private =
		list_make4(makeString(statement->sql), makeBoolean(statement->returned != NIL),
				   statement->returned, makeBoolean(false));
	to->fdw->BeginDirectModify(node, 0);
	stored = to->fdw->IterateDirectModify(node);
	if (!TupIsNull(stored) && statement->returned != NIL)
		ExecForceStoreHeapTuple(ExecCopySlotHeapTuple(stored), row, true);
	to->fdw->EndDirectModify(node);
	return TupIsNull(stored) ? NULL : row;
}

/* Runs a query on a leaf's shard, in the transaction that "user" has there. */
bool
send_finds_row(Oid leaf, Oid user, char *query)
{
	EState *estate = CreateExecutorState();
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	RangeTblEntry *entry = makeNode(RangeTblEntry);
	ForeignScan *plan = makeNode(ForeignScan);
	PlanState *node;
	TupleTableSlot *row;
	bool found;

	entry->rtekind = RTE_RELATION;
	entry->relid = leaf;
	set_entry_user(entry, user);
	estate->es_range_table = list_make1(entry);
	estate->es_range_table_size = 1;

	plan->operation = CMD_SELECT;
	plan->fs_server = GetForeignServerIdByRelId(leaf);
	plan->fs_relids = bms_make_singleton(1);
	set_scan_user(plan, user);

	/* In the order of postgres_fdw's FdwScanPrivateIndex. */
	plan->fdw_private = list_make3(makeString(query), NIL, makeInteger(1));
	node = ExecInitNode(&plan->scan.plan, estate, 0);
	row = ExecProcNode(node);
	found = !TupIsNull(row);
	ExecEndNode(node);
	ExecResetTupleTable(estate->es_tupleTable, false);
	MemoryContextSwitchTo(caller);
	FreeExecutorState(estate);
	return found;
}
