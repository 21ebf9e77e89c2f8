/*
 * match_value.c
 *		Tells which prefix, and which slots, the values of a match allow.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"

#include "planner.h"

/* Are all the values known now? */
bool
match_is_constant(const Match *match)
{
	ListCell *cell;

	if (match->kind == MATCH_PREDICATE)
		return IsA(match->value, Const) &&
			   (match->upper == NULL || IsA(match->upper, Const));
	foreach(cell, match->args)
	{
		if (!match_is_constant(lfirst(cell)))
			return false;
	}
	return true;
}

/* The slots that a predicate with constant values allows. */
SlotSet
constant_slots(const Rule *rule, const Match *match)
{
	Const *value = (Const *) match->value;
	Const *upper = (Const *) match->upper;
	SlotSet set = {0};

	if (!value->constisnull && !(upper && upper->constisnull))
		predicate_slots(rule, &match->predicate, value->constvalue,
						upper ? DatumGetTextPP(upper->constvalue) : NULL, &set);
	return set;
}

static Expr *
prefix_of_match(const Rule *rule, const Match *match)
{
	Const *value = (Const *) match->value;
	Const *upper = (Const *) match->upper;
	Slice prefix;
	Slice key;

	if (match->kind == MATCH_AND)
		return fixed_prefix(rule, match->args);
	if (match->kind == MATCH_OR || match->predicate.is_array)
		return NULL;
	if (!match_is_constant(match))
		return match->predicate.kind == PRED_PREFIX ? match->value : NULL;
	if (value->constisnull || (upper && upper->constisnull) ||
		!predicate_prefix(rule, &match->predicate, DatumGetTextPP(value->constvalue),
						  upper ? DatumGetTextPP(upper->constvalue) : NULL, &prefix,
						  &key))
		return NULL;
	return (Expr *) makeConst(TEXTOID, -1, DEFAULT_COLLATION_OID, -1,
							  PointerGetDatum(slice_text(prefix)), false, false);
}

/* A value, constant if possible, that the prefix equals where all the matches hold. */
Expr *
fixed_prefix(const Rule *rule, List *matches)
{
	Expr *found = NULL;
	ListCell *cell;

	foreach(cell, matches)
	{
		Expr *prefix = prefix_of_match(rule, lfirst(cell));

		if (prefix && IsA(prefix, Const))
			return prefix;
		found = found ? found : prefix;
	}
	return found;
}
