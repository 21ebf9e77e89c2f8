/*
 * read.c
 *		read_feed(): checks a cursor against its feed, and builds the next page.
 *
 * Events and trims are read under one snapshot, so a trim is either noticed or
 * has no effect on the page.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_type.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/rel.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"

#include "merge.h"

PG_FUNCTION_INFO_V1(prefixroute_read_feed);

#define MAX_PAGE_EVENTS 1000000
#define MAX_PAGE_BYTES (64 * 1024 * 1024)

/* What an event's field names, type and time take in a page, rounded up. */
#define EVENT_OVERHEAD_BYTES 192

static const char *const image_names[IMAGES] = {"pre_image", "change_image",
												"post_image"};

static void
check_may_read(Relation feed)
{
	if (pg_class_aclcheck(RelationGetRelid(feed), GetUserId(), ACL_SELECT) != ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, RelationGetRelationName(feed));
	if (check_enable_rls(RelationGetRelid(feed), InvalidOid, true) == RLS_ENABLED)
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("cannot page through feed \"%s\" under row security",
					   RelationGetRelationName(feed)),
				errhint("Query the feed's table, which applies its policies."));
}

static int
integer_argument(FunctionCallInfo fcinfo, int number, const char *name, int low, int high)
{
	int value = PG_GETARG_INT32(number);

	if (value < low || value > high)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("argument \"%s\" is out of range: %d", name, value),
				errhint("Use a whole number from %d to %d.", low, high));
	return value;
}

static char *
describe_part(int part)
{
	return part == ALL_PARTS ? "the whole feed" : psprintf("part %d", part);
}

static void
check_cursor_fits(const FeedCursor *cursor, const Feed *feed, int part)
{
	if (cursor->feed != feed->id)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("cursor belongs to another feed than \"%s\"",
					   RelationGetRelationName(feed->table)),
				errhint("A feed that was dropped and created again is another feed."));
	if (cursor->part != part)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("cursor is for %s, not for %s", describe_part(cursor->part),
					   describe_part(part)),
				errhint("Pass the same \"part\" on every call."));
}

static _Noreturn void
cursor_is_ahead(const Feed *feed)
{
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("cursor is ahead of feed \"%s\"", RelationGetRelationName(feed->table)),
		errdetail("It has read a state of the feed that this transaction cannot see."),
		errhint("On a standby or in an old transaction, try again later.  After a "
				"restore or failover that lost changes, copy the source afresh."));
}

/*
 * Raises if a trim took an event that the cursor has not been given (see
 * feed_trim.sql), and brings cursor->trim up to date.  *last_is_known says
 * whether its last event is accounted for, and is set if a trim does that.
 */
static void
check_trims(const Feed *feed, FeedCursor *cursor, bool is_new, bool *last_is_known)
{
	Relation trims = open_trims(feed);
	Relation index = open_index(trims, TRIM_NUMBER, TRIM_POSITION);
	FeedScan scan = scan_begin(trims, index, GetActiveSnapshot(), 1);
	int64 latest = 0;

	scan_seek(&scan, BTGreaterStrategyNumber, 0, 0);
	while (scan_next(&scan, BackwardScanDirection))
	{
		int64 trim = DatumGetInt64(column_of(scan.row, TRIM_NUMBER));
		int64 position = DatumGetInt64(column_of(scan.row, TRIM_POSITION));
		uint64 xid = DatumGetUInt64(column_of(scan.row, TRIM_XID));
		uint64 unused;

		latest = Max(latest, trim);
		if (is_new || (trim <= cursor->trim && *last_is_known))
			break;
		if (cursor->part != ALL_PARTS &&
			cursor->part != DatumGetInt32(column_of(scan.row, TRIM_PART)))
			continue;
		if (trim > cursor->trim && position > cursor_reach(cursor, xid, &unused))
			ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					errmsg("cursor is behind what was trimmed from feed \"%s\"",
						   RelationGetRelationName(feed->table)),
					errdetail("Events that it has not read are gone."),
					errhint("Copy the source afresh, and read on from a NULL cursor."));
		if (position > cursor->last.position ||
			(position == cursor->last.position &&
			 DatumGetInt64(column_of(scan.row, TRIM_CHANGED_AT)) ==
				 cursor->last.changed_at))
			*last_is_known = true;
	}
	scan_end(&scan);
	index_close(index, NoLock);
	table_close(trims, NoLock);

	if (latest < cursor->trim)
		cursor_is_ahead(feed);
	cursor->trim = latest;
}

