-- The calls that take a local table or a sharded one, and so stand above both.

CREATE FUNCTION prefixroute.create_partitions(tbl regclass, partitions integer DEFAULT NULL,
                                              colocate_with regclass DEFAULT NULL, servers text[] DEFAULT NULL,
                                              schema name DEFAULT NULL)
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
        PERFORM prefixroute._refuse(format('shard table %s', tbl), prefixroute._sharding_obstacles(tbl) || ARRAY(
            SELECT 'Its partitions must be in its own schema.' WHERE schema IS NOT NULL));
        -- As the shards' primary key will make it.
        EXECUTE format('ALTER TABLE %s ALTER %I SET NOT NULL', tbl, routing.key_column);
    END IF;

    FOR bound IN
        SELECT b.modulus, b.remainder, b.server::text FROM prefixroute._bounds(colocate_with) b
        UNION ALL
        SELECT partitions, r, servers[1 + r % cardinality(servers)]
          FROM generate_series(0, partitions - 1) r WHERE colocate_with IS NULL
    LOOP
        EXECUTE prefixroute._partition_ddl(tbl, bound.modulus, bound.remainder, bound.server,
                                           quote_ident(schema)::regnamespace);
        created := created + 1;
    END LOOP;
    PERFORM prefixroute._limit_new_partitions(tbl), prefixroute._pass_on_replica_identity(tbl);
    IF servers IS NOT NULL THEN
        PERFORM prefixroute._create_shards(tbl);
    END IF;
    RETURN created;
END
$$;
COMMENT ON FUNCTION prefixroute.create_partitions IS
    'creates all the partitions of a routed table, and returns their number';

CREATE FUNCTION prefixroute.add_foreign_key(child regclass, fk_column name, parent regclass,
                                            on_delete text DEFAULT 'no action')
    RETURNS void
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    routing constant prefixroute._routed := prefixroute._routing(child);
    parent_key constant name := (prefixroute._routing(parent)).key_column;
    action constant text := upper(replace(on_delete, '_', ' ') COLLATE "C");
    difference constant text := prefixroute._colocation_difference(child, parent);
    prefixes text[];
    existing record;
BEGIN
    IF action IS NULL
       OR action NOT IN ('NO ACTION', 'RESTRICT', 'CASCADE', 'SET NULL', 'SET DEFAULT') THEN
        RAISE EXCEPTION 'invalid value for on_delete: %', quote_nullable(on_delete)
            USING ERRCODE = 'invalid_parameter_value',
                  HINT = 'Use no action, restrict, cascade, set null or set default.';
    END IF;
    IF difference IS NOT NULL THEN
        RAISE EXCEPTION 'tables % and % are not colocated', child, parent
            USING ERRCODE = 'invalid_parameter_value', DETAIL = difference,
                  HINT = 'Create the child''s partitions with colocate_with, or use a plain foreign key.';
    END IF;

    PERFORM prefixroute._key_column(child, fk_column);
    IF NOT (SELECT a.attnotnull FROM pg_attribute a
                WHERE a.attrelid = child AND a.attnum = routing.key_attnum) THEN
        RAISE EXCEPTION 'key column "%" of table % allows NULL', routing.key_column, child
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  DETAIL = 'A row with a NULL key would not be stored with its parent.',
                  HINT = 'Make the column NOT NULL, or the primary key.';
    END IF;

    -- Of two calls at once, the second finds what the first added.
    PERFORM prefixroute._require_owner(child);
    EXECUTE format('LOCK TABLE ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', child);

    -- The shards must enforce the CHECK before the coordinator may have it.
    IF cardinality(prefixroute._servers(child)) > 0 THEN
        PERFORM prefixroute._add_shard_foreign_key(child, fk_column, parent, action);
    END IF;
    IF fk_column <> routing.key_column THEN
        prefixes := prefixroute._prefix_calls(child, fk_column);
        SELECT * INTO existing FROM prefixroute._same_prefix_checks(child, fk_column) k
         ORDER BY k.convalidated DESC LIMIT 1;
        IF NOT FOUND THEN
            EXECUTE format('ALTER TABLE %s ADD CONSTRAINT %I CHECK (%s = %s)',
                           child, (fk_column || '_same_prefix')::name, prefixes[1], prefixes[2]);
        ELSIF NOT existing.convalidated THEN
            EXECUTE format('ALTER TABLE %s VALIDATE CONSTRAINT %I', child, existing.conname);
        END IF;
    END IF;
    IF cardinality(prefixroute._servers(child)) > 0 THEN
        RETURN;
    END IF;

    SELECT k.conname, k.convalidated, a.on_delete INTO existing
      FROM pg_constraint k
      JOIN (VALUES ('a', 'NO ACTION'), ('r', 'RESTRICT'), ('c', 'CASCADE'), ('n', 'SET NULL'),
                   ('d', 'SET DEFAULT')) a (code, on_delete) ON a.code = k.confdeltype::text
     WHERE k.conrelid = child AND k.confrelid = parent
       AND k.conkey = ARRAY[(prefixroute._key_column(child, fk_column)).attnum]
       AND k.confkey = ARRAY[(prefixroute._routing(parent)).key_attnum]
       AND NOT to_jsonb(k) @> '{"conenforced": false}'
     ORDER BY a.on_delete = action DESC, k.convalidated DESC, k.conname LIMIT 1;
    IF existing.on_delete IS DISTINCT FROM action THEN
        IF FOUND THEN
            RAISE WARNING 'adding a second foreign key on column "%" of table %', fk_column, child
                USING DETAIL = format('Constraint "%s" is ON DELETE %s, and both will apply.',
                                      existing.conname, existing.on_delete),
                      HINT = 'Drop one of them.  A foreign key is adopted if on_delete matches it.';
        END IF;
        EXECUTE format('ALTER TABLE %s ADD FOREIGN KEY (%I) REFERENCES %s (%I) ON DELETE %s',
                       child, fk_column, parent, parent_key, action);
    ELSIF NOT existing.convalidated THEN
        EXECUTE format('ALTER TABLE %s VALIDATE CONSTRAINT %I', child, existing.conname);
    END IF;
