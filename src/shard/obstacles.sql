-- Reasons to refuse a move between servers.  Each function returns a sentence for each it finds.

-- What would be lost with these leaves, be they tables or foreign tables.
CREATE FUNCTION prefixroute._own_object_obstacles(leaves regclass[]) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    oids constant oid[] := leaves;
BEGIN
    RETURN QUERY SELECT prefixroute._drop_obstacles(leaves);
    RETURN QUERY
    SELECT format('Partition %s has %s of its own.', o.leaf::regclass, o.object)
      FROM (SELECT t.tgrelid, format('trigger %I', t.tgname)
              FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid
              LEFT JOIN pg_trigger above ON above.oid = t.tgparentid
             WHERE NOT t.tgisinternal AND f.pronamespace <> 'prefixroute'::regnamespace
               AND t.tgenabled IS DISTINCT FROM above.tgenabled
            UNION ALL
            SELECT k.conrelid, format('constraint %I', k.conname) FROM pg_constraint k
             WHERE k.contype = 'c' AND k.coninhcount = 0
            UNION ALL
            SELECT p.polrelid, format('policy %I', p.polname) FROM pg_policy p
            UNION ALL
            SELECT c.oid, 'row security' FROM pg_class c JOIN pg_inherits i ON i.inhrelid = c.oid
              JOIN pg_class above ON above.oid = i.inhparent
             WHERE c.relrowsecurity AND (NOT above.relrowsecurity
                                         OR c.relforcerowsecurity > above.relforcerowsecurity)
            UNION ALL
            SELECT i.inhrelid, 'partitions' FROM pg_inherits i
              JOIN pg_partitioned_table p ON p.partrelid = i.inhrelid
            UNION ALL
            SELECT a.attrelid, format('a definition of column %I', a.attname)
              FROM pg_inherits i JOIN pg_attribute a ON a.attrelid = i.inhrelid AND a.attnum > 0
              JOIN pg_attribute above ON above.attrelid = i.inhparent AND above.attname = a.attname
              LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
              LEFT JOIN pg_attrdef e ON e.adrelid = above.attrelid AND e.adnum = above.attnum
             WHERE NOT a.attisdropped
               AND (a.attnotnull > above.attnotnull OR a.attfdwoptions IS NOT NULL
                    OR a.attgenerated <> '' AND pg_get_expr(d.adbin, d.adrelid)
                                                IS DISTINCT FROM pg_get_expr(e.adbin, e.adrelid))
           ) o (leaf, object)
     WHERE o.leaf = ANY (oids);
END
$$;

-- A foreign key cannot reach another server, so a row and the one that it refers to must have the
-- same remainder.  "family" names the tables that move together, and "body" is their rule's.
CREATE FUNCTION prefixroute._key_obstacles(leaf regclass, family text[], body jsonb)
    RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    own constant oid[] := ARRAY[leaf, prefixroute._parent_of(leaf)];
    key record;
    carrier name;
BEGIN
    FOR key IN
        SELECT k.*, coalesce(prefixroute._parent_of(k.conrelid), k.conrelid) AS child,
               coalesce(prefixroute._parent_of(k.confrelid), k.confrelid) AS parent,
               format('Foreign key %I on %s', k.conname, k.conrelid::regclass) AS subject
          FROM pg_constraint k
         WHERE k.contype = 'f' AND k.conparentid = 0 AND own && ARRAY[k.conrelid, k.confrelid]
    LOOP
        IF NOT family @> ARRAY[key.child::text, key.parent::text] THEN
            RETURN NEXT format('%s refers to %s, which is not colocated with it.', key.subject,
                               key.confrelid::regclass);
            CONTINUE;
        END IF;
        SELECT a.attname INTO carrier
          FROM unnest(key.conkey, key.confkey) c (own, other)
          JOIN pg_attribute a ON a.attrelid = key.conrelid AND a.attnum = c.own
          JOIN pg_attribute b ON b.attrelid = key.confrelid AND b.attnum = c.other
         WHERE b.attname = (prefixroute._routing(key.parent)).key_column;
        RETURN QUERY
        SELECT format(v.sentence, key.subject) FROM (VALUES
            (NOT key.convalidated, '%s is not validated.'),
            ((SELECT count(DISTINCT coalesce(pg_get_expr(c.relpartbound, c.oid), '')) > 1
                FROM pg_class c WHERE c.oid IN (key.conrelid, key.confrelid)),
             '%s leads to or from one partition alone.'),
            (carrier IS DISTINCT FROM (prefixroute._routing(key.child)).key_column AND NOT EXISTS (
                 SELECT FROM prefixroute._same_prefix_checks(key.child, carrier) c
                  WHERE c.convalidated),
             '%s can lead to another prefix.  prefixroute.add_foreign_key() confines it.'),
            (carrier <> (prefixroute._routing(key.child)).key_column
             AND body @? '$.**.span ? (@ > 0)',
             '%s cannot be kept under a span, which parts a row from its parent.')
        ) v (is_present, sentence) WHERE v.is_present;
    END LOOP;
