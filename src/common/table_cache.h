/*
 * table_cache.h
 *		Keeps facts about tables until their relcache entries are invalidated.
 */
#ifndef PREFIXROUTE_TABLE_CACHE_H
#define PREFIXROUTE_TABLE_CACHE_H

#include "utils/hsearch.h"

#pragma GCC visibility push(hidden)

/* A static variable of its user, who sets the first three fields. */
typedef struct TableCache
{
	const char *name;
	Size entry_size;			  /* an entry starts with its table's OID */
	void (*release)(void *entry); /* optional; must not add or remove entries */
	HTAB *entries;
	struct TableCache *next;
} TableCache;

/*
 * Advances whenever the definition of any table may have changed.  What was read from
 * the catalogs while it advanced may be out of date already.
 */
extern uint64 relation_generation;

extern void table_cache_init(void);

/* An entry is good until the next catalog access. */
extern void *table_cache_find(const TableCache *cache, Oid table);
extern void *table_cache_enter(TableCache *cache, Oid table, bool *found);

#pragma GCC visibility pop

#endif
