-- What a move is asked to do, who may ask it, and what it locks.  See the README beside this.

CREATE TYPE prefixroute._request AS (
    kind text,              -- reshape, convert, unconvert, override or place
    action text,            -- for messages: "cannot <action>"
    tbl oid,                -- all but override
    opclass oid,            -- convert, override
    key_column name,        -- convert, as are the next three
    keep_unique boolean,
    key_collation oid,
    schema oid,
    moduli integer[],       -- reshape, convert, place: the bounds that the table is to have
    remainders integer[],
    replaces integer[],     -- reshape: the modulus and remainder of a partition that must exist
    changes jsonb,          -- override: see _changed_body()
    in_place boolean,       -- override: move single rows, rather than rebuild their partitions
    servers text[]);        -- place: the server for each of the bounds; NULL is this database

CREATE FUNCTION prefixroute._new_request(VARIADIC fields text[]) RETURNS prefixroute._request
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN jsonb_populate_record(NULL::prefixroute._request, jsonb_object(fields));

CREATE FUNCTION prefixroute._lock_rule(opclass oid, to_change boolean) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_lock_rule';

-- The server's version of a column is a counter in attoptions, since 15.20, and no option.
CREATE FUNCTION prefixroute._option_list(options text[], qualifier text DEFAULT '')
    RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT string_agg(format('%s%I = %L', qualifier, o.option_name, o.option_value),
                              ', ' ORDER BY o.option_name)
              FROM pg_options_to_table(options) o WHERE o.option_name <> 'pg_attver');

CREATE FUNCTION prefixroute._begin_move(dry_run boolean) RETURNS void
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM prefixroute._require('dry_run', dry_run);
    IF dry_run THEN
        RETURN;
    ELSIF current_setting('transaction_read_only')::boolean THEN
        RAISE EXCEPTION 'cannot move rows in a read-only transaction'
            USING ERRCODE = 'read_only_sql_transaction', HINT = 'Only dry_run works here.';
    ELSIF current_setting('transaction_isolation') !~ '^read ' THEN
        RAISE EXCEPTION 'rows can only be moved in a READ COMMITTED transaction'
            USING ERRCODE = 'invalid_transaction_state',
                  DETAIL = 'An older snapshot would miss rows that were committed since.',
                  HINT = 'Use BEGIN ISOLATION LEVEL READ COMMITTED.';
    END IF;
END
$$;

-- Checks that the caller may change the rule, and returns it.
CREATE FUNCTION prefixroute._rule_to_change(opclass oid) RETURNS prefixroute._rules
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    rule prefixroute._rules;
BEGIN
    PERFORM prefixroute._require_superuser('change a rule'), prefixroute._require('rule', opclass);
    SELECT r.* INTO rule FROM prefixroute._rules r WHERE r.opclass = _rule_to_change.opclass;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the rule no longer exists' USING ERRCODE = 'undefined_object';
    ELSIF rule.in_extension THEN
        RAISE EXCEPTION 'cannot change built-in rule "%"', rule.name
            USING ERRCODE = 'feature_not_supported',
                  DETAIL = 'Dumps leave out the definitions of an extension''s members.',
                  HINT = 'Make a rule with the same options with prefixroute.create_rule(), and '
                         'switch to it with prefixroute.convert_table(), which copies no rows.';
    END IF;
    RETURN rule;
END
$$;

-- Anyone can send any request, so everything that takes locks or plans starts with this.
CREATE FUNCTION prefixroute._check_request(request prefixroute._request) RETURNS void
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    kind constant "char" := (SELECT c.relkind FROM pg_class c WHERE c.oid = request.tbl);
    fault text;
