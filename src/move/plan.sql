-- From a request to a plan, and to the steps that a caller is shown.

-- A row for each new partition, or one for a table that changes and gets none.
CREATE TYPE prefixroute._plan_row AS (
    tbl oid, key_column name,
    old_partitions oid[], sources oid[], unique_indexes oid[],  -- in a table's first row
    keeps_levels boolean, modulus integer, remainder integer, model oid, schema oid, name text);

-- See survey.c and blocking.c.
CREATE FUNCTION prefixroute._survey(leaf regclass, key_column name, hash_function oid,
                                    modulus integer, remainder integer,
                                    OUT rows bigint, OUT strays bigint)
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_survey';

CREATE FUNCTION prefixroute._move(request prefixroute._request) RETURNS prefixroute.step[]
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
    AS 'MODULE_PATHNAME', 'prefixroute_move';

CREATE FUNCTION prefixroute._stored_tables(tables regclass[]) RETURNS regclass[]
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ARRAY(SELECT m.member
                   FROM unnest(tables) WITH ORDINALITY t (top, n),
                        unnest(prefixroute._with_partitions(ARRAY[t.top])) m (member)
                   JOIN pg_class c ON c.oid = m.member
                  WHERE c.relkind = 'r' ORDER BY t.n, m.member);

-- Plans new partitions, each after its model, for the rows of some old ones.  If the table is
-- plain, they are for its own rows.
CREATE FUNCTION prefixroute._plan_rows(tbl regclass, key_column name, old regclass[],
                                       keeps_levels boolean, moduli integer[],
                                       remainders integer[], models regclass[],
                                       schema oid DEFAULT 0, unique_indexes oid[] DEFAULT '{}')
    RETURNS SETOF prefixroute._plan_row
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    sources constant oid[] := prefixroute._stored_tables(
        CASE WHEN (SELECT c.relkind FROM pg_class c WHERE c.oid = tbl) = 'r' THEN ARRAY[tbl]
             ELSE old END);
BEGIN
    RETURN QUERY
    SELECT tbl::oid, key_column, CASE p.n WHEN 1 THEN old::oid[] END,
           CASE p.n WHEN 1 THEN sources END, CASE p.n WHEN 1 THEN unique_indexes END, keeps_levels,
           p.m, p.r, c.oid, home, prefixroute._leaf_name(tbl, home, p.m, p.r)
      FROM unnest(moduli, remainders, models) WITH ORDINALITY p (m, r, model, n)
      JOIN pg_class c ON c.oid = p.model, coalesce(nullif(schema, 0), c.relnamespace) home
     ORDER BY p.n;
END
$$;

-- What keeps a table's planned rows from being carried out.
CREATE FUNCTION prefixroute._rebuild_obstacles(head prefixroute._plan_row, is_concurrent boolean,
                                               schema oid)
    RETURNS SETOF text
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tbl constant regclass := head.tbl;
    going constant regclass[] := prefixroute._with_partitions(head.old_partitions::regclass[]);
BEGIN
    RETURN QUERY SELECT prefixroute._faults(ARRAY[tbl], 'not owned', 'temporary');
    IF head.modulus IS NULL THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT prefixroute._model_obstacles(tbl || going, coalesce(schema, 0));
    RETURN QUERY SELECT prefixroute._drop_obstacles(going);
    RETURN QUERY
    SELECT format('Foreign key %I on %s names partition %s.', k.conname, k.conrelid::regclass, p)
      FROM pg_constraint k JOIN unnest(going) p ON p IN (k.conrelid, k.confrelid)
     WHERE k.contype = 'f' AND k.conparentid = 0
       AND (p = k.conrelid OR k.conrelid <> ALL (going::oid[]));
    RETURN QUERY
    SELECT format('Table %s needs a B-tree index that includes column %I, by which to find '
                  'the rows that change.', tbl, head.key_column)
     WHERE is_concurrent AND prefixroute._identity_index(tbl, head.key_column) IS NULL;
END
$$;

-- Checks a request, and raises for all that stands in its way.  "job" is NULL for a move in
-- one transaction, and 0 for a job that is about to start.
CREATE FUNCTION prefixroute._plan_move(request prefixroute._request, job integer)
    RETURNS SETOF prefixroute._plan_row
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    tables regclass[];
    plan prefixroute._plan_row[];
    obstacles text[];
