/*
 * rewrite.c
 *		Gives a statement a later snapshot if a leaf was rewritten while it waited.
 *
 * In READ COMMITTED, core locks a statement's leaves and then takes its snapshot.  We
 * lock later, and to a snapshot from before a TRUNCATE or a rewrite the leaf would seem
 * empty.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "bind.h"
#include "common/snapshot.h"

/* Did another transaction commit this after the snapshot was taken? */
bool
is_after_snapshot(TransactionId committed, Snapshot snapshot)
{
	return snapshot && IsMVCCSnapshot(snapshot) &&
		   XidInMVCCSnapshot(committed, snapshot) &&
		   !TransactionIdIsCurrentTransactionId(committed);
}

/* The table's file as the snapshot sees it, or InvalidOid. */
static Oid
file_as_of(Snapshot snapshot, Oid table)
{
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	Oid file = InvalidOid;

	ScanKeyInit(&key, Anum_pg_class_oid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	scan = systable_beginscan(catalog, ClassOidIndexId, true, snapshot, 1, &key);
	if ((tuple = systable_getnext(scan)) != NULL)
		file = ((Form_pg_class) GETSTRUCT(tuple))->relfilenode;
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return file;
}

static bool
was_rewritten(Snapshot snapshot, Oid table)
{
	HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(table));

	return HeapTupleIsValid(tuple) &&
		   is_after_snapshot(HeapTupleHeaderGetXmin(tuple->t_data), snapshot) &&
		   file_as_of(snapshot, table) != ((Form_pg_class) GETSTRUCT(tuple))->relfilenode;
}

/*
 * Returns true if it replaced the snapshot.  The query has its final plan, which was
 * made from "original".  A snapshot that is registered twice is also an outer query's,
 * and must stay, as it does in core.
 */
bool
catch_up_with_rewrites(QueryDesc *query, const PlannedStmt *original)
{
	ListCell *cell;

	if (query->snapshot == NULL || IsolationUsesXactSnapshot() || IsInParallelMode() ||
		(query->snapshot->regd_count > 1 && !is_execute_command(original)))
		return false;
	foreach(cell, query->plannedstmt->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION && entry->relkind == RELKIND_RELATION &&
			was_rewritten(query->snapshot, entry->relid))
		{
			replace_snapshot(query);
			return true;
		}
	}
	return false;
}
