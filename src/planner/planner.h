/*
 * planner.h
 *		What the planner modules share.
 *
 * We only add what a user's conditions imply, and add nothing when unsure.  A scan
 * goes without one of them only if its index quals enforce it: see exact.c.
 */
#ifndef PREFIXROUTE_PLANNER_H
#define PREFIXROUTE_PLANNER_H

#include "executor/execdesc.h"
#include "nodes/pathnodes.h"
#include "parser/parsetree.h"
#include "utils/selfuncs.h"

#include "match.h"
#include "rule/rule.h"

#pragma GCC visibility push(hidden)

/* Rules that one query level can prune by; planner.sql must agree. */
#define HINT_FAMILIES 8

/* A longer list seldom spares a partition.  Core expects as many rows of a function. */
#define MAX_EXPECTED_PREFIXES 1000

static inline void *
copy_of(const void *source, size_t size)
{
	return memcpy(palloc(size), source, size);
}

/* Is the prefix what split_part(key, delimiter, 1) gives? */
static inline bool
takes_first_segment(const Rule *rule)
{
	return rule->take == TAKE_SEGMENTS && rule->segments == 1;
}

/* objects.c: the extension's own objects that plans refer to */
typedef struct PlannerObjects
{
	Oid families[HINT_FAMILIES];
	Oid operators[HINT_FAMILIES];
	Oid hint_holds;
	Oid hint_for;
	Oid hint_slot;
	Oid range_start;
	Oid range_end;
	Oid range_tail;
} PlannerObjects;

extern const PlannerObjects *planner_objects(void);

/* scheme.c: a table that is hash-partitioned on one column by a rule */
typedef struct RoutedRel
{
	RelOptInfo *rel;
	RuleFunction *probe;
	Var *key;
	Oid collation;
	Oid hint_operator; /* invalid if this table cannot be hinted */
} RoutedRel;

extern bool scheme_use_probe(PlannerInfo *root, RelOptInfo *rel);
extern bool query_has_routed_table(PlannerInfo *root);
extern bool routed_table(RelOptInfo *rel, RoutedRel *routed);
extern RelOptInfo *routed_ancestor(PlannerInfo *root, RelOptInfo *rel, KeyInfo *keyinfo);

/* appendrel.c: parents and children among append relations */
extern RelOptInfo *parent_rel(PlannerInfo *root, RelOptInfo *rel);
extern Var *parent_column(PlannerInfo *root, RelOptInfo *child, Var *column);
extern bool uses_relation(Node *node, Index relid);
extern Var *parent_column_using(PlannerInfo *root, RelOptInfo *child);
extern Node *translate_to_child(PlannerInfo *root, RelOptInfo *child, Node *node);

/* expressions.c */
extern Expr *make_case(Expr *condition, Expr *result, Expr *otherwise);
extern Expr *make_null_test(Expr *operand, NullTestType type);
extern Expr *make_any(const OpExpr *comparison, Expr *array);

/* initplan.c */
extern PlannerInfo *initplan_owner(PlannerInfo *root);
extern Param *make_initplan(PlannerInfo *root, SubLinkType type, Expr *expr);

/* quals.c */
extern List *applicable_quals(PlannerInfo *root, RelOptInfo *rel);

/* subquery_facts.c */
extern Var *output_of_column(Query *query, Var *column, Index relid);
extern List *subquery_facts(PlannerInfo *root, Index relid);

/* subquery_join.c */
extern void subquery_joins_prepare(PlannerInfo *root, const RoutedRel *routed);

/* subquery_list.c */
extern void subquery_lists_prepare(PlannerInfo *root, const RoutedRel *routed);
extern Node *subquery_as_list(PlannerInfo *root, Node *clause);

/* subquery_push.c */
extern Expr *make_prefix_qual(const Rule *rule, Var *column, Expr *prefix);
extern void subqueries_take_prefix(PlannerInfo *root, const RoutedRel *routed);

/* colocated.c: columns that a CHECK ties to the key's prefix */
typedef struct ColocatedColumn
{
	Var *column;
	bool nullable;
	bool has_prefix; /* the CHECK refuses a value that has none */
} ColocatedColumn;

extern List *colocated_columns(PlannerInfo *root, Index varno, const Rule *rule,
							   List **aliases);
extern List *alias_columns(PlannerInfo *root, Index varno, const Rule *rule);
extern void find_colocated(KeyInfo *keyinfo, List *clauses);

/* generated.c */
extern AttrNumber generated_prefix(PlannerInfo *root, Relation table, AttrNumber key);

/* partexprs.c */
extern int partitionwise_join_limit;
extern void partexprs_extend(PlannerInfo *root, const RoutedRel *routed, int live_parts);
extern void partitionwise_suspend(PlannerInfo *root, RelOptInfo *rel);
extern void partitionwise_resume(PlannerInfo *root);

/* estimate.c */
extern void estimates_prepare(PlannerInfo *root, const RoutedRel *routed);
extern void estimates_inherit(PlannerInfo *root, RelOptInfo *child);
extern bool estimates_lookup(PlannerInfo *root, Oid index, VariableStatData *variable);

/* estimate_rows.c */
extern void estimates_expect_pattern(PlannerInfo *root, RelOptInfo *child);
extern bool estimates_for_pattern(PlannerInfo *root, RangeTblEntry *entry,
								  AttrNumber column, VariableStatData *variable);
extern void estimates_correct_rows(PlannerInfo *root, RelOptInfo *leaf);

/* hint.c */
extern void hints_strip(PlannerInfo *root, RelOptInfo *parent);
extern List *match_key(PlannerInfo *root, const RoutedRel *routed, List *clauses,
					   Relids own_relids);
extern int hints_for_planning(PlannerInfo *root, const RoutedRel *routed, List *matches);

/* hint_runtime.c */
extern bool has_exec_param(Node *node, void *context);
extern Expr *query_prefix(PlannerInfo *root, const RoutedRel *routed);
extern bool prunes_at_run_time(PlannerInfo *root, RelOptInfo *rel);
extern void hints_for_execution(PlannerInfo *root, RelOptInfo *rel);
extern void hints_for_rescans(PlannerInfo *root);

/* model.c */
extern bool has_model(const RelOptInfo *rel);
extern void model_impose(PlannerInfo *root, const RoutedRel *routed, int partition);
extern void model_found(RelOptInfo *rel);
extern void model_paths_built(PlannerInfo *root, RelOptInfo *rel);
extern void model_query_planned(PlannerInfo *root);

/* row_movement.c */
extern void keep_first_result_rels(QueryDesc *query);

/* index_range.c */
extern void index_ranges_add_paths(PlannerInfo *root, RelOptInfo *leaf);

#pragma GCC visibility pop

#endif
