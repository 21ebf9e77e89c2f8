/*
 * run.c
 *		What every mover does to the logs and the scaffolding in this database.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_extension.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"

#include "run.h"

/* The last round reads the whole log, dead entries too, so a longer one is replaced. */
#define LOG_BLOCKS_AT_SWAP 128

/* After this many failed tries, a swap no longer waits for a dump that has just begun. */
#define TRIES_FOR_DUMPS 8

bool
try_to_stop_ddl(Run *run, const char *request)
{
	return locks_try(&run->locker, locks_against_ddl(locks_for(request, "swap")), NULL,
					 NULL);
}

/* A failed try is rolled back, and so must be what it noted in the Rebuilds. */
bool
try_on_rebuilds(Run *run, List *locks, LockedWork work)
{
	Rebuild *saved = palloc(list_length(run->logged) * sizeof(Rebuild));
	ListCell *cell;

	foreach(cell, run->logged)
		saved[foreach_current_index(cell)] = *(Rebuild *) lfirst(cell);
	if (locks_try(&run->locker, locks, work, run))
	{
		locks_done(&run->locker);
		return true;
	}
	foreach(cell, run->logged)
		*(Rebuild *) lfirst(cell) = saved[foreach_current_index(cell)];
	return false;
}

static bool
start_logs(void *argument)
{
	Run *run = argument;
	ListCell *cell;

	foreach(cell, run->logged)
	{
		if (!log_is_complete(lfirst(cell)))
			rebuild_check_unchanged(lfirst(cell));
		start_log(lfirst(cell), run->job->schema);
	}
	return true;
}

/* Writers lock a table before its leaves, so the tables come first. */
bool
try_to_start_logs(Run *run, LOCKMODE mode)
{
	List *tables = NIL;
	List *leaves = NIL;
	ListCell *cell;
	ListCell *leaf;

	foreach(cell, run->logged)
	{
		tables = want_lock(tables, ((Rebuild *) lfirst(cell))->table, mode);
		for_each_from(leaf, rebuild_old_tables(lfirst(cell)), 1)
			leaves = want_lock(leaves, lfirst_oid(leaf), mode);
	}
	return try_on_rebuilds(run, list_concat(tables, leaves), start_logs);
}

List *
want_scaffolding(List *locks)
{
	ListCell *cell;

	foreach(cell, job_scaffolding())
		locks = want_lock(locks, lfirst_oid(cell), AccessExclusiveLock);
	return locks;
}

static bool
drop_scaffolding(void *unused)
{
	drop_job_tables(job_scaffolding());
	return true;
}

bool
try_to_drop_scaffolding(Run *run)
{
	List *locks = NIL;
	ListCell *cell;

	foreach(cell, oids_of_text(
					  query_value("SELECT prefixroute._logged_tables($1::pg_catalog.oid)",
								  oid_text(run->job->schema), NULL)))
		locks = want_lock(locks, lfirst_oid(cell), AccessExclusiveLock);
	return try_on_rebuilds(run, want_scaffolding(locks), drop_scaffolding);
}

/* Before a round: locks the old tables, and raises unless they are as they were. */
void
check_sources(Run *run)
{
	ListCell *cell;
	ListCell *table;

	foreach(cell, run->logged)
	{
		foreach(table, rebuild_old_tables(lfirst(cell)))
			LockRelationOid(lfirst_oid(table), AccessShareLock);
		rebuild_check_unchanged(lfirst(cell));
	}
}

/* After a round, which has emptied those that were replaced. */
void
drop_old_logs(Run *run)
{
	ListCell *cell;

	foreach(cell, run->logged)
	{
		if (list_length(((Rebuild *) lfirst(cell))->logs) > 1)
			drop_logs(lfirst(cell), 1);
	}
}

bool
has_long_log(Run *run)
{
	bool is_long = false;
	ListCell *cell;

	foreach(cell, run->logged)
	{
		Relation log =
			table_open(llast_oid(((Rebuild *) lfirst(cell))->logs), AccessShareLock);

		is_long |= RelationGetNumberOfBlocks(log) > LOG_BLOCKS_AT_SWAP;
		table_close(log, AccessShareLock);
	}
	return is_long;
}

/* Under the swap's locks.  A large transaction may have committed while we waited. */
bool
last_round_is_short(const Run *run)
{
	int64 room = (int64) ENTRIES_AT_SWAP << Min(run->locker.failures / 8, 4);
	ListCell *cell;

	foreach(cell, run->logged)
		room -= count_rows(llast_oid(((Rebuild *) lfirst(cell))->logs), room + 1);
	return room >= 0;
}

/*
 * pg_dump reads the catalogs, pg_extension first, before it locks the tables that it
 * found.  If it is doing so now, it would fail for lack of the old partitions.
 */
bool
dump_is_starting(Run *run)
{
	return run->locker.failures < TRIES_FOR_DUMPS &&
		   locks_are_held_by_others(&run->locker, ExtensionRelationId);
}
