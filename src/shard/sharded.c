/*
 * sharded.c
 *		Tells whether a table is sharded: routed, with a foreign partition.
 *
 * Every write to a partitioned table asks, so the answer is cached until the
 * table's relcache entry is invalidated.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_class.h"
#include "foreign/foreign.h"
#include "partitioning/partdesc.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"

#include "shard.h"

typedef struct Answer
{
	Oid table;
	bool is_sharded;
} Answer;

static HTAB *answers;
static uint64 invalidations;

static void
table_changed(Datum arg, Oid table)
{
	HASH_SEQ_STATUS scan;
	Answer *answer;

	invalidations++;
	if (OidIsValid(table))
	{
		hash_search(answers, &table, HASH_REMOVE, NULL);
		return;
	}
	hash_seq_init(&scan, answers);
	while ((answer = hash_seq_search(&scan)) != NULL)
		hash_search(answers, &answer->table, HASH_REMOVE, NULL);
}

static bool
look_at(Oid oid)
{
	Relation table;
	PartitionKey key;
	bool found = false;

	if (get_rel_relkind(oid) != RELKIND_PARTITIONED_TABLE)
		return false;
	table = table_open(oid, NoLock);
	key = RelationGetPartitionKey(table);
	if (key->partnatts == 1 && key->partattrs[0] != InvalidAttrNumber &&
		is_rule_function(key->partsupfunc))
	{
		PartitionDesc partitions = RelationGetPartitionDesc(table, false);

		for (int i = 0; !found && i < partitions->nparts; i++)
			found = get_rel_relkind(partitions->oids[i]) == RELKIND_FOREIGN_TABLE;
	}
	table_close(table, NoLock);
	return found;
}

/* The caller has locked the table. */
bool
table_is_sharded(Oid table)
{
	uint64 before = invalidations;
	Answer *answer;
	bool found;

	if (answers == NULL)
	{
		HASHCTL options = {.keysize = sizeof(Oid), .entrysize = sizeof(Answer)};

		answers = hash_create("prefixroute shards", 16, &options, HASH_ELEM | HASH_BLOBS);
		CacheRegisterRelcacheCallback(table_changed, (Datum) 0);
	}
	if ((answer = hash_search(answers, &table, HASH_FIND, NULL)) != NULL)
		return answer->is_sharded;
	found = look_at(table);
	if (invalidations == before)
		((Answer *) hash_search(answers, &table, HASH_ENTER, NULL))->is_sharded = found;
	return found;
}

/* Is it a foreign table of postgres_fdw, whose plans we know how to make? */
bool
is_shard_leaf(Oid leaf)
{
	ForeignServer *server;
	Oid handler;

	if (get_rel_relkind(leaf) != RELKIND_FOREIGN_TABLE)
		return false;
	server = GetForeignServer(GetForeignTable(leaf)->serverid);
	handler = GetForeignDataWrapper(server->fdwid)->fdwhandler;
	return OidIsValid(handler) &&
		   strcmp(get_func_name(handler), "postgres_fdw_handler") == 0;
}
