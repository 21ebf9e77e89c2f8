"""Writes through a coordinator do what they do on a plain table, or are refused."""
import io

import psycopg2

from shards import SHARDS, ShardTestCase

COLUMNS = """n integer DEFAULT 7, note text DEFAULT current_user, doc jsonb,
             twice integer GENERATED ALWAYS AS (n * 2) STORED"""
UPSERT = "INSERT INTO orders AS o (key, n) "
SOME = "SELECT format('t%s:%s', i % 9, i), -i FROM generate_series(30, 50) i "


class Twins(ShardTestCase):
    """Has orders on two shards and the coordinator, and plain.orders with the same rows."""

    def setUp(self):
        super().setUp()
        self.shard("orders", columns=COLUMNS)
        self.db(f"""
            ALTER TABLE orders DETACH PARTITION orders_p4_3; DROP FOREIGN TABLE orders_p4_3;
            CREATE TABLE orders_here (gone int, LIKE orders INCLUDING GENERATED);
            ALTER TABLE orders_here DROP gone;
            ALTER TABLE orders ATTACH PARTITION orders_here
                FOR VALUES WITH (MODULUS 4, REMAINDER 3);
            ALTER SERVER east OPTIONS (batch_size '4', fetch_size '3');
            CREATE SCHEMA plain;
            CREATE TABLE plain.orders (key text COLLATE "C" PRIMARY KEY, {COLUMNS})""")
        self.on_both("INSERT INTO orders SELECT format('t%s:%s', i % 9, i), i"
                     "  FROM generate_series(1, 40) i")
        self.far = self.tenant_on("west")
        self.far_key = self.db.value("SELECT min(key) FROM orders_p4_1")

    def on_both(self, sql):
        for path in "plain, public", "public":
            self.db(f"SET search_path = {path}; {sql}")

    def outcome(self, path, sql):
        """What a statement returns and leaves behind, or its error code."""
        try:
            self.db(f"BEGIN; SET LOCAL search_path = {path}")
            rows = self.db(sql)
            count = self.db.cursor.rowcount
            self.db("RESET ROLE")
            return count, sorted(rows or [], key=repr), self.db("TABLE orders ORDER BY key")
        except psycopg2.Error as error:
            self.message = error.pgerror
            return error.pgcode
        finally:
            self.db("ROLLBACK; DEALLOCATE ALL")

    def assert_same(self, sql, sqlstate=None):
        self.message = ""
        expected = self.outcome("plain, public", sql)
        self.assertEqual(expected if isinstance(expected, str) else None, sqlstate,
                         (sql, self.message))
        self.assertEqual(self.outcome("public", sql), expected, (sql, self.message))

    def add_clerk(self):
        for server in SHARDS:
            self.db(f"""DROP USER MAPPING FOR CURRENT_USER SERVER {server};
                        CREATE USER MAPPING FOR PUBLIC SERVER {server}
                        OPTIONS (user 'postgres', password_required 'false')""")
        self.db("GRANT USAGE ON SCHEMA plain TO pg_monitor")
        return "SET LOCAL ROLE pg_monitor; "


