/*
 * stable.c
 *		Lets postgres_fdw send a value such as now() or current_setting().
 *
 * It sends no STABLE function, whose result could differ on a shard.  A condition with
 * one would have every row of the partition fetched, and locked too for an UPDATE.  It
 * does send the result of an InitPlan, which the coordinator computes.
 */
#include "postgres.h"

#include "executor/nodeSubplan.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/lsyscache.h"

#include "deparse.h"
#include "planner/planner.h"
#include "shard.h"

static bool
is_known_from_start(Node *expression)
{
	return is_statement_value(expression) && !has_exec_param(expression, NULL);
}

/* The expression of an InitPlan that needs no other part of the plan, or NULL. */
static Node *
plain_value(const SubPlan *link, const Plan *plan)
{
	Node *value;

	if (link->subLinkType != EXPR_SUBLINK || !IsA(plan, Result) || plan->lefttree ||
		((const Result *) plan)->resconstantqual || list_length(plan->targetlist) != 1)
		return NULL;
	value = (Node *) linitial_node(TargetEntry, plan->targetlist)->expr;
	return is_known_from_start(value) ? value : NULL;
}

/* All the partitions share one. */
static Param *
parameter_for(PlannerInfo *root, Node *value)
{
	ListCell *cell;

	foreach(cell, initplan_owner(root)->init_plans)
	{
		SubPlan *link = lfirst(cell);
		Param *parameter;

		if (!equal(plain_value(link, planner_subplan_get_plan(root, link)), value))
			continue;
		parameter = makeNode(Param);
		parameter->paramkind = PARAM_EXEC;
		parameter->paramid = linitial_int(link->setParam);
		parameter->paramtype = link->firstColType;
		parameter->paramtypmod = link->firstColTypmod;
		parameter->paramcollid = link->firstColCollation;
		return parameter;
	}
	return make_initplan(root, EXPR_SUBLINK, (Expr *) value);
}

/* Under any other node a Param gains nothing, and not every field may hold one. */
static bool
may_be_sent(const Node *node)
{
	return IsA(node, List) || IsA(node, TargetEntry) || IsA(node, CaseWhen) ||
		   IsA(node, CaseExpr) || IsA(node, FuncExpr) || IsA(node, OpExpr) ||
		   IsA(node, DistinctExpr) || IsA(node, ScalarArrayOpExpr) ||
		   IsA(node, BoolExpr) || IsA(node, RelabelType) || IsA(node, ArrayExpr) ||
		   IsA(node, NullTest);
}

/* Returns a copy of the expression, with a Param for each such value. */
Node *
stable_values_as_parameters(Node *node, void *root)
{
	if (node == NULL)
		return NULL;
	if (IsA(node, List) || IsA(node, TargetEntry) || IsA(node, CaseWhen) ||
		!is_known_from_start(node))
		return may_be_sent(node)
				   ? expression_tree_mutator(node, stable_values_as_parameters, root)
				   : node;
	if (!contain_mutable_functions(node) || expression_returns_set(node) ||
		get_typtype(exprType(node)) == TYPTYPE_PSEUDO || names_local_object(node))
		return node;
	return (Node *) parameter_for(root, node);
}

/* Is there a parameter that cannot be computed as soon as the executor has started? */
bool
has_late_parameter(Node *node, void *estate)
{
	const SubPlanState *source;

	if (node == NULL || !IsA(node, Param) || ((Param *) node)->paramkind != PARAM_EXEC)
		return expression_tree_walker(node, has_late_parameter, estate);
	source = ((EState *) estate)->es_param_exec_vals[((Param *) node)->paramid].execPlan;
	return source == NULL ||
		   plain_value(source->subplan, source->planstate->plan) == NULL;
}
