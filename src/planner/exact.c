/*
 * exact.c
 *		Spares a scan the filter that its index conditions already enforce.
 *
 * This is the one place where a user's condition goes unchecked, and it may be a
 * policy.  So the index conditions must imply it for every value, also for one that
 * is no prefix at all.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_am.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "utils/fmgroids.h"

#include "range_bounds.h"
#include "range_quals.h"

bool
constant_text(Node *node, Slice *value)
{
	node = strip_relabel(node);
	if (!IsA(node, Const) || ((Const *) node)->constisnull)
		return false;
	*value = text_slice(DatumGetTextPP(((Const *) node)->constvalue));
	return true;
}

/* Does the match, made from this clause, say all that the clause does? */
bool
match_is_equivalent(const Match *match, Expr *clause)
{
	Oid function;

	if (!IsA(clause, OpExpr) && !IsA(clause, FuncExpr))
		return false;
	function = IsA(clause, OpExpr) ? ((OpExpr *) clause)->opfuncid
								   : ((FuncExpr *) clause)->funcid;

	/* "left(key, n) = value" is a head too, but also says that the value is not short. */
	return match->predicate.kind != PRED_HEAD || function == F_STARTS_WITH ||
		   function == F_INT4EQ;
}

/* Returns the predicate that says just what the clause does, or NULL. */
Match *
equivalent_match(const KeyInfo *keyinfo, Expr *clause)
{
	Match *match = is_opclause(clause) || is_funcclause(clause)
					   ? match_clause(keyinfo, (Node *) clause)
					   : NULL;

	return match && match_is_equivalent(match, clause) ? match : NULL;
}

/* Does the predicate hold for all the keys that start with a constant, and no others? */
bool
match_is_head(const Match *match, Slice *head)
{
	Slice value;

	if (match == NULL || !constant_text((Node *) match->value, &value))
		return false;
	if (match->predicate.kind == PRED_LIKE)
		return like_is_head(value, head);
	*head = value;
	return match->predicate.kind == PRED_HEAD;
}

/* Is the head one prefix, with the delimiter after it, and nothing more? */
bool
head_is_prefix(const Rule *rule, Slice head, Slice *prefix)
{
	return formula_prefix_leads(rule) && route_head_prefix(rule, head, prefix) &&
		   prefix->len + rule->delimiter_len == head.len;
}

/* Does the expression call a rule's function that refuses a key with no prefix? */
static bool
refuses_whole_keys(Node *node, void *context)
{
	const Rule *called =
		node && IsA(node, FuncExpr) ? rule_of_prefix_call((FuncExpr *) node) : NULL;

	return (called && !called->whole_key) ||
		   expression_tree_walker(node, refuses_whole_keys, context);
}

/* Does the clause hold for every stored key that has this prefix? */
static bool
holds_for_prefix(const KeyInfo *keyinfo, Expr *clause, Expr *prefix)
{
	Match *match = equivalent_match(keyinfo, clause);
	Slice wanted;
	Slice found;
	Slice head;

	if (match == NULL ||
		(keyinfo->rule->whole_key && refuses_whole_keys((Node *) clause, NULL)))
		return false;
	if (!constant_text((Node *) prefix, &wanted))
		return match->predicate.kind == PRED_PREFIX && equal(match->value, prefix);
	if (match->predicate.kind == PRED_PREFIX)
		return constant_text((Node *) match->value, &found) && same_slice(found, wanted);
	return !key_can_be_bare_prefix(keyinfo->rule) && match_is_head(match, &head) &&
		   head_is_prefix(keyinfo->rule, head, &found) && same_slice(found, wanted);
}

/* The restrictions that need no check in a scan of just this prefix. */
List *
enforced_by_prefix(const KeyInfo *keyinfo, RelOptInfo *leaf, Expr *prefix)
{
	List *enforced = NIL;
	ListCell *cell;

	foreach(cell, leaf->baserestrictinfo)
	{
		if (holds_for_prefix(keyinfo, lfirst_node(RestrictInfo, cell)->clause, prefix))
			enforced = lappend(enforced, lfirst(cell));
	}
	return enforced;
}

/* Do the two bounds take in the keys that start with "lower", and no others? */
bool
bounds_are_head(OpExpr *lower, OpExpr *upper, Slice *head)
{
	Slice end;

	set_opfuncid(lower);
	set_opfuncid(upper);
	if (!(lower->opfuncid == F_TEXT_PATTERN_GE && upper->opfuncid == F_TEXT_PATTERN_LT) &&
		!(lower->opfuncid == F_TEXT_GE && upper->opfuncid == F_TEXT_LT &&
		  collation_sorts_bytewise(upper->inputcollid)))
		return false;
	return constant_text(lsecond(lower->args), head) &&
		   constant_text(lsecond(upper->args), &end) && head->len <= MAX_BOUND_BYTES &&
		   same_slice(end, range_end(*head));
}

