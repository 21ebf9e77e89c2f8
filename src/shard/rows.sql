-- Reading an old leaf's rows in batches, and writing those to the new leaves.  See rows.c.

-- Under these settings every value's text is exact, and means the same on every server.
CREATE FUNCTION prefixroute._pack_rows(cursor refcursor, body text, bounds integer[]) RETURNS text
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres
    SET extra_float_digits = 3 SET lc_monetary = 'C' SET bytea_output = hex
    AS 'MODULE_PATHNAME', 'prefixroute_pack_rows';

CREATE FUNCTION prefixroute._load_rows(tbl regclass, columns text, data text) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE
    SET DateStyle = ISO SET IntervalStyle = postgres SET lc_monetary = 'C' SET array_nulls = on
    SET xmloption = content
    AS 'MODULE_PATHNAME', 'prefixroute_load_rows';

REVOKE ALL ON FUNCTION prefixroute._pack_rows, prefixroute._load_rows FROM PUBLIC;

-- The next batch of an old leaf's rows (see transfer.h).  A round empties the log, and gives its
-- keys to delete, and then the rows that have them now.  That is one statement, and so one
-- snapshot, with all deletes first: a unique value may have passed from one row to another.
CREATE FUNCTION prefixroute._read_part(token text, source integer, is_round boolean) RETURNS text
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off SET row_security = off
AS $$
DECLARE
    part constant jsonb := (prefixroute._job_of_part(token)).part;
    old constant prefixroute._part_leaf := jsonb_populate_record(NULL::prefixroute._part_leaf,
                                                                 part->'old'->(source - 1));
    leaf constant regclass := format('%I.%I', old.schema, old.name)::regclass;
    logs constant oid[] := prefixroute._part_logs(token, leaf, NOT is_round)::oid[];
    key constant text := part->'tables'->old.tbl->>'key_column';
    columns constant text := part->'tables'->old.tbl->>'columns';
    rows refcursor := 'prefixroute_rows'::refcursor;
BEGIN
    IF EXISTS (SELECT FROM pg_cursors c WHERE c.name = rows::text) THEN
        NULL;
    ELSIF is_round THEN
        OPEN rows NO SCROLL FOR EXECUTE (
            SELECT format($query$
                WITH %s, keys AS MATERIALIZED (
                    SELECT DISTINCT value1::text AS key FROM (%s) entries)
                SELECT true, k.key, t.* FROM keys k LEFT JOIN (SELECT %s FROM %s LIMIT 0) t ON true
                UNION ALL
                SELECT false, k.key, t.*
                  FROM keys k, LATERAL (SELECT %3$s FROM %4$s t WHERE t.%I = k.key OFFSET 0) t
                $query$,
                string_agg(format('log%s AS (DELETE FROM %s RETURNING value1)', log, log::regclass),
                           ', '),
                string_agg('TABLE log' || log, ' UNION ALL '), columns, leaf, key)
              FROM unnest(logs) log);
    ELSE
        OPEN rows NO SCROLL FOR EXECUTE
            format('SELECT false, %I::text, %s FROM %s', key, columns, leaf);
    END IF;
    RETURN prefixroute._pack_rows(rows, part->'rule'->>'new_body', ARRAY(
        SELECT ARRAY[n.n, n.modulus, n.remainder] FROM prefixroute._part_leaves(part, 'new') n
         WHERE n.tbl = old.tbl));
END
$$;

CREATE FUNCTION prefixroute._write_part(token text, target integer, deletes boolean, data text)
    RETURNS boolean
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off SET row_security = off
AS $$
DECLARE
    job constant prefixroute._jobs := prefixroute._job_of_part(token);
    leaf constant regclass := prefixroute._staged(job.schema, target);
    tbl constant jsonb := job.part->'tables'->(job.part->'new'->(target - 1)->>'tbl');
BEGIN
    IF deletes THEN
        EXECUTE format('DELETE FROM %s WHERE %I = ANY ($1)', leaf, tbl->>'key_column')
            USING data::text[];
    ELSE
        PERFORM prefixroute._load_rows(leaf, tbl->>'columns', data);
    END IF;
    RETURN true;
END
$$;
