/*
 * run.h
 *		A job that this backend is running, and the mover that does its steps.
 */
#ifndef PREFIXROUTE_RUN_H
#define PREFIXROUTE_RUN_H

#include "job.h"
#include "locks.h"
#include "move.h"

/* The last round runs while reads are stopped, so it may have only this many entries. */
#define ENTRIES_AT_SWAP 1000

typedef struct Run
{
	const Job *job;
	const struct Mover *mover;
	void *step; /* the mover's own */
	bool is_cancelled;
	Locker locker;
	List *logged;		   /* the Rebuilds whose logs are in this database */
	TimestampTz caught_up; /* the end of the last round */
} Run;

/*
 * The phases of a step, which concurrent.c runs in order.  It commits after each call,
 * and repeats a try that fails once those in its way have ended.
 */
typedef struct Mover
{
	const char *describe; /* the function that checks a new job and gives its record */
	void (*prepare)(Run *run, const char *request);
	void (*copy)(Run *run);
	int64 (*round)(Run *run); /* returns the number of its entries */
	bool (*has_long_log)(Run *run);
	bool (*try_to_replace_logs)(Run *run);
	bool (*try_to_swap)(Run *run);
	void (*end_step)(Run *run); /* after the swap's commit, or NULL */
	void (*recover)(Run *run);	/* removes what an interrupted step left */
} Mover;

#pragma GCC visibility push(hidden)

/* concurrent.c */
extern void set_mover_of_sharded_tables(const Mover *mover);
extern void next_transaction(void);
extern void wait_for_turn(Run *run, bool has_copy);
extern void remove_scaffolding(Run *run);

/* local_step.c */
extern const Mover local_mover;

/* run.c */
extern bool try_to_stop_ddl(Run *run, const char *request);
extern bool try_on_rebuilds(Run *run, List *locks, LockedWork work);
extern bool try_to_start_logs(Run *run, LOCKMODE mode);
extern bool try_to_drop_scaffolding(Run *run);
extern List *want_scaffolding(List *locks);
extern void check_sources(Run *run);
extern void drop_old_logs(Run *run);
extern bool has_long_log(Run *run);
extern bool last_round_is_short(const Run *run);
extern bool dump_is_starting(Run *run);

#pragma GCC visibility pop

#endif
