"""Moves between servers under writers, with kills, crashes and changes in their way."""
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
