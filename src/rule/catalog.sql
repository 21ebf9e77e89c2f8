-- Views of rules, and look-ups in them.

CREATE FUNCTION prefixroute._rule_class(rule text) RETURNS oid
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_rule_class';

CREATE FUNCTION prefixroute._rule_name(schema oid, name name) RETURNS text
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_rule_name';

-- Each rule's catalog objects.  A function that is missing shows as NULL.
-- Coordinators read schema, name and body on their shards, so those must stay.
CREATE VIEW prefixroute._rules AS
SELECT c.oid AS opclass,
       c.opcfamily AS opfamily,
       c.opcnamespace AS schema,
       left(c.opcname, -length('_ops'))::name AS name,
       c.opcowner AS owner,
       hash.oid AS hash_function,
       -- A condition on the body may be tried on every function before the joins, so it must
       -- never see a source that is not JSON.
       CASE hash.prolang WHEN (SELECT l.oid FROM pg_language l WHERE l.lanname = 'prefixroute')
            THEN hash.prosrc END AS body,
       EXISTS (SELECT FROM pg_depend d
                WHERE d.classid = 'pg_opclass'::regclass AND d.objid = c.oid
                  AND d.deptype = 'e') AS in_extension
  FROM pg_opclass c
  JOIN pg_amproc marker ON marker.amprocfamily = c.opcfamily AND marker.amprocnum = 1
  LEFT JOIN pg_amproc support ON support.amprocfamily = c.opcfamily AND support.amprocnum = 2
  LEFT JOIN pg_proc hash ON hash.oid = support.amproc
 WHERE marker.amproc = 'prefixroute.key_hash'::regproc;

CREATE VIEW prefixroute.rules AS
SELECT prefixroute._rule_name(r.schema, r.name) AS rule,
       r.schema::regnamespace AS schema,
       r.name,
       o.take, o.delimiter, o.segments, o.chars, o.missing, o.span, o.hash,
       r.in_extension AND r.schema = 'prefixroute'::regnamespace AS builtin
  FROM prefixroute._rules r,
       jsonb_to_record(r.body::jsonb) AS o (take text, delimiter text, segments integer[],
                                            chars integer, missing text, span integer,
                                            hash text);
COMMENT ON VIEW prefixroute.rules IS 'routing rules and their options';

CREATE VIEW prefixroute.overrides AS
SELECT prefixroute._rule_name(r.schema, r.name) AS rule, o.key AS prefix,
       (o.value->>'span')::integer AS span, (o.value->>'pin')::numeric AS slot
  FROM prefixroute._rules r, jsonb_each(r.body::jsonb->'overrides') o;
COMMENT ON VIEW prefixroute.overrides IS 'prefixes with a span or a pinned slot of their own';

CREATE FUNCTION prefixroute.slot_of(rule text, key text) RETURNS numeric
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_slot_of';
COMMENT ON FUNCTION prefixroute.slot_of IS 'a key''s slot; its remainder is slot mod modulus';

CREATE FUNCTION prefixroute._base(hash_function oid, prefix text, pinned boolean DEFAULT true)
    RETURNS numeric
    LANGUAGE c STABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'prefixroute_base';

-- Coordinators of every release send this to shards, so it must stay.
CREATE FUNCTION prefixroute.prefix_by(key text, options text) RETURNS text
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'prefixroute_prefix_by';
COMMENT ON FUNCTION prefixroute.prefix_by IS 'a key''s prefix, under a rule that is given as JSON';

CREATE FUNCTION prefixroute._remainder(hash_function oid, key text, modulus integer, span integer)
    RETURNS integer
    LANGUAGE c STABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_remainder';
