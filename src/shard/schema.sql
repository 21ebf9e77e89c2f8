-- Changing the schema of a sharded table, and maintaining its shards (see schema.c and keys.c).

CREATE FUNCTION prefixroute._admit_foreign_leaf() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'prefixroute_admit_foreign_leaf';

CREATE EVENT TRIGGER prefixroute_admit_foreign_leaf ON ddl_command_start
    WHEN TAG IN ('ALTER TABLE', 'CREATE FOREIGN TABLE')
    EXECUTE FUNCTION prefixroute._admit_foreign_leaf();
ALTER EVENT TRIGGER prefixroute_admit_foreign_leaf ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER prefixroute_admit_foreign_leaf IS
    'lets a sharded table that has a primary key gain a foreign partition';

CREATE FUNCTION prefixroute._follow_shards() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'prefixroute_follow_shards';

CREATE EVENT TRIGGER prefixroute_follow_shards ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'CREATE FOREIGN TABLE', 'CREATE INDEX', 'ALTER INDEX',
                 'CREATE TRIGGER')
    EXECUTE FUNCTION prefixroute._follow_shards();
ALTER EVENT TRIGGER prefixroute_follow_shards ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER prefixroute_follow_shards IS
    'keeps the indexes, constraints and triggers of a sharded table true of its shards';

-- Raises unless every shard enforces each CHECK and NOT NULL that the planner relies on here.
CREATE FUNCTION prefixroute._require_shard_constraints(tbl regclass) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    here constant jsonb := prefixroute._shard_facts(tbl);
    relied_on constant text[] := ARRAY(
        SELECT f.key FROM jsonb_each_text(here) f
         WHERE f.value !~ 'NOT VALID$'
           AND (f.key LIKE 'constraint %' OR f.key LIKE 'column %' AND f.value ~ ' NOT NULL'));
    server text;
    there jsonb;
    problems text[] := '{}'::text[];
BEGIN
    FOREACH server IN ARRAY prefixroute._shards_of(tbl) LOOP
        there := prefixroute._ask(
            server, format('SELECT prefixroute._shard_facts(to_regclass(%L))', tbl))::jsonb;
        problems := problems || (
            SELECT prefixroute._differences(server, jsonb_object_agg(k, here->k),
                                            jsonb_object_agg(k, there->k))
              FROM unnest(relied_on) k);
    END LOOP;
    IF cardinality(problems) > 0 THEN
        RAISE EXCEPTION 'cannot add a constraint to table % that its shards do not enforce', tbl
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  DETAIL = array_to_string(problems, E'\n'),
                  HINT = 'First run the command through prefixroute.for_each_shard().';
    END IF;
END
$$;

CREATE FUNCTION prefixroute._require_trigger_to_hold(tbl regclass, trigger oid) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
    RETURN prefixroute._refuse(format('create this trigger on sharded table %s', tbl), ARRAY(
        SELECT m.problem
          FROM unnest(prefixroute._servers(tbl)) s, prefixroute._shard_actions(tbl, s) a,
               prefixroute._missed_actions(tbl, a.name, a.on_delete, a.on_update) m
         WHERE m.trigger = _require_trigger_to_hold.trigger));

-- Runs one statement outside the transaction that _remote() opens.
CREATE FUNCTION prefixroute._run_alone(server text, statement text, path text) RETURNS text
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    RETURN (SELECT r.result
              FROM prefixroute._remote(array_fill(server, ARRAY[3]),
                                       ARRAY['COMMIT', statement, 'BEGIN'], path) r
             WHERE r.ordinal = 2 LIMIT 1);

-- The command sees the caller's search path.
CREATE FUNCTION prefixroute.maintain_shards(tbl regclass, command text)
    RETURNS TABLE (server text, result text)
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT prefixroute._require('command', command), prefixroute._shards_of(tbl);
    SELECT s.server, prefixroute._run_alone(s.server, s.statement, current_setting('search_path'))
      FROM (SELECT b.server::text, min(b.remainder),
                   replace(command, '{partition}',
                           (prefixroute._stored_name(b.partition)).qualified)
              FROM prefixroute._bounds(tbl) b WHERE b.server IS NOT NULL
             GROUP BY 1, 3) s (server, remainder, statement)
     ORDER BY s.remainder;
END;
COMMENT ON FUNCTION prefixroute.maintain_shards IS
    'runs a command such as VACUUM on each shard or partition, outside a transaction';

CREATE FUNCTION prefixroute.index_shards(tbl regclass) RETURNS TABLE (server text, index text)
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    servers constant text[] := prefixroute._shards_of(tbl);
    here constant jsonb := prefixroute._objects_on(tbl, NULL);
    room constant text := 'x_ffff_';  -- that index_commands() needs in a name
    there jsonb;
    definition text;
    statement text;
BEGIN
    PERFORM prefixroute._refuse(format('index the shards of %s', tbl), ARRAY(
        SELECT format('Server %I has prefixroute 1.0, which cannot do so.  Update it.', s)
          FROM unnest(servers) s
         WHERE prefixroute._ask(s, 'SELECT to_regproc(''prefixroute.index_commands'')') IS NULL));
    FOREACH server IN ARRAY servers LOOP
        there := prefixroute._objects_on(tbl, server);
        FOR index, definition IN
            SELECT min(h.name), h.definition FROM prefixroute._objects(here) h
             WHERE h.state = 'declared' AND h.kind = 'index'
               AND NOT EXISTS (SELECT FROM prefixroute._objects(there) t
                                WHERE t.state = 'built' AND t.definition = h.definition)
             GROUP BY 2 ORDER BY 1
        LOOP
            FOR statement IN
                SELECT r.result FROM prefixroute._remote(ARRAY[server], ARRAY[format(
                    'SELECT prefixroute.index_commands(%L, %L, %L)', tbl,
                    left(prefixroute._free_name(0, index, room), -length(room)), definition)]) r
            LOOP
                PERFORM prefixroute._run_alone(server, statement, 'pg_catalog, pg_temp');
            END LOOP;
            RETURN NEXT;
        END LOOP;
    END LOOP;
END
$$;
COMMENT ON FUNCTION prefixroute.index_shards IS
    'builds the coordinator''s indexes on the shards that lack them, while writes go on';
