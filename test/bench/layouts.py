"""The five ways to store one table, each with its best index and its best queries."""
from dataclasses import dataclass

ROWS, TENANTS, PARTITIONS = 1_000_000, 10_000, 113
FIRST_TENANT = 100_000

# pgbench would take a colon before a letter for a variable.
TENANT = "'tenant' || :t::text"
KEY = f"{TENANT} || ':' || 'order:' || :i::text"
LIKE = f"key LIKE {TENANT} || ':%'"
SPLIT = "split_part({}key, ':', 1)"


@dataclass
class Layout:
    name: str
    table: str
    partition_by: str
    tenant: str  # finds one tenant's rows
    point: str  # finds one row
    prefix: str  # a row's tenant, with a place for the table's alias
    index: str = "ALTER TABLE {} ADD PRIMARY KEY (key)"
    has_column: bool = False

    def create(self, db, suffix="", partitions=PARTITIONS, indexed=True, columns=""):
        table = self.table + suffix
        tenant = 'tenant text COLLATE "C", ' * self.has_column
        db(f'CREATE TABLE {table} ({tenant}key text COLLATE "C", total int, note text{columns}) '
           + (self.partition_by and f"PARTITION BY HASH ({self.partition_by})"))
        for remainder in range(partitions if self.partition_by else 0):
            db(f"CREATE TABLE {table}_{remainder} PARTITION OF {table} "
               f"FOR VALUES WITH (MODULUS {partitions}, REMAINDER {remainder})")
        if indexed:
            db(self.index.format(table))
        return table

    def rows(self, count=ROWS, tenants=TENANTS):
        """A query for the rows, in which tenants take turns, as they do in life."""
        tenant = f"'tenant' || {FIRST_TENANT} + n * 7919 % {tenants}"
        return (f"SELECT {f'{tenant}, ' * self.has_column}{tenant} || ':order:' || n / {tenants}, "
                f"n % 1000, 'a note on the order' FROM generate_series(0::bigint, {count - 1}) n")

    def fill(self, db, suffix="", count=ROWS, tenants=TENANTS, **options):
        table = self.create(db, suffix, indexed=False, **options)
        db(f"INSERT INTO {table} {self.rows(count, tenants)}")
        db(self.index.format(table))
        db(f"VACUUM (FREEZE, ANALYZE) {table}")
        return table


OURS = Layout("prefixroute", "routed", "key prefixroute.prefix_ops", LIKE, f"key = {KEY}",
              "prefixroute.prefix({}key)")
HASHED = Layout("HASH (key)", "hashed", "key", LIKE, f"key = {KEY}", SPLIT)
BY_EXPRESSION = Layout("HASH (split_part)", "by_expression", SPLIT.format(""),
                       f"{SPLIT.format('')} = {TENANT} AND {LIKE}",
                       f"{SPLIT.format('')} = {TENANT} AND key = {KEY}", SPLIT,
                       "CREATE INDEX ON {} (key)")
BY_COLUMN = Layout("tenant column", "by_column", "tenant", f"tenant = {TENANT}",
                   f"tenant = {TENANT} AND key = {KEY}", "{}tenant",
                   "ALTER TABLE {} ADD PRIMARY KEY (tenant, key)", has_column=True)
PLAIN = Layout("unpartitioned", "plain", "", LIKE, f"key = {KEY}", SPLIT)
LAYOUTS = [OURS, HASHED, BY_EXPRESSION, BY_COLUMN, PLAIN]


def read_script(table, condition, tenants=TENANTS):
    return (f"\\set t {FIRST_TENANT} + random(0, {tenants - 1})\n\\set i random(0, 99)\n"
            f"SELECT key, total, note FROM {table} WHERE {condition};")


def check_rows(db, table, condition, expected):
    """A query that found nothing would be fast for the wrong reason."""
    condition = condition.replace(":t::", f"{FIRST_TENANT}::").replace(":i::", "7::")
    assert db.value(f"SELECT count(*) FROM {table} WHERE {condition}") == expected, condition
