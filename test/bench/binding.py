"""Prepared statements and row security, by pgbench and by the backends' CPU time."""
import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

from harness import ROUNDS, SANDBOX, interleave, private_megabytes
from layouts import BY_COLUMN, FIRST_TENANT, KEY, OURS, PARTITIONS, PLAIN, TENANT, TENANTS
from support import Server

COUNTS = 16, PARTITIONS, 1024
CLIENTS = 1, 4
VISITS, WINDOW = 4, 0.8
DRAW = f"\\set t {FIRST_TENANT} + random(0, {TENANTS - 1})\n\\set i random(0, 99)\n"
WITH_CHECK = "update by key, with a foreign key in the prefix"
SET_TENANT = f"SELECT set_config('app.tenant', {TENANT}, false);\n"
CHARTED = {"point read": "One row by its key, prepared",
           "update by key": "Update by key, prepared",
           "tenant by LIKE $1": "One tenant's 100 rows, prepared",
           "row security, three tables": "A join of three tables under row security"}


def schema_of(layout, partitions):
    return f"{layout.table}_{partitions}"


def create_shop(db, layout, partitions):
    """Each tenant has 100 customers, of whom 10 have its 100 orders, and 100 lines."""
    schema = schema_of(layout, partitions)
    db(f"CREATE SCHEMA {schema}; SET search_path = {schema}")
    owner = "tenant, " * layout.has_column
    tenant = f"'tenant' || {FIRST_TENANT} + n * 7919 % {TENANTS}"
    following = f"'tenant' || {FIRST_TENANT} + (n * 7919 + 3571) % {TENANTS}"
    order = f"t || ':order:' || n / {TENANTS}"
    tables = {
        "customers": (100, "name text, visits int", f"t || ':customer:' || n / {TENANTS}, 'Al', 0"),
        "orders": (100, 'parent text COLLATE "C", total int, next_tenant text, next_pattern text',
                   f"{order}, t || ':customer:' || n / {TENANTS} % 10, n % 1000, "
                   f"{following}, {following} || ':%'"),
        "lines": (100, 'parent text COLLATE "C", amount int', f"{order} || ':1', {order}, 1")}
    column = 'tenant text COLLATE "C", ' * layout.has_column
    owned = "tenant" if layout.has_column else layout.prefix.format("")
    for table, (_, columns, _) in tables.items():
        db(f'CREATE TABLE {table} ({column}key text COLLATE "C", {columns}) '
           + (layout.partition_by and f"PARTITION BY HASH ({layout.partition_by})"))
        db(layout.index.format(table))
        db(f"""ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;
               CREATE POLICY own ON {table} USING ({owned} = current_setting('app.tenant'))""")
    db(f'CREATE TABLE notes ({column}parent text COLLATE "C")')

    # Core validates a later foreign key by one join to all partitions for each partition.
    parents = {"orders": "customers", "lines": "orders"}
    for child, parent in *parents.items(), ("notes", "orders"):
        db(f"ALTER TABLE {child} ADD FOREIGN KEY ({owner}parent) REFERENCES {parent}")
    for table, (rows, _, values) in reversed(tables.items()):
        for remainder in range(partitions):
            db(f"CREATE TABLE {table}_{remainder} PARTITION OF {table} "
               f"FOR VALUES WITH (MODULUS {partitions}, REMAINDER {remainder})")
        db(f"""SET LOCAL session_replication_role = replica;
               INSERT INTO {table} SELECT {'t, ' * layout.has_column}{values}
                 FROM generate_series(0::bigint, {rows * TENANTS - 1}) n, concat({tenant}) t""")
    for child, parent in parents.items():
        db(f"CREATE INDEX ON {child} ({owner}parent)")
        if layout is OURS:
            db("SELECT prefixroute.add_foreign_key(%s, 'parent', %s)", child, parent)
    db(f"GRANT USAGE ON SCHEMA {schema} TO web; GRANT SELECT ON customers, orders, lines TO web")
    db("VACUUM (FREEZE, ANALYZE) customers, orders, lines")