END
$$;

-- What keeps a table's rows from coming or going, on any server.
CREATE FUNCTION prefixroute._travel_obstacles(tbl regclass) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN QUERY
    SELECT prefixroute._faults(prefixroute._with_partitions(ARRAY[tbl]), 'not logged',
                               'being detached')
    UNION ALL
    SELECT format('Table %s has change feed %s, which sees only one server.', tbl, f.feed)
      FROM prefixroute._feeds_of(tbl) f
    UNION ALL
    SELECT format('Unique constraint %I of %s has a key table, which sees only one server.',
                  k.name, k.tbl)
      FROM prefixroute._key_tables k WHERE k.tbl = _travel_obstacles.tbl
    UNION ALL
    SELECT format('Publication %I includes %s, and sees only one server.', p.publication, tbl)
      FROM prefixroute._publications(tbl) p
    UNION ALL
    SELECT format('Table %s is the target of a subscription.', tbl)
      FROM pg_subscription_rel s WHERE s.srrelid = tbl
    UNION ALL
    SELECT format('Constraint %I on %s is not validated.', k.conname, tbl) FROM pg_constraint k
     WHERE k.conrelid = tbl AND k.contype IN ('c', 'n') AND NOT k.convalidated
       AND NOT to_jsonb(k) @> '{"conenforced": false}'
    UNION ALL
    SELECT format('Table %s has row security on a shard.', tbl)
      FROM pg_class c WHERE c.oid = tbl AND c.relrowsecurity AND prefixroute._is_shard(tbl);
END
$$;

-- What keeps a stored leaf's rows from going.  With "is_sorted_anew" they do not all stay together.
CREATE FUNCTION prefixroute._source_obstacles(leaf regclass, family text[], body jsonb,
                                              is_sorted_anew boolean) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    routing constant prefixroute._routed := prefixroute._routing(prefixroute._parent_of(leaf));
BEGIN
    RETURN QUERY
    SELECT prefixroute._own_object_obstacles(ARRAY[leaf])
    UNION ALL
    SELECT prefixroute._model_obstacles(ARRAY[leaf], 0)
    UNION ALL
    SELECT prefixroute._key_obstacles(leaf, family, body)
    UNION ALL
    SELECT prefixroute._voided_index_obstacles(routing.tbl, routing.key_column, body)
     WHERE is_sorted_anew
    UNION ALL
    SELECT format('Table %s needs a primary key on column %I alone that is not deferrable.',
                  routing.tbl, routing.key_column)
     WHERE NOT EXISTS (SELECT FROM pg_constraint k
                        WHERE k.conrelid = routing.tbl AND k.contype = 'p'
                          AND pg_get_constraintdef(k.oid)
                              = format('PRIMARY KEY (%I)', routing.key_column));
END
$$;

-- A shard that has had none of the rule's partitions for a time may have missed some overrides.
CREATE FUNCTION prefixroute._rule_obstacles(part jsonb) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    rule constant jsonb := part->'rule';
    own constant prefixroute._rules := prefixroute._rule_named(rule);
    in_use constant text[] := ARRAY(
        SELECT t::text FROM unnest(prefixroute._tables_of_rule(own.opclass)) t
         WHERE EXISTS (SELECT FROM pg_inherits i WHERE i.inhparent = t));
BEGIN
    RETURN QUERY
    SELECT format('Rule %I is %s, but should be %s.', own.name, left(own.body, 500),
                  left(rule->>'body', 500))
     WHERE own.body::jsonb <> rule->'body'
       AND (in_use <> '{}' OR own.body::jsonb - 'overrides' <> (rule->'body') - 'overrides')
    UNION ALL
    SELECT format('Table %s uses rule %I, and the coordinator does not know of it.', t, own.name)
      FROM unnest(in_use) t WHERE rule->'body' <> rule->'new_body' AND NOT part->'tables' ? t;
END
$$;

-- The shapes of this database's old leaves, the definitions that they use, the facts of its tables,
-- and what is in the way.
CREATE FUNCTION prefixroute._survey_part(part jsonb) RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    is_shard constant boolean := part->>'server' IS NOT NULL;
    changed constant regclass[] := prefixroute._changed_tables(part);
    shapes jsonb := '{}'::jsonb;
    obstacles text[];
    old prefixroute._part_leaf;
    leaf regclass;
    leaves regclass[] := '{}'::regclass[];
