/*
 * snapshot.c
 *		Stops a snapshot that is older than a move from reading the moved table.
 *
 * Catalogs are read as of now, so such a reader would prune by the new rule, or scan new
 * leaves, and silently find nothing.  A move therefore marks each table that it changes:
 * it rewrites the table's pg_attribute row for the system column xmin, which nothing else
 * has reason to touch.  A query whose snapshot does not see that version gets a
 * serialization failure.  The mark needs no shared memory, and reaches standbys.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/parallel.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "commands/tablecmds.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "common/snapshot.h"
#include "move.h"

PG_FUNCTION_INFO_V1(prefixroute_mark_moved);

#define MARKED_COLUMN Int16GetDatum(MinTransactionIdAttributeNumber)

/* Some tables that have never been marked.  Every statement asks about its tables. */
static Oid unmarked[64];

static void
columns_changed(Datum arg, int cache_id, uint32 hash)
{
	memset(unmarked, 0, sizeof(unmarked));
}

void
move_marks_init(void)
{
	CacheRegisterSyscacheCallback(ATTNUM, columns_changed, (Datum) 0);
}

/*
 * Also discards every session's plans for the table.  The caller has stopped its reads.
 */
void
mark_moved(Oid table)
{
	Relation catalog = table_open(AttributeRelationId, RowExclusiveLock);
	HeapTuple tuple = SearchSysCacheCopy2(ATTNUM, ObjectIdGetDatum(table), MARKED_COLUMN);

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for a system column of relation %u", table);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	table_close(catalog, RowExclusiveLock);
	CommandCounterIncrement();
}

/* _mark_moved(tbl regclass) marks a table and all its partitions. */
Datum
prefixroute_mark_moved(PG_FUNCTION_ARGS)
{
	Relation table;
	ListCell *cell;

	PreventCommandIfReadOnly("a move of rows");
	table = open_owned_table(PG_GETARG_OID(0), AccessExclusiveLock);
	if (table->rd_rel->relkind != RELKIND_PARTITIONED_TABLE ||
		RELATION_IS_OTHER_TEMP(table))
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not a partitioned table that this session can use",
					   RelationGetRelationName(table)));
	CheckTableNotInUse(table, "move rows of");
	foreach(cell, find_all_inheritors(RelationGetRelid(table), AccessExclusiveLock, NULL))
		mark_moved(lfirst_oid(cell));
	table_close(table, NoLock);
	PG_RETURN_VOID();
}

static bool
sees_version(Snapshot snapshot, Oid table, ItemPointer version)
{
	Relation catalog = table_open(AttributeRelationId, AccessShareLock);
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple tuple;
	bool sees;

	ScanKeyInit(&keys[0], Anum_pg_attribute_attrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	ScanKeyInit(&keys[1], Anum_pg_attribute_attnum, BTEqualStrategyNumber, F_INT2EQ,
				MARKED_COLUMN);
	scan = systable_beginscan(catalog, AttributeRelidNumIndexId, true, snapshot, 2, keys);
	tuple = systable_getnext(scan);
	sees = HeapTupleIsValid(tuple) && ItemPointerEquals(&tuple->t_self, version);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return sees;
}

/* Finds the version of the table's mark if it has one, and it may be too new. */
static bool
recent_move(Snapshot snapshot, Oid table, ItemPointer version)
{
	HeapTuple tuple = SearchSysCache2(ATTNUM, ObjectIdGetDatum(table), MARKED_COLUMN);
	bool recent = false;

	if (!HeapTupleIsValid(tuple))
		return false;
	if (tuple->t_data->t_infomask & HEAP_UPDATED)
		recent =
			!TransactionIdPrecedes(HeapTupleHeaderGetXmin(tuple->t_data), snapshot->xmin);
	else
		unmarked[table % lengthof(unmarked)] = table;
	*version = tuple->t_self;
	ReleaseSysCache(tuple);
	return recent;
}

static bool
misses_move(Snapshot snapshot, Oid table)
{
	ItemPointerData version;

	if (unmarked[table % lengthof(unmarked)] == table)
		return false;

	/* VACUUM FULL of the catalog could move the row between the steps, so ask twice. */
	for (int i = 0; i < 2; i++)
	{
		if (!recent_move(snapshot, table, &version) ||
			sees_version(snapshot, table, &version))
			return false;
	}
	return true;
}

static void
refuse_old_snapshot(Oid table)
{
	ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg("could not serialize access due to rows of \"%s\" being moved",
				   get_rel_name(table)),
			errdetail("The rows changed partitions after this snapshot was taken."),
			errhint("The transaction might succeed if retried."));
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

		/* A leaf that is reached through its table needs no check of its own. */
		if (entry->rtekind != RTE_RELATION || entry->relid < FirstNormalObjectId ||
			!(entry->relkind == RELKIND_PARTITIONED_TABLE || is_named_in_query(entry)) ||
			!misses_move(query->snapshot, entry->relid))
			continue;
		if (IsolationUsesXactSnapshot() || !is_execute_command(query->plannedstmt))
			refuse_old_snapshot(entry->relid);
		replace_snapshot(query);
		return;
	}
}

/*
 * COPY TO reads a table past the executor, under a snapshot from before it waited for the
 * lock.  Returns true if the caller must pop a later one.
 */
bool
push_snapshot_for_copy(const CopyStmt *copy)
{
	Oid table;

	if (copy->is_from || copy->relation == NULL || !ActiveSnapshotSet())
		return false;
	table = RangeVarGetRelid(copy->relation, AccessShareLock, true);
	if (table < FirstNormalObjectId || !misses_move(GetActiveSnapshot(), table))
		return false;
	if (IsolationUsesXactSnapshot())
		refuse_old_snapshot(table);
	PushActiveSnapshot(GetTransactionSnapshot());
	return true;
}
