-- Which roles on a shard need which privileges, for the coordinator's roles to go on working.

-- The role on a server that a local role's queries run as, or NULL if no mapping names one.
CREATE FUNCTION prefixroute._mapped_role(role oid, server text) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT prefixroute._option(m.umoptions, 'user')
              FROM pg_user_mappings m WHERE m.srvname = server AND m.umuser IN (role, 0)
             ORDER BY m.umuser DESC LIMIT 1);

-- Whether postgres_fdw may ask for the rows that it inserts with no RETURNING: for an AFTER trigger,
-- or for the check of a policy or a view.
CREATE FUNCTION prefixroute._inserts_read_back(tbl regclass) RETURNS boolean
    LANGUAGE plpgsql STABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    timing_and_insert constant integer := 7;    -- bits of tgtype
    after_insert_row constant integer := 5;
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid
         WHERE t.tgrelid = tbl AND t.tgtype & timing_and_insert = after_insert_row
           AND NOT t.tgisinternal AND f.pronamespace <> 'prefixroute'::regnamespace
        UNION ALL
        SELECT FROM pg_class c WHERE c.oid = tbl AND c.relrowsecurity
        UNION ALL
        SELECT FROM pg_depend d WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = tbl
                                  AND d.classid = 'pg_rewrite'::regclass);
END
$$;

-- The roles that may send queries on a table or a leaf, and what postgres_fdw needs for those.  It
-- reads a row FOR UPDATE to change or delete it, which a privilege on one column allows.  It
-- inserts a row whose new key takes it out of a local partition.
CREATE FUNCTION prefixroute._users_of(rel regclass, key_column text)
    RETURNS TABLE (role oid, privilege text, column_name text)
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT r.oid, p.privilege, p.column_name
      FROM pg_roles r, prefixroute._inserts_read_back(rel) reads_back,
           has_any_column_privilege(r.oid, rel, 'INSERT') inserts,
           has_any_column_privilege(r.oid, rel, 'UPDATE') updates,
           has_table_privilege(r.oid, rel, 'DELETE') deletes, LATERAL (VALUES
               ('SELECT', NULL, has_any_column_privilege(r.oid, rel, 'SELECT') OR updates
                                OR deletes OR inserts AND reads_back),
               ('INSERT', NULL, inserts OR has_column_privilege(r.oid, rel, key_column, 'UPDATE')),
               ('UPDATE', CASE WHEN NOT updates THEN key_column END, updates OR deletes),
               ('DELETE', NULL, deletes),
               ('TRUNCATE', NULL, has_table_privilege(r.oid, rel, 'TRUNCATE'))
           ) p (privilege, column_name, is_needed)
     WHERE p.is_needed AND r.rolname !~ '^pg_';
END;

CREATE FUNCTION prefixroute._mapped_grants(rel regclass, key_column text, server text)
    RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN to_jsonb(ARRAY(
        SELECT DISTINCT jsonb_strip_nulls(to_jsonb(u) || jsonb_build_object('role', mapped))
          FROM prefixroute._users_of(rel, key_column) u,
               prefixroute._mapped_role(u.role, server) mapped
         WHERE mapped IS NOT NULL ORDER BY 1));

-- What lets those roles go on once a leaf's rows are on a server: there, the owner and the grants
-- of the table, and the grants of the leaf.
CREATE FUNCTION prefixroute._access_on(leaf regclass, server text) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN (SELECT jsonb_build_object(
                       'owner', prefixroute._mapped_role(c.relowner, server),
                       'table_grants', table_grants,
                       'grants', table_grants
                                 || prefixroute._mapped_grants(leaf, r.key_column, server))
              FROM prefixroute._routing(prefixroute._parent_of(leaf)) r
              JOIN pg_class c ON c.oid = r.tbl,
                   prefixroute._mapped_grants(r.tbl, r.key_column, server) table_grants);

-- Skips the roles and the privileges that this server does not have.
CREATE FUNCTION prefixroute._grant_to_roles(tbl regclass, grants jsonb) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    RETURN prefixroute._run(ARRAY(
        SELECT DISTINCT format('GRANT %s %s ON %s TO %I %s', g.privilege,
                               '(' || quote_ident(g.column_name) || ')', tbl, g.role,
                               CASE WHEN g.is_grantable THEN 'WITH GRANT OPTION' END)
          FROM pg_class c, jsonb_to_recordset(grants)
                               g (role name, privilege text, column_name name, is_grantable boolean)
         WHERE c.oid = tbl
           AND g.privilege IN (SELECT a.privilege_type
                                 FROM aclexplode(acldefault('r', c.relowner)) a)
           AND (g.role = 'public' OR g.role IN (SELECT r.rolname FROM pg_roles r))));

CREATE FUNCTION prefixroute._grant_usage(schema text, grants jsonb) RETURNS void
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    RETURN prefixroute._run(ARRAY(
        SELECT DISTINCT format('GRANT USAGE ON SCHEMA %I TO %I', schema, g.role)
          FROM jsonb_to_recordset(grants) g (role name)
         WHERE CASE WHEN g.role = 'public' OR g.role IN (SELECT r.rolname FROM pg_roles r)
                    THEN NOT has_schema_privilege(g.role, schema, 'USAGE') END));

CREATE FUNCTION prefixroute._warn_of_unmapped_roles(plan jsonb) RETURNS void
    LANGUAGE plpgsql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    server text;
    roles text;
BEGIN
    FOR server, roles IN
        SELECT s, string_agg(DISTINCT quote_ident(r.rolname), ', ')
          FROM prefixroute._transfer_servers(plan, 'receivers') s,
               prefixroute._part_leaves(plan, 'old') o
               JOIN pg_class c ON c.oid IN (o.tbl::regclass, prefixroute._local_leaf(o)),
               prefixroute._users_of(c.oid, plan->'tables'->o.tbl->>'key_column') u
               JOIN pg_roles r ON r.oid = u.role
         WHERE (r.rolcanlogin AND NOT r.rolsuper OR r.oid = c.relowner)
           AND prefixroute._mapped_role(r.oid, s) IS NULL GROUP BY s ORDER BY s
    LOOP
        RAISE WARNING 'server "%" has no user mapping that names a user for %', server, roles
            USING DETAIL = 'Their queries on the partitions that go there may fail.',
                  HINT = 'Use CREATE USER MAPPING before the move, so that it grants the mapped '
                         'role what it needs.';
    END LOOP;
END
$$;
