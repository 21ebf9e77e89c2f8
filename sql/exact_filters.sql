-- A scan goes without a filter only if its index conditions enforce that.  Each table has one
-- partition, so that pruning hides no mistake, and keys that only look like tenant a's.
CREATE SCHEMA ef;
SET search_path = ef, prefixroute;
SELECT create_rule('strict'), create_rule('loose', missing => 'whole_key'),
       create_rule('twice', delimiter => '::');
CREATE FUNCTION later(value text) RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN RETURN value; END $$;

-- NAME stands for the rule's function, and # for its delimiter.
CREATE VIEW tenants (c) AS VALUES
    ($$NAME(key) = 'a'$$), ($$NAME(key) = 'b'$$), ($$NAME(key) = later('a')$$),
    ($$NAME(key) = later('b')$$), ($$key LIKE 'a#%'$$), ($$key ^@ 'b#'$$);
CREATE VIEW conditions (c) AS
TABLE tenants UNION ALL SELECT a.c || ' AND ' || b.c FROM tenants a, tenants b WHERE a.c <> b.c
UNION ALL VALUES
    ($$NAME(key) = 'a#o'$$), ($$NAME(key) = later('a#o')$$), ($$NAME(key) = 'a:'$$),
    ($$NAME(key) = later('a:')$$), ($$key LIKE 'a#o%'$$), ($$key LIKE 'a#%1'$$), ($$key LIKE 'a#_'$$),
    ($$key LIKE 'a#'$$), ($$left(key, 9) = 'a#'$$), (E'key LIKE ''a#\x7F%'''),
    (format($$strpos(key, 'a#%s') = 1$$, repeat('x', 5000))),
    ($$key LIKE 'a#%' AND note = 'a#1'$$), ($$key LIKE later('a#%')$$), ($$key LIKE later('a%')$$);

-- How many rows all the conditions find with one index, in each kind of scan.
CREATE FUNCTION try(rule text, delimiter text, index text) RETURNS bigint
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    found bigint := 0;
    shape text;
BEGIN
    EXECUTE replace(replace(format($sql$
        CREATE TABLE t (key text COLLATE "C" NOT NULL, n int, note text,
                        fk text COLLATE "C" NOT NULL CHECK (NAME(fk) = NAME(key)),
                        maybe text COLLATE "C" CHECK (NAME(maybe) = NAME(key)),
                        bare text COLLATE "C" NOT NULL CHECK (split_part(bare, '#', 1) = NAME(key)))
            PARTITION BY HASH (key NAME_ops);
        SELECT create_partitions('t', 1);
        INSERT INTO t SELECT k, length(k), k, k, nullif(k, 'a#1'), NAME(k)
          FROM unnest(ARRAY['a#', 'a#1', 'a#2', 'a#o#1', 'a#é', 'a#:1', 'a:b#1', 'a0#1', 'a;#1', 'b#1',
                            'a#' || repeat('x', 4999), CASE 'NAME' WHEN 'loose' THEN 'a' ELSE 'c#' END]) k;
        CREATE INDEX ON t (%s)$sql$, index), 'NAME', rule), '#', delimiter);
    FOREACH shape IN ARRAY '{bitmap,lookup,ordered}'::text[] LOOP
        PERFORM set_config('enable_indexscan', (shape <> 'bitmap')::text, true),
                set_config('enable_bitmapscan', (shape = 'bitmap')::text, true);
        found := found + sum(test.rows(replace(replace(format(
                     'SELECT n FROM t WHERE %s %s', c, CASE shape WHEN 'ordered' THEN 'ORDER BY n' END),
                     'NAME', rule), '#', delimiter))) FROM conditions;
    END LOOP;
    DROP TABLE t;
    RETURN found;
END $$;
SELECT rule, array_agg(DISTINCT try(rule, delimiter, index)) AS rows
  FROM (VALUES ('strict', ':'), ('loose', ':'), ('twice', '::')) r(rule, delimiter),
       unnest(ARRAY['key', 'NAME(key), n', 'fk, n', 'maybe, n', 'bare, n']) index GROUP BY 1 ORDER BY 1;

-- A lossy bitmap's rows are checked again before row security.  A condition that follows from a
-- partial index's predicate is no part of that check, or its error would show a hidden row.
CREATE TABLE notes (key text COLLATE "C", live boolean, note text) PARTITION BY HASH (key prefix_ops);
CREATE TABLE notes_0 PARTITION OF notes FOR VALUES WITH (MODULUS 1, REMAINDER 0) WITH (fillfactor = 10);
INSERT INTO notes SELECT 'a:' || i, i % 2 = 0, rpad(CASE i % 2 WHEN 0 THEN '1' ELSE 'secret' END, 200)
  FROM generate_series(1, 6000) i;
CREATE INDEX ON notes (key) WHERE live;
ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
CREATE POLICY p ON notes USING (note NOT LIKE 'secret%');
CREATE ROLE regress_exact;
GRANT USAGE ON SCHEMA ef TO regress_exact;
GRANT SELECT ON notes TO regress_exact;
SET ROLE regress_exact;
SET work_mem = '64kB';
SET enable_seqscan = off;
SET enable_indexscan = off;
SELECT c, test.rows(q), jsonb_path_exists(test.plan(q), '$.** ? (@."Lossy Heap Blocks" > 0)') AS lossy
  FROM unnest(ARRAY[$$key > 'a'$$, $$prefix(key) = 'a'$$]) c,
       concat('SELECT key FROM notes WHERE (note::int > 0 OR live) AND live AND ', c) q;
RESET ROLE;

CALL test.drop_schema('ef');
DROP ROLE regress_exact;