BEGIN
    PERFORM prefixroute._check_request(request);
    tables := prefixroute._tables_of(request);
    PERFORM prefixroute._refuse(request.action, ARRAY(
        SELECT prefixroute._job_obstacles(request, tables, job)));
    CASE request.kind
    WHEN 'reshape' THEN
        SELECT * INTO plan, obstacles FROM prefixroute._plan_reshape(request, tables);
    WHEN 'convert' THEN
        SELECT * INTO plan, obstacles FROM prefixroute._plan_conversion(request, job IS NOT NULL);
    WHEN 'unconvert' THEN
        SELECT * INTO plan, obstacles FROM prefixroute._plan_unconversion(request.tbl);
    WHEN 'override' THEN
        SELECT * INTO plan, obstacles FROM prefixroute._plan_override(request, tables);
    ELSE
        obstacles := ARRAY['Only a concurrent move can put a partition on another server.'];
    END CASE;
    obstacles := obstacles || ARRAY(
        SELECT 'On a sharded table, CALL the form whose name ends in _concurrently.'
         WHERE prefixroute._spans_servers(ARRAY[request]));
    PERFORM prefixroute._refuse(request.action, obstacles || ARRAY(
        SELECT prefixroute._rebuild_obstacles(p, job IS NOT NULL, request.schema)
          FROM unnest(plan) p WHERE p.sources IS NOT NULL));
    RETURN QUERY SELECT * FROM unnest(plan);
END
$$;

-- What a move in one transaction does, with the rows and bytes that it moves.
CREATE FUNCTION prefixroute._move_steps(request prefixroute._request,
                                        plan prefixroute._plan_row[])
    RETURNS prefixroute.step[]
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    -- A conversion must find any key that its rule refuses.  Others need only count.
    hash_function constant oid :=
        CASE request.kind WHEN 'convert' THEN (prefixroute._rule_after(request)).hash_function
                          ELSE 0 END;
BEGIN
    IF request.kind = 'override' THEN
        RETURN prefixroute._relocation_steps(request);
    END IF;
    RETURN ARRAY(
        SELECT (NULL, s.action, s.tbl::regclass, NULL, s.source, s.target, s.rows, s.bytes,
                s.detail)::prefixroute.step
          FROM (SELECT p.tbl, 1, p.ordinality, 'create', NULL::text,
                       format('%s.%I', p.schema::regnamespace, p.name), 0::bigint, 0::bigint,
                       format('modulus %s, remainder %s', p.modulus, p.remainder)
                  FROM unnest(plan) WITH ORDINALITY p
                 WHERE request.kind <> 'unconvert' AND p.model IS NOT NULL
                UNION ALL
                SELECT p.tbl, 2, source.n, 'copy', source.leaf::regclass::text,
                       CASE request.kind WHEN 'unconvert' THEN p.tbl::regclass::text END,
                       counted.rows, pg_table_size(source.leaf), NULL
                  FROM unnest(plan) p, unnest(p.sources) WITH ORDINALITY source (leaf, n),
                       prefixroute._survey(source.leaf, p.key_column, hash_function, 1, 0) counted
                UNION ALL
                SELECT p.tbl, 1, b.ordinality, 'reattach', b.partition::text, b.partition::text,
                       0, 0, format('modulus %s, remainder %s', b.modulus, b.remainder)
                  FROM unnest(plan) p, prefixroute._bounds(p.tbl) WITH ORDINALITY b
                 WHERE p.modulus IS NULL
               ) s (tbl, stage, n, action, source, target, rows, bytes, detail)
         ORDER BY s.tbl, s.stage, s.n);
END
$$;

CREATE FUNCTION prefixroute._numbered(steps prefixroute.step[]) RETURNS SETOF prefixroute.step
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT s.ordinality::integer, s.action, s.tbl, s.prefix, s.source, s.target,
           coalesce(s.rows, 0), coalesce(s.bytes, 0), s.detail
      FROM unnest(steps) WITH ORDINALITY s;
END;

-- Carries out requests in the caller's transaction, or only plans them.
CREATE FUNCTION prefixroute._run_moves(requests prefixroute._request[], dry_run boolean)
    RETURNS prefixroute.step[]
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    request prefixroute._request;
    steps prefixroute.step[] := '{}'::prefixroute.step[];
BEGIN
    PERFORM prefixroute._require('requests', requests), prefixroute._begin_move(dry_run);
    FOREACH request IN ARRAY requests LOOP
        CONTINUE WHEN request.kind = 'override' AND prefixroute._is_done(request);
        steps := steps || CASE WHEN NOT dry_run THEN prefixroute._move(request)
                               ELSE prefixroute._move_steps(request, ARRAY(
                                   SELECT p FROM prefixroute._plan_move(request, NULL) p)) END;
        IF dry_run AND request.kind = 'convert' THEN
            PERFORM prefixroute._warn_of_changes(request);
        END IF;
    END LOOP;
    RETURN steps;
END
$$;
