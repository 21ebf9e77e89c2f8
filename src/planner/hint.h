/*
 * hint.h
 *		How hint.c tells _hint_slot() to read its value.
 */
#ifndef PREFIXROUTE_HINT_H
#define PREFIXROUTE_HINT_H

#include "form.h"

/* The arguments of _hint_slot(), in order. */
typedef enum HintArgument
{
	HINT_ARG_SPEC,
	HINT_ARG_PROBE,
	HINT_ARG_POSITION,
	HINT_ARG_COUNT,
	HINT_ARG_VALUE,
	HINT_ARG_UPPER
} HintArgument;

static inline int32
hint_pack_spec(const FormSpec *spec)
{
	return (int32) spec->form << 2 | spec->of_kin << 1 | spec->is_array;
}

static inline FormSpec
hint_unpack_spec(int32 packed, Oid collation)
{
	return (FormSpec){(Form) (packed >> 2), (packed & 2) != 0, (packed & 1) != 0,
					  collation};
}

#endif
