-- Estimates by prefix, from the key's statistics alone.  ANALYZE reads every row here.
CREATE SCHEMA e;
SET search_path = e, prefixroute;
CREATE VIEW keys AS
SELECT t || ':' || i FROM (VALUES ('big', 8000), ('mid', 1000), ('small', 60), ('tiny', 8)
                           UNION ALL SELECT md5(i::text), 60 FROM generate_series(1, 200) i) v(t, n),
       generate_series(1, n) i;
CALL test.make('t', 'prefix', 4, 'TABLE keys');
CREATE FUNCTION within(factor numeric, query text) RETURNS boolean LANGUAGE sql
RETURN (SELECT (p->>'Plan Rows')::numeric / (p->>'Actual Rows')::numeric BETWEEN 1 / factor AND factor
          FROM test.plan(query) p);

SELECT c AS condition, bool_and(within(factor, 'SELECT * FROM t WHERE ' || format(c, tenant)))
  FROM (VALUES ('big', 2), ('mid', 2), ('small', 5), ('tiny', 5)) v(tenant, factor), unnest(ARRAY[
    $$prefix(key) = %L$$, $$split_part(key, ':', 1) = %L$$, $$prefix(key) IN (%L, 'absent')$$,
    $$key LIKE '%s:%%'$$, $$starts_with(key, '%s:')$$, $$strpos(key, '%s:') = 1$$,
    $$prefix(key) = %1$L AND split_part(key, ':', 1) = %1$L$$]) c GROUP BY 1 ORDER BY 1;
SET app.tenant = 'mid';
SELECT q AS query, within(2, q) FROM unnest(ARRAY[
    $$SELECT * FROM t WHERE prefix(key) = current_setting('app.tenant')$$,
    $$SELECT * FROM t WHERE prefix(key) = current_setting('app.tenant') AND key LIKE 'mid:%'$$,
    $$SELECT * FROM t WHERE key ^@ 'mid:' AND key LIKE 'mid:%'$$,
    $$SELECT prefix(key), count(*) FROM t GROUP BY 1$$, $$SELECT DISTINCT split_part(key, ':', 1) FROM t$$]) q;

-- A condition that is also taken below a window counts once.
SELECT within(2, $$SELECT * FROM (SELECT *, rank() OVER (PARTITION BY prefix(key) ORDER BY n) FROM t) s
                    WHERE key LIKE 'mid:%'$$);

-- Where a join fixes the tenant, each scan expects that tenant's rows, and no loop is chosen.
CALL test.make('child', 'prefix', 4, 'TABLE keys');
SELECT (s->>'Plan Rows')::numeric BETWEEN 60 / 5 AND 60 * 5 AS is_close, s->'Actual Loops' = '1' AS once
  FROM test.scans(test.plan($$SELECT a.n, b.n, c.n FROM t a JOIN child b USING (key) JOIN child c USING (key)
                               WHERE a.key LIKE 'small:%'$$)) s;

-- Each value of a list counts in its own partition, however long the list is.
SELECT n, within(2, format('SELECT * FROM t WHERE prefix(key) = ANY (%L)',
                           ARRAY(SELECT md5(i::text) FROM generate_series(1, n) i)))
  FROM unnest('{10,30,150}'::int[]) n;

-- A tenant that no bound has is counted far enough to see that it is tiny.
CALL test.make('medium', 'prefix', 1, $$SELECT format('t%s:%s', t, i) FROM generate_series(1, 40) t,
    generate_series(1, CASE WHEN t = 25 THEN 2 ELSE 400 END) i$$);
SELECT within(1, $$SELECT * FROM medium WHERE prefix(key) = 't25'$$);

-- A tenant that is lost in a large bucket is counted, but only for those who may read it all.
CALL test.make('large', 'prefix', 1, $$SELECT 'big:' || i FROM generate_series(1, 25000) i
    UNION ALL SELECT t || ':' || i FROM (VALUES ('a', 3), ('b', 100)) v(t, n), generate_series(1, n) i$$);
CREATE VIEW sizes AS
SELECT within(1, $$SELECT * FROM large WHERE prefix(key) = 'a'$$) AS a,
       within(1, $$SELECT * FROM large WHERE key LIKE 'b:%'$$) AS b;
TABLE sizes;
CREATE ROLE regress_estimates;
GRANT USAGE ON SCHEMA e TO regress_estimates;
CREATE VIEW shown AS TABLE large;
GRANT SELECT ON sizes, shown TO regress_estimates;
SET ROLE regress_estimates;
SELECT within(1, $$SELECT * FROM shown WHERE prefix(key) = 'a'$$) AS through_a_view;
RESET ROLE;
GRANT SELECT ON large TO regress_estimates;
ALTER TABLE large ENABLE ROW LEVEL SECURITY;
CREATE POLICY p ON large USING (true);
SET ROLE regress_estimates;
TABLE sizes;
RESET ROLE;

-- Core asks for a BRIN index's statistics without saying which table it has in mind.
CREATE INDEX ON large USING brin (n, lower(key));
SELECT test.rows($$SELECT * FROM large WHERE key LIKE 'a:%' AND n = 0 AND lower(key) = 'a:1'$$);

-- A new ANALYZE is noticed.
INSERT INTO t SELECT 'tiny:x' || i FROM generate_series(1, 3000) i;
ANALYZE t;
SELECT within(2, $$SELECT * FROM t WHERE prefix(key) = 'tiny'$$);

-- Among many tenants, an unknown one is not expected to fill a two-hundredth of its partition.
-- So the generic plan looks no dearer than the custom ones, and takes over at the sixth run.
CALL test.make('many', 'prefix', 2, $$SELECT i % 2000 || ':' || i FROM generate_series(1, 40000) i$$);
PREPARE by_pattern AS SELECT sum(n) > 0 FROM many WHERE key LIKE $1;
PREPARE by_prefix AS SELECT sum(n) > 0 FROM many WHERE prefix(key) = $1;
PREPARE sorted AS SELECT n FROM many WHERE key LIKE $1 ORDER BY n LIMIT 3;
DO $$ BEGIN FOR t IN 1..8 LOOP
    EXECUTE format($e$EXECUTE by_pattern('%1$s:%%'); EXECUTE by_prefix('%1$s'); EXECUTE sorted('%1$s:%%')$e$, t);
END LOOP; END $$;
SELECT name, generic_plans FROM pg_prepared_statements ORDER BY 1;
DEALLOCATE ALL;

-- Keys that repeat, and so are in no histogram.
CREATE TABLE r (key varchar(20)) PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('r', 1);
INSERT INTO r SELECT CASE WHEN i % 4 = 0 THEN 'a:' ELSE 'b:' END || i % 8 FROM generate_series(1, 4000) i;
ANALYZE r;
SELECT within(1.1, $$SELECT * FROM r WHERE prefix(key) = 'a'$$);

-- An operator that is not leakproof sees no prefix of a hidden row.
CREATE FUNCTION spy(a text, b text) RETURNS boolean LANGUAGE plpgsql STRICT IMMUTABLE
    AS $$ BEGIN RAISE NOTICE 'saw %', a; RETURN a = b; END $$;
CREATE OPERATOR === (FUNCTION = spy, LEFTARG = text, RIGHTARG = text, RESTRICT = eqsel);
GRANT SELECT ON r TO regress_estimates;
ALTER TABLE r ENABLE ROW LEVEL SECURITY;
CREATE POLICY p ON r USING (prefix(key) = 'c');
SET ROLE regress_estimates;
SELECT * FROM r WHERE prefix(key) === 'a';
RESET ROLE;

CALL test.drop_schema('e');
DROP ROLE regress_estimates;
