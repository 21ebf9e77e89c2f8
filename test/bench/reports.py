"""The balance reports at 10 million rows and 1 million prefixes."""
import threading
from functools import partial

from harness import interleave, peak_megabytes, seconds
from layouts import OURS, ROWS
from support import Server

CALLS = {name: f"SELECT count(*) FROM prefixroute.{name}({arguments})" for name, arguments in {
    "distribution": "'routed'", "top_prefixes": "'routed'", "balance": "'routed'",
    "simulate": "'SELECT key FROM routed', 'prefix', 64", "advise": "'routed'",
    "verify": "'routed'"}.items()}
GROUP_BY = "SELECT count(*), max(n) FROM (SELECT count(*) AS n FROM routed GROUP BY {}) g"


def measure(report):
    server = Server()
    db = server.create_database("bench")
    OURS.fill(db, count=10 * ROWS, tenants=ROWS)

    rows = {}
    for name, call in CALLS.items():
        fresh = server.connect("bench")
        fresh("SET work_mem = '32MB'; SELECT count(*) FROM routed")
        taken = []
        peak = peak_megabytes(fresh, lambda: taken.append(seconds(fresh, call)))
        threading.Timer(0.5, fresh.connection.cancel).start()
        cancelled = seconds(lambda: taken.append(fresh.sqlstate(call))) - 0.5
        assert taken[1] == "57014"
        rows[name] = {"seconds": taken[0], "memory, MB": peak, "ms to cancel": cancelled * 1000}
        fresh.close()
    report.table("Reports on 10 million rows and 1 million prefixes, work_mem = 32MB", rows)

    db("SET work_mem = '32MB'")
    plain = GROUP_BY.format("prefixroute.prefix(key)")
    times = interleave({
        "distribution": partial(seconds, db, CALLS["distribution"]),
        "GROUP BY": partial(seconds, db, "SET enable_partitionwise_aggregate = off;" + plain),
        "GROUP BY, per partition": partial(seconds, db,
                                           "SET enable_partitionwise_aggregate = on;" + plain)}, 3)
    report.table("distribution beside a GROUP BY on the prefix",
                 {name: {"seconds": samples} for name, samples in times.items()})
    report.target("distribution, time / GROUP BY", times["distribution"], times["GROUP BY"],
                  at_most=1.5)
