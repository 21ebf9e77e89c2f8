-- rebalance
CREATE SCHEMA rb;
SET search_path = rb;
SET client_min_messages = warning;
\pset format unaligned
\set SHOW_CONTEXT never

SELECT prefixroute.create_rule('own');
CALL test.make('zipf', 'own', 8, $$SELECT format('t%s:%s', t, i)
                                     FROM generate_series(3, 300) t, generate_series(1, 1500 / t) i$$);
CALL test.make('sibling', 'own', 8, 'SELECT key FROM test.keys');
CREATE VIEW fill AS
SELECT round(max(n) / avg(n), 2) AS fullest_over_mean, sum(n) AS rows,
       (SELECT count(*) FROM prefixroute.verify('zipf')) + (SELECT count(*) FROM prefixroute.verify('sibling')) AS misplaced
  FROM (SELECT sum(d.rows) AS n FROM unnest(ARRAY['zipf', 'sibling']) t, prefixroute.distribution(t::regclass) WITH ORDINALITY d
         GROUP BY d.ordinality) places;
TABLE fill;
CREATE TABLE planned AS SELECT * FROM prefixroute.rebalance('zipf', dry_run => true);
TABLE prefixroute.overrides;
CREATE TABLE done AS SELECT * FROM prefixroute.rebalance('zipf');
SELECT step, action, tbl, prefix, source, target, rows FROM done;
(TABLE planned EXCEPT TABLE done) UNION ALL (TABLE done EXCEPT TABLE planned);
TABLE fill;
SELECT count(*) FROM prefixroute.rebalance('zipf');

-- A prefix too large for any partition is named, and spanned only when asked.
INSERT INTO zipf SELECT 'giant:' || i FROM generate_series(1, 3000) i;
TABLE fill;
SELECT action, prefix, detail FROM prefixroute.rebalance('zipf') WHERE action NOT IN ('pin', 'move');
SELECT count(*) FROM prefixroute.overrides WHERE span IS NOT NULL;
TABLE fill;
SELECT action, prefix, detail FROM prefixroute.rebalance('zipf', allow_span => true) WHERE action NOT IN ('pin', 'move');
SELECT prefix, span FROM prefixroute.overrides WHERE span IS NOT NULL;
TABLE fill;

-- The mean is per partition, whatever the moduli.
SELECT count(*) > 0 FROM prefixroute.split_partition('zipf_p8_0');
SELECT count(*) > 0 FROM prefixroute.rebalance('zipf');
TABLE fill;

-- Several spans must not pile up, and a prefix that fits nowhere makes others give way.
SELECT prefixroute.create_rule('steep');
CALL test.make('steep', 'steep', 48, $$SELECT format('t%s:%s', t, i)
                                         FROM generate_series(1, 3000) t, generate_series(1, 3000 / t) i$$);
SELECT action, count(*) FROM prefixroute.rebalance('steep', allow_span => true)
 WHERE action <> 'move' GROUP BY 1 ORDER BY 1;
SELECT fullest_over_mean, (SELECT count(*) FROM prefixroute.verify('steep')) AS misplaced
  FROM prefixroute.balance('steep');

SELECT prefixroute.create_rule('lonely');
CREATE TABLE empty (key text) PARTITION BY HASH (key lonely_ops);
SELECT count(*) FROM prefixroute.rebalance('empty');
SELECT prefixroute.create_partitions('empty', 4);
SELECT count(*) FROM prefixroute.rebalance('empty');
INSERT INTO empty VALUES ('a:1'), (NULL);
SELECT count(*) FROM prefixroute.rebalance('empty');

CALL test.make('builtin', 'prefixroute.prefix', 2, 'SELECT key FROM test.keys');
SELECT call, test.error('SELECT prefixroute.rebalance' || call) AS error FROM unnest(ARRAY[
    $$('builtin')$$, $$('done')$$, $$(NULL)$$, $$('zipf', allow_span => NULL)$$]) call;

RESET search_path;
CALL test.drop_schema('rb');
