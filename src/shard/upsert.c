/*
 * upsert.c
 *		INSERT ... ON CONFLICT, with a target, for one foreign partition.
 *
 * Core has computed the row, with its defaults, and goes on to RETURNING with what we
 * hand back.
 *
 * Where it can, the shard gets the whole ON CONFLICT clause.  That will not do if a
 * policy or a trigger here must see the old row, or an expression cannot be sent.  Then
 * we take core's steps one by one: insert if there is no conflict, else lock and fetch
 * the row, compute the new one here, and update.  The shard's transaction is at least
 * REPEATABLE READ, so a row that changes between the steps raises an error there.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/sysattr.h"
#include "access/tupconvert.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "executor/nodeModifyTable.h"
#include "foreign/foreign.h"
#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "deparse.h"
#include "planner/planner.h"
#include "send.h"
#include "upsert.h"

struct Upsert
{
	Destination to;
	ModifyTable *plan;
	ResultRelInfo *leaf;
	char *name;	   /* on the shard */
	List *columns; /* the leaf's, by number */
	List *target;  /* those of the conflict's index */
	List *matches; /* for each of those, SQL that compares it with a parameter */
	bool nulls_conflict;
	const ShardWrite *write;
	Changes *changes;
	List *referenced; /* the columns that a foreign key can refer to */

	RowStatement proposal;
	ResultRelInfo *insert; /* the same, prepared; NULL if there is only one row */

	/* For going step by step. */
	ResultRelInfo *lock;
	ResultRelInfo *update;
	bool has_after_insert_trigger;
	TupleTableSlot *old_row;
	TupleTableSlot *ctid;
	TupleTableSlot *old_in_parent;
	TupleTableSlot *new_in_parent;
};

static Form_pg_attribute
column_of(const Upsert *upsert, int number)
{
	return TupleDescAttr(RelationGetDescr(upsert->leaf->ri_RelationDesc), number - 1);
}

static const char *
column_name(const Upsert *upsert, int number)
{
	return quote_identifier(NameStr(column_of(upsert, number)->attname));
}

static char *
column_list(const Upsert *upsert, List *numbers)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, numbers)
		appendStringInfo(&sql, "%s%s", sql.len > 0 ? ", " : "",
						 column_name(upsert, lfirst_int(cell)));
	return sql.data;
}

/* postgres_fdw numbers its parameters so, and sends none for a generated column. */
static char *
value_list(const Upsert *upsert, int first)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, upsert->columns)
	{
		appendStringInfoString(&sql, sql.len > 0 ? ", " : "");
		if (column_of(upsert, lfirst_int(cell))->attgenerated)
			appendStringInfoString(&sql, "DEFAULT");
		else
			appendStringInfo(&sql, "$%d", first++);
	}
	return sql.data;
}

static void
refuse(const Upsert *upsert, const char *reason)
{
	ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg("cannot use this ON CONFLICT clause on foreign partition \"%s\"",
				   RelationGetRelationName(upsert->leaf->ri_RelationDesc)),
			errdetail_internal("%s", reason),
			errhint("Run the statement on the shard itself."));
}

static char *
operator_sql(Oid operator)
{
	Form_pg_operator form = (Form_pg_operator) GETSTRUCT(
		SearchSysCacheCopy1(OPEROID, ObjectIdGetDatum(operator)));

	return psprintf("OPERATOR(%s.%s)",
					quote_identifier(get_namespace_name(form->oprnamespace)),
					NameStr(form->oprname));
}

/* All the indexes that core has inferred have the same columns. */
static void
read_target(Upsert *upsert)
{
	Relation index =
		index_open(linitial_oid(upsert->plan->arbiterIndexes), AccessShareLock);

	if (RelationGetIndexExpressions(index) != NIL ||
		RelationGetIndexPredicate(index) != NIL || index->rd_index->indisexclusion)
		refuse(upsert, "The conflict's index is not a unique index on plain columns.");
	upsert->nulls_conflict = index->rd_index->indnullsnotdistinct;
	for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++)
	{
		int number = get_attnum(RelationGetRelid(upsert->leaf->ri_RelationDesc),
								get_attname(index->rd_index->indrelid,
											index->rd_index->indkey.values[i], false));
		const char *name = column_name(upsert, number);
		char *match = psprintf("%s %s $%d", name,
							   operator_sql(get_opfamily_member(
								   index->rd_opfamily[i], index->rd_opcintype[i],
								   index->rd_opcintype[i], BTEqualStrategyNumber)),
							   i + 1);

		if (column_of(upsert, number)->attgenerated)
			refuse(upsert, "The conflict's index has a generated column.");
		if (upsert->nulls_conflict && !column_of(upsert, number)->attnotnull)
			match = psprintf("(%s OR %s IS NULL AND $%d IS NULL)", match, name, i + 1);
		upsert->target = lappend_int(upsert->target, number);
		upsert->matches = lappend(upsert->matches, match);
	}
	index_close(index, NoLock);
}

