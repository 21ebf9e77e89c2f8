/*
 * foreign_paths.c
 *		Tells postgres_fdw what it cannot know about a routed table's partitions.
 *
 * postgres_fdw still decides what is safe to send, and builds every path.  We
 * stand between it and core to add implied conditions, to hold back what it would
 * send wrongly, and to correct estimates.  Its own remedy for those,
 * use_remote_estimate, would make a generic plan need every shard to be up,
 * whichever tenant it is for.
 */
#include "postgres.h"

#include "catalog/pg_collation.h"
#include "foreign/fdwapi.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "planner/planner.h"
#include "shard.h"

/*
 * Assumed when grouping by the prefix.  Core has no statistics for it, and would
 * expect as many groups as there are distinct keys.
 */
#define ROWS_PER_PREFIX 10

/* Each leaf has its own callbacks, which the joins and groupings above it share. */
typedef struct ShardRoutine
{
	FdwRoutine routine;
	FdwRoutine *next;
	const Rule *rule; /* NULL to hold back wrong paths, and do no more */
} ShardRoutine;

static ShardRoutine *
routine_of(RelOptInfo *rel)
{
	return (ShardRoutine *) rel->fdwroutine;
}

/*
 * postgres_fdw never sends a COLLATE.  It overlooks one that names the default,
 * or is in an aggregate's ORDER BY, and the shard then goes by the column's own.
 */
static bool
changes_collation(Node *node, void *context)
{
	if (node && IsA(node, RelabelType))
	{
		Oid own = exprCollation((Node *) ((RelabelType *) node)->arg);

		if (OidIsValid(own) && own != exprCollation(node))
			return true;
	}
	return expression_tree_walker(node, changes_collation, context);
}

static bool
would_be_sent_wrongly(Node *node)
{
	return changes_collation(node, NULL) || case_guards_subquery(node, NULL);
}

/*
 * Must the coordinator test this itself?  A shard would test it in whatever order it
 * liked, and so perhaps on a row that a policy hides.
 */
static bool
must_stay(PlannerInfo *root, const RestrictInfo *info, Index trusted_level)
{
	return changes_collation((Node *) info->clause, NULL) ||
		   (info->security_level > trusted_level &&
			condition_may_leak(root, info->clause));
}

static bool
any_must_stay(PlannerInfo *root, List *clauses)
{
	ListCell *cell;

	foreach(cell, clauses)
	{
		RestrictInfo *info = lfirst(cell);

		if (must_stay(root, info, 0) || case_guards_subquery((Node *) info->clause, NULL))
			return true;
	}
	return false;
}

/* postgres_fdw sends no IS TRUE. */
static RestrictInfo *
held_back(PlannerInfo *root, const RestrictInfo *info)
{
	BooleanTest *test = makeNode(BooleanTest);

	test->arg = info->clause;
	test->booltesttype = IS_TRUE;
	test->location = -1;
	return make_clause_info(root, (Expr *) test, info->security_level);
}

/*
 * From "a.key = b.key AND a.key = 'x'" core derives conditions whose value has the
 * column's collation, and postgres_fdw sends none with such a value.  The operator's own
 * collation overrules the default that we give it.
 */
static RestrictInfo *
with_plain_value(PlannerInfo *root, RestrictInfo *info)
{
	OpExpr *equality;
	Node *expression;
	Node *value;

	if (!equals_value(info->clause, &expression, &value) ||
		!(IsA(value, Const) || IsA(value, Param)))
		return info;
	value = copyObjectImpl(value);
	exprSetCollation(value, DEFAULT_COLLATION_OID);
	equality = copyObjectImpl(info->clause);
	equality->args = list_make2(expression, value);
	return make_clause_info(root, (Expr *) equality, info->security_level);
}

static RestrictInfo *
with_parameters(PlannerInfo *root, RestrictInfo *info)
{
	if (!contain_mutable_functions((Node *) info->clause))
		return info;
	return make_clause_info(
		root, (Expr *) stable_values_as_parameters(root, (Node *) info->clause),
		info->security_level);
}

