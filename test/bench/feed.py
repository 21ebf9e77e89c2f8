"""Writes with a feed, with none and with PL/pgSQL audit triggers; reading; memory."""
from functools import partial

from harness import interleave, peak_megabytes, seconds, throughput
from layouts import FIRST_TENANT, KEY, LIKE, OURS, ROWS, TENANTS
from support import Server

BATCH, PARTITIONS = 100_000, 16
NONE, AUDIT, INDEXED, FEED = "no feed", "audit trigger", "audit trigger, 3 indexes", "feed"
SUFFIXES = {NONE: "_alone", AUDIT: "_audited", INDEXED: "_indexed", FEED: "_fed"}

# The usual audit table has one index.  The other has the two more that a feed has, to be
# read with no gaps and searched by tenant.
AUDIT_TABLES = """
    CREATE TABLE log_audited (id bigserial PRIMARY KEY, changed_at timestamptz NOT NULL,
                              event_type text NOT NULL, key jsonb NOT NULL,
                              pre_image jsonb, post_image jsonb);
    CREATE TABLE log_indexed (LIKE log_audited INCLUDING ALL,
                              xid xid8 NOT NULL DEFAULT pg_current_xact_id());
    CREATE INDEX ON log_indexed (xid, id);
    CREATE INDEX ON log_indexed ((split_part(key->>'key', ':', 1)) COLLATE "C", changed_at)"""
AUDIT_FUNCTION = """
    CREATE FUNCTION {log}() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO {log} (changed_at, event_type, key, pre_image, post_image)
        VALUES (clock_timestamp(), CASE TG_OP WHEN 'DELETE' THEN 'delete' ELSE 'upsert' END,
                jsonb_build_object('key', coalesce(NEW.key, OLD.key)),
                to_jsonb(OLD), to_jsonb(NEW));
        RETURN NULL;
    END $$"""
PICK = f"\\set t {FIRST_TENANT} + random(0, {TENANTS - 1})\n\\set i random(0, 9)\n"


def start_afresh(db, name):
    """An empty source, with nothing in its log."""
    table = OURS.table + SUFFIXES[name]
    db(f"DROP TABLE IF EXISTS {table}")
    OURS.create(db, SUFFIXES[name], PARTITIONS)
    if name in (AUDIT, INDEXED):
        log = "log" + SUFFIXES[name]
        db(f"TRUNCATE {log}; CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON {table}"
           f" FOR EACH ROW EXECUTE FUNCTION {log}()")
    elif name == FEED:
        db("DROP TABLE IF EXISTS feed")
        db("SELECT prefixroute.create_feed('feed', %s, include => '{pre,post}')", table)
    db("CHECKPOINT")
    return table


def read_all(db, page):
    """Events a second, with each page sent to the client as text."""
    def read():
        cursor, total, count = None, 0, page
        while count:
            _, count, cursor = db("SELECT events::text, jsonb_array_length(events), cursor"
                                  " FROM prefixroute.read_feed('feed', %s, %s)", cursor, page)[0]
            total += count
        assert total == BATCH, total

    return BATCH / seconds(read)


def measure(report):
    server = Server()
    db = server.create_database("bench")
    db(AUDIT_TABLES)
    for name in AUDIT, INDEXED:
        db(AUDIT_FUNCTION.format(log="log" + SUFFIXES[name]))
    for count in BATCH, ROWS:
        db(f"COPY ({OURS.rows(count)}) TO '{server.dir}/rows_{count}'")

    def load(name):
        table = start_afresh(db, name)
        return BATCH / seconds(db, f"COPY {table} FROM '{server.dir}/rows_{BATCH}'")

    def update(name, condition, rows):
        table = OURS.table + SUFFIXES[name]
        script = f"{PICK}UPDATE {table} SET total = total + 1 WHERE {condition};"
        return rows * throughput("bench", script, "prepared")

    def rivals(function, *arguments):
        return interleave({name: partial(function, name, *arguments) for name in SUFFIXES})

    writes = {"COPY": rivals(load)}
    reads = interleave({f"{page:,} to a page": partial(read_all, db, page) for page in (100, 1000)})
    db("VACUUM ANALYZE")
    writes["UPDATE of 10 rows"] = rivals(update, LIKE, BATCH // TENANTS)
    writes["UPDATE of 1 row"] = rivals(update, f"key = {KEY}", 1)
    assert db.value("SELECT count(*) FROM feed WHERE pre_image IS NOT NULL") > 0

    report.table("Rows written a second, with pre and post images", writes)
    for work, speeds in writes.items():
        report.target(f"{work}, feed / {AUDIT}", speeds[FEED], speeds[AUDIT], at_least=1.3)
    report.table("Reading a feed", {name: {"events a second": reads[name]} for name in reads})

    memory = {}
    for name in NONE, AUDIT, FEED:
        session = server.connect("bench")
        copy = f"COPY {start_afresh(db, name)} FROM '{server.dir}/rows_{ROWS}'"
        memory[name] = {"MB": peak_megabytes(session, partial(session, copy))}
        session.close()
    report.table("Backend memory for a COPY of 1 million rows", memory)
    db.close()
