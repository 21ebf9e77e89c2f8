"""Creating a sharded table, writing to it, and looking after it."""
import json
import re

from shards import SHARDS, ShardTestCase
from support import ROOT, create_rule, run

FILL = """INSERT INTO {} (key, n) SELECT format('t%s:o:%s', i % 40, i), i
          FROM generate_series(1, 400) i"""
CREATE = "SELECT prefixroute.create_partitions('orders', 4, servers => '{east, west}')"
RELATIONS = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace"


class Creation(ShardTestCase):
    def parent(self, rule="prefixroute.prefix", key='key text COLLATE "C"'):
        self.db(f"CREATE TABLE orders ({key}, n integer) PARTITION BY HASH (key {rule}_ops)")

    def assert_nothing_made(self):
        self.assertEqual(self.db.value("SELECT partitions FROM prefixroute.routed_tables"), 0)
        self.assertEqual(self.shards["east"].value(RELATIONS), 0)
        self.assertIsNone(self.db.value("SELECT tools.dblink_get_connections()"))

    def test_a_shard_gets_the_rule_the_table_and_its_leaves(self):
        self.db('CREATE SCHEMA "R\'s"; CREATE SCHEMA "A b"; SET DateStyle = \'SQL, DMY\'')
        self.db("""SELECT prefixroute.create_rule('"R''s"."O;wn"', delimiter => '''\\');
                   SELECT prefixroute.pin('"R''s"."O;wn"', 'vip', 18446744073709551615)""")
        table = '"A b"."T%s"'
        self.db(f"""CREATE TABLE {table} (
                        gone int, "K y" varchar(30) COLLATE "C", id serial,
                        day date DEFAULT '2020-03-04', n int NOT NULL CHECK (n > 0),
                        twice int GENERATED ALWAYS AS (2 * n) STORED)
                    PARTITION BY HASH ("K y" "R's"."O;wn_ops");
                    ALTER TABLE {table} DROP gone; CREATE INDEX ON {table} (n) WHERE n > 5""")
        self.assertEqual(self.db.value(
            "SELECT prefixroute.create_partitions(%s, 5, servers => ARRAY['west', 'east'])",
            table), 5)
        self.db(f"""INSERT INTO {table} ("K y", n) VALUES ('vip''\\1', 3)""")

        west = self.shards["west"]
        self.assertEqual([[shard.column("SELECT remainder FROM prefixroute._bounds(%s)", table)]
                          for shard in self.shards.values()], [[[1, 3]], [[0, 2, 4]]])
        west(f"""INSERT INTO {table} ("K y", id, n) VALUES ('vip''\\2', 9, 4)""")
        self.assertEqual(west(f"SELECT id, day::text, twice FROM {table} ORDER BY 1"),
                         [(1, "2020-03-04", 6), (9, "2020-03-04", 8)])
        for values, sqlstate in [("'vip''\\2', 1, 1", "23505"), ("'vip''\\3', 1, 0", "23514"),
                                 ("'vip''\\3', DEFAULT, 1", "23502"), ("NULL, 1, 1", "23502")]:
            for session in [west, self.db][:1 if "DEFAULT" in values else 2]:
                self.assert_refused(
                    session, f'INSERT INTO {table} ("K y", id, n) VALUES ({values})', sqlstate)
        self.assertEqual(west.value("""SELECT count(*) FROM pg_indexes
                                       WHERE schemaname = 'A b' AND indexdef ~ 'n > 5'"""), 4)
        self.assertEqual(self.db("SELECT * FROM prefixroute.check_shards(%s)", table), [])

    def test_a_shard_that_is_down_or_fails_leaves_nothing(self):
        create_rule(self.db, "own")
        self.db("CREATE TYPE mood AS ENUM ('ok')")
        self.parent("own", 'key text COLLATE "C", m mood')
        self.shards["east"]("CREATE TYPE mood AS ENUM ('ok')")
        self.assert_refused(self.db, CREATE, "42704", 'server "west": type "public.mood"')
        self.assert_nothing_made()
        self.assertEqual(self.shards["east"]("TABLE prefixroute.rules OFFSET 5"), [])

        self.shards["west"]("CREATE TYPE mood AS ENUM ('ok')")
        self.shards["west"]("BEGIN; CREATE TABLE orders ()")
        self.assertEqual(self.stop_during("west", CREATE), "08006")
        self.assert_nothing_made()
        self.assert_refused(self.db, CREATE, "08001", 'server "west"')
        self.assert_nothing_made()
        self.start("west")
        self.assertEqual(self.db.value(CREATE), 4)

    def test_it_can_be_run_again_after_the_shards_committed(self):
        self.parent()
        self.db(f"BEGIN; {CREATE}; ROLLBACK")
        self.shards["west"]("DROP TABLE orders")
        self.assert_refused(self.db, CREATE.replace("4", "6"), "55000",
                            "partition public.orders_p6_0 is missing")
        self.assertEqual(self.db.value(CREATE), 4)
        self.assertIn('"east" already has table', self.db.connection.notices[-1])
        self.db(FILL.format("orders"))
        self.assert_found_by_key(self.db, "orders", 400)

    def test_a_shard_whose_rows_may_break_a_check_is_not_taken(self):
        add = "ALTER TABLE orders ADD CONSTRAINT sound CHECK (n > 0) NOT VALID"
        self.parent()
        self.db(f"BEGIN; {CREATE}; ROLLBACK")
        for session in [self.db, *self.shards.values()]:
            session(add)
        # New partitions count as validated, whatever their parent says.
        self.assert_refused(self.db, CREATE, "55000", "constraint sound is a CHECK NOT VALID")
        for shard in self.shards.values():
            shard("ALTER TABLE orders VALIDATE CONSTRAINT sound")
        self.assertEqual(self.db.value(CREATE), 4)

    def test_an_unfit_server_is_refused(self):
        create_rule(self.db, "own")
        self.db("CREATE COLLATION mine (locale = 'C')")
        self.parent("own", "key text COLLATE mine")
        self.shards["east"]("CREATE COLLATION mine (locale = 'C')")
        west = self.shards["west"]
        self.assert_refused(self.db, CREATE, "55000", "collation public.mine is missing")
        west("CREATE COLLATION mine (locale = 'C.utf8')")
        self.assert_refused(self.db, CREATE, "55000", "collation public.mine is provider c")
        west("DROP COLLATION mine; CREATE COLLATION mine (locale = 'C')")
        create_rule(west, "own", span=1)
        self.assert_refused(self.db, CREATE, "55000", "On server west, rule public.own is")
        west("SELECT prefixroute.drop_rule('own'); CREATE TABLE orders (key text, n bigint)")
        self.assert_refused(self.db, CREATE, "55000", "column n is bigint, but should be integer")
        west("CREATE OR REPLACE FUNCTION prefixroute.shard_protocols() RETURNS integer[]"
             " RETURN ARRAY[2, 3]")
        self.assert_refused(self.db, CREATE, "55000", "does not speak protocol 1")

        west("DROP DATABASE IF EXISTS odd")
        west("CREATE DATABASE odd TEMPLATE template0 ENCODING UTF8 LOCALE 'C.utf8'")
        self.db("ALTER SERVER west OPTIONS (SET dbname 'odd')")
        self.assert_refused(self.db, CREATE, "55000", "extension prefixroute is missing")
        self.connect("odd", self.servers["west"])("CREATE EXTENSION prefixroute")
        self.assert_refused(self.db, CREATE, "55000", "the default collation is")
        self.database("odd", self.servers["west"], encoding="LATIN1")
        self.assert_refused(self.db, CREATE, "55000", "encoding is LATIN1, but should be UTF8")

        self.define_server("twin", "east")
        self.define_server("self", "coordinator")
        self.assert_refused(self.db, CREATE.replace("west", "twin"), "55000", "are one database")
        self.assert_refused(self.db, CREATE.replace("west", "self"), "55000", "database itself")
        self.assert_nothing_made()

    def test_the_manuals_examples(self):
        page = (ROOT / "docs/shards.md").read_text()
        script = "".join(re.findall(r"^```pgsql\n(.*?)^```", page, re.M | re.S))
        script = re.sub(r"host '(\w+)[^']*', dbname 'shop'",
                        lambda m: f"host '{self.servers[m[1]].dir}', dbname 'app'", script)
        self.assertNotIn(".example", script)
        coordinator = self.servers["coordinator"]
        self.database("app", coordinator, extension=False)
        shown = run("psql", "-XAt", "-v", "ON_ERROR_STOP=1", "--host", coordinator.dir, "app",
                    input=script)
        self.assertIn("west\nacme:order:1|10\n", shown)
        self.assertEqual(self.connect("app", coordinator).column(
            "SELECT DISTINCT server FROM prefixroute._bounds('orders')"), [None])

    def test_no_overload_stands_in_for_the_rule(self):
        for session in [self.db, *self.shards.values()]:
            create_rule(session, "own")
            session("""CREATE FUNCTION own(varchar) RETURNS text IMMUTABLE RETURN 'same';
                       CREATE FUNCTION own_hash(varchar, bigint) RETURNS bigint IMMUTABLE
                           RETURN 0""")
        self.parent("own", "key varchar, fk varchar")
        self.db(f"{CREATE}; SELECT prefixroute.add_foreign_key('orders', 'fk', 'orders')")
        self.db(FILL.format("orders"))
        self.assert_refused(self.db, "INSERT INTO orders VALUES ('t1:x', 't2:o:2')", "23514")

    def test_bad_arguments(self):
        self.parent()
        self.db("CREATE FOREIGN DATA WRAPPER other; CREATE SERVER odd FOREIGN DATA WRAPPER other")
        for servers, sqlstate in [("", "22023"), ("east, east", "22023"), ("east, NULL", "22004"),
                                  ("east, north", "42704"), ("odd", "42809")]:
            self.assert_refused(self.db, CREATE.replace("east, west", servers), sqlstate)
        self.assert_refused(self.db, CREATE.replace("4", "1"), "22023", "over 2 servers")
        self.assert_refused(self.db, "ALTER TABLE orders ADD PRIMARY KEY (key);" + CREATE,
                            "55000", "Each shard gets a primary key")
        self.assert_refused(self.db, """
            CREATE TABLE above (LIKE orders) PARTITION BY LIST (n);
            ALTER TABLE above ATTACH PARTITION orders FOR VALUES IN (1);""" + CREATE,
                            "55000", "is a partition")
        self.assert_refused(self.db, "DROP EXTENSION dblink;" + CREATE, "55000",
                            "CREATE EXTENSION dblink")
        self.assert_nothing_made()

    def test_roles_and_passwords(self):
        for session in [self.db, *self.shards.values()]:
            session("""DROP ROLE IF EXISTS guarded; CREATE ROLE guarded LOGIN PASSWORD 'sesame';
                       GRANT CREATE ON SCHEMA public TO guarded""")
        self.db("GRANT USAGE ON SCHEMA tools TO guarded; SET ROLE guarded")
        self.parent()
        self.assert_refused(self.db, CREATE, "42501", "foreign server east")
        self.db("RESET ROLE; GRANT USAGE ON FOREIGN SERVER east, west TO guarded")
        for name in SHARDS:
            self.db(f"""CREATE USER MAPPING FOR guarded SERVER {name}
                        OPTIONS (user 'guarded', password 'not sesame')""")
        self.db("SET ROLE guarded")
        self.assertNotIn("sesame", self.assert_refused(self.db, CREATE, "08001", "password"))
        for name in SHARDS:
            self.db(f"ALTER USER MAPPING FOR guarded SERVER {name} OPTIONS (SET password 'sesame')")
        self.db(CREATE)
        self.assertIn("ALTER SERVER west OPTIONS (ADD extensions 'prefixroute')",
                      self.db.connection.notices[-1])
        self.db(FILL.format("orders"))

        sizes = "SELECT sum(rows), count(bytes) FROM prefixroute.distribution('orders')"
        self.assertEqual(self.db(sizes), [(400, 4)])
        self.db("""RESET ROLE; REVOKE USAGE ON FOREIGN SERVER east FROM guarded;
                   ALTER TABLE orders OWNER TO postgres; GRANT SELECT ON orders TO guarded;
                   ALTER TABLE orders_p4_0 OWNER TO postgres; SET ROLE guarded""")
        self.assertEqual(self.db(sizes), [(400, 0)])
        for call in ["for_each_shard('orders', 'SELECT 1')", "check_shards('orders')",
                     "for_each_partition('orders', 'SELECT 1', on_shard => true)"]:
            self.assert_refused(self.db, f"SELECT prefixroute.{call}", "42501", "must be owner")


