/*
 * same_key.c
 *		Spares an UPDATE that leaves the key alone the check of its partition's bound.
 *
 * Core builds that check anew for each statement, which takes a fifteenth of an update
 * of one row.  But the old row met the bound, and a bound leaf's depends on nothing
 * but the key: its table has no level above it.
 */
#include "postgres.h"

#include "catalog/partition.h"
#include "executor/executor.h"
#include "nodes/makefuncs.h"

#include "bind.h"

static bool
may_change_key(ModifyTableState *update)
{
	ResultRelInfo *table = update->rootResultRelInfo;
	const TriggerDesc *triggers = update->resultRelInfo->ri_TrigDesc;

	return table == update->resultRelInfo ||
		   (triggers && triggers->trig_update_before_row) ||
		   has_partition_attrs(table->ri_RelationDesc,
							   ExecGetUpdatedCols(table, update->ps.state), NULL);
}

/* For a started query.  "by_relid" is NULL at the range table indexes of other tables. */
void
skip_bound_check_for_same_key(QueryDesc *query, BoundScan **by_relid)
{
	ModifyTableState *update = (ModifyTableState *) query->planstate;
	MemoryContext caller;

	if (!IsA(update, ModifyTableState) || update->operation != CMD_UPDATE ||
		by_relid[update->resultRelInfo->ri_RangeTableIndex] == NULL ||
		may_change_key(update))
		return;
	caller = MemoryContextSwitchTo(query->estate->es_query_cxt);
	update->resultRelInfo->ri_PartitionCheckExpr =
		ExecInitExpr((Expr *) makeBoolConst(true, false), NULL);
	MemoryContextSwitchTo(caller);
}
