/*
 * snapshot.h
 *		Gives a statement that is about to start a later snapshot.
 */
#ifndef PREFIXROUTE_SNAPSHOT_H
#define PREFIXROUTE_SNAPSHOT_H

#include "executor/execdesc.h"

#pragma GCC visibility push(hidden)

extern bool is_execute_command(const PlannedStmt *statement);
extern void replace_snapshot(QueryDesc *query);
extern bool push_replaced_snapshot(const QueryDesc *query);

#pragma GCC visibility pop

#endif
