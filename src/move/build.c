/*
 * build.c
 *		Creates, loads and indexes a plan's new partitions.
 *
 * It is all one transaction, so no other sees them half made.  They are attached to
 * nothing yet, and no trigger fires.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "commands/tablecmds.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"

#include "job.h"
#include "move.h"

static void
analyze(Oid table)
{
	(void) query_value(psprintf("ANALYZE %s", qualified_name(table)), NULL);
}

static void
index_table(const Rebuild *rebuild, NewTable *table)
{
	Caller caller = become_owner(table->oid);

	progress_notice("indexing %s", qualified_name(table->oid));
	build_indexes(table);
	(void) query_value(
		"SELECT prefixroute._finish_leaf($1::pg_catalog.oid, $2::pg_catalog.oid, "
		"$3::pg_catalog.oid, $4::pg_catalog.oid[], $5::pg_catalog.oid[])",
		oid_text(rebuild->table), oid_text(table->model), oid_text(table->oid),
		oid_array_text(table->model_indexes), oid_array_text(table->indexes), NULL);
	if (table->is_leaf)
		analyze(table->oid);
	resume_caller(caller);
}

/*
 * The model for a table whose key gets another collation: an empty clone, on which core
 * has run the command that it will run on the table in the swap.
 */
static Oid
make_recollated_model(const MovePlan *plan, const Rebuild *rebuild)
{
	NewPartition model = {.model = rebuild->table,
						  .name = psprintf("pr%u", rebuild->table)};
	Caller caller;

	clone_partition(plan, rebuild, &model);
	index_table(rebuild, linitial(model.tables));
	caller = become_owner(rebuild->table);
	(void) query_value(psprintf("ALTER TABLE %s %s",
								qualified_name(partition_oid(&model)), plan->recollation),
					   NULL);
	resume_caller(caller);
	return partition_oid(&model);
}

static void
build_table(const MovePlan *plan, Rebuild *rebuild, bool writes_go_on)
{
	List *read = rebuild_old_tables(rebuild);
	Oid model = InvalidOid;
	ListCell *cell;
	Caller caller;

	foreach(cell, read)
		LockRelationOid(lfirst_oid(cell), AccessShareLock);
	if (writes_go_on)
		rebuild_check_unchanged(rebuild);
	if (plan->recollation)
		model = make_recollated_model(plan, rebuild);
	foreach(cell, rebuild->partitions)
	{
		if (OidIsValid(model))
			((NewPartition *) lfirst(cell))->model = model;
		clone_partition(plan, rebuild, lfirst(cell));
	}
	caller = become_owner(rebuild->table);
	copy_rows(plan, rebuild, writes_go_on);
	resume_caller(caller);
	CommandCounterIncrement();
	if (plan->kind == MOVE_CONVERT)
		build_key_tables(plan, rebuild);

	/* From here on DDL need not wait for us.  The swap will notice that it ran. */
	foreach(cell, read)
		UnlockRelationOid(lfirst_oid(cell), AccessShareLock);
	foreach(cell, rebuild_new_tables(rebuild))
		index_table(rebuild, lfirst(cell));
	if (OidIsValid(model))
		performDeletion(&(ObjectAddress){RelationRelationId, model, 0}, DROP_RESTRICT,
						PERFORM_DELETION_INTERNAL);
}

void
build_new_partitions(MovePlan *plan, bool writes_go_on)
{
	ListCell *cell;

	foreach(cell, plan->rebuilds)
	{
		Rebuild *rebuild = lfirst(cell);
		Caller caller;

		if (rebuild->partitions != NIL)
			build_table(plan, rebuild, writes_go_on);

		/* A plain table's statistics become those of its whole tree: see in_place.c. */
		if (get_rel_relkind(rebuild->table) != RELKIND_RELATION)
			continue;
		caller = become_owner(rebuild->table);
		analyze(rebuild->table);
		resume_caller(caller);
	}
}

/* Puts a table in a job's schema, or takes it out. */
void
move_to_schema(Oid oid, Oid schema, bool is_scaffolding)
{
	Relation table = table_open(oid, AccessExclusiveLock);

	AlterTableNamespaceInternal(table, RelationGetNamespace(table), schema,
								new_object_addresses());
	table_close(table, NoLock);
	keep_out_of_dumps(RelationRelationId, oid, is_scaffolding);
}

/* Puts the new tables in a job's schema, or with InvalidOid back into their own. */
void
move_new_tables(const MovePlan *plan, Oid schema)
{
	ListCell *cell;

	foreach(cell, plan_new_tables(plan))
	{
		NewTable *new = lfirst(cell);

		move_to_schema(new->oid, OidIsValid(schema) ? schema : new->schema,
					   OidIsValid(schema));
	}
	CommandCounterIncrement();
}
