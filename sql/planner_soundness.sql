-- Tables and queries that the planner must not take for ones that it can improve, and that are
-- too rare for test_differential.  test.rows() fails if the planner changes an answer.
CREATE SCHEMA ps;
SET search_path = ps, prefixroute;
SET jit = off;
SELECT create_rule('loose', missing => 'whole_key'), create_rule('twice', delimiter => '::'),
       create_rule('second', segments => '{2}', missing => 'whole_key'),
       create_rule('strict_second', segments => '{2}');
CREATE FUNCTION later(value text) RETURNS text STABLE PARALLEL SAFE LANGUAGE plpgsql
    AS $$ BEGIN RETURN value; END $$;
CREATE FUNCTION rows(VARIADIC queries text[]) RETURNS integer[] LANGUAGE sql
RETURN ARRAY(SELECT test.rows(q) FROM unnest(queries) q);
CALL test.make('o', 'prefix', 8, 'SELECT key FROM test.keys');

-- A CHECK says nothing of the key if it is about other columns, or can change its mind.
CREATE FUNCTION owner(value text) RETURNS text STABLE LANGUAGE plpgsql
    AS $$ BEGIN RETURN coalesce(nullif(current_setting('ps.owner'), ''), prefix(value)); END $$;
SET ps.owner = '';
CREATE TABLE l (key text COLLATE "C" NOT NULL CHECK (owner(key) = prefix(key)),
                tenant text COLLATE "C" CHECK (tenant = prefix(key)),
                near text COLLATE "C" CHECK (prefix(near) = prefix(key)),
                far text COLLATE "C" NOT NULL,
                far_too text COLLATE "C" NOT NULL CHECK (prefix(far_too) = prefix(far)),
                far_tenant text COLLATE "C" CHECK (far_tenant = prefix(far)),
                made text COLLATE "C" GENERATED ALWAYS AS (prefix(far)) STORED)
    PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('l', 8);
INSERT INTO l SELECT key, tenant, key, 't1:o:1', 't1:o:2', 't1' FROM test.keys;
ANALYZE l;
SET ps.owner = 't1';
SELECT rows($$SELECT FROM l WHERE far LIKE 't1:%'$$, $$SELECT FROM l WHERE far_too LIKE 't1:%'$$,
            $$SELECT FROM l WHERE far_tenant = 't1'$$, $$SELECT FROM l WHERE made = 't1'$$,
            $$SELECT FROM l WHERE owner(key) = 't1'$$);

-- A join on a column that no CHECK ties to the key leads to another tenant.
SELECT rows($$SELECT FROM o JOIN l ON far = o.key WHERE l.key LIKE 't2:%'$$,
            $$SELECT FROM o JOIN l ON far = o.key WHERE tenant = 't2'$$,
            $$SELECT FROM (SELECT key FROM o GROUP BY 1) s JOIN l ON s.key = far
               WHERE l.key LIKE 't2:%'$$);

-- A key with no second segment is its own prefix, which split_part() does not give.
CREATE TABLE g (key text COLLATE "C" NOT NULL,
                part text COLLATE "C" GENERATED ALWAYS AS (split_part(key, ':', 2)) STORED)
    PARTITION BY HASH (key second_ops);
SELECT create_partitions('g', 8);
INSERT INTO g SELECT DISTINCT tenant FROM test.keys;
CREATE TABLE f (key text COLLATE "C" NOT NULL,
                fk text COLLATE "C" CHECK (second(fk) = second(key)))
    PARTITION BY HASH (key strict_second_ops);
SELECT create_partitions('f', 8);
INSERT INTO f SELECT 'o:' || key, key FROM g;
SELECT rows($$SELECT FROM g WHERE part = ''$$, $$SELECT FROM f WHERE split_part(fk, ':', 2) = ''$$);

-- Equalities that are wider than byte order's.  Without ICU, only char(n) has one.
DO $$ BEGIN
    CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE COLLATION english (provider = icu, locale = 'en');
EXCEPTION WHEN feature_not_supported THEN
    CREATE COLLATION caseless FROM "C";
    CREATE COLLATION english FROM "C";
END $$;
CREATE TABLE w (key text NOT NULL,
                fk text COLLATE caseless NOT NULL CHECK (loose(fk COLLATE "C") = loose(key)),
                tenant text COLLATE caseless NOT NULL CHECK (tenant COLLATE "C" = loose(key)))
    PARTITION BY HASH (key loose_ops);
