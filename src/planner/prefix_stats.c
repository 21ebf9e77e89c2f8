/*
 * prefix_stats.c
 *		Derives statistics for the prefix from those that ANALYZE keeps for the key.
 *
 * A histogram's bounds are an even sample of a leaf's keys, under any collation.
 * The share of them that has a prefix is that prefix's share of the rows.  Only the
 * first and the last are there in any case, however few rows their prefixes have.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_statistic.h"
#include "catalog/pg_type.h"
#include "utils/array.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/selfuncs.h"
#include "utils/syscache.h"

#include "prefix_stats.h"

/* The share of one bucket that is allowed for a prefix that no bound has. */
#define UNSEEN_SHARE 0.25

typedef struct Tally
{
	Slice prefix;
	double share;
	int bounds; /* how many of the histogram's have it */
} Tally;

/* What is known of one leaf's prefixes. */
typedef struct Summary
{
	HeapTuple statistics; /* NULL before ANALYZE */
	Tally *tallies;		  /* in the order of compare_prefixes() */
	int count;
	double bucket_share;
	double unseen_share; /* of any other prefix */
} Summary;

typedef struct CacheKey
{
	Oid leaf;
	int attnum;
	const Rule *rule; /* which stays at one address */
} CacheKey;

typedef struct CacheEntry
{
	CacheKey key;
	Summary summary;
} CacheEntry;

static MemoryContext cache_context;
static HTAB *cache; /* NULL when it is to be made anew */

static void
statistics_changed(Datum arg, int cache_id, uint32 hash)
{
	cache = NULL;
}

/* A catalog's columns never change, and opening it each time would take a lock. */
static TupleDesc
statistics_descriptor(void)
{
	static TupleDesc descriptor;

	if (descriptor == NULL)
	{
		Relation catalog = table_open(StatisticRelationId, AccessShareLock);
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		descriptor = CreateTupleDescCopy(RelationGetDescr(catalog));
		MemoryContextSwitchTo(caller);
		table_close(catalog, AccessShareLock);
	}
	return descriptor;
}

/* A row of pg_statistic, with a list of the most common values if "count" is not 0. */
HeapTuple
form_statistics(double distinct, double nulls, int count, Datum *values, Datum *shares)
{
	Datum columns[Natts_pg_statistic] = {0};
	bool isnull[Natts_pg_statistic] = {0};

	for (int i = Anum_pg_statistic_stanumbers1 - 1; i < Natts_pg_statistic; i++)
		isnull[i] = true;
	columns[Anum_pg_statistic_stanullfrac - 1] = Float4GetDatum((float4) nulls);
	columns[Anum_pg_statistic_stadistinct - 1] = Float4GetDatum((float4) distinct);
	if (count > 0)
	{
		columns[Anum_pg_statistic_stakind1 - 1] = Int16GetDatum(STATISTIC_KIND_MCV);
		columns[Anum_pg_statistic_staop1 - 1] = ObjectIdGetDatum(TextEqualOperator);
		columns[Anum_pg_statistic_stacoll1 - 1] = ObjectIdGetDatum(C_COLLATION_OID);
		columns[Anum_pg_statistic_stanumbers1 - 1] = PointerGetDatum(construct_array(
			shares, count, FLOAT4OID, sizeof(float4), true, TYPALIGN_INT));
		columns[Anum_pg_statistic_stavalues1 - 1] = PointerGetDatum(
			construct_array(values, count, TEXTOID, -1, false, TYPALIGN_INT));
		isnull[Anum_pg_statistic_stanumbers1 - 1] = false;
		isnull[Anum_pg_statistic_stavalues1 - 1] = false;
	}
	return heap_form_tuple(statistics_descriptor(), columns, isnull);
}

static int
compare_prefixes(const void *a, const void *b)
{
	Slice left = ((const Tally *) a)->prefix;
	Slice right = ((const Tally *) b)->prefix;

	if (left.len != right.len)
		return left.len < right.len ? -1 : 1;
	return memcmp(left.data, right.data, left.len);
}

static int
commonest_first(const void *a, const void *b)
{
	double left = ((const Tally *) a)->share;
	double right = ((const Tally *) b)->share;

	return (left < right) - (left > right);
}

static Tally
tally_of(const Rule *rule, Datum key, double share, int bounds)
{
	return (Tally){route_prefix(rule, text_slice(DatumGetTextPP(key)), REFUSAL_IGNORED),
				   share, bounds};
}

/* Adds up the tallies of each prefix; returns how many are left. */
static int
merge_tallies(Tally *tallies, int count)
{
	int last = 0;

	qsort(tallies, count, sizeof(Tally), compare_prefixes);
	for (int i = 1; i < count; i++)
	{
		if (compare_prefixes(&tallies[last], &tallies[i]) != 0)
			tallies[++last] = tallies[i];
		else
		{
			tallies[last].share += tallies[i].share;
			tallies[last].bounds += tallies[i].bounds;
		}
	}
	return last + 1;
}

