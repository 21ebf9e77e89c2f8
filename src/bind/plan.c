/*
 * plan.c
 *		Decides which tables a plan scans through a model, and keeps the query with it.
 *
 * The planner overwrites its input, so the copy to plan afresh with must be taken
 * in planner_hook.  A session's first query is planned before that hook exists, and
 * so has no copy.  It gets a model only where binding cannot fail.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/transam.h"
#include "catalog/pg_class.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "storage/lmgr.h"
#include "tcop/pquery.h"
#include "tcop/tcopprot.h"
#include "utils/plancache.h"

#include "bind.h"

bool enable_binding = true;

/* What the innermost call of the planner may do. */
typedef enum Planning
{
	PLANNING_FIRST_QUERY, /* no call has come through our hook */
	PLANNING_WITH_COPY,
	PLANNING_CURSOR, /* with a copy too */
	PLANNING_WITHOUT_MODELS
} Planning;

static Planning planning = PLANNING_FIRST_QUERY;

/* Whether a query is being planned afresh, for one run. */
typedef enum Afresh
{
	AFRESH_NO,
	AFRESH_WITH_MODELS,
	AFRESH_WITHOUT_MODELS
} Afresh;

static Afresh afresh = AFRESH_NO;

/* Another extension may add nodes that cannot be bound, which a first query cannot
 * afford. */
static bool others_add_paths;

/* Called before our own hooks are set. */
void
bind_plan_init(void)
{
	others_add_paths =
		set_rel_pathlist_hook || set_join_pathlist_hook || create_upper_paths_hook;
}

static bool may_scan_routed_table(Query *query);

static bool
sublink_may_scan_routed_table(Node *node, void *context)
{
	if (node && IsA(node, Query))
		return may_scan_routed_table((Query *) node);
	return expression_tree_walker(node, sublink_may_scan_routed_table, context);
}

/* Every statement comes here, so expressions are searched only for known subqueries. */
static bool
may_scan_routed_table(Query *query)
{
	ListCell *cell;

	foreach(cell, query->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);
		bool is_inserted = query->commandType == CMD_INSERT &&
						   query->resultRelation == foreach_current_index(cell) + 1;

		if (entry->rtekind == RTE_RELATION)
		{
			if (entry->relkind == RELKIND_PARTITIONED_TABLE && entry->inh &&
				!is_inserted && partitioned_by_rule(entry->relid))
				return true;
		}
		else if (entry->rtekind == RTE_SUBQUERY)
		{
			if (may_scan_routed_table(entry->subquery))
				return true;
		}
		else if (entry->rtekind == RTE_FUNCTION)
		{
			/* The planner may put an SQL function's query in its place. */
			Node *call = linitial_node(RangeTblFunction, entry->functions)->funcexpr;

			if (IsA(call, FuncExpr) && ((FuncExpr *) call)->funcid >= FirstNormalObjectId)
				return true;
		}
	}
	return (query->hasSubLinks || query->cteList != NIL) &&
		   query_tree_walker(query, sublink_may_scan_routed_table, NULL,
							 QTW_IGNORE_RT_SUBQUERIES | QTW_IGNORE_JOINALIASES);
}

static bool
has_param(Node *node, void *context)
{
	if (node && IsA(node, Query))
		return query_tree_walker((Query *) node, has_param, context, 0);
	return node && (IsA(node, Param) || expression_tree_walker(node, has_param, context));
}

/* A custom plan takes its parameters for constants, if their supplier allows that. */
static bool
params_are_constant(ParamListInfo params)
{
	return params && params->numParams > 0 &&
		   (params->paramFetch || params->params[0].pflags & PARAM_FLAG_CONST);
}

static bool
may_need_model(Query *query, ParamListInfo params)
{
	return enable_binding && may_scan_routed_table(query) &&
		   afresh != AFRESH_WITHOUT_MODELS &&
		   (query->hasSubLinks ||
			(!params_are_constant(params) && has_param((Node *) query, NULL)) ||
			contain_mutable_functions((Node *) query));
}

/*
 * The plan cache locks each table in the range table, so the parent takes the model's
 * place there.  The plan still depends on the model, and follows its statistics.
 */
static void
make_reusable(PlannedStmt *statement, Query *query, int cursor_options)
{
	ListCell *cell;

	foreach(cell, statement->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);
		Plan *subplan;
		Binding binding;

		if (!is_model_entry(entry))
			continue;
		subplan = binding_of(statement, entry);
		binding = binding_read(subplan);
		entry->relid = binding.table;

		/* Core lists the tables of a subquery that is proved empty twice. */
		if (query == NULL)
			continue;
		binding.query = query;
		binding.cursor_options = cursor_options;
		binding_write(subplan, &binding);
		query = NULL;
	}
}

