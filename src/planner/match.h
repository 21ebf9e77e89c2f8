/*
 * match.h
 *		Recognising the clauses that say something about a key's prefix.
 */
#ifndef PREFIXROUTE_MATCH_H
#define PREFIXROUTE_MATCH_H

#include "nodes/pathnodes.h"

#include "predicate.h"

#pragma GCC visibility push(hidden)

/* The key that clauses are matched against. */
typedef struct KeyInfo
{
	PlannerInfo *root;
	const Rule *rule;
	Var *key;
	List *colocated; /* other Vars whose prefix is the key's */
	List *prefixes;	 /* other expressions that equal the key's prefix */

	/* NULL: values may have no Vars.  Otherwise: any but those of these relations. */
	Relids own_relids;
} KeyInfo;

typedef enum MatchKind
{
	MATCH_PREDICATE,
	MATCH_AND,
	MATCH_OR
} MatchKind;

/* A condition that the clauses imply. */
typedef struct Match
{
	MatchKind kind;
	List *args; /* of AND and OR */
	Predicate predicate;
	Expr *value;
	Expr *upper;	  /* of ranges */
	bool core_misses; /* an equality in a form that core does not prune by */
} Match;

/* How an expression over a column relates to that column's prefix. */
typedef enum Extraction
{
	EXTRACTS_NOTHING,
	EXTRACTS_PREFIX, /* it is the prefix, or the whole text if there is none */
	EXTRACTS_SEGMENT /* it is the prefix, or '' if there is none */
} Extraction;

/* key_expr.c */
extern Node *strip_relabel(Node *node);
extern bool is_column(Node *node, const Var *column);
extern bool is_bytewise_equality(Oid collation);
extern bool text_equality(Node *clause, Node **left, Node **right);
extern Extraction prefix_extraction(const Rule *rule, Node *node, Var **column);
extern Var *head_expr_column(Node *node);

/* match.c */
extern bool shares_key_prefix(const KeyInfo *keyinfo, Node *node);
extern Extraction key_prefix_extraction(const KeyInfo *keyinfo, Node *node);
extern void follow_equalities(KeyInfo *keyinfo, List *clauses);
extern Match *match_clause(const KeyInfo *keyinfo, Node *clause);
extern List *match_clauses(const KeyInfo *keyinfo, List *clauses);

/* match_value.c */
extern bool match_is_constant(const Match *match);
extern Expr *fixed_prefix(const Rule *rule, List *matches);
extern SlotSet constant_slots(const Rule *rule, const Match *match);

#pragma GCC visibility pop

#endif
