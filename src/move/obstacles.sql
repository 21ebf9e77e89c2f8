-- Reasons to refuse a move.  Each function returns a sentence for each that it finds.

-- The publications that send a table's changes, and under which table's name.
CREATE FUNCTION prefixroute._publications(tbl regclass)
    RETURNS TABLE (publication name, is_by_root boolean, is_lopsided boolean, sends_deletes boolean)
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    SELECT p.pubname, p.pubviaroot AND c.oid = ANY (prefixroute._with_ancestors(ARRAY[tbl])::oid[]),
           p.pubinsert <> p.pubdelete, p.pubdelete
      FROM pg_publication p, pg_get_publication_tables(p.pubname::text) t
      JOIN pg_class c ON c.oid = t.relid
     WHERE c.oid IN (SELECT unnest(prefixroute._with_ancestors(ARRAY[tbl])
                                   || prefixroute._with_partitions(ARRAY[tbl])));
END;

-- What keeps any row of the tables from moving.
CREATE FUNCTION prefixroute._table_obstacles(tables regclass[], moves_rows boolean)
    RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN QUERY
    SELECT prefixroute._faults(prefixroute._with_partitions(tables), 'being detached')
    UNION ALL
    -- After a move on a shard, its coordinator would look for rows where they no longer are.
    SELECT format('Table %s is a shard, whose rule and partitions must match its '
                  'coordinator''s.', t)
      FROM unnest(tables) t WHERE prefixroute._is_shard(t);

    -- A subscriber that is sent changes leaf by leaf would lose track of moved rows.
    IF moves_rows AND EXISTS (SELECT FROM pg_publication) THEN
        RETURN QUERY
        SELECT format('Publication %I must include %s itself, with publish_via_partition_root.',
                      p.publication, t)
          FROM unnest(tables) t, prefixroute._publications(t) p WHERE NOT p.is_by_root;
    END IF;
END
$$;

-- What keeps the caller from making tables after the model of these, in a schema or, with 0,
-- beside each.
CREATE FUNCTION prefixroute._model_obstacles(models regclass[], schema oid) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    oids constant oid[] := models;
BEGIN
    RETURN QUERY
    SELECT prefixroute._faults(models, 'not owned', 'foreign')
    UNION ALL
    SELECT format(v.sentence, home::regnamespace, c.relowner::regrole)
      FROM pg_class c, coalesce(nullif(schema, 0), c.relnamespace) home, LATERAL (VALUES
           (home::regnamespace::text !~ '^(pg_|prefixroute($|_move_))' OR c.relpersistence = 't',
            'Schema %s is not for users'' tables.'),
           (has_schema_privilege(home, 'CREATE'),
            'New partitions need the CREATE privilege on schema %s.'),
           (has_schema_privilege(c.relowner, home, 'USAGE'),
            'Role %2$s, which owns the table, needs the USAGE privilege on schema %1$s.')
           ) v (is_allowed, sentence)
     WHERE c.oid = ANY (oids) AND NOT v.is_allowed
    UNION ALL
    SELECT format('New partitions need the CREATE privilege on tablespace %I.', s.spcname)
      FROM pg_class c JOIN pg_tablespace s ON s.oid = c.reltablespace
     WHERE c.oid = ANY (oids || ARRAY(SELECT i.indexrelid FROM pg_index i
                                       WHERE i.indrelid = ANY (oids)))
       AND NOT has_tablespace_privilege(s.oid, 'CREATE')
    UNION ALL
    SELECT format('Index %s is invalid.', i.indexrelid::regclass)
      FROM pg_index i WHERE i.indrelid = ANY (oids) AND NOT i.indisvalid
    UNION ALL
    -- Each table has a row type of its own, so such an expression fits no other.
    SELECT format('Table %s has %s, which uses its whole row.', e.tbl::regclass, e.object)
      FROM (SELECT k.conrelid, format('constraint %I', k.conname), k.conbin::text
              FROM pg_constraint k WHERE k.conrelid = ANY (oids)
            UNION ALL
            SELECT i.indrelid, 'index ' || i.indexrelid::regclass, concat(i.indexprs, i.indpred)
              FROM pg_index i WHERE i.indrelid = ANY (oids)
           ) e (tbl, object, tree)
     WHERE e.tree LIKE '% :varattno 0 %'
    UNION ALL
    SELECT format('Table %s has a trigger of a foreign key that is not enabled in the default way.',
                  t.tgrelid::regclass)
      FROM pg_trigger t JOIN pg_constraint k ON k.oid = t.tgconstraint
     WHERE t.tgrelid = ANY (oids) AND k.contype = 'f' AND t.tgenabled <> 'O';
END
$$;

