/*
 * snapshot.c
 *		Stops a snapshot that is older than a move from reading the moved table.
 *
 * Catalogs are read as of now, so such a reader would prune by the new rule, or
 * scan new leaves, and silently find nothing.  Every move therefore rewrites the
 * table's row in pg_partitioned_table, which nothing else does to a hash table.
 * A query whose snapshot does not see that version gets a serialization
 * failure.  The mark needs no shared memory, and reaches standbys.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/parallel.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_partitioned_table.h"
#include "nodes/pathnodes.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "move.h"

PG_FUNCTION_INFO_V1(prefixroute_mark_moved);

/* _mark_moved(tbl regclass) also discards every session's plans for the table. */
Datum
prefixroute_mark_moved(PG_FUNCTION_ARGS)
{
	Relation table = open_table_to_change(PG_GETARG_OID(0), AccessExclusiveLock);
	Relation catalog = table_open(PartitionedRelationId, RowExclusiveLock);
	HeapTuple tuple = SearchSysCacheCopy1(PARTRELID, PG_GETARG_DATUM(0));
	ListCell *cell;

	if (!HeapTupleIsValid(tuple))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not partitioned", RelationGetRelationName(table)));
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	foreach(cell, find_all_inheritors(RelationGetRelid(table), NoLock, NULL))
		CacheInvalidateRelcacheByRelid(lfirst_oid(cell));
	table_close(catalog, RowExclusiveLock);
	table_close(table, NoLock);
	PG_RETURN_VOID();
}

static bool
sees_version(Snapshot snapshot, Oid table, ItemPointer version)
{
	Relation catalog = table_open(PartitionedRelationId, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	bool sees;

	ScanKeyInit(&key, Anum_pg_partitioned_table_partrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	scan = systable_beginscan(catalog, PartitionedRelidIndexId, true, snapshot, 1, &key);
	tuple = systable_getnext(scan);
	sees = HeapTupleIsValid(tuple) && ItemPointerEquals(&tuple->t_self, version);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return sees;
}

/* Finds the version of the table's row if a move made it, and it may be too new. */
static bool
recent_move(Snapshot snapshot, Oid table, ItemPointer version)
{
	HeapTuple tuple = SearchSysCache1(PARTRELID, ObjectIdGetDatum(table));
	bool recent;

	if (!HeapTupleIsValid(tuple))
		return false;
	recent =
		(tuple->t_data->t_infomask & HEAP_UPDATED) &&
		((Form_pg_partitioned_table) GETSTRUCT(tuple))->partstrat ==
			PARTITION_STRATEGY_HASH &&
		!TransactionIdPrecedes(HeapTupleHeaderGetXmin(tuple->t_data), snapshot->xmin);
	*version = tuple->t_self;
	ReleaseSysCache(tuple);
	return recent;
}

static void
check_table(Snapshot snapshot, Oid table)
{
	ItemPointerData version;

	/* VACUUM FULL of the catalog could move the row between the steps, so ask twice. */
	for (int i = 0; i < 2; i++)
	{
		if (!recent_move(snapshot, table, &version) ||
			sees_version(snapshot, table, &version))
			return;
	}
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("could not serialize access due to rows of \"%s\" being moved",
				   get_rel_name(table)),
			errdetail("The rows changed partitions after this snapshot was taken."),
			errhint("The transaction might succeed if retried."));
}

/* Checks the ancestors of partitions that the query names itself. */
static void
check_named_partitions(QueryDesc *query)
{
	Bitmapset *children = NULL;
	ListCell *cell;
	ListCell *ancestor;

	foreach(cell, query->plannedstmt->appendRelations)
	{
		AppendRelInfo *link = lfirst(cell);

		if (OidIsValid(link->parent_reloid))
			children = bms_add_member(children, (int) link->child_relid);
	}
	foreach(cell, query->plannedstmt->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind != RTE_RELATION ||
			bms_is_member(foreach_current_index(cell) + 1, children) ||
			!get_rel_relispartition(entry->relid))
			continue;
		foreach(ancestor, get_partition_ancestors(entry->relid))
			check_table(query->snapshot, lfirst_oid(ancestor));
	}
	bms_free(children);
}

void
check_snapshot_sees_moves(QueryDesc *query)
{
	ListCell *cell;

	if (query->snapshot == NULL || !IsMVCCSnapshot(query->snapshot) || IsParallelWorker())
		return;
	foreach(cell, query->plannedstmt->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->relkind == RELKIND_PARTITIONED_TABLE && entry->rtekind == RTE_RELATION)
			check_table(query->snapshot, entry->relid);
	}

	/* Otherwise a statement takes its snapshot after it has looked up and locked them. */
	if (IsolationUsesXactSnapshot())
		check_named_partitions(query);
}
