-- Running commands on other servers, and comparing them with this one.
--
-- dblink is looked up when it is needed, so the extension installs without it.  It gets
-- a server's name, never its options, so no password passes through here.

-- Returns the names as a plain list, and raises unless each is a server that the caller may use.
CREATE FUNCTION prefixroute._check_servers(servers text[]) RETURNS text[]
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    names text[] := '{}'::text[];
    name text;
    handler name;
BEGIN
    PERFORM prefixroute._require('servers', servers);
    IF cardinality(servers) = 0 THEN
        RAISE EXCEPTION 'argument "servers" is empty'
            USING ERRCODE = 'invalid_parameter_value', HINT = 'Name one or more foreign servers.';
    END IF;
    FOREACH name IN ARRAY servers LOOP
        PERFORM prefixroute._require('servers', name);
        SELECT p.proname INTO handler
          FROM pg_foreign_server s JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw
          LEFT JOIN pg_proc p ON p.oid = w.fdwhandler
         WHERE s.srvname = name;
        IF NOT FOUND THEN
            RAISE EXCEPTION 'server "%" does not exist', name
                USING ERRCODE = 'undefined_object',
                      HINT = 'Define it with CREATE SERVER, and give its name as stored, with no quotes.';
        ELSIF handler IS DISTINCT FROM 'postgres_fdw_handler' THEN
            RAISE EXCEPTION 'server "%" does not use postgres_fdw', name
                USING ERRCODE = 'wrong_object_type',
                      HINT = 'Define it with FOREIGN DATA WRAPPER postgres_fdw.';
        ELSIF NOT has_server_privilege(name, 'USAGE') THEN
            RAISE EXCEPTION 'permission denied for foreign server %', name
                USING ERRCODE = 'insufficient_privilege', HINT = 'Its owner can GRANT USAGE ON FOREIGN SERVER.';
        ELSIF name = ANY (names) THEN
            RAISE EXCEPTION 'server "%" is named twice', name
                USING ERRCODE = 'invalid_parameter_value', HINT = 'Name each server once.';
        END IF;
        names := names || name;
    END LOOP;
    RETURN names;
END
$$;

-- Runs each command on its server, in one transaction per server, and commits only when all
-- have succeeded.  Each statement returns one column or no rows; the last gives the result.
CREATE FUNCTION prefixroute._remote(servers text[], commands text[], path text DEFAULT 'pg_catalog, pg_temp')
    RETURNS TABLE (ordinal integer, result text)
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    dblink constant regnamespace := (SELECT e.extnamespace FROM pg_extension e WHERE e.extname = 'dblink');
    -- No server can see a deadlock that passes through another, so waits must end.
    opening constant text := format(
        'BEGIN ISOLATION LEVEL READ COMMITTED; SET DateStyle = ISO; SET IntervalStyle = postgres; '
        'SET standard_conforming_strings = on; SET array_nulls = on; SET lock_timeout = %L; SET statement_timeout = %L; '
        'SELECT pg_catalog.set_config(''search_path'', %L, false)',
        coalesce(nullif(current_setting('lock_timeout'), '0'), '30s'), current_setting('statement_timeout'), path);
    run constant text := format('SELECT $3, result FROM %s.dblink($1, $2) r (result text)', dblink);
    hang_up constant text := format(
        'SELECT %s.dblink_disconnect(link) FROM unnest(%1$s.dblink_get_connections()) link '
        'WHERE link LIKE ''prefixroute link %%''', dblink);
    opened text[] := '{}'::text[];
    committed text[] := '{}'::text[];
    server text;
    detail text;
    hint text;
