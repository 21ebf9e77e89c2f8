/*
 * job.c
 *		The durable record of a concurrent move, and its scaffolding.
 *
 * A job is a schema, prefixroute_move_ID, whose comment says what was asked for.  It
 * holds the job's progress, its logs, and the new partitions until they are swapped in.
 * No role has USAGE on it, so no one can change those.  One table of all jobs would be
 * simpler, but every publication FOR ALL TABLES would include it, for good.
 *
 * A job is running while some backend holds a session lock on it.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/heap.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_type.h"
#include "catalog/toasting.h"
#include "commands/comment.h"
#include "commands/extension.h"
#include "commands/tablecmds.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "job.h"
#include "move.h"

PG_FUNCTION_INFO_V1(prefixroute_job_progress);

#define SCHEMA_NAME "prefixroute_move_%s"
#define PROGRESS_NAME "prefixroute_progress"
#define ROWS_BETWEEN_REPORTS 32768

/*
 * A copy is one long transaction, so its progress must be read before it commits.  Each
 * report is a new row, which readers take whether or not it is committed.
 */
typedef struct Progress
{
	int64 turn;		 /* the greatest is the latest */
	int64 rows;		 /* copied so far */
	int64 rows_kept; /* of those, in steps that are finished */
	NameData phase;
} Progress;

static Job job;
static Progress progress;
static int64 rows_reported;

/* pg_dump leaves out the members of an extension. */
void
keep_out_of_dumps(Oid catalog, Oid object, bool is_kept_out)
{
	Oid extension = get_extension_oid(EXTENSION_NAME, false);

	if (is_kept_out)
		recordDependencyOn(&(ObjectAddress){catalog, object, 0},
						   &(ObjectAddress){ExtensionRelationId, extension, 0},
						   DEPENDENCY_EXTENSION);
	else
		deleteDependencyRecordsForClass(catalog, object, ExtensionRelationId,
										DEPENDENCY_EXTENSION);
}

/*
 * Counting as a rewrite of some table keeps it out of logical decoding, and row security
 * keeps out pg_read_all_data.  The caller works as a superuser.
 */
Oid
create_job_table(Oid schema, const char *name, TupleDesc columns)
{
	AlterTableCmd *command = makeNode(AlterTableCmd);
	Oid table = heap_create_with_catalog(
		name, schema, InvalidOid, InvalidOid, InvalidOid, InvalidOid,
		BOOTSTRAP_SUPERUSERID, HEAP_TABLE_AM_OID, columns, NIL, RELKIND_RELATION,
		RELPERSISTENCE_PERMANENT, false, false, ONCOMMIT_NOOP, (Datum) 0, false, false,
		true, NamespaceRelationId, NULL);

	CommandCounterIncrement();
	NewRelationCreateToastTable(table, (Datum) 0);
	command->subtype = AT_EnableRowSecurity;
	AlterTableInternal(table, list_make1(command), false);
	keep_out_of_dumps(RelationRelationId, table, true);
	CommandCounterIncrement();
	return table;
}

void
drop_job_tables(List *tables)
{
	ObjectAddresses *doomed = new_object_addresses();
	ListCell *cell;

	foreach(cell, tables)
	{
		keep_out_of_dumps(RelationRelationId, lfirst_oid(cell), false);
		add_exact_object_address(
			&(ObjectAddress){RelationRelationId, lfirst_oid(cell), 0}, doomed);
	}
	CommandCounterIncrement();
	performMultipleDeletions(doomed, DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

/* For a table that create_job_table() made. */
void
append_row(Relation table, Datum *values, bool *nulls)
{
	HeapTuple tuple = heap_form_tuple(RelationGetDescr(table), values, nulls);

	heap_insert(table, tuple, GetCurrentCommandId(true), HEAP_INSERT_NO_LOGICAL, NULL);
	heap_freetuple(tuple);
}

static List *
tables_in(Oid schema)
{
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	List *tables = NIL;
	ScanKeyData key;
	TableScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_class_relnamespace, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(schema));
	scan = table_beginscan_catalog(catalog, 1, &key);
	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_class row = (Form_pg_class) GETSTRUCT(tuple);

		if (row->relkind == RELKIND_RELATION || row->relkind == RELKIND_PARTITIONED_TABLE)
			tables = lappend_oid(tables, row->oid);
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
	return tables;
}

/* Returns false if there is no such job.  Anyone's schema can have the name. */
static bool
find_job(char *id, Job *found)
{
	found->id = id;
	found->schema = get_namespace_oid(psprintf(SCHEMA_NAME, id), true);
	found->progress = get_relname_relid(PROGRESS_NAME, found->schema);
	return OidIsValid(found->progress) &&
		   getExtensionOfObject(NamespaceRelationId, found->schema) ==
			   get_extension_oid(EXTENSION_NAME, false);
}

static Progress
read_progress(Oid oid)
{
	Relation table = try_table_open(oid, AccessShareLock);
	Progress latest = {.phase = {"prepare"}};
	TableScanDesc scan;
	TupleTableSlot *row;

	if (table == NULL)
		return latest;
	scan = table_beginscan(table, SnapshotAny, 0, NULL);
	row = table_slot_create(table, NULL);
	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		Datum *values = row->tts_values;

		slot_getallattrs(row);
		if (DatumGetInt64(values[0]) > latest.turn)
			latest = (Progress){DatumGetInt64(values[0]), DatumGetInt64(values[1]),
								DatumGetInt64(values[2]), *DatumGetName(values[3])};
	}
	ExecDropSingleTupleTableSlot(row);
	table_endscan(scan);
	table_close(table, AccessShareLock);
	return latest;
}

