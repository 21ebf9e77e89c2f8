/*
 * cursor.h
 *		What a reader has been given of a feed.
 *
 * It has every event up to "last", except those that "pending" lists: they
 * belong to transactions that had not committed, or did not fit the page.
 */
#ifndef PREFIXROUTE_CURSOR_H
#define PREFIXROUTE_CURSOR_H

#include "datatype/timestamp.h"
#include "nodes/pg_list.h"

#pragma GCC visibility push(hidden)

#define ALL_PARTS (-1)

/* Names an event.  The time tells it from one at the same position in another history. */
typedef struct Mark
{
	int64 position; /* 0 for none */
	TimestampTz changed_at;
} Mark;

/* Transactions first to end - 1, whose events have been given only up to "after". */
typedef struct Pending
{
	uint64 first;
	uint64 end;
	int64 after;
} Pending;

typedef struct FeedCursor
{
	uint64 feed;
	int part;
	int64 trim; /* the latest that it has been checked against */
	Mark last;
	Mark scanned;  /* if set, only pending transactions have events from "last" to here */
	List *pending; /* ascending, and apart */
} FeedCursor;

extern FeedCursor cursor_parse(const char *string);
extern char *cursor_print(const FeedCursor *cursor);
extern int64 cursor_reach(const FeedCursor *cursor, uint64 xid, uint64 *same_until);
extern void cursor_add_pending(FeedCursor *cursor, Pending pending);

#pragma GCC visibility pop

#endif
