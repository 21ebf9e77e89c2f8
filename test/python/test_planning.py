"""Planning takes bounded memory, and needs nothing of the install script that 1.0 lacks."""
from planning_cases import (CONDITIONS, FILTERS, LISTED, PARTNERS, create_table, join,
                            planning_cost, scan)
from support import TestCase


class Planning(TestCase):
    def assert_memory(self, db, query, at_most):
        on, off = (planning_cost(db, query, enabled)[1] for enabled in (True, False))
        self.assertLessEqual(on / off, at_most, query)

    def test_memory_of_scans(self):
        db = self.database("planning")
        create_table(db, "flat", 64)
        create_table(db, "nested", 64, subpartitions=1)
        for table in "flat", "nested":
            for condition in FILTERS:
                self.assert_memory(db, scan(table, condition), 2)

    def test_memory_with_more_indexes(self):
        db = self.database("planning")
        create_table(db, "t", 64)
        db("""ALTER TABLE t ALTER fk SET NOT NULL; CREATE INDEX ON t (fk);
              CREATE INDEX ON t (prefixroute.prefix(key), n); ANALYZE t""")
        db("SET prefixroute.enable_binding = off")
        for condition in FILTERS:
            self.assert_memory(db, scan("t", condition), 2)

            # In order, a pattern takes two scans of each partition.
            self.assert_memory(
                db, f"SELECT note FROM t WHERE {FILTERS[condition]} ORDER BY n LIMIT 1", 3)

    def test_memory_of_joins(self):
        db = self.database("planning")
        create_table(db, "t", 32)
        for partitionwise in False, True:
            db(f"SET enable_partitionwise_join = {partitionwise}")
            for condition, shape in [("prefix", shape) for shape in PARTNERS] + [
                    ("foreign key", "star"), ("foreign key", "chain")]:
                self.assert_memory(db, join("t", 6, condition, shape, "a0.note = 't1'"), 2)

        # Each inner table gets a path for one outer table, whatever their number.
        db("SET enable_partitionwise_join = off; SET enable_hashjoin = off")
        for condition in CONDITIONS:
            self.assert_memory(db, join("t", 6, condition, "star"), 4)
        self.assert_memory(db, f"SELECT count(note) FROM t WHERE {LISTED}", 4)

    def test_large_value_is_not_kept_for_each_partition(self):
        db = self.database("planning")
        create_table(db, "t", 64)
        db("TRUNCATE t; SET enable_seqscan = off; SET jit = off")
        value = "(SELECT repeat('x', 1000000))"
        for condition in (f"key LIKE {value} || ':%'", f"key LIKE {value} || '%'",
                          f"key LIKE {value}", f"key ^@ {value}", f"key ^@ ({value} || 'x')"):
            db(f"BEGIN; DECLARE walk CURSOR FOR SELECT * FROM t WHERE {condition}; FETCH walk")
            held = db.value("SELECT sum(total_bytes) FROM pg_backend_memory_contexts")
            db("ROLLBACK")
            self.assertLess(held, 32e6, condition)

    def test_prepared_statements_across_the_update(self):
        db = self.database("planning", extension=False)
        db("CREATE EXTENSION prefixroute VERSION '1.0'")
        create_table(db, "t", 8)
        other = self.connect("planning")

        def check(session):
            for call in "by_pattern('t1')", "by_prefix('t1')", "by_constant":
                self.assertEqual(sorted(session.column(f"EXECUTE {call}")), ["t1:2", "t1:3"])
                scans = [line for line in session.column(f"EXPLAIN EXECUTE {call}")
                         if " on t_" in line and "Bitmap Index" not in line]
                self.assertEqual(len(scans), 1, call)

        for session in db, other:
            session("""SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off;
                       SET jit = off;
                       PREPARE by_pattern AS SELECT key FROM t WHERE key LIKE $1 || ':%';
                       PREPARE by_prefix AS SELECT key FROM t WHERE prefixroute.prefix(key) = $1;
                       PREPARE by_constant AS SELECT key FROM t WHERE key ^@ 't1:'""")
            check(session)
        db("BEGIN; ALTER EXTENSION prefixroute UPDATE")
        check(db)
        db("COMMIT")
        for session in db, other:
            check(session)
            session("DISCARD PLANS")
            check(session)
