/*
 * whole_sql.c
 *		Writes a query level, as the planner has left it, as one SELECT for a shard.
 *
 * The shard joins, filters, groups, sorts, limits and locks.  It returns only columns,
 * aggregates and what it has grouped or sorted by, and the coordinator computes the
 * outputs from those.  So the SELECT list can call any function.
 */
#include "postgres.h"

#include "catalog/pg_constraint.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/tlist.h"
#include "utils/typcache.h"

#include "planner/planner.h"
#include "shard.h"
#include "whole.h"

typedef struct Writer
{
	PlannerInfo *root;
	Deparser *deparser;
	List *tables;
	Relids written;
	List *columns;	   /* TargetEntries for what the shard returns */
	List *groups;	   /* the expressions of GROUP BY */
	bool needs_fences; /* a condition could give away a row that a policy hides */
} Writer;

static char *
fail(Writer *writer)
{
	writer->deparser->failed = true;
	return pstrdup("");
}

static char *
joined(List *words, const char *separator)
{
	StringInfoData sql;
	ListCell *cell;

	initStringInfo(&sql);
	foreach(cell, words)
		appendStringInfo(&sql, "%s%s", foreach_current_index(cell) > 0 ? separator : "",
						 (char *) lfirst(cell));
	return sql.data;
}

static char *
conjunction(List *conditions)
{
	return conditions ? joined(conditions, " AND ") : pstrdup("true");
}

static char *
alias_of(Index relid)
{
	return psprintf("r%u", relid);
}

static List *
add_conditions(Writer *writer, List *conditions, List *quals)
{
	ListCell *qual;
	ListCell *table;

	foreach(qual, quals)
	{
		conditions = lappend(conditions, deparse(writer->deparser, lfirst(qual)));
		foreach(table, writer->tables)
		{
			RoutedRel routed;
			Expr *head;

			if (routed_table(lfirst(table), &routed) &&
				(head = implied_head(&routed.probe->rule, lfirst(qual))) != NULL)
			{
				conditions =
					lappend(conditions, deparse(writer->deparser, (Node *) head));
				break;
			}
		}
	}
	return conditions;
}

static bool
any_may_leak(PlannerInfo *root, List *quals)
{
	ListCell *cell;

	foreach(cell, quals)
	{
		if (condition_may_leak(root, lfirst(cell)))
			return true;
	}
	return false;
}

static bool
join_tree_may_leak(PlannerInfo *root, Node *node)
{
	ListCell *cell;

	check_stack_depth();
	if (IsA(node, RangeTblRef))
		return false;
	if (IsA(node, JoinExpr))
		return any_may_leak(root, (List *) ((JoinExpr *) node)->quals) ||
			   join_tree_may_leak(root, ((JoinExpr *) node)->larg) ||
			   join_tree_may_leak(root, ((JoinExpr *) node)->rarg);
	foreach(cell, castNode(FromExpr, node)->fromlist)
	{
		if (join_tree_may_leak(root, lfirst(cell)))
			return true;
	}
	return any_may_leak(root, (List *) ((FromExpr *) node)->quals);
}

/* The harmless conditions on one table, which can use an index behind its fence. */
static List *
quals_behind_fence(PlannerInfo *root, Index relid)
{
	List *quals = NIL;
	ListCell *cell;

	foreach(cell, root->join_info_list ? NIL : (List *) root->parse->jointree->quals)
	{
		if (bms_equal(pull_varnos(root, lfirst(cell)), bms_make_singleton((int) relid)) &&
			!condition_may_leak(root, lfirst(cell)))
			quals = lappend(quals, lfirst(cell));
	}
	return quals;
}

/* A shard moves no condition into a subquery that has an OFFSET. */
static char *
table_sql(Writer *writer, Index relid, List **conditions)
{
	PlannerInfo *root = writer->root;
	char *sql = NULL;
	List *policies = NIL;
	ListCell *cell;

	foreach(cell, writer->tables)
	{
		if (lfirst_node(RelOptInfo, cell)->relid == relid)
			sql = psprintf("{%d} %s", foreach_current_index(cell), alias_of(relid));
	}
	if (sql == NULL || bms_is_member((int) relid, writer->written))
		return fail(writer);
	writer->written = bms_add_member(writer->written, (int) relid);

	/* Each level of security conditions is trusted only with what passes the last. */
	foreach(cell, planner_rt_fetch(relid, root)->securityQuals)
	{
		if (foreach_current_index(cell) > 0 && any_may_leak(root, lfirst(cell)))
			return fail(writer);
		policies = add_conditions(writer, policies, lfirst(cell));
	}
	if (policies == NIL || !writer->needs_fences)
	{
		*conditions = list_concat(*conditions, policies);
		return sql;
	}
	return psprintf(
		"(SELECT * FROM %s WHERE %s OFFSET 0) %s", sql,
		conjunction(add_conditions(writer, policies, quals_behind_fence(root, relid))),
		alias_of(relid));
}

