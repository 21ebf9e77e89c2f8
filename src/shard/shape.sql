-- What a leaf takes along to another server.
--
-- Unlike a move on one server, this must pass definitions as text.  Both ends read and write it
-- as a dump does, with every name qualified.

-- Two indexes with one "definition" serve the same purpose.  "name" is that of the table's index
-- that one belongs to, and "ending" is what follows the leaf's name in its own.  A table's invalid
-- index counts too: ATTACH PARTITION would build it, under the swap's locks.
CREATE FUNCTION prefixroute._index_shapes(tbl regclass) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET DateStyle = ISO
    SET IntervalStyle = postgres SET extra_float_digits = 3 SET standard_conforming_strings = on
    SET TimeZone = 'UTC'
    RETURN (
        SELECT coalesce(jsonb_agg(jsonb_strip_nulls(jsonb_build_object(
                   'name', above.relname,
                   'ending', CASE WHEN strpos(c.relname, '_pr$') > 0
                                      THEN substr(c.relname, strpos(c.relname, '_pr$'))
                                  WHEN above.oid IS NULL AND starts_with(c.relname, t.relname)
                                       AND t.relispartition
                                      THEN substr(c.relname, length(t.relname) + 1)
                                  ELSE '_' || coalesce(above.relname, c.relname) END,
                   'constraint', pg_get_constraintdef(k.oid),
                   'definition', jsonb_build_object(
                       'is_unique', i.indisunique, 'is_immediate', i.indimmediate,
                       'using', substr(pg_get_indexdef(c.oid), 1 + length(format(
                           'CREATE %sINDEX %I ON %s%s ', CASE WHEN i.indisunique THEN 'UNIQUE ' END,
                           c.relname, CASE c.relkind WHEN 'I' THEN 'ONLY ' END, tbl))))))
                   ORDER BY c.oid), '[]')
          FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_class t ON t.oid = tbl
          LEFT JOIN pg_inherits h ON h.inhrelid = c.oid
          LEFT JOIN pg_class above ON above.oid = h.inhparent
          LEFT JOIN pg_constraint k
                 ON k.conrelid = tbl AND k.conindid = c.oid AND k.contype IN ('p', 'u', 'x')
         WHERE i.indrelid = tbl AND (i.indisvalid OR c.relkind = 'I'));

CREATE FUNCTION prefixroute._index_ddl(tbl regclass, name text, shape jsonb) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN CASE WHEN shape ? 'constraint'
                THEN format('ALTER TABLE %s ADD CONSTRAINT %I %s', tbl, name, shape->>'constraint')
                ELSE format('CREATE %sINDEX %I ON %s %s',
                            CASE shape->'definition'->>'is_unique' WHEN 'true' THEN 'UNIQUE ' END,
                            name, tbl, shape->'definition'->>'using') END;

-- Those of the indexes that the table has no like of.
CREATE FUNCTION prefixroute._lacking_indexes(tbl regclass, indexes jsonb) RETURNS SETOF jsonb
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    SELECT wanted FROM prefixroute._index_shapes(tbl) own, jsonb_array_elements(indexes) wanted
     WHERE NOT own @> jsonb_build_array(jsonb_build_object('definition', wanted->'definition'));
END;

CREATE FUNCTION prefixroute._parent_of(leaf regclass) RETURNS regclass
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT i.inhparent::regclass FROM pg_inherits i WHERE i.inhrelid = leaf);

CREATE FUNCTION prefixroute._key_action(code "char") RETURNS text
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
    RETURN CASE code WHEN 'a' THEN 'NO ACTION' WHEN 'r' THEN 'RESTRICT' WHEN 'c' THEN 'CASCADE'
                     WHEN 'n' THEN 'SET NULL' ELSE 'SET DEFAULT' END;