class Upserts(Twins):
    def test_an_upsert_does_what_it_does_on_one_server(self):
        self.db("""CREATE FUNCTION mine(n int) RETURNS int LANGUAGE plpgsql
                       AS 'BEGIN RETURN -n; END';
                   CREATE TABLE rates AS SELECT i AS n, i * 3 AS rate FROM generate_series(1, 40) i;
                   SET app.note = 'it''s {0} \\ $1';
                   SET datestyle = german; SET timezone = 'Japan'""")
        for action in [
                "NOTHING",
                "UPDATE SET n = o.n + excluded.n, key = excluded.key",
                "UPDATE SET n = DEFAULT, note = DEFAULT",
                "UPDATE SET note = current_setting('app.note') || o.note WHERE o.n % 2 = 0",
                "UPDATE SET note = date '2020-03-04' + o.n || ' ' || timestamptz '2020-01-01'",
                "UPDATE SET n = excluded.twice, doc = jsonb_build_object('was', o.n)",
                "UPDATE SET doc['a'] = '1', note = o::text",
                "UPDATE SET n = mine(o.n) WHERE mine(excluded.n) > 35",
                "UPDATE SET n = (SELECT max(rate) FROM rates)",
                "UPDATE SET (n, note) = (SELECT rate, 'r' FROM rates r WHERE r.n = o.n)",
                "UPDATE SET n = (SELECT sum(n) FROM orders)",
                "UPDATE SET key = o.key || 'x'",
                "UPDATE SET n = 0 WHERE false"]:
            for ending in "", " RETURNING *, mine(n)":
                self.assert_same(f"{UPSERT} {SOME} ON CONFLICT (key) DO {action}{ending}")
            for key in self.far_key, self.far + ":new":
                self.assert_same(f"{UPSERT} VALUES ('{key}', 5) ON CONFLICT (key) DO {action}"
                                 + " RETURNING *" * (len(action) % 2))
        self.assert_same(f"""WITH done AS ({UPSERT} {SOME} ON CONFLICT ON CONSTRAINT orders_pkey
                                           DO UPDATE SET n = 1 RETURNING key) SELECT 1""")
        for mode in "generic", "custom":
            self.assert_same(f"""
                SET LOCAL plan_cache_mode = force_{mode}_plan;
                PREPARE put (int, text) AS {UPSERT} VALUES ('t' || $1 || ':' || $1, $1)
                    ON CONFLICT (key) DO UPDATE SET n = o.n + $1, note = $2;
                {"".join(f"EXECUTE put({i}, 'a''{i}'); EXECUTE put({i}, NULL);" for i in range(12))}
                """)

    def test_errors_are_those_of_one_server(self):
        for key in [f"{self.tenant_on(server)}:new" for server in SHARDS]:
            for change in "2", "(SELECT 2)":
                self.assert_same(f"""{UPSERT} SELECT '{key}' || i % 9, 1
                                       FROM generate_series(0, 9) i
                                     ON CONFLICT (key) DO UPDATE SET n = {change}""", "21000")
        self.assert_same(f"{UPSERT} {SOME} ON CONFLICT (key) DO UPDATE SET n = 1 / (o.n - 33)",
                         "22012")
        self.assert_same(f"{UPSERT} {SOME} ON CONFLICT (n) DO NOTHING", "42P10")
        self.assert_refused(self.db, f"""{UPSERT} VALUES ('{self.far}:1', 1) ON CONFLICT (key)
                            DO UPDATE SET n = 2 RETURNING xmax = 0""", "0A000", "xmax")
        self.assert_refused(self.db, "SELECT xmin FROM orders", "0A000", "version number")
        self.assert_refused(self.db, "SELECT * FROM orders TABLESAMPLE bernoulli (1)", "0A000")

    def test_the_parts_of_a_statement_change_a_row_once(self):
        for server in SHARDS:
            key = self.db.value("SELECT min(key) FROM orders WHERE key ^@ %s",
                                self.tenant_on(server) + ":")
            put = f"{UPSERT} {{}} ON CONFLICT (key) DO UPDATE SET n = o.n + 100"
            one = put.format(f"VALUES ('{key}', 1)")
            for first, sqlstate in [
                    (f"UPDATE orders SET n = 0 WHERE key = '{key}'", "21000"),
                    (f"{UPSERT} VALUES ('{key}new', 1)", "21000"),
                    (one, "21000"),
                    (f"DELETE FROM orders WHERE key = '{key}'", None)]:
                self.assert_same(f"WITH first AS ({first} RETURNING key, n) "
                                 + put.format("TABLE first"), sqlstate)
            self.assert_same(f"WITH last AS ({one}) {one}", "21000")
            self.assert_same(f"WITH last AS ({one}) {one} WHERE false")
            self.assert_same(f"""WITH last AS ({one}) {UPSERT} VALUES ('{key}', 1), ('{key}', 2)
                                 ON CONFLICT DO NOTHING""")
            for last in "UPDATE orders SET n = 0", "DELETE FROM orders":
                self.assert_same(f"WITH last AS ({last}) {one}")

    def test_a_session_needs_no_preparation(self):
        fresh = self.connect("app", self.servers["coordinator"])
        put = f"{UPSERT} VALUES ('{self.far}:x', 1) ON CONFLICT (key) DO UPDATE SET n = o.n + 1"
        self.assertEqual([fresh.value(put + " RETURNING n") for _ in range(2)], [1, 2])
        fresh(f"BEGIN; {put}; ROLLBACK; PREPARE put AS {put} RETURNING n")
        self.assertEqual(fresh.value("EXECUTE put"), 3)

        # The shard gets one statement, and it names the partition.
        leaf = self.db.value(f"SELECT tableoid::regclass FROM orders WHERE key = '{self.far}:x'")
        self.shards["west"](f"ALTER TABLE {leaf} RENAME TO moved")
        self.assert_refused(fresh, "EXECUTE put", "42P01", "DO UPDATE SET n = (existing.n + 1)")
        self.db(f"ALTER FOREIGN TABLE {leaf} OPTIONS (SET table_name 'moved')")
        self.assertEqual(fresh.value("EXECUTE put"), 4)

    def test_triggers_fire_as_on_one_server(self):
        self.db("""CREATE TABLE log (entry text);
                   CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                       INSERT INTO log VALUES (concat_ws(' ', TG_WHEN, TG_OP, old.n, new.n));
                       new.note := TG_OP;
                       RETURN CASE WHEN TG_OP = 'INSERT' OR old.n <> 33 THEN new END;
                   END $$""")
        for number, event in enumerate([
                "BEFORE INSERT ON orders FOR EACH ROW", "AFTER INSERT ON orders FOR EACH ROW",
                "BEFORE UPDATE ON orders FOR EACH ROW", "AFTER UPDATE OF n ON orders FOR EACH ROW",
                "AFTER UPDATE OF doc ON orders FOR EACH ROW", "AFTER UPDATE ON orders"]):
            trigger = f"CREATE TRIGGER t{number} {event} EXECUTE FUNCTION note();"
            for action in "NOTHING", "UPDATE SET n = o.n + 100, note = excluded.note":
                self.assert_same(f"{trigger} {UPSERT} {SOME} ON CONFLICT (key) DO {action};"
                                 "TABLE log")

    def test_grants_and_policies_hold(self):
        clerk = self.add_clerk()
        self.on_both("""GRANT SELECT, INSERT, DELETE, UPDATE (n) ON orders TO pg_monitor;
                        ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
                        CREATE POLICY small ON orders USING (n < 20) WITH CHECK (n < 10)""")
        put = UPSERT + "VALUES ({}, 1) ON CONFLICT (key) DO UPDATE SET {}"
        for i in range(1, 9):
            mine, hidden, new = f"'t{i}:{i}'", f"'t{i}:{i + 27}'", f"'t{i}:new'"
            for sql, sqlstate in [
                    (f"{UPSERT} VALUES ({new}, 15)", "42501"),
                    (f"UPDATE orders SET n = 15 WHERE key = {mine}", "42501"),
                    (put.format(mine, "n = 2"), None),
                    (put.format(mine, "n = 15"), "42501"),
                    (put.format(mine, "note = ''"), "42501"),
                    (put.format(hidden, "n = 2"), "42501"),
                    (f"{UPSERT} VALUES ({new}, 15) ON CONFLICT DO NOTHING", "42501")]:
                self.assert_same(clerk + sql, sqlstate)

        # No expression meets a hidden row, which its error would give away.
        for sql in ["SELECT key FROM orders WHERE 100 / (n - 30) < 0",
                    "SET LOCAL enable_sort = off; SELECT key FROM orders ORDER BY 100 / (n - 30)",
                    "SELECT key FROM orders a JOIN orders b USING (key) WHERE 9 / (b.n - 30) < 1",
                    "DELETE FROM orders WHERE 100 / (n - 30) < 0"]:
            self.assert_same(clerk + sql)

    def test_a_view_checks_its_rows(self):
        self.on_both("CREATE VIEW small AS SELECT * FROM orders WHERE n < 45 WITH CHECK OPTION")
        put = f"INSERT INTO small AS s (key, n) {SOME} ON CONFLICT (key) DO UPDATE SET n = s.n + "
        self.assert_same(put + "1")
        self.assert_same(put + "9", "44000")


