/*
 * image.c
 *		Turns rows into jsonb.
 *
 * An image is what to_jsonb() gives for the row under the settings below,
 * whatever the writer's own.  Common types are converted here, for speed.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "common/shortest_dec.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"

#include "feed.h"

static const char *const pinned_settings[][2] = {{"DateStyle", "ISO, MDY"},
												 {"IntervalStyle", "postgres"},
												 {"TimeZone", "UTC"},
												 {"extra_float_digits", "1"},
												 {"bytea_output", "hex"},
												 {"lc_monetary", "C"},
												 {"search_path", "pg_catalog, pg_temp"},
												 {"quote_all_identifiers", "off"}};

static bool
ignores_settings(Oid type)
{
	Oid element = get_element_type(type);

	if (OidIsValid(element))
		return ignores_settings(getBaseType(element));
	switch (type)
	{
		case BOOLOID:
		case INT2OID:
		case INT4OID:
		case INT8OID:
		case NUMERICOID:
		case TEXTOID:
		case VARCHAROID:
		case BPCHAROID:
		case UUIDOID:
		case INETOID:
		case JSONOID:
		case JSONBOID:
		case DATEOID:
		case TIMESTAMPOID:
			return true;
		default:
			return type_is_enum(type);
	}
}

void
prepare_column(Column *column, bool *pins_settings)
{
	Node *argument = (Node *) makeNullConst(column->type, -1, InvalidOid);

	/* to_jsonb() learns its argument's type from the call. */
	fmgr_info(F_TO_JSONB, &column->to_jsonb);
	fmgr_info_set_expr((Node *) makeFuncExpr(F_TO_JSONB, JSONBOID, list_make1(argument),
											 InvalidOid, InvalidOid,
											 COERCE_EXPLICIT_CALL),
					   &column->to_jsonb);

	/* json_of_column() converts these three with no regard to settings. */
	if (column->type != TIMESTAMPTZOID && column->type != FLOAT4OID &&
		column->type != FLOAT8OID && !ignores_settings(column->type))
		*pins_settings = true;
}

/* Returns the level to give to AtEOXact_GUC(). */
int
pin_settings(void)
{
	int level = NewGUCNestLevel();

	for (size_t i = 0; i < lengthof(pinned_settings); i++)
		if (strcmp(GetConfigOption(pinned_settings[i][0], false, false),
				   pinned_settings[i][1]) != 0)
			(void) set_config_option(pinned_settings[i][0], pinned_settings[i][1],
									 PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
									 false);
	return level;
}

JsonbValue
json_of_jsonb(Datum datum)
{
	Jsonb *jsonb = DatumGetJsonbP(datum);
	JsonbValue value;

	if (!JB_ROOT_IS_SCALAR(jsonb) || !JsonbExtractScalar(&jsonb->root, &value))
		JsonbToJsonbValue(jsonb, &value);
	return value;
}

JsonbValue
json_of_time(Datum time, Oid type)
{
	int utc = 0;
	char *iso = JsonEncodeDateTime(NULL, time, type, &utc);

	return json_string(iso, strlen(iso));
}

static JsonbValue
json_of_integer(int64 integer)
{
	return (JsonbValue){.type = jbvNumeric, .val.numeric = int64_to_numeric(integer)};
}

/* NaN and the infinities are strings. */
static JsonbValue
json_of_float(char *digits)
{
	if (strpbrk(digits, "NI"))
		return json_string(digits, strlen(digits));
	return (JsonbValue){.type = jbvNumeric,
						.val.numeric = DatumGetNumeric(DirectFunctionCall3(
							numeric_in, CStringGetDatum(digits),
							ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1)))};
}

/* The row has been deformed. */
static JsonbValue
json_of_column(Column *column, TupleTableSlot *row)
{
	Datum value = row->tts_values[column->index];
	Slice string;
	Numeric number;

	if (row->tts_isnull[column->index])
		return (JsonbValue){.type = jbvNull};
	switch (column->type)
	{
		case BOOLOID:
			return (JsonbValue){.type = jbvBool, .val.boolean = DatumGetBool(value)};
		case INT2OID:
			return json_of_integer(DatumGetInt16(value));
		case INT4OID:
			return json_of_integer(DatumGetInt32(value));
		case INT8OID:
			return json_of_integer(DatumGetInt64(value));
		case FLOAT4OID:
			return json_of_float(float_to_shortest_decimal(DatumGetFloat4(value)));
		case FLOAT8OID:
			return json_of_float(double_to_shortest_decimal(DatumGetFloat8(value)));
		case NUMERICOID:
			number = DatumGetNumeric(value);
			if (numeric_is_nan(number) || numeric_is_inf(number))
				break;
			return (JsonbValue){.type = jbvNumeric, .val.numeric = number};
		case TEXTOID:
		case VARCHAROID:
		case BPCHAROID:
			string = text_slice(DatumGetTextPP(value));
			return json_string(string.data, string.len);
		case DATEOID:
		case TIMESTAMPOID:
		case TIMESTAMPTZOID:
			return json_of_time(value, column->type);
		case JSONBOID:
			return json_of_jsonb(value);
		default:
			break;
	}
	return json_of_jsonb(FunctionCall1(&column->to_jsonb, value));
}

