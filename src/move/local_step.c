/*
 * local_step.c
 *		The steps of a concurrent move whose tables are all in this database.
 *
 * What a step knows of its copy is only in this backend's memory, so the swap vouches for
 * nothing that another could have made.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "run.h"

static void
prepare(Run *run, const char *request)
{
	ListCell *cell;

	for (;; wait_for_turn(run, false))
	{
		MovePlan *plan;

		if (!try_to_stop_ddl(run, request))
			continue;
		run->step = plan = plan_move(request, run->job->id);
		run->logged = NIL;
		foreach(cell, plan->rebuilds)
		{
			Rebuild *rebuild = lfirst(cell);

			if (rebuild->sources != NIL)
				run->logged = lappend(run->logged, rebuild);
		}
		if (try_to_start_logs(run, ShareRowExclusiveLock))
			break;
	}
}

static void
copy(Run *run)
{
	build_new_partitions(run->step, true);
	move_new_tables(run->step, run->job->schema);
}

/* Runs a round for each table, and returns the number of entries in all. */
static int64
catch_up_all(Run *run)
{
	int64 entries = 0;
	ListCell *cell;

	foreach(cell, run->logged)
		entries += catch_up(run->step, lfirst(cell));
	return entries;
}

static int64
checked_round(Run *run)
{
	MemoryContext step = MemoryContextSwitchTo(CurTransactionContext);
	int64 entries;

	check_sources(run);
	entries = catch_up_all(run);
	MemoryContextSwitchTo(step);
	drop_old_logs(run);
	return entries;
}

static bool
try_to_replace_logs(Run *run)
{
	return try_to_start_logs(run, AccessExclusiveLock);
}

static bool
swap(void *argument)
{
	Run *run = argument;
	ListCell *cell;

	if (!last_round_is_short(run))
		return false;
	(void) catch_up_all(run);
	foreach(cell, run->logged)
		drop_logs(lfirst(cell), 0);
	move_new_tables(run->step, InvalidOid);
	swap_partitions(run->step);
	return !dump_is_starting(run);
}

static bool
try_to_swap(Run *run)
{
	const MovePlan *plan = run->step;
	List *locks;

	if (!try_to_stop_ddl(run, plan->request))
		return false;
	plan_check_unchanged(plan, run->job->id);
	locks = want_scaffolding(locks_for(plan->request, "swap"));
	(void) catch_up_all(run);
	return try_on_rebuilds(run, locks, swap);
}

const Mover local_mover = {.describe = "prefixroute._describe_job",
						   .prepare = prepare,
						   .copy = copy,
						   .round = checked_round,
						   .has_long_log = has_long_log,
						   .try_to_replace_logs = try_to_replace_logs,
						   .try_to_swap = try_to_swap,
						   .recover = remove_scaffolding};
