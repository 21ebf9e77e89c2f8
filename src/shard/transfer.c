/*
 * transfer.c
 *		The steps of a concurrent move between servers, as their coordinator runs them.
 *
 * Each database does its own part, and this one passes the rows between them.  The commit
 * of this database's swap decides the step: see src/move/README.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "move/run.h"
#include "transfer.h"

/* While reads are stopped, a server that is silent for this long counts as lost. */
#define LONGEST_WAIT_AT_SWAP_MS 10000

/* Servers are names, or NULL for this database. */
typedef struct Transfer
{
	const char *request;
	const char *plan;
	const char *token;
	List *shards;  /* the other servers that take part */
	List *sources; /* the server of each old leaf */
	List *targets; /* and of each new one */
} Transfer;

/* "arguments" follow the token, and may have a $1: see link_run(). */
static char *
command_for(const Transfer *transfer, const char *function, const char *arguments)
{
	return psprintf("SELECT prefixroute.%s(%s%s)", function,
					quote_literal_cstr(transfer->token), arguments);
}

static char *
call(const Transfer *transfer, const char *server, const char *function,
	 const char *arguments)
{
	link_begin(server);
	return link_run(server, command_for(transfer, function, arguments), NULL);
}

/* Stops at the first server that returns false. */
static bool
call_each(const Transfer *transfer, List *servers, const char *function,
		  const char *arguments)
{
	ListCell *cell;

	foreach(cell, servers)
	{
		if (call(transfer, lfirst(cell), function, arguments)[0] != 't')
			return false;
	}
	return true;
}

/* Calls a function in every part, and commits on the shards. */
static bool
call_parts(const Transfer *transfer, const char *function)
{
	bool done =
		call_each(transfer, lcons(NULL, list_copy(transfer->shards)), function, "");

	links_commit();
	return done;
}

static char *
plan_transfer(const Run *run, const char *request)
{
	return query_value(
		"SELECT prefixroute._plan_transfer($1::prefixroute._request, $2::integer)",
		request, run->job->id, NULL);
}

/* The list is "shards", "old" or "new". */
static List *
servers_of(const Transfer *transfer, const char *list)
{
	List *servers = NIL;
	ListCell *cell;

	foreach(cell, query_rows("SELECT prefixroute._transfer_servers($1::jsonb, $2)",
							 transfer->plan, list, NULL))
		servers = lappend(servers, ((char **) lfirst(cell))[0]);
	return servers;
}

static bool
try_to_log(Run *run)
{
	if (!call_parts(run->step, "_log_part"))
	{
		locks_failed_elsewhere(&run->locker);
		return false;
	}
	locks_done(&run->locker);
	return true;
}

static void
prepare(Run *run, const char *request)
{
	Transfer *transfer = palloc0(sizeof(Transfer));

	links_keep(true);
	while (!try_to_stop_ddl(run, request))
		wait_for_turn(run, false);
	run->step = transfer;
	transfer->request = request;
	transfer->plan = plan_transfer(run, request);
	transfer->shards = servers_of(transfer, "shards");
	transfer->sources = servers_of(transfer, "old");
	transfer->targets = servers_of(transfer, "new");
	transfer->token = query_value("SELECT pg_catalog.gen_random_uuid()", NULL);

	/* Our record comes first, so that whatever a shard makes can be found again. */
	(void) query_value("SELECT prefixroute._begin_part($1, $2::jsonb)", transfer->token,
					   transfer->plan, NULL);
	run->logged = part_sources();
	ForceSyncCommit();
	next_transaction();
	(void) query_value("SELECT prefixroute._begin_shard_parts($1, $2::jsonb)",
					   transfer->token, transfer->plan, NULL);
	next_transaction();
	while (!try_to_log(run))
		wait_for_turn(run, false);
}

static int
next_number(char **text)
{
	int number = (int) strtol(*text, text, 10);

	if (**text != ' ' && **text != '\n')
		elog(ERROR, "a batch of rows is malformed");
	++*text;
	return number;
}

/*
 * Sends each piece to its target, and counts its rows or keys.  A shard loads the last
 * one while the next batch is read.
 */
static void
deliver(const Transfer *transfer, char *pieces, int64 counts[2])
{
	const char *end = pieces + strlen(pieces);

	while (pieces < end)
	{
		int target = next_number(&pieces);
		bool deletes = next_number(&pieces) != 0;
		int rows = next_number(&pieces);
		int bytes = next_number(&pieces);
		const char *server;

		if (target < 1 || target > list_length(transfer->targets) || bytes < 0 ||
			bytes > end - pieces)
			elog(ERROR, "a batch of rows is malformed");
		server = list_nth(transfer->targets, target - 1);
		link_begin(server);
		link_post(
			server,
			command_for(transfer, "_write_part",
						psprintf(", %d, %s, $1", target, deletes ? "true" : "false")),
			pnstrdup(pieces, bytes));
		counts[deletes] += rows;
		pieces += bytes;
	}
}