SELECT create_partitions('w', 8);
INSERT INTO w SELECT k, k, loose(k) FROM unnest('{a,"a ",A,a:1,A:1,a:B,a:a,b,B,c,C}'::text[]) k;
CREATE INDEX ON w (loose(key) COLLATE english, key);
ANALYZE w;
SET enable_partitionwise_aggregate = on;
SET enable_partitionwise_join = on;
SET enable_seqscan = off;
SELECT 0 < ALL (rows(
    $$SELECT count(*) FROM w GROUP BY tenant$$, $$SELECT count(*) FROM w GROUP BY fk$$,
    $$SELECT FROM w a JOIN w b USING (tenant)$$, $$SELECT FROM w a JOIN w b USING (fk)$$,
    $$SELECT FROM w WHERE loose(key) = 'a' COLLATE caseless$$,
    $$SELECT FROM w JOIN (SELECT fk FROM w GROUP BY 1 HAVING count(*) = 1 OR fk = 'a ') s
          ON s.fk = key COLLATE "C" WHERE loose(key) = 'a '$$,
    $$SELECT n FROM (SELECT key, count(*) OVER (PARTITION BY key::bpchar) n FROM w) s
       WHERE loose(key) = 'a'$$,
    $$SELECT ARRAY(SELECT key FROM w WHERE key LIKE 'a:%' ORDER BY key COLLATE english)$$)) AS same;
RESET enable_partitionwise_aggregate;
RESET enable_partitionwise_join;

-- An index does not hide the error for a key that has no prefix.
SELECT test.sqlstate($$SELECT FROM w WHERE prefix(key) = 'b'$$);

-- Bounds are cut short, so they cannot tell long prefixes apart.  Nor can they tell 'a:' from 'a'
-- where the delimiter is '::'.
CALL test.make('long', 'prefix', 1,
               $$SELECT repeat('x', 2000) || s FROM unnest('{a:1,a:2,b:1}'::text[]) s$$);
CALL test.make('colons', 'twice', 1, $$VALUES ('a::1'), ('a:::1'), ('a:b::1'), ('a0::1')$$);
SELECT rows($$SELECT FROM long WHERE prefix(key) = repeat('x', 2000) || 'a'$$,
            $$SELECT FROM long WHERE strpos(key, repeat('x', 2000) || 'a') = 1$$,
            $$SELECT FROM colons WHERE twice(key) = later('a:')$$,
            $$SELECT FROM colons WHERE twice(key) = later('a:b')$$);

-- Ordered scans of an index on the prefix: with NULLs, lists, joins and open patterns.
CREATE TABLE p (key text COLLATE "C" NOT NULL, n int, m int) PARTITION BY HASH (key prefix_ops);
SELECT create_partitions('p', 4);
INSERT INTO p SELECT key, nullif(i, 3), j FROM test.keys, generate_series(1, 4) j;
INSERT INTO p SELECT 't1:many', i % 5, i FROM generate_series(10, 3000) i;
CREATE INDEX ON p (prefix(key), n NULLS FIRST, m);
CREATE INDEX ON p (m);
CREATE TABLE ids AS SELECT generate_series(1, 2) AS id;
ANALYZE p, ids;
SET enable_sort = off;
SET enable_hashjoin = off;
SELECT rows(VARIADIC ARRAY(SELECT format(query, pattern)
  FROM unnest(ARRAY[
    $$SELECT ARRAY(SELECT n FROM p WHERE key LIKE %s ORDER BY n)$$,
    $$SELECT ARRAY(SELECT n FROM p WHERE key LIKE %s AND n > 0 AND m IN (14, 16, 18)
                    ORDER BY n NULLS FIRST)$$,
    $$SELECT ARRAY(SELECT n FROM p, ids WHERE key LIKE %s AND m = id + 9
                    ORDER BY n NULLS FIRST LIMIT 1)$$,
    $$SELECT ARRAY(SELECT n FROM p, ids WHERE key LIKE %s AND n > id ORDER BY n NULLS FIRST)$$,
    $$SELECT ARRAY(SELECT s.n + s.seen FROM ids LEFT JOIN LATERAL
                       (SELECT n, coalesce(id, m) AS seen FROM p WHERE key LIKE %s) s ON true
                    ORDER BY s.n NULLS FIRST, s.seen)$$]) query,
       unnest(ARRAY[$$'t1:%'$$, $$later('t1:%')$$]) pattern));
SET plan_cache_mode = force_generic_plan;
PREPARE page AS SELECT n FROM p WHERE key LIKE $1 ORDER BY n NULLS FIRST LIMIT 5000;
SELECT rows($$EXECUTE page('t1:%')$$, $$EXECUTE page('t2:%')$$, $$EXECUTE page('t1%')$$);
RESET plan_cache_mode;
RESET enable_sort;
RESET enable_hashjoin;

-- Indexes that only look like one on the prefix: one on the column that has the alias's number in
-- this partition, and one whose equality ignores case.
CREATE FUNCTION compare(a text, b text) RETURNS integer IMMUTABLE LANGUAGE plpgsql
    AS $$ BEGIN RETURN bttext_pattern_cmp(lower(a), lower(b)); END $$;
CREATE FUNCTION same(a text, b text) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
    AS $$ BEGIN RETURN lower(a) = lower(b); END $$;
CREATE OPERATOR === (FUNCTION = same, LEFTARG = text, RIGHTARG = text, RESTRICT = eqsel);
CREATE OPERATOR CLASS any_case FOR TYPE text USING btree
    AS OPERATOR 3 ===, FUNCTION 1 compare(text, text);
