-- Change feeds: the events for every kind of write and DDL.
CREATE SCHEMA fe;
SET search_path = fe;
\pset format unaligned
\pset tuples_only on

-- Reads a feed from its start, a few events to the page.
CREATE FUNCTION events(feed regclass) RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    page record;
    place text;
BEGIN
    LOOP
        page := prefixroute.read_feed(feed, place, 7);
        EXIT WHEN page.events = '[]';
        RETURN QUERY SELECT jsonb_array_elements(page.events);
        place := page.cursor;
    END LOOP;
END $$;

-- The events since the last call.
CREATE TABLE places (feed regclass PRIMARY KEY, cursor text);
CREATE FUNCTION news(regclass) RETURNS SETOF jsonb LANGUAGE sql AS $$
    WITH page AS (SELECT * FROM prefixroute.read_feed($1, (SELECT cursor FROM fe.places WHERE feed = $1), 100000)),
         saved AS (INSERT INTO fe.places SELECT $1, cursor FROM page
                   ON CONFLICT (feed) DO UPDATE SET cursor = excluded.cursor)
    SELECT jsonb_array_elements(events) - 'changed_at' FROM page
$$;

-- Does each event start from its key's previous one, and do the last ones equal the source?
CREATE FUNCTION replays(feed regclass, source regclass) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    same boolean;
BEGIN
    EXECUTE format($sql$
        WITH chain AS (SELECT e, lag(e->'post_image', 1, 'null') OVER w AS before, lead(n) OVER w IS NULL AS is_last
                         FROM fe.events($1) WITH ORDINALITY x (e, n) WINDOW w AS (PARTITION BY e->'key' ORDER BY n))
        SELECT NOT EXISTS (SELECT FROM chain WHERE e->'pre_image' <> before)
           AND ARRAY(SELECT e->'post_image' FROM chain WHERE is_last AND e->>'event_type' = 'upsert' ORDER BY 1)
               = ARRAY(SELECT to_jsonb(s) FROM %s s ORDER BY 1)
        $sql$, source) INTO same USING feed;
    RETURN same;
END $$;

CALL test.make('t', 'prefixroute.prefix', 4, $$VALUES ('old:1')$$);
ALTER TABLE t ADD note text;
SELECT prefixroute.create_feed('f', 't');
SELECT prefixroute.create_feed('fe."All"', 't', include => '{POST,Pre,change,pre}', split_on => '{c,4,80}');
SELECT prefixroute.create_feed('keys', 't', include => '{}', prefix_first => true, split_on => '{b}');
SELECT * FROM prefixroute.feeds ORDER BY feed::text;
SELECT c.relname, pg_get_expr(c.relpartbound, c.oid) FROM pg_class c
 WHERE c.relnamespace = 'fe'::regnamespace AND c.relkind = 'r' AND c.relname ~ '^(f|All|keys)_p' ORDER BY 1;

-- Insert, update, upsert, a change of key, delete.
INSERT INTO t VALUES ('a:1', 1, 'x');
UPDATE t SET n = 2 WHERE key = 'a:1';
UPDATE t SET n = 2 WHERE key = 'a:1';
INSERT INTO t VALUES ('a:1', 3, NULL) ON CONFLICT (key) DO UPDATE SET note = excluded.note;
INSERT INTO t VALUES ('a:1', 4, NULL) ON CONFLICT DO NOTHING;
UPDATE t SET key = 'a:2' WHERE key = 'a:1';
SELECT prefixroute.partition_of('t', 'a:2') <> prefixroute.partition_of('t', 'z:2');
UPDATE t SET key = 'z:2' WHERE key = 'a:2';
DELETE FROM t WHERE key = 'z:2';
SELECT news('"All"');
SELECT news('f');
SELECT news('keys');
SELECT DISTINCT tableoid::regclass, prefix, partition_id = prefixroute.partition_id(prefix) FROM keys ORDER BY 2;

-- XXH3-128 of the empty string, as xxHash publishes it.
SELECT prefixroute.partition_id('');

