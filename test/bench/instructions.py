"""Instruction counts from callgrind, which do not depend on how busy the machine is."""
import re
import shutil

from layouts import BY_COLUMN, FIRST_TENANT, HASHED, OURS
from support import SCRIPTS, Server, run

CALLS, STATEMENTS, COPIED = 5000, 200, 50_000


def count(server, script, *options):
    """The instructions that a stand-alone backend spends on a script."""
    run(SCRIPTS / "server.sh", "run", server.name, "valgrind", "--tool=callgrind",
        "--callgrind-out-file=counts", *options, shutil.which("postgres"), "--single",
        "-D", "data", "-c", "exit_on_error=on", "-c", "jit=off", "bench", input=script)
    return int(re.search(r"^totals: (\d+)", (server.dir / "counts").read_text(), re.M)[1])


def each(server, preamble, statement, times, *options):
    """The cost of one more statement, with start-up and cold caches taken out."""
    few, many = (count(server, preamble + "\n" + (statement + "\n") * n, *options)
                 for n in (times, 2 * times))
    return (many - few) / times


def measure(report):
    server = Server("counted")
    server.control("init")
    server.configure(enable_partitionwise_join="on", enable_partitionwise_aggregate="on")
    server.control("start")
    db = server.create_database("bench")
    for layout in OURS, HASHED:
        layout.create(db, partitions=16, indexed=False)
        layout.create(db, "_bare", indexed=False)
        layout.fill(db, "_full")
    BY_COLUMN.fill(db, "_full")
    db(f"COPY ({OURS.rows(COPIED)}) TO '{server.dir}/rows'")
    partitioned = HASHED.create(db, "_other", partitions=16)
    db("""CREATE TABLE other (id int PRIMARY KEY, note text);
          INSERT INTO other SELECT generate_series(1, 1000); ANALYZE other""")
    db.close()
    server.control("stop")

    # 32-byte keys, routed by an INSERT; only the hash function and its callees are counted.
    keys = "INSERT INTO {} SELECT '{}' || n || ':' || repeat('k', {}) FROM generate_series(" \
           f"100000, {100000 + CALLS - 1}) n"
    hashing = {}
    for length in 6, 12, 24:
        for name, table, function in (("prefixroute", OURS.table, "prefixroute_handler"),
                                      ("hashtextextended", HASHED.table, "hashtextextended")):
            hashing.setdefault(f"{length}-byte prefix", {})[name] = each(
                server, "", keys.format(table, "t" * (length - 6), 31 - length), 1,
                f"--toggle-collect={function}") / CALLS
    report.table("Instructions to hash a 32-byte key", hashing)
    for name, counts in hashing.items():
        report.target(f"hash instructions, {name} / hashtextextended",
                      [counts["prefixroute"]], [counts["hashtextextended"]], at_most=1)

    # In timings, noise hides differences as small as these.
    read = f"SELECT * FROM {{}}_full WHERE key = 'tenant{FIRST_TENANT}:order:7'"
    copy = f"COPY {{}}_bare FROM '{server.dir}/rows'"
    level = {work: {layout.name: each(server, "", statement.format(layout.table), times) / rows
                    for layout in (OURS, HASHED)}
             for work, statement, times, rows in (("point read", read, STATEMENTS, 1),
                                                  ("COPY, no index", copy, 1, COPIED))}
    report.table("Instructions for one row", level)

    # Several tenants, as their rows lie on more or fewer pages.
    tenants = [f"tenant{FIRST_TENANT + 500 * i + 250}" for i in range(20)]
    conditions = {"LIKE": (OURS, "key LIKE '{}:%'"),
                  "prefix(key) =": (OURS, "prefixroute.prefix(key) = '{}'"),
                  BY_COLUMN.name: (BY_COLUMN, "tenant = '{}'")}
    sums = {name: each(server, "", "\n".join(
        f"SELECT sum(total) FROM {layout.table}_full WHERE {condition.format(tenant)}"
        for tenant in tenants), 5) / len(tenants)
        for name, (layout, condition) in conditions.items()}
    report.table("Instructions to plan and run a sum of one tenant's 100 rows", {"sum": sums})
    for name in "LIKE", "prefix(key) =":
        report.target(f"sum by {name}, instructions / tenant column",
                      [sums[name]], [sums[BY_COLUMN.name]], at_most=1)

    statements = {"point read": "SELECT * FROM other WHERE id = 7", "prepared": "EXECUTE q(7)",
                  "join": "SELECT * FROM other a JOIN other b USING (id) WHERE id < 3",
                  "core's partitions": f"SELECT * FROM {partitioned} WHERE key = 'a'"}
    prepare = "PREPARE q AS SELECT * FROM other WHERE id = $1"
    states = {"not loaded": prepare, "loaded": f"LOAD 'prefixroute'\n{prepare}"}
    others = {work: {state: each(server, preamble, statement, STATEMENTS)
                     for state, preamble in states.items()}
              for work, statement in statements.items()}
    report.table("Instructions for a query on another table", others)
    for work, counts in others.items():
        report.target(f"other tables, {work}, instructions loaded / not",
                      [counts["loaded"]], [counts["not loaded"]], at_most=1.01)
