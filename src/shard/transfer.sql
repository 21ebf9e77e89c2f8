-- The coordinator's side of a step between servers: its plan, and its start.

CREATE FUNCTION prefixroute._on_server(server text, command text, argument text DEFAULT NULL)
    RETURNS text
    LANGUAGE c VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    AS 'MODULE_PATHNAME', 'prefixroute_on_server';
REVOKE ALL ON FUNCTION prefixroute._on_server FROM PUBLIC;

CREATE FUNCTION prefixroute._require_transfer_rights(action text) RETURNS void
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF NOT prefixroute._is_superuser() THEN
        RAISE EXCEPTION 'permission denied to %', action
            USING ERRCODE = 'insufficient_privilege',
                  HINT = 'A move between servers needs a superuser, here and in its user mappings.';
    END IF;
END
$$;

-- A leaf's name on a shard ends in a hash of the rule, so it always stands for the same keys.  A
-- client with an old map thus finds either the right rows or no table.
CREATE FUNCTION prefixroute._name_on_shard(tbl regclass, modulus integer, remainder integer,
                                           body jsonb) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN prefixroute._free_name(
        0, (SELECT c.relname FROM pg_class c WHERE c.oid = tbl),
        format('_p%s_%s_%s', modulus, lpad(remainder::text, length((modulus - 1)::text), '0'),
               left(encode(sha256(convert_to(body::text, getdatabaseencoding())), 'hex'), 6)));

-- The partitions that a request gives a table, each with the one that it follows.
CREATE FUNCTION prefixroute._wanted_leaves(request prefixroute._request, tbl regclass)
    RETURNS TABLE (modulus integer, remainder integer, server text, model regclass)
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    CASE request.kind
    WHEN 'place' THEN
        RETURN QUERY
        SELECT w.m, w.r, w.s, b.partition
          FROM unnest(request.moduli, request.remainders, request.servers) w (m, r, s)
          JOIN prefixroute._bounds(tbl) b ON (b.modulus, b.remainder) = (w.m, w.r)
         WHERE b.server IS DISTINCT FROM w.s;
    WHEN 'reshape' THEN
        RETURN QUERY
        SELECT w.m, w.r, prefixroute._server_of(w.holder), w.holder
          FROM prefixroute._missing_bounds(tbl, request.moduli, request.remainders) b,
               unnest(b.moduli, b.remainders, b.holders) w (m, r, holder);
    ELSE
        RETURN QUERY
        SELECT c.modulus, c.remainder, prefixroute._server_of(c.partition), c.partition
          FROM prefixroute._partitions_concerned(tbl, request) c;
    END CASE;
END
$$;

