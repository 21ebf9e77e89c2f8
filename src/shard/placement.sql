-- shard_table, move_partition and rebalance_shards: which partition goes to which server.
--
-- A procedure that commits cannot pin its search path, so every name in those is qualified.

-- As _check_servers(), but a NULL stands for this database.
CREATE FUNCTION prefixroute._check_places(servers text[]) RETURNS text[]
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    places constant text[] := ARRAY(SELECT unnest(servers));
    named constant text[] := array_remove(places, NULL);
BEGIN
    PERFORM prefixroute._require('servers', servers);
    IF cardinality(places) > cardinality(named) + 1 THEN
        RAISE EXCEPTION 'the coordinator is named twice'
            USING ERRCODE = 'invalid_parameter_value', HINT = 'Give at most one NULL.';
    ELSIF named <> '{}' OR places = '{}' THEN
        PERFORM prefixroute._check_servers(named);
    END IF;
    RETURN places;
END
$$;

-- Checks the table of a call, and returns the start of its request.
CREATE FUNCTION prefixroute._new_placement(action text, tbl regclass) RETURNS prefixroute._request
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM prefixroute._routing(tbl), prefixroute._require_transfer_rights(action);
    IF NOT EXISTS (SELECT FROM prefixroute._bounds(tbl)) THEN
        RAISE EXCEPTION 'table % has no partitions', tbl
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  HINT = 'prefixroute.create_partitions(servers => ...) creates them on shards.';
    END IF;
    RETURN prefixroute._new_request('kind', 'place', 'action', action, 'tbl', tbl::oid::text);
END
$$;

-- The partitions take the servers in turn.  Those that are on a shard already stay there.
CREATE FUNCTION prefixroute._sharding_request(tbl regclass, servers text[])
    RETURNS prefixroute._request
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    request prefixroute._request := prefixroute._new_placement(format('shard table %s', tbl), tbl);
    places constant text[] := prefixroute._check_places(servers);
BEGIN
    SELECT array_agg(b.modulus ORDER BY b.n), array_agg(b.remainder ORDER BY b.n),
           array_agg(coalesce(b.server::text, places[1 + b.n % cardinality(places)]) ORDER BY b.n)
      INTO request.moduli, request.remainders, request.servers
      FROM (SELECT *, row_number() OVER (ORDER BY remainder) - 1 AS n
              FROM prefixroute._bounds(tbl)) b;
    IF cardinality(places) > cardinality(request.moduli) THEN
        RAISE EXCEPTION 'cannot spread % partitions over % servers', cardinality(request.moduli),
                        cardinality(places)
            USING ERRCODE = 'invalid_parameter_value',
                  HINT = 'prefixroute.resize_concurrently() gives the table more partitions.';
    ELSIF NOT array_remove(request.servers, NULL) @> array_remove(places, NULL) THEN
        RAISE EXCEPTION 'table % is sharded already', tbl
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  HINT = 'prefixroute.rebalance_shards() adds and drains servers.';
    END IF;
    RETURN request;
END
$$;

CREATE FUNCTION prefixroute._partition_request(leaf regclass, server text)
    RETURNS prefixroute._request
    LANGUAGE plpgsql STABLE CALLED ON NULL INPUT PARALLEL RESTRICTED
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tbl constant regclass := (SELECT r.tbl FROM prefixroute._routed r
                               WHERE r.tbl = prefixroute._parent_of(leaf));
    request prefixroute._request;
BEGIN
    PERFORM prefixroute._require('leaf', leaf);
    IF tbl IS NULL THEN
        RAISE EXCEPTION '% is not a partition of a prefix-routed table', leaf
            USING ERRCODE = 'wrong_object_type',
                  HINT = 'prefixroute.partition_of() names the partition that holds a key.';
    END IF;
    request := prefixroute._new_placement(format('move partition %s', leaf), tbl);
    request.servers := prefixroute._check_places(ARRAY[server]);
    SELECT ARRAY[b.modulus], ARRAY[b.remainder] INTO request.moduli, request.remainders
      FROM prefixroute._bounds(tbl) b WHERE b.partition = leaf;
    RETURN request;
END
$$;

-- Each of a table's partitions, with the size on disk of its whole family's.
CREATE FUNCTION prefixroute._family_sizes(tbl regclass)
    RETURNS TABLE (leaf regclass, modulus integer, remainder integer, server text, bytes bigint)
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT (min(b.partition) FILTER (WHERE t = tbl))::regclass, b.modulus, b.remainder,
           b.server::text,
           sum(prefixroute._on_server(b.server, format(
               'SELECT pg_catalog.pg_total_relation_size(%L)',
               (prefixroute._stored_name(b.partition)).qualified))::bigint)::bigint
      FROM unnest(prefixroute._group_of(tbl)) t, prefixroute._bounds(t) b
     GROUP BY b.modulus, b.remainder, b.server;
END;

-- Gives each partition, of these sizes, one of "count" places.  "homes" has the place that each is
-- in, or NULL for those that must leave, which go to the emptiest place, largest first.  Then the
-- emptiest place takes the partition that evens things most, for as long as that is worth a copy:
-- the gap is over a tenth of the mean, and the partition closes at least a part of it.
CREATE FUNCTION prefixroute._even_out(sizes bigint[], homes integer[], count integer)
    RETURNS integer[]
    LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    mean constant numeric := (SELECT sum(s) FROM unnest(sizes) s) / count;
    loads numeric[] := ARRAY(
        SELECT (SELECT coalesce(sum(p.size), 0) FROM unnest(sizes, homes) p (size, home)
                 WHERE p.home = place) FROM generate_series(1, count) place);
    emptiest integer;
    chosen integer;
