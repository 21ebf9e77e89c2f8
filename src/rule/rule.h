/*
 * rule.h
 *		Rules as the catalogs store them.
 *
 * A rule NAME is the operator class NAME_ops and three functions in the
 * language "prefixroute".  All three have the same body, the rule as JSON, and
 * the signature tells the handler which job a function has.
 */
#ifndef PREFIXROUTE_RULE_H
#define PREFIXROUTE_RULE_H

#include "fmgr.h"
#include "nodes/pathnodes.h"
#include "storage/itemptr.h"

#include "common/catalog.h"
#include "formula.h"

#pragma GCC visibility push(hidden)

typedef enum RuleRole
{
	ROLE_PREFIX, /* NAME(text) returns text */
	ROLE_HASH,	 /* NAME_hash(text, bigint): routes rows, raises for a refused key */
	ROLE_PROBE	 /* NAME_probe(text, internal): the same for reads, never raises */
} RuleRole;

/* A cache entry.  It lives, at one address, as long as the backend. */
typedef struct RuleFunction
{
	Oid oid;
	uint64 generation;	/* stale unless equal to function_generation */
	TransactionId xmin; /* with tid, the version of the pg_proc row that was read */
	ItemPointerData tid;
	RuleRole role;
	Oid checked_collation; /* the last one found to be deterministic */
	FmgrInfo probe;		   /* for ROLE_HASH; fn_oid is invalid if there is none */
	Rule rule;
} RuleFunction;

/* cache.c */
extern uint64 function_generation;
extern void rule_cache_init(void);
extern RuleFunction *rule_function(Oid function, bool missing_ok);
extern void rule_function_validate(Oid function);

/* prefix_by.c */
extern const Rule *rule_of_prefix_call(const FuncExpr *call);
extern void make_call_portable(PlannerInfo *root, FuncExpr *call);

/* parse.c */
extern void rule_parse(const char *body, Rule *rule);

/* handler.c */
extern bool is_rule_function(const FmgrInfo *support);
extern bool partitioned_by_rule(Oid oid);
extern RuleFunction *rule_of_support_function(const FmgrInfo *support);

#pragma GCC visibility pop

#endif
