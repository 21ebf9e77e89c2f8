/*
 * index_range.c
 *		Finds a prefix's rows through a range of the key's own index.
 *
 * "NAME(key) = 't1'" implies 't1:' <= key < 't1;' in byte order.  We show core
 * such clauses only while it builds a second round of index paths.  They end up
 * as index conditions or nowhere: never as filters, and never in a row estimate.
 * The user's clause is still checked on every row, unless the range is exact.
 *
 * The index of a column that always has the key's prefix serves just as well.
 */
#include "postgres.h"

#include <float.h>

#include "catalog/pg_am.h"
#include "catalog/pg_opfamily.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "utils/fmgroids.h"
#include "utils/selfuncs.h"

#include "range_quals.h"

/* The least that core charges to descend a B-tree, and about the most for hashing. */
#define MIN_PROBE_COST (50 * cpu_operator_cost)
#define HASHED_ROW_COST (4 * cpu_tuple_cost)

/* Is it "column = value" or "column IN (...)"? */
static bool
is_equality_of(Node *clause, const Var *column)
{
	OpExpr *op = (OpExpr *) clause;

	if (IsA(clause, ScalarArrayOpExpr))
		return ((ScalarArrayOpExpr *) clause)->opfuncid == F_TEXTEQ &&
			   is_column(linitial(((ScalarArrayOpExpr *) clause)->args), column);
	return IsA(op, OpExpr) && op->opfuncid == F_TEXTEQ &&
		   (is_column(linitial(op->args), column) ||
			is_column(lsecond(op->args), column));
}

/* Does core turn this clause into index conditions by itself? */
static bool
core_indexes(const KeyInfo *keyinfo, Node *clause)
{
	List *args = NIL;
	ListCell *cell;

	if (IsA(clause, BoolExpr))
	{
		foreach(cell, ((BoolExpr *) clause)->args)
		{
			if (!core_indexes(keyinfo, lfirst(cell)))
				return false;
		}
		return true;
	}
	if (is_equality_of(clause, keyinfo->key))
		return true;
	if (IsA(clause, OpExpr))
		args = ((OpExpr *) clause)->args;
	else if (IsA(clause, FuncExpr))
		args = ((FuncExpr *) clause)->args;
	return list_length(args) == 2 && is_column(linitial(args), keyinfo->key) &&
		   IsA(lsecond(args), Const);
}

/* Ranges for one index. */
typedef struct Ranges
{
	List *quals;
	List *exact;	/* those of the quals that stand in for a restriction */
	List *enforced; /* and those restrictions */
} Ranges;

/* Returns RestrictInfos for the ranges that the given ones imply. */
static Ranges
implied_ranges(Ordering *ordering, RelOptInfo *leaf, List *restrictions)
{
	PlannerInfo *root = ordering->keyinfo.root;
	Ranges ranges = {0};
	ListCell *cell;
	ListCell *part;

	foreach(cell, restrictions)
	{
		RestrictInfo *source = lfirst(cell);
		List *quals = NIL;
		Match *match;
		bool is_exact;

		/* Under row security core may not use LIKE, which is not leakproof. */
		if (source->pseudoconstant ||
			(restriction_is_securely_promotable(source, leaf) &&
			 core_indexes(&ordering->keyinfo, (Node *) source->clause)))
			continue;
		match = match_clause(&ordering->keyinfo, (Node *) source->clause);
		if (match == NULL)
			continue;
		is_exact =
			match_is_equivalent(match, source->clause) && range_is_exact(ordering, match);
		foreach(part, range_quals(ordering, match))
			quals = lappend(quals, make_derived_info(root, lfirst(part), source));
		ranges.quals = list_concat(ranges.quals, quals);
		if (quals == NIL || !is_exact)
			continue;
		ranges.exact = list_concat(ranges.exact, quals);
		ranges.enforced = lappend(ranges.enforced, source);
	}
	return ranges;
}

static Ranges
prefix_range(const Ordering *ordering, RelOptInfo *leaf, Expr *prefix)
{
	Match match = {
		.kind = MATCH_PREDICATE, .predicate = {.kind = PRED_PREFIX}, .value = prefix};
	Ranges ranges = {0};
	ListCell *cell;

	foreach(cell, prefix ? range_quals(ordering, &match) : NIL)
		ranges.quals = lappend(ranges.quals,
							   make_clause_info(ordering->keyinfo.root, lfirst(cell), 0));
	if (ranges.quals != NIL && range_is_exact(ordering, &match))
	{
		ranges.exact = ranges.quals;
		ranges.enforced = enforced_by_prefix(&ordering->keyinfo, leaf, prefix);
	}
	return ranges;
}

static bool
is_prefix_member(PlannerInfo *root, RelOptInfo *rel, EquivalenceClass *class,
				 EquivalenceMember *member, void *context)
{
	const KeyInfo *keyinfo = context;
	Var *column = head_expr_column((Node *) member->em_expr);

	if (column == NULL && prefix_extraction(keyinfo->rule, (Node *) member->em_expr,
											&column) == EXTRACTS_NOTHING)
		return false;
	return is_column((Node *) column, keyinfo->key);
}

