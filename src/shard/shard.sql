-- Tables whose partitions are on other servers.
--
-- Each foreign table names one leaf on its shard, and that leaf is a partition there too, with
-- the same bounds.  Core checks no bound on a foreign table, so the shard's is what refuses an
-- UPDATE that takes a key elsewhere.

-- Dumps of shards name this function, so it must stay.
CREATE FUNCTION prefixroute.hash_remainder(hash bigint, modulus integer) RETURNS integer
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE AS 'MODULE_PATHNAME', 'prefixroute_hash_remainder';
COMMENT ON FUNCTION prefixroute.hash_remainder IS 'the remainder for a result of a rule''s hash function';

CREATE FUNCTION prefixroute._current_body(tbl regclass) RETURNS text
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'prefixroute_current_body';

CREATE FUNCTION prefixroute._sharding_obstacles(tbl regclass) RETURNS text[]
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN ARRAY(
        SELECT format('Index %s is unique, which a table with foreign partitions does not allow.  %s',
                      i.indexrelid::regclass, CASE WHEN i.indisprimary THEN 'Each shard gets a primary key on the key.'
                                                   ELSE 'Create it on the shards afterwards.' END)
          FROM pg_index i WHERE i.indrelid = tbl AND (i.indisunique OR i.indisexclusion)
        UNION ALL
        SELECT format('Constraint %I is a foreign key, which a table with foreign partitions does not allow.', k.conname)
          FROM pg_constraint k WHERE k.conrelid = tbl AND k.contype = 'f'
        UNION ALL
        SELECT format('Table %s is a partition, and shards would not check its bounds.', tbl)
          FROM pg_class c WHERE c.oid = tbl AND c.relispartition
        UNION ALL
        SELECT prefixroute._faults(ARRAY[tbl], 'not logged'));

-- How a shard's rule and table differ from the coordinator's, as far as it has them.
CREATE FUNCTION prefixroute._survey_shard(tbl regclass, server text,
                                          OUT has_rule boolean, OUT has_table boolean, OUT problems text[])
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    routing constant prefixroute._routed := prefixroute._routing(tbl);
    rule constant text := format('rule %s.%I', routing.rule_schema::regnamespace, routing.rule_name);
    there constant jsonb := prefixroute._ask(server, format(
        'SELECT jsonb_strip_nulls(jsonb_build_object(''table'', prefixroute._shard_facts(to_regclass(%L)), ''rule'', '
        '(SELECT body::jsonb FROM prefixroute._rules WHERE schema = to_regnamespace(%L) AND name = %L)))',
        tbl, routing.rule_schema::regnamespace, routing.rule_name))::jsonb;
BEGIN
    has_rule := there ? 'rule';
    has_table := there ? 'table';
    problems := CASE WHEN has_rule THEN prefixroute._differences(
                         server, jsonb_build_object(rule, prefixroute._current_body(tbl)::jsonb),
                         jsonb_build_object(rule, there->'rule')) ELSE '{}' END
                || prefixroute._differences(server, prefixroute._shard_facts(tbl, server), there->'table');
END
$$;

-- An expression for the remainder of a row's key.  "qualifier" is empty, or such as "NEW.".
CREATE FUNCTION prefixroute._remainder_sql(tbl regclass, qualifier text, modulus integer)
    RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN (SELECT format('prefixroute.hash_remainder(%s.%I(%s%I::text, 0::bigint), %s)',
                          r.rule_schema::regnamespace, r.rule_name || '_hash', qualifier,
                          r.key_column, modulus)
              FROM prefixroute._routing(tbl) r);

-- The CHECK that admits the rows of a server's partitions, or with NULL of this database's.  It
-- marks the table as a shard's, and holds even if someone adds a partition there.
CREATE FUNCTION prefixroute._shard_check_ddl(tbl regclass, server text) RETURNS text
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
    RETURN (
        SELECT format('ALTER TABLE %s ADD CONSTRAINT prefixroute_shard '
                      'CHECK (%s = ANY (%L::integer[]))',
                      tbl, prefixroute._remainder_sql(tbl, '', coalesce(min(b.greatest), 1)),
                      coalesce(array_agg(x ORDER BY x), '{}'))
          FROM (SELECT *, max(modulus) OVER () AS greatest FROM prefixroute._bounds(tbl)) b,
               generate_series(b.remainder, b.greatest - 1, b.modulus) x
         WHERE b.server IS NOT DISTINCT FROM _shard_check_ddl.server);

