/*
 * colocated.c
 *		Finds the columns that a CHECK keeps in the key's prefix.
 *
 * CHECK (NAME(fk) = NAME(key)) makes fk as good as the key for finding a row's
 * partition.  A CHECK passes on NULL, so the key must be NOT NULL; and it must
 * be validated, enforced and compare byte by byte.  In the same way,
 * CHECK (tenant = NAME(key)) makes a column, or any immutable expression, an
 * alias of the prefix.  So is a generated column that generated.c vouches for.
 *
 * Reading constraints is too slow for every plan, so the answer is cached
 * until the table's relcache entry is invalidated.
 */
#include "postgres.h"

#include "access/table.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteManip.h"
#include "utils/partcache.h"
#include "utils/rel.h"

#include "common/table_cache.h"
#include "planner.h"

/* Further columns only go without the optimisation. */
#define MAX_COLOCATED_COLUMNS 16

typedef struct ColocatedEntry
{
	Oid table;
	bool has_aliases; /* which are read anew for each plan */
	int count;
	AttrNumber columns[MAX_COLOCATED_COLUMNS];
	bool has_prefix[MAX_COLOCATED_COLUMNS];
} ColocatedEntry;

static TableCache cache = {"prefixroute checks", sizeof(ColocatedEntry)};

/* The column that one conjunct of a CHECK ties to the key, or NULL. */
static Var *
tied_column(const Rule *rule, AttrNumber key, Node *clause, bool *has_prefix)
{
	Var *columns[2];
	Node *left;
	Node *right;

	if (!text_equality(clause, &left, &right) ||
		prefix_extraction(rule, left, &columns[0]) != EXTRACTS_PREFIX ||
		prefix_extraction(rule, right, &columns[1]) != EXTRACTS_PREFIX)
		return NULL;
	for (int side = 0; side < 2; side++)
	{
		Var *other = columns[1 - side];

		if (columns[side]->varattno == key && other->varattno != key &&
			is_bytewise_equality(other->varcollid))
		{
			const Rule *called = rule_of_prefix_call((FuncExpr *) (side ? left : right));

			*has_prefix = called && !called->whole_key;
			return other;
		}
	}
	return NULL;
}

/* The expression that one conjunct of a CHECK equates with the key's prefix, or NULL. */
static Node *
tied_alias(const Rule *rule, AttrNumber key, Node *clause)
{
	Node *sides[2];
	Var *column;

	if (!text_equality(clause, &sides[0], &sides[1]))
		return NULL;
	for (int side = 0; side < 2; side++)
	{
		Node *other = sides[1 - side];

		if (prefix_extraction(rule, sides[side], &column) == EXTRACTS_PREFIX &&
			column->varattno == key &&
			prefix_extraction(rule, other, &column) == EXTRACTS_NOTHING &&
			contain_var_clause(other) && !contain_mutable_functions(other))
			return other;
	}
	return NULL;
}

/* The conjuncts of the CHECKs that hold in every partition. */
static List *
check_clauses(Relation table)
{
	TupleConstr *constraints = RelationGetDescr(table)->constr;
	List *clauses = NIL;

	/* Copied first: the catalog look-ups below can rebuild the descriptor. */
	for (int i = 0; i < constraints->num_check; i++)
	{
		ConstrCheck *check = &constraints->check[i];

		if (check->ccvalid && !check->ccnoinherit && check_is_enforced(check))
			clauses = lappend(clauses, stringToNode(check->ccbin));
	}
	return make_ands_implicit(
		(Expr *) eval_const_expressions(NULL, (Node *) make_ands_explicit(clauses)));
}