/* The join clauses that a scan of the leaf could apply, given any other relation. */
static List *
join_restrictions(Ordering *ordering, RelOptInfo *leaf)
{
	List *restrictions = NIL;
	ListCell *cell;

	foreach(cell, leaf->joininfo)
	{
		if (join_clause_is_movable_to(lfirst(cell), leaf))
			restrictions = lappend(restrictions, lfirst(cell));
	}
	if (leaf->has_eclass_joins)
		restrictions =
			list_concat(restrictions, generate_implied_equalities_for_column(
										  ordering->keyinfo.root, leaf, is_prefix_member,
										  &ordering->keyinfo, leaf->lateral_referencers));
	return restrictions;
}

/* As core counts a nested loop's iterations: by the smallest relation. */
static double
outer_rows(PlannerInfo *root, Relids outer)
{
	double rows = DBL_MAX;

	for (int i = -1; (i = bms_next_member(outer, i)) >= 0;)
	{
		if (root->simple_rel_array[i])
			rows = Min(rows, root->simple_rel_array[i]->rows);
	}
	return rows;
}

/*
 * Would core prefer a hash join to any nested loop over our paths?  It charges
 * each distinct outer value for a probe of every leaf, unless it joins by partition.
 * We cannot tell if a LIMIT may stop the join early, or a join with some further
 * table may leave fewer outer rows.
 */
static bool
hash_join_is_better(const Ordering *ordering, const RestrictInfo *clause, Relids outer)
{
	PlannerInfo *root = ordering->keyinfo.root;
	const RangeTable *table = ordering->table;
	double rows = outer_rows(root, outer);
	Node *value;

	if (!enable_hashjoin || !enable_seqscan || root->tuple_fraction != 0 ||
		clause->parent_ec == NULL ||
		!bms_is_subset(root->all_baserels, clause->parent_ec->ec_relids))
		return false;
	if (rows >= table->tuples)
		return true;
	if (may_join_by_partition(root, outer))
		return false;
	value = bms_overlap(clause->left_relids, outer) ? get_leftop(clause->clause)
													: get_rightop(clause->clause);
	return estimate_num_groups(root, list_make1(value), rows, NULL, NULL) *
			   table->leaves * MIN_PROBE_COST >=
		   table->pages * seq_page_cost + table->tuples * HASHED_ROW_COST;
}

/*
 * Paths for one outer relation cost about as much to plan as the table's scans,
 * and core would also try each combination of several.  So we take only the one
 * with the fewest rows, and the same for every leaf, as an Append needs.
 */
static Relids
choose_outer(Ordering *ordering, RelOptInfo *leaf)
{
	double fewest = DBL_MAX;
	Relids chosen = NULL;
	ListCell *cell;

	foreach(cell, join_restrictions(ordering, leaf))
	{
		RestrictInfo *clause = lfirst(cell);
		Relids outer = bms_difference(clause->clause_relids, leaf->relids);
		double rows = outer_rows(ordering->keyinfo.root, outer);

		if (rows < fewest && !hash_join_is_better(ordering, clause, outer) &&
			implied_ranges(ordering, leaf, list_make1(clause)).quals != NIL)
		{
			fewest = rows;
			chosen = bms_add_members(outer, leaf->lateral_relids);
		}
	}
	return chosen;
}

static List *
join_ranges(Ordering ordering, RelOptInfo *leaf)
{
	RangeTable *table = ordering.table;
	List *ranges = NIL;

	if ((leaf->joininfo == NIL && !leaf->has_eclass_joins) ||
		(table->outer_is_chosen && table->outer == NULL))
		return NIL;
	ordering.keyinfo.own_relids = bms_union(leaf->relids, leaf->top_parent_relids);
	if (!table->outer_is_chosen)
		table->outer = choose_outer(&ordering, leaf);
	table->outer_is_chosen = true;
	if (table->outer)
		ranges = implied_ranges(
					 &ordering, leaf,
					 get_baserel_parampathinfo(ordering.keyinfo.root, leaf, table->outer)
						 ->ppi_clauses)
					 .quals;
	bms_free(ordering.keyinfo.own_relids);
	return ranges;
}

static void
add_paths(PlannerInfo *root, RelOptInfo *leaf, const IndexOptInfo *original,
		  Ranges ranges, List *joined_ranges)
{
	IndexOptInfo *index = index_without(original, ranges.enforced);
	List *filters = index->indrestrictinfo;
	RelOptInfo saved = *leaf;

	leaf->indexlist = list_make1(index);
	leaf->baserestrictinfo = list_concat_copy(leaf->baserestrictinfo, ranges.quals);
	leaf->joininfo = list_concat_copy(leaf->joininfo, joined_ranges);
	index->indrestrictinfo = list_concat_copy(filters, ranges.quals);
	index->amcostestimate = estimate_ranges;

	/* Core has made the paths for joins on the whole column, which no range improves. */
	if (index->nkeycolumns == 1)
		leaf->has_eclass_joins = false;

	/* In a join, a bitmap scan of a single range is seldom worth a second path. */
	if (ranges.quals == NIL && !restriction_is_or_clause(linitial(joined_ranges)))
		index->amhasgetbitmap = false;

	create_index_paths(root, leaf);

	leaf->indexlist = saved.indexlist;
	leaf->baserestrictinfo = saved.baserestrictinfo;
	leaf->joininfo = saved.joininfo;
	leaf->has_eclass_joins = saved.has_eclass_joins;
	index->indrestrictinfo = list_concat(filters, ranges.exact);
}

