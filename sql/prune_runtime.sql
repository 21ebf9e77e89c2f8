-- Pruning by values that the planner does not know.
CREATE SCHEMA p;
SET search_path = p, prefixroute;
SET prefixroute.enable_binding = off;
CALL test.make('t', 'prefix', 16, 'SELECT key FROM test.keys');
SELECT create_rule('spread', span => 3);
CALL test.make('spanned', 'spread', 16, 'SELECT key FROM test.keys');

SELECT * FROM test.try_generic('t', 'prefix(key) = $1', $$'t1'$$, $$'t1:o'$$, 'NULL');
SELECT * FROM test.try_generic('t', 'key LIKE $1', $$'t1:%'$$, $$'t1%'$$, $$'%'$$, $$'t1:o:1'$$, $$'t_:o:1'$$, 'NULL');
SELECT * FROM test.try_generic('t', $$key LIKE $1 || ':%'$$, $$'t1'$$, $$'t%'$$);
SELECT * FROM test.try_generic('t', $$key LIKE concat($1::text, '%') ESCAPE '!'$$, $$'t1:'$$, $$'t1!:'$$, 'NULL');
SELECT * FROM test.try_generic('t', 'key ^@ $1', $$'t1:'$$, $$'t1'$$, $$''$$);
SELECT * FROM test.try_generic('t', 'key ~ $1', $$'^t1:'$$, $$'t1:'$$);
SELECT * FROM test.try_generic('t', 'left(key, length($1)) = $1', $$'t1:'$$, $$'t1'$$);
SELECT * FROM test.try_generic('t', 'key >= $1 AND key < $2', $$'t1:', 't1;'$$, $$'t1:', 't3:'$$, $$'t1:', NULL$$);
SELECT * FROM test.try_generic('t', 'prefix(key) IN ($1, $2)', $$'t1', 't2'$$, $$'t1', NULL$$);
SELECT * FROM test.try_generic('t', 'prefix(key) = ANY ($1)', $$'{t1,t2,NULL}'$$, $$'{}'$$, 'NULL',
                               $$string_to_array(repeat('t1,', 20) || 't2', ',')$$, $$string_to_array(repeat('t1,t2,', 20), ',')$$);
SELECT * FROM test.try_generic('t', 'key = ANY ($1)', $$'{t1:o:1,t1:o:2}'$$, $$'{bad}'$$);
SELECT * FROM test.try_generic('t', 'key LIKE ANY ($1)', $$'{t1:%,t2:%}'$$, $$'{t1:%,t2%}'$$);
SELECT * FROM test.try_generic('t', $$key LIKE $1 OR key = $2 OR prefix(key) = 't3'$$, $$'t1:%', 't2:o:1'$$, $$'t1%', 'bad'$$);
SELECT * FROM test.try_generic('spanned', 'key LIKE $1', $$'t1:%'$$, $$'t1:o:1'$$, $$'t%'$$);
SELECT * FROM test.try_generic('spanned', 'spread(key) = $1', $$'t1'$$);

SELECT * FROM test.try_generic('t', $$(key LIKE $1 AND key ^@ $2) OR key LIKE $3$$,
    $$'t1:%', 't1:', NULL$$, $$'t%', 't1:', 't2:%'$$, $$'t1:%', 't2:', NULL$$, $$'t%', 't', NULL$$);

