/*
 * subquery_list.c
 *		Makes the values of "IN (SELECT ...)" available for pruning.
 *
 * In a policy, or under OR, core makes no join of such a subquery.  It hashes the
 * rows in a SubPlan, where pruning cannot get at them.  So we put an array between
 * the two.  The subquery's plan becomes the InitPlan "$1 = ARRAY(SELECT ...)", and
 * the SubPlan hashes "SELECT unnest($1)" instead.  The condition itself stays as it
 * is, and pruning reads it as "= ANY ($1)".  The subquery runs once, so both see
 * the same values even if it is volatile.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "hint.h"

typedef struct Candidates
{
	PlannerInfo *root;
	int partitions;
	List *subplans;
} Candidates;

/* Returns the hashed SubPlan, if the clause is "expression OP ANY (SELECT column)". */
static SubPlan *
hashed_subplan(Node *clause)
{
	SubPlan *subplan = (SubPlan *) clause;
	Node *element;

	/* Core offers to run some EXISTS as IN, and chooses when the plan is complete. */
	if (IsA(clause, AlternativeSubPlan))
		subplan = llast(((AlternativeSubPlan *) clause)->subplans);
	if (!IsA(subplan, SubPlan) || !subplan->useHashTable ||
		list_length(subplan->paramIds) != 1 || !IsA(subplan->testexpr, OpExpr))
		return NULL;
	element = strip_relabel(lsecond(((OpExpr *) subplan->testexpr)->args));
	if (!IsA(element, Param) ||
		((Param *) element)->paramid != linitial_int(subplan->paramIds))
		return NULL;
	return subplan;
}

static Node *
compare_with_array(const SubPlan *subplan, Expr *array)
{
	return (Node *) make_any((OpExpr *) subplan->testexpr, array);
}

/* The array that we have put under the SubPlan, or NULL. */
static Expr *
array_of(PlannerInfo *root, const SubPlan *subplan)
{
	PlannerInfo *subroot = list_nth(root->glob->subroots, subplan->plan_id - 1);
	FuncExpr *call =
		(FuncExpr *) linitial_node(TargetEntry, subroot->parse->targetList)->expr;
	Param *array;
	ListCell *cell;

	if (!IsA(call, FuncExpr) || call->funcid != F_UNNEST_ANYARRAY)
		return NULL;
	array = linitial(call->args);
	if (!IsA(array, Param) || array->paramkind != PARAM_EXEC)
		return NULL;

	/* No subquery that a user writes can refer to an InitPlan of the level above. */
	foreach(cell, initplan_owner(root)->init_plans)
	{
		if (list_member_int(lfirst_node(SubPlan, cell)->setParam, array->paramid))
			return (Expr *) array;
	}
	return NULL;
}

/* Returns the equivalent "= ANY (array)" if there is one, and otherwise the clause. */
Node *
subquery_as_list(PlannerInfo *root, Node *clause)
{
	SubPlan *subplan = hashed_subplan(clause);
	Expr *array = subplan ? array_of(root, subplan) : NULL;

	return array ? compare_with_array(subplan, array) : clause;
}

static void
swap_cells(List *list, int a, int b)
{
	void *held = list_nth(list, a);

	lfirst(list_nth_cell(list, a)) = list_nth(list, b);
	lfirst(list_nth_cell(list, b)) = held;
}

/* A SubPlan refers to its plan by number, so every copy of it sees the exchange. */
static void
swap_plans(PlannerGlobal *glob, const SubPlan *a, const SubPlan *b)
{
	swap_cells(glob->subplans, a->plan_id - 1, b->plan_id - 1);
	swap_cells(glob->subroots, a->plan_id - 1, b->plan_id - 1);
}

static void
put_array_under(PlannerInfo *root, SubPlan *hashed)
{
	PlannerInfo *owner = initplan_owner(root);
	Plan *original = planner_subplan_get_plan(root, hashed);
	Oid collation = hashed->firstColCollation;
	SubPlan *collector;
	SubPlan *reader;
	FuncExpr *unnest;
	Param *array;

	/* Core makes the InitPlan, with a dummy plan that is left unused at the end. */
	array = make_initplan(
		root, ARRAY_SUBLINK,
		(Expr *) makeNullConst(hashed->firstColType, hashed->firstColTypmod, collation));
	collector = llast(owner->init_plans);

	unnest = makeFuncExpr(F_UNNEST_ANYARRAY, hashed->firstColType, list_make1(array),
						  collation, collation, COERCE_EXPLICIT_CALL);
	unnest->funcretset = true;
	(void) make_initplan(root, ARRAY_SUBLINK, (Expr *) unnest);
	reader = llast(owner->init_plans);
	owner->init_plans = list_delete_last(owner->init_plans);

	swap_plans(root->glob, hashed, collector);
	swap_plans(root->glob, hashed, reader);
	collector->parallel_safe = original->parallel_safe;
	cost_subplan(owner, collector, original);
	cost_subplan(root, hashed, planner_subplan_get_plan(root, hashed));

	/* Workers get only the plans that are marked, and core marks none without FROM. */
	planner_subplan_get_plan(root, hashed)->parallel_safe = true;
}

/* An EXISTS may get by with a few look-ups, and must not pay much more for the array. */
static bool
is_cheap(const Candidates *candidates, Node *clause, SubPlan *hashed)
{
	Plan *plan = planner_subplan_get_plan(candidates->root, hashed);
	SubPlan *look_up;

	if (plan->plan_rows > MAX_EXPECTED_PREFIXES)
		return false;
	if (!IsA(clause, AlternativeSubPlan))
		return true;
	look_up = linitial(((AlternativeSubPlan *) clause)->subplans);
	return plan->total_cost <= look_up->per_call_cost * candidates->partitions;
}

/* Shows how a condition would read with arrays, and lists the SubPlans that need one. */
static Node *
with_arrays(Node *clause, void *context)
{
	Candidates *candidates = context;
	SubPlan *subplan;
	Oid array_type;

	if (IsA(clause, BoolExpr) || IsA(clause, List))
		return expression_tree_mutator(clause, with_arrays, context);
	subplan = hashed_subplan(clause);
	if (subplan == NULL || array_of(candidates->root, subplan) ||
		!is_cheap(candidates, clause, subplan))
		return clause;
	array_type = get_array_type(subplan->firstColType);
	if (!OidIsValid(array_type) || type_is_rowtype(subplan->firstColType))
		return clause;
	candidates->subplans = lappend(candidates->subplans, subplan);
	return compare_with_array(
		subplan, (Expr *) makeNullConst(array_type, -1, subplan->firstColCollation));
}

/* Called for a routed table as core builds it. */
void
subquery_lists_prepare(PlannerInfo *root, const RoutedRel *routed)
{
	ListCell *cell;
	ListCell *subplan;

	subquery_joins_prepare(root, routed);
	if (root->glob->subplans == NIL)
		return;
	foreach(cell, applicable_quals(root, routed->rel))
	{
		Candidates candidates = {root, routed->rel->nparts, NIL};
		Node *qual = with_arrays(lfirst(cell), &candidates);

		if (candidates.subplans == NIL ||
			match_key(root, routed, list_make1(qual), NULL) == NIL)
			continue;
		foreach(subplan, candidates.subplans)
		{
			if (array_of(root, lfirst(subplan)) == NULL)
				put_array_under(root, lfirst(subplan));
		}
	}
}
