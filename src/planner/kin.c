/*
 * kin.c
 *		Finds the columns that a CHECK keeps in the key's prefix.
 *
 * CHECK (NAME(fk) = NAME(key)) makes fk as good as the key for finding a row's
 * partition.  A CHECK passes on NULL, so the key must be NOT NULL; and it must
 * be validated, enforced and compare byte by byte.
 *
 * Reading constraints is too slow for every plan, so the answer is cached
 * until the table's relcache entry is invalidated.
 */
#include "postgres.h"

#include "access/table.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/rel.h"

#include "match.h"
#include "planner.h"

/* Further columns only go without the optimisation. */
#define MAX_KIN_COLUMNS 16

typedef struct KinEntry
{
	Oid table;
	int count;
	AttrNumber columns[MAX_KIN_COLUMNS];
} KinEntry;

static HTAB *cache;

static void
table_changed(Datum arg, Oid table)
{
	HASH_SEQ_STATUS scan;
	KinEntry *entry;

	if (OidIsValid(table))
	{
		hash_search(cache, &table, HASH_REMOVE, NULL);
		return;
	}
	hash_seq_init(&scan, cache);
	while ((entry = hash_seq_search(&scan)) != NULL)
		hash_search(cache, &entry->table, HASH_REMOVE, NULL);
}

void
kin_init(void)
{
	HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(KinEntry)};

	cache = hash_create("prefixroute checks", 16, &options, HASH_ELEM | HASH_BLOBS);
	CacheRegisterRelcacheCallback(table_changed, (Datum) 0);
}

/* The column that one conjunct of a CHECK ties to the key, or NULL. */
static Var *
tied_column(const Routed *routed, Node *clause)
{
	const Rule *rule = &routed->probe->rule;
	Var *columns[2];
	Node *left;
	Node *right;

	if (!text_equality(clause, &left, &right) ||
		term_extraction(rule, left, &columns[0]) != EXTRACTS_PREFIX ||
		term_extraction(rule, right, &columns[1]) != EXTRACTS_PREFIX)
		return NULL;
	for (int side = 0; side < 2; side++)
	{
		Var *other = columns[1 - side];

		if (columns[side]->varattno == routed->key->varattno &&
			other->varattno != routed->key->varattno &&
			is_bytewise_equality(other->varcollid))
			return other;
	}
	return NULL;
}

static KinEntry
read_checks(Relation table, const Routed *routed)
{
	TupleDesc columns = RelationGetDescr(table);
	KinEntry entry = {.table = RelationGetRelid(table)};
	List *clauses = NIL;
	ListCell *cell;

	/* Copied first: the catalog look-ups below can rebuild the descriptor. */
	for (int i = 0; i < columns->constr->num_check; i++)
	{
		ConstrCheck *check = &columns->constr->check[i];

		if (check->ccvalid && !check->ccnoinherit && check_is_enforced(check))
			clauses = lappend(clauses, stringToNode(check->ccbin));
	}
	clauses = make_ands_implicit(
		(Expr *) eval_const_expressions(NULL, (Node *) make_ands_explicit(clauses)));
	foreach(cell, clauses)
	{
		Var *column = tied_column(routed, lfirst(cell));

		if (column && entry.count < MAX_KIN_COLUMNS)
			entry.columns[entry.count++] = column->varattno;
	}
	return entry;
}

/* Returns a list of KinColumn. */
List *
kin_columns(PlannerInfo *root, const Routed *routed)
{
	Oid oid = planner_rt_fetch(routed->rel->relid, root)->relid;
	Relation table = table_open(oid, NoLock);
	TupleConstr *constraints = RelationGetDescr(table)->constr;
	List *kin = NIL;

	if (constraints && constraints->num_check > 0 &&
		column_is_not_null(RelationGetDescr(table), routed->key->varattno))
	{
		KinEntry *cached = hash_search(cache, &oid, HASH_FIND, NULL);
		KinEntry entry = cached ? *cached : read_checks(table, routed);

		/*
		 * Dropping a CHECK needs a lock that ours excludes, so an invalidation
		 * missed while reading can only have validated one more.
		 */
		if (cached == NULL)
			*(KinEntry *) hash_search(cache, &oid, HASH_ENTER, NULL) = entry;
		for (int i = 0; i < entry.count; i++)
		{
			TupleDesc columns = RelationGetDescr(table);
			Form_pg_attribute attribute = TupleDescAttr(columns, entry.columns[i] - 1);
			KinColumn *column = palloc(sizeof(KinColumn));

			column->column =
				makeVar((int) routed->rel->relid, attribute->attnum, attribute->atttypid,
						attribute->atttypmod, attribute->attcollation, 0);
			column->nullable = !column_is_not_null(columns, attribute->attnum);
			kin = lappend(kin, column);
		}
	}
	table_close(table, NoLock);
	return kin;
}
