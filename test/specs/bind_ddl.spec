# A bound plan meets DDL and moves.  Tenant tN is in partition N, and t0's is the model.
setup
{
    SELECT prefixroute.create_rule('own');
    SELECT prefixroute.pin('own', 't' || i, i) FROM generate_series(0, 3) i;
    CREATE TABLE t (key text COLLATE "C" PRIMARY KEY) PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('t', 4);
    INSERT INTO t SELECT format('t%s:%s', i % 4, i) FROM generate_series(0, 39) i;
    CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql AS $$
    BEGIN
        RETURN (SELECT count(*) FROM t WHERE key LIKE 't2:%');
    END $$;
    CREATE FUNCTION rows_of(pattern text) RETURNS text LANGUAGE plpgsql AS $$
    BEGIN
        RETURN (SELECT count(*) || ' of ' || total() FROM t WHERE key LIKE pattern);
    END $$;
}
teardown
{
    DROP TABLE IF EXISTS t, t_p4_2;
    DROP FUNCTION rows_of, total;
    SELECT prefixroute.drop_rule('own');
}

session client
setup
{
    SET plan_cache_mode = force_generic_plan;
    SET enable_seqscan = off;
    DEALLOCATE ALL;
    PREPARE q AS SELECT count(*) FROM t WHERE key LIKE $1;
    SELECT count(*) FROM t;
}
step begin { BEGIN; }
step old { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS snapshot; }
step t1 { EXECUTE q('t1:%'); }
step t2 { EXECUTE q('t2:%'); }
step t2_in_function { SELECT rows_of('t2:%'); }
step end { COMMIT; }

session dba
setup { SET client_min_messages = warning; }
step lock_model { BEGIN; LOCK t_p4_0; }
step reindex_model { BEGIN; REINDEX TABLE t_p4_0; }
step reload { BEGIN; TRUNCATE t_p4_2; INSERT INTO t_p4_2 VALUES ('t2:a'), ('t2:b'); }
step reindex { BEGIN; REINDEX TABLE t_p4_2; }
step reindex_concurrently { REINDEX TABLE CONCURRENTLY t_p4_2; }
step detach { BEGIN; ALTER TABLE t DETACH PARTITION t_p4_2; }
step detach_concurrently { ALTER TABLE t DETACH PARTITION t_p4_2 CONCURRENTLY; }
step attach { ALTER TABLE t ATTACH PARTITION t_p4_2 FOR VALUES WITH (MODULUS 4, REMAINDER 2); }
step start { BEGIN; }
step resize { SELECT count(*) > 0 AS moved FROM prefixroute.resize('t', 5); }
step split { SELECT count(*) > 0 AS moved FROM prefixroute.split_partition('t_p4_2'); }
step pin { SELECT count(*) > 0 AS moved FROM prefixroute.pin('own', 't2', 3); }
step unpin { SELECT count(*) > 0 AS moved FROM prefixroute.unpin('own', 't2'); }
step span { SELECT count(*) > 0 AS moved FROM prefixroute.set_span('own', 't2', 2); }
step isolate { SELECT count(*) > 0 AS moved FROM prefixroute.isolate('t', 't2'); }
step rebalance { SELECT count(*) > 0 AS moved FROM prefixroute.rebalance('t'); }
step unconvert { SELECT count(*) > 0 AS moved FROM prefixroute.unconvert_table('t'); }
step convert { SELECT count(*) > 0 AS moved FROM prefixroute.convert_table('t', 'key', 'own', 3); }
step resize_concurrently { CALL prefixroute.resize_concurrently('t', 8); }
step pin_concurrently { CALL prefixroute.pin_concurrently('own', 't2', 3); }
step commit { COMMIT; }
step done { }

# Work on the model holds up no other tenant, whether the plan is made before or during it.
permutation t1 lock_model t2 commit
permutation lock_model t2 commit
permutation reindex_model t2 commit

# A statement that waited for its partition sees the new rows, and so do its STABLE functions.
permutation t1 reload t1 t2 commit
permutation t2_in_function reload t2_in_function commit

permutation t2 reindex t1 t2 commit
permutation t2 reindex_concurrently t2
permutation begin t2 reindex_concurrently t2 end done t2

permutation t2 detach t2 commit t1 attach t2
permutation begin t1 detach_concurrently t2 end done t2
permutation old t1 detach_concurrently t2 end done t2

# A run that waits for a move, and the next, find all the rows.
permutation t2 start resize t2 commit t2
permutation t2 start split t2 commit t2
permutation t2 start pin t2 commit t2 rebalance t2
permutation t2 start unpin t2 commit t2
permutation t2 start span t2 commit t2
permutation t2 pin start isolate t2 commit t2
permutation t2 start unconvert t2 commit t2 convert t2
permutation t2 resize_concurrently t2 pin_concurrently t2

# An older snapshot gets an error, not an empty answer.
permutation t2 old pin t2 end t2