-- Partitions of unequal moduli, and a lower level under each.
CREATE TABLE uneven (key text COLLATE "C", n int) PARTITION BY HASH (key prefix_ops);
SELECT format('CREATE TABLE uneven_%s PARTITION OF uneven FOR VALUES WITH (MODULUS %s, REMAINDER %s)
                   PARTITION BY LIST (n)', i, 2 << least(i, 8), (1 << i) - 1),
       format('CREATE TABLE uneven_%s_all PARTITION OF uneven_%1$s DEFAULT', i)
  FROM generate_series(0, 9) i \set ECHO none \gexec
\set ECHO all
INSERT INTO uneven SELECT 't' || i || ':1' FROM generate_series(1, 5000) i;
SELECT * FROM test.try_generic('uneven', 'key LIKE $1', $$'t1:%'$$, $$'t%'$$, 'NULL');

-- A value is computed a few times, however many partitions it has to visit.
CREATE SEQUENCE calls;
CREATE FUNCTION counted(value text) RETURNS text STABLE LANGUAGE plpgsql
AS $$ BEGIN PERFORM nextval('p.calls'); RETURN value; END $$;
CREATE FUNCTION calls_for(query text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    PERFORM setval('p.calls', 1);
    EXECUTE query;
    RETURN currval('p.calls') - 1;
END $$;
CALL test.make('empty', 'prefix', 64, $$SELECT '' WHERE false$$);
SET enable_seqscan = off;
SELECT condition, calls_for('SELECT * FROM empty WHERE ' || condition) FROM unnest(ARRAY[
    $$key LIKE counted((SELECT 't1:%'))$$, $$key LIKE counted((SELECT 't%'))$$,
    $$key ^@ counted((SELECT 't'))$$, $$key ~ counted((SELECT '^t'))$$,
    $$prefix(key) = counted((SELECT 't1'))$$,
    $$prefix(key) = ANY (string_to_array(counted((SELECT 't1,t2')), ','))$$]) condition;
RESET enable_seqscan;

-- One hint's value can run a query that has hints of its own.
CREATE FUNCTION pattern_of(tenant text) RETURNS text STABLE LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT tenant || ':%' FROM p.t WHERE key LIKE (SELECT 't9:%') LIMIT 1);
END $$;
SELECT * FROM test.try('t', $$key LIKE pattern_of('t1') OR key LIKE pattern_of('t2')$$);

SET app.tenant = 't1';
SELECT * FROM test.try('t', $$prefix(key) = current_setting('app.tenant')$$,
    $$key LIKE current_setting('app.tenant') || ':%'$$, $$key LIKE current_setting('app.tenant') || '%'$$,
    $$prefix(key) = (SELECT 't1')$$, $$key LIKE (SELECT 't1:%')$$,
    $$prefix(key) = ANY (ARRAY(SELECT 't1' UNION SELECT 't2'))$$);

-- The inner side of a nested loop, and a subquery that runs for each outer row.
CREATE TABLE wanted (tenant text);
INSERT INTO wanted VALUES ('t1'), ('t2'), (NULL);
ANALYZE wanted;
SET enable_hashjoin = off;
SET enable_mergejoin = off;
SET enable_seqscan = off;
SET jit = off;
SELECT condition, test.rows(q), test.reads(q, 't_'), test.fetched(q, 't_')
  FROM unnest(ARRAY['prefix(key) = tenant', $$split_part(key, ':', 1) = tenant$$, $$key LIKE tenant || ':%'$$,
                    $$key ^@ (tenant || ':')$$, $$key >= tenant || ':' AND key < tenant || ';'$$]) condition,
       format('SELECT * FROM wanted JOIN t ON %s', condition) q;
SELECT test.rows(q), test.reads(q, 't_') FROM unnest(ARRAY[
    $$SELECT * FROM wanted LEFT JOIN t ON prefix(key) = tenant$$,
    $$SELECT * FROM wanted WHERE EXISTS (SELECT FROM t WHERE key LIKE tenant || ':%')$$,
    $$SELECT * FROM wanted WHERE NOT EXISTS (SELECT FROM t WHERE prefix(key) = tenant)$$,
    $$SELECT (SELECT count(*) FROM t WHERE prefix(key) = tenant) FROM wanted$$,
    $$SELECT * FROM wanted JOIN t ON key LIKE tenant || '%'$$]) q;
RESET enable_hashjoin;
RESET enable_seqscan;

-- A parameter on one side of a join must not prune the other side, whose hash table
-- core would reuse when the parameter changes.
SET enable_nestloop = off;
SELECT tenant, (SELECT count(*) FROM t a JOIN spanned b ON prefix(a.key) = prefix(b.key) WHERE a.key LIKE tenant || ':%'),
               (SELECT count(*) FROM spanned a LEFT JOIN t b ON prefix(a.key) = prefix(b.key) WHERE a.key LIKE tenant || ':%')
  FROM wanted;
RESET enable_nestloop;
RESET enable_mergejoin;

-- An index bound that all partitions share is computed anew for each outer row.
SET enable_seqscan = off;
SELECT tenant, (SELECT count(*) FROM t WHERE key LIKE tenant || '%'),
               (SELECT max(key) FROM t WHERE prefix(key) = tenant), first
  FROM wanted LEFT JOIN LATERAL (SELECT key AS first FROM t
                                  WHERE key ^@ (tenant || '0') ORDER BY key LIMIT 1) s ON true;
RESET enable_seqscan;

-- Workers prune as the leader does.
SET parallel_setup_cost = 0;
SET parallel_tuple_cost = 0;
SET min_parallel_table_scan_size = 0;
SET enable_indexscan = off;
SET enable_bitmapscan = off;
SET parallel_leader_participation = off;
SELECT test.rows(q), test.reads(q), test.plan(q)::text ~ 'Gather' AS parallel FROM unnest(ARRAY[
    $$SELECT * FROM t WHERE key LIKE current_setting('app.tenant') || ':%'$$,
    $$SELECT * FROM t WHERE prefix(key) = (SELECT 't1')$$]) q;
RESET enable_indexscan;
SET enable_seqscan = off;
SET min_parallel_index_scan_size = 0;
SET cpu_operator_cost = 1;
SELECT test.rows(q), test.reads(q), test.plan(q)::text ~ 'Gather' AS parallel
  FROM concat($$SELECT * FROM t WHERE key LIKE (SELECT 't1') || ':%'$$) q;

CALL test.drop_schema('p');
