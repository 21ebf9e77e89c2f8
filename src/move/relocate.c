/*
 * relocate.c
 *		Moves single rows to where a changed rule puts them.
 *
 * DELETE and INSERT would fire cascades, and UPDATE would fire triggers, so this
 * uses core's tuple routing and the table's storage directly.  The values do
 * not change, so every constraint of the partitioned table still holds.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "catalog/pg_type.h"
#include "executor/execPartition.h"
#include "executor/executor.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "move.h"

PG_FUNCTION_INFO_V1(prefixroute_relocate);

#define BATCH_ROWS 1000

typedef struct Relocation
{
	Relation table;
	EState *estate;
	ModifyTableState *modify;
	PartitionTupleRouting *routing;
	TupleTableSlot *row; /* in the table's column order */
	int64 moved;

	/* The leaf being read. */
	Relation leaf;
	AttrMap *leaf_columns;
	TupleTableSlot *leaf_row;
} Relocation;

static Relocation
begin_relocation(Oid table)
{
	Relocation state = {.table = table_open(table, AccessExclusiveLock),
						.estate = CreateExecutorState(),
						.modify = makeNode(ModifyTableState)};
	ResultRelInfo *root = makeNode(ResultRelInfo);

	if (state.table->rd_rel->relkind != RELKIND_PARTITIONED_TABLE)
		elog(ERROR, "\"%s\" is not partitioned", RelationGetRelationName(state.table));
	InitResultRelInfo(root, state.table, 0, NULL, 0);
	state.estate->es_snapshot = RegisterSnapshot(GetLatestSnapshot());
	state.estate->es_output_cid = GetCurrentCommandId(true);
	state.modify->ps.state = state.estate;
	state.modify->operation = CMD_INSERT;
	state.modify->mt_nrels = 1;
	state.modify->resultRelInfo = root;
	state.modify->rootResultRelInfo = root;
	state.routing = ExecSetupPartitionTupleRouting(state.estate, state.table);
	state.row = ExecInitExtraTupleSlot(state.estate, RelationGetDescr(state.table),
									   &TTSOpsVirtual);
	return state;
}

static void
close_leaf(Relocation *state)
{
	if (state->leaf == NULL)
		return;
	ExecDropSingleTupleTableSlot(state->leaf_row);
	free_attrmap(state->leaf_columns);
	table_close(state->leaf, NoLock);
}

static void
open_leaf(Relocation *state, Oid leaf)
{
	close_leaf(state);
	state->leaf = table_open(leaf, RowExclusiveLock);
	if (state->leaf->rd_rel->relkind != RELKIND_RELATION)
		elog(ERROR, "\"%s\" is not a leaf", RelationGetRelationName(state->leaf));
	CheckCmdReplicaIdentity(state->leaf, CMD_DELETE);
	state->leaf_columns = map_columns(state->leaf, state->table);
	state->leaf_row = table_slot_create(state->leaf, NULL);
}

/* Index expressions run as the owner, as they do for VACUUM and REINDEX. */
static void
index_row(Relocation *state, ResultRelInfo *target, TupleTableSlot *row)
{
	int level = NewGUCNestLevel();
	int security;
	Oid user;

	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(target->ri_RelationDesc->rd_rel->relowner,
						   security | SECURITY_RESTRICTED_OPERATION);
	list_free(insert_index_tuples(target, row, state->estate));
	AtEOXact_GUC(false, level);
	SetUserIdAndSecContext(user, security);
}

static void
relocate_row(Relocation *state, ItemPointer tid)
{
	EState *estate = state->estate;
	TupleTableSlot *row = state->row;
	ResultRelInfo *target;
	TupleConversionMap *map;

	if (!table_tuple_fetch_row_version(state->leaf, tid, estate->es_snapshot,
									   state->leaf_row))
		elog(ERROR, "a row of \"%s\" vanished under an exclusive lock",
			 RelationGetRelationName(state->leaf));
	execute_attr_map_slot(state->leaf_columns, state->leaf_row, row);
	target = ExecFindPartition(state->modify, state->modify->resultRelInfo,
							   state->routing, row, estate);
	if (target->ri_RelationDesc == state->leaf)
		return;
	map = root_to_leaf_map(target, estate);
	if (map)
		row = execute_attr_map_slot(map->attrMap, row, target->ri_PartitionTupleSlot);

	/*
	 * A subscriber must see the delete first, or it would hold the key twice.
	 * Toasted values can still be read after this command has deleted them.
	 */
	simple_table_tuple_delete(state->leaf, tid, estate->es_snapshot);
	table_tuple_insert(target->ri_RelationDesc, row, estate->es_output_cid, 0, NULL);
	if (target->ri_NumIndices > 0)
		index_row(state, target, row);
	state->moved++;
}

/*
 * _relocate(tbl regclass, cursor refcursor) returns bigint
 *
 * The cursor gives the (tableoid, ctid) of the rows that may have to move.  It
 * was opened before the rule changed, so it looks where they were.
 */
Datum
prefixroute_relocate(PG_FUNCTION_ARGS)
{
	Relocation state;
	Portal cursor;
	int64 seen = 0;

	require_superuser();
	SPI_connect();
	cursor = SPI_cursor_find(text_to_cstring(PG_GETARG_TEXT_PP(1)));
	if (cursor == NULL || cursor->tupDesc == NULL ||
		SPI_gettypeid(cursor->tupDesc, 2) != TIDOID)
		elog(ERROR, "no cursor of row identifiers");

	state = begin_relocation(PG_GETARG_OID(0));
	for (SPI_cursor_fetch(cursor, true, BATCH_ROWS); SPI_processed > 0;
		 SPI_cursor_fetch(cursor, true, BATCH_ROWS))
	{
		SPITupleTable *batch = SPI_tuptable;

		for (uint64 i = 0; i < batch->numvals; i++)
		{
			bool isnull;
			Datum leaf = SPI_getbinval(batch->vals[i], batch->tupdesc, 1, &isnull);
			Datum tid = SPI_getbinval(batch->vals[i], batch->tupdesc, 2, &isnull);
			MemoryContext caller;

			if (state.leaf == NULL ||
				RelationGetRelid(state.leaf) != DatumGetObjectId(leaf))
				open_leaf(&state, DatumGetObjectId(leaf));
			ResetPerTupleExprContext(state.estate);
			caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(state.estate));
			relocate_row(&state, (ItemPointer) DatumGetPointer(tid));
			MemoryContextSwitchTo(caller);
			progress_rows("moving", state.table, ++seen);
		}
		SPI_freetuptable(batch);
	}

	close_leaf(&state);
	ExecResetTupleTable(state.estate->es_tupleTable, false);
	ExecCleanupTupleRouting(state.modify, state.routing);
	UnregisterSnapshot(state.estate->es_snapshot);
	FreeExecutorState(state.estate);
	table_close(state.table, NoLock);
	SPI_cursor_close(cursor);
	SPI_finish();
	PG_RETURN_INT64(state.moved);
}
