/*
 * concurrent.c
 *		Runs a job while writes go on, in steps of many transactions each.
 *
 * A step prepares (starts its logs), copies, catches up and swaps.  A Mover does each of
 * those: the one in local_step.c, or for a sharded table the one in src/shard.  A job
 * that is resumed drops what its last step left, and does that step again.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "run.h"

PG_FUNCTION_INFO_V1(prefixroute_start_job);
PG_FUNCTION_INFO_V1(prefixroute_resume_job);
PG_FUNCTION_INFO_V1(prefixroute_cancel_job);

/*
 * The job gives up after this many rounds in a row that were each longer than the last.
 */
#define ROUNDS_OUTRUN 10

#define MS_BETWEEN_IDLE_ROUNDS 500

static const Mover *sharded_mover;

void
set_mover_of_sharded_tables(const Mover *mover)
{
	sharded_mover = mover;
}

/* Every transaction here has one active snapshot, which catalog changes need. */
void
next_transaction(void)
{
	PopActiveSnapshot();
	SPI_commit();
	PushActiveSnapshot(GetTransactionSnapshot());
}

static int64
commit_round(Run *run)
{
	int64 entries = run->mover->round(run);

	run->caught_up = GetCurrentTimestamp();
	next_transaction();
	return entries;
}

/* After a failed try.  We hold no lock meanwhile, and keep up if there is a copy. */
void
wait_for_turn(Run *run, bool has_copy)
{
	next_transaction();
	while (!locks_wait(&run->locker))
	{
		next_transaction();
		if (has_copy && TimestampDifferenceExceeds(run->caught_up, GetCurrentTimestamp(),
												   MS_BETWEEN_IDLE_ROUNDS))
			(void) commit_round(run);
	}
}

/* Runs rounds until they are short, or at least as short as they will get. */
static void
close_in(Run *run)
{
	int64 before = PG_INT64_MAX;
	int outrun = 0;

	for (;;)
	{
		int64 entries = commit_round(run);

		if (entries < ENTRIES_AT_SWAP ||
			(entries >= before && entries < 10L * ENTRIES_AT_SWAP))
			return;
		outrun = entries >= before ? outrun + 1 : 0;
		if (outrun == ROUNDS_OUTRUN)
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("rows are written faster than the move can follow"),
					errhint("Resume it at a quieter time."));
		job_enter_phase("catch up");
		progress_notice("move %s: caught up with %lld changes", run->job->id,
						(long long) entries);
		before = entries;
	}
}

static void
run_step(Run *run, const char *request)
{
	const Mover *mover = run->mover;

	job_enter_phase("prepare");
	mover->prepare(run, request);
	next_transaction();
	job_enter_phase("copy");
	mover->copy(run);
	next_transaction();
	job_enter_phase("catch up");
	for (;;)
	{
		close_in(run);
		if (!mover->has_long_log(run))
		{
			job_enter_phase("swap");
			if (mover->try_to_swap(run))
				break;
		}
		else if (mover->try_to_replace_logs(run))
		{
			next_transaction();
			continue;
		}
		wait_for_turn(run, true);
	}
	job_step_done();
	next_transaction();
	if (mover->end_step)
		mover->end_step(run);
}

void
remove_scaffolding(Run *run)
{
	while (!try_to_drop_scaffolding(run))
		wait_for_turn(run, false);
	next_transaction();
}

static void
name_job(void *id)
{
	if (geterrcode() != ERRCODE_SUCCESSFUL_COMPLETION)
		errcontext("move %s, which prefixroute.resume_move(%s) goes on with, and "
				   "prefixroute.cancel_move(%s) removes",
				   (char *) id, (char *) id, (char *) id);
}

/* The query returns a row if the job is on a sharded table. */
static const Mover *
mover_if(const char *query, const char *argument)
{
	return query_value(query, argument, NULL) ? sharded_mover : &local_mover;
}

