/*
 * switch.c
 *		Takes leaves out of a table and puts others in, with no scan.
 *
 * These tell core that bounds and constraints hold, so only a superuser may call them.
 * The rows met those constraints on the server that they came from.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/partition.h"
#include "commands/tablecmds.h"
#include "parser/parser.h"
#include "utils/builtins.h"

#include "move/job.h"
#include "move/move.h"
#include "transfer.h"

PG_FUNCTION_INFO_V1(prefixroute_keep_out_of_dumps);
PG_FUNCTION_INFO_V1(prefixroute_let_into_dumps);
PG_FUNCTION_INFO_V1(prefixroute_retire_leaf);
PG_FUNCTION_INFO_V1(prefixroute_admit_leaf);
PG_FUNCTION_INFO_V1(prefixroute_add_unchecked);

/* _keep_out_of_dumps(tbl regclass), for a table in a job's schema */
Datum
prefixroute_keep_out_of_dumps(PG_FUNCTION_ARGS)
{
	require_part();
	keep_out_of_dumps(RelationRelationId, PG_GETARG_OID(0), true);
	PG_RETURN_VOID();
}

/*
 * _let_into_dumps(tbl regclass)
 *
 * ALTER EXTENSION ... DROP will not do: from PostgreSQL 17 on, it fails unless the
 * table's row type is a member too.
 */
Datum
prefixroute_let_into_dumps(PG_FUNCTION_ARGS)
{
	table_close(open_owned_table(PG_GETARG_OID(0), AccessExclusiveLock), NoLock);
	keep_out_of_dumps(RelationRelationId, PG_GETARG_OID(0), false);
	PG_RETURN_VOID();
}

/*
 * _retire_leaf(leaf regclass, job_schema oid)
 *
 * The leaf becomes scaffolding.  Dropping it here would keep the application waiting
 * while its files are removed.
 */
Datum
prefixroute_retire_leaf(PG_FUNCTION_ARGS)
{
	Oid leaf = PG_GETARG_OID(0);
	Relation table;
	List *relations;
	Oid parent;
	ListCell *cell;

	require_part();
	table = open_owned_table(leaf, AccessExclusiveLock);
	relations = lcons_oid(leaf, RelationGetIndexList(table));
	parent = get_partition_parent(leaf, false);
	table_close(table, NoLock);
	drop_foreign_key_entries(list_make1_oid(leaf));
	(void) query_value(psprintf("ALTER TABLE %s DETACH PARTITION %s",
								qualified_name(parent), qualified_name(leaf)),
					   NULL);
	foreach(cell, relations)
	{
		RenameRelationInternal(lfirst_oid(cell), psprintf("old_%u", lfirst_oid(cell)),
							   true, lfirst_oid(cell) != leaf);
		CommandCounterIncrement();
	}
	move_to_schema(leaf, PG_GETARG_OID(1), true);
	mark_moved(parent);
	PG_RETURN_VOID();
}

/* _admit_leaf(tbl, leaf regclass, schema oid, name name, modulus, remainder integer) */
Datum
prefixroute_admit_leaf(PG_FUNCTION_ARGS)
{
	Oid parent = PG_GETARG_OID(0);
	Oid leaf = PG_GETARG_OID(1);

	require_part();
	table_close(open_owned_table(parent, AccessExclusiveLock), NoLock);
	RenameRelationInternal(leaf, NameStr(*PG_GETARG_NAME(3)), true, false);
	CommandCounterIncrement();
	move_to_schema(leaf, PG_GETARG_OID(2), false);
	CommandCounterIncrement();
	attach_hash_partition(parent, leaf, PG_GETARG_INT32(4), PG_GETARG_INT32(5));
	mark_moved(leaf);
	mark_moved(parent);
	PG_RETURN_VOID();
}

/*
 * _add_unchecked(command text)
 *
 * Runs ALTER TABLE ... ADD CONSTRAINT as CREATE TABLE would: valid, and with no scan.
 */
Datum
prefixroute_add_unchecked(PG_FUNCTION_ARGS)
{
	char *source = text_to_cstring(PG_GETARG_TEXT_PP(0));
	List *parsed = raw_parser(source, RAW_PARSE_DEFAULT);
	Node *statement =
		list_length(parsed) == 1 ? linitial_node(RawStmt, parsed)->stmt : NULL;
	AlterTableCmd *command = statement && IsA(statement, AlterTableStmt)
								 ? linitial(((AlterTableStmt *) statement)->cmds)
								 : NULL;

	require_part();
	if (command == NULL || command->subtype != AT_AddConstraint)
		elog(ERROR, "command does not add a constraint");
	castNode(Constraint, command->def)->skip_validation = true;
	run_statement(statement, source);
	PG_RETURN_VOID();
}
