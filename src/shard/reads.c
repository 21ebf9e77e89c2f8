/*
 * reads.c
 *		Keeps a statement on a sharded table from seeing writes that came after it began.
 *
 * postgres_fdw opens a cursor when a scan is first read, and again for each rescan.
 * To the shard these are new commands, which see all that the transaction has written:
 * the statement's own rows too, and those of a loop that the scan is feeding.
 *
 * So before a write is sent, each scan that it could change opens its cursor, and a scan
 * that is read more than once keeps its rows here.  That cannot be done for a scan whose
 * parameters are still to come.  writes.c holds rows back for those where it can.  If a
 * cursor is opened too late all the same, we raise an error.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "foreign/fdwapi.h"
#include "foreign/foreign.h"
#include "lib/ilist.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/resowner.h"
#include "utils/tuplestore.h"

#include "common/compat.h"
#include "shard.h"

/* Stands in for a foreign scan's callbacks. */
typedef struct WatchedScan
{
	FdwRoutine routine;
	FdwRoutine *next;
	ForeignScanState *node;
	Oid server;
	Oid mapped_user; /* a view's owner, or else "user" */
	List *leaves;
	List *parameters; /* ExprStates */
	bool is_fixed;	  /* it sends one and the same query, which is known from the start */
	bool is_open;
	bool has_ended;
	bool has_failed; /* in another statement, whose error may have been caught */

	Tuplestorestate *kept; /* each row's ctid and bytes */
	TupleTableSlot *kept_row;
	bool is_exhausted; /* "kept" has every row */

	SubTransactionId subtransaction;
	ResourceOwner owner;
	Oid user;
	dlist_node link;
	MemoryContextCallback on_release;
} WatchedScan;

typedef struct LastWrite
{
	Oid leaf;
	CommandId command;
	List *users; /* of all the transaction's writes */
} LastWrite;

static dlist_head scans = DLIST_STATIC_INIT(scans);
static HTAB *last_writes; /* of this transaction */
static List *causes;	  /* of cascades, likewise */

static WatchedScan *
scan_of(ForeignScanState *node)
{
	return (WatchedScan *) node->fdwroutine;
}

static void
forget_writes(void *arg)
{
	last_writes = NULL;
	causes = NIL;
}

/* Called once a write has been sent. */
void
reads_after_write(const ShardWrite *write)
{
	MemoryContext caller;
	LastWrite *last;
	bool found;

	if (last_writes == NULL)
	{
		static MemoryContextCallback at_end = {.func = forget_writes};
		HASHCTL options = {.keysize = sizeof(Oid),
						   .entrysize = sizeof(LastWrite),
						   .hcxt = TopTransactionContext};

		last_writes = hash_create("prefixroute writes", 16, &options,
								  HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
		MemoryContextRegisterResetCallback(TopTransactionContext, &at_end);
	}
	last = hash_search(last_writes, &write->leaf, HASH_ENTER, &found);
	if (!found)
		*last = (LastWrite){write->leaf, write->command, NIL};
	last->command = Max(last->command, write->command);
	caller = MemoryContextSwitchTo(TopTransactionContext);
	last->users = list_append_unique_oid(last->users, write->user);
	MemoryContextSwitchTo(caller);
	cascade_note(&causes, write, TopTransactionContext);
}

static LastWrite *
last_write(Oid leaf)
{
	return last_writes ? hash_search(last_writes, &leaf, HASH_FIND, NULL) : NULL;
}

static bool
was_written_since(Oid leaf, CommandId command)
{
	LastWrite *last = last_write(leaf);

	return last && last->command >= command;
}

/* Can a cascade, or a later command, have changed rows under the write's statement? */
bool
was_changed_indirectly(const ShardWrite *write)
{
	return was_written_since(write->leaf, write->command + 1) ||
		   cascade_reaches(causes, write->command, write->leaf, write->server,
						   write->user);
}

/* Each user mapping has its own connection, and so its own transaction on the shard. */
void
reads_refuse_other_mapping(Oid leaf, Oid server, Oid user)
{
	LastWrite *last = last_write(leaf);
	ListCell *cell;

	foreach(cell, last ? last->users : NIL)
	{
		if (lfirst_oid(cell) != user && GetUserMapping(lfirst_oid(cell), server)->umid !=
											GetUserMapping(user, server)->umid)
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot read foreign partition \"%s\" as role \"%s\"",
						   get_rel_name(leaf), GetUserNameFromId(user, false)),
					errdetail("This transaction has written to it as role \"%s\", whose "
							  "changes another user mapping does not show.",
							  GetUserNameFromId(lfirst_oid(cell), false)),
					errhint("Let both roles use the server's user mapping for PUBLIC."));
	}
}

