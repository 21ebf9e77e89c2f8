/*
 * open_pattern.c
 *		Serves a pattern that is known only at run time from an index on the prefix.
 *
 * "key LIKE $1" usually fixes the prefix, but the plan must also be right for a
 * pattern that leaves it open.  _fixed_prefix() gives the prefix, or then NULL, and
 * each plan made here has a second way to find the rows in that case.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"

#include "hint.h"
#include "range_quals.h"

/* Returns NULL under version 1.0 of the SQL script, which lacks the function. */
static Expr *
call_fixed_prefix(const Ordering *ordering, const Match *match)
{
	Oid function =
		own_function("_fixed_prefix", 4, (Oid[]){INTERNALOID, OIDOID, TEXTOID, TEXTOID});
	Expr *upper =
		match->upper ? match->upper : (Expr *) text_const(ordering, (Slice){"", 0});
	RoutedRel routed;

	if (!OidIsValid(function) ||
		function_aclcheck(function, ACL_ID_PUBLIC, ACL_EXECUTE) != ACLCHECK_OK ||
		!routed_table(parent_rel(ordering->keyinfo.root, ordering->partition), &routed))
		return NULL;
	return (Expr *) makeFuncExpr(
		function, TEXTOID,
		list_make4(integer_const(INT4OID, (int32) match->predicate.kind),
				   integer_const(OIDOID, (int32) routed.probe->oid), match->value, upper),
		ordering->collation, match->predicate.collation, COERCE_EXPLICIT_CALL);
}

/* An expression for the prefix that one of the matches is likely to fix, or NULL. */
Expr *
prefix_at_run_time(const Ordering *ordering, List *matches)
{
	ListCell *cell;

	foreach(cell, matches)
	{
		Match *match = lfirst(cell);
		Expr *prefix;
		Node *estimate;

		if (match->kind != MATCH_PREDICATE || match->predicate.is_array ||
			match->predicate.kind == PRED_KEY || match_is_constant(match) ||
			is_best_left_to_custom_plans(ordering, match->value) ||
			(prefix = call_fixed_prefix(ordering, match)) == NULL)
			continue;
		prefix = share_bound(ordering, prefix);
		estimate = present_value(ordering, prefix);
		if (!IsA(estimate, Const) || !((Const *) estimate)->constisnull)
			return prefix;
	}
	return NULL;
}

/* Makes "column = prefix OR column >= ''", whose second arm is empty unless needed. */
RestrictInfo *
prefix_or_everything(const Ordering *ordering, Expr *prefix)
{
	Expr *start = make_case(make_null_test(prefix, IS_NULL),
							(Expr *) text_const(ordering, (Slice){"", 0}),
							(Expr *) makeNullConst(TEXTOID, -1, ordering->collation));
	RestrictInfo *either = make_clause_info(
		ordering->keyinfo.root,
		make_orclause(
			list_make2(index_comparison(ordering, BTEqualStrategyNumber, prefix),
					   index_comparison(ordering, BTGreaterEqualStrategyNumber, start))),
		0);

	lsecond_node(RestrictInfo, ((BoolExpr *) either->orclause)->args)->norm_selec = 0;
	return either;
}

/* A copy of a scan that runs only if the condition holds; NULL for other paths. */
static Path *
only_if(PlannerInfo *root, const Path *path, Expr *condition)
{
	RestrictInfo *gate = make_clause_info(root, condition, 0);
	IndexPath *scan;
	Path *copy;

	gate->pseudoconstant = root->hasPseudoConstantQuals = true;
	if (IsA(path, IndexPath))
	{
		scan = copy_of(path, sizeof(IndexPath));
		scan->indexinfo = index_without(scan->indexinfo, NIL);
		scan->indexinfo->indrestrictinfo =
			lappend(scan->indexinfo->indrestrictinfo, gate);
		return (Path *) scan;
	}
	copy =
		copy_of(path, IsA(path, BitmapHeapPath) ? sizeof(BitmapHeapPath) : sizeof(Path));
	copy->parent = copy_of(path->parent, sizeof(RelOptInfo));
	copy->parent->baserestrictinfo =
		lappend(list_copy(path->parent->baserestrictinfo), gate);
	return copy;
}

/* A sequential scan would keep a model's plan from being used for other leaves. */
static bool
can_be_second_way(const Ordering *ordering, const Path *path)
{
	return path->param_info == NULL &&
		   (IsA(path, IndexPath) || IsA(path, BitmapHeapPath) ||
			(path->pathtype == T_SeqScan && IsA(path, Path) && !is_model(ordering)));
}

/*
 * What would be chosen without the index: a scan in order if that can stop early, or else
 * the cheapest.  If the leaf has none that will do, all of the index is read.
 */
static Path *
second_way(const Ordering *ordering, IndexOptInfo *index, List *pathkeys)
{
	RelOptInfo *leaf = index->rel;
	Path *cheapest = NULL;
	ListCell *cell;

	foreach(cell, leaf->pathlist)
	{
		Path *path = lfirst(cell);

		if (!can_be_second_way(ordering, path))
			continue;
		if (ordering->keyinfo.root->tuple_fraction > 0 &&
			pathkeys_contained_in(pathkeys, path->pathkeys))
			return path;
		cheapest = cheapest ? cheapest : path;
	}
	if (cheapest)
		return cheapest;
	return (Path *) create_index_path(ordering->keyinfo.root, index, NIL, NIL, NIL, NIL,
									  ForwardScanDirection, false, NULL, 1.0, false);
}

/*
 * Merges an ordered scan of the prefix with another that runs only if there is no
 * prefix, and is then sorted.  Returns NULL if the scan is parameterized.
 */
Path *
unless_open(const Ordering *ordering, IndexOptInfo *index, Expr *prefix, IndexPath *scan)
{
	PlannerInfo *root = ordering->keyinfo.root;
	RelOptInfo *leaf = scan->path.parent;
	MergeAppendPath *merge;
	Path *second;

	if (scan->path.param_info)
		return NULL;
	second = second_way(ordering, index, scan->path.pathkeys);
	merge = makeNode(MergeAppendPath);
	merge->path = scan->path;
	merge->path.type = T_MergeAppendPath;
	merge->path.pathtype = T_MergeAppend;
	merge->path.parallel_safe &= second->parallel_safe;

	/* A row that is checked again after a wait goes to whichever scan runs first. */
	merge->subpaths =
		list_make2(only_if(root, (Path *) scan, make_null_test(prefix, IS_NOT_NULL)),
				   only_if(root, second, make_null_test(prefix, IS_NULL)));
	merge->limit_tuples = -1;

	/* With restrictions, core would look for partitions to prune among the two scans. */
	merge->path.parent = copy_of(leaf, sizeof(RelOptInfo));
	merge->path.parent->baserestrictinfo = NIL;

	/* The table's own MergeAppend would take over a bare one's scans, and prune them. */
	return (Path *) create_projection_path(root, leaf, (Path *) merge, leaf->reltarget);
}
