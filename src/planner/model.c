/*
 * model.c
 *		Makes core plan a routed table as if one partition held all its rows.
 *
 * That partition is the model.  Such a plan is wrong as it stands: the caller
 * must put the right partition in the model's place before it runs (src/bind).
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "partitioning/partbounds.h"

#include "planner.h"

/* Hash bounds with one remainder, which every key has. */
typedef struct ModelBounds
{
	PartitionBoundInfoData bounds;
	int model;
	RestrictInfo *always_true;
} ModelBounds;

/* Real hash bounds have a datum for each partition. */
bool
has_model(const RelOptInfo *rel)
{
	return rel->boundinfo && rel->boundinfo->strategy == PARTITION_STRATEGY_HASH &&
		   rel->boundinfo->ndatums == 0;
}

/*
 * Called before core prunes the table.  Core consults the bounds only if some
 * clause is about the key, so we add one that is always true.
 */
void
model_impose(PlannerInfo *root, const RoutedRel *routed, int partition)
{
	ModelBounds *model = palloc0(sizeof(ModelBounds));
	RelOptInfo *rel = routed->rel;
	List *either = list_make2(make_null_test((Expr *) routed->key, IS_NULL),
							  make_null_test((Expr *) routed->key, IS_NOT_NULL));

	model->always_true = make_clause_info(root, make_orclause(either), 0);
	model->model = partition;
	model->bounds = (PartitionBoundInfoData){.strategy = PARTITION_STRATEGY_HASH,
											 .nindexes = 1,
											 .indexes = &model->model,
											 .null_index = -1,
											 .default_index = -1};
	rel->boundinfo = &model->bounds;
	rel->baserestrictinfo = lappend(rel->baserestrictinfo, model->always_true);
}

/* Called for any parent, before a child inherits its restrictions. */
void
model_found(RelOptInfo *rel)
{
	ModelBounds *model = (ModelBounds *) rel->boundinfo;

	if (!has_model(rel))
		return;
	if (!bms_equal(rel->live_parts, bms_make_singleton(model->model)))
		elog(ERROR, "pruning left other partitions than the model");
	rel->baserestrictinfo = list_delete_ptr(rel->baserestrictinfo, model->always_true);
}

/* A join by partition, or pruning at run time, would go by the model's own bounds. */
static void
hide_partitioning(RelOptInfo *rel)
{
	rel->nparts = 0;
	rel->consider_partitionwise_join = false;
}

/*
 * Called once the table has its paths.  In a query of that table alone, core pushes the
 * output columns down to the leaf's scan, but only if the table still looks partitioned.
 * That saves a plan node, so such a query waits for model_query_planned().
 */
void
model_paths_built(PlannerInfo *root, RelOptInfo *rel)
{
	if (root->parent_root || bms_membership(root->all_baserels) != BMS_SINGLETON ||
		root->parse->hasAggs || root->parse->groupClause != NIL)
		hide_partitioning(rel);
}

/* Called once a query level has its final paths. */
void
model_query_planned(PlannerInfo *root)
{
	int relid;

	if (bms_get_singleton_member(root->all_baserels, &relid) &&
		has_model(root->simple_rel_array[relid]))
		hide_partitioning(root->simple_rel_array[relid]);
}
