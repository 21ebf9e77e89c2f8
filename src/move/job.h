/*
 * job.h
 *		The durable record of a concurrent move, and its scaffolding.
 */
#ifndef PREFIXROUTE_JOB_H
#define PREFIXROUTE_JOB_H

#include "access/tupdesc.h"
#include "nodes/pg_list.h"
#include "utils/relcache.h"

#pragma GCC visibility push(hidden)

/* How the names of a job's logs start. */
#define LOG_NAME "prefixroute_log"

typedef struct Job
{
	char *id;
	Oid schema;
	Oid progress; /* the table of that name */
} Job;

/* A backend runs one job at a time: the one that it last created or claimed. */
extern const Job *job_create(const char *description);
extern const Job *job_claim(int id);
extern const Job *job_current(void);
extern void job_enter_phase(const char *phase);
extern void job_count_rows(int64 rows);
extern void job_step_done(void);
extern List *job_scaffolding(void);
extern void job_drop(bool is_finished);
extern void job_release(void);

extern Oid create_job_table(Oid schema, const char *name, TupleDesc columns);
extern void drop_job_tables(List *tables);
extern void append_row(Relation table, Datum *values, bool *nulls);
extern void keep_out_of_dumps(Oid catalog, Oid object, bool is_kept_out);

#pragma GCC visibility pop

#endif
