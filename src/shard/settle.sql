-- The end of a step between servers, on a shard: its seal, the decision, and the cleaning up.

CREATE FUNCTION prefixroute._refuse_write_to_sealed() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RAISE EXCEPTION 'partition % is being moved', TG_RELID::regclass
        USING ERRCODE = 'undefined_table', HINT = 'Fetch the routing map again.';
END
$$;

-- A sealed shard's new leaves are not attached yet, and would not follow a change to their table.
CREATE FUNCTION prefixroute._refuse_change_to_sealed() RETURNS event_trigger
    LANGUAGE plpgsql
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tbl regclass;
BEGIN
    IF current_setting('prefixroute_feed.moving', true) = 'on' THEN
        RETURN;
    END IF;
    SELECT t INTO tbl
      FROM pg_event_trigger_ddl_commands() c
      LEFT JOIN pg_index i ON c.classid = 'pg_class'::regclass AND i.indexrelid = c.objid
      LEFT JOIN pg_constraint k ON c.classid = k.tableoid AND k.oid = c.objid,
           prefixroute._jobs j, unnest(j.tables) t
     WHERE j.part->>'state' = 'sealed' AND t = coalesce(i.indrelid, k.conrelid, c.objid);
    IF FOUND THEN
        RAISE EXCEPTION 'cannot change table % in the midst of a move''s swap', tbl
            USING ERRCODE = 'object_in_use',
                  HINT = 'Call prefixroute.resume_move() or cancel_move() on the coordinator.';
    END IF;
END
$$;

CREATE FUNCTION prefixroute._drop_seal_ddl(leaf text) RETURNS text
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
    RETURN 'DROP TRIGGER IF EXISTS prefixroute_sealed ON ' || leaf
           || '; DROP TRIGGER IF EXISTS prefixroute_sealed_truncate ON ' || leaf;

-- Once this commits, the shard can go either way: its old leaves have lost their names and take
-- no writes, and its new ones are complete.  One that gets leaves tries its switch, so that no
-- fault is left for after the decision.  The locks last until then, or until the session ends.
CREATE FUNCTION prefixroute._seal_part(token text) RETURNS boolean
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    job constant prefixroute._jobs := prefixroute._job_of_part(token);
BEGIN
    PERFORM prefixroute._run(ARRAY(
        SELECT format($ddl$
                   ALTER TABLE %I.%I RENAME TO %s;
                   CREATE TRIGGER prefixroute_sealed BEFORE INSERT OR UPDATE OR DELETE ON %4$s
                       FOR EACH ROW EXECUTE FUNCTION prefixroute._refuse_write_to_sealed();
                   CREATE TRIGGER prefixroute_sealed_truncate BEFORE TRUNCATE ON %4$s
                       EXECUTE FUNCTION prefixroute._refuse_write_to_sealed();
                   ALTER TABLE %4$s ENABLE ALWAYS TRIGGER prefixroute_sealed,
                                    ENABLE ALWAYS TRIGGER prefixroute_sealed_truncate
                   $ddl$, o.schema, o.name, prefixroute._sealed_name(o, false),
                   prefixroute._sealed_name(o))
          FROM prefixroute._own_leaves(job.part, 'old') o));
    IF EXISTS (SELECT FROM prefixroute._own_leaves(job.part, 'new')) THEN
        BEGIN
            PERFORM prefixroute._switch_part(token);
            RAISE SQLSTATE 'PR000';
        EXCEPTION WHEN SQLSTATE 'PR000' THEN
            NULL;
        END;
    END IF;
    EXECUTE format($ddl$
        CREATE EVENT TRIGGER prefixroute_sealed_%s ON ddl_command_end
            WHEN TAG IN ('ALTER TABLE', 'CREATE INDEX')
            EXECUTE FUNCTION prefixroute._refuse_change_to_sealed();
        ALTER EVENT TRIGGER prefixroute_sealed_%1$s ENABLE ALWAYS
        $ddl$, job.id);
    PERFORM prefixroute._hold_part_locks(token, true),
            set_config('idle_session_timeout', '30s', false);
    PERFORM prefixroute._record_part(job.schema, job.part || '{"state": "sealed"}');
    RETURN true;
END
$$;

