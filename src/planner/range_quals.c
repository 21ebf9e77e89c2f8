/*
 * range_quals.c
 *		Turns a match into ranges of the key, in byte order.
 *
 * The ranges may hold too many keys, never too few.  A function here returns
 * the arms of an OR, or NIL if it knows of no range.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "partitioning/partbounds.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/plancache.h"

#include "range_bounds.h"
#include "range_quals.h"

/* Each value of a list is one arm of a bitmap scan. */
#define MAX_LIST_VALUES 100

/*
 * A constant is planned in its own partition, but any other value in every one.
 * A list of more than a few of those gets ranges only up to a total for the table.
 */
#define FEW_RUNTIME_VALUES 2
#define MAX_RUNTIME_VALUES 128

/* A bound that an InitPlan computes for all the leaves. */
typedef struct SharedBound
{
	Expr *expr;
	Node *param;
	Node *estimate; /* the Const that it would be now, or else the Param */
} SharedBound;

/* Each index scan would compute its own bounds, and keep them until the query ends. */
static Expr *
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

/* Shows an estimator what it could have learnt from the bounds before they were shared.
 */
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

static Const *
text_const(const Ordering *ordering, Slice value)
{
	return makeConst(TEXTOID, -1, ordering->collation, -1,
					 PointerGetDatum(slice_text(value)), false, false);
}

static Expr *
call(const Ordering *ordering, Oid function, Oid type, List *args)
{
	return (Expr *) makeFuncExpr(function, type, args,
								 type == TEXTOID ? ordering->collation : InvalidOid,
								 ordering->collation, COERCE_EXPLICIT_CALL);
}

static Expr *
compare(const Ordering *ordering, StrategyNumber strategy, Expr *value)
{
	Expr *key = (Expr *) ordering->keyinfo.key;
	Expr *clause;

	if (exprType((Node *) key) != TEXTOID)
		key = (Expr *) makeRelabelType(key, TEXTOID, -1, exprCollation((Node *) key),
									   COERCE_IMPLICIT_CAST);
	clause = make_opclause(
		get_opfamily_member(ordering->family, TEXTOID, TEXTOID, (int16) strategy),
		BOOLOID, false, key, share_bound(ordering, value), InvalidOid,
		ordering->collation);
	set_opfuncid((OpExpr *) clause);
	return clause;
}

/* Returns the arms of an OR that covers the keys that start with "head". */
static List *
head_arms(const Ordering *ordering, Expr *head, bool has_end)
{
	const PlannerObjects *objects = planner_objects();
	Expr *end = NULL;
	Expr *from;
	List *arms;

	head = share_bound(ordering, head);
	from = compare(ordering, BTGreaterEqualStrategyNumber, head);
	if (IsA(head, Const))
	{
		Slice bound = range_end(text_slice(DatumGetTextPP(((Const *) head)->constvalue)));

		if (bound.len == 0)
			return list_make1(from);
		if (pg_verifymbstr(bound.data, (int) bound.len, true))
			end = (Expr *) text_const(ordering, bound);
		has_end = true;
	}

	/* The bound need not be valid text, so the function returns bytea. */
	if (end == NULL)
		end = (Expr *) makeRelabelType(
			call(ordering, objects->range_end, BYTEAOID, list_make1(head)), TEXTOID, -1,
			ordering->collation, COERCE_IMPLICIT_CAST);
	arms = list_make1(
		make_andclause(list_make2(from, compare(ordering, BTLessStrategyNumber, end))));
	if (has_end || GetDatabaseEncoding() == PG_UTF8)
		return arms;
	return lappend(
		arms, compare(ordering, BTGreaterEqualStrategyNumber,
					  call(ordering, objects->range_tail, TEXTOID, list_make1(head))));
}

static List *
prefix_arms(const Ordering *ordering, Expr *prefix)
{
	const Rule *rule = ordering->keyinfo.rule;
	Slice delimiter = {rule->delimiter, rule->delimiter_len};
	Expr *head;
	List *arms;

	if (!formula_prefix_leads(rule))
		return NIL;
	if (rule->take == TAKE_CHARS)
		return head_arms(ordering, prefix, false);

	if (IsA(prefix, Const))
		head =
			(Expr *) text_const(ordering, text_slice(DatumGetTextPP(DirectFunctionCall2(
											  textcat, ((Const *) prefix)->constvalue,
											  PointerGetDatum(slice_text(delimiter))))));
	else
		head = call(ordering, F_TEXTCAT, TEXTOID,
					list_make2(prefix, text_const(ordering, delimiter)));
	arms = head_arms(ordering, head, range_end(delimiter).len > 0);

	/* 't1' itself sorts before 't10:...', so it cannot join the range of 't1:'. */
	if (rule->whole_key || rule->segments != 1)
		arms = lappend(arms, compare(ordering, BTEqualStrategyNumber, prefix));
	return arms;
}

static List *
pattern_arms(const Ordering *ordering, const Predicate *predicate, Expr *pattern)
{
	FuncExpr *start;

	if (IsA(pattern, Const))
	{
		bool is_whole_key;
		Slice head = predicate_head(predicate->kind,
									DatumGetTextPP(((Const *) pattern)->constvalue),
									predicate->collation, &is_whole_key);

		return head.len > 0
				   ? head_arms(ordering, (Expr *) text_const(ordering, head), true)
				   : NIL;
	}

	/*
	 * A bare $1 may well be '%word%'.  A range would make its generic plan look
	 * cheaper than the custom ones, and then read the whole index.
	 */
	if (IsA(strip_relabel((Node *) pattern), Param) &&
		((Param *) strip_relabel((Node *) pattern))->paramkind == PARAM_EXTERN &&
		plan_cache_mode != PLAN_CACHE_MODE_FORCE_GENERIC_PLAN)
		return NIL;
	start = (FuncExpr *) call(
		ordering, planner_objects()->range_start, TEXTOID,
		list_make2(pattern, makeBoolConst(predicate->kind == PRED_REGEX, false)));
	start->inputcollid = predicate->collation;
	return head_arms(ordering, (Expr *) start, false);
}

