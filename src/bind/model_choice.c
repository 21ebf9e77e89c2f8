/*
 * model_choice.c
 *		Looks over all of a table's leaves, to find one that can stand for the others.
 *
 * Nothing here waits for a lock: work on one leaf must not hold up other tenants.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/syscache.h"

#include "bind.h"

/* Its size as of the last VACUUM or ANALYZE, or -1 if it is not an ordinary table. */
static int
leaf_pages(Oid leaf)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(leaf));
	int pages = -1;

	if (!HeapTupleIsValid(tuple))
		return -1;
	if (((Form_pg_class) GETSTRUCT(tuple))->relkind == RELKIND_RELATION)
		pages = ((Form_pg_class) GETSTRUCT(tuple))->relpages;
	ReleaseSysCache(tuple);
	return pages;
}

/* Takes the locks that planning for the leaf needs, if they are free. */
static bool
try_lock(Oid oid, LOCKMODE mode)
{
	const Leaf *leaf;
	List *indexes = NIL;
	ListCell *cell;

	if (!ConditionalLockRelationOid(oid, mode))
		return false;
	leaf = leaf_describe(oid);
	for (int i = 0; leaf && i < leaf->nindexes; i++)
		indexes = lappend_oid(indexes, leaf->indexes[i].oid);
	foreach(cell, indexes)
	{
		if (!ConditionalLockRelationOid(lfirst_oid(cell), mode))
			return false;
	}
	return leaf != NULL;
}

/*
 * Locks the largest leaf that is free, since a plan for a small one can be ruinous
 * on a large one.  Returns NO_PARTITION if some leaf is not an ordinary table.
 */
int
largest_free_leaf(PartitionDesc partitions, LOCKMODE mode)
{
	int *pages = palloc(partitions->nparts * sizeof(int));

	for (int i = 0; i < partitions->nparts; i++)
	{
		if ((pages[i] = leaf_pages(partitions->oids[i])) < 0)
			return NO_PARTITION;
	}
	for (;;)
	{
		int largest = 0;

		CHECK_FOR_INTERRUPTS();
		for (int i = 1; i < partitions->nparts; i++)
			largest = pages[i] > pages[largest] ? i : largest;
		if (pages[largest] < 0)
			return NO_PARTITION;
		if (try_lock(partitions->oids[largest], mode))
			return largest;
		pages[largest] = -1;
	}
}

/* Could a plan for the model, which is locked, be bound to every leaf? */
bool
leaves_are_alike(PartitionDesc partitions, Oid model)
{
	Binding binding = {.model = model};
	bool alike = true;

	describe_model(&binding);
	for (int i = 0; alike && i < partitions->nparts; i++)
	{
		const Leaf *leaf;
		ListCell *cell;

		CHECK_FOR_INTERRUPTS();
		if (!ConditionalLockRelationOid(partitions->oids[i], AccessShareLock))
			return false;
		leaf = leaf_describe(partitions->oids[i]);
		alike = leaf_can_stand_in(leaf, &binding);
		foreach(cell, binding.index_definitions)
			alike = alike && OidIsValid(leaf_index(leaf, lfirst_int(cell)));
		UnlockRelationOid(partitions->oids[i], AccessShareLock);
	}
	return alike;
}
