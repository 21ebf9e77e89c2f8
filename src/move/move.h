/*
 * move.h
 *		What the parts of a move share.  The README beside it tells how they fit.
 */
#ifndef PREFIXROUTE_MOVE_H
#define PREFIXROUTE_MOVE_H

#include "executor/execdesc.h"
#include "storage/lock.h"
#include "utils/tuplestore.h"

#include "common/catalog.h"
#include "common/compat.h"
#include "common/query.h"
#include "common/role.h"
#include "rule/rule.h"

/* A table that a move creates: a leaf, or a partitioned level above some. */
typedef struct NewTable
{
	Oid oid;
	Oid model;	/* the old table that it takes after */
	Oid schema; /* its own, which is the model's */
	bool is_leaf;
	List *model_indexes;
	List *index_statements; /* one for each of those */
	List *indexes;			/* the same, once they are built */
} NewTable;

/* A new partition of the moved table. */
typedef struct NewPartition
{
	int modulus;
	int remainder;
	Oid model;
	char *name;
	List *tables; /* NewTables, children first, and so the partition itself last */
} NewPartition;

#define partition_oid(partition) (((NewTable *) llast((partition)->tables))->oid)

/* What a move does to one table. */
typedef struct Rebuild
{
	Oid table;
	char *key_column;
	List *old_partitions; /* to be dropped */
	List *sources;		  /* the leaves whose rows are copied */
	List *partitions;	  /* NewPartitions */
	List *unique_indexes; /* those that change between a real one and ours: see
							 carry_unique.c */
	List *key_tables;	  /* in a conversion, a NewTable for each of those */
	bool keeps_levels;	  /* a partitioned model is cloned with its partitions */
	bool hides_keys;	  /* row security applies to the caller */

	/* Only while writes go on: see log.c. */
	char *definition;		  /* a digest of the old tables' catalog entries */
	Oid identity;			  /* the table's index by which rows are found again */
	List *logs;				  /* oldest first; the triggers write to the last */
	List *triggers;			  /* on the sources */
	TransactionId logs_since; /* the (sub)transaction that made those */
} Rebuild;

typedef enum MoveKind
{
	MOVE_RESHAPE,	/* other bounds */
	MOVE_CONVERT,	/* another partition key, or a first one */
	MOVE_UNCONVERT, /* none */
	MOVE_OVERRIDE	/* another body for the rule */
} MoveKind;

/* What one swap does. */
typedef struct MovePlan
{
	const char *request; /* a prefixroute._request, as text */
	MoveKind kind;
	Oid opclass;
	Oid hash_function;
	Oid schema;		   /* for the new tables; invalid if each takes its model's */
	char *recollation; /* an ALTER TABLE action for the key column, or NULL */
	Rule *new_rule;	   /* NULL unless the rule changes */
	List *rebuilds;
	List *rows; /* as _plan_move() returned them */
	char *text; /* the same, as a prefixroute._plan_row[] */
	char *body; /* the rule's, after the move */
} MovePlan;

#pragma GCC visibility push(hidden)

/* plan.c */
extern MovePlan *plan_move(const char *request, const char *job);
extern void plan_check_unchanged(const MovePlan *plan, const char *job);
extern Rebuild *rebuild_to_watch(Oid table);
extern void rebuild_check_unchanged(const Rebuild *rebuild);
extern List *rebuild_old_tables(const Rebuild *rebuild);
extern List *rebuild_new_tables(const Rebuild *rebuild);
extern List *plan_new_tables(const MovePlan *plan);

/* build.c */
extern void build_new_partitions(MovePlan *plan, bool writes_go_on);
extern void move_to_schema(Oid oid, Oid schema, bool is_scaffolding);
extern void move_new_tables(const MovePlan *plan, Oid schema);

/* clone.c */
extern void clone_partition(const MovePlan *plan, const Rebuild *rebuild,
							NewPartition *partition);
extern void build_indexes(NewTable *table);
extern void clone_partition_key(Oid oid, Oid model);
extern Node *clone_expression(Datum stored, int last_varno, const AttrMap *columns);

/* clone_objects.c */
extern void clone_own_objects(const NewTable *table);
extern void clone_foreign_keys(Oid parent, Oid partition);

/* carry_unique.c */
extern void carry_index(const MovePlan *plan, const Rebuild *rebuild, Oid index,
						IndexStmt *statement);
extern void add_prefix_indexes(const Rebuild *rebuild, NewTable *copy);
extern void build_key_tables(const MovePlan *plan, Rebuild *rebuild);
extern List *open_key_tables(const Rebuild *rebuild, TupleDesc rows);
extern List *drop_keyless_indexes(const Rebuild *rebuild);
extern void start_key_tables(const Rebuild *rebuild, List *lookups);
extern List *unique_constraints_to_restore(const Rebuild *rebuild);
extern void make_plain_with_constraints(const Rebuild *rebuild, NewTable *copy,
										List *constraints);

/* copy.c */
typedef struct Placer Placer;
extern Placer *placer_create(const MovePlan *plan, const Rebuild *rebuild);
extern NewPartition *placer_partition(Placer *placer, Datum key, bool isnull);
extern Oid placer_leaf(Placer *placer, Relation source, TupleTableSlot *row);
extern void yield_to_ddl(const Rebuild *rebuild, TimestampTz *since);
extern void copy_rows(const MovePlan *plan, const Rebuild *rebuild, bool writes_go_on);

/* survey.c */
typedef struct KeyScan
{
	Relation leaf;
	AttrNumber key;
	Oid hash_function; /* invalid if only the rows are wanted */
	int modulus;
	bool hides_keys;
	Snapshot snapshot;
	struct TableScanDescData *scan;
	TupleTableSlot *row;
	MemoryContext per_row;
	int64 rows;
} KeyScan;

extern bool row_security_applies(Oid table);
extern uint64 slot_of_key(const Rule *rule, Datum key, Oid table, bool hides_keys);
extern KeyScan begin_key_scan(FunctionCallInfo fcinfo);
extern int next_remainder(KeyScan *scan);
extern void end_key_scan(KeyScan *scan);

/* log.c */
extern void start_log(Rebuild *rebuild, Oid schema);
extern bool log_is_complete(const Rebuild *rebuild);
extern void drop_logs(Rebuild *rebuild, int kept);
extern int64 count_rows(Oid table, int64 limit);

/* catch_up.c */
extern int64 catch_up(const MovePlan *plan, Rebuild *rebuild);

/* swap.c */
extern void drop_foreign_key_entries(List *partitions);
extern void attach_hash_partition(Oid table, Oid partition, int modulus, int remainder);
extern void swap_partitions(const MovePlan *plan);

/* in_place.c */
extern void make_routed(Oid oid, const char *key_column, Oid opclass);
extern void make_partitioned_like(Oid oid, Oid model);
extern void mark_unique(Oid index, bool nulls_not_distinct);
extern void make_plain(Oid oid, const NewTable *copy);

/* owner.c */
extern void require_superuser(void);
extern void read_as_owner(Oid oid, const char *sql, Tuplestorestate *rows,
						  TupleDesc columns);

/* progress.c */
extern void progress_notice(const char *format, ...) pg_attribute_printf(1, 2);
extern void progress_rows(const char *doing, Relation table, int64 rows);

/* snapshot.c */
extern void mark_moved(Oid table);
extern void move_marks_init(void);
extern void check_snapshot_sees_moves(QueryDesc *query);
extern bool push_snapshot_for_copy(const CopyStmt *copy);

#pragma GCC visibility pop

#endif
