/*
 * subselect.c
 *		Lets a selector use the value of a "(SELECT expression)".
 *
 * Policies are often written so, to have current_setting() called once.  Core makes
 * an InitPlan of it, which runs when its value is first needed.  The selector computes
 * the expression itself, and the InitPlan is run at that same moment, so that the leaf
 * and the statement's conditions go by one value.
 */
#include "postgres.h"

#include "access/table.h"
#include "executor/nodeSubplan.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "parser/parsetree.h"
#include "utils/rel.h"

#include "bind.h"

typedef struct Inlining
{
	PlannerInfo *root;
	List *params;
} Inlining;

/* The expression of the "(SELECT expression)" that sets a Param, or NULL. */
static Node *
initplan_expression(PlannerInfo *root, const Param *param)
{
	ListCell *cell;

	foreach(cell, root->init_plans)
	{
		SubPlan *link = lfirst(cell);
		Plan *plan = planner_subplan_get_plan(root, link);
		PlannerInfo *subroot = list_nth(root->glob->subroots, link->plan_id - 1);

		if (link->subLinkType != EXPR_SUBLINK ||
			!list_member_int(link->setParam, param->paramid))
			continue;

		/* A query with a FROM clause can have such a plan too, as max() does. */
		if (list_length(subroot->parse->rtable) != 1 ||
			rt_fetch(1, subroot->parse->rtable)->rtekind != RTE_RESULT ||
			subroot->parse->hasAggs || !IsA(plan, Result) || plan->lefttree ||
			plan->qual || ((Result *) plan)->resconstantqual ||
			list_length(plan->targetlist) != 1)
			return NULL;
		return (Node *) linitial_node(TargetEntry, plan->targetlist)->expr;
	}
	return root->parent_root ? initplan_expression(root->parent_root, param) : NULL;
}

static Node *
inline_params(Node *node, Inlining *inlining)
{
	Node *expression = NULL;

	if (node && IsA(node, Param) && ((Param *) node)->paramkind == PARAM_EXEC)
		expression = initplan_expression(inlining->root, (Param *) node);
	if (expression == NULL)
		return expression_tree_mutator(node, inline_params, inlining);
	inlining->params = lappend_int(inlining->params, ((Param *) node)->paramid);
	return expression;
}

static bool
has_before_statement_trigger(const Query *query)
{
	Relation target;
	const TriggerDesc *triggers;
	bool found;

	if (query->resultRelation == 0)
		return false;
	target = table_open(rt_fetch(query->resultRelation, query->rtable)->relid, NoLock);
	triggers = target->trigdesc;
	found = triggers && (triggers->trig_insert_before_statement ||
						 triggers->trig_update_before_statement ||
						 triggers->trig_delete_before_statement);
	table_close(target, NoLock);
	return found;
}

/*
 * Could the statement call set_config() before it first needs the value?  A subquery
 * that is already planned has left the top query, and has a root of its own.
 */
static bool
may_change_settings(PlannerInfo *root)
{
	ListCell *cell;

	foreach(cell, root->glob->subroots)
	{
		if (contain_volatile_functions_not_nextval(
				(Node *) lfirst_node(PlannerInfo, cell)->parse))
			return true;
	}
	while (root->parent_root)
		root = root->parent_root;
	foreach(cell, root->parse->cteList)
	{
		if (has_before_statement_trigger(
				castNode(Query, lfirst_node(CommonTableExpr, cell)->ctequery)))
			return true;
	}
	return has_before_statement_trigger(root->parse) ||
		   contain_volatile_functions_not_nextval((Node *) root->parse);
}

/*
 * Returns the value with each InitPlan's expression in its Param's place, and adds those
 * Params' numbers to "params".  Returns NULL if the value could be another if computed
 * that early.
 */
Node *
subselects_inline(PlannerInfo *root, Node *value, List **params)
{
	Inlining inlining = {root, NIL};

	value = inline_params(value, &inlining);
	if (has_exec_param(value, NULL) || contain_volatile_functions(value) ||
		may_change_settings(root))
		return NULL;
	*params = list_concat(*params, inlining.params);
	return value;
}

/* Runs the InitPlans that set these Params.  The executor has just started. */
void
subselects_run(QueryDesc *query, List *params)
{
	Bitmapset *numbers = NULL;
	ListCell *cell;

	foreach(cell, params)
		numbers = bms_add_member(numbers, lfirst_int(cell));
	ExecSetParamPlanMulti(numbers, GetPerTupleExprContext(query->estate));
}