-- A query by partition_id and time reads one part, and only its matches.
SELECT test.reads(q, 'f_'), test.rows(q)
  FROM format($$SELECT * FROM f WHERE partition_id = prefixroute.partition_id('z') AND changed_at > '2020-01-01'$$) q;

-- COPY, MERGE, a write to a leaf, rollbacks, and settings that put off other triggers.
COPY t FROM stdin;
c:1	1	copied
d:1	1	\N
\.
MERGE INTO t USING (VALUES ('c:1'), ('d:1'), ('e:1')) v (key) ON t.key = v.key
    WHEN MATCHED AND note IS NULL THEN DELETE
    WHEN MATCHED THEN UPDATE SET n = 5
    WHEN NOT MATCHED THEN INSERT (key) VALUES (v.key);
SELECT prefixroute.partition_of('t', 'c:2') AS leaf \gset
INSERT INTO :leaf VALUES ('c:2');
BEGIN;
SET CONSTRAINTS ALL DEFERRED;
SET LOCAL session_replication_role = replica;
INSERT INTO t VALUES ('kept:1');
SAVEPOINT s;
INSERT INTO t VALUES ('undone:1');
ROLLBACK TO s;
COMMIT;
BEGIN;
INSERT INTO t VALUES ('undone:2');
ROLLBACK;
SELECT news('f') AS e ORDER BY 1;

-- A reader is not given its own transaction's events until they are committed.
BEGIN;
INSERT INTO t VALUES ('own:1');
SELECT count(*) FROM news('f');
COMMIT;
SELECT news('f');

-- Columns come and go, in the transaction of a write too.
BEGIN;
UPDATE t SET n = 6 WHERE key = 'c:1';
ALTER TABLE t ADD extra integer DEFAULT 7, DROP note;
ALTER TABLE t RENAME n TO m;
DELETE FROM t WHERE key = 'c:1';
INSERT INTO t VALUES ('c:3');
COMMIT;
SELECT e FROM news('"All"') e WHERE e->'key'->>'key' IN ('c:1', 'c:3') OFFSET 2;

-- TRUNCATE deletes each row, of one leaf or of all.
SELECT count(*) FROM news('f');
TRUNCATE :leaf;
SELECT e->>'event_type', e->'key' FROM news('f') e ORDER BY 2;
BEGIN;
INSERT INTO t VALUES ('brief:1');
TRUNCATE t;
COPY t (key) FROM stdin;
after:1
\.
COMMIT;
SELECT e->>'event_type', e->'key' FROM news('f') WITH ORDINALITY x (e, n) ORDER BY 2, n;

-- 10,000 prefixes fill the four ranges within 10% of each other.
SELECT prefixroute.drop_feed('"All"'), prefixroute.drop_feed('keys'), prefixroute.trim_feed('f', 'infinity') > 0;
INSERT INTO t SELECT 'tenant' || i || ':1' FROM generate_series(1, 10000) i;
SELECT count(*), sum(n), max(n) <= 1.1 * min(n) FROM (SELECT count(*) AS n FROM f GROUP BY tableoid) parts;
SELECT bool_and(jsonb_array_length(r.events) = (SELECT count(*) FROM f WHERE tableoid = ('f_p' || p)::regclass))
  FROM generate_series(0, 3) p, prefixroute.read_feed('f', max_events => 10000, part => p) r;
DROP TABLE t;
SELECT feed, source, jsonb_array_length((prefixroute.read_feed(feed)).events) FROM prefixroute.feeds;
DROP TABLE f;
SELECT relname FROM pg_class WHERE relnamespace = 'fe'::regnamespace ORDER BY 1;

