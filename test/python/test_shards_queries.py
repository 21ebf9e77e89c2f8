"""What runs on the shards, and what still answers while one is down."""
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg2

from shards import SHARDS, ShardTestCase
from support import ROOT, create_rule, run

# A rule's options, and the key of row number i, of tenant t, under it.
RULES = {
    "pair": ({"delimiter": "#", "segments": [1, 2]}, "'T#' || t || '#' || i"),
    "apart": ({"delimiter": '"\\', "segments": [1, 3], "missing": "whole_key"},
              r"""concat_ws('"\', 'é', i, t)"""),
    "tagged": ({"take": "tag"}, "i || '{' || t || '}'"),
    "head": ({"take": "chars", "chars": 3, "hash": "postgres"}, "lpad(t::text, 3, '0') || i"),
}


class Queries(ShardTestCase):
    def family(self, rule, key, rows=1000):
        """Sharded orders and lines, and plain tables of the same names in schema "plain"."""
        self.shard("orders", rule)
        self.shard("lines", rule, 'fk text COLLATE "C", n integer', "colocate_with => 'orders'")
        self.db(f"""
            SELECT prefixroute.add_foreign_key('lines', 'fk', 'orders');
            ALTER SERVER east OPTIONS (batch_size '500');
            ALTER SERVER west OPTIONS (batch_size '500');
            CREATE SCHEMA plain;
            CREATE TABLE plain.orders AS SELECT ({key}) COLLATE "C" AS key, i AS n
                FROM generate_series(1, {rows}) i, LATERAL (SELECT i % 200) tenant (t);
            CREATE TABLE plain.lines AS SELECT ({key}) COLLATE "C" AS key, key AS fk, n
                FROM plain.orders, LATERAL (SELECT -n, n % 200) line (i, t);
            INSERT INTO orders TABLE plain.orders; INSERT INTO lines TABLE plain.lines;
            ANALYZE orders, lines""")

    def clear(self):
        self.db("""SELECT prefixroute.for_each_shard('orders', 'DROP TABLE orders, lines');
                   DROP TABLE orders, lines; DROP SCHEMA plain CASCADE;
                   ALTER SERVER east OPTIONS (DROP batch_size);
                   ALTER SERVER west OPTIONS (DROP batch_size)""")

    def become_reader_of(self, table):
        """Switches to a role that row security applies to, and that can reach the shards."""
        for server in SHARDS:
            self.db(f"""CREATE USER MAPPING FOR PUBLIC SERVER {server}
                        OPTIONS (user 'postgres', password_required 'false')""")
        self.db(f"GRANT SELECT ON {table} TO pg_monitor; SET ROLE pg_monitor")

    def assert_right(self, query):
        answer = sorted(self.db(query), key=repr)
        self.db("SET search_path = plain, public")
        self.assertEqual(answer, sorted(self.db(query), key=repr), query)
        self.db("RESET search_path")
        return answer

    def assert_sent(self, query, statements, *words):
        self.assertTrue(self.assert_right(query), query)
        sent = self.remote_sql(query)
        self.assertEqual(len(sent), statements, (query, sent))
        for word in words:
            self.assertTrue(all(word in sql for sql in sent), (query, word, sent))

    def check_pushdown(self, rule):
        prefix = self.db.value(
            f"SELECT quote_literal({rule}(key)) FROM plain.orders WHERE n = 7")
        self.assert_sent(f"SELECT {rule}(key), sum(n) FROM orders GROUP BY 1 ORDER BY 1",
                         4, "GROUP BY")
        self.assert_sent(f"SELECT * FROM orders WHERE {rule}(key) = {prefix}", 1, "WHERE")
        self.assert_sent(f"""SELECT {rule}(o.key), sum(l.n) FROM orders o
                             JOIN lines l ON {rule}(l.key) = {rule}(o.key) GROUP BY 1""",
                         4, "JOIN", "GROUP BY")
        self.assert_sent("SELECT o.n, l.n FROM orders o JOIN lines l ON l.fk = o.key WHERE o.n > 9",
                         4, "JOIN")
        self.assert_sent(f"""SELECT o.n, l.n FROM orders o LEFT JOIN lines l ON l.fk = o.key
                             WHERE {rule}(o.key) = {prefix}""", 1, "JOIN")

    def test_a_built_in_rule_runs_on_the_shards(self):
        self.family("prefixroute.prefix", "t || ':' || i")
        self.check_pushdown("prefixroute.prefix")
        self.assert_sent("SELECT split_part(key, ':', 1), max(n) FROM orders GROUP BY 1",
                         4, "GROUP BY")
        self.assert_sent("SELECT * FROM orders WHERE key LIKE '7:%' ORDER BY key LIMIT 3",
                         1, "~~ '7:%'")

        # Conditions that core derives from a join reach the shard too.
        join = "SELECT o.n, l.n FROM orders o JOIN lines l ON l.fk = o.key WHERE o.key = "
        self.db(f"SET plan_cache_mode = force_generic_plan; PREPARE joined AS {join} $1")
        for query in [join + "'7:7'", "EXECUTE joined('7:7')"]:
            self.assertEqual(self.db(query), [(7, 7)])
            self.assertEqual({"WHERE" in sql for sql in self.remote_sql(query)}, {True})

    def test_a_statement_about_one_tenant_runs_whole(self):
        self.family("prefixroute.prefix", "t || ':' || i")
        joined = "orders o JOIN lines l ON l.fk = o.key WHERE o.key LIKE {0}"
        self.db("SET enable_partitionwise_join = off; SET enable_partitionwise_aggregate = off")
        for query, word in [
                ("SELECT count(*), max(n) FROM orders WHERE key LIKE {}", "count(*)"),
                ("SELECT *, pg_typeof(n) FROM orders WHERE key LIKE {} ORDER BY n DESC LIMIT 2",
                 "LIMIT"),
                ("SELECT DISTINCT n % 3 FROM orders WHERE key LIKE {}", "DISTINCT"),
                ("SELECT DISTINCT count(*) FROM orders WHERE key LIKE {} GROUP BY n", "DISTINCT"),
                (f"SELECT o.key, o.n, sum(l.n) FROM {joined} GROUP BY 1, 2 HAVING o.n > 9", "sum"),
                ("""SELECT n FROM orders o WHERE key LIKE {}
                       AND EXISTS (SELECT FROM lines l WHERE l.fk = o.key AND n > 9)""", "EXISTS"),
                ("SELECT n FROM orders WHERE key LIKE {} ORDER BY n LIMIT 1 FOR UPDATE SKIP LOCKED",
                 "SKIP LOCKED")]:
            self.assert_sent(query.format("'7:%'"), 1, word)
            self.db("SET plan_cache_mode = force_generic_plan; DEALLOCATE ALL;"
                    f"PREPARE q (text) AS {query.format('$1')}")
            self.assert_sent("EXECUTE q('7:%')", 1, word)
            self.assertTrue(self.assert_right("EXECUTE q('7%')"))
            self.assert_right("EXECUTE q(NULL)")
            if self.db.connection.server_version >= 160000:
                self.assertIn("Shard Statement",
                              self.db.value(f"EXPLAIN (GENERIC_PLAN) {query.format('$1')}"))

        # The tenant can come from an outer query, which may be rechecking a row.
        self.assert_right("""SELECT t, (SELECT sum(n) FROM orders WHERE key LIKE t || ':%')
                               FROM generate_series(1, 20) t""")
        self.db("CREATE TABLE totals AS SELECT 7 AS t, 0::bigint AS n")
        other = self.connect("app", self.servers["coordinator"])
        other("BEGIN; UPDATE totals SET t = 8")
        with ThreadPoolExecutor() as pool:
            done = pool.submit(self.db, """UPDATE totals SET n = (SELECT sum(n) FROM orders
                                            WHERE key LIKE t || ':%') RETURNING n""")
            while not done.done() and not other("SELECT 1 FROM pg_locks WHERE NOT granted"):
                time.sleep(0.01)
            other("COMMIT")
        self.assertEqual(done.result(), [(2040,)])

    def test_a_cached_plan_follows_its_partition(self):
        self.family("prefixroute.prefix", "t || ':' || i")
        self.db("""SET plan_cache_mode = force_generic_plan;
                   PREPARE q AS SELECT count(*) FROM orders WHERE key LIKE $1""")
        self.assertEqual(self.db.value("EXECUTE q('7:%')"), 5)
        leaf, server = self.db("SELECT partition, server"
                               "  FROM prefixroute.locate('orders', '7:')")[0]
        self.shards[server](f"ALTER TABLE {leaf} RENAME TO moved")
        self.assert_refused(self.db, "EXECUTE q('7:%')", "42P01")
        self.db(f"ALTER FOREIGN TABLE {leaf} OPTIONS (SET table_name 'moved')")
        self.assertEqual(self.db.value("EXECUTE q('7:%')"), 5)
        self.make_local("orders", leaf[-1])
        self.assertEqual(self.db.value("EXECUTE q('7:%')"), 5)
        self.assertEqual(self.remote_sql("EXECUTE q('7:%')"), [])

    def test_an_open_session_follows_a_table_to_its_shards_and_back(self):
        self.shard("orders", how="2")
        self.db("ALTER TABLE orders ADD PRIMARY KEY (key)")
        client = self.connect("app", self.servers["coordinator"])
        client("""SET plan_cache_mode = force_generic_plan;
                  PREPARE total AS SELECT sum(n) FROM orders WHERE key LIKE $1;
                  PREPARE put AS INSERT INTO orders AS o VALUES ($1, 1)
                      ON CONFLICT (key) DO UPDATE SET n = o.n + 1 RETURNING n""")
        for turn, move in enumerate([
                None, "move_partition('orders_p2_0', 'east')", "shard_table('orders', '{west}')",
                "rebalance_shards('orders', '{NULL}')"], 1):
            if move:
                self.db(f"CALL prefixroute.{move}")
            for tenant in "abcdef":
                self.assertEqual(client.value(f"EXECUTE put('{tenant}:1')"), turn)
                self.assertEqual(client.value(f"EXECUTE total('{tenant}:%')"), turn)

    def test_the_manuals_examples(self):
        self.shard("orders", columns="total numeric")
        self.shard("lines", columns='order_key text COLLATE "C", quantity integer',
                   how="colocate_with => 'orders'")
        self.db("SELECT prefixroute.add_foreign_key('lines', 'order_key', 'orders')")
        page = (ROOT / "docs/shard-queries.md").read_text()
        shown = run("psql", "-XAt", "-v", "ON_ERROR_STOP=1", "--host",
                    self.servers["coordinator"].dir, "app",
                    input="".join(re.findall(r"^```pgsql\n(.*?)^```", page, re.M | re.S)))
        self.assertEqual(len(re.findall("Remote SQL: .* JOIN .* GROUP BY .* LIMIT", shown)), 1)
        self.assertEqual(len(re.findall("Remote SQL: .* JOIN .* GROUP BY 1$", shown, re.M)), 4)
        self.assertEqual(self.db("SELECT key, total FROM orders"), [("acme:order:1", 5)])
        self.assertEqual(self.db("SELECT * FROM prefixroute.check_shards('orders')"), [])

    def test_a_policy_confines_a_statement_to_its_tenant(self):
        self.family("prefixroute.prefix", "t || ':' || i")
        self.db("""ALTER TABLE orders ENABLE ROW LEVEL SECURITY; SET app.tenant = '7';
                   CREATE POLICY own ON orders
                       USING (prefixroute.prefix(key) = current_setting('app.tenant') AND n > 7)""")
        self.become_reader_of("orders")
        for ending in "", " WHERE 1 / (n - 7) < 1":
            query = "SELECT count(*) FROM orders" + ending
            self.assertEqual(self.db.value(query), 4)
            self.assertEqual(["count(*)" in sql for sql in self.remote_sql(query)], [True])
        self.assert_refused(self.db, "SELECT count(*) FROM lines WHERE key LIKE '7:%'", "42501")

        # A write locks no other tenant's rows.
        self.db("RESET ROLE; GRANT UPDATE ON orders TO pg_monitor; SET ROLE pg_monitor;"
                "BEGIN; UPDATE orders SET n = n + 1")
        self.assertEqual(sum(len(shard("TABLE orders FOR UPDATE SKIP LOCKED"))
                             for shard in self.shards.values()), 996)

    def test_a_stable_value_is_computed_here_and_sent(self):
        self.family("prefixroute.prefix", "t || ':' || i")
        self.db("SET app.tenant = '7'")
        tenant = "prefixroute.prefix(key) = current_setting('app.tenant')"
        self.assert_sent(f"UPDATE orders SET n = n + pg_backend_pid() WHERE {tenant} RETURNING n",
                         1, "UPDATE public", "starts_with(key, $")
        self.assert_sent("SELECT n FROM orders WHERE n < current_setting('app.tenant')::int",
                         4, "n < $1")
        self.assert_sent(f"DELETE FROM lines WHERE {tenant} RETURNING n", 1, "DELETE FROM public")

    def test_a_subquery_can_share_a_connection_with_asynchronous_scans(self):
        self.family("prefixroute.prefix", "t || ':' || i")
        for server in SHARDS:
            self.db(f"ALTER SERVER {server} OPTIONS (async_capable 'true', fetch_size '10')")
        self.assertIn("Async", str(self.db("EXPLAIN TABLE orders")))
        self.assertEqual(len(self.assert_right(
            "SELECT n FROM orders WHERE n NOT IN (SELECT n FROM lines WHERE n > 9)")), 9)

    def test_custom_rules_run_on_the_shards(self):
        for rule, (options, key) in RULES.items():
            with self.subTest(rule):
                create_rule(self.db, rule, **options)
                self.family(rule, key)
                self.check_pushdown(rule)
                self.clear()

    def test_a_custom_rule_means_the_same_wherever_it_stands(self):
        create_rule(self.db, "pair", **RULES["pair"][0])
        create_rule(self.db, "tail", take="suffix", delimiter="#")
        self.family("pair", RULES["pair"][1], 600)
        rng = random.Random(7)
        for query in [
                "SELECT DISTINCT pair(key) FROM orders",
                "SELECT min(pair(key)), max(pair(key)) FROM orders",
                "SELECT tail(key), count(*) FROM orders GROUP BY 1 HAVING tail(key) > '{t}'",
                "SELECT pair(key), count(*), grouping(pair(key)) FROM orders GROUP BY ROLLUP (1)",
                """SELECT * FROM (SELECT key, count(pair(key)) OVER (ORDER BY pair(key)) AS c
                                    FROM orders WHERE pair(key) > 'T#{t}') s WHERE c < 20""",
                "SELECT DISTINCT ON (pair(key)) n FROM orders ORDER BY pair(key), n",
                """SELECT p, count(*) FROM (SELECT pair(key) FROM orders UNION ALL
                                            SELECT pair(fk) FROM lines) u (p) GROUP BY p""",
                """SELECT o.n, l.p FROM orders o FULL JOIN (SELECT coalesce(pair(key), 'x') AS p
                       FROM lines WHERE n < {t}) l ON l.p = pair(o.key)""",
                """SELECT n FROM orders o WHERE n < 30 AND NOT EXISTS (
                       SELECT FROM lines l WHERE pair(l.key) = pair(o.key) AND l.n < {t})""",
                """SELECT n FROM orders o WHERE EXISTS (SELECT FROM lines l WHERE l.fk = o.key
                       AND (l.n = {t} OR o.key = 'x' COLLATE "POSIX"))""",
                """SELECT (SELECT count(*) FROM lines l WHERE pair(l.key) = pair(o.key))
                     FROM orders o WHERE pair(o.key) IN ('T#{t}', 'T#3') GROUP BY o.key""",
                """SELECT pair(a.key), count(*) FROM orders a JOIN plain.orders b
                       ON pair(a.key) = pair(b.key) JOIN lines c ON c.fk = a.key GROUP BY 1""",
                """WITH changed AS (UPDATE orders SET n = n WHERE pair(key) = 'T#{t}'
                                    RETURNING pair(key)) TABLE changed"""]:
            self.assertTrue(self.assert_right(query.format(t=rng.randint(5, 25))), query)

        self.db("INSERT INTO lines VALUES ('T#1#x', NULL)")
        self.assertEqual(self.db.value("SELECT count(*) FROM lines WHERE pair(fk) IS NULL"), 1)
        self.assertEqual(self.db.column("""
            SELECT prefixroute.prefix_by('a:b|c', format('{"version": 1, "delimiter": "%s"}', d))
              FROM unnest('{:,|,:}'::text[]) d"""), ["a", "a:b", "a"])
        self.assert_refused(self.db, """SELECT prefixroute.prefix_by('a', '{"version": 1}')""",
                            "22023")

        self.db("""ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
                   CREATE POLICY own ON orders USING (pair(key) = current_setting('app.tenant'));
                   SET app.tenant = 'T#7'""")
        self.become_reader_of("orders")
        self.assertEqual(self.db("SELECT pair(key), sum(n) FROM orders GROUP BY 1"), [("T#7", 621)])
        self.assertEqual(self.db.value("SELECT rows FROM prefixroute.balance('orders')"), 3)
        self.db("RESET ROLE")

        # The shard can use its primary key for a prefix.
        sent = self.remote_sql("SELECT * FROM orders WHERE pair(key) = 'T#7'")[0]
        shard = self.shards[self.db.value("SELECT (prefixroute.locate('orders', 'T#7')).server")]
        shard("SET enable_seqscan = off; SET jit = off")
        self.assertIn("Index Cond", "".join(shard.column("EXPLAIN " + sent)))

    def test_another_collation_is_not_left_to_a_shard(self):
        if not self.db("SELECT 1 FROM pg_collation WHERE collname = 'en-x-icu'"):
            self.skipTest("the server has no ICU")
        create_rule(self.db, "pair", **RULES["pair"][0])
        self.shard("orders", "pair", 'name text COLLATE "en-x-icu", n integer, note text')
        self.db("""CREATE SCHEMA plain; CREATE TABLE plain.orders (LIKE orders);
                   INSERT INTO plain.orders
                   SELECT format('T#%s#%s', i % 9, i), substr('aBcD', 1 + i % 4, 1) || '##' || i,
                          i, 'b'
                     FROM generate_series(1, 90) i;
                   INSERT INTO orders TABLE plain.orders; ANALYZE orders;
                   SET enable_sort = off; SET enable_hashagg = off; SET enable_hashjoin = off""")
        for query in [
                'SELECT ARRAY(SELECT n FROM orders ORDER BY name COLLATE "default")',
                'SELECT count(*) FROM orders GROUP BY pair(name) COLLATE "default"',
                'SELECT n FROM orders WHERE name COLLATE "default" < note',
                """SELECT count(*) FROM orders
                    WHERE key ^@ 'T#1#' AND name COLLATE "default" < note""",
                "SELECT name FROM orders WHERE key ^@ 'T#1#' ORDER BY name COLLATE \"C\" LIMIT 1",
                """SELECT a.n FROM orders a JOIN orders b USING (key)
                    WHERE a.name COLLATE "default" < b.note""",
                'UPDATE orders SET n = n WHERE name COLLATE "default" < note RETURNING n',
                'UPDATE orders SET n = n * 2 + (name COLLATE "default" < note)::int RETURNING n',
                'SELECT array_agg(n ORDER BY name COLLATE "C") FROM orders GROUP BY pair(key)',
                """SELECT ARRAY(SELECT a.n FROM orders a JOIN orders b USING (key)
                                 ORDER BY b.name COLLATE "default")""",
                """SELECT ARRAY(SELECT n FROM (SELECT name COLLATE "default", n FROM orders
                                               UNION ALL
                                               SELECT name COLLATE "default", n FROM orders) u
                                 ORDER BY name)"""]:
            for setting in "off", "on":
                self.db(f"SET prefixroute.enable_planner = {setting}")
                self.assert_right(query)
        self.assert_sent("SELECT n FROM orders ORDER BY name", 4, "ORDER BY")

    def test_a_custom_rule_is_not_applied_to_rows_that_a_policy_hides(self):
        create_rule(self.db, "pair", **RULES["pair"][0])
        self.shard("notes", "pair", 'ref text COLLATE "C", author name')
        self.db("""INSERT INTO notes VALUES ('T#1#a', 'T#1#b', 'pg_monitor'),
                                            ('T#1#b', 'no prefix', 'postgres');
                   ALTER TABLE notes ENABLE ROW LEVEL SECURITY;
                   CREATE POLICY own ON notes USING (author = current_user);
                   SET enable_sort = off""")
        self.become_reader_of("notes")
        for ending in ["WHERE pair(ref) > 'T'", "ORDER BY pair(ref)", "WHERE pair(key) = 'T#1'"]:
            self.assertEqual(self.db.column(f"SELECT key FROM notes {ending}"), ["T#1#a"])
        self.assertIn("starts_with(r1.key, 'T#1'",
                      self.remote_sql("SELECT key FROM notes WHERE pair(key) = 'T#1'")[0])

    def test_a_tenant_is_served_while_another_shard_is_down(self):
        self.shard("orders")
        self.db("""INSERT INTO orders SELECT format('t%s:%s', i % 40, i), i
                   FROM generate_series(1, 400) i""")
        here, there = map(self.tenant_on, SHARDS)
        self.db("SELECT postgres_fdw_disconnect_all()")
        self.assertEqual(self.db.value("SELECT count(*) FROM orders WHERE key ^@ %s", here + ":"),
                         10)
        self.assertEqual(self.db.column("SELECT server_name FROM postgres_fdw_get_connections()"),
                         ["east"])

        self.db(f"BEGIN; INSERT INTO orders VALUES ('{here}:lost'), ('{there}:lost')")
        self.stop("west")
        with self.assertRaises(psycopg2.Error):
            self.db("SELECT count(*) FROM orders")
        self.db("ROLLBACK")

        self.db(f"INSERT INTO orders VALUES ('{here}:new', 0)")
        for mode in ["auto", "force_generic_plan"]:
            db = self.connect("app", self.servers["coordinator"])
            db(f"""SET plan_cache_mode = {mode};
                   PREPARE scan AS SELECT count(*) FROM orders WHERE key LIKE $1;
                   PREPARE get AS SELECT n FROM orders WHERE key = $1;
                   PREPARE put AS UPDATE orders SET n = $2 WHERE key = $1""")
            for n in range(8):
                self.assertEqual(db.value("EXECUTE scan(%s)", here + ":%"), 11)
                db("EXECUTE put(%s, %s)", here + ":new", n)
                self.assertEqual(db.value("EXECUTE get(%s)", here + ":new"), n)
            self.assert_refused(db, f"EXECUTE scan('{there}:%')", "08001")
        self.assert_refused(self.db, "SELECT prefixroute.verify('orders')", "08001")

        self.start("west")
        self.assert_found_by_key(self.db, "orders", 401)