class Expressions(Twins):
    def setUp(self):
        super().setUp()
        self.on_both("ALTER TABLE orders DROP twice")  # so that an UPDATE is sent whole

    def statements(self, condition):
        """One for each way in which a condition reaches a shard."""
        tenant = f"key LIKE '{self.far}:%' AND {condition}"
        return [f"SELECT key FROM orders o WHERE {condition}",
                f"SELECT count(*) FROM orders o WHERE {tenant}",
                f"UPDATE orders o SET n = 0 WHERE {condition}",
                f"UPDATE orders o SET n = ({condition})::int",
                f"DELETE FROM orders o WHERE {tenant}",
                f"{UPSERT} {SOME} ON CONFLICT (key) DO UPDATE SET n = 0 WHERE {condition}"]

    def test_values_are_computed_under_the_sessions_settings(self):
        self.db("""CREATE FUNCTION unqualified() RETURNS text STABLE LANGUAGE plpgsql AS
                       'BEGIN RETURN (SELECT v FROM words); END';
                   CREATE TABLE words AS SELECT 'word' AS v;
                   SET datestyle = german; SET intervalstyle = iso_8601;
                   SET extra_float_digits = -3; SET app.third = '0.33333333333333333'""")
        for value in ["current_date::text", "(now() - (now() - interval '1 hour'))::text",
                      "current_setting('app.third')::float8::text", "unqualified()",
                      "current_setting('datestyle')", "(SELECT current_date::text)"]:
            self.on_both(f"UPDATE orders SET note = {value}")
            for sql in self.statements(f"o.note = {value}"):
                self.assert_same(sql)
        self.assert_same(f"""SELECT (SELECT count(*) FROM orders WHERE key LIKE '{self.far}:%'
                                        AND note = (current_date + i)::text)
                               FROM generate_series(-1, 1) i""")
        self.db("ALTER SERVER west OPTIONS (async_capable 'true')")
        self.assert_same("SELECT key FROM orders WHERE note = current_date::text")

    def test_a_cast_to_text_follows_the_sessions_settings(self):
        self.db("SET extra_float_digits = -3; SET bytea_output = escape")
        for value in ["o.n / 7::float8", "point(o.n / 7.0, 1)", "circle(point(0, 0), o.n / 7.0)",
                      "int4send(o.n)"]:
            self.on_both(f"UPDATE orders o SET note = ({value})::text")
            for sql in self.statements(f"o.note = ({value})::text"):
                self.assert_same(sql)

    def test_a_value_that_no_row_needs_raises_no_error(self):
        self.db("SET plan_cache_mode = force_generic_plan")
        for value in "current_setting('app.unset')::int", "(SELECT n FROM plain.orders)":
            for condition in [f"CASE WHEN o.n > 99 THEN {value} ELSE o.n END > 9",
                              f"coalesce(o.n, {value}) > 9"]:
                for sql in self.statements(condition):
                    self.assert_same(sql)
            self.assert_same(f"""SELECT sum(n + {value}) FILTER (WHERE n > 99) FROM orders
                                  WHERE key LIKE '{self.far}:%'""")
            put = f"{UPSERT} VALUES ('{{}}', 1) ON CONFLICT (key) DO UPDATE SET n = {value}"
            self.assert_same(put.format(self.far + ":new"))
            self.assert_same(put.format(self.far_key) + " WHERE o.n > 99")
        for sql in self.statements("CASE WHEN $1 <> 0 THEN o.n + 1 / $1 ELSE o.n END > 9"):
            self.assert_same(f"PREPARE q (int) AS {sql}; EXECUTE q(0)")

        # A value that cannot fail is still sent.
        for sql in self.statements("CASE WHEN o.n > 9 THEN now() END IS NULL")[:3]:
            self.assertIn("CASE", self.remote_sql(sql)[0])

    def test_an_outer_join_gives_null_for_any_domain(self):
        for session in self.db, *self.shards.values():
            session("CREATE DOMAIN public.sure AS integer NOT NULL")
        self.shard("lines", columns="n sure", how="4, servers => '{east, west}'")
        self.db("CREATE TABLE plain.lines (LIKE lines)")
        self.on_both("INSERT INTO lines SELECT key, n FROM orders; ANALYZE lines")
        for kind in "LEFT", "FULL":
            for where in "true", f"key LIKE '{self.far}:%'":
                side = f"(SELECT * FROM lines WHERE {where})"
                self.assert_same(f"""SELECT a.n, b.n FROM {side} a {kind} JOIN {side} b
                                         ON b.key = a.key AND b.n > 20""")


