/*
 * part.c
 *		One database's logs and locks in a step between servers.
 *
 * These are the engine's own, driven call by call from the coordinator.  What the logs
 * have seen is known only to the session that started them, so a step is never resumed
 * before its seal.  A token names the step on every server.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "move/run.h"
#include "transfer.h"

PG_FUNCTION_INFO_V1(prefixroute_open_part);
PG_FUNCTION_INFO_V1(prefixroute_log_part);
PG_FUNCTION_INFO_V1(prefixroute_part_log_is_short);
PG_FUNCTION_INFO_V1(prefixroute_check_part);
PG_FUNCTION_INFO_V1(prefixroute_part_logs);
PG_FUNCTION_INFO_V1(prefixroute_lock_part);
PG_FUNCTION_INFO_V1(prefixroute_hold_part_locks);
PG_FUNCTION_INFO_V1(prefixroute_close_part);

typedef struct Part
{
	const char *token;
	Run run;				   /* with a Rebuild for each leaf that is read */
	List *parents;			   /* a Rebuild for each table that gets a leaf */
	List *held;				   /* relations locked for the session */
	TimestampTz awaited_since; /* see yield_to_ddl() */
} Part;

static MemoryContext memory;
static Part part;

#define text_argument(n) text_to_cstring(PG_GETARG_TEXT_PP(n))

/* Core releases session locks when a transaction aborts, and an idle session has none. */
static void
release_session_locks(int code, Datum unused)
{
	LockReleaseSession(DEFAULT_LOCKMETHOD);
}

/* The caller is left in the part's memory. */
static MemoryContext
reset_part(void)
{
	if (memory == NULL)
	{
		memory = AllocSetContextCreate(TopMemoryContext, "prefixroute part",
									   ALLOCSET_DEFAULT_SIZES);
		before_shmem_exit(release_session_locks, 0);
	}
	part = (Part){.run = {.job = job_current(), .locker.memory = memory}};
	MemoryContextReset(memory);
	return MemoryContextSwitchTo(memory);
}

static bool
is_own_part(const char *token)
{
	return part.token && strcmp(part.token, token) == 0;
}

static void
require_own_part(const char *token)
{
	if (!is_own_part(token))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("this session has not begun that part of a move"));
}

/* For the functions that trust their arguments, since only a part's own SQL calls them.
 */
void
require_part(void)
{
	require_own_part(part.token ? part.token : "");
}

/* Takes over the part of a session that has ended. */
static void
claim_part(const char *token)
{
	char *id;
	MemoryContext caller;

	if (is_own_part(token))
		return;
	id = query_value("SELECT id FROM prefixroute._job_of_part($1)", token, NULL);
	caller = reset_part();
	(void) job_claim(pg_strtoint32(id ? id : "0"));
	part.token = pstrdup(token);
	MemoryContextSwitchTo(caller);
}

/*
 * _open_part(token text, job text, sources text, parents text) returns integer
 *
 * The last two are arrays of OIDs.  A shard gives the record for a job of its own, and
 * the coordinator '', to go on in the one that it is running.
 */
Datum
prefixroute_open_part(PG_FUNCTION_ARGS)
{
	MemoryContext caller = reset_part();
	char *record = text_argument(1);
	ListCell *cell;

	if (record[0] != '\0')
		(void) job_create(record);
	else if (!OidIsValid(job_current()->schema))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("this session runs no move"));
	foreach(cell, oids_of_text(text_argument(2)))
	{
		Relation leaf = open_owned_table(lfirst_oid(cell), AccessShareLock);
		Rebuild *rebuild = rebuild_to_watch(lfirst_oid(cell));

		rebuild->sources = list_make1_oid(rebuild->table);
		rebuild->identity = primary_key_of(leaf);
		part.run.logged = lappend(part.run.logged, rebuild);
		table_close(leaf, NoLock);
	}
	foreach(cell, oids_of_text(text_argument(3)))
		part.parents = lappend(part.parents, rebuild_to_watch(lfirst_oid(cell)));
	part.token = text_argument(0);
	MemoryContextSwitchTo(caller);
	PG_RETURN_OID(job_current()->schema);
}

List *
part_sources(void)
{
	return part.run.logged;
}

/* _log_part(token text) tries to start the logs, or to replace them if they are long. */
Datum
prefixroute_log_part(PG_FUNCTION_ARGS)
{
	Run *run = &part.run;
	MemoryContext caller;
	bool has_logs;
	bool done;

	require_own_part(text_argument(0));
	has_logs = run->logged == NIL || ((Rebuild *) linitial(run->logged))->logs != NIL;
	if (has_logs && !has_long_log(run))
		PG_RETURN_BOOL(true);
	if (!locks_holders_have_ended(&run->locker))
		PG_RETURN_BOOL(false);
	caller = MemoryContextSwitchTo(memory);
	done = try_to_start_logs(run, has_logs ? AccessExclusiveLock : ShareRowExclusiveLock);
	MemoryContextSwitchTo(caller);
	PG_RETURN_BOOL(done);
}

