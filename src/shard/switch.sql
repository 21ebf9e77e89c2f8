-- One database's change of partitions, at the end of a step between servers.  It scans nothing.
--
-- A table with a foreign partition can have no foreign key, and no unique constraint in each
-- prefix.  So its local leaves have those of their own, a foreign key leading from leaf to leaf.
-- Whatever all of a table's leaves have goes up to the table again.

-- See switch.c.
CREATE FUNCTION prefixroute._keep_out_of_dumps(tbl regclass) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE
    AS 'MODULE_PATHNAME', 'prefixroute_keep_out_of_dumps';

CREATE FUNCTION prefixroute._let_into_dumps(tbl regclass) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_let_into_dumps';

CREATE FUNCTION prefixroute._retire_leaf(leaf regclass, job_schema oid) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_retire_leaf';

CREATE FUNCTION prefixroute._admit_leaf(tbl regclass, leaf regclass, schema oid, name name,
                                        modulus integer, remainder integer) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_admit_leaf';

CREATE FUNCTION prefixroute._add_unchecked(command text) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_add_unchecked';

REVOKE ALL ON FUNCTION prefixroute._keep_out_of_dumps, prefixroute._let_into_dumps,
    prefixroute._retire_leaf, prefixroute._admit_leaf, prefixroute._add_unchecked FROM PUBLIC;

-- To a leaf's own foreign keys, a row that changes partition is deleted, so they would cascade.
-- Dumps name this function, so it must stay.
CREATE FUNCTION prefixroute._refuse_row_movement() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RAISE EXCEPTION 'new key for partition % belongs in another partition', TG_RELID::regclass
        USING ERRCODE = 'check_violation',
              HINT = 'In a sharded table, delete the row and insert it again.';
END
$$;
GRANT EXECUTE ON FUNCTION prefixroute._refuse_row_movement() TO PUBLIC;

-- Gives each of some stored leaves of a table a foreign key to the leaf with the same bounds.
CREATE FUNCTION prefixroute._add_leaf_keys(tbl regclass, leaves regclass[], name name,
                                           referenced regclass, definition text) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    pair record;
BEGIN
    FOR pair IN
        WITH pairs AS (
            SELECT own.partition AS child, other.partition AS parent, modulus, remainder
              FROM prefixroute._bounds(tbl) own
              LEFT JOIN prefixroute._bounds(referenced) other USING (modulus, remainder)
             WHERE own.partition = ANY (leaves)
        ), expressions AS MATERIALIZED (
            SELECT p.modulus, prefixroute._remainder_sql(referenced, 'NEW.', p.modulus) AS sql
              FROM pairs p GROUP BY p.modulus)
        SELECT * FROM pairs JOIN expressions USING (modulus)
    LOOP
        PERFORM prefixroute._add_unchecked(format('ALTER TABLE %s ADD CONSTRAINT %I %s', pair.child,
                                                  name, format(definition, pair.parent)));
        -- Triggers fire by name, and this one must see the key as the others leave it.
        EXECUTE format('CREATE OR REPLACE TRIGGER "~prefixroute_stay" BEFORE UPDATE ON %s '
                       'FOR EACH ROW WHEN (%s <> %s) '
                       'EXECUTE FUNCTION prefixroute._refuse_row_movement()',
                       pair.parent, pair.sql, pair.remainder);
    END LOOP;
END
$$;

CREATE FUNCTION prefixroute._drop_leaf_keys(leaves regclass[]) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM prefixroute._run(ARRAY(
        SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', k.conrelid::regclass, k.conname)
          FROM pg_constraint k
         WHERE k.conrelid = ANY (leaves::oid[]) AND k.contype = 'f' AND k.conparentid = 0));
END
$$;

-- Before a table gets its first foreign partition.  The leaves in "going" need no keys.
CREATE FUNCTION prefixroute._lower_constraints(tbl regclass, going regclass[]) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    key record;
BEGIN
    FOR key IN SELECT * FROM prefixroute._key_shapes(tbl) LOOP
        EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', tbl, key.name);
        PERFORM prefixroute._add_leaf_keys(
            tbl, ARRAY(SELECT b.partition FROM prefixroute._bounds(tbl) b
                        WHERE b.partition <> ALL (going)),
            key.name, key.referenced::regclass, key.definition);
    END LOOP;
    PERFORM prefixroute._run(ARRAY(
        SELECT format('DROP TRIGGER %I ON %s', p.marker, p.tbl) FROM prefixroute._prefix_keys p
         WHERE p.tbl = _lower_constraints.tbl));
END
$$;

CREATE FUNCTION prefixroute._raise_constraints(tbl regclass) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    leaves constant regclass[] := ARRAY(SELECT b.partition FROM prefixroute._bounds(tbl) b);
    key record;
