/*
 * conditions.c
 *		What a shard may be told of a condition.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "utils/fmgroids.h"

#include "deparse.h"
#include "planner/planner.h"
#include "shard.h"

/* Splits "expression = value", for a text that stays the same throughout a scan. */
bool
equals_value(Expr *clause, Node **expression, Node **value)
{
	Node *left;
	Node *right;
	bool is_reversed;

	if (!text_equality((Node *) clause, &left, &right))
		return false;
	is_reversed = is_statement_value(left);
	*expression = list_nth(((OpExpr *) clause)->args, is_reversed ? 1 : 0);
	*value = is_reversed ? left : right;
	return is_statement_value(*value) && exprType(*value) == TEXTOID;
}

/*
 * For "NAME(column) = value", returns starts_with(column, value) if that follows.  A
 * shard is asked for its leaf by name, so it plans without knowing the rule.  It can
 * still make this a range of the primary key.
 */
Expr *
implied_head(const Rule *rule, Expr *clause)
{
	Node *expression;
	Node *value;
	Var *column;

	if (!formula_prefix_leads(rule) || !equals_value(clause, &expression, &value) ||
		prefix_extraction(rule, expression, &column) != EXTRACTS_PREFIX ||
		!is_bytewise_equality(column->varcollid) ||
		(exprCollation(value) != DEFAULT_COLLATION_OID &&
		 exprCollation(value) != column->varcollid))
		return NULL;
	return (Expr *) makeFuncExpr(F_STARTS_WITH, BOOLOID, list_make2(column, value),
								 InvalidOid, column->varcollid, COERCE_EXPLICIT_CALL);
}

/* LIKE fails only on reaching an escape character that ends its pattern. */
static bool
is_harmless_pattern(const OpExpr *like)
{
	const Const *pattern = lsecond(like->args);
	Slice bytes;

	if (!IsA(pattern, Const) || pattern->constisnull ||
		!is_bytewise_equality(like->inputcollid) ||
		contain_leaked_vars(linitial(like->args)))
		return false;
	bytes = text_slice(DatumGetTextPP(pattern->constvalue));
	return bytes.len == 0 || bytes.data[bytes.len - 1] != '\\';
}

/* A table's own rule accepts every key that the table has. */
static bool
is_prefix_of_key(PlannerInfo *root, Node *expression)
{
	const FuncExpr *call = (const FuncExpr *) strip_relabel(expression);
	Var *column = IsA(call, FuncExpr) && call->args != NIL
					  ? (Var *) strip_relabel(linitial(call->args))
					  : NULL;
	RelOptInfo *rel =
		column && IsA(column, Var) ? root->simple_rel_array[column->varno] : NULL;
	RoutedRel routed;
	KeyInfo key;

	if (rel && routed_table(rel, &routed))
		key = (KeyInfo){.rule = &routed.probe->rule, .key = routed.key};
	else if (rel == NULL || routed_ancestor(root, rel, &key) == NULL)
		return false;
	return is_column((Node *) column, key.key) &&
		   prefix_extraction(key.rule, expression, &column) != EXTRACTS_NOTHING &&
		   (call->funcid < FirstNormalObjectId || !key.rule->whole_key ||
			rule_of_prefix_call(call)->whole_key);
}

/*
 * Could the condition raise an error for some rows, and so tell of one that a policy
 * hides?  Core's test is too strict for the two ways to name a tenant.
 */
bool
condition_may_leak(PlannerInfo *root, Expr *clause)
{
	Node *expression;
	Node *value;

	if (!contain_leaked_vars((Node *) clause))
		return false;
	if (IsA(clause, OpExpr) && ((OpExpr *) clause)->opfuncid == F_TEXTLIKE)
		return !is_harmless_pattern((OpExpr *) clause);
	return !(equals_value(clause, &expression, &value) &&
			 is_prefix_of_key(root, expression));
}
