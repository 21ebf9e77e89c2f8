"""A sharded table works while its servers are updated from 1.0, one at a time."""
from shards import SHARDS, ShardTestCase

UPDATE = "ALTER EXTENSION prefixroute UPDATE"
CHECK = "SELECT * FROM prefixroute.check_shards('orders')"
REPLICATE = "SELECT prefixroute.replicate_reference('{}', '{{east, west}}')"


class RollingUpdate(ShardTestCase):
    def setUp(self):
        super().setUp()
        for session in [self.db, *self.shards.values()]:
            session("DROP EXTENSION prefixroute; CREATE EXTENSION prefixroute VERSION '1.0'")
        self.db("SELECT prefixroute.create_rule('tenant')")
        self.shard("orders", "tenant")
        self.shard("lines", "tenant", "a text, b text, c text", how="colocate_with => 'orders'")
        for name in ("a", "b", "c"):
            self.db(f"CREATE TABLE reference_{name} (code text PRIMARY KEY)")
            self.db(REPLICATE.format(f"reference_{name}"))
        self.rows = 0

    def tearDown(self):
        self.db("SELECT prefixroute.drop_reference(tbl) FROM prefixroute.reference_copies")
        super().tearDown()

    def assert_works_on_any_mix(self, step):
        self.db("INSERT INTO orders SELECT format('t%%s:%%s', i, %s), i"
                "  FROM generate_series(1, 20) i", step)
        self.db("UPDATE orders SET n = n + 1 WHERE tenant(key) = 't1'")
        self.db("DELETE FROM orders WHERE key = %s", f"t2:{step}")
        self.rows += 19
        self.assert_found_by_key(self.db, "orders", self.rows)
        grouped = "SELECT tenant(key), count(*) FROM orders GROUP BY 1"
        self.assertEqual(sum(count for _, count in self.db(grouped)), self.rows)
        self.assertIn("prefix_by", self.remote_sql(grouped)[0])

        self.assertEqual(self.db("SELECT sum(rows), count(bytes)"
                                 "  FROM prefixroute.distribution('orders')"), [(self.rows, 4)])
        for call in ("for_each_shard('orders', 'SELECT count(*) FROM orders')",
                     "for_each_partition('orders', 'SELECT count(*) FROM {partition}',"
                     " on_shard => true)"):
            self.assertEqual(self.db.value(f"SELECT sum(result::int) FROM prefixroute.{call}"),
                             self.rows)
        self.db("SELECT prefixroute.add_foreign_key('lines', %s, 'orders')", step)
        self.assert_refused(self.db, f"INSERT INTO lines (key, {step}) VALUES ('t1:l', 't1:no')",
                            "23503")

        self.db(f"INSERT INTO reference_{step} VALUES ('pe')")
        self.assert_copies_follow(f"TABLE reference_{step}")
        self.assertEqual(self.db.value(f"SELECT prefixroute.drop_reference('reference_{step}')"), 2)

    def assert_everything_works(self, step):
        self.assert_works_on_any_mix(step)
        self.assertEqual(self.db(CHECK), [])
        self.shards["west"]("ALTER TABLE orders ADD stray integer")
        self.assertIn("column stray is integer", self.db(CHECK)[0][1])
        self.shards["west"]("ALTER TABLE orders DROP stray")

        self.db(f"CREATE SCHEMA {step}; SELECT prefixroute.create_rule('{step}.own')")
        self.shard(f"{step}.more", f"{step}.own")
        self.db(f"INSERT INTO {step}.more TABLE orders")
        self.assert_found_by_key(self.db, f"{step}.more", self.rows)
        self.assertEqual(self.db.value(REPLICATE.format(f"reference_{step}")), 2)
        self.assert_copies_follow(f"TABLE reference_{step}")
        self.db(f"SELECT prefixroute.drop_reference('reference_{step}')")

    def test_coordinator_first(self):
        drain = "CALL prefixroute.rebalance_shards('orders', '{west}')"
        for step, session in zip("abc", [self.db, *self.shards.values()]):
            if step == "c":
                self.assert_refused(self.db, drain, "55000", "does not speak protocol 2")
            session(UPDATE)
            self.assert_everything_works(step)
        self.db(drain)
        self.assert_found_by_key(self.shards["west"], "orders", self.rows)

    def test_coordinator_last(self):
        for count, (step, name) in enumerate(zip("ab", SHARDS), 1):
            self.shards[name](UPDATE)
            self.assert_works_on_any_mix(step)

            # Version 1.0 insists on its own version for these.
            self.assertEqual([server for server, _ in self.db(CHECK)], SHARDS[:count])
            self.assert_refused(self.db, REPLICATE.format(f"reference_{step}"), "55000", "is 1.1")
            self.assert_refused(self.db, """
                CREATE TABLE more (key text) PARTITION BY HASH (key tenant_ops);
                SELECT prefixroute.create_partitions('more', colocate_with => 'orders')""",
                                "55000", "is 1.1")
        self.db(UPDATE)
        self.assert_everything_works("c")
