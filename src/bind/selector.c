/*
 * selector.c
 *		Works out the one partition that a table's conditions leave.
 *
 * A selector is a Match (planner/match.h) in the form of nested Lists, which core
 * can copy along with the plan.  It has only values that can be computed before
 * the executor starts.  Its first member is the MatchKind, and the rest are
 *
 *		for AND and OR		the selectors of the arguments
 *		for a predicate		the members of PredicateField
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/planmain.h"
#include "partitioning/partbounds.h"

#include "bind.h"
#include "planner/hint.h"

typedef enum PredicateField
{
	FIELD_PACKED = 1, /* from hint_pack() */
	FIELD_COLLATION,
	FIELD_VALUE,
	FIELD_UPPER
} PredicateField;

/* Rewrites a value, if any, for use before the executor starts; false if it cannot be. */
static bool
make_early(PlannerInfo *root, Node **value, List **subselects)
{
	if (has_exec_param(*value, NULL))
	{
		if (subselects == NULL ||
			(*value = subselects_inline(root, *value, subselects)) == NULL)
			return false;
	}

	/* This also looks up the operators' functions, as the executor requires. */
	*value = copyObjectImpl(*value);
	(void) extract_query_dependencies_walker(*value, root);
	return true;
}

/* Returns NIL for a match that could select any partition. */
static List *
selector_of_match(PlannerInfo *root, const Match *match, List **subselects)
{
	List *selector = list_make1(makeInteger((int) match->kind));
	Node *value = (Node *) match->value;
	Node *upper = (Node *) match->upper;
	ListCell *cell;

	check_stack_depth();
	if (match->kind == MATCH_PREDICATE)
	{
		if (!make_early(root, &value, subselects) ||
			!make_early(root, &upper, subselects))
			return NIL;
		return list_concat(
			selector,
			list_make4(makeInteger(hint_pack(STEP_PREDICATE, &match->predicate)),
					   list_make1_oid(match->predicate.collation), value, upper));
	}
	foreach(cell, match->args)
	{
		List *argument = selector_of_match(root, lfirst(cell), subselects);

		if (argument != NIL)
			selector = lappend(selector, argument);
		else if (match->kind == MATCH_OR)
			return NIL;
	}
	return list_length(selector) > 1 ? selector : NIL;
}

/*
 * Returns NIL if the table's conditions give no selector, or none that is of use:
 * constants are for the planner to prune by.  One that is "infallible" never
 * selects several partitions, whatever its values are.  "subselects" gets the Params
 * whose InitPlans the selector relies on; if it is NULL, it may rely on none.
 */
List *
selector_make(PlannerInfo *root, const RoutedRel *routed, List *matches, bool infallible,
			  List **subselects)
{
	Match all = {.kind = MATCH_AND};
	ListCell *cell;

	foreach(cell, matches)
	{
		Match *match = lfirst(cell);

		if (!match_is_constant(match) &&
			(!infallible ||
			 (match->kind == MATCH_PREDICATE &&
			  predicate_max_slots(&routed->probe->rule, &match->predicate) == 1)))
			all.args = lappend(all.args, match);
	}
	return all.args ? selector_of_match(root, &all, subselects) : NIL;
}

static MatchKind
kind_of(List *selector)
{
	return (MatchKind) intVal(linitial(selector));
}

/* The selector with the values that it would have now; NIL if any is not known. */
List *
selector_estimate(PlannerInfo *root, List *selector)
{
	bool is_predicate = kind_of(selector) == MATCH_PREDICATE;
	List *estimate = list_copy(selector);
	ListCell *cell;

	check_stack_depth();
	for_each_from(cell, estimate, is_predicate ? FIELD_VALUE : 1)
	{
		Node *part = lfirst(cell);

		if (part == NULL)
			continue;
		lfirst(cell) = is_predicate ? estimate_expression_value(root, part)
									: (Node *) selector_estimate(root, (List *) part);
		if (lfirst(cell) == NULL || (is_predicate && !IsA(lfirst(cell), Const)))
			return NIL;
	}
	return estimate;
}

/* The usual value is a bare parameter, which is not worth compiling. */
static const ParamExternData *
bare_param(Node *value, ParamListInfo params, ParamExternData *workspace)
{
	const Param *param = (Param *) value;
	const ParamExternData *data;

	if (!IsA(param, Param) || params == NULL || param->paramid > params->numParams)
		return NULL;
	data = params->paramFetch
			   ? params->paramFetch(params, param->paramid, false, workspace)
			   : &params->params[param->paramid - 1];
	return data->ptype == param->paramtype ? data : NULL;
}

static NullableDatum
evaluate(Node *value, SelectorInput *input)
{
	ParamExternData workspace;
	const ParamExternData *param;
	NullableDatum result;

	value = strip_relabel(value);
	if (IsA(value, Const))
		return (NullableDatum){((Const *) value)->constvalue,
							   ((Const *) value)->constisnull};
	if ((param = bare_param(value, input->params, &workspace)) != NULL)
		return (NullableDatum){param->value, param->isnull};
	if (input->expressions == NULL)
	{
		input->expressions = CreateStandaloneExprContext();
		input->expressions->ecxt_param_list_info = input->params;
	}
	result.value =
		ExecEvalExprSwitchContext(ExecInitExprWithParams((Expr *) value, input->params),
								  input->expressions, &result.isnull);
	return result;
}

static int
either(int left, int right)
{
	if (left == NO_PARTITION || right == NO_PARTITION)
		return left == NO_PARTITION ? right : left;
	return left == right ? left : MANY_PARTITIONS;
}

static int
run_predicate(List *selector, SelectorInput *input)
{
	Node *upper_bound = list_nth(selector, FIELD_UPPER);
	NullableDatum value = evaluate(list_nth(selector, FIELD_VALUE), input);
	NullableDatum upper = upper_bound ? evaluate(upper_bound, input) : (NullableDatum){0};
	int partition = NO_PARTITION;
	Predicate predicate;
	SlotSet set = {0};

	if (value.isnull || upper.isnull)
		return NO_PARTITION;
	(void) hint_unpack(intVal(list_nth(selector, FIELD_PACKED)),
					   linitial_oid(list_nth(selector, FIELD_COLLATION)), &predicate);
	predicate_slots(input->rule, &predicate, value.value,
					upper_bound ? DatumGetTextPP(upper.value) : NULL, &set);
	if (set.open)
		return MANY_PARTITIONS;

	/* Core marks a remainder that has no partition with -1, which is NO_PARTITION. */
	for (int i = 0; i < set.count; i++)
		partition = either(
			partition, input->bounds->indexes[set.slots[i] % input->bounds->nindexes]);
	return partition;
}

/* Returns an index into the table's PartitionDesc, NO_PARTITION or MANY_PARTITIONS. */
int
selector_run(List *selector, SelectorInput *input)
{
	MatchKind kind = kind_of(selector);
	int partition = kind == MATCH_OR ? NO_PARTITION : MANY_PARTITIONS;
	ListCell *cell;

	if (kind == MATCH_PREDICATE)
		return run_predicate(selector, input);
	check_stack_depth();
	for_each_from(cell, selector, 1)
	{
		int next = selector_run(lfirst(cell), input);

		/* One argument of an AND is enough, and an OR needs them all to agree. */
		partition = kind == MATCH_OR ? either(partition, next) : next;
		if ((partition == MANY_PARTITIONS) == (kind == MATCH_OR))
			break;
	}
	return partition;
}
