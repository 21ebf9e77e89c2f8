"""Random statements give the same answers on routed tables as on plain copies of them.

QUERIES and SEED in the environment set how many statements run, and which.
"""
import os
import random
from collections import Counter

import psycopg2

import reference
from queries import FAMILIES, TENANTS, Statement, Table, literal, own_function, random_key
from scan_queries import ScanStatement
from support import TestCase, create_rule

QUERIES = int(os.environ.get("QUERIES", 3000))
SEED = int(os.environ.get("SEED", 1))

# Each setting, and how often it is on.
SETTINGS = {"enable_partitionwise_join": 0.7, "enable_partitionwise_aggregate": 0.7,
            "enable_hashjoin": 0.6, "enable_mergejoin": 0.6, "enable_nestloop": 0.8,
            "enable_seqscan": 0.5, "enable_bitmapscan": 0.7, "enable_material": 0.6,
            "prefixroute.enable_planner": 0.95}

# Without pruning, a value that is no prefix also meets the keys that start with it.
SCAN_SETTINGS = {"enable_seqscan": 0, "enable_bitmapscan": 0.5, "enable_sort": 0.5,
                 "enable_partition_pruning": 0.6}
SCANS_PER_INDEX = 15

# What ties fk to the key, whether fk may be NULL, and whether the key may.
TIES = [("valid", True, False), ("valid", False, False), ("valid", True, True),
        ("strict", True, False), ("strict", False, False), ("not valid", False, True),
        ("not valid", True, False), ("alias", True, False), ("generated", True, False)]


def depends_on_plan(answer):
    """Whether a bad pattern or a clash of collations is ever met depends on the plan, and only
    the routed tables have a CHECK for a write to break."""
    return isinstance(answer, tuple) and (answer[0] in ("22025", "42P22") or
                                          "violates check constraint" in answer[1])


