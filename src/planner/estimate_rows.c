/*
 * estimate_rows.c
 *		Estimates a leaf's rows where core would misjudge the conditions on its prefix.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "catalog/pg_am.h"
#include "catalog/pg_class.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"

#include "prefix_stats.h"
#include "range_quals.h"

/* Finds the one prefix that a constant predicate stands for. */
static bool
whole_prefix(const Rule *rule, const Match *match, Slice *prefix)
{
	Slice head;

	if (match->predicate.kind == PRED_PREFIX)
		return constant_text((Node *) match->value, prefix);
	return match_is_head(match, &head) && head_is_prefix(rule, head, prefix);
}

static bool
is_pattern_operator(const OpExpr *op)
{
	return IsA(op, OpExpr) &&
		   (op->opfuncid == F_TEXTLIKE || op->opfuncid == F_STARTS_WITH);
}

/* Is it one of the comparisons for which core searches the key's histogram? */
static bool
is_constant_pattern(const RestrictInfo *info)
{
	OpExpr *op = (OpExpr *) info->clause;
	FuncExpr *call = (FuncExpr *) info->clause;

	if (IsA(call, FuncExpr))
		return call->funcid == F_STARTS_WITH && IsA(lsecond(call->args), Const);
	return is_pattern_operator(op) && IsA(lsecond(op->args), Const);
}

/*
 * If a single restriction needs the statistics of the key, or else of its prefix,
 * returns its predicate.
 */
static Match *
sole_predicate(const KeyInfo *keyinfo, RelOptInfo *leaf, bool of_key)
{
	Match *found = NULL;
	ListCell *cell;

	foreach(cell, leaf->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		Match *match = equivalent_match(keyinfo, info->clause);
		Bitmapset *columns = NULL;

		if (match && (match->predicate.kind == PRED_PREFIX || is_constant_pattern(info)))
		{
			if (of_key == (match->predicate.kind == PRED_PREFIX))
				continue;
			if (found)
				return NULL;
			found = match;
			continue;
		}
		pull_varattnos((Node *) info->clause, leaf->relid, &columns);
		if (bms_is_member(keyinfo->key->varattno - FirstLowInvalidHeapAttributeNumber,
						  columns))
			return NULL;
	}
	return found;
}

/*
 * Statistics with one common value, for a leaf that core is estimating by one constant
 * prefix: 't1' for the prefix, or 't1:' for the key.  They spare core a search, and
 * give it what we know of that one tenant.  Returns NULL in any other case.
 */
HeapTuple
statistics_for_constant(const KeyInfo *keyinfo, RelOptInfo *leaf, bool of_key)
{
	Match *match = sole_predicate(keyinfo, leaf, of_key);
	double share;
	Slice prefix;
	Slice value;

	if (match == NULL || !whole_prefix(keyinfo->rule, match, &prefix))
		return NULL;
	count_if_small(keyinfo, leaf, prefix);
	share = prefix_share(keyinfo, leaf, prefix);
	if (share < 0)
		return NULL;
	if (!match_is_head(match, &value))
		value = prefix;
	return form_statistics(1, 1 - share, 1, (Datum[]){PointerGetDatum(slice_text(value))},
						   (Datum[]){Float4GetDatum((float4) share)});
}

/* Called for a partition as core builds it, when its parent has the restrictions. */
void
estimates_expect_pattern(PlannerInfo *root, RelOptInfo *child)
{
	KeyInfo keyinfo;
	bool has_pattern = false;
	ListCell *cell;

	foreach(cell, parent_rel(root, child)->baserestrictinfo)
		has_pattern |= is_constant_pattern(lfirst(cell));
	foreach(cell, has_pattern && routed_ancestor(root, child, &keyinfo) ? child->indexlist
																		: NIL)
	{
		IndexOptInfo *index = lfirst(cell);

		if (index->relam == BTREE_AM_OID && index->indexkeys[0] == keyinfo.key->varattno)
			index->amcostestimate = estimate_core_ranges;
	}
}

/*
 * The relation whose rows core is now estimating, if this is its entry.  Not every
 * caller of the hook fills in the variable.  Core takes the relations in order, and
 * adds up their pages when it has done.
 */
static RelOptInfo *
relation_being_sized(PlannerInfo *root, RangeTblEntry *entry)
{
	static int last;

	for (int i = 0; root->total_table_pages == 0 && i < root->simple_rel_array_size; i++)
	{
		int relid = (last + i) % root->simple_rel_array_size;
		RelOptInfo *rel = root->simple_rel_array[relid];

		if (root->simple_rte_array[relid] != entry)
			continue;
		last = relid;
		return rel && rel->rows == 0 ? rel : NULL;
	}
	return NULL;
}

/*
 * Serves get_relation_stats_hook.  For LIKE 't1:%' core would try the pattern on each
 * bound of the histogram, which takes most of the planning time, and would expect next
 * to nothing if none matches.
 */
bool
estimates_for_pattern(PlannerInfo *root, RangeTblEntry *entry, AttrNumber column,
					  VariableStatData *variable)
{
	RelOptInfo *leaf = relation_being_sized(root, entry);
	HeapTuple statistics;
	KeyInfo keyinfo;

	if (leaf == NULL || entry->relkind != RELKIND_RELATION ||
		!routed_ancestor(root, leaf, &keyinfo) || column != keyinfo.key->varattno ||
		(statistics = statistics_for_constant(&keyinfo, leaf, true)) == NULL)
		return false;
	variable->statsTuple = statistics;
	variable->freefunc = heap_freetuple;

	/* The one value is the query's own. */
	variable->acl_ok = true;
	return true;
}