/* Serves planner_hook. */
PlannedStmt *
bind_plan(planner_hook_type next, Query *query, const char *text, int cursor_options,
		  ParamListInfo params)
{
	Query *copy = may_need_model(query, params) ? copyObject(query) : NULL;

	/* Once a call has come through this hook, no query is the first again. */
	Planning outer =
		planning == PLANNING_FIRST_QUERY ? PLANNING_WITHOUT_MODELS : planning;
	PlannedStmt *statement;

	if (copy == NULL)
		planning = PLANNING_WITHOUT_MODELS;
	else
		planning =
			cursor_options & CURSOR_OPT_FAST_PLAN ? PLANNING_CURSOR : PLANNING_WITH_COPY;

	/* Statements on other tables have nothing to restore, and so skip PG_TRY. */
	if (planning == outer)
		statement = next(query, text, cursor_options, params);
	else
	{
		PG_TRY();
		{
			statement = next(query, text, cursor_options, params);
		}
		PG_FINALLY();
		{
			planning = outer;
		}
		PG_END_TRY();
	}
	if (copy)
		make_reusable(statement, copy, cursor_options);
	return statement;
}

/* Plans a binding's query for the values that it is about to run with. */
PlannedStmt *
bind_plan_afresh(QueryDesc *run, const Binding *binding, int flags, bool may_bind)
{
	Query *query = copyObject(binding->query);
	int options = binding->cursor_options;
	Afresh outer = afresh;
	PlannedStmt *statement;

	/* A cursor was allowed to scroll if the old plan could. */
	if (flags & EXEC_FLAG_BACKWARD)
		options |= CURSOR_OPT_SCROLL;
	afresh = may_bind ? AFRESH_WITH_MODELS : AFRESH_WITHOUT_MODELS;
	PG_TRY();
	{
		statement = pg_plan_query(query, run->sourceText, options, run->params);
	}
	PG_FINALLY();
	{
		afresh = outer;
	}
	PG_END_TRY();
	return statement;
}

/* If the values are known now, the best model is the leaf that they select. */
static int
choose_model(PlannerInfo *root, const RoutedRel *routed, PartitionDesc partitions,
			 List *selector)
{
	LOCKMODE mode = planner_rt_fetch(routed->rel->relid, root)->rellockmode;
	SelectorInput input = {&routed->probe->rule, partitions->boundinfo};
	List *estimate = selector_estimate(root, selector);
	int partition = estimate ? selector_run(estimate, &input) : NO_PARTITION;

	/* A plan that is kept may serve an administrator now, and single tenants later. */
	if (partition == MANY_PARTITIONS && afresh != AFRESH_NO)
		return NO_PARTITION;
	if (partition < 0)
		return largest_free_leaf(partitions, mode);
	LockRelationOid(partitions->oids[partition], mode);
	return leaf_describe(partitions->oids[partition]) ? partition : NO_PARTITION;
}

/*
 * WHERE CURRENT OF needs every leaf that its own statement scans in the cursor's plan.
 * Core keeps them there for FOR UPDATE, and where it prunes by an InitPlan, so we must
 * too.  A first query can be a cursor's if it is planned within another statement.
 */
static bool
may_be_cursor(void)
{
	return planning == PLANNING_FIRST_QUERY ? ActivePortal != NULL
											: planning == PLANNING_CURSOR;
}

/*
 * Called as core builds a routed table, with what its conditions imply.  Returns
 * true if the table is to be scanned through a model.
 */
bool
bind_table(PlannerInfo *root, const RoutedRel *routed, List *matches)
{
	RangeTblEntry *entry = planner_rt_fetch(routed->rel->relid, root);
	bool is_first = planning == PLANNING_FIRST_QUERY;
	Binding binding = {.table = entry->relid};
	PartitionDesc partitions;
	Relation table;
	int model;

	if (!enable_binding || planning == PLANNING_WITHOUT_MODELS ||
		routed->rel->nparts < 2 || routed->rel->reloptkind != RELOPT_BASEREL)
		return false;

	/* Discard the session's plans, this one too, so that the next has the copy. */
	if (is_first && selector_make(root, routed, matches, false, &(List *){NIL}) != NIL)
		ResetPlanCache();
	if ((is_first && others_add_paths) ||
		(may_be_cursor() && root->parse->rowMarks != NIL))
		return false;
	binding.selector = selector_make(root, routed, matches, is_first,
									 may_be_cursor() ? NULL : &binding.subselects);
	if (binding.selector == NIL)
		return false;

	table = table_open(entry->relid, NoLock);
	partitions = PartitionDirectoryLookup(root->glob->partition_directory, table);
	table_close(table, NoLock);
	model = choose_model(root, routed, partitions, binding.selector);
	if (model == NO_PARTITION ||
		(is_first && !leaves_are_alike(partitions, partitions->oids[model])))
		return false;

	/* The model's range table entry starts as a copy of its parent's. */
	binding.model = partitions->oids[model];
	binding_number(entry) = binding_add(root, &binding);
	model_impose(root, routed, model);
	return true;
}

/*
 * Called once all the scans are planned.  Other sessions can meanwhile add an index
 * or validate a constraint, and a description must cover all that the planner saw.
 */
void
bind_describe_models(PlannerInfo *root)
{
	ListCell *cell;

	foreach(cell, root->glob->subplans)
	{
		Binding binding;

		if (!is_binding(lfirst(cell)))
			continue;
		binding = binding_read(lfirst(cell));
		describe_model(&binding);
		binding_write(lfirst(cell), &binding);
	}
}