class Differential(TestCase):
    def next_tie(self, rng, options):
        """Like rules take the ties in turn, so that no seed leaves one out."""
        kind = bool({"segments", "take"} & set(options)), "missing" in options
        if not self.ties.get(kind):
            self.ties[kind] = rng.sample(TIES, len(TIES))
        return self.ties[kind].pop()

    def prefix_index(self, rng, term):
        first = term.format(rng.choice(["key"] * 4 + ["fk"])) + rng.choice(
            [""] * 3 + [f" COLLATE {collation}" for collation in self.collations])
        return f"{first}, {rng.choice(['n', 'n DESC', 'n, key', 'key', 'fk'])}"

    def create_table(self, rng, family, rule, number, has_icu):
        db, options = self.db, family.rules[rule]
        english = has_icu and rng.random() < 0.2
        name = f"{rule}_{number}{'_en' if english else ''}"
        text = rng.choice(["text", "text", "varchar(30)"]) + (
            " COLLATE public.english" if english else "")
        check, fk_nullable, key_nullable = self.next_tie(rng, options)
        fk = f"{text} {'' if fk_nullable else 'NOT NULL'}"
        if check == "generated":
            term = rng.choice([f"{rule}_calm({{}})"] * 3 + family.terms).format("key")
            fk = f"text GENERATED ALWAYS AS ({term}) STORED"
        columns = f"key {text} {'' if key_nullable else 'NOT NULL'}, fk {fk}, n int"
        db(f"CREATE TABLE plain.{name} ({columns})")

        # Levels above or below the rule's, by another column or another rule.
        by_rule = f"PARTITION BY HASH (key {rule}_ops)"
        layout = "flat" if number == 0 else rng.choice(["flat", "under", "over", "two rules"])
        if layout == "under":
            db(f"CREATE TABLE routed.{name} ({columns}) PARTITION BY RANGE (n)")
            for part, bound in enumerate(["FOR VALUES FROM (0) TO (2)", "DEFAULT"]):
                db(f"CREATE TABLE routed.{name}_{part} PARTITION OF routed.{name} {bound} "
                   + by_rule)
                db(f"SELECT prefixroute.create_partitions('routed.{name}_{part}', {3 + part})")
        else:
            db(f"CREATE TABLE routed.{name} ({columns}) {by_rule}")
            lower = {"flat": "", "over": "PARTITION BY RANGE (n)", "two rules":
                     f"PARTITION BY HASH (key {rng.choice(list(family.rules))}_calm_ops)"}[layout]
            for part, (modulus, remainder) in enumerate([(3, 0), (3, 1), (6, 2), (6, 5)]):
                db(f"CREATE TABLE routed.{name}_{part} PARTITION OF routed.{name} FOR VALUES WITH "
                   f"(MODULUS {modulus}, REMAINDER {remainder}) {lower if part == 0 else ''}")
            if layout == "over":
                db(f"CREATE TABLE routed.{name}_0a PARTITION OF routed.{name}_0 DEFAULT")
            elif lower:
                db(f"SELECT prefixroute.create_partitions('routed.{name}_0', 4)")

        calm = {**options, "missing": "whole_key"}
        keys = [random_key(rng, family) for _ in range(150)]
        rows = []
        for key in [k for k in keys if reference.prefix_of(k, **options) is not None][:50]:
            kin = [k for k in keys if check not in ("valid", "strict")
                   or reference.prefix_of(k, **(calm if check == "valid" else options))
                   == reference.prefix_of(key, **calm)]
            if check == "alias":
                kin = [reference.prefix_of(key, **calm)]
            rows.append((None if key_nullable and rng.random() < 0.1 else key,
                         None if "NOT NULL" not in fk and rng.random() < 0.2 else rng.choice(kin)))
        values = ", ".join(f"({literal(k)}, {'DEFAULT' if check == 'generated' else literal(v)}, "
                           f"{rng.randint(0, 3)})" for k, v in rows)
        for schema in "plain", "routed":
            db(f"INSERT INTO {schema}.{name} VALUES {values}")
        if check != "generated":
            tied = {"strict": f"{rule}(fk)", "alias": "fk"}.get(check, f"{rule}_calm(fk)")
            db(f"ALTER TABLE routed.{name} ADD CHECK ({tied} = {rule}_calm(key)) "
               + ("NOT VALID" if check == "not valid" else ""))
        if rng.random() < 0.7:
            column = "fk" if check == "valid" and rng.random() < 0.5 else "key"
            db(f"ALTER TABLE routed.{name} ADD CHECK ({rule}_own({column}) = {rule}_calm(key))")
        elif check != "valid":
            db(f"ALTER TABLE routed.{name} ADD CHECK ({rule}_own(fk) = {rule}_calm(key)) NOT VALID")
        db(f"CREATE INDEX ON routed.{name} (key {rng.choice(['', 'text_pattern_ops'])})")
        second = rng.choice(["fk", "fk, n", "fk text_pattern_ops", f"{rule}_calm(key)"])
        db(f"CREATE INDEX ON routed.{name} ({second})")
        for term in [f"{rule}_calm({{}})"] + family.terms:
            if rng.random() < 0.6:
                db(f"CREATE INDEX ON routed.{name} ({self.prefix_index(rng, term)}) "
                   + rng.choice(["", "", "", "WHERE n > 0"]))
        return Table(name, rule, options, [key for key, _ in rows if key is not None])

    def setUp(self):
        rng = random.Random(SEED)
        db = self.db = self.database("differential")
        db("""CREATE SCHEMA routed; CREATE SCHEMA plain;
              CREATE TABLE ids (id int PRIMARY KEY); INSERT INTO ids VALUES (0), (1), (2), (3);
              CREATE FUNCTION stable(t text) RETURNS text STABLE PARALLEL SAFE LANGUAGE plpgsql
                  AS 'BEGIN RETURN t; END';
              SET jit = off; SET max_parallel_maintenance_workers = 0;
              SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
              SET min_parallel_table_scan_size = 0; SET min_parallel_index_scan_size = 0""")
        has_icu = db.sqlstate("CREATE COLLATION english (provider = icu, locale = 'en')") is None
        self.collations = ['"C"']
        if has_icu:
            db("""CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2',
                                             deterministic = false)""")
            self.collations += ["public.english", "public.caseless"]
        self.tables, self.ties = [], {}
        for family in FAMILIES:
            for rule, options in family.rules.items():
                create_rule(db, rule, **options)
                create_rule(db, rule + "_calm", **{**options, "missing": "whole_key"})
                db(own_function(rule))
            self.tables.append([self.create_table(rng, family, rule, number, has_icu)
                                for rule in family.rules for number in range(3)])
        for tenant in rng.sample(TENANTS, 6):
            for rule in ("pinned", "pinned_calm", "hot"):
                db("SELECT prefixroute.pin(%s, %s, %s)", rule, tenant, rng.getrandbits(64))
        for tenant in rng.sample(TENANTS, 4):
            db("SELECT prefixroute.set_span('hot', %s, %s)", tenant, rng.randint(1, 4))
        db("VACUUM ANALYZE")

    def answer(self, schema, settings, sql, parameters, changed):
        db = self.db
        types = f"({', '.join(['text'] * len(parameters))})" if parameters else ""
        values = f"({', '.join(map(literal, parameters))})" if parameters else ""
        try:
            db(f"BEGIN; SET LOCAL search_path = {schema}; {settings}; PREPARE q{types} AS {sql}")
            rows = db(f"EXECUTE q{values}")
            return Counter(db(f"TABLE {changed.name}") if changed else rows)
        except psycopg2.Error as error:
            return error.pgcode, str(error)
        finally:
            db("ROLLBACK; DEALLOCATE ALL")

    def compare(self, statement, sql, odds, changed=None):
        """Returns what kind of answer both schemas gave."""
        rng = statement.rng
        settings = "; ".join(
            [f"SET LOCAL {name} = {rng.random() < on}" for name, on in odds.items()] +
            [f"SET LOCAL plan_cache_mode = force_{rng.choice(['generic', 'custom'])}_plan",
             f"SET LOCAL max_parallel_workers_per_gather = {2 * (rng.random() < 0.05)}"])
        expected = self.answer("plain", "SET LOCAL max_parallel_workers_per_gather = 0",
                               sql, statement.parameters, changed)
        if isinstance(expected, tuple):
            return expected[0]
        found = self.answer("routed", settings, sql, statement.parameters, changed)
        if depends_on_plan(found):
            return found[0]

        # An internal error is core's own if the plain copy raises it under the same settings.
        if isinstance(found, tuple) and found[0] == "XX000" and found == self.answer(
                "plain", settings, sql, statement.parameters, changed):
            return found[0]
        self.assertEqual(found, expected,
                         f"\nSEED={SEED}:\n{settings}\n{sql}\n{statement.parameters}")
        return "rows" if any(row[0] for row in expected) else "empty"

    def any_statements(self):
        for number in range(QUERIES):
            rng = random.Random(f"{SEED}/{number}")
            family = rng.choice([0, 0, 0, 1, 2])
            statement = Statement(rng, FAMILIES[family], self.tables[family], self.collations)
            kind = rng.random()
            select = (statement.extremes if kind > 0.95 else statement.page if kind > 0.85
                      else statement.select)
            sql, changed = statement.change() if kind < 0.15 else (select(), None)
            yield self.compare(statement, sql, SETTINGS, changed)

    def one_table(self, rng):
        """Rules that take the first segment get the most from the planner."""
        family = rng.choice([0] * 8 + [1, 2])
        tables = self.tables[family]
        weights = [1 if {"segments", "take"} & set(t.options) else 2 for t in tables]
        return FAMILIES[family], rng.choices(tables, weights)[0]

    def subqueries(self):
        rng = random.Random(f"{SEED}/subqueries")
        for _ in range(QUERIES * 2 // 3):
            family, table = self.one_table(rng)
            statement = ScanStatement(rng, family, table, self.collations)
            other = rng.choice(self.tables[FAMILIES.index(family)])
            yield self.compare(statement, statement.any_subquery(other), SETTINGS)

    def scans_of_one_index(self):
        """Replaces the tables' indexes, and so comes last."""
        rng = random.Random(f"{SEED}/scans")
        for _ in range(QUERIES // SCANS_PER_INDEX):
            family, table = self.one_table(rng)
            term = rng.choice([f"{table.rule}_calm({{}})"] * 2 + family.terms)
            index = rng.choice(["key text_pattern_ops", "fk text_pattern_ops, n",
                                self.prefix_index(rng, term), self.prefix_index(rng, term)])
            self.db("DROP INDEX " + self.db.value(
                "SELECT string_agg(indexrelid::regclass::text, ', ') FROM pg_index "
                "WHERE indrelid = %s::regclass", f"routed.{table.name}"))
            self.db(f"CREATE INDEX ON routed.{table.name} ({index})")
            for _ in range(SCANS_PER_INDEX):
                statement = ScanStatement(rng, family, table, self.collations)
                yield self.compare(statement, statement.scan(index), SCAN_SETTINGS)

    def test_same_answers(self):
        for part in self.any_statements, self.subqueries, self.scans_of_one_index:
            with self.subTest(part.__name__):
                outcomes = Counter(part())
                self.assertGreater(outcomes["rows"], sum(outcomes.values()) * 0.5, outcomes)
