/*
 * estimate_joined.c
 *		Costs the scans of a table whose tenant is fixed only through a join.
 *
 * Such a table has no restriction, so core expects all of its partition's rows.  The
 * join's own estimate is right only if that stays so.  But fewer rows are scanned, hashed
 * and looped over, and the paths can say that.
 */
#include "postgres.h"

#include "optimizer/cost.h"
#include "optimizer/optimizer.h"

#include "prefix_stats.h"
#include "range_quals.h"

/* A scan returns no more rows than its index finds. */
static void
expect_fetched_rows(Path *path, Path *index_scan)
{
	Selectivity fetched;
	Cost cost;

	cost_bitmap_tree_node(index_scan, &cost, &fetched);
	path->rows = Min(path->rows, clamp_row_est(fetched * path->parent->tuples));
}

/* The rows that the tenant has in a path's outer table, if it is such; else 0. */
static double
tenant_rows(PlannerInfo *root, Relids outer)
{
	RelOptInfo *rel;
	RoutedRel routed;
	KeyInfo keyinfo;
	Expr *prefix;
	Slice value;
	int number;

	if (!bms_get_singleton_member(outer, &number) ||
		(rel = root->simple_rel_array[number]) == NULL || !routed_table(rel, &routed) ||
		!bms_get_singleton_member(rel->live_parts, &number) ||
		(rel = rel->part_rels[number]) == NULL || !routed_ancestor(root, rel, &keyinfo) ||
		leaf_matches(&keyinfo, rel) != NIL ||
		(prefix = query_prefix(root, &routed)) == NULL ||
		!constant_text(estimate_expression_value(root, (Node *) prefix), &value))
		return 0;
	return Max(histogram_share(&keyinfo, rel, value), 0) * rel->rows;
}

/* Core has spread the page reads over a loop for each row of the outer partition. */
static void
expect_fewer_loops(PlannerInfo *root, Path *path, Path *index_scan)
{
	double loops =
		IsA(index_scan, IndexPath) ? tenant_rows(root, PATH_REQ_OUTER(path)) : 0;

	if (loops == 0)
		return;
	loops = clamp_row_est(loops);
	cost_index((IndexPath *) index_scan, root, loops, false);
	if (path != index_scan)
		cost_bitmap_heap_scan(path, root, path->parent, path->param_info, index_scan,
							  loops);
}

/* Called for any leaf once it has its paths: it may be such a table, or join one. */
void
estimates_for_joined_tenant(const Ordering *ordering, RelOptInfo *leaf)
{
	ListCell *cell;

	if (bms_membership(ordering->keyinfo.root->all_baserels) != BMS_MULTIPLE)
		return;
	foreach(cell, leaf->pathlist)
	{
		Path *path = lfirst(cell);
		Path *index_scan =
			IsA(path, BitmapHeapPath) ? ((BitmapHeapPath *) path)->bitmapqual : path;

		if (!IsA(path, IndexPath) && !IsA(path, BitmapHeapPath))
			continue;
		if (path->param_info == NULL && inferred_prefix(ordering, leaf))
			expect_fetched_rows(path, index_scan);
		else if (path->param_info && ordering->table->leaves == 1)
			expect_fewer_loops(ordering->keyinfo.root, path, index_scan);
	}
}
