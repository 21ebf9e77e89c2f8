"""Tables, moves and checks for the tests that hold a concurrent move in one phase."""
import contextlib
import itertools
import os
from pathlib import Path

from moving import GATE, INVENTORY, UNFINISHED, Move, MoveTestCase, wait_until

SANDBOX = Path(os.environ["SANDBOX"])
OWNER, STRANGER = "online_owner", "online_stranger"
FORBIDDEN = "42501"

# The tenant "big" is too large to move in place.  Slots 0 and 1 are in different leaves.
SCHEMA = f"""
    SELECT prefixroute.create_rule('own');
    SELECT prefixroute.pin('own', tenant, 0) FROM unnest('{{big, t1}}'::text[]) tenant;
    GRANT CREATE ON SCHEMA public TO {OWNER};
    SET ROLE {OWNER}; {GATE}
    CREATE TABLE t (key text COLLATE "C" PRIMARY KEY, n int NOT NULL, note text)
        PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('t', 2);
    CREATE TABLE plain (LIKE t INCLUDING ALL);
    CREATE INDEX ON t (gate(n)); CREATE INDEX ON plain (gate(n));
    RESET ROLE;
"""
ROWS = """
    INSERT INTO t SELECT CASE WHEN i > 200 THEN 'big' ELSE 't' || i % 10 END || ':' || i, i
      FROM generate_series(1, 3000) i;
    INSERT INTO plain TABLE t;
"""
RESIZE = Move("resize", ("t", 3))  # in one step
GROW = Move("resize", ("t", 4))
PIN = Move("pin", ("own", "big", 1))
SMALL_PIN = Move("pin", ("own", "t1", 1))
SPAN = Move("set_span", ("own", "big", 1))
CONVERT = Move("convert_table", ("plain", "key", "prefix", 3))
UNCONVERT = Move("unconvert_table", ("t",))
COPYING = [PIN, GROW, CONVERT, UNCONVERT]  # can be made in this order


def table_of(move):
    return "plain" if move is CONVERT else "t"


def rows(db, table):
    return db(f"TABLE {table} ORDER BY key")


def changes(table, turns=itertools.count()):
    """Inserts, updates, key changes and deletes, in every tenant, and others at each call."""
    turn = next(turns)
    return f"""
        INSERT INTO {table} SELECT key || '_{turn}', n FROM {table} WHERE n % 29 = 1 AND n < 99;
        UPDATE {table} SET n = n + 1 WHERE n % 7 = 0 AND n < 400;
        UPDATE {table} SET key = 't3:{turn}_' || key WHERE n % 31 = 2 AND n < 400;
        DELETE FROM {table} WHERE n % 23 = {turn % 23} AND n < 400"""


class OnlineTestCase(MoveTestCase):
    on = None  # the server, unless it is the sandbox's own

    def fresh(self, name="online", fill=ROWS):
        self.db = db = self.database(name, self.on)
        self.create_roles(db, OWNER, STRANGER)
        db(SCHEMA + fill)
        self.inventory = db.column(INVENTORY)
        return db

    def session(self, setup="SELECT"):
        session = self.connect(self.db.connection.info.dbname, self.on)
        session(setup)
        return session

    @contextlib.contextmanager
    def during(self, move, phase, **options):
        """Holds a move in a phase.  It goes on when the block ends."""
        table = table_of(move)
        with self.held(self.db, self.on, move.concurrent(), phase, [table],
                       f"UPDATE {table} SET note = note WHERE n % 9 = 0", **options) as mover:
            self.assertTrue(mover.is_alive(), f"{move} ended before {phase}: {mover.error}")
            yield mover

    def unfinished(self, db=None):
        (number, _, _), = (db or self.db)(UNFINISHED)
        return number

    def interrupted(self, move, phase, **options):
        with self.during(move, phase, **options) as mover:
            # Core can take a cancel for the timeout of a lock wait, which the move outlives.
            while mover.is_alive():
                self.db("SELECT pg_cancel_backend(%s)", mover.pid)
                mover.join(5)
            self.assertEqual(mover.outcome().pgcode, "57014")
        wait_until(lambda: self.db(UNFINISHED)[0][1] == "interrupted")
        return self.unfinished()

    def assert_whole(self, table, expected, db=None):
        db = db or self.db
        found = rows(db, table)
        self.assertEqual((set(found) ^ set(expected), len(found)), (set(), len(expected)))
        self.assert_reachable(db, table)
        self.assert_no_trace(db, self.inventory)

    def assert_writes_are_kept(self, write, **options):
        """write(table, label) changes the table while each kind of move copies and swaps."""
        for number, move in enumerate(COPYING * 2):
            if number == len(COPYING):
                self.db("SELECT prefixroute.convert_table('t', 'key', 'own', 2),"
                        "prefixroute.unconvert_table('plain'), prefixroute.pin('own', 'big', 0)")
            table, phase = table_of(move), "copy" if number < len(COPYING) else "swap"
            before = rows(self.db, table)
            with self.during(move, phase, **options) as mover:
                write(table, "x" * (number + 1))
                expected = rows(self.db, table)
            mover.finish()
            self.assertTrue(expected != before)
            self.assert_whole(table, expected)
