/*
 * skip_hooks.c
 *		For test_binding.py: an extension that starts plans without the hooks before it.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "fmgr.h"

PG_MODULE_MAGIC;

PGDLLEXPORT void _PG_init(void); /* NOLINT(bugprone-reserved-identifier) */

void
_PG_init(void)
{
	ExecutorStart_hook = standard_ExecutorStart;
}
