-- Which conditions read one partition.  test.try() also compares the rows with core's own.
CREATE SCHEMA p;
SET search_path = p, prefixroute;
CALL test.make('t', 'prefix', 16, $$SELECT key FROM test.keys UNION ALL VALUES ('a_b:1'), ('a%b:1'), ('axb:1'), ('T1:1'), (':1')$$);

SELECT * FROM test.try('t', $$key = 't1:o:1'$$, $$key LIKE 't1:%'$$, $$key::text LIKE 't1:o:_'$$,
    $$key LIKE 't1' || ':%'$$, $$key LIKE concat('t1', ':', NULL, '%')$$, $$key LIKE concat('t', 1, ':%')$$,
    $$key LIKE 'a\_b:%'$$, $$key LIKE 'a!%b:%' ESCAPE '!'$$, $$key LIKE 't1:%' ESCAPE ''$$,
    $$key LIKE 't1::%' ESCAPE ':'$$, $$key LIKE ':%'$$, $$key LIKE 't1:o:1'$$,
    $$key ^@ 't1:'$$, $$starts_with(key, 't1:o')$$, $$key ~ '^t1:'$$, $$key ~ '^t1:o:[12]$'$$,
    $$key SIMILAR TO 't1:%'$$, $$left(key, 3) = 't1:'$$, $$'t1:o' = substr(key, 1, 4)$$,
    $$key >= 't1:' AND key < 't1;'$$, $$key BETWEEN 't1:o:2' AND 't1:o:4'$$,
    $$'t1:' < key AND 't1:z' > key$$, $$key ~>=~ 't1:' AND key ~<~ 't1;'$$,
    $$prefix(key) = 't1'$$, $$'t1' = loose_prefix(key)$$, $$split_part(key, ':', 1) = 't1'$$,
    $$prefix(key) = 't1'::name$$, $$(key LIKE 't1:%') IS TRUE$$, $$key LIKE 't1:%' COLLATE "POSIX"$$,
    $$prefix(key) IN ('t1', 't2', NULL)$$, $$key LIKE ANY ('{t1:%,t2:%}')$$, $$key ^@ ANY ('{t1:,t2:}')$$,
    $$key LIKE 't1:%' OR key = 't2:o:1' OR prefix(key) = 't3'$$,
    $$(key LIKE 't1:%' AND n = 0) OR (key >= 't2:' AND key < 't2;')$$,
    $$key LIKE 't1:%' AND prefix(key) = 't2'$$, $$prefix(key) = ANY ('{}')$$);

-- These can cross prefixes.
SELECT * FROM test.try('t', $$key LIKE 't1%'$$, $$key LIKE 'a_b:%'$$, $$key LIKE '%:o:1'$$,
    $$key ILIKE 't1:%'$$, $$key NOT LIKE 't1:%'$$, $$key ^@ 't1'$$, $$key ~ 't1:'$$, $$key ~* '^t1:'$$,
    $$key ~ '^t1:?'$$, $$key ~ '^t1:|t2:'$$, $$key ~ '(?i)^t1:'$$, $$left(key, 2) = 't1'$$,
    $$substr(key, 2, 2) = '1:'$$, $$key >= 't1:' AND key <= 't1;'$$, $$key >= 't1:' AND key < 't1;x'$$,
    $$key >= 't1:' AND key < 't2:'$$, $$key >= 't9:'$$, $$split_part(key, ':', 2) = 'o'$$,
    $$split_part(key, 'o', 1) = 't1:'$$, $$slash_prefix(key) = 't1:o:1'$$, $$prefix(key) <> 't1'$$,
    $$key LIKE ALL ('{}')$$, $$key LIKE ANY ('{t1:%,t2%}')$$, $$key LIKE 't1:%' OR n = 1$$,
    $$(key LIKE 't1:%') IS NOT TRUE$$, $$'t1:o:1' LIKE key$$, $$prefix(key) = 't' || (1 + 0 * random())::int$$);

-- Each kind of rule.
SELECT create_rule('second', segments => '{2}'), create_rule('loose_second', segments => '{2}', missing => 'whole_key'),
       create_rule('pair', delimiter => '::', segments => '{1,2}'), create_rule('apart', segments => '{1,3}'),
       create_rule('three', take => 'chars', chars => 3), create_rule('tail', take => 'suffix', delimiter => '@'),
       create_rule('spread', span => 3) \g /dev/null
CALL test.make('loose', 'loose_prefix', 16, 'SELECT key FROM test.keys UNION SELECT tenant FROM test.keys');
SELECT * FROM test.try('loose', $$loose_prefix(key) = 't1'$$, $$key = 't1' OR key LIKE 't1:%'$$, $$key LIKE 't1%'$$);
CALL test.make('by_second', 'second', 16, $$SELECT 'u:' || key FROM test.keys UNION SELECT 'u:t1' UNION SELECT 'u::1'$$);
SELECT * FROM test.try('by_second', $$key LIKE 'u:t1:%'$$, $$split_part(key, ':', 2) = 't1'$$,
    $$split_part(key, ':', 2) = ''$$, $$key LIKE 'u:t1%'$$, $$key LIKE '%:t1:%'$$, $$key LIKE '_:t1:%'$$);
CALL test.make('by_loose_second', 'loose_second', 16, $$SELECT key FROM by_second UNION SELECT tenant FROM test.keys$$);
SELECT * FROM test.try('by_loose_second', $$split_part(key, ':', 2) = 't1'$$, $$loose_second(key) = 't1'$$,
    $$split_part(key, ':', 2) = ''$$);