/* _part_log_is_short(token text) */
Datum
prefixroute_part_log_is_short(PG_FUNCTION_ARGS)
{
	require_own_part(text_argument(0));
	PG_RETURN_BOOL(!has_long_log(&part.run));
}

/* Raises if a table has changed.  Also drops the replaced logs that are empty by now. */
static void
check_part(void)
{
	ListCell *cell;

	check_sources(&part.run);
	foreach(cell, part.parents)
		rebuild_check_unchanged(lfirst(cell));
	foreach(cell, part.run.logged)
	{
		Rebuild *rebuild = lfirst(cell);

		while (list_length(rebuild->logs) > 1 &&
			   count_rows(linitial_oid(rebuild->logs), 1) == 0)
		{
			MemoryContext caller = MemoryContextSwitchTo(memory);

			drop_logs(rebuild, list_length(rebuild->logs) - 1);
			MemoryContextSwitchTo(caller);
		}
	}
}

/* _check_part(token text) */
Datum
prefixroute_check_part(PG_FUNCTION_ARGS)
{
	require_own_part(text_argument(0));
	check_part();
	PG_RETURN_BOOL(true);
}

/*
 * _part_logs(token text, leaf regclass, is_copying boolean) returns text
 *
 * The OIDs of a leaf's logs, for a call that is about to read it.
 */
Datum
prefixroute_part_logs(PG_FUNCTION_ARGS)
{
	ListCell *cell;

	require_own_part(text_argument(0));
	foreach(cell, part.run.logged)
	{
		Rebuild *rebuild = lfirst(cell);

		if (rebuild->table != PG_GETARG_OID(1) || rebuild->logs == NIL)
			continue;
		if (PG_GETARG_BOOL(2))
			yield_to_ddl(rebuild, &part.awaited_since);
		PG_RETURN_TEXT_P(cstring_to_text(oid_array_text(rebuild->logs)));
	}
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("a partition was replaced during the move"));
}

List *
part_locks(const char *token)
{
	return locks_of_rows(
		query_rows("SELECT * FROM prefixroute._part_locks($1)", token, NULL));
}

static bool
can_swap(void *run)
{
	return last_round_is_short(run) && !dump_is_starting(run);
}

/*
 * _lock_part(token text, stage text) makes one try.
 *
 * "ddl" stops only DDL, and checks the tables.  "swap" follows it, while the coordinator
 * has stopped its own readers, so it waits for no one.  "settle" is for a sealed part.
 */
Datum
prefixroute_lock_part(PG_FUNCTION_ARGS)
{
	char *token = text_argument(0);
	char *stage = text_argument(1);
	Locker *locker = &part.run.locker;
	List *locks;

	if (strcmp(stage, "settle") == 0)
		claim_part(token);
	require_own_part(token);
	locks = want_scaffolding(part_locks(token));
	if (strcmp(stage, "swap") == 0)
		PG_RETURN_BOOL(locks_try(locker, locks, can_swap, &part.run));
	if (part.held == NIL && !locks_holders_have_ended(locker))
		PG_RETURN_BOOL(false);
	if (strcmp(stage, "settle") == 0)
		PG_RETURN_BOOL(locks_try(locker, locks, NULL, NULL));
	if (!locks_try(locker, locks_against_ddl(locks), NULL, NULL))
		PG_RETURN_BOOL(false);
	check_part();
	PG_RETURN_BOOL(true);
}

/* Keeps the swap's locks past the commit that comes next. */
void
part_hold_locks(const char *token)
{
	ListCell *cell;

	foreach(cell, part_locks(token))
	{
		WantedLock *lock = lfirst(cell);
		MemoryContext caller;

		if (lock->catalog != RelationRelationId)
			continue;
		LockRelationIdForSession(&(LockRelId){lock->object, MyDatabaseId},
								 AccessExclusiveLock);
		caller = MemoryContextSwitchTo(memory);
		part.held = lappend_oid(part.held, lock->object);
		MemoryContextSwitchTo(caller);
	}
}

void
part_release_locks(void)
{
	for (; part.held != NIL; part.held = list_delete_last(part.held))
		UnlockRelationIdForSession(&(LockRelId){llast_oid(part.held), MyDatabaseId},
								   AccessExclusiveLock);
}

/* _hold_part_locks(token text, holds boolean) */
Datum
prefixroute_hold_part_locks(PG_FUNCTION_ARGS)
{
	require_own_part(text_argument(0));
	if (PG_GETARG_BOOL(1))
		part_hold_locks(part.token);
	else
		part_release_locks();
	PG_RETURN_VOID();
}

/* _close_part(token text) tries to drop a shard's job, with its scaffolding. */
Datum
prefixroute_close_part(PG_FUNCTION_ARGS)
{
	claim_part(text_argument(0));
	if (!locks_holders_have_ended(&part.run.locker) ||
		!try_to_drop_scaffolding(&part.run))
		PG_RETURN_BOOL(false);
	job_drop(false);
	part.token = NULL;
	PG_RETURN_BOOL(true);
}
