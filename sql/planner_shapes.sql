-- Query shapes in which core rewrites, wraps or removes what we look at.
CREATE SCHEMA ps;
SET search_path = ps, prefixroute;
\pset format unaligned
CALL test.make('t', 'prefix', 8, 'SELECT key FROM test.keys');
CALL test.make('u', 'prefix', 8, 'SELECT key FROM test.keys');
CREATE TABLE p (id int PRIMARY KEY, tenant text);
INSERT INTO p SELECT i, 't' || i FROM generate_series(0, 9) i;
CREATE VIEW v AS SELECT key, prefix(key) AS tenant FROM t;
CREATE VIEW keyless AS SELECT prefix(key) AS tenant FROM t UNION ALL SELECT prefix(key) FROM u;

SELECT shape, test.rows(q), test.reads(q, '[tu]_') FROM (VALUES
    ('removed self-join', $$SELECT FROM p a JOIN p b USING (id) JOIN t ON t.n = a.id WHERE key ^@ 't1:'$$),
    ('lateral placeholder', $$SELECT * FROM p
        LEFT JOIN (SELECT key, 1 AS c FROM t UNION ALL SELECT key, 2 FROM u) x ON prefix(x.key) = p.tenant
        LEFT JOIN LATERAL (SELECT x.c FROM p other) s ON p.id = 1 WHERE s.c IS DISTINCT FROM 1$$),
    ('lateral placeholder under COALESCE', $$SELECT t.key FROM p
        LEFT JOIN LATERAL (SELECT p.tenant FROM p other WHERE other.id < 0) s ON true
        JOIN t ON prefix(t.key) = coalesce(s.tenant, 't9') WHERE coalesce(p.tenant, 't9') = 't1'$$),
    ('UNION ALL without the key', $$SELECT * FROM keyless WHERE tenant = 't1'$$),
    ('ROLLUP of the prefix', $$SELECT count(*) FROM v WHERE tenant = 't1' GROUP BY ROLLUP (tenant)$$),
    ('ROLLUP of the key', $$SELECT count(*) FROM v WHERE key LIKE 't1:%' GROUP BY ROLLUP (key)$$),
    ('negated operator', $$SELECT * FROM t WHERE NOT (key NOT LIKE 't1:%')$$)) shapes (shape, q);

-- A nested loop both prunes and memoizes.
CREATE INDEX ON t (prefix(key));
CREATE TABLE visits AS SELECT 't' || 1 + i % 2 AS tenant FROM generate_series(1, 2000) i;
ANALYZE t, visits;
SET enable_hashjoin = off;
SET enable_mergejoin = off;
SET enable_material = off;
SELECT test.reads(q, 't_'), test.fetched(q, 't_')
  FROM concat('SELECT n FROM visits LEFT JOIN t ON prefix(key) = tenant') q;
RESET enable_hashjoin;
RESET enable_mergejoin;

-- Grouping by an equality that ignores case, as citext's does, crosses partitions.
SET client_min_messages = warning;
CREATE TYPE caseless;
CREATE FUNCTION caseless_in(cstring) RETURNS caseless LANGUAGE internal IMMUTABLE STRICT AS 'textin';
CREATE FUNCTION caseless_out(caseless) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS 'textout';
CREATE TYPE caseless (INPUT = caseless_in, OUTPUT = caseless_out, LIKE = text, COLLATABLE = true);
CREATE CAST (caseless AS text) WITHOUT FUNCTION;
CREATE CAST (text AS caseless) WITHOUT FUNCTION AS ASSIGNMENT;
CREATE FUNCTION same(a caseless, b caseless) RETURNS boolean IMMUTABLE RETURN lower(a::text) = lower(b::text);
CREATE FUNCTION hash(a caseless) RETURNS integer IMMUTABLE RETURN hashtext(lower(a::text));
CREATE OPERATOR = (LEFTARG = caseless, RIGHTARG = caseless, FUNCTION = same, HASHES);
CREATE OPERATOR CLASS caseless_ops DEFAULT FOR TYPE caseless USING hash AS OPERATOR 1 =, FUNCTION 1 hash;
CREATE TABLE child (key text PRIMARY KEY, fk caseless NOT NULL, CHECK (prefix(fk::text) = prefix(key)))
    PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('child', 8);
INSERT INTO child SELECT t || ':' || i, t || ':x'
  FROM unnest('{acme,ACME,Acme,aCME}'::text[]) t, generate_series(1, 50) i;
ANALYZE child;
SET enable_partitionwise_aggregate = on;
SELECT count(*) FROM child GROUP BY fk;
SELECT count(*) FROM child GROUP BY prefix(key)::caseless;

RESET search_path;
CALL test.drop_schema('ps');
