/*
 * subquery_push.c
 *		Takes a fixed prefix into subqueries that core plans by themselves.
 *
 * Unlike a hint, what is added here is an ordinary qual, and stays in the plan.
 * It is written with split_part(), which raises no error for any text, so only
 * rules that take the first segment are served.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"

#include "hint.h"
#include "range_quals.h"

typedef struct Push
{
	const RoutedRel *routed;
	KeyInfo keyinfo; /* with the table's own colocated columns */
} Push;

/* Makes "split_part(column, delimiter, 1) = prefix". */
Expr *
make_prefix_qual(const Rule *rule, Var *column, Expr *prefix)
{
	Oid collation = column->varcollid;
	Expr *text = (Expr *) copyObject(column);
	Const *delimiter = makeConst(
		TEXTOID, -1, DEFAULT_COLLATION_OID, -1,
		PointerGetDatum(slice_text((Slice){rule->delimiter, rule->delimiter_len})), false,
		false);
	Expr *qual;

	if (column->vartype != TEXTOID)
		text =
			(Expr *) makeRelabelType(text, TEXTOID, -1, collation, COERCE_IMPLICIT_CAST);
	text = (Expr *) makeFuncExpr(F_SPLIT_PART, TEXTOID,
								 list_make3(text, delimiter, integer_const(INT4OID, 1)),
								 collation, collation, COERCE_EXPLICIT_CALL);
	qual = make_opclause(TextEqualOperator, BOOLOID, false, text, copyObject(prefix),
						 InvalidOid, collation);
	set_opfuncid((OpExpr *) qual);
	return qual;
}

static bool
is_plain_text(Var *column)
{
	return (column->vartype == TEXTOID || column->vartype == VARCHAROID) &&
		   is_bytewise_equality(column->varcollid);
}

/*
 * Is core likely to push a qual on this column down to a partitioned table?  If
 * it did not, the qual would still be right, but only spoil an estimate.
 */
static bool
is_worth_a_qual(PlannerInfo *root, Var *column)
{
	RangeTblEntry *entry = planner_rt_fetch(column->varno, root);
	TargetEntry *target;
	ListCell *cell;

	if (entry->rtekind != RTE_SUBQUERY || entry->security_barrier ||
		entry->subquery->limitCount || entry->subquery->limitOffset ||
		entry->subquery->groupingSets != NIL)
		return false;
	target = get_tle_by_resno(entry->subquery->targetList, column->varattno);
	if (target == NULL || target->ressortgroupref == 0 || !IsA(target->expr, Var))
		return false;
	foreach(cell, entry->subquery->rtable)
	{
		if (lfirst_node(RangeTblEntry, cell)->relkind == RELKIND_PARTITIONED_TABLE)
			return true;
	}
	return false;
}

/*
 * Beside "own column = subquery's column", adds that the latter has the prefix.
 * That changes the outcome only for rows of the table that have another prefix,
 * and those do not matter to the query: see quals.c.  "side", if given, limits
 * the subqueries to those that core could apply the qual to.
 */
static Node *
extend_quals(const Push *push, Node *quals, Node *side)
{
	PlannerInfo *root = push->keyinfo.root;
	List *added = NIL;
	ListCell *cell;

	foreach(cell, quals && IsA(quals, List) ? (List *) quals : NIL)
	{
		Node *left;
		Node *right;
		Var *other;
		Expr *prefix;

		if (!text_equality(lfirst(cell), &left, &right) || !IsA(left, Var) ||
			!IsA(right, Var))
			continue;
		if (shares_key_prefix(&push->keyinfo, left))
			other = (Var *) right;
		else if (shares_key_prefix(&push->keyinfo, right))
			other = (Var *) left;
		else
			continue;
		if (other->varlevelsup != 0 || !is_worth_a_qual(root, other) ||
			!is_plain_text(other) ||
			(side && !bms_is_member(other->varno, jointree_relids(side))))
			continue;
		prefix = query_prefix(root, push->routed);
		if (prefix)
			added = lappend(added, make_prefix_qual(push->keyinfo.rule, other, prefix));
	}
	return added ? (Node *) list_concat_unique(list_copy((List *) quals), added) : quals;
}

static void
extend_join_tree(const Push *push, Node *node)
{
	ListCell *cell;

	check_stack_depth();
	if (IsA(node, FromExpr))
	{
		FromExpr *from = (FromExpr *) node;

		from->quals = extend_quals(push, from->quals, NULL);
		foreach(cell, from->fromlist)
			extend_join_tree(push, lfirst(cell));
	}
	else if (IsA(node, JoinExpr))
	{
		JoinExpr *join = (JoinExpr *) node;

		if (join->jointype != JOIN_FULL)
			join->quals = extend_quals(push, join->quals,
									   IS_OUTER_JOIN(join->jointype) ? join->rarg : NULL);
		extend_join_tree(push, join->larg);
		extend_join_tree(push, join->rarg);
	}
}

