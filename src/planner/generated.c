/*
 * generated.c
 *		Finds a stored column that every partition generates as the key's prefix.
 *
 * Unlike a CHECK, the parent's definition does not bind its partitions.  Each may
 * have its own expression, or hold ordinary values.  And when a row moves into a
 * partition whose BEFORE INSERT trigger changes the key, PostgreSQL 15 can keep the
 * old value.  So all partitions are examined, in the catalogs, without locking them.
 *
 * The verdicts are cached for each partition and for the whole table, so that a
 * vacuum of one partition does not have us read them all again.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_attrdef.h"
#include "miscadmin.h"
#include "partitioning/partdesc.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"
#include "utils/syscache.h"

#include "common/table_cache.h"
#include "planner.h"

/* An invalidation that arrives while we read the catalogs makes us start again. */
#define MAX_TRIES 3

typedef struct Verdict
{
	Oid table;
	Oid parent;		   /* of a partition */
	AttrNumber column; /* the parent's column in question, if it has any */
	bool holds;
	bool is_stale; /* of a parent, one of whose partitions has changed */
} Verdict;

static void partition_changed(void *entry);

static TableCache verdicts = {"prefixroute generated columns", sizeof(Verdict),
							  partition_changed};

static void
partition_changed(void *entry)
{
	Verdict *parent = table_cache_find(&verdicts, ((Verdict *) entry)->parent);

	if (parent)
		parent->is_stale = true;
}

static Verdict *
recall(Oid table)
{
	Verdict *verdict = table_cache_find(&verdicts, table);

	return verdict && !verdict->is_stale ? verdict : NULL;
}

static void
remember(Verdict verdict, uint64 since)
{
	if (relation_generation == since)
		*(Verdict *) table_cache_enter(&verdicts, verdict.table, NULL) = verdict;
}

/* The expression of a stored generated column, or NULL for any other. */
static Node *
stored_expression(Oid table, const char *name)
{
	HeapTuple row = SearchSysCacheCopyAttName(table, name);
	Form_pg_attribute column = row ? (Form_pg_attribute) GETSTRUCT(row) : NULL;
	Node *expression = NULL;
	ScanKeyData keys[2];
	Relation catalog;
	SysScanDesc scan;
	bool isnull;

	if (column == NULL || column->attgenerated != ATTRIBUTE_GENERATED_STORED)
		return NULL;
	ScanKeyInit(&keys[0], Anum_pg_attrdef_adrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	ScanKeyInit(&keys[1], Anum_pg_attrdef_adnum, BTEqualStrategyNumber, F_INT2EQ,
				Int16GetDatum(column->attnum));
	catalog = table_open(AttrDefaultRelationId, AccessShareLock);
	scan = systable_beginscan(catalog, AttrDefaultIndexId, true, NULL, 2, keys);
	row = systable_getnext(scan);
	if (row)
		expression = stringToNode(TextDatumGetCString(heap_getattr(
			row, Anum_pg_attrdef_adbin, RelationGetDescr(catalog), &isnull)));
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return expression;
}

static bool
generates_prefix(Oid table, const char *name, const char *key, const Rule *rule)
{
	Node *expression = stored_expression(table, name);
	Extraction extraction;
	Var *column;

	if (expression == NULL)
		return false;
	extraction = prefix_extraction(rule, expression, &column);
	return (extraction == EXTRACTS_PREFIX ||
			(extraction == EXTRACTS_SEGMENT && !rule->whole_key)) &&
		   column->varattno == get_attnum(table, key);
}

static bool
has_before_insert_trigger(Oid table)
{
	Relation catalog = table_open(TriggerRelationId, AccessShareLock);
	bool found = false;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_trigger_tgrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	scan = systable_beginscan(catalog, TriggerRelidNameIndexId, true, NULL, 1, &key);
	while (!found && (row = systable_getnext(scan)) != NULL)
		found = TRIGGER_TYPE_MATCHES(((Form_pg_trigger) GETSTRUCT(row))->tgtype,
									 TRIGGER_TYPE_ROW, TRIGGER_TYPE_BEFORE,
									 TRIGGER_TYPE_INSERT);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return found;
}

static const char *
column_name(Relation table, AttrNumber column)
{
	return get_attname(RelationGetRelid(table), column, false);
}

/* Only a plain table will do: a level below could gain partitions unseen. */
static bool
partition_agrees(Oid partition, Relation table, AttrNumber column, AttrNumber key,
				 const Rule *rule)
{
	Verdict *cached = recall(partition);
	Verdict verdict = {partition, RelationGetRelid(table), column};
	uint64 since = relation_generation;

	if (cached && cached->parent == verdict.parent && cached->column == column)
		return cached->holds;
	if (get_rel_relkind(partition) != RELKIND_RELATION)
		return false;
	verdict.holds = generates_prefix(partition, column_name(table, column),
									 column_name(table, key), rule) &&
					!has_before_insert_trigger(partition);
	remember(verdict, since);
	return verdict.holds;
}

/* With those that are being detached, which an older snapshot still reads. */
static List *
partitions_of(Relation table)
{
	PartitionDesc descriptor = RelationGetPartitionDesc(table, false);
	List *partitions = NIL;

	for (int i = 0; i < descriptor->nparts; i++)
		partitions = lappend_oid(partitions, descriptor->oids[i]);
	return partitions;
}

static void
examine_table(Relation table, AttrNumber key)
{
	/* Its own: a rule that cuts keys alike may still differ for one with no prefix. */
	const Rule *rule =
		&rule_of_support_function(&RelationGetPartitionKey(table)->partsupfunc[0])->rule;
	Verdict verdict = {.table = RelationGetRelid(table)};
	uint64 since = relation_generation;
	ListCell *cell;

	while (!verdict.holds && verdict.column < RelationGetNumberOfAttributes(table))
	{
		verdict.column++;
		verdict.holds =
			generates_prefix(verdict.table, column_name(table, verdict.column),
							 column_name(table, key), rule);
	}
	foreach(cell, partitions_of(table))
	{
		CHECK_FOR_INTERRUPTS();
		verdict.holds = verdict.holds && partition_agrees(lfirst_oid(cell), table,
														  verdict.column, key, rule);
	}
	remember(verdict, since);
}

/*
 * A change to a partition that was pruned must also invalidate the plan.  We come
 * here several times for one plan, and list the partitions only the first time.
 */
static void
depend_on_partitions(PlannerGlobal *glob, Relation table)
{
	PartitionDesc descriptor = RelationGetPartitionDesc(table, false);

	if (descriptor->nparts > 0 &&
		!(list_member_oid(glob->relationOids, descriptor->oids[0]) &&
		  list_member_oid(glob->relationOids, descriptor->oids[descriptor->nparts - 1])))
		glob->relationOids = list_concat(glob->relationOids, partitions_of(table));
}

/* Returns the first column that is generated as the prefix, if it holds in all rows. */
AttrNumber
generated_prefix(PlannerInfo *root, Relation table, AttrNumber key)
{
	Oid oid = RelationGetRelid(table);
	Verdict *verdict;
	AttrNumber column;

	if (!RelationGetDescr(table)->constr->has_generated_stored)
		return InvalidAttrNumber;
	for (int tries = 0; (verdict = recall(oid)) == NULL; tries++)
	{
		if (tries == MAX_TRIES)
			return InvalidAttrNumber;
		examine_table(table, key);
	}
	if (!verdict->holds)
		return InvalidAttrNumber;
	column = verdict->column;
	depend_on_partitions(root->glob, table);
	return column;
}
