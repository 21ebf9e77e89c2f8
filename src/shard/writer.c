/*
 * writer.c
 *		Stands between core and postgres_fdw for each row that is written to a shard.
 *
 * Core checks no row security policy for a row that it hands to a foreign table, so we
 * do.  We also tell reads.c and changes.c of each write, and give ON CONFLICT to
 * upsert.c.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "executor/executor.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"

#include "common/compat.h"
#include "upsert.h"
#include "writer.h"

/* Stands in for a foreign partition's callbacks. */
typedef struct LeafWriter
{
	FdwRoutine routine;
	FdwRoutine *next;
	ShardWrite write;
	Changes *changes;
	Upsert *upsert;
	List *referenced; /* for an UPDATE, the columns that a foreign key can refer to */
	AttrNumber ctid;  /* among the columns of its source, or a DELETE's */
} LeafWriter;

/* postgres_fdw gives zero for each of these, which defeats a test of a row's version. */
bool
refuse_transaction_columns(Node *node, void *context)
{
	if (node && IsA(node, Var) &&
		((Var *) node)->varattno <= MinTransactionIdAttributeNumber &&
		((Var *) node)->varattno >= MaxCommandIdAttributeNumber)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot read xmin, xmax, cmin or cmax of a row on a shard"),
				errhint("Keep a version number in a column."));
	return expression_tree_walker(node, refuse_transaction_columns, context);
}

ShardWrite
write_to(EState *estate, ResultRelInfo *leaf, CmdType type)
{
	ResultRelInfo *named = leaf->ri_RootResultRelInfo ? leaf->ri_RootResultRelInfo : leaf;
	Oid oid = RelationGetRelid(leaf->ri_RelationDesc);
	Oid user = write_user(named, estate);
	ShardWrite write = {
		.command = estate->es_output_cid,
		.table = RelationGetRelid(named->ri_RelationDesc),
		.leaf = oid,
		.server = GetForeignServerIdByRelId(oid),
		.user = OidIsValid(user) ? user : GetUserId(),
	};

	if (type == CMD_DELETE)
		write.causes = list_make1(CAUSE_DELETE);
	else if (type == CMD_UPDATE)
		write.causes = columns_assigned(estate, leaf, cascade_columns(leaf));
	return write;
}

static LeafWriter *
writer_of(const ResultRelInfo *leaf)
{
	return (LeafWriter *) leaf->ri_FdwRoutine;
}

static LeafWriter *
before_insert(ResultRelInfo *leaf)
{
	LeafWriter *writer = writer_of(leaf);

	changes_refuse_cascade(writer->changes, writer->write.leaf, writer->write.server,
						   writer->write.user);
	reads_before_write(&writer->write);
	return writer;
}

static TupleTableSlot *
insert_row(EState *estate, ResultRelInfo *leaf, TupleTableSlot *row,
		   TupleTableSlot *source)
{
	LeafWriter *writer;

	ExecWithCheckOptions(WCO_RLS_INSERT_CHECK, leaf, row, estate);
	writer = before_insert(leaf);
	row = writer->upsert ? upsert_row(writer->upsert, row)
						 : writer->next->ExecForeignInsert(estate, leaf, row, source);
	changes_note_write(writer->changes, &writer->write);
	if (row)
		changes_note_row(writer->changes, &writer->write, row);
	return row;
}

/*
 * postgres_fdw makes no batches of rows that have checks to pass.  The shard does not
 * say which rows of a batch an upsert's WHERE passed over, so all count as changed.
 */
static TupleTableSlot **
insert_rows(EState *estate, ResultRelInfo *leaf, TupleTableSlot **rows,
			TupleTableSlot **sources, int *count)
{
	LeafWriter *writer = before_insert(leaf);
	int sent = *count;
	TupleTableSlot **stored;

	Assert(leaf->ri_WithCheckOptions == NIL);
	stored = writer->upsert ? upsert_rows(writer->upsert, rows, count)
							: writer->next->ExecForeignBatchInsert(estate, leaf, rows,
																   sources, count);
	changes_note_write(writer->changes, &writer->write);
	for (int i = 0; i < sent; i++)
		changes_note_row(writer->changes, &writer->write, rows[i]);
	return stored;
}

