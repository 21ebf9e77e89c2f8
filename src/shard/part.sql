-- One database's part in a step between servers: see src/move/README.
--
-- The functions whose names end in _part, in any file, are protocol 2.  So are _part_log_is_short,
-- _hold_part_locks and the form of the plan.  Only a superuser can run them to their end.

-- A plan's old or new leaf.  "schema" and "name" are those on its server, which is NULL for the
-- coordinator.  A new leaf takes after the old one whose "n" is its "model".
CREATE TYPE prefixroute._part_leaf AS (
    n integer, tbl text, modulus integer, remainder integer, server text, schema text, name text,
    local_schema text, local_name text, model integer);

-- See part.c.
CREATE FUNCTION prefixroute._open_part(token text, job text, sources text, parents text)
    RETURNS oid
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_open_part';

CREATE FUNCTION prefixroute._log_part(token text) RETURNS boolean
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_log_part';

CREATE FUNCTION prefixroute._part_log_is_short(token text) RETURNS boolean
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE
    AS 'MODULE_PATHNAME', 'prefixroute_part_log_is_short';

CREATE FUNCTION prefixroute._check_part(token text) RETURNS boolean
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_check_part';

CREATE FUNCTION prefixroute._part_logs(token text, leaf regclass, is_copying boolean) RETURNS text
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_part_logs';

CREATE FUNCTION prefixroute._lock_part(token text, stage text) RETURNS boolean
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_lock_part';

CREATE FUNCTION prefixroute._hold_part_locks(token text, holds boolean) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_hold_part_locks';

CREATE FUNCTION prefixroute._close_part(token text) RETURNS boolean
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_close_part';

REVOKE ALL ON FUNCTION prefixroute._open_part, prefixroute._log_part,
                       prefixroute._part_log_is_short, prefixroute._check_part,
                       prefixroute._part_logs, prefixroute._lock_part, prefixroute._hold_part_locks,
                       prefixroute._close_part
    FROM PUBLIC;

-- "side" is old or new.
CREATE FUNCTION prefixroute._part_leaves(part jsonb, side text) RETURNS SETOF prefixroute._part_leaf
    LANGUAGE sql STABLE PARALLEL SAFE
BEGIN ATOMIC
    SELECT * FROM jsonb_populate_recordset(NULL::prefixroute._part_leaf, part->side);
END;

-- Those that this database stores.
CREATE FUNCTION prefixroute._own_leaves(part jsonb, side text) RETURNS SETOF prefixroute._part_leaf
    LANGUAGE sql STABLE PARALLEL SAFE
BEGIN ATOMIC
    SELECT * FROM prefixroute._part_leaves(part, side) l
     WHERE l.server IS NOT DISTINCT FROM part->>'server';
END;

-- The tables of this database whose partitions change.
CREATE FUNCTION prefixroute._changed_tables(part jsonb) RETURNS regclass[]
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT to_regclass(l.tbl)
                   FROM unnest(ARRAY['old', 'new']) side, prefixroute._part_leaves(part, side) l
                  WHERE (l.server = part->>'server') IS TRUE AND to_regclass(l.tbl) IS NOT NULL
                     OR part->>'server' IS NULL ORDER BY 1);
END
$$;

CREATE FUNCTION prefixroute._job_of_part(token text) RETURNS prefixroute._jobs
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN (SELECT j FROM prefixroute._jobs j WHERE j.part->>'token' = token);
END
$$;

CREATE FUNCTION prefixroute._record_part(job_schema oid, part jsonb) RETURNS void
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    RETURN prefixroute._run(ARRAY[format('COMMENT ON TABLE %s.prefixroute_progress IS %L',
                                         job_schema::regnamespace, part)]);

-- A leaf's table or foreign table on the coordinator, while it has one.
CREATE FUNCTION prefixroute._local_leaf(leaf prefixroute._part_leaf) RETURNS regclass
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL SAFE
    RETURN to_regclass(format('%I.%I', leaf.local_schema, leaf.local_name));

-- A new leaf, before the switch.
CREATE FUNCTION prefixroute._staged(job_schema oid, n integer) RETURNS regclass
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN format('%s.new_%s', job_schema::regnamespace, n)::regclass;

-- An old leaf, between the seal and the switch.
CREATE FUNCTION prefixroute._sealed_name(old prefixroute._part_leaf, qualified boolean DEFAULT true)
    RETURNS text
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    RETURN CASE WHEN qualified THEN quote_ident(old.schema) || '.' ELSE '' END
           || quote_ident(prefixroute._free_name(0, old.name, '_sealed'));

CREATE FUNCTION prefixroute._rule_named(rule jsonb) RETURNS prefixroute._rules
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN (SELECT r FROM prefixroute._rules r
             WHERE r.schema = to_regnamespace(quote_ident(rule->>'schema'))
               AND r.name = rule->>'name');
END
$$;

-- Gives the rule a body under which every row is in its place already.
CREATE FUNCTION prefixroute._set_rule(rule jsonb, body jsonb) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    own constant prefixroute._rules := prefixroute._rule_named(rule);
BEGIN
    IF own.opclass IS NULL THEN
        PERFORM prefixroute._ensure_schema(rule->>'schema'),
                prefixroute._create_rule(quote_ident(rule->>'name'), rule->>'schema', body);
    ELSIF own.body::jsonb <> body THEN
        PERFORM prefixroute._lock_rule(own.opclass, true);
        PERFORM prefixroute._replace_rule(prefixroute._rule_functions(own), body::text, '{}', '{}');
        PERFORM prefixroute._mark_moved(t)
           FROM unnest(prefixroute._topmost(prefixroute._tables_of_rule(own.opclass))) t;
    END IF;
END
$$;

-- Waits until the session that last served this part is gone, and with it any commit under way.
CREATE FUNCTION prefixroute._await_part(token text) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    RETURN pg_advisory_lock(hashtextextended(token, 0));

-- The swap's locks, as _move_locks() gives them.
CREATE FUNCTION prefixroute._part_locks(token text)
    RETURNS TABLE (catalog oid, object oid, mode integer)
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    access_exclusive constant integer := 8;
    part constant jsonb := (prefixroute._job_of_part(token)).part;
    tables regclass[] := prefixroute._changed_tables(part);
    opclass oid;
BEGIN
    IF part->'rule'->'body' <> part->'rule'->'new_body' THEN
        opclass := (prefixroute._rule_named(part->'rule')).opclass;
        tables := prefixroute._tables_of_rule(opclass);
        RETURN QUERY SELECT 'pg_opclass'::regclass::oid, opclass, access_exclusive;
    END IF;
    RETURN QUERY SELECT 'pg_class'::regclass::oid, t::oid, access_exclusive
                   FROM unnest(prefixroute._with_partitions(tables)) t;
END
$$;