BEGIN
    LOOP
        SELECT l.place INTO emptiest FROM unnest(loads) WITH ORDINALITY l (load, place)
         ORDER BY l.load, l.place LIMIT 1;
        SELECT p.n INTO chosen
          FROM unnest(sizes, homes) WITH ORDINALITY p (size, home, n),
               LATERAL (SELECT loads[p.home] - loads[emptiest]) g (gap)
         WHERE p.home IS NULL OR g.gap > mean / 10 AND p.size > 0 AND p.size < g.gap * 0.8
         ORDER BY p.size * (g.gap - p.size) DESC NULLS FIRST, p.size DESC, p.n LIMIT 1;
        EXIT WHEN chosen IS NULL;
        IF homes[chosen] IS NOT NULL THEN
            loads[homes[chosen]] := loads[homes[chosen]] - sizes[chosen];
        END IF;
        loads[emptiest] := loads[emptiest] + sizes[chosen];
        homes[chosen] := emptiest;
    END LOOP;
    RETURN homes;
END
$$;

CREATE FUNCTION prefixroute._evening_request(tbl regclass, servers text[])
    RETURNS prefixroute._request
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    request prefixroute._request :=
        prefixroute._new_placement(format('rebalance the shards of table %s', tbl), tbl);
    places constant text[] := prefixroute._check_places(servers);
    homes integer[];
BEGIN
    SELECT array_agg(s.modulus), array_agg(s.remainder),
           prefixroute._even_out(array_agg(s.bytes), array_agg(array_position(places, s.server)),
                                 cardinality(places))
      INTO request.moduli, request.remainders, homes
      FROM (SELECT * FROM prefixroute._family_sizes(tbl) ORDER BY remainder) s;
    request.servers := ARRAY(SELECT places[h] FROM unnest(homes) h);
    RETURN request;
END
$$;

-- A dry run: raises what the move would, and tells each of its steps.
CREATE FUNCTION prefixroute._tell_placement(request prefixroute._request) RETURNS void
    LANGUAGE plpgsql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    family constant text := array_to_string(prefixroute._group_of(request.tbl), ', ');
    step record;
BEGIN
    PERFORM prefixroute._describe_transfers('', request.tbl, ARRAY[request]);
    FOR step IN
        SELECT s.*, w.server AS target
          FROM unnest(request.moduli, request.remainders, request.servers)
               WITH ORDINALITY w (modulus, remainder, server, n)
          JOIN prefixroute._family_sizes(request.tbl) s USING (modulus, remainder)
         WHERE s.server IS DISTINCT FROM w.server ORDER BY w.n
    LOOP
        RAISE NOTICE 'would move % from % to %', step.leaf,
                     coalesce('server ' || quote_ident(step.server), 'the coordinator'),
                     coalesce('server ' || quote_ident(step.target), 'the coordinator')
            USING DETAIL = format('Modulus %s, remainder %s of %s: %s.', step.modulus,
                                  step.remainder, family, pg_size_pretty(step.bytes));
    END LOOP;
    IF NOT FOUND THEN
        RAISE NOTICE 'no partition would move';
    END IF;
END
$$;

CREATE PROCEDURE prefixroute._place(kind text, request prefixroute._request, dry_run boolean)
    LANGUAGE plpgsql
AS $$
BEGIN
    PERFORM prefixroute._require('dry_run', dry_run);
    IF dry_run THEN
        PERFORM prefixroute._tell_placement(request);
    ELSE
        CALL prefixroute._start_job(kind, request.tbl, ARRAY[request]::pg_catalog.text);
    END IF;
END
$$;

CREATE PROCEDURE prefixroute.shard_table(tbl regclass, servers text[],
                                         dry_run boolean DEFAULT false)
    LANGUAGE plpgsql
AS $$
BEGIN
    CALL prefixroute._place('shard_table', prefixroute._sharding_request(tbl, servers), dry_run);
END
$$;
COMMENT ON PROCEDURE prefixroute.shard_table IS
    'spreads a table and those colocated with it over servers, while writes go on';

CREATE PROCEDURE prefixroute.move_partition(leaf regclass, server text,
                                            dry_run boolean DEFAULT false)
    LANGUAGE plpgsql
AS $$
BEGIN
    CALL prefixroute._place('move_partition', prefixroute._partition_request(leaf, server),
                            dry_run);
END
$$;
COMMENT ON PROCEDURE prefixroute.move_partition IS
    'moves a partition and its colocated ones to a server, or with NULL to the coordinator';

CREATE PROCEDURE prefixroute.rebalance_shards(tbl regclass, servers text[],
                                              dry_run boolean DEFAULT false)
    LANGUAGE plpgsql
AS $$
BEGIN
    CALL prefixroute._place('rebalance_shards', prefixroute._evening_request(tbl, servers),
                            dry_run);
END
$$;
COMMENT ON PROCEDURE prefixroute.rebalance_shards IS
    'evens out a table over exactly these servers, by size, while writes go on';
