/*
 * bind.h
 *		Plans a statement for one leaf, and binds it to the right one when it starts.
 *
 * See the README in this folder.
 */
#ifndef PREFIXROUTE_BIND_H
#define PREFIXROUTE_BIND_H

#include "executor/executor.h"
#include "optimizer/planner.h"
#include "partitioning/partdesc.h"

#include "planner/planner.h"

#pragma GCC visibility push(hidden)

/* selector.c: the conditions that pick a partition, as nodes that a plan can hold */
#define NO_PARTITION (-1)
#define MANY_PARTITIONS (-2)

typedef struct SelectorInput
{
	const Rule *rule;
	PartitionBoundInfo bounds;
	ParamListInfo params;
	ExprContext *expressions; /* made when first needed */
} SelectorInput;

extern List *selector_make(PlannerInfo *root, const RoutedRel *routed, List *matches,
						   bool infallible, List **subselects);
extern List *selector_estimate(PlannerInfo *root, List *selector);
extern int selector_run(List *selector, SelectorInput *input);

/* subselect.c */
extern Node *subselects_inline(PlannerInfo *root, Node *value, List **params);
extern void subselects_run(QueryDesc *query, List *params);

/* binding.c: what a plan records about one table that it scans through a model */
typedef struct Binding
{
	Oid table;
	Oid model;
	int definition; /* the model's, as are the size and the indexes; see Leaf */
	int pages;
	List *index_oids;
	List *index_definitions;
	List *selector;
	List *subselects; /* the Params whose InitPlans the selector relies on */
	Query *query;	  /* to plan afresh with; only a plan's first binding has it */
	int cursor_options;
} Binding;

/*
 * The model's range table entry has the binding's number, counted from 1 among
 * the plan's subplans.  Core copies this field, and uses it only for a CTE.
 */
#define binding_number(entry) ((entry)->ctelevelsup)

static inline bool
is_model_entry(const RangeTblEntry *entry)
{
	return entry->rtekind == RTE_RELATION && entry->relkind == RELKIND_RELATION &&
		   binding_number(entry) > 0;
}

static inline Plan *
binding_of(const PlannedStmt *statement, const RangeTblEntry *entry)
{
	return list_nth(statement->subplans, (int) binding_number(entry) - 1);
}

extern void binding_init(void);
extern int binding_add(PlannerInfo *root, const Binding *binding);
extern bool is_binding(const Plan *subplan);
extern Binding binding_read(const Plan *subplan);
extern void binding_write(Plan *subplan, const Binding *binding);

/* leaf.c: what a plan may assume about a leaf.  Equal definitions have equal numbers. */
typedef struct LeafIndex
{
	Oid oid;
	int definition;
} LeafIndex;

typedef struct Leaf
{
	Oid oid;
	TransactionId xmin;		  /* of its row in pg_class */
	TransactionId index_xmin; /* of its newest index with indcheckxmin, if any */
	int definition;			  /* of its columns, constraints and storage */
	int pages;
	int nindexes;
	LeafIndex *indexes;
} Leaf;

extern const Leaf *leaf_describe(Oid oid);
extern Oid leaf_index(const Leaf *leaf, int definition);
extern void describe_model(Binding *binding);
extern bool leaf_can_stand_in(const Leaf *leaf, const Binding *binding);

/* model_choice.c */
extern int largest_free_leaf(PartitionDesc partitions, LOCKMODE mode);
extern bool leaves_are_alike(PartitionDesc partitions, Oid model);

/* plan.c */
extern bool enable_binding;
extern void bind_plan_init(void);
extern PlannedStmt *bind_plan(planner_hook_type next, Query *query, const char *text,
							  int cursor_options, ParamListInfo params);
extern PlannedStmt *bind_plan_afresh(QueryDesc *run, const Binding *binding, int flags,
									 bool may_bind);
extern bool bind_table(PlannerInfo *root, const RoutedRel *routed, List *matches);
extern void bind_describe_models(PlannerInfo *root);

/* copy_plan.c: how well a plan suits the leaves, from best to worst */
typedef enum Fit
{
	FIT_GOOD,
	FIT_POOR, /* it gives the right answer, but may be slow */
	FIT_WRONG
} Fit;

typedef struct BoundScan
{
	Binding binding;
	Oid leaf;
	int pages;
	Oid *indexes; /* the leaf's counterpart of each of the model's, if it has one */
} BoundScan;

extern Fit copy_plan_for_leaves(PlannedStmt *statement, BoundScan **by_relid);

/* rewrite.c */
extern bool is_after_snapshot(TransactionId committed, Snapshot snapshot);
extern bool catch_up_with_rewrites(QueryDesc *query, const PlannedStmt *original);

/* same_key.c */
extern void skip_bound_check_for_same_key(QueryDesc *query, BoundScan **by_relid);

/* start.c */
extern bool needs_binding(const PlannedStmt *statement);
extern void bind_and_start(QueryDesc *query, int flags, ExecutorStart_hook_type next);

#pragma GCC visibility pop

#endif
