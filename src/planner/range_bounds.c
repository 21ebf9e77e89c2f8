/*
 * range_bounds.c
 *		Computes index bounds, for the planner and at run time.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "predicate.h"
#include "range_bounds.h"
#include "rule/rule.h"

PG_FUNCTION_INFO_V1(prefixroute_range_start);
PG_FUNCTION_INFO_V1(prefixroute_range_end);
PG_FUNCTION_INFO_V1(prefixroute_range_tail);
PG_FUNCTION_INFO_V1(prefixroute_fixed_prefix);

#define LAST_BYTE '\xFF'

/*
 * A byte string just after all those that start with "head".  It is empty
 * if there is none, and need not be valid in the database's encoding.
 */
Slice
range_end(Slice head)
{
	unsigned char *end;

	head.len = Min(head.len, MAX_BOUND_BYTES);
	while (head.len > 0 && head.data[head.len - 1] == LAST_BYTE)
		head.len--;
	if (head.len == 0)
		return head;
	end = memcpy(palloc(head.len), head.data, head.len);
	end[head.len - 1]++;
	return (Slice){(char *) end, head.len};
}

/* _range_start(pattern text, is_regex boolean) returns text */
Datum
prefixroute_range_start(PG_FUNCTION_ARGS)
{
	text *pattern = PG_GETARG_TEXT_PP(0);
	bool is_whole_key;
	Slice head;
	text *start;

	CHECK_FOR_INTERRUPTS();
	head = predicate_head(PG_GETARG_BOOL(1) ? PRED_REGEX : PRED_LIKE, pattern,
						  PG_GET_COLLATION(), &is_whole_key);
	head.len = pg_mbcliplen(head.data, (int) head.len, MAX_BOUND_BYTES);
	start = slice_text(head);
	pfree(unconstify(char *, head.data));
	PG_FREE_IF_COPY(pattern, 0);
	PG_RETURN_TEXT_P(start);
}

/*
 * _range_end(head text) returns bytea
 *
 * A head with no end gets the byte 0xFF, which comes after all of UTF-8.  In
 * other encodings a second range, from _range_tail(), takes the rest.
 */
Datum
prefixroute_range_end(PG_FUNCTION_ARGS)
{
	static const char last = LAST_BYTE;
	text *head = PG_GETARG_TEXT_PP(0);
	Slice end = range_end(text_slice(head));

	CHECK_FOR_INTERRUPTS();
	PG_FREE_IF_COPY(head, 0);
	PG_RETURN_BYTEA_P(slice_text(end.len > 0 ? end : (Slice){&last, 1}));
}

/* _range_tail(head text) returns the head if it has no end, else NULL */
Datum
prefixroute_range_tail(PG_FUNCTION_ARGS)
{
	text *head = PG_GETARG_TEXT_PP(0);

	if (range_end(text_slice(head)).len > 0)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(head);
}

/*
 * _fixed_prefix(kind internal, probe oid, value text, upper text) returns the one
 * prefix that a predicate of this kind allows, or NULL if it allows several.
 */
Datum
prefixroute_fixed_prefix(PG_FUNCTION_ARGS)
{
	Predicate predicate = {.kind = (PredicateKind) PG_GETARG_INT32(0),
						   .collation = PG_GET_COLLATION()};
	Slice prefix;
	Slice key;

	if (!predicate_prefix(&rule_function(PG_GETARG_OID(1), false)->rule, &predicate,
						  PG_GETARG_TEXT_PP(2), PG_GETARG_TEXT_PP(3), &prefix, &key))
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(slice_text(prefix));
}
