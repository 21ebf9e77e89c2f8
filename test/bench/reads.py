"""One tenant's rows and one row, with each way of sending a query; and size on disk."""
from functools import partial

from harness import interleave, throughput
from layouts import (BY_COLUMN, HASHED, LAYOUTS, OURS, ROWS, TENANT, TENANTS, check_rows,
                     read_script)
from support import Server

BY_FUNCTION = "by prefix(key) ="
MODES = {"planned each time": ("simple", ""), "prepared": ("prepared", ""),
         "forced generic plan": ("prepared", "-c plan_cache_mode=force_generic_plan")}


def measure(report):
    db = Server().create_database("bench")
    for layout in LAYOUTS:
        layout.fill(db)
    tenant = {layout.name: (layout.table, layout.tenant) for layout in LAYOUTS}
    tenant[BY_FUNCTION] = OURS.table, f"prefixroute.prefix(key) = {TENANT}"
    point = {layout.name: (layout.table, layout.point) for layout in LAYOUTS}

    results = {}
    for work, queries, rows in ("tenant", tenant, ROWS // TENANTS), ("point", point, 1):
        for query in queries.values():
            check_rows(db, *query, rows)
        for mode, options in MODES.items():
            results[work, mode] = interleave({
                name: partial(throughput, "bench", read_script(*query), *options)
                for name, query in queries.items()})
    for work, title in ("tenant", "One tenant's 100 rows"), ("point", "One row by its key"):
        report.table(f"{title}, queries a second", {
            name: {mode: results[work, mode][name] for mode in MODES}
            for name in results[work, "prepared"]})
        report.chart(f"{title}, planned each time", {
            layout.name: results[work, "planned each time"][layout.name] for layout in LAYOUTS})

    for mode in list(MODES)[:2]:
        rates, points = results["tenant", mode], results["point", mode]
        report.target(f"tenant by LIKE / HASH (key), {mode}",
                      rates[OURS.name], rates[HASHED.name], at_least=20)
        report.target(f"tenant by LIKE / tenant column, {mode}",
                      rates[OURS.name], rates[BY_COLUMN.name], at_least=0.95)
        report.target(f"tenant by prefix(key) / tenant column, {mode}",
                      rates[BY_FUNCTION], rates[BY_COLUMN.name], at_least=0.95)
        report.target(f"point read / HASH (key), {mode}",
                      points[OURS.name], points[HASHED.name], at_least=0.97)

    report.table("Size on disk, MB", {layout.name: {
        part: db.value(f"""SELECT sum({size}(oid))::float / 2 ^ 20 FROM pg_class
                            WHERE relkind = 'r' AND relname ~ '^{layout.table}(_\\d+)?$'""")
        for part, size in (("rows", "pg_table_size"), ("index", "pg_indexes_size"))}
        for layout in LAYOUTS})