CREATE FUNCTION prefixroute._shard_ddl(tbl regclass, server text, has_rule boolean) RETURNS text
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
    RETURN (
        SELECT concat(
            CASE WHEN NOT has_rule
                 THEN format('SELECT prefixroute._ensure_schema(%L); SELECT prefixroute._create_rule(%L, %1$L, %3$L); ',
                             n.nspname, quote_ident(r.rule_name), prefixroute._current_body(tbl)) END,
            prefixroute._remote_table_ddl(tbl, quote_ident(r.key_column), true),
            prefixroute._shard_check_ddl(tbl, server), '; ',
            (SELECT string_agg(format('CREATE TABLE %s PARTITION OF %s FOR VALUES WITH (MODULUS %s, REMAINDER %s)',
                                      (prefixroute._stored_name(o.partition)).qualified, tbl, o.modulus, o.remainder), '; ')
               FROM prefixroute._bounds(tbl) o WHERE o.server = _shard_ddl.server))
          FROM prefixroute._routing(tbl) r JOIN pg_namespace n ON n.oid = r.rule_schema);

-- postgres_fdw sends a function to a server only if its extension is listed there.
CREATE FUNCTION prefixroute._list_extension(server text) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    listed text;
    is_owner boolean;
    statement text;
BEGIN
    SELECT prefixroute._option(s.srvoptions, 'extensions'), pg_has_role(s.srvowner, 'USAGE')
      INTO listed, is_owner FROM pg_foreign_server s WHERE s.srvname = server;
    IF listed ~* '(^|,)\s*"?prefixroute"?\s*(,|$)' THEN
        RETURN;
    END IF;
    statement := format('ALTER SERVER %I OPTIONS (%s extensions %L)', server,
                        CASE WHEN listed IS NULL THEN 'ADD' ELSE 'SET' END,
                        concat_ws(', ', nullif(btrim(listed), ''), 'prefixroute'));
    IF is_owner THEN
        EXECUTE statement;
    ELSE
        RAISE WARNING 'server "%" does not list prefixroute in its option "extensions"', server
            USING DETAIL = 'Conditions, joins and aggregates on a rule''s function will run on the coordinator.',
                  HINT = format('Its owner can run: %s;', statement);
    END IF;
END
$$;

-- Gives the shards their side of a table whose foreign partitions exist.  Shards commit before
-- the coordinator does, so a table that one already has, and that agrees, is taken as it is.
CREATE FUNCTION prefixroute._create_shards(tbl regclass) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    action constant text := format('shard table %s', tbl);
    servers constant text[] := prefixroute._servers(tbl);
    server text;
    shard record;
    problems text[] := '{}'::text[];
    targets text[] := '{}'::text[];
    scripts text[] := '{}'::text[];
BEGIN
    PERFORM prefixroute._require_fit_servers(action, servers, tbl);
    FOREACH server IN ARRAY servers LOOP
        shard := prefixroute._survey_shard(tbl, server);
        problems := problems || shard.problems;
        IF NOT shard.has_table THEN
            targets := targets || server;
            scripts := scripts || prefixroute._shard_ddl(tbl, server, shard.has_rule);
        ELSIF cardinality(shard.problems) = 0 THEN
            RAISE NOTICE 'server "%" already has table %, which keeps its rows', server, tbl;
        END IF;
    END LOOP;
    PERFORM prefixroute._refuse(action, problems);
    PERFORM prefixroute._list_extension(s) FROM unnest(servers) s;
    PERFORM FROM prefixroute._remote(targets, scripts);
    EXECUTE format('ALTER TABLE ONLY %s ADD PRIMARY KEY (%I)',
                   tbl, (prefixroute._routing(tbl)).key_column);
END
$$;

-- The servers of a table that its owner is about to work on.
CREATE FUNCTION prefixroute._shards_of(tbl regclass) RETURNS text[]
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM prefixroute._routing(tbl), prefixroute._require_owner(tbl);
    IF cardinality(prefixroute._servers(tbl)) = 0 THEN
        RAISE EXCEPTION 'table % is not sharded', tbl
            USING ERRCODE = 'wrong_object_type',
                  HINT = 'A sharded table gets its partitions from prefixroute.create_partitions(servers => ...).';
    END IF;
    RETURN prefixroute._check_servers(prefixroute._servers(tbl));
END
$$;

-- The command sees the caller's search path.
CREATE FUNCTION prefixroute.for_each_shard(tbl regclass, command text)
    RETURNS TABLE (server text, result text)
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT prefixroute._require('command', command);
    SELECT servers[r.ordinal], r.result
      FROM prefixroute._shards_of(tbl) servers,
           prefixroute._remote(servers, array_fill(format('SELECT prefixroute._run_command(%L)', command),
                                                   ARRAY[cardinality(servers)]), current_setting('search_path')) r;
END;
COMMENT ON FUNCTION prefixroute.for_each_shard IS 'runs a command on each server that holds a part of a table';

-- Runs a query for each foreign leaf, on its shard.  "call" is a format
-- whose arguments are the leaf's name there and "argument".
CREATE FUNCTION prefixroute._on_shard_leaves(leaves regclass[], call text, argument text, path text)
    RETURNS TABLE (leaf regclass, result text)
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT prefixroute._check_servers(array_agg(DISTINCT prefixroute._server_of(l))) FROM unnest(leaves) l;
    SELECT leaves[r.ordinal], r.result
      FROM (SELECT array_agg(prefixroute._server_of(l.leaf) ORDER BY l.n),
                   array_agg(format(call, (prefixroute._stored_name(l.leaf)).qualified, argument) ORDER BY l.n)
              FROM unnest(leaves) WITH ORDINALITY l (leaf, n)) c (servers, commands),
           prefixroute._remote(c.servers, c.commands, path) r;
