/*
 * copy.c
 *		Copies rows into new partitions.
 *
 * This works on the table's storage, below row security, triggers and constraints: the
 * rows are the same rows, and have met all those already.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "common/query.h"
#include "job.h"
#include "move.h"
#include "table/router.h"

#define ROWS_BETWEEN_CHECKS 16384

/* Longer than a try of another move's, which gives up by itself. */
#define LONGEST_WAIT_BEHIND_COPY_MS 600

/* Finds the new leaf for a row that has the moved table's columns. */
struct Placer
{
	const MovePlan *plan;
	const Rebuild *rebuild;
	AttrNumber key;
	int modulus;
	NewPartition **by_remainder;
	Router *router; /* for the levels below */
};

Placer *
placer_create(const MovePlan *plan, const Rebuild *rebuild)
{
	Placer *placer = palloc(sizeof(Placer));
	Oid first = partition_oid((NewPartition *) linitial(rebuild->partitions));
	Relation table = table_open(first, AccessShareLock);
	ListCell *cell;

	*placer = (Placer){plan, rebuild, get_attnum(first, rebuild->key_column), 1};
	placer->router =
		router_create(CreateTupleDescCopy(RelationGetDescr(table)), InvalidOid, NULL);
	table_close(table, NoLock);

	/* Each modulus divides the greatest, or ATTACH PARTITION will refuse it. */
	foreach(cell, rebuild->partitions)
		placer->modulus = Max(placer->modulus, ((NewPartition *) lfirst(cell))->modulus);
	placer->by_remainder = palloc0(placer->modulus * sizeof(NewPartition *));
	foreach(cell, rebuild->partitions)
	{
		NewPartition *partition = lfirst(cell);

		for (int r = partition->remainder; r < placer->modulus; r += partition->modulus)
			placer->by_remainder[r] = partition;
	}
	return placer;
}

/* NULL if no new partition takes the key.  Raises if the rule refuses it. */
NewPartition *
placer_partition(Placer *placer, Datum key, bool isnull)
{
	const MovePlan *plan = placer->plan;
	uint64 slot = 0;

	if (!isnull && plan->kind != MOVE_UNCONVERT)
		slot =
			slot_of_key(plan->new_rule ? plan->new_rule
									   : &rule_function(plan->hash_function, false)->rule,
						key, placer->rebuild->table, placer->rebuild->hides_keys);
	return placer->by_remainder[slot % placer->modulus];
}

Oid
placer_leaf(Placer *placer, Relation source, TupleTableSlot *row)
{
	NewPartition *partition = placer_partition(placer, row->tts_values[placer->key - 1],
											   row->tts_isnull[placer->key - 1]);
	NewTable *top = partition ? llast(partition->tables) : NULL;
	Oid leaf = InvalidOid;

	if (top)
		leaf = top->is_leaf ? top->oid : router_find(placer->router, top->oid, row);
	if (!OidIsValid(leaf))
		ereport(
			ERROR, errcode(ERRCODE_CHECK_VIOLATION),
			errmsg("no new partition takes a row of \"%s\"",
				   RelationGetRelationName(source)),
			errhint("prefixroute.verify() lists rows that are in the wrong partition."));
	return leaf;
}

/*
 * DDL that waits for the copy has the whole application queued behind it.  "since" is
 * when it was first seen, or 0.
 */
void
yield_to_ddl(const Rebuild *rebuild, TimestampTz *since)
{
	if (!query_value("SELECT 1 WHERE prefixroute._is_awaited($1::pg_catalog.oid[])",
					 oid_array_text(rebuild_old_tables(rebuild)), NULL))
		*since = 0;
	else if (*since == 0)
		*since = GetCurrentTimestamp();
	else if (TimestampDifferenceExceeds(*since, GetCurrentTimestamp(),
										LONGEST_WAIT_BEHIND_COPY_MS))
		ereport(ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("the move gave way to a command that needs table \"%s\" to itself",
					   get_rel_name(rebuild->table)),
				errdetail("The table is as it was."));
}

typedef struct Copy
{
	Placer *placer;
	bool writes_go_on;
	Snapshot snapshot;
	TupleTableSlot *row; /* with the moved table's columns */
	MemoryContext per_row;
	TimestampTz awaited_since;
} Copy;

static void
copy_leaf(Copy *copy, Oid oid)
{
	Relation source = table_open(oid, NoLock);
	AttrMap *columns =
		map_descriptors(RelationGetDescr(source), copy->row->tts_tupleDescriptor);
	TableScanDesc scan = table_beginscan(source, copy->snapshot, 0, NULL);
	TupleTableSlot *stored = table_slot_create(source, NULL);
	CommandId command = GetCurrentCommandId(true);
	int64 rows = 0;

	while (table_scan_getnextslot(scan, ForwardScanDirection, stored))
	{
		MemoryContext caller = MemoryContextSwitchTo(copy->per_row);
		Relation leaf;

		/*
		 * Even between equal layouts: a stored tuple lacks columns added with a default.
		 */
		execute_attr_map_slot(columns, stored, copy->row);
		leaf = table_open(placer_leaf(copy->placer, source, copy->row), NoLock);
		table_tuple_insert(leaf, copy->row, command,
						   TABLE_INSERT_SKIP_FSM | TABLE_INSERT_NO_LOGICAL, NULL);
		table_close(leaf, NoLock);
		ExecClearTuple(copy->row);

		progress_rows("copying", source, ++rows);
		if (copy->writes_go_on && rows % ROWS_BETWEEN_CHECKS == 0)
		{
			job_count_rows(ROWS_BETWEEN_CHECKS);
			yield_to_ddl(copy->placer->rebuild, &copy->awaited_since);
		}
		MemoryContextSwitchTo(caller);
		MemoryContextReset(copy->per_row);
	}
	if (copy->writes_go_on)
		job_count_rows(rows % ROWS_BETWEEN_CHECKS);
	ExecDropSingleTupleTableSlot(stored);
	table_endscan(scan);
	table_close(source, NoLock);
}

/*
 * One snapshot serves all the sources, so that a row that changes leaves is copied once.
 */
void
copy_rows(const MovePlan *plan, const Rebuild *rebuild, bool writes_go_on)
{
	Relation first =
		table_open(partition_oid((NewPartition *) linitial(rebuild->partitions)), NoLock);
	Copy copy = {.placer = placer_create(plan, rebuild),
				 .writes_go_on = writes_go_on,
				 .snapshot = RegisterSnapshot(GetLatestSnapshot()),
				 .row =
					 MakeSingleTupleTableSlot(RelationGetDescr(first), &TTSOpsVirtual)};
	ListCell *cell;

	copy.per_row = AllocSetContextCreate(CurrentMemoryContext, "prefixroute row",
										 ALLOCSET_DEFAULT_SIZES);
	foreach(cell, rebuild->sources)
		copy_leaf(&copy, lfirst_oid(cell));
	MemoryContextDelete(copy.per_row);
	ExecDropSingleTupleTableSlot(copy.row);
	UnregisterSnapshot(copy.snapshot);
	table_close(first, NoLock);
}
