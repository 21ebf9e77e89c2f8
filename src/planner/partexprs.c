/*
 * partexprs.c
 *		Lets joins and aggregates on the prefix run partition by partition.
 *
 * Core does that for any expression in rel->partexprs, so we append the ones
 * whose value decides the partition as well as the key does.  It takes them as
 * interchangeable, also in "a.key = NAME(b.key)", which is right only if the
 * prefix of a prefix is itself.  That holds for every kind of rule but "suffix".
 * With a span, equal prefixes do not mean equal partitions at all.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_class.h"
#include "catalog/pg_operator.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"

#include "planner.h"

/*
 * A FULL JOIN has a partition expression for each pair from its two sides, so
 * each one that we add multiplies the planning time of a chain of them.
 */
#define MAX_FULL_JOINS 6

int partitionwise_join_limit = 1024;

typedef struct Mentions
{
	const Rule *rule;
	bool is_key;
	Var *mentioned; /* the column as the query names it */
	Var *own;		/* the same, in the table at hand */
	List *found;
} Mentions;

static Node *
use_own_column(Node *node, void *own)
{
	if (node && IsA(node, Var))
		return copyObjectImpl(own);
	return expression_tree_mutator(node, use_own_column, own);
}

static bool
find_mentions(Node *node, void *context)
{
	Mentions *mentions = context;
	Extraction extraction;
	Var *column;

	if (node == NULL)
		return false;
	if (IsA(node, Var) && !mentions->is_key && is_column(node, mentions->mentioned))
		mentions->found = list_append_unique(mentions->found, mentions->own);
	if (IsA(node, FuncExpr) &&
		(extraction = prefix_extraction(mentions->rule, node, &column)) !=
			EXTRACTS_NOTHING &&
		is_column((Node *) column, mentions->mentioned) &&
		(extraction == EXTRACTS_PREFIX ||
		 (mentions->is_key && !mentions->rule->whole_key)))
	{
		mentions->found =
			list_append_unique(mentions->found, use_own_column(node, mentions->own));
		return false;
	}
	return expression_tree_walker(node, find_mentions, context);
}

/*
 * Core matches GROUP BY to a partition expression without asking which equality
 * it groups by, and citext's, for one, puts several prefixes in a group.
 */
static bool
grouped_loosely(PlannerInfo *root, const Mentions *mentions)
{
	ListCell *cell;

	foreach(cell, root->parse->groupClause)
	{
		SortGroupClause *group = lfirst(cell);
		Node *operand = get_sortgroupclause_expr(group, root->parse->targetList);
		Var *column;

		if (group->eqop == TextEqualOperator)
			continue;
		if (prefix_extraction(mentions->rule, operand, &column) != EXTRACTS_NOTHING)
			operand = (Node *) column;
		if (is_column(operand, mentions->mentioned))
			return true;
	}
	return false;
}

/* The expressions over one column that the query could join or group by. */
static List *
mentions_of(PlannerInfo *root, const RoutedRel *routed, Var *column, bool may_join)
{
	Mentions mentions = {&routed->probe->rule, column == routed->key, column, column,
						 NIL};
	RelOptInfo *rel = routed->rel;
	ListCell *cell;

	for (; parent_rel(root, rel); rel = parent_rel(root, rel))
	{
		mentions.mentioned = parent_column(root, rel, mentions.mentioned);
		if (mentions.mentioned == NULL)
			return NIL;
	}
	if (grouped_loosely(root, &mentions))
		return NIL;
	(void) find_mentions((Node *) root->parse->jointree, &mentions);
	if (mentions.found != NIL && !may_join)
		return NIL;
	foreach(cell, root->parse->targetList)
	{
		if (lfirst_node(TargetEntry, cell)->ressortgroupref != 0)
			(void) find_mentions(lfirst(cell), &mentions);
	}
	return mentions.found;
}

static int
count_full_joins(PlannerInfo *root)
{
	int count = 0;
	ListCell *cell;

	foreach(cell, root->parse->rtable)
	{
		RangeTblEntry *entry = lfirst(cell);

		count += entry->rtekind == RTE_JOIN && entry->jointype == JOIN_FULL;
	}
	return count;
}

/*
 * Core plans a partitionwise join for every pair of subsets of the tables, and
 * every partition.  We ask for that if it costs no more than planning the scans
 * of all partitions would, at two scans for a join, or is within the limit.
 */