/*
 * A prefix that only one bound has may stand for several that fit in one bucket.
 * The sample cannot tell how many.  If prefixes with two bounds are about as
 * common, it is one; otherwise we guess, and more the larger a bucket is.
 */
static double
prefixes_per_bucket(int seen_once, int seen_twice, double bucket_rows)
{
	return pow(Max(bucket_rows, 1),
			   0.25 * seen_once / (seen_once + 4.0 * seen_twice + 1));
}

static HeapTuple
as_statistics(const Summary *summary, double distinct, double nulls)
{
	Tally *tallies = copy_of(summary->tallies, summary->count * sizeof(Tally));
	Datum *values = palloc(summary->count * sizeof(Datum));
	Datum *shares = palloc(summary->count * sizeof(Datum));

	qsort(tallies, summary->count, sizeof(Tally), commonest_first);
	for (int i = 0; i < summary->count; i++)
	{
		values[i] = PointerGetDatum(slice_text(tallies[i].prefix));
		shares[i] = Float4GetDatum((float4) tallies[i].share);
	}
	return form_statistics(distinct, nulls, summary->count, values, shares);
}

static Summary
summarize(Tally *tallies, int count, double nulls, double bucket_share, double tuples)
{
	Summary summary = {.tallies = tallies, .count = count, .bucket_share = bucket_share};
	double rest = 1 - nulls;
	double least = 1;
	int seen_once = 0;
	int seen_twice = 0;
	double crowd;
	double unseen;

	for (int i = 0; i < count; i++)
	{
		seen_once += tallies[i].bounds == 1;
		seen_twice += tallies[i].bounds == 2;
	}
	crowd = prefixes_per_bucket(seen_once, seen_twice, bucket_share * tuples);
	for (int i = 0; i < count; i++)
	{
		if (tallies[i].bounds == 1)
			tallies[i].share -= bucket_share * (1 - 1 / crowd);
		rest -= tallies[i].share;
		least = Min(least, tallies[i].share);
	}

	/* This is what core makes of the statistics for a value that is not listed. */
	unseen = seen_once * (crowd - 1);
	summary.unseen_share = Min(least, Max(rest, 0) / Max(unseen, 1));
	summary.statistics = as_statistics(&summary, count + unseen, nulls);
	return summary;
}

/* The first or the last bound has half a bucket, if its prefix reaches the next bound. */
static void
weigh_end(Tally *end, const Tally *next)
{
	bool is_small = compare_prefixes(end, next) != 0;

	end->share *= is_small ? UNSEEN_SHARE : 0.5;
	end->bounds = !is_small;
}

static Summary
derive(const Rule *rule, HeapTuple of_key, double tuples)
{
	double nulls = ((Form_pg_statistic) GETSTRUCT(of_key))->stanullfrac;
	double rest = 1 - nulls;
	AttStatsSlot common;
	AttStatsSlot histogram;
	Tally *tallies;
	double bucket_share;
	int count = 0;

	/* A slot that is missing comes back empty. */
	(void) get_attstatsslot(&common, of_key, STATISTIC_KIND_MCV, InvalidOid,
							ATTSTATSSLOT_VALUES | ATTSTATSSLOT_NUMBERS);
	(void) get_attstatsslot(&histogram, of_key, STATISTIC_KIND_HISTOGRAM, InvalidOid,
							ATTSTATSSLOT_VALUES);
	tallies = palloc((common.nvalues + histogram.nvalues) * sizeof(Tally));
	for (int i = 0; i < common.nvalues && i < common.nnumbers; i++)
	{
		tallies[count++] = tally_of(rule, common.values[i], common.numbers[i], 0);
		rest -= common.numbers[i];
	}
	bucket_share = Max(rest, 0) / (Max(histogram.nvalues, 2) - 1 + UNSEEN_SHARE);
	for (int i = 0; i < histogram.nvalues; i++)
		tallies[count++] = tally_of(rule, histogram.values[i], bucket_share, 1);
	if (count == 0)
		return (Summary){0};
	if (histogram.nvalues >= 2)
	{
		weigh_end(&tallies[count - histogram.nvalues],
				  &tallies[count - histogram.nvalues + 1]);
		weigh_end(&tallies[count - 1], &tallies[count - 2]);
	}
	return summarize(tallies, merge_tallies(tallies, count), nulls, bucket_share, tuples);
}