/* The parts of one DELETE, each on a leaf of its own, do not disturb one another. */
static void
refuse_if_late(const WatchedScan *scan, bool only_reads)
{
	CommandId began = scan->node->ss.ps.state->es_snapshot->curcid;
	ListCell *cell;

	foreach(cell, scan->leaves)
	{
		writes_before_read(scan->node->ss.ps.state, lfirst_oid(cell), scan->server,
						   scan->mapped_user);
		reads_refuse_other_mapping(lfirst_oid(cell), scan->server, scan->mapped_user);
		if (was_written_since(lfirst_oid(cell), began) ||
			cascade_reaches(causes, only_reads ? began : began + 1, lfirst_oid(cell),
							scan->server, scan->mapped_user))
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot read foreign partition \"%s\" as it was when the "
						   "statement began",
						   get_rel_name(lfirst_oid(cell))),
					errdetail("This transaction has written to its shard since, and the "
							  "shard would show the changes."),
					errhint("Read into a temporary table first, and write from that."));
	}
}

static void
start_keeping(WatchedScan *scan)
{
	EState *estate = scan->node->ss.ps.state;
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	ResourceOwner current = CurrentResourceOwner;
	TupleDesc columns = CreateTemplateTupleDesc(2);

	TupleDescInitEntry(columns, 1, NULL, TIDOID, -1, 0);
	TupleDescInitEntry(columns, 2, NULL, BYTEAOID, -1, 0);
	scan->kept_row = MakeSingleTupleTableSlot(columns, &TTSOpsMinimalTuple);

	/* Its file must last as long as the scan, which may be another statement's. */
	CurrentResourceOwner = scan->owner;
	scan->kept = tuplestore_begin_heap(false, false, work_mem);
	CurrentResourceOwner = current;
	MemoryContextSwitchTo(caller);
}

/* A tuplestore would lose the ctid of a row that it was given as it is. */
static void
keep(WatchedScan *scan, TupleTableSlot *slot)
{
	HeapTuple row = ExecFetchSlotHeapTuple(slot, false, NULL);
	bytea *bytes = palloc(VARHDRSZ + row->t_len);
	Datum values[] = {PointerGetDatum(&row->t_self), PointerGetDatum(bytes)};
	bool nulls[] = {false, false};

	SET_VARSIZE(bytes, VARHDRSZ + row->t_len);
	memcpy(VARDATA(bytes), row->t_data, row->t_len);
	tuplestore_putvalues(scan->kept, scan->kept_row->tts_tupleDescriptor, values, nulls);
	pfree(bytes);
}

static bool
replay(WatchedScan *scan, TupleTableSlot *slot)
{
	MemoryContext caller = MemoryContextSwitchTo(slot->tts_mcxt);
	bool found = !tuplestore_ateof(scan->kept) &&
				 tuplestore_gettupleslot(scan->kept, true, false, scan->kept_row);

	if (found)
	{
		bool isnull;
		Datum ctid = slot_getattr(scan->kept_row, 1, &isnull);
		bytea *bytes =
			(bytea *) DatumGetPointer(slot_getattr(scan->kept_row, 2, &isnull));
		HeapTupleData row = {.t_len = VARSIZE_ANY_EXHDR(bytes),
							 .t_self = *(ItemPointer) DatumGetPointer(ctid),
							 .t_data = (HeapTupleHeader) VARDATA_ANY(bytes)};

		ExecStoreHeapTuple(heap_copytuple(&row), slot, true);
	}
	MemoryContextSwitchTo(caller);
	return found;
}

static TupleTableSlot *
fetch(WatchedScan *scan)
{
	bool opens = !scan->is_open;
	TupleTableSlot *slot;

	scan->is_open = true;
	if (opens)
		compute_parameters(&scan->node->ss.ps, scan->parameters);
	slot = scan->next->IterateForeignScan(scan->node);

	/* Not before: computing a parameter can run a WITH query that writes. */
	if (opens)
		refuse_if_late(scan, true);
	if (scan->kept && TupIsNull(slot))
		scan->is_exhausted = true;
	else if (scan->kept)
		keep(scan, slot);
	return slot;
}

static TupleTableSlot *
iterate(ForeignScanState *node)
{
	WatchedScan *scan = scan_of(node);
	TupleTableSlot *slot = node->ss.ss_ScanTupleSlot;

	if (scan->has_failed)
		ereport(ERROR, errcode(ERRCODE_INVALID_CURSOR_STATE),
				errmsg("cannot go on reading foreign partition \"%s\"",
					   get_rel_name(linitial_oid(scan->leaves))),
				errdetail("It was being read ahead of a write when an error occurred."));
	if (scan->kept && replay(scan, slot))
		return slot;
	return scan->is_exhausted ? ExecClearTuple(slot) : fetch(scan);
}

