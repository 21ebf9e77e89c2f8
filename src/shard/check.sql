-- Comparing a sharded table's shards with its coordinator, and with each other.

-- An index's definition after its table's name.  Shards run this too, so it is text.
CREATE FUNCTION prefixroute._index_body_sql() RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN $sql$
        concat(CASE WHEN i.indisunique THEN 'UNIQUE ' END,
               substr(pg_get_indexdef(i.indexrelid),
                      strpos(pg_get_indexdef(i.indexrelid), i.indrelid::regclass || ' USING ')
                      + length(i.indrelid::regclass::text) + 1))
    $sql$;

-- A query that any server can run, with no help from the extension.  It gives an array of:
--   "declared"  an index, by its name, or a foreign key of the table
--   "built"     an index that every local partition has
--   "check"     a CHECK constraint
CREATE FUNCTION prefixroute._objects_query(tbl regclass) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
    RETURN format($sql$
        WITH leaves AS (SELECT t.relid FROM pg_partition_tree(to_regclass(%1$L)) t
                          JOIN pg_class c ON c.oid = t.relid AND c.relkind = 'r')
        SELECT coalesce(jsonb_agg(o), '[]') FROM (
            SELECT 'declared', 'index', c.relname::text, %2$s, NULL
              FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
             WHERE i.indrelid = to_regclass(%1$L) AND NOT i.indisprimary
            UNION ALL
            SELECT 'built', 'index', NULL, %2$s, NULL
              FROM pg_index i JOIN leaves l ON l.relid = i.indrelid WHERE i.indisvalid
             GROUP BY 4 HAVING count(DISTINCT l.relid) = (SELECT count(*) FROM leaves)
            UNION ALL
            SELECT CASE k.contype WHEN 'c' THEN 'check' ELSE 'declared' END, 'constraint',
                   k.conname::text,
                   CASE k.contype WHEN 'c' THEN pg_get_expr(k.conbin, k.conrelid)
                                  ELSE pg_get_constraintdef(k.oid) END,
                   (SELECT a.attname::text FROM pg_attribute a
                     WHERE a.attrelid = k.conrelid AND k.conkey = ARRAY[a.attnum])
              FROM pg_constraint k
             WHERE k.conrelid = to_regclass(%1$L) AND k.contype IN ('c', 'f') AND k.conparentid = 0
        ) o (state, kind, name, definition, only_column)
        $sql$, tbl, prefixroute._index_body_sql());

-- The answer to that query, from a server or, for NULL, from here.
CREATE FUNCTION prefixroute._objects_on(tbl regclass, server text) RETURNS jsonb
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
    SET DateStyle = ISO SET IntervalStyle = postgres SET standard_conforming_strings = on
    SET TimeZone = 'UTC'
AS $$
DECLARE
    objects jsonb;
BEGIN
    IF server IS NOT NULL THEN
        RETURN prefixroute._ask(
            server, 'SET TimeZone = ''UTC''; ' || prefixroute._objects_query(tbl))::jsonb;
    END IF;
    EXECUTE prefixroute._objects_query(tbl) INTO objects;
    RETURN objects;
END
$$;

CREATE FUNCTION prefixroute._objects(objects jsonb)
    RETURNS TABLE (state text, kind text, name text, definition text, only_column text)
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT * FROM jsonb_to_recordset(objects)
                  o (state text, kind text, name text, definition text, only_column text);
END;

-- What a shard lacks of the indexes and foreign keys that any server of the table declares.
-- The coordinator knows a foreign key only by the CHECK that add_foreign_key() puts beside it.
CREATE FUNCTION prefixroute._missing_objects(tbl regclass, server text, here jsonb, shards jsonb)
    RETURNS SETOF text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    WITH own AS (SELECT * FROM prefixroute._objects(shards->server)),
         wanted AS (
            SELECT o.kind, o.definition, min(o.name) AS name, min(o.only_column) AS only_column
              FROM (SELECT here UNION ALL SELECT s.value FROM jsonb_each(shards) s) a (objects),
                   prefixroute._objects(a.objects) o
             WHERE o.state = 'declared' GROUP BY 1, 2)
    SELECT format('On server %I, %s %I is missing: %s.', server, w.kind, w.name, w.definition)
      FROM wanted w
     WHERE NOT EXISTS (
        SELECT FROM own o WHERE o.definition = w.definition
           AND o.state = CASE w.kind WHEN 'index' THEN 'built' ELSE 'declared' END)
    UNION ALL
    SELECT format('On server %I, the foreign key on column %I is missing.', server, a.attname)
      FROM pg_attribute a JOIN prefixroute._objects(here) h
        ON h.state = 'check' AND h.name = (a.attname || '_same_prefix')::name
     WHERE a.attrelid = tbl AND NOT EXISTS (SELECT FROM wanted w WHERE w.only_column = a.attname)
    UNION ALL
    SELECT format('On server %I, constraint %I checks %s, but should check %s.',
                  server, h.name, o.definition, h.definition)
      FROM prefixroute._objects(here) h JOIN own o USING (state, name)
     WHERE state = 'check' AND o.definition <> h.definition
     ORDER BY 1;
