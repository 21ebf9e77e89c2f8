/*
 * whole.h
 *		Runs a SELECT whole on a shard, when all its rows are there.
 *
 * whole_path.c finds that a query level is confined to one partition of each of its
 * tables, whole_sql.c writes its SQL, and whole_scan.c sends that through postgres_fdw.
 */
#ifndef PREFIXROUTE_WHOLE_H
#define PREFIXROUTE_WHOLE_H

#include "nodes/extensible.h"

#include "deparse.h"

#pragma GCC visibility push(hidden)

/* The members of the plan's custom_private. */
typedef enum WholePrivate
{
	WHOLE_SQL,		  /* String, with {n} for the leaf of table n */
	WHOLE_PARAMETERS, /* Integer: how many of custom_exprs, from the first, it takes */
	WHOLE_USER,		  /* Integer: the role whose user mapping applies, or 0 */
	WHOLE_TABLES	  /* a List of these for each table: */
} WholePrivate;

typedef enum WholeTable
{
	TABLE_LEAVES,	 /* OID List: the table, then the foreign leaves that could serve */
	TABLE_SELECTORS, /* a List of selectors, or NIL if planning has left one leaf */
} WholeTable;

/* A selector is an integer List: a Predicate on the key, and where its values are. */
typedef enum WholeSelector
{
	SELECTOR_PREDICATE, /* from hint_pack() */
	SELECTOR_COLLATION,
	SELECTOR_VALUE, /* a position in custom_exprs */
	SELECTOR_UPPER	/* the same, or -1 */
} WholeSelector;

/* whole_sql.c */
extern char *whole_sql(PlannerInfo *root, Deparser *deparser, List *tables, List *outputs,
					   List **columns);

/* whole_scan.c */
extern const CustomScanMethods whole_scan_methods;

#pragma GCC visibility pop

#endif
