/*
 * send.h
 *		Has postgres_fdw run a statement of ours for rows of one foreign partition.
 */
#ifndef PREFIXROUTE_SEND_H
#define PREFIXROUTE_SEND_H

#include "foreign/fdwapi.h"

#pragma GCC visibility push(hidden)

typedef struct Destination
{
	ModifyTableState *modify;
	Relation leaf;
	FdwRoutine *fdw;
} Destination;

/* SQL whose parameters are some columns of a row, after the ctid for an UPDATE. */
typedef struct RowStatement
{
	CmdType type;
	char *sql;
	List *parameters; /* column numbers; a generated column's is passed over */
	List *returned;	  /* the same, or NIL */
	int values_end;	  /* where in "sql" the further rows of a batch go */
} RowStatement;

extern ResultRelInfo *send_prepare(const Destination *to, const RowStatement *statement);
extern TupleTableSlot *send_once(const Destination *to, const RowStatement *statement,
								 TupleTableSlot *row);
extern bool send_finds_row(Oid leaf, Oid user, char *query);

#pragma GCC visibility pop

#endif
