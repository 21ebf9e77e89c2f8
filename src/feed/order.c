/*
 * order.c
 *		Keeps a key's events in order when statements nest.
 *
 * AFTER triggers fire when their statement ends.  If a trigger or a function
 * changes a row again before then, that later change is recorded first.
 * Deferring our trigger would not mend all such cases, and would make TRUNCATE
 * and ALTER TABLE fail after a write in the same transaction.  So an event that
 * turns out to be late moves those that overtook it behind itself, which no
 * reader can notice before the commit.
 *
 * An event may be late if a later command has already recorded one.  Only a
 * transaction in which that happens pays for an index of its events by key.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "partitioning/partdesc.h"
#include "storage/bufmgr.h"
#include "utils/fmgrprotos.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "feed.h"

/* An event of this transaction.  It may have been rolled back since. */
typedef struct Stored
{
	int64 position;
	CommandId command;
	Oid leaf;
	ItemPointerData tid;
	struct Stored *earlier;
} Stored;

typedef struct KeyEvents
{
	uint64 hash;
	Stored *latest;
} KeyEvents;

/* What this transaction has written to one feed. */
typedef struct Written
{
	Oid feed;
	CommandId latest_command;
	HTAB *keys; /* NULL until an event is late */
} Written;

static FullTransactionId transaction;
static List
	*feeds_written; /* in TopTransactionContext, if it is still that transaction's */

static Written *
written_to(Oid feed)
{
	MemoryContext caller;
	Written *written;
	ListCell *cell;

	if (!FullTransactionIdEquals(transaction, GetTopFullTransactionId()))
	{
		feeds_written = NIL;
		transaction = GetTopFullTransactionId();
	}
	foreach(cell, feeds_written)
		if (((Written *) lfirst(cell))->feed == feed)
			return lfirst(cell);

	caller = MemoryContextSwitchTo(TopTransactionContext);
	written = palloc0(sizeof(Written));
	written->feed = feed;
	feeds_written = lappend(feeds_written, written);
	MemoryContextSwitchTo(caller);
	return written;
}

/* Keys are compared as jsonb, in which 1.0 and 1.00 are the same. */
static KeyEvents *
events_of(HTAB *keys, Datum key)
{
	uint64 hash =
		DatumGetUInt64(DirectFunctionCall2(jsonb_hash_extended, key, UInt64GetDatum(0)));
	bool known;
	KeyEvents *events = hash_search(keys, &hash, HASH_ENTER, &known);

	if (!known)
		events->latest = NULL;
	return events;
}

static void
remember(HTAB *keys, const Event *event)
{
	KeyEvents *events = events_of(keys, event->values[FEED_KEY]);
	Stored *stored = MemoryContextAlloc(TopTransactionContext, sizeof(Stored));

	*stored = (Stored){DatumGetInt64(event->values[FEED_POSITION]), event->command,
					   event->leaf, event->tid, events->latest};
	events->latest = stored;
}

/* The event points into the row. */
static Event
event_in(TupleTableSlot *row)
{
	HeapTuple tuple = ExecFetchSlotHeapTuple(row, false, NULL);
	Event event = {.command = HeapTupleHeaderGetCmin(tuple->t_data),
				   .leaf = row->tts_tableOid,
				   .tid = row->tts_tid};

	slot_getallattrs(row);
	memcpy(event.values, row->tts_values, sizeof(event.values));
	memcpy(event.nulls, row->tts_isnull, sizeof(event.nulls));
	return event;
}