static char *from_sql(Writer *writer, Node *node, List **conditions);

static char *
join_sql(Writer *writer, JoinExpr *join, List **conditions)
{
	int before = list_length(*conditions);
	char *left = from_sql(writer, join->larg, conditions);
	bool filters_left = list_length(*conditions) > before;
	bool filters_right;
	List *on = NIL;
	char *right;

	/* The planner has found that the join changes nothing. */
	if (join->jointype == JOIN_LEFT && IsA(join->rarg, RangeTblRef) &&
		!bms_is_member(((RangeTblRef *) join->rarg)->rtindex, writer->root->all_baserels))
		return left;
	right = from_sql(writer, join->rarg, &on);
	filters_right = on != NIL;
	on = add_conditions(writer, on, (List *) join->quals);

	/* An anti-join with an rtindex was a LEFT JOIN, and still has its IS NULL. */
	if (join->jointype == JOIN_SEMI ||
		(join->jointype == JOIN_ANTI && join->rtindex == 0))
	{
		*conditions =
			lappend(*conditions, psprintf("%sEXISTS (SELECT FROM %s WHERE %s)",
										  join->jointype == JOIN_ANTI ? "NOT " : "",
										  right, conjunction(on)));
		return left;
	}
	if (join->jointype == JOIN_INNER)
	{
		*conditions = list_concat(*conditions, on);
		return psprintf("(%s CROSS JOIN %s)", left, right);
	}
	if (join->jointype == JOIN_LEFT || join->jointype == JOIN_ANTI)
		return psprintf("(%s LEFT JOIN %s ON %s)", left, right, conjunction(on));
	if (join->jointype == JOIN_FULL && !filters_left && !filters_right)
		return psprintf("(%s FULL JOIN %s ON %s)", left, right, conjunction(on));
	return fail(writer);
}

/* Returns a FROM item, and adds the conditions that its rows have yet to pass. */
static char *
from_sql(Writer *writer, Node *node, List **conditions)
{
	char *sql = NULL;
	ListCell *cell;

	check_stack_depth();
	if (IsA(node, RangeTblRef))
		return table_sql(writer, ((RangeTblRef *) node)->rtindex, conditions);
	if (IsA(node, JoinExpr))
		return join_sql(writer, (JoinExpr *) node, conditions);
	foreach(cell, castNode(FromExpr, node)->fromlist)
	{
		char *item = from_sql(writer, lfirst(cell), conditions);

		sql = sql ? psprintf("(%s CROSS JOIN %s)", sql, item) : item;
	}
	*conditions =
		add_conditions(writer, *conditions, (List *) ((FromExpr *) node)->quals);
	return sql ? sql : fail(writer);
}

/* Core would mistake a column that uses no table for the parameter that it is made of. */
static int
column_number(Writer *writer, Node *expression)
{
	if (is_statement_value(expression))
		(void) fail(writer);
	writer->columns = add_to_flat_tlist(writer->columns, list_make1(expression));
	return tlist_member((Expr *) expression, writer->columns)->resno;
}

/* Lists the columns of GROUP BY, DISTINCT ON or ORDER BY, by number. */
static char *
keys_sql(Writer *writer, List *keys, bool with_direction)
{
	List *words = NIL;
	ListCell *cell;

	foreach(cell, keys)
	{
		SortGroupClause *key = lfirst(cell);
		Node *expression = get_sortgroupclause_expr(key, writer->root->processed_tlist);
		TypeCacheEntry *type = lookup_type_cache(
			exprType(expression), TYPECACHE_EQ_OPR | TYPECACHE_LT_OPR | TYPECACHE_GT_OPR);
		int number = column_number(writer, expression);

		if (key->eqop != type->eq_opr || (with_direction && key->sortop != type->lt_opr &&
										  key->sortop != type->gt_opr))
			return fail(writer);
		words = lappend(
			words, with_direction ? psprintf("%d %s NULLS %s", number,
											 key->sortop == type->lt_opr ? "ASC" : "DESC",
											 key->nulls_first ? "FIRST" : "LAST")
								  : psprintf("%d", number));
	}
	return joined(words, ", ");
}

static bool
add_needed_columns(Node *node, void *context)
{
	Writer *writer = context;

	if (node == NULL || tlist_member((Expr *) node, writer->columns))
		return false;
	if (IsA(node, Var) || IsA(node, Aggref) || IsA(node, PlaceHolderVar) ||
		IsA(node, GroupingFunc))
	{
		(void) column_number(writer, node);
		return false;
	}
	return expression_tree_walker(node, add_needed_columns, context);
}