static bool
joins_are_affordable(PlannerInfo *root, RelOptInfo *rel, int live_parts)
{
	double siblings = 1;
	int tables = 0;
	double pairs;

	/* Partitions are added to the range table after the query's own entries. */
	for (int i = 1; i < root->simple_rel_array_size; i++)
	{
		RangeTblEntry *entry = root->simple_rte_array[i];
		AppendRelInfo *link = root->append_rel_array ? root->append_rel_array[i] : NULL;

		if (link && OidIsValid(link->parent_reloid))
			break;
		tables +=
			entry && !link && entry->inh && entry->relkind == RELKIND_PARTITIONED_TABLE;
	}
	for (RelOptInfo *above = rel; (above = parent_rel(root, above)) != NULL;)
		siblings *= Max(bms_num_members(above->live_parts), 1);
	pairs = (pow(3, tables) + 1) / 2 - pow(2, tables);
	return pairs * live_parts <= (double) tables * rel->nparts / 2 ||
		   pairs * live_parts * siblings <= partitionwise_join_limit;
}

/* "live_parts" is how many partitions are expected to survive pruning. */
void
partexprs_extend(PlannerInfo *root, const RoutedRel *routed, int live_parts)
{
	const Rule *rule = &routed->probe->rule;
	RelOptInfo *rel = routed->rel;
	bool may_join;
	List *columns;
	ListCell *cell;

	if (!(enable_partitionwise_join || enable_partitionwise_aggregate) ||
		(list_length(root->parse->rtable) == 1 && root->parse->groupClause == NIL) ||
		rule->max_span > 0 || rule->take == TAKE_SUFFIX ||
		count_full_joins(root) > MAX_FULL_JOINS)
		return;
	may_join = !enable_partitionwise_join || joins_are_affordable(root, rel, live_parts);

	/* Pruning looks only at the first expression, which stays the key. */
	rel->partexprs[0] =
		list_concat(rel->partexprs[0], mentions_of(root, routed, routed->key, may_join));
	columns = list_copy_tail(colocated_columns(root, rel->relid, rule, NULL), 1);
	foreach(cell, list_concat(columns, alias_columns(root, rel->relid, rule)))
	{
		ColocatedColumn *colocated = lfirst(cell);

		/* NULLs are in every partition: good for a strict join, not for GROUP BY. */
		List **list =
			colocated->nullable ? &rel->nullable_partexprs[0] : &rel->partexprs[0];

		*list = list_concat_unique(
			*list, mentions_of(root, routed, colocated->column, may_join));
	}
}

static bool
has_foreign_table(PlannerInfo *root)
{
	for (int i = 1; i < root->simple_rel_array_size; i++)
	{
		if (root->simple_rel_array[i] && root->simple_rel_array[i]->fdwroutine)
			return true;
	}
	return false;
}

/*
 * The executor prunes no Append of joins or aggregates, and core's costs ignore
 * pruning at run time.  So a table that can be pruned then takes no part in such
 * plans, unless there are shards, which need them to do any of the work.
 *
 * Called once the table has its paths.  Core has no flag for aggregates, but
 * takes a table for unpartitioned while its count of partitions is negative.
 */
void
partitionwise_suspend(PlannerInfo *root, RelOptInfo *rel)
{
	bool is_alone = bms_membership(root->all_baserels) == BMS_SINGLETON;
	bool is_grouped = root->parse->hasAggs || root->parse->groupClause != NIL;

	if (rel->reloptkind != RELOPT_BASEREL ||
		!(is_alone ? enable_partitionwise_aggregate && is_grouped
				   : rel->consider_partitionwise_join) ||
		!prunes_at_run_time(root, rel) || has_foreign_table(root))
		return;
	if (is_alone)
		rel->nparts = -rel->nparts;
	else
		rel->consider_partitionwise_join = false;
}

/* Called once the aggregates are planned: making the pruning steps needs the count. */
void
partitionwise_resume(PlannerInfo *root)
{
	int relid;

	if (bms_get_singleton_member(root->all_baserels, &relid))
	{
		RelOptInfo *rel = root->simple_rel_array[relid];

		if (rel->part_rels && rel->nparts < 0)
			rel->nparts = -rel->nparts;
	}
}
