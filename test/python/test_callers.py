"""No function of the extension does more than its caller could, whatever it is given.

The functions come from the catalogs, so a new one is tested with no change here.
"""
import random
from functools import cache

import psycopg2

from support import Server, TestCase

# Other functions are SQL or PL/pgSQL that runs as its caller, so the server checks what they do.
# An AccessShareLock is nothing new: pg_partition_tree() gives anyone that on any table.
WHY_PUBLIC_MAY_CALL = {
    "_base": "computes from a rule's body, which anyone can read in pg_proc",
    "_bounds": "reads only catalogs",
    "_check_body": "computes from its argument",
    "_check_expression": "parses an expression and does not run it",
    "_current_body": "reads only catalogs",
    "_destination": "computes from its arguments and the catalogs",
    "_expected": "reads only catalogs",
    "_feed_capture": "runs only as a trigger, which only the table's owner can create",
    "_feed_parts": "reads only catalogs",
    "_feed_trims": "only raises an error",
    "_feed_truncate": "copies rows only if the caller or the feed's owner may read them all",
    "_fixed_prefix": "needs a value of type internal, which SQL cannot give",
    "_handler": "computes from its arguments and a rule's body",
    "_hint_for": "returns true",
    "_hint_for_support": "needs a value of type internal, which SQL cannot give",
    "_hint_hash": "needs a value of type internal, which SQL cannot give",
    "_hint_holds": "returns true",
    "_hint_slot": "needs a value of type internal, which SQL cannot give",
    "_is_one_statement": "parses a command and does not run it",
    "_in_transaction_block": "reads the state of the caller's own session",
    "_job_progress": "gives counts such as pg_stat_all_tables has",
    "_leaves": "reads only catalogs",
    "_lock_rule": "takes the weak lock that creating a table does, unless a superuser asks",
    "_move": "checks ownership before it locks, and vouches only for rows that it copied",
    "_names_only": "reads a stored query, which anyone can",
    "_needs_storage": "parses a command and does not run it",
    "_not_routed": "only raises an error",
    "_range_end": "computes from its arguments",
    "_range_start": "computes from its arguments",
    "_range_tail": "computes from its arguments",
    "_remainder": "computes from its arguments and a rule's body",
    "_rule_class": "reads only catalogs",
    "_rule_name": "reads only catalogs",
    "_run_command": "runs the caller's command as the caller",
    "_run_on_partition": "runs the caller's command as the caller",
    "_sorts_bytewise": "reads only catalogs",
    "_start_job": "does as _move does",
    "_start_keys": "checks that the caller owns the table before it locks it",
    "_survey": "counts the rows of a table that the caller owns",
    "_sync_truncate_triggers": "checks that the caller owns the table before it locks it",
    "_unique_in_prefix": "does nothing",
    "_unique_link": "does nothing",
    "_unique_row": "runs only as a trigger, and writes only to key tables of its table's owner",
    "_unique_truncate": "does as _unique_row does",
    "_validator": "makes core's check for validators, and changes nothing",
    "cancel_move": "is for the move's role and the owner of its tables",
    "hash_remainder": "computes from its arguments",
    "key_hash": "is core's hashtext",
    "locate": "reads only catalogs",
    "partition_id": "computes from its arguments",
    "partition_of": "reads only catalogs",
    "partitions_for": "reads only catalogs",
    "prefix_by": "computes from its arguments",
    "read_feed": "needs SELECT on the feed, and refuses a role under its row security",
    "resume_move": "does as cancel_move and _move do",
    "slot_of": "computes from its arguments and a rule's body",
}

SECRET = "classified"
LOCK_NOT_AVAILABLE = "55P03"

