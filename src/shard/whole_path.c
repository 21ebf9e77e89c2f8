/*
 * whole_path.c
 *		Gives a query level one path, on a shard, if it reads one leaf of each table.
 *
 * postgres_fdw sends LIMIT and aggregates only for a foreign table that is named in the
 * query, never for a partition.  We step in when core has planned the level.  By then it
 * has pruned, pulled up subqueries and added policies; and the library is loaded, which a
 * planner_hook could not count on in a session's first query.
 *
 * If the leaves depend on a parameter or a setting, the plan carries the predicates that
 * choose them, and core's own plan for when those choose no single server.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/planner.h"
#include "optimizer/tlist.h"

#include "planner/hint.h"
#include "shard.h"
#include "whole.h"

typedef struct Choice
{
	List *tables;  /* RelOptInfos */
	List *private; /* for WHOLE_TABLES */
	List *leaves;  /* RelOptInfos of the foreign leaves that could serve */
	List *selectors;
	List *values; /* that the selectors test */
} Choice;

static bool
has_shape_for_shard(PlannerInfo *root)
{
	const Query *query = root->parse;

	return query->commandType == CMD_SELECT && query->setOperations == NULL &&
		   query->groupingSets == NIL && !query->hasWindowFuncs &&
		   !query->hasTargetSRFs && query->limitOption != LIMIT_OPTION_WITH_TIES &&
		   !root->hasLateralRTEs;
}

/* postgres_fdw does as well by a scan of one table with conditions that it can send. */
static bool
is_plain_scan(PlannerInfo *root)
{
	Query *query = root->parse;

	return bms_membership(root->all_baserels) == BMS_SINGLETON && !query->hasAggs &&
		   query->groupClause == NIL && query->distinctClause == NIL &&
		   query->rowMarks == NIL && root->qual_security_level == 0 &&
		   !limit_needed(query) && !contain_mutable_functions((Node *) query->jointree);
}

static int
add_value(Choice *choice, Expr *value)
{
	if (value == NULL)
		return -1;
	choice->values = lappend(choice->values, value);
	return list_length(choice->values) - 1;
}

/*
 * With a value from a subquery or an outer query, the scan is not set up until it is
 * read.  A statement that writes must know all its scans from the start: see reads.c.
 */
static List *
find_selectors(PlannerInfo *root, const RoutedRel *routed, Choice *choice)
{
	List *selectors = NIL;
	ListCell *cell;

	foreach(cell, match_key(root, routed, applicable_quals(root, routed->rel), NULL))
	{
		const Match *match = lfirst(cell);
		Node *values = (Node *) list_make2(match->value, match->upper);
		int value;

		if (match->kind != MATCH_PREDICATE || match_is_constant(match) ||
			!is_statement_value(values) ||
			(has_exec_param(values, NULL) && sharded_writes(root) > 0))
			continue;
		value = add_value(choice, match->value);
		selectors = lappend(selectors,
							list_make4_int(hint_pack(STEP_PREDICATE, &match->predicate),
										   (int) match->predicate.collation, value,
										   add_value(choice, match->upper)));
	}
	return selectors;
}

static bool
add_table(PlannerInfo *root, RelOptInfo *rel, Choice *choice)
{
	RangeTblEntry *entry = planner_rt_fetch(rel->relid, root);
	List *leaves = list_make1_oid(entry->relid);
	List *selectors = NIL;
	RoutedRel routed;

	if (!routed_table(rel, &routed) || rel->part_rels == NULL || entry->tablesample ||
		!table_is_sharded(entry->relid))
		return false;
	if (bms_membership(rel->live_parts) == BMS_MULTIPLE &&
		(selectors = find_selectors(root, &routed, choice)) == NIL)
		return false;
	for (int i = -1; (i = bms_next_member(rel->live_parts, i)) >= 0;)
	{
		RelOptInfo *leaf = rel->part_rels[i];
		Oid oid = leaf ? planner_rt_fetch(leaf->relid, root)->relid : InvalidOid;

		if (!is_shard_leaf(oid) || (selectors == NIL && remote_name(oid) == NULL))
			continue;
		leaves = lappend_oid(leaves, oid);
		choice->leaves = lappend(choice->leaves, leaf);
	}
	choice->tables = lappend(choice->tables, rel);
	choice->private = lappend(choice->private, list_make2(leaves, selectors));
	choice->selectors = list_concat(choice->selectors, selectors);
	return list_length(leaves) > 1;
}

