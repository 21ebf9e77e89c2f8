/*
 * hint.h
 *		What the code that makes hints shares with the functions that run them.
 */
#ifndef PREFIXROUTE_HINT_H
#define PREFIXROUTE_HINT_H

#include "planner.h"

#pragma GCC visibility push(hidden)

/* The arguments of _hint_slot(), in order. */
typedef enum HintArgument
{
	HINT_ARG_STEP, /* from hint_pack() */
	HINT_ARG_PROBE,
	HINT_ARG_PERIOD, /* a common multiple of the moduli, or 0 */
	HINT_ARG_ARMS,
	HINT_ARG_LEFT,
	HINT_ARG_RIGHT
} HintArgument;

/* What one call of _hint_slot() does with its left and right arguments. */
typedef enum HintStep
{
	STEP_PREDICATE,		/* makes a SlotSet of a value and, for a range, its upper bound */
	STEP_UNION,			/* of two SlotSets */
	STEP_INTERSECT,		/* of two SlotSets */
	STEP_PUBLISH,		/* hands a SlotSet to the arms, which can cover every partition */
	STEP_PUBLISH_NARROW /* the same, if there are only as many arms as the set can need */
} HintStep;

static inline int32
hint_pack(HintStep step, const Predicate *predicate)
{
	return (int32) step << 8 | (int32) predicate->kind << 2 |
		   predicate->on_colocated << 1 | predicate->is_array;
}

static inline HintStep
hint_unpack(int32 packed, Oid collation, Predicate *predicate)
{
	*predicate = (Predicate){(PredicateKind) ((packed & 0xFF) >> 2), (packed & 2) != 0,
							 (packed & 1) != 0, collation};
	return (HintStep) (packed >> 8);
}

/*
 * The right operand of a hint's operator is a remainder, or a reference to the
 * published SlotSet.  A reference has a position in that set, and in its low
 * half the remainder that stands in if the set is open.
 */
#define REFERENCE_FLAG (UINT64CONST(1) << 63)
#define REFERENCE_SECOND_LIST (UINT64CONST(1) << 62)

static inline uint64
make_reference(int position, int remainder)
{
	return REFERENCE_FLAG | (uint64) position << 32 | (uint32) remainder;
}

static inline int
reference_position(uint64 reference)
{
	return (int) ((reference & ~(REFERENCE_FLAG | REFERENCE_SECOND_LIST)) >> 32);
}

/* hint.c */
extern Const *integer_const(Oid type, int32 value);
extern Expr *make_arm(const RoutedRel *routed, Expr *slot);
extern bool core_prunes(const RoutedRel *routed, const Match *match);

#pragma GCC visibility pop

#endif
