"""Moves between a coordinator and three shards: how long writers wait, and how fast rows go.

SHARD_ROWS in the environment lists the table's sizes.
"""
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from harness import interleave, seconds
from layouts import FIRST_TENANT, KEY, PLAIN
from moves_live import FAILED, IDLE_SECONDS, RATE, READ, TIME, WAIT, Clients, every_processor
from support import Server

SIZES = [int(word) for word in os.environ.get("SHARD_ROWS", "200000 2000000").split()]
SHARDS = ["shard1", "shard2", "shard3"]
PARTITIONS = 6
COPY_ROUNDS = 3
POLL_SECONDS = 0.02

# Each writer has keys of its own: postgres_fdw fails the second of two that meet in one row.
WRITE = f"""
    \\set i :i + 1000000 * (1 + :client_id)
    BEGIN;
    {READ}
    INSERT INTO live VALUES ({KEY}, 1) ON CONFLICT (key) DO UPDATE SET total = live.total + 1;
    INSERT INTO child SELECT k, k FROM concat({KEY}) k ON CONFLICT DO NOTHING;
    COMMIT;
"""
FAMILY = f"""
    CREATE TABLE live (LIKE source INCLUDING ALL) PARTITION BY HASH (key own_ops);
    CREATE TABLE child (key text COLLATE "C" PRIMARY KEY, up text COLLATE "C")
        PARTITION BY HASH (key own_ops);
    SELECT prefixroute.create_partitions('live', {PARTITIONS});
    SELECT prefixroute.create_partitions('child', colocate_with => 'live');
    INSERT INTO live TABLE source;
    INSERT INTO child SELECT key, key FROM source WHERE key LIKE '%0';
    DROP TABLE source;
    SELECT prefixroute.add_foreign_key('child', 'up', 'live');
    ANALYZE live, child
"""


def start_shards():
    for name in SHARDS:
        server = Server(name)
        server.control("init")
        server.configure(shared_buffers="512MB", max_wal_size="16GB", checkpoint_timeout="1d",
                         autovacuum="off", jit="off", max_parallel_maintenance_workers=0)
        server.control("start")


def create_family(rows):
    db = Server().create_database("bench")
    db("""CREATE EXTENSION postgres_fdw; CREATE EXTENSION dblink;
          SELECT prefixroute.create_rule('own')""")
    for name in SHARDS:
        Server(name).create_database("bench").close()
        db(f"""CREATE SERVER {name} FOREIGN DATA WRAPPER postgres_fdw
                   OPTIONS (host %s, dbname 'bench', fetch_size '5000');
               CREATE USER MAPPING FOR CURRENT_USER SERVER {name} OPTIONS (user 'postgres')""",
           str(Server(name).dir))
    replace(PLAIN, table="source").fill(db, count=rows, tenants=rows // 100)
    db(FAMILY)
    return db


def under_writers(rows, work):
    writers = Clients("writers", 4, WRITE, {"tenants": rows // 100, "hot_rows": 100})
    time.sleep(1)
    start = time.time()
    try:
        work()
    finally:
        end = time.time()
        time.sleep(0.2)
        writes = writers.stop(start, end)
    return {WAIT: max(wait for wait, _ in writes), FAILED: sum(failed for _, failed in writes),
            RATE: round(len(writes) / (end - start)), TIME: end - start}


def place_of(db, table):
    """The server and the name of the first tenant's partition."""
    return db("""SELECT p->>'server', p->>'name'
                   FROM prefixroute.locate(%s, %s) l,
                        jsonb_array_elements(prefixroute.routing_map(%s)->'partitions') p
                  WHERE (p->'remainder')::integer = l.remainder""",
              table, f"tenant{FIRST_TENANT}:", table)[0]


def next_shard(server):
    return SHARDS[(SHARDS.index(server) + 1) % len(SHARDS)]


def move_on(db):
    db("CALL prefixroute.move_partition(prefixroute.partition_of('live', %s), %s)",
       f"tenant{FIRST_TENANT}:", next_shard(place_of(db, "live")[0]))


def timed_move(db):
    """Seconds for the whole call, and for the phase that loads, indexes and analyzes the copy."""
    watcher = Server().connect("bench")
    watcher("PREPARE copying AS SELECT 1 FROM prefixroute.moves WHERE phase = 'copy'")
    seen = []
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(seconds, move_on, db)
        while not whole.done():
            if watcher("EXECUTE copying"):
                seen.append(time.perf_counter())
            time.sleep(POLL_SECONDS)
    watcher.close()
    return whole.result(), seen[-1] - seen[0] + POLL_SECONDS


def piped_copy(db):
    """Seconds for what move_on() would copy, into tables that have the same indexes."""
    taken = 0
    for table in "live", "child":
        source, leaf = place_of(db, table)
        target = Server(next_shard(source))
        session = target.connect("bench")
        session(f"CREATE TABLE piped (LIKE {table} INCLUDING INDEXES)")
        taken += seconds(partial(
            subprocess.run, f"psql -X -h {Server(source).dir} -c 'COPY {leaf} TO STDOUT' bench | "
                            f"psql -Xq -h {target.dir} -c 'COPY piped FROM STDIN' bench",
            shell=True, check=True))
        session("DROP TABLE piped")
        session.close()
    return taken


def measure_size(report, rows):
    db = create_family(rows)
    load, idle = partial(under_writers, rows), partial(time.sleep, IDLE_SECONDS)
    waits = {"no move, one server": load(idle),
             "shard_table": load(lambda: db("CALL prefixroute.shard_table('live', %s)", SHARDS)),
             "no move, three shards": load(idle),
             "move_partition": load(lambda: move_on(db))}
    moves, piped = interleave({"ours": partial(timed_move, db), "piped": partial(piped_copy, db)},
                              COPY_ROUNDS).values()
    whole, copying = map(list, zip(*moves))
    db.close()

    report.table(f"Moves between servers of {rows:,} rows under 4 writers", waits)
    report.table(f"Copying one of {PARTITIONS} partitions of {rows:,} rows",
                 {"piped COPY": {TIME: piped}, "move_partition, its copy": {TIME: copying},
                  "move_partition, the whole call": {TIME: whole}})
    for move, rest in [("shard_table", "no move, one server"),
                       ("move_partition", "no move, three shards")]:
        report.target(f"{move}, {rows:,} rows: wait beyond no move's / 200 ms",
                      [waits[move][WAIT] - waits[rest][WAIT]], [200], at_most=1)
    report.target(f"move_partition, {rows:,} rows: copy / piped COPY", copying, piped, at_most=2)


def measure(report):
    with every_processor():
        start_shards()
        for rows in SIZES:
            measure_size(report, rows)
    for name in SHARDS:
        Server(name).control("stop", "immediate")