BEGIN
    PERFORM prefixroute._require('action', request.action);
    IF request.kind = 'override' THEN
        PERFORM prefixroute._rule_to_change(request.opclass),
                prefixroute._require('changes', request.changes),
                prefixroute._require('in_place', request.in_place);
        RETURN;
    ELSIF kind IS NULL THEN
        RAISE EXCEPTION 'cannot %, because the table no longer exists', request.action
            USING ERRCODE = 'undefined_table';
    END IF;

    PERFORM prefixroute._require_owner(request.tbl);
    IF request.kind = 'convert' THEN
        IF kind NOT IN ('r', 'p') THEN
            RAISE EXCEPTION '% is not a table', request.tbl::regclass
                USING ERRCODE = 'wrong_object_type',
                      HINT = 'Name an ordinary or partitioned table.';
        END IF;
        PERFORM prefixroute._key_column(request.tbl, request.key_column);
    ELSE
        PERFORM prefixroute._routing(request.tbl);
    END IF;

    fault := CASE
        WHEN request.kind = 'unconvert' AND num_nonnulls(request.key_collation, request.schema) = 0
            THEN NULL
        WHEN (request.kind IN ('reshape', 'convert', 'place')) IS NOT TRUE
            THEN 'Its kind is unknown.'
        WHEN request.kind = 'convert'
             AND NOT EXISTS (SELECT FROM prefixroute._rules r WHERE r.opclass = request.opclass)
            THEN 'Its rule does not exist.'
        WHEN request.kind <> 'convert' AND num_nonnulls(request.key_collation, request.schema) > 0
          OR request.key_collation NOT IN (SELECT c.oid FROM pg_collation c)
          OR request.schema NOT IN (SELECT n.oid FROM pg_namespace n)
            THEN 'Its collation or its schema does not exist.'
        WHEN (SELECT bool_and((w.modulus <= prefixroute._max_partitions()
                               AND w.remainder BETWEEN 0 AND w.modulus - 1) IS TRUE)
                     AND count(*) = count(DISTINCT w.*) AND count(*) <= prefixroute._max_partitions()
                FROM unnest(request.moduli, request.remainders) w (modulus, remainder)) IS NOT TRUE
            THEN 'Its bounds are invalid.' END;
    IF fault IS NOT NULL THEN
        RAISE EXCEPTION 'invalid request to %', request.action
            USING ERRCODE = 'invalid_parameter_value', DETAIL = fault;
    END IF;
END
$$;

-- A rule's body with changes such as {"acme": {"span": 3, "pin": null}}; null removes.
CREATE FUNCTION prefixroute._changed_body(body jsonb, changes jsonb) RETURNS jsonb
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
    RETURN (body - 'overrides') || coalesce((
        SELECT jsonb_build_object('overrides', jsonb_object_agg(key, merged))
          FROM jsonb_each(body->'overrides') old FULL JOIN jsonb_each(changes) new USING (key),
               jsonb_strip_nulls(coalesce(old.value, '{}') || coalesce(new.value, '{}')) whole,
               LATERAL (SELECT CASE WHEN whole->'span' = body->'span' THEN whole - 'span'
                                    ELSE whole END) m (merged)
         WHERE merged <> '{}'
        HAVING count(*) > 0), '{}');

-- The rule that places the rows once the request is done.
CREATE FUNCTION prefixroute._rule_after(request prefixroute._request, OUT kind text,
                                        OUT opclass oid, OUT hash_function oid, OUT body text)
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    kind := request.kind;
    opclass := CASE WHEN kind IN ('convert', 'override') THEN request.opclass
                    ELSE (prefixroute._routing(request.tbl)).opclass END;
    SELECT r.hash_function,
           coalesce(prefixroute._changed_body(r.body::jsonb, request.changes)::text, r.body)
      INTO hash_function, body FROM prefixroute._rules r WHERE r.opclass = _rule_after.opclass;
END
$$;

CREATE FUNCTION prefixroute._tables_of_rule(opclass oid) RETURNS regclass[]
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ARRAY(SELECT p.partrelid::regclass FROM pg_partitioned_table p
                  WHERE opclass = ANY (p.partclass) ORDER BY p.partrelid);

-- The tables that a request changes.
CREATE FUNCTION prefixroute._tables_of(request prefixroute._request) RETURNS regclass[]
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN CASE WHEN request.kind IN ('reshape', 'place') THEN prefixroute._group_of(request.tbl)
                WHEN request.kind = 'override' THEN prefixroute._tables_of_rule(request.opclass)
                ELSE ARRAY[request.tbl::regclass] END;
END
$$;

-- Do other servers take part?  The mover in src/shard then does the job.
CREATE FUNCTION prefixroute._spans_servers(requests prefixroute._request[]) RETURNS boolean
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN EXISTS (
        SELECT FROM unnest(requests) r
         WHERE r.kind = 'place' OR r.kind IN ('reshape', 'override') AND EXISTS (
                   SELECT FROM unnest(prefixroute._tables_of(r)) t
                     JOIN pg_inherits i ON i.inhparent = t
                     JOIN pg_foreign_table f ON f.ftrelid = i.inhrelid));