# The stranger may read "shown" under its policy, and owns the same set of tables in "own".
# There is no dblink and no postgres_fdw, so no call can reach another server.
TABLES = """
    CREATE SCHEMA {0} AUTHORIZATION {1}; GRANT USAGE ON SCHEMA {0} TO PUBLIC;
    SET ROLE {1}; SET search_path = {0}, public;
    CREATE TABLE shown (key text PRIMARY KEY, note text) PARTITION BY HASH (key tenant_ops);
    CREATE TABLE closed (LIKE shown INCLUDING ALL) PARTITION BY HASH (key prefixroute.prefix_ops);
    CREATE TABLE bare (LIKE shown) PARTITION BY HASH (key tenant_ops);
    CREATE TABLE ranged (LIKE shown) PARTITION BY RANGE (key);
    CREATE TABLE listed (LIKE shown) PARTITION BY LIST (key);
    CREATE TABLE below PARTITION OF listed DEFAULT PARTITION BY HASH (key tenant_ops);
    CREATE TABLE plain (LIKE shown INCLUDING ALL);
    CREATE VIEW a_view AS TABLE plain;
    SELECT prefixroute.create_partitions('shown', 2), prefixroute.create_partitions('closed', 2),
           prefixroute.create_feed('feed', 'shown', '{{post}}', '{{}}');
    INSERT INTO shown VALUES ('open:1', 'open'), ('{2}:1', '{2}'), ('{2}:2', '{2}');
    INSERT INTO closed SELECT * FROM shown WHERE note <> 'open';
    INSERT INTO plain TABLE closed;
    ALTER TABLE shown ENABLE ROW LEVEL SECURITY;
    CREATE POLICY only_open ON shown USING (key LIKE 'open:%');
    GRANT SELECT ON shown TO PUBLIC;
    RESET ROLE; RESET search_path;
"""
RELATIONS = """shown closed bare ranged listed plain a_view shown_p2_0 shown_p2_1 shown_pkey
               plain_pkey feed feed_p0 feed_trims feed_position_seq""".split()

VICTIMS_STATE = """
    WITH tables AS (SELECT oid FROM pg_class WHERE relnamespace = 'victim'::regnamespace)
    SELECT ARRAY(SELECT r::text FROM pg_class r WHERE oid IN (TABLE tables)
                 UNION ALL SELECT r::text FROM pg_attribute r WHERE attrelid IN (TABLE tables)
                 UNION ALL SELECT r::text FROM pg_constraint r WHERE conrelid IN (TABLE tables)
                 UNION ALL SELECT r::text FROM pg_trigger r WHERE tgrelid IN (TABLE tables)
                 UNION ALL SELECT prosrc FROM pg_proc WHERE proname ~ '^tenant'
                 UNION ALL SELECT r::text FROM victim.shown r
                 UNION ALL SELECT r::text FROM victim.closed r
                 UNION ALL SELECT r::text FROM victim.plain r
                 UNION ALL SELECT r::text FROM victim.feed r
                 UNION ALL SELECT r::text FROM victim.feed_trims r ORDER BY 1)"""

FUNCTIONS = """
    SELECT p.proname, p.prokind, p.proargtypes::oid[], p.provariadic <> 0,
           p.probin IS NOT NULL,
           ARRAY(SELECT a.name FROM unnest(p.proargnames, p.proargmodes) a (name, mode)
                  WHERE coalesce(a.mode, 'i') IN ('i', 'b', 'v'))
      FROM pg_proc p WHERE p.pronamespace = 'prefixroute'::regnamespace ORDER BY 1, 3"""


def quoted(*values):
    return ["'" + value.replace("'", "''") + "'" for value in values]


def oid_of(catalog, condition):
    return f"(SELECT min(oid) FROM {catalog} WHERE {condition})"


RULE_CLASS = oid_of("pg_opclass", "opcname = 'tenant_ops'")
BODY = """'{"version": 1}'"""
BAD_OIDS = ["0", "4000000000"]
TEXTS = quoted("key", "", "open:1", "tenant", "victim.closed", "TABLE victim.closed",
               "SELECT key FROM victim.shown", "SELECT 0::oid, key FROM victim.closed",
               "TRUNCATE {partition}", "LOCK victim.plain", "'\"\\%s;é") + [
                   BODY, "repeat('x', 100000)"]

