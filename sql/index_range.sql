-- Inside a partition, the key's own index finds a prefix's rows and no others.
CREATE SCHEMA i;
SET search_path = i, prefixroute;
CREATE VIEW keys AS
SELECT format('t%s:o:%s', t, i) AS key FROM generate_series(1, 2000) t, generate_series(1, 5) i
UNION ALL VALUES ('é:1'), ('¿:1'), ('À:1');
SELECT create_rule('pair', segments => '{1,2}'), create_rule('one', take => 'chars', chars => 1);
CALL test.make('t', 'prefix', 1, 'TABLE keys');
CALL test.make('loose', 'loose_prefix', 1, $$TABLE keys UNION ALL VALUES ('t1'), ('t10')$$, 'varchar(30) COLLATE "C"');
CALL test.make('by_pair', 'pair', 1, $$TABLE keys UNION ALL VALUES ('t1:o'), ('t1:o0:1')$$);
CALL test.make('by_one', 'one', 1, 'TABLE keys');

SELECT q AS query, test.rows(s), test.fetched(s) FROM unnest(ARRAY[
    $$t WHERE prefix(key) = 't1'$$, $$t WHERE split_part(key, ':', 1) = 't1'$$, $$t WHERE left(key, 3) = 't1:'$$,
    $$t WHERE prefix(key) IN ('t1', 't2')$$, $$t WHERE prefix(key) = 't1' OR key = 't2:o:1' OR key LIKE 't3:%'$$,
    $$t WHERE key LIKE concat('t1:', '%')$$, $$t WHERE key LIKE ANY ('{t1:%,t2:%}')$$,
    $$t WHERE prefix(key) = (SELECT 't1')$$, $$t WHERE key LIKE (SELECT 't1:%')$$, $$t WHERE key ~ (SELECT '^t1:')$$,
    $$t WHERE prefix(key) = 't1:o'$$, $$loose WHERE loose_prefix(key) = 't1'$$, $$by_pair WHERE pair(key) = 't1:o'$$,
    $$by_one WHERE one(key) = '¿'$$, $$by_one WHERE one(key) = (SELECT 'é')$$]) q,
    format('SELECT * FROM %s', q) s;

SET plan_cache_mode = force_generic_plan;
PREPARE by_prefix AS SELECT * FROM t WHERE prefix(key) = $1;
PREPARE by_head AS SELECT * FROM t WHERE key ^@ $1;
PREPARE by_pattern AS SELECT * FROM t WHERE key LIKE $1;
PREPARE by_root AS SELECT * FROM loose WHERE loose_prefix(key) = $1;
SELECT q, test.rows(q), test.fetched(q) FROM unnest(ARRAY[$$EXECUTE by_prefix('t1')$$, $$EXECUTE by_prefix(NULL)$$,
    $$EXECUTE by_head('t1:')$$, $$EXECUTE by_head('¿')$$, $$EXECUTE by_head('')$$, $$EXECUTE by_pattern('t1:%')$$,
    $$EXECUTE by_pattern('%:o:1')$$, $$EXECUTE by_root('t1')$$]) q;
RESET plan_cache_mode;

-- The range is an index condition only, and keeps the index's order.
SET enable_sort = off;
SELECT p->>'Node Type' AS node, p->>'Index Cond' AS index_cond, p->>'Filter' AS filter
  FROM test.plan($$SELECT * FROM t WHERE prefix(key) = 't1' ORDER BY key DESC$$, 'COSTS OFF') p;
RESET enable_sort;

-- An exact range needs no filter, in a plain scan or a bitmap scan.
CREATE FUNCTION later(value text) RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN value; END $$;
CREATE VIEW filters AS
SELECT q AS query, test.rows(s), (SELECT bool_or(scan ? 'Filter') FROM test.scans(test.plan(s)) scan) AS filter
  FROM unnest(ARRAY[
    $$t WHERE prefix(key) = 't1'$$, $$t WHERE key LIKE 't1:%'$$, $$t WHERE key LIKE 't199%%'$$,
    $$t WHERE starts_with(key, 't1:')$$, $$t WHERE strpos(key, 't1:') = 1$$, $$by_one WHERE one(key) = 'é'$$,
    $$t WHERE prefix(key) = later('t1')$$, $$t WHERE prefix(key) = later('t1:o')$$,
    -- Each of these ranges has keys that do not match.
    $$t WHERE prefix(key) = 't1:o'$$, $$t WHERE key LIKE 't1:%1'$$, $$t WHERE key LIKE 't1:o:1_%'$$,
    $$t WHERE left(key, 4) = 't1:'$$, $$t WHERE key LIKE later('t1:%1')$$, $$by_one WHERE one(key) = 'é:'$$,
    $$by_one WHERE one(key) = later('é:')$$, $$by_pair WHERE pair(key) = later('t1')$$]) q,
    format('SELECT * FROM %s', q) s;
SET enable_seqscan = off;
SET enable_bitmapscan = off;
CREATE TABLE plain_filters AS TABLE filters;
TABLE plain_filters;
RESET enable_bitmapscan;
SET enable_indexscan = off;
TABLE filters EXCEPT TABLE plain_filters;
RESET enable_indexscan;

