-- One plan, bound to its partition when it runs.
CREATE SCHEMA bind;
SET search_path = bind;
SET plan_cache_mode = force_generic_plan;

-- The planner folds this call, so the sequence counts the plans made.
CREATE SEQUENCE plans;
GRANT ALL ON plans TO PUBLIC;
GRANT USAGE ON SCHEMA bind TO PUBLIC;
CREATE FUNCTION count_plan() RETURNS boolean LANGUAGE plpgsql VOLATILE
AS $$ BEGIN RETURN nextval('bind.plans') > 0; END $$;
CREATE FUNCTION planned() RETURNS boolean LANGUAGE plpgsql IMMUTABLE
AS $$ BEGIN RETURN bind.count_plan(); END $$;

CREATE FUNCTION locked_leaves() RETURNS bigint LANGUAGE sql
RETURN (SELECT count(DISTINCT relation) FROM pg_locks JOIN pg_class c ON c.oid = relation
         WHERE pid = pg_backend_pid() AND relispartition AND relkind = 'r');

-- Runs a statement and rolls it back, which also releases its locks.
CREATE FUNCTION attempt(statement text, OUT answer text[], OUT locked bigint) LANGUAGE plpgsql AS $$
BEGIN
    answer := test.answer(statement);
    locked := bind.locked_leaves();
    RAISE SQLSTATE 'UNDO0';
EXCEPTION WHEN SQLSTATE 'UNDO0' THEN
END $$;

-- Prepares a statement once, and runs it with each list of arguments.  Fails if an answer
-- differs from core's.  "afresh" says that the run needed a plan of its own.
CREATE FUNCTION run(statement text, VARIADIC argument_lists text[])
RETURNS TABLE (arguments text, rows integer, locked bigint, afresh boolean) LANGUAGE plpgsql AS $$
DECLARE
    expected text[];
    got record;
    before bigint;
BEGIN
    EXECUTE 'PREPARE bound AS ' || regexp_replace(statement, 'WHERE ', 'WHERE planned() AND ');
    SET LOCAL prefixroute.enable_planner = off;
    expected := ARRAY(SELECT (attempt(format('EXECUTE bound(%s)', a))).answer::text
                        FROM unnest(argument_lists) a);
    SET LOCAL prefixroute.enable_planner = on;
    DISCARD PLANS;
    PERFORM attempt(format('EXECUTE bound(%s)', argument_lists[1]));
    FOR i IN 1 .. cardinality(argument_lists) LOOP
        before := nextval('plans');
        got := attempt(format('EXECUTE bound(%s)', argument_lists[i]));
        ASSERT got.answer::text = expected[i], argument_lists[i];
        RETURN QUERY VALUES (argument_lists[i], cardinality(got.answer), got.locked,
                             nextval('plans') > before + 1);
    END LOOP;
    DEALLOCATE bound;
END $$;

CREATE FUNCTION leaf(key text, tbl text DEFAULT 'orders') RETURNS text LANGUAGE sql
RETURN (SELECT l.partition::text FROM prefixroute.locate(tbl::regclass, key) l);

SELECT prefixroute.create_rule('shop');
CALL test.make('orders', 'shop', 8, 'SELECT key FROM test.keys');
CREATE TABLE lines (key text COLLATE "C" PRIMARY KEY, order_key text COLLATE "C" NOT NULL)
    PARTITION BY HASH (key shop_ops);
SELECT prefixroute.create_partitions('lines', colocate_with => 'orders');
INSERT INTO lines SELECT key || ':' || j, key FROM orders, generate_series(1, 2) j;
SELECT prefixroute.add_foreign_key('lines', 'order_key', 'orders', on_delete => 'cascade');
CREATE INDEX ON lines (order_key);
ANALYZE lines;
SELECT count(DISTINCT leaf(t || ':')) AS leaves FROM unnest('{t1, t2, t4}'::text[]) t;