static ColocatedEntry
read_checks(Relation table, const Rule *rule, AttrNumber key)
{
	ColocatedEntry entry = {.table = RelationGetRelid(table)};
	ListCell *cell;

	foreach(cell, check_clauses(table))
	{
		bool has_prefix = false;
		Var *column = tied_column(rule, key, lfirst(cell), &has_prefix);

		entry.has_aliases |= tied_alias(rule, key, lfirst(cell)) != NULL;
		if (column && entry.count < MAX_COLOCATED_COLUMNS)
		{
			entry.has_prefix[entry.count] = has_prefix;
			entry.columns[entry.count++] = column->varattno;
		}
	}
	return entry;
}

static ColocatedColumn *
make_colocated_column(Relation table, Index varno, AttrNumber attnum)
{
	TupleDesc columns = RelationGetDescr(table);
	Form_pg_attribute attribute = TupleDescAttr(columns, attnum - 1);
	ColocatedColumn *colocated = palloc0(sizeof(ColocatedColumn));

	colocated->column = makeVar((int) varno, attnum, attribute->atttypid,
								attribute->atttypmod, attribute->attcollation, 0);
	colocated->nullable = !column_is_not_null(columns, attnum);
	return colocated;
}

/*
 * Opens the table if a rule that cuts like this one routes it by a NOT NULL column,
 * and it has anything that could tie another column to that.  Otherwise returns NULL.
 */
static Relation
open_with_ties(PlannerInfo *root, Index varno, const Rule *rule, AttrNumber *key)
{
	RangeTblEntry *entry = planner_rt_fetch(varno, root);
	TupleConstr *constraints;
	Relation table;

	if (entry->rtekind != RTE_RELATION || entry->relkind != RELKIND_PARTITIONED_TABLE)
		return NULL;
	table = table_open(entry->relid, NoLock);
	constraints = RelationGetDescr(table)->constr;
	if (constraints && (constraints->num_check > 0 || constraints->has_generated_stored))
	{
		PartitionKey partition_key = RelationGetPartitionKey(table);
		RuleFunction *own = rule_of_support_function(&partition_key->partsupfunc[0]);

		*key = partition_key->partattrs[0];
		if (own && formula_same_prefixes(&own->rule, rule) &&
			partition_key->partnatts == 1 && *key != InvalidAttrNumber &&
			column_is_not_null(RelationGetDescr(table), *key))
			return table;
	}
	table_close(table, NoLock);
	return NULL;
}

/*
 * Dropping a CHECK needs a lock that ours excludes, so an invalidation missed while
 * reading can only have validated one more.
 */
static ColocatedEntry
cached_checks(Relation table, const Rule *rule, AttrNumber key)
{
	Oid oid = RelationGetRelid(table);
	ColocatedEntry *cached = table_cache_find(&cache, oid);
	ColocatedEntry entry;

	if (cached)
		return *cached;
	entry = read_checks(table, rule, key);
	*(ColocatedEntry *) table_cache_enter(&cache, oid, NULL) = entry;
	return entry;
}

static List *
checked_aliases(Relation table, Index varno, const Rule *rule, AttrNumber key)
{
	List *aliases = NIL;
	ListCell *cell;

	if (!cached_checks(table, rule, key).has_aliases)
		return NIL;
	foreach(cell, check_clauses(table))
	{
		Node *alias = tied_alias(rule, key, lfirst(cell));

		if (alias == NULL)
			continue;
		ChangeVarNodes(alias, 1, (int) varno, 0);
		aliases = lappend(aliases, alias);
	}
	return aliases;
}

/*
 * Returns ColocatedColumns for the columns of one relation that share a prefix
 * under the rule, with its key first; or NIL if nothing can be tied to the key.  Sets
 * "aliases", if that is given, to the aliases of the prefix.
 */
