-- The start of a step between servers: the tables, and the new leaves in a job's schema.

-- Gives a shard the rule and those of the tables that it lacks, with no partitions.
CREATE FUNCTION prefixroute._create_parents(part jsonb) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
    SET standard_conforming_strings = on
AS $$
DECLARE
    new prefixroute._part_leaf;
    shape jsonb;
    access jsonb;
    grants jsonb;
    tbl regclass;
BEGIN
    PERFORM prefixroute._set_rule(part->'rule', part->'rule'->'body');
    FOR new IN SELECT * FROM prefixroute._own_leaves(part, 'new') LOOP
        access := part->'access'->new.n::text;
        shape := part->'shapes'->new.model::text;
        PERFORM prefixroute._ensure_schema(new.schema);
        IF to_regclass(new.tbl) IS NULL THEN
            EXECUTE part->'tables'->new.tbl->>'ddl';
            tbl := new.tbl::regclass;
            PERFORM prefixroute._run(ARRAY(
                SELECT prefixroute._shard_check_ddl(tbl, NULL)
                UNION ALL
                SELECT prefixroute._index_ddl(tbl, i->>'name', i)
                  FROM prefixroute._lacking_indexes(tbl, shape->'indexes') i WHERE i ? 'name'
                UNION ALL
                SELECT o->>'ddl' FROM jsonb_array_elements(shape->'objects') o
                 WHERE o->>'label' NOT IN (SELECT x.label FROM prefixroute._table_objects(tbl) x)
                UNION ALL
                SELECT format('ALTER TABLE %s OWNER TO %I', tbl, r.rolname)
                  FROM pg_roles r WHERE r.rolname = access->>'owner'));
            grants := (access->'table_grants') || (shape->'table_grants');
            PERFORM prefixroute._grant_to_roles(tbl, grants),
                    prefixroute._grant_usage((prefixroute._stored_name(tbl)).schema, grants);
        END IF;
        PERFORM prefixroute._grant_usage(new.schema, (access->'grants') || (shape->'grants'));
    END LOOP;
END
$$;

-- Creates a new leaf in a job's schema, empty and with no indexes yet.
CREATE FUNCTION prefixroute._stage_leaf(part jsonb, new prefixroute._part_leaf, job_schema oid)
    RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    shape constant jsonb := part->'shapes'->new.model::text;
    parent constant pg_class := (SELECT c FROM pg_class c WHERE c.oid = new.tbl::regclass);
    leaf regclass;
BEGIN
    PERFORM prefixroute._run(ARRAY[format(
        'CREATE TABLE %s.new_%s (LIKE %s INCLUDING DEFAULTS INCLUDING CONSTRAINTS '
        'INCLUDING GENERATED INCLUDING STORAGE INCLUDING COMPRESSION) %s %s',
        job_schema::regnamespace, new.n, new.tbl, 'WITH (' || nullif(shape->>'options', '') || ')',
        (SELECT format('TABLESPACE %I', s.spcname) FROM pg_tablespace s
          WHERE s.oid = parent.reltablespace))]);
    leaf := prefixroute._staged(job_schema, new.n);
    EXECUTE prefixroute._alter_ddl(leaf, array_remove(ARRAY[
        format('OWNER TO %s', parent.relowner::regrole),
        CASE WHEN new.server IS NOT NULL THEN 'DROP CONSTRAINT prefixroute_shard' END,
        CASE parent.relreplident WHEN 'f' THEN 'REPLICA IDENTITY FULL' END], NULL)
        || prefixroute._row_security_actions(ARRAY[parent.oid::regclass]));
    PERFORM prefixroute._set_grants(leaf, NULL);
    PERFORM prefixroute._grant_to_roles(
        leaf, (part->'access'->new.n::text->'grants') || (shape->'grants'))
      WHERE new.server IS NOT NULL;
END
$$;

-- A new leaf gets its table's indexes, which ATTACH PARTITION adopts, and any others of its model.
CREATE FUNCTION prefixroute._index_leaf(part jsonb, new prefixroute._part_leaf, job_schema oid)
    RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
    SET standard_conforming_strings = on SET default_tablespace = ''
AS $$
DECLARE
    leaf constant regclass := prefixroute._staged(job_schema, new.n);
    index jsonb;
BEGIN
    FOR index IN
        SELECT jsonb_array_elements(prefixroute._index_shapes(new.tbl::regclass))
        UNION ALL
        SELECT prefixroute._lacking_indexes(new.tbl::regclass,
                                            part->'shapes'->new.model::text->'indexes')
    LOOP
        EXECUTE prefixroute._index_ddl(
            leaf, prefixroute._free_ending(job_schema, new.name, index->>'ending'), index);
    END LOOP;
    EXECUTE format('ANALYZE %s', leaf);
