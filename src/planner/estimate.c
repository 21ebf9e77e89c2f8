/*
 * estimate.c
 *		Gets core to estimate with the statistics of prefix_stats.c.
 *
 * Core asks for an expression's statistics only if an index has that expression.
 * So a table whose prefix the query mentions gets a hypothetical index, which
 * cannot be scanned and carries the table's own OID.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_class.h"
#include "catalog/pg_statistic.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/lsyscache.h"

#include "prefix_stats.h"

/* So many of a table's partitions stand for all in counting its prefixes. */
#define SAMPLED_PARTITIONS 16

/* Core would search the statistics for each value of a list, in every partition. */
#define MAX_LIST_VALUES 20

typedef struct PrefixCalls
{
	KeyInfo keyinfo;
	List *found;
} PrefixCalls;

/* Core costs an index-only scan of no columns before it sees that it cannot use it. */
static void
estimate_no_scan(PlannerInfo *root, IndexPath *path, double loop_count,
				 Cost *startup_cost, Cost *total_cost, Selectivity *selectivity,
				 double *correlation, double *pages)
{
	*startup_cost = *total_cost = disable_cost;
	*selectivity = *correlation = *pages = 1;
}

static void
add_index(PlannerInfo *root, RelOptInfo *rel, List *expressions)
{
	IndexOptInfo *index = makeNode(IndexOptInfo);

	index->indexoid = planner_rt_fetch(rel->relid, root)->relid;
	index->rel = rel;
	index->hypothetical = true;
	index->ncolumns = list_length(expressions);
	index->indexkeys = palloc0(index->ncolumns * sizeof(int));
	index->canreturn = palloc0(index->ncolumns * sizeof(bool));
	index->indexprs = expressions;
	index->amcostestimate = estimate_no_scan;
	rel->indexlist = lappend(rel->indexlist, index);
}

static bool
is_long_list(Node *node)
{
	Const *list = node && IsA(node, ScalarArrayOpExpr)
					  ? lsecond(((ScalarArrayOpExpr *) node)->args)
					  : NULL;
	ArrayType *array;

	if (list == NULL || !IsA(list, Const) || list->constisnull)
		return false;
	array = DatumGetArrayTypeP(list->constvalue);
	return ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array)) > MAX_LIST_VALUES;
}

static bool
find_prefix_calls(Node *node, void *context)
{
	PrefixCalls *calls = context;
	Var *column;

	if (is_long_list(node))
		return false;
	if (node && IsA(node, FuncExpr) &&
		prefix_extraction(calls->keyinfo.rule, node, &column) != EXTRACTS_NOTHING &&
		shares_key_prefix(&calls->keyinfo, (Node *) column))
		calls->found = list_append_unique(calls->found, node);
	return expression_tree_walker(node, find_prefix_calls, context);
}

/* Called for a routed table as core builds it. */
void
estimates_prepare(PlannerInfo *root, const RoutedRel *routed)
{
	PrefixCalls calls = {
		{.root = root, .rule = &routed->probe->rule, .key = routed->key}};
	KeyInfo above;

	if (routed_ancestor(root, routed->rel, &above))
		return;
	find_colocated(&calls.keyinfo, NIL);
	(void) find_prefix_calls((Node *) applicable_quals(root, routed->rel), &calls);
	if (root->parse->groupClause != NIL || root->parse->distinctClause != NIL)
		(void) find_prefix_calls((Node *) root->parse->targetList, &calls);
	if (calls.found != NIL)
		add_index(root, routed->rel, calls.found);
}

/* Called for a partition as core builds it. */
void
estimates_inherit(PlannerInfo *root, RelOptInfo *child)
{
	ListCell *cell;

	estimates_expect_pattern(root, child);
	foreach(cell, child->fdwroutine ? NIL : parent_rel(root, child)->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);

		if (index->amcostestimate == estimate_no_scan)
			add_index(root, child,
					  (List *) translate_to_child(root, child, (Node *) index->indexprs));
	}
}

static HeapTuple
statistics_of_leaf(PlannerInfo *root, RelOptInfo *leaf)
{
	KeyInfo keyinfo;

	return routed_ancestor(root, leaf, &keyinfo) ? leaf_statistics(&keyinfo, leaf) : NULL;
}

/* A leaf has no rows while core estimates them by its restrictions. */
static HeapTuple
statistics_for_core(PlannerInfo *root, RelOptInfo *leaf)
{
	HeapTuple statistics = NULL;
	KeyInfo keyinfo;

	if (leaf->rows == 0 && routed_ancestor(root, leaf, &keyinfo))
		statistics = statistics_for_constant(&keyinfo, leaf, false);
	return statistics ? statistics : statistics_of_leaf(root, leaf);
}

/* How many prefixes the partitions have that pruning left, or 0 if that is unknown. */
static double
count_prefixes(PlannerInfo *root, RelOptInfo *rel)
{
	RoutedRel routed;
	double sum = 0;
	double most = 0;
	int sampled = 0;

	if (rel == NULL)
		return 0;
	if (rel->part_scheme == NULL)
	{
		HeapTuple statistics = statistics_of_leaf(root, rel);

		if (statistics)
		{
			sum = ((Form_pg_statistic) GETSTRUCT(statistics))->stadistinct;
			heap_freetuple(statistics);
		}
		return sum;
	}
	for (int i = -1;
		 sampled < SAMPLED_PARTITIONS && (i = bms_next_member(rel->live_parts, i)) >= 0;
		 sampled++)
	{
		double count = rel->part_rels ? count_prefixes(root, rel->part_rels[i]) : 0;

		sum += count;
		most = Max(most, count);
	}

	/* Any other kind of level is likely to have each prefix in all its partitions. */
	if (sum == 0 || !routed_table(rel, &routed))
		return most;
	return Max(most, sum / sampled * bms_num_members(rel->live_parts) /
						 (routed.probe->rule.span + 1));
}

/* Serves get_index_stats_hook; returns false for any index but ours. */
bool
estimates_lookup(PlannerInfo *root, Oid index, VariableStatData *variable)
{
	char relkind = get_rel_relkind(index);
	RelOptInfo *rel;
	double count;

	/* For a real index, core may not have filled in the variable. */
	if (relkind != RELKIND_RELATION && relkind != RELKIND_PARTITIONED_TABLE)
		return false;
	rel = variable->rel;
	if (rel->part_scheme == NULL)
		variable->statsTuple = statistics_for_core(root, rel);
	else if ((count = count_prefixes(root, rel)) > 0)
		variable->statsTuple = form_statistics(count, 0, 0, NULL, NULL);
	variable->freefunc = heap_freetuple;

	/* The values may come from hidden rows, so only leakproof operators get them. */
	variable->acl_ok = false;
	return true;
}