static void
report_progress(void)
{
	Relation table = table_open(job.progress, RowExclusiveLock);

	append_row(table,
			   (Datum[]){Int64GetDatum(++progress.turn), Int64GetDatum(progress.rows),
						 Int64GetDatum(progress.rows_kept),
						 NameGetDatum(&progress.phase)},
			   (bool[4]){false});
	table_close(table, RowExclusiveLock);
	rows_reported = progress.rows;
}

static Oid
create_progress_table(Oid schema)
{
	TupleDesc columns = CreateTemplateTupleDesc(4);

	TupleDescInitEntry(columns, 1, "turn", INT8OID, -1, 0);
	TupleDescInitEntry(columns, 2, "rows", INT8OID, -1, 0);
	TupleDescInitEntry(columns, 3, "rows_kept", INT8OID, -1, 0);
	TupleDescInitEntry(columns, 4, "phase", NAMEOID, -1, 0);
	return create_job_table(schema, PROGRESS_NAME, columns);
}

/* Core's own locks on a schema have no sub-identifier.  An error releases this one. */
static LOCKTAG *
running_lock(void)
{
	static LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, NamespaceRelationId, job.schema, 1);
	return &tag;
}

const Job *
job_create(const char *description)
{
	Caller caller = become_role(BOOTSTRAP_SUPERUSERID);

	do
		job.id = query_value("SELECT nextval('prefixroute._move_ids')", NULL);
	while (OidIsValid(get_namespace_oid(psprintf(SCHEMA_NAME, job.id), true)));

	/* As for a temporary schema, no default privileges apply. */
	job.schema =
		NamespaceCreate(psprintf(SCHEMA_NAME, job.id), BOOTSTRAP_SUPERUSERID, true);
	CommandCounterIncrement();
	CreateComments(job.schema, NamespaceRelationId, 0, description);
	keep_out_of_dumps(NamespaceRelationId, job.schema, true);
	job.progress = create_progress_table(job.schema);
	resume_caller(caller);

	(void) LockAcquire(running_lock(), ExclusiveLock, true, false);
	progress = (Progress){0};
	return &job;
}

/* Takes over an interrupted job.  The caller has checked that it may. */
const Job *
job_claim(int id)
{
	char *name = psprintf("%d", id);

	if (find_job(name, &job) &&
		LockAcquire(running_lock(), ExclusiveLock, true, true) == LOCKACQUIRE_NOT_AVAIL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE), errmsg("move %d is running", id),
				errhint("Interrupt it with pg_cancel_backend() first.  The view "
						"prefixroute.moves has its pid."));
	AcceptInvalidationMessages();
	if (!find_job(name, &job))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("move %d has ended", id));
	progress = read_progress(job.progress);
	progress.rows = progress.rows_kept;
	return &job;
}

const Job *
job_current(void)
{
	return &job;
}

void
job_release(void)
{
	(void) LockRelease(running_lock(), ExclusiveLock, true);
}

void
job_enter_phase(const char *phase)
{
	if (namestrcmp(&progress.phase, phase) == 0)
		return;
	namestrcpy(&progress.phase, phase);
	report_progress();
	progress_notice("move %s: %s, with %lld rows copied", job.id, phase,
					(long long) progress.rows);
}

void
job_count_rows(int64 rows)
{
	progress.rows += rows;
	if (progress.rows - rows_reported >= ROWS_BETWEEN_REPORTS)
		report_progress();
}

void
job_step_done(void)
{
	progress.rows_kept = progress.rows;
	report_progress();
}

/* The tables that an unfinished step has left. */
List *
job_scaffolding(void)
{
	return list_delete_oid(tables_in(job.schema), job.progress);
}

/* The scaffolding is gone by now. */
void
job_drop(bool is_finished)
{
	Caller caller = become_role(BOOTSTRAP_SUPERUSERID);

	if (is_finished)
		(void) query_value(
			"SELECT prefixroute._record_finished_job($1::integer, $2::bigint)", job.id,
			psprintf(INT64_FORMAT, progress.rows), NULL);
	drop_job_tables(list_make1_oid(job.progress));
	keep_out_of_dumps(NamespaceRelationId, job.schema, false);
	CommandCounterIncrement();
	performDeletion(&(ObjectAddress){NamespaceRelationId, job.schema, 0}, DROP_RESTRICT,
					PERFORM_DELETION_INTERNAL);
	resume_caller(caller);
}

/*
 * _job_progress(id integer) returns (phase, rows_copied, backlog)
 *
 * The counts tell no more than pg_stat_all_tables does.  No lock outlasts the call, so
 * watching a move cannot hold it up.
 */
Datum
prefixroute_job_progress(PG_FUNCTION_ARGS)
{
	int64 backlog = 0;
	Progress latest;
	TupleDesc columns;
	ListCell *cell;
	Job found;

	if (!find_job(psprintf("%d", PG_GETARG_INT32(0)), &found))
		PG_RETURN_NULL();
	latest = read_progress(found.progress);
	foreach(cell, tables_in(found.schema))
	{
		char *name = get_rel_name(lfirst_oid(cell));

		if (name && strncmp(name, LOG_NAME, strlen(LOG_NAME)) == 0 &&
			get_rel_relkind(lfirst_oid(cell)) == RELKIND_RELATION)
			backlog += count_rows(lfirst_oid(cell), PG_INT64_MAX);
	}
	if (get_call_result_type(fcinfo, NULL, &columns) != TYPEFUNC_COMPOSITE)
		elog(ERROR, "return type must be a row type");
	PG_RETURN_DATUM(HeapTupleGetDatum(
		heap_form_tuple(columns,
						(Datum[]){CStringGetTextDatum(NameStr(latest.phase)),
								  Int64GetDatum(latest.rows), Int64GetDatum(backlog)},
						(bool[3]){false})));
}
