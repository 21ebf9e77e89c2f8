/*
 * handler.c
 *		The procedural language whose function bodies are rules.
 *
 * PARTITION BY takes no operator class options, and a configuration table
 * would be restored after the rows that need it.  A function's body has
 * neither fault: dumps carry it as DDL, and core calls the handler directly.
 */
#include "postgres.h"

#include "access/table.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"

#include "common/table_cache.h"
#include "route.h"
#include "rule.h"

PG_FUNCTION_INFO_V1(prefixroute_handler);
PG_FUNCTION_INFO_V1(prefixroute_validator);

/*
 * Keys that are equal under a nondeterministic collation can have different
 * prefixes, and each partition would accept its own copy of one primary key.
 */
static pg_noinline void
check_collation(RuleFunction *function, Oid collation)
{
	if (OidIsValid(collation) && !get_collation_isdeterministic(collation))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot route a key with nondeterministic collation \"%s\"",
					   get_collation_name(collation)),
				errdetail("Equal keys could go to different partitions."),
				errhint("Declare the key column with COLLATE \"C\"."));
	function->checked_collation = collation;
}

Datum
prefixroute_handler(PG_FUNCTION_ARGS)
{
	RuleFunction *function = fcinfo->flinfo->fn_extra;
	Refusal refusal = REFUSAL_IGNORED;
	text *key;
	uint64 slot;

	if (unlikely(function == NULL || function->generation != function_generation))
		fcinfo->flinfo->fn_extra = function =
			rule_function(fcinfo->flinfo->fn_oid, false);
	if (unlikely(PG_ARGISNULL(0)))
		PG_RETURN_NULL();

	key = (text *) PG_GETARG_POINTER(0);
	if (unlikely(VARATT_IS_COMPRESSED(key) || VARATT_IS_EXTERNAL(key)))
		key = PG_GETARG_TEXT_PP(0);

	if (function->role == ROLE_PREFIX)
		PG_RETURN_TEXT_P(
			slice_text(route_prefix(&function->rule, text_slice(key), REFUSAL_RAISES)));

	if (function->role == ROLE_HASH)
	{
		refusal = REFUSAL_RAISES;
		if (unlikely(PG_GET_COLLATION() != function->checked_collation))
			check_collation(function, PG_GET_COLLATION());
	}

	/* The seed is a constant of core's, and plays no part in the formula. */
	slot = route_slot(&function->rule, text_slice(key), refusal);
	PG_FREE_IF_COPY(key, 0);
	PG_RETURN_UINT64(slot - CORE_HASH_OFFSET);
}

/* A body depends on no other object, so check_function_bodies is not consulted. */
Datum
prefixroute_validator(PG_FUNCTION_ARGS)
{
	if (CheckFunctionValidatorAccess(fcinfo->flinfo->fn_oid, PG_GETARG_OID(0)))
		rule_function_validate(PG_GETARG_OID(0));
	PG_RETURN_VOID();
}

bool
is_rule_function(const FmgrInfo *support)
{
	return support->fn_addr == prefixroute_handler;
}

/*
 * Is this partitioned table, which the caller has locked, routed by a rule?  Every
 * statement on one asks, so recent answers are kept until any table changes.  They are
 * not in a TableCache, whose look-up costs half as much as opening the table.
 */
bool
partitioned_by_rule(Oid oid)
{
	static struct Answer
	{
		Oid oid;
		bool is_routed;
		uint64 generation;
	} answers[64];
	struct Answer *answer = &answers[oid % lengthof(answers)];

	if (answer->oid != oid || answer->generation != relation_generation)
	{
		uint64 generation = relation_generation;
		Relation table = table_open(oid, NoLock);
		bool is_routed = is_rule_function(RelationGetPartitionKey(table)->partsupfunc);

		table_close(table, NoLock);
		*answer = (struct Answer){oid, is_routed, generation};
	}
	return answer->is_routed;
}

/* Returns the rule behind a partition key's support function, if it is ours. */
RuleFunction *
rule_of_support_function(const FmgrInfo *support)
{
	return is_rule_function(support) ? rule_function(support->fn_oid, false) : NULL;
}
