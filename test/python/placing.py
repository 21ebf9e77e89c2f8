"""A family of tables, a third shard, writers and checks, for the tests of moves between servers."""
import contextlib
import random
import threading
from functools import cache

import psycopg2

from moving import INVENTORY, UNFINISHED, wait_until
from shards import ShardTestCase, cluster
from support import Server, run

TENANTS = [f"t{number}" for number in range(12)]

FAMILY = """
    SELECT prefixroute.create_rule('own');
    CREATE TABLE orders (key text COLLATE "C" PRIMARY KEY, n int NOT NULL DEFAULT 0, code text)
        PARTITION BY HASH (key own_ops);
    CREATE TABLE lines (key text COLLATE "C" PRIMARY KEY, up text COLLATE "C")
        PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('orders', {partitions});
    SELECT prefixroute.create_partitions('lines', colocate_with => 'orders');
    CREATE INDEX ON lines (up);
    SELECT prefixroute.add_foreign_key('lines', 'up', 'orders', 'cascade');
    SELECT prefixroute.add_unique('orders', '{{code}}', per_prefix => true, name => 'one_code');
    INSERT INTO orders SELECT format('t%s:o:%s', i % 12, i), i, i / 12
      FROM generate_series(0, 599) i;
    INSERT INTO lines SELECT key || ':l', key FROM orders;
"""

# Stops a move's commit that records a state of a step, while a session holds that state's lock.
# A step is "open", then "sealed" on the shards, and then "switched".
GATE = """
    CREATE SCHEMA gate;
    CREATE TABLE gate.passages (state text);
    CREATE FUNCTION gate.note() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO gate.passages SELECT part->>'state' FROM prefixroute._jobs;
    END $$;
    CREATE FUNCTION gate.pass() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM pg_advisory_xact_lock_shared(7, hashtext(NEW.state));
        RETURN NULL;
    END $$;
    CREATE EVENT TRIGGER gate ON ddl_command_end WHEN TAG IN ('COMMENT')
        EXECUTE FUNCTION gate.note();
    CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON gate.passages INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION gate.pass();
"""
AT_GATE = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = 7 AND NOT granted"


@cache
def third_shard():
    server = Server("north")
    server.control("init")
    server.configure(shared_buffers="16MB", autovacuum="off")
    server.control("start")
    server.create_database("blank").close()
    return server


class PlacementTestCase(ShardTestCase):
    maxDiff = None

    def add_north(self):
        self.servers = {**cluster(), "north": third_shard()}
        self.shards["north"] = self.fresh_database("north")
        self.define_server("north", "north")

    def family(self, partitions=4):
        self.db(FAMILY.format(partitions=partitions))
        self.rows = self.contents()

    def session(self, name="coordinator"):
        return self.connect("app", self.servers[name])

    def call(self, procedure, *arguments):
        """Returns the notices."""
        del self.db.connection.notices[:]
        self.db(f"CALL prefixroute.{procedure}", *arguments)
        return self.db.connection.notices

    def restore(self, name, database):
        """Restores a dump of a server's "app" into a new database there."""
        server = self.servers[name]
        script = run("pg_dump", "--host", server.dir, "app")
        session = self.database(database, server, extension=False)
        run("psql", "-X", "-v", "ON_ERROR_STOP=1", "--host", server.dir, database, input=script)
        return session

    def contents(self):
        return [self.db(f"TABLE {table} ORDER BY key") for table in ("orders", "lines")]

    def places(self, table="orders"):
        """Each partition's server, by remainder."""
        return [p["server"] for p in sorted(
            self.db.value("SELECT prefixroute.routing_map(%s)", table)["partitions"],
            key=lambda p: p["remainder"])]

    def leaf_of(self, tenant, table="orders"):
        return self.db.value("SELECT prefixroute.partition_of(%s, %s)::text", table, tenant + ":")

    def server_of(self, tenant):
        return self.db.value("SELECT (prefixroute.locate('orders', %s)).server", tenant + ":")

    def inventories(self):
        return [session.column(INVENTORY) for session in [self.db, *self.shards.values()]]

    def assert_sound(self):
        """Each row is stored once and where it belongs, and no move has left anything."""
        self.assertEqual(self.places("lines"), self.places())
        for session in [self.db, *self.shards.values()]:
            self.assertEqual(session(UNFINISHED), [])
        for table in "orders", "lines":
            self.assertEqual(self.db("SELECT * FROM prefixroute.verify(%s)", table), [])
            if any(self.places()):
                self.assertEqual(self.db("SELECT * FROM prefixroute.check_shards(%s)", table), [])
            stored = sum(session.value(f"SELECT count(*) FROM {leaf}")
                         for session in [self.db, *self.shards.values()]
                         for leaf in session.column(
                             "SELECT oid::regclass::text FROM pg_class "
                             "WHERE relkind = 'r' AND relname ^@ %s", table))
            self.assertEqual(stored, self.db.value(f"SELECT count(*) FROM {table}"))

    def assert_constraints_hold(self):
        for tenant in TENANTS:
            for statement, sqlstate in [
                    (f"INSERT INTO orders VALUES ('{tenant}:o:{tenant[1:]}')", "23505"),
                    (f"INSERT INTO orders VALUES ('{tenant}:new', 0, '1')", "23505"),
                    (f"INSERT INTO lines VALUES ('{tenant}:new', '{tenant}:none')", "23503")]:
                self.assert_refused(self.db, statement, sqlstate)
        self.db("BEGIN; DELETE FROM orders")
        self.assertEqual(self.db.value("SELECT count(*) FROM lines"), 0)
        self.db("ROLLBACK")

    def assert_whole(self):
        self.assertTrue(self.contents() == self.rows, "the rows have changed")
        self.assert_sound()
        self.assert_constraints_hold()


