-- Concurrent moves as durable jobs: see job.c and concurrent.c.

CREATE SEQUENCE prefixroute._move_ids AS integer;

-- Unlogged, so that no publication includes it.
CREATE UNLOGGED TABLE prefixroute._finished_moves (
    id integer NOT NULL, kind text, tbl oid, rows_copied bigint, started_at timestamptz);
GRANT SELECT ON prefixroute._finished_moves TO PUBLIC;

CREATE FUNCTION prefixroute._log_change() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'prefixroute_log_change';

CREATE FUNCTION prefixroute._job_progress(id integer, OUT phase text, OUT rows_copied bigint,
                                          OUT backlog bigint)
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_job_progress';

CREATE PROCEDURE prefixroute._start_job(kind text, tbl oid, requests text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'prefixroute_start_job';

CREATE PROCEDURE prefixroute.resume_move(id integer)
    LANGUAGE c AS 'MODULE_PATHNAME', 'prefixroute_resume_job';
COMMENT ON PROCEDURE prefixroute.resume_move IS 'finishes an interrupted move';

CREATE PROCEDURE prefixroute.cancel_move(id integer)
    LANGUAGE c AS 'MODULE_PATHNAME', 'prefixroute_cancel_job';
COMMENT ON PROCEDURE prefixroute.cancel_move IS 'removes what an interrupted move has left';

-- Only a superuser can make a schema a member of the extension, or comment on one of these.
-- "part" is this database's record of a step between servers: see the README.
CREATE VIEW prefixroute._jobs AS
SELECT s.id, s.schema, j.*,
       (SELECT obj_description(c.oid, 'pg_class')::jsonb FROM pg_class c
         WHERE c.relnamespace = s.schema AND c.relname = 'prefixroute_progress') AS part
  FROM (SELECT substr(n.nspname, length('prefixroute_move_') + 1)::integer AS id, n.oid AS schema,
               obj_description(n.oid, 'pg_namespace')::jsonb AS description
          FROM pg_namespace n
         WHERE n.nspname ~ '^prefixroute_move_[0-9]+$'
           AND EXISTS (SELECT FROM pg_depend d
                        WHERE d.classid = n.tableoid AND d.objid = n.oid AND d.deptype = 'e')
        OFFSET 0) s,
       jsonb_to_record(s.description) j (kind text, tbl oid, tables oid[], opclass oid, role oid,
                                         rows_total bigint, started_at timestamptz, requests text,
                                         is_sharded boolean);

-- A standby cannot even plan a query on an unlogged table.
CREATE FUNCTION prefixroute._moves_done() RETURNS SETOF prefixroute._finished_moves
    LANGUAGE plpgsql STABLE PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF NOT pg_is_in_recovery() THEN
        RETURN QUERY SELECT * FROM prefixroute._finished_moves;
    END IF;
END
$$;

CREATE VIEW prefixroute.moves AS
SELECT j.id, j.kind, j.tbl::regclass AS tbl,
       CASE WHEN p.pid IS NULL AND p.phase IS NOT NULL THEN 'interrupted'
            ELSE 'running' END AS state,
       coalesce(p.phase, 'clean up') AS phase, p.rows_copied,
       greatest(j.rows_total, p.rows_copied) AS rows_total, p.backlog, j.started_at, p.pid
  FROM prefixroute._jobs j,
       LATERAL (SELECT min(l.pid) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
                 WHERE l.locktype = 'object' AND l.classid = 'pg_namespace'::regclass
                   AND l.objid = j.schema AND l.objsubid = 1 AND d.datname = current_database()
               ) l (pid),
       -- After the look at the lock, so that a job that has just ended is not "interrupted".
       LATERAL (SELECT g.*, l.pid FROM prefixroute._job_progress(j.id) g OFFSET 0) p
UNION ALL
SELECT f.id, f.kind, f.tbl::regclass, 'done', 'clean up', f.rows_copied, f.rows_copied, 0,
       f.started_at, NULL
  FROM prefixroute._moves_done() f;
COMMENT ON VIEW prefixroute.moves IS 'concurrent moves that are running, interrupted or done';

-- Only the extension's owner can run this to its end.
CREATE FUNCTION prefixroute._record_finished_job(id integer, rows_copied bigint) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
BEGIN ATOMIC
    DELETE FROM prefixroute._finished_moves f WHERE f.id <= _record_finished_job.id - 1000;
    INSERT INTO prefixroute._finished_moves
    SELECT j.id, j.kind, j.tbl, rows_copied, j.started_at
      FROM prefixroute._jobs j WHERE j.id = _record_finished_job.id;
END;
REVOKE ALL ON FUNCTION prefixroute._record_finished_job FROM PUBLIC;

-- One move at a time for a table, and none beside a change of its rule.
CREATE FUNCTION prefixroute._job_obstacles(request prefixroute._request, moved regclass[],
                                           own_job integer) RETURNS SETOF text
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN QUERY
    SELECT format('Move %s has not ended: see the view prefixroute.moves.  If it is interrupted, '
                  'call prefixroute.resume_move(%1$s) or prefixroute.cancel_move(%1$s).', j.id)
      FROM prefixroute._jobs j
     WHERE j.id IS DISTINCT FROM own_job
       AND (j.tables && (prefixroute._with_ancestors(moved)
                         || prefixroute._with_partitions(moved))::oid[]
            OR j.opclass = request.opclass AND (request.kind = 'override' OR EXISTS (
                   SELECT FROM unnest(j.requests::prefixroute._request[]) r
                    WHERE r.kind = 'override')));
END
$$;

CREATE FUNCTION prefixroute._is_done(request prefixroute._request) RETURNS boolean
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF request.kind = 'unconvert' THEN
        RETURN EXISTS (SELECT FROM pg_class c WHERE c.oid = request.tbl)
               AND NOT EXISTS (SELECT FROM prefixroute._routed r WHERE r.tbl = request.tbl);
    END IF;
    PERFORM prefixroute._check_request(request);
    IF request.kind = 'convert' THEN
        RETURN prefixroute._is_converted(request);
    ELSIF request.kind = 'place' THEN
        RETURN (prefixroute._first_step(request)).moduli IS NULL;
    ELSIF request.kind = 'reshape' THEN
        RETURN (prefixroute._missing_bounds(request.tbl, request.moduli,
                                            request.remainders)).moduli IS NULL;
    END IF;
    RETURN (prefixroute._rule_after(request)).body::jsonb
           = (prefixroute._rule_to_change(request.opclass)).body::jsonb;
END
$$;

-- Where each modulus divides the next, a few partitions can be done at a time.  That bounds both
-- the disk that the copy takes and the time that the swap does.
CREATE FUNCTION prefixroute._first_bounds(request prefixroute._request)
    RETURNS prefixroute._request
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    wanted constant integer := request.moduli[1];
    at_a_time constant integer := greatest(1, least(4, least(
        wanted, cardinality(prefixroute._layout(request.tbl))) / 8)
        / cardinality(prefixroute._tables_of(request)));
    remainders integer[];
BEGIN
    IF request.replaces IS NULL AND NOT EXISTS (
           SELECT FROM prefixroute._bounds(request.tbl) b
            WHERE greatest(b.modulus, wanted) % least(b.modulus, wanted) <> 0) THEN
        remainders := ARRAY(
            SELECT DISTINCT generate_series(o.remainder % wanted, wanted - 1, o.modulus)
              FROM (SELECT * FROM prefixroute._overlapping(request.tbl, request.moduli,
                                                           request.remainders) LIMIT at_a_time) o
             ORDER BY 1);
    END IF;
    IF cardinality(remainders) > 0 THEN
        request.remainders := remainders;
        request.moduli := array_fill(wanted, ARRAY[cardinality(remainders)]);
    END IF;
    RETURN request;
END
$$;

-- Can the request's rows be found and moved one by one while reads wait?  The first search
-- brings them into memory, and the second shows how long it takes to find them.
CREATE FUNCTION prefixroute._is_quick_in_place(request prefixroute._request) RETURNS boolean
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    most_rows constant integer := 2000;
    longest_search constant interval := interval '30 ms';
    tables constant regclass[] := prefixroute._tables_of(request);
    tops constant regclass[] := prefixroute._topmost(tables);
    queries text[];
    started timestamptz;
BEGIN
    IF EXISTS (SELECT FROM unnest(tables) t WHERE t NOT IN (SELECT r.tbl FROM prefixroute._routed r))
       OR EXISTS (SELECT FROM unnest(tops) t, prefixroute._replication_obstacles(t)) THEN
        RETURN false;
    END IF;
    queries := ARRAY(
        SELECT format('SELECT count(*) FROM (SELECT t.ctid %s LIMIT %s) r', (prefixroute._prefix_rows(
                          t, ARRAY(SELECT jsonb_object_keys(request.changes)))).from_sql, most_rows + 1)
          FROM unnest(tops) t);
    FOR search IN 1..2 LOOP
        started := clock_timestamp();
        IF most_rows < (SELECT sum(c.n) FROM unnest(tops, queries) q (top, query),
                               prefixroute._read_as_owner(q.top, q.query) c (n bigint)) THEN
            RETURN false;
        END IF;
    END LOOP;
    -- Nested levels of the rule have no other way.
    RETURN clock_timestamp() - started < longest_search OR tops <> tables;
END
$$;

-- The part of a request that one step does.
CREATE FUNCTION prefixroute._first_step(request prefixroute._request) RETURNS prefixroute._request
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    body jsonb;
BEGIN
    IF request.kind = 'reshape' THEN
        RETURN prefixroute._first_bounds(request);
    ELSIF request.kind = 'place' THEN
        SELECT ARRAY[w.modulus], ARRAY[w.remainder], ARRAY[w.server]
          INTO request.moduli, request.remainders, request.servers
          FROM unnest(request.moduli, request.remainders, request.servers)
               WITH ORDINALITY w (modulus, remainder, server, n)
          JOIN prefixroute._bounds(request.tbl) b USING (modulus, remainder)
         WHERE b.server IS DISTINCT FROM w.server ORDER BY w.n LIMIT 1;
    ELSIF request.kind = 'override' THEN
        body := (prefixroute._rule_to_change(request.opclass)).body::jsonb;
        request.changes := (
            SELECT jsonb_build_object(c.key, c.value) FROM jsonb_each(request.changes) c
             WHERE prefixroute._changed_body(
                       jsonb_build_object('span', body->'span', 'overrides', jsonb_strip_nulls(
                           jsonb_build_object(c.key, body->'overrides'->c.key))),
                       jsonb_build_object(c.key, c.value))->'overrides'->c.key
                   IS DISTINCT FROM body->'overrides'->c.key
             LIMIT 1);
        request.in_place := CASE WHEN prefixroute._spans_servers(ARRAY[request]) THEN false
                                 ELSE prefixroute._is_quick_in_place(request) END;
    END IF;
    RETURN request;
END
$$;

-- NULL once the job is done.  What is left follows from the catalogs, so no step is recorded.
CREATE FUNCTION prefixroute._next_request(id integer) RETURNS prefixroute._request
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    request prefixroute._request;
BEGIN
    FOR request IN SELECT r.* FROM prefixroute._jobs j,
                                   unnest(j.requests::prefixroute._request[]) r
                    WHERE j.id = _next_request.id LOOP
        IF NOT prefixroute._is_done(request) THEN
            RETURN prefixroute._first_step(request);
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- The record of a job that copies the rows of "sources".
CREATE FUNCTION prefixroute._job_record(kind text, tbl oid, requests prefixroute._request[],
                                        tables oid[], sources oid[]) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN jsonb_build_object(
        'kind', left(kind, 40),
        'tbl', coalesce(nullif(tbl, 0), (requests[1]).tbl, tables[1]), 'tables', tables,
        'opclass', (prefixroute._rule_after(requests[1])).opclass,
        'role', (SELECT r.oid FROM pg_roles r WHERE r.rolname = current_user),
        'rows_total', (SELECT coalesce(sum(greatest(c.reltuples, pg_stat_get_live_tuples(c.oid))),
                                       0)::bigint
                         FROM pg_class c WHERE c.oid = ANY (sources)),
        'started_at', now(), 'requests', requests::text);

-- The record of a new job.  Raises now for whatever is known to stand in the way of any step.
CREATE FUNCTION prefixroute._describe_job(kind text, tbl oid, requests prefixroute._request[])
    RETURNS jsonb
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    request prefixroute._request;
    tables oid[] := '{}'::oid[];
    sources oid[] := '{}'::oid[];
BEGIN
    PERFORM prefixroute._check_range('requests', cardinality(requests), 1, 2);
    FOREACH request IN ARRAY requests LOOP
        CONTINUE WHEN prefixroute._is_done(request);
        IF request.kind = 'override' THEN
            PERFORM prefixroute._check_body((prefixroute._rule_after(request)).body);
            request := prefixroute._first_step(request);
        END IF;
        tables := tables || prefixroute._tables_of(request)::oid[];
        sources := sources || ARRAY(SELECT unnest(p.sources)
                                      FROM prefixroute._plan_move(request, 0) p);
        IF request.in_place THEN
            PERFORM prefixroute._relocation_steps(request);
        END IF;
    END LOOP;
    RETURN prefixroute._job_record(kind, tbl, requests, tables, sources);
END
$$;

-- A job is for the role that started it, and for the owner of its table.
CREATE FUNCTION prefixroute._require_own_job(id integer) RETURNS void
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    job prefixroute._jobs;
BEGIN
    SELECT j.* INTO job FROM prefixroute._jobs j WHERE j.id = _require_own_job.id;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'there is no unfinished move %', id
            USING ERRCODE = 'undefined_object', HINT = 'The view prefixroute.moves lists them.';
    ELSIF NOT pg_has_role(job.role, 'USAGE')
          AND (SELECT bool_and(pg_has_role(c.relowner, 'USAGE')) FROM pg_class c
                WHERE c.oid = ANY (job.tables)) IS NOT TRUE THEN
        RAISE EXCEPTION 'permission denied for move %', id
            USING ERRCODE = 'insufficient_privilege',
                  HINT = 'Use the role that started it, or the owner of its tables.';
    ELSIF job.is_sharded AND NOT prefixroute._is_superuser() THEN
        RAISE EXCEPTION 'permission denied for move %', id
            USING ERRCODE = 'insufficient_privilege',
                  HINT = 'A move between servers needs a superuser.';
    ELSIF job.part->>'server' IS NOT NULL AND job.part->>'state' <> 'open' THEN
        RAISE EXCEPTION 'move % is part of a move that only its coordinator can end', id
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  DETAIL = 'Its tables may hold the only copy of some rows.',
                  HINT = 'Call prefixroute.resume_move() or cancel_move() on the coordinator.';
    END IF;
    PERFORM prefixroute._begin_move(false);
END
$$;

-- Does a command wait to have one of the tables to itself?
CREATE FUNCTION prefixroute._is_awaited(tables oid[]) RETURNS boolean
    LANGUAGE sql VOLATILE STRICT PARALLEL RESTRICTED
    RETURN EXISTS (SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database
                    WHERE NOT l.granted AND l.mode = 'AccessExclusiveLock'
                      AND l.relation = ANY (tables) AND d.datname = current_database());

-- The leaves whose triggers write to a job's logs, after the tables above them.
CREATE FUNCTION prefixroute._logged_tables(schema oid) RETURNS oid[]
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ARRAY(
        SELECT c.oid FROM pg_class c
         WHERE c.oid = ANY (prefixroute._with_ancestors(ARRAY(
                   SELECT t.tgrelid::regclass
                     FROM pg_class log
                     JOIN pg_depend d ON d.refclassid = log.tableoid AND d.refobjid = log.oid
                     JOIN pg_trigger t ON t.tableoid = d.classid AND t.oid = d.objid
                    WHERE log.relnamespace = schema AND t.tgrelid <> log.oid))::oid[])
         ORDER BY c.relispartition, c.oid);
