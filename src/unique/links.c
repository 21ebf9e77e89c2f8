/*
 * links.c
 *		Finds a table's key tables.
 *
 * Each has a constraint trigger that never fires, and names the table in its FROM clause.
 * That link survives renames and dumps.  Its arguments are the format, the kind of
 * constraint, and the name of the look-up index.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/objectaddress.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "utils/fmgroids.h"
#include "utils/hsearch.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "common/catalog.h"
#include "common/table_cache.h"
#include "unique.h"

#define LINK_FORMAT "1"

/*
 * The links behind each leaf's row trigger.  DDL is rare, so any of it empties the cache.
 */
typedef struct CachedLinks
{
	Oid leaf;
	List *links;
} CachedLinks;

static MemoryContext cache_memory;
static HTAB *cache;
static uint64 cache_generation;

KeyLink *
link_of_key_table(Oid key_table)
{
	Relation relation = try_table_open(key_table, AccessShareLock);
	List *triggers = relation ? own_triggers(relation, "_unique_link") : NIL;
	ListCell *cell;

	if (relation)
		table_close(relation, AccessShareLock);
	foreach(cell, triggers)
	{
		Trigger *trigger = lfirst(cell);
		KeyLink *link;

		if (!OidIsValid(trigger->tgconstrrelid))
			continue;
		if (trigger->tgnargs != 3 || strcmp(trigger->tgargs[0], LINK_FORMAT) != 0)
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("trigger \"%s\" is not part of a unique constraint of format %s",
					   trigger->tgname, LINK_FORMAT));
		link = palloc(sizeof(KeyLink));
		*link = (KeyLink){trigger->tgconstrrelid, key_table,
						  get_relname_relid(trigger->tgargs[2],
											get_rel_namespace(trigger->tgconstrrelid))};
		return link;
	}
	return NULL;
}

List *
links_of_table(Oid table)
{
	List *links = NIL;
	ListCell *cell;

	foreach(cell, dependents_of(table, TriggerRelationId))
	{
		Form_pg_trigger trigger = trigger_row(lfirst_oid(cell));
		KeyLink *link;

		if (trigger && trigger->tgconstrrelid == table &&
			is_own_function(trigger->tgfoid, "_unique_link") &&
			(link = link_of_key_table(trigger->tgrelid)) != NULL && link->table == table)
			links = lappend(links, link);
	}
	return links;
}

static List *
copy_links(List *links)
{
	List *copy = NIL;
	ListCell *cell;

	foreach(cell, links)
		copy =
			lappend(copy, memcpy(palloc(sizeof(KeyLink)), lfirst(cell), sizeof(KeyLink)));
	return copy;
}

static void
remember_links(Oid leaf, List *links)
{
	MemoryContext caller = MemoryContextSwitchTo(cache_memory);

	if (cache == NULL)
	{
		HASHCTL options = {.keysize = sizeof(Oid),
						   .entrysize = sizeof(CachedLinks),
						   .hcxt = cache_memory};

		MemoryContextReset(cache_memory);
		cache = hash_create("prefixroute key tables", 16, &options,
							HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}
	links = copy_links(links);
	((CachedLinks *) hash_search(cache, &leaf, HASH_ENTER, NULL))->links = links;
	MemoryContextSwitchTo(caller);
}

/* The links of the table whose row trigger this table has, or inherits. */
List *
links_above(Relation leaf)
{
	Oid oid = RelationGetRelid(leaf);
	uint64 generation = relation_generation;
	CachedLinks *cached;
	List *links = NIL;
	ListCell *cell;

	if (cache_generation != generation)
		cache = NULL;
	cache_generation = generation;
	if (cache && (cached = hash_search(cache, &oid, HASH_FIND, NULL)) != NULL)
		return copy_links(cached->links);
	if (cache_memory == NULL)
		cache_memory = AllocSetContextCreate(CacheMemoryContext, "prefixroute key tables",
											 ALLOCSET_SMALL_SIZES);
	foreach(cell, own_triggers(leaf, "_unique_row"))
	{
		links = links_of_table(table_of_trigger(((Trigger *) lfirst(cell))->tgoid));
		if (links != NIL)
			break;
	}
	if (relation_generation == generation)
		remember_links(oid, links);
	return links;
}