/* Sends an UPDATE or DELETE of one row. */
static TupleTableSlot *
change_row(EState *estate, ResultRelInfo *leaf, TupleTableSlot *row,
		   TupleTableSlot *source, ExecForeignUpdate_function send)
{
	LeafWriter *writer = writer_of(leaf);
	bool lacks_ctid = true;
	Datum ctid =
		writer->ctid ? slot_getattr(source, writer->ctid, &lacks_ctid) : (Datum) 0;

	reads_before_write(&writer->write);
	row = send(estate, leaf, row, source);
	if (!lacks_ctid)
		changes_note_ctid(writer->changes, &writer->write,
						  (ItemPointer) DatumGetPointer(ctid), row != NULL);
	if (row)
		changes_note_write(writer->changes, &writer->write);
	return row;
}

static TupleTableSlot *
update_row(EState *estate, ResultRelInfo *leaf, TupleTableSlot *row,
		   TupleTableSlot *source)
{
	LeafWriter *writer = writer_of(leaf);

	ExecWithCheckOptions(WCO_RLS_UPDATE_CHECK, leaf, row, estate);

	/* A trigger can have changed any column. */
	writer->write.causes =
		columns_changed(estate, leaf->ri_oldTupleSlot, row, writer->referenced);
	row = change_row(estate, leaf, row, source, writer->next->ExecForeignUpdate);
	writer->write.causes = NIL;
	if (row)
		changes_note_row(writer->changes, &writer->write, row);
	return row;
}

static TupleTableSlot *
delete_row(EState *estate, ResultRelInfo *leaf, TupleTableSlot *row,
		   TupleTableSlot *source)
{
	return change_row(estate, leaf, row, source,
					  writer_of(leaf)->next->ExecForeignDelete);
}

static void
end_insert(EState *estate, ResultRelInfo *leaf)
{
	LeafWriter *writer = writer_of(leaf);

	if (writer->upsert)
		upsert_end(writer->upsert);
	if (writer->next->EndForeignInsert)
		writer->next->EndForeignInsert(estate, leaf);
}

/* "notes_keys" says that an upsert could meet a row that is written here. */
void
writer_begin(ModifyTableState *modify, ResultRelInfo *leaf, Changes *changes,
			 bool notes_keys)
{
	const ModifyTable *plan = (ModifyTable *) modify->ps.plan;
	Relation table = modify->rootResultRelInfo->ri_RelationDesc;
	LeafWriter *writer = palloc(sizeof(LeafWriter));
	ShardWrite *write = &writer->write;

	(void) refuse_transaction_columns((Node *) leaf->ri_returningList, NULL);
	*writer = (LeafWriter){
		.routine = *leaf->ri_FdwRoutine,
		.next = leaf->ri_FdwRoutine,

		/* update_row() finds the causes for each row. */
		.write = write_to(modify->ps.state, leaf,
						  modify->operation == CMD_DELETE ? CMD_DELETE : CMD_INSERT),
		.changes = changes,
		.referenced = modify->operation == CMD_UPDATE ? cascade_columns(leaf) : NIL,
		.ctid = ExecFindJunkAttributeInTlist(outerPlan(plan)->targetlist, "ctid"),
	};
	if (notes_keys && table != leaf->ri_RelationDesc)
		write->key =
			get_attnum(write->leaf,
					   get_attname(write->table,
								   RelationGetPartitionKey(table)->partattrs[0], false));
	writer->routine.ExecForeignInsert = insert_row;
	writer->routine.ExecForeignBatchInsert = insert_rows;
	writer->routine.ExecForeignUpdate = update_row;
	writer->routine.ExecForeignDelete = delete_row;
	writer->routine.EndForeignInsert = end_insert;
	leaf->ri_FdwRoutine = &writer->routine;

	/* ON CONFLICT reads the partition. */
	if (plan->onConflictAction != ONCONFLICT_NONE)
		reads_refuse_other_mapping(write->leaf, write->server, write->user);
	if (plan->arbiterIndexes != NIL)
		writer->upsert = upsert_begin(modify, leaf, writer->next, write, changes);
}

bool
has_writer(const ResultRelInfo *leaf)
{
	return leaf->ri_FdwRoutine->ExecForeignInsert == insert_row;
}

/* Called once the shard has run a whole UPDATE or DELETE. */
void
writer_note_whole(const ResultRelInfo *leaf, const ShardWrite *write)
{
	if (has_writer(leaf))
		changes_note_write(writer_of(leaf)->changes, write);
	else
		reads_after_write(write);
}
