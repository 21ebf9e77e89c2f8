/*
 * locks.c
 *		Takes a move's locks: all of them quickly, or none.
 *
 * A request for a strong lock makes everyone who comes later queue behind it, and a
 * move that holds one table while it waits for another can deadlock the application.
 * So a try has a short time for all its locks, and lets go of them if that runs out.
 * The move then waits for the transactions that were in its way, as CREATE INDEX
 * CONCURRENTLY does.  No one queues behind that.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "catalog/pg_opclass.h"
#include "commands/tablecmds.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "locks.h"
#include "move.h"

/*
 * The time for a try doubles after every few failures, so that a move also gets in
 * between transactions that are always longer than that.
 */
#define FIRST_BUDGET_MS 30
#define TRIES_PER_BUDGET 4
#define LONGEST_BUDGET_MS 480

/* One wait for other transactions, after which the caller can do something else. */
#define WAIT_SLICE_MS 100

/* Core looks for a deadlock, and cancels an autovacuum in the way, after this long. */
#define EARLY_CHECK_MS 5

typedef struct Try
{
	Locker *locker;
	List *locks;
	LockedWork work;
	void *argument;
} Try;

List *
want_lock(List *locks, Oid relation, LOCKMODE mode)
{
	WantedLock *lock = palloc(sizeof(WantedLock));

	*lock = (WantedLock){RelationRelationId, relation, mode};
	return lappend(locks, lock);
}

/* Each row has a catalog, an object and a mode. */
List *
locks_of_rows(List *rows)
{
	List *locks = NIL;
	ListCell *cell;

	foreach(cell, rows)
	{
		char **row = lfirst(cell);

		locks = want_lock(locks, atooid(row[1]), pg_strtoint32(row[2]));
		((WantedLock *) llast(locks))->catalog = atooid(row[0]);
	}
	return locks;
}

/* The stage is "writes", to stop those, or "swap". */
List *
locks_for(const char *request, const char *stage)
{
	return locks_of_rows(
		query_rows("SELECT * FROM prefixroute._move_locks($1::prefixroute._request, $2)",
				   request, stage, NULL));
}

/* The same objects, in modes that stop DDL and other moves, but no reader or writer. */
List *
locks_against_ddl(List *locks)
{
	List *weak = NIL;
	ListCell *cell;

	foreach(cell, locks)
	{
		WantedLock *lock = lfirst(cell);
		bool is_table = lock->catalog == RelationRelationId;

		weak = want_lock(weak, lock->object,
						 is_table ? ShareUpdateExclusiveLock : AccessShareLock);
		((WantedLock *) llast(weak))->catalog = lock->catalog;
	}
	return weak;
}

/* Returns false, with everything rolled back, if the work does or has such an error. */
bool
try_subtransaction(LockedWork work, void *argument, int tolerated, int also_tolerated)
{
	MemoryContext memory = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;
	volatile bool done = false;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(memory);
	PG_TRY();
	{
		done = work(argument);

		/* A lock timeout can arrive together with the lock. */
		CHECK_FOR_INTERRUPTS();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(memory);
		error = CopyErrorData();
		FlushErrorState();
		done = false;
	}
	PG_END_TRY();

	if (done)
		ReleaseCurrentSubTransaction();
	else
		RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(memory);
	CurrentResourceOwner = owner;
	if (error && error->sqlerrcode != tolerated && error->sqlerrcode != also_tolerated)
		ReThrowError(error);
	return done;
}

static void
set_locally(const char *name, long value)
{
	(void) set_config_option(name, psprintf("%ld", value), PGC_SUSET, PGC_S_SESSION,
							 GUC_ACTION_SAVE, true, 0, false);
}

/* Lasts until the caller ends the returned level of settings. */
static int
limit_waits(long milliseconds, bool check_early)
{
	int level = NewGUCNestLevel();

	set_locally("lock_timeout", Max(milliseconds, 1));
	if (check_early)
	{
		set_locally("deadlock_timeout", EARLY_CHECK_MS);
		set_locally("log_lock_waits", false);
	}
	return level;
}

static void
sleep_for(long milliseconds)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					 milliseconds, PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}

