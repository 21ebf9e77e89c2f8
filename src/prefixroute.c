/*
 * prefixroute.c
 *		Loads the library and connects it to the planner and the executor.
 *
 * No preloading is needed.  Core loads the library when it builds a routed
 * table's partition key, which is just before it calls get_relation_info_hook
 * for that table.  A hook that runs any earlier would miss a session's first query.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "optimizer/cost.h"
#include "optimizer/paths.h"
#include "optimizer/plancat.h"
#include "optimizer/planner.h"
#include "tcop/utility.h"
#include "utils/guc.h"
#include "utils/plancache.h"
#include "utils/snapmgr.h"

#include "bind/bind.h"
#include "common/snapshot.h"
#include "common/table_cache.h"
#include "move/move.h"
#include "planner/planner.h"
#include "shard/shard.h"
#include "shard/transfer.h"
#include "unique/unique.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void); /* NOLINT(bugprone-reserved-identifier) */

static bool enable_planner = true;
static planner_hook_type next_planner_hook;
static get_relation_info_hook_type next_relation_info_hook;
static get_relation_stats_hook_type next_relation_stats_hook;
static get_index_stats_hook_type next_index_stats_hook;
static set_rel_pathlist_hook_type next_pathlist_hook;
static create_upper_paths_hook_type next_upper_paths_hook;
static ExecutorStart_hook_type next_executor_start_hook;
static ExecutorRun_hook_type next_executor_run_hook;
static ExecutorFinish_hook_type next_executor_finish_hook;
static ProcessUtility_hook_type next_utility_hook;

static PlannedStmt *
on_planner(Query *query, const char *text, int cursor_options, ParamListInfo params)
{
	return bind_plan(next_planner_hook ? next_planner_hook : standard_planner, query,
					 text, cursor_options, params);
}

/* Returns how many partitions, at most, are left to plan for. */
static int
prune(PlannerInfo *root, const RoutedRel *routed)
{
	List *matches = match_key(root, routed, applicable_quals(root, routed->rel), NULL);
	int live_parts = hints_for_planning(root, routed, matches);

	return live_parts > 1 && bind_table(root, routed, matches) ? 1 : live_parts;
}

/* Runs after core has read a table's catalog entries, before it prunes. */
static void
relation_built(PlannerInfo *root, RelOptInfo *rel)
{
	RoutedRel routed;
	int live_parts = rel->nparts;

	if (query_has_routed_table(root))
	{
		if (rel->reloptkind == RELOPT_OTHER_MEMBER_REL)
		{
			hints_strip(root, parent_rel(root, rel));
			model_found(parent_rel(root, rel));
			estimates_inherit(root, rel);
		}
		pushdown_prepare(root, rel, enable_planner);
	}

	/* Done even with enable_planner off, which must not make a query fail. */
	if (rel->part_scheme == NULL || !scheme_use_probe(root, rel))
		return;
	if (!enable_planner || !routed_table(rel, &routed))
		return;
	subqueries_take_prefix(root, &routed);
	if (enable_partition_pruning && OidIsValid(routed.hint_operator))
	{
		subquery_lists_prepare(root, &routed);
		live_parts = prune(root, &routed);
	}
	partexprs_extend(root, &routed, live_parts);
	estimates_prepare(root, &routed);
}

static void
on_relation_info(PlannerInfo *root, Oid table, bool inherits, RelOptInfo *rel)
{
	if (next_relation_info_hook)
		next_relation_info_hook(root, table, inherits, rel);
	relation_built(root, rel);
}

static bool
on_relation_stats(PlannerInfo *root, RangeTblEntry *entry, AttrNumber column,
				  VariableStatData *variable)
{
	return (next_relation_stats_hook &&
			next_relation_stats_hook(root, entry, column, variable)) ||
		   (root->part_schemes != NIL && enable_planner && query_has_routed_table(root) &&
			estimates_for_pattern(root, entry, column, variable));
}

static bool
on_index_stats(PlannerInfo *root, Oid index, AttrNumber column,
			   VariableStatData *variable)
{
	return estimates_lookup(root, index, variable) ||
		   (next_index_stats_hook &&
			next_index_stats_hook(root, index, column, variable));
}

/* Runs first in its chain, so that other extensions see and can overrule our paths. */
static void
on_pathlist(PlannerInfo *root, RelOptInfo *rel, Index relid, RangeTblEntry *entry)
{
	if (has_model(rel))
		model_paths_built(root, rel);
	else if (enable_planner && query_has_routed_table(root) && !IS_DUMMY_REL(rel))
	{
		if (!entry->inh && entry->relkind == RELKIND_RELATION &&
			entry->tablesample == NULL)
			estimates_correct_rows(root, rel);
		if (entry->inh && enable_partition_pruning)
		{
			hints_for_execution(root, rel);
			partitionwise_suspend(root, rel);
		}
		else if (!entry->inh && rel->indexlist != NIL && entry->tablesample == NULL &&
				 entry->relkind == RELKIND_RELATION)
			index_ranges_add_paths(root, rel);
	}
	if (next_pathlist_hook)
		next_pathlist_hook(root, rel, relid, entry);
}