/* Does this column of the index keep text in byte order? */
bool
sorts_bytewise(const IndexOptInfo *index, int column)
{
	return index->relam == BTREE_AM_OID &&
		   (index->opfamily[column] == TEXT_PATTERN_BTREE_FAM_OID ||
			(index->opfamily[column] == TEXT_BTREE_FAM_OID &&
			 collation_sorts_bytewise(index->indexcollations[column])));
}

static bool
find_ordering(IndexOptInfo *index, int column, Ordering *ordering)
{
	ordering->family = index->opfamily[column];
	ordering->collation = index->indexcollations[column];
	return sorts_bytewise(index, column);
}

static void
add_key_paths(Ordering *ordering, RelOptInfo *leaf, IndexOptInfo *index)
{
	Ranges ranges;
	List *joined_ranges;

	ordering->column = (Expr *) ordering->keyinfo.key;
	ranges = implied_ranges(ordering, leaf, leaf->baserestrictinfo);
	if (ranges.quals == NIL)
		ranges = prefix_range(ordering, leaf, inferred_prefix(ordering, leaf));
	joined_ranges = join_ranges(*ordering, leaf);
	if (ranges.quals != NIL || joined_ranges != NIL)
		add_paths(ordering->keyinfo.root, leaf, index, ranges, joined_ranges);
}

/* Only its order, or having all the columns, can make this better than the key's range.
 */
static void
add_colocated_paths(Ordering *ordering, RelOptInfo *leaf, IndexOptInfo *index)
{
	PlannerInfo *root = ordering->keyinfo.root;
	Expr *prefix;
	Ranges ranges;
	ListCell *cell;

	if (index->nkeycolumns == 1 && !has_useful_pathkeys(root, leaf) &&
		!index_covers(index, NIL))
		return;
	ordering->column =
		(Expr *) tied_leaf_column(ordering, leaf, index->indexkeys[0], false);
	if (ordering->column == NULL)
		return;

	/* Conditions on the column itself, or a whole key, are narrower than a prefix. */
	foreach(cell, leaf->baserestrictinfo)
	{
		Node *clause = (Node *) lfirst_node(RestrictInfo, cell)->clause;

		if (is_equality_of(clause, (Var *) ordering->column) ||
			is_equality_of(clause, ordering->keyinfo.key))
			return;
	}
	prefix = fixed_prefix(ordering->keyinfo.rule, leaf_matches(&ordering->keyinfo, leaf));
	ranges =
		prefix_range(ordering, leaf, prefix ? prefix : inferred_prefix(ordering, leaf));
	if (ranges.quals != NIL)
		add_paths(root, leaf, index, ranges, NIL);
}

static void
add_range_paths(Ordering *ordering, RelOptInfo *leaf, IndexOptInfo *index)
{
	for (int i = 0; i < index->nkeycolumns; i++)
	{
		if (index->indexkeys[i] == ordering->keyinfo.key->varattno &&
			find_ordering(index, i, ordering))
		{
			add_key_paths(ordering, leaf, index);
			break;
		}
	}
	if (index->nkeycolumns > 0 && index->indexkeys[0] > 0 &&
		index->indexkeys[0] != ordering->keyinfo.key->varattno &&
		find_ordering(index, 0, ordering))
		add_colocated_paths(ordering, leaf, index);
}

void
index_ranges_add_paths(PlannerInfo *root, RelOptInfo *leaf)
{
	Ordering ordering = {0};
	ListCell *cell;

	if (planner_objects() == NULL ||
		(ordering.partition = routed_ancestor(root, leaf, &ordering.keyinfo)) == NULL)
		return;

	/* WHERE CURRENT OF must stay a TID scan. */
	foreach(cell, leaf->baserestrictinfo)
	{
		if (IsA(lfirst_node(RestrictInfo, cell)->clause, CurrentOfExpr))
			return;
	}
	ordering.table = range_table(root, leaf);
	foreach(cell, leaf->indexlist)
	{
		CHECK_FOR_INTERRUPTS();
		add_range_paths(&ordering, leaf, lfirst(cell));
	}
	foreach(cell, leaf->indexlist)
		prefix_index_add_paths(&ordering, leaf, lfirst(cell));
	estimates_for_joined_tenant(&ordering, leaf);
	drop_enforced_filters(&ordering.keyinfo, leaf->pathlist);
	drop_enforced_filters(&ordering.keyinfo, leaf->partial_pathlist);
}
