# A row that another session has changed is checked again by plans that we have shaped.
setup
{
    CREATE TABLE t (key text COLLATE "C" PRIMARY KEY, n int)
        PARTITION BY HASH (key prefixroute.prefix_ops);
    SELECT prefixroute.create_partitions('t', 1);
    INSERT INTO t SELECT format('t%s:%s', t, i), i FROM generate_series(1, 10) t, generate_series(1, 300) i;
    CREATE INDEX ON t (prefixroute.prefix(key), n);
    ANALYZE t;
}
teardown { DROP TABLE t; }

session client
setup
{
    SET plan_cache_mode = force_generic_plan;
    DEALLOCATE ALL;
    PREPARE first AS SELECT * FROM t WHERE key LIKE $1 ORDER BY n LIMIT 1 FOR UPDATE;
}
step fixed_pattern { EXECUTE first('t2:%'); }
step open_pattern { EXECUTE first('t2%'); }
step exact_range { SELECT * FROM t WHERE key LIKE 't2:%' ORDER BY key LIMIT 1 FOR UPDATE; }
step prefix_index { SELECT * FROM t WHERE key LIKE 't2:%' ORDER BY n LIMIT 1 FOR UPDATE; }
step bitmap { SET enable_indexscan = off; SET enable_seqscan = off; }
step reset { RESET enable_indexscan; RESET enable_seqscan; }

session other
setup { BEGIN; }
step stays { UPDATE t SET n = 0 WHERE key = 't2:1'; }
step leaves { UPDATE t SET key = 't3:new' WHERE key = 't2:1'; }
step commit { COMMIT; }

# Only one of a pattern's two scans may be given the row.
permutation stays fixed_pattern commit
permutation stays open_pattern commit

# These scans have no filter, and must still drop a row that now has another prefix.
permutation leaves exact_range commit
permutation leaves prefix_index commit
permutation bitmap leaves exact_range commit reset