static void
push_field(JsonbParseState **page, const char *name, JsonbValue value)
{
	JsonbValue key = json_string(name, strlen(name));

	pushJsonbValue(page, WJB_KEY, &key);
	pushJsonbValue(page, WJB_VALUE, &value);
}

/* The page points into what it is given, so it must not be given a buffer. */
static JsonbValue
copy_of_jsonb(TupleTableSlot *row, int column)
{
	if (row->tts_isnull[column])
		return (JsonbValue){.type = jbvNull};
	return json_of_jsonb(PointerGetDatum(PG_DETOAST_DATUM_COPY(row->tts_values[column])));
}

static size_t
event_bytes(TupleTableSlot *row)
{
	size_t bytes = EVENT_OVERHEAD_BYTES;

	slot_getallattrs(row);
	for (int column = FEED_KEY; column < FEED_COLUMNS; column++)
		if (!row->tts_isnull[column])
			bytes += toast_raw_datum_size(row->tts_values[column]);
	return bytes;
}

static void
push_event(JsonbParseState **page, const Feed *feed, TupleTableSlot *row)
{
	char *type = row->tts_isnull[FEED_EVENT_TYPE]
					 ? ""
					 : TextDatumGetCString(row->tts_values[FEED_EVENT_TYPE]);

	pushJsonbValue(page, WJB_BEGIN_OBJECT, NULL);
	push_field(page, "key", copy_of_jsonb(row, FEED_KEY));
	push_field(page, "changed_at",
			   json_of_time(row->tts_values[FEED_CHANGED_AT], TIMESTAMPTZOID));
	push_field(page, "event_type", json_string(type, strlen(type)));
	for (int i = 0; i < IMAGES; i++)
		if (feed->includes[i])
			push_field(page, image_names[i], copy_of_jsonb(row, FEED_FIRST_IMAGE + i));
	pushJsonbValue(page, WJB_END_OBJECT, NULL);
}

static Jsonb *
build_page(const Feed *feed, Merge *merge, int max_events)
{
	JsonbParseState *page = NULL;
	TupleTableSlot *row;
	size_t bytes = 0;

	pushJsonbValue(&page, WJB_BEGIN_ARRAY, NULL);
	for (int count = 0; count < max_events && (row = merge_peek(merge)) != NULL; count++)
	{
		bytes += event_bytes(row);
		if (count > 0 && bytes > MAX_PAGE_BYTES)
			break;
		push_event(&page, feed, row);
		merge_take(merge);
	}
	return JsonbValueToJsonb(pushJsonbValue(&page, WJB_END_ARRAY, NULL));
}

/* read_feed(feed, cursor, max_events, part) returns (events, cursor) */
Datum
prefixroute_read_feed(PG_FUNCTION_ARGS)
{
	Feed feed;
	FeedCursor cursor;
	int max_events;
	List *parts;
	Merge merge;
	bool last_is_known;
	TupleDesc columns;
	Datum values[2];
	bool nulls[2] = {false};

	if (PG_ARGISNULL(0) || PG_ARGISNULL(2))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
				errmsg("argument \"%s\" must not be NULL",
					   PG_ARGISNULL(0) ? "feed" : "max_events"),
				errhint("Give it a value, or leave it out if it is optional."));
	if (get_call_result_type(fcinfo, NULL, &columns) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	max_events = integer_argument(fcinfo, 2, "max_events", 1, MAX_PAGE_EVENTS);
	feed = open_feed(PG_GETARG_OID(0));
	check_may_read(feed.table);

	cursor = (FeedCursor){.feed = feed.id, .part = ALL_PARTS};
	if (!PG_ARGISNULL(3))
		cursor.part = integer_argument(fcinfo, 3, "part", 0, feed.parts - 1);
	if (!PG_ARGISNULL(1))
	{
		int part = cursor.part;

		cursor = cursor_parse(text_to_cstring(PG_GETARG_TEXT_PP(1)));
		check_cursor_fits(&cursor, &feed, part);
	}

	parts = open_parts(&feed, cursor.part);
	last_is_known =
		cursor.last.position == 0 || has_event(parts, GetActiveSnapshot(), cursor.last);
	check_trims(&feed, &cursor, PG_ARGISNULL(1), &last_is_known);
	if (!last_is_known)
		cursor_is_ahead(&feed);

	merge = merge_begin(parts, GetActiveSnapshot(), &cursor);
	values[0] = JsonbPGetDatum(build_page(&feed, &merge, max_events));
	cursor = merge_end(&merge);
	values[1] = CStringGetTextDatum(cursor_print(&cursor));
	close_parts(parts);
	table_close(feed.table, NoLock);
	PG_RETURN_DATUM(
		HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(columns), values, nulls)));
}
