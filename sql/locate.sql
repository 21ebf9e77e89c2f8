-- create_partitions, and the functions that say where rows go.
CREATE SCHEMA l;
SET search_path = l;
\set SHOW_CONTEXT never
CALL test.make('orders', 'prefixroute.prefix', 16, 'SELECT key FROM test.keys');
SELECT * FROM prefixroute.locate('orders', 'acme:order:1');
SELECT prefixroute.partition_of('orders', 'acme:x'), prefixroute.partition_of('orders', NULL),
       prefixroute.partitions_for('orders', 'acme');

-- Keys whose real partition the functions agree with.
CREATE FUNCTION agree(tbl regclass, OUT rows int, OUT partition_of int, OUT partitions_for int)
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format($q$SELECT count(*), count(*) FILTER (WHERE prefixroute.partition_of($1, key) = tableoid),
                             count(*) FILTER (WHERE tableoid IN (SELECT prefixroute.partitions_for($1, split_part(key, ':', 1))))
                        FROM %s$q$, tbl) INTO rows, partition_of, partitions_for USING tbl;
END $$;

SELECT prefixroute.create_rule('spread', span => 3), prefixroute.create_rule('fine', segments => '{1,3}');
CALL test.make('spanned', 'spread', 16, 'SELECT key FROM test.keys');
SELECT * FROM prefixroute.partitions_for('spanned', 'acme');

-- Mixed moduli, with every kind of sub-partition on the key, and other column orders.
CREATE TABLE mixed (key text COLLATE "C", n int) PARTITION BY HASH (key prefixroute.prefix_ops);
CREATE TABLE mixed_a (n int, key text COLLATE "C") PARTITION BY HASH (key);
ALTER TABLE mixed ATTACH PARTITION mixed_a FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE mixed_a0 PARTITION OF mixed_a FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE mixed_a1 PARTITION OF mixed_a FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE mixed_b PARTITION OF mixed FOR VALUES WITH (MODULUS 4, REMAINDER 0) PARTITION BY RANGE (key);
CREATE TABLE mixed_b0 PARTITION OF mixed_b FOR VALUES FROM ('t2') TO ('t3');
CREATE TABLE mixed_b1 PARTITION OF mixed_b DEFAULT PARTITION BY LIST (key);
CREATE TABLE mixed_b10 PARTITION OF mixed_b1 FOR VALUES IN ('t1:o:1', 't3:o:1', 't4:o:1', 't5:o:1');
CREATE TABLE mixed_b11 PARTITION OF mixed_b1 DEFAULT;
CREATE TABLE mixed_c PARTITION OF mixed FOR VALUES WITH (MODULUS 8, REMAINDER 2) PARTITION BY HASH (key fine_ops);
SELECT prefixroute.create_partitions('mixed_c', 3);
SELECT * FROM prefixroute.locate('mixed', '東京:1');
CREATE TABLE mixed_d PARTITION OF mixed FOR VALUES WITH (MODULUS 8, REMAINDER 6);
INSERT INTO mixed SELECT key FROM test.keys;
SELECT * FROM prefixroute.locate('mixed', 'acme:1');
SELECT tbl, a.* FROM unnest('{orders,spanned,mixed}'::regclass[]) tbl, agree(tbl) a;

-- A level on another column: the key decides only as far as that.
CREATE TABLE dated (key text, year int) PARTITION BY HASH (key prefixroute.prefix_ops);
CREATE TABLE dated_0 PARTITION OF dated FOR VALUES WITH (MODULUS 1, REMAINDER 0) PARTITION BY LIST (year);
CREATE TABLE dated_old PARTITION OF dated_0 FOR VALUES IN (1);
CREATE TABLE dated_new PARTITION OF dated_0 DEFAULT;
SELECT prefixroute.partition_of('dated', 'a:1'), prefixroute.partitions_for('dated', 'a');
CREATE TABLE years (key text, year int) PARTITION BY LIST (year);
CREATE TABLE year_1 PARTITION OF years FOR VALUES IN (1) PARTITION BY HASH (key prefixroute.prefix_ops);
CREATE TABLE year_2 PARTITION OF years FOR VALUES IN (2) PARTITION BY HASH (key prefixroute.prefix_ops);
SELECT prefixroute.create_partitions('year_1', 2), prefixroute.create_partitions('year_2');
SELECT prefixroute.partitions_for('years', 'acme');
SELECT prefixroute.partition_of('years', 'acme:1');
SELECT tbl, rule, key_column, partitions FROM prefixroute.routed_tables ORDER BY tbl::text;

-- Partitions follow the table's schema, owner and persistence, and long names do not collide.
CREATE ROLE regress_prefixroute_owner;
GRANT ALL ON SCHEMA l TO regress_prefixroute_owner;
CREATE TABLE "It's éééééééééééééééééééééééééééé 1" (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
CREATE TABLE "It's éééééééééééééééééééééééééééé 2" (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
CREATE TEMP TABLE scratch (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
ALTER TABLE "It's éééééééééééééééééééééééééééé 2" OWNER TO regress_prefixroute_owner;
SELECT prefixroute.create_partitions(tbl, 1) FROM (SELECT tbl FROM prefixroute.routed_tables WHERE partitions = 0 ORDER BY tbl::oid) s;
SELECT relname, relpersistence, relowner = 'regress_prefixroute_owner'::regrole AS handed_over
  FROM pg_class WHERE relname ~ '_p1_0' ORDER BY oid;

CREATE TABLE empty (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
CREATE TABLE plain (key text);
CREATE TABLE core (key text) PARTITION BY HASH (key);
SELECT * FROM prefixroute.locate('empty', 'acme:1');
SELECT call, test.error('SELECT prefixroute.' || call) FROM unnest(ARRAY[
    $$create_partitions('empty', 0)$$, $$create_partitions('empty', 2000000000)$$, $$create_partitions(NULL, 2)$$,
    $$create_partitions('orders', 16)$$, $$create_partitions('core', 2)$$, $$partition_of('plain', 'a:1')$$,
    $$locate('orders_pkey', 'a:1')$$, $$partitions_for('core', 'a')$$, $$partition_of(0, 'a:1')$$]) call
\g (format=unaligned)
SET ROLE regress_prefixroute_owner;
SELECT prefixroute.create_partitions('empty', 2);
CREATE TABLE own (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
SELECT prefixroute.create_partitions('own', 2);
RESET ROLE;

CALL test.drop_schema('l');
DROP ROLE regress_prefixroute_owner;