-- The foreign keys declared on a table or on a leaf.  One that leads to a leaf is given as leading
-- to that leaf's table.  "definition" is a format that takes the table to refer to.
CREATE FUNCTION prefixroute._key_shapes(tbl regclass)
    RETURNS TABLE (name name, referenced text, definition text)
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
BEGIN ATOMIC
    SELECT k.conname, coalesce(prefixroute._parent_of(k.confrelid), k.confrelid::regclass)::text,
           format('FOREIGN KEY (%s) REFERENCES %%s (%s) MATCH %s ON UPDATE %s ON DELETE %s%s%s%s',
                  replace(prefixroute._column_list(tbl, k.conkey), '%', '%%'),
                  replace(prefixroute._column_list(k.confrelid, k.confkey), '%', '%%'),
                  CASE k.confmatchtype WHEN 'f' THEN 'FULL' ELSE 'SIMPLE' END,
                  prefixroute._key_action(k.confupdtype), prefixroute._key_action(k.confdeltype),
                  ' (' || replace(prefixroute._column_list(tbl, k.confdelsetcols), '%', '%%')
                       || ')',
                  CASE WHEN k.condeferrable THEN ' DEFERRABLE' END,
                  CASE WHEN k.condeferred THEN ' INITIALLY DEFERRED' END)
      FROM pg_constraint k WHERE k.conrelid = tbl AND k.contype = 'f' AND k.conparentid = 0
     ORDER BY k.conname;
END;

-- A table's CHECK constraints and triggers, of which a shard may have some of its own.
CREATE FUNCTION prefixroute._table_objects(tbl regclass) RETURNS TABLE (label text, ddl text)
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
    SET extra_float_digits = 3 SET standard_conforming_strings = on
BEGIN ATOMIC
    SELECT format('constraint %I', k.conname),
           format('ALTER TABLE %s ADD CONSTRAINT %I %s', tbl, k.conname,
                  pg_get_constraintdef(k.oid))
      FROM pg_constraint k
     WHERE k.conrelid = tbl AND k.contype = 'c' AND k.conname <> 'prefixroute_shard'
    UNION ALL
    SELECT format('trigger %I', t.tgname),
           pg_get_triggerdef(t.oid) || format('; ALTER TABLE %s %s TRIGGER %I', tbl,
               CASE t.tgenabled WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA'
                                WHEN 'A' THEN 'ENABLE ALWAYS' ELSE 'ENABLE' END, t.tgname)
      FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid
     WHERE t.tgrelid = tbl AND NOT t.tgisinternal AND f.pronamespace <> 'prefixroute'::regnamespace
     ORDER BY 1;
END;

-- The privileges on a table and its columns, as _grant_to_roles() takes them.
CREATE FUNCTION prefixroute._grant_shapes(tbl regclass) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN to_jsonb(ARRAY(
        SELECT jsonb_strip_nulls(jsonb_build_object(
                   'role', coalesce(r.rolname, 'public'), 'privilege', a.privilege_type,
                   'column_name', l.column_name, 'is_grantable', nullif(a.is_grantable, false)))
          FROM (SELECT NULL::name, coalesce(c.relacl, acldefault('r', c.relowner))
                  FROM pg_class c WHERE c.oid = tbl
                UNION ALL
                SELECT a.attname, a.attacl FROM pg_attribute a
                 WHERE a.attrelid = tbl AND NOT a.attisdropped) l (column_name, acl),
               aclexplode(nullif(l.acl, '{}')) a LEFT JOIN pg_roles r ON r.oid = a.grantee
         WHERE r.rolsuper IS NOT TRUE ORDER BY 1));

-- The coordinator's triggers and grants stay there, and go on applying to what passes through it.
CREATE FUNCTION prefixroute._leaf_shape(leaf regclass) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
    RETURN (
        SELECT jsonb_build_object(
            'indexes', prefixroute._index_shapes(leaf),
            'keys', ARRAY(SELECT to_jsonb(k) FROM unnest(ARRAY[tbl, leaf]) t,
                                                  prefixroute._key_shapes(t) k ORDER BY k.name),
            'options', concat_ws(', ', prefixroute._option_list(c.reloptions),
                                 prefixroute._option_list(toast.reloptions, 'toast.')),
            'objects', ARRAY(SELECT to_jsonb(o) FROM prefixroute._table_objects(tbl) o WHERE is_shard),
            'grants', CASE WHEN is_shard THEN prefixroute._grant_shapes(leaf) ELSE '[]' END,
            'table_grants', CASE WHEN is_shard THEN prefixroute._grant_shapes(tbl) ELSE '[]' END)
          FROM pg_class c LEFT JOIN pg_class toast ON toast.oid = c.reltoastrelid,
               prefixroute._parent_of(leaf) tbl, prefixroute._is_shard(tbl) is_shard
         WHERE c.oid = leaf);