/*
 * While a guard is true, every key is in range.  That is much slower than the plan
 * will expect, so the guard has to be false now.
 */
static List *
guard_arms(const Ordering *ordering, Expr *guard)
{
	Expr *start = share_bound(
		ordering, make_case(guard, (Expr *) text_const(ordering, (Slice){"", 0}),
							(Expr *) makeNullConst(TEXTOID, -1, ordering->collation)));
	Node *estimate = estimate_expression_value(
		ordering->keyinfo.root, with_estimated_bounds((Node *) start, ordering->table));
	NullTest *is_null = makeNode(NullTest);

	if (!IsA(estimate, Const) || !((Const *) estimate)->constisnull)
		return NIL;
	is_null->arg = (Expr *) ordering->keyinfo.key;
	is_null->nulltesttype = IS_NULL;
	is_null->location = -1;
	return list_make2(compare(ordering, BTGreaterEqualStrategyNumber, start), is_null);
}

static List *
value_arms(const Ordering *ordering, const Match *match)
{
	Expr *value = match->value;

	if (IsA(value, Const) && ((Const *) value)->constisnull)
		return NIL;
	switch (match->predicate.kind)
	{
		case PRED_KEY:
			return list_make1(compare(ordering, BTEqualStrategyNumber, value));
		case PRED_PREFIX:
			return prefix_arms(ordering, value);
		case PRED_HEAD:
			return head_arms(ordering, value, false);
		case PRED_LIKE:
		case PRED_REGEX:
			return pattern_arms(ordering, &match->predicate, value);
		case PRED_RANGE:
		case PRED_RANGE_BELOW:
			return list_make1(make_andclause(
				list_make2(compare(ordering, BTGreaterEqualStrategyNumber, value),
						   compare(ordering, BTLessEqualStrategyNumber, match->upper))));
		case PRED_GUARD:
			return guard_arms(ordering, value);
		case PRED_SEGMENT:
			break;
	}
	return NIL;
}

/* Is it a predicate on a constant, whose keys are all in other partitions? */
static bool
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

static List *
array_arms(const Ordering *ordering, const Match *match)
{
	Const *array = (Const *) match->value;
	Const element = *text_const(ordering, (Slice){"", 0});
	Match one = *match;
	ArrayIterator elements;
	List *arms = NIL;

	if (!IsA(array, Const) || array->constisnull)
		return NIL;
	one.predicate.is_array = false;
	elements = array_create_iterator(DatumGetArrayTypeP(array->constvalue), 0, NULL);
	while (array_iterate(elements, &element.constvalue, &element.constisnull))
	{
		List *more;

		one.value = (Expr *) &element;
		if (element.constisnull || is_elsewhere(ordering, &one))
			continue;
		one.value = copyObject(one.value);
		more = value_arms(ordering, &one);
		if (more == NIL)
			return NIL;
		arms = list_concat(arms, more);
	}
	return arms;
}

static List *
match_arms(const Ordering *ordering, const Match *match)
{
	List *arms = NIL;
	ListCell *cell;

	if (match->kind == MATCH_PREDICATE)
		return match->predicate.is_array ? array_arms(ordering, match)
										 : value_arms(ordering, match);
	foreach(cell, match->args)
	{
		List *more;

		if (match->kind == MATCH_OR && is_elsewhere(ordering, lfirst(cell)))
			continue;
		more = match_arms(ordering, lfirst(cell));

		/* One part of an AND is enough, and an OR needs them all. */
		if ((more != NIL) == (match->kind == MATCH_AND))
			return more;
		arms = list_concat(arms, more);
	}
	return arms;
}

/* How many of a match's values can need a range: all, or those that are not constant. */
static int
count_values(const Match *match, bool with_constants)
{
	Const *value = (Const *) match->value;
	int count = 0;
	ListCell *cell;

	foreach(cell, match->args)
	{
		int more = count_values(lfirst(cell), with_constants);

		count = match->kind == MATCH_OR ? count + more : Max(count, more);
	}
	if (match->kind != MATCH_PREDICATE || match->predicate.kind == PRED_GUARD)
		return count;
	if (!with_constants || !match_is_constant(match))
		return !match_is_constant(match);
	if (match->predicate.is_array && !value->constisnull)
	{
		ArrayType *array = DatumGetArrayTypeP(value->constvalue);

		return ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array));
	}
	return 1;
}

/* Returns an implicit AND of index quals that hold for this leaf's matching rows. */
List *
range_quals(const Ordering *ordering, const Match *match)
{
	int64 runtime_values = count_values(match, false);
	List *arms;

	if (count_values(match, true) > MAX_LIST_VALUES ||
		(runtime_values > FEW_RUNTIME_VALUES &&
		 runtime_values * ordering->table->leaves > MAX_RUNTIME_VALUES))
		return NIL;
	arms = match_arms(ordering, match);
	if (arms == NIL)
		return NIL;
	return list_length(arms) > 1 ? list_make1(make_orclause(arms))
								 : make_ands_implicit(linitial(arms));
}
