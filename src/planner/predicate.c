/*
 * predicate.c
 *		Works out which slots a key can have, given a value that it is compared to.
 *
 * The planner calls this for constants and the executor for everything else,
 * so both prune alike.  The result may hold too many slots, never too few.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "predicate.h"

#define MAX_SLOTS (1 << 20)

/* The literal text before the first wildcard.  Other escapes arrive as "\". */
static Slice
like_head(Slice pattern, size_t *consumed)
{
	char *head = palloc(pattern.len + 1);
	size_t len = 0;
	size_t at;

	for (at = 0; at < pattern.len; at++)
	{
		if (pattern.data[at] == '%' || pattern.data[at] == '_')
			break;
		if (pattern.data[at] == '\\')
		{
			if (at + 1 == pattern.len)
				break;
			at++;
		}
		head[len++] = pattern.data[at];
	}
	*consumed = at;
	return (Slice){head, len};
}

/* Does the pattern match whatever starts with its head? */
bool
like_is_head(Slice pattern, Slice *head)
{
	size_t consumed;

	*head = like_head(pattern, &consumed);
	for (size_t at = consumed; at < pattern.len; at++)
	{
		if (pattern.data[at] != '%')
			return false;
	}
	return consumed < pattern.len;
}

/*
 * What all keys that satisfy a predicate of one value start with.  The head of a
 * pattern is palloc'd; any other points into the value.
 */
Slice
predicate_head(PredicateKind kind, text *value, Oid collation, bool *is_whole_key)
{
	char *head;
	size_t valid;

	*is_whole_key = kind == PRED_KEY;
	if (kind == PRED_LIKE)
	{
		size_t consumed;
		Slice literal = like_head(text_slice(value), &consumed);

		*is_whole_key = consumed == text_slice(value).len;
		return literal;
	}
	if (kind != PRED_REGEX)
		return text_slice(value);
	head = regexp_fixed_prefix(value, false, collation, is_whole_key);
	if (head == NULL)
		return (Slice){pstrdup(""), 0};

	/* An escape such as \uD800 can name what is no character. */
	valid = pg_encoding_verifymbstr(GetDatabaseEncoding(), head, (int) strlen(head));
	*is_whole_key &= head[valid] == '\0';
	return (Slice){head, valid};
}

/* What all keys between two bounds start with. */
static Slice
range_head(Slice lower, Slice upper, bool excludes_upper)
{
	size_t len = 0;

	while (len < lower.len && len < upper.len && lower.data[len] == upper.data[len])
		len++;

	/* 'acme:' <= key < 'acme;' leaves no choice for the fifth byte either. */
	if (excludes_upper && len < lower.len && len + 1 == upper.len &&
		(unsigned char) lower.data[len] + 1 == (unsigned char) upper.data[len])
		len++;
	return (Slice){lower.data, pg_mbcliplen(lower.data, (int) lower.len, (int) len)};
}

static void
add_slots(SlotSet *set, Lanes lanes)
{
	int needed = set->count + lanes.span + 1;

	/* A list of keys often stays within one prefix. */
	if (lanes.span == 0 && set->count > 0 && set->slots[set->count - 1] == lanes.base)
		return;
	if (needed > MAX_SLOTS)
	{
		set->open = true;
		return;
	}
	if (needed > set->allocated)
	{
		set->allocated = needed * 2;
		set->slots = set->slots ? repalloc(set->slots, set->allocated * sizeof(uint64))
								: palloc(set->allocated * sizeof(uint64));
	}
	for (int lane = 0; lane <= lanes.span; lane++)
		set->slots[set->count++] = lanes.base + lane;
}

/*
 * Finds the one prefix that a value allows, if there is such.  "key" gets the
 * value if it spells out the whole column, and otherwise has no data.
 */
bool
predicate_prefix(const Rule *rule, const Predicate *predicate, text *value, text *upper,
				 Slice *prefix, Slice *key)
{
	bool is_whole_key = false;
	Slice head;

	*prefix = text_slice(value);
	*key = (Slice){NULL, 0};
	if (predicate->kind == PRED_PREFIX || predicate->kind == PRED_SEGMENT)
		return predicate->kind == PRED_PREFIX || prefix->len > 0;
	if (predicate->kind == PRED_RANGE || predicate->kind == PRED_RANGE_BELOW)
		head = range_head(text_slice(value), text_slice(upper),
						  predicate->kind == PRED_RANGE_BELOW);
	else
		head =
			predicate_head(predicate->kind, value, predicate->collation, &is_whole_key);
	if (!is_whole_key)
		return route_head_prefix(rule, head, prefix);
	*key = head;
	*prefix = route_prefix(rule, head, REFUSAL_IGNORED);
	return true;
}

static void
add_value(const Rule *rule, const Predicate *predicate, text *value, text *upper,
		  SlotSet *set)
{
	Slice prefix;
	Slice key;

	if (!predicate_prefix(rule, predicate, value, upper, &prefix, &key))
		set->open = true;
	else if (key.data && !predicate->on_colocated)
		add_slots(set, (Lanes){.base = route_slot(rule, key, REFUSAL_IGNORED)});
	else
		add_slots(set, route_lanes(rule, prefix, REFUSAL_IGNORED));
}

/* Adds the slots that a value allows.  Neither it nor "upper", if used, is NULL. */
void
predicate_slots(const Rule *rule, const Predicate *predicate, Datum value, text *upper,
				SlotSet *set)
{
	ArrayIterator elements;
	bool isnull;

	if (predicate->kind == PRED_GUARD)
	{
		set->open |= DatumGetBool(value);
		return;
	}
	if (!predicate->is_array)
	{
		add_value(rule, predicate, DatumGetTextPP(value), upper, set);
		return;
	}
	elements = array_create_iterator(DatumGetArrayTypeP(value), 0, NULL);
	while (!set->open && array_iterate(elements, &value, &isnull))
	{
		CHECK_FOR_INTERRUPTS();
		if (!isnull)
			add_value(rule, predicate, DatumGetTextPP(value), upper, set);
	}
	array_free_iterator(elements);
}

/* The most slots that any value can give, or -1 if there is no such bound. */
int
predicate_max_slots(const Rule *rule, const Predicate *predicate)
{
	if (predicate->is_array ||
		(predicate->kind != PRED_KEY && predicate->kind != PRED_PREFIX))
		return -1;
	return predicate->kind == PRED_KEY && !predicate->on_colocated ? 1
																   : rule->max_span + 1;
}