-- A source with no rule is spread by its primary key, and equal keys stay together.
CREATE TABLE one (id numeric PRIMARY KEY);
CREATE TABLE pair (b text, a integer, v text, PRIMARY KEY (a, b) INCLUDE (v));
SELECT prefixroute.create_feed('one_feed', 'one'), prefixroute.create_feed('pair_feed', 'pair');
INSERT INTO one VALUES (1.50);
UPDATE one SET id = 1.5;
INSERT INTO pair VALUES ('x"', 1, 'v');
SELECT event_type, key, prefix, partition_id = prefixroute.partition_id('1.5') FROM one_feed ORDER BY position;
SELECT key, partition_id = prefixroute.partition_id('[1, "x\""]') FROM pair_feed;
CREATE TABLE deep (a numeric[], j jsonb, PRIMARY KEY (a, j));
SELECT prefixroute.create_feed('deep_feed', 'deep');
INSERT INTO deep VALUES ('{1.0,NULL}', '{"x": [2.50, {}, "3.0"]}');
UPDATE deep SET a = '{1.00,NULL}', j = '{"x": [2.5, {}, "3.0"]}';
SELECT event_type, partition_id = prefixroute.partition_id('[[1, null], {"x": [2.5, {}, "3.0"]}]')
  FROM deep_feed ORDER BY position;

