"""A prepared statement gives a plain table's answers, run after run, for tenant after tenant.

Between the runs another session makes leaves differ, and moves rows.  In the environment,
RUNS and SEED set how many runs there are, and which, and RUNS_OF_EACH how many share a statement.
"""
import os
import random
import re
from collections import Counter

import psycopg2

import test_differential as base
from queries import FAMILIES, Statement, literal

RUNS = int(os.environ.get("RUNS", 5000))
RUNS_OF_EACH = int(os.environ.get("RUNS_OF_EACH", 10))
TENANTS = ["a", "A", "ab", "t1", "t10", "t2", "é", "zz"]

# The first segment of a key, a pattern or a prefix.
FIRST_SEGMENT = r"^(\^?\{?)[^:{}%,\\]*"


class RunTimeStatement(Statement):
    """Has few constants, so that most of its tables can be bound."""

    def value(self, text):
        value = super().value(text)
        return f"public.stable({value})" if value[0] == "'" and self.rng.random() < 0.8 else value


class Binding(base.Differential):
    test_same_answers = None

    def setUp(self):
        super().setUp()
        self.db(f"""CREATE OR REPLACE FUNCTION stable(t text) RETURNS text STABLE PARALLEL SAFE
                    LANGUAGE plpgsql AS $$
                    DECLARE
                        tenant constant text := current_setting('app.tenant');
                    BEGIN
                        RETURN CASE tenant WHEN '' THEN t ELSE
                            regexp_replace(t COLLATE "C", '{FIRST_SEGMENT}', '\\1' || tenant) END;
                    END $$;
                    SET client_min_messages = error""")
        self.plain, self.routed = self.connect("differential"), self.connect("differential")
        self.plain("""SET search_path = plain; SET jit = off;
                      SET max_parallel_workers_per_gather = 0""")
        self.routed("""SET search_path = routed; SET jit = off; SET parallel_setup_cost = 0;
                       SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
                       SET min_parallel_index_scan_size = 0; LOAD 'prefixroute'""")

    def change_leaf(self, rng, table):
        """Each change is undone by the next one of its kind, or by a resize."""
        db = self.db
        leaf, parent, bound = rng.choice(db("""
            SELECT relid::text, parentrelid::text, pg_get_expr(relpartbound, oid)
              FROM pg_partition_tree(%s) JOIN pg_class ON oid = relid WHERE isleaf ORDER BY 1""",
                                            f"routed.{table.name}"))
        copy = f"TRUNCATE plain.{table.name}; INSERT INTO plain.{table.name} (key, fk, n) " \
               f"SELECT key, fk, n FROM routed.{table.name}"
        return rng.choice([
            f"DROP INDEX IF EXISTS {leaf}_own; CREATE INDEX {leaf.split('.')[1]}_own ON {leaf} "
            + rng.choice(["(n)", "(key) WHERE n > 1", "(fk, key)", "(key DESC)"]),
            f"DROP INDEX IF EXISTS {leaf}_own",
            f"REINDEX TABLE CONCURRENTLY {leaf}",
            f"VACUUM (FULL, ANALYZE) {leaf}",
            f"UPDATE {leaf} SET n = 2 WHERE n < 2; {copy}; "
            f"ALTER TABLE {leaf} DROP CONSTRAINT IF EXISTS own, ADD CONSTRAINT own CHECK (n > 1)",
            f"ALTER TABLE {leaf} DROP CONSTRAINT IF EXISTS own",
            f"ALTER TABLE {parent} DETACH PARTITION {leaf}; ALTER TABLE {leaf} ADD m int; "
            f"UPDATE {leaf} SET m = n; ALTER TABLE {leaf} DROP n; "
            f"ALTER TABLE {leaf} RENAME m TO n; "
            f"ALTER TABLE {parent} ATTACH PARTITION {leaf} {bound}"])

    def move(self, rng, table):
        rule, tenant = literal(table.rule), literal(rng.choice(TENANTS))
        name, arguments = rng.choice([
            ("resize", f"'routed.{table.name}', {rng.randint(2, 7)}"),
            ("pin", f"{rule}, {tenant}, {rng.getrandbits(64)}"), ("unpin", f"{rule}, {tenant}"),
            ("set_span", f"{rule}, {tenant}, {rng.choice([0, 0, 2])}")])
        return rng.choice([f"SELECT prefixroute.{name}({arguments})"] * 3 +
                          [f"CALL prefixroute.{name}_concurrently({arguments})"])

    def run_prepared(self, session, tenant, parameters, changed):
        values = f"({', '.join(map(literal, parameters))})" if parameters else ""
        try:
            return Counter(session(f"BEGIN; SET LOCAL app.tenant = '{tenant}'; EXECUTE q{values}"
                                   + (f"; TABLE {changed.name}" if changed else "")))
        except psycopg2.Error as error:
            return error.pgcode, str(error)
        finally:
            session("ROLLBACK")

    def try_statement(self, number, outcomes):
        rng = random.Random(f"{base.SEED}/{number}")
        family = rng.choice([0, 0, 0, 1, 2])
        flat = [table for table in self.tables[family] if "_0" in table.name]
        statement = RunTimeStatement(rng, FAMILIES[family],
                                     rng.choice([flat, flat, self.tables[family]]), self.collations)
        select = rng.choice([statement.select] * 3 + [statement.page, statement.extremes])
        sql, changed = statement.change() if rng.random() < 0.2 else (select(), None)
        settings = "; ".join(
            [f"SET {name} = {rng.random() < odds}" for name, odds in base.SETTINGS.items()] +
            [f"SET plan_cache_mode = {rng.choice(['force_generic_plan'] * 4 + ['auto'])}",
             f"SET max_parallel_workers_per_gather = {2 * (rng.random() < 0.02)}"])
        types = f"({', '.join(['text'] * len(statement.parameters))})" * bool(statement.parameters)
        if self.plain.sqlstate(f"DEALLOCATE ALL; PREPARE q{types} AS {sql}"):
            return
        self.routed(f"{settings}; DEALLOCATE ALL; PREPARE q{types} AS {sql}")
        used = [table for table in self.tables[family] if table.name in sql]

        answers = {}
        for run in range(RUNS_OF_EACH):
            if rng.random() < 0.2 / RUNS_OF_EACH:
                answers.clear()
                kind = rng.choice([self.change_leaf] * 3 + [self.move])
                refused = self.db.sqlstate(kind(rng, rng.choice(used)))
                outcomes[kind.__name__ + (" refused" if refused else "")] += 1
            tenant = rng.choice(TENANTS) if run else ""
            parameters = [re.sub(FIRST_SEGMENT, rf"\g<1>{tenant}", value)
                          if value and tenant and rng.random() < 0.9 else value
                          for value in statement.parameters]
            values = tenant, *parameters
            if values not in answers:
                answers[values] = self.run_prepared(self.plain, tenant, parameters, changed)
            expected = answers[values]
            if isinstance(expected, tuple):
                continue
            found = self.run_prepared(self.routed, tenant, parameters, changed)
            if base.depends_on_plan(found):
                continue
            self.assertEqual(found, expected, f"\nSEED={base.SEED}, statement {number}, run {run}:"
                                              f"\n{settings}\n{sql}\n{tenant!r} {parameters}")
            outcomes["rows" if any(row[0] for row in expected) else "empty"] += 1

    def test_same_answers_for_each_tenant(self):
        outcomes = Counter()
        for number in range(RUNS // RUNS_OF_EACH):
            self.try_statement(number, outcomes)
        print(dict(outcomes), end=" ")
        self.assertGreater(outcomes["rows"], RUNS * 0.4, outcomes)
        self.assertGreater(outcomes["change_leaf"], RUNS / RUNS_OF_EACH * 0.05, outcomes)
        self.assertGreater(outcomes["move"], 0, outcomes)
