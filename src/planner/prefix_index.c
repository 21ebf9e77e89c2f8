/*
 * prefix_index.c
 *		Uses an index that starts with the prefix, however the query fixes it.
 *
 * "key LIKE 't1:%'" implies "NAME(key) = 't1'".  As in index_range.c, core sees
 * that clause only while it builds index paths.  Core would not know that the first
 * column is then constant, nor that the scan needs no key, so the paths that are
 * ordered by the further columns, or read the index alone, are made here.
 */
#include "postgres.h"

#include "catalog/pg_am.h"
#include "catalog/pg_opfamily.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "range_quals.h"

/* The index's first column, if it is the prefix in every row; otherwise NULL. */
static Expr *
indexed_prefix(const Ordering *ordering, IndexOptInfo *index)
{
	const KeyInfo *keyinfo = &ordering->keyinfo;
	Extraction extraction;
	Var *column;

	if (index->relam != BTREE_AM_OID || index->indexkeys[0] == keyinfo->key->varattno ||
		(index->opfamily[0] != TEXT_BTREE_FAM_OID &&
		 index->opfamily[0] != TEXT_PATTERN_BTREE_FAM_OID) ||
		index->opcintype[0] != TEXTOID ||
		!is_bytewise_equality(index->indexcollations[0]))
		return NULL;
	if (index->indexkeys[0] != 0)
		return (Expr *) tied_leaf_column(ordering, index->rel, index->indexkeys[0], true);
	extraction = prefix_extraction(keyinfo->rule, linitial(index->indexprs), &column);
	if (extraction == EXTRACTS_NOTHING || !is_column((Node *) column, keyinfo->key))
		return NULL;

	/*
	 * For a key with no prefix, a later segment is not what the rule takes, and a
	 * recheck could raise an error unless the index proves that it does not.
	 */
	if (keyinfo->rule->whole_key &&
		(extraction != EXTRACTS_PREFIX || index->indpred != NIL))
		return NULL;
	return linitial(index->indexprs);
}

/* Does the query itself have "first column = value", or else "first column IN (...)"? */
static bool
core_has(const Ordering *ordering, RelOptInfo *leaf, NodeTag form)
{
	ListCell *cell;

	foreach(cell, leaf->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		OpExpr *op = (OpExpr *) info->clause;
		ScalarArrayOpExpr *any = (ScalarArrayOpExpr *) info->clause;
		List *args;

		if (nodeTag(op) != form || !restriction_is_securely_promotable(info, leaf))
			continue;
		if (IsA(op, OpExpr)
				? op->opfuncid != F_TEXTEQ || op->inputcollid != ordering->collation
				: any->opfuncid != F_TEXTEQ || !any->useOr ||
					  any->inputcollid != ordering->collation)
			continue;
		args = IsA(op, OpExpr) ? op->args : any->args;
		if (equal(strip_relabel(linitial(args)),
				  strip_relabel((Node *) ordering->column)) &&
			!contain_var_clause(lsecond(args)))
			return true;
	}
	return false;
}

/* Adds the prefixes that a match allows in this leaf; returns false if it allows any. */
static bool
list_prefixes(const Ordering *ordering, const Match *match, List **prefixes)
{
	Expr *prefix =
		fixed_prefix(ordering->keyinfo.rule, list_make1(unconstify(Match *, match)));
	List *arms = match->args;
	ListCell *cell;

	if (match->kind == MATCH_PREDICATE && match->predicate.kind == PRED_KEY)
		return false;
	if (prefix)
	{
		if (!is_elsewhere(ordering, match))
			*prefixes = list_append_unique(*prefixes, prefix);
		return true;
	}
	if (match->kind == MATCH_AND || (match->kind == MATCH_PREDICATE &&
									 (arms = elements_here(ordering, match)) == NIL))
		return false;
	foreach(cell, arms)
	{
		if (!list_prefixes(ordering, lfirst(cell), prefixes))
			return false;
	}
	return true;
}

static Expr *
make_array(const Ordering *ordering, List *elements)
{
	ArrayExpr *array = makeNode(ArrayExpr);

	array->array_typeid = TEXTARRAYOID;
	array->array_collid = ordering->collation;
	array->element_typeid = TEXTOID;
	array->elements = elements;
	array->location = -1;
	return (Expr *) eval_const_expressions(ordering->keyinfo.root, (Node *) array);
}