static void
on_upper_paths(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input,
			   RelOptInfo *output, void *extra)
{
	if (stage == UPPERREL_FINAL && query_has_routed_table(root))
	{
		partitionwise_resume(root);
		model_query_planned(root);
		if (enable_planner && enable_partition_pruning)
			hints_for_rescans(root);
		if (enable_planner)
			whole_replace_paths(root, output);
	}
	if (root->glob->subplans != NIL && stage == UPPERREL_FINAL &&
		root->parent_root == NULL)
		bind_describe_models(root);
	if (next_upper_paths_hook)
		next_upper_paths_hook(root, stage, input, output, extra);
}

static void
start_executor(QueryDesc *query, int flags)
{
	bool pushed = push_replaced_snapshot(query);

	keep_first_result_rels(query);
	if (next_executor_start_hook)
		next_executor_start_hook(query, flags);
	else
		standard_ExecutorStart(query, flags);
	if (pushed)
		PopActiveSnapshot();
	reads_watch(query);
}

static void
on_executor_start(QueryDesc *query, int flags)
{
	if (!(flags & EXEC_FLAG_EXPLAIN_ONLY))
		check_snapshot_sees_moves(query);
	if (needs_binding(query->plannedstmt))
		bind_and_start(query, flags, start_executor);
	else
		start_executor(query, flags);
}

static void
on_executor_run(QueryDesc *query, ScanDirection direction,
				uint64 count BEFORE_18(bool once))
{
	bool pushed = push_replaced_snapshot(query);

	writes_watch(query);
	if (next_executor_run_hook)
		next_executor_run_hook(query, direction, count BEFORE_18(once));
	else
		standard_ExecutorRun(query, direction, count BEFORE_18(once));
	if (pushed)
		PopActiveSnapshot();
}

static void
on_executor_finish(QueryDesc *query)
{
	bool pushed = push_replaced_snapshot(query);

	if (next_executor_finish_hook)
		next_executor_finish_hook(query);
	else
		standard_ExecutorFinish(query);
	if (pushed)
		PopActiveSnapshot();
	writes_finish(query->estate);
}

static void
on_utility(PlannedStmt *statement, const char *text, bool is_read_only,
		   ProcessUtilityContext context, ParamListInfo params,
		   QueryEnvironment *environment, DestReceiver *destination,
		   QueryCompletion *completion)
{
	bool pushed = false;

	if (IsA(statement->utilityStmt, CopyStmt))
	{
		writes_before_copy((CopyStmt *) statement->utilityStmt);
		pushed = push_snapshot_for_copy((CopyStmt *) statement->utilityStmt);
	}
	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)(
		statement, text, is_read_only, context, params, environment, destination,
		completion);
	if (pushed)
		PopActiveSnapshot();
}

/* The setting also applies to statements that are already prepared. */
static void
assign_enable_binding(bool value, void *extra)
{
	if (value != enable_binding)
		ResetPlanCache();
}

void
_PG_init(void)
{
	DefineCustomBoolVariable(
		"prefixroute.enable_planner",
		"Enables pruning, index ranges and partitionwise plans by prefix.", NULL,
		&enable_planner, true, PGC_USERSET, GUC_EXPLAIN, NULL, NULL, NULL);
	DefineCustomBoolVariable(
		"prefixroute.enable_binding",
		"Enables plans for one partition that is chosen when the statement starts.", NULL,
		&enable_binding, true, PGC_USERSET, GUC_EXPLAIN, NULL, assign_enable_binding,
		NULL);
	DefineCustomIntVariable(
		"prefixroute.partitionwise_join_limit",
		"Sets how many joins of partitions may be considered for a join on the prefix.",
		"A join of two tables is always considered partition by partition.",
		&partitionwise_join_limit, partitionwise_join_limit, 0, PG_INT32_MAX, PGC_USERSET,
		GUC_EXPLAIN, NULL, NULL, NULL);
	MarkGUCPrefixReserved(EXTENSION_NAME);

	rule_cache_init();
	unique_errors_init();
	table_cache_init();
	binding_init();
	bind_plan_init();
	move_marks_init();
	transfer_init();

	next_planner_hook = planner_hook;
	planner_hook = on_planner;
	next_relation_info_hook = get_relation_info_hook;
	get_relation_info_hook = on_relation_info;
	next_relation_stats_hook = get_relation_stats_hook;
	get_relation_stats_hook = on_relation_stats;
	next_index_stats_hook = get_index_stats_hook;
	get_index_stats_hook = on_index_stats;
	next_pathlist_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = on_pathlist;
	next_upper_paths_hook = create_upper_paths_hook;
	create_upper_paths_hook = on_upper_paths;
	next_executor_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = on_executor_start;
	next_executor_run_hook = ExecutorRun_hook;
	ExecutorRun_hook = on_executor_run;
	next_executor_finish_hook = ExecutorFinish_hook;
	ExecutorFinish_hook = on_executor_finish;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = on_utility;
}