-- Every form that prunes.  A value that selects several leaves gets a plan of its own.
SELECT * FROM run('SELECT * FROM orders WHERE key = $1',
                  $$'t1:o:1'$$, $$'t2:o:1'$$, $$'t4:o:9'$$, $$'no delimiter'$$, 'NULL');
SELECT * FROM run('SELECT * FROM orders WHERE shop(key) = $1', $$'t1'$$, $$'t2'$$, $$''$$);
SELECT * FROM run($$SELECT * FROM orders WHERE split_part(key, ':', 1) = lower($1)$$,
                  $$'T1'$$, $$'T2'$$);
SELECT * FROM run('SELECT * FROM orders WHERE key LIKE $1',
                  $$'t1:%'$$, $$'t2:o:_'$$, $$'t4:o:1'$$, $$'t1%'$$, $$'%:5'$$, $$'t4:%'$$);
SELECT * FROM run($$SELECT * FROM orders WHERE key LIKE $1 || ':%'$$, $$'t1'$$, $$'t2'$$, $$'t_'$$);
SELECT * FROM run('SELECT * FROM orders WHERE key ^@ $1', $$'t1:'$$, $$'t2:o'$$, $$'t'$$);
SELECT * FROM run('SELECT * FROM orders WHERE key ~ $1', $$'^t1:'$$, $$'^t2:o:[12]'$$, $$'t4:'$$);
SELECT * FROM run('SELECT * FROM orders WHERE key >= $1 AND key < $2',
                  $$'t1:', 't1;'$$, $$'t2:o:2', 't2:o:4'$$, $$'t1:', 't2:'$$, $$'t1:', NULL$$);
SELECT * FROM run('SELECT * FROM orders WHERE key = ANY ($1)',
                  $$'{t1:o:1, t1:o:2}'$$, $$'{t2:o:1, NULL}'$$, $$'{t1:o:1, t2:o:1}'$$, $$'{}'$$);
SELECT * FROM run('SELECT * FROM orders WHERE (key = $1 OR key LIKE $2)',
                  $$'t1:o:1', 't1:%'$$, $$NULL, 't2:%'$$, $$'t1:o:1', 't2:%'$$);

-- The index ranges for a constant must not depend on which leaf is the model.
SET enable_seqscan = off;
SELECT * FROM run($$SELECT * FROM orders WHERE shop(key) = $1
                       AND (key LIKE 't1:%' OR key LIKE 't2:%' OR key LIKE 't4:%')$$,
                  $$'t1'$$, $$'t2'$$, $$'t4'$$, $$'t5'$$);

-- Nor may core prune the model away by a constant that only it can see.
SELECT * FROM run($$SELECT o.* FROM orders o JOIN test.keys k ON o.key = lower(k.key) COLLATE "C"
                     WHERE shop(o.key) = $1 AND lower(k.key) COLLATE "C" = 't2:o:1'$$,
                  $$'t1'$$, $$'t2'$$);

-- Index scans of each kind, under nodes of each kind.
SELECT * FROM run('SELECT min(key), max(key) FROM orders WHERE shop(key) = $1', $$'t1'$$, $$'t2'$$);
SELECT * FROM run($$SELECT DISTINCT n, rank() OVER (ORDER BY key) FROM orders WHERE key ^@ $1$$,
                  $$'t1:'$$, $$'t2:'$$);
SELECT * FROM run($$SELECT key FROM orders WHERE key = $1
                    UNION SELECT key FROM orders WHERE key = $2
                    UNION ALL SELECT key FROM orders WHERE key = 't4:o:1'$$,
                  $$'t1:o:1', 't2:o:1'$$, $$'t2:o:2', 't2:o:3'$$);
SELECT * FROM run($$WITH c AS MATERIALIZED (SELECT o FROM orders o WHERE key ^@ $1)
                    SELECT (SELECT count(*) FROM lines WHERE key ^@ $2), to_jsonb(o) FROM c$$,
                  $$'t1:', 't2:'$$, $$'t4:', 't1:o:1'$$);
RESET enable_seqscan;

