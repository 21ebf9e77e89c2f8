-- Routes the keys in the table "input", and compares that with core's own layouts.
SET client_min_messages = warning;
SET jit = off;
SET work_mem = '64MB';

DELETE FROM input WHERE key ~ '^\s*$';
SELECT count(*) AS lines, count(DISTINCT key) AS keys, count(*) - count(DISTINCT key) AS repeats,
       count(*) > count(DISTINCT key) AS has_repeats,
       count(DISTINCT key) FILTER (WHERE strpos(key, :'delimiter') = 0) AS bare,
       coalesce(bool_or(strpos(key, :'delimiter') = 0), false) AS has_bare,
       set_config('demo.delimiter', :'delimiter', false) AS delimiter
  FROM input \gset
DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM input) THEN
        RAISE EXCEPTION 'the file has no keys' USING HINT = 'Put one key on each line.';
    ELSIF NOT EXISTS (SELECT FROM input WHERE strpos(key, current_setting('demo.delimiter')) > 0) THEN
        RAISE EXCEPTION 'no key contains the delimiter "%"', current_setting('demo.delimiter')
            USING DETAIL = format('The first key is "%s".', (SELECT left(key, 80) FROM input LIMIT 1)),
                  HINT = 'Name the one that your keys use, as in: make demo KEYS=file DELIMITER=/';
    END IF;
END $$;

\echo
\echo '== 1. An ordinary table, routed by the prefix of its primary key'
\echo
SELECT :'delimiter' = ':' AND NOT :'has_bare' AS builtin \gset
\if :builtin
    \set rule prefixroute.prefix
\else
    \set rule by_owner
    SELECT format('SELECT prefixroute.create_rule(%L, delimiter => %L%s);', :'rule', :'delimiter',
                  CASE WHEN :'has_bare' THEN ', missing => ''whole_key''' END) AS statement \gset
    \echo :statement
    \o /dev/null
    SELECT :'statement' \gexec
    \o
\endif
\set ops :rule _ops
\set ECHO queries
CREATE TABLE routed (key text COLLATE "C" PRIMARY KEY) PARTITION BY HASH (key :ops);
\set ECHO none
\echo 'SELECT prefixroute.create_partitions(''routed'', 16);'
SELECT prefixroute.create_partitions('routed', 16) \g /dev/null
CREATE TABLE hashed (key text COLLATE "C" PRIMARY KEY) PARTITION BY HASH (key);
SELECT format('CREATE TABLE hashed_%s PARTITION OF hashed FOR VALUES WITH (MODULUS 16, REMAINDER %1$s)', r)
  FROM generate_series(0, 15) r \gexec
INSERT INTO routed TABLE input ON CONFLICT DO NOTHING;
INSERT INTO hashed TABLE input ON CONFLICT DO NOTHING;
VACUUM ANALYZE routed, hashed;
\echo
SELECT string_agg(left(key, 50), ', ') AS examples FROM (TABLE input LIMIT 3) i \gset
\echo Loaded :keys keys, such as :examples
\if :has_repeats
    \echo Skipped :repeats lines that repeat a key.
\endif
\if :has_bare
    \echo Keys with no delimiter, each routed as its own prefix: :bare
\endif

\echo
\echo '== 2. Each tenant is in one partition'
\echo
SELECT layout, count(*) AS tenants, round(avg(partitions), 1) AS "partitions per tenant",
       max(partitions) AS "at most"
  FROM (SELECT layout, count(*) AS partitions
          FROM (SELECT DISTINCT 'prefixroute', :rule(key), tableoid FROM routed UNION ALL
                SELECT DISTINCT 'HASH (key)', :rule(key), tableoid FROM hashed) p (layout, prefix)
         GROUP BY layout, prefix) t
 GROUP BY layout ORDER BY layout DESC;

\echo '== 3. Unchanged SQL reads one partition'
\echo
CREATE TABLE tenant AS
SELECT regexp_replace(prefix || :'delimiter', '[\\%_]', '\\\&', 'g') || '%' AS pattern, prefix, rows
  FROM (SELECT :rule(key) AS prefix, count(*) AS rows FROM routed
         WHERE strpos(key, :'delimiter') > 0 GROUP BY 1) t
 ORDER BY md5(prefix) LIMIT 200;
SELECT pattern FROM tenant ORDER BY rows, prefix OFFSET (SELECT count(*) / 2 FROM tenant) LIMIT 1 \gset
\set ECHO queries
EXPLAIN (COSTS OFF) SELECT * FROM routed WHERE key LIKE :'pattern';
\set ECHO none

