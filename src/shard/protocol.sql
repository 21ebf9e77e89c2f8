-- A shard's side of the protocol: what a coordinator of any version may call on it.
--
-- Protocol 1 dates from version 1.0, so its names start with an underscore.  Unlike other such
-- names they must stay, with their arguments and results, down to the wording of the facts that
-- two servers compare.  A change needs new functions and a new number in shard_protocols().
-- Protocol 2 adds moves between servers: see part.sql.
--
--   here         _database_facts, _shard_facts, _ensure_schema,
--                _copy_state, _subscribe, _unsubscribe
--   src/table    _run_command, _run_on_partition
--   src/rule     _create_rule, and the columns schema, name and body of _rules
--   public       add_foreign_key, hash_remainder, prefix_by, refuse_write_to_copy

CREATE FUNCTION prefixroute.shard_protocols() RETURNS integer[]
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN ARRAY[1, 2];
COMMENT ON FUNCTION prefixroute.shard_protocols IS
    'the protocols by which a coordinator can use this database as a shard';

CREATE FUNCTION prefixroute._option(options text[], name text) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT o.option_value FROM pg_options_to_table(options) o WHERE o.option_name = name);

-- A table's name on the server that stores its rows.
CREATE FUNCTION prefixroute._stored_name(tbl regclass,
                                         OUT schema text, OUT name text, OUT qualified text)
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT s.schema, s.name, format('%I.%I', s.schema, s.name)
      FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
      LEFT JOIN pg_foreign_table f ON f.ftrelid = c.oid,
           LATERAL (
               SELECT coalesce(prefixroute._option(f.ftoptions, 'schema_name'), n.nspname::text),
                      coalesce(prefixroute._option(f.ftoptions, 'table_name'), c.relname::text)
           ) s (schema, name)
     WHERE c.oid = tbl;
END;

CREATE FUNCTION prefixroute._ensure_schema(name name) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    RETURN prefixroute._run(ARRAY(SELECT format('CREATE SCHEMA %I', name)
                                   WHERE NOT EXISTS (SELECT FROM pg_namespace n
                                                      WHERE n.nspname = name)));

-- A locale in words, from a row of pg_database or pg_collation, whose columns vary by version.
CREATE FUNCTION prefixroute._locale_text(catalog_row jsonb) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT string_agg(part || ' ' || regexp_replace(f.value, 'utf-?8', 'UTF-8', 'i'),
                              ', ' ORDER BY part DESC)
              FROM jsonb_each_text(catalog_row) f,
                   substring(f.key FROM '(provider|collate|ctype|locale|rules|deterministic)$') part
             WHERE part IS NOT NULL AND f.value IS NOT NULL);

-- What must agree between two servers that share a table, as {"subject": "value"}.  Both
-- run this, so it takes names.  "identity" is there to differ.
CREATE FUNCTION prefixroute._database_facts(collations text[]) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
    RETURN (SELECT jsonb_build_object(
                       'identity',
                       format('%s %s', extract(epoch FROM pg_postmaster_start_time()), d.oid),
                       'the encoding', pg_encoding_to_char(d.encoding),
                       'the default collation', prefixroute._locale_text(to_jsonb(d)))
              FROM pg_database d WHERE d.datname = current_database())
           || (SELECT coalesce(jsonb_object_agg('collation ' || name,
                                                prefixroute._locale_text(to_jsonb(c))), '{}')
                 FROM unnest(collations) name JOIN pg_collation c ON c.oid = to_regcollation(name));

-- 'NOT VALID' if the planner does not rely on a constraint, or else NULL.  A foreign partition
-- that is newer than the constraint has it as valid, though its rows were never read.
CREATE FUNCTION prefixroute._not_valid(tbl regclass, name name) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT CASE WHEN NOT bool_or(k.convalidated) THEN 'NOT VALID' END FROM pg_constraint k
             WHERE k.conname = name AND k.conrelid = ANY (tbl::oid || ARRAY(
                 SELECT f.ftrelid FROM pg_inherits i
                   JOIN pg_foreign_table f ON f.ftrelid = i.inhrelid
                  WHERE i.inhparent = tbl)));

CREATE FUNCTION prefixroute._column_facts(tbl regclass) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
    RETURN (SELECT coalesce(jsonb_object_agg('column ' || quote_ident(a.attname), concat_ws(' ',
                       format_type(a.atttypid, a.atttypmod),
                       'COLLATE ' || nullif(nullif(a.attcollation, 0),
                                            'default'::regcollation)::regcollation,
                       CASE WHEN a.attnotnull THEN 'NOT NULL' END,
                       CASE WHEN a.attgenerated <> '' THEN 'GENERATED' END,
                       (SELECT prefixroute._not_valid(tbl, k.conname) FROM pg_constraint k
                         WHERE k.conrelid = tbl AND k.contype = 'n'
                           AND k.conkey = ARRAY[a.attnum]))), '{}')
              FROM pg_attribute a WHERE a.attrelid = tbl AND a.attnum > 0 AND NOT a.attisdropped);