class OwnWrites(Twins):
    def test_a_statement_does_not_see_its_own_writes(self):
        copy = "'t' || (n + 1) % 9 || ':copy' || key"
        for sql in [
                f"INSERT INTO orders (key, n) SELECT {copy}, n FROM orders",
                f"{UPSERT} SELECT 't' || (n + 1) % 9 || ':' || n + 1, n FROM orders "
                "ON CONFLICT (key) DO UPDATE SET n = o.n + excluded.n",
                f"""INSERT INTO orders (key, n) SELECT {copy}, (SELECT count(*) FROM orders b
                                                                 WHERE b.n <= a.n) FROM orders a""",
                "UPDATE orders a SET n = (SELECT sum(n) FROM orders b WHERE b.n <= a.n)",
                "UPDATE orders a SET n = b.n FROM orders b WHERE b.n = a.n + 1",
                "UPDATE orders SET n = n + 100 WHERE n < (SELECT avg(n) FROM orders)",
                "UPDATE orders SET n = 0 RETURNING (SELECT sum(n) FROM orders)",
                "DELETE FROM orders a WHERE EXISTS (SELECT FROM orders b"
                "                                    WHERE b.n = a.n - 1 OFFSET 0)",
                "DELETE FROM orders a USING orders b WHERE b.n = a.n - 1",
                "WITH gone AS (DELETE FROM orders RETURNING n) SELECT n FROM gone UNION ALL "
                "SELECT n FROM orders",
                f"""WITH gone AS (DELETE FROM orders RETURNING key, n)
                    INSERT INTO orders (key, n) SELECT {copy}, n FROM gone""",
                f"""WITH more AS (INSERT INTO orders (key, n) SELECT {copy}, n FROM orders)
                    UPDATE orders SET n = -n""",
                f"""DO $$ DECLARE r record; BEGIN
                        FOR r IN SELECT {copy} AS key FROM orders LOOP
                            INSERT INTO orders (key) VALUES (r.key);
                        END LOOP; END $$""",
                """DO $$ DECLARE r record; BEGIN
                       FOR r IN SELECT n FROM orders LOOP BEGIN
                           DELETE FROM orders WHERE n = 41 - r.n AND n < 30;
                           PERFORM 1 / (r.n % 2);
                       EXCEPTION WHEN division_by_zero THEN END; END LOOP; END $$""",
                "DECLARE c CURSOR FOR SELECT n FROM orders; UPDATE orders SET n = 0; FETCH ALL c",
                "DECLARE c CURSOR FOR SELECT n FROM orders; DELETE FROM orders; FETCH ALL c"]:
            for joins in "on", "off":
                self.assert_same(f"""SET LOCAL enable_hashjoin = {joins};
                    SET LOCAL enable_mergejoin = {joins}; SET LOCAL enable_material = {joins};
                    SET LOCAL jit = off; {sql}""")
            self.db("ALTER SERVER west OPTIONS (async_capable 'true')")
            self.assertIn(self.outcome("public", sql),
                          [self.outcome("plain", sql), "0A000" if "DECLARE" in sql else None], sql)
            self.db("ALTER SERVER west OPTIONS (DROP async_capable)")

        self.db("BEGIN; DECLARE c CURSOR FOR SELECT n FROM orders")
        self.db.cursor.copy_expert("COPY orders (key) FROM STDIN", io.StringIO(f"{self.far}:x\n"))
        self.assertEqual(len(self.db("FETCH ALL c")), 40)
        self.db("ROLLBACK")

    def test_a_volatile_function_sees_the_rows_so_far(self):
        self.db("""CREATE FUNCTION so_far() RETURNS bigint LANGUAGE plpgsql
                       AS 'BEGIN RETURN (SELECT count(*) FROM orders); END'""")
        insert = "INSERT INTO orders SELECT format('t%s:x%s', i % 9, i), {} " \
                 "FROM generate_series(1, 20) i"
        self.assert_same(insert.format("so_far()"))
        late = insert.format("CASE WHEN i > 5 THEN so_far() END")
        self.assertEqual(self.outcome("public", late), "0A000")
        self.assertIn("RETURNING", self.message)
        self.assert_same(late + " RETURNING n")

    def test_a_row_that_a_trigger_has_changed_is_not_passed_over(self):
        for change in "UPDATE orders SET n = 0", "DELETE FROM orders":
            self.assert_same(f"""
                CREATE FUNCTION pg_temp.touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                    UPDATE orders SET note = '' WHERE key = old.key; RETURN coalesce(new, old);
                END $$;
                CREATE TRIGGER touch BEFORE UPDATE OF n OR DELETE ON orders
                    FOR EACH ROW EXECUTE FUNCTION pg_temp.touch();
                {change} WHERE key = '{self.far_key}'""", "27000")

    def test_what_cannot_be_read_in_time_is_refused(self):
        self.db("""CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql
                       AS 'BEGIN RETURN (SELECT sum(n) FROM orders); END'""")
        for sql in [
                "UPDATE orders SET n = total() + n",
                "UPDATE orders a SET n = 0 RETURNING (SELECT sum(n) FROM orders WHERE n > a.n)",
                "DECLARE c CURSOR FOR TABLE orders FOR SHARE; SAVEPOINT s; DELETE FROM orders;"
                "FETCH ALL c"]:
            self.assertEqual(self.outcome("public", sql), "0A000", sql)
            self.assertIn("as it was when the statement began", self.message)

    def test_a_write_under_another_user_mapping_is_not_missed(self):
        clerk = self.add_clerk()
        self.on_both("""CREATE VIEW all_orders AS TABLE orders;
                        GRANT ALL ON orders, all_orders TO pg_monitor""")
        write = f"{clerk} INSERT INTO orders VALUES ('{self.far}:new');"
        reads = ["TABLE all_orders", "DELETE FROM all_orders",
                 f"INSERT INTO all_orders VALUES ('{self.far}:new') ON CONFLICT DO NOTHING"]
        for sql in reads:
            self.assert_same(write + sql)
        self.db("CREATE USER MAPPING FOR CURRENT_USER SERVER west OPTIONS (user 'postgres')")
        for sql in reads:
            self.assertEqual(self.outcome("public", write + sql), "0A000", sql)
            self.assertIn("another user mapping", self.message)

    def test_a_failed_cursor_is_left_alone(self):
        self.db("BEGIN; DECLARE c CURSOR FOR SELECT 1 / (n * random())::int * 0 / 0 FROM orders;"
                "SAVEPOINT s")
        self.assert_refused(self.db, "FETCH c", "22012")
        self.db("ROLLBACK TO s; RELEASE s; DELETE FROM orders; COMMIT")
        self.assertEqual(self.db("TABLE orders"), [])

    def test_a_cursor_that_failed_ahead_of_a_write_returns_no_part_of_its_rows(self):
        self.db("""BEGIN; DECLARE c CURSOR FOR SELECT n FROM orders
                    WHERE key = %s AND 1 / (n - n) = 0;
                   SAVEPOINT s""", self.far_key)
        self.assert_refused(self.db, f"DELETE FROM orders WHERE key = '{self.far_key}'", "22012")
        self.db("ROLLBACK TO s")
        self.assert_refused(self.db, "FETCH ALL c", "24000")


