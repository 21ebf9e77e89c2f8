/*
 * cascade.c
 *		Tells whether a write may have changed other rows, through a shard's foreign key.
 *
 * One server carries out CASCADE, SET NULL and SET DEFAULT when the statement ends.  A
 * shard does so after each command that it is sent, and a statement can send many.
 *
 * The coordinator has no record of the shards' foreign keys.  So we note each possible
 * cause of a cascade, and ask the shard where it leads only when the answer matters.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/partition.h"
#include "executor/executor.h"
#include "parser/parse_relation.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "deparse.h"
#include "send.h"
#include "shard.h"

/* A DELETE from a table on one server, or a change of one of its columns. */
typedef struct Cause
{
	Oid server;
	Oid table;
	Oid leaf;		   /* any that it concerned */
	char *column;	   /* or CAUSE_DELETE */
	CommandId command; /* the last that did so */
	List *reached;	   /* the shard's answers so far: leaves and their tables */
	List *spared;
} Cause;

/* It takes any chain of actions to go on, whatever columns the first one changes. */
#define QUESTION                                                                         \
	"WITH RECURSIVE actions AS ("                                                        \
	" SELECT coalesce(pg_partition_root(conrelid), conrelid) AS child,"                  \
	"  coalesce(pg_partition_root(confrelid), confrelid) AS parent,"                     \
	"  confdeltype IN ('c', 'n', 'd') AS on_delete,"                                     \
	"  confupdtype IN ('c', 'n', 'd') AS on_update, confrelid, confkey"                  \
	" FROM pg_constraint WHERE contype = 'f' AND conparentid = 0), "                     \
	"reached (child) AS ("                                                               \
	" SELECT child FROM actions WHERE parent = pg_partition_root(%s) AND %s"             \
	" UNION SELECT a.child FROM reached r JOIN actions a ON a.parent = r.child"          \
	"  WHERE on_delete OR on_update) "                                                   \
	"SELECT NULL FROM reached WHERE child = pg_partition_root(%s)"

#define CHANGES_COLUMN                                                                   \
	"on_update AND EXISTS (SELECT FROM pg_attribute"                                     \
	" WHERE attrelid = confrelid AND attnum = ANY (confkey) AND attname = %s)"

/*
 * The numbers of a leaf's columns that a foreign key can refer to.  check_shards()
 * reports a shard whose foreign key acts on any other.
 */
List *
cascade_columns(ResultRelInfo *leaf)
{
	TupleDesc columns = RelationGetDescr(leaf->ri_RelationDesc);
	Relation table =
		leaf->ri_RootResultRelInfo ? leaf->ri_RootResultRelInfo->ri_RelationDesc : NULL;
	Bitmapset *unique =
		table ? RelationGetIndexAttrBitmap(table, INDEX_ATTR_BITMAP_KEY) : NULL;
	List *numbers = NIL;

	for (int i = 0; i < columns->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(columns, i);

		if (!column->attisdropped &&
			(unique == NULL ||
			 bms_is_member(attnameAttNum(table, NameStr(column->attname), false) -
							   FirstLowInvalidHeapAttributeNumber,
						   unique)))
			numbers = lappend_int(numbers, i + 1);
	}
	return numbers;
}

/* The names of those of the columns that the statement's SET can change. */
List *
columns_assigned(EState *estate, ResultRelInfo *leaf, List *numbers)
{
	Bitmapset *assigned = ExecGetUpdatedCols(leaf, estate);
	List *names = NIL;
	ListCell *cell;

	foreach(cell, numbers)
	{
		Form_pg_attribute column =
			TupleDescAttr(RelationGetDescr(leaf->ri_RelationDesc), lfirst_int(cell) - 1);

		if (column->attgenerated ||
			bms_is_member(column->attnum - FirstLowInvalidHeapAttributeNumber, assigned))
			names = lappend(names, NameStr(column->attname));
	}
	return names;
}

/* The names of those in which two versions of a row differ.  They last as a row does. */
List *
columns_changed(EState *estate, TupleTableSlot *old, TupleTableSlot *new, List *numbers)
{
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(estate));
	List *names = NIL;
	ListCell *cell;

	foreach(cell, numbers)
	{
		Form_pg_attribute column =
			TupleDescAttr(new->tts_tupleDescriptor, lfirst_int(cell) - 1);
		bool was_null;
		bool is_null;
		Datum before = slot_getattr(old, column->attnum, &was_null);
		Datum after = slot_getattr(new, column->attnum, &is_null);

		if (!was_null &&
			(is_null || !datum_image_eq(before, after, column->attbyval, column->attlen)))
			names = lappend(names, NameStr(column->attname));
	}
	MemoryContextSwitchTo(caller);
	return names;
}

static Cause *
find_cause(List *causes, const ShardWrite *write, const char *column)
{
	ListCell *cell;

	foreach(cell, causes)
	{
		Cause *cause = lfirst(cell);

		if (cause->server == write->server && cause->table == write->table &&
			strcmp(cause->column, column) == 0)
			return cause;
	}
	return NULL;
}

/* Adds a write's causes to a list of them, which is kept in "memory". */
void
cascade_note(List **causes, const ShardWrite *write, MemoryContext memory)
{
	MemoryContext caller = MemoryContextSwitchTo(memory);
	ListCell *cell;

	foreach(cell, write->causes)
	{
		Cause *cause = find_cause(*causes, write, lfirst(cell));

		if (cause == NULL)
		{
			cause = palloc(sizeof(Cause));
			*cause = (Cause){.server = write->server,
							 .table = write->table,
							 .leaf = write->leaf,
							 .column = pstrdup(lfirst(cell))};
			*causes = lappend(*causes, cause);
		}
		cause->command = Max(cause->command, write->command);
	}
	MemoryContextSwitchTo(caller);
}

static bool
ask_shard(const Cause *cause, Oid leaf, Oid user)
{
	const char *from = remote_name(cause->leaf);
	const char *to = remote_name(leaf);

	if (from == NULL || to == NULL)
		return true;
	return send_finds_row(
		leaf, user,
		psprintf(QUESTION, quote_literal_cstr(from),
				 strcmp(cause->column, CAUSE_DELETE) == 0
					 ? "on_delete"
					 : psprintf(CHANGES_COLUMN, quote_literal_cstr(cause->column)),
				 quote_literal_cstr(to)));
}

static bool
reaches(Cause *cause, Oid leaf, Oid user)
{
	MemoryContext caller;
	List **answers;
	Oid table;

	if (list_member_oid(cause->spared, leaf) || list_member_oid(cause->reached, leaf))
		return list_member_oid(cause->reached, leaf);
	table = get_rel_relispartition(leaf) ? get_partition_parent(leaf, true) : leaf;
	answers =
		list_member_oid(cause->reached, table) ||
				(!list_member_oid(cause->spared, table) && ask_shard(cause, leaf, user))
			? &cause->reached
			: &cause->spared;
	caller = MemoryContextSwitchTo(GetMemoryChunkContext(cause));
	*answers = lappend_oid(list_append_unique_oid(*answers, table), leaf);
	MemoryContextSwitchTo(caller);
	return answers == &cause->reached;
}

/* Can one of the causes, of this command or a later one, have changed the leaf's rows? */
bool
cascade_reaches(List *causes, CommandId since, Oid leaf, Oid server, Oid user)
{
	ListCell *cell;

	foreach(cell, causes)
	{
		Cause *cause = lfirst(cell);

		if (cause->server == server && cause->command >= since &&
			reaches(cause, leaf, user))
			return true;
	}
	return false;
}
