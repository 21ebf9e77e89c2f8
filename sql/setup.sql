-- The extension, and helpers that the other tests share.  They report rows and
-- partitions read rather than plans, so that one output serves every server version.
CREATE EXTENSION prefixroute;
CREATE SCHEMA test;
GRANT USAGE ON SCHEMA test TO PUBLIC;

CREATE FUNCTION test.plan(query text, options text DEFAULT 'ANALYZE, VERBOSE') RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    plan jsonb;
BEGIN
    EXECUTE format('EXPLAIN (%s, FORMAT JSON) %s', options, query) INTO plan;
    RETURN plan->0->'Plan';
END $$;

CREATE FUNCTION test.scans(plan jsonb) RETURNS SETOF jsonb LANGUAGE sql
RETURN jsonb_path_query(plan, 'strict $.** ? (exists(@."Relation Name") && @."Node Type" != "ModifyTable")');

-- Partitions, of tables whose names match, that a statement really reads.
CREATE FUNCTION test.reads(query text, tables text DEFAULT '') RETURNS bigint LANGUAGE sql
RETURN (SELECT count(DISTINCT s->>'Relation Name') FROM test.scans(test.plan(query)) s
         WHERE (s->>'Actual Loops')::int > 0 AND s->>'Relation Name' ~ ('^' || tables));

-- Rows that the scans fetch, whether a filter then drops them or not.
CREATE FUNCTION test.fetched(query text, tables text DEFAULT '') RETURNS numeric LANGUAGE sql
RETURN (SELECT round(sum(((s->>'Actual Rows')::numeric
                          + coalesce((s->>'Rows Removed by Filter')::numeric, 0))
                         * (s->>'Actual Loops')::numeric))
          FROM test.scans(test.plan(query)) s WHERE s->>'Relation Name' ~ ('^' || tables));

CREATE FUNCTION test.answer(query text) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    answer text[] := '{}';
    row record;
BEGIN
    FOR row IN EXECUTE query LOOP
        answer := answer || row::text;
    END LOOP;
    RETURN ARRAY(SELECT unnest(answer) ORDER BY 1);
END $$;

-- Counts a query's rows, and fails if they differ from what core finds unaided.
CREATE FUNCTION test.rows(query text) RETURNS integer LANGUAGE plpgsql
SET prefixroute.enable_planner = on AS $$
DECLARE
    aided constant text[] := test.answer(query);
BEGIN
    SET LOCAL prefixroute.enable_planner = off;
    IF query ~ '^EXECUTE' THEN DISCARD PLANS; END IF;
    ASSERT aided = test.answer(query), query;
    IF query ~ '^EXECUTE' THEN DISCARD PLANS; END IF;
    RETURN cardinality(aided);
END $$;

CREATE FUNCTION test.try(tbl text, VARIADIC conditions text[])
RETURNS TABLE (condition text, rows integer, reads bigint) LANGUAGE sql
BEGIN ATOMIC
    SELECT c, test.rows(q), test.reads(q)
      FROM unnest(conditions) c, format('SELECT * FROM %s WHERE %s', tbl, c) q;
END;

-- One generic plan for a condition, run with each list of arguments.
CREATE FUNCTION test.try_generic(tbl text, condition text, VARIADIC argument_lists text[])
RETURNS TABLE (arguments text, rows integer, reads bigint) LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    EXECUTE format('PREPARE generic AS SELECT * FROM %s WHERE %s', tbl, condition);
    RETURN QUERY SELECT a, test.rows(q), test.reads(q)
                   FROM unnest(argument_lists) a, format('EXECUTE generic(%s)', a) q;
    DEALLOCATE generic;
END $$;

-- How many joins, or complete aggregates, run below an Append.
CREATE FUNCTION test.per_partition(query text, node text DEFAULT 'Join') RETURNS bigint
LANGUAGE sql
RETURN (SELECT count(DISTINCT n)
          FROM jsonb_path_query(test.plan(query, 'VERBOSE'),
                                'strict $.** ? (@."Node Type" like_regex "Append$").Plans.**') n
         WHERE CASE node WHEN 'Join' THEN jsonb_typeof(n) = 'object' AND n ? 'Join Type'
                         ELSE n->>'Partial Mode' IN ('Simple', 'Finalize') END);

-- The SQLSTATE and message of a statement that must fail.
CREATE FUNCTION test.error(statement text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE statement;
    RETURN 'no error';
EXCEPTION WHEN OTHERS THEN
    RETURN SQLSTATE || ' ' || SQLERRM;
END $$;

CREATE FUNCTION test.sqlstate(statement text) RETURNS text LANGUAGE sql
RETURN split_part(test.error(statement), ' ', 1);

-- Creates a routed table with a primary key, and fills it with the keys of a query.
CREATE PROCEDURE test.make(tbl text, rule text, partitions integer, keys text,
                           key_type text DEFAULT 'text COLLATE "C"')
LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE TABLE %s (key %s PRIMARY KEY, n integer DEFAULT 0)
                    PARTITION BY HASH (key %s_ops)', tbl, key_type, rule);
    PERFORM prefixroute.create_partitions(tbl::regclass, partitions);
    EXECUTE format('INSERT INTO %s (key) %s', tbl, keys);
    EXECUTE format('ANALYZE %s', tbl);
END $$;

-- Tenants t1 to t40, with five rows each.
CREATE VIEW test.keys AS
SELECT format('t%s:o:%s', t, i) AS key, 't' || t AS tenant, i
  FROM generate_series(1, 40) t, generate_series(1, 5) i;
GRANT SELECT ON test.keys TO PUBLIC;

CREATE PROCEDURE test.drop_schema(name text) LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    EXECUTE format('DROP SCHEMA %I CASCADE', name);
END $$;
