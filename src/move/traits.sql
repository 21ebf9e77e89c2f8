-- Comparing tables' definitions.  The texts here are compared and shown, and never run.

CREATE FUNCTION prefixroute._index_label(index regclass) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT format('an index on (%s)', string_agg(pg_get_indexdef(index, n, false), ', '))
              FROM pg_index i, generate_series(1, i.indnatts) n WHERE i.indexrelid = index);

-- What a table has.  "binds" is true for what limits, changes or hides rows, or serves queries.
CREATE FUNCTION prefixroute._traits(tbl regclass)
    RETURNS TABLE (label text, trait text, binds boolean)
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET extra_float_digits = 3
AS $$
BEGIN
    RETURN QUERY
    SELECT v.* FROM pg_class c LEFT JOIN pg_class toast ON toast.oid = c.reltoastrelid,
           LATERAL (VALUES
               ('owner', c.relowner::text, false),
               ('privileges', ARRAY(SELECT unnest(coalesce(c.relacl, acldefault('r', c.relowner)))::text
                                     ORDER BY 1)::text, false),
               ('partitioning', coalesce(pg_get_partkeydef(c.oid), ''), false),
               ('replica identity', c.relreplident::text, false),
               ('row security', prefixroute._row_security_actions(ARRAY[tbl])::text, true),
               ('storage options', concat_ws(' ', c.relpersistence, c.relam,
                                             prefixroute._option_list(c.reloptions),
                                             prefixroute._option_list(toast.reloptions, 'toast.')),
                false)) v
     WHERE c.oid = tbl
    UNION ALL
    SELECT format(v.what, a.attname), v.value, v.limits
      FROM pg_attribute a LEFT JOIN pg_attrdef d ON d.adrelid = tbl AND d.adnum = a.attnum,
           LATERAL (VALUES
               ('NOT NULL on column %I', nullif(a.attnotnull, false)::text, true),
               ('the default of column %I', pg_get_expr(d.adbin, tbl), a.attgenerated <> ''),
               ('privileges', a.attname || nullif(ARRAY(SELECT unnest(a.attacl)::text ORDER BY 1),
                                                  '{}')::text, false),
               ('the statistics options of column %I',
                nullif(concat(nullif(a.attstattarget, -1), prefixroute._option_list(a.attoptions)),
                       ''), false)) v (what, value, limits)
     WHERE a.attrelid = tbl AND a.attnum > 0 AND NOT a.attisdropped AND v.value IS NOT NULL
    UNION ALL
    SELECT CASE k.contype WHEN 'c' THEN format('constraint %I', k.conname)
                          ELSE 'constraint ' || pg_get_constraintdef(k.oid) END,
           pg_get_constraintdef(k.oid), k.conislocal AND k.contype <> 'n'
      FROM pg_constraint k WHERE k.conrelid = tbl AND k.contype IN ('c', 'n', 'p', 'u', 'x')
    UNION ALL
    SELECT prefixroute._index_label(c.oid),
           concat_ws(' ', c.relam, c.relispartition, prefixroute._option_list(c.reloptions),
                     i.indnkeyatts, i.indisunique, i.indnullsnotdistinct, i.indisclustered,
                     i.indisreplident, i.indclass, i.indcollation, i.indoption,
                     pg_get_expr(i.indpred, tbl)), NOT c.relispartition
      FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid WHERE i.indrelid = tbl
    UNION ALL
    -- Our own triggers are given to whichever leaves need them.
    SELECT format('trigger %I', t.tgname),
           t.tgenabled::text || replace(pg_get_triggerdef(t.oid), tbl::text, ''),
           t.tgparentid = 0 OR t.tgenabled <> above.tgenabled
      FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid
      LEFT JOIN pg_trigger above ON above.oid = t.tgparentid
     WHERE t.tgrelid = tbl AND NOT t.tgisinternal AND f.pronamespace <> 'prefixroute'::regnamespace
    UNION ALL
    SELECT format('policy %I', p.polname),
           format('%s %s %s %L %L', p.polcmd, p.polpermissive, p.polroles,
                  pg_get_expr(p.polqual, tbl), pg_get_expr(p.polwithcheck, tbl)), true
      FROM pg_policy p WHERE p.polrelid = tbl
    UNION ALL
    -- One that collects nothing is no loss.  A move between servers leaves such a one.
    SELECT 'statistics on ' || pg_get_statisticsobjdef_columns(s.oid), s.stxkind::text, true
      FROM pg_statistic_ext s WHERE s.stxrelid = tbl AND s.stxstattarget IS DISTINCT FROM 0;
