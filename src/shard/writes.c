/*
 * writes.c
 *		Stands between core and postgres_fdw for each row that is written to a shard.
 *
 * Core checks no row security policy for a row that it hands to a foreign table, so we
 * do.  We also tell reads.c of each write, and give ON CONFLICT to upsert.c.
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

#include "access/sysattr.h"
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
#include "utils/lsyscache.h"
#include "utils/partcache.h"
#include "utils/rel.h"
#include "utils/tuplestore.h"

#include "common/compat.h"
#include "shard.h"
#include "upsert.h"

/* Stands in for a foreign partition's callbacks. */
typedef struct LeafWriter
{
	FdwRoutine routine;
	FdwRoutine *next;
	ShardWrite write;
	Upsert *upsert;
} LeafWriter;

/* Stands in for the plan that feeds one ModifyTable node. */
typedef struct Feed
{
	ModifyTableState *modify;
	ExecProcNodeMtd next;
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

/* postgres_fdw gives zero for each of these, which defeats a test of a row's version. */
bool
refuse_transaction_columns(Node *node, void *context)
{
	if (node && IsA(node, Var) &&
		((Var *) node)->varattno <= MinTransactionIdAttributeNumber &&
		((Var *) node)->varattno >= MaxCommandIdAttributeNumber)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot read xmin, xmax, cmin or cmax of a row on a shard"),
				errhint("Keep a version number in a column."));
	return expression_tree_walker(node, refuse_transaction_columns, context);
}

ShardWrite
write_to(EState *estate, ResultRelInfo *leaf, CmdType type)
{
	Oid oid = RelationGetRelid(leaf->ri_RelationDesc);
	Oid user = write_user(leaf->ri_RootResultRelInfo ? leaf->ri_RootResultRelInfo : leaf,
						  estate);

	return (ShardWrite){
		.command = estate->es_output_cid,
		.leaf = oid,
		.server = GetForeignServerIdByRelId(oid),
		.user = OidIsValid(user) ? user : GetUserId(),
		.cascades = type == CMD_DELETE,
	};
}

static LeafWriter *
before_write(ResultRelInfo *leaf)
{
	LeafWriter *writer = (LeafWriter *) leaf->ri_FdwRoutine;

	reads_before_write(&writer->write);
	return writer;
}

static void
after_write(ResultRelInfo *leaf)
{
	reads_after_write(&((LeafWriter *) leaf->ri_FdwRoutine)->write);
}

static TupleTableSlot *
insert_row(EState *estate, ResultRelInfo *leaf, TupleTableSlot *row,
		   TupleTableSlot *source)
{
	LeafWriter *writer;

	ExecWithCheckOptions(WCO_RLS_INSERT_CHECK, leaf, row, estate);
	writer = before_write(leaf);
	row = writer->upsert ? upsert_row(writer->upsert, row)
						 : writer->next->ExecForeignInsert(estate, leaf, row, source);
	after_write(leaf);
	return row;
}

/* postgres_fdw makes no batches of rows that have checks to pass. */
static TupleTableSlot **
insert_rows(EState *estate, ResultRelInfo *leaf, TupleTableSlot **rows,
			TupleTableSlot **sources, int *count)
{
	LeafWriter *writer = before_write(leaf);

	Assert(leaf->ri_WithCheckOptions == NIL);
	rows = writer->upsert
			   ? upsert_rows(writer->upsert, rows, count)
			   : writer->next->ExecForeignBatchInsert(estate, leaf, rows, sources, count);
	after_write(leaf);
	return rows;
}

static TupleTableSlot *
update_row(EState *estate, ResultRelInfo *leaf, TupleTableSlot *row,
		   TupleTableSlot *source)
{
	ExecWithCheckOptions(WCO_RLS_UPDATE_CHECK, leaf, row, estate);
	row = before_write(leaf)->next->ExecForeignUpdate(estate, leaf, row, source);
	after_write(leaf);
	return row;
}

static TupleTableSlot *
delete_row(EState *estate, ResultRelInfo *leaf, TupleTableSlot *row,
		   TupleTableSlot *source)
{
	row = before_write(leaf)->next->ExecForeignDelete(estate, leaf, row, source);
	after_write(leaf);
	return row;
}

