/*
 * keys.c
 *		Lets a sharded table keep its primary key on the coordinator.
 *
 * An index of a partitioned table stores nothing, and core lets a foreign
 * partition go without its part of one, unless it is unique.  Here the shards
 * enforce uniqueness: such an index has the key among its columns, and the key is
 * each shard's primary key.  So we have core treat unique indexes like the others.
 *
 * No hook could stand in for the index.  Core resolves ON CONFLICT against the
 * table's constraints and valid indexes before anything has loaded this library.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "commands/tablecmds.h"
#include "partitioning/partdesc.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/partcache.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "common/event.h"
#include "shard.h"

PG_FUNCTION_INFO_V1(prefixroute_admit_foreign_leaf);

/*
 * The indexes that this transaction has passed off as not unique for the length of
 * a command.  No other transaction ever sees them so.
 */
static List *masked_indexes;
static List *masked_primary_keys;

static Form_pg_index
index_form(HeapTuple row)
{
	return (Form_pg_index) GETSTRUCT(row);
}

/* A copy of the catalog row, or NULL if the index is gone. */
static HeapTuple
index_row(Oid index)
{
	return SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));
}

static void
set_unique(HeapTuple row, bool is_unique, bool is_primary)
{
	Relation catalog = table_open(IndexRelationId, RowExclusiveLock);

	index_form(row)->indisunique = is_unique;
	index_form(row)->indisprimary = is_primary;
	CatalogTupleUpdate(catalog, &row->t_self, row);
	CacheInvalidateRelcacheByRelid(index_form(row)->indrelid);
	table_close(catalog, RowExclusiveLock);
	CommandCounterIncrement();
}

/* The rows of the indexes that are masked now. */
static List *
still_masked(void)
{
	List *rows = NIL;
	ListCell *cell;

	foreach(cell, masked_indexes)
	{
		HeapTuple row = index_row(lfirst_oid(cell));

		if (row && !index_form(row)->indisunique)
			rows = lappend(rows, row);
	}
	return rows;
}

static void
transaction_ends(XactEvent event, void *arg)
{
	if ((event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE) &&
		still_masked() != NIL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("cannot add a foreign partition to a table with a unique index"),
				errhint("Enable the event trigger prefixroute_follow_shards."));
	masked_indexes = masked_primary_keys = NIL;
}

static void
mask_unique_indexes(Relation table)
{
	static bool is_registered;
	ListCell *cell;

	if (!is_registered)
		RegisterXactCallback(transaction_ends, NULL);
	is_registered = true;
	foreach(cell, RelationGetIndexList(table))
	{
		Oid index = lfirst_oid(cell);
		HeapTuple row = index_row(index);
		MemoryContext caller;

		if (!index_form(row)->indisunique || index_form(row)->indisexclusion)
			continue;
		caller = MemoryContextSwitchTo(TopTransactionContext);
		masked_indexes = list_append_unique_oid(masked_indexes, index);
		if (index_form(row)->indisprimary)
			masked_primary_keys = list_append_unique_oid(masked_primary_keys, index);
		MemoryContextSwitchTo(caller);
		set_unique(row, false, false);
	}
}

/* Called at the end of each command that may have added a partition. */
void
keys_unmask(void)
{
	ListCell *cell;

	foreach(cell, still_masked())
		set_unique(
			lfirst(cell), true,
			list_member_oid(masked_primary_keys, index_form(lfirst(cell))->indexrelid));
}

/* Locks as the command is about to. */
static Oid
owned_table(const RangeVar *name, LOCKMODE mode)
{
	return RangeVarGetRelidExtended(name, mode, RVR_MISSING_OK,
									RangeVarCallbackOwnsRelation, NULL);
}

/* The table to which a statement adds a foreign partition, if it does. */
static Oid
table_that_gains_leaf(const Node *statement)
{
	const AlterTableCmd *command;

	if (IsA(statement, CreateForeignTableStmt))
	{
		const CreateStmt *create = (const CreateStmt *) statement;

		return create->partbound
				   ? owned_table(linitial(create->inhRelations), AccessExclusiveLock)
				   : InvalidOid;
	}
	if (!IsA(statement, AlterTableStmt))
		return InvalidOid;
	command = linitial(((const AlterTableStmt *) statement)->cmds);
	if (command->subtype != AT_AttachPartition ||
		get_rel_relkind(RangeVarGetRelid(castNode(PartitionCmd, command->def)->name,
										 NoLock, true)) != RELKIND_FOREIGN_TABLE)
		return InvalidOid;
	return owned_table(((const AlterTableStmt *) statement)->relation,
					   ShareUpdateExclusiveLock);
}

/*
 * On ddl_command_start.  Only a move can give a table with a unique index its first
 * foreign partition.  Anyone else meets core's refusal.
 */
Datum
prefixroute_admit_foreign_leaf(PG_FUNCTION_ARGS)
{
	Oid oid =
		table_that_gains_leaf(event_trigger_call(fcinfo, "ddl_command_start")->parsetree);
	Relation table;

	if (get_rel_relkind(oid) != RELKIND_PARTITIONED_TABLE)
		PG_RETURN_VOID();
	table = table_open(oid, NoLock);
	if (table_is_sharded(oid) ||
		(rows_are_moving() &&
		 is_rule_function(RelationGetPartitionKey(table)->partsupfunc)))
		mask_unique_indexes(table);
	table_close(table, NoLock);
	PG_RETURN_VOID();
}

static bool
local_partitions_have(Relation table, Oid index)
{
	PartitionDesc partitions = RelationGetPartitionDesc(table, true);
	List *local = NIL;
	ListCell *cell;

	for (int i = 0; i < partitions->nparts; i++)
	{
		if (get_rel_relkind(partitions->oids[i]) != RELKIND_FOREIGN_TABLE)
			local = lappend_oid(local, partitions->oids[i]);
	}
	foreach(cell, local)
	{
		Relation partition = table_open(lfirst_oid(cell), AccessShareLock);
		Oid part = index_get_partition(partition, index);

		table_close(partition, NoLock);
		if (!OidIsValid(part) || !get_index_isvalid(part))
			return false;
	}
	return true;
}

/*
 * An index that is made ON ONLY a table, as a dump makes all, becomes valid when
 * each partition has its part.  Core would wait for the foreign ones for ever.
 */
void
keys_validate(Oid sharded)
{
	Relation table = table_open(sharded, NoLock);
	ListCell *cell;

	foreach(cell, RelationGetIndexList(table))
	{
		Form_pg_index index = index_form(index_row(lfirst_oid(cell)));

		if (index->indisvalid || index->indisexclusion ||
			!local_partitions_have(table, index->indexrelid))
			continue;
		index_set_state_flags(index->indexrelid, INDEX_CREATE_SET_VALID);
		CacheInvalidateRelcache(table);
		CommandCounterIncrement();
	}
	table_close(table, NoLock);
}
