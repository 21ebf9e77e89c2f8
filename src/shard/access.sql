-- Which roles on a shard need which privileges, for the coordinator's roles to go on working.

-- The role on a server that a local role's queries run as, or NULL if no mapping names one.
CREATE FUNCTION prefixroute._mapped_role(role oid, server text) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN (SELECT prefixroute._option(m.umoptions, 'user')
              FROM pg_user_mappings m WHERE m.srvname = server AND m.umuser IN (role, 0)
             ORDER BY m.umuser DESC LIMIT 1);

-- The roles that may send queries on a table, and what each may do.  To change or delete a row,
-- postgres_fdw reads it.
CREATE FUNCTION prefixroute._users_of(tbl regclass) RETURNS TABLE (role oid, privilege text)
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
BEGIN ATOMIC
    SELECT r.oid, p.privilege
      FROM pg_roles r, LATERAL (VALUES
               ('SELECT', has_any_column_privilege(r.oid, tbl, 'SELECT, UPDATE')
                          OR has_table_privilege(r.oid, tbl, 'DELETE')),
               ('INSERT', has_any_column_privilege(r.oid, tbl, 'INSERT')),
               ('UPDATE', has_any_column_privilege(r.oid, tbl, 'UPDATE')),
               ('DELETE', has_table_privilege(r.oid, tbl, 'DELETE')),
               ('TRUNCATE', has_table_privilege(r.oid, tbl, 'TRUNCATE'))) p (privilege, is_held)
     WHERE p.is_held AND r.rolname !~ '^pg_';
END;

-- What lets those roles go on once a table's rows are on a server.
CREATE FUNCTION prefixroute._access_on(tbl regclass, server text) RETURNS jsonb
    LANGUAGE sql STABLE STRICT PARALLEL SAFE
    RETURN jsonb_build_object(
        'owner', (SELECT prefixroute._mapped_role(c.relowner, server) FROM pg_class c
                   WHERE c.oid = tbl),
        'grants', ARRAY(SELECT DISTINCT jsonb_build_object('role', mapped, 'privilege', u.privilege)
                          FROM prefixroute._users_of(tbl) u,
                               prefixroute._mapped_role(u.role, server) mapped
                         WHERE mapped IS NOT NULL ORDER BY 1));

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
               unnest(prefixroute._changed_tables(plan)) t JOIN pg_class c ON c.oid = t,
               prefixroute._users_of(t) u JOIN pg_roles r ON r.oid = u.role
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
