-- A tenant goes into and out of subqueries, where that keeps the answer.
CREATE SCHEMA sq;
SET search_path = sq, prefixroute;
CALL test.make('o', 'prefix', 8, 'SELECT key FROM test.keys');
CREATE TABLE l (key text COLLATE "C" PRIMARY KEY, fk text COLLATE "C" NOT NULL CHECK (prefix(fk) = prefix(key)),
                maybe text COLLATE "C" CHECK (prefix(maybe) = prefix(key)), n int)
    PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('l', 8);
INSERT INTO l SELECT key || ':' || j, key, NULL, j FROM o, generate_series(1, 2) j;
ANALYZE l;
SET enable_nestloop = off;
SET jit = off;
SET app.tenant = 't1';
\pset format unaligned

-- Each reads one partition of each table.
SELECT test.rows(q), test.reads(q, 'o'), test.reads(q, 'l') FROM unnest(ARRAY[
    $$SELECT * FROM o LEFT JOIN (SELECT fk, count(*) FROM l GROUP BY 1) s ON fk = key WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT DISTINCT ON (fk) * FROM l ORDER BY fk, n) s JOIN o ON fk = o.key
       WHERE prefix(o.key) = current_setting('app.tenant')$$,
    $$SELECT * FROM o WHERE key ^@ 't1:' AND key IN (SELECT fk FROM l GROUP BY 1 HAVING sum(n) > 2)$$,
    $$SELECT * FROM (SELECT * FROM o WHERE key LIKE 't1:%' ORDER BY key LIMIT 3) s LEFT JOIN l ON fk = s.key$$,
    $$SELECT * FROM l WHERE key IN (SELECT key FROM l WHERE key LIKE 't1:%' ORDER BY key LIMIT 3)$$,
    $$WITH s AS MATERIALIZED (SELECT * FROM o WHERE key LIKE 't1:%') SELECT * FROM s JOIN l ON fk = s.key$$,
    $$SELECT * FROM o JOIN (SELECT fk FROM l WHERE fk LIKE 't1:%' GROUP BY 1) s ON fk = key$$,
    $$SELECT * FROM o JOIN (SELECT fk, sum(n) FROM l WHERE key LIKE 't1:%' GROUP BY 1) s ON fk = key$$,
    $$SELECT * FROM (SELECT DISTINCT ON (fk) * FROM l ORDER BY fk, n) s WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT *, rank() OVER (PARTITION BY fk ORDER BY n) FROM l) s WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT *, count(*) OVER (PARTITION BY prefix(key)) FROM l) s WHERE key ^@ 't1:o:1'$$]) q;

-- In each, other tenants' rows of l matter.
SELECT test.rows(q), test.reads(q, 'l') FROM unnest(ARRAY[
    $$SELECT * FROM (SELECT *, count(*) OVER (PARTITION BY maybe) FROM l) s WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT *, count(*) OVER (PARTITION BY fk) a, count(*) OVER () b FROM l) s WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT *, count(*) OVER (PARTITION BY fk) FROM l ORDER BY key LIMIT 5) s WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT DISTINCT ON (n) *, count(*) OVER (PARTITION BY fk) FROM l ORDER BY n, key) s
       WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT DISTINCT ON (maybe) * FROM l ORDER BY maybe, key) s WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT maybe FROM l WHERE key LIKE 't1:%' GROUP BY 1) s, l WHERE l.n = 1$$,
    $$SELECT * FROM (SELECT b.fk FROM l a, l b WHERE a.key = 't1:o:1:1' GROUP BY 1) s JOIN l USING (fk)$$,
    $$SELECT * FROM (SELECT fk FROM l WHERE key LIKE 't1:%' GROUP BY ROLLUP (fk)) s, l WHERE l.n = 1$$,
    $$SELECT * FROM (SELECT *, count(*) OVER (PARTITION BY fk) FROM l) a,
                    (SELECT key FROM o OFFSET 0) b WHERE b.key LIKE 't1:%'$$,
    $$SELECT * FROM o RIGHT JOIN (SELECT fk FROM l GROUP BY 1) s ON fk = key AND key LIKE 't1:%'$$,
    $$SELECT * FROM o JOIN (SELECT fk FROM l GROUP BY 1 ORDER BY 1 LIMIT 3) s ON fk = key WHERE key LIKE 't1:%'$$,
    $$SELECT * FROM (SELECT * FROM o WHERE key LIKE 't1:%' OFFSET 0) s RIGHT JOIN l ON fk = s.key$$,
    $$SELECT * FROM (SELECT a.key FROM o a, o b WHERE b.key = 't1:o:1' OFFSET 0) s JOIN l ON fk = s.key$$,
    $$SELECT * FROM o, LATERAL (SELECT x.key FROM o x WHERE o.key LIKE 't1:%' OFFSET 0) s JOIN l ON fk = s.key$$]) q;

-- What a statement returns is not what its WHERE clause saw.
CREATE TABLE plain AS SELECT '' AS was, 't1:o:1' AS key;
WITH moved AS (UPDATE plain SET was = key, key = 't2:o:1' WHERE key LIKE 't1:%' RETURNING key)
SELECT count(*) FROM moved JOIN l ON fk = moved.key;

-- Under another rule, the first segment is not the prefix.
SELECT create_rule('second', segments => '{2}');
CALL test.make('by_second', 'second', 2, 'SELECT key FROM test.keys');
SELECT test.rows($$SELECT * FROM by_second JOIN (SELECT fk FROM l GROUP BY 1) s ON fk = key WHERE second(key) = 'o'$$);

-- The other side of a join gets an index range.
SET enable_seqscan = off;
SELECT test.rows(q), test.fetched(q, 'l') FROM format('SELECT * FROM o JOIN l ON prefix(l.key) = prefix(o.key)
                                                       WHERE o.key LIKE %L', 't1:%') q;

CALL test.drop_schema('sq');