/* Values differ if their bytes do: 1.0 and 1.00 make different images. */
static bool
column_differs(const Column *column, TupleTableSlot *old, TupleTableSlot *new)
{
	int i = column->index;

	if (old->tts_isnull[i] || new->tts_isnull[i])
		return old->tts_isnull[i] != new->tts_isnull[i];

	/* The first test spares fetching a toasted value that was left alone. */
	return !datumIsEqual(old->tts_values[i], new->tts_values[i], column->by_value,
						 column->length) &&
		   !datum_image_eq(old->tts_values[i], new->tts_values[i], column->by_value,
						   column->length);
}

bool
columns_differ(List *columns, TupleTableSlot *old, TupleTableSlot *new)
{
	ListCell *cell;

	foreach(cell, columns)
		if (column_differs(lfirst(cell), old, new))
			return true;
	return false;
}

/* Leaves out the columns that are the same in "unless_as_in", if that is given. */
Datum
row_image(List *columns, TupleTableSlot *row, TupleTableSlot *unless_as_in)
{
	JsonbParseState *state = NULL;
	ListCell *cell;

	pushJsonbValue(&state, WJB_BEGIN_OBJECT, NULL);
	foreach(cell, columns)
	{
		Column *column = lfirst(cell);
		JsonbValue value;

		if (unless_as_in && !column_differs(column, unless_as_in, row))
			continue;
		value = json_of_column(column, row);
		pushJsonbValue(&state, WJB_KEY, &column->name);
		pushJsonbValue(&state, WJB_VALUE, &value);
	}
	return JsonbPGetDatum(
		JsonbValueToJsonb(pushJsonbValue(&state, WJB_END_OBJECT, NULL)));
}

static void
trim_number(JsonbValue *value)
{
	if (value->type == jbvNumeric)
		value->val.numeric = DatumGetNumeric(
			DirectFunctionCall1(numeric_trim_scale, NumericGetDatum(value->val.numeric)));
}

/* The value with no trailing zeros in its fractions, at any depth. */
static Jsonb *
with_trimmed_numbers(JsonbValue value)
{
	JsonbParseState *state = NULL;
	JsonbValue *result = &value;
	JsonbIterator *items;
	JsonbIteratorToken token;
	JsonbValue item;

	trim_number(&value);
	if (value.type != jbvBinary)
		return JsonbValueToJsonb(&value);

	items = JsonbIteratorInit(value.val.binary.data);
	while ((token = JsonbIteratorNext(&items, &item, false)) != WJB_DONE)
	{
		bool is_scalar = token == WJB_KEY || token == WJB_VALUE || token == WJB_ELEM;

		if (is_scalar)
			trim_number(&item);
		result = pushJsonbValue(&state, token, is_scalar ? &item : NULL);
	}
	return JsonbValueToJsonb(result);
}

/*
 * What stands for the prefix in a feed with no rule: the key's one value as
 * text, or its values as a JSON array.  Equal numbers are written alike.
 */
Slice
key_text(List *key, TupleTableSlot *row)
{
	StringInfoData result;
	ListCell *cell;
	bool is_array = list_length(key) > 1;

	initStringInfo(&result);
	foreach(cell, key)
	{
		JsonbValue value = json_of_column(lfirst(cell), row);
		Jsonb *jsonb;

		if (value.type == jbvString && !is_array)
			return (Slice){value.val.string.val, value.val.string.len};
		if (is_array)
			appendStringInfoString(&result, foreach_current_index(cell) ? ", " : "[");
		jsonb = with_trimmed_numbers(value);
		JsonbToCString(&result, &jsonb->root, (int) VARSIZE(jsonb));
	}
	if (is_array)
		appendStringInfoChar(&result, ']');
	return (Slice){result.data, result.len};
}
