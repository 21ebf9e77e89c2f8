/*
 * swap.c
 *		Puts the new partitions in the place of the old ones.
 *
 * This runs while reads are stopped, so it scans nothing.  It can tell core that a
 * partition meets its bounds and foreign keys, because the same call of the engine has
 * loaded it.  The table itself, and every foreign key, stays the object that it was.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/heap.h"
#include "catalog/pg_constraint.h"
#include "commands/tablecmds.h"
#include "nodes/makefuncs.h"
#include "partitioning/partbounds.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/partcache.h"
#include "utils/syscache.h"

#include "move.h"

/*
 * A foreign key has an entry for each partition that it leads to.  DETACH PARTITION would
 * remove that only after a search for rows that refer to the partition.
 */
static void
add_foreign_key_entries(Oid partition, ObjectAddresses *doomed)
{
	ListCell *cell;

	foreach(cell, dependents_of(partition, ConstraintRelationId))
	{
		ObjectAddress address = {ConstraintRelationId, lfirst_oid(cell), 0};
		Form_pg_constraint entry = (Form_pg_constraint) GETSTRUCT(
			SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(address.objectId)));

		if (entry->confrelid != partition || !OidIsValid(entry->conparentid))
			continue;
		deleteDependencyRecordsForClass(ConstraintRelationId, address.objectId,
										ConstraintRelationId, DEPENDENCY_INTERNAL);
		add_exact_object_address(&address, doomed);
	}
}

