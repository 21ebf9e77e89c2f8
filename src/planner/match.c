/*
 * match.c
 *		Reduces clauses to the predicates that they imply for one key.
 *
 * A clause that is not understood implies nothing: it drops out of an AND and
 * takes its whole OR with it.  Every predicate is strict in the key and the value,
 * except a guard: that allows all rows, or else leaves the OR to its other arms.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"

#include "planner.h"

/* Each lower bound is paired with each upper one, so their number is capped. */
#define MAX_BOUNDS 4

/* Each guard of an OR is repeated in the values of all the arms after it. */
#define MAX_GUARDS 4

typedef struct Bound
{
	Var *column;
	Expr *value;
	bool is_upper;
	bool is_strict;
} Bound;

/*
 * A placeholder is its expression or NULL, so a strict clause over it holds for
 * the expression too.  Views get them under GROUPING SETS and outer joins.
 * One under COALESCE, or anything else that can make a value of NULL, must stay.
 */
static Node *
without_placeholders(Node *node, void *context)
{
	if (node && IsA(node, PlaceHolderVar) && ((PlaceHolderVar *) node)->phlevelsup == 0)
		return without_placeholders((Node *) ((PlaceHolderVar *) node)->phexpr, context);
	if (node && !IsA(node, List) && contain_nonstrict_functions(node))
		return node;
	return expression_tree_mutator(node, without_placeholders, context);
}

static Node *
as_operand(const KeyInfo *keyinfo, Node *node)
{
	return keyinfo->root->glob->lastPHId > 0 ? without_placeholders(node, NULL) : node;
}

/* Is it the key, or a column known to have the same prefix? */
bool
shares_key_prefix(const KeyInfo *keyinfo, Node *node)
{
	ListCell *cell;

	if (is_column(node, keyinfo->key))
		return true;
	foreach(cell, keyinfo->colocated)
	{
		if (is_column(node, lfirst(cell)))
			return true;
	}
	return false;
}

/* How an expression relates to the key's prefix. */
Extraction
key_prefix_extraction(const KeyInfo *keyinfo, Node *node)
{
	Var *column = NULL;
	Extraction extraction = prefix_extraction(keyinfo->rule, node, &column);

	if (extraction != EXTRACTS_NOTHING && shares_key_prefix(keyinfo, (Node *) column))
	{
		/* A stored key has all its segments, unless the rule takes whole keys. */
		if (!keyinfo->rule->whole_key && is_column((Node *) column, keyinfo->key))
			return EXTRACTS_PREFIX;
		return extraction;
	}
	return list_member(keyinfo->prefixes, strip_relabel(node)) ? EXTRACTS_PREFIX
															   : EXTRACTS_NOTHING;
}

/* Records what "known = other" implies; returns true if that added anything. */
static bool
follow_equality(KeyInfo *keyinfo, Node *known, Node *other)
{
	Var *column = NULL;

	if (IsA(other, Var) && shares_key_prefix(keyinfo, known) &&
		!shares_key_prefix(keyinfo, other))
	{
		keyinfo->colocated = lappend(keyinfo->colocated, other);
		return true;
	}
	if (key_prefix_extraction(keyinfo, known) != EXTRACTS_PREFIX ||
		list_member(keyinfo->prefixes, other) || !contain_var_clause(other) ||
		contain_volatile_functions(other))
		return false;
	keyinfo->prefixes = lappend(keyinfo->prefixes, other);
	if (prefix_extraction(keyinfo->rule, other, &column) == EXTRACTS_PREFIX &&
		!shares_key_prefix(keyinfo, (Node *) column))
		keyinfo->colocated = lappend(keyinfo->colocated, column);
	return true;
}