/* Do rows that agree in these columns, as in a window's partition, have one prefix? */
static bool
stays_in_prefix(const Push *push, List *clauses)
{
	PlannerInfo *root = push->keyinfo.root;
	List *columns =
		colocated_columns(root, push->routed->rel->relid, push->keyinfo.rule, NULL);
	ListCell *cell;
	ListCell *column_cell;

	foreach(cell, clauses)
	{
		SortGroupClause *clause = lfirst(cell);
		Node *operand = get_sortgroupclause_expr(clause, root->parse->targetList);
		Var *argument;

		if (clause->eqop != TextEqualOperator ||
			!is_bytewise_equality(exprCollation(operand)))
			continue;
		if (prefix_extraction(push->keyinfo.rule, operand, &argument) == EXTRACTS_PREFIX)
			operand = (Node *) argument;
		if (is_column(operand, push->routed->key))
			return true;

		/* The NULLs of all prefixes would make one partition. */
		foreach(column_cell, columns)
		{
			ColocatedColumn *colocated = lfirst(column_cell);

			if (!colocated->nullable && is_column(operand, colocated->column))
				return true;
		}
	}
	return false;
}

/*
 * The relation that this query level is being planned for.  Core does not say
 * which, so it is known only if the level above has just one subquery in FROM.
 * That level's other subqueries are planned before it has any relations.
 */
static RelOptInfo *
relation_above(PlannerInfo *root)
{
	PlannerInfo *above = root->parent_root;
	RelOptInfo *found = NULL;

	for (int i = 1; above && above->simple_rel_array && i < above->simple_rel_array_size;
		 i++)
	{
		RelOptInfo *rel = above->simple_rel_array[i];

		if (rel == NULL || rel->rtekind != RTE_SUBQUERY)
			continue;
		if (found || rel->subroot || planner_rt_fetch(i, above)->security_barrier)
			return NULL;
		found = rel;
	}
	return found;
}

/*
 * Core keeps a qual on the key above a window or DISTINCT ON, as it would change the
 * rows of a group.  Leaving out whole prefixes does not, if no group spans two.
 */
static void
pull_from_above(const Push *push)
{
	PlannerInfo *root = push->keyinfo.root;
	Query *query = root->parse;
	KeyInfo outside = {.root = root->parent_root, .rule = push->keyinfo.rule};
	RelOptInfo *above;
	Expr *prefix;
	ListCell *cell;

	if (query->hasAggs || query->groupClause != NIL || query->groupingSets != NIL ||
		(query->distinctClause != NIL && !stays_in_prefix(push, query->distinctClause)) ||
		query->limitCount || query->limitOffset ||
		list_length(query->jointree->fromlist) != 1 ||
		!IsA(linitial(query->jointree->fromlist), RangeTblRef) ||
		contain_volatile_functions((Node *) query) || !is_plain_text(push->routed->key) ||
		(above = relation_above(root)) == NULL ||
		(outside.key = output_of_column(query, push->routed->key, above->relid)) == NULL)
		return;
	foreach(cell, query->windowClause)
	{
		if (!stays_in_prefix(push, lfirst_node(WindowClause, cell)->partitionClause))
			return;
	}
	prefix = fixed_prefix(
		outside.rule,
		match_clauses(&outside, extract_actual_clauses(above->baserestrictinfo, false)));
	if (prefix == NULL || has_exec_param((Node *) prefix, NULL))
		return;
	query->jointree->quals =
		(Node *) lappend((List *) query->jointree->quals,
						 make_prefix_qual(outside.rule, push->routed->key, prefix));

	/* The qual above now lets every row through. */
	foreach(cell, enforced_by_prefix(&outside, above, prefix))
		lfirst_node(RestrictInfo, cell)->norm_selec = 1;
}

/* Called for a routed table as core builds it, which is before core reads any qual. */
void
subqueries_take_prefix(PlannerInfo *root, const RoutedRel *routed)
{
	const Rule *rule = &routed->probe->rule;
	Push push = {routed, {.root = root, .rule = rule, .key = routed->key}};
	bool has_subquery = false;
	ListCell *cell;

	if (routed->rel->reloptkind != RELOPT_BASEREL || !takes_first_segment(rule))
		return;
	if (root->parse->hasWindowFuncs || root->parse->hasDistinctOn)
		pull_from_above(&push);
	foreach(cell, root->parse->rtable)
		has_subquery |= lfirst_node(RangeTblEntry, cell)->subquery != NULL;
	if (!has_subquery)
		return;
	find_colocated(&push.keyinfo, NIL);
	extend_join_tree(&push, (Node *) root->parse->jointree);
}
