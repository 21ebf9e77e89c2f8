/*
 * range_estimate.c
 *		Costs the scan of a range of keys.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"
#include "utils/index_selfuncs.h"
#include "utils/memutils.h"

#include "prefix_stats.h"
#include "range_quals.h"

/* See estimate_ranges().  With this, a scan wins from some dozens of outer rows on. */
#define PARTITIONWISE_ROW_COST (20 * cpu_tuple_cost)

bool
may_join_by_partition(PlannerInfo *root, Relids outer)
{
	int relid;

	return bms_get_singleton_member(outer, &relid) && root->simple_rel_array[relid] &&
		   root->simple_rel_array[relid]->consider_partitionwise_join;
}

/*
 * An index clause as the estimator should see it.  Core knows that two bounds
 * make one narrow range only if they mention no other table, and otherwise expects
 * a ninth of the index.  So a bound from a join's outer side is shown as a Param.
 */
static IndexClause *
clause_to_estimate(PlannerInfo *root, RangeTable *table, IndexClause *clause)
{
	RestrictInfo *qual = linitial(clause->indexquals);
	IndexClause *shown;
	OpExpr *op;
	Node *bound;

	if (list_length(clause->indexquals) != 1 || !IsA(qual->clause, OpExpr))
		return clause;
	bound = lsecond(((OpExpr *) qual->clause)->args);
	if (!bms_is_empty(qual->right_relids))
	{
		Param *unknown = makeNode(Param);

		unknown->paramkind = PARAM_EXEC;
		unknown->paramtype = exprType(bound);
		unknown->paramtypmod = -1;
		bound = (Node *) unknown;
	}
	else if (IsA(strip_relabel(bound), Param))
		bound = with_estimated_bounds(bound, table);
	else
		return clause;

	op = makeNode(OpExpr);
	*op = *(OpExpr *) qual->clause;
	op->args = list_make2(linitial(op->args), bound);
	shown = makeNode(IndexClause);
	*shown = *clause;
	shown->indexquals = list_make1(make_clause_info(root, (Expr *) op, 0));
	return shown;
}

/* The qual with the value that its bound has now, if that can be told. */
static OpExpr *
with_present_bound(PlannerInfo *root, RestrictInfo *qual)
{
	OpExpr *op = (OpExpr *) qual->clause;

	if (IsA(lsecond(op->args), Const))
		return op;
	op = copy_of(op, sizeof(OpExpr));
	op->args = list_make2(linitial(op->args),
						  estimate_expression_value(root, lsecond(op->args)));
	return op;
}

/* The share of the prefix whose bounds are the first column's only conditions, or -1. */
static double
share_of_range(const KeyInfo *keyinfo, IndexPath *path)
{
	List *bounds = NIL;
	Slice prefix;
	Slice head;
	OpExpr *lower;
	OpExpr *upper;
	ListCell *cell;

	/* An index that has the key further back may start with any column at all. */
	for (int i = 1; i < path->indexinfo->nkeycolumns; i++)
	{
		if (path->indexinfo->indexkeys[i] == keyinfo->key->varattno)
			return -1;
	}
	foreach(cell, path->indexclauses)
	{
		if (lfirst_node(IndexClause, cell)->indexcol == 0)
			bounds = list_concat(bounds, lfirst_node(IndexClause, cell)->indexquals);
	}
	if (list_length(bounds) != 2 ||
		!is_opclause(linitial_node(RestrictInfo, bounds)->clause) ||
		!is_opclause(lsecond_node(RestrictInfo, bounds)->clause))
		return -1;
	lower = with_present_bound(keyinfo->root, linitial(bounds));
	upper = with_present_bound(keyinfo->root, lsecond(bounds));

	/* A plan for a model runs only for values that fix the prefix. */
	if (!IsA(lsecond(lower->args), Const) && !IsA(lsecond(upper->args), Const) &&
		path->path.param_info == NULL &&
		has_model(parent_rel(keyinfo->root, path->indexinfo->rel)))
		return unknown_prefix_share(keyinfo, path->indexinfo->rel);
	if (!bounds_are_head(lower, upper, &head) ||
		!head_is_prefix(keyinfo->rule, head, &prefix))
		return -1;
	return prefix_share(keyinfo, path->indexinfo->rel, prefix);
}

/*
 * Shows core one prefix's range in the first column as a single qual, like an
 * equality on a tenant column, with the prefix's share cached as its selectivity.
 * Core would take far longer to interpolate that from the histogram.
 */
static List *
with_known_share(PlannerInfo *root, IndexPath *path)
{
	IndexClause *range;
	RestrictInfo *qual;
	List *clauses;
	KeyInfo keyinfo;
	double share;
	ListCell *cell;

	if (!routed_ancestor(root, path->indexinfo->rel, &keyinfo) ||
		(share = share_of_range(&keyinfo, path)) < 0)
		return path->indexclauses;
	range = copy_of(linitial(path->indexclauses), sizeof(IndexClause));
	qual = copy_of(linitial(range->indexquals), sizeof(RestrictInfo));
	qual->norm_selec = share;
	range->indexquals = list_make1(qual);
	clauses = list_make1(range);
	foreach(cell, path->indexclauses)
	{
		if (lfirst_node(IndexClause, cell)->indexcol != 0)
			clauses = lappend(clauses, lfirst(cell));
	}
	return clauses;
}

/* Wraps btcostestimate() for the ranges that core makes of a pattern. */
void
estimate_core_ranges(PlannerInfo *root, IndexPath *path, double loop_count,
					 Cost *startup_cost, Cost *total_cost, Selectivity *selectivity,
					 double *correlation, double *pages)
{
	IndexPath shown = *path;

	shown.indexclauses = with_known_share(root, path);
	btcostestimate(root, &shown, loop_count, startup_cost, total_cost, selectivity,
				   correlation, pages);
}

/*
 * The same for the ranges that we offer, in memory that is freed afterwards.
 *
 * In a join by partition core undervalues a range: it spreads the page reads over
 * the whole outer table's rows, of which only one partition's come here.  Left
 * so, it would fetch entire partitions through their indexes.
 */
void
estimate_ranges(PlannerInfo *root, IndexPath *path, double loop_count, Cost *startup_cost,
				Cost *total_cost, Selectivity *selectivity, double *correlation,
				double *pages)
{
	RangeTable *table = range_table(root, path->indexinfo->rel);
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "prefixroute estimate", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	List *dependencies = root->glob->invalItems;
	IndexPath shown = *path;
	bool by_partition = false;
	ListCell *cell;

	/* Folding an expression can add to this list, which must outlive the context. */
	root->glob->invalItems = NIL;
	shown.indexclauses = NIL;
	foreach(cell, path->indexclauses)
	{
		IndexClause *clause = lfirst(cell);
		RestrictInfo *qual = linitial(clause->indexquals);

		by_partition |= IsA(qual->clause, OpExpr) &&
						((OpExpr *) qual->clause)->opfuncid != F_TEXTEQ &&
						may_join_by_partition(root, qual->right_relids);
		shown.indexclauses =
			lappend(shown.indexclauses, clause_to_estimate(root, table, clause));
	}
	estimate_core_ranges(root, &shown, loop_count, startup_cost, total_cost, selectivity,
						 correlation, pages);
	if (by_partition)
		*total_cost += *selectivity * path->indexinfo->tuples * PARTITIONWISE_ROW_COST;

	root->glob->invalItems = dependencies;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}
