-- Pruning through joins, views, UNION ALL, sub-partitions and row security.
CREATE SCHEMA p;
SET search_path = p, prefixroute;
SELECT create_rule('fine', segments => '{1,3}'), create_rule('core', hash => 'postgres');
CALL test.make('a', 'prefix', 8, 'SELECT key FROM test.keys');
CALL test.make('b', 'prefix', 8, 'SELECT key FROM test.keys WHERE i < 3');
CALL test.make('c', 'core', 5, 'SELECT key FROM test.keys WHERE i = 1');

SELECT q AS query, test.rows(s), test.reads(s, 'a_') AS a, test.reads(s, 'b_') AS b FROM unnest(ARRAY[
    $$a JOIN b ON prefix(a.key) = prefix(b.key) WHERE a.key LIKE 't1:%'$$,
    $$a JOIN b ON prefix(a.key) = split_part(b.key, ':', 1) WHERE b.key = 't1:o:1'$$,
    $$a JOIN b USING (key) WHERE prefix(a.key) IN ('t1', 't2')$$,
    $$a, c, b WHERE prefix(a.key) = core(c.key) AND core(c.key) = prefix(b.key) AND c.key ^@ 't1:'$$,
    $$a LEFT JOIN b ON prefix(a.key) = prefix(b.key) WHERE a.key LIKE 't1:%'$$,
    $$a LEFT JOIN b ON a.key = b.key AND b.key LIKE 't1:%'$$,
    $$a LEFT JOIN b ON a.key = b.key AND a.key LIKE 't1:%'$$,
    $$a LEFT JOIN b ON a.key = b.key WHERE b.key LIKE 't1:%' OR b.key IS NULL$$,
    $$a FULL JOIN b ON a.key = b.key AND b.key LIKE 't1:%'$$,
    $$a FULL JOIN (SELECT * FROM b WHERE key LIKE 't1:%') b ON a.key = b.key$$,
    $$a WHERE EXISTS (SELECT FROM b WHERE prefix(b.key) = prefix(a.key) AND b.key LIKE 't1:%')$$,
    $$a WHERE NOT EXISTS (SELECT FROM b WHERE prefix(b.key) = prefix(a.key) AND b.key LIKE 't1:%')$$,
    $$a JOIN b ON a.key = b.key WHERE (a.key LIKE 't1:%' AND b.n = 0) OR (b.key LIKE 't2:%' AND a.n = 0)$$,
    $$a JOIN b ON a.n = b.n WHERE a.key LIKE 't1:%' OR b.key LIKE 't1:%'$$]) q,
    format('SELECT * FROM %s', q) s;
SELECT * FROM test.try_generic('a JOIN b ON prefix(a.key) = prefix(b.key)', 'a.key LIKE $1', $$'t1:%'$$, $$'t1%'$$);

-- The children of a UNION ALL differ in rule, modulus and kind.
CREATE TABLE plain AS SELECT key, 0 AS n FROM test.keys WHERE i = 2;
CREATE VIEW united AS
SELECT n, key, prefix(key) AS tenant FROM a UNION ALL SELECT n, key, core(key) FROM c
UNION ALL SELECT n, key, prefix(key) FROM b WHERE n = 0 UNION ALL SELECT n, key, 't1' FROM plain
UNION ALL SELECT 0, NULL, 't1';
CREATE VIEW fenced WITH (security_barrier) AS SELECT * FROM a WHERE key LIKE 't1:%';
SELECT * FROM test.try('united', $$key LIKE 't1:%'$$, $$tenant = 't1'$$, $$tenant = 't1' AND tenant = (SELECT 't1')$$,
                       $$key LIKE 't1:%' AND key LIKE 't2:%'$$);
SELECT * FROM test.try_generic('united', 'key LIKE $1', $$'t1:%'$$, $$'t%'$$);
SELECT * FROM test.try_generic('united', 'tenant = $1', $$'t1'$$, $$'t2'$$);
SELECT * FROM test.try('fenced', 'true');

-- A child that is pruned to nothing leaves its siblings alone.
CREATE TABLE holes (key text COLLATE "C") PARTITION BY HASH (key prefix_ops);
CREATE TABLE holes_0 PARTITION OF holes FOR VALUES WITH (MODULUS 1000, REMAINDER 0);
SELECT * FROM test.try('(TABLE holes UNION ALL SELECT key FROM c WHERE n = 0 UNION ALL SELECT key FROM a) u', $$key LIKE 't1:%'$$);