END;

-- A shard carries out a foreign key's actions by itself.  These are the coordinator's triggers that
-- would miss them.  The actions are given as in pg_constraint.
CREATE FUNCTION prefixroute._missed_actions(tbl regclass, foreign_key text, on_delete text,
                                            on_update text)
    RETURNS TABLE (trigger oid, problem text)
    LANGUAGE sql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
BEGIN ATOMIC
    SELECT t.oid, format('Trigger %I on %s would miss the changes that %s makes on a shard.',
                         t.tgname, t.tgrelid::regclass,
                         coalesce('foreign key ' || quote_ident(foreign_key), 'the foreign key'))
      FROM pg_trigger t JOIN pg_proc f ON f.oid = t.tgfoid,
           (VALUES (8, 16)) tgtype_bit (for_delete, for_update)
     WHERE t.tgrelid IN (SELECT tbl UNION ALL SELECT b.partition FROM prefixroute._bounds(tbl) b
                                               WHERE b.server IS NOT NULL)
       AND t.tgparentid = 0 AND NOT t.tgisinternal
       AND f.pronamespace <> 'prefixroute'::regnamespace
       AND (t.tgtype & for_delete <> 0 AND on_delete = 'c'
            OR t.tgtype & for_update <> 0
               AND (on_delete IN ('n', 'd') OR on_update IN ('c', 'n', 'd')));
END;

-- A foreign key cannot reach another server, so it needs each prefix to stay on one.
CREATE FUNCTION prefixroute._add_shard_foreign_key(child regclass, fk_column name, parent regclass, action text)
    RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    servers constant text[] := prefixroute._shards_of(child);
    code constant text := CASE action WHEN 'NO ACTION' THEN 'a' WHEN 'RESTRICT' THEN 'r'
                                      WHEN 'CASCADE' THEN 'c' WHEN 'SET NULL' THEN 'n' ELSE 'd' END;
BEGIN
    PERFORM prefixroute._refuse(format('add a foreign key to %s', child), ARRAY(
        SELECT 'The rule has a span, so a row and its parent can be on different servers.'
         WHERE prefixroute._current_body(child)::jsonb @? '$.**.span ? (@ > 0)'
        UNION ALL
        SELECT format('Partition %s is not on a shard.', b.partition)
          FROM prefixroute._bounds(child) b WHERE b.server IS NULL
        UNION ALL
        SELECT m.problem FROM prefixroute._missed_actions(child, NULL, code, 'a') m
        UNION ALL
        SELECT format('It needs the REFERENCES privilege on %s.', parent)
         WHERE NOT has_column_privilege(parent, (prefixroute._routing(parent)).key_column, 'REFERENCES')));

    -- A shard that has both constraints got them from a call that failed later.
    PERFORM FROM prefixroute._remote(servers, array_fill(format($query$
        SELECT prefixroute.add_foreign_key(%1$L, %2$L, %3$L, %4$L)
         WHERE NOT EXISTS (
            SELECT FROM pg_constraint k JOIN pg_attribute a ON a.attrelid = k.conrelid AND k.conkey = ARRAY[a.attnum]
             WHERE k.conrelid = %1$L::regclass AND k.confrelid = %3$L::regclass AND a.attname = %2$L
               AND k.confdeltype = %5$L
               AND (%6$L OR EXISTS (SELECT FROM pg_constraint c WHERE c.conrelid = k.conrelid AND c.conname = %7$L::name)))
        $query$, child, fk_column, parent, action, code,
        fk_column = (prefixroute._routing(child)).key_column, fk_column || '_same_prefix'),
        ARRAY[cardinality(servers)]));
END
$$;

-- The sizes of foreign leaves.  A role that can read them may yet be unable to use dblink.
CREATE FUNCTION prefixroute._shard_sizes(tbl regclass) RETURNS TABLE (leaf regclass, bytes bigint)
    LANGUAGE plpgsql STABLE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    leaves constant regclass[] := ARRAY(
        SELECT l FROM prefixroute._leaves(tbl) l JOIN pg_foreign_table f ON f.ftrelid = l);
BEGIN
    IF cardinality(leaves) > 0 THEN
        RETURN QUERY SELECT s.leaf, s.result::bigint FROM prefixroute._on_shard_leaves(
            leaves, 'SELECT pg_total_relation_size(%L)', '', 'pg_catalog') s;
    END IF;
EXCEPTION WHEN insufficient_privilege OR prohibited_sql_statement_attempted OR wrong_object_type
            OR object_not_in_prerequisite_state OR undefined_object THEN
    RETURN;
END
$$;