class Writer(threading.Thread):
    """Changes keys of its own, one tenant at a time, and reads back what it was promised."""

    def __init__(self, writers, number):
        super().__init__(daemon=True)
        self.writers, self.number, self.commits = writers, number, 0
        self.rng = random.Random(number)
        # For each tenant, the states that it may be in.  Only a failed commit leaves two.
        self.states = {tenant: [({}, {})] for tenant in TENANTS}

    def read(self, session, tenant):
        own = f"{tenant}:w{self.number}:"
        state = (dict(session("SELECT key, n FROM orders WHERE key ^@ %s", own)),
                 dict(session("SELECT key, up FROM lines WHERE key ^@ %s", own)))
        assert state in self.states[tenant], f"read {state}, not {self.states[tenant]}"
        self.states[tenant] = [state]
        return state

    def transact(self, session):
        tenant = self.rng.choice(TENANTS)
        session("BEGIN")
        orders, lines = map(dict, self.read(session, tenant))
        for _ in range(self.rng.randint(1, 3)):
            key = f"{tenant}:w{self.number}:{self.rng.randrange(8)}"
            choice = self.rng.random()
            if choice < 0.6 or key not in orders:
                session("EXECUTE upsert (%s)", key)
                orders[key] = orders.get(key, 0) + 1
            elif choice < 0.85:
                line = f"{key}:{self.commits}"
                session("INSERT INTO lines VALUES (%s, %s) ON CONFLICT DO NOTHING", line, key)
                lines[line] = key
            else:
                session("DELETE FROM orders WHERE key = %s", key)
                del orders[key]
                lines = {line: up for line, up in lines.items() if up != key}
        self.states[tenant].append((orders, lines))
        session("COMMIT")
        del self.states[tenant][0]
        self.commits += 1

    def connect(self):
        session = self.writers.server.connect("app")
        session(f"""SET plan_cache_mode = force_{['generic', 'custom'][self.number % 2]}_plan;
                    PREPARE upsert (text) AS INSERT INTO orders VALUES ($1, 1)
                        ON CONFLICT (key) DO UPDATE SET n = orders.n + 1""")
        return session

    def run(self):
        writers, session = self.writers, None
        while not writers.stopping.wait(0.02):
            outages = writers.outages
            try:
                session = session or self.connect()
                self.transact(session)
            except (psycopg2.Error, AssertionError) as error:
                is_excused = outages % 2 == 1 or writers.outages > outages
                if isinstance(error, AssertionError) or not is_excused:
                    writers.failures.append(f"{getattr(error, 'pgcode', '')} {error}")
                if session:
                    session.close()
                session = None
        if session:
            session.close()


class Writers:
    """Runs writers during a `with` block.  A transaction may fail only during an outage()."""

    def __init__(self, server, count=2):
        self.server, self.stopping, self.failures = server, threading.Event(), []
        self.outages = 0  # counts their starts and their ends
        self.threads = [Writer(self, number) for number in range(count)]

    def __enter__(self):
        for writer in self.threads:
            writer.start()
        self.advance()
        return self

    def __exit__(self, kind, *_):
        self.stopping.set()
        for writer in self.threads:
            writer.join(10)
        if kind is None:
            assert not self.failures, self.failures[:5]
            with contextlib.closing(self.server.connect("app")) as session:
                for writer in self.threads:
                    for tenant in TENANTS:
                        writer.read(session, tenant)

    def advance(self):
        """Waits until each writer has committed again."""
        goals = [(writer, writer.commits + 2) for writer in self.threads]
        wait_until(lambda: self.failures or all(writer.commits >= goal for writer, goal in goals))
        assert not self.failures, self.failures[:5]

    @contextlib.contextmanager
    def outage(self):
        self.outages += 1
        yield
        self.advance()
        self.outages += 1
