/*
 * plan.c
 *		Asks the extension's SQL what a request amounts to.
 *
 * A caller gives only the request.  _plan_move() checks the caller's rights, raises for
 * any obstacle, and names the tables to be replaced and made.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "move.h"

/* The columns of prefixroute._plan_row, which has a row for each new partition. */
typedef enum PlanColumn
{
	PLAN_TABLE,
	PLAN_KEY_COLUMN,
	PLAN_OLD_PARTITIONS, /* this and the next two: only in a table's first row */
	PLAN_SOURCES,
	PLAN_UNIQUE_INDEXES,
	PLAN_KEEPS_LEVELS,
	PLAN_MODULUS, /* null if the table gets no new partition */
	PLAN_REMAINDER,
	PLAN_MODEL,
	PLAN_SCHEMA,
	PLAN_NAME,
	PLAN_WHOLE_ROW
} PlanColumn;

static MoveKind
kind_named(const char *name)
{
	if (strcmp(name, "reshape") == 0)
		return MOVE_RESHAPE;
	if (strcmp(name, "convert") == 0)
		return MOVE_CONVERT;
	return strcmp(name, "unconvert") == 0 ? MOVE_UNCONVERT : MOVE_OVERRIDE;
}

static char *
definition_of(const Rebuild *rebuild)
{
	return query_value("SELECT prefixroute._definition_digest($1::pg_catalog.oid, "
					   "$2::pg_catalog.oid[])",
					   oid_text(rebuild->table), oid_array_text(rebuild->old_partitions),
					   NULL);
}

static Rebuild *
read_rebuild(char **row, bool writes_go_on)
{
	Rebuild *rebuild = palloc0(sizeof(Rebuild));

	rebuild->table = atooid(row[PLAN_TABLE]);
	rebuild->key_column = row[PLAN_KEY_COLUMN];
	rebuild->old_partitions = oids_of_text(row[PLAN_OLD_PARTITIONS]);
	rebuild->sources = oids_of_text(row[PLAN_SOURCES]);
	if (row[PLAN_UNIQUE_INDEXES])
		rebuild->unique_indexes = oids_of_text(row[PLAN_UNIQUE_INDEXES]);
	rebuild->keeps_levels = row[PLAN_KEEPS_LEVELS][0] == 't';
	rebuild->hides_keys = row_security_applies(rebuild->table);
	if (writes_go_on)
	{
		rebuild->definition = definition_of(rebuild);
		rebuild->identity = atooid(
			query_value("SELECT coalesce(prefixroute._identity_index($1::pg_catalog.oid, "
						"$2::pg_catalog.name), 0)",
						row[PLAN_TABLE], row[PLAN_KEY_COLUMN], NULL));
	}
	return rebuild;
}

/* A table that is watched for changes, with no plan to rebuild it here. */
Rebuild *
rebuild_to_watch(Oid table)
{
	Rebuild *rebuild = palloc0(sizeof(Rebuild));

	rebuild->table = table;
	rebuild->definition = definition_of(rebuild);
	return rebuild;
}

static char *
array_of_rows(List *rows)
{
	ArrayBuildState *array = initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ListCell *cell;

	foreach(cell, rows)
		accumArrayResult(array,
						 CStringGetTextDatum(((char **) lfirst(cell))[PLAN_WHOLE_ROW]),
						 false, TEXTOID, CurrentMemoryContext);
	return OidOutputFunctionCall(F_ARRAY_OUT,
								 makeArrayResult(array, CurrentMemoryContext));
}

/* The plan as text, with no Rebuild yet. */
static MovePlan *
read_plan(const char *request, const char *job)
{
	List *rows = query_rows(psprintf("SELECT p.*, p FROM prefixroute._plan_move("
									 "$1::prefixroute._request, %s) p",
									 job ? job : "NULL"),
							request, NULL);
	char **rule =
		linitial(query_rows("SELECT r.*, coalesce(($1::prefixroute._request).schema, 0), "
							"prefixroute._recollation($1::prefixroute._request) "
							"FROM prefixroute._rule_after($1::prefixroute._request) r",
							request, NULL));
	MovePlan *plan = palloc0(sizeof(MovePlan));

	plan->request = request;
	plan->rows = rows;
	plan->text = array_of_rows(rows);
	plan->kind = kind_named(rule[0]);
	plan->opclass = atooid(rule[1]);
	plan->hash_function = atooid(rule[2]);
	plan->body = rule[3];
	plan->schema = atooid(rule[4]);
	plan->recollation = rule[5];
	return plan;
}

/* "job" is the number of a concurrent move, or NULL. */
MovePlan *
plan_move(const char *request, const char *job)
{
	MovePlan *plan = read_plan(request, job);
	Rebuild *rebuild = NULL;
	ListCell *cell;

	if (plan->kind == MOVE_OVERRIDE)
		rule_parse(plan->body, plan->new_rule = palloc(sizeof(Rule)));

	foreach(cell, plan->rows)
	{
		char **row = lfirst(cell);
		NewPartition *partition;

		if (rebuild == NULL || rebuild->table != atooid(row[PLAN_TABLE]))
			plan->rebuilds =
				lappend(plan->rebuilds, rebuild = read_rebuild(row, job != NULL));
		if (row[PLAN_MODULUS] == NULL)
			continue;
		partition = palloc(sizeof(NewPartition));
		*partition = (NewPartition){.modulus = pg_strtoint32(row[PLAN_MODULUS]),
									.remainder = pg_strtoint32(row[PLAN_REMAINDER]),
									.model = atooid(row[PLAN_MODEL]),
									.name = row[PLAN_NAME]};
		rebuild->partitions = lappend(rebuild->partitions, partition);
	}
	return plan;
}

static _Noreturn void
table_changed(Oid table)
{
	char *name = get_rel_name(table);

	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			name ? errmsg("table \"%s\" was changed during the move", name)
				 : errmsg("a table was dropped during the move"),
			errdetail("The copy no longer fits, and was not used.  No row is lost."));
}

/* The caller's locks keep the answer true for as long as it needs that. */
void
rebuild_check_unchanged(const Rebuild *rebuild)
{
	if (strcmp(rebuild->definition, definition_of(rebuild)) != 0 ||
		!log_is_complete(rebuild))
		table_changed(rebuild->table);
}

/* Raises unless the request, planned afresh, has no obstacle and comes to the same. */
void
plan_check_unchanged(const MovePlan *plan, const char *job)
{
	MovePlan *fresh;
	ListCell *cell;

	foreach(cell, plan->rebuilds)
		rebuild_check_unchanged(lfirst(cell));
	fresh = read_plan(plan->request, job);
	if (strcmp(plan->body, fresh->body) != 0 || strcmp(plan->text, fresh->text) != 0)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"the rule, its tables or their partitions were changed during the move"),
			errdetail("The copy no longer fits, and was not used.  No row is lost."));
}

/* The table, and the leaves that are read. */
List *
rebuild_old_tables(const Rebuild *rebuild)
{
	return lcons_oid(rebuild->table,
					 list_delete_oid(list_copy(rebuild->sources), rebuild->table));
}

List *
rebuild_new_tables(const Rebuild *rebuild)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, rebuild->partitions)
		tables = list_concat(tables, ((NewPartition *) lfirst(cell))->tables);
	return tables;
}

List *
plan_new_tables(const MovePlan *plan)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, plan->rebuilds)
		tables = list_concat(list_concat(tables, rebuild_new_tables(lfirst(cell))),
							 ((Rebuild *) lfirst(cell))->key_tables);
	return tables;
}