END
$$;

CREATE FUNCTION prefixroute._index_part(token text) RETURNS boolean
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT prefixroute._index_leaf(j.part, leaf, j.schema)
      FROM prefixroute._job_of_part(token) j, prefixroute._own_leaves(j.part, 'new') leaf;
    SELECT true;
END;

-- What keeps this database from taking its new leaves, now that their shapes are known.  With
-- "rehearses", it makes an empty one for each table and rolls that back, to find what is missing.
CREATE FUNCTION prefixroute._try_part(part jsonb, rehearses boolean) RETURNS text[]
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    obstacles text[];
    new prefixroute._part_leaf;
BEGIN
    obstacles := ARRAY(
        WITH pairs AS (SELECT DISTINCT to_regclass(n.tbl) AS tbl,
                              part->'shapes'->n.model::text AS shape
                         FROM prefixroute._own_leaves(part, 'new') n
                        WHERE to_regclass(n.tbl) IS NOT NULL)
        SELECT format('Table %s has foreign key %I, which the rows that would come were not '
                      'checked against.', p.tbl, k.name)
          FROM pairs p, prefixroute._key_shapes(p.tbl) k
         WHERE NOT p.shape->'keys' @> jsonb_build_array(to_jsonb(k) - 'name')
        UNION ALL
        SELECT format('Table %s lacks %s, which it has where the rows are now.', p.tbl, o->>'label')
          FROM pairs p, jsonb_array_elements(p.shape->'objects') o
         WHERE o->>'label' NOT IN (SELECT own.label FROM prefixroute._table_objects(p.tbl) own)
        UNION ALL
        SELECT prefixroute._definition_obstacles(part->'definitions'));
    IF obstacles <> '{}' OR NOT rehearses THEN
        RETURN obstacles;
    END IF;
    BEGIN
        PERFORM prefixroute._create_parents(part);
        CREATE SCHEMA prefixroute_move_0;
        FOR new IN SELECT DISTINCT ON (n.tbl) * FROM prefixroute._own_leaves(part, 'new') n LOOP
            PERFORM prefixroute._stage_leaf(part, new, to_regnamespace('prefixroute_move_0'));
            PERFORM prefixroute._index_leaf(part, new, to_regnamespace('prefixroute_move_0'));
        END LOOP;
        RAISE SQLSTATE 'PR000';
    EXCEPTION
        WHEN SQLSTATE 'PR000' THEN
            RETURN obstacles;
        WHEN syntax_error_or_access_rule_violation OR invalid_schema_name THEN
            RETURN ARRAY[format('The tables cannot be created: %s.', SQLERRM)];
    END;
END
$$;

CREATE FUNCTION prefixroute._begin_part(token text, part jsonb) RETURNS boolean
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    record text := '';
    job_schema oid;
    new prefixroute._part_leaf;
BEGIN
    IF part->>'server' IS NOT NULL THEN
        PERFORM prefixroute._await_part(token);
        PERFORM prefixroute._create_parents(part);
        record := jsonb_build_object(
            'kind', 'part of a coordinator''s move', 'tbl', tables[1], 'tables', tables,
            'role', (SELECT r.oid FROM pg_roles r WHERE r.rolname = current_user),
            'rows_total', 0, 'started_at', now(), 'requests', '{}')
          FROM CAST(prefixroute._changed_tables(part) AS oid[]) tables;
    END IF;
    job_schema := prefixroute._open_part(
        token, record,
        ARRAY(SELECT format('%I.%I', o.schema, o.name)::regclass::oid
                FROM prefixroute._own_leaves(part, 'old') o)::text,
        ARRAY(SELECT DISTINCT n.tbl::regclass::oid
                FROM prefixroute._own_leaves(part, 'new') n)::text);
    FOR new IN SELECT * FROM prefixroute._own_leaves(part, 'new') LOOP
        PERFORM prefixroute._stage_leaf(part, new, job_schema);
        PERFORM prefixroute._keep_out_of_dumps(prefixroute._staged(job_schema, new.n));
    END LOOP;
    -- Any role can read the record, but not the user mappings that "access" comes from.
    PERFORM prefixroute._record_part(
        job_schema, part - '{access,definitions}'::text[]
                    || jsonb_build_object('token', token, 'state', 'open'));
    RETURN true;
END
$$;
