/*
 * hint_runtime.c
 *		Makes hints from values that are not known until the plan runs.
 *
 * A pruning step names one partition or none, never all of them.  So a hint
 * needs an arm for each partition that its values could select, which for a
 * pattern is every one.  To compute the values only once, a hint has this shape:
 *
 *		key OP _hint_slot(values) OR
 *			(key OP ANY (references) AND key OP ANY (references))
 *
 * The first arm works out the set of slots, and publishes it.  The others are
 * constants, which OP's hash function looks up in that set.  This relies on core
 * running pruning steps in order.  Where core cannot run the first arm yet, it
 * takes the whole OR to allow everything, whatever the others say.
 *
 * A hash function cannot answer "none".  So the references are listed twice,
 * and for an empty set the two lists name different partitions.
 *
 * Core copies a hint for every partitioned table in the tree.  As two array
 * constants, the arms cost nothing to copy, and are expanded only where they apply.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/planmain.h"
#include "partitioning/partbounds.h"
#include "utils/array.h"

#include "hint.h"

/* With few partitions left, this many arms still let a short array prune. */
#define MIN_WIDE_ARMS 32

/* Every level expands all the arms.  Levels of very unequal size can exceed this. */
#define MAX_ARMS_PER_PARTITION 32

#define UNBOUNDED PG_INT32_MAX

/* The levels of one partition tree that have the same rule and column. */
typedef struct HintTarget
{
	RoutedRel routed; /* with the key as a Var of the tree's top */
	int levels;
	int partitions;		   /* that planning left, on all those levels */
	bool has_choice;	   /* more than one of them on some level */
	int period;			   /* the moduli's least common multiple; 0 if too large */
	Bitmapset *remainders; /* enough to name each of those partitions */
} HintTarget;

/* An expression that gives a SlotSet. */
typedef struct SetExpr
{
	Expr *expr; /* NULL if the set is always open */
	int max_slots;
} SetExpr;

static Expr *
make_step(const HintTarget *target, HintStep step, Predicate predicate, int arms,
		  Expr *left, Expr *right)
{
	/* In the order of HintArgument. */
	List *args = list_make5(integer_const(INT4OID, hint_pack(step, &predicate)),
							integer_const(OIDOID, (int32) target->routed.probe->oid),
							integer_const(INT4OID, target->period),
							integer_const(INT4OID, arms), left);

	args = lappend(args, right ? right : (Expr *) makeNullConst(TEXTOID, -1, InvalidOid));
	return (Expr *) makeFuncExpr(planner_objects()->hint_slot,
								 step >= STEP_PUBLISH ? INT8OID : INTERNALOID, args,
								 InvalidOid, predicate.collation, COERCE_EXPLICIT_CALL);
}

/*
 * Of conditions that all hold, one that is sure to fix the prefix at run time
 * makes those needless that take an arm for each partition.
 */
static List *
worth_hinting(const HintTarget *target, List *matches)
{
	List *narrow = NIL;
	ListCell *cell;

	foreach(cell, matches)
	{
		const Match *match = lfirst(cell);

		if (match->kind == MATCH_PREDICATE && !match_is_constant(match) &&
			predicate_max_slots(&target->routed.probe->rule, &match->predicate) >= 0)
			narrow = lappend(narrow, lfirst(cell));
	}
	return narrow ? narrow : matches;
}

static SetExpr set_of_match(const HintTarget *target, const Match *match);

/* Combines "count" matches, by halves so that a long list makes no deep expression. */
static SetExpr
set_of_list(const HintTarget *target, MatchKind kind, List *matches, int first, int count)
{
	SetExpr left;
	SetExpr right;

	if (count == 1)
		return set_of_match(target, list_nth(matches, first));
	left = set_of_list(target, kind, matches, first, count / 2);
	right = set_of_list(target, kind, matches, first + count / 2, count - count / 2);
	if (left.expr == NULL || right.expr == NULL)
		return kind == MATCH_OR ? (SetExpr){0} : left.expr ? left : right;
	if (kind == MATCH_AND)
		return (SetExpr){
			make_step(target, STEP_INTERSECT, (Predicate){0}, 0, left.expr, right.expr),
			Min(left.max_slots, right.max_slots)};
	return (SetExpr){
		make_step(target, STEP_UNION, (Predicate){0}, 0, left.expr, right.expr),
		(int) Min((int64) left.max_slots + right.max_slots, UNBOUNDED)};
}

