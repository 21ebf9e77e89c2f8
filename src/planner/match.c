/*
 * match.c
 *		Reduces clauses to the forms that they imply for one key.
 *
 * A clause that is not understood implies nothing: it drops out of an AND and
 * takes its whole OR with it.  Every form is strict in the key and the value.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"

#include "match.h"

/* Each lower bound is paired with each upper one, so their number is capped. */
#define MAX_BOUNDS 4

typedef struct Bound
{
	Var *column;
	Expr *value;
	bool is_upper;
	bool is_strict;
} Bound;

static Match *match_clause(const Subject *subject, Node *clause);

/*
 * A placeholder is its expression or NULL, so a strict clause over it holds for
 * the expression too.  Views get them under GROUPING SETS and outer joins.
 */
static Node *
without_placeholders(Node *node, void *context)
{
	if (node && IsA(node, PlaceHolderVar) && ((PlaceHolderVar *) node)->phlevelsup == 0)
		return without_placeholders((Node *) ((PlaceHolderVar *) node)->phexpr, context);
	return expression_tree_mutator(node, without_placeholders, context);
}

static Node *
as_term(const Subject *subject, Node *node)
{
	return subject->root->glob->lastPHId > 0 ? without_placeholders(node, NULL) : node;
}

/* Is it the key, or a column known to have the same prefix? */
bool
has_subject_prefix(const Subject *subject, Node *node)
{
	ListCell *cell;

	if (is_column(node, subject->key))
		return true;
	foreach(cell, subject->kin)
	{
		if (is_column(node, lfirst(cell)))
			return true;
	}
	return false;
}

/* How an expression relates to the subject's prefix. */
static Extraction
subject_extraction(const Subject *subject, Node *node)
{
	Var *column = NULL;
	Extraction extraction = term_extraction(subject->rule, node, &column);

	if (extraction != EXTRACTS_NOTHING && has_subject_prefix(subject, (Node *) column))
	{
		/* A stored key has all its segments, unless the rule takes whole keys. */
		if (!subject->rule->whole_key && is_column((Node *) column, subject->key))
			return EXTRACTS_PREFIX;
		return extraction;
	}
	return list_member(subject->prefixes, strip_relabel(node)) ? EXTRACTS_PREFIX
															   : EXTRACTS_NOTHING;
}

/* Learns from "known = other"; returns true if that was news. */
static bool
widen_by_equality(Subject *subject, Node *known, Node *other)
{
	Var *column = NULL;

	if (IsA(other, Var) && has_subject_prefix(subject, known) &&
		!has_subject_prefix(subject, other))
	{
		subject->kin = lappend(subject->kin, other);
		return true;
	}
	if (subject_extraction(subject, known) != EXTRACTS_PREFIX ||
		list_member(subject->prefixes, other) || !contain_var_clause(other) ||
		contain_volatile_functions(other))
		return false;
	subject->prefixes = lappend(subject->prefixes, other);
	if (term_extraction(subject->rule, other, &column) == EXTRACTS_PREFIX &&
		!has_subject_prefix(subject, (Node *) column))
		subject->kin = lappend(subject->kin, column);
	return true;
}

