"""Random statements about one tenant's orders and lines, for test_shards_differential.

Each has one right answer, down to the order of its rows if it has ORDER BY.
"""
from queries import literal

TENANTS = [f"t{i}" for i in range(8)]
COLUMNS = 'fk text COLLATE "C", n integer, note text, word varchar(9) COLLATE "{}", day date'
ROWS = """SELECT format('t%s:%s', i % 8, i),
                 CASE WHEN i % 7 > 0 THEN format('t%s:%s', i % 8, i % 40) END,
                 nullif(i * {0} % 5, 3),
                 (ARRAY['a', 'B', 'b', 'it''s \\', NULL])[1 + i * {0} / 8 % 5],
                 (ARRAY['A', 'b', 'C'])[1 + i % 3], date '2020-01-30' + i % 3
            FROM generate_series(1, {1}) i"""


class TenantStatement:
    def __init__(self, rng):
        self.rng = rng
        self.parameters = []
        self.tenant = rng.choice(TENANTS)
        self.aliases = 0
        self.under_policy = rng.random() < 0.25

    def value(self, text):
        if self.rng.random() < 0.5:
            return self.rng.choice(["{}::text"] * 4 + ["(SELECT {}::text)", "public.stable({})"]
                                   ).format(literal(text))
        self.parameters.append(text)
        return f"${len(self.parameters)}"

    def confine(self, a):
        tenant = self.tenant if self.rng.random() < 0.9 else self.rng.choice(TENANTS + ["t"])
        if self.rng.random() < 0.5:
            return f"{a}.key LIKE {self.value(tenant + ('%' if tenant == 't' else ':%'))}"
        return f"prefixroute.prefix({a}.key) = {self.value(tenant)}"

    def number(self, scope):
        a, b = self.rng.choice(scope), self.rng.choice(scope)
        return self.rng.choice([
            f"{a}.n", f"{a}.n", f"{a}.n % 2", f"coalesce({a}.n, {b}.n, 9)", f"length({a}.note)",
            f"CASE {a}.n WHEN 1 THEN {b}.n ELSE -1 END", f"greatest({a}.n, {b}.n)",
            f"{a}.day - date '2020-02-01'", f"nullif({a}.n, 1)"])

    def words(self, scope):
        a, b = self.rng.choice(scope), self.rng.choice(scope)
        return self.rng.choice([
            f"{a}.note", f"{a}.note", f"{a}.word", f"{a}.fk", f"lower({a}.word)",
            f"{a}.note || {b}.word", f'({a}.note COLLATE "C")', f'({a}.word COLLATE "default")',
            f"coalesce({a}.note, {b}.word)", f"{a}.day::text", f"public.stable({a}.note)",
            f"({a}.note || {b}.word)::varchar(2)", f"point({a}.n / 3.0, 1)::text",
            f"CASE WHEN {a}.n > 999 THEN current_setting('no.such') ELSE {a}.note END",
            f"{a}.note || current_setting('datestyle')"])

    def term(self, scope):
        return self.rng.choice([self.number, self.words])(scope)

    def condition(self, scope):
        rng, a = self.rng, self.rng.choice(scope)
        return rng.choice([
            lambda: f"{self.number(scope)} < {self.value(rng.choice('1234'))}::int",
            lambda: f"{self.words(scope)} < {self.words(scope)}",
            lambda: f"{self.words(scope)} >= {self.value(rng.choice('aBb'))}",
            lambda: f"{a}.note IN ({self.value('a')}, 'it''s \\')",
            lambda: f"{self.term(scope)} IS {rng.choice(['', 'NOT '])}NULL",
            lambda: f"({a}.n, {a}.word) > (1, {self.value('A')})",
            lambda: f"({self.condition(scope)} OR NOT {self.condition(scope)})",
            lambda: f"{self.value(rng.choice('aaab'))} = 'a'",
            lambda: f"{a}.n IS DISTINCT FROM 2"])()

    def table(self):
        self.aliases += 1
        return self.rng.choice(["orders", "lines"]), f"r{self.aliases}"

    def link(self, scope, b):
        a = self.rng.choice(scope)
        return self.rng.choice([f"{b}.fk = {a}.key", f"{b}.key = {a}.fk", f"{b}.key = {a}.key",
                                f"{b}.n = {a}.n"])

    def source(self, size):
        """A FROM item and its aliases."""
        rng = self.rng
        table, a = self.table()
        if size == 1:
            return (f"(SELECT * FROM {table} {a} WHERE {self.where([a], size)}) {a}", [a])
        left, scope = self.source(size - 1)
        kind = rng.choice(["INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL"])
        on = self.link(scope, a) + (f" AND {self.condition(scope + [a])}" * (rng.random() < 0.3))
        if kind in ("INNER", "LEFT") and rng.random() < 0.7:
            return f"({left} {kind} JOIN {table} {a} ON {on} AND {self.confine(a)})", scope + [a]
        return (f"({left} {kind} JOIN (SELECT * FROM {table} {a} WHERE {self.confine(a)}) {a} "
                f"ON {on})", scope + [a])

    def where(self, scope, confined=False):
        rng = self.rng
        parts = [self.confine(scope[0]) if confined else "true"]
        if rng.random() < 0.3:
            parts.append(self.condition(scope))
        if rng.random() < 0.15:
            table, b = self.table()
            parts.append(f"{rng.choice(['', 'NOT '])}EXISTS (SELECT FROM {table} {b} WHERE "
                         f"{self.link(scope, b)} AND {self.confine(b)})")
        return " AND ".join(parts)

    def aggregate(self, scope):
        words = self.words(scope)
        return self.rng.choice([
            "count(*)", f"sum({self.number(scope)})", f"max({words})", f"count(DISTINCT {words})",
            f"string_agg({words}, ',' ORDER BY {words} DESC)", f"min({scope[0]}.key)",
            f"count(*) FILTER (WHERE {self.condition(scope)})"])

    def select(self):
        rng = self.rng
        source, scope = self.source(rng.choice([1, 1, 2, 2, 3]))
        rest = f"FROM {source} WHERE {self.where(scope)}"
        outputs = [self.term(scope), self.term(scope)]
        kind = rng.random()
        if kind < 0.5:
            groups = rng.choice([[], outputs[:1], outputs, [f"{scope[0]}.key"]])
            outputs = groups[:rng.randint(0, 2)] + [self.aggregate(scope)]
            rest += f" GROUP BY {', '.join(groups) or '()'}"
            if rng.random() < 0.3:
                rest += f" HAVING count(*) > {self.value(rng.choice('012'))}::int"
        distinct = rng.choice(["", "", "DISTINCT", "DISTINCT ON (1)"])
        order = ", ".join(f"{i + 1} {rng.choice(['', 'DESC', 'NULLS FIRST'])}"
                          for i in range(len(outputs)))
        limit = rng.choice(["", "LIMIT 3", f"LIMIT {self.value('4')}::int OFFSET 1"])
        sql = f"SELECT {distinct} {', '.join(outputs)} {rest} ORDER BY {order} {limit}"
        return f"SELECT ARRAY(SELECT q::text FROM ({sql}) q)::text"

    def change(self):
        """A statement that writes to orders, and mostly reads it too."""
        rng = self.rng
        where = self.where(["o"], rng.random() < 0.5)
        other = f"FROM orders b WHERE {self.link(['o'], 'b')}"
        key = rng.choice(["o.key", "coalesce(o.fk, o.key)", "'t' || o.n || ':' || o.key",
                          "replace(o.key, ':', ':1')"])
        insert = (f"INSERT INTO orders AS e (key, n, note) SELECT {key}, "
                  + rng.choice(["count(*)", "(SELECT count(*) FROM orders b WHERE b.n < max(o.n))"])
                  + f", max(o.note) FROM orders o WHERE o.n >= 0 AND {where} GROUP BY 1")
        both = ["e", "excluded"]
        # Server versions differ in whether a hidden row that WHERE passes over is an error.
        when = "true" if self.under_policy or rng.random() < 0.5 else self.condition(both)
        upsert = (f"{insert} ON CONFLICT (key) DO UPDATE SET n = {self.number(both)}, "
                  f"note = {self.words(both)} WHERE {when}")
        return rng.choice([
            upsert, upsert, upsert + " RETURNING *", f"{insert} ON CONFLICT (key) DO NOTHING",
            f"UPDATE orders o SET n = (SELECT sum(b.n) {other}) WHERE {where}",
            f"UPDATE orders o SET note = {self.words(['o'])} WHERE {where}",
            f"DELETE FROM orders o WHERE {where} AND n < (SELECT max(b.n) {other})",
            f"WITH done AS ({upsert} RETURNING n) TABLE done UNION ALL SELECT n FROM orders"])