static SetExpr
set_of_match(const HintTarget *target, const Match *match)
{
	const Rule *rule = &target->routed.probe->rule;
	int max_slots;

	check_stack_depth();
	if (match->kind != MATCH_PREDICATE)
	{
		List *args =
			match->kind == MATCH_AND ? worth_hinting(target, match->args) : match->args;

		return set_of_list(target, match->kind, args, 0, list_length(args));
	}
	max_slots = predicate_max_slots(rule, &match->predicate);
	if (match_is_constant(match))
	{
		SlotSet set = constant_slots(rule, match);

		if (set.open)
			return (SetExpr){0};
		max_slots = set.count;
	}
	return (SetExpr){make_step(target, STEP_PREDICATE, match->predicate, 0, match->value,
							   match->upper),
					 max_slots < 0 ? UNBOUNDED : max_slots};
}

/* Makes "key OP ANY (references)". */
static Expr *
make_references(const HintTarget *target, int arms, uint64 flags)
{
	ScalarArrayOpExpr *any = makeNode(ScalarArrayOpExpr);
	Datum *references = palloc(arms * sizeof(Datum));
	int remainder = -1;
	ArrayType *array;

	for (int i = 0; i < arms; i++)
	{
		remainder = bms_next_member(target->remainders, remainder);
		references[i] = UInt64GetDatum(make_reference(i, remainder) | flags);
	}
	array = construct_array(references, arms, INT8OID, sizeof(int64), FLOAT8PASSBYVAL,
							TYPALIGN_DOUBLE);
	pfree(references);
	any->opno = target->routed.hint_operator;
	any->opfuncid = planner_objects()->hint_holds;
	any->useOr = true;
	any->inputcollid = target->routed.collation;
	any->args =
		list_make2(target->routed.key, makeConst(INT8ARRAYOID, -1, InvalidOid, -1,
												 PointerGetDatum(array), false, false));
	any->location = -1;
	return (Expr *) any;
}

/* Adds one hint for matches that all hold, unless it could never prune. */
static List *
add_hint(List *hints, const HintTarget *target, List *matches)
{
	SetExpr set = {0};
	bool is_narrow;
	int arms;
	Expr *first;

	if (matches != NIL)
		set = set_of_list(target, MATCH_AND, matches, 0, list_length(matches));
	arms = Min(set.max_slots, bms_num_members(target->remainders));
	is_narrow = arms < bms_num_members(target->remainders);
	if (set.expr == NULL || (int64) arms * target->levels >
								(int64) MAX_ARMS_PER_PARTITION * target->partitions)
		return hints;
	first = make_arm(&target->routed,
					 make_step(target, is_narrow ? STEP_PUBLISH_NARROW : STEP_PUBLISH,
							   (Predicate){0}, arms, set.expr, NULL));
	if (is_narrow && arms <= 1)
		return lappend(hints, first);
	return lappend(
		hints, make_orclause(list_make2(
				   first, make_andclause(list_make2(
							  make_references(target, arms, 0),
							  make_references(target, arms, REFERENCE_SECOND_LIST))))));
}

static int
common_period(int period, int modulus)
{
	int divisor = period;
	int64 multiple;

	for (int rest = modulus; rest != 0;)
	{
		int next = divisor % rest;

		divisor = rest;
		rest = next;
	}
	multiple = (int64) period / divisor * modulus;
	return multiple <= PG_INT32_MAX ? (int) multiple : 0;
}

static void
add_level(HintTarget *target, RelOptInfo *rel)
{
	PartitionBoundInfo bounds = rel->boundinfo;

	target->levels++;
	target->partitions += bms_num_members(rel->live_parts);
	target->has_choice |= bms_membership(rel->live_parts) == BMS_MULTIPLE;
	target->period = common_period(target->period, bounds->nindexes);
	target->remainders =
		bms_add_range(target->remainders, 0, Min(bounds->nindexes, MIN_WIDE_ARMS) - 1);

	/* A hash bound's datums are its modulus and its remainder. */
	for (int i = 0; i < bounds->ndatums; i++)
	{
		int remainder = DatumGetInt32(bounds->datums[i][1]);

		if (bms_is_member(bounds->indexes[remainder], rel->live_parts))
			target->remainders = bms_add_member(target->remainders, remainder);
	}
}

