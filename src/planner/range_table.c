/*
 * range_table.c
 *		Works out once what the leaves of a table need for their index paths.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "partitioning/partbounds.h"
#include "utils/array.h"

#include "range_quals.h"

/* A bound that an InitPlan computes for all the leaves. */
typedef struct SharedBound
{
	Expr *expr;
	Node *param;
	Node *estimate; /* the Const that it would be now, or else the Param */
} SharedBound;

/* A constant array's elements, by the partitions of one level that they route to. */
typedef struct SpreadList
{
	RelOptInfo *routed;
	Match array;
	List **elements;
} SpreadList;

static void
count_leaves(RangeTable *table, RelOptInfo *rel)
{
	if (rel == NULL || IS_DUMMY_REL(rel))
		return;
	if (rel->part_scheme == NULL)
	{
		table->leaves++;
		table->tuples += rel->tuples;
		table->pages += rel->pages;
	}
	for (int i = -1; (i = bms_next_member(rel->live_parts, i)) >= 0;)
		count_leaves(table, rel->part_rels[i]);
}

/* Kept in the topmost table's fdw_private, which a partitioned table has no use for. */
RangeTable *
range_table(PlannerInfo *root, RelOptInfo *rel)
{
	RelOptInfo *parent;

	while ((parent = parent_rel(root, rel)) != NULL && parent->part_scheme)
		rel = parent;
	if (rel->fdw_private == NULL)
	{
		rel->fdw_private = palloc0(sizeof(RangeTable));
		count_leaves(rel->fdw_private, rel);
	}
	return rel->fdw_private;
}

/* Each index scan would compute its own bounds, and keep them until the query ends. */
Expr *
share_bound(const Ordering *ordering, Expr *expr)
{
	PlannerInfo *root = ordering->keyinfo.root;
	Node *bare = strip_relabel((Node *) expr);
	SharedBound *bound;
	ListCell *cell;

	if (ordering->table->leaves == 1 || IsA(bare, Const) || IsA(bare, Param) ||
		contain_var_clause(bare))
		return expr;
	foreach(cell, ordering->table->shared_bounds)
	{
		bound = lfirst(cell);
		if (equal(bound->expr, expr))
			return (Expr *) bound->param;
	}
	bound = palloc(sizeof(SharedBound));
	bound->expr = expr;
	bound->param = (Node *) make_initplan(root, EXPR_SUBLINK, expr);
	bound->estimate = estimate_expression_value(
		root, with_estimated_bounds((Node *) expr, ordering->table));
	if (!IsA(bound->estimate, Const))
		bound->estimate = bound->param;
	ordering->table->shared_bounds = lappend(ordering->table->shared_bounds, bound);
	return (Expr *) bound->param;
}

/* Shows an estimator what it could have learnt from the bounds before sharing. */
Node *
with_estimated_bounds(Node *node, void *table)
{
	ListCell *cell;

	if (node == NULL || !IsA(node, Param))
		return expression_tree_mutator(node, with_estimated_bounds, table);
	foreach(cell, ((RangeTable *) table)->shared_bounds)
	{
		SharedBound *bound = lfirst(cell);

		if (equal(bound->param, node))
			return bound->estimate;
	}
	return node;
}

/* What a bound would be now: a Const, if that can be told. */
Node *
present_value(const Ordering *ordering, Expr *bound)
{
	return estimate_expression_value(
		ordering->keyinfo.root, with_estimated_bounds((Node *) bound, ordering->table));
}

/* Does the leaf stand for whichever one the statement will be bound to? */
bool
is_model(const Ordering *ordering)
{
	return has_model(parent_rel(ordering->keyinfo.root, ordering->partition));
}

/* The partitions that a predicate on a constant allows, as indexes into part_rels. */
static Bitmapset *
partitions_of(const Rule *rule, RelOptInfo *routed, const Match *match)
{
	SlotSet set = constant_slots(rule, match);
	Bitmapset *partitions = NULL;

	if (set.open || !enable_partition_pruning)
		return routed->live_parts;
	for (int i = 0; i < set.count; i++)
	{
		int partition =
			routed->boundinfo->indexes[set.slots[i] % routed->boundinfo->nindexes];

		if (partition >= 0)
			partitions = bms_add_member(partitions, partition);
	}
	return partitions;
}

static int
partition_number(const RelOptInfo *routed, const RelOptInfo *partition)
{
	int number = 0;

	while (routed->part_rels[number] != partition)
		number++;
	return number;
}

static SpreadList *
spread_list(const Rule *rule, RelOptInfo *routed, const Match *array)
{
	Const *list = (Const *) array->value;
	ArrayIterator elements =
		array_create_iterator(DatumGetArrayTypeP(list->constvalue), 0, NULL);
	SpreadList *spread = palloc(sizeof(SpreadList));
	Datum value;
	bool isnull;

	*spread = (SpreadList){routed, *array, palloc0(routed->nparts * sizeof(List *))};
	while (array_iterate(elements, &value, &isnull))
	{
		Match *element = copy_of(array, sizeof(Match));
		Bitmapset *partitions;

		CHECK_FOR_INTERRUPTS();
		element->predicate.is_array = false;
		element->value =
			(Expr *) makeConst(TEXTOID, -1, list->constcollid, -1, value, isnull, false);
		partitions = isnull ? NULL : partitions_of(rule, routed, element);
		for (int i = -1; (i = bms_next_member(partitions, i)) >= 0;)
			spread->elements[i] = lappend(spread->elements[i], element);
	}
	return spread;
}