/* Follows the equalities among the clauses, to find what shares the key's prefix. */
void
subject_widen(Subject *subject, List *clauses)
{
	bool widened = true;

	while (widened)
	{
		ListCell *cell;

		CHECK_FOR_INTERRUPTS();
		widened = false;
		foreach(cell, clauses)
		{
			Node *left;
			Node *right;

			if (!text_equality(lfirst(cell), &left, &right) || IsA(left, Const) ||
				IsA(right, Const))
				continue;
			left = strip_relabel(as_term(subject, left));
			right = strip_relabel(as_term(subject, right));
			widened |= widen_by_equality(subject, left, right);
			widened |= widen_by_equality(subject, right, left);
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
as_value(const Subject *subject, Node *node)
{
	if (IsA(node, Const))
		return (Expr *) node;
	if (subject->own_relids
			? bms_overlap(pull_varnos(subject->root, node), subject->own_relids)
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
		   form_head(FORM_LIKE, DatumGetTextPP(((Const *) pattern)->constvalue),
					 InvalidOid, &is_whole_key)
				   .len == 0 &&
		   !is_whole_key;
}

static Match *
make_form(FormSpec spec, Expr *value)
{
	Match *match = palloc(sizeof(Match));

	*match = (Match){.kind = MATCH_FORM, .spec = spec, .value = value};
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

/* Sets the form for "term = value". */
static bool
equality_form(const Subject *subject, Node *term, FormSpec *spec)
{
	Extraction extraction = subject_extraction(subject, term);
	Var *column;

	if (extraction != EXTRACTS_NOTHING)
		spec->form = extraction == EXTRACTS_PREFIX ? FORM_PREFIX : FORM_SEGMENT;
	else if (has_subject_prefix(subject, term))
		spec->form = FORM_KEY;
	else if ((column = term_head_of(term)) != NULL &&
			 has_subject_prefix(subject, (Node *) column))
	{
		spec->form = FORM_HEAD;
		term = (Node *) column;
	}
	else
		return false;
	spec->of_kin = extraction == EXTRACTS_NOTHING && !is_column(term, subject->key);
	return true;
}

/* Sets the form for "function(term, value)". */
static bool
comparison_form(const Subject *subject, Oid function, Node *term, FormSpec *spec)
{
	switch (function)
	{
		case F_TEXTEQ:
		case F_TEXTEQNAME:
			return equality_form(subject, term, spec);
		case F_TEXTLIKE:
		case F_LIKE_TEXT_TEXT:
			spec->form = FORM_LIKE;
			break;
		case F_TEXTREGEXEQ:
			spec->form = FORM_REGEX;
			break;
		case F_STARTS_WITH:
			spec->form = FORM_HEAD;
			break;
		default:
			return false;
	}
	spec->of_kin = !is_column(term, subject->key);
	return has_subject_prefix(subject, term);
}

static Match *
match_comparison(const Subject *subject, Oid function, Oid collation, Node *term,
				 Node *other, bool is_array)
{
	FormSpec spec = {.is_array = is_array, .collation = collation};
	Expr *value;

	if (!comparison_form(subject, function, as_term(subject, term), &spec) ||
		!is_bytewise_equality(collation) || (is_array && function == F_TEXTEQNAME))
		return NULL;

	/* As in "= current_user". */
	if (function == F_TEXTEQNAME)
		other = eval_const_expressions(
			subject->root,
			(Node *) makeFuncExpr(F_TEXT_NAME, TEXTOID, list_make1(other), collation,
								  collation, COERCE_IMPLICIT_CAST));
	value = as_value(subject, other);
	if (value == NULL ||
		(spec.form == FORM_LIKE && !is_array && starts_with_wildcard((Node *) value)))
		return NULL;
	return make_form(spec, value);
}

static Match *
match_call(const Subject *subject, Oid function, Oid collation, List *args)
{
	Match *match;

	if (list_length(args) != 2)
		return NULL;
	match = match_comparison(subject, function, collation, linitial(args), lsecond(args),
							 false);
	if (match == NULL && (function == F_TEXTEQ || function == F_NAMEEQTEXT))
		match = match_comparison(subject, function == F_TEXTEQ ? F_TEXTEQ : F_TEXTEQNAME,
								 collation, lsecond(args), linitial(args), false);
	return match;
}

static Match *
match_any(const Subject *subject, ScalarArrayOpExpr *any)
{
	Node *term = linitial(any->args);
	ArrayExpr *array = lsecond(any->args);
	List *arms = NIL;
	ListCell *cell;

	if (!any->useOr)
		return NULL;
	set_sa_opfuncid(any);
	if (!IsA(array, ArrayExpr) || array->multidims)
		return match_comparison(subject, any->opfuncid, any->inputcollid, term,
								(Node *) array, true);
	foreach(cell, array->elements)
	{
		Match *arm = match_comparison(subject, any->opfuncid, any->inputcollid, term,
									  lfirst(cell), false);

		if (arm == NULL)
			return NULL;
		arms = lappend(arms, arm);
	}
	return make_junction(MATCH_OR, arms);
}

static Match *
match_or(const Subject *subject, List *clauses)
{
	List *arms = NIL;
	ListCell *cell;

	foreach(cell, clauses)
	{
		Match *arm = match_clause(subject, lfirst(cell));

		if (arm == NULL)
			return NULL;
		arms = lappend(arms, arm);
	}
	return make_junction(MATCH_OR, arms);
}

static Match *
match_clause(const Subject *subject, Node *clause)
{
	check_stack_depth();
	if (IsA(clause, OpExpr))
	{
		OpExpr *op = (OpExpr *) clause;

		/* Core leaves it unset in an operator that it has negated. */
		set_opfuncid(op);
		return match_call(subject, op->opfuncid, op->inputcollid, op->args);
	}
	if (IsA(clause, FuncExpr))
	{
		FuncExpr *call = (FuncExpr *) clause;

		return match_call(subject, call->funcid, call->inputcollid, call->args);
	}
	if (IsA(clause, ScalarArrayOpExpr))
		return match_any(subject, (ScalarArrayOpExpr *) clause);
	if (IsA(clause, BooleanTest) && ((BooleanTest *) clause)->booltesttype == IS_TRUE)
		return match_clause(subject, (Node *) ((BooleanTest *) clause)->arg);
	if (is_orclause(clause))
		return match_or(subject, ((BoolExpr *) clause)->args);
	if (is_andclause(clause))
		return make_junction(MATCH_AND,
							 match_clauses(subject, ((BoolExpr *) clause)->args));
	return NULL;
}

/* Reads a comparison that orders byte by byte; no other order keeps a prefix together. */
static Bound *
match_bound(const Subject *subject, Node *clause)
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
			Node *term = as_term(subject, list_nth(op->args, side));
			Bound *bound;
			Expr *value;

			if (!has_subject_prefix(subject, term) ||
				(value = as_value(subject, list_nth(op->args, 1 - side))) == NULL)
				continue;
			bound = palloc(sizeof(Bound));
			*bound =
				(Bound){(Var *) strip_relabel(term), value,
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
			range = make_form(
				(FormSpec){.form = upper->is_strict ? FORM_RANGE_BELOW : FORM_RANGE},
				lower->value);
			range->upper = upper->value;
			matches = lappend(matches, range);
		}
	}
	return matches;
}

/* Returns the Matches that hold wherever all the clauses do. */
List *
match_clauses(const Subject *subject, List *clauses)
{
	List *matches = NIL;
	List *lowers = NIL;
	List *uppers = NIL;
	ListCell *cell;

	foreach(cell, clauses)
	{
		Match *match = match_clause(subject, lfirst(cell));
		Bound *bound = match ? NULL : match_bound(subject, lfirst(cell));

		if (match)
			matches = lappend(matches, match);
		else if (bound && bound->is_upper)
			uppers = lappend(uppers, bound);
		else if (bound)
			lowers = lappend(lowers, bound);
	}
	return pair_bounds(matches, lowers, uppers);
}

/* Are all the values known now? */
bool
match_is_constant(const Match *match)
{
	ListCell *cell;

	if (match->kind == MATCH_FORM)
		return IsA(match->value, Const) &&
			   (match->upper == NULL || IsA(match->upper, Const));
	foreach(cell, match->args)
	{
		if (!match_is_constant(lfirst(cell)))
			return false;
	}
	return true;
}
