-- Views of rules and routed tables.  The extension keeps no table of its own.

CREATE FUNCTION prefixroute._rule_class(rule text) RETURNS oid
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_rule_class';

CREATE FUNCTION prefixroute._rule_name(schema oid, name name) RETURNS text
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_rule_name';

-- Each rule's catalog objects.  A function that is missing shows as NULL.
CREATE VIEW prefixroute._rules AS
SELECT c.oid AS opclass,
       c.opcfamily AS opfamily,
       c.opcnamespace AS schema,
       left(c.opcname, -length('_ops'))::name AS name,
       c.opcowner AS owner,
       hash.oid AS hash_function,
       hash.prosrc AS body,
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

CREATE VIEW prefixroute._routed AS
SELECT p.partrelid::regclass AS tbl,
       r.opclass, r.schema AS rule_schema, r.name AS rule_name, r.body,
       a.attnum AS key_attnum,
       a.attname AS key_column,
       p.partcollation[0] AS key_collation
  FROM pg_partitioned_table p
  JOIN prefixroute._rules r ON r.opclass = p.partclass[0]
  JOIN pg_attribute a ON a.attrelid = p.partrelid AND a.attnum = p.partattrs[0]
 WHERE p.partnatts = 1;

-- The direct partitions of a hash-partitioned table.
CREATE FUNCTION prefixroute._bounds(tbl regclass)
    RETURNS TABLE (partition regclass, modulus integer, remainder integer, server name)
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_bounds';

-- Equal for two tables of one rule exactly if they are colocated.
CREATE FUNCTION prefixroute._layout(tbl regclass) RETURNS text[]
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN ARRAY(SELECT format('modulus %s, remainder %s', b.modulus, b.remainder)
                        || coalesce(' on server ' || quote_ident(b.server), '')
                   FROM prefixroute._bounds(tbl) b
                  ORDER BY b.modulus, b.remainder);

CREATE VIEW prefixroute.routed_tables AS
SELECT t.tbl,
       prefixroute._rule_name(t.rule_schema, t.rule_name) AS rule,
       t.key_column,
       cardinality(layout) AS partitions,
       min(t.tbl::oid) OVER (PARTITION BY t.opclass, layout) AS colocation_group
  FROM prefixroute._routed t, prefixroute._layout(t.tbl) AS layout;
COMMENT ON VIEW prefixroute.routed_tables IS 'tables that a rule partitions';

CREATE FUNCTION prefixroute._not_routed(tbl regclass) RETURNS void
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_not_routed';

CREATE FUNCTION prefixroute._require(argument text, value anyelement) RETURNS void
    LANGUAGE plpgsql IMMUTABLE CALLED ON NULL INPUT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF value IS NULL THEN
        RAISE EXCEPTION 'argument "%" must not be NULL', argument
            USING ERRCODE = 'null_value_not_allowed',
                  HINT = 'Give it a value, or leave it out if it is optional.';
    END IF;
END
$$;

CREATE FUNCTION prefixroute._check_range(argument text, value numeric, low numeric, high numeric)
    RETURNS void
    LANGUAGE plpgsql IMMUTABLE CALLED ON NULL INPUT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM prefixroute._require(argument, value);
    IF value NOT BETWEEN low AND high OR value <> trunc(value) THEN
        RAISE EXCEPTION 'argument "%" is out of range: %', argument, value
            USING ERRCODE = 'invalid_parameter_value',
                  HINT = format('Use a whole number from %s to %s.', low, high);
    END IF;
END
$$;

CREATE FUNCTION prefixroute._require_owner(tbl regclass) RETURNS void
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM prefixroute._require('tbl', tbl);
    IF NOT pg_has_role((SELECT c.relowner FROM pg_class c WHERE c.oid = tbl), 'USAGE') THEN
        RAISE EXCEPTION 'must be owner of table %', tbl USING ERRCODE = 'insufficient_privilege';
    END IF;
END
$$;

-- Describes a column that can hold keys, and raises for any other.
CREATE FUNCTION prefixroute._key_column(tbl regclass, key_column name) RETURNS pg_attribute
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    key pg_attribute;
    base regtype;
BEGIN
    PERFORM prefixroute._require('column', key_column);
    SELECT a.* INTO key FROM pg_attribute a WHERE a.attrelid = tbl AND a.attname = key_column AND a.attnum > 0;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'column "%" of table % does not exist', key_column, tbl
            USING ERRCODE = 'undefined_column', HINT = 'Give the name as stored, with no quotes around it.';
    END IF;
    base := key.atttypid;
    WHILE (SELECT t.typtype FROM pg_type t WHERE t.oid = base) = 'd' LOOP
        base := (SELECT t.typbasetype FROM pg_type t WHERE t.oid = base);
    END LOOP;
    IF base NOT IN ('text'::regtype, 'varchar'::regtype) THEN
        RAISE EXCEPTION 'column "%" has type %, which is not a string', key_column, key.atttypid::regtype
            USING ERRCODE = 'datatype_mismatch', HINT = 'A key is text, varchar or a domain over them.';
    END IF;
    RETURN key;
END
$$;

-- Describes a routed table, and raises for any other.
CREATE FUNCTION prefixroute._routing(tbl regclass) RETURNS prefixroute._routed
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    routing prefixroute._routed;
BEGIN
    PERFORM prefixroute._require('tbl', tbl);
    SELECT t.* INTO routing FROM prefixroute._routed t WHERE t.tbl = _routing.tbl;
    IF NOT FOUND THEN
        PERFORM prefixroute._not_routed(tbl);
    END IF;
    RETURN routing;
END
$$;

