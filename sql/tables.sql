-- Routed tables keep core's constraints; writes are strict and reads are calm.
CREATE SCHEMA t;
SET search_path = t;
\set SHOW_CONTEXT never
CALL test.make('parent', 'prefixroute.prefix', 4, 'SELECT key FROM test.keys');
CREATE TABLE child (id int, fk text COLLATE "C" REFERENCES parent ON UPDATE CASCADE);

SELECT count(*) AS tenants, max(partitions) AS partitions
  FROM (SELECT count(DISTINCT tableoid) AS partitions FROM parent GROUP BY split_part(key, ':', 1)) s;
SELECT test.sqlstate($$INSERT INTO parent VALUES ('t1:o:1')$$);
INSERT INTO parent VALUES ('t1:o:1', 7) ON CONFLICT (key) DO UPDATE SET n = excluded.n RETURNING *;
COPY parent (key) FROM stdin;
acme:1
:empty
\.
INSERT INTO child VALUES (1, 'acme:1');
UPDATE parent SET key = 'globex:1' WHERE key = 'acme:1' RETURNING tableoid::regclass, key;
TABLE child;

-- A refused key stores nothing, by any way in.
INSERT INTO parent VALUES ('ok:1'), ('no delimiter');
INSERT INTO parent VALUES (repeat('é', 100));
COPY parent (key) FROM stdin;
ok:2
bad
\.
SELECT test.sqlstate(statement) FROM unnest(ARRAY[
    $$UPDATE parent SET key = 'bad' WHERE key = 't1:o:1'$$, $$INSERT INTO parent_p4_0 VALUES ('bad')$$,
    $$SELECT prefixroute.partition_of('parent', 'bad')$$, $$SELECT prefixroute.locate('parent', 'bad')$$]) statement;
SELECT count(*) FROM parent WHERE key LIKE 'ok:%';
SELECT prefixroute.create_rule('third', segments => '{3}'), prefixroute.create_rule('tag', take => 'tag'),
       prefixroute.create_rule('two', take => 'chars', chars => 2);
SELECT test.error(format('SELECT %s(%L)', rule, 'x')) FROM unnest('{third,tag,two}'::text[]) rule;

-- Reading by such a value finds nothing, in a new session and with our planner off too.
\c
SET prefixroute.enable_planner = off;
SELECT * FROM t.parent WHERE key = 'bad';
RESET prefixroute.enable_planner;
SET search_path = t;
SELECT * FROM test.try('parent', $$key = 'bad'$$, $$key IN ('bad', 't1:o:1')$$, $$key = (SELECT 'bad')$$,
                       $$key LIKE 'bad'$$);
SELECT * FROM test.try_generic('parent', 'key = $1', $$'bad'$$, $$'t1:o:1'$$);
SET enable_hashjoin = off;
SET enable_mergejoin = off;
SET enable_material = off;
SET enable_seqscan = off;
SELECT * FROM (VALUES ('bad'), ('t2:o:1')) v (key) LEFT JOIN parent USING (key) ORDER BY 1;
RESET ALL;
SET search_path = t;
DELETE FROM parent WHERE key = 'bad';
SELECT test.sqlstate($$INSERT INTO child VALUES (2, 'bad')$$) AS foreign_key_violation;

-- Key types.
CREATE DOMAIN ident AS varchar(40) CHECK (VALUE <> '');
CALL test.make('by_varchar', 'prefixroute.prefix', 4, 'SELECT key FROM test.keys', 'varchar(40)');
CALL test.make('by_domain', 'prefixroute.prefix', 4, 'SELECT key FROM test.keys', 'ident');
SELECT tbl, t.* FROM unnest('{by_varchar,by_domain}'::text[]) tbl,
       test.try(tbl, $$key = 't1:o:1'$$, $$key = 'bad'$$, $$key LIKE 't1:%'$$, $$prefixroute.prefix(key) = 't1'$$) t;
CREATE TABLE by_integer (key int) PARTITION BY HASH (key prefixroute.prefix_ops);

-- NULL goes to remainder 0; a toasted key and separate segments of a long one route alike.
SELECT prefixroute.create_rule('apart', segments => '{1,3}');
CREATE TABLE wide (key text) PARTITION BY HASH (key apart_ops);
SELECT prefixroute.create_partitions('wide', 16);
CREATE TABLE source AS SELECT 'eu:' || repeat('x', n) || ':acme' AS key FROM unnest('{1,600,1000000}'::int[]) n;
INSERT INTO wide SELECT key FROM source UNION ALL SELECT NULL;
SELECT tableoid::regclass, length(key) FROM wide ORDER BY 2;

-- A rule can be one column of several, or apply to an expression.
CREATE TABLE pair (key text, n int) PARTITION BY HASH (key prefixroute.prefix_ops, n);
CREATE TABLE pair_0 PARTITION OF pair FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE pair_1 PARTITION OF pair FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO pair SELECT key, i FROM test.keys;
SELECT * FROM test.try('pair', $$key = 'bad' AND n = 1$$, $$key = 't1:o:1' AND n = 1$$, $$key LIKE 't1:%' AND n = 1$$);
CREATE TABLE folded (key text) PARTITION BY HASH (lower(key) prefixroute.prefix_ops);
CREATE TABLE folded_0 PARTITION OF folded FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE folded_1 PARTITION OF folded FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO folded SELECT upper(key) FROM test.keys;
SELECT * FROM test.try('folded', $$lower(key) = 'bad'$$, $$key LIKE 'T1:%'$$);

-- A hash index with a rule's class is an ordinary one.
CREATE TABLE indexed AS SELECT key FROM test.keys UNION ALL SELECT 'no delimiter';
CREATE INDEX ON indexed USING hash (key prefixroute.prefix_ops);
SET enable_seqscan = off;
SELECT test.fetched($$SELECT * FROM indexed WHERE key = 't1:o:1'$$),
       test.fetched($$SELECT * FROM indexed WHERE key = 'no delimiter'$$);
RESET enable_seqscan;

-- With hash => 'postgres', partitions go to and from core's hashing with no copy.
SELECT prefixroute.create_rule('compatible', hash => 'postgres');
CREATE TABLE by_column (key text, tenant text) PARTITION BY HASH (tenant);
CREATE TABLE by_split (LIKE by_column) PARTITION BY HASH (split_part(key, ':', 1));
CREATE TABLE by_rule (LIKE by_column) PARTITION BY HASH (key compatible_ops);
CREATE PROCEDURE hand_over(source text, target text) LANGUAGE plpgsql AS $$
BEGIN
    FOR i IN 0..6 LOOP
        EXECUTE format('ALTER TABLE %s DETACH PARTITION by_rule_p7_%s', source, i);
        EXECUTE format('ALTER TABLE %1$s ATTACH PARTITION by_rule_p7_%2$s
                        FOR VALUES WITH (MODULUS 7, REMAINDER %2$s)', target, i);
    END LOOP;
END $$;
SELECT prefixroute.create_partitions('by_rule', 7);
INSERT INTO by_rule SELECT key, tenant FROM test.keys UNION ALL VALUES ('müller:1', 'müller'), (':1', '');
CALL hand_over('by_rule', 'by_column');
SELECT * FROM test.try('by_column', $$tenant = 't7'$$);
CALL hand_over('by_column', 'by_rule');
CALL hand_over('by_rule', 'by_split');
SELECT * FROM test.try('by_split', $$split_part(key, ':', 1) = 'müller'$$);
CALL hand_over('by_split', 'by_rule');
SELECT * FROM test.try('by_rule', $$key LIKE 't7:%'$$, 'true');

CALL test.drop_schema('t');