\echo '== 4. Counting one tenant''s rows, planning included (median of 5 rounds)'
\echo
CREATE FUNCTION time_tenants(tbl text, OUT ms numeric, OUT rows bigint) LANGUAGE plpgsql AS $$
DECLARE
    started constant timestamptz := clock_timestamp();
    wanted text;
    found_rows bigint;
BEGIN
    rows := 0;
    FOR wanted IN SELECT pattern FROM tenant LOOP
        EXECUTE format('SELECT count(*) FROM %I WHERE key LIKE $1', tbl) INTO found_rows USING wanted;
        rows := rows + found_rows;
    END LOOP;
    ms := 1000 * extract(epoch FROM clock_timestamp() - started) / (SELECT count(*) FROM tenant);
END $$;
SELECT layout, rows AS "rows found", round(ms, 3) AS "ms per query",
       round(max(ms) OVER () / ms, 1) AS speed
  FROM (SELECT layout, rows, percentile_disc(0.5) WITHIN GROUP (ORDER BY ms) AS ms
          FROM (SELECT layout, t.*
                  FROM generate_series(0, 9) turn,
                       LATERAL (SELECT (ARRAY['prefixroute', 'HASH (key)'])[turn % 2 + 1] AS layout) l,
                       time_tenants((ARRAY['routed', 'hashed'])[turn % 2 + 1]) t) turns
         GROUP BY layout, rows) medians
 ORDER BY layout DESC;

\echo '== 5. One plan for all partitions, in microseconds a statement (best of 5 rounds)'
\echo
CREATE TABLE by_column (tenant text COLLATE "C", key text COLLATE "C", PRIMARY KEY (tenant, key))
    PARTITION BY HASH (tenant);
SELECT format('CREATE TABLE by_column_%s PARTITION OF by_column
                   FOR VALUES WITH (MODULUS 16, REMAINDER %1$s)', r)
  FROM generate_series(0, 15) r \gexec
INSERT INTO by_column SELECT :rule(key), key FROM routed;
CREATE TABLE plain (key text COLLATE "C" PRIMARY KEY);
INSERT INTO plain TABLE routed;
CREATE INDEX ON plain (:rule(key), key);
CREATE TABLE sample AS SELECT tenant, key FROM by_column ORDER BY md5(key) LIMIT 1000;
VACUUM ANALYZE by_column, plain;
CREATE TABLE layouts (layout, tbl, tenant, by_key) AS
VALUES ('prefixroute', 'routed', :'rule' || '(key)', 'key = s.key'),
       ('tenant column', 'by_column', 'tenant', 'tenant = s.tenant AND key = s.key'),
       ('unpartitioned', 'plain', :'rule' || '(key)', 'key = s.key');
SELECT format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', tbl),
       format($$CREATE POLICY own ON %I USING (%s = current_setting('app.tenant'))$$, tbl, tenant)
  FROM layouts \gexec

-- Runs a PL/pgSQL statement, which is prepared unless it is an EXECUTE, for each sampled row.
CREATE FUNCTION time_each(statement text, as_role text) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
    rows constant sample[] := ARRAY(SELECT s FROM sample s);
    started constant timestamptz := clock_timestamp();
BEGIN
    PERFORM set_config('role', as_role, true);
    EXECUTE format('DO %L', format(
        'DECLARE s sample; BEGIN FOREACH s IN ARRAY %L::sample[] LOOP %s; END LOOP; END',
        rows, statement));
    RESET ROLE;
    RETURN 1e6 * extract(epoch FROM clock_timestamp() - started) / cardinality(rows);
END $$;
SELECT layout,
       round(min(time_each(format('PERFORM FROM %I WHERE %s', tbl, by_key), 'none')), 1)
           AS "a row by key, prepared",
       round(min(time_each(format($$PERFORM set_config('app.tenant', s.tenant, true);
                                    EXECUTE 'SELECT FROM %I ORDER BY key LIMIT 20'$$, tbl),
                           'pg_read_all_data')), 1) AS "20 rows under row security"
  FROM generate_series(1, 5), layouts GROUP BY layout ORDER BY layout;

\echo '== 6. How evenly the rows are spread'
\echo
\set ECHO queries
SELECT partition, rows, prefixes, share, bar FROM prefixroute.distribution('routed');
\set ECHO none

\echo '== 7. What prefixroute.advise(''routed'') says'
\echo
SELECT coalesce(string_agg(format(E'%s: %s\n%s', finding, detail,
                                  '    ' || replace(fix, E'\n', E'\n    ') || E'\n'), E'\n'),
                'Nothing: the table is healthy.') AS advice
  FROM prefixroute.advise('routed') \gset
\echo :advice