static void
scan_size(PlannerInfo *root, RelOptInfo *leaf, Oid table)
{
	const Rule *rule = routine_of(leaf)->rule;
	List *clauses = NIL;
	ListCell *cell;

	/* Core would ignore it, and return every row. */
	if (planner_rt_fetch(leaf->relid, root)->tablesample)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("cannot use TABLESAMPLE on foreign partition \"%s\"",
					   get_rel_name(table)),
				errhint("Use a condition such as random() < 0.01."));
	(void) refuse_transaction_columns((Node *) leaf->reltarget->exprs, NULL);
	foreach(cell, leaf->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		bool guards = case_guards_subquery((Node *) info->clause, NULL);
		Expr *head = NULL;

		(void) refuse_transaction_columns((Node *) info->clause, NULL);
		if (rule && !info->pseudoconstant && !guards)
		{
			info = with_plain_value(root, with_parameters(root, info));
			head = implied_head(rule, info->clause);
		}
		if (head && !contain_mutable_functions((Node *) head))
		{
			clauses =
				lappend(clauses, make_clause_info(root, head, info->security_level));
			llast_node(RestrictInfo, clauses)->norm_selec = 1;
		}
		if (!info->pseudoconstant &&
			(guards || must_stay(root, info, leaf->baserestrict_min_security)))
			info = held_back(root, info);
		clauses = lappend(clauses, info);
	}
	leaf->baserestrictinfo = clauses;
	routine_of(leaf)->next->GetForeignRelSize(root, leaf, table);
}

/* Under a UNION ALL, the COLLATE can be in the relation's own output. */
static bool
shard_would_missort(RelOptInfo *rel, List *pathkeys)
{
	ListCell *cell;
	ListCell *member;

	foreach(cell, pathkeys)
	{
		EquivalenceClass *equals = lfirst_node(PathKey, cell)->pk_eclass;

		if (equals->ec_collation != DEFAULT_COLLATION_OID)
			continue;
		if (changes_collation((Node *) rel->reltarget->exprs, NULL))
			return true;
		foreach(member, equals->ec_members)
		{
			if (changes_collation(
					(Node *) lfirst_node(EquivalenceMember, member)->em_expr, NULL))
				return true;
		}
	}
	return false;
}

/* A shard computes its sort keys for rows that a policy here would then hide. */
static bool
order_may_leak(PlannerInfo *root, List *pathkeys)
{
	ListCell *cell;
	ListCell *member;

	foreach(cell, root->qual_security_level > 0 ? pathkeys : NIL)
	{
		foreach(member, lfirst_node(PathKey, cell)->pk_eclass->ec_members)
		{
			if (contain_leaked_vars(
					(Node *) lfirst_node(EquivalenceMember, member)->em_expr))
				return true;
		}
	}
	return false;
}

/* A path that claims no order is sent without ORDER BY. */
static void
drop_wrong_orders(PlannerInfo *root, RelOptInfo *rel)
{
	ListCell *cell;

	foreach(cell, rel->pathlist)
	{
		Path *path = lfirst(cell);

		if (IsA(path, ForeignPath) && (shard_would_missort(rel, path->pathkeys) ||
									   order_may_leak(root, path->pathkeys)))
			path->pathkeys = NIL;
	}
}

static void
scan_paths(PlannerInfo *root, RelOptInfo *leaf, Oid table)
{
	List *joins = leaf->joininfo;
	bool has_equalities = leaf->has_eclass_joins;

	/* With use_remote_estimate, postgres_fdw would send conditions from joins too. */
	if (root->qual_security_level > 0 || any_must_stay(root, joins))
	{
		leaf->joininfo = NIL;
		leaf->has_eclass_joins = false;
	}
	routine_of(leaf)->next->GetForeignPaths(root, leaf, table);
	leaf->joininfo = joins;
	leaf->has_eclass_joins = has_equalities;
	drop_wrong_orders(root, leaf);
}

