/*
 * changes.c
 *		Remembers the rows that one statement has changed on its shards.
 *
 * One server tells by a row's command number that the statement has changed it already.
 * A shard takes each thing that it is sent for a new command, so we keep the record, for
 * all the parts of a WITH together.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "executor/executor.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"

#include "changes.h"
#include "common/compat.h"

/* Stands for a row of one leaf: a hash of its key, or of the ctid that it had. */
typedef struct Fingerprint
{
	uint64 halves[2];
} Fingerprint;

struct Changes
{
	EState *estate;
	HTAB *rows; /* Fingerprints; NULL while there is none */
	List *causes;
};

Changes *
changes_begin(EState *estate)
{
	Changes *changes = palloc(sizeof(Changes));

	*changes = (Changes){.estate = estate};
	return changes;
}

static Fingerprint
fingerprint(Oid leaf, bool is_key, const void *bytes, int length)
{
	Fingerprint print;

	for (size_t i = 0; i < lengthof(print.halves); i++)
		print.halves[i] =
			hash_bytes_extended(bytes, length, (uint64) leaf << 2 | i << 1 | is_key);
	return print;
}

static Fingerprint
of_ctid(Oid leaf, ItemPointer ctid)
{
	return fingerprint(leaf, false, ctid, sizeof(ItemPointerData));
}

/* The shard is about to refuse a NULL. */
static Fingerprint
of_key(const Changes *changes, const ShardWrite *write, TupleTableSlot *row)
{
	MemoryContext caller =
		MemoryContextSwitchTo(GetPerTupleMemoryContext(changes->estate));
	bool isnull;
	Datum value = slot_getattr(row, write->key, &isnull);
	const text *key = isnull ? cstring_to_text("") : DatumGetTextPP(value);

	MemoryContextSwitchTo(caller);
	return fingerprint(write->leaf, true, VARDATA_ANY(key), VARSIZE_ANY_EXHDR(key));
}

static void
remember(Changes *changes, Fingerprint print)
{
	if (changes->rows == NULL)
	{
		HASHCTL options = {.keysize = sizeof(Fingerprint),
						   .entrysize = sizeof(Fingerprint),
						   .hcxt = changes->estate->es_query_cxt};

		changes->rows = hash_create("prefixroute changes", 16, &options,
									HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	(void) hash_search(changes->rows, &print, HASH_ENTER, NULL);
}

static bool
is_remembered(const Changes *changes, Fingerprint print)
{
	return changes->rows && hash_search(changes->rows, &print, HASH_FIND, NULL);
}

/* Called for a row that was inserted or updated. */
void
changes_note_row(Changes *changes, const ShardWrite *write, TupleTableSlot *row)
{
	if (write->key != InvalidAttrNumber)
		remember(changes, of_key(changes, write, row));
}

/* Called for a row that ON CONFLICT DO UPDATE proposes. */
void
changes_refuse_second(Changes *changes, const ShardWrite *write, TupleTableSlot *row)
{
	if (changes->rows && write->key != InvalidAttrNumber &&
		is_remembered(changes, of_key(changes, write, row)))
		ereport(ERROR, errcode(ERRCODE_CARDINALITY_VIOLATION),
				errmsg("ON CONFLICT DO UPDATE command cannot affect row a second time"),
				errhint("Propose each key once in a statement."));
}

/* Called once a write has been sent. */
void
changes_note_write(Changes *changes, const ShardWrite *write)
{
	reads_after_write(write);
	cascade_note(&changes->causes, write, changes->estate->es_query_cxt);
}

/*
 * Called before an INSERT of the statement, or a read by a function that it calls.  On
 * one server these would come before any cascade.
 */
void
changes_refuse_cascade(const Changes *changes, Oid leaf, Oid server, Oid user)
{
	if (cascade_reaches(changes->causes, FirstCommandId, leaf, server, user))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot use foreign partition \"%s\" after a change that "
					   "cascades to it",
					   get_rel_name(leaf)),
				errdetail("Its shard does not wait for the end of the statement to carry "
						  "out a foreign key's actions."),
				errhint("Use two statements."));
}

/*
 * Called once an UPDATE or DELETE of one row has been sent.  The row was locked, so if
 * the shard did not find it, this transaction has changed it.  It is right to pass it
 * over only if the statement itself did that.
 */
void
changes_note_ctid(Changes *changes, const ShardWrite *write, ItemPointer ctid,
				  bool was_found)
{
	if (was_found)
		remember(changes, of_ctid(write->leaf, ctid));
	else if (!is_remembered(changes, of_ctid(write->leaf, ctid)) &&
			 was_changed_indirectly(write))
		ereport(ERROR, errcode(ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION),
				errmsg("row of foreign partition \"%s\" was already modified by an "
					   "operation triggered by the current command",
					   get_rel_name(write->leaf)),
				errdetail("A trigger or function can do so, or a foreign key, whose "
						  "actions a shard carries out at once."),
				errhint("Change the rows that refer to others first, in a statement of "
						"their own."));
}
