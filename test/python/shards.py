"""A coordinator and two shards, as three servers that the tests of sharding share."""
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psycopg2

from support import Server, TestCase

SHARDS = ["east", "west"]


@cache
def cluster():
    servers = {name: Server(name) for name in ["coordinator", *SHARDS]}
    for server in servers.values():
        server.control("init")
        server.configure(wal_level="logical", wal_retrieve_retry_interval="20ms",
                         shared_buffers="16MB", autovacuum="off")
        (server.dir / "data/pg_hba.conf").write_text(
            "local all guarded scram-sha-256\nlocal all all trust\n")
        server.control("start")
        server.create_database("blank").close()
    return servers


class ShardTestCase(TestCase):
    """Gives each test an empty database "app" on each server: db, and shards[name]."""

    def setUp(self):
        self.servers = cluster()
        self.db = self.fresh_database("coordinator")
        self.shards = {name: self.fresh_database(name) for name in SHARDS}
        self.db("CREATE SCHEMA tools; CREATE EXTENSION dblink SCHEMA tools;"
                "CREATE EXTENSION postgres_fdw;"
                "SET enable_partitionwise_join = on; SET enable_partitionwise_aggregate = on")
        for name in SHARDS:
            self.define_server(name, name)

    def fresh_database(self, name):
        admin = self.connect("postgres", self.servers[name])
        admin("DROP DATABASE IF EXISTS app WITH (FORCE)")
        admin("CREATE DATABASE app TEMPLATE blank STRATEGY file_copy")
        return self.connect("app", self.servers[name])

    def define_server(self, name, host, database="app", **mapping):
        self.db(f"""CREATE SERVER "{name}" FOREIGN DATA WRAPPER postgres_fdw
                    OPTIONS (host %s, port '5432', dbname %s)""",
                str(self.servers[host].dir), database)
        mapping = mapping or {"user": "postgres"}
        options = ", ".join(f'"{option}" %s' for option in mapping)
        self.db(f'CREATE USER MAPPING FOR CURRENT_USER SERVER "{name}" OPTIONS ({options})',
                *mapping.values())

    def stop(self, name):
        self.servers[name].control("stop", "immediate")
        self.addCleanup(self.start, name)

    def start(self, name):
        if not (self.servers[name].dir / "data/postmaster.pid").exists():
            self.servers[name].control("start")
            self.shards[name] = self.connect("app", self.servers[name])

    def stop_during(self, name, sql):
        """Stops a shard once something on it waits for a lock; returns the statement's SQLSTATE."""
        watcher = self.connect("app", self.servers[name])
        with ThreadPoolExecutor() as pool:
            outcome = pool.submit(self.db.sqlstate, sql)
            while not outcome.done() and not watcher("SELECT 1 FROM pg_locks WHERE NOT granted"):
                time.sleep(0.01)
            self.stop(name)
        return outcome.result()

    def shard(self, table, rule="prefixroute.prefix", columns="n integer", how=None):
        self.db(f"""CREATE TABLE {table} (key text COLLATE "C", {columns})
                    PARTITION BY HASH (key {rule}_ops)""")
        how = how or "4, servers => '{east, west}'"
        self.db(f"SELECT prefixroute.create_partitions('{table}', {how})")

    def make_local(self, table, remainder, modulus=4):
        """Replaces a foreign partition by a local one, whose columns have other numbers."""
        leaf = f"{table}_p{modulus}_{remainder}"
        self.db(f"""ALTER TABLE {table} DETACH PARTITION {leaf};
                    CREATE TABLE {leaf}_here (gone int, LIKE {table} INCLUDING GENERATED
                                                                     INCLUDING CONSTRAINTS);
                    ALTER TABLE {leaf}_here DROP gone;
                    INSERT INTO {leaf}_here TABLE {leaf};
                    DROP FOREIGN TABLE {leaf};
                    ALTER TABLE {table} ATTACH PARTITION {leaf}_here
                        FOR VALUES WITH (MODULUS {modulus}, REMAINDER {remainder})""")

    def tenant_on(self, server, table="orders"):
        return self.db.value(f"""
            SELECT 't' || i FROM generate_series(1, 40) i
             WHERE (prefixroute.locate('{table}', 't' || i || ':')).server = %s LIMIT 1""", server)

    def remote_sql(self, query):
        plan = "\n".join(self.db.column("EXPLAIN (VERBOSE) " + query))
        return re.findall(r"Remote SQL: (.*)", plan)

    def assert_refused(self, session, sql, sqlstate, words=""):
        with self.assertRaises(psycopg2.Error) as caught:
            session(sql)
        error = caught.exception
        self.assertEqual(error.pgcode, sqlstate, error.pgerror)
        self.assertIn(words, error.pgerror)
        return error.pgerror

    def assert_copies_follow(self, query):
        deadline = time.monotonic() + 60
        for shard in self.shards.values():
            while shard(query) != self.db(query) and time.monotonic() < deadline:
                time.sleep(0.02)
            self.assertEqual(shard(query), self.db(query))

    def tearDown(self):
        for server in self.servers.values():
            log = (server.dir / "server.log").read_text(errors="replace")
            self.assertEqual(re.findall(r"(?:terminated by signal|TRAP:|PANIC:).*\n.*", log), [])