/* The conditions of the scans under a join. */
static List *
scan_clauses(PlannerInfo *root, RelOptInfo *join)
{
	List *clauses = NIL;

	for (int i = -1; (i = bms_next_member(join->relids, i)) >= 0;)
	{
		if (root->simple_rel_array[i])
			clauses = list_concat(clauses, root->simple_rel_array[i]->baserestrictinfo);
	}
	return clauses;
}

/*
 * postgres_fdw charges each condition, the scans' included, once per pair of
 * rows.  A shard that can hash the join spends that once per row, and the scans'
 * conditions are paid for already.  Only costs change here, never a condition.
 */
static void
recosted_join_paths(PlannerInfo *root, RelOptInfo *join, RelOptInfo *outer,
					RelOptInfo *inner, JoinType type, JoinPathExtraData *extra)
{
	double share = 1 / Max(outer->rows, 1) + 1 / Max(inner->rows, 1);
	List *scans = scan_clauses(root, join);
	Cost *scan_costs = palloc(list_length(scans) * sizeof(Cost));
	JoinPathExtraData hashed = *extra;
	bool can_hash = false;
	ListCell *cell;

	hashed.restrictlist = NIL;
	foreach(cell, extra->restrictlist)
	{
		RestrictInfo *copy = palloc(sizeof(RestrictInfo));

		*copy = *lfirst_node(RestrictInfo, cell);
		copy->eval_cost.per_tuple *= Min(share, 1);
		hashed.restrictlist = lappend(hashed.restrictlist, copy);
		can_hash |= OidIsValid(copy->hashjoinoperator);
	}
	foreach(cell, scans)
	{
		QualCost *cost = &lfirst_node(RestrictInfo, cell)->eval_cost;

		scan_costs[foreach_current_index(cell)] = cost->per_tuple;
		cost->per_tuple = 0;
	}
	routine_of(join)->next->GetForeignJoinPaths(root, join, outer, inner, type,
												can_hash ? &hashed : extra);
	foreach(cell, scans)
		lfirst_node(RestrictInfo, cell)->eval_cost.per_tuple =
			scan_costs[foreach_current_index(cell)];
}

/* postgres_fdw checks even the NULLs of an outer join against a column's domain. */
static bool
has_constrained_domain(const RelOptInfo *rel)
{
	ListCell *cell;

	foreach(cell, rel->reltarget->exprs)
	{
		if (DomainHasConstraints(exprType(lfirst(cell))))
			return true;
	}
	return false;
}

static void
join_paths(PlannerInfo *root, RelOptInfo *join, RelOptInfo *outer, RelOptInfo *inner,
		   JoinType type, JoinPathExtraData *extra)
{
	ShardRoutine *shard = routine_of(join);

	/*
	 * Since 17, postgres_fdw sends a semi-join even if one of its conditions has to
	 * stay here, and then asks the shard for columns that the join does not return.
	 */
	if (type == JOIN_SEMI || any_must_stay(root, extra->restrictlist))
		return;
	if (IS_OUTER_JOIN(type) && ((type != JOIN_RIGHT && has_constrained_domain(inner)) ||
								(type != JOIN_LEFT && has_constrained_domain(outer))))
		return;
	if (shard->rule)
		recosted_join_paths(root, join, outer, inner, type, extra);
	else
		shard->next->GetForeignJoinPaths(root, join, outer, inner, type, extra);
	drop_wrong_orders(root, join);
}

static bool
groups_by_prefix(PlannerInfo *root, const Rule *rule, GroupPathExtraData *grouping)
{
	ListCell *cell;
	Var *column;

	foreach(cell, get_sortgrouplist_exprs(root->parse->groupClause, grouping->targetList))
	{
		if (prefix_extraction(rule, lfirst(cell), &column) != EXTRACTS_NOTHING)
			return true;
	}
	return false;
}

/*
 * Has the shard do a GROUP BY on the prefix whenever it can: fetching the groups
 * never costs more than fetching their rows.
 */
