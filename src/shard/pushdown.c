/*
 * pushdown.c
 *		Puts a query on a sharded table into terms that postgres_fdw can send.
 *
 * Each call of a custom rule's function on one of the table's columns becomes a
 * call of prefix_by(), which gives the same result and raises the same errors.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/transam.h"
#include "catalog/pg_class.h"
#include "nodes/nodeFuncs.h"
#include "partitioning/partdesc.h"
#include "utils/lsyscache.h"

#include "planner/planner.h"
#include "shard.h"

typedef struct Calls
{
	PlannerInfo *root;
	int varno;
} Calls;

static bool
is_sharded(PlannerInfo *root, RelOptInfo *rel)
{
	Relation table = table_open(planner_rt_fetch(rel->relid, root)->relid, NoLock);
	PartitionDesc partitions =
		PartitionDirectoryLookup(root->glob->partition_directory, table);
	bool sharded = partitions->nparts > 0;

	for (int i = 0; sharded && i < partitions->nparts; i++)
		sharded = get_rel_relkind(partitions->oids[i]) == RELKIND_FOREIGN_TABLE;
	table_close(table, NoLock);
	return sharded;
}

static bool
rewrite_calls(Node *node, void *context)
{
	Calls *calls = context;

	if (node && IsA(node, FuncExpr))
	{
		FuncExpr *call = (FuncExpr *) node;
		Var *column = call->args ? (Var *) strip_relabel(linitial(call->args)) : NULL;

		if (call->funcid >= FirstNormalObjectId && column && IsA(column, Var) &&
			column->varno == calls->varno && column->varlevelsup == 0)
			make_call_portable(calls->root, call);
	}
	return expression_tree_walker(node, rewrite_calls, context);
}

/*
 * Core has not yet read the join tree, so it meets only the new form.  Window
 * functions and grouping sets have copies of target expressions elsewhere, which
 * must stay equal to them; neither is ever sent to a shard.
 *
 * Under row security, only the policies are rewritten: foreign_paths.c would hold most
 * other calls back.
 */
static void
rewrite_query(PlannerInfo *root, RelOptInfo *rel)
{
	Calls calls = {root, (int) rel->relid};
	Query *query = root->parse;
	List *policies = planner_rt_fetch(rel->relid, root)->securityQuals;

	if (policies != NIL)
	{
		(void) rewrite_calls((Node *) policies, &calls);
		return;
	}
	(void) rewrite_calls((Node *) query->jointree, &calls);
	if (query->hasWindowFuncs || query->groupingSets != NIL)
		return;
	(void) rewrite_calls((Node *) query->targetList, &calls);
	(void) rewrite_calls((Node *) root->processed_tlist, &calls);
	(void) rewrite_calls(query->havingQual, &calls);
}

/*
 * Called for each relation that core builds, before any of its conditions is read.
 * What postgres_fdw would send wrongly is held back even without "optimize".
 */
void
pushdown_prepare(PlannerInfo *root, RelOptInfo *rel, bool optimize)
{
	if (rel->fdwroutine && rel->reloptkind == RELOPT_OTHER_MEMBER_REL)
	{
		PartitionScheme scheme = parent_rel(root, rel)->part_scheme;
		RuleFunction *function =
			scheme ? rule_of_support_function(scheme->partsupfunc) : NULL;

		if (function)
			foreign_paths_assist(root, rel, optimize ? &function->rule : NULL);
	}
	else if (optimize && rel->part_scheme && rel->reloptkind == RELOPT_BASEREL &&
			 is_rule_function(rel->part_scheme->partsupfunc) && is_sharded(root, rel))
		rewrite_query(root, rel);
}