/*
 * For a predicate on a constant array, returns one for each element that can have keys
 * in this leaf.  Returns NIL for any other.
 */
List *
elements_here(const Ordering *ordering, const Match *array)
{
	RelOptInfo *routed = parent_rel(ordering->keyinfo.root, ordering->partition);
	RangeTable *table = ordering->table;
	SpreadList *spread = NULL;
	ListCell *cell;

	if (!array->predicate.is_array || !IsA(array->value, Const) ||
		((Const *) array->value)->constisnull)
		return NIL;
	foreach(cell, table->spread_lists)
	{
		SpreadList *known = lfirst(cell);

		if (known->routed == routed &&
			known->array.predicate.kind == array->predicate.kind &&
			known->array.predicate.collation == array->predicate.collation &&
			equal(known->array.value, array->value))
			spread = known;
	}
	if (spread == NULL)
	{
		spread = spread_list(ordering->keyinfo.rule, routed, array);
		table->spread_lists = lappend(table->spread_lists, spread);
	}
	return spread->elements[partition_number(routed, ordering->partition)];
}

/* Is it a predicate on a constant, whose keys are all in other partitions? */
bool
is_elsewhere(const Ordering *ordering, const Match *match)
{
	RelOptInfo *routed = parent_rel(ordering->keyinfo.root, ordering->partition);
	SlotSet set;
	bool elsewhere;

	if (!enable_partition_pruning || match->kind != MATCH_PREDICATE ||
		!match_is_constant(match))
		return false;
	set = constant_slots(ordering->keyinfo.rule, match);
	elsewhere = !set.open;
	for (int i = 0; elsewhere && i < set.count; i++)
	{
		int part = routed->boundinfo->indexes[set.slots[i] % routed->boundinfo->nindexes];

		elsewhere = part < 0 || routed->part_rels[part] != ordering->partition;
	}
	if (set.slots)
		pfree(set.slots);
	return elsewhere;
}

/* Forgets what was found for another level of the table.  Returns the leaf's own. */
static RelOptInfo *
enter_level(const Ordering *ordering)
{
	RelOptInfo *routed = parent_rel(ordering->keyinfo.root, ordering->partition);
	RangeTable *table = ordering->table;

	if (table->routed != routed)
		table->has_prefix = table->has_columns = false;
	table->routed = routed;
	return routed;
}

/*
 * The prefix that is fixed through a join, a CHECK or a subquery, unless the leaf's
 * own conditions name the key.  The rows that it leaves out do not matter to the
 * query: see quals.c.
 */
Expr *
inferred_prefix(const Ordering *ordering, RelOptInfo *leaf)
{
	RelOptInfo *parent = enter_level(ordering);
	RangeTable *table = ordering->table;
	RoutedRel routed;

	if ((table->has_prefix && table->prefix == NULL) ||
		leaf_matches(&ordering->keyinfo, leaf) != NIL)
		return NULL;
	if (!table->has_prefix)
		table->prefix = routed_table(parent, &routed)
							? query_prefix(ordering->keyinfo.root, &routed)
							: NULL;
	table->has_prefix = true;
	return table->prefix;
}

List *
leaf_matches(const KeyInfo *keyinfo, RelOptInfo *leaf)
{
	return match_clauses(keyinfo, extract_actual_clauses(leaf->baserestrictinfo, false));
}

static Var *
column_in(PlannerInfo *root, RelOptInfo *rel, Var *column)
{
	if (rel->relid == (Index) column->varno)
		return column;
	column = column_in(root, parent_rel(root, rel), column);
	return list_nth(root->append_rel_array[rel->relid]->translated_vars,
					column->varattno - 1);
}

static Var *
find_column(PlannerInfo *root, RelOptInfo *leaf, List *columns, int attnum, bool is_alias)
{
	ListCell *cell;

	foreach(cell, columns)
	{
		ColocatedColumn *tied = lfirst(cell);
		Var *column = column_in(root, leaf, tied->column);

		if (column->varattno == attnum && !tied->nullable &&
			(is_alias || tied->has_prefix))
			return column;
	}
	return NULL;
}

/*
 * Returns the leaf's column, if in every row it is the key's prefix (for "is_alias"),
 * or else has that prefix.
 */
Var *
tied_leaf_column(const Ordering *ordering, RelOptInfo *leaf, int attnum, bool is_alias)
{
	PlannerInfo *root = ordering->keyinfo.root;
	Index varno = enter_level(ordering)->relid;
	RangeTable *table = ordering->table;

	if (!table->has_columns)
	{
		table->colocated = colocated_columns(root, varno, ordering->keyinfo.rule, NULL);
		table->aliases =
			table->colocated ? alias_columns(root, varno, ordering->keyinfo.rule) : NIL;
	}
	table->has_columns = true;
	return find_column(root, leaf, is_alias ? table->aliases : table->colocated, attnum,
					   is_alias);
}