-- Carries out the coordinator's decision on a shard.  Returns false if the locks were not free.
CREATE FUNCTION prefixroute._settle_part(token text, is_decided boolean) RETURNS boolean
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    job prefixroute._jobs;
BEGIN
    PERFORM prefixroute._await_part(token), set_config('idle_session_timeout', '0', false);
    job := prefixroute._job_of_part(token);
    IF job.part->>'state' = (CASE WHEN is_decided THEN 'open' ELSE 'switched' END) THEN
        RAISE EXCEPTION 'this shard''s part of the move contradicts its coordinator'
            USING ERRCODE = 'data_corrupted',
                  DETAIL = 'One of them has lost a commit, as a restore or a failover can cause.',
                  HINT = format('The move''s tables are kept in schema %s.',
                                job.schema::regnamespace);
    ELSIF job.part->>'state' IS DISTINCT FROM 'sealed' THEN
        RETURN true;
    ELSIF NOT prefixroute._lock_part(token, 'settle') THEN
        RETURN false;
    END IF;
    EXECUTE format('DROP EVENT TRIGGER IF EXISTS prefixroute_sealed_%s', job.id);
    IF is_decided THEN
        PERFORM prefixroute._switch_part(token);
        PERFORM prefixroute._hold_part_locks(token, false);
        RETURN true;
    END IF;
    PERFORM prefixroute._run(ARRAY(
        SELECT format('%s; ALTER TABLE %s RENAME TO %I', prefixroute._drop_seal_ddl(leaf), leaf,
                      o.name)
          FROM prefixroute._own_leaves(job.part, 'old') o, prefixroute._sealed_name(o) leaf));
    PERFORM prefixroute._record_part(job.schema, job.part || '{"state": "open"}');
    RETURN true;
END
$$;

-- Makes plain tables of a switched part's old leaves, so that they outlast it, and names them.
CREATE FUNCTION prefixroute._keep_part(token text) RETURNS text[]
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET client_min_messages = warning
AS $$
DECLARE
    job constant prefixroute._jobs := prefixroute._job_of_part(token);
    old record;
    kept text[] := '{}'::text[];
BEGIN
    FOR old IN SELECT c.oid::regclass AS leaf, c.relnamespace = job.schema AS is_retired,
                      r.value->>0 AS schema, r.value->>1 AS name
                 FROM jsonb_each(job.part->'retired') r JOIN pg_class c ON c.oid = r.key::oid
                ORDER BY 3, 4
    LOOP
        IF old.is_retired THEN
            EXECUTE prefixroute._drop_seal_ddl(old.leaf::text);
            PERFORM prefixroute._let_into_dumps(old.leaf);
            EXECUTE format('ALTER TABLE %s SET SCHEMA %I', old.leaf, old.schema);
            EXECUTE format('ALTER TABLE %s RENAME TO %I', old.leaf, prefixroute._free_name(
                quote_ident(old.schema)::regnamespace, old.name, '_kept'));
        END IF;
        kept := kept || old.leaf::text;
    END LOOP;
    RETURN kept;
END
$$;

-- Drops what is left of a settled part, and the tables that have no partition here any more.
-- Returns false if the locks were not free.
CREATE FUNCTION prefixroute._end_part(token text) RETURNS boolean
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET jit = off
AS $$
DECLARE
    job prefixroute._jobs;
BEGIN
    PERFORM prefixroute._await_part(token);
    job := prefixroute._job_of_part(token);
    IF job.id IS NULL THEN
        RETURN true;
    ELSIF job.part->>'state' = 'sealed' THEN
        RAISE EXCEPTION 'this shard''s part of the move is not settled'
            USING ERRCODE = 'object_not_in_prerequisite_state';
    ELSIF NOT prefixroute._close_part(token) THEN
        RETURN false;
    END IF;
    BEGIN
        PERFORM prefixroute._run(ARRAY(
            SELECT 'DROP TABLE ' || string_agg(t::text, ', ')
              FROM unnest(prefixroute._changed_tables(job.part)) t
             WHERE NOT EXISTS (SELECT FROM pg_inherits i WHERE i.inhparent = t)
            HAVING count(*) > 0));
    EXCEPTION WHEN dependent_objects_still_exist THEN
        NULL;  -- they stay, empty, for the sake of the views on them
    END;
    RETURN true;
END
$$;
