/*
 * writer.h
 *		Stands between core and postgres_fdw for each row that is written to a shard.
 */
#ifndef PREFIXROUTE_WRITER_H
#define PREFIXROUTE_WRITER_H

#include "changes.h"

#pragma GCC visibility push(hidden)

extern void writer_begin(ModifyTableState *modify, ResultRelInfo *leaf, Changes *changes,
						 bool notes_keys);
extern bool has_writer(const ResultRelInfo *leaf);

#pragma GCC visibility pop

#endif
