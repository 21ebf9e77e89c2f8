-- Comparing a sharded table's shards with its coordinator.

CREATE FUNCTION prefixroute.check_shards(tbl regclass) RETURNS TABLE (server text, problem text)
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    problems text[];
    shard record;
    detail text;
BEGIN
    FOREACH server IN ARRAY prefixroute._shards_of(tbl) LOOP
        BEGIN
            problems := (prefixroute._survey_server(server, tbl)).problems;
            IF cardinality(problems) = 0 THEN
                shard := prefixroute._survey_shard(tbl, server);
                problems := CASE WHEN shard.has_table THEN shard.problems
                                 ELSE ARRAY[format('On server %I, table %s is missing.', server, tbl)] END;
            END IF;
        EXCEPTION WHEN connection_exception THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
            problems := ARRAY[format('Server %I cannot be reached: %s', server, split_part(detail, E'\n', 1))];
        END;
        RETURN QUERY SELECT server, unnest(problems);
    END LOOP;
    RETURN QUERY SELECT NULL::text, unnest(prefixroute._sharding_obstacles(tbl));
END
$$;
COMMENT ON FUNCTION prefixroute.check_shards IS 'how a table''s shards differ from what its coordinator expects';
