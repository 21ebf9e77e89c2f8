-- Families of tables that keep each prefix's rows side by side.

-- A sentence that says why two routed tables are not colocated, or NULL if they are.
CREATE FUNCTION prefixroute._colocation_difference(a regclass, b regclass) RETURNS text
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    RETURN coalesce(
        prefixroute._rule_difference(a, b),
        (SELECT CASE WHEN cardinality(x) <> cardinality(y)
                     THEN format('Table %s has %s partitions, but %s has %s.',
                                 a, cardinality(x), b, cardinality(y))
                     ELSE (SELECT format('Table %s has a partition with %s, but %s has none.',
                                         a, bound, b)
                             FROM unnest(x) bound WHERE bound <> ALL (y) LIMIT 1) END
           FROM prefixroute._layout(a) x, prefixroute._layout(b) y));

CREATE FUNCTION prefixroute.colocated(a regclass, b regclass) RETURNS boolean
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN prefixroute._colocation_difference(a, b) IS NULL;
COMMENT ON FUNCTION prefixroute.colocated IS
    'whether two routed tables have the same rule, bounds and servers';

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

    IF fk_column <> routing.key_column THEN
        EXECUTE format('ALTER TABLE %s ADD CONSTRAINT %I CHECK (%s.%I(%I::text) = %3$s.%4$I(%6$I::text))',
                       child, (fk_column || '_same_prefix')::name,
                       routing.rule_schema::regnamespace, routing.rule_name,
                       fk_column, routing.key_column);
    END IF;
    IF cardinality(prefixroute._servers(child)) > 0 THEN
        PERFORM prefixroute._add_shard_foreign_key(child, fk_column, parent, action);
    ELSE
        EXECUTE format('ALTER TABLE %s ADD FOREIGN KEY (%I) REFERENCES %s (%I) ON DELETE %s',
                       child, fk_column, parent, parent_key, action);
    END IF;
END
$$;
COMMENT ON FUNCTION prefixroute.add_foreign_key IS
    'adds a foreign key, and a CHECK that keeps it inside its prefix';

CREATE FUNCTION prefixroute._leaves(tbl regclass) RETURNS SETOF regclass
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_partitions_for';

CREATE FUNCTION prefixroute._run_on_partition(partition regclass, command text)
    RETURNS SETOF text
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE ROWS 1
    AS 'MODULE_PATHNAME', 'prefixroute_run_on_partition';

CREATE FUNCTION prefixroute._run_command(command text) RETURNS SETOF text
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE ROWS 1
    AS 'MODULE_PATHNAME', 'prefixroute_run_command';

CREATE FUNCTION prefixroute._needs_storage(partition regclass, command text) RETURNS boolean
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_needs_storage';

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