/* Core makes a range of LIKE and starts_with(), but never trusts it to be exact. */
static bool
core_range_is_exact(const KeyInfo *keyinfo, IndexClause *clause)
{
	Slice scanned;
	Slice wanted;

	return clause->lossy && list_length(clause->indexquals) == 2 &&
		   match_is_head(equivalent_match(keyinfo, clause->rinfo->clause), &wanted) &&
		   bounds_are_head(
			   (OpExpr *) linitial_node(RestrictInfo, clause->indexquals)->clause,
			   (OpExpr *) lsecond_node(RestrictInfo, clause->indexquals)->clause,
			   &scanned) &&
		   same_slice(scanned, wanted);
}

/* Lets an index condition stand for itself, rather than for the clause that it is from.
 */
static IndexClause *
own_index_clause(const IndexClause *clause, RestrictInfo *qual)
{
	IndexClause *own = makeNode(IndexClause);

	own->rinfo = qual;
	own->indexquals = list_make1(qual);
	own->indexcol = clause->indexcol;
	return own;
}

/* Returns a path for the same scan, without the filters that core's ranges enforce. */
static IndexPath *
with_exact_ranges(const KeyInfo *keyinfo, IndexPath *path)
{
	List *enforced = NIL;
	List *clauses = NIL;
	IndexPath *exact;
	ListCell *cell;

	foreach(cell, path->indexclauses)
	{
		IndexClause *clause = lfirst(cell);

		if (path->indexinfo->relam != BTREE_AM_OID ||
			!core_range_is_exact(keyinfo, clause))
		{
			clauses = lappend(clauses, clause);
			continue;
		}
		enforced = lappend(enforced, clause->rinfo);
		clauses =
			lappend(clauses, own_index_clause(clause, linitial(clause->indexquals)));
		clauses = lappend(clauses, own_index_clause(clause, lsecond(clause->indexquals)));
	}
	if (enforced == NIL)
		return path;
	exact = copy_of(path, sizeof(IndexPath));
	exact->indexclauses = clauses;
	exact->indexinfo = index_without(path->indexinfo, enforced);
	return exact;
}

/* The restrictions that core itself would check in a plain scan of the index. */
static List *
core_filters(const IndexOptInfo *copy)
{
	ListCell *cell;

	foreach(cell, copy->rel->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);

		if (index->indexoid == copy->indexoid)
			return index->indrestrictinfo;
	}
	return NIL;
}

/*
 * A bitmap scan filters by all the table's restrictions, except those that follow
 * from a partial index's predicate.  So the enforced ones are given as such, and are
 * checked only where the bitmap is lossy.
 *
 * That check comes before row security.  It must not get the restrictions that follow
 * from the real predicate, which may call anything, as in "leak(column) OR predicate".
 */
static Path *
with_exact_bitmap(const KeyInfo *keyinfo, Path *path)
{
	List *restrictions = path->parent->baserestrictinfo;
	IndexPath *scan;
	List *enforced;
	ListCell *cell;

	if (!IsA(path, IndexPath))
		return path;
	scan = with_exact_ranges(keyinfo, (IndexPath *) path);
	enforced = list_difference_ptr(core_filters(scan->indexinfo),
								   scan->indexinfo->indrestrictinfo);
	if (enforced == NIL)
		return path;

	/* A plain scan would filter by an offered qual that it had not used. */
	foreach(cell, list_difference_ptr(scan->indexinfo->indrestrictinfo, restrictions))
	{
		if (!is_redundant_with_indexclauses(lfirst(cell), scan->indexclauses))
			return path;
	}
	scan = copy_of(scan, sizeof(IndexPath));
	scan->indexinfo = copy_of(scan->indexinfo, sizeof(IndexOptInfo));
	scan->indexinfo->indpred =
		list_concat(extract_actual_clauses(enforced, false), scan->indexinfo->indpred);
	return (Path *) scan;
}

/* A copy of the index, whose plain scans do not check these restrictions. */
IndexOptInfo *
index_without(const IndexOptInfo *index, List *enforced)
{
	IndexOptInfo *copy = copy_of(index, sizeof(IndexOptInfo));

	copy->indrestrictinfo = list_difference_ptr(index->indrestrictinfo, enforced);
	return copy;
}

/* Can the index return all that the query and these filters need of the table? */
bool
index_covers(const IndexOptInfo *index, List *filters)
{
	Bitmapset *needed = NULL;

	pull_varattnos((Node *) index->rel->reltarget->exprs, index->rel->relid, &needed);
	pull_varattnos((Node *) extract_actual_clauses(filters, false), index->rel->relid,
				   &needed);
	for (int i = 0; i < index->ncolumns; i++)
	{
		if (index->indexkeys[i] != 0 && index->canreturn[i])
			needed = bms_del_member(needed, index->indexkeys[i] -
												FirstLowInvalidHeapAttributeNumber);
	}
	return enable_indexonlyscan && bms_is_empty(needed);
}

/* Called for a leaf's paths once they are all there. */
void
drop_enforced_filters(const KeyInfo *keyinfo, List *paths)
{
	ListCell *cell;

	foreach(cell, paths)
	{
		BitmapHeapPath *bitmap = lfirst(cell);

		if (IsA(bitmap, BitmapHeapPath))
			bitmap->bitmapqual = with_exact_bitmap(keyinfo, bitmap->bitmapqual);
		else if (IsA(lfirst(cell), IndexPath))
			lfirst(cell) = with_exact_ranges(keyinfo, lfirst(cell));
	}
}
