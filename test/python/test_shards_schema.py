"""Keys, indexes and constraints of a sharded table, and commands that maintain its shards."""
from shards import SHARDS, ShardTestCase
from support import run

CHECK = "SELECT problem FROM prefixroute.check_shards('{}')"
KEY = """SELECT indisvalid, indisunique, indisprimary FROM pg_index
          WHERE indexrelid = 'orders_pkey'::regclass"""


class Schema(ShardTestCase):
    def setUp(self):
        super().setUp()
        self.shard("orders")
        self.db("INSERT INTO orders SELECT format('t%s:%s', i % 9, i), i"
                "  FROM generate_series(1, 40) i")

    def problems(self, table="orders"):
        return self.db.column(CHECK.format(table))

    def on_shards(self, command):
        self.db("SELECT prefixroute.for_each_shard('orders', %s)", command)

    def test_the_primary_key_outlasts_new_partitions_and_a_dump(self):
        attach = "ALTER TABLE orders ATTACH PARTITION orders_p4_1 FOR VALUES WITH " \
                 "(MODULUS 4, REMAINDER 1)"
        self.db("ALTER TABLE orders DETACH PARTITION orders_p4_1")
        self.assert_refused(self.db, attach.replace("REMAINDER 1", "REMAINDER 2"), "42P17")
        self.assert_refused(self.db, "ALTER EVENT TRIGGER prefixroute_follow_shards DISABLE;"
                            + attach, "55000", "Enable the event trigger")
        self.db(attach)
        self.make_local("orders", 0)
        self.assertEqual(self.db(KEY), [(True, True, True)])
        self.assertEqual(len(self.db("SELECT * FROM orders GROUP BY key")), 40)

        coordinator = self.servers["coordinator"]
        restored = self.database("restored", coordinator, extension=False)
        run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-h", coordinator.dir, "restored",
            input=run("pg_dump", "-h", coordinator.dir, "app"))
        self.assertEqual(restored(KEY), [(True, True, True)])

        # It is not valid while a local partition does not enforce it.
        self.db("ALTER TABLE orders DROP CONSTRAINT orders_pkey;"
                "ALTER TABLE ONLY orders ADD PRIMARY KEY (key)")
        self.assertEqual(self.db(KEY), [(False, True, True)])

        # Core's refusal stands for a table that is not sharded.
        self.assert_refused(self.db, """
            CREATE TABLE own (key text PRIMARY KEY) PARTITION BY HASH (key prefixroute.prefix_ops);
            CREATE FOREIGN TABLE far PARTITION OF own FOR VALUES WITH (MODULUS 1, REMAINDER 0)
                SERVER east""", "42809")

    def test_a_constraint_needs_the_shards_first(self):
        for change in ["ADD CONSTRAINT small CHECK (n < 99)", "ALTER n SET NOT NULL",
                       "ADD a int NOT NULL DEFAULT 1", "ADD b int CHECK (b > 0)"]:
            command = "ALTER TABLE orders " + change
            self.assert_refused(self.db, command, "55000", "shards do not enforce")
            self.on_shards(command)
            self.db(command)
        self.assertEqual(self.problems(), [])
        self.shards["west"]("ALTER TABLE orders DROP CONSTRAINT small,"
                            "  ADD CONSTRAINT small CHECK (n < 999)")
        self.assertEqual(self.problems(), [
            "On server west, constraint small checks (n < 999), but should check (n < 99)."])

    def test_a_sharded_table_cannot_be_a_partition(self):
        self.db("CREATE TABLE above (LIKE orders) PARTITION BY RANGE (n)")
        attach = "ALTER TABLE above ATTACH PARTITION orders DEFAULT"
        self.assert_refused(self.db, attach, "0A000", "cannot be a partition")

        # A dump of one is restored, and can be read.
        self.db(f"SET check_function_bodies = off; {attach}")
        self.assertIn("is a partition", self.problems()[0])
        for sql in ["INSERT INTO above VALUES ('a:b', 1)", "UPDATE above SET n = 1",
                    "INSERT INTO above SELECT key || 'x', n FROM above",
                    "WITH gone AS (DELETE FROM above) SELECT"]:
            fresh = self.connect("app", self.servers["coordinator"])
            self.assert_refused(fresh, sql, "0A000", 'as a partition of "above"')
        self.assertEqual(self.db("SELECT count(*), sum(n) FROM above"), [(40, 820)])

    def test_an_index_is_built_on_the_shards(self):
        self.db("CREATE INDEX by_n ON orders (n DESC) WHERE key <> ' USING '")
        self.assertIn("prefixroute.index_shards('public.orders')", self.db.connection.notices[-1])
        body = "USING btree (n DESC) WHERE (key <> ' USING '::text)"
        self.assertEqual(self.problems(), [f"On server {name}, index by_n is missing: {body}."
                                           for name in SHARDS])
        build = "SELECT * FROM prefixroute.index_shards('orders')"
        self.assertEqual(self.db(build), [("east", "by_n"), ("west", "by_n")])
        self.assertEqual((self.db(build), self.problems()), ([], []))
        for shard in self.shards.values():
            self.assertEqual(shard.column("""SELECT indisvalid FROM pg_index
                                              WHERE indexrelid::regclass::text LIKE '%by_n'"""),
                             [True] * 3)

        self.shards["east"]("CREATE UNIQUE INDEX own ON orders (key, n)")
        self.assertEqual(self.problems(),
                         ["On server west, index own is missing: UNIQUE USING btree (key, n)."])

    def test_a_foreign_key_that_a_shard_lacks_is_reported(self):
        self.shard("lines", columns='o text COLLATE "C"', how="colocate_with => 'orders'")
        self.db("SELECT prefixroute.add_foreign_key('lines', 'o', 'orders')")
        self.assertEqual(self.problems("lines"), [])
        self.shards["west"]("ALTER TABLE lines DROP CONSTRAINT lines_o_fkey")
        self.assertEqual(self.problems("lines"), [
            "On server west, constraint lines_o_fkey is missing: "
            "FOREIGN KEY (o) REFERENCES public.orders(key)."])
        self.shards["east"]("ALTER TABLE lines DROP CONSTRAINT lines_o_fkey")
        self.assertEqual(self.problems("lines"), [
            f"On server {name}, the foreign key on column o is missing." for name in SHARDS])

    def test_advice_samples_the_keys_of_shards(self):
        self.db("INSERT INTO orders SELECT format('app:t%s:%s', i % 90, i)"
                "  FROM generate_series(1, 900) i")
        self.assertEqual(len(self.db("SELECT * FROM prefixroute.advise('orders')")), 1)
        some = "SELECT cardinality(prefixroute._some_keys('orders', 'key', 20000))"
        self.assertAlmostEqual(self.db.value(some), 470, delta=60)

    def test_commands_that_need_to_run_outside_a_transaction(self):
        self.assert_refused(self.db, "SELECT prefixroute.for_each_shard('orders', 'VACUUM orders')",
                            "25001", "maintain_shards")
        maintain = "SELECT * FROM prefixroute.maintain_shards('orders', %s)"
        self.assertEqual(self.db(maintain, "VACUUM orders"), [(name, "VACUUM") for name in SHARDS])
        self.assertEqual(self.db(maintain, "CREATE INDEX CONCURRENTLY ON {partition} (n)"),
                         [(name, "CREATE INDEX") for name in SHARDS * 2])
        for shard in self.shards.values():
            self.assertEqual(shard.column("""SELECT pg_stat_get_vacuum_count(relid)
                                               FROM pg_partition_tree('orders') WHERE isleaf"""),
                             [1, 1])
        self.db("CREATE INDEX ON orders (n)")
        self.assertEqual(self.problems(), [])
        self.assertEqual(self.db.sqlstate(maintain, "VACUUM missing"), "42P01")
        self.db("SET ROLE pg_monitor")
        self.assertEqual(self.db.sqlstate(maintain, "VACUUM orders"), "42501")