-- A foreign key's index finds the prefix too, if the column always has it.
CREATE TABLE child (key text COLLATE "C" NOT NULL, parent text COLLATE "C" NOT NULL, maybe text COLLATE "C",
                    bare text COLLATE "C" NOT NULL, CHECK (prefix(parent) = prefix(key)),
                    CHECK (prefix(maybe) = prefix(key)), CHECK (split_part(bare, ':', 1) = prefix(key)))
    PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('child', 1);
INSERT INTO child SELECT key, key, NULL, prefix(key) FROM t;
CREATE INDEX ON child (parent);
CREATE INDEX ON child (maybe);
CREATE INDEX ON child (bare);
VACUUM ANALYZE child;
SELECT c AS "column", test.rows(q), test.fetched(q)
  FROM unnest('{parent,maybe,bare}'::text[]) c, format($$SELECT %s FROM child WHERE key LIKE 't1:%%' ORDER BY 1$$, c) q;
SELECT test.rows($$SELECT parent FROM child WHERE key LIKE 't1:o:1%' ORDER BY 1$$);
RESET enable_seqscan;

-- A long head gives a wider range, and the functions for bounds take any input.
INSERT INTO by_pair SELECT repeat('é', 600) || ':' || i || ':x' FROM generate_series(1, 3) i;
SELECT test.rows(q), test.fetched(q) FROM unnest(ARRAY[
    $$SELECT * FROM by_pair WHERE key LIKE (SELECT repeat('é', 600) || ':2:%')$$,
    $$SELECT * FROM by_pair WHERE strpos(key, repeat('é', 600) || ':2:') = 1$$,
    $$SELECT * FROM by_pair WHERE pair(key) = repeat('é', 600) || ':2'$$]) q;
SELECT p AS pattern, _range_start(p, false) AS "like", _range_start(p, true) AS regex,
       _range_end(p), _range_tail(p) IS NULL AS has_end
  FROM unnest(ARRAY['', '%', '^a\uD800', '^a\x7FFFFFF0', '^a\0b$', '^(?!)', '^$']) p;
SELECT _range_start('a\', false), test.sqlstate($$SELECT _range_start('^(', true)$$),
       test.sqlstate($$SELECT _range_start(repeat('(', 100000), true)$$);

-- Each partition looks up only its own values of a list.
CALL test.make('four', 'prefix', 4, 'TABLE keys');
SELECT test.rows(q), test.fetched(q),
       (SELECT count(*) FROM jsonb_path_query(test.plan(q), 'strict $.**."Index Cond"')) AS ranges
  FROM unnest(ARRAY[$$prefix(key) IN ('t1', 't2', 't3', 't4', 't5', 't6')$$,
                    $$key ^@ 't1:' OR key ^@ 't2:' OR prefix(key) = 't3' OR key = 't4:o:1'$$]) c,
       concat('SELECT * FROM four WHERE ', c) q;

-- A join's range is costed as a narrow one, so the planner takes it unforced.
CREATE TABLE wanted AS SELECT 't' || i AS tenant FROM generate_series(1, 10) i;
ANALYZE wanted;
CLUSTER t_p1_0 USING t_p1_0_pkey;
ANALYZE t;
SELECT test.fetched('SELECT * FROM wanted JOIN t ON prefix(key) = tenant', 't_');

-- But a join by partition does not fetch whole partitions through their indexes.
CALL test.make('few', 'prefixroute.prefix', 4, $$SELECT i || ':0' FROM generate_series(1, 400) i$$);
CALL test.make('many', 'prefixroute.prefix', 4, $$SELECT i % 400 || ':' || i FROM generate_series(1, 20000) i$$);
SET enable_partitionwise_join = on;
SELECT jsonb_path_exists(test.plan('SELECT * FROM few f JOIN many m ON prefix(f.key) = prefix(m.key)'),
                         '$.** ? (@."Node Type" == "Nested Loop")') AS nested_loop;
RESET enable_partitionwise_join;

-- Scans that may not use an index do not get one.
SELECT count(*) FROM t TABLESAMPLE bernoulli (0) WHERE prefix(key) = 't1';
CREATE ROLE regress_prefixroute_tenant;
GRANT USAGE ON SCHEMA i TO regress_prefixroute_tenant;
GRANT SELECT, UPDATE ON t, loose TO regress_prefixroute_tenant;
ALTER TABLE t ENABLE ROW LEVEL SECURITY;
ALTER TABLE loose ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON t USING (prefix(key) = current_setting('app.tenant'));
CREATE POLICY open ON loose USING (n = 0);
SET ROLE regress_prefixroute_tenant;
SET app.tenant = 't1';
SELECT test.fetched('TABLE t') AS policy, test.fetched($$SELECT * FROM loose WHERE key LIKE 't1:%'$$) AS under_a_policy;
BEGIN;
DECLARE walk CURSOR FOR SELECT * FROM t ORDER BY key FOR UPDATE;
FETCH walk;
UPDATE t SET n = 1 WHERE CURRENT OF walk RETURNING *;
ROLLBACK;
RESET ROLE;

CALL test.drop_schema('i');
DROP ROLE regress_prefixroute_tenant;