-- Subqueries whose plans look like that of "(SELECT expression)", and one that is proved empty.
SELECT * FROM run('SELECT * FROM orders WHERE key = (SELECT max(key) FROM orders WHERE key ^@ $1)',
                  $$'t1:'$$, $$'t2:'$$);
SELECT * FROM run($$SELECT * FROM orders WHERE key = (
                        SELECT k FROM (SELECT) a LEFT JOIN (SELECT coalesce($1, '') k) b ON true)$$,
                  $$'t1:o:1'$$, $$'t2:o:1'$$);
SELECT arguments, rows
  FROM run($$SELECT key FROM lines WHERE key LIKE $1 AND order_key IS NULL UNION SELECT 'x'$$,
           $$'t1:%'$$, $$'t%'$$);

-- Joins within a tenant; and with a table that is not bound, which must be read whole.
SET enable_partitionwise_join = on;
SET enable_partitionwise_aggregate = on;
SELECT * FROM run('SELECT l.key FROM orders o JOIN lines l ON l.order_key = o.key WHERE o.key = $1',
                  $$'t1:o:1'$$, $$'t2:o:1'$$, $$'t4:o:1'$$);
SELECT * FROM run($$SELECT o.key, count(l.key) FROM orders o LEFT JOIN lines l
                        ON l.order_key = o.key WHERE o.key LIKE $1 GROUP BY 1$$,
                  $$'t1:%'$$, $$'t2:%'$$, $$'t%'$$);
SELECT * FROM run($$SELECT * FROM orders a LEFT JOIN (SELECT * FROM orders WHERE key ^@ $1) b
                     USING (key) ORDER BY b.key LIMIT 5$$, $$'t1:'$$, $$'t2:'$$, $$'t4:'$$);
RESET enable_partitionwise_join;
RESET enable_partitionwise_aggregate;

-- Writes and row locks, and a row that changes partition.
SELECT * FROM run('SELECT * FROM orders WHERE key = $1 FOR UPDATE', $$'t1:o:1'$$, $$'t2:o:1'$$);
SELECT * FROM run('UPDATE orders SET n = 1 WHERE key = $1 RETURNING tableoid, *',
                  $$'t1:o:1'$$, $$'t2:o:1'$$);
SELECT * FROM run($$UPDATE lines SET key = $2 || ':new', order_key = $2 WHERE key = $1
                    RETURNING tableoid, *$$,
                  $$'t1:o:1:1', 't1:o:2'$$, $$'t2:o:1:1', 't2:o:2'$$, $$'t2:o:1:1', 't4:o:1'$$);
SELECT * FROM run($$WITH gone AS (DELETE FROM lines WHERE key LIKE $1 RETURNING key) TABLE gone$$,
                  $$'t1:%'$$, $$'t2:%'$$, $$'t_:%'$$);

-- A trigger can change a key that the statement does not assign.  The row must move then too.
BEGIN;
CREATE TABLE renamed (gone int, key text PRIMARY KEY, owner text)
    PARTITION BY HASH (key prefixroute.prefix_ops);
ALTER TABLE renamed DROP gone;
SELECT prefixroute.create_partitions('renamed', 4);
INSERT INTO renamed SELECT format('t%s:%s', i, i) FROM generate_series(1, 12) i;
CREATE FUNCTION rename() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN NEW.key := regexp_replace(NEW.key, '^[^:]*', NEW.owner); RETURN NEW; END $$;
CREATE TRIGGER rename BEFORE UPDATE ON renamed FOR EACH ROW EXECUTE FUNCTION rename();
SET LOCAL plan_cache_mode = force_generic_plan;
DO $$ BEGIN
    FOR i IN 1..12 LOOP
        UPDATE renamed SET owner = 'new' WHERE key = 't' || i || ':' || i;
    END LOOP;
END $$;
SELECT count(*), count(DISTINCT tableoid) AS partitions FROM renamed WHERE key || '' LIKE 'new:%';
ROLLBACK;

