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

    def fixes(self, alias):
        """Mostly fixes a stored key's prefix, or else has a value that only looks like one."""
        rng, table = self.rng, self.favourite
        key = rng.choice(self.keys)
        prefix = reference.prefix_of(key, **{**table.options, "missing": "whole_key"})
        if rng.random() < 0.2:
            prefix = key.rpartition(":")[0]
        head = prefix + table.options.get("delimiter", "" if "take" in table.options else ":")
        term = rng.choice([f"public.{table.rule}_calm({{}})"] * 3 + self.family.terms)
        aliases = [f"{alias}.fk"] * 2 + [f"public.{table.rule}_own({self.column(alias)})"]
        return rng.choice([
            lambda: f"{term.format(f'{alias}.key')} = {self.value(prefix)}",
            lambda: f"{term.format(f'{alias}.key')} = {self.value(prefix)}",
            lambda: f"{alias}.key LIKE {self.value(like_escape(head) + rng.choice('%%%_'))}",
            lambda: f"{alias}.key LIKE {literal(like_escape(head) + rng.choice(['%', '']))}",
            lambda: f"({self.tenant(alias, table)})",
            lambda: f"{rng.choice(aliases)} = {self.value(rng.choice([prefix] * 4 + ['']))}",
        ])()

    def scan(self):
        """Rows, counts and pages that an index may give."""
        rng, table = self.rng, self.favourite
        where = rng.choice([
            lambda: self.fixes("a"),
            lambda: self.fixes("a"),
            lambda: f"{self.fixes('a')} AND {self.fixes('a')}",
            lambda: f"({self.fixes('a')} OR {self.fixes('a')})",
            lambda: f"({self.guard()} OR {self.fixes('a')})",
            lambda: f"({self.atom('a', table)})",
        ])() + rng.choice(["", "", " AND n > 0", " AND n IN (3, 1)"])
        column = rng.choice(["key", "fk", "n", "n"])
        rest = f"FROM {table.name} a WHERE {where}"
        return rng.choice([
            f"SELECT key, fk, n {rest}",
            f"SELECT count({rng.choice(['*', column])}) {rest}",
            f"SELECT ARRAY(SELECT {column} {rest} ORDER BY 1 {rng.choice(['', 'DESC'])} "
            f"LIMIT {rng.choice([3, 30])})::text",
        ])

    def subquery(self):
        """The tenant is fixed inside a subquery, above it, or in a table that it is joined to."""
        rng, name = self.rng, self.favourite.name
        inside = rng.random() < 0.4
        where = self.fixes("s") if inside else "true"
        subquery = f"({self.fenced(self.favourite, where)}) b"
        if not inside and rng.random() < 0.6:
            return f"SELECT key, fk, n FROM {subquery} WHERE {self.fixes('b')}"
        link = f"a.{rng.choice(['key', 'fk'])} = b.{rng.choice(['key', 'fk'])}{self.collate()}"
        fixed = "" if inside else f"{rng.choice(['WHERE', 'WHERE', 'AND'])} {self.fixes('a')}"
        return (f"SELECT a.key, a.n, b.key, b.n FROM {name} a "
                f"{rng.choice(['INNER', 'INNER', 'LEFT', 'RIGHT'])} JOIN {subquery} "
                f"ON {link} {fixed}")
