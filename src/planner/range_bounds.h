/*
 * range_bounds.h
 *		The bounds of the index range that holds the keys with a given head.
 */
#ifndef PREFIXROUTE_RANGE_BOUNDS_H
#define PREFIXROUTE_RANGE_BOUNDS_H

#include "rule/formula.h"

#pragma GCC visibility push(hidden)

/* Each index scan keeps its bounds.  A head cut to this only gives a wider range. */
#define MAX_BOUND_BYTES 1024

extern Slice range_end(Slice head);

#pragma GCC visibility pop

#endif