/* A nested loop or a subplan calls this before its first scan too. */
static void
rescan(ForeignScanState *node)
{
	WatchedScan *scan = scan_of(node);

	if (scan->kept)
	{
		tuplestore_rescan(scan->kept);
		return;
	}
	scan->next->ReScanForeignScan(node);
	scan->is_open = false;
	if (scan->is_fixed)
		start_keeping(scan);
}

static void
end(ForeignScanState *node)
{
	WatchedScan *scan = scan_of(node);

	scan->has_ended = true;
	if (scan->kept)
	{
		ExecDropSingleTupleTableSlot(scan->kept_row);
		tuplestore_end(scan->kept);
	}
	scan->next->EndForeignScan(node);
}

/* postgres_fdw closes its cursor when it is told that a parameter has changed. */
static void
fetch_all_and_close(WatchedScan *scan)
{
	PlanState *node = &scan->node->ss.ps;
	Bitmapset *changed = node->chgParam;

	while (!scan->is_exhausted)
	{
		CHECK_FOR_INTERRUPTS();
		(void) fetch(scan);
	}
	node->chgParam = bms_make_singleton(0);
	scan->next->ReScanForeignScan(scan->node);
	node->chgParam = changed;
}

/* What the shard does now would be undone with a savepoint that the scan outlives. */
static bool
is_in_younger_savepoint(const WatchedScan *scan)
{
	return scan->subtransaction < GetCurrentSubTransactionId();
}

static void
open_early(WatchedScan *scan)
{
	MemoryContext caller = MemoryContextSwitchTo(scan->node->ss.ps.state->es_query_cxt);

	if (scan->kept == NULL)
		start_keeping(scan);
	scan->has_failed = true;
	(void) fetch(scan);
	if (is_in_younger_savepoint(scan))
		fetch_all_and_close(scan);
	scan->has_failed = false;
	tuplestore_rescan(scan->kept);
	MemoryContextSwitchTo(caller);
}

/* Its row locks must last, and its parameters must not be computed as another role. */
static bool
can_open_early(const WatchedScan *scan)
{
	const PlanState *node = &scan->node->ss.ps;

	return scan->is_fixed && !scan->is_open && !scan->has_ended &&
		   (node->state->es_plannedstmt->rowMarks == NIL ||
			!is_in_younger_savepoint(scan)) &&
		   (((ForeignScan *) node->plan)->fdw_exprs == NIL || scan->user == GetUserId());
}

/* Called before a write is sent. */
void
reads_before_write(const ShardWrite *write)
{
	dlist_iter each;

	dlist_foreach(each, &scans)
	{
		WatchedScan *scan = dlist_container(WatchedScan, link, each.cur);

		if (scan->server == write->server && can_open_early(scan) &&
			(write->causes != NIL || list_member_oid(scan->leaves, write->leaf)))
			open_early(scan);
	}
}

/* An UPDATE or DELETE that the shard runs whole both reads and writes. */
static TupleTableSlot *
iterate_direct_modify(ForeignScanState *node)
{
	WatchedScan *scan = scan_of(node);
	ShardWrite write;
	TupleTableSlot *slot;

	if (scan->is_open)
		return scan->next->IterateDirectModify(node);
	scan->is_open = true;
	write = write_to(node->ss.ps.state, node->resultRelInfo,
					 ((ForeignScan *) node->ss.ps.plan)->operation);
	reads_refuse_other_mapping(write.leaf, write.server, write.user);
	reads_before_write(&write);
	compute_parameters(&node->ss.ps, scan->parameters);
	slot = scan->next->IterateDirectModify(node);
	refuse_if_late(scan, false);
	writer_note_whole(node->resultRelInfo, &write);
	return slot;
}

/* An asynchronous scan that finds no row is never iterated. */
static void
request(AsyncRequest *wish)
{
	WatchedScan *scan = scan_of((ForeignScanState *) wish->requestee);

	if (!scan->is_open)
	{
		compute_parameters(wish->requestee, scan->parameters);
		refuse_if_late(scan, true);
	}
	scan->is_open = true;
	scan->next->ForeignAsyncRequest(wish);
}

bool
reads_are_watched(void)
{
	return !dlist_is_empty(&scans);
}

