# A bound plan meets another session's writes.  Tenant tN is in partition N.
setup
{
    SELECT prefixroute.create_rule('own');
    SELECT prefixroute.pin('own', 't' || i, i) FROM generate_series(0, 3) i;
    CREATE TABLE t (key text COLLATE "C" PRIMARY KEY, n int) PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('t', 4);
    INSERT INTO t SELECT format('t%s:%s', i % 4, i), 0 FROM generate_series(0, 11) i;
    CREATE TABLE child (fk text COLLATE "C" REFERENCES t ON DELETE CASCADE);
}
teardown { DROP TABLE child, t; SELECT prefixroute.drop_rule('own'); }

session client
setup
{
    SET plan_cache_mode = force_generic_plan;
    SET enable_seqscan = off;
    DEALLOCATE ALL;
    PREPARE add AS UPDATE t SET n = n + 1 WHERE key = $1 AND n < 50 RETURNING *;
    PREPARE lock AS SELECT a.*, b.n FROM t a JOIN t b ON own(b.key) = own(a.key) AND b.key <> a.key
                     WHERE a.key = $1 FOR UPDATE OF a;
    PREPARE remove AS DELETE FROM t WHERE key LIKE $1 AND n < 50 RETURNING *;
    SELECT count(*) FROM t;
}
step add { EXECUTE add('t2:2'); }
step lock { EXECUTE lock('t2:2'); }
step remove { EXECUTE remove('t2:%'); }
step refer { INSERT INTO child VALUES ('t2:2'); }

session other
setup { BEGIN; }
step raise_by_10 { UPDATE t SET n = n + 10 WHERE key = 't2:2'; }
step raise_by_90 { UPDATE t SET n = n + 90 WHERE key = 't2:2'; }
step change_partition { UPDATE t SET key = 't3:new' WHERE key = 't2:2'; }
step delete { DELETE FROM t WHERE key = 't2:2'; }
step commit { COMMIT; }

# The row is checked again in its new version, in the bound partition.
permutation raise_by_10 add commit
permutation raise_by_90 add commit
permutation raise_by_10 lock commit
permutation raise_by_90 remove commit

# These fail as they do on any partitioned table.
permutation change_partition add commit
permutation change_partition lock commit
permutation delete refer commit