CREATE TABLE q (key text NOT NULL, tenant text NOT NULL, note text,
                CONSTRAINT tie CHECK (tenant = prefix(key))) PARTITION BY HASH (key prefix_ops);
CREATE TABLE q_0 (key text NOT NULL, note text, tenant text NOT NULL,
                  CONSTRAINT tie CHECK (tenant = prefix(key)));
ALTER TABLE q ATTACH PARTITION q_0 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
INSERT INTO q VALUES ('a:1', 'a', 'b'), ('A:1', 'A', 'b');
CREATE INDEX by_note ON q_0 (note);
SELECT rows($$SELECT key FROM q WHERE key LIKE 'a:%'$$);
DROP INDEX by_note;
CREATE INDEX ON q_0 (prefix(key) any_case);
SELECT rows($$SELECT key FROM q WHERE key LIKE 'a:%'$$);
RESET enable_seqscan;

-- A window keeps the other tenants' rows if the tenant is fixed for its neighbour, or if its groups
-- span tenants.  A rescan may be for another tenant.
SELECT rows($$SELECT FROM (SELECT key FROM o OFFSET 0) a,
                          (SELECT key, count(*) OVER (PARTITION BY key) FROM o) b
               WHERE a.key LIKE 't1:%'$$,
            $$SELECT n FROM (SELECT key, count(*) OVER (PARTITION BY left(key, 1)) n FROM o) s
               WHERE key LIKE 't1:%'$$,
            $$SELECT (SELECT sum(n)
                        FROM (SELECT key, count(*) OVER (PARTITION BY prefix(key)) n FROM o) s
                       WHERE prefix(key) = t) FROM unnest('{t1,t2,none}'::text[]) t$$);

-- A volatile value is another one for each row, and rows that are left out would not draw one.
CREATE SEQUENCE calls;
CREATE FUNCTION in_turn(odd text, even text) RETURNS text LANGUAGE plpgsql
    AS $$ BEGIN RETURN CASE WHEN nextval('calls') % 2 = 1 THEN odd ELSE even END; END $$;
SELECT count(*) FROM o WHERE in_turn('t1', prefix(key)) = 't1'
                         AND in_turn('t1', prefix(key)) = prefix(key);
ALTER SEQUENCE calls RESTART;
SELECT sum(n), count(turn)
  FROM (SELECT key, count(*) OVER (PARTITION BY prefix(key)) n, nextval('calls') turn FROM o) s
 WHERE key LIKE 't1:%';
SELECT currval('calls');

-- A subquery under IN may be run a second time, to prune by it, only if it gives the same rows.
-- That is known of the first one alone.
CREATE TABLE member AS SELECT 't1' AS tenant, 1 AS n;
CREATE TABLE elder AS TABLE member;
CREATE TABLE heir () INHERITS (elder);
CREATE FUNCTION counted(value text) RETURNS boolean STABLE LANGUAGE plpgsql
    AS $$ BEGIN RETURN nextval('calls') > 0; END $$;
CREATE FUNCTION runs(subquery text) RETURNS bigint LANGUAGE plpgsql
SET enable_nestloop = off AS $$
DECLARE
    before constant bigint := nextval('calls');
BEGIN
    ASSERT cardinality(test.answer(format(
        'WITH c AS MATERIALIZED (TABLE member) SELECT key FROM o WHERE prefix(key) IN (%s)',
        replace(subquery, '#', 'WHERE counted(tenant)')))) = 5;
    RETURN currval('calls') - before;
END $$;
ANALYZE member, elder, heir;
SELECT runs(subquery), subquery FROM unnest(ARRAY[
    'SELECT tenant FROM member #',
    'SELECT tenant FROM c #',
    'SELECT tenant FROM elder #',
    'SELECT tenant FROM member # FOR SHARE',
    'SELECT tenant FROM member # GROUP BY tenant, n::numeric',
    'SELECT first_value(tenant) OVER () FROM member #',
    'SELECT tenant FROM member # UNION SELECT tenant FROM member',
    'SELECT DISTINCT tenant FROM member # AND random() < 2',
    'SELECT DISTINCT (ARRAY(SELECT tenant FROM member #))[n] FROM member',
    'SELECT CASE WHEN n IN (TABLE ids) THEN tenant END FROM member #',
    'SELECT t FROM member, unnest(ARRAY[tenant]) t #']) subquery;

-- The copy keeps an outer join's unmatched rows, and the meaning of outer references.
SELECT rows($$SELECT FROM o WHERE prefix(key) IN
                  (SELECT coalesce(a.tenant, 't' || id) FROM ids LEFT JOIN member a ON n = id)$$,
            $$SELECT FROM member m WHERE 10 = (SELECT count(*) FROM o WHERE prefix(key) IN
                  (SELECT t FROM (SELECT DISTINCT 't' || id * m.n AS t FROM ids) s))$$,
            $$SELECT FROM o LEFT JOIN (SELECT 1 AS one, id FROM ids) c ON id = length(key) - 5
               WHERE EXISTS (SELECT FROM member
                              WHERE tenant = prefix(key) AND n = coalesce(one, 1))$$);

CALL test.drop_schema('ps');