def scripts(layout):
    """{work: (pgbench script, settings)}, with each layout's best way to do it."""
    owner = f"{TENANT}, " * layout.has_column
    customer = layout.point.replace("order", "customer")
    same = "AND {}.tenant = {}.tenant" if layout.has_column else ""

    # pgbench cannot make a string, so each tenant's rows name the tenant to read next.
    read = "SELECT key, total, next_{0} AS {0} FROM orders WHERE {1} \\aset"
    best = (read.format("tenant", "tenant = :tenant"), "") if layout.has_column else (
        read.format("tenant", "key >= :tenant || ':' AND key < :tenant || ';'"),
        "-c plan_cache_mode=force_generic_plan")
    works = {
        "point read": (f"{DRAW}SELECT key, total FROM orders WHERE {layout.point}", ""),
        "update by key": (f"{DRAW}UPDATE customers SET visits = visits + 1 WHERE {customer}", ""),
        WITH_CHECK: (f"{DRAW}UPDATE orders SET total = total + 1 WHERE {layout.point}", ""),
        "insert with a foreign key": (f"{DRAW}INSERT INTO notes VALUES ({owner}{KEY})", ""),
        "tenant by LIKE $1": best, "tenant by prefix(key) = $1": best}
    if layout is OURS:
        works["tenant by LIKE $1"] = read.format("pattern", "key LIKE :pattern"), ""
        works["tenant by prefix(key) = $1"] = (
            read.format("tenant", "prefixroute.prefix(key) = :tenant"), "")
    if layout is not PLAIN:
        works["row security, 20 rows"] = (
            f"{DRAW}{SET_TENANT}SELECT key, total FROM orders ORDER BY key LIMIT 20", "-c role=web")
        works["row security, three tables"] = (
            f"""{DRAW}{SET_TENANT}SELECT c.name, o.total, l.amount FROM customers c
                  JOIN orders o ON o.parent = c.key {same.format('o', 'c')}
                  JOIN lines l ON l.parent = o.key {same.format('l', 'o')}
                 WHERE c.key LIKE '%' || ':' || '7'""", "-c role=web")
    return works


def is_measured(shop, work):
    """Over 1,024 partitions, a tenant column under row security takes seconds to plan a join."""
    return work in scripts(shop[0]) and not (
        work.startswith("row security") and shop == (BY_COLUMN, COUNTS[-1]))