static void
run_job(const Job *job, bool cleans_up, bool finishes)
{
	ErrorContextCallback context = {error_context_stack, name_job, job->id};
	Run run = {
		.job = job, .is_cancelled = !finishes, .locker.memory = CurrentMemoryContext};
	MemoryContext step = AllocSetContextCreate(CurrentMemoryContext, "prefixroute step",
											   ALLOCSET_DEFAULT_SIZES);

	next_transaction();
	error_context_stack = &context;
	run.mover = mover_if(
		"SELECT 1 FROM prefixroute._jobs WHERE id OPERATOR(pg_catalog.=) $1::integer "
		"AND is_sharded",
		job->id);
	if (cleans_up)
	{
		job_enter_phase("clean up");
		run.mover->recover(&run);
	}
	while (finishes)
	{
		MemoryContext caller = MemoryContextSwitchTo(step);
		char *request =
			query_value("SELECT prefixroute._next_request($1::integer)", job->id, NULL);

		if (request)
			run_step(&run, request);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(step);
		finishes = request != NULL;
	}
	error_context_stack = context.previous;
}

static void
begin_procedure(FunctionCallInfo fcinfo)
{
	CallContext *call = (CallContext *) fcinfo->context;

	if (call == NULL || !IsA(call, CallContext) || call->atomic)
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("a concurrent move cannot run inside a transaction block"),
				errdetail("It commits as it goes."),
				errhint("Send the CALL by itself, in autocommit mode."));
	for (int i = 0; i < PG_NARGS(); i++)
	{
		if (PG_ARGISNULL(i))
			ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
					errmsg("arguments must not be NULL"));
	}
	SPI_connect_ext(SPI_OPT_NONATOMIC);

	/* The caller's own locks and snapshots must not last through the move. */
	SPI_commit();
	PushActiveSnapshot(GetTransactionSnapshot());
}

static Datum
end_procedure(bool is_finished)
{
	job_drop(is_finished);
	next_transaction();
	job_release();
	PopActiveSnapshot();
	SPI_finish();
	PG_RETURN_VOID();
}

/* CALL _start_job(kind text, tbl oid, requests text), for a prefixroute._request[] */
Datum
prefixroute_start_job(PG_FUNCTION_ARGS)
{
	char *kind = PG_ARGISNULL(0) ? NULL : text_to_cstring(PG_GETARG_TEXT_PP(0));
	char *requests = PG_ARGISNULL(2) ? NULL : text_to_cstring(PG_GETARG_TEXT_PP(2));
	Run run = {0};
	const Job *job;

	begin_procedure(fcinfo);

	/* Two jobs that start together must see each other. */
	run.locker.memory = CurrentMemoryContext;
	for (;; wait_for_turn(&run, false))
	{
		bool is_locked = true;
		ListCell *cell;

		foreach(
			cell,
			query_rows(
				"SELECT pg_catalog.unnest($1::prefixroute._request[])::pg_catalog.text",
				requests, NULL))
			is_locked = is_locked && try_to_stop_ddl(&run, ((char **) lfirst(cell))[0]);
		if (is_locked)
			break;
	}
	run.mover =
		mover_if("SELECT 1 WHERE prefixroute._spans_servers($1::prefixroute._request[])",
				 requests);
	job = job_create(query_value(
		psprintf("SELECT %s($1, $2::pg_catalog.oid, $3::prefixroute._request[])",
				 run.mover->describe),
		kind, oid_text(PG_GETARG_OID(1)), requests, NULL));
	ereport(NOTICE, errmsg("move %s has started", job->id));
	run_job(job, false, true);
	return end_procedure(true);
}

static Datum
take_over(FunctionCallInfo fcinfo, bool finishes)
{
	begin_procedure(fcinfo);
	(void) query_value("SELECT prefixroute._require_own_job($1::integer)",
					   psprintf("%d", PG_GETARG_INT32(0)), NULL);
	run_job(job_claim(PG_GETARG_INT32(0)), true, finishes);
	return end_procedure(finishes);
}

/* CALL resume_move(id integer) */
Datum
prefixroute_resume_job(PG_FUNCTION_ARGS)
{
	return take_over(fcinfo, true);
}

/* CALL cancel_move(id integer) */
Datum
prefixroute_cancel_job(PG_FUNCTION_ARGS)
{
	return take_over(fcinfo, false);
}
