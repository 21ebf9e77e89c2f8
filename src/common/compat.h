/*
 * compat.h
 *		Every difference between PostgreSQL 15, 16, 17 and 18 that we meet.
 */
#ifndef PREFIXROUTE_COMPAT_H
#define PREFIXROUTE_COMPAT_H

#if PG_VERSION_NUM < 150000 || PG_VERSION_NUM >= 190000
#error "prefixroute supports PostgreSQL 15 to 18"
#endif

#include "catalog/pg_class.h"
#include "catalog/pg_proc.h"
#include "optimizer/prep.h"
#include "optimizer/restrictinfo.h"
#include "utils/acl.h"
#include "utils/pg_locale.h"
#include "utils/regproc.h"
#include "utils/rel.h"

#if PG_VERSION_NUM >= 160000
#include "varatt.h"

#define parse_qualified_name(string) stringToQualifiedNameList(string, NULL)
#define validates_constraint(type) ((type) == AT_ValidateConstraint)
#define entry_is_read_as(entry, user) true
#define set_entry_user(entry, user) ((void) 0)
#define scan_user(scan, entry) ((scan)->checkAsUser)
#define write_user(target, estate) ExecGetResultRelCheckAsUser(target, estate)
#define set_scan_user(scan, user)                                                        \
	((scan)->checkAsUser = (user), (scan)->fs_base_relids = (scan)->fs_relids)
#define table_ownercheck(table, role) object_ownercheck(RelationRelationId, table, role)
#define map_descriptors(from, to) build_attrmap_by_name(from, to, false)
#define map_descriptors_if_needed(from, to) build_attrmap_by_name_if_req(from, to, false)
#define set_new_storage(table)                                                           \
	RelationSetNewRelfilenumber(table, (table)->rd_rel->relpersistence)
#define is_named_in_query(entry) ((entry)->perminfoindex != 0)
#define copy_permission_infos(to, from)                                                  \
	((to)->rteperminfos = copyObject((from)->rteperminfos))
#define define_index(table, statement)                                                   \
	DefineIndex(table, statement, InvalidOid, InvalidOid, InvalidOid, -1, false, false,  \
				true, false, true)
#define storage_of(relation) ((relation)->rd_locator)
#define storage_skips_wal(storage) RelFileLocatorSkippingWAL(storage)
#define assume_new_storage(relation) RelationAssumeNewRelfilelocator(relation)
#define has_new_storage(relation)                                                        \
	((relation)->rd_firstRelfilelocatorSubid != InvalidSubTransactionId)
typedef RelFileLocator Storage;
#define root_to_leaf_map(leaf, estate) ExecGetRootToChildMap(leaf, estate)
#define insert_index_tuples(leaf, row, estate)                                           \
	ExecInsertIndexTuples(leaf, row, estate, false, false, NULL, NIL, false)
#define jointree_relids(node) get_relids_in_jointree(node, true, false)
#define function_aclcheck(function, role, mode)                                          \
	object_aclcheck(ProcedureRelationId, function, role, mode)
#define make_clause_info(root, clause, security_level)                                   \
	make_restrictinfo(root, clause, true, false, false, false, security_level, NULL,     \
					  NULL, NULL)

/* A clause that is implied by another, and may be applied wherever that one may. */
#define make_derived_info(root, clause, source)                                          \
	make_restrictinfo(root, clause, (source)->is_pushed_down, (source)->has_clone,       \
					  (source)->is_clone, false, (source)->security_level,               \
					  (source)->required_relids, (source)->incompatible_relids,          \
					  (source)->outer_relids)
#else
#define parse_qualified_name(string) stringToQualifiedNameList(string)
#define validates_constraint(type)                                                       \
	((type) == AT_ValidateConstraint || (type) == AT_ValidateConstraintRecurse)
#define entry_is_read_as(entry, user) ((entry)->checkAsUser == (user))
#define set_entry_user(entry, user) ((entry)->checkAsUser = (user))
#define set_scan_user(scan, user) ((void) 0)
#define scan_user(scan, entry) ((entry)->checkAsUser)
#define write_user(target, estate)                                                       \
	(exec_rt_fetch((target)->ri_RangeTableIndex, estate)->checkAsUser)
#define table_ownercheck(table, role) pg_class_ownercheck(table, role)
#define map_descriptors(from, to) build_attrmap_by_name(from, to)
#define map_descriptors_if_needed(from, to) build_attrmap_by_name_if_req(from, to)
#define set_new_storage(table)                                                           \
	RelationSetNewRelfilenode(table, (table)->rd_rel->relpersistence)
#define is_named_in_query(entry) ((entry)->requiredPerms != 0)
#define copy_permission_infos(to, from) ((void) 0)
#define define_index(table, statement)                                                   \
	DefineIndex(table, statement, InvalidOid, InvalidOid, InvalidOid, false, false,      \
				true, false, true)
#define storage_of(relation) ((relation)->rd_node)
#define storage_skips_wal(storage) RelFileNodeSkippingWAL(storage)
#define assume_new_storage(relation) RelationAssumeNewRelfilenode(relation)
#define has_new_storage(relation)                                                        \
	((relation)->rd_firstRelfilenodeSubid != InvalidSubTransactionId)
