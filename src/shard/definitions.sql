-- Whether the names that a table uses mean the same on two servers.
--
-- Rows and expressions travel as text, and are read by the target's types and functions.  One that
-- is missing there raises an error, but one that is defined differently would change values.

CREATE FUNCTION prefixroute._is_in_extension(catalog oid, object oid) RETURNS boolean
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN EXISTS (SELECT FROM pg_depend d
                    WHERE d.classid = catalog AND d.objid = object AND d.deptype = 'e');

-- A body in a string records no dependencies, so whatever it may name counts as used.
CREATE FUNCTION prefixroute._objects_named_in(body text)
    RETURNS TABLE (used_catalog oid, used oid)
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    WITH words (word) AS (
        SELECT unnest(ARRAY[w[1], lower(w[1] COLLATE "C")])::name
          FROM regexp_matches(body COLLATE "C", '[^][:space:]!"#%-/:-@[\\^`{-~]+', 'g') w
        UNION
        SELECT replace(w[1], '""', '"')::name
          FROM regexp_matches(body COLLATE "C", '"((?:[^"]|"")+)"', 'g') w)
    SELECT p.tableoid, p.oid FROM words JOIN pg_proc p ON p.proname = word
    UNION ALL
    SELECT t.tableoid, t.oid FROM words JOIN pg_type t ON t.typname = word
     WHERE NOT EXISTS (SELECT FROM pg_class c WHERE c.oid = t.typrelid AND c.relkind <> 'c')
    UNION ALL
    SELECT o.tableoid, o.oid FROM pg_operator o WHERE strpos(body, o.oprname) > 0;
END;

-- What an object's meaning directly depends on.
CREATE FUNCTION prefixroute._objects_used_by(catalog oid, object oid)
    RETURNS TABLE (used_catalog oid, used oid)
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN QUERY
    SELECT d.refclassid, d.refobjid FROM pg_depend d
     WHERE d.classid = catalog AND d.objid = object
       AND d.refclassid::regclass NOT IN ('pg_class', 'pg_constraint', 'pg_trigger', 'pg_namespace',
                                          'pg_extension', 'pg_language', 'pg_opfamily');
    CASE catalog::regclass
    WHEN 'pg_type'::regclass THEN
        RETURN QUERY
        SELECT 'pg_class'::regclass::oid, t.typrelid FROM pg_type t WHERE t.oid = object
        UNION ALL
        SELECT k.tableoid, k.oid FROM pg_constraint k WHERE k.contypid = object
        UNION ALL
        SELECT c.tableoid, c.oid FROM pg_cast c WHERE object IN (c.castsource, c.casttarget);
    WHEN 'pg_proc'::regclass THEN
        RETURN QUERY
        SELECT n.* FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang,
                        prefixroute._objects_named_in(p.prosrc) n
         WHERE p.oid = object AND l.lanname NOT IN ('c', 'internal', 'prefixroute');
    WHEN 'pg_opclass'::regclass THEN
        RETURN QUERY
        SELECT 'pg_proc'::regclass::oid, p.amproc::oid
          FROM pg_opclass c JOIN pg_amproc p ON p.amprocfamily = c.opcfamily
         WHERE c.oid = object AND NOT prefixroute._is_in_extension(catalog, object);
    ELSE
        NULL;
    END CASE;
END
$$;

-- A digest of as much of an object's definition as can affect a value, or NULL if none can.
CREATE FUNCTION prefixroute._meaning_of(catalog oid, object oid) RETURNS text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off SET DateStyle = ISO
    SET IntervalStyle = postgres SET extra_float_digits = 3 SET standard_conforming_strings = on
    SET TimeZone = 'UTC' SET bytea_output = hex SET lc_monetary = 'C'
AS $$
DECLARE
    meaning text;
