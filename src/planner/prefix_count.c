/*
 * prefix_count.c
 *		Counts a small tenant's rows in the key's index.
 *
 * A histogram cannot tell a tenant that nearly fills a bucket from one with a single
 * row.  Where that can matter, we look in the index, as core does for a column's
 * extremes.  That reads a page or two, and none of the table: dead rows count too.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"

#include "prefix_stats.h"
#include "range_bounds.h"
#include "range_quals.h"

#define LARGE_BUCKET_ROWS 200
#define MAX_COUNTED_ROWS 256

/* A guess that is so many times too high does less harm than counting costs. */
#define TOLERATED_ERROR 4

/* Kept in a leaf's fdw_private, which an ordinary table has no use for. */
typedef struct CountedPrefix
{
	Slice prefix;
	double share;
} CountedPrefix;

/* EXPLAIN would show the count, so the user must be able to get it anyway. */
static bool
may_read_all_rows(PlannerInfo *root, RelOptInfo *rel)
{
	RelOptInfo *parent;
	Oid table;

	while ((parent = parent_rel(root, rel)) != NULL && parent->rtekind == RTE_RELATION)
		rel = parent;
	table = planner_rt_fetch(rel->relid, root)->relid;
	return pg_class_aclcheck(table, GetUserId(), ACL_SELECT) == ACLCHECK_OK &&
		   check_enable_rls(table, InvalidOid, true) != RLS_ENABLED;
}

static IndexOptInfo *
key_index(const KeyInfo *keyinfo, RelOptInfo *leaf)
{
	ListCell *cell;

	foreach(cell, leaf->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);

		if (!index->hypothetical && index->indpred == NIL && sorts_bytewise(index, 0) &&
			index->indexkeys[0] == keyinfo->key->varattno)
			return index;
	}
	return NULL;
}

static int
count_keys(PlannerInfo *root, IndexOptInfo *info, Slice head, int limit)
{
	Relation table = table_open(planner_rt_fetch(info->rel->relid, root)->relid, NoLock);
	Relation index = index_open(info->indexoid, NoLock);
	IndexScanDesc scan = begin_index_scan(table, index, SnapshotAny, 2);
	ScanKeyData bounds[2];
	int count = 0;

	ScanKeyEntryInitialize(&bounds[0], 0, 1, BTGreaterEqualStrategyNumber, InvalidOid,
						   info->indexcollations[0], F_TEXT_PATTERN_GE,
						   PointerGetDatum(slice_text(head)));
	ScanKeyEntryInitialize(&bounds[1], 0, 1, BTLessStrategyNumber, InvalidOid,
						   info->indexcollations[0], F_TEXT_PATTERN_LT,
						   PointerGetDatum(slice_text(range_end(head))));
	index_rescan(scan, bounds, 2, NULL, 0);
	while (count < limit && index_getnext_tid(scan, ForwardScanDirection))
		count++;
	index_endscan(scan);
	index_close(index, NoLock);
	table_close(table, NoLock);
	return count;
}

/* How far it pays to count a prefix's rows; 0 if not at all. */
static int
count_limit(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix, double guess)
{
	if (unresolved_share(keyinfo, leaf, prefix) * leaf->tuples >= LARGE_BUCKET_ROWS)
		return MAX_COUNTED_ROWS;
	if (guess <= TOLERATED_ERROR || histogram_has(keyinfo, leaf, prefix))
		return 0;
	return (int) Min(guess / TOLERATED_ERROR + 1, MAX_COUNTED_ROWS);
}

/* Called for the constant prefix by which core is about to estimate a leaf's rows. */
void
count_if_small(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix)
{
	const Rule *rule = keyinfo->rule;
	CountedPrefix *counted;
	IndexOptInfo *index;
	StringInfoData head;
	double guess;
	int limit;
	int count;

	if (leaf->fdw_private || !formula_prefix_leads(rule))
		return;
	guess = histogram_share(keyinfo, leaf, prefix) * leaf->tuples;
	limit = count_limit(keyinfo, leaf, prefix, guess);
	if (limit == 0 || (index = key_index(keyinfo, leaf)) == NULL ||
		!may_read_all_rows(keyinfo->root, leaf))
		return;
	initStringInfo(&head);
	appendBinaryStringInfo(&head, prefix.data, (int) prefix.len);
	appendBinaryStringInfo(&head, rule->delimiter, (int) rule->delimiter_len);
	count = count_keys(keyinfo->root, index, (Slice){head.data, head.len}, limit);

	/* A tenant with no rows yet is probably about to get some, and a plan may be kept. */
	if (count == 0)
		return;
	counted = palloc(sizeof(CountedPrefix));
	counted->prefix = prefix;
	counted->share = (count < limit ? count : Max(count, guess)) / leaf->tuples;
	counted->share = Min(counted->share, 1);
	leaf->fdw_private = counted;
}

/* The share of a leaf's rows that have the prefix, or -1 before ANALYZE. */
double
prefix_share(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix)
{
	const CountedPrefix *counted = leaf->fdw_private;

	if (counted && same_slice(counted->prefix, prefix))
		return counted->share;
	return histogram_share(keyinfo, leaf, prefix);
}
