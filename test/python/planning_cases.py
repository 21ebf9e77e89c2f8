"""Queries that could be costly to plan, and a way to measure that."""
import re

SAME_PREFIX = "prefixroute.prefix({0}.key) = prefixroute.prefix({1}.key)"
CONDITIONS = {"prefix": SAME_PREFIX, "key": "{0}.key = {1}.key", "foreign key": "{0}.fk = {1}.key",
              "LIKE": "{0}.key LIKE {1}.note || ':%'"}
PARTNERS = {"star": lambda i: [0], "chain": lambda i: [i - 1], "clique": range}
TENANT = "current_setting('application_name')"
LISTED = "prefixroute.prefix(key) IN (SELECT unnest(string_to_array($1, ',')))"


def any_of(template, count, separator=" OR "):
    return separator.join(template.replace("#", str(i)) for i in range(count))


FILTERS = {
    "prefix = constant": "prefixroute.prefix(key) = 't1'",
    "prefix IN (100 constants)": "prefixroute.prefix(key) IN (" + any_of("'t#'", 100, ", ") + ")",
    "prefix = $1": "prefixroute.prefix(key) = $1",
    "prefix = setting": f"prefixroute.prefix(key) = {TENANT}",
    "prefix IN (2 values)": "prefixroute.prefix(key) IN ($1, $1 || '0')",
    "prefix IN (20 values)": "prefixroute.prefix(key) IN (" + any_of("$1 || '#'", 20, ", ") + ")",
    "prefix = ANY (array)": "prefixroute.prefix(key) = ANY (string_to_array($1, ','))",
    "LIKE $1": "key LIKE $1",
    "LIKE setting": f"key LIKE {TENANT} || ':%'",
    "LIKE subquery": "key LIKE (SELECT $1) || ':%'",
    "20 LIKEs": any_of("key LIKE $1 || '#:%'", 20),
    "prefix IN (subquery)": f"{LISTED} OR $1 = ''",
    "prefix OR a guard": f"{TENANT} = 'admin' OR prefixroute.prefix(key) = $1",
    "range": "key >= $1 || ':' AND key < $1 || ';'",
}


def create_table(db, name, partitions, rule="prefixroute.prefix", subpartitions=0):
    """About ten rows in each partition, with a foreign key column in the prefix."""
    db(f"""CREATE TABLE {name} (key text COLLATE "C" NOT NULL, fk text COLLATE "C", n int,
                                note text, CHECK ({rule}(fk) = {rule}(key)))
           PARTITION BY HASH (key {rule}_ops)""")
    for i in range(partitions):
        db(f"""CREATE TABLE {name}_{i} PARTITION OF {name}
               FOR VALUES WITH (MODULUS {partitions}, REMAINDER {i})
               {'PARTITION BY RANGE (n)' if subpartitions else ''}""")
        for n in range(subpartitions):
            db(f"CREATE TABLE {name}_{i}_{n} PARTITION OF {name}_{i} "
               f"FOR VALUES FROM ({n}) TO ({n + 1})")
    db(f"""INSERT INTO {name}
           SELECT 't' || i / 2 || ':' || i, 't' || i / 2 || ':0', i % {subpartitions or 1}, 't' || i
             FROM generate_series(1, {partitions * (subpartitions or 1) * 10}) i""")
    db(f"CREATE INDEX ON {name} (key)")
    db(f"ANALYZE {name}")


def scan(table, condition):
    return f"SELECT count(note) FROM {table} WHERE {FILTERS[condition]}"


def join(table, tables, condition, shape, where="true"):
    return f"SELECT count(a0.note) FROM {table} a0 " + " ".join(
        f"JOIN {table} a{i} ON " + " AND ".join(
            CONDITIONS[condition].format(f"a{i}", f"a{other}") for other in PARTNERS[shape](i))
        for i in range(1, tables)) + f" WHERE {where}"


def planning_cost(db, query, enabled):
    """The seconds and bytes that a generic plan takes to make.  The query itself never runs.

    The planner works in the memory of the EXECUTE's portal, which lasts while the plan runs.
    """
    db(f"""SET prefixroute.enable_planner = {enabled}; SET plan_cache_mode = force_generic_plan;
           SET jit = off; SET client_min_messages = log; SET log_planner_stats = on;
           PREPARE measured(text) AS
           SELECT CASE WHEN $1 IS NULL THEN ({query}) END, sum(total_bytes - free_bytes)::bigint
             FROM pg_backend_memory_contexts WHERE name = 'PortalContext'""")
    db.connection.notices.clear()
    [(_, memory)] = db("EXECUTE measured('t1')")
    seconds = float(re.search(r"([\d.]+) s elapsed", db.connection.notices[-1])[1])
    db("DEALLOCATE measured; RESET log_planner_stats; RESET client_min_messages")
    return seconds, memory
