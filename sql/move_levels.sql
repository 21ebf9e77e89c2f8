-- Moves of a table with time partitions under the hash level; isolate; unconvert_table.
CREATE SCHEMA ml;
SET search_path = ml;
SET client_min_messages = warning;
\pset format unaligned
\set SHOW_CONTEXT never

SELECT prefixroute.create_rule('own');
CREATE TABLE kinds (kind int PRIMARY KEY);
INSERT INTO kinds VALUES (1);
CREATE TABLE ev (key text, gone int, at date, kind int DEFAULT 1 REFERENCES kinds, note text,
                 PRIMARY KEY (key, at)) PARTITION BY RANGE (at);
ALTER TABLE ev DROP gone;
CREATE TABLE ev_2025 PARTITION OF ev FOR VALUES FROM ('2025-01-01') TO ('2026-01-01');
CREATE TABLE later (note text, kind int, at date NOT NULL, key text NOT NULL);
ALTER TABLE ev ATTACH PARTITION later DEFAULT;
CREATE TABLE tags (key text, at date, FOREIGN KEY (key, at) REFERENCES ev ON DELETE CASCADE);
INSERT INTO ev (key, at)
SELECT key, at FROM (SELECT key FROM test.keys UNION ALL SELECT 'hot:' || i FROM generate_series(1, 300) i) k,
                    unnest('{2025-06-01, 2026-06-01}'::date[]) at;
UPDATE ev SET note = (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 300) i) WHERE key = 'hot:1';
INSERT INTO tags SELECT key, at FROM ev;
CREATE TABLE original AS TABLE ev;
CREATE VIEW health AS
SELECT (SELECT count(*) FROM ((TABLE ev EXCEPT ALL TABLE original) UNION ALL
                              (TABLE original EXCEPT ALL TABLE ev)) d) AS changed,
       (SELECT count(*) FROM original o WHERE NOT (SELECT count(*) = 1 FROM ev WHERE (key, at) = (o.key, o.at))) AS lost,
       (SELECT count(*) FROM pg_partition_tree('ev') WHERE isleaf) AS leaves,
       test.reads($$SELECT * FROM ev WHERE key LIKE 't1:%' AND at = '2025-06-01'$$) AS reads,
       test.sqlstate($$INSERT INTO ev VALUES ('t1:x', '2025-06-01', 2)$$) AS no_kind,
       test.sqlstate($$INSERT INTO tags VALUES ('t1:x', '2025-06-01')$$) AS orphan,
       test.sqlstate($$INSERT INTO ev VALUES ('hot:1', '2026-06-01')$$) AS duplicate;

-- A conversion puts the hash level on top, and each later move keeps what is under it.
SELECT action, source, target, rows FROM prefixroute.convert_table('ev', 'key', 'own', 2);
SELECT relid, pg_get_expr(relpartbound, oid) = 'DEFAULT' AS is_default
  FROM pg_partition_tree('ev') JOIN pg_class ON oid = relid WHERE isleaf ORDER BY relid::text;
TABLE health;
SELECT sum(rows) FROM prefixroute.split_partition('ev_p2_1');
TABLE health;
SELECT sum(rows) FROM prefixroute.resize('ev', 3);
TABLE health;
CALL prefixroute.convert_table_concurrently('ev', 'key', 'own', 4);
TABLE health;

-- Merged partitions must have the same levels.
BEGIN;
SET LOCAL DateStyle = ISO;
CREATE TABLE extra PARTITION OF ev_p4_1 FOR VALUES FROM ('2020-01-01') TO ('2021-01-01');
SELECT prefixroute.resize('ev', 2);
ROLLBACK;

-- isolate needs few new partitions, spreads no prefix, and changes nothing the second time.
CREATE VIEW neighbours AS
SELECT count(*) FILTER (WHERE key LIKE 'hot:%') AS own, count(*) FILTER (WHERE key NOT LIKE 'hot:%') AS others
  FROM ev WHERE tableoid IN (SELECT prefixroute.partitions_for('ev', 'hot'));
