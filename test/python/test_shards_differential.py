"""Random statements give the same answers on sharded tables as on plain copies of them.

QUERIES and SEED in the environment set how many statements run, and which.
"""
import os
import random
from types import SimpleNamespace

import reference
import test_differential
from queries import FAMILIES, Statement, Table, literal, own_function, random_key
from shards import SHARDS, ShardTestCase
from support import create_rule
from tenant_queries import COLUMNS, ROWS, TenantStatement

QUERIES = int(os.environ.get("QUERIES", 300))
SEED = test_differential.SEED
FAMILY = FAMILIES[0]
RULES = ["loose", "strict", "pair"]


class ShardedDifferential(ShardTestCase):
    answer = test_differential.Differential.answer

    def setUp(self):
        super().setUp()
        self.db("""CREATE SCHEMA routed; CREATE SCHEMA plain; SET jit = off;
                   SET datestyle = german; SET extra_float_digits = -3;
                   CREATE FUNCTION stable(t text) RETURNS text STABLE LANGUAGE plpgsql
                       AS 'BEGIN RETURN t; END'""")

    def create_table(self, rng, rule, number):
        name, options = f"{rule}_{number}", FAMILY.rules[rule]
        text = rng.choice(["text", 'text COLLATE "C"', 'varchar(30) COLLATE "C"'])
        keys = sorted({random_key(rng, FAMILY) for _ in range(70)})
        keys = [key for key in keys if reference.prefix_of(key, **options) is not None]
        kin = {key: [k for k in keys if reference.prefix_of(k, **options)
                     == reference.prefix_of(key, **options)] + [None] for key in keys}
        values = ", ".join(f"({literal(key)}, {literal(rng.choice(kin[key]))}, {rng.randint(0, 3)})"
                           for key in keys)
        self.db(f"""
            CREATE TABLE plain.{name} (key {text}, fk {text}, n int);
            CREATE TABLE routed.{name} (LIKE plain.{name},
                                        CHECK ({rule}_calm(fk) = {rule}_calm(key)))
                PARTITION BY HASH (key {rule}_ops);
            SELECT prefixroute.create_partitions('routed.{name}', 3, servers => '{{east, west}}');
            INSERT INTO plain.{name} VALUES {values}""")
        self.db(f"INSERT INTO routed.{name} TABLE plain.{name}; ANALYZE routed.{name}")
        return Table(name, rule, options)

    def test_same_answers(self):
        rng = random.Random(SEED)
        for rule, options in FAMILY.rules.items():
            create_rule(self.db, rule, **options)
            for session in [self.db, *self.shards.values()]:
                create_rule(session, rule + "_calm", **{**options, "missing": "whole_key"})
            self.db(own_function(rule))
        tables = [self.create_table(rng, rule, number) for rule in RULES for number in range(2)]

        answered = 0
        for number in range(QUERIES):
            rng = random.Random(f"{SEED}/{number}")
            statement = Statement(rng, FAMILY, tables, ['"C"'])
            sql, changed = statement.change() if rng.random() < 0.15 else (statement.select(), None)
            settings = f"SET LOCAL plan_cache_mode = force_{rng.choice(['generic', 'custom'])}_plan"
            expected = self.answer("plain", settings, sql, statement.parameters, changed)
            found = self.answer("routed", settings, sql, statement.parameters, changed)

            # Shards have constraints and no MERGE, and whether a bad pattern is met depends on
            # the plan.
            if isinstance(expected, tuple) or (isinstance(found, tuple) and (
                    found[0] in ("22025", "42P22", "23514", "23505") or "MERGE" in found[1])):
                continue
            self.assertEqual(found, expected, f"\nSEED={SEED}, statement {number}:\n{settings}\n"
                                              f"{sql}\n{statement.parameters}")
            answered += any(row[0] for row in expected)
        self.assertGreater(answered, QUERIES * 0.4)

    def test_one_tenant_upserts_and_own_writes(self):
        has_icu = self.db("SELECT 1 FROM pg_collation WHERE collname = 'en-x-icu'")
        columns = COLUMNS.format("en-x-icu" if has_icu else "C")
        self.shard("routed.orders", columns=columns)
        self.shard("routed.lines", columns=columns, how="colocate_with => 'routed.orders'")
        self.db("SET search_path = routed")
        for table, rows in ("orders", ROWS.format(1, 48)), ("lines", ROWS.format(3, 80)):
            self.db(f"""CREATE TABLE plain.{table} (key text COLLATE "C" PRIMARY KEY, {columns});
                        INSERT INTO plain.{table} {rows}; INSERT INTO {table} {rows}""")
            self.make_local(table, 3)
            for name in f"plain.{table}", table:
                self.db(f"""ANALYZE {name}; GRANT ALL ON {name} TO pg_monitor;
                            ALTER TABLE {name} ENABLE ROW LEVEL SECURITY;
                            CREATE POLICY most ON {name} USING (word IS DISTINCT FROM 'C')""")
        self.db("GRANT USAGE ON SCHEMA plain, routed TO pg_monitor")
        for server in SHARDS:
            self.db(f"""CREATE USER MAPPING FOR PUBLIC SERVER {server}
                        OPTIONS (user 'postgres', password_required 'false')""")
        self.db("ALTER SERVER east OPTIONS (batch_size '3', fetch_size '2')")

        compared = 0
        for number in range(QUERIES):
            rng = random.Random(f"{SEED}/{number}")
            statement = TenantStatement(rng)
            writes = rng.random() < 0.3
            sql = statement.change() if writes else statement.select()
            changed = SimpleNamespace(name="orders") if writes and rng.random() < 0.7 else None
            if writes and not changed and "RETURNING" not in sql:
                sql += " RETURNING key"
            settings = f"SET LOCAL plan_cache_mode = force_{rng.choice(['generic', 'custom'])}_plan"
            settings += "; SET LOCAL ROLE pg_monitor" * statement.under_policy
            expected, found = (self.answer(schema, settings, sql, statement.parameters, changed)
                               for schema in ("plain", "routed"))
            if isinstance(expected, tuple) and expected[0] != "42501":
                continue
            if isinstance(expected, tuple):
                expected, found = expected[0], isinstance(found, tuple) and found[0]
            self.assertEqual(found, expected, f"\nSEED={SEED}, statement {number}:\n{settings}\n"
                                              f"{sql}\n{statement.parameters}")
            compared += 1
        self.assertGreater(compared, QUERIES * 0.7)