/* Has a statement return the row and its ctid. */
static List *
returned_columns(const Upsert *upsert)
{
	return lappend_int(list_copy(upsert->columns), SelfItemPointerAttributeNumber);
}

static char *
returning_sql(const Upsert *upsert)
{
	return psprintf("%s, ctid", column_list(upsert, upsert->columns));
}

static RowStatement
insert_statement(const Upsert *upsert, const char *action)
{
	const ResultRelInfo *leaf = upsert->leaf;
	char *head = psprintf("INSERT INTO %s AS existing (%s) VALUES (%s)", upsert->name,
						  column_list(upsert, upsert->columns), value_list(upsert, 1));
	RowStatement insert = {
		.type = CMD_INSERT,
		.sql = psprintf("%s ON CONFLICT (%s) DO %s", head,
						column_list(upsert, upsert->target), action),
		.parameters = upsert->columns,
		.values_end = (int) strlen(head),
	};

	if (leaf->ri_projectReturning || leaf->ri_WithCheckOptions != NIL ||
		upsert->has_after_insert_trigger)
	{
		insert.sql = psprintf("%s RETURNING %s", insert.sql, returning_sql(upsert));
		insert.returned = returned_columns(upsert);
	}
	return insert;
}

static bool
coordinator_must_see_update(const Upsert *upsert)
{
	const TriggerDesc *triggers = upsert->leaf->ri_TrigDesc;
	ListCell *cell;

	foreach(cell, upsert->leaf->ri_WithCheckOptions)
	{
		if (lfirst_node(WithCheckOption, cell)->kind != WCO_VIEW_CHECK)
			return true;
	}
	return upsert->to.modify->mt_oc_transition_capture != NULL ||
		   (triggers &&
			(triggers->trig_update_before_row || triggers->trig_update_after_row ||
			 triggers->trig_insert_after_row));
}

/* The text of "UPDATE SET ... WHERE ...", or NULL if the shard cannot be given it. */
static char *
update_action(Upsert *upsert)
{
	const ModifyTable *plan = upsert->plan;
	ResultRelInfo *parent = upsert->to.modify->rootResultRelInfo;
	Oid table = RelationGetRelid(parent->ri_RelationDesc);
	Oid leaf = RelationGetRelid(upsert->leaf->ri_RelationDesc);
	Deparser deparser = {.evaluator = &upsert->to.modify->ps, .is_guarded = true};
	StringInfoData sql;
	ListCell *cell;

	if (coordinator_must_see_update(upsert) ||
		has_exec_param((Node *) list_make2(plan->onConflictSet, plan->onConflictWhere),
					   NULL))
		return NULL;
	deparse_add_table(&deparser, (int) parent->ri_RangeTableIndex, table, "existing");
	deparse_add_table(&deparser, INNER_VAR, table, "excluded");
	deparse_add_server(&deparser, GetForeignServerIdByRelId(leaf));

	initStringInfo(&sql);
	foreach(cell, plan->onConflictSet)
	{
		Var *value = (Var *) lfirst_node(TargetEntry, cell)->expr;
		int number = list_nth_int(plan->onConflictCols, foreach_current_index(cell));
		char *name = get_attname(table, (AttrNumber) number, false);

		/* We must know which row was affected, without being told. */
		if (list_member_int(upsert->target, get_attnum(leaf, name)) &&
			!(IsA(value, Var) && value->varattno == number))
			return NULL;
		appendStringInfo(&sql, "%s%s = %s", sql.len > 0 ? ", " : "UPDATE SET ",
						 quote_identifier(name), deparse(&deparser, (Node *) value));
	}
	foreach(cell, (List *) plan->onConflictWhere)
		appendStringInfo(&sql, " %s %s",
						 foreach_current_index(cell) > 0 ? "AND" : "WHERE",
						 deparse(&deparser, lfirst(cell)));
	return deparser.failed ? NULL : finish_sql(sql.data, NIL);
}

