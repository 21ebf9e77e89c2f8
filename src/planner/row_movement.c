/*
 * row_movement.c
 *		Keeps start-up pruning from exposing a fault of PostgreSQL 18.
 *
 * When UPDATE or MERGE sends a row to a partition that it was not scanning, core
 * derives that partition's RETURNING list, WITH CHECK options and MERGE actions
 * from those of the plan's first result relation.  If pruning has removed that
 * relation, 18 leaves the column numbers untranslated, and so uses the wrong
 * columns wherever the two partitions' layouts differ.
 *
 * Our hints decide both what is pruned and what comes first.  So for a routed
 * table we have the first result relation opened regardless.  Its scan is still
 * pruned, and the plan already holds its lock.
 */
#include "postgres.h"

#include "catalog/pg_class.h"

#include "planner.h"

static bool
has_routed_table(PlannedStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION &&
			entry->relkind == RELKIND_PARTITIONED_TABLE &&
			partitioned_by_rule(entry->relid))
			return true;
	}
	return false;
}

static Bitmapset *
add_first_result_rel(Bitmapset *relids, Plan *plan)
{
	ModifyTable *modify = (ModifyTable *) plan;

	if (plan && IsA(plan, ModifyTable) &&
		(modify->operation == CMD_MERGE ||
		 (modify->operation == CMD_UPDATE &&
		  (modify->returningLists != NIL || modify->withCheckOptionLists != NIL))))
		return bms_add_member(relids, linitial_int(modify->resultRelations));
	return relids;
}

/* Called before the executor starts. */
void
keep_first_result_rels(QueryDesc *query)
{
	PlannedStmt *statement = query->plannedstmt;
	Bitmapset *first;
	ListCell *cell;

	if (statement->resultRelations == NIL || !may_prune_result_rels(statement))
		return;
	first = add_first_result_rel(NULL, statement->planTree);
	foreach(cell, statement->subplans)
		first = add_first_result_rel(first, lfirst(cell));
	if (first == NULL || !has_routed_table(statement))
		return;

	/* A cached plan is read-only. */
	query->plannedstmt = makeNode(PlannedStmt);
	*query->plannedstmt = *statement;
	set_unprunable(query->plannedstmt, first);
}
