-- advise tells the causes apart, and each fix that it gives ends its finding.
CREATE SCHEMA ad;
SET search_path = ad;
SET client_min_messages = warning;
\pset format unaligned

-- Shows the advice, runs it, and shows what is left.
CREATE FUNCTION follow(tbl text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    advice record;
BEGIN
    FOR advice IN SELECT * FROM prefixroute.advise(tbl::regclass) LOOP
        RETURN NEXT replace(format(E'%s: %s\n%s', advice.finding, advice.detail, advice.fix), current_database(), 'DB');
        EXECUTE advice.fix;
    END LOOP;
    RETURN NEXT 'left: ' || coalesce((SELECT string_agg(finding, ', ') FROM prefixroute.advise(tbl::regclass)), 'nothing');
END $$;
CREATE VIEW many AS SELECT format('t%s:%s', t, i) AS key FROM generate_series(1, 500) t, generate_series(1, 4) i;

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

BEGIN;
CALL test.make('hot', 'prefixroute.prefix', 8, $$TABLE many UNION ALL SELECT 'it''s:' || i FROM generate_series(1, 1500) i$$);
CALL test.make('kin', 'prefixroute.prefix', 8, 'TABLE many');
SELECT prefixroute.add_foreign_key('kin', 'key', 'hot');
SELECT follow('hot');
SELECT fullest_over_mean FROM prefixroute.balance('hot');
SELECT prefixroute.colocated('hot', 'kin');
ROLLBACK;

BEGIN;
CALL test.make('few', 'prefixroute.prefix', 32, $$SELECT format('t%s:%s', t, i) FROM generate_series(1, 12) t, generate_series(1, 50) i$$);
SELECT follow('few');
ROLLBACK;

BEGIN;
CALL test.make('etcd', 'prefixroute.slash_prefix', 8, $$SELECT '/registry/pods/' || replace(key, ':', '/') FROM many$$);
SELECT follow('etcd');
SELECT fullest_over_mean < 1.3 FROM prefixroute.balance('etcd');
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

BEGIN;
CALL test.make('parent', 'prefixroute.prefix', 4, 'TABLE many');
CALL test.make('other_count', 'prefixroute.prefix', 3, 'TABLE many');
CALL test.make('other_rule', 'prefixroute.loose_prefix', 4, 'TABLE many');
ALTER TABLE other_count ADD FOREIGN KEY (key) REFERENCES parent;
ALTER TABLE other_rule ADD FOREIGN KEY (key) REFERENCES parent;
SELECT follow('parent');
ROLLBACK;

-- Advice shows no prefix that row security hides.
BEGIN;
CALL test.make('hot', 'prefixroute.prefix', 8, $$TABLE many UNION ALL SELECT 'secret:' || i FROM generate_series(1, 1500) i$$);
ALTER TABLE hot ENABLE ROW LEVEL SECURITY;
CREATE POLICY open ON hot USING (key NOT LIKE 'secret:%');
SET ROLE pg_read_all_data;
SELECT count(*) FROM prefixroute.advise('hot');
ROLLBACK;

SELECT test.error($$SELECT prefixroute.advise('many')$$), test.error('SELECT prefixroute.advise(NULL)');

RESET search_path;
CALL test.drop_schema('ad');
