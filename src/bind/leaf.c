/*
 * leaf.c
 *		Describes a leaf by all that a plan for it may rely on.
 *
 * A plan for one leaf is right for another if their descriptions agree.  Each
 * distinct definition gets a number for the life of the session, so that the
 * comparison before each run is one of integers.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_index.h"
#include "nodes/value.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "bind.h"
#include "common/table_cache.h"

static void
release_leaf(void *entry)
{
	pfree(((Leaf *) entry)->indexes);
}

static TableCache leaves = {"prefixroute leaves", sizeof(Leaf), release_leaf};
static List *definitions;

static int
number_of(List *definition)
{
	MemoryContext caller;
	ListCell *cell;

	foreach(cell, definitions)
	{
		if (equal(lfirst(cell), definition))
			return foreach_current_index(cell);
	}
	caller = MemoryContextSwitchTo(CacheMemoryContext);
	definitions = lappend(definitions, copyObject(definition));
	MemoryContextSwitchTo(caller);
	return list_length(definitions) - 1;
}

/*
 * A column's type and collation follow from its name, since they are the parent's.  A
 * dropped column's layout does not, and a whole-row value is read by the model's.
 */
static List *
table_definition(Relation table)
{
	TupleDesc columns = RelationGetDescr(table);
	TupleConstr *constraints = columns->constr;
	List *parts = list_make1(
		list_make2_oid(table->rd_rel->relam, (Oid) table->rd_rel->relpersistence));

	for (int i = 0; i < columns->natts; i++)
	{
		Form_pg_attribute column = TupleDescAttr(columns, i);

		parts = lappend(parts, makeString(pstrdup(NameStr(column->attname))));
		parts = lappend(parts, list_make4_int(column_is_not_null(columns, i + 1),
											  column->attgenerated, column->attlen,
											  column->attalign));
	}
	for (int i = 0; constraints && i < constraints->num_defval; i++)
	{
		if (TupleDescAttr(columns, constraints->defval[i].adnum - 1)->attgenerated)
			parts = lappend(parts, stringToNode(constraints->defval[i].adbin));
	}
	for (int i = 0; constraints && i < constraints->num_check; i++)
	{
		if (constraints->check[i].ccvalid)
			parts = lappend(parts, stringToNode(constraints->check[i].ccbin));
	}
	return parts;
}

static Node *
index_expressions(HeapTuple tuple, AttrNumber column)
{
	bool isnull;
	Datum value = SysCacheGetAttr(INDEXRELID, tuple, column, &isnull);

	return isnull ? NULL : stringToNode(TextDatumGetCString(value));
}

static void *
index_vector(HeapTuple tuple, AttrNumber column)
{
	bool isnull;

	return DatumGetPointer(SysCacheGetAttr(INDEXRELID, tuple, column, &isnull));
}

/* The operator classes name the access method too. */
static List *
index_definition(HeapTuple tuple)
{
	Form_pg_index index = (Form_pg_index) GETSTRUCT(tuple);
	oidvector *classes = index_vector(tuple, Anum_pg_index_indclass);
	oidvector *collations = index_vector(tuple, Anum_pg_index_indcollation);
	int2vector *options = index_vector(tuple, Anum_pg_index_indoption);
	List *parts = list_make3(index_expressions(tuple, Anum_pg_index_indexprs),
							 index_expressions(tuple, Anum_pg_index_indpred),
							 list_make3_int(index->indisunique, index->indimmediate,
											index->indnullsnotdistinct));

	for (int i = 0; i < index->indnatts; i++)
		parts = lappend(parts, makeInteger(index->indkey.values[i]));
	for (int i = 0; i < index->indnkeyatts; i++)
		parts = lappend(parts, list_make3_oid(classes->values[i], collations->values[i],
											  (Oid) options->values[i]));
	return parts;
}

/* Reads the catalogs, not the index, whose lock a REINDEX may hold. */
static void
add_index(Leaf *leaf, Oid oid)
{
	HeapTuple tuple = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(oid));
	TransactionId xmin;

	if (!HeapTupleIsValid(tuple) || !((Form_pg_index) GETSTRUCT(tuple))->indisvalid)
		return;
	xmin = HeapTupleHeaderGetXmin(tuple->t_data);
	if (((Form_pg_index) GETSTRUCT(tuple))->indcheckxmin &&
		TransactionIdFollows(xmin, leaf->index_xmin))
		leaf->index_xmin = xmin;
	leaf->indexes[leaf->nindexes++] =
		(LeafIndex){oid, number_of(index_definition(tuple))};
}

static bool
read_leaf(Oid oid, Leaf *leaf)
{
	HeapTuple tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(oid));
	Relation table;
	List *indexes;
	ListCell *cell;

	if (!HeapTupleIsValid(tuple) ||
		((Form_pg_class) GETSTRUCT(tuple))->relkind != RELKIND_RELATION)
		return false;
	table = table_open(oid, NoLock);
	indexes = RelationGetIndexList(table);
	*leaf = (Leaf){.oid = oid,
				   .xmin = HeapTupleHeaderGetXmin(tuple->t_data),
				   .pages = table->rd_rel->relpages,
				   .definition = number_of(table_definition(table)),
				   .indexes = palloc(list_length(indexes) * sizeof(LeafIndex))};
	foreach(cell, indexes)
		add_index(leaf, lfirst_oid(cell));
	table_close(table, NoLock);
	return true;
}

/*
 * Returns NULL unless it is an ordinary table.  The caller has locked it.  The
 * result is good until the next catalog access.
 */
const Leaf *
leaf_describe(Oid oid)
{
	Leaf *entry = table_cache_find(&leaves, oid);
	uint64 generation = relation_generation;
	Leaf *fresh;
	LeafIndex *indexes;

	if (entry)
		return entry;
	fresh = palloc(sizeof(Leaf));
	if (!read_leaf(oid, fresh))
		return NULL;

	/* An invalidation came while we read.  Our lock keeps it true, but only for now. */
	if (generation != relation_generation)
		return fresh;
	indexes = MemoryContextAlloc(CacheMemoryContext, fresh->nindexes * sizeof(LeafIndex));
	fresh->indexes = memcpy(indexes, fresh->indexes, fresh->nindexes * sizeof(LeafIndex));
	entry = table_cache_enter(&leaves, oid, NULL);
	*entry = *fresh;
	return entry;
}

/* The leaf's index with this definition, or InvalidOid. */
Oid
leaf_index(const Leaf *leaf, int definition)
{
	for (int i = 0; i < leaf->nindexes; i++)
	{
		if (leaf->indexes[i].definition == definition)
			return leaf->indexes[i].oid;
	}
	return InvalidOid;
}

/* Records in a binding what its model, which is locked, is like. */
void
describe_model(Binding *binding)
{
	const Leaf *model = leaf_describe(binding->model);

	binding->definition = model->definition;
	binding->pages = model->pages;
	for (int i = 0; i < model->nindexes; i++)
	{
		binding->index_oids = lappend_oid(binding->index_oids, model->indexes[i].oid);
		binding->index_definitions =
			lappend_int(binding->index_definitions, model->indexes[i].definition);
	}
}

/* Does a plan for the binding's model suit this leaf, given the indexes that it scans? */
bool
leaf_can_stand_in(const Leaf *leaf, const Binding *binding)
{
	return leaf && leaf->definition == binding->definition &&
		   (!TransactionIdIsValid(leaf->index_xmin) ||
			TransactionIdPrecedes(leaf->index_xmin, TransactionXmin));
}