/* Follows the equalities among the clauses, to find what shares the key's prefix. */
void
follow_equalities(KeyInfo *keyinfo, List *clauses)
{
	bool added = true;

	while (added)
	{
		ListCell *cell;

		CHECK_FOR_INTERRUPTS();
		added = false;
		foreach(cell, clauses)
		{
			Node *left;
			Node *right;

			if (!text_equality(lfirst(cell), &left, &right) || IsA(left, Const) ||
				IsA(right, Const))
				continue;
			left = strip_relabel(as_operand(keyinfo, left));
			right = strip_relabel(as_operand(keyinfo, right));
			added |= follow_equality(keyinfo, left, right);
			added |= follow_equality(keyinfo, right, left);
		}
	}
}

/* ORMs build patterns with concat(), which core cannot fold: it is only stable. */
static Expr *
fold_concat(FuncExpr *call)
{
	StringInfoData result;
	ListCell *cell;

	initStringInfo(&result);
	foreach(cell, call->args)
	{
		Const *part = lfirst(cell);

		if (!IsA(part, Const) ||
			(part->consttype != TEXTOID && part->consttype != VARCHAROID &&
			 part->consttype != UNKNOWNOID))
			return (Expr *) call;
		if (part->constisnull)
			continue;
		appendStringInfoString(&result, part->consttype == UNKNOWNOID
											? DatumGetCString(part->constvalue)
											: TextDatumGetCString(part->constvalue));
	}
	return (Expr *) makeConst(TEXTOID, -1, call->funccollid, -1,
							  CStringGetTextDatum(result.data), false, false);
}

/* Returns the expression if it stays the same throughout a scan, else NULL. */
static Expr *
as_value(const KeyInfo *keyinfo, Node *node)
{
	if (IsA(node, Const))
		return (Expr *) node;
	if (keyinfo->own_relids
			? bms_overlap(pull_varnos(keyinfo->root, node), keyinfo->own_relids)
			: contain_var_clause(node))
		return NULL;
	if (contain_volatile_functions(node) || contain_subplans(node))
		return NULL;
	if (IsA(node, FuncExpr) && ((FuncExpr *) node)->funcid == F_CONCAT)
		return fold_concat((FuncExpr *) node);
	return (Expr *) node;
}

/* Does a pattern such as '%' || $1 start with a wildcard, whatever the rest is? */
static bool
starts_with_wildcard(Node *pattern)
{
	bool is_whole_key;

	for (;;)
	{
		pattern = strip_relabel(pattern);
		if (IsA(pattern, OpExpr) && ((OpExpr *) pattern)->opfuncid == F_TEXTCAT)
			pattern = linitial(((OpExpr *) pattern)->args);
		else
			break;
	}
	return IsA(pattern, Const) && !((Const *) pattern)->constisnull &&
		   predicate_head(PRED_LIKE, DatumGetTextPP(((Const *) pattern)->constvalue),
						  InvalidOid, &is_whole_key)
				   .len == 0 &&
		   !is_whole_key;
}

static Match *
make_predicate(Predicate predicate, Expr *value)
{
	Match *match = palloc(sizeof(Match));

	*match = (Match){.kind = MATCH_PREDICATE, .predicate = predicate, .value = value};
	return match;
}

static Match *
make_junction(MatchKind kind, List *args)
{
	Match *match;

	if (list_length(args) <= 1)
		return args ? linitial(args) : NULL;
	match = palloc(sizeof(Match));
	*match = (Match){.kind = kind, .args = args};
	return match;
}

/* Sets the predicate for "operand = value". */
static bool
classify_equality(const KeyInfo *keyinfo, Node *operand, Predicate *predicate)
{
	Extraction extraction = key_prefix_extraction(keyinfo, operand);
	Var *column;

	if (extraction != EXTRACTS_NOTHING)
		predicate->kind = extraction == EXTRACTS_PREFIX ? PRED_PREFIX : PRED_SEGMENT;
	else if (shares_key_prefix(keyinfo, operand))
		predicate->kind = PRED_KEY;
	else if ((column = head_expr_column(operand)) != NULL &&
			 shares_key_prefix(keyinfo, (Node *) column))
	{
		predicate->kind = PRED_HEAD;
		operand = (Node *) column;
	}
	else
		return false;
	predicate->on_colocated =
		extraction == EXTRACTS_NOTHING && !is_column(operand, keyinfo->key);
	return true;
}

