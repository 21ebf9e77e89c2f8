-- A column that is generated as the prefix stands for it, if all partitions agree.
CREATE SCHEMA g;
SET search_path = g, prefixroute;
CREATE TABLE t (key text COLLATE "C" NOT NULL, other text DEFAULT 't1:x',
                second text GENERATED ALWAYS AS (split_part(key, ':', 2)) STORED,
                owner text GENERATED ALWAYS AS (prefix(other)) STORED,
                tenant text COLLATE "C" GENERATED ALWAYS AS (prefix(key)) STORED)
    PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('t', 4);
INSERT INTO t SELECT key FROM test.keys;
ANALYZE t;
SELECT * FROM test.try('t', $$tenant = 't1'$$, $$tenant = (SELECT 't1')$$, $$second = 'o'$$, $$owner = 't1'$$);
SELECT test.rows(q), test.reads(q)
  FROM format('SELECT * FROM t a JOIN t b USING (tenant) WHERE a.key ^@ %L', 't1:') q;

-- It joins and groups by partition.  A checked column can be NULL in every partition.
CREATE TABLE c (key text COLLATE "C" NOT NULL, tenant text COLLATE "C" CHECK (tenant = prefix(key)))
    PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('c', 4);
INSERT INTO c SELECT key, CASE WHEN i > 1 THEN tenant END FROM test.keys;
ANALYZE c;
SET enable_partitionwise_join = on;
SET enable_partitionwise_aggregate = on;
SELECT q, test.rows(q), test.per_partition(q, node) FROM (VALUES
    ('SELECT tenant, count(*) FROM t GROUP BY 1', 'Aggregate'),
    ('SELECT tenant, count(*) FROM c GROUP BY 1', 'Aggregate'),
    ('SELECT count(*) FROM t JOIN c USING (tenant)', 'Join')) v(q, node);
RESET enable_partitionwise_join;
RESET enable_partitionwise_aggregate;

-- A trigger could change the key after the column is computed.  Cached plans notice one.
SELECT tableoid::regclass AS leaf FROM t WHERE tableoid <> (SELECT tableoid FROM t WHERE key = 't1:o:1') ORDER BY 1 LIMIT 1 \gset
SELECT pg_get_expr(relpartbound, oid) AS bound FROM pg_class WHERE oid = :'leaf'::regclass \gset
PREPARE one AS SELECT * FROM t WHERE tenant = 't1';
SELECT test.reads('EXECUTE one');
CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
CREATE TRIGGER late AFTER INSERT ON :leaf FOR EACH ROW EXECUTE FUNCTION pass();
SELECT test.reads('EXECUTE one');
CREATE TRIGGER early BEFORE INSERT ON :leaf FOR EACH ROW EXECUTE FUNCTION pass();
SELECT test.reads('EXECUTE one');
DROP TRIGGER early ON :leaf;
SELECT test.reads('EXECUTE one');

-- A partition with its own column order, and from PostgreSQL 16 on with its own expression.
SELECT current_setting('server_version_num')::int >= 160000 AS may_differ \gset
BEGIN;
DROP TABLE :leaf;
SELECT format($$CREATE TABLE odd (tenant text COLLATE "C" GENERATED ALWAYS AS (prefix(%s)) STORED, other text,
                                  second text GENERATED ALWAYS AS (split_part(key, ':', 2)) STORED,
                                  owner text GENERATED ALWAYS AS (prefix(other)) STORED, key text COLLATE "C" NOT NULL)$$,
              CASE WHEN :'may_differ' THEN 'other' ELSE 'key' END) AS command \gset
:command;
ALTER TABLE t ATTACH PARTITION odd :bound;
SELECT test.reads('EXECUTE one') = CASE WHEN :'may_differ' THEN 4 ELSE 1 END AS as_expected;
ROLLBACK;

-- For a key with no second segment, split_part() is not the prefix, whichever table asks first.
SELECT create_rule('strict', segments => '{2}'), create_rule('loose', segments => '{2}', missing => 'whole_key');
CALL test.make('by_strict', 'strict', 4, 'SELECT key FROM test.keys');
CREATE TABLE by_loose (key text COLLATE "C" NOT NULL, part text GENERATED ALWAYS AS (split_part(key, ':', 2)) STORED)
    PARTITION BY HASH (key loose_ops);
SELECT create_partitions('by_loose', 4);
INSERT INTO by_loose SELECT tenant FROM test.keys WHERE i = 1;
SELECT count(*) FROM by_strict JOIN by_loose USING (key);
SELECT count(*) FROM by_loose WHERE part = '';

-- Nothing is known of the partitions of a partition.
DROP TABLE :leaf;
CREATE TABLE deep PARTITION OF t :bound PARTITION BY LIST (other);
CREATE TABLE deeper PARTITION OF deep DEFAULT;
SELECT test.reads('EXECUTE one');

CALL test.drop_schema('g');
