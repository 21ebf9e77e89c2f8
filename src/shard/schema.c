/*
 * schema.c
 *		Follows the commands that change a sharded table on its coordinator.
 *
 * Core reads no foreign partition's rows for a new constraint, and yet plans by
 * it.  Nor does it build an index on one.
 */
#include "postgres.h"

#include "catalog/index.h"
#include "catalog/pg_class.h"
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

static void
follow(const CollectedCommand *command)
{
	if (command->type == SCT_AlterTable)
		table_altered(command);
	else if (command->type == SCT_Simple && IsA(command->parsetree, IndexStmt) &&
			 !((IndexStmt *) command->parsetree)->isconstraint)
		index_created(command->d.simple.address.objectId);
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
