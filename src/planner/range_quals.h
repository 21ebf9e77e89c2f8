/*
 * range_quals.h
 *		What the code that adds index paths shares.
 */
#ifndef PREFIXROUTE_RANGE_QUALS_H
#define PREFIXROUTE_RANGE_QUALS_H

#include "access/stratnum.h"

#include "planner.h"

#pragma GCC visibility push(hidden)

/* Each value of a list is one arm of a bitmap scan, and is hashed for each leaf. */
#define MAX_LIST_VALUES 100

/* A value that is not constant goes into every leaf's list of prefixes. */
#define MAX_RUNTIME_PREFIXES 4096

/* What the leaves of one partitioned table share while they are planned. */
typedef struct RangeTable
{
	int leaves;
	double tuples;
	double pages;
	List *shared_bounds;
	List *spread_lists;
	bool outer_is_chosen;
	Relids outer; /* the relations whose rows give ranges in a join, if any */

	/* The table, or level of it, for which the rest has been sought, if it has. */
	RelOptInfo *routed;
	bool has_prefix;
	Expr *prefix;
	bool has_columns;
	List *colocated;
	List *aliases;
} RangeTable;

/* A column of one leaf's B-tree.  For a range, it must keep text in byte order. */
typedef struct Ordering
{
	KeyInfo keyinfo;
	RangeTable *table;
	RelOptInfo *partition; /* the leaf, or its ancestor, that the rule routes to */
	Expr *column;
	Oid family;
	Oid collation;
} Ordering;

static inline bool
same_slice(Slice a, Slice b)
{
	return a.len == b.len && memcmp(a.data, b.data, a.len) == 0;
}

/* Can a key be its own prefix, with no delimiter after it? */
static inline bool
key_can_be_bare_prefix(const Rule *rule)
{
	return rule->take != TAKE_CHARS && (rule->whole_key || rule->segments != 1);
}

/* range_table.c */
extern RangeTable *range_table(PlannerInfo *root, RelOptInfo *rel);
extern Expr *share_bound(const Ordering *ordering, Expr *expr);
extern Node *with_estimated_bounds(Node *node, void *table);
extern Node *present_value(const Ordering *ordering, Expr *bound);
extern bool is_model(const Ordering *ordering);
extern bool is_elsewhere(const Ordering *ordering, const Match *match);
extern List *elements_here(const Ordering *ordering, const Match *array);
extern List *leaf_matches(const KeyInfo *keyinfo, RelOptInfo *leaf);
extern Expr *inferred_prefix(const Ordering *ordering, RelOptInfo *leaf);
extern Var *tied_leaf_column(const Ordering *ordering, RelOptInfo *leaf, int attnum,
							 bool is_alias);

/* range_quals.c */
extern Const *text_const(const Ordering *ordering, Slice value);
extern Expr *index_comparison(const Ordering *ordering, StrategyNumber strategy,
							  Expr *value);
extern bool is_best_left_to_custom_plans(const Ordering *ordering, Expr *pattern);
extern int count_values(const Match *match, bool with_constants);
extern List *range_quals(const Ordering *ordering, const Match *match);
extern bool range_is_exact(const Ordering *ordering, const Match *match);

/* range_estimate.c */
extern bool may_join_by_partition(PlannerInfo *root, Relids outer);
extern void estimate_core_ranges(PlannerInfo *root, IndexPath *path, double loop_count,
								 Cost *startup_cost, Cost *total_cost,
								 Selectivity *selectivity, double *correlation,
								 double *pages);
extern void estimate_ranges(PlannerInfo *root, IndexPath *path, double loop_count,
							Cost *startup_cost, Cost *total_cost,
							Selectivity *selectivity, double *correlation, double *pages);

/* estimate_joined.c */
extern void estimates_for_joined_tenant(const Ordering *ordering, RelOptInfo *leaf);

/* exact.c */
extern bool constant_text(Node *node, Slice *value);
extern bool match_is_equivalent(const Match *match, Expr *clause);
extern Match *equivalent_match(const KeyInfo *keyinfo, Expr *clause);
extern bool match_is_head(const Match *match, Slice *head);
extern bool head_is_prefix(const Rule *rule, Slice head, Slice *prefix);
extern bool bounds_are_head(OpExpr *lower, OpExpr *upper, Slice *head);
extern List *enforced_by_prefix(const KeyInfo *keyinfo, RelOptInfo *leaf, Expr *prefix);
extern IndexOptInfo *index_without(const IndexOptInfo *index, List *enforced);
extern bool index_covers(const IndexOptInfo *index, List *filters);
extern void drop_enforced_filters(const KeyInfo *keyinfo, List *paths);

/* index_range.c */
extern bool sorts_bytewise(const IndexOptInfo *index, int column);

/* prefix_index.c */
extern void prefix_index_add_paths(Ordering *ordering, RelOptInfo *leaf,
								   IndexOptInfo *index);

/* open_pattern.c */
extern Expr *prefix_at_run_time(const Ordering *ordering, List *matches);
extern RestrictInfo *prefix_or_everything(const Ordering *ordering, Expr *prefix);
extern Path *unless_open(const Ordering *ordering, IndexOptInfo *index, Expr *prefix,
						 IndexPath *scan);

#pragma GCC visibility pop

#endif
