-- Tenants that a subquery lists, and conditions that let some users see every tenant.
CREATE SCHEMA po;
SET search_path = po, prefixroute;
CALL test.make('t', 'prefix', 8, $$SELECT format('t%s:%s', t, i) FROM generate_series(1, 400) t, generate_series(1, 5) i$$);
CREATE TABLE member (who text, tenant varchar(20));
INSERT INTO member VALUES ('ann', 't1'), ('ann', NULL), ('bob', 't2'), ('bob', 't3'), ('root', NULL);
ANALYZE member;
CREATE FUNCTION me() RETURNS text STABLE PARALLEL SAFE LANGUAGE plpgsql
    AS $$ BEGIN RETURN current_setting('app.who'); END $$;
CREATE FUNCTION mine() RETURNS SETOF text STABLE PARALLEL SAFE LANGUAGE plpgsql
    AS $$ BEGIN RETURN QUERY SELECT tenant::text FROM member WHERE who = me(); END $$;
CREATE ROLE regress_policies;
GRANT USAGE ON SCHEMA po TO regress_policies;
GRANT ALL ON t, member TO regress_policies;
ALTER TABLE t ENABLE ROW LEVEL SECURITY;
CREATE POLICY p ON t USING (true);

-- Rows and partitions read for each user, with the condition as a policy and in WHERE.
CREATE FUNCTION try(condition text, OUT policy text[], OUT plain text[]) LANGUAGE plpgsql AS $$
DECLARE
    who text;
BEGIN
    EXECUTE format('ALTER POLICY p ON t USING (%s)', condition);
    FOREACH who IN ARRAY '{ann,bob,root}'::text[] LOOP
        PERFORM set_config('app.who', who, true);
        SET LOCAL ROLE regress_policies;
        policy := policy || (test.rows('TABLE t') || '/' || test.reads('TABLE t', 't_'));
        RESET ROLE;
        plain := plain || (SELECT test.rows(q) || '/' || test.reads(q, 't_')
                             FROM concat('SELECT * FROM t WHERE ', condition) q);
    END LOOP;
END $$;
\pset format unaligned
SELECT r.*, c AS condition FROM unnest(ARRAY[
    $$prefix(key) IN (SELECT tenant FROM member WHERE who = me())$$,
    $$prefix(key) IN (SELECT DISTINCT tenant FROM member WHERE who = me())$$,
    $$prefix(key) IN (SELECT a.tenant FROM member a JOIN member b USING (who) WHERE b.who = (SELECT me()))$$,
    $$split_part(key, ':', 1) IN (SELECT mine())$$, $$prefix(key) IN (SELECT * FROM mine())$$,
    $$EXISTS (SELECT FROM member WHERE tenant = prefix(key) AND who = me())$$,
    $$prefix(key) = 't1' OR me() = 'root'$$, $$(SELECT me() = 'root') OR key LIKE 't1:%'$$,
    $$prefix(key) = 't1' OR nullif(me(), 'ann') = 'root'$$,
    $$prefix(key) = 't1' OR (me() = 'root' AND key LIKE '%:1')$$,
    $$prefix(key) IN (SELECT mine()) OR me() NOT IN ('ann', 'bob')$$,
    $$prefix(key) = 't1' OR me() IN (SELECT who FROM member WHERE who = 'root')$$,
    -- The second value fails for root, for whom it is not needed.
    $$me() = 'root' OR prefix(key) = (SELECT 't' || 1 / (4 - length(me())))$$,
    -- These fix no prefix.
    $$prefix(key) NOT IN (SELECT mine())$$, $$prefix(key) = 't1' OR random() < 0$$,
    $$prefix(key) IN (SELECT tenant FROM member WHERE who = me()) OR n = 1$$]) c, try(c) r;
\pset format aligned

