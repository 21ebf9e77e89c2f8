# Writers, other moves and new tables that race with a move.
setup
{
    SELECT prefixroute.create_rule('own');
    CREATE TABLE t (key text PRIMARY KEY) PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('t', 4);
    INSERT INTO t SELECT format('t%s:%s', i % 10, i) FROM generate_series(1, 100) i;
}
teardown
{
    DROP TABLE IF EXISTS t, late;
    SELECT prefixroute.drop_rule('own');
}

session writer
setup
{
    SET client_min_messages = warning;
    SET plan_cache_mode = force_generic_plan;
    PREPARE upsert AS INSERT INTO t SELECT format('t1:%s', i) FROM generate_series(1, 20) i ON CONFLICT DO NOTHING;
}
step w_begin { BEGIN; }
step w_upsert { EXECUTE upsert; }
step w_create
{
    CREATE TABLE late (key text) PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('late', 3);
    INSERT INTO late SELECT format('t1:%s', i) FROM generate_series(1, 20) i;
}
step w_pin { SELECT count(*) > 0 AS moved FROM prefixroute.pin('own', 't2', 1001); }
step w_resize { SELECT count(*) > 0 AS moved FROM prefixroute.resize('t', 7); }
step w_commit { COMMIT; }
teardown { DEALLOCATE ALL; }

session mover
setup { SET client_min_messages = warning; RESET lock_timeout; }
step m_begin { BEGIN; }
step m_impatient { SET lock_timeout = '20ms'; }
step m_span { SELECT count(*) > 0 AS moved FROM prefixroute.set_span('own', 't1', 3); }
step m_resize { SELECT count(*) > 0 AS moved FROM prefixroute.resize('t', 5); }
step m_commit { COMMIT; }
step m_done { }

session checker
step check
{
    SELECT tbl, partitions, (SELECT count(*) FROM prefixroute.verify(tbl)) AS misplaced,
           (SELECT sum(rows) FROM prefixroute.distribution(tbl)) AS rows,
           (SELECT count(*) FROM prefixroute.overrides) AS overrides
      FROM prefixroute.routed_tables ORDER BY tbl::text;
}

# A session that has routed by the old rule, and cached its plan, must not store a key twice.
permutation w_upsert m_span w_upsert check
permutation w_upsert m_begin m_span w_upsert m_commit check
permutation w_upsert m_begin m_resize w_upsert m_commit check

# A move waits for a writer, and takes its rows along.
permutation w_begin w_upsert m_span w_commit check
permutation w_begin w_upsert m_resize w_commit check
permutation w_begin w_upsert m_impatient m_span(*) m_done m_resize(*) m_done w_commit check

# A table that is being created is not left behind.
permutation w_begin w_create m_span w_commit check
permutation m_begin m_span w_create m_commit check

# Two moves take turns, and neither loses the other's work.
permutation m_begin m_span w_pin m_commit check
permutation m_begin m_span w_resize m_commit check
permutation m_begin m_resize w_pin m_commit check
permutation m_begin m_resize w_resize m_commit check
