/*
 * writes.c
 *		Follows a statement that writes to a sharded table, and gives each foreign
 *		partition that it reaches to writer.c.
 *
 * This is set up as the statement begins to run.  For an INSERT that is the first
 * moment at which the library is sure to be loaded: core looks at the table's partition
 * key only as the executor starts.
 *
 * Core prepares a partition for an INSERT when the first row is routed to it, and calls
 * no hook then.  So we watch the rows on their way into the ModifyTable node, and route
 * each foreign partition's first row ourselves.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "executor/execPartition.h"
#include "executor/executor.h"
#include "foreign/fdwapi.h"
#include "foreign/foreign.h"
#include "lib/ilist.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"
#include "utils/rel.h"
#include "utils/tuplestore.h"

#include "common/compat.h"
#include "upsert.h"
#include "writer.h"

/* Stands in for the plan that feeds one ModifyTable node. */
typedef struct Feed
{
	ModifyTableState *modify;
	ExecProcNodeMtd next;
	Changes *changes; /* shared by the parts of a statement */
	int trigger_depth;
	bool is_running;   /* it is computing a row */
	bool *is_prepared; /* for an INSERT, by partition */
	int routed_seen;   /* otherwise, how many of the statement's routed partitions */

	bool is_read_between_rows; /* so a row must not wait in a batch */
	bool holds_back;		   /* no row is written until all have been computed */
	Tuplestorestate *held;
	TupleTableSlot *held_row;
	TupleTableSlot *result;

	dlist_node link;
	MemoryContextCallback on_release;
} Feed;

static dlist_head feeds = DLIST_STATIC_INIT(feeds);

static bool
is_upsert_with_update(const ModifyTableState *modify)
{
	return ((ModifyTable *) modify->ps.plan)->onConflictAction == ONCONFLICT_UPDATE;
}

/* Does another part of the statement write to the table, and is one of the two an upsert?
 */
static bool
shares_table_with_upsert(const Feed *feed)
{
	const ModifyTableState *own = feed->modify;
	dlist_iter each;

	dlist_foreach(each, &feeds)
	{
		const ModifyTableState *other = dlist_container(Feed, link, each.cur)->modify;

		if (other != own && other->ps.state == own->ps.state &&
			other->rootResultRelInfo->ri_RelationDesc ==
				own->rootResultRelInfo->ri_RelationDesc &&
			(is_upsert_with_update(own) || is_upsert_with_update(other)))
			return true;
	}
	return false;
}

static void
take_over(const Feed *feed, ResultRelInfo *leaf)
{
	ModifyTableState *modify = feed->modify;
	bool is_shared = shares_table_with_upsert(feed);

	writer_begin(modify, leaf, feed->changes,
				 is_shared ||
					 (is_upsert_with_update(modify) && !inserts_one_row(modify)));

	/* Rows must reach the shard in the order in which they were computed. */
	if (is_shared || feed->is_read_between_rows)
		leaf->ri_BatchSize = 1;
}

/*
 * Core would look for the conflict's index on the partition, and postgres_fdw would
 * refuse DO UPDATE.  So they prepare it for a plain INSERT.
 */
static void
prepare_leaf(Feed *feed, TupleTableSlot *row)
{
	ModifyTableState *modify = feed->modify;
	ModifyTable *plan = (ModifyTable *) modify->ps.plan;
	ModifyTable plain = *plan;
	ResultRelInfo *leaf;

	plain.onConflictAction = ONCONFLICT_NONE;
	if (plan->arbiterIndexes != NIL)
		modify->ps.plan = &plain.plan;
	leaf = ExecFindPartition(modify, modify->rootResultRelInfo,
							 modify->mt_partition_tuple_routing, row, modify->ps.state);
	modify->ps.plan = &plan->plan;
	take_over(feed, leaf);
}

static void
route_ahead(Feed *feed, TupleTableSlot *row)
{
	EState *estate = feed->modify->ps.state;
	Relation table = feed->modify->rootResultRelInfo->ri_RelationDesc;
	PartitionKey key = RelationGetPartitionKey(table);
	PartitionDesc partitions =
		PartitionDirectoryLookup(estate->es_partition_directory, table);
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(estate));
	bool isnull;
	Datum value = slot_getattr(row, key->partattrs[0], &isnull);
	uint64 hash = compute_partition_hash_value(1, key->partsupfunc, key->partcollation,
											   &value, &isnull);
	int index =
		partitions->nparts == 0
			? -1
			: partitions->boundinfo->indexes[hash % partitions->boundinfo->nindexes];

	MemoryContextSwitchTo(estate->es_query_cxt);
	if (feed->is_prepared == NULL)
		feed->is_prepared = palloc0(partitions->nparts * sizeof(bool));
	if (index >= 0 && !feed->is_prepared[index])
	{
		feed->is_prepared[index] = true;
		if (get_rel_relkind(partitions->oids[index]) == RELKIND_FOREIGN_TABLE)
			prepare_leaf(feed, row);
	}
	MemoryContextSwitchTo(caller);
}