TABLE neighbours;
CREATE TABLE planned AS SELECT * FROM prefixroute.isolate('ev', 'hot', dry_run => true);
CREATE TABLE done AS SELECT * FROM prefixroute.isolate('ev', 'hot');
(TABLE planned EXCEPT TABLE done) UNION ALL (TABLE done EXCEPT TABLE planned);
SELECT action, source, target, rows FROM done;
TABLE neighbours;
TABLE health;
SELECT prefix, span FROM prefixroute.overrides WHERE rule = 'own';
SELECT count(*) FROM prefixroute.isolate('ev', 'hot');

-- It reads no table outside the group, in whatever order the planner joins.
BEGIN;
CREATE TABLE unrelated (key text) PARTITION BY HASH (key prefixroute.loose_prefix_ops);
SELECT prefixroute.create_partitions('unrelated', 1);
INSERT INTO unrelated VALUES ('no delimiter');
SET LOCAL join_collapse_limit = 1;
SELECT count(*) FROM prefixroute.isolate('ev', 'hot');
ROLLBACK;

-- It also gathers a prefix that has a span.
SELECT count(*) > 0 FROM prefixroute.resize('ev', 4);
SELECT count(*) > 0 FROM prefixroute.set_span('own', 'hot', 2);
CALL prefixroute.isolate_concurrently('ev', 'hot');
TABLE neighbours;
SELECT changed, lost FROM health;
SELECT test.error('SELECT prefixroute.isolate' || call) FROM unnest(ARRAY[
    $$('ev', 'nobody')$$, $$('ev', 'hot:')$$, $$('ev', NULL)$$, $$('kinds', 'hot')$$, $$(NULL, 'hot')$$]) call;

-- The way back gives the time partitions to the table, and refuses what it has no place for.
SELECT count(*) > 0 FROM prefixroute.resize('ev', 2);
BEGIN;
ALTER TABLE ev_p2_0 ADD CONSTRAINT known CHECK (kind > 0);
CREATE VIEW of_leaf AS TABLE ev_p2_0;
SELECT prefixroute.unconvert_table('ev');
ROLLBACK;
SELECT action, source, target, rows FROM prefixroute.unconvert_table('ev');
SELECT relname, relkind, pg_get_partkeydef(oid) FROM pg_class
 WHERE relnamespace = 'ml'::regnamespace AND relname ~ '^(ev|prefixroute)' ORDER BY 1;
TABLE health;
CALL prefixroute.convert_table_concurrently('ev', 'key', 'own', 3);
CALL prefixroute.unconvert_table_concurrently('ev');
TABLE health;
SELECT test.error($$SELECT prefixroute.unconvert_table('ev')$$);

-- Other levels give way, to one plain table with all the rows and their statistics.
CREATE TABLE deals (seller text, buyer text, note text) PARTITION BY HASH (seller own_ops);
CREATE TABLE deals_0 PARTITION OF deals FOR VALUES WITH (MODULUS 1, REMAINDER 0) PARTITION BY HASH (buyer own_ops);
SELECT prefixroute.create_partitions('deals_0', 2);
INSERT INTO deals SELECT key, key, note FROM ev;
SELECT sum(rows) FROM prefixroute.split_partition('deals_0');
-- Both levels now have two partitions.  Only the upper one is resized.
CREATE INDEX ON deals (seller);
CALL prefixroute.resize_concurrently('deals', 4);
SELECT partitions, count(*) FROM prefixroute.routed_tables WHERE tbl::text LIKE 'deals%' GROUP BY 1 ORDER BY 1;
SELECT sum(rows) FROM prefixroute.unconvert_table('deals');
SELECT count(*) AS analyzed FROM pg_stats WHERE schemaname = 'ml' AND tablename = 'deals' AND NOT inherited;
VACUUM FULL deals;
SELECT count(*), max(length(note)) FROM deals;
SELECT prefixroute.drop_rule('own');

RESET search_path;
CALL test.drop_schema('ml');