-- A routed source needs no primary key.
CREATE TABLE keyless (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
SELECT prefixroute.create_partitions('keyless', 2), prefixroute.create_feed('keyless_feed', 'keyless', prefix_first => true);
INSERT INTO keyless VALUES ('z:1'), (NULL);
SELECT tableoid::regclass, prefix, key FROM keyless_feed ORDER BY position;

-- Images do not depend on the writer's settings, and give back the row.
CREATE TYPE mood AS ENUM ('calm');
CREATE TYPE point3 AS (at timestamptz, x float8);
CREATE DOMAIN positive AS bigint CHECK (VALUE > 0);
CREATE TABLE typed (at timestamptz PRIMARY KEY, f8 float8, f4 float4, b bytea, i interval, d date, ts timestamp,
                    r tstzrange, c point3, a float8[], n numeric, nan numeric, j jsonb, js jsonb, u uuid, m mood,
                    p positive, s smallint, ok boolean, pad char(3), rel regclass, big text,
                    g integer GENERATED ALWAYS AS (s * 2) STORED);
SELECT prefixroute.create_feed('typed_feed', 'typed', '{pre,change,post}');
BEGIN;
SET LOCAL DateStyle = 'SQL, DMY'; SET LOCAL IntervalStyle = sql_standard; SET LOCAL TimeZone = 'Asia/Kolkata';
SET LOCAL extra_float_digits = -10; SET LOCAL bytea_output = escape;
INSERT INTO typed VALUES ('2024-02-01 10:00:00.5+00', 0.1::float8 + 0.2::float8, 1.2345678, '\x00ff', '-1 day +2 hours',
    '2024-02-01', 'infinity', '[2024-02-01 00:00+00,)', ('2024-02-01 00:00+00', pi()), ARRAY[pi(), 'NaN'], 1.10, 'NaN',
    '{"a": [1, {}]}', '"s"', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'calm', 9007199254740993, -3, true, 'a', 'typed',
    (SELECT string_agg(sha256(i::text::bytea)::text, '') FROM generate_series(1, 300) i));
SELECT current_setting('DateStyle'), current_setting('TimeZone'), current_setting('search_path');
COMMIT;
SELECT jsonb_pretty(post_image - 'big') FROM typed_feed;
SELECT jsonb_populate_record(NULL::typed, e->'post_image')::text = typed::text FROM events('typed_feed') e, typed;
INSERT INTO typed (at, f8, f4) SELECT to_timestamp(n), f, f FROM unnest('{NaN,-Infinity,1e30,-1e-30,0}'::float8[])
                                      WITH ORDINALITY x (f, n);
SELECT count(*) FROM typed_feed, typed
 WHERE (post_image->'f8', post_image->'f4') = (to_jsonb(f8), to_jsonb(f4));
UPDATE typed SET s = 4, n = 1.1, big = big || '' WHERE ok;
SELECT change_image, post_image->'big' = pre_image->'big' FROM typed_feed WHERE pre_image IS NOT NULL;

-- Nested statements fire their triggers first, yet each key's events stay in order.
CREATE TABLE nest (id integer PRIMARY KEY, n integer, before text, after text);
SELECT prefixroute.create_feed('nest_feed', 'nest', '{pre,post}');
CREATE FUNCTION obey() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    command constant text := CASE TG_WHEN WHEN 'BEFORE' THEN coalesce(NEW.before, OLD.before)
                                          ELSE coalesce(NEW.after, OLD.after) END;
BEGIN
    IF command IS NOT NULL AND pg_trigger_depth() = 1 THEN
        EXECUTE command;
    END IF;
    RETURN coalesce(NEW, OLD);
END $$;
CREATE TRIGGER a BEFORE INSERT OR UPDATE OR DELETE ON nest FOR EACH ROW EXECUTE FUNCTION obey();
CREATE TRIGGER b AFTER INSERT OR UPDATE OR DELETE ON nest FOR EACH ROW EXECUTE FUNCTION obey();
INSERT INTO nest VALUES (1, 0, NULL, 'UPDATE nest SET n = n + 1, after = NULL; UPDATE nest SET n = n + 1');
INSERT INTO nest VALUES (2, 0, NULL, NULL), (3, 0, 'UPDATE nest SET n = 9 WHERE id = 2', NULL);
INSERT INTO nest VALUES (2, 20, 'DELETE FROM nest WHERE id = 2', 'UPDATE nest SET n = 21, after = NULL WHERE id = 2');
UPDATE nest SET id = 4, after = 'INSERT INTO nest VALUES (1, 10); DELETE FROM nest WHERE id = 4' WHERE id = 1;
SELECT e->'key'->'id', string_agg(coalesce(e->'post_image'->>'n', 'deleted'), ' ' ORDER BY n)
  FROM events('nest_feed') WITH ORDINALITY x (e, n) GROUP BY 1 ORDER BY 1;
SELECT replays('nest_feed', 'nest');

-- One statement inserts a key twice, and nested ones delete the first row and update the second.
INSERT INTO nest VALUES (5, 0, NULL, 'UPDATE nest SET n = 2, before = NULL WHERE id = 5'),
                        (5, 1, 'DELETE FROM nest WHERE id = 5', NULL);
SELECT string_agg(coalesce(post_image->>'n', 'deleted'), ' ' ORDER BY position) FROM nest_feed WHERE key->'id' = '5';

-- COPY FREEZE makes rows that forget which command inserted them.
BEGIN;
TRUNCATE nest;
COPY nest (id, n, after) FROM stdin (FREEZE);
5	0	UPDATE nest SET n = 1 WHERE id = 5
6	0	DELETE FROM nest WHERE id = 6
7	0	INSERT INTO nest VALUES (7) ON CONFLICT (id) DO UPDATE SET n = 1
\.
COMMIT;
SELECT key->'id', string_agg(coalesce(post_image->>'n', 'deleted'), ' ' ORDER BY position)
  FROM nest_feed WHERE key->'id' >= '5' GROUP BY 1 ORDER BY 1;

-- Equal numbers are one key, however they are written.
CREATE TABLE scaled (id numeric PRIMARY KEY, before text, after text);
SELECT prefixroute.create_feed('scaled_feed', 'scaled', '{pre,post}');
INSERT INTO scaled VALUES (1.0, NULL, 'INSERT INTO scaled VALUES (1.00)');
CREATE TRIGGER b AFTER DELETE ON scaled FOR EACH ROW EXECUTE FUNCTION obey();
DELETE FROM scaled;
SELECT event_type, key FROM scaled_feed ORDER BY position;

-- Moves add no events and break no cursor, and the new leaves are followed.
SET client_min_messages = warning;
DROP TABLE keyless;
SELECT prefixroute.create_rule('own');
CREATE TABLE moved (key text COLLATE "C" PRIMARY KEY, n integer);
SELECT prefixroute.create_feed('by_key', 'moved', '{pre,post}');
INSERT INTO moved SELECT key, 0 FROM test.keys;
SELECT count(*) FROM news('by_key');
SELECT count(*) > 0 FROM prefixroute.convert_table('moved', 'key', 'prefix', 2);
SELECT count(*) FROM news('by_key');
TRUNCATE moved;
SELECT prefixroute.create_feed('by_prefix', 'moved', '{pre,post}');
INSERT INTO moved SELECT key, 0 FROM test.keys;
SELECT (SELECT count(*) FROM news('by_key')), (SELECT count(*) FROM news('by_prefix'));
SELECT format('SELECT count(*) > 0 FROM prefixroute.%s', move),
       'UPDATE moved SET n = n + 1',
       'SELECT (SELECT count(*) FROM news(''by_key'')), (SELECT count(*) FROM news(''by_prefix''))'
  FROM unnest(ARRAY[$$convert_table('moved', 'key', 'own', 2)$$, $$split_partition('moved_p2_0')$$,
                    $$resize('moved', 3)$$, $$set_span('own', 't1', 2)$$, $$pin('own', 't2', 6)$$,
                    $$convert_table('moved', 'key', 'loose_prefix', 4)$$]) move \gexec
TRUNCATE moved_p4_1;
SELECT replays('by_key', 'moved'), replays('by_prefix', 'moved');
SELECT count(DISTINCT (key, partition_id)) FROM by_key;
SELECT count(DISTINCT partition_id) FROM by_prefix;
CREATE TABLE rekeyed (a text, b text) PARTITION BY HASH (a own_ops);
SELECT prefixroute.create_partitions('rekeyed', 1), prefixroute.create_feed('rekeyed_feed', 'rekeyed');
SELECT test.error($$SELECT prefixroute.convert_table('rekeyed', 'b', 'own', 2)$$);

-- Partitions that are created, attached, detached or dropped.
CREATE TABLE tree (id integer PRIMARY KEY, v text) PARTITION BY RANGE (id);
SELECT prefixroute.create_feed('tree_feed', 'tree', '{pre,post}');
CREATE TABLE low PARTITION OF tree FOR VALUES FROM (0) TO (10);
CREATE SCHEMA fe2 CREATE TABLE middle PARTITION OF fe.tree FOR VALUES FROM (10) TO (20);
CREATE TABLE high (gone integer, v text, id integer NOT NULL) PARTITION BY RANGE (id);
ALTER TABLE high DROP gone;
CREATE TABLE high_1 PARTITION OF high FOR VALUES FROM (20) TO (30);
INSERT INTO high VALUES ('attached', 21);
ALTER TABLE tree ATTACH PARTITION high FOR VALUES FROM (20) TO (40);
CREATE TABLE high_2 PARTITION OF high FOR VALUES FROM (30) TO (40);
INSERT INTO tree SELECT i, 'new' FROM unnest('{1,11,22,31}'::integer[]) i;
TRUNCATE low, fe2.middle, high_2;
SELECT count(*), replays('tree_feed', 'tree') FROM news('tree_feed');
SELECT test.error('DROP TABLE high_1'), test.error('DROP SCHEMA fe2 CASCADE');
INSERT INTO tree VALUES (2, 'new');
ALTER TABLE tree DETACH PARTITION high;
ALTER TABLE tree DETACH PARTITION low CONCURRENTLY;
INSERT INTO low VALUES (3, 'outside');
SELECT e->>'event_type', e->'key' FROM news('tree_feed') e;
SELECT count(*) FROM pg_trigger WHERE tgrelid IN ('low'::regclass, 'high_1'::regclass);
DROP TABLE high, low;

-- Renames.
ALTER TABLE tree RENAME TO shrub;
ALTER TABLE shrub RENAME id TO no;
ALTER TABLE tree_feed_trims RENAME TO cuts;
ALTER TABLE tree_feed SET SCHEMA fe2;
INSERT INTO shrub VALUES (12, 'renamed');
SELECT news('fe2.tree_feed');
SELECT prefixroute.trim_feed('fe2.tree_feed', 'infinity');
SELECT prefixroute.drop_feed('fe2.tree_feed');
SELECT to_regclass('cuts'), count(*) FROM pg_trigger WHERE tgrelid IN ('shrub'::regclass, 'fe2.middle'::regclass);

CALL test.drop_schema('fe');
CALL test.drop_schema('fe2');