/* Passes on all of an old leaf's rows, or those in its log.  Returns the keys in that. */
static int64
pass_rows(const Transfer *transfer, int source, bool is_round)
{
	MemoryContext per_batch = AllocSetContextCreate(
		CurrentMemoryContext, "prefixroute batch", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(per_batch);
	int64 keys = 0;

	for (bool has_more = true; has_more; MemoryContextReset(per_batch))
	{
		char *batch =
			call(transfer, list_nth(transfer->sources, source - 1), "_read_part",
				 psprintf(", %d, %s", source, is_round ? "true" : "false"));
		int64 counts[2] = {0, 0};

		has_more = next_number(&batch) != 0;
		deliver(transfer, batch, counts);
		keys += counts[true];
		if (!is_round)
			job_count_rows(counts[false]);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(per_batch);
	return keys;
}

static void
copy(Run *run)
{
	const Transfer *transfer = run->step;

	for (int source = 1; source <= list_length(transfer->sources); source++)
	{
		(void) call(transfer, list_nth(transfer->sources, source - 1), "_check_part", "");
		(void) pass_rows(transfer, source, false);
		links_commit();
		next_transaction();
	}
	(void) call_parts(transfer, "_index_part");
}

static int64
pass_changes(const Transfer *transfer)
{
	int64 entries = 0;

	for (int source = 1; source <= list_length(transfer->sources); source++)
		entries += pass_rows(transfer, source, true);
	return entries;
}

/* The commits need no order: if one fails, the whole step is done again. */
static int64
run_round(Run *run)
{
	const Transfer *transfer = run->step;
	MemoryContext step = MemoryContextSwitchTo(CurTransactionContext);
	int64 entries;

	(void) call_parts(transfer, "_check_part");
	entries = pass_changes(transfer);
	links_commit();
	MemoryContextSwitchTo(step);
	return entries;
}

static bool
any_log_is_long(Run *run)
{
	return !call_parts(run->step, "_part_log_is_short");
}

/* Under this database's locks.  Nothing here commits, so it can all be rolled back. */
static bool
swap(void *argument)
{
	Run *run = argument;
	const Transfer *transfer = run->step;
	ListCell *cell;

	if (!last_round_is_short(run) || dump_is_starting(run) ||
		!call_each(transfer, transfer->shards, "_lock_part", ", 'swap'"))
		return false;
	(void) pass_changes(transfer);
	foreach(cell, transfer->shards)
		link_post(lfirst(cell), command_for(transfer, "_seal_part", ""), NULL);
	(void) call(transfer, NULL, "_switch_part", "");
	return true;
}

static bool
try_to_lock_and_swap(Run *run)
{
	const Transfer *transfer = run->step;
	List *locks = want_scaffolding(part_locks(transfer->token));

	if (!try_to_stop_ddl(run, transfer->request))
		return false;
	if (!call_each(transfer, transfer->shards, "_lock_part", ", 'ddl'"))
	{
		locks_failed_elsewhere(&run->locker);
		return false;
	}
	(void) call(transfer, NULL, "_check_part", "");
	if (strcmp(transfer->plan, plan_transfer(run, transfer->request)) != 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("the tables, or objects that they use, were changed during the move"),
			errdetail("The copy no longer fits, and was not used.  No row is lost."));
	(void) pass_changes(transfer);

	/* A shard that loses us without a word must not keep its locks for long. */
	links_run_in_transactions("SET LOCAL idle_in_transaction_session_timeout = '30s'");
	links_run_in_transactions("SAVEPOINT swap");
	links_limit_waits(LONGEST_WAIT_AT_SWAP_MS);
	if (locks_try(&run->locker, locks, swap, run))
		return true;
	links_limit_waits(0);
	links_run_in_transactions("ROLLBACK TO swap");
	links_run_in_transactions(command_for(transfer, "_hold_part_locks", ", false"));
	return false;
}

static bool
try_to_swap(Run *run)
{
	const Transfer *transfer = run->step;

	if (!try_to_lock_and_swap(run))
	{
		links_commit();
		return false;
	}
	locks_done(&run->locker);
	part_hold_locks(transfer->token);
	job_step_done();

	/* From the seal to the last switch the rows have no name, so a cancel must wait. */
	HOLD_CANCEL_INTERRUPTS();
	links_commit();
	ForceSyncCommit();
	next_transaction();

	/*
	 * Our readers wait for every shard, not only for those that get leaves.  If one took
	 * a snapshot there before that shard's switch, it would get a serialization failure.
	 */
	if (!links_run_together(transfer->shards,
							command_for(transfer, "_settle_part", ", true")))
		elog(ERROR, "a shard has lost its locks");
	part_release_locks();
	links_limit_waits(0);
	RESUME_CANCEL_INTERRUPTS();
	return true;
}

/* Carries the last step through if it was decided, and takes it back if not. */
static void
end_step(Run *run)
{
	links_keep(true);
	run->logged = NIL;
	(void) query_value("SELECT prefixroute._settle_shard_parts($1::integer, $2::boolean)",
					   run->job->id, run->is_cancelled ? "true" : "false", NULL);
	remove_scaffolding(run);
	(void) query_value("SELECT prefixroute._end_transfer($1::integer)", run->job->id,
					   NULL);
	links_keep(false);
	next_transaction();
}

void
transfer_init(void)
{
	static const Mover mover = {.describe = "prefixroute._describe_transfers",
								.prepare = prepare,
								.copy = copy,
								.round = run_round,
								.has_long_log = any_log_is_long,
								.try_to_replace_logs = try_to_log,
								.try_to_swap = try_to_swap,
								.end_step = end_step,
								.recover = end_step};

	set_mover_of_sharded_tables(&mover);
}
