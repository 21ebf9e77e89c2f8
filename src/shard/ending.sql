-- The coordinator's side of the end of a step between servers, also after a failure.

-- What a step's server is called now, or NULL if it has been dropped and not defined again.
CREATE FUNCTION prefixroute._present_name(part jsonb, server text) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT s.srvname::text
              FROM pg_foreign_server s, CAST(part->'server_oids'->>server AS oid) recorded
             WHERE s.oid = recorded OR s.srvname = server ORDER BY s.oid = recorded DESC LIMIT 1);

CREATE FUNCTION prefixroute._remaining_shards(part jsonb) RETURNS SETOF text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT server FROM prefixroute._transfer_servers(part, 'shards') s,
                       prefixroute._present_name(part, s) server WHERE server IS NOT NULL;
END;

-- Repeats a command on each of a step's shards until it returns true, and names those that cannot
-- be reached.  A server that has been dropped is given up.
CREATE FUNCTION prefixroute._on_reachable_shards(part jsonb, command text) RETURNS text[]
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    server text;
    lost text[] := '{}'::text[];
BEGIN
    FOR server IN SELECT prefixroute._remaining_shards(part) LOOP
        BEGIN
            WHILE NOT prefixroute._on_server(server, command)::boolean LOOP
                PERFORM pg_sleep(0.03);
            END LOOP;
        EXCEPTION WHEN connection_exception OR admin_shutdown OR crash_shutdown THEN
            lost := lost || server;
        END;
    END LOOP;
    RETURN lost;
END
$$;

CREATE FUNCTION prefixroute._require_reached(lost text[]) RETURNS void
    LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF lost <> '{}' THEN
        RAISE EXCEPTION 'server "%" cannot be reached', lost[1]
            USING ERRCODE = 'connection_failure', DETAIL = 'Its part of the move has not ended.',
                  HINT = 'Try again when it is back.  If it is gone for good, DROP SERVER first.';
    END IF;
END
$$;

-- The step stands, but has lost a new leaf, so its old leaves may have the only copy of some rows.
CREATE FUNCTION prefixroute._keep_old_leaves(part jsonb) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    kept constant text := string_agg(
        format('%s on %s', leaf, coalesce('server ' || quote_ident(s), 'the coordinator')), ', ')
        FROM (SELECT NULL UNION ALL SELECT prefixroute._remaining_shards(part)) places (s),
             unnest(prefixroute._on_server(s, 'SELECT prefixroute._keep_part($1)',
                                           part->>'token')::text[]) leaf;
BEGIN
    RAISE WARNING 'a new partition is lost, so the old ones are kept as plain tables'
        USING DETAIL = format('They have the rows as of the swap: %s.', coalesce(kept, 'none')),
              HINT = 'Create the missing partitions, and load them from these or from a backup.';
END
$$;

-- Tells the shards how the job's last step was decided.  The old leaves are dropped next, so if it
-- stands, this returns only when every new leaf is in its place, or the old ones are safe.
CREATE FUNCTION prefixroute._settle_shard_parts(job integer, is_cancelled boolean) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    part constant jsonb := (SELECT j.part FROM prefixroute._jobs j WHERE j.id = job);
    is_decided constant boolean := part->>'state' = 'switched';
    lost constant text[] := prefixroute._on_reachable_shards(
        part, format('SELECT prefixroute._settle_part(%L, %L)', part->>'token', is_decided));
    missing text;
BEGIN
    IF is_decided IS NOT TRUE THEN
        RETURN;
    END IF;
    PERFORM prefixroute._require_reached(lost);
    SELECT string_agg(format('On server %I, new partition %s is missing.', n.server, leaf), E'\n')
      INTO missing
      FROM prefixroute._part_leaves(part, 'new') n, format('%I.%I', n.schema, n.name) leaf,
           prefixroute._present_name(part, n.server) present
     WHERE n.server IS NOT NULL
       AND (present IS NULL
            OR prefixroute._on_server(present, 'SELECT to_regclass($1)', leaf) IS NULL);
    IF missing IS NOT NULL AND is_cancelled THEN
        PERFORM prefixroute._keep_old_leaves(part);
    ELSIF missing IS NOT NULL THEN
        RAISE EXCEPTION 'cannot drop the old partitions'
            USING ERRCODE = 'object_not_in_prerequisite_state', DETAIL = missing,
                  HINT = 'prefixroute.cancel_move() ends the move, and keeps them as plain tables.';
    END IF;
END
$$;

-- Autovacuum never analyzes a foreign table.  This reads it through its owner's user mapping, whose
-- faults must not keep the move from ending.
CREATE FUNCTION prefixroute._analyze_foreign(leaf regclass) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    EXECUTE format('ANALYZE %s', leaf);
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'could not analyze partition %: %', leaf, SQLERRM;
END
$$;

CREATE FUNCTION prefixroute._end_transfer(job integer) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    own constant prefixroute._jobs := (SELECT j FROM prefixroute._jobs j WHERE j.id = job);
BEGIN
    PERFORM prefixroute._require_reached(prefixroute._on_reachable_shards(
        own.part, format('SELECT prefixroute._end_part(%L)', own.part->>'token')));
    PERFORM prefixroute._analyze_foreign(prefixroute._local_leaf(n.*))
       FROM prefixroute._part_leaves(own.part, 'new') n
      WHERE own.part->>'state' = 'switched' AND n.server IS NOT NULL;
    PERFORM prefixroute._record_part(own.schema, NULL);
END
$$;