static bool
choose_leaves(PlannerInfo *root, Choice *choice)
{
	ListCell *cell;

	for (int i = -1; (i = bms_next_member(root->all_baserels, i)) >= 0;)
	{
		if (!add_table(root, root->simple_rel_array[i], choice))
			return false;
	}
	foreach(cell, choice->leaves)
	{
		const RelOptInfo *first = linitial(choice->leaves);
		const RelOptInfo *leaf = lfirst(cell);

		if (leaf->userid != first->userid ||
			(choice->selectors == NIL && leaf->serverid != first->serverid))
			return false;
	}
	return choice->leaves != NIL;
}

/* The shard locks the rows, so the columns that core would lock them by are of no use. */
static List *
outputs_of(PlannerInfo *root)
{
	List *outputs = copyObjectImpl(root->processed_tlist);
	ListCell *cell;

	foreach(cell, outputs)
	{
		TargetEntry *output = lfirst(cell);
		Node *value = (Node *) output->expr;

		if (output->resjunk && output->ressortgroupref == 0)
			output->expr = (Expr *) makeNullConst(exprType(value), exprTypmod(value),
												  exprCollation(value));
	}
	return outputs;
}

static Plan *
make_plan(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist,
		  List *clauses, List *fallback)
{
	CustomScan *scan = linitial(path->custom_private);

	/* LockRows finds its columns by name, and core names only those of the top node. */
	if (fallback != NIL)
		apply_tlist_labeling(((Plan *) linitial(fallback))->targetlist,
							 root->processed_tlist);
	scan->custom_plans = fallback;
	return &scan->scan.plan;
}

static const CustomPathMethods path_methods = {.CustomName = "Shard Statement",
											   .PlanCustomPath = make_plan};

/* The selectors' values follow the statement's parameters. */
static void
shift_selectors(List *selectors, int by)
{
	ListCell *cell;

	foreach(cell, selectors)
	{
		lfirst_int(list_nth_cell(lfirst(cell), SELECTOR_VALUE)) += by;
		if (list_nth_int(lfirst(cell), SELECTOR_UPPER) >= 0)
			lfirst_int(list_nth_cell(lfirst(cell), SELECTOR_UPPER)) += by;
	}
}

static CustomScan *
make_scan(PlannerInfo *root, const Choice *choice)
{
	CustomScan *scan = makeNode(CustomScan);
	Deparser deparser = {.root = root};
	ListCell *cell;
	char *sql;

	foreach(cell, choice->leaves)
		deparse_add_server(&deparser, lfirst_node(RelOptInfo, cell)->serverid);
	scan->scan.plan.targetlist = outputs_of(root);
	sql = whole_sql(root, &deparser, choice->tables, scan->scan.plan.targetlist,
					&scan->custom_scan_tlist);
	if (sql == NULL)
		return NULL;
	shift_selectors(choice->selectors, list_length(deparser.parameters));
	scan->methods = &whole_scan_methods;
	scan->custom_exprs = list_concat_copy(deparser.parameters, choice->values);
	scan->custom_private =
		list_make4(makeString(sql), makeInteger(list_length(deparser.parameters)),
				   makeInteger((int) linitial_node(RelOptInfo, choice->leaves)->userid),
				   choice->private);
	return scan;
}

/* Called when a query level has its final paths. */
void
whole_replace_paths(PlannerInfo *root, RelOptInfo *final)
{
	Choice choice = {0};
	CustomScan *scan;
	CustomPath *path;
	Path *usual;

	if (!has_shape_for_shard(root) || !choose_leaves(root, &choice) ||
		is_plain_scan(root) || (scan = make_scan(root, &choice)) == NULL)
		return;

	/* It is never dearer than core's plan, so it may as well be costed like it. */
	set_cheapest(final);
	usual = get_cheapest_fractional_path(final, root->tuple_fraction);
	path = makeNode(CustomPath);
	path->path = *usual;
	path->path.type = T_CustomPath;
	path->path.pathtype = T_CustomScan;
	path->path.parent = final;
	path->path.pathkeys = root->sort_pathkeys;
	path->path.parallel_aware = path->path.parallel_safe = false;
	path->methods = &path_methods;
	path->custom_paths = choice.selectors ? list_make1(usual) : NIL;
	path->custom_private = list_make1(scan);
	final->pathlist = list_make1(path);
	final->partial_pathlist = NIL;
}
