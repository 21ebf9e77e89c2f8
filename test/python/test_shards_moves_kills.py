"""Moves between servers under writers, with kills, crashes and changes in their way."""
import contextlib
import re

from moving import INVENTORY, UNFINISHED, Background, wait_until
from placing import AT_GATE, GATE, PlacementTestCase, Writers


class Kills(PlacementTestCase):
    def gates(self):
        for name in self.servers:
            self.session(name)(GATE)

    def hold(self, statement, server, state):
        """Starts a move, and stops it in the commit by which a server enters that state.

        Returns the move and the session that keeps it there.
        """
        holder = self.session(server)
        holder("SELECT pg_advisory_lock(7, hashtext(%s))", state)
        mover = Background(self.session(), f"CALL prefixroute.{statement}")
        wait_until(lambda: not mover.is_alive() or holder(AT_GATE))
        self.assertTrue(mover.is_alive(), f"{statement} ended early: {mover.error}")
        return mover, holder

    def restart(self, name):
        if name == "coordinator":
            self.servers[name].control("start")
            self.db = self.session()
        else:
            self.start(name)

    def interrupt(self, statement, server, state, victim):
        """The victim is "mover", for its session alone, or a server, which is left down."""
        mover, holder = self.hold(statement, server, state)
        if victim == "mover":
            self.db("SELECT pg_terminate_backend(%s)", mover.pid)
        else:
            self.servers[victim].control("stop", "immediate")
        holder.close()
        self.assertIsNotNone(mover.outcome())

    def interrupted(self):
        wait_until(lambda: self.db(UNFINISHED)[0][1] == "interrupted")
        return self.db.value(UNFINISHED)

    def test_from_one_server_to_two_to_three_and_back(self):
        self.add_north()
        self.family(3)
        self.gates()
        before = self.db.column(INVENTORY)
        two, three = "shard_table('orders', '{east, west}')", "'orders', '{east, west, north}'"
        shuttle = "move_partition('orders_p3_0', '{}')".format
        with Writers(self.servers["coordinator"]) as writers:
            # Each row: a move, where it is stopped, who is killed, how it ends, and the result.
            for statement, server, state, victim, ending, places in [
                    (two, "east", "open", "mover", "cancel", [None] * 3),
                    (two, "east", "sealed", "east", "cancel", [None] * 3),
                    (two, "coordinator", "switched", "coordinator", "cancel", [None] * 3),
                    (two, "east", "switched", "east", "cancel", ["east", None, None]),
                    (two, "west", "sealed", "mover", "resume", ["east", "west", "east"]),
                    (shuttle("west"), "east", "sealed", "mover", "cancel", None),
                    (shuttle("west"), "west", "sealed", "west", "cancel", None),
                    (shuttle("west"), "coordinator", "switched", "mover", "cancel", None),
                    (shuttle("west"), "coordinator", "switched", "east", "resume",
                     ["west", "west", "east"]),
                    (shuttle("east"), "east", "switched", "coordinator", "cancel",
                     ["east", "west", "east"]),
                    (f"rebalance_shards({three})", "east", "switched", "east", "resume", "three"),
                    ("rebalance_shards('orders', '{NULL}')", "west", "sealed", "coordinator",
                     "resume", [None] * 3)]:
                places = places or self.places()
                with writers.outage():
                    self.interrupt(statement, server, state, victim)
                    if victim in self.shards:
                        self.assert_refused(
                            self.db, f"CALL prefixroute.{ending}_move({self.interrupted()})",
                            "08006", "cannot be reached")
                    if victim != "mover":
                        self.restart(victim)
                    self.call(f"{ending}_move({self.interrupted()})")
                if places == "three":
                    self.assertEqual(sorted(self.places()), sorted(self.shards))
                else:
                    self.assertEqual(self.places(), places, (statement, server, state, victim))
        self.assertEqual([[row for row in rows if ":w" not in row[0]] for rows in self.contents()],
                         self.rows)
        self.assert_sound()
        self.assert_constraints_hold()
        self.assertEqual(self.db.column(INVENTORY), before)
        for shard in self.shards.values():
            self.assertEqual(shard("TABLE prefixroute.routed_tables"), [])

    def test_sealed_rows_give_errors_until_the_coordinator_decides(self):
        self.family(2)
        self.call("move_partition('orders_p2_0', 'east')")
        self.gates()
        tenant, east = self.tenant_on("east"), self.shards["east"]
        leaf = self.db.value("SELECT prefixroute.routing_map('orders')->'partitions'->0->>'name'")
        self.interrupt("move_partition('orders_p2_0', 'west')", "coordinator", "switched", "mover")
        number = self.interrupted()
        for session, statement in [
                (self.db, f"SELECT FROM orders WHERE key ^@ '{tenant}:'"), (east, f"TABLE {leaf}"),
                (east, "DELETE FROM orders"), (east, f"INSERT INTO orders VALUES ('{tenant}:new')"),
                (east, "TRUNCATE lines")]:
            self.assert_refused(session, statement, "42P01")
        for shard in self.shards.values():
            self.assert_refused(shard, f"CALL prefixroute.cancel_move({shard.value(UNFINISHED)})",
                                "55000", "only its coordinator")
        self.assert_refused(self.db, "CALL prefixroute.move_partition('orders_p2_1', 'west')",
                            "55000", "has not ended")

        # The target is gone for good.
        self.db("DROP SERVER west CASCADE")
        del self.shards["west"]
        self.call(f"cancel_move({number})")
        self.assert_whole()

    def interrupt_move_to_west(self, source, server, state, victim):
        self.family(2)
        self.call("move_partition('orders_p2_0', %s)", source)
        self.gates()
        self.interrupt("move_partition('orders_p2_0', 'west')", server, state, victim)
        return self.interrupted()

    def test_renamed_servers_are_still_told_the_decision(self):
        number = self.interrupt_move_to_west("east", "coordinator", "switched", "mover")
        self.db("ALTER SERVER east RENAME TO orient; ALTER SERVER west RENAME TO east")
        self.call(f"cancel_move({number})")
        self.assert_whole()

    def test_a_sealed_shards_table_cannot_change_until_the_swap_ends(self):
        number = self.interrupt_move_to_west("east", "west", "switched", "west")
        self.restart("west")
        add = "ALTER TABLE lines ADD note text"
        for change in [add, "ALTER TABLE orders RENAME n TO m", "CREATE INDEX ON orders (n)",
                       "ALTER TABLE lines RENAME CONSTRAINT up_same_prefix TO other"]:
            self.assert_refused(self.shards["west"], change, "55006", "resume_move")
        self.shards["west"]("CREATE TABLE other (); ALTER TABLE other ADD n int")
        self.call(f"resume_move({number})")
        self.assert_whole()
        self.db("SELECT prefixroute.for_each_shard('lines', %s)", add)

    def lose_target_after_decision(self, source):
        number = self.interrupt_move_to_west(source, "west", "switched", "west")
        self.addCleanup(self.start, "west")
        self.db("DROP SERVER west CASCADE")
        self.assert_refused(self.db, f"CALL prefixroute.resume_move({number})", "55000",
                            "keeps them as plain tables")
        warning, = (told for told in self.call(f"cancel_move({number})") if "WARNING" in told)
        keeper = self.shards.get(source, self.db)
        for table, rows in zip(["orders", "lines"], self.rows):
            kept = re.search(rf"public\.{table}\w+_kept", warning)[0]
            self.assertCountEqual(keeper(f"TABLE {kept}") + self.db(f"TABLE {table}"), rows)
            keeper(f"DELETE FROM {kept}; DROP TABLE {kept}")
        self.assertEqual(self.db(UNFINISHED) + keeper(UNFINISHED), [])

    def test_the_coordinator_keeps_the_rows_of_a_target_that_is_gone(self):
        self.lose_target_after_decision(None)

    def test_a_shard_keeps_the_rows_of_a_target_that_is_gone(self):
        self.lose_target_after_decision("east")


