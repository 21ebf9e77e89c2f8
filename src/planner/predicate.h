/*
 * predicate.h
 *		The kinds of comparison with a value that restrict a key's prefix.
 */
#ifndef PREFIXROUTE_PREDICATE_H
#define PREFIXROUTE_PREDICATE_H

#include "rule/route.h"

#pragma GCC visibility push(hidden)

typedef enum PredicateKind
{
	PRED_KEY,		  /* key = value */
	PRED_PREFIX,	  /* the prefix = value */
	PRED_SEGMENT,	  /* the same, unless the value is empty */
	PRED_HEAD,		  /* key starts with value */
	PRED_LIKE,		  /* key LIKE value */
	PRED_REGEX,		  /* key ~ value */
	PRED_RANGE,		  /* value <= key <= upper, byte by byte */
	PRED_RANGE_BELOW, /* value <= key < upper, byte by byte */
	PRED_GUARD		  /* value is true, whatever the key; only in an arm of an OR */
} PredicateKind;

/* A comparison, without its value. */
typedef struct Predicate
{
	PredicateKind kind;
	bool on_colocated; /* it tests another column with the same prefix */
	bool is_array;	   /* it holds for some element of the value */
	Oid collation;
} Predicate;

/* The slots that a key can have. */
typedef struct SlotSet
{
	bool open; /* any at all, or too many to list */
	int count;
	int allocated;
	uint64 *slots;
} SlotSet;

extern bool like_is_head(Slice pattern, Slice *head);
extern Slice predicate_head(PredicateKind kind, text *value, Oid collation,
							bool *is_whole_key);
extern bool predicate_prefix(const Rule *rule, const Predicate *predicate, text *value,
							 text *upper, Slice *prefix, Slice *key);
extern void predicate_slots(const Rule *rule, const Predicate *predicate, Datum value,
							text *upper, SlotSet *set);
extern int predicate_max_slots(const Rule *rule, const Predicate *predicate);

#pragma GCC visibility pop

#endif
