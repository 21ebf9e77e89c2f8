/*
 * model.c
 *		Makes core plan a routed table as if one partition held all its rows.
 *
 * That partition is the model.  Such a plan is wrong as it stands: the caller
 * must put the right partition in the model's place before it runs (src/bind).
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "partitioning/partbounds.h"

#include "planner.h"

/* Hash bounds with one remainder, which every key has. */
typedef struct ModelBounds
{
	PartitionBoundInfoData bounds;
	int model;
	RestrictInfo *trigger;
} ModelBounds;

/* Real hash bounds have a datum for each partition. */
bool
has_model(const RelOptInfo *rel)
{
	return rel->boundinfo && rel->boundinfo->strategy == PARTITION_STRATEGY_HASH &&
		   rel->boundinfo->ndatums == 0;
}

/*
 * Called before core prunes the table, whose conditions reject a NULL key.  Core
 * consults the bounds only if some clause is about the key, so we add one.
 */
void
model_impose(PlannerInfo *root, const RoutedRel *routed, int partition)
{
	ModelBounds *model = palloc0(sizeof(ModelBounds));
	NullTest *has_key = makeNode(NullTest);
	RelOptInfo *rel = routed->rel;

	has_key->arg = (Expr *) routed->key;
	has_key->nulltesttype = IS_NOT_NULL;
	has_key->location = -1;
	model->trigger = make_clause_info(root, (Expr *) has_key, 0);
	model->model = partition;
	model->bounds = (PartitionBoundInfoData){.strategy = PARTITION_STRATEGY_HASH,
											 .nindexes = 1,
											 .indexes = &model->model,
											 .null_index = -1,
											 .default_index = -1};
	rel->boundinfo = &model->bounds;
	rel->baserestrictinfo = lappend(rel->baserestrictinfo, model->trigger);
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
	rel->baserestrictinfo = list_delete_ptr(rel->baserestrictinfo, model->trigger);
}

/*
 * Called once the table has its paths.  From here on it must pass for unpartitioned:
 * a join by partition, or pruning at run time, would go by the model's own bounds.
 */
void
model_hide_partitioning(RelOptInfo *rel)
{
	rel->nparts = 0;
	rel->consider_partitionwise_join = false;
}
