-- set_span, pin and unpin: the rule is rewritten and the rows are moved, in one swap.

-- A table that is being created is invisible to a change of its rule, which would leave
-- its rows behind.  Only recent servers lock the operator class by themselves.
CREATE FUNCTION prefixroute._hold_rules() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    used oid;
BEGIN
    FOR used IN
        SELECT unnest(p.partclass)
          FROM pg_event_trigger_ddl_commands() c
          JOIN pg_partitioned_table p ON c.classid = 'pg_class'::regclass AND p.partrelid = c.objid
    LOOP
        PERFORM prefixroute._lock_rule(r.opclass, false) FROM prefixroute._rules r WHERE r.opclass = used;
    END LOOP;
END
$$;

CREATE EVENT TRIGGER prefixroute_hold_rules ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'CREATE SCHEMA')
    EXECUTE FUNCTION prefixroute._hold_rules();
ALTER EVENT TRIGGER prefixroute_hold_rules ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER prefixroute_hold_rules IS 'keeps a rule as it is while a table is created';

-- These three are for superusers: see owner.c and relocate.c.
CREATE FUNCTION prefixroute._read_as_owner(tbl regclass, query text) RETURNS SETOF record
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_read_as_owner';

CREATE FUNCTION prefixroute._replace_rule(functions regprocedure[], body text, tables regclass[],
                                          queries text[]) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_replace_rule';

CREATE FUNCTION prefixroute._mark_moved(tbl regclass) RETURNS void
    LANGUAGE c VOLATILE STRICT PARALLEL UNSAFE AS 'MODULE_PATHNAME', 'prefixroute_mark_moved';

REVOKE ALL ON FUNCTION prefixroute._read_as_owner, prefixroute._replace_rule,
                       prefixroute._mark_moved FROM PUBLIC;

CREATE FUNCTION prefixroute._check_body(body text) RETURNS void
    LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'prefixroute_check_body';

-- A row is moved as it is, so whatever holds where it lands must hold where it was.
CREATE FUNCTION prefixroute._uneven_obstacles(top regclass, new_body jsonb) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    below constant oid[] := (prefixroute._with_partitions(ARRAY[top]))[2:];
    portable constant oid[] := prefixroute._portable_indexes(top, new_body);
BEGIN
    RETURN QUERY
    SELECT format('Constraint %I on %s concerns partition %s alone.', k.conname,
                  k.conrelid::regclass,
                  (CASE WHEN k.conrelid = ANY (below) THEN k.conrelid ELSE k.confrelid END)::regclass)
      FROM pg_constraint k
     WHERE (k.conrelid = ANY (below) OR k.confrelid = ANY (below))
       AND k.conparentid = 0 AND k.coninhcount = 0 AND k.contype IN ('c', 'f', 'p', 'u', 'x')
    UNION ALL
    SELECT format('Constraint %I is validated on partition %s, but not on %s.', k.conname,
                  (min(k.conrelid) FILTER (WHERE k.convalidated))::regclass,
                  (min(k.conrelid) FILTER (WHERE NOT k.convalidated))::regclass)
      FROM (SELECT k.conrelid, k.convalidated,
                   -- Only a CHECK has the same name in each partition.
                   CASE k.contype WHEN 'n' THEN a.attname || '_not_null' ELSE k.conname END::name
              FROM pg_constraint k
              LEFT JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = k.conkey[1]
             WHERE k.conrelid = ANY (below) AND k.contype IN ('c', 'n')
           ) k (conrelid, convalidated, conname)
      JOIN pg_class c ON c.oid = k.conrelid AND c.relkind = 'r'
     GROUP BY k.conname HAVING bool_or(k.convalidated) AND NOT bool_and(k.convalidated)
    UNION ALL
    SELECT format('Foreign key %I is validated on partition %s, but not on its table.', k.conname,
                  k.conrelid::regclass)
      FROM pg_constraint k JOIN pg_constraint above ON above.oid = k.conparentid
     WHERE k.conrelid = ANY (below) AND k.convalidated AND NOT above.convalidated
    UNION ALL
    SELECT format('Unique index %s concerns partition %s alone.', c.oid::regclass,
                  i.indrelid::regclass)
      FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
     WHERE i.indrelid = ANY (below) AND i.indisunique AND c.oid <> ALL (portable)
       AND (NOT c.relispartition OR EXISTS (
               SELECT FROM pg_inherits h JOIN pg_index above ON above.indexrelid = h.inhparent
                WHERE h.inhrelid = c.oid AND NOT above.indisvalid))
       AND NOT EXISTS (SELECT FROM pg_constraint k
                        WHERE k.conrelid = i.indrelid AND k.conindid = c.oid AND k.conparentid = 0)
    UNION ALL
    SELECT format(v.sentence, a.attname, a.attrelid::regclass)
      FROM pg_inherits i JOIN pg_attribute a ON a.attrelid = i.inhrelid AND a.attnum > 0
      JOIN pg_attribute above ON above.attrelid = i.inhparent AND above.attname = a.attname,
           LATERAL (VALUES
               (a.attnotnull AND NOT above.attnotnull,
                'Column %I is NOT NULL in partition %s alone.'),
               (a.attgenerated <> '' AND 1 < (
                    SELECT count(DISTINCT pg_get_expr(d.adbin, d.adrelid)) + (above.attgenerated = '')::integer
                      FROM pg_attrdef d WHERE (d.adrelid, d.adnum) IN ((a.attrelid, a.attnum),
                                                                       (above.attrelid, above.attnum))),
                'Column %I is generated in another way in partition %s.')) v (is_present, sentence)
     WHERE i.inhrelid = ANY (below) AND (a.attnotnull OR a.attgenerated <> '') AND v.is_present;
