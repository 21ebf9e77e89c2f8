/*
 * subquery_join.c
 *		Prunes by "NAME(key) IN (SELECT ...)" where core has made a semi-join of it.
 *
 * A join prunes only as a nested loop, which core costs as if it did not.  So we
 * rebuild the subquery from the join's right side, and add the condition once more
 * as a SubPlan, for subquery_list.c.  The subquery then runs twice.  It must be
 * cheap, and the copy must return at least the values that the original does.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_operator.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/subselect.h"
#include "rewrite/rewriteManip.h"

#include "hint.h"

/* The copy may cost a few look-ups for each partition that it could spare. */
#define MAX_COST_PER_PARTITION (4 * random_page_cost)

/* The right side of a semi-join, with its inner joins flattened. */
typedef struct RightSide
{
	List *relids;
	List *quals;
} RightSide;

/* DISTINCT keeps any one of the values that it takes for equal. */
static bool
keeps_every_spelling(Query *query, List *clauses)
{
	ListCell *cell;

	foreach(cell, clauses)
	{
		SortGroupClause *clause = lfirst(cell);

		if (clause->eqop != TextEqualOperator ||
			!is_bytewise_equality(
				exprCollation(get_sortgroupclause_expr(clause, query->targetList))))
			return false;
	}
	return true;
}

/* Could two runs under one snapshot give different rows? */
static bool
may_vary(Node *node, void *context)
{
	Query *query = (Query *) node;
	RangeTblEntry *entry = (RangeTblEntry *) node;

	if (node == NULL)
		return false;
	if (IsA(node, SubPlan) || IsA(node, AlternativeSubPlan) ||
		IsA(node, PlaceHolderVar) ||
		(IsA(node, SubLink) && ((SubLink *) node)->subLinkType == ARRAY_SUBLINK))
		return true;
	if (IsA(node, RangeTblEntry))
		return entry->lateral || entry->tablesample || entry->rtekind == RTE_CTE ||
			   (entry->rtekind == RTE_RELATION &&
				(entry->relkind == RELKIND_FOREIGN_TABLE ||
				 (entry->inh && has_subclass(entry->relid))));
	if (!IsA(node, Query))
		return expression_tree_walker(node, may_vary, context);
	return query->limitCount || query->limitOffset || query->hasDistinctOn ||
		   query->hasAggs || query->hasWindowFuncs || query->hasForUpdate ||
		   query->setOperations || !keeps_every_spelling(query, query->distinctClause) ||
		   !keeps_every_spelling(query, query->groupClause) ||
		   query_tree_walker(query, may_vary, context, QTW_EXAMINE_RTES_BEFORE);
}

/* Returns false for an outer join. */
static bool
flatten(RightSide *side, Node *node)
{
	JoinExpr *join = (JoinExpr *) node;
	ListCell *cell;

	check_stack_depth();
	if (IsA(node, RangeTblRef))
	{
		side->relids = lappend_int(side->relids, ((RangeTblRef *) node)->rtindex);
		return true;
	}
	if (IsA(node, JoinExpr))
	{
		side->quals = list_concat(side->quals, (List *) join->quals);
		return join->jointype == JOIN_INNER && flatten(side, join->larg) &&
			   flatten(side, join->rarg);
	}
	side->quals = list_concat(side->quals, (List *) ((FromExpr *) node)->quals);
	foreach(cell, ((FromExpr *) node)->fromlist)
	{
		if (!flatten(side, lfirst(cell)))
			return false;
	}
	return true;
}

static bool
needs_more_than(Node *node, void *relids)
{
	if (node && IsA(node, Var))
		return !list_member_int(relids, ((Var *) node)->varno);
	return expression_tree_walker(node, needs_more_than, relids);
}

static bool
can_be_copied(const RightSide *side, Node *node)
{
	return !needs_more_than(node, side->relids) && !may_vary(node, NULL) &&
		   !contain_volatile_functions(node);
}

/* The copy's range table has only the right side's relations, in their order. */
static Node *
renumber(Node *node, void *relids)
{
	Var *column;
	ListCell *cell;

	if (node == NULL || !IsA(node, Var))
		return expression_tree_mutator(node, renumber, relids);
	column = copyObject((Var *) node);
	foreach(cell, (List *) relids)
	{
		if (lfirst_int(cell) == ((Var *) node)->varno)
			column->varnosyn = column->varno = foreach_current_index(cell) + 1;
	}
	column->varattnosyn = column->varattno;
	return (Node *) column;
}

/*
 * A condition that the copy goes without may be what keeps a row from a cast, say, that
 * would fail for it.  Leakproof functions fail for no row.
 */
static bool
may_raise_new_error(const RightSide *side, OpExpr *equality, Node *value)
{
	bool may_raise = contain_leaked_vars(value);
	bool is_complete = true;
	ListCell *cell;

	foreach(cell, side->quals)
	{
		if (can_be_copied(side, lfirst(cell)))
			may_raise |= contain_leaked_vars(lfirst(cell));
		else if (lfirst(cell) != equality)
			is_complete = false;
	}
	return may_raise && !is_complete;
}

