/*
 * merge.c
 *		Finds the events that a cursor has not been given, and the cursor after them.
 *
 * They come from two kinds of stream, merged by position: for each part, all
 * beyond the cursor; and for each pending transaction that has committed since,
 * those of its events that the cursor has passed.  Neither rereads what was
 * given before, so a page costs by its size.
 *
 * That keeps each key in order, because the transaction of a key's earlier
 * change ends before the later change is made: no snapshot sees only the later.
 *
 * A transaction has its ID before it takes a position.  So whoever holds a
 * position that we pass without seeing its event has an ID below the next one,
 * read after the event that we stop at was written, and is running by our
 * snapshot or has aborted.  Those running become pending.
 *
 * After a restore, the IDs in old rows and cursors mean nothing to the server.
 * Therefore only a row's visibility decides whether it is given, never its ID.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "merge.h"

typedef struct Stream
{
	FeedScan scan;
	uint64 xid;		/* 0 for a part's main stream */
	int64 until;	/* the last position that it covers */
	int64 position; /* of the event that is ready, or 0 at the end */
} Stream;

List *
open_parts(const Feed *feed, int only)
{
	List *parts = NIL;

	for (int i = 0; i < feed->parts; i++)
	{
		Part *part;

		if (only != ALL_PARTS && only != i)
			continue;
		part = palloc(sizeof(Part));
		part->table = open_feed_leaf(feed->leaves[i], AccessShareLock);
		part->by_position = open_index(part->table, FEED_POSITION, -1);
		part->by_xid = open_index(part->table, FEED_XID, FEED_POSITION);
		parts = lappend(parts, part);
	}
	return parts;
}

void
close_parts(List *parts)
{
	ListCell *cell;

	foreach(cell, parts)
	{
		Part *part = lfirst(cell);

		index_close(part->by_xid, NoLock);
		index_close(part->by_position, NoLock);
		table_close(part->table, NoLock);
	}
}

static Mark
mark_of(TupleTableSlot *row)
{
	return (Mark){DatumGetInt64(column_of(row, FEED_POSITION)),
				  DatumGetInt64(column_of(row, FEED_CHANGED_AT))};
}

/* The last event whose position compares so with the one given. */
static Mark
last_event(List *parts, Snapshot snapshot, StrategyNumber strategy, int64 position)
{
	Mark last = {0};
	ListCell *cell;

	foreach(cell, parts)
	{
		Part *part = lfirst(cell);
		FeedScan scan = scan_begin(part->table, part->by_position, snapshot, 1);

		scan_seek(&scan, strategy, position, 0);
		if (scan_next(&scan, BackwardScanDirection) &&
			mark_of(scan.row).position > last.position)
			last = mark_of(scan.row);
		scan_end(&scan);
	}
	return last;
}

bool
has_event(List *parts, Snapshot snapshot, Mark mark)
{
	Mark found = last_event(parts, snapshot, BTEqualStrategyNumber, mark.position);

	return found.position == mark.position && found.changed_at == mark.changed_at;
}

static int
compare_ranges(const ListCell *a, const ListCell *b)
{
	uint64 x = ((Pending *) lfirst(a))->first;
	uint64 y = ((Pending *) lfirst(b))->first;

	return (x > y) - (x < y);
}

static List *
add_range(List *ranges, uint64 first, uint64 end, int64 after)
{
	Pending *range = palloc(sizeof(Pending));

	*range = (Pending){first, end, after};
	return lappend(ranges, range);
}

/* Ours counts as running: it may yet roll back. */
static List *
running_transactions(Snapshot snapshot)
{
	FullTransactionId next = ReadNextFullTransactionId();
	uint64 own = U64FromFullTransactionId(GetTopFullTransactionIdIfAny());
	uint64 xmax = widen_xid(snapshot->xmax, next);
	List *running = add_range(NIL, xmax, U64FromFullTransactionId(next), 0);

	/* A standby cannot tell subtransactions from others, and lists all as such. */
	bool on_standby = snapshot->takenDuringRecovery;
	TransactionId *xids = on_standby ? snapshot->subxip : snapshot->xip;
	int count = on_standby ? snapshot->subxcnt : (int) snapshot->xcnt;

	for (int i = 0; i < count; i++)
		running =
			add_range(running, widen_xid(xids[i], next), widen_xid(xids[i], next) + 1, 0);
	if (own != 0 && own < xmax)
		running = add_range(running, own, own + 1, 0);
	return running;
}

static bool
is_running(const Merge *merge, uint64 xid)
{
	ListCell *cell;

	foreach(cell, merge->running)
		if (xid >= ((Pending *) lfirst(cell))->first &&
			xid < ((Pending *) lfirst(cell))->end)
			return true;
	return false;
}

static void
advance(Stream *stream)
{
	while (scan_next(&stream->scan, ForwardScanDirection))
	{
		stream->position = mark_of(stream->scan.row).position;
		if (stream->position > stream->until)
			break;
		if (!is_own_event(stream->scan.row))
			return;
	}
	stream->position = 0;
}

static void
add_stream(Merge *merge, FeedScan scan, uint64 xid, int64 until)
{
	Stream *stream = palloc(sizeof(Stream));

	*stream = (Stream){.scan = scan, .xid = xid, .until = until};
	advance(stream);
	if (stream->position == 0)
		scan_end(&stream->scan);
	else
		merge->streams = lappend(merge->streams, stream);
}

/*
 * Has the cursor passed events of this transaction that it can be given now?
 * The first one tells, so that each poll does not wade through all that a
 * running transaction has written.  If it is visible even so, it was restored.
 */