class Changes(PlacementTestCase):
    def setUp(self):
        super().setUp()
        self.family(2)
        self.call("move_partition('orders_p2_0', 'east')")

    @contextlib.contextmanager
    def before_swap(self, server):
        """Keeps a move from east to a server waiting for its locks, with its copy made."""
        holder = self.session("east")
        holder("BEGIN; LOCK ONLY orders IN ACCESS SHARE MODE")
        mover = Background(self.session(),
                           f"CALL prefixroute.move_partition('orders_p2_0', {server})")
        wait_until(lambda: not mover.is_alive()
                   or self.db("SELECT 1 FROM prefixroute.moves WHERE phase = 'swap'"))
        yield mover
        holder.close()

    def test_direct_writes_of_any_size_arrive(self):
        tenant, east = self.tenant_on("east"), self.shards["east"]
        with self.before_swap("NULL") as mover:
            # The log grows long enough to be replaced, and two unique values change places.
            east(f"""INSERT INTO orders SELECT '{tenant}:big:' || i || repeat('x', 99)
                       FROM generate_series(1, 12000) i;
                     UPDATE orders SET code = 'moved' || code WHERE code IN ('0', '2');
                     UPDATE orders SET code = 2 - right(code, 1)::int WHERE code ^@ 'moved';
                     DELETE FROM orders WHERE code = '3';
                     UPDATE lines SET key = key || '2'""")
            self.rows = self.contents()
        mover.finish()
        self.assertEqual(self.places(), [None, None])
        self.assert_whole()

    def test_an_invalid_index_of_the_target_is_built_before_the_swap(self):
        self.call("move_partition('orders_p2_1', 'west')")
        west = self.shards["west"]
        west("CREATE INDEX ON ONLY orders (abs(n))")
        count = "SELECT count(*) FROM pg_indexes WHERE indexdef ~ 'abs'"
        with self.before_swap("'west'") as mover:
            self.assertEqual(west.value(count), 2)
        mover.finish()
        self.assertEqual(west.value(count), 2)

    def test_truncate_and_ddl_end_the_step_and_lose_nothing(self):
        for server, change in [("east", "TRUNCATE lines"),
                               ("west", "ALTER TABLE lines ADD CHECK (up <> '')")]:
            with self.before_swap("'west'") as mover:
                self.shards[server](change)
                self.rows = self.contents()
            self.assertIn("changed during the move", mover.outcome().pgerror)
            self.call(f"cancel_move({self.db.value(UNFINISHED)})")
            self.assertEqual(self.places(), ["east", None])
        self.assert_whole()
