/*
 * merge.h
 *		The events that a cursor has not been given, in order of position.
 */
#ifndef PREFIXROUTE_MERGE_H
#define PREFIXROUTE_MERGE_H

#include "lib/binaryheap.h"

#include "cursor.h"
#include "feed.h"

#pragma GCC visibility push(hidden)

typedef struct Part
{
	Relation table;
	Relation by_position;
	Relation by_xid;
} Part;

typedef struct Merge
{
	const FeedCursor *from;
	Snapshot snapshot;
	List *parts;
	int64 bound;	  /* up to here, only pending transactions have events to give */
	Mark tail;		  /* the last event written, committed or not */
	List *running;	  /* of Pending: transactions that the snapshot cannot see */
	List *streams;	  /* all that were started */
	binaryheap *heap; /* those that have an event ready */
	Mark taken;		  /* the last event of this page */
	int64 restored;	  /* the last taken whose transaction ID is from before a restore */
} Merge;

extern List *open_parts(const Feed *feed, int part);
extern void close_parts(List *parts);
extern bool has_event(List *parts, Snapshot snapshot, Mark mark);

extern Merge merge_begin(List *parts, Snapshot snapshot, const FeedCursor *from);
extern TupleTableSlot *merge_peek(const Merge *merge);
extern void merge_take(Merge *merge);
extern FeedCursor merge_end(Merge *merge);

#pragma GCC visibility pop

#endif