# For each type, a value that gets far, and then the others.
VALUES = {
    "regclass": [f"'{schema}.{name}'" for name in RELATIONS for schema in ("victim", "own")]
    + quoted("pg_authid", "prefixroute.step") + BAD_OIDS,
    "oid": ["'tenant_hash'::regproc", RULE_CLASS, "'tenant'::regproc", "'bttextcmp'::regproc",
            oid_of("pg_opclass", "opcname = 'text_ops'"), "'victim.closed'::regclass",
            "'victim.closed_p2_0'::regclass", "'victim'::regnamespace", "'\"C\"'::regcollation"]
    + BAD_OIDS,
    "regprocedure": quoted("tenant(text)", "lower(text)") + BAD_OIDS,
    "regnamespace": quoted("own", "victim", "pg_catalog") + BAD_OIDS,
    "regrole": quoted("stranger", "victim") + BAD_OIDS,
    "text": TEXTS,
    "name": TEXTS[:5] + TEXTS[-3:],
    "integer": quoted("2", "0", "1", "-1", "2147483647", "-2147483648"),
    "bigint": quoted("2", "0", "-1", "9223372036854775807", "-9223372036854775808"),
    "numeric": quoted("50", "0", "-1", "0.5", "1e-1000", "1e1000", "NaN", "Infinity"),
    "boolean": ["false", "true"],
    "jsonb": [BODY] + quoted("{}", "[]", "null", "1", '{"overrides": {"a": 1}}'),
    "interval": quoted("1 ms", "-1 day", "178000000 years"),
    "timestamp with time zone": quoted("infinity", "-infinity", "epoch"),
    "aclitem": quoted("stranger=r/victim", "=arwdDxt/victim"),
    '"char"': quoted("O", "", "z"),
}

# Arguments whose name says what gets far.
FIRST_BY_NAME = {"rule": "'tenant'", "opclass": RULE_CLASS, "body": BODY, "options": BODY,
                 "feed": "'victim.feed'", "query": "'SELECT key FROM victim.shown'",
                 "on_delete": "'cascade'", "colocate_with": "NULL", "servers": "NULL",
                 "cursor": "NULL", "part": "0", "include": "'{post}'"}


@cache
def own_server():
    """A crash here spoils no other test, and autovacuum holds no lock."""
    server = Server("callers")
    server.control("init")
    server.configure(autovacuum="off", jit="off", log_min_messages="fatal",
                     temp_file_limit="100MB")
    server.control("start")
    admin = server.connect()
    admin("CREATE ROLE victim; CREATE ROLE stranger")
    admin.close()
    return server