/* Does the user have an index whose statistics core takes for the prefix? */
static bool
has_prefix_statistics(const KeyInfo *keyinfo, RelOptInfo *leaf)
{
	Var *column;
	ListCell *cell;
	ListCell *expression;

	foreach(cell, leaf->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);

		foreach(expression, index->hypothetical || index->indpred ? NIL : index->indexprs)
		{
			if (prefix_extraction(keyinfo->rule, lfirst(expression), &column) !=
				EXTRACTS_NOTHING)
				return true;
		}
	}
	return false;
}

/* Core counts each value of a list in every leaf, and knows nothing of strpos(). */
static bool
core_misjudges(const Expr *clause)
{
	if (IsA(clause, ScalarArrayOpExpr))
		return IsA(lsecond(((const ScalarArrayOpExpr *) clause)->args), Const);
	return IsA(clause, OpExpr) && ((const OpExpr *) clause)->opfuncid == F_INT4EQ;
}

/* Is it LIKE $1 on a model?  That plan runs only for values that fix the prefix. */
static bool
is_unknown_pattern(PlannerInfo *root, RelOptInfo *leaf, const Expr *clause)
{
	const OpExpr *op = (const OpExpr *) clause;

	return is_pattern_operator(op) && !IsA(lsecond(op->args), Const) &&
		   parent_rel(root, leaf) && has_model(parent_rel(root, leaf)) &&
		   !IsA(estimate_expression_value(root, lsecond(op->args)), Const);
}

/* A leaf's share for either kind of clause, or -1 unless it names whole prefixes. */
static double
share_of_clause(const Ordering *ordering, RelOptInfo *leaf, Expr *clause)
{
	const KeyInfo *keyinfo = &ordering->keyinfo;
	Match *match = core_misjudges(clause) ? match_clause(keyinfo, (Node *) clause) : NULL;
	List *elements;
	double sum = 0;
	ListCell *cell;

	if (is_unknown_pattern(keyinfo->root, leaf, clause) &&
		is_column(get_leftop(clause), keyinfo->key))
		return unknown_prefix_share(keyinfo, leaf);
	if (match == NULL || match->kind != MATCH_PREDICATE ||
		match->predicate.kind == PRED_KEY ||
		(match->predicate.kind == PRED_PREFIX && has_prefix_statistics(keyinfo, leaf)))
		return -1;
	elements =
		match->predicate.is_array ? elements_here(ordering, match) : list_make1(match);
	foreach(cell, elements)
	{
		double share;
		Slice prefix;

		if (!whole_prefix(keyinfo->rule, lfirst(cell), &prefix))
			return -1;
		if (list_length(elements) == 1)
			count_if_small(keyinfo, leaf, prefix);
		if ((share = prefix_share(keyinfo, leaf, prefix)) < 0)
			return -1;
		sum += share;
	}
	return elements ? Min(sum, 1) : -1;
}

static void
scale_paths(List *paths, double factor)
{
	ListCell *cell;

	foreach(cell, paths)
	{
		Path *path = lfirst(cell);

		if (path->param_info == NULL)
			path->rows = clamp_row_est(path->rows * factor);
	}
}

/*
 * Of the clauses that fix a leaf's prefix, as a policy and the query both may,
 * only the most selective counts.  Core has multiplied them, and no hook comes
 * between that and its building the paths.
 */
void
estimates_correct_rows(PlannerInfo *root, RelOptInfo *leaf)
{
	Ordering ordering = {0};
	List *counted = NIL;
	Selectivity least = 1;
	bool is_misjudged = false;
	const Expr *first;
	double rows;
	ListCell *cell;

	if (leaf->baserestrictinfo == NIL)
		return;
	first = linitial_node(RestrictInfo, leaf->baserestrictinfo)->clause;
	if ((list_length(leaf->baserestrictinfo) == 1 && !core_misjudges(first) &&
		 !is_unknown_pattern(root, leaf, first)) ||
		(ordering.partition = routed_ancestor(root, leaf, &ordering.keyinfo)) == NULL)
		return;
	ordering.table = range_table(root, leaf);
	foreach(cell, leaf->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		double share = share_of_clause(&ordering, leaf, info->clause);

		is_misjudged |= share >= 0;
		if (share >= 0)
			least = Min(least, share);
		else if (fixed_prefix(ordering.keyinfo.rule,
							  match_clauses(&ordering.keyinfo, list_make1(info->clause))))
			least =
				Min(least, clause_selectivity(root, (Node *) info, 0, JOIN_INNER, NULL));
		else
			counted = lappend(counted, info);
	}
	if (!is_misjudged && list_length(leaf->baserestrictinfo) - list_length(counted) < 2)
		return;
	rows = clamp_row_est(leaf->tuples * least *
						 clauselist_selectivity(root, counted, 0, JOIN_INNER, NULL));
	scale_paths(leaf->pathlist, rows / leaf->rows);
	scale_paths(leaf->partial_pathlist, rows / leaf->rows);
	for (RelOptInfo *above = leaf; (above = parent_rel(root, above)) != NULL;)
	{
		above->rows += rows - leaf->rows;
		above->tuples = Max(above->tuples, above->rows);
	}
	leaf->rows = rows;
}