static void
end_insert(EState *estate, ResultRelInfo *leaf)
{
	LeafWriter *writer = (LeafWriter *) leaf->ri_FdwRoutine;

	if (writer->upsert)
		upsert_end(writer->upsert);
	if (writer->next->EndForeignInsert)
		writer->next->EndForeignInsert(estate, leaf);
}

static LeafWriter *
take_over(ModifyTableState *modify, ResultRelInfo *leaf)
{
	LeafWriter *writer = palloc(sizeof(LeafWriter));

	(void) refuse_transaction_columns((Node *) leaf->ri_returningList, NULL);
	*writer = (LeafWriter){*leaf->ri_FdwRoutine, leaf->ri_FdwRoutine,
						   write_to(modify->ps.state, leaf, modify->operation), NULL};
	writer->routine.ExecForeignInsert = insert_row;
	writer->routine.ExecForeignBatchInsert = insert_rows;
	writer->routine.ExecForeignUpdate = update_row;
	writer->routine.ExecForeignDelete = delete_row;
	writer->routine.EndForeignInsert = end_insert;
	leaf->ri_FdwRoutine = &writer->routine;
	return writer;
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
	bool is_upsert = plan->arbiterIndexes != NIL;
	ResultRelInfo *leaf;
	LeafWriter *writer;

	plain.onConflictAction = ONCONFLICT_NONE;
	if (is_upsert)
		modify->ps.plan = &plain.plan;
	leaf = ExecFindPartition(modify, modify->rootResultRelInfo,
							 modify->mt_partition_tuple_routing, row, modify->ps.state);
	modify->ps.plan = &plan->plan;
	writer = take_over(modify, leaf);
	if (feed->is_read_between_rows)
		leaf->ri_BatchSize = 1;
	if (plan->onConflictAction != ONCONFLICT_NONE)
		reads_refuse_other_mapping(writer->write.leaf, writer->write.server,
								   writer->write.user);
	if (is_upsert)
		writer->upsert = upsert_begin(modify, leaf, writer->next);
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

static void
watch(ModifyTableState *modify)
{
	EState *estate = modify->ps.state;
	PlanState *source = outerPlanState(modify);
	Relation table = modify->rootResultRelInfo->ri_RelationDesc;
	MemoryContext caller;
	Feed *feed;

	if (!needs_watching(table) || feed_from(source) != NULL)
		return;
	caller = MemoryContextSwitchTo(estate->es_query_cxt);
	for (int i = 0; i < modify->mt_nrels; i++)
	{
		if (modify->resultRelInfo[i].ri_FdwRoutine)
			(void) take_over(modify, &modify->resultRelInfo[i]);
	}
	feed = palloc(sizeof(Feed));
	*feed = (Feed){
		.modify = modify,
		.next = source->ExecProcNodeReal,

		/* A scan that is itself the shard's UPDATE or DELETE writes as it is read. */
		.holds_back =
			bms_is_empty(((ModifyTable *) modify->ps.plan)->fdwDirectModifyPlans) &&
			reads_come_late(estate),
		.on_release = {.func = release, .arg = feed},
	};
	ExecSetExecProcNode(source, next_row);
	dlist_push_head(&feeds, &feed->link);
	MemoryContextRegisterResetCallback(estate->es_query_cxt, &feed->on_release);
	MemoryContextSwitchTo(caller);
}

/* Called each time that the executor is about to run a statement. */
void
writes_watch(QueryDesc *query)
{
	ListCell *cell;

	if (IsA(query->planstate, ModifyTableState))
		watch((ModifyTableState *) query->planstate);
	foreach(cell, query->estate->es_auxmodifytables)
		watch(lfirst(cell));
}

/*
 * Called when a scan sends its query.  A VOLATILE function sees the rows that the
 * statement that calls it has written so far, so it must not miss those in a batch.
 */
void
writes_before_read(const EState *reader, Oid leaf)
{
	dlist_iter each;
	ListCell *cell;

	dlist_foreach(each, &feeds)
	{
		Feed *feed = dlist_container(Feed, link, each.cur);
		const EState *writer = feed->modify->ps.state;

		if (!feed->is_running || reader->es_snapshot->curcid <= writer->es_output_cid)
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