static void
begin_steps(Upsert *upsert)
{
	EState *estate = upsert->to.modify->ps.state;
	TupleDesc parent =
		RelationGetDescr(upsert->to.modify->rootResultRelInfo->ri_RelationDesc);
	TupleDesc ctid = CreateTemplateTupleDesc(1);
	StringInfoData lock;
	ListCell *cell;

	initStringInfo(&lock);
	appendStringInfo(&lock, "SELECT %s FROM %s", returning_sql(upsert), upsert->name);
	foreach(cell, upsert->matches)
		appendStringInfo(&lock, " %s %s",
						 foreach_current_index(cell) > 0 ? "AND" : "WHERE",
						 (char *) lfirst(cell));
	appendStringInfoString(&lock, " FOR NO KEY UPDATE");
	upsert->lock = send_prepare(&upsert->to, &(RowStatement){
												 .type = CMD_INSERT,
												 .sql = lock.data,
												 .parameters = upsert->target,
												 .returned = returned_columns(upsert),
											 });
	upsert->update = send_prepare(
		&upsert->to,
		&(RowStatement){
			.type = CMD_UPDATE,
			.sql = psprintf("UPDATE %s SET (%s) = ROW(%s) WHERE ctid = $1 RETURNING %s",
							upsert->name, column_list(upsert, upsert->columns),
							value_list(upsert, 2), returning_sql(upsert)),
			.parameters = upsert->columns,
			.returned = returned_columns(upsert),
		});

	TupleDescInitEntry(ctid, 1, NULL, TIDOID, -1, 0);
	upsert->ctid = ExecInitExtraTupleSlot(estate, ctid, &TTSOpsVirtual);
	upsert->old_row = ExecInitExtraTupleSlot(
		estate, RelationGetDescr(upsert->leaf->ri_RelationDesc), &TTSOpsHeapTuple);
	upsert->old_in_parent = ExecInitExtraTupleSlot(estate, parent, &TTSOpsVirtual);
	upsert->new_in_parent = ExecInitExtraTupleSlot(estate, parent, &TTSOpsVirtual);
	upsert->leaf->ri_BatchSize = 1;
}

bool
inserts_one_row(const ModifyTableState *modify)
{
	const Plan *source = outerPlan(modify->ps.plan);

	return IsA(source, Result) && outerPlan(source) == NULL;
}

/*
 * Core has prepared the partition for a plain INSERT, which is never sent.  "write" is
 * told what the shard's DO UPDATE can cause.
 */
Upsert *
upsert_begin(ModifyTableState *modify, ResultRelInfo *leaf, FdwRoutine *fdw,
			 ShardWrite *write, Changes *changes)
{
	Upsert *upsert = palloc(sizeof(Upsert));
	Oid oid = RelationGetRelid(leaf->ri_RelationDesc);
	bool has_one_row = inserts_one_row(modify);
	const char *action = "NOTHING";

	*upsert = (Upsert){
		.to = {modify, leaf->ri_RelationDesc, fdw},
		.plan = (ModifyTable *) modify->ps.plan,
		.leaf = leaf,
		.write = write,
		.changes = changes,
		.has_after_insert_trigger =
			leaf->ri_TrigDesc && leaf->ri_TrigDesc->trig_insert_after_row,
	};
	if (!is_shard_leaf(oid) || (upsert->name = remote_name(oid)) == NULL)
		refuse(upsert, "It does not use postgres_fdw, or it renames a column.");
	for (int i = 1; i <= RelationGetNumberOfAttributes(leaf->ri_RelationDesc); i++)
	{
		if (!column_of(upsert, i)->attisdropped)
			upsert->columns = lappend_int(upsert->columns, i);
	}
	read_target(upsert);

	if (upsert->plan->onConflictAction == ONCONFLICT_UPDATE)
	{
		if (leaf->ri_projectReturning && returns_old_row(leaf->ri_projectReturning))
			refuse(upsert, "RETURNING refers to the old row.");
		upsert->referenced = cascade_columns(leaf);
		if ((action = update_action(upsert)) == NULL)
		{
			action = "NOTHING";
			begin_steps(upsert);
		}
		else
			write->causes =
				columns_assigned(modify->ps.state, leaf,
								 list_difference_int(upsert->referenced, upsert->target));
	}
	upsert->proposal = insert_statement(upsert, action);
	if (has_one_row)
		leaf->ri_BatchSize = 1;
	else
		upsert->insert = send_prepare(&upsert->to, &upsert->proposal);
	return upsert;
}

static void
refuse_if_affected(Upsert *upsert, TupleTableSlot *row)
{
	if (upsert->plan->onConflictAction == ONCONFLICT_UPDATE)
		changes_refuse_second(upsert->changes, upsert->write, row);
}

static TupleTableSlot *
in_parent(const Upsert *upsert, TupleTableSlot *row, TupleTableSlot *result)
{
	TupleConversionMap *map = ExecGetChildToRootMap(upsert->leaf);

	result = map ? execute_attr_map_slot(map->attrMap, row, result)
				 : ExecCopySlot(result, row);
	result->tts_tableOid = RelationGetRelid(upsert->leaf->ri_RelationDesc);
	return result;
}