-- The facts of a table on a shard; or, on the coordinator, those that a server's should have.
CREATE FUNCTION prefixroute._shard_facts(tbl regclass, server text DEFAULT NULL) RETURNS jsonb
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
    RETURN prefixroute._column_facts(tbl) || (
        SELECT coalesce(jsonb_object_agg(subject, value), '{}') FROM (
            SELECT 'the partition key', pg_get_partkeydef(tbl)
            UNION ALL
            SELECT 'the primary key', pg_get_constraintdef(k.oid) FROM pg_constraint k
             WHERE k.conrelid = tbl AND k.contype = 'p'
            UNION ALL
            SELECT 'the primary key', format('PRIMARY KEY (%I)', r.key_column)
              FROM prefixroute._routed r
             WHERE r.tbl = _shard_facts.tbl AND server IS NOT NULL
            UNION ALL
            SELECT 'constraint ' || quote_ident(k.conname),
                   concat_ws(' ', 'a CHECK', prefixroute._not_valid(tbl, k.conname))
              FROM pg_constraint k WHERE k.conrelid = tbl AND k.contype = 'c'
            UNION ALL
            SELECT 'constraint prefixroute_shard', 'a CHECK' WHERE server IS NOT NULL
            UNION ALL
            -- postgres_fdw names a row by its ctid, which is unique only in a plain table.
            SELECT 'partition ' || (prefixroute._stored_name(b.partition)).qualified,
                   format('%s with modulus %s, remainder %s',
                          CASE c.relkind WHEN 'p' THEN 'partitioned' ELSE 'a table' END,
                          b.modulus, b.remainder)
              FROM prefixroute._bounds(tbl) b JOIN pg_class c ON c.oid = b.partition
             WHERE _shard_facts.server IS NULL OR b.server = _shard_facts.server
        ) facts (subject, value));

-- What a shard has of a copy.
CREATE FUNCTION prefixroute._copy_state(tbl regclass, name name) RETURNS jsonb
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET row_security = off
AS $$
DECLARE
    has_rows boolean := false;
BEGIN
    IF tbl IS NOT NULL THEN
        EXECUTE format('SELECT EXISTS (SELECT FROM %s)', tbl) INTO has_rows;
    END IF;
    RETURN jsonb_strip_nulls(jsonb_build_object(
        'columns', prefixroute._column_facts(tbl),
        'has_rows', has_rows,
        'is_copy', EXISTS (SELECT FROM pg_trigger t WHERE t.tgrelid = tbl AND t.tgname = name),
        'is_subscribed', EXISTS (SELECT FROM pg_subscription_rel r WHERE r.srrelid = tbl),
        'is_loaded', EXISTS (SELECT FROM pg_subscription_rel r
                               JOIN pg_subscription s ON s.oid = r.srsubid
                              WHERE r.srrelid = tbl AND s.subname = name AND s.subenabled
                                AND r.srsubstate IN ('s', 'r')),
        'has_failed', EXISTS (SELECT FROM pg_stat_subscription_stats s
                               WHERE s.subname = name AND s.sync_error_count > 0),
        'free_workers', current_setting('max_logical_replication_workers')::integer
                        - (SELECT count(*) FROM pg_subscription s
                            WHERE s.subenabled AND s.subname <> name),
        'client', host(inet_client_addr())));
END
$$;

-- Empties a copy as replication would, firing no guard and no foreign key.
CREATE FUNCTION prefixroute._empty_copy(tbl regclass) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET session_replication_role = replica
AS $$
BEGIN
    EXECUTE format('DELETE FROM %s', tbl);
END
$$;

-- An error would put the statement, password and all, into the log and the error's
-- context, so it is returned instead.  Success gives the name of the slot for the first load.
CREATE FUNCTION prefixroute._subscribe(name name, tbl text, create_sql text, conninfo text)
    RETURNS jsonb
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF to_regclass(tbl) IS NULL THEN
        EXECUTE create_sql;
    ELSIF (prefixroute._copy_state(tbl::regclass, name)->'is_copy')::boolean THEN
        PERFORM prefixroute._empty_copy(tbl::regclass);
    END IF;
    EXECUTE format('CREATE OR REPLACE TRIGGER %I '
                   'BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s '
                   'EXECUTE FUNCTION prefixroute.refuse_write_to_copy()', name, tbl::regclass);
    -- With asynchronous commits, a crash just after the load can forget that it ended, and the
    -- shard then waits forever for a slot that it has dropped.
    EXECUTE format('CREATE SUBSCRIPTION %I CONNECTION %L PUBLICATION %1$I '
                   'WITH (create_slot = false, synchronous_commit = local)', name, conninfo);
    RETURN (SELECT jsonb_build_object('load_slot', format(
                       'pg_%s_sync_%s_%s', s.oid, tbl::regclass::oid,
                       (c.system_identifier + 18446744073709551616) % 18446744073709551616))
              FROM pg_subscription s, pg_control_system() c WHERE s.subname = name);
EXCEPTION WHEN OTHERS OR query_canceled THEN
    RETURN jsonb_build_object('sqlstate', SQLSTATE, 'message', SQLERRM);
END
$$;

-- The copy's fate is to 'stay' one, or to be 'dropped', 'emptied' or 'freed' for writes.
CREATE FUNCTION prefixroute._unsubscribe(name name, fate text) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    -- With no slot to drop, this can run in a transaction and needs no way back to the coordinator.
    SELECT prefixroute._run(ARRAY[format('ALTER SUBSCRIPTION %I DISABLE', name),
                                  format('ALTER SUBSCRIPTION %I SET (slot_name = NONE)', name),
                                  format('DROP SUBSCRIPTION %I', name)])
      FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
     WHERE s.subname = name AND d.datname = current_database();
    SELECT prefixroute._empty_copy(t.tgrelid)
      FROM pg_trigger t WHERE t.tgname = name AND fate = 'emptied';
    SELECT prefixroute._run(ARRAY[
               CASE fate WHEN 'dropped' THEN format('DROP TABLE %s', t.tgrelid::regclass)
                         ELSE format('DROP TRIGGER %I ON %s', name, t.tgrelid::regclass) END])
      FROM pg_trigger t WHERE t.tgname = name AND t.tgparentid = 0 AND fate <> 'stay';
END;

