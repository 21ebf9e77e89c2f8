/*
 * prefix_stats.h
 *		Statistics for the prefix, in the form that core's estimators read.
 */
#ifndef PREFIXROUTE_PREFIX_STATS_H
#define PREFIXROUTE_PREFIX_STATS_H

#include "planner.h"

#pragma GCC visibility push(hidden)

/* prefix_stats.c */
extern HeapTuple form_statistics(double distinct, double nulls, int count, Datum *values,
								 Datum *shares);
extern HeapTuple leaf_statistics(const KeyInfo *keyinfo, RelOptInfo *leaf);
extern double histogram_share(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix);
extern double unknown_prefix_share(const KeyInfo *keyinfo, RelOptInfo *leaf);
extern bool histogram_has(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix);
extern double unresolved_share(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix);

/* prefix_count.c */
extern void count_if_small(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix);
extern double prefix_share(const KeyInfo *keyinfo, RelOptInfo *leaf, Slice prefix);

/* estimate_rows.c */
extern HeapTuple statistics_for_constant(const KeyInfo *keyinfo, RelOptInfo *leaf,
										 bool of_key);

#pragma GCC visibility pop

#endif