-- Core's own statements for a foreign key, once they are planned.
DELETE FROM orders WHERE key = 't9:o:1';
INSERT INTO lines VALUES ('t9:o:2:3', 't9:o:2');
BEGIN;
DELETE FROM orders WHERE key = 't2:o:1';
SELECT locked_leaves(), (SELECT count(*) FROM lines WHERE key ^@ 't2:');
ROLLBACK;
BEGIN;
INSERT INTO lines VALUES ('t4:o:1:3', 't4:o:1');
SELECT locked_leaves();
SELECT test.sqlstate($$INSERT INTO lines VALUES ('t2:o:9:1', 't2:o:9')$$);
ROLLBACK;

-- PL/pgSQL, SQL functions, and a cursor that scrolls over a plan made afresh.
CREATE FUNCTION in_plpgsql(tenant text) RETURNS bigint LANGUAGE plpgsql
AS $$ BEGIN RETURN (SELECT count(*) FROM orders WHERE key LIKE tenant || ':%'); END $$;
CREATE FUNCTION in_sql(tenant text) RETURNS bigint LANGUAGE sql
AS $$ SELECT count(*) FROM orders WHERE key LIKE tenant || ':%' $$;
SELECT t, in_plpgsql(t), in_sql(t) FROM unnest('{t1, t2, t_, t4}'::text[]) t;
SELECT * FROM attempt($$SELECT in_plpgsql('t2'), in_sql('t2')$$);
CREATE FUNCTION last_two(pattern text, OUT a text, OUT b text) LANGUAGE plpgsql AS $$
DECLARE
    c SCROLL CURSOR FOR SELECT key FROM orders WHERE key LIKE pattern ORDER BY key;
BEGIN
    OPEN c;
    FETCH LAST FROM c INTO a;
    FETCH PRIOR FROM c INTO b;
    CLOSE c;
END $$;
SELECT p, l.* FROM unnest('{t1:%, t2:%, t3%}'::text[]) p, last_two(p) l;

