/*
 * locks.h
 *		Taking a move's locks: all of them quickly, or none.
 */
#ifndef PREFIXROUTE_LOCKS_H
#define PREFIXROUTE_LOCKS_H

#include "datatype/timestamp.h"
#include "nodes/pg_list.h"
#include "storage/lock.h"

#pragma GCC visibility push(hidden)

typedef struct WantedLock
{
	Oid catalog; /* pg_class, or pg_opclass for a rule */
	Oid object;
	LOCKMODE mode;
} WantedLock;

/* What earlier tries for the same locks have shown. */
typedef struct Locker
{
	MemoryContext memory;
	bool is_patient; /* a move that may hold up others for as long as it takes */
	bool upgrades;	 /* we have stopped writes to these relations already */
	int failures;
	TimestampTz since;	/* the first of them */
	List *first;		/* objects to lock before the others */
	WantedLock blocked; /* the one that the last try did not get */
	List *holders;		/* the transactions that had it, and may still be open */
} Locker;

/* Runs under the locks.  If it returns false, it is rolled back and they are released. */
typedef bool (*LockedWork)(void *argument);

extern List *want_lock(List *locks, Oid relation, LOCKMODE mode);
extern List *locks_of_rows(List *rows);
extern List *locks_for(const char *request, const char *stage);
extern List *locks_against_ddl(List *locks);
extern bool locks_try(Locker *locker, List *locks, LockedWork work, void *argument);
extern bool locks_holders_have_ended(Locker *locker);
extern void locks_failed_elsewhere(Locker *locker);
extern bool locks_wait(Locker *locker);
extern bool locks_are_held_by_others(Locker *locker, Oid relation);
extern void check_not_in_use(Oid oid);
extern void locks_done(Locker *locker);
extern bool try_subtransaction(LockedWork work, void *argument, int tolerated,
							   int also_tolerated);

#pragma GCC visibility pop

#endif
