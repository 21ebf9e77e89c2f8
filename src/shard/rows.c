/*
 * rows.c
 *		Packs rows into batches on one server, and loads them on another.
 *
 * Rows travel in COPY's text format, which every version reads alike.  The SQL
 * declarations fix the settings that a value's text depends on.
 */
#include "postgres.h"

#include "access/table.h"
#include "commands/copy.h"
#include "executor/spi.h"
#include "mb/pg_wchar.h"
#include "nodes/makefuncs.h"
#include "parser/parse_relation.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/varlena.h"

#include "move/move.h"
#include "rule/route.h"
#include "transfer.h"

PG_FUNCTION_INFO_V1(prefixroute_pack_rows);
PG_FUNCTION_INFO_V1(prefixroute_load_rows);

#define BATCH_BYTES (1024 * 1024)
#define ROWS_PER_FETCH 200

/* The cursor's first two columns, before those of the row. */
#define DELETES_COLUMN 0
#define KEY_COLUMN 1

/* What a batch has for one new partition. */
typedef struct Piece
{
	int target;
	int modulus;
	int remainder;
	int rows;
	StringInfoData data;
} Piece;

typedef struct Packer
{
	Rule rule;
	int count;
	Piece *pieces;
	bool deletes; /* the pieces hold keys, not rows */
	int64 bytes;
	FmgrInfo *outputs;
	StringInfoData batch;
} Packer;

/* Puts a backslash before each special character, with a letter for a control code. */
static void
append_escaped(StringInfo data, const char *value, const char *specials)
{
	for (;;)
	{
		size_t plain = strcspn(value, specials);

		appendBinaryStringInfo(data, value, (int) plain);
		value += plain;
		if (*value == '\0')
			return;
		appendStringInfoCharMacro(data, '\\');
		appendStringInfoCharMacro(data, *value == '\n'	 ? 'n'
										: *value == '\r' ? 'r'
										: *value == '\t' ? 't'
														 : *value);
		value++;
	}
}

static void
end_pieces(Packer *packer)
{
	for (Piece *piece = packer->pieces; piece < packer->pieces + packer->count; piece++)
	{
		if (piece->rows == 0)
			continue;
		if (packer->deletes)
			appendStringInfoChar(&piece->data, '}');
		appendStringInfo(&packer->batch, PIECE_HEAD, piece->target, packer->deletes,
						 piece->rows, piece->data.len);
		appendBinaryStringInfo(&packer->batch, piece->data.data, piece->data.len);
		resetStringInfo(&piece->data);
		piece->rows = 0;
	}
}

static Piece *
piece_for(Packer *packer, Datum key)
{
	uint64 slot = slot_of_key(&packer->rule, key, InvalidOid, false);

	for (Piece *piece = packer->pieces; piece < packer->pieces + packer->count; piece++)
	{
		if (slot % piece->modulus == piece->remainder)
			return piece;
	}
	ereport(ERROR, errcode(ERRCODE_CHECK_VIOLATION),
			errmsg("no new partition takes key \"%s\"", TextDatumGetCString(key)),
			errhint("prefixroute.verify() lists rows that are in the wrong partition."));
}

static void
pack_row(Packer *packer, HeapTuple row, TupleDesc columns)
{
	Datum *values = palloc(columns->natts * sizeof(Datum));
	bool *nulls = palloc(columns->natts * sizeof(bool));
	Piece *piece;
	int before;

	heap_deform_tuple(row, columns, values, nulls);
	if (DatumGetBool(values[DELETES_COLUMN]) != packer->deletes)
	{
		end_pieces(packer);
		packer->deletes = !packer->deletes;
	}
	piece = piece_for(packer, values[KEY_COLUMN]);
	before = piece->data.len;
	if (packer->deletes)
	{
		appendStringInfoString(&piece->data, piece->rows == 0 ? "{\"" : ",\"");
		append_escaped(&piece->data, TextDatumGetCString(values[KEY_COLUMN]), "\\\"");
		appendStringInfoChar(&piece->data, '"');
	}
	for (int i = KEY_COLUMN + 1; !packer->deletes && i < columns->natts; i++)
	{
		if (nulls[i])
			appendStringInfoString(&piece->data, "\\N");
		else
			append_escaped(&piece->data,
						   OutputFunctionCall(&packer->outputs[i], values[i]),
						   "\\\n\r\t");
		appendStringInfoCharMacro(&piece->data, i + 1 < columns->natts ? '\t' : '\n');
	}
	piece->rows++;
	packer->bytes += piece->data.len - before;
}