/* Lists the routed levels under "top". */
static List *
find_targets(PlannerInfo *root, RelOptInfo *top, RelOptInfo *rel, List *targets)
{
	RoutedRel routed;
	HintTarget *target;
	ListCell *cell;

	if (rel == NULL || !IS_PARTITIONED_REL(rel))
		return targets;
	for (int i = -1; (i = bms_next_member(rel->live_parts, i)) >= 0;)
		targets = find_targets(root, top, rel->part_rels[i], targets);
	if (!routed_table(rel, &routed) || !OidIsValid(routed.hint_operator))
		return targets;

	for (; routed.rel != top; routed.rel = parent_rel(root, routed.rel))
		routed.key = parent_column(root, routed.rel, routed.key);
	foreach(cell, targets)
	{
		target = lfirst(cell);
		if (target->routed.hint_operator == routed.hint_operator &&
			target->routed.collation == routed.collation &&
			is_column((Node *) target->routed.key, routed.key))
		{
			add_level(target, rel);
			return targets;
		}
	}
	target = palloc(sizeof(HintTarget));
	*target = (HintTarget){.routed = routed, .period = 1};
	add_level(target, rel);
	return lappend(targets, target);
}

/* Did planning leave several partitions on any level? */
static bool
has_partitions_to_prune(const RelOptInfo *rel)
{
	int only;

	while (rel && bms_get_singleton_member(rel->live_parts, &only) && rel->part_rels)
		rel = rel->part_rels[only];
	return rel && !bms_is_empty(rel->live_parts);
}

/* A table's routed levels, or none if there is nothing to prune. */
static List *
targets_of(PlannerInfo *root, RelOptInfo *rel)
{
	return has_partitions_to_prune(rel) ? find_targets(root, rel, rel, NIL) : NIL;
}

bool
has_exec_param(Node *node, void *context)
{
	if (node && IsA(node, Param))
		return ((Param *) node)->paramkind != PARAM_EXTERN;
	return node && (IsA(node, SubPlan) || IsA(node, AlternativeSubPlan) ||
					expression_tree_walker(node, has_exec_param, context));
}

static bool
match_has_exec_param(const Match *match)
{
	ListCell *cell;

	foreach(cell, match->args)
	{
		if (match_has_exec_param(lfirst(cell)))
			return true;
	}
	return has_exec_param((Node *) match->value, NULL) ||
		   has_exec_param((Node *) match->upper, NULL);
}

/*
 * Quals from elsewhere in the query may feed a hint, unless they use an
 * executor parameter: core rescans an Append, and sends a parameter to workers,
 * only for what the scans below it use.  Nor may they keep it out of a worker.
 */
static List *
clauses_for_execution(PlannerInfo *root, RelOptInfo *rel)
{
	List *clauses = extract_actual_clauses(rel->baserestrictinfo, false);
	ListCell *cell;

	foreach(cell, applicable_quals(root, rel))
	{
		Node *qual = lfirst(cell);

		if (!has_exec_param(qual, NULL) &&
			(!rel->consider_parallel || is_parallel_safe(root, qual)))
			clauses = list_append_unique(clauses, qual);
	}
	return clauses;
}

static List *
hints_for_table(PlannerInfo *root, RelOptInfo *rel, List *join_clauses)
{
	List *hints = NIL;
	List *clauses = NIL;
	ListCell *target_cell;
	ListCell *cell;

	foreach(target_cell, targets_of(root, rel))
	{
		HintTarget *target = lfirst(target_cell);
		List *at_startup = NIL;
		List *later = NIL;
		List *matches;

		if (!target->has_choice)
			continue;
		if (clauses == NIL)
			clauses = join_clauses ? join_clauses : clauses_for_execution(root, rel);
		matches = match_key(root, &target->routed, clauses,
							join_clauses ? bms_union(rel->relids, rel->top_parent_relids)
										 : NULL);
		foreach(cell, worth_hinting(target, matches))
		{
			Match *match = lfirst(cell);

			if (match_is_constant(match) || core_prunes(&target->routed, match))
				continue;
			if (match_has_exec_param(match))
				later = lappend(later, match);
			else
				at_startup = lappend(at_startup, match);
		}
		hints = add_hint(add_hint(hints, target, at_startup), target, later);
	}
	return hints;
}