-- The partitions that share a slot with one of these bounds, and have none of them.  Two
-- bounds share a slot if their remainders agree modulo the greatest divisor of their moduli.
CREATE FUNCTION prefixroute._overlapping(tbl regclass, moduli integer[], remainders integer[])
    RETURNS TABLE (partition regclass, modulus integer, remainder integer, is_merged boolean)
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET enable_nestloop = off SET jit = off
AS $$
BEGIN
    RETURN QUERY
        WITH wanted AS (SELECT * FROM unnest(moduli, remainders) w (m, r)
        ), old AS MATERIALIZED (
            SELECT b.partition AS p, b.modulus AS m, b.remainder AS r, b.ordinality AS n
              FROM prefixroute._bounds(tbl) WITH ORDINALITY b
             WHERE NOT EXISTS (SELECT FROM wanted w WHERE w.m = b.modulus AND w.r = b.remainder)
        ), classes AS MATERIALIZED (
            SELECT o.m, gcd(o.m, w.m) AS divisor, w.r % gcd(o.m, w.m) AS r,
                   bool_or(w.m % o.m <> 0) AS merges
              FROM (SELECT DISTINCT old.m FROM old) o, wanted w GROUP BY 1, 2, 3)
        SELECT o.p, o.m, o.r, bool_or(c.merges)
          FROM old o JOIN (SELECT DISTINCT classes.m, classes.divisor FROM classes) d ON d.m = o.m
          JOIN classes c ON c.m = o.m AND c.divisor = d.divisor AND c.r = o.r % d.divisor
         GROUP BY o.n, o.p, o.m, o.r ORDER BY o.n;
END
$$;

-- The foreign keys that lead into or out of the tables, declared on them or above them.
CREATE FUNCTION prefixroute._foreign_keys(tables regclass[])
    RETURNS TABLE (referencing regclass, referenced regclass, leads_in boolean, leads_out boolean)
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT k.conrelid::regclass, k.confrelid::regclass, k.confrelid = ANY (related::oid[]),
           k.conrelid = ANY (related::oid[])
      FROM pg_constraint k, prefixroute._with_ancestors(tables) related
     WHERE k.contype = 'f' AND k.conparentid = 0
       AND (k.conrelid = ANY (related::oid[]) OR k.confrelid = ANY (related::oid[]));
END;

-- The locks for a stage, "writes" or "swap", in the order in which they are first tried.  The
-- modes are core's numbers.  At the far end of a foreign key they are those that attaching or
-- dropping a partition takes.
CREATE FUNCTION prefixroute._move_locks(request prefixroute._request, stage text)
    RETURNS TABLE (catalog oid, object oid, mode integer)
    LANGUAGE plpgsql STABLE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    access_share constant integer := 1;
    share_row_exclusive constant integer := 6;
    access_exclusive constant integer := 8;
    -- A weaker lock would not reach standbys, whose queries would prune by the old rule.
    strong constant integer :=
        CASE WHEN stage = 'swap' OR request.kind = 'override' THEN access_exclusive ELSE 7 END;
    tables regclass[];
    key_tables regclass[];
    replaced regclass[];
BEGIN
    PERFORM prefixroute._check_request(request), prefixroute._begin_move(false);
    RETURN QUERY
        SELECT 'pg_opclass'::regclass::oid, (prefixroute._rule_after(request)).opclass,
               CASE request.kind WHEN 'override' THEN access_exclusive ELSE access_share END;

    -- Another role's table is refused later, so there is no call to stop its writes.
    tables := ARRAY(SELECT c.oid FROM pg_class c
                     WHERE c.oid = ANY (prefixroute._tables_of(request)::oid[])
                       AND pg_has_role(c.relowner, 'USAGE'));
    key_tables := ARRAY(SELECT k.key_table FROM prefixroute._key_tables k
                         WHERE k.tbl = ANY (tables) AND request.kind = 'unconvert');
    replaced := CASE request.kind WHEN 'reshape' THEN ARRAY(
        SELECT o.partition
          FROM unnest(tables) t, prefixroute._overlapping(t, request.moduli, request.remainders) o)
        ELSE tables END;
    RETURN QUERY
        WITH keys AS (SELECT * FROM prefixroute._foreign_keys(tables || key_tables)
                       WHERE request.in_place IS NOT TRUE)
        SELECT c.tableoid, c.oid, max(l.mode)
          FROM (SELECT unnest(tables || key_tables || prefixroute._with_partitions(replaced)), strong
                UNION ALL
                SELECT unnest(CASE WHEN request.kind IN ('convert', 'unconvert')
                                   THEN prefixroute._with_partitions(ARRAY[k.referencing])
                                   ELSE ARRAY[k.referencing] END), strong
                  FROM keys k WHERE k.leads_in
                UNION ALL
                SELECT unnest(prefixroute._with_partitions(ARRAY[k.referenced])),
                       share_row_exclusive
                  FROM keys k WHERE k.leads_out AND stage = 'swap') l (member, mode)
          JOIN pg_class c ON c.oid = l.member
         GROUP BY c.tableoid, c.oid, c.relispartition, c.relkind
         ORDER BY c.relispartition, c.relispartition AND c.relkind <> 'p', c.oid;
END
$$;
