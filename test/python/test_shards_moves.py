"""shard_table, move_partition and rebalance_shards: what arrives, and what is refused."""
import re

from moving import Background, wait_until
from placing import PlacementTestCase, Writers
from support import create_rule

SHARD = "shard_table('orders', '{east, west}')"
DRY_RUN = "shard_table('orders', '{east, west}', dry_run => true)"


class Placement(PlacementTestCase):
    def test_a_family_goes_to_shards_and_comes_back_as_it_was(self):
        self.family()
        before = self.inventories()[0]
        self.call(SHARD)
        self.assertEqual(self.places(), ["east", "west"] * 2)
        self.assert_whole()
        self.call("move_partition('lines_p4_0', 'west')")
        self.call("move_partition('orders_p4_1', NULL)")
        self.assertEqual(self.places(), ["west", None, "east", "west"])
        self.assert_whole()
        self.call("rebalance_shards('orders', '{NULL}')")
        self.assert_whole()
        self.assertEqual(self.inventories()[0], before)
        self.assertEqual(self.db("SELECT kind, state, rows_copied > 0 FROM prefixroute.moves"), [
            (kind, "done", True)
            for kind in ["shard_table", *["move_partition"] * 2, "rebalance_shards"]])

    def test_a_partly_sharded_family_keeps_its_constraints_through_dumps(self):
        self.family(3)
        self.call("move_partition('orders_p3_0', 'east')")
        for name in "coordinator", "east":
            self.restore(name, "app")
        self.db, self.shards["east"] = self.session(), self.session("east")
        self.assert_whole()

        # To the foreign key between two local leaves, this would be a delete, and cascade.
        one, other = self.db.column("""SELECT min(key) FROM orders_p3_1 UNION ALL
                                       SELECT min(key) FROM orders_p3_2""")
        self.assert_refused(
            self.db, f"UPDATE orders SET key = '{other}x', code = NULL WHERE key = '{one}'",
            "23514", "belongs in another partition")
        self.call("move_partition('orders_p3_0', NULL)")
        self.assert_whole()
        self.assertEqual(self.db.column("SELECT name FROM prefixroute.unique_keys"), ["one_code"])

    def test_odd_names_values_and_objects_arrive(self):
        for session in [self.db, *self.shards.values()]:
            session("CREATE TYPE mood AS ENUM ('ok', 'sad')")
        table = '"A b"."T%s\'"'
        self.db(f"""
            CREATE SCHEMA "A b"; CREATE SCHEMA "R's";
            SELECT prefixroute.create_rule('"R''s"."O;wn"', delimiter => '\\');
            CREATE TABLE {table} (
                gone int, "K $1" varchar(30) PRIMARY KEY, id int GENERATED ALWAYS AS IDENTITY,
                up varchar(30) REFERENCES {table} DEFERRABLE INITIALLY DEFERRED,
                body text, raw bytea, x float8, at timestamptz, span interval, moods mood[],
                day date DEFAULT '2020-03-04' CHECK (day > '2001-02-03'),
                twice int GENERATED ALWAYS AS (2 * id) STORED, UNIQUE ("K $1", day))
                PARTITION BY HASH ("K $1" "R's"."O;wn_ops");
            ALTER TABLE {table} DROP gone; CREATE INDEX ON {table} (x) WHERE day > '2020-01-02'""")
        self.db("SELECT prefixroute.create_partitions(%s, 2, schema => 'R''s')", table)
        self.db("SELECT prefixroute.add_foreign_key(%s, 'up', %s)", table, table)
        self.db(f"""
            INSERT INTO {table} ("K $1", body, raw, x, at, span, moods)
            SELECT i % 7 || '\\"é,' || i, (ARRAY[E'\\t\\n\\r\\\\.', '\\N', '\\.', '', NULL,
                                                 repeat(md5(i::text), 20000)])[1 + i % 6],
                   '\\x005c0a', pi() / i, '1999-02-03 04:05:06.7+08', '-1 day -2 s', '{{ok,NULL}}'
              FROM generate_series(1, 40) i;
            UPDATE {table} SET up = "K $1" WHERE id < 9""")
        reader = self.session()
        rows = f"SELECT md5(t::text) FROM {table} t ORDER BY id"
        definition = f"""
            SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = {'%s'}::regclass
               AND conparentid = 0 ORDER BY 1"""
        before = reader(rows), reader(definition, table)
        self.db("""SET DateStyle = 'SQL, DMY'; SET IntervalStyle = sql_standard;
                   SET extra_float_digits = -3; SET search_path = ''; SET bytea_output = escape;
                   SET quote_all_identifiers = on; SET TimeZone = 'Asia/Kolkata'""")
        self.call("shard_table(%s, '{east, west}')", table)
        self.assertEqual(reader(rows), before[0])
        self.assertEqual(reader("SELECT * FROM prefixroute.check_shards(%s)", table), [])
        self.assertEqual(self.shards["east"].value("""
            SELECT count(*) FROM pg_indexes WHERE indexdef ~ 'day > .2020-01-02'"""), 2)
        reader("BEGIN")
        self.assertEqual(reader(f"""INSERT INTO {table} ("K $1", up) VALUES ('a\\1', 'a\\none')
                                    RETURNING id, twice"""), [(41, 82)])
        self.assert_refused(reader, "COMMIT", "23503")
        self.call("rebalance_shards(%s, '{NULL}')", table)
        self.assertEqual((reader(rows), reader(definition, table)), before)

    def test_roles_policies_and_triggers_go_on(self):
        self.family(2)
        for session in [self.db, *self.shards.values()]:
            session("DROP ROLE IF EXISTS guarded; CREATE ROLE guarded LOGIN PASSWORD 'sesame'")
        self.db("""
            GRANT SELECT, UPDATE ON orders TO guarded;
            ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
            CREATE POLICY one ON orders USING (key LIKE 't1:%');
            CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN NEW.n := -1; RETURN NEW; END';
            CREATE TRIGGER stamp BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION stamp();
            CREATE USER MAPPING FOR guarded SERVER east
                OPTIONS (user 'guarded', password 'sesame')""")
        self.assertRegex(self.call(DRY_RUN)[0], 'server "west" has no user mapping .* guarded')
        self.call("shard_table('orders', '{east}')")
        self.db("SET ROLE guarded")
        self.assertEqual(self.db.column("UPDATE orders SET n = 5 RETURNING n"), [-1] * 50)
        self.assert_refused(self.db, "TABLE orders_p2_0", "42501")
        for call in ["move_partition('orders_p2_0', NULL)", "rebalance_shards('orders', '{NULL}')"]:
            self.assert_refused(self.db, f"CALL prefixroute.{call}", "42501", "needs a superuser")

    def test_a_dry_run_tells_the_steps_and_changes_nothing(self):
        self.family()
        before = self.inventories()
        told = self.call(DRY_RUN)
        self.assertEqual(len(told), 4)
        self.assertRegex(told[1], "would move public.orders_p4_1 from the coordinator to server "
                                  "west\nDETAIL: .* of public.orders, public.lines: [0-9]+ kB")
        self.assertEqual(len(self.call("move_partition('orders_p4_0', 'east', true)")), 1)
        self.assertEqual(len(self.call("rebalance_shards('orders', '{east}', true)")), 4)
        self.assertIn("no partition", self.call("move_partition('orders_p4_0', NULL, true)")[0])
        self.assertEqual((self.inventories(), self.db("TABLE prefixroute.moves")), (before, []))

    def test_rebalancing_goes_by_size_and_moves_little(self):
        for sizes, homes, count, expected in [
                ([9] * 6, [1, 2] * 3, 2, [1, 2] * 3),
                ([9] * 6, [1, 2] * 3, 3, [3, 3, 1, 2, 1, 2]),
                ([9] * 6, [1, 2, None] * 2, 2, [1, 2, 1, 1, 2, 2]),
                ([30, 10, 10, 10], [1] * 4, 2, [2, 1, 1, 1]),
                ([100, 1, 100], [1, 1, 2], 2, [1, 1, 2]),
                ([0, 0], [None, None], 2, [1, 1])]:
            self.assertEqual(self.db.value("SELECT prefixroute._even_out(%s, %s::int[], %s)",
                                           sizes, homes, count), expected)

    def test_a_stale_coordinator_and_an_old_snapshot_get_errors(self):
        self.family(2)
        self.call(SHARD)
        tenant = self.tenant_on("east")
        stale = self.restore("coordinator", "stale")
        count = f"SELECT count(*) FROM orders WHERE key ^@ '{tenant}:'"
        self.assertEqual(stale.value(count), 50)

        # These sessions on the target have a snapshot, and have not loaded the library.
        self.shards["west"]("CREATE TABLE other ()")
        self.db("CREATE FOREIGN TABLE other () SERVER west")
        early = {statement: self.session() for statement in [
            count, f"DELETE FROM orders WHERE key ^@ '{tenant}:'"]}
        for session in early.values():
            session("BEGIN; TABLE other")
        self.call("move_partition('orders_p2_0', 'west')")
        for statement, session in early.items():
            self.assert_refused(session, statement, "40001")
            session("ROLLBACK")
            self.assert_refused(stale, statement, "42P01")
        self.assert_refused(stale, f"INSERT INTO orders VALUES ('{tenant}:new')", "42P01")
        self.assert_refused(stale, "CALL prefixroute.move_partition('orders_p2_1', 'east')",
                            "55000", "On server west")
        self.assert_whole()

    def test_an_old_snapshot_cannot_read_a_moved_partition_by_name(self):
        self.family(2)
        self.call("move_partition('orders_p2_0', 'east')")
        count = self.db.value("SELECT count(*) FROM orders_p2_0")
        querying, copying, waiting = self.session(), self.session(), self.session()
        for session in copying, waiting:
            session("LOAD 'prefixroute'")
        for session in querying, copying:
            session("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        self.call("move_partition('orders_p2_0', NULL)")
        self.assert_refused(querying, "TABLE orders_p2_0", "40001")
        self.assert_refused(copying, "COPY orders_p2_0 TO '/dev/null'", "40001")

        # In READ COMMITTED, a COPY that has waited for a move reads what that left.
        self.db("BEGIN; SELECT prefixroute.resize('orders', 1)")
        self.db("SELECT prefixroute.resize('orders', 2)")
        copy = Background(waiting, "COPY orders_p2_0 TO '/dev/null'")
        wait_until(lambda: copy.waits_for(self.db))
        self.db("COMMIT")
        copy.finish()
        self.assertEqual(waiting.cursor.rowcount, count)

        self.db("DROP TABLE lines; SELECT prefixroute.unconvert_table('orders')")
        self.assertEqual(self.db("TABLE pg_statistic_ext"), [])


class Reshaping(PlacementTestCase):
    def test_a_large_tenant_gets_its_own_server(self):
        self.family(2)
        self.db("INSERT INTO orders SELECT 't1:big:' || i FROM generate_series(1, 3000) i")
        self.rows = self.contents()
        self.call("shard_table('orders', '{east}')")
        self.call("isolate_concurrently('orders', 't1')")
        self.call("move_partition(prefixroute.partition_of('orders', 't1:'), 'west')")
        self.assertEqual(self.shards["west"]("SELECT own(key), count(*) FROM orders GROUP BY 1"),
                         [("t1", 3050)])
        self.assert_whole()

    def test_no_writer_fails_through_sharding_splits_pins_and_resizes(self):
        self.family(3)
        with Writers(self.servers["coordinator"]) as writers:
            self.call("shard_table('orders', '{east, west, NULL}')")
            tenant = self.tenant_on("east")
            old_map = self.db.value("SELECT prefixroute.routing_map('orders')")
            for call, server in [(f"pin_concurrently('own', '{tenant}', 1)", "west"),
                                 ("split_partition_concurrently('orders_p3_1')", "west"),
                                 (f"pin_concurrently('own', '{tenant}', 2)", None),
                                 ("resize_concurrently('orders', 2)", "east")]:
                self.call(call)
                self.assertEqual(self.server_of(tenant), server)
                writers.advance()
                # A client with the first map must not find a table that has lost its tenant.
                self.assert_refused(self.shards["east"],
                                    f"TABLE {old_map['partitions'][0]['name']}", "42P01")
        self.assertEqual([[row for row in rows if ":w" not in row[0]] for rows in self.contents()],
                         self.rows)
        self.assert_sound()
        self.assert_constraints_hold()
        self.assert_refused(self.db, "CALL prefixroute.set_span_concurrently('own', 't1', 1)",
                            "55000", "cannot be kept under a span")

    def test_a_table_that_was_created_on_shards(self):
        create_rule(self.db, "own")
        self.shard("orders", "own", how="2, servers => '{east, west}'")
        self.shard("lines", "own", how="colocate_with => 'orders'")
        self.db("INSERT INTO orders SELECT 't1:' || i FROM generate_series(1, 200) i")
        rows = self.contents()
        self.call("set_span_concurrently('own', 't1', 1)")
        self.assertTrue(all(shard("TABLE orders") for shard in self.shards.values()))
        self.call("rebalance_shards('orders', '{west}')")
        self.assertEqual(self.shards["east"].value("SELECT to_regclass('orders')"), None)
        self.assertEqual(self.contents(), rows)
        self.assert_sound()


class Refusals(PlacementTestCase):
    def test_what_a_sharded_table_cannot_keep(self):
        self.family(2)
        self.db("""CREATE TABLE plain (key text PRIMARY KEY);
                   CREATE FUNCTION noop() RETURNS trigger LANGUAGE plpgsql
                       AS 'BEGIN RETURN NULL; END'""")
        for change, words in [
                ("SELECT prefixroute.add_unique('orders', '{n}')", "has a key table"),
                ("SELECT prefixroute.create_feed('f', 'lines')", "has change feed"),
                ("CREATE PUBLICATION p FOR TABLE lines", "Publication p includes"),
                ("ALTER TABLE plain ADD FOREIGN KEY (key) REFERENCES orders", "not colocated"),
                ("ALTER TABLE lines ADD o text REFERENCES plain", "not colocated"),
                ("ALTER TABLE lines ADD o text REFERENCES orders", "can lead to another prefix"),
                ("ALTER TABLE lines DROP CONSTRAINT lines_pkey", "needs a primary key"),
                ("ALTER TABLE orders ADD CHECK (n > 5) NOT VALID", "is not validated"),
                ("ALTER TABLE orders_p2_1 ADD CHECK (n >= 0)", "of its own"),
                ("CREATE VIEW v AS TABLE orders_p2_1", "is needed by"),
                ("CREATE TRIGGER t AFTER DELETE ON lines FOR EACH ROW EXECUTE FUNCTION noop()",
                 "would miss the changes"),
                ("""CREATE TRIGGER t AFTER INSERT ON orders REFERENCING NEW TABLE n
                        EXECUTE FUNCTION noop()""", "has a transition table"),
                ("CREATE TYPE mood AS ENUM (); ALTER TABLE lines ADD m mood",
                 'On server east: The tables cannot be created: type "public.mood"')]:
            with self.subTest(change):
                self.assert_refused(self.db, f"BEGIN; {change}; CALL prefixroute.{DRY_RUN}",
                                    "55000", words)
            self.db("ROLLBACK")

        # The real call raises the same, before it has made anything.
        self.db("SELECT prefixroute.create_feed('f', 'lines')")
        self.shards["west"]("CREATE TABLE orders (key text)")
        before = self.inventories()
        shown = self.assert_refused(self.db, f"CALL prefixroute.{SHARD}", "55000", "change feed")
        self.assertIn("On server west, column n is missing", shown)
        self.stop("west")
        self.assert_refused(self.db, f"CALL prefixroute.{SHARD}", "08001", 'server "west"')
        self.start("west")
        self.assertEqual((self.inventories(), self.db("TABLE prefixroute.moves")), (before, []))

    def test_a_name_that_means_something_else_on_the_target(self):
        function = "CREATE FUNCTION {}(int) RETURNS int IMMUTABLE LANGUAGE sql {}".format
        # What the error names, its definition, and the words that differ on the two servers.
        objects = [
            ("type public.pair", "CREATE TYPE pair AS (%s)", "a int, b int", "b int, a int"),
            ("type public.mood", "CREATE TYPE mood AS ENUM (%s)", "'a', 'b'", "'b', 'a'"),
            ("type public.price", "CREATE DOMAIN price AS numeric(9, %s)", "4", "2"),
            ("type public.low", "CREATE DOMAIN low AS int CHECK (VALUE < %s)", "9", "99"),
            ("type public.span", "CREATE TYPE span AS RANGE (subtype = %s)", "float8", "float4"),
            ("text search configuration public.words",
             "CREATE TEXT SEARCH CONFIGURATION words (COPY = %s)", "english", "simple"),
            *[(f"function public.{name}(integer)", function(name, "RETURN $1 * %s"), "2", "3")
              for name in ["stored", "fills", "indexed", "checked", "called", "negated"]]]
        common = f"""{function("caller", "AS 'SELECT public.CALLED($1)'")};
                     CREATE OPERATOR !!! (RIGHTARG = int, FUNCTION = negated);
                     CREATE TYPE nest AS (p price[], l low)"""
        self.family(2)
        for session, side in (self.db, 0), (self.shards["east"], 1), (self.shards["west"], 0):
            session(";".join(sql % words[side] for _, sql, *words in objects) + ";" + common)
        self.db("""
            ALTER TABLE orders ADD p pair, ADD m mood[], ADD x nest, ADD s span,
                ADD d int DEFAULT fills(1), ADD CHECK (checked(n) >= !!! 0),
                ADD g int GENERATED ALWAYS AS (stored(n) + caller(n)) STORED;
            CREATE INDEX ON orders_p2_0 (indexed(n), to_tsvector('words', code))""")
        move = "CALL prefixroute.move_partition('orders_p2_{}', '{}')".format
        shown = self.assert_refused(self.db, move(0, "east"), "55000")
        self.assertCountEqual(re.findall("On server east: The definition of (.*) is not", shown),
                              [name for name, *_ in objects] + ["type public.span_multirange"])
        self.assertEqual(self.db("TABLE prefixroute.moves"), [])

        # The same goes for the expressions of a table that the target has already.
        self.db(move(0, "west"))
        self.shards["west"]("""
            ALTER TABLE orders DROP g, ADD g int GENERATED ALWAYS AS (n) STORED,
                DROP CONSTRAINT orders_n_check, ADD CONSTRAINT orders_n_check CHECK (n > -5)""")
        shown = self.assert_refused(self.db, move(1, "west"), "55000", "column g of table")
        self.assertIn("definition of constraint orders_n_check", shown)

    def test_bad_arguments(self):
        self.family(2)
        for call, sqlstate in [
                ("shard_table(NULL, '{east}')", "22004"), ("shard_table('orders', NULL)", "22004"),
                ("shard_table('orders', '{east}', NULL)", "22004"),
                ("shard_table('orders', '{}')", "22023"),
                ("shard_table('orders', '{east, east}')", "22023"),
                ("shard_table('orders', '{east, west, NULL}')", "22023"),
                ("shard_table('orders', '{south}')", "42704"),
                ("shard_table('orders_p2_0', '{east}')", "42809"),
                ("move_partition('orders', 'east')", "42809"),
                ("move_partition(NULL, 'east')", "22004"),
                ("move_partition('orders_p2_0', 'south')", "42704"),
                ("rebalance_shards('orders', '{NULL, NULL}')", "22023")]:
            self.assert_refused(self.db, f"CALL prefixroute.{call}", sqlstate)
        self.assert_refused(self.db, f"BEGIN; CALL prefixroute.{SHARD}", "25001")
