/*
 * range_quals.c
 *		Turns a match into ranges of the key, in byte order.
 *
 * The ranges may hold too many keys, never too few.  A function here returns
 * the arms of an OR, or NIL if it knows of no range.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/plancache.h"

#include "range_bounds.h"
#include "range_quals.h"

/*
 * A constant is planned in its own partition, but any other value in every one.
 * A list of more than a few of those gets ranges only up to a total for the table.
 */
#define FEW_RUNTIME_VALUES 2
#define MAX_RUNTIME_VALUES 128

Const *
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

/* Makes an index qual that compares the column with a value. */
Expr *
index_comparison(const Ordering *ordering, StrategyNumber strategy, Expr *value)
{
	Expr *column = ordering->column;
	Expr *clause;

	if (exprType((Node *) column) != TEXTOID)
		column = (Expr *) makeRelabelType(
			column, TEXTOID, -1, exprCollation((Node *) column), COERCE_IMPLICIT_CAST);
	clause = make_opclause(
		get_opfamily_member(ordering->family, TEXTOID, TEXTOID, (int16) strategy),
		BOOLOID, false, column, value, InvalidOid, ordering->collation);
	set_opfuncid((OpExpr *) clause);
	return clause;
}

static Expr *
compare(const Ordering *ordering, StrategyNumber strategy, Expr *value)
{
	return index_comparison(ordering, strategy, share_bound(ordering, value));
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

/* What the keys with this prefix start with. */
static Expr *
head_of_prefix(const Ordering *ordering, Expr *prefix)
{
	const Rule *rule = ordering->keyinfo.rule;
	Const *delimiter =
		text_const(ordering, (Slice){rule->delimiter, rule->delimiter_len});

	if (rule->take == TAKE_CHARS)
		return prefix;
	if (!IsA(prefix, Const))
		return call(ordering, F_TEXTCAT, TEXTOID, list_make2(prefix, delimiter));
	delimiter->constvalue = DirectFunctionCall2(textcat, ((Const *) prefix)->constvalue,
												delimiter->constvalue);
	return (Expr *) delimiter;
}

/*
 * A join keeps its filter anyway.  So does a value with an executor parameter, if its
 * bounds are shared: an Append prunes anew only for parameters that its scans use.
 */
static bool
can_have_exact_end(const Ordering *ordering, Expr *prefix)
{
	const Rule *rule = ordering->keyinfo.rule;

	if (ordering->keyinfo.own_relids ||
		(ordering->table->leaves > 1 && has_exec_param((Node *) prefix, NULL)))
		return false;
	return !IsA(prefix, Const) && rule->take == TAKE_SEGMENTS &&
		   !key_can_be_bare_prefix(rule) && rule->delimiter_len == 1 &&
		   rule->delimiter[0] > '\x01' && rule->delimiter[0] < '\x7F';
}

/*
 * The end for a prefix that is not known yet: replace(prefix, ':', '9') || ';'.  A
 * value such as 't1:o' is no prefix, though keys start with it.  Its range ends at
 * 't19o;', before it starts.
 */
static Expr *
exact_end(const Ordering *ordering, Expr *prefix)
{
	char delimiter = ordering->keyinfo.rule->delimiter[0];
	char before = (char) (delimiter - 1);
	char after = (char) (delimiter + 1);
	Expr *lowered = call(ordering, F_REPLACE, TEXTOID,
						 list_make3(prefix, text_const(ordering, (Slice){&delimiter, 1}),
									text_const(ordering, (Slice){&before, 1})));

	return call(ordering, F_TEXTCAT, TEXTOID,
				list_make2(lowered, text_const(ordering, (Slice){&after, 1})));
}

static List *
prefix_arms(const Ordering *ordering, Expr *prefix)
{
	const Rule *rule = ordering->keyinfo.rule;
	Expr *head;
	List *arms;

	if (!formula_prefix_leads(rule))
		return NIL;
	head = head_of_prefix(ordering, prefix);
	if (can_have_exact_end(ordering, prefix))
		return list_make1(make_andclause(list_make2(
			compare(ordering, BTGreaterEqualStrategyNumber, head),
			compare(ordering, BTLessStrategyNumber, exact_end(ordering, prefix)))));
	arms = head_arms(ordering, head,
					 range_end((Slice){rule->delimiter, rule->delimiter_len}).len > 0);

	/* 't1' itself sorts before 't10:...', so it cannot join the range of 't1:'. */
	if (key_can_be_bare_prefix(rule))
		arms = lappend(arms, compare(ordering, BTEqualStrategyNumber, prefix));
	return arms;
}

/* Do the quals that range_quals() makes of a predicate hold for no other keys? */
bool
range_is_exact(const Ordering *ordering, const Match *match)
{
	const Rule *rule = ordering->keyinfo.rule;
	Const *value = (Const *) match->value;
	Slice prefix;
	Slice head;

	if (match->predicate.kind != PRED_PREFIX)
		return match_is_head(match, &head) && head.len <= MAX_BOUND_BYTES;
	if (!IsA(value, Const))
		return can_have_exact_end(ordering, match->value);
	if (value->constisnull || !formula_prefix_leads(rule) || key_can_be_bare_prefix(rule))
		return false;
	value = (Const *) head_of_prefix(ordering, match->value);
	head = text_slice(DatumGetTextPP(value->constvalue));
	return head_is_prefix(rule, head, &prefix) && head.len <= MAX_BOUND_BYTES;
}

/*
 * A bare $1 may well be '%word%'.  An index qual would make its generic plan look
 * cheaper than the custom ones, and then read the whole index.  A plan for a model
 * is not used for such a value.
 */
bool
is_best_left_to_custom_plans(const Ordering *ordering, Expr *pattern)
{
	Param *param = (Param *) strip_relabel((Node *) pattern);

	return IsA(param, Param) && param->paramkind == PARAM_EXTERN &&
		   plan_cache_mode != PLAN_CACHE_MODE_FORCE_GENERIC_PLAN && !is_model(ordering);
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

	if (is_best_left_to_custom_plans(ordering, pattern))
		return NIL;
	start = (FuncExpr *) call(
		ordering, planner_objects()->range_start, TEXTOID,
		list_make2(pattern, makeBoolConst(predicate->kind == PRED_REGEX, false)));
	start->inputcollid = predicate->collation;
	return head_arms(ordering, (Expr *) start, false);
}

static bool
key_can_be_null(const KeyInfo *keyinfo)
{
	Relation leaf =
		table_open(planner_rt_fetch(keyinfo->key->varno, keyinfo->root)->relid, NoLock);
	bool can_be_null =
		!column_is_not_null(RelationGetDescr(leaf), keyinfo->key->varattno);

	table_close(leaf, NoLock);
	return can_be_null;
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
	Node *estimate = present_value(ordering, start);
	List *arms;

	if (!IsA(estimate, Const) || !((Const *) estimate)->constisnull)
		return NIL;
	arms = list_make1(compare(ordering, BTGreaterEqualStrategyNumber, start));
	return key_can_be_null(&ordering->keyinfo)
			   ? lappend(arms, make_null_test(ordering->column, IS_NULL))
			   : arms;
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

static List *
array_arms(const Ordering *ordering, const Match *match)
{
	List *arms = NIL;
	ListCell *cell;

	foreach(cell, elements_here(ordering, match))
	{
		List *more = value_arms(ordering, lfirst(cell));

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
int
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
