/*
 * binding.c
 *		Keeps a Binding in a plan, in a way that stops the plan from running unbound.
 *
 * It is stored as a CustomScan among the subplans, where nothing refers to it.  Core
 * initializes every subplan before it opens a scan, and this one raises an error.
 * Binding the plan removes it.
 */
#include "postgres.h"

#include "nodes/extensible.h"
#include "nodes/makefuncs.h"

#include "bind.h"

/* The members of custom_private. */
typedef enum BindingField
{
	FIELD_OIDS,
	FIELD_INTEGERS,
	FIELD_INDEX_OIDS,
	FIELD_INDEX_DEFINITIONS,
	FIELD_SELECTOR,
	FIELD_SUBSELECTS,
	FIELD_QUERY
} BindingField;

static Node *
refuse_to_run(CustomScan *scan)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("plan was not bound to its partition"),
			errdetail("Another extension started it without calling prefixroute's hook."),
			errhint("Set prefixroute.enable_binding to off."));
}

static const CustomScanMethods methods = {"prefixroute binding", refuse_to_run};

void
binding_init(void)
{
	RegisterCustomScanMethods(&methods);
}

bool
is_binding(const Plan *subplan)
{
	return subplan && IsA(subplan, CustomScan) &&
		   ((const CustomScan *) subplan)->methods == &methods;
}

void
binding_write(Plan *subplan, const Binding *binding)
{
	List *fields = list_make5(
		list_make2_oid(binding->table, binding->model),
		list_make3_int(binding->definition, binding->pages, binding->cursor_options),
		binding->index_oids, binding->index_definitions, binding->selector);

	((CustomScan *) subplan)->custom_private =
		list_concat(fields, list_make2(binding->subselects, binding->query));
}

Binding
binding_read(const Plan *subplan)
{
	List *fields = ((const CustomScan *) subplan)->custom_private;
	List *oids = list_nth(fields, FIELD_OIDS);
	List *integers = list_nth(fields, FIELD_INTEGERS);

	return (Binding){.table = linitial_oid(oids),
					 .model = lsecond_oid(oids),
					 .definition = linitial_int(integers),
					 .pages = lsecond_int(integers),
					 .cursor_options = lthird_int(integers),
					 .index_oids = list_nth(fields, FIELD_INDEX_OIDS),
					 .index_definitions = list_nth(fields, FIELD_INDEX_DEFINITIONS),
					 .selector = list_nth(fields, FIELD_SELECTOR),
					 .subselects = list_nth(fields, FIELD_SUBSELECTS),
					 .query = list_nth(fields, FIELD_QUERY)};
}

/* Adds a binding to the plan that is being made, and returns its number. */
int
binding_add(PlannerInfo *root, const Binding *binding)
{
	CustomScan *scan = makeNode(CustomScan);
	PlannerInfo *subroot = makeNode(PlannerInfo);

	scan->methods = &methods;
	binding_write(&scan->scan.plan, binding);

	/* Core expects each subplan to come from a query. */
	subroot->parse = makeNode(Query);
	subroot->glob = root->glob;
	subroot->planner_cxt = root->planner_cxt;
	root->glob->subplans = lappend(root->glob->subplans, scan);
	root->glob->subroots = lappend(root->glob->subroots, subroot);
	add_subplan_path(root->glob);
	return list_length(root->glob->subplans);
}
