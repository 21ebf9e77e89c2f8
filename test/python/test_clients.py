"""The routing map, the example clients, and clients that know nothing of routing."""
import json
import os
import random
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import psycopg

from shards import SHARDS, ShardTestCase
from support import ROOT, SCRIPTS, Server, TestCase, create_rule, run
from test_routing import ALPHABETS, random_rule

EXAMPLES = ROOT / "docs/clients"
SANDBOX = Path(os.environ["SANDBOX"])
Router = runpy.run_path(str(EXAMPLES / "route.py"))["Router"]


@cache
def node_folder():
    folder = SANDBOX / "node"
    shutil.copytree(EXAMPLES, folder, ignore=shutil.ignore_patterns("node_modules"))
    shutil.copy(ROOT / "test/clients/answer.mjs", folder)
    run("npm", "install", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund",
        cwd=folder)
    return folder


def python_answer(routing_map, key):
    try:
        router = Router(routing_map)
        return [router.prefix(key), str(router.slot(key)), router.partition(key)["name"]]
    except (ValueError, LookupError):
        return None


class Routers(TestCase):
    def setUp(self):
        self.db = self.database("clients")

    def table(self, name, rule, partitions):
        self.db(f"""CREATE TABLE {name} (key text) PARTITION BY HASH (key {rule}_ops);
                    SELECT prefixroute.create_partitions('{name}', {partitions})""")

    def map_of(self, table):
        return self.db.value("SELECT prefixroute.routing_map(%s)", table)

    def assert_both_answer(self, questions, expected):
        self.assertEqual([[python_answer(routing_map, key) for key in keys]
                          for routing_map, keys in questions], expected)
        self.assertEqual(json.loads(run("node", node_folder() / "answer.mjs",
                                        input=json.dumps(questions))), expected)

    def test_the_routing_vectors(self):
        script = (ROOT / "sql/vectors.sql").read_text()
        self.db(re.search(r"^CREATE TABLE vector .*?\);\n\n", script, re.M | re.S)[0])
        questions, expected = [], []
        for number, options in enumerate(self.db.column("SELECT DISTINCT options FROM vector")):
            create_rule(self.db, f"r{number}", **options)
            for modulus in (16, 113):
                self.db("BEGIN")
                self.table("t", f"r{number}", modulus)
                rows = self.db(f"""SELECT key, prefix, slot::text, of_{modulus} FROM vector
                                    WHERE options = %s""", json.dumps(options))
                questions.append((self.map_of("t"), [row[0] for row in rows]))
                expected.append([slot and [prefix, slot, f"t_p{modulus}_{r:0{len(str(modulus))}}"]
                                 for _, prefix, slot, r in rows])
                self.db("ROLLBACK")
        self.assertGreaterEqual(sum(map(len, expected)), 2 * 55)
        self.assert_both_answer(questions, expected)

    def test_any_rule_with_overrides_and_splits_agrees_with_the_server(self):
        rng = random.Random(3)
        alphabet = ALPHABETS["UTF8"]
        self.db("""CREATE FUNCTION answer(tbl regclass, key text) RETURNS text[] LANGUAGE plpgsql AS
                   $$ BEGIN
                       RETURN (SELECT ARRAY[prefix, slot::text, partition::text]
                                 FROM prefixroute.locate(tbl, key));
                   EXCEPTION WHEN invalid_parameter_value THEN RETURN NULL; END $$""")
        questions, expected = [], []
        for number, take in enumerate(["segments"] * 3 + ["suffix", "tag", "chars"]):
            options = random_rule(rng, take, alphabet)
            rule, table = f"r{number}", f"t{number}"
            create_rule(self.db, rule, **options)
            self.table(table, rule, 3)
            pieces = [*alphabet, "{", "}", "__proto__", *[options.get("delimiter", "")] * 3]
            keys = ["".join(rng.choices(pieces, k=rng.choice([0, 1, 3, 8, 12, 400])))
                    for _ in range(200)]
            ask = f"SELECT answer('{table}', key) FROM unnest(%s) key"
            prefixes = [a[0] for a in self.db.column(ask, keys) if a and len(a[0]) < 99]
            for prefix, slot, span in zip(prefixes, [2**64 - 1, 2**53 + 1, 0], [255, 0, 2]):
                self.db("SELECT prefixroute.pin(%s, %s, %s)", rule, prefix, slot)
                self.db("SELECT prefixroute.set_span(%s, %s, %s)", rule, prefix, span)
            self.db(f"SELECT prefixroute.split_partition('{table}_p3_1', 4)")
            questions.append((self.map_of(table), keys))
            expected.append(self.db.column(ask, keys))
            self.assertTrue(questions[-1][0]["overrides"], options)
        self.assert_both_answer(questions, expected)

    def test_the_format(self):
        create_rule(self.db, "own", span=1)
        self.table("t", "own", 2)
        old = self.connect("clients")
        old("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        self.db("""SELECT prefixroute.pin('own', 'vip', 18446744073709551615);
                   SELECT prefixroute.set_span('own', 'big', 0); DROP TABLE t_p2_1""")
        routing_map = {
            "version": 1, "table": "public.t", "key_column": "key", "servers": {},
            "rule": {"name": "public.own", "take": "segments", "delimiter": ":", "segments": [1],
                     "missing": "error", "span": 1, "hash": "xxh3"},
            "overrides": [{"prefix": "big", "span": 0},
                          {"prefix": "vip", "pin": "18446744073709551615"}],
            "partitions": [{"modulus": 2, "remainder": 0, "server": None,
                            "schema": "public", "name": "t_p2_0"}]}
        self.assertEqual(self.map_of("t"), routing_map)
        self.assertEqual(old.value("SELECT prefixroute.routing_map('t')"), routing_map)
        self.assertEqual(self.db.sqlstate("SELECT prefixroute.routing_map('t_p2_0')"), "42809")
        self.assertEqual(self.db.sqlstate("SELECT prefixroute.routing_map(NULL)"), "22004")

        # What a router cannot do, it refuses.
        other_hash = {**routing_map, "rule": {**routing_map["rule"], "hash": "postgres"}}
        self.assert_both_answer([(other_hash, ["vip:1"]), ({**routing_map, "version": 2}, ["a:"]),
                                 ({**routing_map, "partitions": []}, ["a:"])], [[None]] * 3)


class Examples(ShardTestCase):
    def examples(self):
        return [(sys.executable, EXAMPLES / "route.py"), ("node", node_folder() / "route.mjs")]

    def environment(self):
        return {**os.environ, "PGHOST": str(self.servers["coordinator"].dir), "PGDATABASE": "app"}

    def test_both_read_straight_from_the_shard(self):
        self.shard("orders")
        self.db("""CREATE TABLE "lo%cal" ("a key" text, n int)
                       PARTITION BY HASH ("a key" prefixroute.prefix_ops);
                   SELECT prefixroute.create_partitions('"lo%cal"', 2);
                   INSERT INTO "lo%cal" VALUES ('é:''1', 5)""")
        cases = [('"lo%cal"', "é:'1", {"a key": "é:'1", "n": 5})]
        for n, name in enumerate(SHARDS):
            key = self.tenant_on(name) + ":1"
            self.db("INSERT INTO orders VALUES (%s, %s)", key, n)
            cases.append(("orders", key, {"key": key, "n": n}))
            # With no mapping, the coordinator could not fetch the row.
            self.db(f"DROP USER MAPPING FOR CURRENT_USER SERVER {name}")
        self.db("ALTER SERVER east OPTIONS (sslkey 'sesame')")
        self.assertNotIn("sesame", self.db.value("SELECT prefixroute.routing_map('orders')::text"))

        for example in self.examples():
            for table, key, row in cases:
                self.assertEqual(json.loads(run(*example, table, key, env=self.environment())), row)

    def test_both_follow_moves_from_an_old_map(self):
        create_rule(self.db, "own")
        self.db("""CREATE TABLE orders (key text PRIMARY KEY) PARTITION BY HASH (key own_ops);
                   SELECT prefixroute.create_partitions('orders', 2),
                          prefixroute.pin('own', 'a', 0);
                   INSERT INTO orders VALUES ('a:1')""")
        for move in ["SELECT prefixroute.pin('own', 'a', 1)",
                     "CALL prefixroute.shard_table('orders', '{east, west}')",
                     "CALL prefixroute.pin_concurrently('own', 'a', 0)",
                     "CALL prefixroute.move_partition('orders_p2_0', 'west')"]:
            clients = [subprocess.Popen([*example, "orders"], env=self.environment(), text=True,
                                        stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                       for example in self.examples()]
            for client in clients:
                self.addCleanup(client.kill)
                print("a:1", file=client.stdin, flush=True)
                self.assertEqual(client.stdout.readline(), '{"key": "a:1"}\n')
            self.db(move)
            if "move_partition" in move:
                self.stop("east")
            for client in clients:
                self.assertEqual(client.communicate("a:1\n")[0], '{"key": "a:1"}\n', move)


class PlainClients(TestCase):
    """psycopg, which prepares on the server, with no knowledge of the rule."""

    def setUp(self):
        self.db = self.database("plain")
        create_rule(self.db, "own")
        self.db("""CREATE TABLE t (key text COLLATE "C" PRIMARY KEY, n int)
                       PARTITION BY HASH (key own_ops);
                   SELECT prefixroute.create_partitions('t', 8);
                   ALTER DATABASE plain SET plan_cache_mode = force_generic_plan""")

    def pgbouncer(self, mode):
        """Starts one beside the server, on a socket in its folder; returns its version."""
        server = Server()
        program = shutil.copy(run(SCRIPTS / "packages.sh", "pgbouncer-path").strip(), server.dir)
        version = tuple(map(int, re.search(r"(\d+)\.(\d+)", run(program, "-V")).groups()))
        (server.dir / "users.txt").write_text('"postgres" ""\n')
        (server.dir / "pgbouncer.ini").write_text("\n".join([
            "[databases]", f"plain = host={server.dir}", "[pgbouncer]", f"pool_mode = {mode}",
            f"unix_socket_dir = {server.dir}", "listen_port = 6432", "auth_type = trust",
            "auth_file = users.txt", "logfile = pgbouncer.log", "pidfile = pgbouncer.pid",
            "default_pool_size = 2", "server_round_robin = 1",
            "max_prepared_statements = 100\n" if version >= (1, 21) else ""]))
        server.control("run", program, "--daemon", "pgbouncer.ini")
        pid_file = server.dir / "pgbouncer.pid"
        self.wait_for(lambda: pid_file.exists() and pid_file.read_text())
        self.addCleanup(self.wait_for, lambda: not pid_file.exists())
        self.addCleanup(os.kill, int(pid_file.read_text()), signal.SIGINT)
        return version

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def work(self, port, prepare):
        """Two clients take turns, before and after moves that make their plans stale."""
        clients = [psycopg.connect(dbname="plain", port=port, autocommit=True,
                                   prepare_threshold=0 if prepare else None) for _ in range(2)]
        for client in clients:
            self.addCleanup(client.close)
        for lap, move in enumerate(["pin('own', 't1', 5)", "resize('t', 4)", "verify('t')"], 1):
            for i in range(20):
                client, tenant = clients[i % 2], f"t{i // 2}"
                client.execute("""INSERT INTO t VALUES (%s, 1)
                                  ON CONFLICT (key) DO UPDATE SET n = t.n + 1""", [f"{tenant}:{i}"])
                self.assertEqual(client.execute("SELECT n FROM t WHERE key = %s",
                                                [f"{tenant}:{i}"]).fetchall(), [(lap,)])
                with client.transaction():
                    scans = "SELECT sum(seq_scan + idx_scan) FROM pg_stat_xact_user_tables"
                    [before] = client.execute(scans).fetchone()
                    self.assertEqual(client.execute("SELECT max(n) FROM t WHERE key LIKE %s",
                                                    [tenant + ":%"]).fetchall(), [(lap,)])
                    self.assertEqual(client.execute(scans).fetchone()[0] - before, 1)
            self.db(f"SELECT prefixroute.{move}")
        self.assertEqual(clients[0].execute("""
            SELECT coalesce(sum(generic_plans), 0) > 0 FROM pg_prepared_statements
             WHERE statement ~ 'max.n. FROM'""").fetchone(), (prepare,))
        with self.assertRaises(psycopg.errors.InvalidParameterValue):
            clients[0].execute("INSERT INTO t VALUES (%s, 1)", ["no prefix"])
        self.assert_found_by_key(self.db, "t", 20)

    def test_directly(self):
        self.work(5432, prepare=True)

    def test_pgbouncer_in_session_mode(self):
        self.pgbouncer("session")
        self.work(6432, prepare=True)

    def test_pgbouncer_in_transaction_mode(self):
        self.work(6432, prepare=self.pgbouncer("transaction") >= (1, 21))
