# A reader whose snapshot is older than a move gets the right rows or 40001.
setup
{
    SELECT prefixroute.create_rule('own');
    CREATE TABLE t (key text PRIMARY KEY) PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('t', 4);
    INSERT INTO t SELECT format('t%s:%s', i % 10, i) FROM generate_series(1, 100) i;
    CREATE TABLE plain AS TABLE t;
    CREATE TABLE child (fk text REFERENCES t);
    CREATE FUNCTION count_later() RETURNS bigint STABLE LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM pg_advisory_xact_lock(1);
        RETURN (SELECT count(*) FROM t WHERE key LIKE 't1:%');
    END $$;
}
teardown
{
    DROP TABLE child, t, plain;
    DROP FUNCTION count_later;
    SELECT prefixroute.drop_rule('own');
}

session reader
setup { SET client_min_messages = warning; }
step old { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS snapshot; }
step tenant { SELECT count(*) FROM t WHERE key LIKE 't1:%'; }
step converted { SELECT count(*) FROM plain; }
step by_leaf { SELECT * FROM prefixroute.for_each_partition('t', U&'SELECT count(*) FROM \007Bpartition\007D', 't1'); }
step refer { INSERT INTO child VALUES ('t1:1'); }
step remove { DELETE FROM t WHERE key = 't1:1'; }
step in_function { SELECT count_later(); }
step end { ROLLBACK; }

session mover
setup { SET client_min_messages = warning; }
step begin { BEGIN; SELECT pg_advisory_xact_lock(1); }
step span { SELECT count(*) > 0 AS moved FROM prefixroute.set_span('own', 't1', 3); }
step resize { SELECT count(*) > 0 AS moved FROM prefixroute.resize('t', 5); }
step convert { SELECT count(*) > 0 AS moved FROM prefixroute.convert_table('plain', 'key', 'prefix', 3); }
step commit { COMMIT; }
step rollback { ROLLBACK; }

permutation old span tenant end tenant
permutation old tenant end old span tenant end
permutation old resize tenant end tenant
permutation old convert tenant converted end converted
permutation old resize by_leaf end by_leaf
permutation old span refer end refer
permutation old span remove end

# A move that rolls back harms no one.
permutation old begin span tenant rollback end

# READ COMMITTED waits and then reads rightly, but a stable function keeps its old snapshot.
permutation begin span tenant commit
permutation begin resize tenant commit
permutation begin convert converted commit
permutation begin in_function span commit