/* "bounds" has a target's number, modulus and remainder in each of its rows. */
static void
start_packer(Packer *packer, TupleDesc columns, const char *body, ArrayType *bounds)
{
	const int32 *numbers = (const int32 *) ARR_DATA_PTR(bounds);

	if (ARR_NDIM(bounds) != 2 || ARR_DIMS(bounds)[1] != 3 || ARR_HASNULL(bounds) ||
		columns->natts <= KEY_COLUMN)
		elog(ERROR, "invalid bounds or cursor for a batch of rows");
	rule_parse(body, &packer->rule);
	packer->count = ARR_DIMS(bounds)[0];
	packer->pieces = palloc(packer->count * sizeof(Piece));
	for (int i = 0; i < packer->count; i++, numbers += 3)
	{
		packer->pieces[i] = (Piece){numbers[0], numbers[1], numbers[2]};
		initStringInfo(&packer->pieces[i].data);
	}
	packer->outputs = palloc(columns->natts * sizeof(FmgrInfo));
	for (int i = 0; i < columns->natts; i++)
	{
		Oid function;
		bool is_varlena;

		getTypeOutputInfo(TupleDescAttr(columns, i)->atttypid, &function, &is_varlena);
		fmgr_info(function, &packer->outputs[i]);
	}
	initStringInfo(&packer->batch);
}

/*
 * _pack_rows(cursor refcursor, body text, bounds integer[]) returns text
 *
 * The next batch of a cursor's rows, sorted by the rule with that body.  The last batch
 * closes the cursor.
 */
Datum
prefixroute_pack_rows(PG_FUNCTION_ARGS)
{
	Portal cursor = SPI_cursor_find(text_to_cstring(PG_GETARG_TEXT_PP(0)));
	MemoryContext per_fetch = AllocSetContextCreate(
		CurrentMemoryContext, "prefixroute rows", ALLOCSET_DEFAULT_SIZES);
	Packer packer = {0};
	bool has_more = true;

	if (cursor == NULL)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_CURSOR),
				errmsg("no rows are being read"));
	start_packer(&packer, cursor->tupDesc, text_to_cstring(PG_GETARG_TEXT_PP(1)),
				 PG_GETARG_ARRAYTYPE_P(2));
	SPI_connect();

	/* Rows can be very wide, so the number to fetch follows from those so far. */
	for (int64 seen = 0; has_more && packer.bytes < BATCH_BYTES;)
	{
		long wanted = Min(Min(seen + 1, ROWS_PER_FETCH),
						  1 + BATCH_BYTES * seen / (packer.bytes + 1));
		MemoryContext caller;

		SPI_cursor_fetch(cursor, true, wanted);
		has_more = SPI_processed == wanted;
		seen += (int64) SPI_processed;
		caller = MemoryContextSwitchTo(per_fetch);
		for (uint64 i = 0; i < SPI_processed; i++)
			pack_row(&packer, SPI_tuptable->vals[i], SPI_tuptable->tupdesc);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(per_fetch);
		SPI_freetuptable(SPI_tuptable);
	}
	if (!has_more)
		SPI_cursor_close(cursor);
	SPI_finish();
	end_pieces(&packer);
	PG_RETURN_TEXT_P(
		cstring_to_text(psprintf(BATCH_HEAD "%s", has_more, packer.batch.data)));
}

/* COPY's callback takes no argument of ours. */
static Slice unread;

static int
read_data(void *buffer, int least, int most)
{
	size_t length = Min(unread.len, (size_t) most);

	memcpy(buffer, unread.data, length);
	unread.data += length;
	unread.len -= length;
	return (int) length;
}

/*
 * _load_rows(tbl regclass, columns text, data text)
 *
 * COPY FROM, as the table's owner, whose code its constraints may run.
 */
Datum
prefixroute_load_rows(PG_FUNCTION_ARGS)
{
	Relation table = open_owned_table(PG_GETARG_OID(0), RowExclusiveLock);
	ParseState *parse = make_parsestate(NULL);
	DefElem *encoding = makeDefElem(
		"encoding", (Node *) makeString(pstrdup(GetDatabaseEncodingName())), -1);
	List *columns = NIL;
	List *names;
	ListCell *cell;
	CopyFromState copy;
	Caller caller;

	require_part();
	if (!SplitIdentifierString(text_to_cstring(PG_GETARG_TEXT_PP(1)), ',', &names))
		elog(ERROR, "invalid list of columns");
	foreach(cell, names)
		columns = lappend(columns, makeString(lfirst(cell)));
	unread = text_slice(PG_GETARG_TEXT_PP(2));

	caller = become_owner(RelationGetRelid(table));
	(void) addRangeTableEntryForRelation(parse, table, RowExclusiveLock, NULL, false,
										 false);
	copy = BeginCopyFrom(parse, table, NULL, NULL, false, read_data, columns,
						 list_make1(encoding));
	(void) CopyFrom(copy);
	EndCopyFrom(copy);
	resume_caller(caller);
	table_close(table, NoLock);
	PG_RETURN_VOID();
}