/*
 * UPDATE and MERGE can send a row to a foreign partition that they do not scan.  We
 * learn of that only afterwards, when it is too late to check a policy.
 */
static void
notice_routed_rows(Feed *feed)
{
	EState *estate = feed->modify->ps.state;
	List *routed = estate->es_tuple_routing_result_relations;
	ListCell *option;

	for (; feed->routed_seen < list_length(routed); feed->routed_seen++)
	{
		ResultRelInfo *leaf = list_nth(routed, feed->routed_seen);
		ShardWrite write;

		if (leaf->ri_FdwRoutine == NULL ||
			leaf->ri_RootResultRelInfo != feed->modify->rootResultRelInfo)
			continue;
		foreach(option, leaf->ri_WithCheckOptions)
		{
			if (lfirst_node(WithCheckOption, option)->kind != WCO_VIEW_CHECK)
				ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot move or merge a row into foreign partition \"%s\" "
							   "under row-level security",
							   RelationGetRelationName(leaf->ri_RelationDesc)),
						errhint("Use DELETE and INSERT."));
		}
		write = write_to(estate, leaf, CMD_INSERT);
		reads_after_write(&write);
	}
}

static TupleTableSlot *
next_held_row(Feed *feed, PlanState *source)
{
	if (feed->held == NULL)
	{
		TupleDesc columns = ExecGetResultType(source);
		TupleTableSlot *row;

		feed->held = tuplestore_begin_heap(false, false, work_mem);
		feed->held_row =
			ExecInitExtraTupleSlot(source->state, columns, &TTSOpsMinimalTuple);

		/* Core has compiled its expressions for the source's kind of slot. */
		feed->result = ExecInitExtraTupleSlot(source->state, columns,
											  ExecGetResultSlotOps(source, NULL));
		while (row = feed->next(source), !TupIsNull(row))
			tuplestore_puttupleslot(feed->held, row);
	}
	if (tuplestore_gettupleslot(feed->held, true, false, feed->held_row))
		return ExecCopySlot(feed->result, feed->held_row);
	tuplestore_end(feed->held);
	feed->holds_back = false;
	return NULL;
}

static Feed *
feed_from(const PlanState *source)
{
	dlist_iter each;

	dlist_foreach(each, &feeds)
	{
		Feed *feed = dlist_container(Feed, link, each.cur);

		if (outerPlanState(feed->modify) == source)
			return feed;
	}
	return NULL;
}

static TupleTableSlot *
next_row(PlanState *source)
{
	Feed *feed = feed_from(source);
	bool is_insert = feed->modify->operation == CMD_INSERT;
	TupleTableSlot *row;

	if (!is_insert)
		notice_routed_rows(feed);
	feed->is_running = true;
	PG_TRY();
	{
		row = feed->holds_back ? next_held_row(feed, source) : feed->next(source);
	}
	PG_FINALLY();
	{
		feed->is_running = false;
	}
	PG_END_TRY();
	if (is_insert && feed->modify->mt_partition_tuple_routing && !TupIsNull(row))
		route_ahead(feed, row);
	return row;
}

static int
trigger_depth(void)
{
	return DatumGetInt32(OidFunctionCall0(F_PG_TRIGGER_DEPTH));
}

static void
release(void *feed)
{
	dlist_delete(&((Feed *) feed)->link);
}

/* A partition that is written by its own name may be one that a scan has yet to read. */
static bool
needs_watching(Relation table)
{
	if (table->rd_rel->relkind == RELKIND_FOREIGN_TABLE)
		return table->rd_rel->relispartition && reads_are_watched();
	return table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE &&
		   table_is_sharded(RelationGetRelid(table));
}

/* Adds the node's Feed to "others", those of the same statement, if it needs one. */
static List *
watch(List *others, ModifyTableState *modify)
{
	EState *estate = modify->ps.state;
	PlanState *source = outerPlanState(modify);
	Feed *feed;

	if (!needs_watching(modify->rootResultRelInfo->ri_RelationDesc) ||
		feed_from(source) != NULL)
		return others;
	feed = palloc(sizeof(Feed));
	*feed = (Feed){
		.modify = modify,
		.next = source->ExecProcNodeReal,
		.trigger_depth = trigger_depth(),
		.changes = others ? ((Feed *) linitial(others))->changes : changes_begin(estate),

		/* A scan that is itself the shard's UPDATE or DELETE writes as it is read. */
		.holds_back =
			bms_is_empty(((ModifyTable *) modify->ps.plan)->fdwDirectModifyPlans) &&
			reads_come_late(estate),
		.on_release = {.func = release, .arg = feed},
	};
	ExecSetExecProcNode(source, next_row);
	dlist_push_head(&feeds, &feed->link);
	MemoryContextRegisterResetCallback(estate->es_query_cxt, &feed->on_release);
	return lappend(others, feed);
}

