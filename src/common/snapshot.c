/*
 * snapshot.c
 *		Gives a statement that is about to start a later snapshot.
 *
 * In READ COMMITTED that is as good as its own, since it has read nothing yet.  The
 * caller's stack of active snapshots is left as it is, and the executor's hooks put
 * the new one on top while the statement works.
 */
#include "postgres.h"

#include "tcop/pquery.h"
#include "utils/snapmgr.h"

#include "snapshot.h"

static bool any_replaced;

/*
 * Is it being started in the hidden portal of an EXECUTE command?  That command takes
 * its snapshot before it waits for its query's locks.
 */
bool
is_execute_command(const PlannedStmt *statement)
{
	return ActivePortal && !ActivePortal->visible &&
		   ActivePortal->status == PORTAL_DEFINED && ActivePortal->cplan &&
		   list_length(ActivePortal->stmts) == 1 &&
		   linitial(ActivePortal->stmts) == statement;
}

void
replace_snapshot(QueryDesc *query)
{
	UnregisterSnapshot(query->snapshot);
	query->snapshot = RegisterSnapshot(GetTransactionSnapshot());
	any_replaced = true;
}

/*
 * Makes the statement's snapshot the active one, which its STABLE functions read by.
 * Returns true if the caller must pop it.
 */
bool
push_replaced_snapshot(const QueryDesc *query)
{
	if (!any_replaced || query->snapshot == NULL || !IsMVCCSnapshot(query->snapshot) ||
		(ActiveSnapshotSet() && GetActiveSnapshot() == query->snapshot))
		return false;
	PushActiveSnapshot(query->snapshot);
	return true;
}
