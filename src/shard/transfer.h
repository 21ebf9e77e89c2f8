/*
 * transfer.h
 *		Moves between servers.  src/move/README tells how the files fit.
 */
#ifndef PREFIXROUTE_TRANSFER_H
#define PREFIXROUTE_TRANSFER_H

#include "nodes/pg_list.h"

/*
 * A batch of rows is text.  It starts with BATCH_HEAD, and each of its pieces with
 * PIECE_HEAD.  A piece is rows in COPY's text format, or an array of keys to delete.
 */
#define BATCH_HEAD "%d\n"		   /* whether more batches follow */
#define PIECE_HEAD "%d %d %d %d\n" /* target, whether it deletes, rows, bytes */

#pragma GCC visibility push(hidden)

/* link.c; a NULL server is this database */
extern void link_post(const char *server, const char *command, const char *argument);
extern char *link_run(const char *server, const char *command, const char *argument);
extern bool links_run_together(List *servers, const char *command);
extern void link_begin(const char *server);
extern void links_run_in_transactions(const char *command);
extern void links_commit(void);
extern void links_keep(bool keeps);
extern void links_limit_waits(int milliseconds);

/* part.c */
extern void require_part(void);
extern List *part_sources(void);
extern List *part_locks(const char *token);
extern void part_hold_locks(const char *token);
extern void part_release_locks(void);

/* transfer.c */
extern void transfer_init(void);

#pragma GCC visibility pop

#endif
