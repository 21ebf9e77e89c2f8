"""Random schemas' worth of tables, and random statements over them, for test_differential."""
from dataclasses import dataclass, field

import reference

# Some contain another, differ only in case, or hold a wildcard.
TENANTS = ["a", "A", "ab", "a_", "a%", "t1", "t10", "t2", "é", "éa", "zz", "", "x\\"]


@dataclass
class Family:
    """Tables whose keys have one shape, so that joins among them find rows."""
    shapes: list
    rules: dict
    terms: list = field(default_factory=list)


FAMILIES = [
    Family(["{t}:{o}:{i}", "{t}:{i}", "{t}:", "{t}", "{o}:{t}:{i}", "{o}:{t}"], {
        "strict": {}, "loose": {"missing": "whole_key"}, "spread": {"span": 2},
        "core": {"hash": "postgres", "missing": "whole_key"}, "second": {"segments": [2]},
        "loose_second": {"segments": [2], "missing": "whole_key"},
        "pair": {"segments": [1, 2]}, "apart": {"segments": [1, 3], "missing": "whole_key"},
        "pinned": {"missing": "whole_key"}, "hot": {},
        "tail": {"take": "suffix", "missing": "whole_key"},
    }, ["split_part({}, ':', 1)", "split_part({}, ':', 2)"]),
    Family(["{t}::{i}", "{t}:::{i}", "{t}:{o}::{i}", "{t}"], {
        "double": {"delimiter": "::", "missing": "whole_key"},
        "strict_double": {"delimiter": "::"}, "two": {"take": "chars", "chars": 2},
        "loose_two": {"take": "chars", "chars": 2, "missing": "whole_key", "span": 1},
    }, ["split_part({}, '::', 1)", "left({}, 2)", "substr({}, 1, 3)"]),
    Family(["{{{t}}}{i}", "{o}{{{t}}}", "{{{o}}}{{{t}}}", "{t}", "{{{t}"], {
        "tag": {"take": "tag", "missing": "whole_key"}, "strict_tag": {"take": "tag"},
    }),
]


def literal(value):
    return "NULL" if value is None else "'" + value.replace("'", "''") + "'"


def like_escape(text):
    return "".join("\\" + c if c in "\\%_" else c for c in text)


def random_key(rng, family):
    return rng.choice(family.shapes).format(t=rng.choice(TENANTS), o=rng.choice(["o", "a", "t1"]),
                                            i=rng.randint(1, 3))


def own_function(rule):
    """An application's function for the prefix, which is not strict and gives some NULLs."""
    return f"""CREATE FUNCTION public.{rule}_own(key text) RETURNS text IMMUTABLE PARALLEL SAFE
               LANGUAGE plpgsql AS $$ BEGIN
                   RETURN CASE WHEN key IS NOT NULL THEN nullif(public.{rule}_calm(key), 'zz') END;
               END $$"""


@dataclass
class Table:
    name: str
    rule: str
    options: dict
    keys: list = field(default_factory=list)


