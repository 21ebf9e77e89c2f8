/*
 * objects.c
 *		Finds the extension's objects that the planner puts into plans.
 *
 * The syscache asks for no privilege, so a role without USAGE on our schema
 * plans like any other.  If an object is missing, or the executor might be
 * denied a function, there are no objects and so no hints: a query never fails
 * for the sake of one.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_opfamily.h"
#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "planner.h"

static bool
find_function(Oid *function, Oid schema, const char *name, int nargs, const Oid *types)
{
	*function = GetSysCacheOid3(PROCNAMEARGSNSP, Anum_pg_proc_oid, CStringGetDatum(name),
								PointerGetDatum(buildoidvector(types, nargs)),
								ObjectIdGetDatum(schema));
	return OidIsValid(*function) &&
		   function_aclcheck(*function, ACL_ID_PUBLIC, ACL_EXECUTE) == ACLCHECK_OK;
}

static bool
find_objects(PlannerObjects *objects)
{
	Oid schema = get_namespace_oid(EXTENSION_NAME, true);

	for (int i = 0; i < HINT_FAMILIES; i++)
	{
		objects->families[i] = GetSysCacheOid3(
			OPFAMILYAMNAMENSP, Anum_pg_opfamily_oid, ObjectIdGetDatum(HASH_AM_OID),
			CStringGetDatum(psprintf("_hints_%d", i + 1)), ObjectIdGetDatum(schema));
		objects->operators[i] =
			get_opfamily_member(objects->families[i], TEXTOID, INTERNALOID, 1);
		if (!OidIsValid(objects->operators[i]))
			return false;
	}
	objects->hint_holds = get_opcode(objects->operators[0]);
	return find_function(&objects->hint_for, schema, "_hint_for", 3,
						 (Oid[]){INTERNALOID, ANYOID, BOOLOID}) &&
		   find_function(
			   &objects->hint_slot, schema, "_hint_slot", 6,
			   (Oid[]){INTERNALOID, OIDOID, INT4OID, INT4OID, ANYOID, TEXTOID}) &&
		   find_function(&objects->range_start, schema, "_range_start", 2,
						 (Oid[]){TEXTOID, BOOLOID}) &&
		   find_function(&objects->range_end, schema, "_range_end", 1,
						 (Oid[]){TEXTOID}) &&
		   find_function(&objects->range_tail, schema, "_range_tail", 1,
						 (Oid[]){TEXTOID});
}

/* Returns NULL if hints cannot be used. */
const PlannerObjects *
planner_objects(void)
{
	static PlannerObjects objects;
	static uint64 generation;
	static bool usable;

	/* Creating, dropping or granting on the extension all change pg_proc. */
	if (generation != function_generation)
	{
		uint64 started = function_generation;

		usable = find_objects(&objects);
		generation = started;
	}
	return usable ? &objects : NULL;
}
