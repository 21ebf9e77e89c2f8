/*
 * subquery_facts.c
 *		Finds what a subquery's WHERE clause says about the rows that it returns.
 *
 * A column that is passed through has its value from a row that satisfied the
 * WHERE clause, whatever grouping, windows or LIMIT follow.  Grouping sets and
 * set operations are the exceptions.  The subquery has not been planned yet.
 */
#include "postgres.h"

#include "access/table.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/partcache.h"

#include "planner.h"

typedef struct Outputs
{
	Query *subquery;
	Index relid; /* 0 to leave the subquery's own columns as they are */
	bool failed;
} Outputs;

/* The query's output that is this column of its own, as a Var of "relid"; or NULL. */
Var *
output_of_column(Query *query, Var *column, Index relid)
{
	ListCell *cell;

	foreach(cell, query->targetList)
	{
		TargetEntry *target = lfirst(cell);

		if (!target->resjunk && column->varlevelsup == 0 && IsA(target->expr, Var) &&
			is_column(ungrouped(query, (Node *) target->expr), column))
			return makeVarFromTargetEntry((int) relid, target);
	}
	return NULL;
}

/* Only nodes that mean the same at any query level are let through. */
static Node *
in_outer_terms(Node *node, void *context)
{
	Outputs *outputs = context;
	Var *output;

	if (node == NULL)
		return NULL;
	switch (nodeTag(node))
	{
		case T_Var:
			if (outputs->relid == 0 && ((Var *) node)->varlevelsup == 0)
				return copyObjectImpl(node);
			output = output_of_column(outputs->subquery, (Var *) node, outputs->relid);
			if (output)
				return (Node *) output;
			break;
		case T_Param:
			if (((Param *) node)->paramkind == PARAM_EXTERN)
				return copyObjectImpl(node);
			break;
		case T_ArrayExpr:
		case T_BoolExpr:
		case T_CoalesceExpr:
		case T_CoerceViaIO:
		case T_CollateExpr:
		case T_Const:
		case T_FuncExpr:
		case T_List:
		case T_NullIfExpr:
		case T_OpExpr:
		case T_RelabelType:
		case T_ScalarArrayOpExpr:
		case T_SQLValueFunction:
			return expression_tree_mutator(node, in_outer_terms, context);
		default:
			break;
	}
	outputs->failed = true;
	return node;
}

static List *
add_conjuncts(List *facts, Node *clause, Outputs *outputs)
{
	ListCell *cell;

	check_stack_depth();
	if (is_andclause(clause))
	{
		foreach(cell, ((BoolExpr *) clause)->args)
			facts = add_conjuncts(facts, lfirst(cell), outputs);
		return facts;
	}
	outputs->failed = false;
	clause = in_outer_terms(clause, outputs);
	if (clause == NULL || outputs->failed || contain_volatile_functions(clause))
		return facts;
	return lappend(facts, clause);
}

static List *
where_clauses(PlannerInfo *root, Query *query, Index relid)
{
	List *clauses = add_conjuncts(NIL, query->jointree->quals, &(Outputs){query, relid});

	if (clauses == NIL)
		return NIL;
	return make_ands_implicit(
		(Expr *) eval_const_expressions(root, (Node *) make_ands_explicit(clauses)));
}

/* A routed table's rule, if it takes the first segment; otherwise NULL. */
static const Rule *
first_segment_rule(const RangeTblEntry *entry)
{
	RuleFunction *function;
	Relation table;

	if (entry->rtekind != RTE_RELATION || entry->relkind != RELKIND_PARTITIONED_TABLE)
		return NULL;
	table = table_open(entry->relid, NoLock);
	function = rule_of_support_function(&RelationGetPartitionKey(table)->partsupfunc[0]);
	table_close(table, NoLock);
	return function && takes_first_segment(&function->rule) ? &function->rule : NULL;
}

/*
 * A subquery may fix the prefix by the key, and return only a foreign key.  The clause
 * is strict, so the row is one of the table's, for which its CHECKs hold.
 */
static List *
colocated_facts(PlannerInfo *root, Query *query, Index varno, Index relid)
{
	KeyInfo keyinfo = {root, first_segment_rule(rt_fetch(varno, query->rtable))};
	PlannerInfo below = {.parse = query};
	List *facts = NIL;
	List *columns;
	Expr *prefix;
	ListCell *cell;

	columns = keyinfo.rule ? colocated_columns(&below, varno, keyinfo.rule, NULL) : NIL;
	if (list_length(columns) < 2)
		return NIL;
	keyinfo.key = ((ColocatedColumn *) linitial(columns))->column;
	prefix = fixed_prefix(keyinfo.rule,
						  match_clauses(&keyinfo, where_clauses(root, query, 0)));
	for_each_from(cell, prefix ? columns : NIL, 1)
	{
		ColocatedColumn *colocated = lfirst(cell);
		Var *output = output_of_column(query, colocated->column, relid);

		if (output && !colocated->nullable)
			facts = lappend(facts, make_prefix_qual(keyinfo.rule, output, prefix));
	}
	return facts;
}

static Query *
query_of(PlannerInfo *root, RangeTblEntry *entry)
{
	ListCell *cell;

	if (entry->rtekind == RTE_SUBQUERY)
		return entry->subquery;
	if (entry->rtekind != RTE_CTE || entry->ctelevelsup != 0)
		return NULL;
	foreach(cell, root->parse->cteList)
	{
		CommonTableExpr *cte = lfirst(cell);

		if (strcmp(cte->ctename, entry->ctename) == 0)
			return (Query *) cte->ctequery;
	}
	return NULL;
}

/* Returns clauses that hold for every row of a subquery or CTE in FROM. */
List *
subquery_facts(PlannerInfo *root, Index relid)
{
	RangeTblEntry *entry = planner_rt_fetch(relid, root);
	Query *query = entry ? query_of(root, entry) : NULL;
	List *facts;

	if (query == NULL || query->commandType != CMD_SELECT || query->setOperations ||
		query->groupingSets != NIL || query->jointree == NULL ||
		query->jointree->quals == NULL)
		return NIL;
	facts = where_clauses(root, query, relid);
	for (int varno = 1; varno <= list_length(query->rtable); varno++)
		facts = list_concat(facts, colocated_facts(root, query, varno, relid));
	return facts;
}