-- A subquery that gives other rows each time runs only once.
SET app.who = 'root';
CREATE SEQUENCE turn;
SELECT DISTINCT prefix(key) FROM t WHERE prefix(key) IN (SELECT 't' || nextval('turn')) OR me() = '';
SELECT DISTINCT prefix(key) FROM t WHERE prefix(key) IN (SELECT 't' || nextval('turn') FROM member WHERE who = 'root');
SELECT c AS subquery, jsonb_path_exists(test.plan('SELECT * FROM t WHERE prefix(key) IN (' || c || ')', 'COSTS OFF'),
                                        '$.**."Subplan Name"') AS runs_twice
  FROM unnest(ARRAY['SELECT tenant FROM member', 'SELECT tenant FROM member LIMIT 1',
                    'SELECT DISTINCT ON (who) tenant FROM member', 'SELECT tenant FROM member TABLESAMPLE system (50)',
                    $$SELECT string_agg(tenant, '') FROM member GROUP BY who$$]) c;

-- A copy of the subquery raises no error for a row that the subquery's own conditions leave out.
CREATE TABLE link (ref text, kind int);
INSERT INTO link VALUES ('t1:1', 0), ('no prefix', 1);
ANALYZE link;
SELECT test.rows('SELECT * FROM t WHERE ' || c) FROM unnest(ARRAY[
    $$prefix(key) IN (SELECT prefix(ref) FROM link WHERE kind NOT IN (SELECT generate_series(1, 2)))$$,
    $$prefix(key) IN (SELECT prefix(ref) FROM link WHERE kind = 0)$$,
    $$n = 0 AND EXISTS (SELECT FROM link WHERE prefix(ref) = prefix(key) AND kind = n)$$,
    $$EXISTS (SELECT FROM member WHERE tenant = prefix(key) AND who = 'ann' AND length(who) > n)$$]) c;

-- The list changes from one rescan to the next, and min() is planned as a query of its own.
SELECT w, (SELECT count(*) FROM t WHERE prefix(key) IN (SELECT tenant FROM member WHERE who = w)),
       (SELECT count(*) FROM t WHERE prefix(key) = 't9' OR w = 'root'),
       (SELECT (SELECT min(key) || max(key) FROM t
                 WHERE prefix(key) IN (SELECT tenant FROM member WHERE who = w) OR w = ''))
  FROM unnest('{ann,bob,root,ann}'::text[]) w;

-- Workers get the list, writes are pruned too, and the list's own policy holds.
SET app.who = 'bob';
ALTER POLICY p ON t USING (prefix(key) IN (SELECT tenant FROM member WHERE who = me()));
SET ROLE regress_policies;
BEGIN;
SET LOCAL parallel_setup_cost = 0;
SET LOCAL parallel_tuple_cost = 0;
SET LOCAL min_parallel_table_scan_size = 0;
SET LOCAL parallel_leader_participation = off;
SELECT count(*) FROM t;
COMMIT;
SELECT test.reads('UPDATE t SET n = 1', 't_'), test.sqlstate($$INSERT INTO t VALUES ('t1:new')$$);
RESET ROLE;
ALTER POLICY p ON t USING (true);
ALTER TABLE member ENABLE ROW LEVEL SECURITY;
CREATE POLICY p ON member USING (who = me() AND tenant <> 't3');
SET ROLE regress_policies;
SELECT test.rows(q), test.reads(q, 't_') FROM concat('SELECT * FROM t WHERE prefix(key) IN (SELECT tenant FROM member)') q;
RESET ROLE;

-- A guard that was false when the plan was made leaves an index range, and may turn true.
CREATE TABLE nullable (key text COLLATE "C" UNIQUE, n int) PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('nullable', 2);
INSERT INTO nullable TABLE t UNION ALL VALUES (NULL, 0);
ANALYZE nullable;
SET enable_seqscan = off;
PREPARE guarded AS SELECT count(*) FROM nullable WHERE prefix(key) = 't1' OR me() = 'root';
SELECT test.fetched('EXECUTE guarded');
SET app.who = 'root';
EXECUTE guarded;
RESET enable_seqscan;

CALL test.drop_schema('po');
DROP ROLE regress_policies;