List *
colocated_columns(PlannerInfo *root, Index varno, const Rule *rule, List **aliases)
{
	AttrNumber key;
	Relation table = open_with_ties(root, varno, rule, &key);
	ColocatedEntry entry;
	List *colocated;

	if (table == NULL)
		return NIL;
	entry = cached_checks(table, rule, key);
	colocated = list_make1(make_colocated_column(table, varno, key));
	for (int i = 0; i < entry.count; i++)
	{
		ColocatedColumn *column = make_colocated_column(table, varno, entry.columns[i]);

		column->has_prefix = entry.has_prefix[i];
		colocated = lappend(colocated, column);
	}
	if (aliases)
	{
		AttrNumber generated = generated_prefix(root, table, key);

		*aliases = checked_aliases(table, varno, rule, key);
		if (generated != InvalidAttrNumber)
			*aliases =
				lappend(*aliases, make_colocated_column(table, varno, generated)->column);
	}
	table_close(table, NoLock);
	return colocated;
}

/* Returns ColocatedColumns for the aliases that are columns, and compare byte by byte. */
List *
alias_columns(PlannerInfo *root, Index varno, const Rule *rule)
{
	AttrNumber key;
	Relation table = open_with_ties(root, varno, rule, &key);
	AttrNumber generated;
	List *aliases = NIL;
	List *columns = NIL;
	ListCell *cell;

	if (table == NULL)
		return NIL;
	generated = generated_prefix(root, table, key);
	(void) colocated_columns(root, varno, rule, &aliases);
	foreach(cell, aliases)
	{
		Var *alias = lfirst(cell);
		ColocatedColumn *column;

		if (!IsA(alias, Var) || !is_bytewise_equality(alias->varcollid))
			continue;
		column = make_colocated_column(table, varno, alias->varattno);
		column->nullable &= alias->varattno != generated;
		columns = lappend(columns, column);
	}
	table_close(table, NoLock);
	return columns;
}

/* Adds the columns that CHECKs tie to a column known to have the key's prefix. */
static void
add_colocated_with(KeyInfo *keyinfo, Var *known)
{
	List *aliases = NIL;
	List *colocated =
		colocated_columns(keyinfo->root, known->varno, keyinfo->rule, &aliases);
	bool related = false;
	ListCell *cell;

	foreach(cell, colocated)
		related |= is_column((Node *) ((ColocatedColumn *) lfirst(cell))->column, known);
	if (related)
		keyinfo->prefixes = list_concat_unique(keyinfo->prefixes, aliases);
	foreach(cell, related ? colocated : NIL)
	{
		Var *column = ((ColocatedColumn *) lfirst(cell))->column;

		if (!shares_key_prefix(keyinfo, (Node *) column))
			keyinfo->colocated = lappend(keyinfo->colocated, column);
	}
}

/* If a column that equals the prefix is an alias in its own table, adds that table's key.
 */
static void
add_key_of_alias(KeyInfo *keyinfo, Node *known)
{
	List *aliases = NIL;
	List *colocated;
	Var *key;

	if (!IsA(known, Var))
		return;
	colocated =
		colocated_columns(keyinfo->root, ((Var *) known)->varno, keyinfo->rule, &aliases);
	if (!list_member(aliases, known))
		return;
	key = ((ColocatedColumn *) linitial(colocated))->column;
	if (!shares_key_prefix(keyinfo, (Node *) key))
		keyinfo->colocated = lappend(keyinfo->colocated, key);
}

/* Follows equalities and CHECKs in turn, as from a line to its order to its customer. */
void
find_colocated(KeyInfo *keyinfo, List *clauses)
{
	int columns = 0;
	int prefixes = 0;

	add_colocated_with(keyinfo, keyinfo->key);
	follow_equalities(keyinfo, clauses);
	while (columns < list_length(keyinfo->colocated) ||
		   prefixes < list_length(keyinfo->prefixes))
	{
		int known = list_length(keyinfo->colocated) + list_length(keyinfo->prefixes);

		if (columns < list_length(keyinfo->colocated))
			add_colocated_with(keyinfo, list_nth(keyinfo->colocated, columns++));
		else
			add_key_of_alias(keyinfo, list_nth(keyinfo->prefixes, prefixes++));
		if (list_length(keyinfo->colocated) + list_length(keyinfo->prefixes) > known)
			follow_equalities(keyinfo, clauses);
	}
}
