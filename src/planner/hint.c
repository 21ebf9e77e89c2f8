/*
 * hint.c
 *		Tells core which slots a query can touch, so that it prunes.
 *
 * A hint is "key OP slot", or an OR of those, where OP is a cross-type member
 * of the scheme's hash family whose right-hand hash function returns the slot
 * as it is.  Hints live only in the restrictions of append relations, which
 * core prunes by but never evaluates or estimates.  No scan ever sees one.
 *
 * A hint for planning is good for one table's moduli alone.  It is added just
 * before core prunes that table, and stripped when the first child is built.
 * Hints for execution are made in hint_runtime.c.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "partitioning/partbounds.h"

#include "hint.h"

Const *
integer_const(Oid type, int32 value)
{
	return makeConst(type, -1, InvalidOid, sizeof(int32), Int32GetDatum(value), false,
					 true);
}

/* The operator's right type is "internal" only so that SQL cannot call it. */
Expr *
make_arm(const RoutedRel *routed, Expr *slot)
{
	OpExpr *arm = (OpExpr *) make_opclause(routed->hint_operator, BOOLOID, false,
										   (Expr *) routed->key, slot, InvalidOid,
										   routed->collation);

	arm->opfuncid = planner_objects()->hint_holds;
	return (Expr *) arm;
}

static Expr *
make_constant_arm(const RoutedRel *routed, int remainder)
{
	return make_arm(routed,
					(Expr *) makeConst(INT8OID, -1, InvalidOid, sizeof(int64),
									   Int64GetDatum(remainder), false, FLOAT8PASSBYVAL));
}

static Expr *
make_or(List *arms)
{
	if (list_length(arms) > 1)
		return make_orclause(arms);
	return arms ? linitial(arms) : (Expr *) makeBoolConst(false, false);
}

static bool
is_hint(Node *clause, const PlannerObjects *objects)
{
	if (is_orclause(clause))
		return is_hint(linitial(((BoolExpr *) clause)->args), objects);
	return (IsA(clause, OpExpr) &&
			((OpExpr *) clause)->opfuncid == objects->hint_holds) ||
		   (IsA(clause, FuncExpr) && ((FuncExpr *) clause)->funcid == objects->hint_for);
}

/* Called before a child inherits the parent's restrictions. */
void
hints_strip(PlannerInfo *root, RelOptInfo *parent)
{
	const PlannerObjects *objects = planner_objects();
	ListCell *cell;

	foreach(cell, parent->baserestrictinfo)
	{
		if (objects && is_hint((Node *) lfirst_node(RestrictInfo, cell)->clause, objects))
			parent->baserestrictinfo =
				foreach_delete_current(parent->baserestrictinfo, cell);
	}
}

List *
match_key(PlannerInfo *root, const RoutedRel *routed, List *clauses, Relids own_relids)
{
	KeyInfo keyinfo = {root, &routed->probe->rule, routed->key, NIL, NIL, own_relids};

	if (clauses == NIL)
		return NIL;
	find_colocated(&keyinfo, clauses);
	return match_clauses(&keyinfo, clauses);
}

static bool remainders_of_all(const RoutedRel *routed, List *matches, Bitmapset **result);

/* Finds the remainders that a match allows now; returns false for "any". */
static bool
remainders_of(const RoutedRel *routed, const Match *match, Bitmapset **result)
{
	ListCell *cell;
	SlotSet set;

	*result = NULL;
	if (match->kind == MATCH_AND)
		return remainders_of_all(routed, match->args, result);
	if (match->kind == MATCH_OR)
	{
		foreach(cell, match->args)
		{
			Bitmapset *arm;

			if (!remainders_of(routed, lfirst(cell), &arm))
				return false;
			*result = bms_join(*result, arm);
		}
		return true;
	}
	if (!match_is_constant(match))
		return false;
	set = constant_slots(&routed->probe->rule, match);
	for (int i = 0; i < set.count; i++)
		*result = bms_add_member(*result,
								 (int) (set.slots[i] % routed->rel->boundinfo->nindexes));
	return !set.open;
}

static bool
remainders_of_all(const RoutedRel *routed, List *matches, Bitmapset **result)
{
	bool known = false;
	ListCell *cell;

	foreach(cell, matches)
	{
		Bitmapset *remainders;

		if (!remainders_of(routed, lfirst(cell), &remainders))
			continue;
		*result = known ? bms_int_members(*result, remainders) : remainders;
		known = true;
	}
	return known;
}

/* Is it a plain "key = value", which core prunes by unaided? */
bool
core_prunes(const RoutedRel *routed, const Match *match)
{
	return match->kind == MATCH_PREDICATE && !match->core_misses &&
		   match->predicate.kind == PRED_KEY && !match->predicate.on_colocated &&
		   !match->predicate.is_array &&
		   match->predicate.collation == routed->collation &&
		   !IsA(match->value, FuncExpr);
}

/* Returns how many partitions, at most, the hint or a plain equality leaves. */
int
hints_for_planning(PlannerInfo *root, const RoutedRel *routed, List *matches)
{
	RelOptInfo *rel = routed->rel;
	RelOptInfo *parent = parent_rel(root, rel);
	Bitmapset *remainders = NULL;
	List *arms = NIL;
	Expr *hint;

	if (list_length(matches) == 1 && core_prunes(routed, linitial(matches)))
		return match_is_constant(linitial(matches)) ? 1 : rel->nparts;
	if (!remainders_of_all(routed, matches, &remainders))
		return rel->nparts;
	for (int i = -1; (i = bms_next_member(remainders, i)) >= 0;)
		arms = lappend(arms, make_constant_arm(routed, i));
	hint = make_or(arms);

	/*
	 * Core is about to overwrite a child's restrictions with its parent's, so the
	 * hint has to go there.  The wrapper unwraps for this child alone: see
	 * prefixroute_hint_for_support().
	 */
	if (parent)
	{
		Var *column = parent_column_using(root, rel);

		if (column == NULL)
			return rel->nparts;
		hint = (Expr *) makeFuncExpr(
			planner_objects()->hint_for, BOOLOID,
			list_make3(integer_const(INT4OID, (int32) rel->relid), column, hint),
			InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL);
		rel = parent;
	}
	rel->baserestrictinfo =
		lappend(rel->baserestrictinfo, make_clause_info(root, hint, 0));
	return Min(list_length(arms), routed->rel->nparts);
}
