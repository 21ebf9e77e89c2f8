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
#include "utils/lsyscache.h"
#include "utils/partcache.h"

#include "common/table_cache.h"
#include "shard.h"

typedef struct Answer
{
	Oid table;
	bool is_sharded;
} Answer;

static TableCache answers = {"prefixroute shards", sizeof(Answer)};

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
	uint64 before = relation_generation;
	const Answer *answer = table_cache_find(&answers, table);
	bool found;

	if (answer)
		return answer->is_sharded;
	found = look_at(table);
	if (relation_generation == before)
		((Answer *) table_cache_enter(&answers, table, NULL))->is_sharded = found;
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