END
$$;

-- A subscriber sees a row that is moved in place as a delete and an insert.
CREATE FUNCTION prefixroute._replication_obstacles(tbl regclass) RETURNS SETOF text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    SELECT format('Publication %I sends only one of inserts and deletes on %s.', p.publication, tbl)
      FROM prefixroute._publications(tbl) p WHERE p.is_lopsided
    UNION ALL
    SELECT format('Publication %I sends deletes on %s, which has no replica identity.',
                  p.publication, tbl)
      FROM prefixroute._publications(tbl) p
     WHERE p.sends_deletes
       AND EXISTS (SELECT FROM unnest(prefixroute._stored_tables(ARRAY[tbl])) leaf
                     JOIN pg_class c ON c.oid = leaf
                    WHERE c.relreplident <> 'f' AND pg_get_replica_identity_index(leaf) IS NULL);
END;

-- The partitions that a prefix's rows can leave or enter; none if they stay in the one.
CREATE FUNCTION prefixroute._partitions_concerned(tbl regclass, request prefixroute._request)
    RETURNS TABLE (partition regclass, modulus integer, remainder integer)
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    WITH slots AS MATERIALIZED (
        SELECT prefix, (coalesce((rule->'overrides'->prefix->>'pin')::numeric,
                                 prefixroute._base(r.hash_function, prefix, pinned => false))
                        + lane) % 18446744073709551616 AS slot
          FROM prefixroute._rules r, jsonb_object_keys(request.changes) prefix,
               unnest(ARRAY[r.body::jsonb,
                            prefixroute._changed_body(r.body::jsonb, request.changes)]) rule,
               generate_series(0, coalesce(rule->'overrides'->prefix->'span',
                                           rule->'span')::integer) lane
         WHERE r.opclass = request.opclass
    ), places AS (
        SELECT DISTINCT s.prefix, b.partition, b.modulus, b.remainder
          FROM slots s LEFT JOIN prefixroute._bounds(tbl) b ON s.slot % b.modulus = b.remainder)
    SELECT DISTINCT p.partition, p.modulus, p.remainder
      FROM (SELECT *, count(*) OVER (PARTITION BY prefix) AS choices FROM places) p
     WHERE p.choices > 1 ORDER BY p.modulus, p.remainder;
END;

CREATE FUNCTION prefixroute._plan_override(request prefixroute._request, tables regclass[],
                                           OUT plan prefixroute._plan_row[], OUT obstacles text[])
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tops constant regclass[] := prefixroute._topmost(tables);
    body constant text := (prefixroute._rule_after(request)).body;
    top regclass;
    old record;