class Statement:
    """Builds one statement.  Its values become constants, parameters or run-time values."""
    collate_odds = 0.15

    def __init__(self, rng, family, tables, collations):
        self.rng = rng
        self.family = family
        self.tables = tables
        self.collations = collations
        self.parameters = []
        self.aliases = 0
        self.favourite = rng.choice(tables)
        self.keys = [random_key(rng, family) for _ in range(2)]

    def value(self, text):
        kind = self.rng.random()
        if kind < 0.02:
            text = None
        if kind < 0.45:
            return literal(text) + "::text"
        if kind < 0.75:
            self.parameters.append(text)
            return f"${len(self.parameters)}"
        return self.rng.choice(["(SELECT {}::text)", "public.stable({})", "concat({}, '')"]
                               ).format(literal(text))

    def table(self):
        """Returns an alias, and the table behind it; often the same one, so that joins align."""
        same_rule = [t for t in self.tables if t.rule == self.favourite.rule]
        self.aliases += 1
        return f"r{self.aliases}", self.rng.choice(self.rng.choice([same_rule, self.tables]))

    def column(self, alias):
        return f"{alias}.{self.rng.choice(['key', 'key', 'key', 'fk'])}"

    def prefix_term(self, alias, table):
        """Only functions that accept every key, as an error would depend on the plan."""
        column = self.column(alias)
        if self.rng.random() < 0.15:
            return f"public.{table.rule}_own({column})"
        if self.rng.random() < 0.6 or not self.family.terms:
            return f"public.{table.rule}_calm({column})"
        return self.rng.choice(self.family.terms).format(column)

    def collate(self, deterministic=False):
        choices = [c for c in self.collations if not (deterministic and "caseless" in c)]
        is_wanted = self.rng.random() < self.collate_odds
        return f" COLLATE {self.rng.choice(choices)}" if is_wanted else ""

    def tenants(self, prefix):
        """A FROM item with a few tenants in the column t."""
        rng = self.rng
        first, second = self.value(prefix), self.value(rng.choice(TENANTS + [None]))
        return rng.choice([
            f"(VALUES ({first}, 2), ({second}, 1)) v(t, i)",
            f"unnest(ARRAY[{first}, {second}]) WITH ORDINALITY v(t, i)",
            f"(SELECT CASE WHEN id > 1 THEN {first} ELSE {second} END, id FROM public.ids) v(t, i)",
            f"public.ids d(i) LEFT JOIN (VALUES ({first}, 2), ({second}, 9)) v(t, j) ON i = j",
            f"public.ids d(i) JOIN (VALUES ({first}, 2), ({second}, 1)) v(t, j) ON i = j",
            f"(VALUES ({first}, 9), ({second}, 1)) v(t, i) LEFT JOIN public.ids ON id + 1 = i",
        ])

    def among(self, prefix):
        rng = self.rng
        return (f"{rng.choice(['IN', 'IN', 'IN', 'NOT IN', '<> ANY', '^@ ANY'])} (SELECT "
                f"{rng.choice(['', '', 'DISTINCT'])} t FROM {self.tenants(prefix)} "
                f"{rng.choice(['', '', 'WHERE i > 1', 'WHERE i > 9'])})")

    def guard(self):
        """A condition that reads no column, and is true, false or NULL."""
        rng = self.rng
        word = self.value(rng.choice(["on", "off", "off", None]))
        return rng.choice([f"{word} = 'on'", f"{word} IS NULL", f"public.stable({word}) = 'on'",
                           f"{word} IN (SELECT 'on' FROM public.ids)",
                           f"{word} <> 'off'"])

    def tenant(self, alias, table):
        """One tenant's rows, or with a look-alike value nearly so: index ranges may be exact."""
        rng = self.rng
        key = rng.choice(self.keys)
        prefix = reference.prefix_of(key, **{**table.options, "missing": "whole_key"})
        head = prefix + table.options.get("delimiter", "" if "take" in table.options else ":")
        if rng.random() < 0.3:
            prefix = head = key[:rng.randint(0, len(key))]
        term = self.prefix_term(alias, table)
        return rng.choice([
            lambda: f"{term} = {self.value(prefix)}",
            lambda: f"{term} = {self.value(prefix)}",
            lambda: f"{term} IN ({self.value(prefix)}, {self.value(rng.choice(TENANTS))})",
            lambda: f"{alias}.key ^@ {self.value(head)}",
            lambda: f"{alias}.key ^@ {literal(head)} OR {alias}.key ^@ {self.value('t1:')}",
            lambda: f"left({alias}.key, {len(head) + rng.randint(0, 1)}) = {self.value(head)}",
            lambda: (f"{alias}.key LIKE "
                     + self.value(like_escape(head) + rng.choice(["%", "%", "%%", "%1", "_%"]))),
        ])()

    def atom(self, alias, table):
        rng = self.rng
        key = rng.choice(self.keys + [random_key(rng, self.family)])
        head = key[:rng.randint(0, len(key) + 2)]
        other = random_key(rng, self.family)
        prefix = reference.prefix_of(key, **{**table.options, "missing": "whole_key"})
        column = self.column(alias)
        term = self.prefix_term(alias, table)
        after = head[:-1] + chr(ord(head[-1]) + rng.choice([1, 1, 2])) if head else "~"
        regex = "".join(c if c.isalnum() else "\\" + c for c in head)
        return rng.choice([
            lambda: f"{column} = {self.value(key)}{self.collate()}",
            lambda: f"{column} IN ({self.value(key)}, {self.value(other)})",
            lambda: f"{term} = {self.value(prefix)}{self.collate()}",
            lambda: f"{self.value(rng.choice(TENANTS))} = {term}",
            lambda: f"{term} IN ({self.value(prefix)}, {self.value(rng.choice(TENANTS))})",
            lambda: f"{term} = ANY (string_to_array({self.value(prefix + ',a,t1')}, ','))",
            lambda: f"{column} LIKE {self.value(like_escape(head) + '%')}{self.collate(True)}",
            lambda: f"{column} LIKE {self.value(head.replace(chr(92), ''))} || '%'",
            lambda: f"{column} LIKE {self.value(like_escape(key))}",
            lambda: f"{column} LIKE {self.value(head + '%')} ESCAPE 'a'",
            lambda: f"{column} LIKE ANY (ARRAY[{self.value(like_escape(head) + '%')}, 'a:%'])",
            lambda: f"{column} LIKE ANY (string_to_array({self.value(head + '%,t1:%')}, ','))",
            lambda: f"{column} ILIKE {self.value(like_escape(head) + '%')}",
            lambda: f"{column} ^@ {self.value(head)}",
            lambda: f"{column} ~ {self.value('^' + regex + rng.choice(['', '$', '.?', '|1']))}",
            lambda: f"left({column}, {rng.randint(-1, 4)}) = {self.value(head)}",
            lambda: (f"{column} >= {self.value(head)}{self.collate()} AND {column} "
                     f"{rng.choice(['<', '<='])} {self.value(after)}{self.collate()}"),
            lambda: f"{column} ~>~ {self.value(head)} AND {column} ~<~ {self.value(after)}",
            lambda: f"{column} BETWEEN {self.value(min(key, other))} AND {self.value(key + 'z')}",
            lambda: f"strpos({column}, {self.value(head)}) = {rng.choice([1, 1, 1, 0, 2])}",
            lambda: f"1 = position(({self.value(head)}{self.collate(True)}) IN {column})",
            lambda: (f"{column} IS {rng.choice(['NOT', 'NOT', ''])} DISTINCT FROM "
                     f"{self.value(rng.choice([key, key, None]))}{self.collate()}"),
            lambda: f"{term} IS NOT DISTINCT FROM {self.value(rng.choice([prefix, None]))}",
            lambda: f"{alias}.fk = {self.value(prefix)}{self.collate()}",
            lambda: f"{rng.choice([term, term, column])}{self.collate()} {self.among(prefix)}",
            lambda: f"{term} {self.among(prefix)} OR {self.guard()}",
            lambda: f"{self.tenant(alias, table)} OR ({self.guard()} AND {alias}.n > 1)",
            lambda: (f"EXISTS (SELECT FROM {self.tenants(prefix)} WHERE t = {term} AND "
                     f"{rng.choice(['true', 'i > 1', f'i > {alias}.n'])})"),
            lambda: " OR ".join(rng.sample([self.guard(), self.tenant(alias, table)], 2)),
            lambda: f"{column} IS NULL",
            lambda: f"{alias}.n < {rng.randint(0, 4)}",
        ])()

    def condition(self, scope, depth=0):
        kind = self.rng.random()
        if depth < 2 and kind < 0.3:
            joiner = " OR " if kind < 0.2 else " AND "
            return "(" + joiner.join(self.condition(scope, depth + 1) for _ in range(2)) + ")"
        atom = (self.tenant if self.rng.random() < 0.2 else self.atom)(*self.rng.choice(scope))
        return f"({atom}){self.rng.choice([''] * 15 + [' IS TRUE', ' IS NOT TRUE'])}"

    def link(self, left, right, hashable=False):
        rng = self.rng
        (a, a_table), (b, b_table) = rng.sample([rng.choice(left), rng.choice(right)], 2)
        links = [f"{self.prefix_term(a, a_table)} = {self.prefix_term(b, b_table)}"] * 3 + [
            f"{a}.fk = {b}.key", f"{a}.key = {b}.key", f"{a}.fk = {b}.fk",
            f"{self.column(a)} = {self.prefix_term(b, b_table)}"]
        if hashable or rng.random() < 0.8:
            link = rng.choice(links) + ("" if hashable else self.collate())
        else:
            link = rng.choice([f"{a}.key ^@ {b}.fk",
                               f"{a}.key LIKE {self.prefix_term(b, b_table)} || ':%'"])
        if rng.random() < 0.35:
            link += " AND " + self.condition(left + right)
        return link

    def fenced(self, table, where=None):
        """A subquery that core plans by itself, with one right answer."""
        rng = self.rng
        where = where or (self.condition([("s", table)]) if rng.random() < 0.5 else "true")
        rest = f"FROM {table.name} s WHERE {where}"
        order = 'key COLLATE "C", fk COLLATE "C", n'
        by = rng.choice(["fk", "fk", "key", "n", self.prefix_term("s", table)])
        by += "" if by == "n" else self.collate()
        return rng.choice([
            f"SELECT key, fk, count(*)::int AS n {rest} GROUP BY 1, 2",
            f"SELECT max(key) AS key, fk, count(*)::int AS n {rest} GROUP BY fk",
            f"SELECT key, fk, count(*)::int AS n {rest} GROUP BY ROLLUP (key, fk)",
            f"SELECT DISTINCT ON (fk) key, fk, n {rest} ORDER BY fk, {order}",
            f"SELECT fk AS key, key AS fk, n {rest} OFFSET 0",
            f"SELECT key, fk, n {rest} ORDER BY {order} LIMIT 9",
            f"SELECT DISTINCT ON ({by}) key, fk, n {rest} ORDER BY {by}, {order}",
            f"SELECT key, fk, (count(*) OVER (PARTITION BY {by}))::int AS n {rest}",
            f"SELECT key, fk, (count(*) OVER (PARTITION BY {by}))::int AS n {rest}"
            + rng.choice(["", " ORDER BY key, fk, 3 LIMIT 20", " ORDER BY key, fk, 3 OFFSET 2"]),
        ])

    def travel(self):
        """One tenant, fixed on either side of a subquery's boundary."""
        rng = self.rng
        tables = [t for t in self.tables if t.rule == self.favourite.rule]
        a, b = (("a", rng.choice(tables)), ("b", rng.choice(tables)))
        tenant = rng.choice(TENANTS)
        fixed = rng.choice([f"{self.prefix_term(*a)} = {self.value(tenant)}",
                            f"a.key ^@ {literal(tenant + ':')}", self.condition([a])])
        digest = "count(*), count(a.key), sum(a.n), sum(b.n)"
        link = f"{self.column('a')} = {self.column('b')}{self.collate()}"
        join = rng.choice(["INNER", "LEFT", "RIGHT", "FULL"])
        return rng.choice([
            f"SELECT count(*), sum(n) FROM ({self.fenced(a[1])}) a WHERE {fixed}",
            f"SELECT {digest} FROM {a[1].name} a {join} JOIN ({self.fenced(b[1])}) b "
            f"ON {link} {rng.choice(['WHERE', 'WHERE', 'AND'])} {fixed}",
            f"WITH a AS {rng.choice(['', 'MATERIALIZED'])} (SELECT * FROM {a[1].name} a WHERE "
            f"{fixed} OFFSET 0) SELECT {digest} FROM a {join} JOIN {b[1].name} b ON {link}",
            f"SELECT count(*) FROM {a[1].name} a WHERE {fixed} AND {self.column('a')} "
            f"{rng.choice(['', 'NOT '])}IN (SELECT {self.column('b')} "
            f"FROM ({self.fenced(b[1])}) b GROUP BY 1)",
        ])

    def source(self, size):
        """Returns a FROM item of so many tables, and what it makes visible."""
        rng = self.rng
        if size == 1:
            alias, table = self.table()
            kind = rng.random()
            if kind < 0.12:
                # Placeholders, under an outer join or GROUPING SETS.
                fk = rng.choice([self.prefix_term("s", table), "coalesce(s.fk, 'a:1')", "s.fk"])
                return f"(SELECT key, {fk} AS fk, n FROM {table.name} s) {alias}", [(alias, table)]
            if kind < 0.2:
                # Joins that core removes.
                join = rng.choice(["JOIN public.ids i ON i.id = n JOIN public.ids j ON j.id = i.id",
                                   "LEFT JOIN public.ids i ON i.id = n"])
                return f"(SELECT key, fk, n FROM {table.name} {join}) {alias}", [(alias, table)]
            if kind < 0.35:
                return f"({self.fenced(table)}) {alias}", [(alias, table)]
            if kind < 0.75:
                return f"{table.name} {alias}", [(alias, table)]
            arms = []
            for _ in range(1 if kind < 0.85 else rng.randint(2, 3)):
                inner, other = self.table()
                where = f" WHERE {self.condition([(inner, other)])}" if rng.random() < 0.4 else ""
                fk = rng.choice(["fk", "fk", "key", "NULL", literal(self.keys[0])])
                recollate = ' COLLATE "default"' if other.name.endswith("_en") else ""
                arms.append(f"SELECT key::text{recollate} AS key, {fk}::text{recollate} AS fk, n "
                            f"FROM {other.name} {inner}{where}")
            return f"({' UNION ALL '.join(arms)}) {alias}", [(alias, table)]
        split = rng.randint(1, size - 1)
        left_sql, left = self.source(split)
        kind = rng.choice(["INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL", "LATERAL",
                           "ECHO"])
        if kind == "ECHO":
            # Lateral references inside placeholders.
            alias, _ = self.table()
            outer, table = rng.choice(left)
            fk = rng.choice([f"{outer}.fk", f"coalesce({outer}.fk, 'a:1')",
                             self.prefix_term(outer, table)])
            return (f"({left_sql} LEFT JOIN LATERAL (SELECT {outer}.key, {fk} AS fk, id AS n FROM "
                    f"public.ids) {alias} ON {alias}.n = {outer}.n + 1)", left + [(alias, table)])
        if kind == "LATERAL":
            inner = self.table()
            fence = rng.choice(["", " OFFSET 0"])
            return (f"({left_sql} {rng.choice(['', 'LEFT'])} JOIN LATERAL (SELECT * FROM "
                    f"{inner[1].name} {inner[0]} WHERE {self.link(left, [inner])}{fence}) "
                    f"{inner[0]} ON true)", left + [inner])
        right_sql, right = self.source(size - split)
        return (f"({left_sql} {kind} JOIN {right_sql} ON {self.link(left, right, kind == 'FULL')})",
                left + right)

    def where(self, scope):
        rng = self.rng
        parts = [self.condition(scope) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        if rng.random() < 0.25:
            sql, inner = self.source(rng.choice([1, 1, 2]))
            parts.append(f"{rng.choice(['', 'NOT '])}EXISTS (SELECT FROM {sql} WHERE "
                         f"{self.link(scope, inner)}{rng.choice(['', '', ' OFFSET 0'])})")
        return " AND ".join(parts) or "true"

    def by_prefix(self):
        """A bare join or grouping on one rule's prefix, which is likely to run by partition."""
        tables = [t for t in self.tables if t.rule == self.favourite.rule]
        a, b = (("a", self.rng.choice(tables)), ("b", self.rng.choice(tables[:1] * 3 + tables)))
        if self.rng.random() < 0.3:
            group = self.rng.choice([self.prefix_term(*b)] * 2 + ["b.fk"])
            return f"SELECT count(*) FROM {b[1].name} b GROUP BY {group}"
        return (f"SELECT count(*), count(a.n), count(b.n) FROM {self.rng.choice([a, b])[1].name} a "
                f"{self.rng.choice(['INNER', 'LEFT', 'FULL'])} JOIN {b[1].name} b "
                f"ON {self.link([a], [b], hashable=True)}")

    def select(self):
        if self.rng.random() < 0.2:
            return self.by_prefix()
        if self.rng.random() < 0.25:
            return self.travel()
        sql, scope = self.source(self.rng.choice([1, 1, 2, 2, 2, 3, 3]))
        where = self.where(scope)
        columns = ", ".join(f"{alias}.key, {alias}.fk" for alias, _ in scope)
        digest = f"count(*), sum(hashtext(ROW({columns})::text COLLATE \"C\"))"
        if self.rng.random() < 0.7:
            return f"SELECT {digest} FROM {sql} WHERE {where}"
        alias, table = self.rng.choice(scope)
        group = self.rng.choice([self.prefix_term(alias, table)] * 3 + [f"{alias}.fk"])
        group += self.collate()
        # 18.6 itself can crash on a removed join over a partitioned table under ROLLUP.
        if self.rng.random() < 0.3 and "JOIN public.ids" not in sql:
            group = f"ROLLUP ({group})"
        return f"SELECT {digest} FROM {sql} WHERE {where} GROUP BY {group}"

    def extremes(self):
        """Core plans min() and max() of one table as queries of their own."""
        alias, table = target = self.table()
        column = f"{alias}.{self.rng.choice(['key', 'n'])}"
        return (f"SELECT min({column}), max({column}) FROM {table.name} {alias} "
                f"WHERE {self.where([target])}")

    def page(self):
        """The first values in an order that an index on the prefix may give."""
        alias, table = target = self.table()
        column = f"{alias}.{self.rng.choice(['key', 'fk', 'n', 'n'])}"
        more = self.rng.choice(["", "", " AND n > 0", " AND n IN (3, 1)"])
        where = self.tenant(*target) if self.rng.random() < 0.6 else self.condition([target])
        rest = f"FROM {table.name} {alias} WHERE ({where}){more}"
        if self.rng.random() < 0.3:
            return f"SELECT count({self.rng.choice(['*', column])}) {rest}"
        return (f"SELECT ARRAY(SELECT {column} {rest} ORDER BY 1 {self.rng.choice(['', 'DESC'])} "
                f"LIMIT {self.rng.choice([3, 30])})::text")

    def change(self):
        """Returns a statement that changes a table, and that table."""
        rng = self.rng
        alias, table = target = self.table()
        kind = rng.choice(["UPDATE", "DELETE", "MERGE"])
        if kind == "MERGE":
            other, _ = self.table()
            return (f"MERGE INTO {table.name} {alias} USING (SELECT DISTINCT key FROM "
                    f"{table.name} {other} WHERE {self.condition([(other, table)])}) s "
                    f"ON {alias}.key = s.key AND {self.condition([target])} "
                    f"WHEN MATCHED THEN UPDATE SET n = 9 "
                    f"WHEN NOT MATCHED THEN INSERT (key, n) VALUES (s.key, 8)", table)
        where, more = self.where([target]), ""
        if rng.random() < 0.4:
            sql, scope = self.source(1)
            more = f" {'FROM' if kind == 'UPDATE' else 'USING'} {sql}"
            where += " AND " + self.link([target], scope)
        if kind == "UPDATE":
            return f"UPDATE {table.name} {alias} SET n = 9{more} WHERE {where}", table
        return f"DELETE FROM {table.name} {alias}{more} WHERE {where}", table