/* Called each time that the executor is about to run a statement. */
void
writes_watch(QueryDesc *query)
{
	MemoryContext caller = MemoryContextSwitchTo(query->estate->es_query_cxt);
	List *added = NIL;
	ListCell *cell;

	if (IsA(query->planstate, ModifyTableState))
		added = watch(added, (ModifyTableState *) query->planstate);
	foreach(cell, query->estate->es_auxmodifytables)
		added = watch(added, lfirst(cell));
	foreach(cell, added)
	{
		const Feed *feed = lfirst(cell);

		for (int i = 0; i < feed->modify->mt_nrels; i++)
		{
			if (feed->modify->resultRelInfo[i].ri_FdwRoutine)
				take_over(feed, &feed->modify->resultRelInfo[i]);
		}
	}
	MemoryContextSwitchTo(caller);
}

static void
refuse_if_nested(List *targets)
{
	ListCell *cell;

	foreach(cell, targets)
	{
		const ResultRelInfo *leaf = lfirst(cell);
		Oid table;

		if (leaf->ri_FdwRoutine == NULL || leaf->ri_RootResultRelInfo == NULL ||
			has_writer(leaf) || !leaf->ri_RelationDesc->rd_rel->relispartition)
			continue;
		table = get_partition_parent(RelationGetRelid(leaf->ri_RelationDesc), true);
		if (table != RelationGetRelid(leaf->ri_RootResultRelInfo->ri_RelationDesc) &&
			table_is_sharded(table))
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg(
					"cannot write to sharded table \"%s\" as a partition of \"%s\"",
					get_rel_name(table),
					RelationGetRelationName(leaf->ri_RootResultRelInfo->ri_RelationDesc)),
				errhint("Name the sharded table itself, and detach it."));
	}
}

/*
 * Called when a statement has made all its writes.  Those that came through a table
 * above a sharded one were not watched, and may be what has loaded the library.
 */
void
writes_finish(const EState *estate)
{
	refuse_if_nested(estate->es_opened_result_relations);
	refuse_if_nested(estate->es_tuple_routing_result_relations);
}

/*
 * Called when a scan sends its query.  A VOLATILE function sees the rows that the
 * statement that calls it has written so far, so it must not miss those in a batch.
 * It sees no cascade yet.  A trigger may, as an AFTER trigger does on one server.
 */
void
writes_before_read(const EState *reader, Oid leaf, Oid server, Oid user)
{
	dlist_iter each;
	ListCell *cell;

	dlist_foreach(each, &feeds)
	{
		Feed *feed = dlist_container(Feed, link, each.cur);
		const EState *writer = feed->modify->ps.state;

		if (reader->es_snapshot->curcid <= writer->es_output_cid)
			continue;
		if (feed->trigger_depth == trigger_depth())
			changes_refuse_cascade(feed->changes, leaf, server, user);
		if (!feed->is_running)
			continue;
		feed->is_read_between_rows |= list_member_oid(
			get_partition_ancestors(leaf),
			RelationGetRelid(feed->modify->rootResultRelInfo->ri_RelationDesc));
		foreach(cell, writer->es_tuple_routing_result_relations)
		{
			const ResultRelInfo *target = lfirst(cell);

			if (target->ri_NumSlots > 0 &&
				RelationGetRelid(target->ri_RelationDesc) == leaf)
				ereport(
					ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("cannot read foreign partition \"%s\" while rows wait to be "
						   "inserted into it",
						   get_rel_name(leaf)),
					errhint("Add RETURNING to the INSERT, which then makes no batches."));
		}
	}
}

/* COPY writes its rows past the executor's hooks.  It has yet to lock its table. */
void
writes_before_copy(const CopyStmt *copy)
{
	Oid table =
		copy->is_from ? RangeVarGetRelid(copy->relation, NoLock, true) : InvalidOid;
	ListCell *cell;

	if (!reads_are_watched() || !OidIsValid(table))
		return;
	foreach(cell, find_all_inheritors(table, NoLock, NULL))
	{
		ShardWrite write;

		if (get_rel_relkind(lfirst_oid(cell)) != RELKIND_FOREIGN_TABLE)
			continue;
		write = (ShardWrite){.command = GetCurrentCommandId(true),
							 .leaf = lfirst_oid(cell),
							 .server = GetForeignServerIdByRelId(lfirst_oid(cell)),
							 .user = GetUserId()};
		reads_before_write(&write);
		reads_after_write(&write);
	}
}