/* Does the statement have a scan that cannot be opened early? */
bool
reads_come_late(const EState *estate)
{
	dlist_iter each;

	dlist_foreach(each, &scans)
	{
		const WatchedScan *scan = dlist_container(WatchedScan, link, each.cur);

		if (scan->node->ss.ps.state == estate && !scan->is_fixed &&
			((ForeignScan *) scan->node->ss.ps.plan)->operation == CMD_SELECT)
			return true;
	}
	return false;
}

static void
release(void *scan)
{
	dlist_delete(&((WatchedScan *) scan)->link);
}

/* A cursor that has failed keeps its memory, but can never be run again. */
static void
owner_released(ResourceReleasePhase phase, bool commits, bool is_top, void *arg)
{
	dlist_iter each;

	dlist_foreach(each, &scans)
	{
		WatchedScan *scan = dlist_container(WatchedScan, link, each.cur);

		scan->has_ended |= scan->owner == CurrentResourceOwner;
	}
}

/* Not when the library is loaded: each statement of the session would pay for it. */
static void
follow_owners(void)
{
	static bool is_registered;

	if (!is_registered)
		RegisterResourceReleaseCallback(owner_released, NULL);
	is_registered = true;
}

static void
watch(ForeignScanState *node)
{
	ForeignScan *plan = (ForeignScan *) node->ss.ps.plan;
	EState *estate = node->ss.ps.state;
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	WatchedScan *scan = palloc(sizeof(WatchedScan));

	*scan = (WatchedScan){
		.routine = *node->fdwroutine,
		.next = node->fdwroutine,
		.node = node,
		.server = plan->fs_server,
		.parameters = ExecInitExprList(plan->fdw_exprs, &node->ss.ps),
		.is_fixed = plan->operation == CMD_SELECT && !node->ss.ps.async_capable &&
					!has_late_parameter((Node *) plan->fdw_exprs, estate),
		.subtransaction = GetCurrentSubTransactionId(),
		.owner = CurrentResourceOwner,
		.user = GetUserId(),
		.mapped_user = GetUserId(),
		.on_release = {.func = release, .arg = scan},
	};
	for (int i = -1; (i = bms_next_member(plan->fs_relids, i)) >= 0;)
	{
		const RangeTblEntry *entry = exec_rt_fetch(i, estate);

		if (entry->relkind != RELKIND_FOREIGN_TABLE)
			continue;
		scan->leaves = lappend_oid(scan->leaves, entry->relid);
		if (OidIsValid(scan_user(plan, entry)))
			scan->mapped_user = scan_user(plan, entry);
	}
	if (scan->leaves != NIL && is_shard_leaf(linitial_oid(scan->leaves)))
	{
		scan->routine.IterateForeignScan = iterate;
		scan->routine.ReScanForeignScan = rescan;
		scan->routine.EndForeignScan = end;
		scan->routine.IterateDirectModify = iterate_direct_modify;
		scan->routine.ForeignAsyncRequest = request;
		node->fdwroutine = &scan->routine;
		follow_owners();
		dlist_push_tail(&scans, &scan->link);
		MemoryContextRegisterResetCallback(estate->es_query_cxt, &scan->on_release);
	}
	MemoryContextSwitchTo(caller);
}

/* Watches the foreign scans of a plan that has been initialized, and not yet run. */
bool
reads_watch_plan(PlanState *node, void *context)
{
	if (node == NULL)
		return false;
	if (!IsA(node, ForeignScanState))
		return planstate_tree_walker(node, reads_watch_plan, context);

	/* The plan below a foreign join serves only to recheck rows. */
	if (((ForeignScanState *) node)->fdwroutine->IterateForeignScan != iterate)
		watch((ForeignScanState *) node);
	return false;
}

static bool
uses_shards(const PlannedStmt *statement)
{
	bool has_foreign_table = false;
	ListCell *cell;

	foreach(cell, statement->rtable)
		has_foreign_table |=
			lfirst_node(RangeTblEntry, cell)->relkind == RELKIND_FOREIGN_TABLE;
	foreach(cell, has_foreign_table ? statement->rtable : NIL)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION &&
			entry->relkind == RELKIND_PARTITIONED_TABLE && table_is_sharded(entry->relid))
			return true;
	}
	return false;
}

/* Called once the executor has started.  Planning such a scan has loaded the library. */
void
reads_watch(QueryDesc *query)
{
	ListCell *cell;

	if ((query->estate->es_top_eflags & EXEC_FLAG_EXPLAIN_ONLY) ||
		!uses_shards(query->plannedstmt))
		return;
	(void) reads_watch_plan(query->planstate, NULL);
	foreach(cell, query->estate->es_subplanstates)
		(void) reads_watch_plan(lfirst(cell), NULL);
}
