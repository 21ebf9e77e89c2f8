/*
 * deparse.c
 *		Writes expressions as SQL that means the same on a shard.
 *
 * Core writes the text.  We first put each expression into a form that the shard's
 * parser reads back unchanged, or find that it has none.
 *
 * A part that uses no column is computed on the coordinator, so now(), current_user
 * and current_setting() keep their meaning.  Of the rest, we send what postgres_fdw
 * would: immutable functions that are built in, or that belong to an extension in the
 * server's option "extensions".
 */
#include "postgres.h"

#include "access/table.h"
#include "access/transam.h"
#include "catalog/dependency.h"
#include "catalog/pg_aggregate.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "commands/extension.h"
#include "executor/executor.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/tlist.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"
#include "utils/syscache.h"
#include "utils/varlena.h"

#include "common/compat.h"
#include "deparse.h"
#include "rule/rule.h"
#include "shard.h"

const char *
option_value(List *options, const char *name)
{
	ListCell *cell;

	foreach(cell, options)
	{
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			return defGetString(lfirst(cell));
	}
	return NULL;
}

/* A leaf's name on its shard, or NULL if a column has another name there. */
char *
remote_name(Oid leaf)
{
	List *options = GetForeignTable(leaf)->options;
	const char *schema = option_value(options, "schema_name");
	const char *name = option_value(options, "table_name");

	for (AttrNumber i = 1; get_attname(leaf, i, true) != NULL; i++)
	{
		const char *column =
			option_value(GetForeignColumnOptions(leaf, i), "column_name");

		if (column && strcmp(column, get_attname(leaf, i, false)) != 0)
			return NULL;
	}
	return quote_qualified_identifier(
		schema ? schema : get_namespace_name(get_rel_namespace(leaf)),
		name ? name : get_rel_name(leaf));
}

/* A shard has the types and collations of its tables' columns. */
void
deparse_add_table(Deparser *deparser, int varno, Oid table, char *alias)
{
	Relation relation = table_open(table, NoLock);
	RangeTblEntry *entry = makeNode(RangeTblEntry);

	for (int i = 0; i < RelationGetNumberOfAttributes(relation); i++)
	{
		Form_pg_attribute column = TupleDescAttr(RelationGetDescr(relation), i);

		deparser->column_types =
			list_append_unique_oid(deparser->column_types, column->atttypid);
		deparser->column_collations =
			list_append_unique_oid(deparser->column_collations, column->attcollation);
	}
	table_close(relation, NoLock);

	entry->rtekind = RTE_RELATION;
	entry->relid = table;
	entry->eref = makeAlias(alias, NIL);
	deparser->varnos = lappend_int(deparser->varnos, varno);
	deparser->aliases = lappend(deparser->aliases, alias);
	deparser->entries = lappend(deparser->entries, entry);
	deparser->context = NIL;
}

/* Adds a server that the statement may go to. */
void
deparse_add_server(Deparser *deparser, Oid server)
{
	const char *option;
	List *names = NIL;
	List *shared = NIL;
	ListCell *cell;

	if (list_member_oid(deparser->servers, server))
		return;
	option = option_value(GetForeignServer(server)->options, "extensions");
	if (option)
		(void) SplitIdentifierString(pstrdup(option), ',', &names);
	foreach(cell, names)
	{
		Oid extension = get_extension_oid(lfirst(cell), true);

		if (OidIsValid(extension) && (deparser->servers == NIL ||
									  list_member_oid(deparser->extensions, extension)))
			shared = lappend_oid(shared, extension);
	}
	deparser->servers = lappend_oid(deparser->servers, server);
	deparser->extensions = shared;
}

static bool
is_built_in(Oid object)
{
	return object < FirstGenbkiObjectId;
}

static bool
shard_has(const Deparser *deparser, Oid catalog, Oid object)
{
	return is_built_in(object) ||
		   list_member_oid(deparser->extensions, getExtensionOfObject(catalog, object));
}

static bool
shard_has_type(const Deparser *deparser, Oid type)
{
	return get_typtype(type) != TYPTYPE_PSEUDO &&
		   (list_member_oid(deparser->column_types, type) ||
			shard_has(deparser, TypeRelationId, type) ||
			(type_is_array(type) &&
			 list_member_oid(deparser->column_types, get_element_type(type))));
}

/* For check_functions_in_node().  A shard would not apply our grants on a function. */
static bool
function_stays(Oid function, void *deparser)
{
	return !shard_has(deparser, ProcedureRelationId, function) ||
		   func_volatile(function) != PROVOLATILE_IMMUTABLE ||
		   function_aclcheck(function, ACL_ID_PUBLIC, ACL_EXECUTE) != ACLCHECK_OK;
}

