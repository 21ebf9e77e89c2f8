-- Reports on balance, and verify.
CREATE SCHEMA b;
SET search_path = b, prefixroute;
\set SHOW_CONTEXT never
CREATE VIEW keys AS SELECT format('t%s:%s', t, i) AS key FROM generate_series(1, 2000) t, generate_series(1, 5) i;
CALL test.make('even', 'prefix', 4, 'TABLE keys');
CALL test.make('hot', 'prefix', 4, $$TABLE keys UNION ALL SELECT 'acme:' || generate_series(1, 10000)$$);
CALL test.make('few', 'prefix', 8, $$SELECT key FROM keys WHERE key ~ '^t[123]:'$$);
CALL test.make('empty', 'prefix', 2, 'SELECT NULL WHERE false');
CALL test.make('single', 'prefix', 1, 'TABLE keys');
CREATE TABLE bare (key text) PARTITION BY HASH (key prefix_ops);

SELECT partition, rows, bytes = pg_total_relation_size(partition) AS bytes, prefixes, share, bar, estimated FROM distribution('hot');
SELECT partition, rows, prefixes, share, bar FROM distribution('few');
SELECT partition, rows, prefixes, share, bar FROM distribution('empty');
SELECT * FROM top_prefixes('hot', n => 3);
SELECT tbl, b.* FROM unnest('{even,hot,few,empty,single,bare}'::regclass[]) tbl, balance(tbl) b;

-- A partition twice as wide is expected to hold twice as much; leaves count one by one.
CREATE TABLE mixed (key text) PARTITION BY HASH (key prefix_ops);
CREATE TABLE mixed_a PARTITION OF mixed FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE mixed_b PARTITION OF mixed FOR VALUES WITH (MODULUS 4, REMAINDER 1);
CREATE TABLE mixed_c PARTITION OF mixed FOR VALUES WITH (MODULUS 4, REMAINDER 3) PARTITION BY HASH (key);
CREATE TABLE mixed_c0 PARTITION OF mixed_c FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE mixed_c1 PARTITION OF mixed_c FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO mixed TABLE keys UNION ALL SELECT NULL;
SELECT * FROM balance('mixed');

-- simulate needs no table, and says what a table would.
SELECT * FROM simulate('SELECT key FROM hot;', 'prefix', 4);
SELECT * FROM simulate('SELECT key, n FROM hot -- with a span', 'prefix', 4, span => 3);
SELECT * FROM simulate($$VALUES ('acme:1'), (NULL)$$, 'prefix', 3);

-- Samples say that they are estimates, and come near.
SELECT bool_and(s.estimated AND s.bar ~ '^~+$') AS marked, bool_and(s.rows BETWEEN d.rows * 0.8 AND d.rows * 1.2) AS rows,
       bool_and(s.prefixes BETWEEN d.prefixes * 0.7 AND d.prefixes * 1.3) AS prefixes
  FROM distribution('even') d JOIN distribution('even', sample => 50) s USING (partition);
SELECT prefix, rows BETWEEN 8000 AND 12000 AS rows, estimated FROM top_prefixes('hot', 1, sample => 20);
SELECT sum(rows) BETWEEN 8000 AND 12000 AS rows, bool_and(estimated) AS estimated FROM simulate('TABLE keys', 'prefix', 4, sample => 20);
SELECT more_than_chance, estimated FROM balance('hot', sample => 20);

SELECT call, test.error('SELECT prefixroute.' || call) FROM unnest(ARRAY[
    $$distribution('keys')$$, $$distribution(NULL)$$, $$distribution('hot', 0)$$, $$balance('hot', 101)$$,
    $$top_prefixes('hot', -1)$$, $$simulate('TABLE keys', 'prefix', 2000000000)$$, $$simulate('TABLE keys', 'none', 2)$$,
    $$simulate('TABLE keys', 'prefix', 2, 256)$$, $$simulate('SELECT 1', 'prefix', 2)$$, $$verify('keys')$$]) call
\g (format=unaligned)

-- Privileges and row security apply, with a policy that needs the caller's search path.
CREATE ROLE regress_prefixroute_tenant;
GRANT USAGE ON SCHEMA b TO regress_prefixroute_tenant;
GRANT SELECT ON hot, few TO regress_prefixroute_tenant;
CREATE FUNCTION my_tenant() RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN (SELECT prefix(min(key)) FROM few); END $$;
ALTER TABLE hot ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON hot USING (prefix(key) = my_tenant());
SET ROLE regress_prefixroute_tenant;
SELECT prefix, rows FROM top_prefixes('hot');
SELECT rows, prefixes FROM balance('hot');
SELECT f, test.sqlstate(format('SELECT %s(%L)', f, 'even')) FROM unnest('{distribution,top_prefixes,balance,verify}'::text[]) f;
RESET ROLE;

-- Misplace rows as a damaged catalog would: attach under one rule, then claim another.
SELECT count(*) AS misplaced FROM unnest('{even,mixed,empty}'::regclass[]) tbl, verify(tbl);
CREATE TABLE damaged (key text, n int) PARTITION BY HASH (key slash_prefix_ops);
CREATE TABLE damaged_0 PARTITION OF damaged FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE damaged_1 PARTITION OF damaged FOR VALUES WITH (MODULUS 2, REMAINDER 1) PARTITION BY LIST (n);
CREATE TABLE damaged_1x PARTITION OF damaged_1 DEFAULT;
INSERT INTO damaged SELECT key FROM few UNION ALL VALUES ('refused'), (NULL);
UPDATE pg_partitioned_table SET partclass = (SELECT partclass FROM pg_partitioned_table WHERE partrelid = 'few'::regclass)
 WHERE partrelid = 'damaged'::regclass;
\c
SET search_path = b, prefixroute;
SELECT *, (SELECT count(*) FROM damaged d WHERE d.key = v.key AND v.expected IS NOT NULL) AS found FROM verify('damaged') v ORDER BY key;
SELECT count(*) AS lost FROM damaged a WHERE NOT EXISTS (SELECT FROM damaged b WHERE b.key = a.key OFFSET 0) AND key LIKE '%:%';

-- The reports work within a part of work_mem, and leave it as it was.
BEGIN;
SET LOCAL work_mem = '100kB';
SELECT rows, prefixes FROM balance('hot');
SHOW work_mem;
COMMIT;

CALL test.drop_schema('b');
DROP ROLE regress_prefixroute_tenant;
