/*
 * changes.h
 *		Remembers the rows that one statement has changed on its shards.
 */
#ifndef PREFIXROUTE_CHANGES_H
#define PREFIXROUTE_CHANGES_H

#include "shard.h"

#pragma GCC visibility push(hidden)

typedef struct Changes Changes;

extern Changes *changes_begin(EState *estate);
extern void changes_refuse_cascade(const Changes *changes, Oid leaf, Oid server,
								   Oid user);
extern void changes_refuse_second(Changes *changes, const ShardWrite *write,
								  TupleTableSlot *row);
extern void changes_note_write(Changes *changes, const ShardWrite *write);
extern void changes_note_row(Changes *changes, const ShardWrite *write,
							 TupleTableSlot *row);
extern void changes_note_ctid(Changes *changes, const ShardWrite *write, ItemPointer ctid,
							  bool was_found);

#pragma GCC visibility pop

#endif