typedef RelFileNode Storage;
#define root_to_leaf_map(leaf, estate) ((leaf)->ri_RootToPartitionMap)
#define insert_index_tuples(leaf, row, estate)                                           \
	ExecInsertIndexTuples(leaf, row, estate, false, false, NULL, NIL)
#define jointree_relids(node) get_relids_in_jointree(node, false)
#define function_aclcheck(function, role, mode) pg_proc_aclcheck(function, role, mode)
#define make_clause_info(root, clause, security_level)                                   \
	make_restrictinfo(root, clause, true, false, false, security_level, NULL, NULL, NULL)
#define make_derived_info(root, clause, source)                                          \
	make_restrictinfo(root, clause, (source)->is_pushed_down,                            \
					  (source)->outerjoin_delayed, false, (source)->security_level,      \
					  (source)->required_relids, (source)->outer_relids,                 \
					  (source)->nullable_relids)
#endif

#if PG_VERSION_NUM >= 160000
#define lacks_params(flags) (((flags) &EXEC_FLAG_EXPLAIN_GENERIC) != 0)
#else
#define lacks_params(flags) false
#endif

#if PG_VERSION_NUM >= 170000
#define add_subplan_path(glob) ((glob)->subpaths = lappend((glob)->subpaths, NULL))
#define rewrites_column(type) ((type) == AT_AlterColumnType || (type) == AT_SetExpression)
#else
#define add_subplan_path(glob) ((void) 0)
#define rewrites_column(type) ((type) == AT_AlterColumnType)
#endif

#if PG_VERSION_NUM >= 160000
#define enable_trigger_always(table, name)                                               \
	EnableDisableTrigger(table, name, InvalidOid, TRIGGER_FIRES_ALWAYS, false, true,     \
						 ShareRowExclusiveLock)
#else
#define enable_trigger_always(table, name)                                               \
	EnableDisableTrigger(table, name, TRIGGER_FIRES_ALWAYS, false, ShareRowExclusiveLock)
#endif

#if PG_VERSION_NUM >= 180000
#define run_to_completion(query) ExecutorRun(query, ForwardScanDirection, 0)
#define column_is_virtual(column) ((column)->attgenerated == ATTRIBUTE_GENERATED_VIRTUAL)
#define begin_index_scan(table, index, snapshot, keys)                                   \
	index_beginscan(table, index, snapshot, NULL, keys, 0)
#define set_enforced(constraint, enforced) ((constraint)->is_enforced = (enforced))
#define expand_virtual_columns(node, table)                                              \
	expand_generated_columns_in_expr(node, table, 1)
#define primary_key_of(table) RelationGetPrimaryKeyIndex(table, false)
#define ungrouped(query, node) flatten_group_exprs(NULL, query, node)
#define SINCE_18(argument) argument,
#define BEFORE_18(argument)
#define collation_sorts_bytewise(oid) (pg_newlocale_from_collation(oid)->collate_is_c)
#define may_prune_result_rels(statement) ((statement)->partPruneInfos != NIL)
#define set_unprunable(statement, relids)                                                \
	((statement)->unprunableRelids = bms_union((statement)->unprunableRelids, relids))
#define check_is_enforced(check) ((check)->ccenforced)
#define column_is_not_null(columns, attnum)                                              \
	(TupleDescCompactAttr(columns, (attnum) -1)->attnullability == ATTNULLABLE_VALID)
#else
#define begin_index_scan(table, index, snapshot, keys)                                   \
	index_beginscan(table, index, snapshot, keys, 0)
#define collation_sorts_bytewise(oid) lc_collate_is_c(oid)
#define may_prune_result_rels(statement) false
#define set_unprunable(statement, relids) ((void) 0)
#define check_is_enforced(check) true
#define run_to_completion(query) ExecutorRun(query, ForwardScanDirection, 0, true)
#define column_is_virtual(column) false
#define set_enforced(constraint, enforced) ((void) 0)
#define expand_virtual_columns(node, table) (node)
#define primary_key_of(table) RelationGetPrimaryKeyIndex(table)
#define ungrouped(query, node) (node)
#define SINCE_18(argument)
#define BEFORE_18(argument) , argument /* NOLINT(bugprone-macro-parentheses) */
#define column_is_not_null(columns, attnum)                                              \
	(TupleDescAttr(columns, (attnum) -1)->attnotnull)
#endif

#if PG_VERSION_NUM >= 180000
#define returns_old_row(projection) ((projection)->pi_state.flags & EEO_FLAG_HAS_OLD)
#define before_foreign_update(estate, epq, leaf, old, new)                               \
	ExecBRUpdateTriggers(estate, epq, leaf, NULL, old, new, NULL, NULL, false)
#else
#define returns_old_row(projection) false
#if PG_VERSION_NUM >= 160000
#define before_foreign_update(estate, epq, leaf, old, new)                               \
	ExecBRUpdateTriggers(estate, epq, leaf, NULL, old, new, NULL, NULL)
#else
#define before_foreign_update(estate, epq, leaf, old, new)                               \
	ExecBRUpdateTriggers(estate, epq, leaf, NULL, old, new, NULL)
#endif
#endif

/* For each column of "to", the number of its namesake in "from". */
#define map_columns(from, to)                                                            \
	map_descriptors(RelationGetDescr(from), RelationGetDescr(to))

#endif