/* Sets the predicate for "function(operand, value)". */
static bool
classify_comparison(const KeyInfo *keyinfo, Oid function, Node *operand,
					Predicate *predicate)
{
	switch (function)
	{
		case F_TEXTEQ:
		case F_TEXTEQNAME:
			return classify_equality(keyinfo, operand, predicate);
		case F_TEXTLIKE:
		case F_LIKE_TEXT_TEXT:
			predicate->kind = PRED_LIKE;
			break;
		case F_TEXTREGEXEQ:
			predicate->kind = PRED_REGEX;
			break;
		case F_STARTS_WITH:
			predicate->kind = PRED_HEAD;
			break;
		default:
			return false;
	}
	predicate->on_colocated = !is_column(operand, keyinfo->key);
	return shares_key_prefix(keyinfo, operand);
}

static Match *
match_comparison(const KeyInfo *keyinfo, Oid function, Oid collation, Node *operand,
				 Node *other, bool is_array)
{
	Predicate predicate = {.is_array = is_array, .collation = collation};
	Expr *value;

	if (!classify_comparison(keyinfo, function, as_operand(keyinfo, operand),
							 &predicate) ||
		!is_bytewise_equality(collation) || (is_array && function == F_TEXTEQNAME))
		return NULL;

	/* As in "= current_user". */
	if (function == F_TEXTEQNAME)
		other = eval_const_expressions(
			keyinfo->root,
			(Node *) makeFuncExpr(F_TEXT_NAME, TEXTOID, list_make1(other), collation,
								  collation, COERCE_IMPLICIT_CAST));
	value = as_value(keyinfo, other);
	if (value == NULL || (predicate.kind == PRED_LIKE && !is_array &&
						  starts_with_wildcard((Node *) value)))
		return NULL;
	return make_predicate(predicate, value);
}

static Match *
match_call(const KeyInfo *keyinfo, Oid function, Oid collation, List *args)
{
	Match *match;

	if (list_length(args) != 2)
		return NULL;
	match = match_comparison(keyinfo, function, collation, linitial(args), lsecond(args),
							 false);
	if (match == NULL && (function == F_TEXTEQ || function == F_NAMEEQTEXT))
		match = match_comparison(keyinfo, function == F_TEXTEQ ? F_TEXTEQ : F_TEXTEQNAME,
								 collation, lsecond(args), linitial(args), false);
	return match;
}

static Match *
match_any(const KeyInfo *keyinfo, ScalarArrayOpExpr *any)
{
	Node *operand = linitial(any->args);
	ArrayExpr *array = lsecond(any->args);
	List *arms = NIL;
	ListCell *cell;

	if (!any->useOr)
		return NULL;
	set_sa_opfuncid(any);
	if (!IsA(array, ArrayExpr) || array->multidims)
		return match_comparison(keyinfo, any->opfuncid, any->inputcollid, operand,
								(Node *) array, true);
	foreach(cell, array->elements)
	{
		Match *arm = match_comparison(keyinfo, any->opfuncid, any->inputcollid, operand,
									  lfirst(cell), false);

		if (arm == NULL)
			return NULL;
		arms = lappend(arms, arm);
	}
	return make_junction(MATCH_OR, arms);
}

/* Reads the parts of an OR's arm that use no column, such as "is_admin()". */
static Match *
match_guard(const KeyInfo *keyinfo, Node *clause)
{
	List *parts = NIL;
	ListCell *cell;

	foreach(cell, make_ands_implicit((Expr *) clause))
	{
		Expr *part = as_value(keyinfo, subquery_as_list(keyinfo->root, lfirst(cell)));

		if (part)
			parts = lappend(parts, part);
	}
	if (parts == NIL)
		return NULL;
	return make_predicate((Predicate){.kind = PRED_GUARD}, make_ands_explicit(parts));
}

