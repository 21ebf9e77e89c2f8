-- What a move must carry over exactly, or else refuse.
CREATE SCHEMA mc;
SET search_path = mc;
SET client_min_messages = warning;
\pset format unaligned
\set SHOW_CONTEXT never

-- Definitions pass through text, which the session's settings must not change.
CREATE TABLE exact (key text, x float8 CHECK (x < '0.12345678901234566'),
                    at timestamptz CHECK (at > '2020-01-01 00:00+00'), list text[] CHECK (list <> '{NULL}'),
                    doc xml CHECK (coalesce(doc, 'fragment') IS NOT NULL));
CREATE VIEW checks AS SELECT DISTINCT pg_get_constraintdef(oid) FROM pg_constraint
 WHERE connamespace = 'mc'::regnamespace AND contype = 'c';
CREATE TABLE original AS TABLE checks;
BEGIN;
SET LOCAL extra_float_digits = -10;
SET LOCAL DateStyle = 'SQL';
SET LOCAL TimeZone = 'Asia/Shanghai';
SET LOCAL array_nulls = off;
SET LOCAL xmloption = document;
SET LOCAL quote_all_identifiers = on;
SET LOCAL default_tablespace = pg_default;
SELECT count(*) FROM prefixroute.convert_table('exact', 'key', 'hashtag', 2);
SELECT count(*) FROM prefixroute.resize('exact', 3);
SELECT current_setting('extra_float_digits') AS digits, current_setting('default_tablespace') AS tablespace;
COMMIT;
TABLE checks EXCEPT TABLE original;
DROP TABLE exact;

-- Names that look like parts of a definition.
CREATE TABLE odd (key text, "n ON mc.odd USING" int);
CREATE INDEX "i ON mc.odd USING ""x" ON odd ("n ON mc.odd USING");
CREATE TRIGGER "t ON mc.odd " BEFORE UPDATE OF "n ON mc.odd USING" ON odd
    FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger(' ON " ');
SELECT count(*) FROM prefixroute.convert_table('odd', 'key', 'hashtag', 1);
CREATE TRIGGER "t ON mc.odd_p1_0 " BEFORE UPDATE ON odd_p1_0
    FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
SELECT count(*) FROM prefixroute.resize('odd', 2);
SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid IN ('odd'::regclass, 'odd_p2_1'::regclass)
UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = 'odd_p2_1'::regclass ORDER BY 1;
DROP TABLE odd;

-- An owner who has given up every privilege does not get them back.
CREATE TABLE bare (key text);
REVOKE ALL ON bare FROM CURRENT_USER;
SELECT count(*) FROM prefixroute.convert_table('bare', 'key', 'hashtag', 1);
SELECT relacl FROM pg_class WHERE oid = 'bare'::regclass;
DROP TABLE bare;

-- What the new tables would silently lack is refused.
BEGIN;
CREATE ROLE regress_prefixroute_grantor;
GRANT USAGE ON SCHEMA mc TO regress_prefixroute_grantor;
CREATE TABLE top (key text PRIMARY KEY, id int GENERATED ALWAYS AS IDENTITY, n int) PARTITION BY LIST (key);
CREATE TABLE middle PARTITION OF top DEFAULT PARTITION BY LIST (key);
CREATE TABLE one PARTITION OF middle FOR VALUES IN ('a');
CREATE TABLE other PARTITION OF middle (n DEFAULT 5) DEFAULT;
CREATE TRIGGER midway BEFORE UPDATE ON middle FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
CREATE TABLE child (fk text REFERENCES top, id int DEFAULT nextval('top_id_seq'));
ALTER TABLE child DISABLE TRIGGER ALL;
GRANT SELECT ON top TO regress_prefixroute_grantor WITH GRANT OPTION;
SET LOCAL ROLE regress_prefixroute_grantor;
GRANT SELECT (n) ON top TO PUBLIC;
RESET ROLE;
SELECT prefixroute.convert_table('top', 'key', 'hashtag', 2, dry_run => true);
ROLLBACK;
BEGIN;
SELECT prefixroute.create_rule('own');
CALL test.make('spread', 'own', 2, 'SELECT 1 WHERE false');
CREATE UNIQUE INDEX alone ON spread_p2_0 (n);
SELECT prefixroute.pin('own', 'a', 1);
ROLLBACK;

RESET search_path;
CALL test.drop_schema('mc');