static long
milliseconds_until(TimestampTz deadline)
{
	return TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);
}

static long
budget_of(const Locker *locker, bool is_first_lock)
{
	long budget = (long) FIRST_BUDGET_MS << Min(locker->failures / TRIES_PER_BUDGET, 12);

	/* While we hold a lock, we must let go before its waiters look for a deadlock. */
	if (!(locker->is_patient && is_first_lock))
		budget = Min(budget,
					 Min(LONGEST_BUDGET_MS, Max(DeadlockTimeout / 2, FIRST_BUDGET_MS)));
	return LockTimeout > 0 ? Min(budget, LockTimeout) : budget;
}

static void
take(Locker *locker, const WantedLock *lock, long milliseconds, bool check_early)
{
	int level;

	locker->blocked = *lock;
	if (lock->catalog == RelationRelationId &&
		ConditionalLockRelationOid(lock->object, lock->mode))
		return;
	level = limit_waits(milliseconds, check_early);
	if (lock->catalog == RelationRelationId)
		LockRelationOid(lock->object, lock->mode);
	else
		LockDatabaseObject(lock->catalog, lock->object, 0, lock->mode);
	AtEOXact_GUC(true, level);
}

/*
 * If we queue for a table whose writes we have stopped, core at once fails any reader of
 * it that begins to write.  So the first tries only look for a moment with no reader.
 */
static bool
take_without_queueing(Locker *locker, const WantedLock *lock, TimestampTz deadline)
{
	locker->blocked = *lock;
	while (!ConditionalLockRelationOid(lock->object, lock->mode))
	{
		if (milliseconds_until(deadline) == 0)
			return false;
		sleep_for(1);
	}
	return true;
}

/* As ALTER TABLE would: a table must not change under this session's own work. */
void
check_not_in_use(Oid oid)
{
	Relation relation = try_relation_open(oid, NoLock);

	if (relation == NULL)
		return;
	if (AfterTriggerPendingOnRel(oid))
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("cannot move rows while \"%s\" has pending trigger events",
					   RelationGetRelationName(relation)),
				errhint("Run SET CONSTRAINTS ALL IMMEDIATE first."));
	CheckTableNotInUse(relation, "move rows of");
	relation_close(relation, NoLock);
}

/* Applications lock in some order of their own, which the failed tries have hinted at. */
static List *
in_learned_order(const Locker *locker, List *locks)
{
	List *ordered = NIL;
	ListCell *first;
	ListCell *cell;

	locks = list_copy(locks);
	foreach(first, locker->first)
	{
		foreach(cell, locks)
		{
			if (((WantedLock *) lfirst(cell))->object != lfirst_oid(first))
				continue;
			ordered = lappend(ordered, lfirst(cell));
			locks = foreach_delete_current(locks, cell);
		}
	}
	return list_concat(ordered, locks);
}

static bool
lock_and_work(void *argument)
{
	Try *try = argument;
	Locker *locker = try->locker;
	bool may_queue = !locker->upgrades || locker->failures >= TRIES_PER_BUDGET;
	TimestampTz deadline = 0;
	ListCell *cell;
	bool done;
	int level;

	/* These get autovacuum out of the way while the application still runs. */
	foreach(cell, locks_against_ddl(try->locks))
		take(locker, lfirst(cell), Max(budget_of(locker, false), WAIT_SLICE_MS), true);

	foreach(cell, in_learned_order(locker, try->locks))
	{
		WantedLock *lock = lfirst(cell);
		bool is_first = foreach_current_index(cell) == 0;

		if (is_first)
			deadline = TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
												   budget_of(locker, true));
		if (may_queue || lock->catalog != RelationRelationId)
			take(locker, lock, milliseconds_until(deadline), false);
		else if (!take_without_queueing(locker, lock, deadline))
			return false;
		if (is_first)
			deadline =
				Min(deadline, TimestampTzPlusMilliseconds(GetCurrentTimestamp(),
														  budget_of(locker, false)));
	}
	locker->blocked.object = InvalidOid;
	foreach(cell, try->locks)
	{
		if (((WantedLock *) lfirst(cell))->catalog == RelationRelationId)
			check_not_in_use(((WantedLock *) lfirst(cell))->object);
	}

	/* If the work needs a lock that we did not foresee, that too ends the try. */
	level = limit_waits(budget_of(locker, false), false);
	done = try->work == NULL || try->work(try->argument);
	AtEOXact_GUC(true, level);
	return done;
}

