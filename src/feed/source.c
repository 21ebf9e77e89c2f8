/*
 * source.c
 *		Works out, and keeps, how a leaf's changes go into each of its feeds.
 *
 * Whatever changes a leaf's columns, key or triggers invalidates the leaf, and
 * needs a lock that conflicts with the one that our callers hold.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/dependency.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_partitioned_table.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "common/table_cache.h"
#include "feed.h"
#include "rule/rule.h"

typedef struct Leaf
{
	Oid oid;
	MemoryContext memory;
	List *captures;
} Leaf;

/* A caller may still be using the entry, so its memory lasts the transaction. */
static void
release_leaf(void *entry)
{
	Leaf *leaf = entry;

	if (TopTransactionContext)
		MemoryContextSetParent(leaf->memory, TopTransactionContext);
	else
		MemoryContextDelete(leaf->memory);
}

static TableCache leaves = {"prefixroute feed sources", sizeof(Leaf), release_leaf};

List *
capture_triggers(Relation table)
{
	return own_triggers(table, "_feed_capture");
}

List *
truncate_triggers(Relation table)
{
	return own_triggers(table, "_feed_truncate");
}

static _Noreturn void
cannot_capture(Oid table, const char *detail)
{
	ereport(
		ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
		errmsg("cannot record the changes of \"%s\" in its feed", get_rel_name(table)),
		errdetail_internal("%s", detail),
		errhint("Undo that change to the table, or drop the feed."));
}

static int
compare_names(const ListCell *a, const ListCell *b)
{
	const JsonbValue *x = &((Column *) lfirst(a))->name;
	const JsonbValue *y = &((Column *) lfirst(b))->name;

	if (x->val.string.len != y->val.string.len)
		return x->val.string.len - y->val.string.len;
	return strcmp(x->val.string.val, y->val.string.val);
}

static void
read_columns(Capture *capture, Relation leaf)
{
	for (int i = 0; i < RelationGetNumberOfAttributes(leaf); i++)
	{
		Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(leaf), i);
		const char *name = NameStr(attribute->attname);
		Column *column;

		if (attribute->attisdropped || column_is_virtual(attribute))
			continue;
		column = palloc(sizeof(Column));
		*column = (Column){.index = i,
						   .name = json_string(pstrdup(name), strlen(name)),
						   .type = getBaseType(attribute->atttypid),
						   .length = attribute->attlen,
						   .by_value = attribute->attbyval};
		prepare_column(column, &capture->pins_settings);
		capture->columns = lappend(capture->columns, column);
	}
	list_sort(capture->columns, compare_names);
}

/* The leaf's counterpart of one of the source's columns. */
static Column *
leaf_column(const Capture *capture, Oid source, AttrNumber number)
{
	char *name = get_attname(source, number, false);
	ListCell *cell;

	foreach(cell, capture->columns)
		if (strcmp(((Column *) lfirst(cell))->name.val.string.val, name) == 0)
			return lfirst(cell);
	cannot_capture(source, "A column of its key is not stored.");
}

static bool
is_string(Oid table, AttrNumber column)
{
	Oid type = getBaseType(get_atttype(table, column));

	return type == TEXTOID || type == VARCHAROID;
}

/*
 * The column that a feed with a rule takes its prefixes from: the one that the
 * source is partitioned by.  A primary key includes that column, so once the
 * source is a plain table again, it is the key's only string.
 */
static AttrNumber
key_column(Oid source)
{
	HeapTuple tuple = SearchSysCacheCopy1(PARTRELID, ObjectIdGetDatum(source));
	Bitmapset *primary_key;
	List *strings = NIL;
	Oid constraint;

	if (HeapTupleIsValid(tuple))
	{
		Form_pg_partitioned_table key = (Form_pg_partitioned_table) GETSTRUCT(tuple);
		AttrNumber column = key->partattrs.values[0];

		if (key->partnatts != 1 || column == InvalidAttrNumber ||
			!is_string(source, column))
			cannot_capture(source, "It is not partitioned by a text column.");
		return column;
	}

	primary_key = get_primary_key_attnos(source, true, &constraint);
	for (int i = -1; (i = bms_next_member(primary_key, i)) >= 0;)
		if (is_string(source, (AttrNumber) (i + FirstLowInvalidHeapAttributeNumber)))
			strings = lappend_int(strings, i + FirstLowInvalidHeapAttributeNumber);
	if (list_length(strings) != 1)
		cannot_capture(source,
					   "The feed takes prefixes from a column, so a table that is not "
					   "partitioned needs a primary key with exactly one text column.");
	return (AttrNumber) linitial_int(strings);
}

