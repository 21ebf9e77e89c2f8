/*
 * family.c
 *		Walks between an append relation and its children.
 *
 * A parent is a partitioned table or a flattened UNION ALL.  These functions
 * also work on a child that core is still building.
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/appendinfo.h"

#include "planner.h"

/* Returns NULL at the top. */
RelOptInfo *
parent_rel(PlannerInfo *root, RelOptInfo *rel)
{
	if (rel->reloptkind != RELOPT_OTHER_MEMBER_REL)
		return NULL;
	return root->simple_rel_array[root->append_rel_array[rel->relid]->parent_relid];
}

/* The parent's column that stands for the child's; NULL if a UNION ALL omits it. */
Var *
parent_column(PlannerInfo *root, RelOptInfo *child, Var *column)
{
	AppendRelInfo *link = root->append_rel_array[child->relid];
	ListCell *cell;

	foreach(cell, link->translated_vars)
	{
		Node *translated = lfirst(cell);

		if (is_column(translated, column))
			return makeVar((int) link->parent_relid,
						   (AttrNumber) (foreach_current_index(cell) + 1),
						   exprType(translated), exprTypmod(translated),
						   exprCollation(translated), 0);
	}
	return NULL;
}

/* Rewrites an expression over the parent as one over the child. */
Node *
translate_to_child(PlannerInfo *root, RelOptInfo *child, Node *node)
{
	if (node == NULL)
		return NULL;
	return adjust_appendrel_attrs(root, node, 1, &root->append_rel_array[child->relid]);
}