BEGIN
    CASE catalog::regclass
    WHEN 'pg_type'::regclass THEN
        SELECT ROW(t.typtype, t.typinput, t.typoutput, t.typnotnull, t.typcollation::regcollation,
                   format_type(t.typbasetype, t.typtypmod), pg_get_expr(t.typdefaultbin, 0),
                   ARRAY(SELECT pg_get_expr(k.conbin, 0) COLLATE "C" FROM pg_constraint k
                          WHERE k.contypid = object AND k.contype = 'c' ORDER BY 1),
                   ARRAY(SELECT e.enumlabel FROM pg_enum e WHERE e.enumtypid = object
                          ORDER BY e.enumsortorder),
                   ARRAY(SELECT (a.attname, format_type(a.atttypid, a.atttypmod),
                                 a.attcollation::regcollation)::text
                           FROM pg_attribute a
                          WHERE a.attrelid = t.typrelid AND a.attnum > 0 AND NOT a.attisdropped
                          ORDER BY a.attnum),
                   (SELECT (r.rngsubtype::regtype, r.rngcollation::regcollation, r.rngcanonical,
                            c.opcname)::text
                      FROM pg_range r JOIN pg_opclass c ON c.oid = r.rngsubopc
                     WHERE object IN (r.rngtypid, r.rngmultitypid)))::text
          INTO meaning FROM pg_type t WHERE t.oid = object;
    WHEN 'pg_proc'::regclass THEN
        -- A move brings a rule's overrides up to date by itself.
        SELECT CASE l.lanname WHEN 'prefixroute' THEN (p.prosrc::jsonb - 'overrides')::text
               ELSE ROW(l.lanname, p.prosrc, pg_get_function_sqlbody(object), p.proisstrict,
                        pg_get_function_arguments(object), pg_get_function_result(object),
                        p.prosecdef, p.proconfig)::text END
          INTO meaning FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang WHERE p.oid = object;
    WHEN 'pg_operator'::regclass THEN
        SELECT o.oprcode::regprocedure::text INTO meaning FROM pg_operator o WHERE o.oid = object;
    WHEN 'pg_cast'::regclass THEN
        SELECT (c.castmethod, c.castfunc::regprocedure)::text INTO meaning
          FROM pg_cast c WHERE c.oid = object;
    WHEN 'pg_opclass'::regclass THEN
        -- An extension's gains support functions from version to version.
        SELECT string_agg((p.amprocnum, p.amproc::regprocedure)::text, ''
                          ORDER BY p.amprocnum) INTO meaning
          FROM pg_opclass c JOIN pg_amproc p ON p.amprocfamily = c.opcfamily
         WHERE c.oid = object AND (p.amproclefttype, p.amprocrighttype) = (c.opcintype, c.opcintype)
           AND NOT prefixroute._is_in_extension(catalog, object);
    WHEN 'pg_collation'::regclass THEN
        SELECT prefixroute._locale_text(to_jsonb(c)) INTO meaning
          FROM pg_collation c WHERE c.oid = object;
    WHEN 'pg_ts_config'::regclass THEN
        SELECT (p.prsname, ARRAY(SELECT (m.maptokentype, m.mapdict::regdictionary)::text
                                   FROM pg_ts_config_map m WHERE m.mapcfg = object
                                  ORDER BY m.maptokentype, m.mapseqno))::text
          INTO meaning FROM pg_ts_config c JOIN pg_ts_parser p ON p.oid = c.cfgparser
         WHERE c.oid = object;
    WHEN 'pg_ts_dict'::regclass THEN
        SELECT (t.tmplname, d.dictinitoption)::text INTO meaning
          FROM pg_ts_dict d JOIN pg_ts_template t ON t.oid = d.dicttemplate WHERE d.oid = object;
    WHEN 'pg_attrdef'::regclass THEN
        -- The coordinator fills in defaults, so a shard may have others.
        SELECT (a.attgenerated, pg_get_expr(d.adbin, d.adrelid))::text INTO meaning
          FROM pg_attrdef d JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.adrelid, d.adnum)
         WHERE d.oid = object AND a.attgenerated <> '';
    WHEN 'pg_constraint'::regclass THEN
        SELECT pg_get_expr(k.conbin, k.conrelid) INTO meaning
          FROM pg_constraint k WHERE k.oid = object AND k.conrelid <> 0;
    WHEN 'pg_trigger'::regclass THEN
        meaning := pg_get_triggerdef(object);
    ELSE
        NULL;
    END CASE;
    RETURN encode(sha256(convert_to(meaning, getdatabaseencoding())), 'hex');
