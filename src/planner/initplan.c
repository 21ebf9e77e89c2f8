/*
 * initplan.c
 *		Adds InitPlans, which compute a value once for all of a table's partitions.
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "optimizer/subselect.h"

#include "planner.h"

/*
 * The query level that holds this one's InitPlans.  Core tries min() and max() as
 * ORDER BY ... LIMIT 1 in a copy of their level, before it builds that level's
 * relations.  The copy cannot have any.
 */
PlannerInfo *
initplan_owner(PlannerInfo *root)
{
	PlannerInfo *parent = root->parent_root;

	if (parent && parent->agginfos != NIL && parent->simple_rel_array == NULL)
		return parent;
	return root;
}

/* Plans "(SELECT expr)" or "ARRAY(SELECT expr)", and returns the Param for its result. */
Param *
make_initplan(PlannerInfo *root, SubLinkType type, Expr *expr)
{
	Query *query = makeNode(Query);
	SubLink *link = makeNode(SubLink);

	query->commandType = CMD_SELECT;
	query->jointree = makeFromExpr(NIL, NULL);
	query->targetList = list_make1(makeTargetEntry(expr, 1, NULL, false));
	query->hasTargetSRFs = IsA(expr, FuncExpr) && ((FuncExpr *) expr)->funcretset;
	link->subLinkType = type;
	link->subselect = (Node *) query;
	link->location = -1;
	return castNode(Param,
					SS_process_sublinks(initplan_owner(root), (Node *) link, false));
}