/* Every aggregate passes for immutable, though json_agg() goes by the time zone. */
static bool
aggregate_is_immutable(Oid function)
{
	HeapTuple row = SearchSysCacheCopy1(AGGFNOID, ObjectIdGetDatum(function));

	return func_volatile(((Form_pg_aggregate) GETSTRUCT(row))->aggtransfn) ==
		   PROVOLATILE_IMMUTABLE;
}

static bool
depends_on_rows(Node *node, void *context)
{
	if (node == NULL)
		return false;
	switch (nodeTag(node))
	{
		case T_Var:
		case T_PlaceHolderVar:
		case T_Aggref:
		case T_GroupingFunc:
		case T_WindowFunc:
		case T_CaseTestExpr:
		case T_CurrentOfExpr:
		case T_SubPlan:
		case T_AlternativeSubPlan:
			return true;
		case T_Param:
			return ((Param *) node)->paramkind == PARAM_MULTIEXPR ||
				   ((Param *) node)->paramkind == PARAM_SUBLINK;
		default:
			return expression_tree_walker(node, depends_on_rows, context);
	}
}

/* Does the expression have one value throughout a scan? */
bool
is_statement_value(Node *expression)
{
	return !depends_on_rows(expression, NULL) && !contain_volatile_functions(expression);
}

static Node *
fail(Deparser *deparser, Node *node)
{
	deparser->failed = true;
	return node;
}

/* Gives an expression that has the collation "implied" another one. */
static Node *
collated(Deparser *deparser, Node *node, Oid implied, Oid wanted)
{
	CollateExpr *collate;

	if (wanted == implied || !OidIsValid(wanted))
		return node;

	/* keeps_collations() takes the default to yield to any other, as a column's does. */
	if (wanted == DEFAULT_COLLATION_OID ||
		!(is_built_in(wanted) || list_member_oid(deparser->column_collations, wanted)))
		return fail(deparser, node);
	collate = makeNode(CollateExpr);
	collate->arg = (Expr *) node;
	collate->collOid = wanted;
	return (Node *) collate;
}

static Node *
as_parameter(Deparser *deparser, Node *value)
{
	Param *parameter = makeNode(Param);
	int number = 0;

	/* GROUP BY needs equal expressions to look equal. */
	deparser->parameters = list_append_unique(deparser->parameters, value);
	while (!equal(list_nth(deparser->parameters, number), value))
		number++;
	parameter->paramkind = PARAM_EXTERN;
	parameter->paramid = number + 1;
	parameter->paramtype = exprType(value);
	parameter->paramtypmod = -1;
	return (Node *) makeRelabelType((Expr *) parameter, parameter->paramtype, -1,
									InvalidOid, COERCE_EXPLICIT_CAST);
}

static Node *
as_literal(Deparser *deparser, Node *value)
{
	Oid type = exprType(value);
	Const *literal = makeNullConst(type, -1, get_typcollation(type));
	PlanState *node = deparser->evaluator;

	if (IsA(value, Const))
	{
		literal->constvalue = ((Const *) value)->constvalue;
		literal->constisnull = ((Const *) value)->constisnull;
	}
	else
		literal->constvalue = ExecEvalExpr(ExecInitExpr((Expr *) value, node),
										   node->ps_ExprContext, &literal->constisnull);
	return (Node *) literal;
}

/* Types such as regclass name objects of this database. */
bool
names_local_object(const Node *value)
{
	Oid type = exprType(value);

	return type != OIDOID && type != INT4OID && IsBinaryCoercible(type, OIDOID) &&
		   !(IsA(value, Const) &&
			 DatumGetObjectId(((const Const *) value)->constvalue) < FirstNormalObjectId);
}

static Node *
remote_value(Deparser *deparser, Node *value)
{
	Oid type = exprType(value);

	if (!shard_has_type(deparser, type) || names_local_object(value))
		return fail(deparser, value);
	return collated(deparser,
					IsA(value, Const) || deparser->evaluator
						? as_literal(deparser, value)
						: as_parameter(deparser, value),
					get_typcollation(type), exprCollation(value));
}

static Node *
remote_column(Deparser *deparser, Var *column)
{
	ListCell *cell;

	foreach(cell, deparser->varnos)
	{
		if (lfirst_int(cell) == column->varno && column->varattno > 0)
			return (Node *) makeVar(foreach_current_index(cell) + 1, column->varattno,
									column->vartype, column->vartypmod, column->varcollid,
									0);
	}
	return fail(deparser, (Node *) column);
}

/*
 * The planner has dropped COLLATE clauses that it thought needless.  Would a parser
 * still find the collations that the node has, from those of its arguments?
 */