class Cascades(Twins):
    """An order can refer to another.  Lines refer to orders, and notes to lines."""

    def setUp(self):
        ShardTestCase.setUp(self)
        columns = 'up text COLLATE "C", n integer'
        self.shard("orders", columns=columns)
        self.db("CREATE SCHEMA plain; SET jit = off")
        for table, parent, action in [("orders", "orders", "SET NULL"),
                                      ("lines", "orders", "CASCADE"),
                                      ("notes", "lines", "CASCADE"), ("archive", None, None)]:
            if table != "orders":
                self.shard(table, columns=columns, how="colocate_with => 'orders'")
            self.db(f'CREATE TABLE plain.{table} (key text COLLATE "C" PRIMARY KEY, {columns})')
            if parent:
                key = f"""ALTER TABLE {table} ADD FOREIGN KEY (up) REFERENCES {parent}
                              ON DELETE {action} ON UPDATE CASCADE"""
                self.db(f"SET search_path = plain; {key}; RESET search_path")
                self.db("SELECT prefixroute.for_each_shard('orders', %s)", key)
        self.on_both("""INSERT INTO orders
                        SELECT format('t%s:%s', i % 9, i),
                               CASE WHEN i > 9 THEN format('t%s:%s', i % 9, i - 9) END, i
                          FROM generate_series(1, 27) i;
                        INSERT INTO lines SELECT key || 'l', key, n FROM orders;
                        INSERT INTO notes SELECT key || 'n', key, n FROM lines""")

    def outcome(self, path, sql):
        found = super().outcome(path, sql)
        return found if isinstance(found, str) else (
            found, super().outcome(path, f"{sql}; TABLE lines UNION ALL TABLE notes"))

    def test_a_cascade_is_not_seen_before_the_statement_ends(self):
        rename = "UPDATE orders SET key = key || 'x' WHERE n > 18"
        upsert = f"""{UPSERT} SELECT key, 0 FROM orders WHERE n = 20
                     ON CONFLICT (key) DO UPDATE SET key = o.key || 'x' """
        for change in "DELETE FROM orders WHERE n > 18", rename, rename + " AND random() < 2":
            self.assert_same(f"""WITH done AS ({change} RETURNING key)
                                 TABLE done UNION ALL SELECT up FROM lines""")
            self.assert_same(f"DECLARE c CURSOR FOR TABLE lines; {change}; FETCH ALL c")
            late = change + " RETURNING (SELECT count(*) FROM {} WHERE n = orders.n)"
            self.assertEqual(self.outcome("public", late.format("lines")), "0A000")
            self.assert_same(late.format("archive"))
        self.assert_same(f"DECLARE c CURSOR FOR TABLE lines; {upsert}; FETCH ALL c")

    def test_a_write_does_not_miss_the_rows_that_a_cascade_has_changed(self):
        gone = "WITH gone AS (DELETE FROM orders WHERE n > 18 RETURNING *) "
        for sql, sqlstate in [
                (gone + "UPDATE lines l SET up = g.up FROM gone g WHERE l.up = g.key", "27000"),
                (gone + "DELETE FROM notes WHERE n IN (SELECT n FROM gone) RETURNING *", "27000"),
                (gone + "INSERT INTO lines SELECT key || 'l', up FROM gone ON CONFLICT DO NOTHING",
                 "0A000"),
                ("DELETE FROM orders WHERE random() < 2", "27000"),
                ("UPDATE orders SET key = key || 'x' WHERE random() < 2", "27000")]:
            self.assertIsInstance(self.outcome("plain", sql), tuple, sql)
            self.assertEqual(self.outcome("public", sql), sqlstate, sql)
        for sql in [
                gone + "INSERT INTO archive TABLE gone RETURNING *",
                gone + "UPDATE lines l SET n = 0 FROM gone g WHERE l.key = g.up || 'l'",
                "DELETE FROM orders",
                "DELETE FROM orders USING generate_series(1, 2) WHERE n > 18",
                """WITH gone AS (DELETE FROM lines RETURNING up)
                   DELETE FROM orders WHERE key IN (TABLE gone) AND n > 18""",
                """WITH done AS (UPDATE orders SET key = key, n = 0 RETURNING key)
                   INSERT INTO lines SELECT key || 'more', key FROM done""",
                f"""{UPSERT} SELECT key, 1 FROM orders
                    ON CONFLICT (key) DO UPDATE SET key = excluded.key, n = 0"""]:
            self.assert_same(sql)

    def test_a_function_does_not_miss_them_either(self):
        self.db("""CREATE FUNCTION lines_of(k text) RETURNS bigint LANGUAGE plpgsql
                       AS 'BEGIN RETURN (SELECT count(*) FROM lines WHERE up = k); END';
                   CREATE FUNCTION save() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                       INSERT INTO archive SELECT * FROM lines WHERE up = old.key; RETURN old;
                   END $$""")
        gone = "DELETE FROM orders WHERE n > 18"
        self.assertEqual(self.outcome("public", gone + " RETURNING lines_of(key)"), "0A000")
        self.assert_same(f"{gone}; SELECT lines_of(key) FROM orders")
        self.assert_same(f"""CREATE TRIGGER save BEFORE DELETE ON orders
                                 FOR EACH ROW EXECUTE FUNCTION save(); {gone}; TABLE archive""")

    def test_no_trigger_is_made_that_a_cascade_would_pass_by(self):
        self.db("CREATE FUNCTION noop() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END'")
        create = "CREATE TRIGGER t AFTER {} FOR EACH ROW EXECUTE FUNCTION noop()"
        for event in ["DELETE ON lines", "UPDATE ON lines", "UPDATE ON orders",
                      "DELETE ON notes_p4_1"]:
            self.assert_refused(self.db, create.format(event), "55000", "would miss the changes")
        for event in "INSERT ON lines", "DELETE ON orders", "DELETE ON archive":
            self.db(create.format(event))
        add = "SELECT prefixroute.add_foreign_key('archive', 'up', 'orders', '{}')"
        self.assert_refused(self.db, add.format("cascade"), "55000", "Trigger t on public.archive")
        self.db(add.format("set null"))

        check = "SELECT DISTINCT problem FROM prefixroute.check_shards('archive') ORDER BY 1"
        self.assertEqual(self.db(check), [])
        self.db("""SELECT prefixroute.for_each_shard('orders', '
                       ALTER TABLE lines ADD UNIQUE (key, n);
                       ALTER TABLE archive ADD CONSTRAINT own FOREIGN KEY (key, n)
                           REFERENCES lines (key, n) ON DELETE CASCADE ON UPDATE CASCADE')""")
        self.assertEqual(self.db.column(check), [
            f"On server {name}, foreign key own acts on updates of public.lines.n, which is in no "
            "unique index of the coordinator." for name in SHARDS] + [
            "Trigger t on public.archive would miss the changes that foreign key own makes on a "
            "shard."])
        self.db("ALTER TABLE ONLY lines ADD UNIQUE (key, n); DROP TRIGGER t ON archive")
        self.assertEqual(self.db(check), [])