-- A plan's "old" and "new" leaves.
CREATE FUNCTION prefixroute._plan_leaves(request prefixroute._request, tables regclass[],
                                         body jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
BEGIN
    RETURN (
        WITH wanted AS MATERIALIZED (
            SELECT t AS tbl, w.* FROM unnest(tables) t, prefixroute._wanted_leaves(request, t) w
        ), going AS (
            SELECT w.tbl, w.model AS leaf FROM wanted w
            UNION
            SELECT t, o.partition
              FROM unnest(tables) t,
                   prefixroute._overlapping(t, request.moduli, request.remainders) o
             WHERE request.kind = 'reshape'
        ), old AS MATERIALIZED (
            SELECT row_number() OVER (ORDER BY g.tbl, b.modulus, b.remainder) AS n,
                   g.tbl::text AS tbl, b.modulus, b.remainder, b.server, s.schema, s.name,
                   n.nspname AS local_schema, c.relname AS local_name, g.leaf, n.oid AS home
              FROM going g JOIN LATERAL prefixroute._bounds(g.tbl) b ON b.partition = g.leaf
              JOIN pg_class c ON c.oid = g.leaf JOIN pg_namespace n ON n.oid = c.relnamespace,
                   prefixroute._stored_name(g.leaf) s
        ), new AS (
            SELECT row_number() OVER (ORDER BY w.tbl, w.modulus, w.remainder) AS n,
                   w.tbl::text AS tbl, w.modulus, w.remainder, w.server, o.local_schema AS schema,
                   CASE WHEN w.server IS NULL THEN here.name
                        ELSE prefixroute._name_on_shard(w.tbl, w.modulus, w.remainder, body)
                   END AS name, o.local_schema, here.name AS local_name, o.n AS model
              FROM wanted w LEFT JOIN old o ON o.leaf = w.model, LATERAL (
                       SELECT CASE WHEN request.kind = 'place'
                                        OR request.kind = 'override' AND w.server IS NOT NULL
                                   THEN o.local_name::text
                                   ELSE prefixroute._leaf_name(w.tbl, o.home, w.modulus,
                                                               w.remainder)
                              END) here (name))
        SELECT jsonb_build_object(
            'old', ARRAY(SELECT to_jsonb(o) - '{leaf,home}'::text[] FROM old o ORDER BY o.n),
            'new', ARRAY(SELECT to_jsonb(n.*) FROM new n ORDER BY n.n)));
END
$$;

-- "list" is old or new, for the server of each such leaf; shards; or receivers, for the shards that
-- get a leaf.
CREATE FUNCTION prefixroute._transfer_servers(plan jsonb, list text) RETURNS SETOF text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT l.server FROM prefixroute._part_leaves(plan, list) l WHERE list IN ('old', 'new')
    UNION ALL
    SELECT s FROM jsonb_array_elements_text(plan->'shards') s
     WHERE list = 'shards' OR list = 'receivers'
                              AND plan->'new' @> jsonb_build_array(jsonb_build_object('server', s));
END;

-- The plan, as far as this database's catalogs give it.
CREATE FUNCTION prefixroute._draft_transfer(request prefixroute._request, tables regclass[])
    RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    after constant record := prefixroute._rule_after(request);
    plan constant jsonb := prefixroute._plan_leaves(request, tables, after.body::jsonb);
BEGIN
    RETURN plan || jsonb_build_object(
        'kind', request.kind,
        'rule', (SELECT jsonb_build_object('schema', n.nspname, 'name', r.name,
                                           'body', r.body::jsonb, 'new_body', after.body::jsonb)
                   FROM prefixroute._rules r JOIN pg_namespace n ON n.oid = r.schema
                  WHERE r.opclass = after.opclass),
        'shards', ARRAY(
            SELECT s FROM (SELECT prefixroute._transfer_servers(plan, 'old')
                           UNION SELECT prefixroute._transfer_servers(plan, 'new')
                           UNION SELECT unnest(prefixroute._servers(t)) FROM unnest(tables) t
                                  WHERE request.kind = 'override') used (s)
             WHERE s IS NOT NULL ORDER BY s COLLATE "C"),
        'tables', (
            SELECT jsonb_object_agg(r.tbl, jsonb_build_object(
                       'key_column', r.key_column,
                       'columns', prefixroute._column_list(r.tbl, ARRAY(
                           SELECT a.attnum FROM pg_attribute a
                            WHERE a.attrelid = r.tbl AND a.attnum > 0 AND NOT a.attisdropped
                              AND a.attgenerated = '' ORDER BY a.attnum)),
                       'family', prefixroute._group_of(r.tbl),
                       'ddl', prefixroute._remote_table_ddl(r.tbl, quote_ident(r.key_column),
                                                            true)))
              FROM prefixroute._routed r WHERE r.tbl = ANY (tables)),
        'access', (
            SELECT jsonb_object_agg(n.n, prefixroute._access_on(prefixroute._local_leaf(o),
                                                                n.server))
              FROM prefixroute._part_leaves(plan, 'new') n
              JOIN prefixroute._part_leaves(plan, 'old') o ON o.n = n.model
             WHERE n.server IS NOT NULL));
END
$$;

CREATE FUNCTION prefixroute._call_with_plan(server text, call text, plan jsonb) RETURNS text
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    RETURN prefixroute._on_server(server, call,
                                  (plan || jsonb_build_object('server', server))::text);

CREATE FUNCTION prefixroute._said_of(server text, sentences text[]) RETURNS text[]
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL SAFE
    RETURN ARRAY(SELECT concat('On server ' || quote_ident(server) || ': ', s)
                   FROM unnest(sentences) s);

-- Whether the shards can take part at all.  Asked once, before a job starts.
CREATE FUNCTION prefixroute._require_fit_shards(action text, plan jsonb) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    shards constant text[] := ARRAY(SELECT prefixroute._transfer_servers(plan, 'shards'));
BEGIN
    -- The answer depends only on a table's collations.
    PERFORM prefixroute._require_fit_servers(action, shards, min(t::oid))
       FROM unnest(prefixroute._changed_tables(plan)) t
      GROUP BY ARRAY(SELECT DISTINCT a.attcollation FROM pg_attribute a
                      WHERE a.attrelid = t AND a.attcollation NOT IN (0, 'default'::regcollation)
                      ORDER BY 1);
    PERFORM prefixroute._refuse(action, ARRAY(
        SELECT format('On server %I, prefixroute does not speak protocol 2.  Update it.', s)
          FROM unnest(shards) s
         WHERE CASE prefixroute._on_server(
                        s, 'SELECT extversion FROM pg_extension WHERE extname = ''prefixroute''')
               WHEN '1.0' THEN true
               ELSE 2 <> ALL (prefixroute._on_server(
                        s, 'SELECT prefixroute.shard_protocols()')::integer[]) END));
END
$$;

-- Plans a request with every server that it concerns, and raises for all that stands in its way.
-- "job" is 0 for one that is about to start.
CREATE FUNCTION prefixroute._plan_transfer(request prefixroute._request, job integer) RETURNS jsonb
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off SET quote_all_identifiers = off
    SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    token constant text := (SELECT j.part->>'token' FROM prefixroute._jobs j WHERE j.id = job);
    tables regclass[];
    plan jsonb;
    server text;
    survey jsonb;
    shapes jsonb := '{}'::jsonb;
    definitions jsonb := '[]'::jsonb;
    obstacles text[];
BEGIN
    PERFORM prefixroute._require_transfer_rights(request.action),
            prefixroute._check_request(request);
    tables := prefixroute._tables_of(request);
    PERFORM prefixroute._refuse(request.action, ARRAY(
        SELECT prefixroute._job_obstacles(request, tables, job)
        UNION ALL
        SELECT format('Table %s uses the rule on an expression or one of several columns.', t)
          FROM unnest(tables) t WHERE t NOT IN (SELECT r.tbl FROM prefixroute._routed r)
        UNION ALL
        SELECT prefixroute._faults(tables, 'other session')
        UNION ALL
        SELECT prefixroute._table_obstacles(tables, false)
        UNION ALL
        SELECT prefixroute._trust_obstacles(request.tbl, tables)));
    plan := prefixroute._draft_transfer(request, tables);
    PERFORM prefixroute._check_body(plan->'rule'->>'new_body');
    IF job = 0 THEN
        PERFORM prefixroute._require_fit_shards(request.action, plan);
    END IF;

    obstacles := ARRAY(SELECT prefixroute._coordinator_obstacles(plan)
                       UNION ALL SELECT prefixroute._bypassed_triggers(plan));
    FOR server IN SELECT NULL UNION ALL SELECT prefixroute._transfer_servers(plan, 'shards') LOOP
        survey := prefixroute._call_with_plan(server, 'SELECT prefixroute._survey_part($1::jsonb)',
                                              plan || jsonb_build_object('token', token))::jsonb;
        shapes := shapes || (survey->'shapes');
        definitions := definitions || (survey->'definitions');
        obstacles := obstacles || prefixroute._said_of(
            server, ARRAY(SELECT jsonb_array_elements_text(survey->'obstacles'))) || ARRAY(
            SELECT unnest(coalesce(
                       prefixroute._differences(server, prefixroute._shard_facts(t, server),
                                                survey->'facts'->t::text),
                       ARRAY(SELECT format('On server %I, table %s is missing.', server, t)
                              WHERE server = ANY (prefixroute._servers(t)))))
              FROM unnest(tables) t WHERE server IS NOT NULL);
    END LOOP;

    -- A row that is sorted anew must find, where it lands, the constraints that it has met.
    PERFORM prefixroute._refuse(request.action, obstacles || ARRAY(
        SELECT format('The partitions of %s differ in their foreign keys or unique indexes.', o.tbl)
          FROM prefixroute._part_leaves(plan, 'old') o WHERE request.kind <> 'place' GROUP BY o.tbl
        HAVING count(DISTINCT ARRAY(
                   SELECT k - 'name' FROM jsonb_array_elements(shapes->o.n::text->'keys') k
                   UNION
                   SELECT i->'definition' FROM jsonb_array_elements(shapes->o.n::text->'indexes') i
                    WHERE (i->'definition'->'is_unique')::boolean ORDER BY 1)) > 1));
    plan := plan || jsonb_build_object(
        'shapes', shapes, 'definitions', definitions,
        'server_oids', (SELECT jsonb_object_agg(s.srvname, s.oid) FROM pg_foreign_server s
                         WHERE plan->'shards' ? s.srvname));
    PERFORM prefixroute._refuse(request.action, ARRAY(
        SELECT unnest(prefixroute._said_of(s, prefixroute._call_with_plan(
                   s, format('SELECT prefixroute._try_part($1::jsonb, %L)',
                             job = 0 AND s IS NOT NULL),
                   plan)::text[]))
          FROM (SELECT DISTINCT prefixroute._transfer_servers(plan, 'new')) used (s)));
    RETURN plan;
END
$$;

-- As _describe_job(), for a job that other servers take part in.
CREATE FUNCTION prefixroute._describe_transfers(kind text, tbl oid,
                                                requests prefixroute._request[]) RETURNS jsonb
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    request prefixroute._request;
    plan jsonb;
    tables oid[] := '{}'::oid[];
    sources oid[] := '{}'::oid[];
BEGIN
    PERFORM prefixroute._check_range('requests', cardinality(requests), 1, 2),
            prefixroute._require_transfer_rights((requests[1]).action);
    FOREACH request IN ARRAY requests LOOP
        CONTINUE WHEN prefixroute._is_done(request);
        plan := prefixroute._plan_transfer(request, 0);
        PERFORM prefixroute._warn_of_unmapped_roles(plan) WHERE request.kind = 'place';
        tables := tables || prefixroute._tables_of(request)::oid[];
        sources := sources || ARRAY(
            SELECT prefixroute._local_leaf(o)::oid FROM prefixroute._part_leaves(plan, 'old') o);
    END LOOP;
    RETURN prefixroute._job_record(kind, tbl, requests, tables, sources) || '{"is_sharded": true}';
END
$$;

CREATE FUNCTION prefixroute._begin_shard_parts(token text, plan jsonb) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT prefixroute._list_extension(s) FROM prefixroute._transfer_servers(plan, 'receivers') s;
    SELECT prefixroute._call_with_plan(s, format('SELECT prefixroute._begin_part(%L, $1)', token),
                                       plan)
      FROM prefixroute._transfer_servers(plan, 'shards') s;
END;
