/*
 * schema.c
 *		Follows the commands that change a sharded table on its coordinator.
 *
 * Core reads no foreign partition's rows for a new constraint, and yet plans by
 * it.  Nor does it build an index on one, or know of its foreign keys.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/index.h"
#include "catalog/objectaddress.h"
#include "catalog/partition.h"
#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"

#include "common/compat.h"
#include "common/event.h"
#include "common/query.h"
#include "shard.h"

PG_FUNCTION_INFO_V1(prefixroute_follow_shards);

/* Dumps turn check_function_bodies off, and moves see to the shards themselves. */
static bool
is_users_change(void)
{
	return check_function_bodies && !rows_are_moving();
}

static bool
asserts_something(const CollectedATSubcmd *done)
{
	const AlterTableCmd *command = castNode(AlterTableCmd, done->parsetree);

	/* Core adds this to a primary key's command, and then it changes nothing. */
	if (command->subtype == AT_SetNotNull)
		return OidIsValid(done->address.objectId);
	if (command->def && IsA(command->def, Constraint))
	{
		const Constraint *added = (const Constraint *) command->def;

		return added->initially_valid &&
			   (added->contype == CONSTR_CHECK || added->contype == CONSTR_NOTNULL);
	}
	if (command->def && IsA(command->def, ColumnDef))
		return ((ColumnDef *) command->def)->is_not_null;
	return validates_constraint(command->subtype);
}

static bool
attaches_partition(const CollectedCommand *command)
{
	List *done = command->d.alterTable.subcmds;

	return done != NIL &&
		   castNode(AlterTableCmd, ((CollectedATSubcmd *) linitial(done))->parsetree)
				   ->subtype == AT_AttachPartition;
}

/*
 * No shard would check the bounds.  PostgreSQL 15 does not record which partition was
 * attached, so we look at each that has partitions.  The table's lock keeps them there.
 */
static void
refuse_sharded_partition(Oid table)
{
	ListCell *cell;

	foreach(cell, find_inheritance_children(table, NoLock))
	{
		Oid partition = lfirst_oid(cell);

		/* The command holds a stronger lock on its own, and need not wait for others. */
		if (get_rel_relkind(partition) != RELKIND_PARTITIONED_TABLE ||
			!ConditionalLockRelationOid(partition, AccessShareLock))
			continue;
		if (table_is_sharded(partition))
			ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					errmsg("sharded table \"%s\" cannot be a partition",
						   get_rel_name(partition)),
					errdetail("Its shards would not check the partition's bounds."),
					errhint("Read both tables through a view with UNION ALL."));
		UnlockRelationOid(partition, AccessShareLock);
	}
}

static void
table_altered(const CollectedCommand *command)
{
	Oid table = command->d.alterTable.objectId;
	ListCell *cell;

	if (get_rel_relkind(table) == RELKIND_PARTITIONED_INDEX)
		table = IndexGetRelation(table, false);
	if (get_rel_relkind(table) != RELKIND_PARTITIONED_TABLE)
		return;

	/* ALTER INDEX may not have locked the table. */
	LockRelationOid(table, AccessShareLock);
	if (attaches_partition(command) && is_users_change())
		refuse_sharded_partition(table);
	if (!table_is_sharded(table))
		return;
	keys_validate(table);
	foreach(cell, is_users_change() ? command->d.alterTable.subcmds : NIL)
	{
		if (!asserts_something(lfirst(cell)))
			continue;
		(void) query_value(
			"SELECT prefixroute._require_shard_constraints($1::pg_catalog.oid)",
			oid_text(table), NULL);
		break;
	}
}

static void
index_created(Oid index)
{
	Oid table;

	if (get_rel_relkind(index) != RELKIND_PARTITIONED_INDEX ||
		!table_is_sharded(table = IndexGetRelation(index, false)))
		return;
	keys_validate(table);
	if (is_users_change())
		ereport(WARNING,
				errmsg("index \"%s\" is not built on the shards", get_rel_name(index)),
				errhint("Commit, and run SELECT * FROM prefixroute.index_shards(%s).",
						quote_literal_cstr(qualified_name(table))));
}

/* The sharded table that a relation is, or is a foreign partition of; or InvalidOid. */
static Oid
sharded_table_of(Oid relation)
{
	if (get_rel_relkind(relation) == RELKIND_FOREIGN_TABLE &&
		get_rel_relispartition(relation))
	{
		relation = get_partition_parent(relation, true);
		LockRelationOid(relation, AccessShareLock);
	}
	return table_is_sharded(relation) ? relation : InvalidOid;
}

static void
trigger_created(Oid trigger)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	HeapTuple row = get_catalog_object_by_oid(catalog, Anum_pg_trigger_oid, trigger);
	Form_pg_trigger form = row ? (Form_pg_trigger) GETSTRUCT(row) : NULL;
	Oid table;

	table_close(catalog, AccessShareLock);
	if (form && (TRIGGER_FOR_DELETE(form->tgtype) || TRIGGER_FOR_UPDATE(form->tgtype)) &&
		OidIsValid(table = sharded_table_of(form->tgrelid)))
		(void) query_value("SELECT prefixroute._require_trigger_to_hold("
						   "$1::pg_catalog.oid, $2::pg_catalog.oid)",
						   oid_text(table), oid_text(trigger), NULL);
}

static void
follow(const CollectedCommand *command)
{
	if (command->type == SCT_AlterTable)
		table_altered(command);
	else if (command->type == SCT_Simple && IsA(command->parsetree, IndexStmt) &&
			 !((IndexStmt *) command->parsetree)->isconstraint)
		index_created(command->d.simple.address.objectId);
	else if (command->type == SCT_Simple && IsA(command->parsetree, CreateTrigStmt) &&
			 is_users_change())
		trigger_created(command->d.simple.address.objectId);
}

/* On ddl_command_end. */
Datum
prefixroute_follow_shards(PG_FUNCTION_ARGS)
{
	(void) event_trigger_call(fcinfo, "ddl_command_end");
	keys_unmask();
	follow_commands(fcinfo, follow);
	PG_RETURN_VOID();
}
