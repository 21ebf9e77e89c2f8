"""Roles can do after a move between servers what they could before it, and see no more."""
from placing import PlacementTestCase

ROLES = ["deleter", "inserter", "rekeyer", "leaf_reader", "table_reader", "column_reader"]
DRY_RUN = "CALL prefixroute.move_partition('orders_p2_0', 'east', dry_run => true)"


class Access(PlacementTestCase):
    def setUp(self):
        super().setUp()
        self.family(2)
        for session in [self.db, *self.shards.values()]:
            for role in ROLES:
                session(f"DROP ROLE IF EXISTS {role}; CREATE ROLE {role} LOGIN")

    def map_role(self, role):
        for server in self.shards:
            self.db(f"""CREATE USER MAPPING FOR {role} SERVER {server}
                            OPTIONS (user '{role}', password_required 'false')""")

    def outcome(self, role, statement):
        self.db(f"BEGIN; SET LOCAL ROLE {role}")
        outcome = self.db.sqlstate(statement)
        self.db("ROLLBACK")
        return outcome

    def holders(self, server, relation, privilege="SELECT", column="code"):
        return [role for role in ROLES if self.shards[server].value(
            "SELECT has_column_privilege(%s, %s, %s, %s)", role, relation, column, privilege)]

    def stored_name(self):
        return self.db.value("SELECT prefixroute.routing_map('orders')->'partitions'->0->>'name'")

    def test_the_coordinators_roles_go_on(self):
        here, there = (self.db.value(f"SELECT min(key) FROM lines_p2_{r}") for r in (1, 0))
        self.db("""
            CREATE FUNCTION noop() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
            CREATE TRIGGER t AFTER INSERT OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION noop();
            GRANT DELETE ON orders TO deleter;
            GRANT INSERT ON orders, lines TO inserter;
            GRANT SELECT, UPDATE ON lines TO rekeyer;
            GRANT SELECT ON orders_p2_0 TO leaf_reader;
            GRANT SELECT (n) ON orders_p2_0 TO column_reader""")
        expected = {
            ("deleter", "DELETE FROM orders"): None,
            ("deleter", "UPDATE orders SET n = 1"): "42501",
            ("inserter", f"INSERT INTO orders VALUES ('{there}:new')"): None,
            ("inserter", "TABLE orders"): "42501",
            ("rekeyer", f"UPDATE lines SET key = '{there}2', up = NULL WHERE key = '{here}'"): None,
            ("leaf_reader", "TABLE orders_p2_0"): None,
            ("column_reader", "SELECT n FROM orders_p2_0"): None,
            ("column_reader", "SELECT code FROM orders_p2_0"): "42501"}
        for role in {role for role, _ in expected}:
            self.map_role(role)
        self.assertEqual({case: self.outcome(*case) for case in expected}, expected)
        for server in "east", None:
            self.call("move_partition('orders_p2_0', %s)", server)
            self.assertEqual({case: self.outcome(*case) for case in expected}, expected, server)
            if server:
                self.assertEqual(self.holders(server, "orders"), ["deleter", "inserter"])
                self.assertEqual(self.holders(server, "orders", "UPDATE"), [])
                self.assertEqual(self.holders(server, "lines", column="up"), ["rekeyer"])

    def test_a_shards_grants_stay_on_the_table_or_the_partition(self):
        self.call("move_partition('orders_p2_0', 'east')")
        leaf = self.stored_name()
        self.shards["east"](f"""GRANT SELECT ON orders TO table_reader;
                                GRANT SELECT ON {leaf} TO leaf_reader WITH GRANT OPTION;
                                GRANT SELECT (n) ON orders, {leaf} TO column_reader""")
        self.call("move_partition('orders_p2_0', 'west')")
        for relation, reader in ("orders", "table_reader"), (leaf, "leaf_reader"):
            self.assertEqual(self.holders("west", relation), [reader])
            self.assertEqual(self.holders("west", relation, column="n"), [reader, "column_reader"])
        self.assertEqual(self.holders("west", leaf, "SELECT WITH GRANT OPTION"), ["leaf_reader"])

        self.shards["west"](f"ALTER TABLE {leaf} ENABLE ROW LEVEL SECURITY")
        self.assert_refused(self.db, DRY_RUN, "55000", "has row security of its own")

    def test_a_partitions_own_row_security_is_refused(self):
        self.db("ALTER TABLE orders_p2_0 ENABLE ROW LEVEL SECURITY")
        self.assert_refused(self.db, DRY_RUN, "55000", "has row security of its own")