END
$$;

-- The address and meaning of all that these leaves and their tables use, at any remove.
CREATE FUNCTION prefixroute._definitions_used(leaves regclass[]) RETURNS jsonb
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
AS $$
DECLARE
    first_user_oid constant oid := 16384::oid;
    tables constant oid[] := ARRAY(SELECT prefixroute._parent_of(l) FROM unnest(leaves) l);
BEGIN
    RETURN (
        WITH RECURSIVE used (catalog, object) AS (
            SELECT 'pg_class'::regclass::oid, l::oid FROM unnest(leaves) l
            UNION
            SELECT 'pg_class'::regclass::oid, i.indexrelid FROM pg_index i
             WHERE i.indrelid = ANY (leaves::oid[])
            UNION
            SELECT d.tableoid, d.oid FROM pg_attrdef d WHERE d.adrelid = ANY (tables)
            UNION
            SELECT k.tableoid, k.oid FROM pg_constraint k
             WHERE k.conrelid = ANY (tables) AND k.contype = 'c'
               AND k.conname <> 'prefixroute_shard'
            UNION
            SELECT t.tableoid, t.oid FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid
             WHERE t.tgrelid = ANY (tables) AND prefixroute._is_shard(t.tgrelid)
               AND NOT t.tgisinternal AND f.pronamespace <> 'prefixroute'::regnamespace
            UNION
            SELECT n.* FROM used u, prefixroute._objects_used_by(u.catalog, u.object) n
             WHERE n.used >= first_user_oid
               AND (pg_identify_object(n.used_catalog, n.used, 0)).schema
                   IS DISTINCT FROM 'prefixroute'
        ), meanings AS MATERIALIZED (
            SELECT u.*, prefixroute._meaning_of(u.catalog, u.object) AS meaning FROM used u)
        SELECT coalesce(jsonb_agg(d ORDER BY d), '[]')
          FROM meanings m, pg_identify_object_as_address(m.catalog, m.object, 0) a,
               LATERAL (SELECT to_jsonb(a) || jsonb_build_object('meaning', m.meaning)) j (d)
         WHERE m.meaning IS NOT NULL);
END
$$;

-- A sentence for each of another server's definitions that this database has differently.
CREATE FUNCTION prefixroute._definition_obstacles(definitions jsonb) RETURNS SETOF text
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    wanted record;
    catalog oid;
    object oid;
BEGIN
    FOR wanted IN SELECT DISTINCT * FROM jsonb_to_recordset(definitions)
                      d (type text, object_names text[], object_args text[], meaning text) LOOP
        BEGIN
            -- pg_get_object_address() cannot find a prefix operator.
            IF wanted.type = 'operator' AND cardinality(wanted.object_args) = 1 THEN
                catalog := 'pg_operator'::regclass::oid;
                object := format('%I.%s(NONE, %s)', wanted.object_names[1], wanted.object_names[2],
                                 wanted.object_args[1])::regoperator::oid;
            ELSE
                SELECT a.classid, a.objid INTO catalog, object
                  FROM pg_get_object_address(wanted.type, wanted.object_names,
                                             wanted.object_args) a;
            END IF;
        EXCEPTION WHEN undefined_object OR undefined_function OR undefined_table
                    OR undefined_column OR invalid_schema_name THEN
            CONTINUE;
        END;
        IF prefixroute._meaning_of(catalog, object) IS DISTINCT FROM wanted.meaning THEN
            RETURN NEXT format('The definition of %s is not the one that the rows have now.',
                               pg_describe_object(catalog, object, 0));
        END IF;
    END LOOP;
END
$$;