def cpu_seconds(db):
    pids = db.column("SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench'")
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def drive(server, db, shop, work, clients):
    """Returns transactions a second and the backends' microseconds for each, once warm."""
    layout, partitions = shop
    script, settings = scripts(layout)[work]
    (SANDBOX / "script.sql").write_text(script + "\n")
    pgbench = subprocess.Popen(
        ["pgbench", "--no-vacuum", "--time=600", f"--client={clients}", "--random-seed=1", "--log",
         f"--log-prefix={SANDBOX}/latency", f"--file={SANDBOX}/script.sql", f"--host={server.dir}",
         f"--protocol={'simple' if 'role=' in settings else 'prepared'}",
         f"--define=tenant=tenant{FIRST_TENANT}", f"--define=pattern=tenant{FIRST_TENANT}:%",
         "bench"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
        env={**os.environ, "PGOPTIONS": f"-c search_path={schema_of(*shop)} {settings}"})
    log = SANDBOX / f"latency.{pgbench.pid}"

    # A session is warm once it has met nearly every partition.  Some meet all in each statement.
    meets_all = layout.has_column and "role=" in settings
    warm_up = clients * (1 if meets_all else max(VISITS * partitions, 200))
    while pgbench.poll() is None and not (log.exists() and log.read_text().count("\n") >= warm_up):
        time.sleep(0.1)
    cpu_before, start = cpu_seconds(db), time.time()
    time.sleep(WINDOW)
    cpu_after, end = cpu_seconds(db), time.time()
    pgbench.send_signal(signal.SIGALRM)  # as when its time is up
    _, errors = pgbench.communicate()
    assert pgbench.returncode == 0, errors

    ends = [int(second) + int(micro) / 1e6
            for *_, second, micro in map(str.split, log.read_text().splitlines())]
    log.unlink()
    done = sum(start < finish <= end for finish in ends)
    return done / (end - start), (cpu_after - cpu_before) * 1e6 / done


def judge(report, work, measure, speeds):
    """Speeds are {(layout, partitions): samples}, where more is better."""
    def target(ours, theirs, label, at_least):
        report.target(f"{work}, {label}, {measure}", speeds[OURS.name, ours], speeds[theirs],
                      at_least=at_least)

    if work.startswith("row security"):
        target(PARTITIONS, (BY_COLUMN.name, PARTITIONS), f"{PARTITIONS} / tenant column", 5)
    for count in [] if work.startswith("row security") else COUNTS:
        target(count, (PLAIN.name, 0), f"{count} / unpartitioned", 0.9)
        if not work.startswith("tenant"):
            target(count, (BY_COLUMN.name, count), f"{count} / tenant column", 1.8)
    target(COUNTS[-1], (OURS.name, COUNTS[0]), f"{COUNTS[-1]} / {COUNTS[0]}", 0.9)


def memory(report, server):
    """100 prepared statements, each run for many tenants."""
    used = {}
    for binding, runs in ("off", [100_000]), ("on", [100_000, 500_000, 1_000_000]):
        db = server.connect("bench")
        db(f"SET search_path = {schema_of(OURS, COUNTS[-1])}; "
           f"SET prefixroute.enable_binding = {binding}")
        for n in range(100):
            db(f"PREPARE q{n} AS SELECT total + {n} FROM orders WHERE key "
               + ("= $1 || ':order:7'" if n % 2 else "LIKE $1 || ':order:7%'"))
        for done in range(100, runs[-1] + 1, 100):
            db(";".join(f"EXECUTE q{n}('tenant{FIRST_TENANT + (done + n * 101) % TENANTS}')"
                        for n in range(100)))
            if done in runs:
                used.setdefault(f"binding {binding}", {})[f"after {done:,} runs"] = (
                    private_megabytes(db.value("SELECT pg_backend_pid()")))
        db.close()
    report.table("A backend's private memory, MB, with 100 statements over 1,024 partitions", used)
    on = list(used["binding on"].values())
    report.target("memory, binding on / off", on[:1], used["binding off"].values(), at_most=1.5)
    report.target("memory after a million runs / after 100,000", on[-1:], on[:1], at_most=1.05)


def measure(report):
    # Several clients get every processor, and the tenant column the locks that it needs.
    affinity = os.sched_getaffinity(0)
    server = Server("binding")
    server.control("init")
    server.configure(shared_buffers="5GB", max_wal_size="16GB", checkpoint_timeout="1d", jit="off",
                     autovacuum="off", max_parallel_workers_per_gather=0,
                     max_locks_per_transaction=1024, client_min_messages="warning")
    server.control("start")
    db = server.create_database("bench")
    db("CREATE ROLE web")
    shops = [(layout, count) for layout in (OURS, BY_COLUMN) for count in COUNTS] + [(PLAIN, 0)]
    for shop in shops:
        create_shop(db, *shop)
    postmaster = int((server.dir / "data/postmaster.pid").read_text().split()[0])

    for clients in CLIENTS:
        for pid in 0, postmaster:
            os.sched_setaffinity(pid, affinity if clients == 1 else range(os.cpu_count()))
        rates, times = {}, {}
        for work in scripts(OURS):
            samples = interleave(
                {(layout.name, count): partial(drive, server, db, (layout, count), work, clients)
                 for layout, count in shops if is_measured((layout, count), work)},
                min(ROUNDS, 5 if clients == 1 else 3))
            rate, cpu = ({name: [sample[i] for sample in values]
                          for name, values in samples.items()} for i in (0, 1))
            for table, values in (rates, rate), (times, cpu):
                table[work] = {f"{name} {count or ''}": v for (name, count), v in values.items()}
            judge(report, work, f"{clients} clients", rate)
            if clients == 1:
                judge(report, work, "by CPU",
                      {name: [1 / value for value in values] for name, values in cpu.items()})
            if clients == 1 and work in CHARTED:
                report.chart(CHARTED[work], {name: values for (name, count), values in rate.items()
                                             if count in (0, PARTITIONS)})
        report.table(f"Transactions a second, by partitions, {clients} clients", rates)
        report.table(f"Backend CPU for one, microseconds, {clients} clients", times)
    os.sched_setaffinity(0, affinity)
    memory(report, server)
    server.control("stop")