/* The prefix that a list leaves for this leaf, an array if there are several, or NULL. */
static Expr *
listed_prefixes(const Ordering *ordering, List *matches)
{
	ListCell *cell;

	foreach(cell, matches)
	{
		Match *match = lfirst(cell);
		List *prefixes = NIL;

		if (count_values(match, true) <= MAX_LIST_VALUES &&
			count_values(match, false) * ordering->table->leaves <=
				MAX_RUNTIME_PREFIXES &&
			list_prefixes(ordering, match, &prefixes) && prefixes != NIL)
			return list_length(prefixes) == 1 ? linitial(prefixes)
											  : make_array(ordering, prefixes);
		if (match->kind == MATCH_PREDICATE && match->predicate.kind == PRED_PREFIX &&
			match->predicate.is_array)
			return match->value;
	}
	return NULL;
}

/* The order of a scan that stays within one value of the first column. */
static List *
further_pathkeys(PlannerInfo *root, IndexOptInfo *index, ScanDirection direction)
{
	IndexOptInfo rest = *index;

	rest.ncolumns--;
	rest.nkeycolumns--;
	rest.indexkeys++;
	rest.indexcollations++;
	rest.opfamily++;
	rest.opcintype++;
	rest.sortopfamily++;
	rest.reverse_sort++;
	rest.nulls_first++;
	rest.indexprs = list_copy_tail(index->indexprs, index->indexkeys[0] == 0);
	rest.indextlist = list_copy_tail(index->indextlist, 1);
	return truncate_useless_pathkeys(root, index->rel,
									 build_index_pathkeys(root, &rest, direction));
}

/* The same scan in another order, reading only the index if that has all it needs. */
static IndexPath *
rebuild_scan(PlannerInfo *root, IndexPath *path, RestrictInfo *equality, List *pathkeys,
			 ScanDirection direction)
{
	List *filters =
		list_delete_ptr(list_copy(path->indexinfo->indrestrictinfo), equality);

	return create_index_path(root, path->indexinfo, path->indexclauses, NIL, NIL,
							 pathkeys, direction, index_covers(path->indexinfo, filters),
							 path->path.parent->lateral_relids, 1.0, false);
}

static List *
ordered_scans(PlannerInfo *root, IndexPath *path, RestrictInfo *equality)
{
	static const ScanDirection directions[] = {ForwardScanDirection,
											   BackwardScanDirection};
	List *scans = NIL;
	ListCell *cell;

	/* Before PostgreSQL 17, a list of values can upset the order. */
	foreach(cell, path->indexclauses)
	{
		if (IsA(lfirst_node(IndexClause, cell)->rinfo->clause, ScalarArrayOpExpr))
			return NIL;
	}
	for (size_t i = 0; i < lengthof(directions); i++)
	{
		List *pathkeys = further_pathkeys(root, path->indexinfo, directions[i]);

		if (pathkeys != NIL)
			scans = lappend(scans,
							rebuild_scan(root, path, equality, pathkeys, directions[i]));
	}
	return scans;
}

/* A copy of the index that has the qual in place of the restrictions that it enforces. */
static IndexOptInfo *
index_with(const IndexOptInfo *original, RestrictInfo *qual, List *enforced)
{
	IndexOptInfo *index = index_without(original, enforced);

	index->indrestrictinfo = lappend(index->indrestrictinfo, qual);
	index->amcostestimate = estimate_ranges;
	return index;
}

static void
add_core_paths(PlannerInfo *root, IndexOptInfo *index)
{
	RelOptInfo *leaf = index->rel;
	List *indexes = leaf->indexlist;

	leaf->indexlist = list_make1(index);
	create_index_paths(root, leaf);
	leaf->indexlist = indexes;
}

/* Core's plain scans that use the qual, apart from the paths that would displace them. */
static List *
plain_scans(PlannerInfo *root, IndexOptInfo *index, RestrictInfo *qual)
{
	RelOptInfo *leaf = index->rel;
	RelOptInfo saved = *leaf;
	List *scans = NIL;
	ListCell *cell;

	leaf->pathlist = NIL;
	leaf->joininfo = NIL;
	leaf->has_eclass_joins = false;
	leaf->consider_parallel = false;
	index->amhasgetbitmap = false;
	add_core_paths(root, index);
	foreach(cell, leaf->pathlist)
	{
		if (is_redundant_with_indexclauses(qual,
										   lfirst_node(IndexPath, cell)->indexclauses))
			scans = lappend(scans, lfirst(cell));
	}
	leaf->pathlist = saved.pathlist;
	leaf->joininfo = saved.joininfo;
	leaf->has_eclass_joins = saved.has_eclass_joins;
	leaf->consider_parallel = saved.consider_parallel;
	return scans;
}

static bool
order_may_help(PlannerInfo *root, IndexOptInfo *index)
{
	return index->nkeycolumns > 1 && has_useful_pathkeys(root, index->rel);
}

/* It can raise no error for a stored key, so it may run before row security. */
static RestrictInfo *
make_equality(const Ordering *ordering, Expr *prefix)
{
	return make_clause_info(ordering->keyinfo.root,
							index_comparison(ordering, BTEqualStrategyNumber, prefix), 0);
}