static Expr *
null_if(Expr *guard, Expr *value)
{
	Node *node = (Node *) value;

	if (value == NULL || IsA(value, Const))
		return value;
	return make_case(
		guard, (Expr *) makeNullConst(exprType(node), -1, exprCollation(node)), value);
}

/* An arm after a true guard is never evaluated, and its values might raise an error. */
static void
skip_values_if(Expr *guard, Match *match)
{
	ListCell *cell;

	match->value = null_if(guard, match->value);
	match->upper = null_if(guard, match->upper);
	foreach(cell, match->args)
		skip_values_if(guard, lfirst(cell));
}

static Match *
match_or(const KeyInfo *keyinfo, List *clauses)
{
	List *arms = NIL;
	List *guards = NIL;
	ListCell *cell;

	foreach(cell, clauses)
	{
		Match *arm = match_clause(keyinfo, lfirst(cell));
		Expr *guard = NULL;
		ListCell *earlier;

		if (arm == NULL)
		{
			arm = match_guard(keyinfo, lfirst(cell));
			if (arm == NULL || list_length(guards) == MAX_GUARDS)
				return NULL;
			guard = arm->value;
		}
		foreach(earlier, guards)
			skip_values_if(lfirst(earlier), arm);
		if (guard)
			guards = lcons(guard, guards);
		arms = lappend(arms, arm);
	}
	return list_length(arms) > list_length(guards) ? make_junction(MATCH_OR, arms) : NULL;
}

/* Reads "strpos(key, head) = 1". */
static Match *
match_position(const KeyInfo *keyinfo, Node *left, Node *right)
{
	FuncExpr *call = (FuncExpr *) (IsA(left, Const) ? right : left);
	Const *position = (Const *) (IsA(left, Const) ? left : right);

	if (!IsA(call, FuncExpr) ||
		(call->funcid != F_STRPOS && call->funcid != F_POSITION_TEXT_TEXT) ||
		!IsA(position, Const) || position->constisnull ||
		DatumGetInt32(position->constvalue) != 1)
		return NULL;
	return match_call(keyinfo, F_STARTS_WITH, call->inputcollid, call->args);
}

/* IS NOT DISTINCT FROM is an equality only if the value is known not to be NULL. */
static Match *
match_not_distinct(const KeyInfo *keyinfo, DistinctExpr *distinct)
{
	Match *match;

	set_opfuncid(distinct);
	match =
		match_call(keyinfo, distinct->opfuncid, distinct->inputcollid, distinct->args);
	if (match == NULL || !match_is_constant(match) ||
		((Const *) match->value)->constisnull)
		return NULL;
	match->core_misses = true;
	return match;
}

/* Returns what one clause implies, or NULL. */
Match *
match_clause(const KeyInfo *keyinfo, Node *clause)
{
	check_stack_depth();
	clause = subquery_as_list(keyinfo->root, clause);
	if (IsA(clause, OpExpr))
	{
		OpExpr *op = (OpExpr *) clause;

		/* Core leaves it unset in an operator that it has negated. */
		set_opfuncid(op);
		if (op->opfuncid == F_INT4EQ)
			return match_position(keyinfo, linitial(op->args), lsecond(op->args));
		return match_call(keyinfo, op->opfuncid, op->inputcollid, op->args);
	}
	if (IsA(clause, FuncExpr))
	{
		FuncExpr *call = (FuncExpr *) clause;

		return match_call(keyinfo, call->funcid, call->inputcollid, call->args);
	}
	if (IsA(clause, ScalarArrayOpExpr))
		return match_any(keyinfo, (ScalarArrayOpExpr *) clause);
	if (IsA(clause, BooleanTest) && ((BooleanTest *) clause)->booltesttype == IS_TRUE)
		return match_clause(keyinfo, (Node *) ((BooleanTest *) clause)->arg);
	if (is_notclause(clause) && IsA(get_notclausearg(clause), DistinctExpr))
		return match_not_distinct(keyinfo, (DistinctExpr *) get_notclausearg(clause));
	if (is_orclause(clause))
		return match_or(keyinfo, ((BoolExpr *) clause)->args);
	if (is_andclause(clause))
		return make_junction(MATCH_AND,
							 match_clauses(keyinfo, ((BoolExpr *) clause)->args));
	return NULL;
}