/* Returns "SELECT value FROM side", without the conditions that cannot be copied. */
static Query *
rebuild_query(PlannerInfo *root, const RightSide *side, Node *value)
{
	Query *query = makeNode(Query);
	List *from = NIL;
	List *quals = NIL;
	ListCell *cell;
	ListCell *policy;

	foreach(cell, side->relids)
	{
		RangeTblEntry *entry = copyObject(planner_rt_fetch(lfirst_int(cell), root));
		RangeTblRef *reference = makeNode(RangeTblRef);

		foreach(policy, entry->securityQuals)
			lfirst(policy) =
				renumber((Node *) make_ands_explicit(lfirst(policy)), side->relids);
		query->rtable = lappend(query->rtable, entry);
		reference->rtindex = list_length(query->rtable);
		from = lappend(from, reference);
	}
	IncrementVarSublevelsUp_rtable(query->rtable, 1, 1);
	copy_permission_infos(query, root->parse);
	foreach(cell, side->quals)
	{
		if (can_be_copied(side, lfirst(cell)))
			quals = lappend(quals, renumber(lfirst(cell), side->relids));
	}
	query->commandType = CMD_SELECT;
	query->jointree = makeFromExpr(from, (Node *) make_ands_explicit(quals));
	query->targetList = list_make1(
		makeTargetEntry((Expr *) renumber(value, side->relids), 1, NULL, false));
	return query;
}

static bool
is_prefix(PlannerInfo *root, const RoutedRel *routed, Node *operand)
{
	KeyInfo keyinfo = {.root = root, .rule = &routed->probe->rule, .key = routed->key};

	find_colocated(&keyinfo, NIL);
	return key_prefix_extraction(&keyinfo, operand) != EXTRACTS_NOTHING;
}

/* For the join's "prefix = value", returns "prefix IN (SELECT value ...)" or NULL. */
static SubPlan *
make_subplan(PlannerInfo *root, const RoutedRel *routed, JoinExpr *join, OpExpr *equality)
{
	bool is_reversed = !is_prefix(root, routed, linitial(equality->args));
	Node *prefix = list_nth(equality->args, is_reversed);
	Node *value = list_nth(equality->args, !is_reversed);
	RightSide side = {NIL, list_copy((List *) join->quals)};
	SubLink *link = makeNode(SubLink);
	Param *element = makeNode(Param);
	SubPlan *subplan;
	Plan *plan;

	if (!is_prefix(root, routed, prefix) || !flatten(&side, join->rarg) ||
		!contain_var_clause(value) || !can_be_copied(&side, value) ||
		may_raise_new_error(&side, equality, value) || query_prefix(root, routed))
		return NULL;

	/* The routed table itself is partitioned, so this also finds it on the right side. */
	link->subselect = (Node *) rebuild_query(root, &side, value);
	if (may_vary(link->subselect, NULL) || contain_volatile_functions(link->subselect))
		return NULL;

	element->paramkind = PARAM_SUBLINK;
	element->paramid = 1;
	element->paramtype = exprType(value);
	element->paramtypmod = exprTypmod(value);
	element->paramcollid = exprCollation(value);
	equality = copyObject(equality);
	equality->args = list_make2(copyObject(prefix), element);
	link->subLinkType = ANY_SUBLINK;
	link->testexpr = (Node *) equality;
	link->location = -1;
	subplan = castNode(SubPlan, SS_process_sublinks(root, (Node *) link, true));
	plan = planner_subplan_get_plan(root, subplan);
	if (!subplan->useHashTable || plan->plan_rows > MAX_EXPECTED_PREFIXES ||
		plan->total_cost > MAX_COST_PER_PARTITION * routed->rel->nparts)
		return NULL;
	return subplan;
}

static void
extend_join_tree(PlannerInfo *root, const RoutedRel *routed, Node *node)
{
	JoinExpr *join = (JoinExpr *) node;
	ListCell *cell;

	check_stack_depth();
	foreach(cell, IsA(node, FromExpr) ? ((FromExpr *) node)->fromlist : NIL)
		extend_join_tree(root, routed, lfirst(cell));
	if (!IsA(node, JoinExpr))
		return;
	extend_join_tree(root, routed, join->larg);
	extend_join_tree(root, routed, join->rarg);
	foreach(cell, join->jointype == JOIN_SEMI ? (List *) join->quals : NIL)
	{
		Node *left;
		Node *right;
		SubPlan *subplan;

		if (text_equality(lfirst(cell), &left, &right) &&
			(subplan = make_subplan(root, routed, join, lfirst(cell))) != NULL)
		{
			join->quals = (Node *) lappend(list_copy((List *) join->quals), subplan);
			return;
		}
	}
}

/* Called for a routed table as core builds it, which is before core reads any qual. */
void
subquery_joins_prepare(PlannerInfo *root, const RoutedRel *routed)
{
	if (root->parse->hasSubLinks && routed->rel->reloptkind == RELOPT_BASEREL)
		extend_join_tree(root, routed, (Node *) root->parse->jointree);
}
