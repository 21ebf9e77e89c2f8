-- Finding a rule that suits a table's keys, and the SQL that creates one.

CREATE FUNCTION prefixroute._qualified_rule(routing prefixroute._routed) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN format('%s.%I', routing.rule_schema::regnamespace, routing.rule_name);

-- About 10,000 keys from all over a table of so many rows, and the same ones each time.
CREATE FUNCTION prefixroute._some_keys(tbl regclass, key_column name, rows bigint) RETURNS text[]
    LANGUAGE plpgsql STABLE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    keys text[];
BEGIN
    -- A foreign partition cannot be sampled.
    EXECUTE format('SELECT ARRAY(SELECT t.%1$I::text FROM %2$s t '
                   || CASE WHEN EXISTS (SELECT FROM pg_partition_tree(tbl) p
                                          JOIN pg_foreign_table f ON f.ftrelid = p.relid)
                           THEN 'WHERE (hashtext(t.%1$I::text) & 1048575) < 10485.76 * %3$s'
                           ELSE 'TABLESAMPLE bernoulli (%3$s) REPEATABLE (0)'
                                ' WHERE t.%1$I IS NOT NULL' END
                   || ' LIMIT 20000)',
                   key_column, tbl, least(1e6 / greatest(rows, 1), 100)) INTO keys;
    RETURN keys;
END
$$;

-- How many of the largest prefixes it takes to hold all but a few stray rows; NULL if these do not.
CREATE FUNCTION prefixroute._main_prefixes(sizes bigint[], rows bigint) RETURNS bigint
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
    RETURN (SELECT min(s.n)
              FROM (SELECT row_number() OVER largest, sum(size) OVER largest FROM unnest(sizes) size
                    WINDOW largest AS (ORDER BY size DESC ROWS UNBOUNDED PRECEDING)) s (n, held)
             WHERE s.held >= rows - greatest(rows / 100, 3));

-- The main prefixes that a rule finds in a sample of so many rows.  NULL if it does not group
-- them: if it takes the whole of many keys, or a prefix has under two rows on average.
CREATE FUNCTION prefixroute._groups_under(keys text[], rows bigint, options jsonb) RETURNS bigint
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT prefixroute._main_prefixes(array_agg(p.n), cardinality(keys))
              FROM (SELECT count(*), count(*) FILTER (WHERE prefix = key COLLATE "C")
                      FROM unnest(keys) key, prefixroute.prefix_by(key, options::text) prefix
                     GROUP BY prefix COLLATE "C") p (n, whole)
            HAVING sum(p.whole) <= 0.5 * sum(p.n)
               AND prefixroute._estimate_prefixes(sum(p.n), count(*),
                                                  count(*) FILTER (WHERE p.n = 1),
                                                  sum(p.n) / greatest(rows, 1)) <= rows / 2);

CREATE FUNCTION prefixroute._handful() RETURNS integer
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN 8;

-- The rule on the fewest leading segments that gives more than a handful of main prefixes.  A
-- further segment counts only if it multiplies them: a few values are kinds of row, not tenants.
-- Leading segments keep LIKE and ranges pruning, and whole_key refuses no write.
CREATE FUNCTION prefixroute._best_segments(keys text[], rows bigint, delimiter text, hash text,
                                           OUT options jsonb, OUT prefixes bigint)
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    candidate jsonb;
    groups bigint;
BEGIN
    FOR depth IN 1..64 LOOP
        candidate := jsonb_build_object(
            'version', 1, 'take', 'segments', 'delimiter', delimiter, 'missing', 'whole_key',
            'segments', ARRAY(SELECT generate_series(1, depth)), 'span', 0, 'hash', hash);
        groups := prefixroute._groups_under(keys, rows, candidate);
        EXIT WHEN groups IS NULL;
        IF groups >= coalesce(prefixroute._handful() * prefixes, 1) THEN
            options := candidate;
            prefixes := groups;
        END IF;
        EXIT WHEN prefixes > prefixroute._handful();
    END LOOP;
END
$$;

-- A rule for keys of unknown form: by their tags, or else by the delimiter that comes first in
-- them.  Those that are also common inside a name count only where there is no other.
CREATE FUNCTION prefixroute._best_rule(keys text[], rows bigint,
                                       OUT options jsonb, OUT prefixes bigint)
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    delimiter text;
BEGIN
    options := (SELECT r.body::jsonb FROM prefixroute._rules r
                 WHERE r.schema = 'prefixroute'::regnamespace AND r.name = 'hashtag');
    prefixes := prefixroute._groups_under(keys, rows, options);
    FOR delimiter IN
        WITH used AS (
            SELECT d, d IN ('.', '_', '-') AS is_weak, avg(at) AS at
              FROM unnest(ARRAY[':', '/', '|', '#', '.', '_', '-']) d, unnest(keys) key,
                   nullif(strpos(key COLLATE "C", d), 0) at
             GROUP BY d HAVING count(at) >= 0.5 * count(*))
        SELECT d FROM used WHERE is_weak = (SELECT bool_and(is_weak) FROM used)
         ORDER BY at, d COLLATE "C"
    LOOP
        EXIT WHEN prefixes > 1;
        SELECT * INTO options, prefixes
          FROM prefixroute._best_segments(keys, rows, delimiter, 'xxh3');
    END LOOP;
    IF (prefixes > 1) IS NOT TRUE THEN
        options := NULL;
    END IF;
END
$$;

-- A rule with these options and overrides, named after a table and in its schema.
CREATE FUNCTION prefixroute._new_rule(tbl regclass, options jsonb, OUT rule text, OUT sql text)
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
BEGIN ATOMIC
    SELECT qualified, concat_ws(E'\n',
           format('SELECT prefixroute.create_rule(%L%s);', qualified,
                  (SELECT string_agg(format(', %s => %L', o.key,
                                            CASE o.key WHEN 'segments'
                                                       THEN translate(o.value, '[] ', '{}')
                                                       ELSE o.value END), '' ORDER BY o.key)
                     FROM jsonb_each_text(options - 'version' - 'overrides') o
                    WHERE NOT '{"take": "segments", "span": 0, "hash": "xxh3"}'
                              @> jsonb_build_object(o.key, options->o.key))),
           (SELECT string_agg(format('SELECT prefixroute.%s(%L, %L, %s);',
                                     replace(o.key, 'span', 'set_span'), qualified, p.key, o.value),
                              E'\n')
              FROM jsonb_each(options->'overrides') p, jsonb_each_text(p.value) o))
      FROM pg_class c, generate_series(1, 1000) n,
           concat(prefixroute._stem(tbl), '_rule', nullif(n, 1)) name,
           format('%s.%I', c.relnamespace::regnamespace, name) qualified
     WHERE c.oid = tbl
       AND NOT EXISTS (SELECT FROM pg_proc p
                        WHERE p.pronamespace = c.relnamespace
                          AND p.proname = ANY (ARRAY[name, name || '_hash',
                                                     name || '_probe']::name[]))
     ORDER BY n LIMIT 1;
END;