/* Reads a comparison that orders byte by byte; no other order keeps a prefix together. */
static Bound *
match_bound(const KeyInfo *keyinfo, Node *clause)
{
	static const struct
	{
		Oid function;
		bool is_less;
		bool is_strict;
		bool uses_collation;
	} comparisons[] = {
		{F_TEXT_LT, true, true, true},			 {F_TEXT_LE, true, false, true},
		{F_TEXT_GT, false, true, true},			 {F_TEXT_GE, false, false, true},
		{F_TEXT_PATTERN_LT, true, true, false},	 {F_TEXT_PATTERN_LE, true, false, false},
		{F_TEXT_PATTERN_GT, false, true, false}, {F_TEXT_PATTERN_GE, false, false, false},
	};
	OpExpr *op = (OpExpr *) clause;

	for (size_t i = 0; IsA(op, OpExpr) && i < lengthof(comparisons); i++)
	{
		if (op->opfuncid != comparisons[i].function)
			continue;
		if (comparisons[i].uses_collation &&
			!(OidIsValid(op->inputcollid) && collation_sorts_bytewise(op->inputcollid)))
			return NULL;
		for (int side = 0; side < 2; side++)
		{
			Node *operand = as_operand(keyinfo, list_nth(op->args, side));
			Bound *bound;
			Expr *value;

			if (!shares_key_prefix(keyinfo, operand) ||
				(value = as_value(keyinfo, list_nth(op->args, 1 - side))) == NULL)
				continue;
			bound = palloc(sizeof(Bound));
			*bound =
				(Bound){(Var *) strip_relabel(operand), value,
						comparisons[i].is_less == (side == 0), comparisons[i].is_strict};
			return bound;
		}
	}
	return NULL;
}

static List *
pair_bounds(List *matches, List *lowers, List *uppers)
{
	ListCell *lower_cell;
	ListCell *upper_cell;

	foreach(lower_cell, list_truncate(lowers, MAX_BOUNDS))
	{
		foreach(upper_cell, list_truncate(uppers, MAX_BOUNDS))
		{
			Bound *lower = lfirst(lower_cell);
			Bound *upper = lfirst(upper_cell);
			Match *range;

			if (!is_column((Node *) lower->column, upper->column))
				continue;
			range = make_predicate(
				(Predicate){.kind = upper->is_strict ? PRED_RANGE_BELOW : PRED_RANGE},
				lower->value);
			range->upper = upper->value;
			matches = lappend(matches, range);
		}
	}
	return matches;
}

/* Returns the Matches that hold wherever all the clauses do. */
List *
match_clauses(const KeyInfo *keyinfo, List *clauses)
{
	List *matches = NIL;
	List *lowers = NIL;
	List *uppers = NIL;
	ListCell *cell;

	foreach(cell, clauses)
	{
		Match *match = match_clause(keyinfo, lfirst(cell));
		Bound *bound = match ? NULL : match_bound(keyinfo, lfirst(cell));

		if (match)
			matches = lappend(matches, match);
		else if (bound && bound->is_upper)
			uppers = lappend(uppers, bound);
		else if (bound)
			lowers = lappend(lowers, bound);
	}
	return pair_bounds(matches, lowers, uppers);
}
