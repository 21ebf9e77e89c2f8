"""Ten times the rows, 1,024 partitions, and a backend's memory over a million statements."""
import statistics
from functools import partial

from harness import interleave, private_megabytes, throughput
from layouts import BY_COLUMN, HASHED, OURS, PARTITIONS, ROWS, TENANTS, check_rows, read_script
from support import Server

SIZES = {"1M rows, 113 partitions": ("_base", 1, PARTITIONS),
         "10M rows, 113 partitions": ("_tall", 10, PARTITIONS),
         "1M rows, 1,024 partitions": ("_wide", 1, 1024)}


def reading(report, db):
    rates = {}
    for size, (suffix, scale, partitions) in SIZES.items():
        rivals = {}
        for layout in OURS, HASHED, BY_COLUMN:
            table = layout.fill(db, suffix, ROWS * scale, TENANTS * scale, partitions=partitions)
            db("SELECT pg_prewarm(oid) FROM pg_class WHERE relkind IN ('r', 'i') AND relname ^@ %s",
               table)
            check_rows(db, table, layout.tenant, ROWS // TENANTS)
            for work, condition in ("tenant", layout.tenant), ("point", layout.point):
                rivals[f"{work}: {layout.name}"] = partial(
                    throughput, "bench", read_script(table, condition, TENANTS * scale))
        for name, samples in interleave(dict(sorted(rivals.items())), 5).items():
            rates.setdefault(name, {})[size] = samples
    report.table("Growth: queries a second, planned each time", rates)


def planning(report, db):
    def plan(table, condition):
        return statistics.median(
            db.value(f"EXPLAIN (SUMMARY, FORMAT JSON) SELECT * FROM {table} WHERE {condition}")
            [0]["Planning Time"] * 1000 for _ in range(500))

    queries = {"prefixroute, LIKE": (OURS.table, "key LIKE 'tenant100007:%'"),
               "HASH (key), key =": (HASHED.table, "key = 'tenant100007:order:7'")}
    times = interleave({(name, suffix): partial(plan, table + suffix, condition)
                        for name, (table, condition) in queries.items()
                        for suffix in ("_base", "_wide")})
    report.table("Planning time, microseconds", {
        name: {"113 partitions": times[name, "_base"], "1,024 partitions": times[name, "_wide"]}
        for name in queries})
    report.target("growth of planning time with partitions / core's",
                  *([wide / base for wide, base in zip(times[name, "_wide"], times[name, "_base"])]
                    for name in queries), at_most=1)


def memory(report):
    db = Server().connect("bench")
    pid = db.value("SELECT pg_backend_pid()")
    db(f"""SET plan_cache_mode = force_generic_plan;
           PREPARE q AS SELECT 1 FROM {OURS.table}_base WHERE key LIKE $1""")
    statements = [f"SELECT 1 FROM {OURS.table}_base WHERE " + condition for condition in (
        "key LIKE '{}:order:7%'", "key = '{}:order:7'", "key ^@ '{}:order:9'",
        "prefixroute.prefix(key) = '{}' LIMIT 1")] * 6 + ["EXECUTE q('{}:order:7%')"]
    used = {}
    for batch in range(1, 1_000_000 // len(statements) + 1):
        db(";".join(statements).replace("{}", f"tenant{100_000 + batch % TENANTS}"))
        if batch * len(statements) in (100_000, 500_000, 1_000_000):
            used[f"after {batch * len(statements):,}"] = private_megabytes(pid)
    report.table("A backend's private memory over a million statements, MB", {OURS.name: used})


def measure(report):
    db = Server().create_database("bench")
    db("CREATE EXTENSION pg_prewarm")
    reading(report, db)
    planning(report, db)
    memory(report)