static bool
keeps_collations(List *arguments, Oid input, Oid type, Oid result)
{
	Oid derived = InvalidOid;
	ListCell *cell;

	foreach(cell, arguments)
	{
		Oid own = exprCollation(lfirst(cell));

		if (!OidIsValid(derived) || (derived == DEFAULT_COLLATION_OID && OidIsValid(own)))
			derived = own;
		else if (OidIsValid(own) && own != DEFAULT_COLLATION_OID && own != derived)
			return false;
	}
	if (OidIsValid(input) && input != derived)
		return false;
	return !type_is_collatable(type) ||
		   result == (OidIsValid(derived) ? derived : get_typcollation(type));
}

static bool
is_sound(Node *node, List *arguments)
{
	return keeps_collations(arguments, exprInputCollation(node), exprType(node),
							exprCollation(node));
}

/* "CASE x WHEN y" has no place for an operator's name, or for a simplified test. */
static bool
case_can_go(CaseExpr *choice)
{
	List *results = list_make1(choice->defresult);
	ListCell *cell;

	foreach(cell, choice->args)
	{
		CaseWhen *arm = lfirst(cell);
		OpExpr *test = (OpExpr *) arm->expr;

		if (choice->arg &&
			!(IsA(test, OpExpr) && is_built_in(test->opno) &&
			  strcmp(get_opname(test->opno), "=") == 0 &&
			  IsA(strip_implicit_coercions(linitial(test->args)), CaseTestExpr)))
			return false;
		results = lappend(results, arm->result);
	}
	return is_sound((Node *) choice, results);
}

static bool
row_comparison_can_go(RowCompareExpr *comparison)
{
	for (int i = 0; i < list_length(comparison->opnos); i++)
	{
		if (!is_built_in(list_nth_oid(comparison->opnos, i)) ||
			!keeps_collations(list_make2(list_nth(comparison->largs, i),
										 list_nth(comparison->rargs, i)),
							  list_nth_oid(comparison->inputcollids, i), BOOLOID,
							  InvalidOid))
			return false;
	}
	return true;
}

static bool
aggregate_can_go(Deparser *deparser, Aggref *call)
{
	ListCell *cell;

	foreach(cell, call->aggorder)
	{
		if (!shard_has(deparser, OperatorRelationId,
					   lfirst_node(SortGroupClause, cell)->sortop))
			return false;
	}
	return call->aggkind == AGGKIND_NORMAL && aggregate_is_immutable(call->aggfnoid) &&
		   is_sound((Node *) call, get_tlist_exprs(call->args, false));
}

/*
 * Output functions pass for immutable though they go by extra_float_digits or
 * bytea_output, as those of the geometric types do.  These types have one spelling.
 */
static bool
is_written_alike(Oid type)
{
	static const Oid types[] = {BOOLOID, INT2OID, INT4OID,	INT8OID,	NUMERICOID,
								OIDOID,	 TEXTOID, NAMEOID,	VARCHAROID, BPCHAROID,
								UUIDOID, JSONOID, JSONBOID, INETOID,	CIDROID};

	for (size_t i = 0; i < lengthof(types); i++)
	{
		if (type == types[i])
			return true;
	}
	return false;
}

/* Judges the node itself, and not those below it. */
static bool
node_can_go(Deparser *deparser, Node *node)
{
	if (check_functions_in_node(node, function_stays, deparser))
		return false;
	switch (nodeTag(node))
	{
		case T_BoolExpr:
		case T_BooleanTest:
		case T_CaseTestExpr:
		case T_RelabelType:
			return true;
		case T_NullTest:
			return ((NullTest *) node)->argisrow ==
				   type_is_rowtype(exprType((Node *) ((NullTest *) node)->arg));
		case T_FuncExpr:
			return is_sound(node, ((FuncExpr *) node)->args);
		case T_OpExpr:
			return shard_has(deparser, OperatorRelationId, ((OpExpr *) node)->opno) &&
				   is_sound(node, ((OpExpr *) node)->args);
		case T_DistinctExpr:
		case T_NullIfExpr:
			return is_built_in(((OpExpr *) node)->opno) &&
				   is_sound(node, ((OpExpr *) node)->args);
		case T_ScalarArrayOpExpr:
			return shard_has(deparser, OperatorRelationId,
							 ((ScalarArrayOpExpr *) node)->opno) &&
				   is_sound(node, ((ScalarArrayOpExpr *) node)->args);
		case T_CoalesceExpr:
			return is_sound(node, ((CoalesceExpr *) node)->args);
		case T_MinMaxExpr:
			return is_sound(node, ((MinMaxExpr *) node)->args);
		case T_ArrayExpr:
			return is_sound(node, ((ArrayExpr *) node)->elements);
		case T_SubscriptingRef:
			return ((SubscriptingRef *) node)->refassgnexpr == NULL &&
				   is_sound(node, list_make1(((SubscriptingRef *) node)->refexpr));
		case T_CoerceViaIO:
		{
			Node *source = (Node *) ((CoerceViaIO *) node)->arg;

			return is_written_alike(getBaseType(exprType(source))) &&
				   is_sound(node, list_make1(source));
		}
		case T_CaseExpr:
			return case_can_go((CaseExpr *) node);
		case T_RowCompareExpr:
			return row_comparison_can_go((RowCompareExpr *) node);
		case T_Aggref:
			return aggregate_can_go(deparser, (Aggref *) node);
		default:
			return false;
	}
}

