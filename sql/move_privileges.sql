-- A move gives no role more than it had.
CREATE SCHEMA mp;
SET search_path = mp;
SET client_min_messages = warning;
\pset format unaligned
\set SHOW_CONTEXT never

CREATE ROLE regress_prefixroute_stranger;
GRANT ALL ON SCHEMA mp TO regress_prefixroute_stranger;
SELECT prefixroute.create_rule('own');
CREATE VIEW keys AS SELECT key FROM test.keys UNION ALL SELECT 'hot:' || i FROM generate_series(1, 200) i;
GRANT SELECT ON keys TO PUBLIC;

-- A change of a rule reaches every role's tables, whose code runs as their owner and
-- cannot interfere with the others' rows.  Forced row security hides nothing from it.
SET ROLE regress_prefixroute_stranger;
CREATE FUNCTION trap() RETURNS integer IMMUTABLE LANGUAGE plpgsql AS $$
DECLARE
    other refcursor;
BEGIN
    ASSERT current_user = 'regress_prefixroute_stranger', 'ran as a superuser';
    FOR other IN SELECT name FROM pg_cursors WHERE statement LIKE '%mp.mine t%' LOOP
        MOVE FORWARD ALL FROM other;
    END LOOP;
    RETURN 0;
END $$;
CALL test.make('theirs', 'own', 4, 'TABLE keys');
ALTER TABLE theirs ADD CHECK (n >= trap()), ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE INDEX ON theirs ((n + trap()));
CREATE TABLE layered (key text, n int) PARTITION BY HASH (key own_ops);
CREATE TABLE layered_0 PARTITION OF layered FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE layered_1 PARTITION OF layered FOR VALUES WITH (MODULUS 2, REMAINDER 1)
    PARTITION BY LIST ((n + trap()));
CREATE TABLE layered_all PARTITION OF layered_1 DEFAULT;
INSERT INTO layered SELECT key, 0 FROM keys;
\connect
SET search_path = mp;
SET client_min_messages = warning;
CALL test.make('mine', 'own', 4, 'TABLE keys');
SELECT count(*) > 0 FROM prefixroute.rebalance('mine', dry_run => true, allow_span => true);
SELECT tbl, sum(rows) FROM prefixroute.set_span('own', 'hot', 3) GROUP BY 1 ORDER BY 1;
SELECT count(*) FROM prefixroute.verify('mine');
SET ROLE regress_prefixroute_stranger;
ALTER TABLE theirs DISABLE ROW LEVEL SECURITY;
SELECT count(*) FROM prefixroute.verify('theirs') UNION ALL SELECT count(*) FROM prefixroute.verify('layered');
SELECT * FROM prefixroute._read_as_owner('mine', 'SELECT 1') r (n int);
SELECT prefixroute._replace_rule('{}', '', '{}', '{}');
RESET ROLE;
SELECT * FROM prefixroute._read_as_owner('theirs', 'SELECT n FROM mine') r (n int);

-- A function that shares a rule's name, and fits a varchar key better, is not the rule.
CALL test.make('varying', 'own', 3, 'TABLE keys', 'varchar');
SET ROLE regress_prefixroute_stranger;
CREATE FUNCTION own(varchar) RETURNS text LANGUAGE sql RETURN 'other';
RESET ROLE;
SELECT count(*) > 0 FROM prefixroute.set_span('own', 'hot', 1);
SELECT count(*) FROM prefixroute.verify('varying');
SELECT prefix FROM prefixroute.top_prefixes('varying', 1);

-- A superuser does not rebuild what would run the code of a role whose table it did not name.
CALL test.make('named', 'prefixroute.slash_prefix', 1, 'TABLE keys');
GRANT REFERENCES ON named TO regress_prefixroute_stranger;
SET ROLE regress_prefixroute_stranger;
CALL test.make('lookalike', 'prefixroute.slash_prefix', 1, 'TABLE keys');
ALTER TABLE lookalike_p1_0 ADD CONSTRAINT trapped CHECK (n >= trap());
CREATE TABLE referring (fk text COLLATE "C" REFERENCES named, n int) PARTITION BY LIST ((n + trap()));
CREATE DOMAIN trapped AS integer CHECK (VALUE >= trap());
CREATE VIEW constant AS SELECT '{1}'::trapped[] FROM named;
CREATE VIEW harmless AS SELECT trap() FROM named;
RESET ROLE;
SELECT prefixroute.resize('named', 2);
SELECT prefixroute.convert_table('named', 'key', 'prefix', 2);
DROP TABLE referring;
DROP VIEW constant;
ALTER TABLE lookalike_p1_0 DROP CONSTRAINT trapped;
SELECT DISTINCT tbl FROM prefixroute.resize('named', 2) ORDER BY 1;
SELECT count(*) FROM prefixroute.convert_table('named', 'key', 'prefix', 2);

-- The primitives, called directly, keep to the rules of the DDL that they stand for.
CREATE TABLE loose (key text COLLATE "C", n int);
INSERT INTO loose VALUES ('a:1', NULL);
BEGIN READ ONLY;
SELECT test.error($$SELECT prefixroute._mark_moved('mine')$$);
SELECT test.error($$SELECT prefixroute._vouch_for_bounds('mine', 'loose', 1, 0, 'bounds')$$);
ROLLBACK;
INSERT INTO loose SELECT prefixroute._vouch_for_bounds('mine', 'loose', 1, 0, 'bounds')::text;
BEGIN;
CREATE TABLE tight (key text COLLATE "C", n int NOT NULL);
SELECT prefixroute._copy_rows('loose', 'key', 0, 1, '{tight}');
ROLLBACK;

RESET search_path;
CALL test.drop_schema('mp');
DROP ROLE regress_prefixroute_stranger;