CALL test.make('by_pair', 'pair', 16, $$SELECT 'eu::' || replace(key, ':', '::') FROM test.keys$$);
SELECT * FROM test.try('by_pair', $$key LIKE 'eu::t1::%'$$, $$pair(key) = 'eu::t1'$$, $$key LIKE 'eu::t1:%'$$,
    $$split_part(key, '::', 1) = 'eu'$$);
CALL test.make('by_apart', 'apart', 16, $$SELECT 'eu:x:' || key FROM test.keys$$);
SELECT * FROM test.try('by_apart', $$key LIKE 'eu:x:t1:%'$$, $$apart(key) = 'eu:t1'$$, $$key LIKE 'eu:x:%'$$);
CALL test.make('by_three', 'three', 16, $$SELECT key FROM test.keys UNION VALUES ('東京都1'), ('東京郊2')$$);
SELECT * FROM test.try('by_three', $$key LIKE 't12%'$$, $$left(key, 3) = '東京都'$$, $$key LIKE '東京%'$$,
    $$key BETWEEN '東京郊' AND '東京都9'$$);
CALL test.make('by_tail', 'tail', 16, $$SELECT i || '@' || tenant FROM test.keys UNION SELECT 'x@y@t1'$$);
SELECT * FROM test.try('by_tail', $$tail(key) = 't1'$$, $$key LIKE '1@t1'$$, $$key LIKE '1@t1%'$$, $$key LIKE '%@t1'$$,
    $$split_part(key, '@', 2) = 'y'$$);
CALL test.make('by_tag', 'hashtag', 16, $$SELECT 'c:{' || tenant || '}' || i FROM test.keys UNION SELECT '{x}{t1}' UNION SELECT 'c:{}1'$$);
SELECT * FROM test.try('by_tag', $$key LIKE 'c:{t1}%'$$, $$hashtag(key) = 't1'$$, $$key LIKE '%{t1}%'$$, $$key LIKE 'c:{}%'$$);
CALL test.make('spanned', 'spread', 16, 'SELECT key FROM test.keys');
SELECT * FROM test.try('spanned', $$key = 't1:o:1'$$, $$key LIKE 't1:o:1'$$, $$key LIKE 't1:%'$$, $$prefix(key) = 't1'$$);

-- Writes prune too.
BEGIN;
SELECT test.reads($$UPDATE t SET n = 1 WHERE key LIKE 't1:%'$$) AS update,
       test.reads($$DELETE FROM t WHERE prefix(key) = 't2'$$) AS delete;
SELECT $$MERGE INTO t USING (VALUES (1), (9)) v (i) ON t.key LIKE 't3:%' AND right(t.key, 1) = i::text
         WHEN MATCHED THEN UPDATE SET n = 1 WHEN NOT MATCHED THEN INSERT VALUES ('t3:o:' || i, 1)$$ AS merge \gset
SELECT count(*) AS merge FROM test.scans(test.plan(:'merge', 'VERBOSE'));
:merge;
SELECT prefix(key), count(*), sum(n) FROM t WHERE key ~ '^t[123]:' GROUP BY 1 ORDER BY 1;
ROLLBACK;

-- Hints leave no trace in the plan or its estimates, and SQL cannot call their parts.
SET enable_indexscan = off;
SET enable_bitmapscan = off;
SELECT test.plan($$SELECT * FROM t WHERE key LIKE 't1:o%'$$, 'VERBOSE') - 'Alias' - 'Output' - 'Filter'
       = test.plan(format($$SELECT * FROM %s t WHERE key LIKE 't1:o%%'$$, partition_of('t', 't1:')), 'VERBOSE')
         - 'Alias' - 'Output' - 'Filter' AS same_as_the_leaf,
       test.plan($$SELECT * FROM t WHERE key LIKE 't1:o%'$$, 'COSTS OFF')->>'Filter' AS filter;
RESET enable_indexscan;
RESET enable_bitmapscan;
SELECT test.sqlstate($$SELECT * FROM t WHERE key ?#? 1$$),
       test.sqlstate($$SELECT (SELECT _hint_holds(t.key, 1)) FROM t$$);

SET prefixroute.enable_planner = off;
SELECT test.reads($$SELECT * FROM t WHERE key LIKE 't1:%'$$) AS prefix, test.reads($$SELECT * FROM t WHERE key = 't1:1'$$) AS key;

-- A session's first query prunes, even for a role with no rights on our schema.
CREATE ROLE regress_prefixroute_reader;
GRANT USAGE ON SCHEMA p TO regress_prefixroute_reader;
GRANT SELECT ON t TO regress_prefixroute_reader;
REVOKE USAGE ON SCHEMA prefixroute FROM PUBLIC;
\c
SET ROLE regress_prefixroute_reader;
SELECT test.reads($$SELECT * FROM p.t WHERE key LIKE 't1:%'$$);
RESET ROLE;

-- Without the right to call a hint's function, even a cached plan still answers.
SET plan_cache_mode = force_generic_plan;
PREPARE tenant AS SELECT count(*) FROM p.t WHERE key LIKE $1;
SET ROLE regress_prefixroute_reader;
SELECT test.reads($$EXECUTE tenant('t1:%')$$);
RESET ROLE;
BEGIN;
REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA prefixroute FROM PUBLIC;
SET ROLE regress_prefixroute_reader;
EXECUTE tenant('t1:%');
ROLLBACK;
GRANT USAGE ON SCHEMA prefixroute TO PUBLIC;

CALL test.drop_schema('p');
DROP ROLE regress_prefixroute_reader;