END
$$;

-- Partitions whose rows are about to be mixed must be alike, as must the levels under them,
-- but for their tablespaces, schemas, comments and column storage: there is no right way to
-- merge grants or triggers.
CREATE FUNCTION prefixroute._merge_obstacles(partitions regclass[]) RETURNS SETOF text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    WITH RECURSIVE tree (top, member, path) AS (
        SELECT p, p::oid, '' COLLATE "default" FROM unnest(partitions) p
         WHERE cardinality(partitions) > 1
        UNION ALL
        SELECT top, c.oid, path || ', in the partition ' || pg_get_expr(c.relpartbound, c.oid)
                                                             COLLATE "default"
          FROM tree JOIN pg_inherits i ON i.inhparent = member
          JOIN pg_class c ON c.oid = i.inhrelid
    ), traits AS MATERIALIZED (
        SELECT top, t.label || path AS label, t.trait FROM tree, prefixroute._traits(member) t
        UNION ALL
        SELECT top, 'having' || substr(path, length(', in') + 1), '' FROM tree WHERE path <> ''
    ), uneven AS (
        SELECT label, array_agg(DISTINCT top) AS haves FROM traits GROUP BY label, trait
        HAVING count(DISTINCT top) < cardinality(partitions)
    ), differences AS (
        SELECT DISTINCT ON (other) other, label FROM uneven, unnest(partitions) other
         WHERE (other = ANY (haves)) <> (partitions[1] = ANY (haves))
         ORDER BY other, length(label), label COLLATE "C")
    SELECT format('Partition %s would be merged with %s, but differs in: %s', partitions[1],
                  string_agg(other::text, ', ' ORDER BY other), label)
      FROM differences GROUP BY label;
END;

-- Changes whenever DDL changes what a copy of the table, or of these partitions, should have.
-- Grants and foreign keys are left out, since the swap reads those afresh.
CREATE FUNCTION prefixroute._definition_digest(tbl regclass, partitions regclass[]) RETURNS text
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    members constant oid[] := tbl || prefixroute._with_partitions(partitions);
    indexes constant oid[] :=
        ARRAY(SELECT i.indexrelid FROM pg_index i WHERE i.indrelid = ANY (members));
BEGIN
    RETURN encode(sha256(convert_to(ARRAY(
        SELECT (c.oid, c.relkind, c.relnamespace, c.relowner, c.relam, c.reltablespace,
                CASE c.relkind WHEN 'r' THEN c.relfilenode END, c.relpersistence, c.reloptions,
                c.relrowsecurity, c.relforcerowsecurity, c.relreplident)::text
          FROM pg_class c WHERE c.oid = ANY (members || indexes)
        UNION ALL
        SELECT (a.attrelid, a.attnum, a.attname, a.atttypid, a.atttypmod, a.attcollation,
                a.attnotnull, a.attgenerated, a.attstorage, a.attcompression, a.attstattarget,
                a.attoptions)::text
          FROM pg_attribute a WHERE a.attrelid = ANY (members) AND a.attnum > 0
        UNION ALL
        SELECT (i.indexrelid, i.indisvalid, i.indisclustered, i.indisreplident)::text
          FROM pg_index i WHERE i.indrelid = ANY (members)
        UNION ALL
        SELECT (d.oid, d.xmin)::text FROM pg_attrdef d WHERE d.adrelid = ANY (members)
        UNION ALL
        SELECT (k.oid, k.xmin)::text FROM pg_constraint k
         WHERE k.conrelid = ANY (members) AND k.contype <> 'f'
        UNION ALL
        SELECT (t.oid, t.xmin)::text FROM pg_trigger t
         WHERE t.tgrelid = ANY (members) AND NOT t.tgisinternal
        UNION ALL
        SELECT (p.oid, p.xmin)::text FROM pg_policy p WHERE p.polrelid = ANY (members[2:])
        UNION ALL
        SELECT (s.oid, s.xmin)::text FROM pg_statistic_ext s WHERE s.stxrelid = ANY (members[2:])
        UNION ALL
        SELECT (i.inhrelid, i.xmin)::text FROM pg_inherits i WHERE i.inhrelid = ANY (members)
        UNION ALL
        SELECT (d.objoid, d.objsubid, d.xmin)::text FROM pg_description d
         WHERE d.objoid = ANY (members[2:])
         ORDER BY 1)::text, getdatabaseencoding())), 'hex');
END
$$;
