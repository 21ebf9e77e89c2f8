-- Creating a routed table's partitions.

CREATE FUNCTION prefixroute._max_partitions() RETURNS integer
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN 8192;

CREATE FUNCTION prefixroute._check_partition_count(partitions integer) RETURNS void
    LANGUAGE sql IMMUTABLE CALLED ON NULL INPUT PARALLEL SAFE
    RETURN prefixroute._check_range('partitions', partitions, 1, prefixroute._max_partitions());

-- A name for a new relation: the stem and the suffix, numbered if that is taken.  A stem
-- that must be cut ends in a hash of itself, so that two long ones stay apart.
CREATE FUNCTION prefixroute._free_name(schema regnamespace, stem text, suffix text) RETURNS text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    attempt integer := 1;
    ending text := suffix;
    name text;
BEGIN
    LOOP
        name := stem || ending;
        FOR cut IN 1..length(stem) LOOP
            EXIT WHEN name::name::text = name;
            name := format('%s_%s%s', left(stem, -cut), to_hex(hashtext(stem COLLATE "C") & 65535), ending);
        END LOOP;
        EXIT WHEN NOT EXISTS (SELECT FROM pg_class c WHERE c.relnamespace = schema AND c.relname = name::name)
              AND NOT EXISTS (SELECT FROM pg_type t WHERE t.typnamespace = schema AND t.typname = name::name)
              AND NOT EXISTS (SELECT FROM pg_statistic_ext s WHERE s.stxnamespace = schema AND s.stxname = name::name);
        attempt := attempt + 1;
        ending := format('%s_%s', suffix, attempt);
    END LOOP;
    RETURN name;
END
$$;

-- TABLE_pMODULUS_REMAINDER.  With the modulus in it, a leaf's name does not pass to one of
-- its successors, which a concurrent pg_dump would take for it and find empty.
CREATE FUNCTION prefixroute._leaf_name(tbl regclass, schema regnamespace, modulus integer, remainder integer)
    RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN prefixroute._free_name(
        schema, (SELECT c.relname FROM pg_class c WHERE c.oid = tbl),
        format('_p%s_%s', modulus, lpad(remainder::text, length((modulus - 1)::text), '0')));

-- The foreign servers of a table's partitions.
CREATE FUNCTION prefixroute._servers(tbl regclass) RETURNS text[]
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN ARRAY(SELECT b.server::text FROM prefixroute._bounds(tbl) b WHERE b.server IS NOT NULL
                  GROUP BY b.server ORDER BY min(b.remainder));

CREATE FUNCTION prefixroute._server_of(leaf regclass) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT s.srvname FROM pg_foreign_table f JOIN pg_foreign_server s ON s.oid = f.ftserver
             WHERE f.ftrelid = leaf);

-- Whether a table is a shard's part of a sharded table.
CREATE FUNCTION prefixroute._is_shard(tbl regclass) RETURNS boolean
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN EXISTS (SELECT FROM pg_constraint k WHERE k.conrelid = tbl AND k.conname = 'prefixroute_shard');

-- After a move on a shard, its coordinator would look for rows where they no longer are.
CREATE FUNCTION prefixroute._shard_obstacles(tables regclass[]) RETURNS SETOF text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT format('Table %s is a shard, whose rule and partitions must match its coordinator''s.', t)
      FROM unnest(tables) t WHERE prefixroute._is_shard(t);
END;

-- The statements that create one partition, with its table's schema, persistence and owner.
CREATE FUNCTION prefixroute._partition_ddl(tbl regclass, modulus integer, remainder integer,
                                           server text DEFAULT NULL)
    RETURNS text
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    RETURN (
        SELECT format('CREATE %sTABLE %s PARTITION OF %s FOR VALUES WITH (MODULUS %s, REMAINDER %s)%s;',
                      CASE WHEN server IS NOT NULL THEN 'FOREIGN '
                           WHEN c.relpersistence = 't' THEN 'TEMPORARY '
                           WHEN c.relpersistence = 'u' THEN 'UNLOGGED ' END,
                      leaf, tbl, modulus, remainder,
                      ' SERVER ' || quote_ident(server)
                          || format(' OPTIONS (schema_name %L, table_name %L)', n.nspname, name))
               || CASE WHEN pg_get_userbyid(c.relowner) = current_user THEN ''
                       ELSE format(' ALTER TABLE %s OWNER TO %s;', leaf, c.relowner::regrole) END
          FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace,
               prefixroute._leaf_name(tbl, c.relnamespace, modulus, remainder) name,
               format('%I.%I', n.nspname, name) leaf
         WHERE c.oid = tbl);

CREATE FUNCTION prefixroute.create_partitions(tbl regclass, partitions integer DEFAULT NULL,
                                              colocate_with regclass DEFAULT NULL, servers text[] DEFAULT NULL)
    RETURNS integer
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    routing constant prefixroute._routed := prefixroute._routing(tbl);
    bound record;
    created integer := 0;