/* Raises if a feed has a rule, and cannot tell which column to apply it to. */
void
check_key_column(const Trigger *trigger)
{
	check_trigger_format(trigger, 3);
	if (trigger->tgargs[2][0] != '\0')
		(void) key_column(table_of_trigger(trigger->tgoid));
}

static void
read_key(Capture *capture, Oid source)
{
	Oid constraint;
	HeapTuple tuple;
	Form_pg_index index;

	(void) get_primary_key_attnos(source, true, &constraint);
	if (!OidIsValid(constraint))
	{
		if (capture->routed == NULL)
			cannot_capture(source, "It has no primary key.");
		capture->key = list_make1(capture->routed);
		return;
	}
	tuple = SearchSysCacheCopy1(INDEXRELID,
								ObjectIdGetDatum(get_constraint_index(constraint)));
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for the index of constraint %u", constraint);
	index = (Form_pg_index) GETSTRUCT(tuple);
	if (!index->indimmediate)
		cannot_capture(source, "Its primary key is deferrable.");
	for (int i = 0; i < index->indnkeyatts; i++)
		capture->key =
			lappend(capture->key, leaf_column(capture, source, index->indkey.values[i]));
}

/* The trigger's arguments are the format, the images and the rule, which may be empty. */
static Capture *
make_capture(Relation leaf, const Trigger *trigger)
{
	Capture *capture = palloc0(sizeof(Capture));
	Oid source = table_of_trigger(trigger->tgoid);
	Relation feed;
	List *sequences;

	check_trigger_format(trigger, 3);
	if (leaf->rd_tableam != GetHeapamTableAmRoutine() || !RelationIsPermanent(leaf))
		cannot_capture(RelationGetRelid(leaf), "It is not a logged heap table.");

	capture->trigger = trigger->tgoid;
	capture->source = source;
	capture->feed = trigger->tgconstrrelid;
	capture->has_truncate_trigger = truncate_triggers(leaf) != NIL;
	parse_images(trigger->tgargs[1], capture->includes);
	read_columns(capture, leaf);
	if (trigger->tgargs[2][0] != '\0')
	{
		rule_parse(trigger->tgargs[2], &capture->rule);
		capture->routed = leaf_column(capture, source, key_column(source));
	}
	read_key(capture, source);

	feed = open_feed_table(capture->feed, RowExclusiveLock);
	sequences = getOwnedSequences(capture->feed);
	if (list_length(sequences) != 1)
		feed_was_altered(feed, "It does not own one sequence.");
	capture->sequence = linitial_oid(sequences);
	table_close(feed, NoLock);
	return capture;
}

/* The trigger is the leaf's, or that of a table that it was just detached from. */
Capture *
capture_for(Relation table, const Trigger *trigger)
{
	Oid oid = RelationGetRelid(table);
	MemoryContext memory;
	MemoryContext caller;
	Capture *capture;
	Leaf *leaf;
	ListCell *cell;
	bool known;

	leaf = table_cache_find(&leaves, oid);
	foreach(cell, leaf ? leaf->captures : NIL)
		if (((Capture *) lfirst(cell))->trigger == trigger->tgoid)
			return lfirst(cell);

	/* The look-ups can fail or bring invalidations, so the entry is made after them. */
	memory = AllocSetContextCreate(CurrentMemoryContext, "prefixroute feed source",
								   ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(memory);
	capture = make_capture(table, trigger);

	leaf = table_cache_enter(&leaves, oid, &known);
	if (!known)
		*leaf = (Leaf){.oid = oid, .memory = memory};
	MemoryContextSetParent(memory, known ? leaf->memory : CacheMemoryContext);
	leaf->captures = lappend(leaf->captures, capture);
	MemoryContextSwitchTo(caller);
	return capture;
}