-- WHERE CURRENT OF looks for each leaf in the cursor's plan.
BEGIN;
SET LOCAL app.key = 't2:o:1:1';
DECLARE by_subselect CURSOR FOR SELECT key FROM lines WHERE key = (SELECT current_setting('app.key'));
FETCH by_subselect;
DELETE FROM lines WHERE CURRENT OF by_subselect RETURNING key;
CREATE FUNCTION delete_current(k text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    c CURSOR FOR SELECT FROM lines WHERE key = k FOR UPDATE;
BEGIN
    FOR line IN c LOOP
        DELETE FROM lines WHERE CURRENT OF c;
    END LOOP;
END $$;
SELECT test.sqlstate($$SELECT delete_current('t4:o:1:1')$$) IS NULL AS works \gset
SET LOCAL prefixroute.enable_binding = off;
SELECT test.sqlstate($$SELECT delete_current('t4:o:1:2')$$) IS NULL = :'works' AS as_in_core;
ROLLBACK;

-- EXPLAIN names the leaf and the index that are read, and so do parallel workers.
PREPARE by_key AS SELECT tableoid::regclass::text FROM orders WHERE key = $1;
SET enable_seqscan = off;
SELECT k, s->>'Relation Name' = leaf(k) AS leaf, s->>'Index Name' = leaf(k) || '_pkey' AS index
  FROM unnest('{t1:o:1, t2:o:1, t4:o:1}'::text[]) k,
       test.scans(test.plan(format('EXECUTE by_key(%L)', k), 'VERBOSE')) s;
RESET enable_seqscan;
BEGIN;
SELECT set_config(name, 'on', true) FROM pg_settings
 WHERE name IN ('force_parallel_mode', 'debug_parallel_query');
SET LOCAL enable_seqscan = off;
PREPARE in_parallel AS SELECT min(key || '') FROM orders WHERE shop(key) = $1;
SELECT test.plan($$EXECUTE in_parallel('t1')$$)::text ~ '"Gather"' AS is_parallel;
EXECUTE in_parallel('t1');
EXECUTE in_parallel('t2');
COMMIT;

-- From version 16 this gets a Parallel Append, which must not prune by the model's bound.
BEGIN;
SET LOCAL parallel_setup_cost = 0;
SET LOCAL parallel_tuple_cost = 0;
DO $$ BEGIN EXECUTE (SELECT string_agg(format('ALTER TABLE %s SET (parallel_workers = 0)', relid), ';')
                       FROM pg_partition_tree('orders') WHERE isleaf); END $$;
CREATE FUNCTION costly(text) RETURNS text LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 1000000
AS 'BEGIN RETURN $1; END';
PREPARE appended AS SELECT max(costly(key)) FROM orders
                     WHERE key IN ($1 || ':o:1', $1 || ':o:2', $1 || ':o:3', $1 || ':o:4');
EXECUTE appended('t1');
EXECUTE appended('t2');
EXECUTE appended('t4');
ROLLBACK;

-- Row security, unprepared and prepared, with the setting read directly or by an InitPlan.
CREATE ROLE regress_bind_web;
GRANT SELECT, UPDATE ON orders, lines TO regress_bind_web;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
ALTER TABLE lines ENABLE ROW LEVEL SECURITY;
CREATE POLICY tenant ON orders USING (shop(key) = current_setting('app.tenant'));
CREATE POLICY tenant ON lines USING (shop(key) = (SELECT current_setting('app.tenant')));
SET ROLE regress_bind_web;
PREPARE mine AS SELECT min(o.key), count(*) FROM orders o JOIN lines l ON l.order_key = o.key;
SELECT t, a.*, b.*
  FROM unnest('{t1, t2, t4, nobody}'::text[]) t, set_config('app.tenant', t, true) s,
       attempt('EXECUTE mine' || left(s, 0)) a, attempt('SELECT max(key) FROM lines' || left(s, 0)) b;

-- The InitPlan runs after this statement has changed the setting.
SET app.tenant = 't1';
WITH changed AS MATERIALIZED (SELECT set_config('app.tenant', 't2', true) AS tenant)
SELECT (SELECT min(key) FROM lines WHERE changed.tenant IS NOT NULL) FROM changed;
SELECT CASE WHEN (SELECT set_config('app.tenant', 't4', true)) <> ''
            THEN (SELECT max(key) FROM lines) END;
RESET ROLE;
CREATE FUNCTION enter() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN PERFORM set_config('app.tenant', 't2', true); RETURN NULL; END $$;
CREATE TRIGGER enter BEFORE UPDATE ON lines EXECUTE FUNCTION enter();
SET ROLE regress_bind_web;
WITH u AS (UPDATE lines SET order_key = order_key RETURNING key) SELECT min(key) FROM u;
RESET ROLE;
DROP TRIGGER enter ON lines;

-- Where no one can foresee the change, the whole statement goes by the value at its start.
CREATE FUNCTION sneak() RETURNS boolean LANGUAGE plpgsql STABLE
AS $$ BEGIN RETURN set_config('app.tenant', 't2', true) <> ''; END $$;
SET ROLE regress_bind_web;
SELECT min(key) FROM lines WHERE sneak();
RESET ROLE;

-- A policy that lets an administrator through.  NULL keys are in the first partition.
CALL test.make('guarded', 'shop', 8, 'SELECT key FROM test.keys');
ALTER TABLE guarded DROP CONSTRAINT guarded_pkey, ALTER key DROP NOT NULL;
INSERT INTO guarded (key) VALUES (NULL);
GRANT SELECT ON guarded TO regress_bind_web;
ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
CREATE POLICY tenant ON guarded
USING (shop(key) = current_setting('app.tenant') OR current_setting('app.tenant') = 'admin');
SET ROLE regress_bind_web;
PREPARE every_key AS SELECT count(*) FROM guarded;
PREPARE null_key AS SELECT count(*) FROM guarded WHERE key IS NULL;
SELECT t, a.*, b.answer AS null_keys
  FROM unnest('{admin, t1, admin, t2}'::text[]) t, set_config('app.tenant', t, true) s,
       attempt('EXECUTE every_key' || left(s, 0)) a, attempt('EXECUTE null_key' || left(s, 0)) b;
RESET ROLE;
DROP TABLE guarded;

-- A session's first query has no copy to plan afresh with.  It is bound if that cannot fail.
\c
SET search_path = bind;
SET ROLE regress_bind_web;
SET app.tenant = 't2';
BEGIN;
SELECT min(key) FROM orders;
SELECT locked_leaves();
COMMIT;
\c
SET search_path = bind;
SET plan_cache_mode = force_generic_plan;
PREPARE first AS SELECT count(*) FROM orders WHERE key LIKE $1;
SELECT * FROM attempt($$EXECUTE first('t1%')$$);
SELECT * FROM attempt($$EXECUTE first('t1:%')$$);

-- The setting applies to what is already prepared.
SET prefixroute.enable_binding = off;
SELECT * FROM attempt($$EXECUTE first('t1:%')$$);
RESET prefixroute.enable_binding;

-- A span: only the whole key selects one leaf.
SELECT count(*) > 0 AS moved FROM prefixroute.set_span('shop', 't7', 3);
SELECT * FROM run('SELECT * FROM orders WHERE shop(key) = $1', $$'t1'$$, $$'t7'$$);
SELECT * FROM run('SELECT * FROM orders WHERE key = $1', $$'t7:o:1'$$, $$'t7:o:2'$$, $$'t7:o:3'$$);
DROP TABLE lines, orders;
SELECT prefixroute.create_rule('odd');

-- Leaves that differ.  The model is t0's, which is the largest.
CREATE TABLE odd (key text COLLATE "C" NOT NULL, a text, b text) PARTITION BY HASH (key odd_ops);
SELECT prefixroute.create_partitions('odd', 9);
DO $$ BEGIN PERFORM FROM generate_series(0, 8) i, prefixroute.pin('odd', 't' || i, i); END $$;
CREATE INDEX ON odd (key);
SELECT leaf('t0:', 'odd') AS t0, leaf('t1:', 'odd') AS t1, leaf('t2:', 'odd') AS t2,
       leaf('t3:', 'odd') AS t3, leaf('t4:', 'odd') AS t4, leaf('t5:', 'odd') AS t5,
       leaf('t6:', 'odd') AS t6 \gset
DROP TABLE :t1, :t5, :t6;
CREATE TABLE swapped (key text COLLATE "C" NOT NULL, b text, a text);
ALTER TABLE odd ATTACH PARTITION swapped FOR VALUES WITH (MODULUS 9, REMAINDER 1);
INSERT INTO odd SELECT format('t%s:%s', t, i), 'a', CASE WHEN t > 0 THEN 'b' END
  FROM unnest('{0, 1, 2, 3, 4, 7, 8}'::int[]) t, generate_series(1, CASE t WHEN 0 THEN 999 ELSE 3 END) i;
ANALYZE odd;
SELECT * FROM run($$SELECT a, b FROM odd WHERE key = $1 || ':1'$$,
                  $$'t0'$$, $$'t1'$$, $$'t2'$$, $$'t5'$$);

-- An index of the model's own matters only to a plan that scans it; one of another leaf's may.
CREATE INDEX own_0 ON :t0 (key) WHERE b IS NOT NULL;
CREATE INDEX own_2 ON :t2 (key) WHERE b IS NOT NULL;
CREATE INDEX own_3 ON :t3 (key) WHERE b IS NULL;
SELECT * FROM run($$SELECT a FROM odd WHERE key = $1 || ':1'$$, $$'t2'$$, $$'t3'$$, $$'t4'$$);
SELECT * FROM run($$SELECT a FROM odd WHERE key = $1 || ':1' AND b IS NOT NULL$$,
                  $$'t2'$$, $$'t3'$$, $$'t4'$$);
DROP INDEX own_0, own_2, own_3;

-- The model's own CHECK and NOT NULL hold nowhere else.
ALTER TABLE :t0 ADD CONSTRAINT own CHECK (b IS NULL);
SELECT * FROM run($$SELECT a FROM odd WHERE odd(key) = $1 AND b = 'b'$$, $$'t0'$$, $$'t2'$$);
SELECT * FROM run($$SELECT * FROM (SELECT a FROM odd WHERE odd(key) = $1 AND b = 'b' LIMIT 9) s$$,
                  $$'t0'$$, $$'t2'$$);
ALTER TABLE :t0 DROP CONSTRAINT own, ALTER a SET NOT NULL;
UPDATE odd SET a = NULL WHERE key = 't2:1';
SELECT * FROM run($$SELECT a FROM odd WHERE odd(key) = $1 AND a IS NULL$$, $$'t0'$$, $$'t2'$$);
ALTER TABLE :t0 ALTER a DROP NOT NULL;

-- A whole row has room for its leaf's dropped columns.
CREATE TABLE whole (key text, b text) PARTITION BY HASH (key odd_ops);
CREATE TABLE whole_0 (key text, gone integer, b text);
CREATE TABLE whole_1 (key text, gone text, b text);
INSERT INTO whole_0 VALUES ('t0:1', 1, 'b');
INSERT INTO whole_1 VALUES ('t1:1', 'a dropped value', 'b');
ALTER TABLE whole_0 DROP gone;
ALTER TABLE whole_1 DROP gone;
ALTER TABLE whole ATTACH PARTITION whole_0 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
ALTER TABLE whole ATTACH PARTITION whole_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
SELECT * FROM run('SELECT to_json(w)::text FROM whole w WHERE key = $1', $$'t0:1'$$, $$'t1:1'$$);

-- With such leaves a session's first query is planned for them all.
\c
SET search_path = bind;
SET plan_cache_mode = force_generic_plan;
PREPARE first AS SELECT a, b FROM odd WHERE key = $1;
SELECT * FROM attempt($$EXECUTE first('t1:1')$$);

-- A leaf that has grown far past the model, and one that would be read whole.
PREPARE sized AS SELECT count(*) FROM odd WHERE planned() AND key = $1;
EXECUTE sized('t0:1');
INSERT INTO odd SELECT 't7:more:' || i, repeat('a', 200) FROM generate_series(1, 3000) i;
ANALYZE :t2;
SELECT leaf('t7:', 'odd') AS t7, nextval('plans') AS before \gset
ANALYZE :t7;
EXECUTE sized('t2:1');
EXECUTE sized('t7:1');
SELECT nextval('plans') - :before - 1 AS plans_made;
INSERT INTO odd SELECT 't8:more:' || i, repeat('a', 200) FROM generate_series(1, 2000) i;
ANALYZE odd;
SET enable_indexscan = off;
SET enable_bitmapscan = off;
SELECT * FROM run('SELECT count(*) FROM odd WHERE odd(key) = $1', $$'t7'$$, $$'t8'$$, $$'t2'$$);
RESET enable_indexscan;
RESET enable_bitmapscan;

-- A partition that is attached later, and is itself partitioned.
EXECUTE first('t5:1');
CREATE TABLE nested PARTITION OF odd FOR VALUES WITH (MODULUS 9, REMAINDER 5) PARTITION BY LIST (a);
CREATE TABLE nested_rest PARTITION OF nested DEFAULT;
INSERT INTO odd VALUES ('t5:1', 'a', 'b');
EXECUTE first('t5:1');
SET app.tenant = 't2';
PREPARE current AS SELECT count(*) FROM odd WHERE odd(key) = current_setting('app.tenant');
SELECT * FROM attempt('EXECUTE current');
SET app.tenant = 't5';
SELECT answer FROM attempt('EXECUTE current');

CALL test.drop_schema('bind');
DROP ROLE regress_bind_web;
