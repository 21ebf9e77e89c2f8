/*
 * expressions.c
 *		Makes the expression nodes for which core has no constructor.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "utils/lsyscache.h"

#include "planner.h"

/* Makes "CASE WHEN condition THEN result ELSE otherwise END". */
Expr *
make_case(Expr *condition, Expr *result, Expr *otherwise)
{
	CaseExpr *choice = makeNode(CaseExpr);
	CaseWhen *when = makeNode(CaseWhen);

	when->expr = condition;
	when->result = result;
	when->location = -1;
	choice->casetype = exprType((Node *) otherwise);
	choice->casecollid = exprCollation((Node *) otherwise);
	choice->args = list_make1(when);
	choice->defresult = otherwise;
	choice->location = -1;
	return (Expr *) choice;
}

Expr *
make_null_test(Expr *operand, NullTestType type)
{
	NullTest *test = makeNode(NullTest);

	test->arg = operand;
	test->nulltesttype = type;
	test->location = -1;
	return (Expr *) test;
}

/* From "left OP right", makes "left OP ANY (array)". */
Expr *
make_any(const OpExpr *comparison, Expr *array)
{
	ScalarArrayOpExpr *any = makeNode(ScalarArrayOpExpr);

	any->opno = comparison->opno;
	any->opfuncid = get_opcode(comparison->opno);
	any->useOr = true;
	any->inputcollid = comparison->inputcollid;
	any->args = list_make2(linitial(comparison->args), array);
	any->location = -1;
	return (Expr *) any;
}