static List *
holders_of(const WantedLock *lock)
{
	VirtualTransactionId *transactions;
	List *holders = NIL;
	LOCKTAG tag;
	int count;

	if (lock->catalog == RelationRelationId)
		SET_LOCKTAG_RELATION(tag, MyDatabaseId, lock->object);
	else
		SET_LOCKTAG_OBJECT(tag, MyDatabaseId, lock->catalog, lock->object, 0);
	transactions = GetLockConflicts(&tag, lock->mode, &count);
	for (int i = 0; i < count; i++)
		holders = lappend(holders, &transactions[i]);
	return holders;
}

/* Lets work that is about to give up name a relation whose users it wants to wait for. */
bool
locks_are_held_by_others(Locker *locker, Oid relation)
{
	WantedLock lock = {RelationRelationId, relation, AccessExclusiveLock};

	if (holders_of(&lock) == NIL)
		return false;
	locker->blocked = lock;
	return true;
}

/* One try.  If it succeeds, the locks last until the transaction ends. */
bool
locks_try(Locker *locker, List *locks, LockedWork work, void *argument)
{
	Try try = {locker, locks, work, argument};
	TimestampTz started = GetCurrentTimestamp();
	Oid blocked;
	MemoryContext caller;

	if (try_subtransaction(lock_and_work, &try, ERRCODE_LOCK_NOT_AVAILABLE,
						   ERRCODE_T_R_DEADLOCK_DETECTED))
		return true;
	if (locker->failures++ == 0)
		locker->since = started;
	blocked = locker->blocked.object;
	caller = MemoryContextSwitchTo(locker->memory);
	if (OidIsValid(blocked))
	{
		locker->first = lcons_oid(blocked, list_delete_oid(locker->first, blocked));
		locker->holders = holders_of(&locker->blocked);
	}
	MemoryContextSwitchTo(caller);
	return false;
}

static bool
wait_for_holders(void *argument)
{
	Locker *locker = argument;
	int level = limit_waits(WAIT_SLICE_MS, true);

	while (locker->holders != NIL)
	{
		(void) VirtualXactLock(*(VirtualTransactionId *) llast(locker->holders), true);
		locker->holders = list_delete_last(locker->holders);
	}
	AtEOXact_GUC(true, level);
	return true;
}

/*
 * Waits a little for those who were in the way of the last try, and returns whether they
 * have ended.  Raises a deadlock error if one of them waits for this transaction.
 */
bool
locks_holders_have_ended(Locker *locker)
{
	return locker->holders == NIL ||
		   try_subtransaction(wait_for_holders, locker, ERRCODE_LOCK_NOT_AVAILABLE, 0);
}

/* A try that fails on another server counts toward lock_timeout, but earns no more time.
 */
void
locks_failed_elsewhere(Locker *locker)
{
	if (locker->failures > 0)
		return;
	locker->failures = 1;
	locker->since = GetCurrentTimestamp();
}

/* After a failed try: returns whether it is time for the next. */
bool
locks_wait(Locker *locker)
{
	const char *name = locker->blocked.catalog == RelationRelationId
						   ? get_rel_name(locker->blocked.object)
						   : NULL;

	if (LockTimeout > 0 &&
		TimestampDifferenceExceeds(locker->since, GetCurrentTimestamp(), LockTimeout))
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("canceling statement due to lock timeout"));
	if (name)
		progress_notice("waiting for transactions that use \"%s\"", name);
	if (!locks_holders_have_ended(locker))
		return false;

	/* Those who queued behind the last try get at least as long as it took. */
	sleep_for(budget_of(locker, false));
	return true;
}

/* The next locks start with a short try again, but in the order that has worked. */
void
locks_done(Locker *locker)
{
	locker->failures = 0;
	locker->holders = NIL;
}
