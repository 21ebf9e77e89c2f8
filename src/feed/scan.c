/*
 * scan.c
 *		Index scans of a feed's tables.
 *
 * With no planner involved, a page's cost cannot depend on statistics.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/tableam.h"
#include "catalog/pg_am.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "feed.h"

/* A finished B-tree of all rows, on columns, with nothing for the executor to check. */
bool
is_plain_index(Relation index)
{
	return index->rd_rel->relam == BTREE_AM_OID && index->rd_index->indisvalid &&
		   index->rd_index->indimmediate && !index->rd_index->indisexclusion &&
		   heap_attisnull(index->rd_indextuple, Anum_pg_index_indexprs, NULL) &&
		   heap_attisnull(index->rd_indextuple, Anum_pg_index_indpred, NULL);
}

static bool
is_plain_index_on(Relation index, const int *columns, int count)
{
	if (!is_plain_index(index) || IndexRelationGetNumberOfKeyAttributes(index) != count)
		return false;
	for (int i = 0; i < count; i++)
		if (index->rd_index->indkey.values[i] != columns[i] + 1 ||
			index->rd_indoption[i] != 0)
			return false;
	return true;
}

/* second_column is -1 for an index on one column. */
Relation
open_index(Relation table, int first_column, int second_column)
{
	int columns[] = {first_column, second_column};
	ListCell *cell;

	foreach(cell, RelationGetIndexList(table))
	{
		Relation index = index_open(lfirst_oid(cell), AccessShareLock);

		if (is_plain_index_on(index, columns, second_column < 0 ? 1 : 2))
			return index;
		index_close(index, AccessShareLock);
	}
	feed_was_altered(table, "One of its indexes is missing.");
}

FeedScan
scan_begin(Relation table, Relation index, Snapshot snapshot, int keys)
{
	return (FeedScan){begin_index_scan(table, index, snapshot, keys),
					  table_slot_create(table, NULL)};
}

static void
make_key(ScanKey key, Relation index, AttrNumber column, StrategyNumber strategy,
		 uint64 value)
{
	Oid type = index->rd_opcintype[column - 1];
	Oid comparison =
		get_opfamily_member(index->rd_opfamily[column - 1], type, type, (int16) strategy);

	ScanKeyInit(key, column, strategy, get_opcode(comparison), UInt64GetDatum(value));
}

/*
 * Starts, or starts over, with the rows whose first column compares so with
 * "first", and, if the scan has two keys, whose second is greater than "after".
 */
void
scan_seek(FeedScan *scan, StrategyNumber strategy, uint64 first, int64 after)
{
	Relation index = scan->index->indexRelation;
	int count = scan->index->numberOfKeys;
	ScanKeyData keys[2];

	make_key(&keys[0], index, 1, strategy, first);
	if (count == 2)
		make_key(&keys[1], index, 2, BTGreaterStrategyNumber, after);
	index_rescan(scan->index, keys, count, NULL, 0);
}

bool
scan_next(FeedScan *scan, ScanDirection direction)
{
	CHECK_FOR_INTERRUPTS();
	return index_getnext_slot(scan->index, direction, scan->row);
}

void
scan_end(FeedScan *scan)
{
	ExecDropSingleTupleTableSlot(scan->row);
	index_endscan(scan->index);
}