static Summary
copy_summary(Summary summary)
{
	summary.statistics = heap_copytuple(summary.statistics);
	summary.tallies = summary.count > 0
						  ? copy_of(summary.tallies, summary.count * sizeof(Tally))
						  : NULL;
	for (int i = 0; i < summary.count; i++)
	{
		Slice *prefix = &summary.tallies[i].prefix;

		prefix->data = copy_of(prefix->data, prefix->len);
	}
	return summary;
}

static Summary
read_summary(const CacheKey *key, double tuples)
{
	HeapTuple of_key =
		SearchSysCache3(STATRELATTINH, ObjectIdGetDatum(key->leaf),
						Int16GetDatum((int16) key->attnum), BoolGetDatum(false));
	Summary summary;

	if (of_key == NULL)
		return (Summary){0};
	summary = derive(key->rule, of_key, tuples);
	ReleaseSysCache(of_key);
	return summary;
}

static void
reset_cache(void)
{
	HASHCTL options = {.keysize = sizeof(CacheKey), .entrysize = sizeof(CacheEntry)};

	if (cache_context == NULL)
	{
		cache_context = AllocSetContextCreate(TopMemoryContext, "prefixroute statistics",
											  ALLOCSET_DEFAULT_SIZES);
		CacheRegisterSyscacheCallback(STATRELATTINH, statistics_changed, (Datum) 0);
	}
	MemoryContextReset(cache_context);
	options.hcxt = cache_context;
	cache = hash_create("prefixroute statistics", 16, &options,
						HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

/* The result is valid until the next look-up in a catalog. */
static Summary
leaf_summary(const KeyInfo *keyinfo, RelOptInfo *leaf)
{
	CacheKey key = {planner_rt_fetch(leaf->relid, keyinfo->root)->relid,
					keyinfo->key->varattno, keyinfo->rule};
	MemoryContext scratch;
	MemoryContext caller;
	CacheEntry *entry;
	Summary summary;

	if (cache == NULL)
		reset_cache();
	entry = hash_search(cache, &key, HASH_FIND, NULL);
	if (entry)
		return entry->summary;

	scratch = AllocSetContextCreate(CurrentMemoryContext, "prefixroute histogram",
									ALLOCSET_DEFAULT_SIZES);
	caller = MemoryContextSwitchTo(scratch);
	summary = read_summary(&key, leaf->tuples);

	/* Reading the catalog can have invalidated the cache. */
	MemoryContextSwitchTo(cache ? cache_context : caller);
	summary = copy_summary(summary);
	if (cache)
		*(CacheEntry *) hash_search(cache, &key, HASH_ENTER, NULL) =
			(CacheEntry){key, summary};
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return summary;
}

/* Returns a palloc'd row of pg_statistic for a leaf's prefixes; NULL before ANALYZE. */
HeapTuple
leaf_statistics(const KeyInfo *keyinfo, RelOptInfo *leaf)
{
	return heap_copytuple(leaf_summary(keyinfo, leaf).statistics);
}

static const Tally *
find_tally(const Summary *summary, Slice prefix)
{
	return bsearch(&(Tally){.prefix = prefix}, summary->tallies, summary->count,
				   sizeof(Tally), compare_prefixes);
}

/* The share of a leaf's rows that seem to have the prefix, or -1 before ANALYZE. */
double
histogram_share(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix)
{
	Summary summary = leaf_summary(keyinfo, leaf);
	const Tally *tally;

	if (summary.count == 0)
		return -1;
	tally = find_tally(&summary, prefix);
	return tally ? tally->share : summary.unseen_share;
}

/*
 * The share for one prefix that is not known yet, or -1 if core's guess for an unknown
 * range is no larger.  A generic plan is used only if it looks no dearer than the custom
 * ones, and the count of prefixes is rough, so this errs low: half the mean.
 */
double
unknown_prefix_share(const KeyInfo *keyinfo, RelOptInfo *leaf)
{
	HeapTuple statistics = leaf_summary(keyinfo, leaf).statistics;
	double share =
		statistics ? 0.5 / ((Form_pg_statistic) GETSTRUCT(statistics))->stadistinct : 1;

	return share < DEFAULT_RANGE_INEQ_SEL ? share : -1;
}

/* Did the sample find the prefix, other than as the first or the last of all? */
bool
histogram_has(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix)
{
	Summary summary = leaf_summary(keyinfo, leaf);
	const Tally *tally = summary.count > 0 ? find_tally(&summary, prefix) : NULL;

	return tally && (tally->bounds > 0 || tally->share > summary.bucket_share);
}

/* A bucket's share, if the prefix may have any part of one; otherwise 0. */
double
unresolved_share(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix)
{
	Summary summary = leaf_summary(keyinfo, leaf);
	const Tally *tally = summary.count > 0 ? find_tally(&summary, prefix) : NULL;

	return tally && tally->share > summary.bucket_share ? 0 : summary.bucket_share;
}