BEGIN
    IF dblink IS NULL THEN
        RAISE EXCEPTION 'extension "dblink" is not installed'
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  DETAIL = 'prefixroute runs commands on other servers through it.',
                  HINT = 'Run CREATE EXTENSION dblink in this database.';
    END IF;
    BEGIN
        FOR i IN 1..cardinality(servers) LOOP
            server := servers[i];
            IF server <> ALL (opened) THEN
                opened := opened || server;
                EXECUTE format('SELECT %s.dblink_connect($1, $2)', dblink)
                    USING 'prefixroute link ' || cardinality(opened), server;
                EXECUTE run USING 'prefixroute link ' || cardinality(opened), opening, i;
            END IF;
            RETURN QUERY EXECUTE run USING 'prefixroute link ' || array_position(opened, server), commands[i], i;
        END LOOP;
        FOREACH server IN ARRAY opened LOOP
            EXECUTE run USING 'prefixroute link ' || array_position(opened, server), 'COMMIT', 0;
            committed := committed || server;
        END LOOP;
        EXECUTE hang_up;
    EXCEPTION WHEN OTHERS OR query_canceled THEN
        GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
        EXECUTE hang_up;
        RAISE EXCEPTION 'server "%": %', server, SQLERRM
            USING ERRCODE = SQLSTATE,
                  DETAIL = concat_ws(E'\n', nullif(rtrim(detail, E'\n'), ''), coalesce(
                      'The command was committed on ' || nullif(array_to_string(committed, ', '), '') || '.',
                      CASE WHEN detail = '' THEN 'No server confirmed a commit.' END)),
                  HINT = coalesce(nullif(hint, ''), CASE SQLSTATE
                      WHEN '25001' THEN 'Run it with prefixroute.maintain_shards().'
                      ELSE 'Remove the cause and try again.' END);
    END;
END
$$;

CREATE FUNCTION prefixroute._ask(server text, query text) RETURNS text
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    RETURN (SELECT r.result FROM prefixroute._remote(ARRAY[server], ARRAY[query]) r);

-- The statements that create a table's like on another server, with its indexes.  A default
-- that draws on a sequence is left out: each server's would give the same numbers.
CREATE FUNCTION prefixroute._remote_table_ddl(tbl regclass, key_columns text, takes_writes boolean) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
    SET extra_float_digits = 3 SET standard_conforming_strings = on
    RETURN format('SELECT prefixroute._ensure_schema(%L); CREATE TABLE %s (%s, PRIMARY KEY (%s)%s) %s; %s',
        (prefixroute._stored_name(tbl)).schema, tbl,
        (SELECT string_agg(concat_ws(' ', quote_ident(a.attname), format_type(a.atttypid, a.atttypmod),
                    'COLLATE ' || nullif(a.attcollation, t.typcollation)::regcollation,
                    CASE WHEN a.attnotnull THEN 'NOT NULL' END,
                    CASE WHEN a.attgenerated <> ''
                         THEN format('GENERATED ALWAYS AS (%s) %s', pg_get_expr(d.adbin, tbl),
                                     CASE a.attgenerated WHEN 's' THEN 'STORED' END)
                         WHEN takes_writes AND NOT EXISTS (
                             SELECT FROM pg_depend p JOIN pg_sequence s ON s.seqrelid = p.refobjid
                              WHERE p.classid = 'pg_attrdef'::regclass AND p.objid = d.oid
                                AND p.refclassid = 'pg_class'::regclass)
                         THEN 'DEFAULT (' || pg_get_expr(d.adbin, tbl) || ')' END), ', ' ORDER BY a.attnum)
           FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
           LEFT JOIN pg_attrdef d ON d.adrelid = tbl AND d.adnum = a.attnum
          WHERE a.attrelid = tbl AND a.attnum > 0 AND NOT a.attisdropped),
        key_columns,
        (SELECT string_agg(format(', CONSTRAINT %I %s', k.conname, pg_get_constraintdef(k.oid)), '')
           FROM pg_constraint k WHERE k.conrelid = tbl AND k.contype = 'c' AND takes_writes),
        'PARTITION BY ' || pg_get_partkeydef(tbl),
        (SELECT string_agg(pg_get_indexdef(i.indexrelid) || '; ', '') FROM pg_index i
          WHERE i.indrelid = tbl AND i.indisvalid AND i.indimmediate AND NOT i.indisprimary));