BEGIN
    obstacles := ARRAY(
        SELECT 'The user mapping must lead to a superuser.' WHERE NOT prefixroute._is_superuser()
        UNION ALL
        SELECT prefixroute._travel_obstacles(t) FROM unnest(changed) t
        UNION ALL
        SELECT format('Publication %I would include the move''s tables.', p.pubname)
          FROM pg_publication p WHERE p.puballtables
        UNION ALL
        SELECT prefixroute._rule_obstacles(part) WHERE is_shard
        UNION ALL
        SELECT format('Move %s has not ended: see the view prefixroute.moves there.', j.id)
          FROM prefixroute._jobs j
         WHERE is_shard AND j.tables && changed::oid[]
           AND j.part->>'token' IS DISTINCT FROM coalesce(_survey_part.part->>'token', '')
        UNION ALL
        SELECT format('The name %I.%I is taken.', n.schema, n.name)
          FROM prefixroute._own_leaves(part, 'new') n
         WHERE is_shard AND to_regclass(format('%I.%I', n.schema, n.name)) IS NOT NULL);
    FOR old IN SELECT * FROM prefixroute._own_leaves(part, 'old') LOOP
        leaf := to_regclass(format('%I.%I', old.schema, old.name));
        -- The coordinator learns from the facts that it is missing.
        CONTINUE WHEN (prefixroute._parent_of(leaf) = to_regclass(old.tbl)) IS NOT TRUE;
        leaves := leaves || leaf;
        shapes := shapes || jsonb_build_object(old.n, prefixroute._leaf_shape(leaf));
        obstacles := obstacles || ARRAY(SELECT prefixroute._source_obstacles(
            leaf, ARRAY(SELECT jsonb_array_elements_text(part->'tables'->old.tbl->'family')),
            part->'rule'->'new_body', part->>'kind' <> 'place'));
    END LOOP;
    RETURN jsonb_build_object(
        'shapes', shapes, 'definitions', prefixroute._definitions_used(leaves),
        'obstacles', obstacles,
        'facts', (SELECT jsonb_object_agg(t, prefixroute._shard_facts(to_regclass(t)))
                    FROM jsonb_object_keys(part->'tables') t
                   WHERE is_shard AND to_regclass(t) IS NOT NULL));
END
$$;

-- What keeps the coordinator's tables from having foreign partitions, or from losing these.
CREATE FUNCTION prefixroute._coordinator_obstacles(plan jsonb) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tables constant oid[] := prefixroute._changed_tables(plan);
BEGIN
    RETURN QUERY
    SELECT format('Table %s lacks a partition for some rows.', n.tbl)
      FROM prefixroute._part_leaves(plan, 'new') n WHERE n.model IS NULL
    UNION ALL
    SELECT prefixroute._own_object_obstacles(ARRAY(
        SELECT prefixroute._local_leaf(o)
          FROM prefixroute._part_leaves(plan, 'old') o WHERE o.server IS NOT NULL))
    UNION ALL
    SELECT format('Table %s is a partition, and shards would not check its bounds.',
                  c.oid::regclass)
      FROM pg_class c WHERE c.oid = ANY (tables) AND c.relispartition
    UNION ALL
    SELECT format('Constraint %I on %s is exclusive, which a sharded table cannot be.', k.conname,
                  k.conrelid::regclass)
      FROM pg_constraint k WHERE k.conrelid = ANY (tables) AND k.contype = 'x'
    UNION ALL
    SELECT format('Trigger %I on %s %s, which a table with foreign partitions does not allow.',
                  t.tgname, t.tgrelid::regclass,
                  CASE t.tgconstraint WHEN 0 THEN 'has a transition table'
                                      ELSE 'is a constraint trigger' END)
      FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid
     WHERE t.tgrelid = ANY (tables) AND NOT t.tgisinternal
       AND f.pronamespace <> 'prefixroute'::regnamespace
       AND (t.tgconstraint <> 0 OR num_nonnulls(t.tgoldtable, t.tgnewtable) > 0);
END
$$;

-- A shard carries out a foreign key's actions by itself, unseen by the coordinator's triggers.
CREATE FUNCTION prefixroute._bypassed_triggers(plan jsonb) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    on_delete constant integer := 8;    -- bits of tgtype
    on_update constant integer := 16;
BEGIN
    RETURN QUERY
    SELECT DISTINCT format('Trigger %I on %s would miss the changes that foreign key %I makes on '
                           'a shard.', t.tgname, o.tbl, k.conname)
      FROM prefixroute._part_leaves(plan, 'old') o
      JOIN pg_constraint k ON k.conrelid = prefixroute._local_leaf(o)
      JOIN pg_trigger t ON t.tgrelid = o.tbl::regclass JOIN pg_proc f ON f.oid = t.tgfoid
     WHERE NOT t.tgisinternal AND f.pronamespace <> 'prefixroute'::regnamespace
       AND k.contype = 'f' AND o.n IN (SELECT n.model FROM prefixroute._part_leaves(plan, 'new') n
                                        WHERE n.server IS NOT NULL)
       AND (t.tgtype & on_delete <> 0 AND k.confdeltype = 'c'
            OR t.tgtype & on_update <> 0
               AND (k.confdeltype IN ('n', 'd') OR k.confupdtype IN ('c', 'n', 'd')));
END
$$;