END
$$;
COMMENT ON FUNCTION prefixroute.add_foreign_key IS
    'adds or adopts a foreign key, and a CHECK that keeps it inside its prefix';

-- The command sees the caller's search path, so every name here is qualified.
CREATE FUNCTION prefixroute._run_on_leaves(leaves regclass[], command text, on_shard boolean)
    RETURNS TABLE (leaf regclass, result text)
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
AS $$
DECLARE
    sent pg_catalog.regclass[];
BEGIN
    FOREACH leaf IN ARRAY leaves LOOP
        IF prefixroute._server_of(leaf) IS NOT NULL
           AND coalesce(on_shard, prefixroute._needs_storage(leaf, command)) THEN
            PERFORM prefixroute._require_owner(leaf);
            sent := pg_catalog.array_append(sent, leaf);
        ELSE
            RETURN QUERY SELECT leaf, prefixroute._run_on_partition(leaf, command);
        END IF;
    END LOOP;
    IF sent IS NOT NULL THEN
        RETURN QUERY SELECT * FROM prefixroute._on_shard_leaves(
            sent, 'SELECT prefixroute._run_on_partition(%L, %L)', command, pg_catalog.current_setting('search_path'));
    END IF;
END
$$;

CREATE FUNCTION prefixroute.for_each_partition(tbl regclass, command text, prefix text DEFAULT NULL,
                                               on_shard boolean DEFAULT NULL)
    RETURNS TABLE (partition regclass, result text)
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT prefixroute._require('tbl', tbl), prefixroute._require('command', command);
    SELECT r.leaf, r.result
      FROM prefixroute._run_on_leaves(ARRAY(SELECT prefixroute._leaves(tbl) WHERE prefix IS NULL
                                            UNION ALL SELECT prefixroute.partitions_for(tbl, prefix)),
                                      command, on_shard) r;
END;
COMMENT ON FUNCTION prefixroute.for_each_partition IS
    'runs a command on each leaf partition, with {partition} replaced';

CREATE FUNCTION prefixroute.distribution(tbl regclass, sample numeric DEFAULT NULL)
    RETURNS TABLE (partition regclass, rows bigint, bytes bigint, prefixes bigint,
                   share numeric, bar text, estimated boolean)
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT h.bucket::regclass, h.rows,
           CASE WHEN prefixroute._server_of(h.bucket) IS NULL THEN pg_total_relation_size(h.bucket) ELSE s.bytes END,
           h.prefixes, h.share, h.bar, h.estimated
      FROM prefixroute._histogram(prefixroute._table_rows(tbl, sample),
                                  ARRAY(SELECT prefixroute._leaves(tbl)::oid), sample) h
      LEFT JOIN prefixroute._shard_sizes(tbl) s ON s.leaf = h.bucket
     ORDER BY h.ordinal;
END;
COMMENT ON FUNCTION prefixroute.distribution IS 'rows, bytes and prefixes in each leaf partition';
