"""resize, set_span and rebalance: time, memory, stalls, and how even the result is."""
import threading
import time
from dataclasses import replace
from functools import partial

from harness import interleave, peak_megabytes, seconds
from layouts import OURS, PARTITIONS, ROWS, TENANTS
from support import Server

OWN = replace(OURS, partition_by="key own_ops")
RESIZE = "SELECT prefixroute.resize('routed', 32)"
STALLING = {"set_span, 100,000 rows": "set_span('own', 'hot100000', 3)",
            "split_partition": "split_partition('routed_3')",
            "resize to 32": "resize('routed', 32)",
            "convert_table, reattaching": "convert_table('routed', 'key', 'twin', 32)",
            "convert_table, copying": "convert_table('routed', 'key', 'prefix', 16)"}


def fresh_table(scale=1, partitions=16):
    db = Server().create_database("bench")
    db("SELECT prefixroute.create_rule('own')")
    OWN.fill(db, count=ROWS * scale, tenants=TENANTS * scale, partitions=partitions)
    return db


def rolled_back(db, statement):
    db("CHECKPOINT")
    db("BEGIN")
    taken = seconds(db, statement)
    db("ROLLBACK")
    return taken


def resizing(report):
    db = fresh_table()
    target = OWN.create(db, "_target", 32)

    def insert():
        db(f"TRUNCATE {target}")
        return rolled_back(db, f"INSERT INTO {target} TABLE routed")

    times = interleave({"resize": partial(rolled_back, db, RESIZE), "INSERT ... SELECT": insert}, 5)
    report.table("1 million rows from 16 to 32 partitions",
                 {name: {"seconds": samples} for name, samples in times.items()})
    report.target("resize, time / INSERT ... SELECT", *times.values(), at_most=1.3)


def stalls(db, call):
    """The longest that a reader and a writer wait, each sending a statement every 5 ms."""
    longest = {"reader": 0, "writer": 0}
    finished = threading.Event()

    def client(role, statement):
        session = Server().connect("bench")
        while not finished.wait(0.005):
            longest[role] = max(longest[role], seconds(session, statement))
        session.close()

    clients = [threading.Thread(target=client, args=pair) for pair in (
        ("reader", "SELECT * FROM routed WHERE key = 'tenant100001:order:1'"),
        ("writer", "UPDATE routed SET total = 1 WHERE key = 'tenant100001:order:1'"))]
    for thread in clients:
        thread.start()
    time.sleep(0.2)
    taken = seconds(db, f"SELECT prefixroute.{call}")
    finished.set()
    for thread in clients:
        thread.join()
    return {"call, ms": taken * 1000,
            **{f"{role} waits, ms": s * 1000 for role, s in longest.items()}}


def growing(report):
    memory, spans, waits = {}, {}, {}
    for scale in 1, 10:
        db = fresh_table(scale)
        size = f"{scale}M rows"
        mover = Server().connect("bench")
        mover("SET maintenance_work_mem = '4MB'")
        memory[size] = {"MB": peak_megabytes(mover, partial(rolled_back, mover, RESIZE))}
        for rows in 1000, 10_000, 100_000:
            db(f"INSERT INTO routed SELECT 'hot{rows}:' || generate_series(1, {rows})")
        db("VACUUM ANALYZE routed")
        spans[size] = interleave({f"prefix of {rows:,} rows": lambda rows=rows: 1000 * rolled_back(
            db, f"SELECT prefixroute.set_span('own', 'hot{rows}', 3)")
            for rows in (1000, 10_000, 100_000)}, 3)
        for name, call in STALLING.items():
            if "twin" in call:
                db("SELECT prefixroute.set_span('own', 'hot100000', 0);"
                   "SELECT prefixroute.create_rule('twin')")
            waits[f"{name}; {size}"] = stalls(db, call)
    report.table("Memory of resize, maintenance_work_mem = 4MB", memory)
    report.table("set_span, ms", spans)
    report.table("Stalls", waits)


def rebalancing(report):
    db = Server().create_database("bench")
    db("SELECT prefixroute.create_rule('own')")
    OWN.create(db, partitions=PARTITIONS)
    db(f"""INSERT INTO routed SELECT format('tenant%s:%s', t, i)
             FROM generate_series(1, {TENANTS}) t, generate_series(1, 102000 / t) i""")
    db("ANALYZE routed")

    def state(taken=""):
        return {"fullest over mean": float(db.value(
                    "SELECT fullest_over_mean FROM prefixroute.balance('routed')")),
                "pins": db.value("SELECT count(slot) FROM prefixroute.overrides"),
                "spans": db.value("SELECT count(span) FROM prefixroute.overrides"),
                "seconds": taken}

    rows = {"before": state()}
    for name, option in ("rebalance", "false"), ("with allow_span", "true"):
        db("BEGIN")
        rows[name] = state(seconds(db, f"SELECT prefixroute.rebalance('routed', false, {option})"))
        db("ROLLBACK")
    report.table("rebalance: 1 million rows, 10,000 Zipf-sized tenants, 113 partitions", rows)


def overriding(report):
    db = Server().create_database("bench")
    rules = {"none": 0, "one": 1, "thousand": 1000}
    for rule, count in rules.items():
        db(f"SELECT prefixroute.create_rule('{rule}')")
        db(f"SELECT prefixroute.pin('{rule}', 'tenant' || 100000 + n, n) "
           f"FROM generate_series(1, {count}) n")
    db(f"CREATE TABLE keys AS SELECT key FROM ({OURS.rows()}) r (key)")
    db("VACUUM keys")
    times = interleave({f"overrides: {count:,}": lambda rule=rule: 1000 * seconds(
        db, f'SELECT max("{rule}_hash"(key, 0)) FROM keys') for rule, count in rules.items()})
    report.table("Scanning and routing 1 million keys",
                 {name: {"ms": samples} for name, samples in times.items()})


def measure(report):
    resizing(report)
    growing(report)
    rebalancing(report)
    overriding(report)
