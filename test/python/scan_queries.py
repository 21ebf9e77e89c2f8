"""Random statements about one tenant of one table, for test_differential.

A wrong index range or a wrong qual in a subquery shows only if the table, the value and the plan
all fit.  Among all of queries.py's statements that is too rare, so these aim at it.
"""
import re

import reference
from queries import Statement, like_escape, literal


class ScanStatement(Statement):
    collate_odds = 0.3

    def __init__(self, rng, family, table, collations):
        super().__init__(rng, family, [table], collations)
        twins = [key for key in table.keys if re.search(r"\b[aA]\b", key)]
        self.keys = [rng.choice(rng.choice([table.keys, twins or table.keys])) for _ in range(2)]

    def target(self):
        """Mostly a stored key's prefix, or else a value that only looks like one; and its head."""
        options = self.favourite.options
        key = self.rng.choice(self.keys)
        prefix = reference.prefix_of(key, **{**options, "missing": "whole_key"})
        if self.rng.random() < 0.2:
            prefix = key.rpartition(":")[0]
        return prefix, prefix + options.get("delimiter", "" if "take" in options else ":")

    def term(self, alias):
        terms = [f"public.{self.favourite.rule}_calm({{}})"] * 3 + self.family.terms
        return self.rng.choice(terms).format(f"{alias}.key")

    def fixes(self, alias):
        rng, table = self.rng, self.favourite
        prefix, head = self.target()
        aliases = [f"{alias}.fk"] * 2 + [f"public.{table.rule}_own({self.column(alias)})"]
        return rng.choice([
            lambda: f"{self.term(alias)} = {self.value(prefix)}",
            lambda: f"{self.term(alias)} = {self.value(prefix)}{self.collate()}",
            lambda: f"{alias}.key LIKE {self.value(like_escape(head) + rng.choice('%%%_'))}",
            lambda: f"{alias}.key LIKE {literal(like_escape(head) + rng.choice(['%', '']))}",
            lambda: f"({self.tenant(alias, table)})",
            lambda: f"{rng.choice(aliases)} = {self.value(rng.choice([prefix] * 4 + ['']))}",
        ])()

    def nearly_fixes(self, alias):
        """Looks like a condition for one tenant's rows, but asks for fewer or for more."""
        rng, key, term = self.rng, f"{alias}.key", self.term(alias)
        (prefix, head), (other, other_head) = self.target(), self.target()
        later = f"public.stable({literal(prefix)})"
        pair = f"ARRAY[{literal(prefix)}, {literal(other)}]"
        patterns = f"{like_escape(head)}%,{like_escape(other_head)}%"
        return rng.choice([
            lambda: f"{key} = {literal(head)}",
            lambda: f"{term} = public.stable({literal(rng.choice(self.keys).rpartition(':')[0])})",
            lambda: f"{term} = {later} AND {key} LIKE {later}",
            lambda: f"{term} = {later} AND {self.term(alias)} = {self.value(other)}",
            lambda: f"{key} LIKE ANY (string_to_array({self.value(patterns)}, ','))",
            lambda: f"{key} ~>=~ {self.value(head)} AND {key} ~<~ {self.value(other_head + '~')}",
            lambda: f"({term} = ANY ({pair}) OR {term} IN ('t1', 'ab'))",
            lambda: f"({term} = ANY ({pair}) OR {key} ^@ ANY ({pair}))",
            lambda: f"{term} = {rng.choice(['ALL (ARRAY[]::text[])', f'ANY ({pair}::name[])'])}",
            lambda: f"{rng.choice(self.family.terms or ['{}']).format(key)} = {self.value('')}",
            lambda: f"bttext_pattern_cmp({key}, {self.value(head)}) = 1",
        ])()

    def open_pattern(self, alias):
        """Only at run time is it known whether this fixes the prefix."""
        head = self.target()[1]
        pattern = like_escape(self.rng.choice([head, head, head[:1]])) + "%"
        return f"{alias}.key LIKE public.stable({literal(pattern)})"

    def scan(self, index):
        """Rows, counts and pages that an index with these columns may give."""
        rng, table = self.rng, self.favourite
        some_keys = ", ".join(map(literal, rng.sample(table.keys, len(table.keys) // 2)))
        where = rng.choice([
            lambda: self.fixes("a"),
            lambda: self.fixes("a"),
            lambda: self.nearly_fixes("a"),
            lambda: self.nearly_fixes("a"),
            lambda: self.open_pattern("a"),
            lambda: f"{self.fixes('a')} AND {self.fixes('a')}",
            lambda: f"({self.fixes('a')} OR {self.fixes('a')})",
            lambda: f"({self.guard()} OR {self.fixes('a')})",
            lambda: f"({self.atom('a', table)})",
        ])() + rng.choice(["", "", "", " AND n > 0", " AND n IN (3, 1)",
                           f" AND n > 0 AND key IN ({some_keys})"])
        column = rng.choice(["key", "fk", "n"] + re.findall(r", (key|fk|n)\b", index)[:1] * 9)
        ordered = column + ("" if column == "n" else self.collate(True))
        order = rng.choice(["", "DESC"] * 2 + ["NULLS FIRST", "DESC NULLS LAST"])
        rest = f"FROM {table.name} a WHERE {where}"
        page = (f"SELECT ARRAY(SELECT {ordered} {rest} ORDER BY 1 {order} "
                f"LIMIT {rng.choice([3, 30])})::text")
        return rng.choice([f"SELECT key, fk, n {rest}",
                           f"SELECT count({rng.choice(['*', column])}) {rest}", page, page])

    def equality(self):
        sides = [f"{alias}.{self.rng.choice(['key', 'fk'])}" for alias in self.rng.sample("ab", 2)]
        return " = ".join(sides) + self.collate()

    def subquery(self):
        """The tenant is fixed inside a subquery, above it, or in a table that it is joined to."""
        rng, name = self.rng, self.favourite.name
        inside = rng.random() < 0.4
        where = self.fixes("s") if inside else "true"
        subquery = f"({self.fenced(self.favourite, where)}) b"
        if not inside and rng.random() < 0.6:
            return f"SELECT key, fk, n FROM {subquery} WHERE {self.fixes('b')}"
        fixed = "" if inside else f"{rng.choice(['WHERE', 'WHERE', 'AND'])} {self.fixes('a')}"
        return (f"SELECT a.key, a.n, b.key, b.n FROM {name} a "
                f"{rng.choice(['INNER', 'INNER', 'LEFT', 'RIGHT'])} JOIN {subquery} "
                f"ON {self.equality()} {fixed}")

    def windows(self):
        """The tenant is fixed above a window, which may need other tenants' rows."""
        rng, name = self.rng, self.favourite.name
        by = rng.choice(["key", "fk", self.term("s")])
        collation = rng.choice(["", f" COLLATE {self.collations[-1]}"])
        groups = rng.choice(["", "", "GROUP BY GROUPING SETS (key, fk)"])
        window = (f"(SELECT key, fk, (count(*) OVER (PARTITION BY {by}{collation}))::int AS n "
                  f"FROM {name} s {groups})")
        sources = [f"{window} b"] + rng.choice([[], [], [f"(TABLE {name} OFFSET 0) a"],
                                                [f"{window} a"]])
        return (f"SELECT count(*), sum(b.n) FROM {', '.join(rng.sample(sources, len(sources)))} "
                f"WHERE {self.fixes(sources[-1][-1])}")

    def other_table(self, other):
        """The tenant is fixed in one table, and the other may have any rule."""
        rng, name = self.rng, self.favourite.name
        rest = rng.choice([
            lambda: f"{name} b ON {self.equality()} WHERE {self.fixes('b')}",
            lambda: f"{name} b ON a.key = b.key WHERE b.fk = {self.value(rng.choice(self.keys))}",
            lambda: (f"(SELECT fk FROM {name} s WHERE {self.fixes('s')} GROUP BY 1) b "
                     "ON a.key = b.fk"),
        ])()
        return f"SELECT a.key, a.n, b.fk FROM {other.name} a JOIN {rest}"

    def ctes(self):
        """Only one of several CTEs, which may share a name, has the tenant."""
        name = self.favourite.name
        whole = f"AS MATERIALIZED (SELECT key, fk FROM {name})"
        part = f"AS MATERIALIZED (SELECT key, fk FROM {name} s WHERE {self.fixes('s')})"
        join = f"SELECT a.key, b.key FROM {name} a JOIN c b ON {self.equality()}"
        return self.rng.choice([
            f"WITH d {part}, c {whole} {join}",
            f"WITH d {whole}, c {part} {join}",
            f"WITH c {whole} SELECT * FROM (WITH d AS ({join}), c {part} TABLE d) x",
            f"WITH c {part} SELECT * FROM (WITH c {whole} {join}) x",
        ])

    def made_of_null(self):
        """Above ROLLUP or an outer join, a NULL need not satisfy the subquery's WHERE clause."""
        name, (prefix, _), (other, _) = self.favourite.name, self.target(), self.target()
        value = f"coalesce(fk, {literal(other)})"
        rows = f"SELECT fk FROM {name} s WHERE {value} = {literal(prefix)} GROUP BY"
        source = self.rng.choice([f"({rows} ROLLUP (fk)) b",
                                  f"public.ids LEFT JOIN ({rows} fk) b ON id = 1"])
        return (f"SELECT a.key, b.fk FROM {source} JOIN {name} a "
                f"ON {self.term('a')} = coalesce(b.fk, {literal(other)})")

    def for_each_tenant(self):
        """One plan is scanned again and again, each time with another value."""
        rng, name, term = self.rng, self.favourite.name, self.term("a")
        values = ", ".join(f"({literal(self.target()[0])})" for _ in range(4))
        rest = rng.choice([
            f"{name} a WHERE {term} = v.t",
            f"{name} a WHERE {term} IN (SELECT DISTINCT v.t || repeat('b', id) FROM public.ids)",
            f"{name} a WHERE {term} IN (SELECT v.t FROM public.ids WHERE id > a.n) OR v.t = ''",
            f"{name} a WHERE {term} IN (SELECT v.t::char(9) FROM public.ids) OR v.t = ''",
            f"{name} a WHERE {term} IN (SELECT unnest(ARRAY(SELECT v.t))) OR v.t = ''",
            f"(SELECT key, count(*) OVER (PARTITION BY key) n FROM {name}) a WHERE {term} = v.t",
            f"{name} a JOIN LATERAL (SELECT fk FROM {name} s WHERE {self.term('s')} = v.t "
            "GROUP BY 1) b ON a.key = b.fk",
            f"{name} o, LATERAL (SELECT key FROM {name} WHERE o.key = {literal(self.keys[0])} "
            f"OFFSET 0) b JOIN {name} a USING (key)",
        ])
        return f"SELECT t, (SELECT sum(a.n + 1) FROM {rest}) FROM (VALUES {values}) v(t)"

    def any_subquery(self, other):
        return self.rng.choice([self.subquery] * 8 + [lambda: self.other_table(other)] * 4 + [
            self.windows, self.windows, self.for_each_tenant, self.for_each_tenant, self.ctes,
            self.made_of_null])()