BEGIN
    PERFORM prefixroute._check_body(body);
    plan := '{}';
    obstacles := ARRAY(
        SELECT format('Table %s uses the rule on an expression or one of several columns.', t)
          FROM unnest(tables) t WHERE t NOT IN (SELECT r.tbl FROM prefixroute._routed r)
        UNION ALL
        SELECT prefixroute._faults(prefixroute._with_partitions(tables), 'foreign', 'other session')
        UNION ALL
        SELECT prefixroute._table_obstacles(tops, true)
        UNION ALL
        SELECT prefixroute._uneven_obstacles(t, body::jsonb) FROM unnest(tops) t
        UNION ALL
        SELECT prefixroute._replication_obstacles(t) FROM unnest(tops) t
         WHERE request.in_place AND EXISTS (SELECT FROM pg_publication));
    IF request.in_place OR cardinality(obstacles) > 0 THEN
        RETURN;
    END IF;

    obstacles := ARRAY(SELECT format('Table %s uses the rule under another level that does, so '
                                     'only a prefix with few rows can move while writes go on.', t)
                         FROM unnest(tables) t WHERE t <> ALL (tops));
    FOREACH top IN ARRAY tops LOOP
        SELECT array_agg(c.partition) AS partitions, array_agg(c.modulus) AS moduli,
               array_agg(c.remainder) AS remainders, bool_or(c.partition IS NULL) AS has_gap
          INTO old FROM prefixroute._partitions_concerned(top, request) c;
        IF old.has_gap THEN
            obstacles := obstacles || format('Table %s lacks a partition for the prefix.', top);
        ELSIF old.partitions IS NOT NULL THEN
            plan := plan || ARRAY(SELECT prefixroute._plan_rows(
                top, (prefixroute._routing(top)).key_column, old.partitions, true, old.moduli,
                old.remainders, old.partitions));
        END IF;
    END LOOP;
END
$$;

-- Parts of a query for the rows that have one of the prefixes at some level of the rule.  A lower
-- level may go by another column, whose values in other branches the rule need not accept.
CREATE FUNCTION prefixroute._prefix_rows(tbl regclass, prefixes text[], OUT prefix_sql text,
                                         OUT from_sql text)
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    SELECT format('CASE %s END', string_agg(format('WHEN %s THEN %s', test, prefix), ' ')),
           format('FROM %s t WHERE %s', tbl, string_agg(test, ' OR '))
      FROM (SELECT DISTINCT level.key_column <> top.key_column,
                   CASE WHEN level.key_column = top.key_column
                        THEN format('%s.%I(t.%I::text)', top.rule_schema::regnamespace,
                                    top.rule_name, top.key_column)
                        ELSE format('prefixroute.prefix_by(t.%I::text, %L)', level.key_column,
                                    top.body::jsonb - 'overrides' || '{"missing": "whole_key"}') END
              FROM prefixroute._routing(tbl) top
              JOIN prefixroute._routed level ON level.opclass = top.opclass
             WHERE level.tbl = ANY (prefixroute._with_partitions(ARRAY[top.tbl]))
             ORDER BY 1, 2) columns (is_lower, expression),
           format('%s COLLATE "C"', expression) prefix,
           format('%s = ANY (%L::text[])', expression, prefixes) test;
END;

CREATE FUNCTION prefixroute._plan_relocation(tbl regclass, prefixes text[], hash_function oid,
                                             body text) RETURNS prefixroute.step[]
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
    RETURN ARRAY(
        SELECT (NULL, 'move', tbl, m.prefix, m.leaf, m.target, m.rows, m.bytes,
                NULL)::prefixroute.step
          FROM prefixroute._prefix_rows(tbl, prefixes) source,
               prefixroute._read_as_owner(tbl, format($query$
                   SELECT prefix, leaf, target, count(*), sum(bytes)
                     FROM (SELECT %s, t.tableoid::regclass, pg_column_size(t.*),
                                  prefixroute._destination(t.*, %s, %L)
                             %s OFFSET 0) r (prefix, leaf, bytes, target)
                    WHERE target IS DISTINCT FROM leaf GROUP BY prefix, leaf, target
                   $query$, source.prefix_sql, hash_function, body, source.from_sql))
               m (prefix text, leaf regclass, target regclass, rows bigint, bytes bigint)
         ORDER BY m.prefix COLLATE "C", m.leaf::text, m.target::text);

CREATE FUNCTION prefixroute._relocation_steps(request prefixroute._request)
    RETURNS prefixroute.step[]
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    rule constant record := prefixroute._rule_after(request);
    steps constant prefixroute.step[] := ARRAY(
        SELECT unnest(prefixroute._plan_relocation(
                   top, ARRAY(SELECT jsonb_object_keys(request.changes)), rule.hash_function,
                   rule.body))
          FROM unnest(prefixroute._topmost(prefixroute._tables_of(request))) top);
BEGIN
    PERFORM prefixroute._refuse(request.action, ARRAY(
        SELECT format('Table %s has no partition for some rows of prefix %L.', s.tbl, s.prefix)
          FROM unnest(steps) s WHERE s.target IS NULL));
    RETURN steps;
END
$$;

CREATE FUNCTION prefixroute._rule_functions(rule prefixroute._rules) RETURNS regprocedure[]
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ARRAY(
        SELECT format('%s.%I(%s)', rule.schema::regnamespace, rule.name || suffix,
                      arguments)::regprocedure
          FROM (VALUES ('', 'text'), ('_hash', 'text, bigint'), ('_probe', 'text, internal'))
               part (suffix, arguments));