-- A sentence for each fact that differs.  A shard may have further constraints of its own, and
-- may be the first to validate one.
CREATE FUNCTION prefixroute._differences(server text, here jsonb, there jsonb) RETURNS text[]
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ARRAY(
        SELECT format('On server %I, %s is %s, but should be %s.', server, key,
                      coalesce(left(t.value, 500), 'missing'), coalesce(left(h.value, 500), 'absent'))
          FROM jsonb_each_text(here) h FULL JOIN jsonb_each_text(there) t USING (key)
         WHERE h.value IS DISTINCT FROM t.value AND (h.value IS NOT NULL OR key NOT LIKE 'constraint %')
           AND (h.value = t.value || ' NOT VALID') IS NOT TRUE
         ORDER BY key COLLATE "C");

-- Why this coordinator cannot speak to a server, or NULL (see protocol.sql).
CREATE FUNCTION prefixroute._protocol_obstacle(server text) RETURNS text
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    needed constant integer := 1;
    version constant text := prefixroute._ask(
        server, 'SELECT extversion FROM pg_extension WHERE extname = ''prefixroute''');
    spoken integer[] := ARRAY[1];  -- by version 1.0, which cannot say so
BEGIN
    IF version IS NULL THEN
        RETURN format('On server %I, extension prefixroute is missing.', server);
    ELSIF version <> '1.0' THEN
        spoken := prefixroute._ask(server, 'SELECT prefixroute.shard_protocols()')::integer[];
    END IF;
    RETURN CASE WHEN needed <> ALL (spoken) THEN format(
        'On server %I, prefixroute %s does not speak protocol %s.  Update the coordinator.',
        server, version, needed) END;
END
$$;

-- Whether a server is fit to hold rows of a table.  postgres_fdw lets it compare and sort
-- text, so a different collation would give wrong answers.
CREATE FUNCTION prefixroute._survey_server(server text, tbl regclass, OUT identity text, OUT problems text[])
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    collations constant text[] := ARRAY(
        SELECT DISTINCT a.attcollation::regcollation::text FROM pg_attribute a
         WHERE a.attrelid = tbl AND a.attnum > 0 AND NOT a.attisdropped
           AND a.attcollation NOT IN (0, 'default'::regcollation));
    here constant jsonb := prefixroute._database_facts(collations);
    versions constant text := format($sql$
        SELECT jsonb_strip_nulls(jsonb_object_agg('the version of ' || name, version))
          FROM (SELECT 'collation ' || c, pg_collation_actual_version(to_regcollation(c))
                  FROM unnest(%L::text[]) c
                UNION ALL
                SELECT 'the default collation', pg_database_collation_actual_version(d.oid)
                  FROM pg_database d WHERE d.datname = current_database()) v (name, version)
        $sql$, collations);
    versions_here jsonb;
    there jsonb;
BEGIN
    problems := array_remove(ARRAY[prefixroute._protocol_obstacle(server)], NULL);
    IF cardinality(problems) > 0 THEN
        RETURN;
    END IF;
    there := prefixroute._ask(server, format('SELECT prefixroute._database_facts(%L)', collations))::jsonb;
    identity := there->>'identity';
    problems := CASE WHEN identity = here->>'identity'
                     THEN ARRAY[format('Server %I is this database itself.', server)]
                     ELSE prefixroute._differences(server, here - 'identity', there - 'identity') END;
    IF cardinality(problems) = 0 THEN
        EXECUTE versions INTO versions_here;
        problems := prefixroute._differences(server, versions_here,
                                             prefixroute._ask(server, versions)::jsonb);
    END IF;
END
$$;

CREATE FUNCTION prefixroute._require_fit_servers(action text, servers text[], tbl regclass) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    RETURN prefixroute._refuse(action, ARRAY(
        WITH surveys AS MATERIALIZED (
            SELECT server, s.identity, s.problems FROM unnest(servers) server, prefixroute._survey_server(server, tbl) s)
        SELECT unnest(problems) FROM surveys
        UNION ALL
        SELECT format('Servers %s are one database.', string_agg(quote_ident(server), ' and ' ORDER BY server))
          FROM surveys WHERE identity IS NOT NULL GROUP BY identity HAVING count(*) > 1));