/* One key's events are all in one leaf, so they are met in order. */
static HTAB *
index_own_events(Oid oid)
{
	HASHCTL options = {.keysize = sizeof(uint64),
					   .entrysize = sizeof(KeyEvents),
					   .hcxt = TopTransactionContext};
	HTAB *keys = hash_create("prefixroute feed keys", 64, &options,
							 HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	Relation feed = open_feed_table(oid, RowExclusiveLock);

	for (int i = 0; i < RelationGetPartitionDesc(feed, true)->nparts; i++)
	{
		Relation leaf = open_feed_leaf(RelationGetPartitionDesc(feed, true)->oids[i],
									   AccessShareLock);
		Relation index = open_index(leaf, FEED_XID, FEED_POSITION);
		FeedScan scan = scan_begin(leaf, index, SnapshotSelf, 1);

		scan_seek(&scan, BTEqualStrategyNumber, U64FromFullTransactionId(transaction), 0);
		while (scan_next(&scan, ForwardScanDirection))
			if (is_own_event(scan.row))
			{
				Event event = event_in(scan.row);

				remember(keys, &event);
			}
		scan_end(&scan);
		index_close(index, NoLock);
		table_close(leaf, NoLock);
	}
	table_close(feed, NoLock);
	return keys;
}

/* A restored row can carry our transaction's ID without being ours. */
bool
is_own_event(TupleTableSlot *row)
{
	FullTransactionId own = GetTopFullTransactionIdIfAny();

	return DatumGetUInt64(column_of(row, FEED_XID)) == U64FromFullTransactionId(own) &&
		   TransactionIdIsCurrentTransactionId(
			   HeapTupleHeaderGetXmin(ExecFetchSlotHeapTuple(row, false, NULL)->t_data));
}

/* Gives a stored event a new position, if it is still there and has this key. */
static void
move_to_end(const Capture *capture, HTAB *keys, Stored *stored, Datum key)
{
	Relation leaf = open_feed_leaf(stored->leaf, RowExclusiveLock);
	TupleTableSlot *row = table_slot_create(leaf, NULL);

	/* If it was rolled back, VACUUM may have reused its place or dropped its page. */
	if (ItemPointerGetBlockNumber(&stored->tid) < RelationGetNumberOfBlocks(leaf) &&
		table_tuple_fetch_row_version(leaf, &stored->tid, SnapshotSelf, row) &&
		DatumGetInt64(column_of(row, FEED_POSITION)) == stored->position &&
		DatumGetBool(DirectFunctionCall2(jsonb_eq, column_of(row, FEED_KEY), key)))
	{
		Event event = event_in(row);

		store_event(capture, &event);
		remember(keys, &event);
		simple_table_tuple_delete(leaf, &stored->tid, SnapshotSelf);
	}
	ExecDropSingleTupleTableSlot(row);
	table_close(leaf, NoLock);
}

/*
 * The first command that can have changed the event's key after it did.
 *
 * A command cannot update or delete what later ones have touched, so all of
 * those come after it.  But it can insert a key that they have just deleted:
 * then only the one that replaced the new row does, with whatever followed.
 */
static CommandId
first_follower(const Event *event, HeapTupleHeader created)
{
	if (created == NULL)
		return event->command + 1;
	if ((created->t_infomask & HEAP_XMAX_INVALID) ||
		HEAP_XMAX_IS_LOCKED_ONLY(created->t_infomask) ||
		!TransactionIdIsCurrentTransactionId(HeapTupleHeaderGetUpdateXid(created)))
		return InvalidCommandId;
	return HeapTupleHeaderGetCmax(created);
}

/*
 * Takes out of the index the key's events that belong after this one, latest
 * first.  No rollback can call for them again: they were written during this
 * event's statement, so whatever undoes their move undoes them too.
 */
static List *
take_overtakers(HTAB *keys, const Event *event, CommandId follower)
{
	KeyEvents *events = events_of(keys, event->values[FEED_KEY]);
	Stored *first = NULL;
	List *later = NIL;

	for (Stored *stored = events->latest; stored && stored->command >= event->command;
		 stored = stored->earlier)
		if (stored->command >= follower)
			first = stored;

	while (first && events->latest != first->earlier)
	{
		later = lappend(later, events->latest);
		events->latest = events->latest->earlier;
	}
	return later;
}

/*
 * Stores an event after its key's earlier changes, and before its later ones.
 * "created" is the source's row if the event brings its key into being.
 */
void
append_event(const Capture *capture, Event *event, HeapTupleHeader created)
{
	Written *written = written_to(capture->feed);
	CommandId follower = InvalidCommandId;
	List *later = NIL;

	if (unlikely(event->command < written->latest_command))
		follower = first_follower(event, created);
	if (follower != InvalidCommandId)
	{
		if (written->keys == NULL)
			written->keys = index_own_events(capture->feed);
		later = take_overtakers(written->keys, event, follower);
	}

	store_event(capture, event);
	written->latest_command = Max(written->latest_command, event->command);
	if (written->keys)
		remember(written->keys, event);

	/* A command cannot delete the rows that it wrote itself. */
	if (later != NIL)
		CommandCounterIncrement();
	for (int i = list_length(later) - 1; i >= 0; i--)
		move_to_end(capture, written->keys, list_nth(later, i), event->values[FEED_KEY]);
}