class ShardedTable(ShardTestCase):
    def setUp(self):
        super().setUp()
        create_rule(self.db, "own")
        self.shard("orders", "own")
        self.db(FILL.format("orders"))
        self.here, self.there = map(self.tenant_on, SHARDS)

    def assert_whole(self, rows=400):
        self.assertEqual(self.db("SELECT * FROM prefixroute.verify('orders')"), [])
        self.assertEqual(self.db.value("SELECT count(*) FROM orders"), rows)
        self.assertEqual(sum(s.value("SELECT count(*) FROM orders")
                             for s in self.shards.values()), rows)

    def test_no_write_misplaces_a_row(self):
        east = self.shards["east"]
        leaf = self.db.value("SELECT prefixroute.partition_of('orders', %s)::text", self.here + ":")
        strangers = self.db.column("""
            SELECT min(key) || ':new' FROM orders WHERE tableoid <> %s::regclass GROUP BY tableoid
            """, leaf)
        self.assertEqual(len(strangers), 3)
        own_row = f"key = (SELECT min(key) FROM {leaf})"
        for key in strangers:
            for session, sql in [
                    (self.db, f"UPDATE orders SET key = '{key}' WHERE {own_row}"),
                    (self.db, f"UPDATE orders SET key = '{key}' || n WHERE key ^@ '{self.here}:'"),
                    (self.db, f"UPDATE orders SET key = '{key}' || random() WHERE {own_row}"),
                    (self.db, f"INSERT INTO {leaf} VALUES ('{key}')"),
                    (east, f"INSERT INTO {leaf} VALUES ('{key}')"),
                    (east, f"UPDATE {leaf} SET key = '{key}' WHERE {own_row}")]:
                self.assert_refused(session, sql, "23514")
        for sql in [f"INSERT INTO orders VALUES ('{self.there}:new')",
                    f"UPDATE orders SET key = '{self.there}:new' WHERE {own_row}"]:
            self.assert_refused(east, sql, "23514")
            self.assert_refused(east, """
                CREATE TABLE x1 PARTITION OF orders FOR VALUES WITH (MODULUS 4, REMAINDER 1);
                CREATE TABLE x3 PARTITION OF orders FOR VALUES WITH (MODULUS 4, REMAINDER 3);
                """ + sql, "23514", "prefixroute_shard")
        self.assert_refused(self.db, f"UPDATE orders SET key = 'bare' WHERE {own_row}", "22023")

        east(f"INSERT INTO orders VALUES ('{self.here}:direct', 1)")
        self.db(f"UPDATE orders SET key = key || '2' WHERE key = '{self.here}:direct'")
        self.db(f"INSERT INTO orders VALUES ('{self.here}:direct2', 2) ON CONFLICT DO NOTHING")
        self.assertEqual(self.db(f"SELECT n FROM orders WHERE key = '{self.here}:direct2'"), [(1,)])
        self.assert_whole(401)

    def test_moves_are_refused_on_the_coordinator_and_on_a_shard(self):
        for session, reason in [(self.db, "is a foreign table"), (self.shards["east"], "a shard")]:
            for move in ["pin('own', 't1', 2)", "pin('own', 'unseen', 2)", "resize('orders', 8)",
                         "set_span('own', 't1', 3)", "split_partition('orders_p4_0')",
                         "convert_table('orders', 'key', 'prefix', 2)",
                         "resize('orders', 8, dry_run => true)"]:
                self.assert_refused(session, f"SELECT prefixroute.{move}", "55000", reason)
        self.db(f"INSERT INTO orders SELECT '{self.here}:' || i FROM generate_series(1, 30) i")
        self.assert_refused(self.db, "SELECT prefixroute.rebalance('orders')", "55000", "foreign")
        self.assertNotIn("missing remainders", self.shards["east"].column(
            "SELECT finding FROM prefixroute.advise('orders')"))
        self.assert_whole(430)

    def test_reports(self):
        report = """SELECT partition::text, rows, bytes, prefixes
                    FROM prefixroute.distribution('orders')"""
        self.assertEqual(self.db(report),
                         sorted(row for shard in self.shards.values() for row in shard(report)))
        for name, shard in self.shards.items():
            keys = shard.column("SELECT key FROM orders")
            self.assertEqual(self.db.column("""
                SELECT DISTINCT (prefixroute.locate('orders', k)).server FROM unnest(%s) k
                """, keys), [name])
        self.assertEqual(self.db("SELECT rows FROM prefixroute.top_prefixes('orders', 1)"), [(10,)])

        self.shards["east"](f"""ALTER TABLE orders DETACH PARTITION orders_p4_0;
                                ALTER TABLE orders_p4_0 DROP CONSTRAINT prefixroute_shard;
                                INSERT INTO orders_p4_0 VALUES ('{self.there}:lost')""")
        self.assertEqual(self.db("SELECT partition::text, key FROM prefixroute.verify('orders')"),
                         [("orders_p4_0", f"{self.there}:lost")])
        self.db("ALTER TABLE orders ADD CONSTRAINT small CHECK (n < 999) NOT VALID")
        self.stop("west")
        problems = self.db("SELECT * FROM prefixroute.check_shards('orders')")
        self.assertEqual([server for server, _ in problems], ["east", "east", "west"])
        for (_, problem), words in zip(problems, ["constraint small is missing",
                                                  "orders_p4_0 is missing", "cannot be reached"]):
            self.assertIn(words, problem)

    def test_a_constraint_that_a_shard_has_not_validated_is_reported(self):
        check = "SELECT problem FROM prefixroute.check_shards('orders')"
        on_shards = "SELECT prefixroute.for_each_shard('orders', %s)"
        constraints = {"CHECK (n > 0)": "constraint sound is a CHECK"}
        if self.db.connection.server_version >= 180000:
            constraints["NOT NULL n"] = "column n is integer NOT NULL"
        for constraint, fact in constraints.items():
            add = f"ALTER TABLE orders ADD CONSTRAINT sound {constraint} NOT VALID"
            validate = "ALTER TABLE orders VALIDATE CONSTRAINT sound"
            self.db(on_shards, add)
            self.db(add)
            self.shards["east"](validate)
            self.assertEqual(self.db(check), [])
            self.assert_refused(
                self.db, validate, "55000",
                f"On server west, {fact} NOT VALID, but should be {fact.split(' is ')[1]}.")
            self.shards["west"](validate)
            self.db(validate)
            self.assertEqual(self.db(check), [])
            self.db(on_shards, "ALTER TABLE orders DROP CONSTRAINT sound")
            self.db("ALTER TABLE orders DROP CONSTRAINT sound")

    def test_commands_on_partitions_and_shards(self):
        each = "SELECT result FROM prefixroute.for_each_partition('orders', %s, %s, %s)"
        counts = self.db.column(each, "SELECT count(*) FROM {partition}", None, None)
        self.assertEqual(sum(map(int, counts)), 400)
        self.assertEqual(self.db.column(each, "SELECT count(*) FROM {partition}", None, True),
                         counts)
        self.db("BEGIN")
        self.assertEqual(self.db.column(each, "DELETE FROM {partition}", None, None),
                         [f"DELETE {count}" for count in counts])
        self.db("ROLLBACK")
        where = "SELECT current_setting('unix_socket_directories'), 1"
        self.assertEqual(self.db.column(each, where, self.there, True),
                         [f"({self.servers['west'].dir},1)"])
        self.assertEqual(self.db.column(each, "CREATE INDEX ON {partition} (n)", None, None),
                         ["CREATE INDEX"] * 4)
        for shard in self.shards.values():
            self.assertEqual(len(shard("SELECT 1 FROM pg_indexes WHERE indexdef ~ ' .n.$'")), 2)

        # One shard's failure takes back the other's change.
        add = """SELECT * FROM prefixroute.for_each_shard('orders',
                                                          'ALTER TABLE orders ADD note text')"""
        self.shards["west"]("BEGIN; SELECT FROM orders")
        self.db("SET lock_timeout = '50ms'")
        self.assert_refused(self.db, add, "55P03", 'server "west"')
        self.shards["west"]("COMMIT")
        self.assertEqual(self.db(add), [("east", "ALTER TABLE"), ("west", "ALTER TABLE")])
        self.db("ALTER TABLE orders ADD note text; UPDATE orders SET note = 'x'")
        self.assertEqual(self.db("SELECT * FROM prefixroute.check_shards('orders')"), [])
        self.assert_whole()

    def test_colocation_and_foreign_keys(self):
        self.shard("lines", "own", 'fk text COLLATE "C"', "colocate_with => 'orders'")
        self.shard("turned", "own", how="4, servers => '{west, east}'")
        self.assertEqual(self.db("""SELECT prefixroute.colocated('orders', 'lines'),
                                           prefixroute.colocated('orders', 'turned')"""),
                         [(True, False)])
        self.assert_refused(self.db, """
            CREATE TABLE odd (key text) PARTITION BY HASH (key own_ops);
            SELECT prefixroute.create_partitions('odd', colocate_with => 'orders',
                                                 servers => '{east}')""", "22023", "is on servers")

        add = "SELECT prefixroute.add_foreign_key('lines', 'fk', 'orders', 'cascade')"
        self.db(f"INSERT INTO lines VALUES ('{self.there}:l', '{self.there}:none')")
        self.assert_refused(self.db, add, "23503", 'server "west"')
        self.db("DELETE FROM lines; INSERT INTO lines SELECT key || ':l', key FROM orders")
        self.db(f"COMMIT; BEGIN; {add}; ROLLBACK")
        self.db(add)
        self.assert_refused(self.db, "INSERT INTO lines VALUES ('t1:x', 't1:none')", "23503")
        self.assert_refused(self.db, "INSERT INTO lines VALUES ('t1:x', 't2:o:2')", "23514")
        self.db("DELETE FROM orders WHERE key LIKE 't1:%'")
        self.assertEqual(self.db.value("SELECT count(*) FROM lines"), 390)

        create_rule(self.db, "wide", span=1)
        self.shard("wide", "wide", "fk text")
        self.assert_refused(self.db, "SELECT prefixroute.add_foreign_key('wide', 'fk', 'wide')",
                            "55000", "span")

    def test_dumps_of_all_three_restore(self):
        routing_map = "SELECT prefixroute.routing_map('orders')"
        before = json.dumps(self.db.value(routing_map))
        for name, server in self.servers.items():
            script = run("pg_dump", "--host", server.dir, "app")
            session = self.database("app", server, extension=False)
            run("psql", "-X", "-v", "ON_ERROR_STOP=1", "--host", server.dir, "app", input=script)
            if name in SHARDS:
                self.shards[name] = session
            else:
                self.db = session
        self.assert_whole()
        self.assertEqual(json.dumps(self.db.value(routing_map)), before)
        self.assertEqual(self.db("SELECT * FROM prefixroute.check_shards('orders')"), [])
        self.db("SET enable_partitionwise_aggregate = on")
        sent = self.remote_sql("SELECT own(key), max(n) FROM orders GROUP BY 1")
        self.assertIn("GROUP BY", sent[0])