-- The end of the swap.  Unless the request is in place, the rows are where they belong by now.
CREATE FUNCTION prefixroute._change_rule(request prefixroute._request) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    rule constant prefixroute._rules := prefixroute._rule_to_change(request.opclass);
    tops constant regclass[] := prefixroute._topmost(prefixroute._tables_of(request));
    searched constant regclass[] := CASE WHEN request.in_place THEN tops ELSE '{}' END;
BEGIN
    PERFORM prefixroute._replace_rule(
        prefixroute._rule_functions(rule), (prefixroute._rule_after(request)).body, searched,
        ARRAY(SELECT 'SELECT t.tableoid, t.ctid ' || (prefixroute._prefix_rows(
                         t, ARRAY(SELECT jsonb_object_keys(request.changes)))).from_sql
                FROM unnest(searched) t));
    PERFORM prefixroute._mark_moved(t) FROM unnest(tops) t;
END
$$;
REVOKE ALL ON FUNCTION prefixroute._change_rule FROM PUBLIC;

CREATE FUNCTION prefixroute._changes_request(rule prefixroute._rules, changes jsonb)
    RETURNS prefixroute._request[]
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN ARRAY[jsonb_populate_record(
        prefixroute._new_request('kind', 'override', 'opclass', rule.opclass::text, 'in_place',
                                 'true', 'action', format('change rule "%s"', rule.name)),
        jsonb_build_object('changes', changes))];

CREATE FUNCTION prefixroute._check_prefix(rule prefixroute._rules, prefix text) RETURNS void
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    options constant jsonb := rule.body::jsonb;
BEGIN
    PERFORM prefixroute._require('prefix', prefix);
    IF octet_length(prefix) > 1024 THEN
        RAISE EXCEPTION 'prefix is too long for an override'
            USING ERRCODE = 'program_limit_exceeded', HINT = 'The limit is 1024 bytes.';
    ELSIF options->'segments' = '[1]' AND strpos(prefix COLLATE "C", options->>'delimiter') > 0 THEN
        RAISE EXCEPTION 'no key has the prefix "%"', prefix
            USING ERRCODE = 'invalid_parameter_value',
                  HINT = format('Leave out the delimiter "%s".', options->>'delimiter');
    END IF;
END
$$;

-- "option" is span, pin or unpin.
CREATE FUNCTION prefixroute._override_request(opclass oid, prefix text, option text, value numeric)
    RETURNS prefixroute._request[]
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    rule prefixroute._rules;
BEGIN
    IF option = 'span' THEN
        PERFORM prefixroute._check_range('span', value, 0, 255);
    ELSIF option = 'pin' THEN
        PERFORM prefixroute._check_range('slot', value, 0, 18446744073709551615);
    END IF;
    rule := prefixroute._rule_to_change(opclass);
    PERFORM prefixroute._check_prefix(rule, prefix);
    RETURN prefixroute._changes_request(rule, jsonb_build_object(
        prefix, jsonb_build_object(CASE option WHEN 'span' THEN 'span' ELSE 'pin' END, trunc(value))));
END
$$;

CREATE FUNCTION prefixroute.set_span(rule text, prefix text, span integer,
                                     dry_run boolean DEFAULT false) RETURNS SETOF prefixroute.step
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT * FROM prefixroute._numbered(prefixroute._run_moves(
        prefixroute._override_request(prefixroute._rule_class(rule), prefix, 'span', span), dry_run));
END;
COMMENT ON FUNCTION prefixroute.set_span IS 'spreads one prefix over span + 1 remainders';

CREATE FUNCTION prefixroute.pin(rule text, prefix text, slot numeric,
                                dry_run boolean DEFAULT false) RETURNS SETOF prefixroute.step
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT * FROM prefixroute._numbered(prefixroute._run_moves(
        prefixroute._override_request(prefixroute._rule_class(rule), prefix, 'pin', slot), dry_run));
END;
COMMENT ON FUNCTION prefixroute.pin IS 'gives one prefix an explicit slot';

CREATE FUNCTION prefixroute.unpin(rule text, prefix text, dry_run boolean DEFAULT false)
    RETURNS SETOF prefixroute.step
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT * FROM prefixroute._numbered(prefixroute._run_moves(
        prefixroute._override_request(prefixroute._rule_class(rule), prefix, 'unpin', NULL), dry_run));
END;
COMMENT ON FUNCTION prefixroute.unpin IS 'returns a pinned prefix to the slot that its hash gives';