END;

-- The foreign keys that a table or its partitions have on a shard, and what they refer to.
CREATE FUNCTION prefixroute._shard_actions(tbl regclass, server text)
    RETURNS TABLE (name text, on_delete text, on_update text, parent text, columns name[])
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT * FROM jsonb_to_recordset(prefixroute._ask(server, format($sql$
        SELECT jsonb_agg(a) FROM (
            SELECT k.conname, k.confdeltype, k.confupdtype,
                   coalesce(pg_partition_root(k.confrelid), k.confrelid)::text,
                   ARRAY(SELECT attname FROM pg_attribute
                          WHERE attrelid = k.confrelid AND attnum = ANY (k.confkey))
              FROM pg_constraint k
             WHERE k.contype = 'f' AND k.conparentid = 0
               AND pg_partition_root(k.conrelid) = to_regclass(%L)
        ) a (name, on_delete, on_update, parent, columns)
        $sql$, tbl))::jsonb) a (name text, on_delete text, on_update text, parent text,
                                columns name[]);
END;

-- What the coordinator would miss of those keys' actions.  cascade.c expects an ON UPDATE action
-- only for the columns of a table's unique indexes.
CREATE FUNCTION prefixroute._unseen_actions(tbl regclass, server text) RETURNS SETOF text
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
BEGIN ATOMIC
    WITH actions AS (SELECT * FROM prefixroute._shard_actions(tbl, server))
    SELECT m.problem
      FROM actions a, prefixroute._missed_actions(tbl, a.name, a.on_delete, a.on_update) m
    UNION
    SELECT format('On server %I, foreign key %I acts on updates of %s.%I, which is in no unique '
                  'index of the coordinator.', server, a.name, a.parent, c.attname)
      FROM actions a
      JOIN pg_attribute c ON c.attrelid = to_regclass(a.parent) AND c.attname = ANY (a.columns)
     WHERE a.on_update IN ('c', 'n', 'd')
       AND (SELECT bool_or(c.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])) IS FALSE FROM pg_index i
             WHERE i.indrelid = c.attrelid AND i.indisunique)
     ORDER BY 1;
END;

CREATE FUNCTION prefixroute.check_shards(tbl regclass) RETURNS TABLE (server text, problem text)
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    servers constant text[] := prefixroute._shards_of(tbl);
    here constant jsonb := prefixroute._objects_on(tbl, NULL);
    shards jsonb := '{}'::jsonb;
    problems text[];
    shard record;
    detail text;
BEGIN
    FOREACH server IN ARRAY servers LOOP
        BEGIN
            problems := (prefixroute._survey_server(server, tbl)).problems;
            IF cardinality(problems) = 0 THEN
                shard := prefixroute._survey_shard(tbl, server);
                IF shard.has_table THEN
                    problems := shard.problems;
                    shards := shards
                              || jsonb_build_object(server, prefixroute._objects_on(tbl, server));
                ELSE
                    problems := ARRAY[format('On server %I, table %s is missing.', server, tbl)];
                END IF;
            END IF;
        EXCEPTION WHEN connection_exception THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
            problems := ARRAY[format('Server %I cannot be reached: %s',
                                     server, split_part(detail, E'\n', 1))];
        END;
        RETURN QUERY SELECT server, unnest(problems);
    END LOOP;
    RETURN QUERY SELECT s.name, prefixroute._missing_objects(tbl, s.name, here, shards)
                   FROM unnest(servers) s (name) WHERE shards ? s.name;
    RETURN QUERY SELECT s.name, prefixroute._unseen_actions(tbl, s.name)
                   FROM unnest(servers) s (name) WHERE shards ? s.name;
    RETURN QUERY SELECT NULL::text,
                        format('Table %s is a partition, and shards do not check its bounds.', tbl)
                   FROM pg_class c WHERE c.oid = tbl AND c.relispartition;
END
$$;
COMMENT ON FUNCTION prefixroute.check_shards IS
    'how a table''s shards differ from what its coordinator expects';
