-- create_range_partitions: N split points give N + 1 partitions with exactly those bounds.
CREATE SCHEMA ra;
SET search_path = ra;
\pset format unaligned
\pset tuples_only on

CREATE FUNCTION bounds(tbl regclass) RETURNS SETOF text LANGUAGE sql
BEGIN ATOMIC
    SELECT c.relname || ' ' || pg_get_expr(c.relpartbound, c.oid)
      FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid WHERE i.inhparent = tbl ORDER BY c.relname;
END;

-- Literal and bound points, the latter unsorted and under a generic plan.
CREATE TABLE literal (key text COLLATE "C") PARTITION BY RANGE (key);
SELECT prefixroute.create_range_partitions('literal', ARRAY['4', '8', 'c']);
SELECT bounds('literal');
CREATE TABLE bound (key varchar(10) COLLATE "C") PARTITION BY RANGE (key);
SET plan_cache_mode = force_generic_plan;
PREPARE split (text, text, text) AS SELECT prefixroute.create_range_partitions('bound', ARRAY[$1, $2, $3]);
EXECUTE split('c', '4', '8');
RESET plan_cache_mode;
SELECT bounds('bound');
INSERT INTO literal VALUES (''), ('3zz'), ('4'), ('8'), ('bzz'), ('c'), ('€');
SELECT tableoid::regclass, key FROM literal ORDER BY key;

-- Points are text, never SQL, and nothing in them is trimmed or folded.
CREATE TABLE "odd %s" (key text COLLATE "C") PARTITION BY RANGE (key);
SELECT prefixroute.create_range_partitions('"odd %s"',
    ARRAY['MAXVALUE', 'NULL', '', ' a', 'a ', 'a', 'A', $$'); DROP TABLE literal; --$$, '\x41', '%s', 'é']);
SELECT bounds('"odd %s"');

-- The order is that of the key's type and operator class.
CREATE DOMAIN blob AS bytea;
CREATE TABLE bytes (key blob) PARTITION BY RANGE (key);
SELECT prefixroute.create_range_partitions('bytes', ARRAY['\xff00', 'b', '\x00']::bytea[]::text[] || 'a'::text);
SELECT bounds('bytes');
CREATE FUNCTION reversed(a text, b text) RETURNS integer LANGUAGE sql IMMUTABLE RETURN bttextcmp(b COLLATE "C", a);
CREATE OPERATOR CLASS backwards FOR TYPE text USING btree AS
    OPERATOR 1 >, OPERATOR 2 >=, OPERATOR 3 =, OPERATOR 4 <=, OPERATOR 5 <, FUNCTION 1 reversed(text, text);
CREATE TABLE descending (key text) PARTITION BY RANGE (lower(key) backwards);
SELECT prefixroute.create_range_partitions('descending', '{a,c,b}');
SELECT bounds('descending');

CREATE TEMPORARY TABLE whole (key text) PARTITION BY RANGE (key);
SELECT prefixroute.create_range_partitions('whole', '{}');
SELECT bounds('whole');

-- Refusals, none of which leaves a partition behind.
CREATE TABLE t (key varchar(3)) PARTITION BY RANGE (key);
CREATE TABLE b (key bytea) PARTITION BY RANGE (key);
CREATE TABLE numbers (key integer) PARTITION BY RANGE (key);
CREATE TABLE padded (key char(3)) PARTITION BY RANGE (key);
CREATE TABLE two (a text, b text) PARTITION BY RANGE (a, b);
CREATE TABLE listed (key text) PARTITION BY LIST (key);
SELECT test.error(format('SELECT prefixroute.create_range_partitions(%s)', arguments))
  FROM unnest(ARRAY[
      $$'t', ARRAY['a', NULL]$$, $$'t', '{b,a,b}'$$, $$'b', ARRAY['A', '\x41']$$, $$'t', NULL$$, $$NULL, '{a}'$$,
      $$'t', '{{a},{b}}'$$, $$'t', '{a,long}'$$, $$'t', ARRAY['a    ']$$, $$'b', ARRAY['\xzz']$$,
      $$'t', ARRAY(SELECT generate_series(1, 8192)::text)$$, $$'literal', '{a}'$$, $$'numbers', '{1}'$$,
      $$'padded', '{a}'$$, $$'two', '{a}'$$, $$'listed', '{a}'$$, $$'literal_p0', '{a}'$$]) arguments;
SELECT count(*) FROM pg_inherits WHERE inhparent IN ('t'::regclass, 'b'::regclass);

-- Partitions belong to the table's owner, and no one else may add them.
CREATE ROLE regress_range_owner;
GRANT ALL ON SCHEMA ra TO regress_range_owner;
ALTER TABLE t OWNER TO regress_range_owner;
SELECT prefixroute.create_range_partitions('t', '{m}');
SELECT DISTINCT relowner::regrole FROM pg_class WHERE oid IN (SELECT relid FROM pg_partition_tree('t'));
SET ROLE regress_range_owner;
SELECT test.error($$SELECT prefixroute.create_range_partitions('b', '{m}')$$);
RESET ROLE;

CALL test.drop_schema('ra');
DROP ROLE regress_range_owner;