BEGIN
    IF cardinality(prefixroute._servers(tbl)) > 0 THEN
        RETURN;
    END IF;
    FOR key IN SELECT k.* FROM unnest(leaves) leaf, prefixroute._key_shapes(leaf) k
                GROUP BY 1, 2, 3 HAVING count(*) = cardinality(leaves) ORDER BY 1 LOOP
        PERFORM prefixroute._run(ARRAY(SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', leaf,
                                                     key.name) FROM unnest(leaves) leaf));
        PERFORM prefixroute._add_unchecked(format('ALTER TABLE %s ADD CONSTRAINT %I %s', tbl,
                                                  key.name,
                                                  format(key.definition, key.referenced)));
        PERFORM prefixroute._run(ARRAY(
            SELECT format('DROP TRIGGER %I ON %s', t.tgname, b.partition)
              FROM prefixroute._bounds(key.referenced::regclass) b
              JOIN pg_trigger t ON t.tgrelid = b.partition AND t.tgname = '~prefixroute_stay'
             WHERE NOT EXISTS (SELECT FROM pg_constraint k
                                WHERE k.confrelid = b.partition AND k.conparentid = 0)));
    END LOOP;
    PERFORM prefixroute._record_unique(tbl, true, name::name, NULL, NULL)
       FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid,
            substring(c.relname FROM '_pr\$(.*)$') name
      WHERE i.indrelid = leaves[1] AND name IS NOT NULL
        AND NOT EXISTS (SELECT FROM prefixroute._prefix_keys p
                         WHERE p.tbl = _raise_constraints.tbl AND p.name = name.name::name)
        AND cardinality(leaves) = (SELECT count(DISTINCT x.leaf)
                                     FROM prefixroute._prefix_indexes(tbl, name::name) x);
END
$$;

-- A query that names only a leaf would not load this library, and so would not notice that its
-- snapshot is older than the move (see src/move/snapshot.c).  postgres_fdw sends just such queries,
-- at REPEATABLE READ.  But the planner evaluates the expressions of a table's statistics objects.
CREATE FUNCTION prefixroute._guard_ddl(leaf regclass) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN (SELECT format('CREATE STATISTICS %s ON (prefixroute.hash_remainder(0, 1)) FROM %s; '
                          'ALTER STATISTICS %1$s SET STATISTICS 0',
                          format('%s.%I', c.relnamespace::regnamespace,
                                 prefixroute._free_name(c.relnamespace, c.relname, '_guard')), leaf)
              FROM pg_class c WHERE c.oid = leaf);

-- On the coordinator, a new partition has the owner, grants and options of the one that it follows.
-- A foreign table has no row security, so under a table that does, it gets no grants.
CREATE FUNCTION prefixroute._successor_ddl(new prefixroute._part_leaf, model regclass)
    RETURNS text[]
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    leaf constant text := format('%I.%I', new.schema, new.local_name);
    keeps_grants constant boolean := new.server IS NULL OR NOT (
        SELECT c.relrowsecurity FROM pg_class c WHERE c.oid = new.tbl::regclass);
BEGIN
    RETURN (
        SELECT array_remove(ARRAY[
            CASE WHEN new.server IS NOT NULL THEN format(
                'CREATE FOREIGN TABLE %s PARTITION OF %s '
                'FOR VALUES WITH (MODULUS %s, REMAINDER %s) '
                'SERVER %I OPTIONS (schema_name %L, table_name %L%s)',
                leaf, new.tbl, new.modulus, new.remainder, new.server, new.schema, new.name,
                (SELECT string_agg(format(', %I %L', o.option_name, o.option_value), '')
                   FROM pg_foreign_table f, pg_options_to_table(f.ftoptions) o
                  WHERE f.ftrelid = model AND o.option_name NOT IN ('schema_name', 'table_name')))
            END,
            format('ALTER TABLE %s OWNER TO %s', leaf, c.relowner::regrole),
            format('SELECT prefixroute._set_grants(%L, %L)', leaf,
                   CASE WHEN keeps_grants THEN c.relacl END),
            prefixroute._comment_ddl(
                CASE WHEN new.server IS NULL THEN 'TABLE ' ELSE 'FOREIGN TABLE ' END || leaf,
                'pg_class', model)], NULL)
            || ARRAY(SELECT prefixroute._grant_ddl(leaf, a.attacl, a.attname) FROM pg_attribute a
                      WHERE a.attrelid = model AND a.attacl IS NOT NULL AND NOT a.attisdropped
                        AND keeps_grants)
          FROM pg_class c WHERE c.oid = model);
END
$$;

-- Returns the schema and name that each had, by its OID.
CREATE FUNCTION prefixroute._remove_old_leaves(part jsonb, job_schema oid) RETURNS jsonb
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    is_shard constant boolean := part->>'server' IS NOT NULL;
    going regclass[];
    names jsonb;
    leaf regclass;
