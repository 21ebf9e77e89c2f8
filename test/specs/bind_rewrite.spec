# A bound statement locks its partition after it has taken its snapshot.  Meanwhile another
# transaction rewrites that partition, which is t1's.
setup
{
    SELECT prefixroute.create_rule('own');
    SELECT prefixroute.pin('own', 't' || i, i) FROM generate_series(0, 1) i;
    CREATE TABLE parent (key text COLLATE "C" PRIMARY KEY);
    CREATE TABLE t (key text COLLATE "C" PRIMARY KEY REFERENCES parent ON DELETE CASCADE, n bigint)
        PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('t', 2);
    INSERT INTO parent SELECT format('t%s:%s', i % 2, i) FROM generate_series(0, 19) i;
    INSERT INTO t TABLE parent;
    CREATE FUNCTION rows_of(pattern text) RETURNS bigint STABLE LANGUAGE plpgsql AS $$
    BEGIN
        RETURN (SELECT count(*) FROM t WHERE key LIKE pattern);
    END $$;
    CREATE FUNCTION twice() RETURNS text STABLE LANGUAGE plpgsql AS $$
    DECLARE
        before bigint := rows_of('t1:%');
    BEGIN
        PERFORM pg_advisory_xact_lock(1);
        RETURN before || ' and ' || rows_of('t1:%');
    END $$;
    CREATE FUNCTION call_twice() RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN twice(); END $$;
}
teardown
{
    DROP TABLE t, parent;
    DROP FUNCTION rows_of, twice, call_twice;
    SELECT prefixroute.drop_rule('own');
}

session client
setup
{
    SET plan_cache_mode = force_generic_plan;
    DEALLOCATE ALL;
    PREPARE q AS SELECT count(*) FROM t WHERE key LIKE $1;
    PREPARE store AS WITH u AS (UPDATE t SET n = rows_of('t1:%') WHERE key = $1) SELECT 1 AS one;
    SELECT count(*) FROM t;
}
step plan { EXECUTE q('t0:%'); EXECUTE store('t0:0'); DELETE FROM parent WHERE key = 't0:2'; }
step one { EXECUTE q('t1:%'); }
step all { EXECUTE q('t%'); }
step store { EXECUTE store('t1:1'); }
step cascade { DELETE FROM parent WHERE key = 't1:1'; }
step show { SELECT * FROM t WHERE key = 't1:1'; }
step twice { SELECT call_twice(); }

session dba
step reload { BEGIN; TRUNCATE t_p2_1; INSERT INTO t_p2_1 VALUES ('t1:1'), ('t1:3'); }
step differ { ALTER TABLE t_p2_1 ADD CHECK (n > 0); }
step unlog { BEGIN; ALTER TABLE t_p2_1 SET UNLOGGED; }
step grant { BEGIN; SELECT pg_advisory_xact_lock(1); GRANT SELECT ON t_p2_1 TO PUBLIC; }
step delete { DELETE FROM t_p2_1 WHERE key = 't1:1'; }
step commit { COMMIT; }

# Runs that are planned afresh, a foreign key's too, find the rows.
permutation plan reload all commit
permutation plan differ reload one commit
permutation plan unlog cascade commit show

# So does a WITH query that runs after the main one has ended.
permutation plan reload store commit show

# Other DDL leaves a STABLE function its one snapshot.
permutation plan grant delete twice commit
