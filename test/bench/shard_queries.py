"""Statements through a coordinator with three shards: upserts, and one tenant's queries."""
from functools import partial

from harness import interleave, seconds, throughput
from layouts import FIRST_TENANT, KEY, OURS, TENANTS
from support import Server

SHARDS = ["query_shard_1", "query_shard_2", "query_shard_3"]
ROWS, BULK_ROWS = 100_000, 20_000
TENANT_SIZES = [100, 10_000, 200_000]
UPDATE = " ON CONFLICT (key) DO UPDATE SET total = t.total + excluded.total"
INSERT, UPSERT_NEW, UPSERT_OLD = "INSERT", "upsert of a new key", "upsert of a stored key"
QUERIES = {"count": "SELECT count(*) FROM routed WHERE key LIKE {}",
           "newest 10": "SELECT * FROM routed WHERE key LIKE {} ORDER BY total DESC LIMIT 10"}


def create_table(db, shards):
    db("CREATE EXTENSION postgres_fdw; CREATE EXTENSION dblink")
    for shard in shards:
        shard.control("init")
        shard.configure(autovacuum="off", jit="off", max_parallel_workers_per_gather=0)
        shard.control("start")
        shard.create_database("bench").close()
        db(f"""CREATE SERVER {shard.name} FOREIGN DATA WRAPPER postgres_fdw
                   OPTIONS (host %s, dbname 'bench', batch_size '500', fetch_size '5000');
               CREATE USER MAPPING FOR CURRENT_USER SERVER {shard.name}
                   OPTIONS (user 'postgres')""", str(shard.dir))
    OURS.create(db, partitions=0, indexed=False)
    db("SELECT prefixroute.create_partitions('routed', 12, servers => %s)", SHARDS)


def upserts(report, db):
    def reset():
        db("SELECT prefixroute.for_each_shard('routed', %s)",
           "DELETE FROM routed WHERE note IS NULL")
        db("SELECT prefixroute.maintain_shards('routed', 'VACUUM routed')")

    def single(protocol, numbers, ending):
        speed = throughput("bench", f"""
            \\set t {FIRST_TENANT} + random(0, {TENANTS - 1})
            \\set i random({numbers})
            INSERT INTO routed AS t VALUES ({KEY}, 1000){ending};""", protocol)
        reset()
        return speed

    def bulk(suffix, ending):
        took = seconds(db, f"""INSERT INTO routed AS t SELECT key || '{suffix}', 1000
                               FROM ({OURS.rows(BULK_ROWS)}) rows (key){ending}""")
        reset()
        return BULK_ROWS / took

    db(f"INSERT INTO routed {OURS.rows(ROWS)}")
    new, old = "1000, 1000000000000", f"0, {ROWS // TENANTS - 1}"
    speeds = {f"one row, {protocol}": interleave({
        INSERT: partial(single, protocol, new, ""),
        UPSERT_NEW: partial(single, protocol, new, UPDATE),
        UPSERT_OLD: partial(single, protocol, old, UPDATE)}) for protocol in ("simple", "prepared")}
    speeds[f"{BULK_ROWS:,} rows"] = interleave({
        INSERT: partial(bulk, "x", ""), UPSERT_NEW: partial(bulk, "x", UPDATE),
        UPSERT_OLD: partial(bulk, "", UPDATE)})
    report.table("Rows written a second through a coordinator", speeds)
    for label, of in speeds.items():
        for work in UPSERT_NEW, UPSERT_OLD:
            report.target(f"{work} / INSERT on shards, {label}", of[work], of[INSERT], at_least=0.8)


def rows_from_shards(db, query):
    """Counted on the shards, because the coordinator may fetch rows that it never uses."""
    on_shards = "SELECT sum(result::bigint) FROM prefixroute.for_each_shard('routed', %s)"
    fetched = "SELECT coalesce(sum(rows), 0) FROM pg_stat_statements WHERE query ^@ 'FETCH'"
    before = db.value(on_shards, fetched)
    db(query)
    return int(db.value(on_shards, fetched) - before)


def tenant_queries(report, db, shards):
    for shard in shards:
        shard.configure(shared_preload_libraries="pg_stat_statements")
        shard.control("stop")
        shard.control("start")
    db("SELECT prefixroute.for_each_shard('routed', 'CREATE EXTENSION pg_stat_statements')")
    for size in TENANT_SIZES:
        db(f"INSERT INTO routed SELECT 'of{size}:' || i, i, '' FROM generate_series(1, {size}) i")
    db("SELECT prefixroute.maintain_shards('routed', 'VACUUM ANALYZE routed'); ANALYZE routed")
    db("SET plan_cache_mode = force_generic_plan")
    rows = {}
    for name, query in QUERIES.items():
        db(f"DEALLOCATE ALL; PREPARE q AS {query.format('$1')}")
        for label, form, planner in ((name, query, "on"),
                                     (f"{name}, generic plan", "EXECUTE q({})", "on"),
                                     (f"{name}, postgres_fdw alone", query, "off")):
            db(f"SET prefixroute.enable_planner = {planner}")
            counts = [rows_from_shards(db, form.format(f"'of{size}:%'")) for size in TENANT_SIZES]
            rows[label] = {f"tenant of {size:,}": n for size, n in zip(TENANT_SIZES, counts)}
            if planner == "on":
                report.target(f"rows from shards, largest tenant / smallest, {label}",
                              counts[-1:], counts[:1], at_most=1)
    report.table("Rows that shards send for one tenant's query", rows)


def measure(report):
    db = Server().create_database("bench")
    shards = [Server(name) for name in SHARDS]
    create_table(db, shards)
    upserts(report, db)
    tenant_queries(report, db, shards)
    db.close()
    for shard in shards:
        shard.control("stop")
