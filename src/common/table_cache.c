/*
 * table_cache.c
 *		Keeps facts about tables until their relcache entries are invalidated.
 *
 * A process has room for ten relcache callbacks, which core and all extensions
 * share, and the eleventh ends the session.  So all our caches use this one.
 */
#include "postgres.h"

#include "utils/inval.h"

#include "table_cache.h"

uint64 relation_generation;

static TableCache *caches;

static void
forget(const TableCache *cache, void *entry)
{
	if (cache->release)
		cache->release(entry);
	hash_search(cache->entries, entry, HASH_REMOVE, NULL);
}

/* InvalidOid stands for all tables. */
static void
table_changed(Datum arg, Oid table)
{
	relation_generation++;
	for (const TableCache *cache = caches; cache; cache = cache->next)
	{
		HASH_SEQ_STATUS scan;
		void *entry;

		if (!OidIsValid(table))
		{
			hash_seq_init(&scan, cache->entries);
			while ((entry = hash_seq_search(&scan)) != NULL)
				forget(cache, entry);
		}
		else if ((entry = table_cache_find(cache, table)) != NULL)
			forget(cache, entry);
	}
}

void
table_cache_init(void)
{
	CacheRegisterRelcacheCallback(table_changed, (Datum) 0);
}

void *
table_cache_find(const TableCache *cache, Oid table)
{
	return cache->entries ? hash_search(cache->entries, &table, HASH_FIND, NULL) : NULL;
}

void *
table_cache_enter(TableCache *cache, Oid table, bool *found)
{
	if (cache->entries == NULL)
	{
		HASHCTL options = {.keysize = sizeof(Oid), .entrysize = cache->entry_size};

		cache->entries = hash_create(cache->name, 16, &options, HASH_ELEM | HASH_BLOBS);
		cache->next = caches;
		caches = cache;
	}
	return hash_search(cache->entries, &table, HASH_ENTER, found);
}
