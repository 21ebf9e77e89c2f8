/*
 * upsert.h
 *		INSERT ... ON CONFLICT, with a target, for one foreign partition.
 */
#ifndef PREFIXROUTE_UPSERT_H
#define PREFIXROUTE_UPSERT_H

#include "foreign/fdwapi.h"

#include "changes.h"

#pragma GCC visibility push(hidden)

typedef struct Upsert Upsert;

extern bool inserts_one_row(const ModifyTableState *modify);
extern Upsert *upsert_begin(ModifyTableState *modify, ResultRelInfo *leaf,
							FdwRoutine *fdw, ShardWrite *write, Changes *changes);
extern TupleTableSlot *upsert_row(Upsert *upsert, TupleTableSlot *row);
extern TupleTableSlot **upsert_rows(Upsert *upsert, TupleTableSlot **rows, int *count);
extern void upsert_end(Upsert *upsert);

#pragma GCC visibility pop

#endif