static void
upper_paths(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input,
			RelOptInfo *output, void *extra)
{
	ShardRoutine *shard = routine_of(output);
	bool by_prefix = stage == UPPERREL_GROUP_AGG && shard->rule &&
					 groups_by_prefix(root, shard->rule, extra);
	List *local_paths = output->pathlist;
	ListCell *cell;

	if (stage == UPPERREL_GROUP_AGG &&
		(would_be_sent_wrongly((Node *) ((GroupPathExtraData *) extra)->targetList) ||
		 would_be_sent_wrongly(((GroupPathExtraData *) extra)->havingQual)))
		return;
	if (by_prefix)
		output->pathlist = NIL;
	shard->next->GetForeignUpperPaths(root, stage, input, output, extra);
	if (!by_prefix)
		return;
	foreach(cell, output->pathlist)
	{
		Path *path = lfirst(cell);
		double groups = clamp_row_est(Min(path->rows, input->rows / ROWS_PER_PREFIX));

		path->total_cost = path->startup_cost + (path->total_cost - path->startup_cost) *
													groups / Max(path->rows, 1);
		path->rows = groups;
	}
	if (output->pathlist == NIL)
		output->pathlist = local_paths;
}

/* How many parts of the statement write to a sharded or foreign table. */
int
sharded_writes(PlannerInfo *root)
{
	List *queries;
	int count = 0;
	ListCell *cell;

	while (root->parent_root)
		root = root->parent_root;
	queries = list_make1(root->parse);
	foreach(cell, root->parse->cteList)
		queries = lappend(queries, lfirst_node(CommonTableExpr, cell)->ctequery);
	foreach(cell, queries)
	{
		const Query *query = lfirst(cell);
		const RangeTblEntry *target = query->resultRelation > 0
										  ? rt_fetch(query->resultRelation, query->rtable)
										  : NULL;

		count += target && (target->relkind == RELKIND_FOREIGN_TABLE ||
							table_is_sharded(target->relid));
	}
	return count;
}

/* An UPDATE or DELETE that the shard ran whole would see the statement's other writes. */
static bool
plan_direct_modify(PlannerInfo *root, ModifyTable *plan, Index leaf, int position)
{
	const ShardRoutine *shard = routine_of(root->simple_rel_array[leaf]);
	List *assignments = root->processed_tlist;
	bool is_direct;

	if (sharded_writes(root) != 1 || would_be_sent_wrongly((Node *) assignments))
		return false;
	if (shard->rule)
		root->processed_tlist =
			(List *) stable_values_as_parameters(root, (Node *) assignments);
	is_direct = shard->next->PlanDirectModify(root, plan, leaf, position);
	root->processed_tlist = assignments;
	return is_direct;
}

static bool
never_asynchronous(ForeignPath *path)
{
	return false;
}

/* Leaves alone a wrapper that cannot join and aggregate, and so is not postgres_fdw. */
void
foreign_paths_assist(PlannerInfo *root, RelOptInfo *leaf, const Rule *rule)
{
	FdwRoutine *next = leaf->fdwroutine;
	ShardRoutine *shard;

	if (next->GetForeignJoinPaths == NULL || next->GetForeignUpperPaths == NULL)
		return;
	shard = palloc(sizeof(ShardRoutine));
	*shard = (ShardRoutine){*next, next, rule};
	shard->routine.GetForeignRelSize = scan_size;
	shard->routine.GetForeignPaths = scan_paths;
	shard->routine.GetForeignJoinPaths = join_paths;
	shard->routine.GetForeignUpperPaths = upper_paths;
	if (next->PlanDirectModify)
		shard->routine.PlanDirectModify = plan_direct_modify;

	/*
	 * reads.c cannot open an asynchronous scan ahead of a write.  And postgres_fdw fails
	 * if a subplan uses a connection that such a scan is waiting on.
	 */
	if (sharded_writes(root) > 0 || root->glob->subplans != NIL)
		shard->routine.IsForeignPathAsyncCapable = never_asynchronous;
	leaf->fdwroutine = &shard->routine;
}
