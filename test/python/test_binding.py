"""Bound plans beside other extensions, other sessions and a small lock table."""
import os
import shutil
from pathlib import Path

from support import TestCase, run

TABLE = """
    CREATE TABLE t (key text COLLATE "C" PRIMARY KEY, n int)
        PARTITION BY HASH (key prefixroute.prefix_ops);
    SELECT prefixroute.create_partitions('t', {});
    INSERT INTO t SELECT format('t%s:%s', i % 20, i), i FROM generate_series(0, 199) i;
    ANALYZE t;
    SET plan_cache_mode = force_generic_plan;
    PREPARE q AS SELECT count(*) FROM t WHERE key LIKE $1"""


def leaf_of(db, tenant):
    return db.value("SELECT partition::text FROM prefixroute.locate('t', %s)", tenant + ":")


def tenant_apart_from(db, tenant):
    return next(f"t{i}" for i in range(20) if leaf_of(db, f"t{i}") != leaf_of(db, tenant))


class Binding(TestCase):
    def test_statistics_and_logged_plans(self):
        server = self.server("binding_observed", shared_preload_libraries="pg_stat_statements")
        db = self.database("observed", server)
        db(TABLE.format(8))
        db("""CREATE EXTENSION pg_stat_statements; LOAD 'auto_explain';
              SET auto_explain.log_min_duration = 0; SET auto_explain.log_analyze = on;
              SET auto_explain.log_level = notice""")
        for pattern, rows, tenants in ("t1:%", 10, ["t1"]), ("t2:%", 10, ["t2"]), ("t1%", 110, []):
            self.assertEqual(db.value("EXECUTE q(%s)", pattern), rows)
            plan = db.connection.notices[-1]
            self.assertEqual(plan.count("Scan on t_p"), len(tenants) or 8, plan)
            for tenant in tenants:
                self.assertIn(f" on {leaf_of(db, tenant)} ", plan)
        self.assertEqual(db("SELECT calls, rows FROM pg_stat_statements WHERE query ~ '^PREPARE'"),
                         [(3, 3)])

    def test_an_unbound_plan_cannot_run(self):
        build = Path(os.environ["SANDBOX"], "skip_hooks")
        build.mkdir()
        shutil.copy(Path(__file__).with_name("skip_hooks.c"), build)
        pg_config = os.environ["PG_CONFIG"]
        pgxs = run(pg_config, "--pgxs").strip()
        run("make", "-C", build, "-f", pgxs, f"PGXS={pgxs}", "MODULES=skip_hooks", "with_llvm=no",
            f"PG_CONFIG={pg_config}", env={**os.environ, "MAKEFLAGS": ""})
        db = self.database("unbound")
        db(TABLE.format(8))
        db(f"LOAD '{build}/skip_hooks'")
        self.assertEqual(db.sqlstate("EXECUTE q('t1:%')"), "55000")
        db("SET prefixroute.enable_binding = off")
        self.assertEqual(db.value("EXECUTE q('t1:%')"), 10)

    def test_first_queries_under_row_security_share_a_small_lock_table(self):
        server = self.server("binding_locks", max_locks_per_transaction=10, max_connections=40)
        db = self.database("locks", server)
        db(TABLE.format(32))
        db("""CREATE ROLE web; GRANT SELECT ON t TO web; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
              CREATE POLICY own ON t USING (prefixroute.prefix(key) = current_setting('app.t'))""")
        for number in range(20):
            client = self.connect("locks", server)
            self.assertEqual(client.value(
                f"SET ROLE web; SET app.t = 't{number}'; BEGIN; SELECT count(*) FROM t"), 10)
        self.assertEqual(db.value("""
            SELECT count(*) FROM pg_locks JOIN pg_class c ON c.oid = relation
             WHERE relispartition AND relkind = 'r'"""), 20)

    def test_an_index_that_is_too_new_for_a_transaction(self):
        # An index leaves out the row versions that a HOT update had replaced when it was built.
        db = self.database("too_new")
        db(TABLE.format(2))
        model, other = "t1", tenant_apart_from(db, "t1")
        db(f"INSERT INTO t SELECT '{model}:more:' || i, -1 FROM generate_series(1, 2000) i")
        db(f"UPDATE t SET n = 1000 WHERE key LIKE '{other}:%'")
        db(f"""ALTER TABLE t DROP CONSTRAINT t_pkey; CREATE INDEX ON {leaf_of(db, model)} (n);
               ANALYZE t; PREPARE by_n AS SELECT count(*) FROM t WHERE key ~ $1 AND n = $2""")
        db("SET enable_seqscan = off; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        writer = self.connect("too_new")
        writer(f"UPDATE t SET n = 2000 WHERE key LIKE '{other}:%'")
        writer(f"CREATE INDEX ON {leaf_of(writer, other)} (n)")
        self.assertIn("_n_idx", str(db(f"EXPLAIN EXECUTE by_n('^{model}:', 1000)")))
        self.assertEqual(db.value(f"EXECUTE by_n('^{other}:', 1000)"), 10)

    def test_a_foreign_leaf(self):
        db = self.database("foreign_leaf")
        db("""CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
              CREATE TABLE t (key text) PARTITION BY HASH (key prefixroute.prefix_ops);
              SELECT prefixroute.create_partitions('t', 2)""")
        leaf = leaf_of(db, "far")
        near = tenant_apart_from(db, "far")
        bound = db.value("SELECT pg_get_expr(relpartbound, oid) FROM pg_class "
                         "WHERE relname = %s", leaf)
        db(f"""DROP TABLE {leaf}; INSERT INTO t VALUES ('{near}:1');
               CREATE FOREIGN TABLE far PARTITION OF t {bound} SERVER files
                   OPTIONS (program 'echo far:1');
               PREPARE mine AS SELECT key FROM t WHERE key ^@ current_setting('app.t')""")
        for tenant in near, "far", near:
            self.assertEqual(db(f"SET app.t = '{tenant}:'; EXECUTE mine"), [(f"{tenant}:1",)])

    def test_an_sql_function_keeps_no_bound_plans(self):
        db = self.database("flat")
        db(TABLE.format(8))
        db("""CREATE FUNCTION rows_of(text) RETURNS bigint LANGUAGE sql
              RETURN (SELECT count(*) FROM t WHERE key LIKE $1)""")
        db("""CREATE FUNCTION memory() RETURNS numeric LANGUAGE plpgsql VOLATILE AS $$
              BEGIN RETURN (SELECT sum(total_bytes) FROM pg_backend_memory_contexts); END $$""")
        few, many = db.column("""
            SELECT memory() FROM generate_series(1, 3000) i
             WHERE rows_of(CASE WHEN i % 10 = 0 THEN 't1%' ELSE 't' || i % 20 || ':%' END)
                   * (i IN (101, 2901))::int > 0""")
        self.assertLess(many, few + 200_000)

    def test_explain_without_values(self):
        db = self.database("no_values")
        if db.connection.server_version < 160000:
            self.skipTest("EXPLAIN (GENERIC_PLAN) is new in 16")
        db(TABLE.format(8))
        db("INSERT INTO t SELECT 't3:more:' || i FROM generate_series(1, 2000) i; ANALYZE t")
        plan = str(db("EXPLAIN (GENERIC_PLAN) SELECT * FROM t WHERE key = $1"))
        self.assertEqual(plan.count(" on t_p"), 1, plan)
        self.assertIn(f" on {leaf_of(db, 't3')} ", plan)