-- What would be lost with these partitions, or stop them from being dropped, but for foreign keys.
CREATE FUNCTION prefixroute._drop_obstacles(partitions regclass[]) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    oids constant oid[] := partitions;
BEGIN
    RETURN QUERY
    -- As the owner's grants, these would outlast the grant option that they came from.
    SELECT format('Role %s has passed on privileges on %s.', a.grantor::regrole, c.oid::regclass)
      FROM pg_class c,
           LATERAL (SELECT c.relacl UNION ALL
                    SELECT attacl FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
                   ) acls (acl), aclexplode(nullif(acl, '{}')) a
     WHERE c.oid = ANY (oids) AND a.grantor <> c.relowner
    UNION ALL
    SELECT format('Partition %s is needed by %s.', c.oid::regclass,
                  pg_describe_object(d.classid, d.objid, 0))
      FROM pg_class c JOIN pg_type t ON t.oid = c.reltype,
           LATERAL (VALUES (c.tableoid, c.oid), (t.tableoid, t.oid), (t.tableoid, t.typarray))
               used (classid, objid)
      JOIN pg_depend d ON d.refclassid = used.classid AND d.refobjid = used.objid
     WHERE c.oid = ANY (oids) AND d.deptype = 'n'
       AND NOT (d.classid = 'pg_constraint'::regclass
                AND EXISTS (SELECT FROM pg_constraint k WHERE k.oid = d.objid AND k.contype = 'f'))
       AND NOT EXISTS (SELECT FROM pg_depend own
                        WHERE own.classid = d.classid AND own.objid = d.objid
                          AND own.refclassid = c.tableoid AND own.refobjid = c.oid
                          AND own.deptype IN ('a', 'i'))
    UNION ALL
    SELECT format('Partition %s %s.', o.partition::regclass, o.fault)
      FROM (SELECT r.ev_class, format('has rule %I', r.rulename) FROM pg_rewrite r
            UNION ALL
            SELECT t.tgrelid, format('has trigger %I, whose condition uses a whole row', t.tgname)
              FROM pg_trigger t WHERE t.tgparentid = 0 AND t.tgqual::text LIKE '% :varattno 0 %'
            UNION ALL
            SELECT p.polrelid, format('has policy %I, which uses a whole row', p.polname)
              FROM pg_policy p WHERE concat(p.polqual, p.polwithcheck) LIKE '% :varattno 0 %'
            UNION ALL
            SELECT d.refobjid, 'owns sequence ' || s.seqrelid::regclass
              FROM pg_depend d JOIN pg_sequence s ON s.seqrelid = d.objid
             WHERE d.classid = 'pg_class'::regclass AND d.refclassid = 'pg_class'::regclass
            UNION ALL
            SELECT t.tgconstrrelid, format('is named by trigger %I on %s', t.tgname,
                                           t.tgrelid::regclass)
              FROM pg_trigger t WHERE NOT t.tgisinternal
            UNION ALL
            SELECT s.srrelid, 'is the target of a subscription' FROM pg_subscription_rel s
            UNION ALL
            SELECT l.objoid, 'has a security label' FROM pg_seclabel l
             WHERE l.classoid = 'pg_class'::regclass
            UNION ALL
            SELECT d.objid, 'is part of an extension' FROM pg_depend d
             WHERE d.classid = 'pg_class'::regclass AND d.deptype = 'e') o (partition, fault)
     WHERE o.partition = ANY (oids);
END
$$;

-- Naming a table in DDL trusts its owner.  But any role can join a colocation group, or put a
-- table above or beside one of it.  The work on each table is done as its owner, and on top of
-- that a superuser is kept from tables that bring in a third role's code.
CREATE FUNCTION prefixroute._trust_obstacles(named regclass, tables regclass[])
    RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    members constant oid[] := prefixroute._with_partitions(array_remove(tables, named));
    above constant oid[] := array_remove(prefixroute._with_ancestors(tables), named);
BEGIN
    IF cardinality(above) = 0 OR NOT prefixroute._is_superuser() THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH objects (classid, objid) AS (
        SELECT d.classid, d.objid FROM pg_depend d
         WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = ANY (members)
           AND d.deptype = 'a' AND d.classid <> 'pg_attrdef'::regclass
        UNION
        SELECT 'pg_class'::regclass, i.indexrelid FROM pg_index i WHERE i.indrelid = ANY (members)
        UNION
        SELECT 'pg_class'::regclass, unnest(above))
    SELECT format('Redefining %s could run code of role %s as a superuser, through %s.',
                  pg_describe_object(o.classid, o.objid, 0), code.owner::regrole,
                  pg_describe_object(d.refclassid, d.refobjid, 0))
      FROM objects o
      JOIN pg_depend d ON d.classid = o.classid AND d.objid = o.objid AND d.objsubid = 0,
           LATERAL (SELECT t.typowner FROM pg_type t
                     WHERE d.refclassid = t.tableoid AND t.oid = d.refobjid AND t.typtype <> 'e'
                    UNION ALL
                    SELECT p.proowner FROM pg_proc p
                     WHERE d.refclassid = p.tableoid AND p.oid = d.refobjid
                       AND p.prorettype <> 'trigger'::regtype
                    UNION ALL
                    SELECT p.oprowner FROM pg_operator p
                     WHERE d.refclassid = p.tableoid AND p.oid = d.refobjid) code (owner)
     WHERE NOT pg_has_role(code.owner, (SELECT c.relowner FROM pg_class c WHERE c.oid = named),
                           'MEMBER');
END
$$;

-- The index by which a concurrent move finds a changed row again: see catch_up.c.
CREATE FUNCTION prefixroute._identity_index(tbl regclass, key_column name) RETURNS oid
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT i.indexrelid
              FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
              JOIN pg_am m ON m.oid = c.relam
              JOIN pg_attribute a ON a.attrelid = tbl AND a.attname = key_column
             WHERE i.indrelid = tbl AND m.amname = 'btree' AND i.indisvalid
               AND i.indpred IS NULL AND i.indexprs IS NULL
               AND EXISTS (SELECT FROM generate_series(0, i.indnkeyatts - 1) n
                             JOIN pg_opclass o ON o.oid = i.indclass[n]
                             JOIN pg_collation l ON l.oid = i.indcollation[n]
                            WHERE i.indkey[n] = a.attnum AND l.collisdeterministic
                              AND o.opcintype = 'text'::regtype
                              AND o.opcnamespace = 'pg_catalog'::regnamespace)
             ORDER BY i.indisprimary DESC, i.indisunique DESC, i.indnkeyatts DESC, i.indexrelid
             LIMIT 1);
