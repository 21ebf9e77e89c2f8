-- An index that starts with the prefix serves every form that fixes it.
CREATE SCHEMA pi;
SET search_path = pi, prefixroute;
CALL test.make('t', 'prefix', 2, $$SELECT format('t%s:%s', t, i) FROM generate_series(1, 10) t, generate_series(1, 500) i$$);
UPDATE t SET n = split_part(key, ':', 2)::int;
CREATE INDEX newest ON t (prefix(key), n DESC);
VACUUM ANALYZE t;

SELECT c AS condition, test.answer(q), test.rows(q), test.fetched(q) FROM unnest(ARRAY[
    $$key LIKE 't1:%'$$, $$key ^@ 't1:'$$, $$key ~ '^t1:'$$, $$key >= 't1:' AND key < 't1;'$$,
    $$split_part(key, ':', 1) = 't1'$$, $$split_part(key, ':', 1) = (SELECT 't1')$$,
    $$key LIKE 't1:%' AND n < 100$$]) c,
    format('SELECT key FROM t WHERE %s ORDER BY n DESC LIMIT 2', c) q;
SELECT test.answer(q), test.fetched(q) FROM unnest(ARRAY[
    $$SELECT min(n), max(n) FROM t WHERE key LIKE 't1:%'$$,
    $$SELECT key FROM t WHERE key LIKE 't1:%' AND n = 7$$]) q;

-- A scan that needs nothing but the index's columns does not visit the table.
SELECT test.answer(q), s->>'Node Type' AS node, s->>'Filter' AS filter
  FROM unnest(ARRAY[$$key LIKE 't1:%'$$, $$prefix(key) = 't1'$$]) c,
       format('SELECT sum(n) FROM t WHERE %s AND n < 50', c) q, test.scans(test.plan(q)) s;

-- Lists, and patterns that are known only at run time, which may leave the prefix open.
CREATE FUNCTION later(value text) RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN value; END $$;
SELECT c AS condition, test.rows(q), test.fetched(q) FROM unnest(ARRAY[
    $$key ^@ 't1:' OR key LIKE 't2:%' OR key ~ '^t3:'$$, $$key LIKE ANY ('{t1:%,t2:%,t3:%}')$$,
    $$split_part(key, ':', 1) IN (later('t1'), later('t2'))$$,
    $$split_part(key, ':', 1) = ANY (string_to_array(later('t1,t2'), ','))$$,
    $$key LIKE later('t1:%')$$]) c,
    format('SELECT key FROM t WHERE (%s) AND n = 7', c) q;
SET app.pattern = 't1:%';
SET prefixroute.enable_binding = off;
PREPARE seventh AS SELECT key FROM t WHERE key LIKE current_setting('app.pattern') AND n = 7 ORDER BY 1;
SELECT test.fetched('EXECUTE seventh');
SET app.pattern = 't1%';
EXECUTE seventh;
RESET prefixroute.enable_binding;
SET plan_cache_mode = force_generic_plan;
PREPARE newest AS SELECT n FROM t WHERE key LIKE $1 ORDER BY n DESC LIMIT 2;
PREPARE highest AS SELECT max(n) FROM t WHERE key >= $1 AND key < $2;
CREATE VIEW runs AS SELECT q, test.answer(q), test.fetched(q) < 10 AS stops_early FROM unnest(ARRAY[
    $$EXECUTE newest('t1:%')$$, $$EXECUTE newest('t1:1%')$$, $$EXECUTE newest('t1%9')$$,
    $$EXECUTE highest('t2:', 't2;')$$, $$EXECUTE highest('t2:7', 't3:1')$$]) q;
TABLE runs;
SET prefixroute.enable_binding = off;
TABLE runs;
RESET prefixroute.enable_binding;
RESET plan_cache_mode;

-- The same where no other index could find the rows, should the pattern be open.
CREATE TABLE bare (LIKE t) PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('bare', 2);
INSERT INTO bare TABLE t;
CREATE INDEX ON bare (prefix(key), n);
ANALYZE bare;
SET app.pattern = 't1:%';
SELECT test.answer(q), test.fetched(q) FROM concat($$SELECT n FROM bare
    WHERE key LIKE current_setting('app.pattern') ORDER BY n DESC LIMIT 2$$) q;

-- A column that is generated as the prefix may lead the index too.
CREATE TABLE g (key text COLLATE "C" NOT NULL, n int, tenant text GENERATED ALWAYS AS (prefix(key)) STORED,
                maybe text CHECK (maybe = prefix(key))) PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('g', 1);
INSERT INTO g SELECT key, n FROM t;
CREATE INDEX ON g (maybe, n);
CREATE INDEX ON g (tenant, n);
ANALYZE g;
SELECT test.answer(q), test.fetched(q) FROM concat($$SELECT key FROM g WHERE key LIKE 't1:%' ORDER BY n LIMIT 2$$) q;

-- These fix no single prefix.
SELECT test.answer(format('SELECT n FROM t WHERE %s ORDER BY n DESC LIMIT 2', c))
  FROM unnest(ARRAY[$$key LIKE 't1%'$$, $$key ^@ 't1:' OR key ^@ 't2:'$$, $$key LIKE ANY ('{t1:%,t2:%}')$$]) c;

-- A list for a later column must not upset the order, and another column's prefix is no use.
CREATE TABLE l (key text COLLATE "C", other text, a int, b int) PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('l', 1);
INSERT INTO l SELECT 't1:' || i, 't2:' || i, i % 5, i FROM generate_series(1, 1000) i;
CREATE INDEX ON l (prefix(key), a, b);
CREATE INDEX ON l (prefix(other), b);
ANALYZE l;
SET enable_sort = off;
SELECT ARRAY(SELECT b FROM l WHERE key ^@ 't1:' AND a > 0 AND b IN (4, 8, 11) ORDER BY a, b),
       ARRAY(SELECT b FROM l WHERE key ^@ 't1:' ORDER BY b LIMIT 2);
RESET enable_sort;

-- A key with no prefix has no second segment, but is its own prefix.
SELECT create_rule('second', segments => '{2}', missing => 'whole_key');
CALL test.make('s', 'second', 1, $$VALUES ('a'), ('x:a:1'), ('x:b:1')$$);
CREATE INDEX ON s (split_part(key, ':', 2), n);
SET enable_seqscan = off;
SELECT test.rows($$SELECT * FROM s WHERE second(key) = 'a'$$);
RESET enable_seqscan;

-- A stricter rule's function still refuses such a key, though the index has answered.
SELECT create_rule('loose', missing => 'whole_key');
CALL test.make('w', 'loose', 1, $$VALUES ('a'), ('a:1')$$);
CREATE INDEX ON w (loose(key), n);
SET enable_seqscan = off;
SELECT test.error($$SELECT * FROM w WHERE prefix(key) = 'a' ORDER BY n$$);
RESET enable_seqscan;

-- Row security still hides what it should.
CREATE ROLE regress_pi;
GRANT USAGE ON SCHEMA pi TO regress_pi;
GRANT SELECT ON t TO regress_pi;
ALTER TABLE t ENABLE ROW LEVEL SECURITY;
CREATE POLICY p ON t USING (n < 500);
SET ROLE regress_pi;
SELECT test.answer(q), test.fetched(q)
  FROM format('SELECT key FROM t WHERE key ^@ %L ORDER BY n DESC LIMIT 2', 't1:') q;
RESET ROLE;

CALL test.drop_schema('pi');
DROP ROLE regress_pi;