/*
 * The prefix of all the table's rows that matter to the query, or NULL.  It is a
 * value that any part of the plan can compute.
 */
Expr *
query_prefix(PlannerInfo *root, const RoutedRel *routed)
{
	Expr *prefix =
		fixed_prefix(&routed->probe->rule,
					 match_key(root, routed, applicable_quals(root, routed->rel), NULL));

	if (prefix == NULL || has_exec_param((Node *) prefix, NULL) ||
		(root->glob->parallelModeOK && !is_parallel_safe(root, (Node *) prefix)))
		return NULL;
	return prefix;
}

/* Do the table's own conditions leave the choice of its partitions to the executor? */
bool
prunes_at_run_time(PlannerInfo *root, RelOptInfo *rel)
{
	ListCell *target_cell;
	ListCell *cell;

	foreach(target_cell, targets_of(root, rel))
	{
		HintTarget *target = lfirst(target_cell);

		if (!target->has_choice)
			continue;
		foreach(cell,
				match_key(root, &target->routed, clauses_for_execution(root, rel), NULL))
		{
			if (!match_is_constant(lfirst(cell)))
				return true;
		}
	}
	return false;
}

/*
 * Hints from a parameterized path's join clauses, or with none, from the
 * relation's own conditions.  Under a UNION ALL each table's hints keep that
 * table's Vars, so that they mean nothing to its siblings.
 */
static List *
hints_for_tree(PlannerInfo *root, RelOptInfo *rel, List *join_clauses)
{
	List *hints = NIL;
	ListCell *cell;

	if (rel->rtekind != RTE_SUBQUERY)
		return hints_for_table(root, rel, join_clauses);
	foreach(cell, root->append_rel_list)
	{
		AppendRelInfo *link = lfirst(cell);
		RelOptInfo *child = root->simple_rel_array[link->child_relid];

		if (link->parent_relid == rel->relid && child &&
			planner_rt_fetch(child->relid, root)->inh)
			hints = list_concat(hints,
								hints_for_tree(root, child,
											   (List *) translate_to_child(
												   root, child, (Node *) join_clauses)));
	}
	return hints;
}

static List *
append_hints(PlannerInfo *root, List *restrictions, List *hints)
{
	ListCell *cell;

	if (hints == NIL)
		return restrictions;

	/* A cached plan must not outlive the right to call this. */
	record_plan_function_dependency(root, planner_objects()->hint_slot);
	restrictions = list_copy(restrictions);
	foreach(cell, hints)
	{
		RestrictInfo *info = make_clause_info(root, lfirst(cell), 0);

		info->norm_selec = 1;
		restrictions = lappend(restrictions, info);
	}
	return restrictions;
}

/* Called for an append relation whose paths are built. */
void
hints_for_execution(PlannerInfo *root, RelOptInfo *rel)
{
	/*
	 * Building a child removes the previous child's hint, so the last one may
	 * still be here.  Core uses no Memoize over a restriction that is volatile,
	 * as _hint_for() is.
	 */
	hints_strip(root, rel);
	rel->baserestrictinfo =
		append_hints(root, rel->baserestrictinfo, hints_for_tree(root, rel, NIL));
}

/*
 * The inner side of a nested loop prunes by its join clauses, on each rescan.
 * Called once the joins are planned: core memoizes a path only if all those
 * clauses are hashable.
 */
void
hints_for_rescans(PlannerInfo *root)
{
	for (int i = 1; i < root->simple_rel_array_size; i++)
	{
		RelOptInfo *rel = root->simple_rel_array[i];
		ListCell *cell;

		if (rel == NULL || !planner_rt_fetch(i, root)->inh || IS_DUMMY_REL(rel))
			continue;
		CHECK_FOR_INTERRUPTS();
		foreach(cell, rel->ppilist)
		{
			ParamPathInfo *info = lfirst(cell);
			List *clauses = extract_actual_clauses(info->ppi_clauses, false);

			if (clauses != NIL)
				info->ppi_clauses = append_hints(root, info->ppi_clauses,
												 hints_for_tree(root, rel, clauses));
		}
	}
}