BEGIN
    SELECT coalesce(array_agg(l.leaf), '{}'),
           jsonb_object_agg(l.leaf::oid, ARRAY[o.schema, o.name])
      INTO going, names
      FROM prefixroute._part_leaves(part, 'old') o,
           LATERAL (SELECT CASE WHEN is_shard THEN prefixroute._sealed_name(o)::regclass
                                ELSE prefixroute._local_leaf(o) END) l (leaf)
     WHERE NOT is_shard OR o.server = part->>'server';
    PERFORM prefixroute._lower_constraints(n.tbl::regclass, going)
       FROM (SELECT DISTINCT n.tbl FROM prefixroute._part_leaves(part, 'new') n
              WHERE NOT is_shard AND n.server IS NOT NULL) n;
    PERFORM prefixroute._drop_leaf_keys(going);
    FOREACH leaf IN ARRAY going LOOP
        IF prefixroute._server_of(leaf) IS NOT NULL THEN
            EXECUTE format('DROP FOREIGN TABLE %s', leaf);
            CONTINUE;
        END IF;
        PERFORM prefixroute._run(ARRAY(
            SELECT format('DROP STATISTICS %s.%I', s.stxnamespace::regnamespace, s.stxname)
              FROM pg_statistic_ext s WHERE s.stxrelid = leaf));
        PERFORM prefixroute._retire_leaf(leaf, job_schema);
        -- A detached leaf keeps its table's foreign keys.
        PERFORM prefixroute._drop_leaf_keys(ARRAY[leaf]);
    END LOOP;
    RETURN coalesce(names, '{}');
END
$$;

CREATE FUNCTION prefixroute._add_new_leaves(part jsonb, job_schema oid) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    new prefixroute._part_leaf;
    leaf regclass;
BEGIN
    FOR new IN SELECT * FROM prefixroute._own_leaves(part, 'new') LOOP
        leaf := prefixroute._staged(job_schema, new.n);
        PERFORM prefixroute._admit_leaf(new.tbl::regclass, leaf,
                                        quote_ident(new.schema)::regnamespace, new.name::name,
                                        new.modulus, new.remainder);
        EXECUTE prefixroute._guard_ddl(leaf);
    END LOOP;
    PERFORM prefixroute._add_leaf_keys(
                n.tbl::regclass, ARRAY[format('%I.%I', n.schema, n.name)::regclass], k.name,
                k.referenced::regclass, k.definition)
       FROM prefixroute._own_leaves(part, 'new') n,
            jsonb_to_recordset(part->'shapes'->n.model::text->'keys')
                k (name name, referenced text, definition text)
      WHERE NOT EXISTS (SELECT FROM prefixroute._key_shapes(n.tbl::regclass) own
                         WHERE (own.referenced, own.definition) = (k.referenced, k.definition));
END
$$;

-- The caller holds the part's locks.  On the coordinator, the commit of this decides the step.
CREATE FUNCTION prefixroute._switch_part(token text) RETURNS boolean
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    job constant prefixroute._jobs := prefixroute._job_of_part(token);
    is_shard constant boolean := job.part->>'server' IS NOT NULL;
    tables constant regclass[] := prefixroute._changed_tables(job.part);
    was_moving constant text := current_setting('prefixroute_feed.moving', true);
    successors text[];
    retired jsonb;
BEGIN
    -- Tells event triggers that no row changes.
    PERFORM set_config('prefixroute_feed.moving', 'on', true);
    IF is_shard THEN
        PERFORM prefixroute._run(ARRAY(
            SELECT format('ALTER TABLE %s DROP CONSTRAINT prefixroute_shard', t)
              FROM unnest(tables) t));
    ELSE
        successors := ARRAY(
            SELECT unnest(prefixroute._successor_ddl(n.*, prefixroute._local_leaf(o)))
              FROM prefixroute._part_leaves(job.part, 'new') n
              JOIN prefixroute._part_leaves(job.part, 'old') o ON o.n = n.model);
    END IF;

    retired := prefixroute._remove_old_leaves(job.part, job.schema);
    PERFORM prefixroute._set_rule(job.part->'rule', job.part->'rule'->'new_body')
      WHERE job.part->'rule'->'new_body' <> job.part->'rule'->'body';
    PERFORM prefixroute._add_new_leaves(job.part, job.schema);
    PERFORM prefixroute._run(successors);
    PERFORM prefixroute._raise_constraints(t) FROM unnest(tables) t;
    PERFORM prefixroute._add_unchecked(prefixroute._shard_check_ddl(t, NULL))
       FROM unnest(tables) t WHERE is_shard;

    PERFORM prefixroute._record_part(
        job.schema, job.part || jsonb_build_object('state', 'switched', 'retired', retired));
    PERFORM set_config('prefixroute_feed.moving', coalesce(was_moving, ''), true);
    RETURN true;
END
$$;