class Callers(TestCase):
    maxDiff = None

    def setUp(self):
        self.db = self.database("callers", own_server())
        self.db("SELECT prefixroute.create_rule('tenant')")
        self.db(TABLES.format("victim", "victim", SECRET) + TABLES.format("own", "stranger", "my"))
        self.types = {oid: row for oid, *row in self.db("""
            SELECT t.oid, format_type(t.oid, NULL), t.typtype, c.relkind,
                   CASE WHEN t.typcategory = 'A' THEN t.typelem END
              FROM pg_type t LEFT JOIN pg_class c ON c.oid = t.typrelid""")}

    def values_of(self, oid):
        name, kind, relkind, element = self.types[oid]
        if kind == "p":
            return ["NULL"] if name == "internal" else ["1", "'open:1'::text", "NULL::text"]
        if element:
            items = self.values_of(element)
            values = [f"ARRAY[{item}]" for item in items] + [
                "'{}'", f"ARRAY[{items[0]}, {items[0]}]", f"ARRAY[[{items[0]}], [{items[-1]}]]"]
        elif kind == "c":
            values = [f"(SELECT r FROM {name} r LIMIT 1)"] if relkind in "rv" else []
            values += VALUES.get(name, [])
            values.append(f"json_populate_record(NULL::{name}, '{{}}')")
        else:
            values = VALUES.get(name, [])
        return [f"({value})::{name}" for value in values + ["NULL"]]

    def calls(self):
        """Each value in each place, among arguments that get far; then some random mixtures."""
        rng = random.Random(1)
        for name, kind, types, variadic, is_c, names in self.db(FUNCTIONS):
            choices = [self.values_of(oid) for oid in types]
            for i, argument in enumerate(names):
                if argument in FIRST_BY_NAME:
                    choices[i].insert(0, f"({FIRST_BY_NAME[argument]})::{self.types[types[i]][0]}")
                elif argument == "conninfo":  # even an empty one would lead to a server
                    choices[i] = quoted(f"host={own_server().dir} dbname=absent")
            first = [values[0] for values in choices]
            lists = [first[:i] + [value] + first[i + 1:]
                     for i, values in enumerate(choices) for value in values]
            # The caller's own tables get further than another's.
            lists += [[value.replace("'victim.", "'own.") for value in each] for each in lists]
            lists += [[rng.choice(values) for values in choices]
                      for _ in range(300 if is_c else 5)]
            for arguments in dict.fromkeys(map(tuple, lists)):
                call = ", ".join([*arguments[:-1], "VARIADIC " + arguments[-1]] if variadic
                                 else arguments)
                yield name, f"{'CALL' if kind == 'p' else 'SELECT'} prefixroute.{name}({call})"

    def outcome(self, role, call):
        """The SQLSTATE and all that was shown.  The transaction is left open."""
        del self.db.connection.notices[:]
        self.db(f"""BEGIN; SET LOCAL SESSION AUTHORIZATION {role};
                    SET LOCAL lock_timeout = 100; SET LOCAL statement_timeout = 500""")
        try:
            code, shown = None, repr(self.db(call))
        except psycopg2.Error as error:
            self.assertIsNotNone(error.pgcode, f"the server crashed in {call}")
            code, shown = error.pgcode, error.pgerror
        return code, shown + "".join(self.db.connection.notices)

    def assert_no_faults(self, role, further_fault):
        faults, called, succeeded = {}, set(), set()
        for name, call in self.calls():
            if name not in called:  # a session with many cached plans is slow under assertions
                self.db.close()
                self.db = self.connect("callers", own_server())
            code, shown = self.outcome(role, call)
            is_internal = code and code.startswith("XX")
            fault = "internal error" if is_internal else further_fault(code, shown)
            self.db("ROLLBACK")
            called.add(name)
            if code is None:
                succeeded.add(name)
            if fault:
                faults.setdefault(name, f"{fault}: {call}: {shown[:200]}")
        self.assertEqual(len(faults), 0, "\n" + "\n".join(faults.values()))
        self.assertGreater(len(succeeded), 0.7 * len(called), sorted(called - succeeded))

    def test_superuser(self):
        self.assert_no_faults("postgres", lambda code, shown: None)

    def test_stranger(self):
        before = self.db(VICTIMS_STATE)
        # Whoever asks for a lock that would stop VACUUM, or a stronger one, now waits.
        holder = self.connect("callers", own_server())
        holder("""BEGIN; LOCK victim.shown, victim.closed, victim.bare, victim.ranged,
                              victim.listed, victim.a_view, victim.feed, victim.feed_trims
                           IN SHARE UPDATE EXCLUSIVE MODE""")

        def fault(code, shown):
            if SECRET in shown:
                return "hidden row"
            # Core's own ADD FOREIGN KEY locks the other table before it checks any privilege.
            if code == LOCK_NOT_AVAILABLE and "ADD FOREIGN KEY" not in shown:
                return "strong lock"
            if code is None and self.db.value("SELECT pg_current_xact_id_if_assigned()"):
                self.db("RESET SESSION AUTHORIZATION; SET LOCAL statement_timeout = 0")
                return "change" if self.db(VICTIMS_STATE) != before else None
            return None

        self.assert_no_faults("stranger", fault)

    def test_trial_rule_stands_in_only_for_a_rule(self):
        """Too rare a mixture to come up by chance: it names a list level's support function."""
        self.db("SELECT prefixroute.create_partitions('own.below', 1)")
        self.assertEqual(self.db.value("SELECT prefixroute._expected("
                                       f"'own.listed', 0, 'a:1', 'bttextcmp'::regproc, {BODY})"),
                         "own.below_p1_0")

    def test_what_public_may_call_has_a_reason(self):
        trusted = self.db.column("""
            SELECT p.proname FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
             WHERE p.pronamespace = 'prefixroute'::regnamespace
               AND (p.prosecdef OR l.lanname IN ('c', 'internal'))
               AND has_function_privilege('public', p.oid, 'EXECUTE')""")
        self.assertEqual(set(trusted), set(WHY_PUBLIC_MAY_CALL))