-- Hash under range, with other moduli, rules and column orders in each branch.
CREATE TABLE years (key text COLLATE "C", year int) PARTITION BY RANGE (year);
CREATE TABLE year_1 PARTITION OF years FOR VALUES FROM (1) TO (2) PARTITION BY HASH (key prefix_ops);
CREATE TABLE year_2 (year int, key text COLLATE "C") PARTITION BY HASH (key prefix_ops);
ALTER TABLE years ATTACH PARTITION year_2 FOR VALUES FROM (2) TO (3);
CREATE TABLE year_3 PARTITION OF years FOR VALUES FROM (3) TO (4) PARTITION BY HASH (key core_ops);
CREATE TABLE year_4 PARTITION OF years DEFAULT;
SELECT create_partitions('year_1', 4), create_partitions('year_2', 7), create_partitions('year_3', 3);
INSERT INTO years SELECT key, i FROM test.keys;
SELECT * FROM test.try('years', $$key LIKE 't1:%'$$, $$key LIKE 't1:%' AND year = 2$$, $$key = 'bad'$$);
SELECT * FROM test.try_generic('years', 'key LIKE $1', $$'t1:%'$$, $$'t%'$$);

-- Range, a finer rule and the same rule again, under hash.
CREATE TABLE deep (key text COLLATE "C", year int) PARTITION BY HASH (key prefix_ops);
CREATE TABLE deep_0 PARTITION OF deep FOR VALUES WITH (MODULUS 3, REMAINDER 0) PARTITION BY RANGE (year);
CREATE TABLE deep_0a PARTITION OF deep_0 FOR VALUES FROM (1) TO (3);
CREATE TABLE deep_0b PARTITION OF deep_0 DEFAULT;
CREATE TABLE deep_1 PARTITION OF deep FOR VALUES WITH (MODULUS 3, REMAINDER 1) PARTITION BY HASH (key fine_ops);
CREATE TABLE deep_2 PARTITION OF deep FOR VALUES WITH (MODULUS 3, REMAINDER 2) PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('deep_1', 4), create_partitions('deep_2', 5);
INSERT INTO deep SELECT key, i FROM test.keys;
SELECT left(partition_of('deep', tenant || ':o:1')::text, 6) AS branch, planned.rows, planned.reads, generic.rows, generic.reads,
       count(*) AS tenants
  FROM test.keys, test.try('deep', format($$key LIKE '%s:%%'$$, tenant)) planned,
       test.try_generic('deep', 'key LIKE $1', quote_literal(tenant || ':%')) generic
 WHERE i = 1 GROUP BY 1, 2, 3, 4, 5 ORDER BY 1;

-- More rules in one query than there are hint families.
DO $$
BEGIN
    FOR i IN 1..10 LOOP
        PERFORM create_rule('r' || i, span => i % 2);
        CALL test.make('many_' || i, 'r' || i, 4, 'SELECT key FROM test.keys');
    END LOOP;
END $$;
SELECT t.* FROM test.try((SELECT '(' || string_agg('TABLE many_' || i, ' UNION ALL ') || ') u' FROM generate_series(1, 10) i),
                         $$key LIKE 't1:%'$$, $$key = 'bad'$$) t;

-- Row security.
CREATE ROLE regress_prefixroute_tenant;
GRANT USAGE ON SCHEMA p TO regress_prefixroute_tenant;
GRANT SELECT, UPDATE ON a, b, years TO regress_prefixroute_tenant;
ALTER TABLE a ENABLE ROW LEVEL SECURITY;
ALTER TABLE years ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON a USING (prefix(key) = current_setting('app.tenant'));
CREATE POLICY own ON years USING (key LIKE 't2:%' OR prefix(key) = current_user);
SET ROLE regress_prefixroute_tenant;
SET app.tenant = 't1';
SELECT test.rows(q), test.reads(q) FROM unnest(ARRAY['TABLE a', $$SELECT * FROM a WHERE key LIKE 't2:%'$$,
    'SELECT * FROM a JOIN b USING (key)', 'SELECT * FROM b LEFT JOIN a USING (key)',
    'SELECT key FROM a UNION ALL SELECT key FROM a', 'UPDATE a SET n = 1 RETURNING key',
    'SELECT * FROM years WHERE year = 2']) q;
PREPARE mine AS SELECT min(key), count(*) FROM a;
EXECUTE mine;
SET app.tenant = 't2';
EXECUTE mine;
RESET ROLE;

CALL test.drop_schema('p');
DROP ROLE regress_prefixroute_tenant;
