/*
 * store.c
 *		Gives an event its position and puts it into the feed.
 *
 * This works below the executor, so the writer needs no privilege on the feed.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/transam.h"
#include "access/xact.h"
#include "catalog/pg_sequence.h"
#include "commands/sequence.h"
#include "common/string.h"
#include "executor/executor.h"
#include "mb/pg_wchar.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/partcache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"
#include "utils/xid8.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "feed.h"

PG_FUNCTION_INFO_V1(prefixroute_partition_id);

/* XXH3-128 of the text's UTF-8 bytes, in hexadecimal. */
text *
partition_id(Slice prefix)
{
	text *id = palloc(VARHDRSZ + PARTITION_ID_CHARS);
	XXH128_canonical_t digest;

	if (GetDatabaseEncoding() != PG_UTF8 && GetDatabaseEncoding() != PG_SQL_ASCII &&
		!pg_is_ascii(pnstrdup(prefix.data, prefix.len)))
	{
		/* The conversion is looked for on the search path. */
		int level = pin_settings();
		char *utf8 = pg_server_to_any(prefix.data, (int) prefix.len, PG_UTF8);

		if (utf8 != prefix.data)
			prefix = (Slice){utf8, strlen(utf8)};
		AtEOXact_GUC(true, level);
	}
	XXH128_canonicalFromHash(&digest, XXH3_128bits(prefix.data, prefix.len));
	hex_encode((const char *) digest.digest, sizeof(digest.digest), VARDATA(id));
	SET_VARSIZE(id, VARHDRSZ + PARTITION_ID_CHARS);
	return id;
}

Datum
prefixroute_partition_id(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(partition_id(text_slice(PG_GETARG_TEXT_PP(0))));
}

static Oid
leaf_for(Relation feed, const Event *event)
{
	PartitionKey key = RelationGetPartitionKey(feed);
	PartitionDesc partitions = RelationGetPartitionDesc(feed, true);
	Datum leader = event->values[key->partattrs[0] - 1];
	int part = -1;
	bool is_equal;

	if (partitions->nparts > 0 && !event->nulls[key->partattrs[0] - 1])
		part = partitions->boundinfo
				   ->indexes[1 + partition_range_datum_bsearch(
									 key->partsupfunc, key->partcollation,
									 partitions->boundinfo, 1, &leader, &is_equal)];
	if (part < 0)
		feed_was_altered(feed, "One of its partitions is missing.");
	return partitions->oids[part];
}

/* Positions that sessions cache, or that come round again, would be out of order. */
static int64
next_position(Relation feed, Oid sequence)
{
	HeapTuple tuple = SearchSysCache1(SEQRELID, ObjectIdGetDatum(sequence));
	bool ascends = false;

	if (HeapTupleIsValid(tuple))
	{
		Form_pg_sequence options = (Form_pg_sequence) GETSTRUCT(tuple);

		ascends = options->seqcache == 1 && options->seqincrement > 0 &&
				  options->seqmin > 0 && !options->seqcycle;
		ReleaseSysCache(tuple);
	}
	if (!ascends)
		feed_was_altered(feed, "Its sequence must ascend, with CACHE 1 and NO CYCLE.");
	return nextval_internal(sequence, false);
}

static void
stamp_event(Relation feed, Oid sequence, Event *event)
{
	/* Readers rely on the order: a transaction has its ID before any position. */
	FullTransactionId own = GetTopFullTransactionId();
	int64 position = next_position(feed, sequence);
	FullTransactionId next = ReadNextFullTransactionId();

	event->values[FEED_CHANGED_AT] = TimestampTzGetDatum(GetCurrentTimestamp());
	event->values[FEED_POSITION] = Int64GetDatum(position);
	event->values[FEED_XID] = FullTransactionIdGetDatum(own);
	event->values[FEED_OLDEST_XID] = UInt64GetDatum(widen_xid(RecentXmin, next));
	event->values[FEED_NEXT_XID] = FullTransactionIdGetDatum(next);
}

/*
 * Fills the indexes if all are plain, as the feed's own are, and says whether it did.
 * Their locks are kept, which makes the next event's far cheaper to take.
 */
static bool
insert_plain_entries(Relation leaf, TupleTableSlot *row)
{
	List *indexes = NIL;
	bool all_plain = true;
	ListCell *cell;

	foreach(cell, RelationGetIndexList(leaf))
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);

		all_plain &= is_plain_index(index);
		indexes = lappend(indexes, index);
	}
	foreach(cell, indexes)
	{
		Relation index = lfirst(cell);
		Datum values[INDEX_MAX_KEYS];
		bool nulls[INDEX_MAX_KEYS];

		for (int i = 0; all_plain && i < index->rd_index->indnatts; i++)
		{
			values[i] = row->tts_values[index->rd_index->indkey.values[i] - 1];
			nulls[i] = row->tts_isnull[index->rd_index->indkey.values[i] - 1];
		}
		if (all_plain)
			(void) index_insert(index, values, nulls, &row->tts_tid, leaf,
								index->rd_index->indisunique ? UNIQUE_CHECK_YES
															 : UNIQUE_CHECK_NO,
								false, NULL);
		index_close(index, NoLock);
	}
	return all_plain;
}

static void
insert_any_entries(Relation leaf, TupleTableSlot *row)
{
	EState *estate = CreateExecutorState();
	ResultRelInfo *target = makeNode(ResultRelInfo);

	InitResultRelInfo(target, leaf, 0, NULL, 0);
	ExecOpenIndices(target, false);
	(void) insert_index_tuples(target, row, estate);
	ExecCloseIndices(target);
	FreeExecutorState(estate);
}

static void
insert_row(Relation leaf, Event *event)
{
	TupleTableSlot *row =
		MakeSingleTupleTableSlot(RelationGetDescr(leaf), &TTSOpsVirtual);

	memset(row->tts_isnull, true, RelationGetNumberOfAttributes(leaf));
	memcpy(row->tts_values, event->values, sizeof(event->values));
	memcpy(row->tts_isnull, event->nulls, sizeof(event->nulls));
	ExecStoreVirtualTuple(row);

	/* Under the command that made the change, which order.c may need to know. */
	table_tuple_insert(leaf, row, event->command, 0, NULL);
	event->tid = row->tts_tid;
	if (!insert_plain_entries(leaf, row))
		insert_any_entries(leaf, row);
	ExecDropSingleTupleTableSlot(row);
}

void
store_event(const Capture *capture, Event *event)
{
	Relation feed = open_feed_table(capture->feed, RowExclusiveLock);
	Relation leaf = open_feed_leaf(leaf_for(feed, event), RowExclusiveLock);

	stamp_event(feed, capture->sequence, event);
	insert_row(leaf, event);
	event->leaf = RelationGetRelid(leaf);
	table_close(leaf, NoLock);
	table_close(feed, NoLock);
}