static bool
guards_its_arguments(const Node *node)
{
	return IsA(node, CaseExpr) || IsA(node, CoalesceExpr) ||
		   (IsA(node, Aggref) && ((const Aggref *) node)->aggfilter);
}

static Node *
remote_form(Node *node, void *context)
{
	Deparser *deparser = context;
	bool was_guarded = deparser->is_guarded;

	if (node == NULL || deparser->failed || IsA(node, SortGroupClause))
		return node;
	if (IsA(node, List) || IsA(node, TargetEntry) || IsA(node, CaseWhen))
		return expression_tree_mutator(node, remote_form, context);
	if (IsA(node, Var))
		return remote_column(deparser, (Var *) node);
	if (is_statement_value(node) && !(was_guarded && value_may_fail(node, NULL)))
		return remote_value(deparser, node);

	if (IsA(node, FuncExpr))
	{
		FuncExpr *call = copyObjectImpl(node);

		if (deparser->root && !is_built_in(call->funcid))
			make_call_portable(deparser->root, call);

		/* Written as a cast, a check of a value's length would cut the value. */
		call->funcformat = COERCE_EXPLICIT_CALL;
		node = (Node *) call;
	}
	if (!node_can_go(deparser, node) || !shard_has_type(deparser, exprType(node)))
		return fail(deparser, node);
	if (IsA(node, RelabelType))
	{
		RelabelType *cast = (RelabelType *) node;
		Oid implied = exprCollation((Node *) cast->arg);

		return collated(deparser, expression_tree_mutator(node, remote_form, context),
						OidIsValid(implied) ? implied
											: get_typcollation(cast->resulttype),
						cast->resultcollid);
	}
	deparser->is_guarded |= guards_its_arguments(node);
	node = expression_tree_mutator(node, remote_form, context);
	deparser->is_guarded = was_guarded;
	return node;
}

/* Sets what postgres_fdw has set on the shard. */
static int
use_shard_settings(void)
{
	static const char *const settings[][2] = {
		{"search_path", "pg_catalog"},		   {"datestyle", "ISO"},
		{"intervalstyle", "postgres"},		   {"extra_float_digits", "3"},
		{"standard_conforming_strings", "on"},
	};
	int level = NewGUCNestLevel();

	for (size_t i = 0; i < lengthof(settings); i++)
		(void) set_config_option(settings[i][0], settings[i][1], PGC_USERSET,
								 PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	return level;
}

/* The text of an expression.  The statement that has it must go through finish_sql(). */
char *
deparse(Deparser *deparser, Node *expression)
{
	Node *remote = remote_form(expression, deparser);
	int level;
	char *sql;

	if (deparser->failed)
		return pstrdup("");
	if (deparser->context == NIL)
	{
		PlannedStmt statement = {.rtable = deparser->entries};

		deparser->context = deparse_context_for_plan_tree(&statement, deparser->aliases);
	}
	level = use_shard_settings();
	sql = deparse_expression(remote, deparser->context, true, true);
	AtEOXact_GUC(true, level);
	return sql;
}

/* Copies a quoted name or string, and returns what follows it. */
static const char *
copy_quoted(StringInfo out, const char *start)
{
	const char *end = start;
	bool escapes;

	do
		end = strchr(end + 1, *start) + 1;
	while (*end == *start);
	escapes = *start == '\'' && memchr(start, '\\', end - start) != NULL;
	if (escapes)
		appendStringInfoChar(out, ESCAPE_STRING_SYNTAX);
	for (const char *at = start; at < end; at++)
	{
		if (escapes && *at == '\\')
			appendStringInfoChar(out, '\\');
		appendStringInfoChar(out, *at);
	}
	return end;
}

/*
 * Puts names[n] in place of each {n} outside quotes, and makes strings independent of
 * the shard's standard_conforming_strings.
 */
char *
finish_sql(const char *sql, List *names)
{
	StringInfoData out;

	initStringInfo(&out);
	while (*sql)
	{
		char *end;

		if (*sql == '\'' || *sql == '"')
			sql = copy_quoted(&out, sql);
		else if (*sql == '{')
		{
			appendStringInfoString(&out,
								   list_nth(names, (int) strtol(sql + 1, &end, 10)));
			sql = end + 1;
		}
		else
			appendStringInfoChar(&out, *sql++);
	}
	return out.data;
}
