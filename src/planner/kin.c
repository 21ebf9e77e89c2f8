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
#include "utils/partcache.h"
#include "utils/rel.h"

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
tied_column(const Rule *rule, AttrNumber key, Node *clause)
{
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

		if (columns[side]->varattno == key && other->varattno != key &&
			is_bytewise_equality(other->varcollid))
			return other;
	}
	return NULL;
}

static KinEntry
read_checks(Relation table, const Rule *rule, AttrNumber key)
{
	TupleConstr *constraints = RelationGetDescr(table)->constr;
	KinEntry entry = {.table = RelationGetRelid(table)};
	List *clauses = NIL;
	ListCell *cell;

	/* Copied first: the catalog look-ups below can rebuild the descriptor. */
	for (int i = 0; i < constraints->num_check; i++)
	{
		ConstrCheck *check = &constraints->check[i];

		if (check->ccvalid && !check->ccnoinherit && check_is_enforced(check))
			clauses = lappend(clauses, stringToNode(check->ccbin));
	}
	clauses = make_ands_implicit(
		(Expr *) eval_const_expressions(NULL, (Node *) make_ands_explicit(clauses)));
	foreach(cell, clauses)
	{
		Var *column = tied_column(rule, key, lfirst(cell));

		if (column && entry.count < MAX_KIN_COLUMNS)
			entry.columns[entry.count++] = column->varattno;
	}
	return entry;
}

static KinColumn *
make_kin_column(Relation table, Index varno, AttrNumber attnum)
{
	TupleDesc columns = RelationGetDescr(table);
	Form_pg_attribute attribute = TupleDescAttr(columns, attnum - 1);
	KinColumn *kin = palloc(sizeof(KinColumn));

	kin->column = makeVar((int) varno, attnum, attribute->atttypid, attribute->atttypmod,
						  attribute->attcollation, 0);
	kin->nullable = !column_is_not_null(columns, attnum);
	return kin;
}

static List *
table_kin(Relation table, Index varno, const Rule *rule)
{
	Oid oid = RelationGetRelid(table);
	PartitionKey partition_key = RelationGetPartitionKey(table);
	RuleFunction *own = rule_of_support_function(&partition_key->partsupfunc[0]);
	AttrNumber key = partition_key->partattrs[0];
	KinEntry *cached;
	KinEntry entry;
	List *kin = NIL;

	if (own == NULL || !formula_same_prefixes(&own->rule, rule) ||
		partition_key->partnatts != 1 || key == InvalidAttrNumber ||
		!column_is_not_null(RelationGetDescr(table), key))
		return NIL;

	/*
	 * Dropping a CHECK needs a lock that ours excludes, so an invalidation
	 * missed while reading can only have validated one more.
	 */
	cached = hash_search(cache, &oid, HASH_FIND, NULL);
	entry = cached ? *cached : read_checks(table, rule, key);
	if (cached == NULL)
		*(KinEntry *) hash_search(cache, &oid, HASH_ENTER, NULL) = entry;

	for (int i = 0; i < entry.count; i++)
		kin = lappend(kin, make_kin_column(table, varno, entry.columns[i]));
	return kin ? lcons(make_kin_column(table, varno, key), kin) : NIL;
}

/*
 * Returns KinColumns for the columns of one relation that share a prefix under
 * the rule, with its key first; or NIL if no column is tied to the key.
 */
List *
kin_columns(PlannerInfo *root, Index varno, const Rule *rule)
{
	RangeTblEntry *entry = planner_rt_fetch(varno, root);
	Relation table;
	List *kin = NIL;

	if (entry->rtekind != RTE_RELATION || entry->relkind != RELKIND_PARTITIONED_TABLE)
		return NIL;
	table = table_open(entry->relid, NoLock);
	if (RelationGetDescr(table)->constr && RelationGetDescr(table)->constr->num_check > 0)
		kin = table_kin(table, varno, rule);
	table_close(table, NoLock);
	return kin;
}

/* Adds to the subject the columns that CHECKs tie to one of its own. */
static void
add_kin_of(Subject *subject, Var *known)
{
	List *kin = kin_columns(subject->root, known->varno, subject->rule);
	bool related = false;
	ListCell *cell;

	foreach(cell, kin)
		related |= is_column((Node *) ((KinColumn *) lfirst(cell))->column, known);
	foreach(cell, related ? kin : NIL)
	{
		Var *column = ((KinColumn *) lfirst(cell))->column;

		if (!has_subject_prefix(subject, (Node *) column))
			subject->kin = lappend(subject->kin, column);
	}
}

/* Follows equalities and CHECKs in turn, as from a line to its order to its customer. */
void
kin_widen(Subject *subject, List *clauses)
{
	int visited = 0;

	add_kin_of(subject, subject->key);
	subject_widen(subject, clauses);
	while (visited < list_length(subject->kin))
	{
		int known = list_length(subject->kin);

		add_kin_of(subject, list_nth(subject->kin, visited++));
		if (list_length(subject->kin) > known)
			subject_widen(subject, clauses);
	}
}