static bool
has_stragglers(const Merge *merge, const Part *part, uint64 xid, int64 after)
{
	FeedScan scan = scan_begin(part->table, part->by_xid, SnapshotAny, 2);
	bool found;

	scan_seek(&scan, BTEqualStrategyNumber, xid, after);
	found = scan_next(&scan, ForwardScanDirection) &&
			mark_of(scan.row).position <= merge->bound &&
			(!is_running(merge, xid) ||
			 (!is_own_event(scan.row) &&
			  table_tuple_satisfies_snapshot(part->table, scan.row, merge->snapshot)));
	scan_end(&scan);
	return found;
}

static void
add_straggler_streams(Merge *merge, const Part *part)
{
	FeedScan writers = scan_begin(part->table, part->by_xid, SnapshotAny, 1);
	ListCell *cell;

	foreach(cell, merge->from->pending)
	{
		const Pending *pending = lfirst(cell);

		/* Leaps from one transaction that wrote to this part to the next. */
		for (uint64 xid = pending->first; xid < pending->end; xid++)
		{
			FeedScan scan;

			scan_seek(&writers, BTGreaterEqualStrategyNumber, xid, 0);
			if (!scan_next(&writers, ForwardScanDirection))
				break;
			xid = DatumGetUInt64(column_of(writers.row, FEED_XID));
			if (xid >= pending->end)
				break;
			if (!has_stragglers(merge, part, xid, pending->after))
				continue;
			scan = scan_begin(part->table, part->by_xid, merge->snapshot, 2);
			scan_seek(&scan, BTEqualStrategyNumber, xid, pending->after);
			add_stream(merge, scan, xid, merge->bound);
		}
	}
	scan_end(&writers);
}

/* The heap puts the greatest first. */
static int
compare_streams(Datum a, Datum b, void *arg)
{
	int64 x = ((Stream *) DatumGetPointer(a))->position;
	int64 y = ((Stream *) DatumGetPointer(b))->position;

	return (x < y) - (x > y);
}

Merge
merge_begin(List *parts, Snapshot snapshot, const FeedCursor *from)
{
	Merge merge = {
		.from = from, .snapshot = snapshot, .parts = parts, .bound = from->last.position};
	ListCell *cell;

	/* A crash can hand out the positions of uncommitted events again. */
	if (from->scanned.position > merge.bound &&
		has_event(parts, SnapshotAny, from->scanned))
		merge.bound = from->scanned.position;
	merge.tail = last_event(parts, SnapshotAny, BTGreaterStrategyNumber, 0);
	merge.running = running_transactions(snapshot);

	foreach(cell, parts)
	{
		Part *part = lfirst(cell);
		FeedScan scan = scan_begin(part->table, part->by_position, snapshot, 1);

		scan_seek(&scan, BTGreaterStrategyNumber, merge.bound, 0);
		add_stream(&merge, scan, 0, PG_INT64_MAX);
		add_straggler_streams(&merge, part);
	}
	merge.heap = binaryheap_allocate(list_length(merge.streams), compare_streams, NULL);
	foreach(cell, merge.streams)
		binaryheap_add(merge.heap, PointerGetDatum(lfirst(cell)));
	return merge;
}

/* The next event, or NULL. */
TupleTableSlot *
merge_peek(const Merge *merge)
{
	if (binaryheap_empty(merge->heap))
		return NULL;
	return ((Stream *) DatumGetPointer(binaryheap_first(merge->heap)))->scan.row;
}

void
merge_take(Merge *merge)
{
	Stream *stream = (Stream *) DatumGetPointer(binaryheap_first(merge->heap));

	merge->taken = mark_of(stream->scan.row);
	if (is_running(merge, DatumGetUInt64(column_of(stream->scan.row, FEED_XID))))
		merge->restored = stream->position;
	advance(stream);
	if (stream->position == 0)
		(void) binaryheap_remove_first(merge->heap);
	else
		binaryheap_replace_first(merge->heap, PointerGetDatum(stream));
}

/*
 * Lists the transactions that are running, or have stragglers left.  Those
 * that are running stay where they were, but are not to be credited with
 * restored rows that happen to carry their IDs.
 */
static void
list_pending(const Merge *merge, FeedCursor *next)
{
	List *ranges = NIL;
	uint64 xid = 0;
	ListCell *cell;

	foreach(cell, merge->running)
		ranges = add_range(ranges, ((Pending *) lfirst(cell))->first,
						   ((Pending *) lfirst(cell))->end, merge->restored);
	foreach(cell, merge->streams)
	{
		const Stream *stream = lfirst(cell);

		if (stream->xid != 0 && stream->position != 0 && !is_running(merge, stream->xid))
			ranges =
				add_range(ranges, stream->xid, stream->xid + 1, merge->taken.position);
	}

	list_sort(ranges, compare_ranges);
	foreach(cell, ranges)
	{
		const Pending *range = lfirst(cell);

		for (xid = Max(xid, range->first); xid < range->end;)
		{
			uint64 end;
			int64 reach = cursor_reach(merge->from, xid, &end);

			end = Min(end, range->end);
			cursor_add_pending(next, (Pending){xid, end, Max(reach, range->after)});
			xid = end;
		}
	}
}

/* Returns the cursor after the events that were taken. */
FeedCursor
merge_end(Merge *merge)
{
	FeedCursor next = *merge->from;
	ListCell *cell;

	if (merge->taken.position > next.last.position)
		next.last = merge->taken;

	/* Spares the next poll the uncommitted events that this one has stepped over. */
	if (binaryheap_empty(merge->heap))
		next.scanned = merge->tail;
	else if (next.scanned.position != merge->bound)
		next.scanned = (Mark){0};
	if (next.scanned.position <= next.last.position)
		next.scanned = (Mark){0};

	next.pending = NIL;
	list_pending(merge, &next);
	foreach(cell, merge->streams)
		scan_end(&((Stream *) lfirst(cell))->scan);
	return next;
}
