/*
 * shard.h
 *		Makes statements on a sharded table right, and has the shards do their work.
 */
#ifndef PREFIXROUTE_SHARD_H
#define PREFIXROUTE_SHARD_H

#include "executor/execdesc.h"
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
extern void foreign_paths_assist(PlannerInfo *root, RelOptInfo *leaf, const Rule *rule);
extern int sharded_writes(PlannerInfo *root);

/* conditions.c */
extern bool equals_value(Expr *clause, Node **expression, Node **value);
extern Expr *implied_head(const Rule *rule, Expr *clause);
extern bool condition_may_leak(PlannerInfo *root, Expr *clause);

/* stable.c */
extern bool value_may_fail(Node *node, void *context);
extern bool case_guards_subquery(Node *node, void *context);
extern Node *stable_values_as_parameters(PlannerInfo *root, Node *node);
extern PlanState *init_scan_with_values(ForeignScan *plan, EState *estate, int flags);
extern void compute_parameters(PlanState *node, List *parameters);
extern bool has_late_parameter(Node *node, void *estate);

/* whole_path.c */
extern void whole_replace_paths(PlannerInfo *root, RelOptInfo *final);

#define CAUSE_DELETE ""

/* What one part of a statement sends to one foreign partition. */
typedef struct ShardWrite
{
	CommandId command;
	Oid table; /* that the statement names */
	Oid leaf;
	Oid server;
	Oid user;		/* whose user mapping applies */
	AttrNumber key; /* in the leaf; invalid unless an upsert could meet the row again */

	/* What a foreign key could act on: CAUSE_DELETE, or the names of changed columns. */
	List *causes;
} ShardWrite;

/* cascade.c */
extern List *cascade_columns(ResultRelInfo *leaf);
extern List *columns_assigned(EState *estate, ResultRelInfo *leaf, List *numbers);
extern List *columns_changed(EState *estate, TupleTableSlot *old, TupleTableSlot *new,
							 List *numbers);
extern void cascade_note(List **causes, const ShardWrite *write, MemoryContext memory);
extern bool cascade_reaches(List *causes, CommandId since, Oid leaf, Oid server,
							Oid user);

/* reads.c */
extern void reads_watch(QueryDesc *query);
extern bool reads_watch_plan(PlanState *node, void *context);
extern void reads_refuse_other_mapping(Oid leaf, Oid server, Oid user);
extern bool reads_are_watched(void);
extern bool reads_come_late(const EState *estate);
extern void reads_before_write(const ShardWrite *write);
extern void reads_after_write(const ShardWrite *write);
extern bool was_changed_indirectly(const ShardWrite *write);

/* writer.c */
extern ShardWrite write_to(EState *estate, ResultRelInfo *leaf, CmdType type);
extern void writer_note_whole(const ResultRelInfo *leaf, const ShardWrite *write);
extern bool refuse_transaction_columns(Node *node, void *context);

/* writes.c */
extern void writes_watch(QueryDesc *query);
extern void writes_finish(const EState *estate);
extern void writes_before_copy(const CopyStmt *copy);
extern void writes_before_read(const EState *reader, Oid leaf, Oid server, Oid user);

/* pushdown.c */
extern void pushdown_prepare(PlannerInfo *root, RelOptInfo *rel, bool optimize);

#pragma GCC visibility pop

#endif
