/*
 * stable.c
 *		Lets postgres_fdw send a value such as now() or current_setting().
 *
 * It sends no STABLE function, whose result could differ on a shard.  A condition with
 * one would have every row of the partition fetched, and locked too for an UPDATE.  It
 * does send the result of an InitPlan, which the coordinator computes.
 *
 * A parameter is computed before the shard has looked at any row.  So a value that a
 * CASE may be guarding against an error does not become one.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "executor/nodeSubplan.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "deparse.h"
#include "planner/planner.h"
#include "shard.h"

typedef struct Place
{
	PlannerInfo *root;
	bool is_guarded; /* within a CASE */
} Place;

/* Arithmetic on the clock fails only thousands of years from now. */
static bool
function_may_fail(Oid function, void *context)
{
	static const Oid harmless[] = {F_NOW,
								   F_TRANSACTION_TIMESTAMP,
								   F_STATEMENT_TIMESTAMP,
								   F_TIMESTAMP_TIMESTAMPTZ,
								   F_DATE_TIMESTAMPTZ,
								   F_TIMESTAMPTZ_PL_INTERVAL,
								   F_TIMESTAMPTZ_MI_INTERVAL,
								   F_CURRENT_SETTING_TEXT_BOOL};

	for (size_t i = 0; i < lengthof(harmless); i++)
	{
		if (function == harmless[i])
			return false;
	}
	return !get_func_leakproof(function);
}

/* Could computing a statement's value raise an error?  A Param may run a subquery. */
bool
value_may_fail(Node *node, void *context)
{
	if (node == NULL || IsA(node, Const) || IsA(node, SQLValueFunction))
		return false;
	if (IsA(node, Param))
		return ((Param *) node)->paramkind != PARAM_EXTERN;
	if (IsA(node, List) || IsA(node, FuncExpr) || IsA(node, OpExpr) ||
		IsA(node, NullIfExpr) || IsA(node, CoalesceExpr) || IsA(node, BoolExpr) ||
		IsA(node, NullTest) || IsA(node, RelabelType))
		return check_functions_in_node(node, function_may_fail, NULL) ||
			   expression_tree_walker(node, value_may_fail, context);
	return true;
}

/* postgres_fdw would run a subquery in a CASE even if no row takes that arm. */
bool
case_guards_subquery(Node *node, void *context)
{
	if (node && IsA(node, CaseExpr))
		return has_exec_param(node, NULL);
	return expression_tree_walker(node, case_guards_subquery, context);
}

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

static Node *
replace_values(Node *node, void *context)
{
	Place place = *(Place *) context;

	if (node == NULL)
		return NULL;
	if (IsA(node, List) || IsA(node, TargetEntry) || IsA(node, CaseWhen) ||
		!is_known_from_start(node))
	{
		place.is_guarded |= IsA(node, CaseExpr);
		return may_be_sent(node) ? expression_tree_mutator(node, replace_values, &place)
								 : node;
	}
	if (!contain_mutable_functions(node) || expression_returns_set(node) ||
		get_typtype(exprType(node)) == TYPTYPE_PSEUDO || names_local_object(node) ||
		(place.is_guarded && value_may_fail(node, NULL)))
		return node;
	return (Node *) parameter_for(place.root, node);
}

/* Returns a copy of the expression, with a Param for each such value. */
Node *
stable_values_as_parameters(PlannerInfo *root, Node *node)
{
	return replace_values(node, &(Place){root, false});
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

/*
 * Initializes a scan whose parameters are any expressions.  postgres_fdw is told that
 * they are the columns of an inner tuple, which compute_parameters() fills.
 */
PlanState *
init_scan_with_values(ForeignScan *plan, EState *estate, int flags)
{
	List *values = plan->fdw_exprs;
	PlanState *node;
	ListCell *cell;

	plan->fdw_exprs = NIL;
	foreach(cell, values)
		plan->fdw_exprs =
			lappend(plan->fdw_exprs,
					makeVar(INNER_VAR, (AttrNumber) (foreach_current_index(cell) + 1),
							exprType(lfirst(cell)), -1, InvalidOid, 0));
	node = ExecInitNode(&plan->scan.plan, estate, flags);
	plan->fdw_exprs = values;
	node->ps_ExprContext->ecxt_innertuple =
		ExecInitExtraTupleSlot(estate, ExecTypeFromExprList(values), &TTSOpsVirtual);
	return node;
}

/*
 * Called just before a scan sends its query, with the ExprStates of its fdw_exprs.
 * postgres_fdw would compute them, and run their InitPlans, under the search_path,
 * DateStyle and other settings that it uses for talking to a shard.
 */
void
compute_parameters(PlanState *node, List *parameters)
{
	TupleTableSlot *row = node->ps_ExprContext->ecxt_innertuple;
	ListCell *cell;

	if (row)
		ExecClearTuple(row);
	foreach(cell, parameters)
	{
		bool isnull;
		Datum value =
			ExecEvalExprSwitchContext(lfirst(cell), node->ps_ExprContext, &isnull);

		if (row == NULL)
			continue;
		row->tts_values[foreach_current_index(cell)] = value;
		row->tts_isnull[foreach_current_index(cell)] = isnull;
	}
	if (row)
		ExecStoreVirtualTuple(row);
}
