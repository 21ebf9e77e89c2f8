/*
 * shard.h
 *		Helps postgres_fdw send work on the prefix to the shards.
 */
#ifndef PREFIXROUTE_SHARD_H
#define PREFIXROUTE_SHARD_H

#include "nodes/pathnodes.h"

#include "rule/rule.h"

#pragma GCC visibility push(hidden)

/* sharded.c */
extern bool table_is_sharded(Oid table);
extern bool is_shard_leaf(Oid leaf);

/* keys.c */
extern void keys_unmask(void);
extern void keys_validate(Oid sharded);

/* foreign_paths.c */
extern void foreign_paths_assist(RelOptInfo *leaf, const Rule *rule);

/* pushdown.c */
extern void pushdown_prepare(PlannerInfo *root, RelOptInfo *rel, bool optimize);

#pragma GCC visibility pop

#endif
