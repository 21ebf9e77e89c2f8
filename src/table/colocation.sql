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

-- The tables that keep one layout with this one.  Two levels of one table never do, and a
-- session's temporary tables are no business of any other's.
CREATE FUNCTION prefixroute._group_of(tbl regclass) RETURNS regclass[]
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN prefixroute._topmost(ARRAY(
        WITH candidates AS MATERIALIZED (
            SELECT r.tbl FROM prefixroute._routed r JOIN pg_class c ON c.oid = r.tbl
             WHERE r.opclass = (SELECT (prefixroute._routing(_group_of.tbl)).opclass)
               AND (r.tbl = _group_of.tbl
                    OR c.relpersistence <> 't' AND NOT prefixroute._is_being_built(r.tbl)
                       AND r.tbl NOT IN (SELECT pg_partition_ancestors(_group_of.tbl))))
        SELECT c.tbl FROM candidates c
         WHERE prefixroute._layout(c.tbl) = (SELECT prefixroute._layout(_group_of.tbl))
         ORDER BY 1));

-- The prefixes of a column and of the key, as pg_get_expr() writes them.
CREATE FUNCTION prefixroute._prefix_calls(tbl regclass, column_name name) RETURNS text[]
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
    RETURN ARRAY(
        SELECT format(CASE a.atttypid WHEN 'text'::regtype THEN '%s.%I(%I)'
                                      ELSE '%s.%I((%I)::%s)' END,
                      r.rule_schema::regnamespace, r.rule_name, a.attname, 'text'::regtype)
          FROM prefixroute._routing(tbl) r,
               unnest(ARRAY[column_name, r.key_column]) WITH ORDINALITY c (name, n)
          JOIN pg_attribute a ON a.attrelid = _prefix_calls.tbl AND a.attname = c.name
         ORDER BY c.n);

-- The CHECK constraints that keep a column's prefix equal to the key's.
CREATE FUNCTION prefixroute._same_prefix_checks(tbl regclass, column_name name)
    RETURNS TABLE (conname name, convalidated boolean)
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT k.conname, k.convalidated
      FROM prefixroute._prefix_calls(tbl, column_name) calls, pg_constraint k
     WHERE k.conrelid = tbl AND k.contype = 'c' AND NOT to_jsonb(k) @> '{"conenforced": false}'
       AND pg_get_expr(k.conbin, k.conrelid) IN (format('(%s = %s)', calls[1], calls[2]),
                                                 format('(%s = %s)', calls[2], calls[1]));
END;