static void
serve_prefix(const Ordering *ordering, IndexOptInfo *original, Expr *prefix)
{
	PlannerInfo *root = ordering->keyinfo.root;
	RelOptInfo *leaf = original->rel;
	RestrictInfo *equality = make_equality(ordering, prefix);
	List *enforced = enforced_by_prefix(&ordering->keyinfo, leaf, prefix);
	IndexOptInfo *index = index_with(original, equality, enforced);
	bool is_covered =
		index_covers(index, list_difference_ptr(original->indrestrictinfo, enforced));
	bool is_new = !core_has(ordering, leaf, T_OpExpr);
	ListCell *cell;
	ListCell *scan;

	if (is_new)
		add_core_paths(root, index);
	if (!is_covered && !(is_new && order_may_help(root, index)))
		return;
	foreach(cell, plain_scans(root, index, equality))
	{
		if (is_covered)
			add_path(leaf, (Path *) rebuild_scan(root, lfirst(cell), equality, NIL,
												 ForwardScanDirection));
		foreach(scan, order_may_help(root, index)
						  ? ordered_scans(root, lfirst(cell), equality)
						  : NIL)
			add_path(leaf, lfirst(scan));
	}
}

static void
serve_list(const Ordering *ordering, IndexOptInfo *original, Expr *array)
{
	PlannerInfo *root = ordering->keyinfo.root;
	OpExpr *equality =
		(OpExpr *) index_comparison(ordering, BTEqualStrategyNumber, array);

	if (!core_has(ordering, original->rel, T_ScalarArrayOpExpr))
		add_core_paths(
			root, index_with(original,
							 make_clause_info(root, make_any(equality, array), 0), NIL));
}

static void
serve_pattern_in_order(const Ordering *ordering, IndexOptInfo *original, Expr *prefix)
{
	PlannerInfo *root = ordering->keyinfo.root;
	RestrictInfo *equality = make_equality(ordering, prefix);
	ListCell *cell;
	ListCell *scan;

	foreach(cell, plain_scans(root, index_with(original, equality, NIL), equality))
	{
		foreach(scan, ordered_scans(root, lfirst(cell), equality))
		{
			Path *path = unless_open(ordering, original, prefix, lfirst(scan));

			if (path)
				add_path(original->rel, path);
		}
	}
}

static bool
has_key_range(const Ordering *ordering, RelOptInfo *leaf)
{
	ListCell *cell;

	foreach(cell, formula_prefix_leads(ordering->keyinfo.rule) ? leaf->indexlist : NIL)
	{
		IndexOptInfo *index = lfirst(cell);

		if (sorts_bytewise(index, 0) &&
			index->indexkeys[0] == ordering->keyinfo.key->varattno)
			return true;
	}
	return false;
}

/* See open_pattern.c. */
static void
serve_pattern(const Ordering *ordering, IndexOptInfo *original, List *matches)
{
	PlannerInfo *root = ordering->keyinfo.root;
	RelOptInfo *leaf = original->rel;
	List *restrictions = leaf->baserestrictinfo;
	bool may_look_up = list_length(restrictions) > 1 || !has_key_range(ordering, leaf);
	IndexOptInfo *index;
	Expr *prefix;

	if (!(may_look_up || order_may_help(root, original)) ||
		(prefix = prefix_at_run_time(ordering, matches)) == NULL)
		return;
	if (order_may_help(root, original))
		serve_pattern_in_order(ordering, original, prefix);
	if (!may_look_up)
		return;
	index = index_without(original, NIL);
	index->amcostestimate = estimate_ranges;
	leaf->baserestrictinfo =
		lappend(list_copy(restrictions), prefix_or_everything(ordering, prefix));
	add_core_paths(root, index);
	leaf->baserestrictinfo = restrictions;
}

void
prefix_index_add_paths(Ordering *ordering, RelOptInfo *leaf, IndexOptInfo *index)
{
	List *matches;
	Expr *prefix;

	ordering->column = indexed_prefix(ordering, index);
	if (ordering->column == NULL)
		return;
	ordering->family = index->opfamily[0];
	ordering->collation = index->indexcollations[0];
	matches = leaf_matches(&ordering->keyinfo, leaf);
	prefix = matches ? fixed_prefix(ordering->keyinfo.rule, matches)
					 : inferred_prefix(ordering, leaf);
	if (prefix == NULL)
		prefix = listed_prefixes(ordering, matches);
	if (prefix && type_is_array(exprType((Node *) prefix)))
		serve_list(ordering, index, prefix);
	else if (prefix)
		serve_prefix(ordering, index, prefix);
	else if (matches != NIL)
		serve_pattern(ordering, index, matches);
}