BEGIN
    PERFORM prefixroute._require_owner(tbl);
    IF NOT (SELECT c.collisdeterministic FROM pg_collation c WHERE c.oid = routing.key_collation) THEN
        RAISE EXCEPTION 'cannot route a key with nondeterministic collation %',
                        routing.key_collation::regcollation
            USING ERRCODE = 'feature_not_supported',
                  DETAIL = 'Equal keys could go to different partitions.',
                  HINT = 'Declare the key column with COLLATE "C".';
    END IF;
    IF servers IS NOT NULL THEN
        servers := prefixroute._check_servers(servers);
    END IF;
    IF colocate_with IS NULL THEN
        partitions := coalesce(partitions, 16);
        PERFORM prefixroute._check_partition_count(partitions);
        IF cardinality(servers) > partitions THEN
            RAISE EXCEPTION 'cannot spread % partitions over % servers', partitions, cardinality(servers)
                USING ERRCODE = 'invalid_parameter_value', HINT = 'Each server needs at least one partition.';
        END IF;
    ELSE
        PERFORM prefixroute._check_can_copy_bounds(tbl, colocate_with, partitions, servers);
        IF cardinality(prefixroute._servers(colocate_with)) > 0 THEN
            servers := prefixroute._check_servers(prefixroute._servers(colocate_with));
        END IF;
    END IF;

    EXECUTE format('LOCK TABLE ONLY %s IN ACCESS EXCLUSIVE MODE', tbl);
    IF EXISTS (SELECT FROM prefixroute._bounds(tbl)) THEN
        RAISE EXCEPTION 'table % already has partitions', tbl
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  HINT = 'prefixroute.advise() gives the SQL for any that are missing.';
    END IF;

    IF servers IS NOT NULL THEN
        PERFORM prefixroute._refuse(format('shard table %s', tbl), prefixroute._sharding_obstacles(tbl));
        -- As the shards' primary key will make it.
        EXECUTE format('ALTER TABLE %s ALTER %I SET NOT NULL', tbl, routing.key_column);
    END IF;

    FOR bound IN
        SELECT b.modulus, b.remainder, b.server::text FROM prefixroute._bounds(colocate_with) b
        UNION ALL
        SELECT partitions, r, servers[1 + r % cardinality(servers)]
          FROM generate_series(0, partitions - 1) r WHERE colocate_with IS NULL
    LOOP
        EXECUTE prefixroute._partition_ddl(tbl, bound.modulus, bound.remainder, bound.server);
        created := created + 1;
    END LOOP;
    IF servers IS NOT NULL THEN
        PERFORM prefixroute._create_shards(tbl);
    END IF;
    RETURN created;
END
$$;
COMMENT ON FUNCTION prefixroute.create_partitions IS
    'creates all the partitions of a routed table, and returns their number';

-- Raises unless tbl can take the bounds of model, and is then colocated with it.
CREATE FUNCTION prefixroute._check_can_copy_bounds(tbl regclass, model regclass, partitions integer,
                                                   servers text[])
    RETURNS void
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    count constant integer := cardinality(prefixroute._layout(model));
    used constant text[] := prefixroute._servers(model);
    problem text := prefixroute._rule_difference(tbl, model);
BEGIN
    problem := CASE
        WHEN problem IS NOT NULL THEN problem
        WHEN count = 0 THEN format('Table %s has no partitions.', model)
        WHEN count <> partitions
            THEN format('Table %s has %s partitions, not %s.', model, count, partitions)
        WHEN NOT (servers @> used AND servers <@ used)
            THEN format('Table %s is on servers %s, not %s.', model, used, servers)
        WHEN cardinality(used) > 0 AND EXISTS (SELECT FROM prefixroute._bounds(model) b WHERE b.server IS NULL)
            THEN format('Table %s has both local and foreign partitions.', model)
        WHEN prefixroute._is_shard(model)
            THEN format('Table %s is a shard: create both tables on its coordinator.', model)
    END;
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION 'cannot colocate % with %', tbl, model
            USING ERRCODE = 'invalid_parameter_value', DETAIL = problem,
                  HINT = 'Colocated tables have the same rule, bounds and servers.';
    END IF;
END
$$;

-- A sentence that says how two tables' rules differ, or NULL.
CREATE FUNCTION prefixroute._rule_difference(a regclass, b regclass) RETURNS text
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    RETURN (SELECT format('Table %s uses rule %s, but %s uses rule %s.',
                          a, prefixroute._rule_name(x.rule_schema, x.rule_name),
                          b, prefixroute._rule_name(y.rule_schema, y.rule_name))
              FROM prefixroute._routing(a) x, prefixroute._routing(b) y
             WHERE x.opclass <> y.opclass);

