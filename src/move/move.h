/*
 * move.h
 *		What the primitives for moving rows share.
 *
 * src/sql plans each move and calls these.  Anyone can call them, so each
 * checks that the caller owns what it changes.
 */
#ifndef PREFIXROUTE_MOVE_H
#define PREFIXROUTE_MOVE_H

#include "executor/execdesc.h"
#include "utils/relcache.h"

#include "compat.h"

#pragma GCC visibility push(hidden)

/* locks.c */
extern Relation open_owned_table(Oid table, LOCKMODE mode);
extern void require_superuser(void);

/* progress.c */
extern void progress_rows(const char *doing, Relation table, int64 rows);

/* snapshot.c */
extern void check_snapshot_sees_moves(QueryDesc *query);

#pragma GCC visibility pop

#endif