/* A column outside GROUP BY needs a primary key in it, which a fence would hide. */
static bool
has_ungrouped_column(Node *node, void *context)
{
	Writer *writer = context;
	List *constraints = NIL;

	if (node == NULL || IsA(node, Aggref) || list_member(writer->groups, node))
		return false;
	if (IsA(node, Var))
		return writer->needs_fences ||
			   !check_functional_grouping(
				   planner_rt_fetch(((Var *) node)->varno, writer->root)->relid,
				   ((Var *) node)->varno, 0, writer->groups, &constraints);
	return expression_tree_walker(node, has_ungrouped_column, context);
}

static void
append_locks(Writer *writer, StringInfo sql)
{
	static const char *const strengths[] = {
		[LCS_FORKEYSHARE] = "KEY SHARE",
		[LCS_FORSHARE] = "SHARE",
		[LCS_FORNOKEYUPDATE] = "NO KEY UPDATE",
		[LCS_FORUPDATE] = "UPDATE",
	};
	static const char *const policies[] = {
		[LockWaitBlock] = "",
		[LockWaitSkip] = " SKIP LOCKED",
		[LockWaitError] = " NOWAIT",
	};
	ListCell *cell;

	foreach(cell, writer->root->parse->rowMarks)
	{
		RowMarkClause *mark = lfirst(cell);

		if (writer->needs_fences)
			(void) fail(writer);
		if (bms_is_member((int) mark->rti, writer->written))
			appendStringInfo(sql, " FOR %s OF %s%s", strengths[mark->strength],
							 alias_of(mark->rti), policies[mark->waitPolicy]);
	}
}

/* All that follows the SELECT list. */
static char *
clauses_sql(Writer *writer)
{
	Query *query = writer->root->parse;
	List *conditions = NIL;
	StringInfoData sql;

	initStringInfo(&sql);
	appendStringInfo(&sql, "FROM %s",
					 from_sql(writer, (Node *) query->jointree, &conditions));
	if (conditions != NIL)
		appendStringInfo(&sql, " WHERE %s", conjunction(conditions));

	/* The planner may have left no aggregate to show that there is one group. */
	if (query->groupClause != NIL)
		appendStringInfo(&sql, " GROUP BY %s",
						 keys_sql(writer, query->groupClause, false));
	else if (query->hasAggs || writer->root->hasHavingQual)
		appendStringInfoString(&sql, " GROUP BY ()");
	if (query->havingQual)
		appendStringInfo(&sql, " HAVING %s",
						 deparse(writer->deparser, (Node *) make_ands_explicit(
													   (List *) query->havingQual)));
	if (query->sortClause != NIL)
		appendStringInfo(&sql, " ORDER BY %s", keys_sql(writer, query->sortClause, true));
	if (query->limitCount)
		appendStringInfo(&sql, " LIMIT %s", deparse(writer->deparser, query->limitCount));
	if (query->limitOffset)
		appendStringInfo(&sql, " OFFSET %s",
						 deparse(writer->deparser, query->limitOffset));
	append_locks(writer, &sql);
	return sql.data;
}

/*
 * Returns the SQL, with {n} for the leaf of the nth of "tables", or NULL if the query
 * cannot be sent.  "columns" gets what it returns, from which "outputs" can be computed.
 */
char *
whole_sql(PlannerInfo *root, Deparser *deparser, List *tables, List *outputs,
		  List **columns)
{
	Query *query = root->parse;
	Writer writer = {
		.root = root,
		.deparser = deparser,
		.tables = tables,
		.groups = get_sortgrouplist_exprs(query->groupClause, root->processed_tlist),
		.needs_fences = root->qual_security_level > 0 &&
						join_tree_may_leak(root, (Node *) query->jointree),
	};
	const char *distinct = "";
	List *words = NIL;
	char *clauses;
	ListCell *cell;

	foreach(cell, tables)
	{
		Index relid = lfirst_node(RelOptInfo, cell)->relid;

		deparse_add_table(deparser, (int) relid, planner_rt_fetch(relid, root)->relid,
						  alias_of(relid));
	}
	clauses = clauses_sql(&writer);
	if (query->distinctClause != NIL)
	{
		distinct = psprintf("DISTINCT ON (%s) ",
							keys_sql(&writer, query->distinctClause, false));

		/* A column of GROUP BY is in our SELECT list, though perhaps not in the user's.
		 */
		if (!query->hasDistinctOn && query->groupClause == NIL)
			distinct = "DISTINCT ";
	}
	(void) add_needed_columns((Node *) outputs, &writer);
	foreach(cell, writer.columns)
		words = lappend(words,
						deparse(deparser, (Node *) lfirst_node(TargetEntry, cell)->expr));

	if (deparser->failed || !bms_equal(writer.written, root->all_baserels) ||
		(writer.groups != NIL &&
		 has_ungrouped_column((Node *) list_make2(writer.columns, query->havingQual),
							  &writer)))
		return NULL;
	*columns = writer.columns;
	return psprintf("SELECT %s%s %s", distinct, words ? joined(words, ", ") : "NULL",
					clauses);
}
