/*
 * deparse.h
 *		Writes expressions as SQL that means the same on a shard.
 */
#ifndef PREFIXROUTE_DEPARSE_H
#define PREFIXROUTE_DEPARSE_H

#include "nodes/execnodes.h"
#include "nodes/pathnodes.h"

#pragma GCC visibility push(hidden)

/* One statement that is being written. */
typedef struct Deparser
{
	PlannerInfo *root; /* NULL in the executor */

	/* If this is set, values are computed now and written as literals. */
	PlanState *evaluator;

	List *parameters; /* otherwise, the expressions for $1, $2 and so on */
	bool failed;	  /* something cannot be sent, and the text is of no use */

	/* One server might never compute this part, so it must raise no error here. */
	bool is_guarded;

	/* The rest is private. */
	List *varnos;
	List *aliases;
	List *entries;
	List *context;
	List *servers;
	List *extensions; /* that all the servers list */
	List *column_types;
	List *column_collations;
} Deparser;

extern void deparse_add_table(Deparser *deparser, int varno, Oid table, char *alias);
extern void deparse_add_server(Deparser *deparser, Oid server);
extern char *deparse(Deparser *deparser, Node *expression);
extern bool is_statement_value(Node *expression);
extern bool names_local_object(const Node *value);
extern char *remote_name(Oid leaf);
extern char *finish_sql(const char *sql, List *names);
extern const char *option_value(List *options, const char *name);

#pragma GCC visibility pop

#endif
