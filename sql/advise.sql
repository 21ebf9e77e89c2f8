-- advise tells the causes apart, says what each fix costs, and offers none that would fail or harm.
-- test_advice.py does the same for random tables.
CREATE SCHEMA ad;
SET search_path = ad;
SET client_min_messages = warning;
\pset format unaligned
\pset tuples_only on
CREATE ROLE regress_ad_owner;
CREATE ROLE regress_ad_app;
GRANT ALL ON SCHEMA ad TO regress_ad_owner, regress_ad_app;

-- Shows the advice, runs it, and shows what is left.
CREATE FUNCTION follow(tbl text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    advice record;
BEGIN
    FOR advice IN SELECT * FROM prefixroute.advise(tbl::regclass, 'key') LOOP
        RETURN NEXT replace(concat_ws(E'\n', advice.finding || ': ' || advice.detail, advice.fix),
                            current_database(), 'DB');
        CONTINUE WHEN advice.fix IS NULL;
        EXECUTE advice.fix;
    END LOOP;
    RETURN NEXT 'left: ' || coalesce((SELECT string_agg(DISTINCT finding, ', ')
                                        FROM prefixroute.advise(tbl::regclass, 'key')), 'nothing');
END $$;
CREATE VIEW many AS
SELECT format('t%s:%s', t, i) AS key FROM generate_series(1, 500) t, generate_series(1, 4) i;
CREATE VIEW skewed AS TABLE many UNION ALL SELECT 'it''s:' || i FROM generate_series(1, 1500) i;
GRANT SELECT ON many, skewed TO PUBLIC;

BEGIN;
CALL test.make('healthy', 'prefixroute.prefix', 8, 'TABLE many');
SELECT follow('healthy');
ROLLBACK;
SET enable_partitionwise_join = on;
SET enable_partitionwise_aggregate = on;

-- Each case is rolled back, so that no table joins another's colocation group.
BEGIN;
CALL test.make('healthy', 'prefixroute.prefix', 8, 'TABLE many');
CALL test.make('young', 'prefixroute.prefix', 8, $$VALUES ('a:1'), ('a:2')$$);
CALL test.make('empty', 'prefixroute.prefix', 8, 'TABLE many LIMIT 0');
SELECT follow(t) FROM unnest(ARRAY['healthy', 'young', 'empty']) t;
ROLLBACK;

-- A hot prefix is isolated.  Its family goes to the new rule, and a table that matches by chance
-- or by a foreign key that leaves its prefix does not.
BEGIN;
CALL test.make('hot', 'prefixroute.prefix', 8, 'TABLE skewed');
CALL test.make('kin', 'prefixroute.prefix', 8, 'TABLE many');
CALL test.make('stranger', 'prefixroute.prefix', 8, 'TABLE many');
SELECT prefixroute.add_foreign_key('kin', 'key', 'hot');
ALTER TABLE stranger ADD favourite text COLLATE "C" DEFAULT 't1:1' REFERENCES hot;
SELECT follow('hot');
SELECT tbl, rule, prefixroute.colocated(tbl, 'hot') FROM prefixroute.routed_tables
 WHERE tbl IN ('hot', 'kin', 'stranger') ORDER BY tbl::text;
SELECT * FROM test.try('hot', $$key LIKE 'it''s:%'$$, $$prefixroute.prefix(key) = 't1'$$);
ROLLBACK;

-- A rule that another group uses is copied, with its overrides.
BEGIN;
SELECT prefixroute.create_rule('shared');
SELECT FROM prefixroute.pin('shared', 't7', 3);
CALL test.make('hot', 'shared', 8, 'TABLE skewed');
CALL test.make('other', 'shared', 3, 'TABLE skewed');
SELECT follow('hot');
SELECT * FROM prefixroute.overrides WHERE rule = 'shared';
ROLLBACK;

-- A span is offered where there is one already.
BEGIN;
SELECT prefixroute.create_rule('own');
CALL test.make('hot', 'own', 8, 'TABLE skewed');
SELECT FROM prefixroute.set_span('own', 'it''s', 1);
SELECT follow('hot');
SELECT max(rows) FROM prefixroute.distribution('hot');
ROLLBACK;

-- No fix that the table would refuse, or that the caller could not run.
BEGIN;
SET ROLE regress_ad_owner;
CALL test.make('hot', 'prefixroute.prefix', 8, 'TABLE skewed');
SELECT follow('hot');
RESET ROLE;
ALTER TABLE hot_p8_0 ADD CHECK (n = 0);
SELECT follow('hot');
ROLLBACK;

-- Few tenants are parted, and the table keeps its partitions.
BEGIN;
CALL test.make('few', 'prefixroute.prefix', 32,
               $$SELECT format('t%s:%s', t, i)
                   FROM generate_series(1, 12) t, generate_series(1, 50) i$$);
SELECT follow('few');
SELECT count(*), max(rows) FROM prefixroute.distribution('few');
ROLLBACK;

-- Tenants in a later segment, behind a constant with one stray key, or behind three apps.
BEGIN;
CALL test.make('etcd', 'prefixroute.slash_prefix', 8,
               $$SELECT '/registry/pods/' || replace(key, ':', '/') FROM many
                 UNION SELECT 'mark'$$);
SET LOCAL jit = off;
SET LOCAL enable_nestloop = off;  -- look-ups of rules then try their conditions on all functions
SELECT follow('etcd');
RESET enable_nestloop;
SELECT max(rows) FROM prefixroute.distribution('etcd');
SELECT * FROM test.try('etcd', $$key >= '/registry/pods/t5/' AND key < '/registry/pods/t50'$$);
CALL test.make('apps', 'prefixroute.prefix', 8,
               $$SELECT app || key FROM many, unnest('{a:,b:,c:}'::text[]) app$$);
SELECT follow('apps');
CALL test.make('single', 'prefixroute.prefix', 8, $$SELECT 'acme:' || generate_series(1, 500)$$);
SELECT follow('single');
ROLLBACK;

BEGIN;
SELECT prefixroute.create_rule('own');
CALL test.make('lumpy', 'own', 8, $$TABLE many UNION ALL
    SELECT key || 'x' FROM many WHERE prefixroute.slot_of('own', key) % 8 = 0$$);
SELECT follow('lumpy');
ROLLBACK;

BEGIN;
CREATE TABLE bare (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
SELECT follow('bare');
CREATE TABLE gaps (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
CREATE TABLE gaps_a PARTITION OF gaps FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE gaps_b PARTITION OF gaps FOR VALUES WITH (MODULUS 8, REMAINDER 1);
SELECT follow('gaps');
INSERT INTO gaps TABLE many;
ROLLBACK;

-- Only the advised table moves, and only if that leaves it no less even.
BEGIN;
CALL test.make('parent', 'prefixroute.loose_prefix', 4, 'TABLE many');
CALL test.make('other_count', 'prefixroute.loose_prefix', 3, 'TABLE many');
CALL test.make('other_rule', 'prefixroute.prefix', 4, 'TABLE many');
CALL test.make('unrelated', 'prefixroute.prefix', 5, 'TABLE many');
ALTER TABLE other_count ADD FOREIGN KEY (key) REFERENCES parent;
ALTER TABLE other_rule ADD FOREIGN KEY (key) REFERENCES parent;
ALTER TABLE unrelated ADD kind text COLLATE "C" DEFAULT 't1:1' REFERENCES parent;
SELECT follow(t) FROM unnest(ARRAY['parent', 'other_count', 'other_rule', 'unrelated']) t;
ROLLBACK;

BEGIN;
CALL test.make('parent', 'prefixroute.prefix', 4, 'TABLE many');
CALL test.make('child', 'prefixroute.prefix', 4, $$SELECT key || ':c' FROM many$$);
ALTER TABLE child ADD "its parent" text COLLATE "C";
UPDATE child SET "its parent" = left(key, -2);
ALTER TABLE child ADD FOREIGN KEY ("its parent") REFERENCES parent ON DELETE CASCADE DEFERRABLE;
SELECT * FROM test.try('child', $$"its parent" = 't1:1'$$);
SELECT follow('child');
SELECT * FROM test.try('child', $$"its parent" = 't1:1'$$);
SELECT count(*) FROM pg_constraint
 WHERE conrelid = 'child'::regclass AND confrelid = 'parent'::regclass;
ROLLBACK;

-- Nothing is drawn from the rows that forced row security shows.
BEGIN;
SET ROLE regress_ad_owner;
CALL test.make('hot', 'prefixroute.prefix', 8, 'TABLE skewed');
CREATE TABLE plain AS TABLE skewed;
ALTER TABLE plain ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
ALTER TABLE hot ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY tenant ON hot USING (key LIKE 'it''s:%');
SELECT follow(t) FROM unnest(ARRAY['hot', 'plain']) t;
ROLLBACK;

-- Partitions with no row security are a finding once a limited role may name them.
BEGIN;
CALL test.make('secret', 'prefixroute.prefix', 2, 'TABLE many');
ALTER TABLE secret ENABLE ROW LEVEL SECURITY;
CREATE POLICY tenant ON secret USING (key LIKE 't1:%');
ALTER TABLE secret_p2_0 DISABLE ROW LEVEL SECURITY;
ALTER TABLE secret_p2_1 DISABLE ROW LEVEL SECURITY;
GRANT SELECT ON secret TO regress_ad_app;
SELECT follow('secret');
GRANT SELECT (key) ON secret_p2_1 TO regress_ad_app;
SELECT follow('secret');
SET ROLE regress_ad_app;
SELECT (SELECT count(*) FROM secret), (SELECT count(key) FROM secret_p2_1);
ROLLBACK;

-- Plain tables.  An owner who is no superuser can use a built-in rule.
BEGIN;
SET ROLE regress_ad_owner;
CREATE TABLE objects (id serial PRIMARY KEY, key text NOT NULL);
INSERT INTO objects (key) SELECT replace(key, ':', '/2026-01-01T10:00/') FROM many;
CREATE TABLE carts AS
SELECT format('cart:{%s}:%s', i % 50, i) AS key FROM generate_series(1, 500) i;
CREATE TABLE ids AS SELECT md5(key)::uuid::text AS key FROM many;
CREATE TABLE tiny AS TABLE many LIMIT 10;
CREATE TABLE deep AS SELECT 'app#' || replace(key, ':', '#') AS key FROM many;
CREATE TABLE base AS TABLE many;
CREATE TABLE heir () INHERITS (base);
SELECT follow(t) FROM unnest(ARRAY['objects', 'carts', 'ids', 'tiny', 'deep', 'base']) t;
RESET ROLE;
SELECT follow('deep');
ROLLBACK;

-- Other kinds of table, rule and name.  Each gets fixes, and none is left after them.
BEGIN;
CREATE DOMAIN short_key AS varchar(100) COLLATE "C";
SELECT prefixroute.create_rule('"By Core"', hash => 'postgres');
CREATE TABLE "Odd ""name"" %s" (key short_key) PARTITION BY HASH (key "By Core_ops");
SELECT prefixroute.create_partitions('"Odd ""name"" %s"', 7);
INSERT INTO "Odd ""name"" %s" TABLE skewed UNION ALL SELECT NULL FROM many LIMIT 3600;
CALL test.make('tagged', 'prefixroute.hashtag', 8,
               $$SELECT 'x{' || replace(key, ':', '}') FROM skewed$$);
SELECT prefixroute.create_rule('two', take => 'chars', chars => 4);
CALL test.make('by_chars', 'two', 6, $$SELECT key || '..' FROM skewed$$);
CREATE TABLE timed (key text COLLATE "C", day integer) PARTITION BY RANGE (day);
CREATE TABLE timed_0 PARTITION OF timed FOR VALUES FROM (0) TO (1);
CREATE TABLE timed_1 PARTITION OF timed FOR VALUES FROM (1) TO (2);
INSERT INTO timed SELECT key, length(key) % 2 FROM skewed;
SELECT count(*) > 0 FROM prefixroute.convert_table('timed', 'key', 'loose_prefix', 4);
SELECT t, count(*) FILTER (WHERE line ~ 'isolate\('), max(line) FILTER (WHERE line ~ '^left')
  FROM unnest(ARRAY['"Odd ""name"" %s"', 'tagged', 'by_chars', 'timed']) t, follow(t) line
 GROUP BY t ORDER BY t COLLATE "C";
ROLLBACK;

-- Outside a transaction block and a function, the moves let writes go on.
CALL test.make('hot', 'prefixroute.prefix', 8, 'TABLE skewed');
\o /dev/null
SELECT fix FROM prefixroute.advise('hot') \gexec
\o
SELECT count(*) FROM prefixroute.advise('hot');
SELECT count(*), count(DISTINCT prefixroute.prefix(key)) < 5 FROM hot
 WHERE tableoid = prefixroute.partition_of('hot', 'it''s:1');

SELECT test.error('SELECT prefixroute.advise(' || arguments || ')')
  FROM unnest(ARRAY[$$'many'$$, 'NULL', $$'many', 'key'$$, $$NULL, 'key'$$, $$'hot', NULL$$,
                    $$'hot', 'n'$$, $$'hot', 'absent'$$]) arguments;

RESET search_path;
CALL test.drop_schema('ad');
DROP ROLE regress_ad_owner, regress_ad_app;