void
drop_foreign_key_entries(List *partitions)
{
	ObjectAddresses *entries = new_object_addresses();
	ListCell *cell;

	foreach(cell, partitions)
		add_foreign_key_entries(lfirst_oid(cell), entries);
	CommandCounterIncrement();
	performMultipleDeletions(entries, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
}

static void
drop_partitions(List *partitions)
{
	ObjectAddresses *tables = new_object_addresses();
	ListCell *cell;

	drop_foreign_key_entries(partitions);
	foreach(cell, partitions)
		add_exact_object_address(
			&(ObjectAddress){RelationRelationId, lfirst_oid(cell), 0}, tables);
	performMultipleDeletions(tables, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

/*
 * Adds, with no scan, the very CHECK that ATTACH PARTITION looks for to skip its own.
 * One written in SQL differs in collation, and proves nothing to it.
 */
static ObjectAddress
vouch_for_bounds(Oid table, Oid partition, PartitionBoundSpec *bound)
{
	Relation parent = table_open(table, NoLock);
	Relation child = table_open(partition, NoLock);
	Constraint *check = makeNode(Constraint);
	CookedConstraint *stored;

	check->contype = CONSTR_CHECK;
	check->cooked_expr = nodeToString(make_ands_explicit(list_concat(
		get_qual_from_partbound(parent, bound), RelationGetPartitionQual(parent))));
	check->initially_valid = true;
	check->location = -1;
	set_enforced(check, true);
	stored = linitial(AddRelationNewConstraints(child, NIL, list_make1(check), false,
												true, true, NULL));
	table_close(child, NoLock);
	table_close(parent, NoLock);
	CommandCounterIncrement();
	return (ObjectAddress){ConstraintRelationId, stored->conoid, 0};
}

/* "command" is the ATTACH PARTITION for these bounds. */
static void
attach(Oid table, Oid partition, PartitionBoundSpec *bound, const char *command)
{
	ObjectAddress check = vouch_for_bounds(table, partition, bound);

	clone_foreign_keys(table, partition);
	(void) query_value(command, NULL);
	performDeletion(&check, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

void
attach_hash_partition(Oid table, Oid partition, int modulus, int remainder)
{
	PartitionBoundSpec *bound = makeNode(PartitionBoundSpec);

	bound->strategy = PARTITION_STRATEGY_HASH;
	bound->modulus = modulus;
	bound->remainder = remainder;
	attach(table, partition, bound,
		   psprintf("ALTER TABLE %s ATTACH PARTITION %s "
					"FOR VALUES WITH (MODULUS %d, REMAINDER %d)",
					qualified_name(table), qualified_name(partition), modulus,
					remainder));
}

static void
attach_hash_partitions(const Rebuild *rebuild)
{
	ListCell *cell;

	foreach(cell, rebuild->partitions)
	{
		NewPartition *partition = lfirst(cell);

		attach_hash_partition(rebuild->table, partition_oid(partition),
							  partition->modulus, partition->remainder);
	}
}

/* The level under the hash level becomes the table's own.  "top" is the copy of that
 * level. */
static void
take_over_level(Oid table, Oid top)
{
	ListCell *cell;

	make_partitioned_like(table, top);
	foreach(cell,
			query_rows("SELECT * FROM prefixroute._lower_bounds($1::pg_catalog.oid)",
					   oid_text(top), NULL))
	{
		char **row = lfirst(cell);
		Oid partition = atooid(row[0]);

		(void) query_value(psprintf("ALTER TABLE %s DETACH PARTITION %s",
									qualified_name(top), qualified_name(partition)),
						   NULL);
		attach(
			table, partition, stringToNode(row[1]),
			psprintf(
				"SELECT prefixroute._attach(%u::pg_catalog.oid, %u::pg_catalog.oid, %s)",
				table, partition, quote_literal_cstr(row[2])));
	}
	performDeletion(&(ObjectAddress){RelationRelationId, top, 0}, DROP_RESTRICT,
					PERFORM_DELETION_INTERNAL);
}

static void
convert(const MovePlan *plan, const Rebuild *rebuild)
{
	List *lookups = drop_keyless_indexes(rebuild);

	/* With no rows, the table's indexes are rebuilt at once. */
	if (plan->recollation)
	{
		Relation table = table_open(rebuild->table, NoLock);

		set_new_storage(table);
		table_close(table, NoLock);
		(void) query_value(psprintf("ALTER TABLE %s %s", qualified_name(rebuild->table),
									plan->recollation),
						   NULL);
	}
	make_routed(rebuild->table, rebuild->key_column, plan->opclass);
	start_key_tables(rebuild, lookups);
}

/*
 * The commands for what must be read from the old tables now, and can be given to the new
 * ones only once they are attached.
 */
static char *
last_commands(const MovePlan *plan, const Rebuild *rebuild)
{
	List *models = NIL;
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, rebuild_new_tables(rebuild))
	{
		NewTable *new = lfirst(cell);

		if (new->model == rebuild->table ||
			(plan->kind == MOVE_UNCONVERT &&
			 list_member_oid(rebuild->old_partitions, new->model)))
			continue;
		models = lappend_oid(models, new->model);
		tables = lappend_oid(tables, new->oid);
	}
	if (tables == NIL)
		return NULL;
	return query_value(
		"SELECT prefixroute._admission_ddl($1::pg_catalog.oid[], $2::pg_catalog.oid[])",
		oid_array_text(models), oid_array_text(tables), NULL);
}

static void
swap_table(const MovePlan *plan, const Rebuild *rebuild)
{
	Caller caller = become_owner(rebuild->table);
	List *new_tables = rebuild_new_tables(rebuild);
	bool becomes_plain = plan->kind == MOVE_UNCONVERT && !rebuild->keeps_levels;
	char *commands = last_commands(plan, rebuild);
	List *constraints = becomes_plain ? unique_constraints_to_restore(rebuild) : NIL;
	ListCell *cell;

	/* Tells event triggers, those of the change feeds for one, that no row changes. */
	(void) set_config_option("prefixroute_feed.moving", "on", PGC_USERSET, PGC_S_SESSION,
							 GUC_ACTION_SAVE, true, 0, false);
	drop_partitions(rebuild->old_partitions);
	foreach(cell, new_tables)
	{
		ResetRelRewrite(((NewTable *) lfirst(cell))->oid);
		mark_moved(((NewTable *) lfirst(cell))->oid);
	}

	if (plan->kind == MOVE_CONVERT)
		convert(plan, rebuild);
	if (plan->kind != MOVE_UNCONVERT)
		attach_hash_partitions(rebuild);
	else if (becomes_plain)
		make_plain_with_constraints(rebuild, linitial(new_tables), constraints);
	else
		take_over_level(rebuild->table, ((NewTable *) llast(new_tables))->oid);

	/* No command changes a table in place, so one that changes nothing announces it. */
	if (plan->kind == MOVE_CONVERT || plan->kind == MOVE_UNCONVERT)
		(void) query_value(psprintf("ALTER TABLE %s OWNER TO CURRENT_USER",
									qualified_name(rebuild->table)),
						   NULL);
	mark_moved(rebuild->table);
	resume_caller(caller);

	/* The table's owner need not own each partition, but the caller does. */
	if (commands)
		(void) query_value("SELECT prefixroute._run($1::pg_catalog.text[])", commands,
						   NULL);
}

void
swap_partitions(const MovePlan *plan)
{
	ListCell *cell;

	foreach(cell, plan->rebuilds)
		swap_table(plan, lfirst(cell));
	if (plan->kind == MOVE_OVERRIDE)
		(void) query_value("SELECT prefixroute._change_rule($1::prefixroute._request)",
						   plan->request, NULL);
}