/* Replaces a proposed row by what SET makes of it; returns false if WHERE says no. */
static bool
compute_update(Upsert *upsert, TupleTableSlot *row)
{
	EState *estate = upsert->to.modify->ps.state;
	ExprContext *context = upsert->to.modify->ps.ps_ExprContext;
	OnConflictSetState *set = upsert->to.modify->rootResultRelInfo->ri_onConflict;
	TupleConversionMap *map = root_to_leaf_map(upsert->leaf, estate);
	TupleTableSlot *result;

	/* First, so that WHERE never meets a row that a policy hides. */
	ExecWithCheckOptions(WCO_RLS_CONFLICT_CHECK, upsert->leaf, upsert->old_row, estate);
	context->ecxt_scantuple = in_parent(upsert, upsert->old_row, upsert->old_in_parent);
	context->ecxt_innertuple = in_parent(upsert, row, upsert->new_in_parent);
	context->ecxt_outertuple = NULL;
	if (!ExecQual(set->oc_WhereClause, context))
		return false;

	/* The result must not point into the row that it is about to replace. */
	result = ExecProject(set->oc_ProjInfo);
	ExecMaterializeSlot(result);
	if (map)
		ExecMaterializeSlot(execute_attr_map_slot(map->attrMap, result, row));
	else
		ExecCopySlot(row, result);
	return true;
}

static TupleTableSlot *
update_in_steps(Upsert *upsert, TupleTableSlot *row)
{
	ModifyTableState *modify = upsert->to.modify;
	EState *estate = modify->ps.state;
	ResultRelInfo *leaf = upsert->leaf;
	const TupleConstr *constraints = RelationGetDescr(leaf->ri_RelationDesc)->constr;
	ShardWrite write = *upsert->write;
	HeapTuple old_row;

	ExecCopySlot(upsert->old_row, row);
	if (!upsert->to.fdw->ExecForeignInsert(estate, upsert->lock, upsert->old_row, NULL))
		refuse(upsert, "The shard did not insert the row, and has none with its key.");
	if (!compute_update(upsert, row))
		return NULL;
	old_row = ExecFetchSlotHeapTuple(upsert->old_row, false, NULL);
	row->tts_tableOid = old_row->t_tableOid = RelationGetRelid(leaf->ri_RelationDesc);

	if (leaf->ri_TrigDesc && leaf->ri_TrigDesc->trig_update_before_row &&
		!before_foreign_update(estate, &modify->mt_epqstate, leaf, old_row, row))
		return NULL;
	if (constraints && constraints->has_generated_stored)
		ExecComputeStoredGenerated(leaf, estate, row, CMD_UPDATE);
	ExecWithCheckOptions(WCO_RLS_UPDATE_CHECK, leaf, row, estate);

	ExecClearTuple(upsert->ctid);
	upsert->ctid->tts_values[0] = PointerGetDatum(&old_row->t_self);
	upsert->ctid->tts_isnull[0] = false;
	write.causes = columns_changed(estate, upsert->old_row, row, upsert->referenced);
	reads_before_write(&write);
	row = upsert->to.fdw->ExecForeignUpdate(estate, upsert->update, row,
											ExecStoreVirtualTuple(upsert->ctid));
	changes_note_ctid(upsert->changes, &write, &old_row->t_self, row != NULL);
	if (row == NULL)
		return NULL;
	changes_note_write(upsert->changes, &write);
	ExecARUpdateTriggers(estate, leaf, NULL, NULL, NULL, old_row, row, NIL,
						 modify->mt_oc_transition_capture, false);
	return row;
}

/* Returns the row as it was stored, or NULL if nothing was done. */
TupleTableSlot *
upsert_row(Upsert *upsert, TupleTableSlot *row)
{
	TupleTableSlot *stored;

	refuse_if_affected(upsert, row);
	stored = upsert->insert ? upsert->to.fdw->ExecForeignInsert(
								  upsert->to.modify->ps.state, upsert->insert, row, NULL)
							: send_once(&upsert->to, &upsert->proposal, row);

	/* Core takes any row that we return for an inserted one.  The flag is our copy's. */
	if (upsert->has_after_insert_trigger)
		upsert->leaf->ri_TrigDesc->trig_insert_after_row = stored != NULL;
	if (stored == NULL && upsert->update)
		stored = update_in_steps(upsert, row);
	return stored;
}

TupleTableSlot **
upsert_rows(Upsert *upsert, TupleTableSlot **rows, int *count)
{
	for (int i = 0; i < *count; i++)
		refuse_if_affected(upsert, rows[i]);
	return upsert->to.fdw->ExecForeignBatchInsert(upsert->to.modify->ps.state,
												  upsert->insert, rows, NULL, count);
}

void
upsert_end(Upsert *upsert)
{
	ResultRelInfo *statements[] = {upsert->insert, upsert->lock, upsert->update};

	for (size_t i = 0; i < lengthof(statements); i++)
	{
		if (statements[i])
			upsert->to.fdw->EndForeignModify(upsert->to.modify->ps.state, statements[i]);
	}
}
