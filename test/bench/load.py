"""COPY of a million rows from a file, with no index and with the layout's own."""
from functools import partial

from harness import interleave, seconds
from layouts import BY_COLUMN, HASHED, LAYOUTS, OURS
from support import Server


def measure(report):
    server = Server()
    db = server.create_database("bench")
    for layout in OURS, BY_COLUMN:
        db(f"COPY ({layout.rows()}) TO '{server.dir}/rows_{layout.has_column}'")

    def load(layout, table):
        db("CHECKPOINT")
        taken = seconds(db, f"COPY {table} FROM '{server.dir}/rows_{layout.has_column}'")
        db(f"TRUNCATE {table}")
        return taken

    bare, indexed = (interleave({
        layout.name: partial(load, layout, layout.create(db, suffix, indexed=suffix == "_indexed"))
        for layout in LAYOUTS}) for suffix in ("_bare", "_indexed"))
    report.table("COPY of 1 million rows, seconds", {
        name: {"no index": bare[name], "with its index": indexed[name]} for name in bare})
    report.chart("Load with the index", {name: [1 / s for s in times]
                                         for name, times in indexed.items()})
    report.target("load time, no index / HASH (key)",
                  bare[OURS.name], bare[HASHED.name], at_most=1.02)
    report.target("load time, primary key / HASH (key)",
                  indexed[OURS.name], indexed[HASHED.name], at_most=1.1)
    report.target("load time, primary key / tenant column",
                  indexed[OURS.name], indexed[BY_COLUMN.name], at_most=1)
