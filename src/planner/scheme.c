/*
 * scheme.c
 *		Gives a routed table a partition scheme that is made for reading.
 *
 * Core prunes with the function that routes, so "key = 'no delimiter'" would
 * raise an error under some plans and find nothing under others.  We swap in
 * a copy that hashes with the rule's probe function, which never raises.
 *
 * The copy also names one of the extension's hint families in place of the
 * rule's own.  Each rule in a query level gets a different family, so a hint
 * made for one rule means nothing to a table, or a lower level, of another.
 *
 * Core compares schemes by address, so equal originals share one copy.
 */
#include "postgres.h"

#include "planner.h"

/* The rule function that hashes a column, if it has the given role. */
static RuleFunction *
column_function(PartitionScheme scheme, int column, RuleRole role)
{
	RuleFunction *function = rule_of_support_function(&scheme->partsupfunc[column]);

	return function && function->role == role ? function : NULL;
}

static int
family_index(const PlannerObjects *objects, Oid family)
{
	for (int i = 0; objects && i < HINT_FAMILIES; i++)
	{
		if (objects->families[i] == family)
			return i;
	}
	return -1;
}

/* The hint family that this rule has in this query level, else the next free one. */
static Oid
choose_family(PlannerInfo *root, Oid probe, Oid fallback)
{
	const PlannerObjects *objects = planner_objects();
	int next = 0;
	ListCell *cell;

	foreach(cell, root->part_schemes)
	{
		PartitionScheme scheme = lfirst(cell);

		if (scheme->partnatts == 1 && scheme->partsupfunc[0].fn_oid == probe)
			return scheme->partopfamily[0];
		next = Max(next, family_index(objects, scheme->partopfamily[0]) + 1);
	}
	return objects && next < HINT_FAMILIES ? objects->families[next] : fallback;
}

static bool
same_scheme(PartitionScheme a, PartitionScheme b)
{
	if (a->strategy != b->strategy || a->partnatts != b->partnatts)
		return false;
	for (int i = 0; i < a->partnatts; i++)
	{
		if (a->partopfamily[i] != b->partopfamily[i] ||
			a->partopcintype[i] != b->partopcintype[i] ||
			a->partcollation[i] != b->partcollation[i] ||
			a->partsupfunc[i].fn_oid != b->partsupfunc[i].fn_oid)
			return false;
	}
	return true;
}

/* Swaps in the copy; returns false if no key column belongs to a rule. */
bool
scheme_use_probe(PlannerInfo *root, RelOptInfo *rel)
{
	PartitionScheme original = rel->part_scheme;
	PartitionScheme copy = NULL;
	ListCell *cell;

	for (int i = 0; i < original->partnatts; i++)
	{
		RuleFunction *hash = column_function(original, i, ROLE_HASH);

		if (hash == NULL || !OidIsValid(hash->probe.fn_oid))
			continue;
		if (copy == NULL)
		{
			copy = copy_of(original, sizeof(PartitionSchemeData));
			copy->partsupfunc =
				copy_of(copy->partsupfunc, copy->partnatts * sizeof(FmgrInfo));
			copy->partopfamily =
				copy_of(copy->partopfamily, copy->partnatts * sizeof(Oid));
		}
		fmgr_info_copy(&copy->partsupfunc[i], &hash->probe, CurrentMemoryContext);
		if (copy->partnatts == 1)
			copy->partopfamily[0] =
				choose_family(root, copy->partsupfunc[0].fn_oid, copy->partopfamily[0]);
	}
	if (copy == NULL)
		return false;

	foreach(cell, root->part_schemes)
	{
		if (same_scheme(lfirst(cell), copy))
		{
			rel->part_scheme = lfirst(cell);
			return true;
		}
	}
	root->part_schemes = lappend(root->part_schemes, copy);
	rel->part_scheme = copy;
	return true;
}

/* The quick way out of the hooks, for queries on other tables. */
bool
query_has_routed_table(PlannerInfo *root)
{
	ListCell *cell;

	foreach(cell, root->part_schemes)
	{
		if (is_rule_function(&((PartitionScheme) lfirst(cell))->partsupfunc[0]))
			return true;
	}
	return false;
}

/* Describes the table, if a rule partitions it on one plain column. */
bool
routed_table(RelOptInfo *rel, RoutedRel *routed)
{
	PartitionScheme scheme = rel->part_scheme;
	const PlannerObjects *objects;
	int family;

	if (scheme == NULL || scheme->partnatts != 1 || rel->boundinfo == NULL)
		return false;
	routed->probe = column_function(scheme, 0, ROLE_PROBE);
	routed->key = linitial(rel->partexprs[0]);
	if (routed->probe == NULL || !IsA(routed->key, Var))
		return false;

	objects = planner_objects();
	family = family_index(objects, scheme->partopfamily[0]);
	routed->rel = rel;
	routed->collation = scheme->partcollation[0];
	routed->hint_operator = family >= 0 ? objects->operators[family] : InvalidOid;
	return true;
}

/*
 * Describes a partition's key under its topmost routed ancestor.  Returns that
 * ancestor's child on the way down to the partition, or NULL if there is none.
 */
RelOptInfo *
routed_ancestor(PlannerInfo *root, RelOptInfo *rel, KeyInfo *keyinfo)
{
	RelOptInfo *parent = parent_rel(root, rel);
	RelOptInfo *partition;
	RoutedRel routed;

	if (parent == NULL)
		return NULL;
	partition = routed_ancestor(root, parent, keyinfo);
	if (partition == NULL)
	{
		if (!routed_table(parent, &routed))
			return NULL;
		*keyinfo =
			(KeyInfo){.root = root, .rule = &routed.probe->rule, .key = routed.key};
		partition = rel;
	}
	keyinfo->key = list_nth(root->append_rel_array[rel->relid]->translated_vars,
							keyinfo->key->varattno - 1);
	return partition;
}
