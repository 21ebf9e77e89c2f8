-- isolate: a partition for one prefix, nearly to itself.
--
-- Its partition is halved again and again, and only the half with the prefix goes on, until
-- that has few rows of others.  A pin chooses the halves, and leaves the prefix's rows in the
-- partition that they are in, so they are copied just once.

-- The moduli above one, up to the limit, by the smallest steps that suit the table's others.
CREATE FUNCTION prefixroute._moduli_above(tbl regclass, modulus integer) RETURNS integer[]
    LANGUAGE sql STABLE STRICT PARALLEL RESTRICTED
    RETURN ARRAY(
        WITH RECURSIVE used AS MATERIALIZED (
            SELECT DISTINCT b.modulus AS m FROM prefixroute._bounds(tbl) b
        ), chain (m) AS (
            SELECT modulus
            UNION ALL
            SELECT chain.m * coalesce((SELECT min(factor) FROM generate_series(2, ratio) factor
                                        WHERE ratio % factor = 0), 2)
              FROM chain,
                   LATERAL (SELECT min(used.m) / chain.m FROM used WHERE used.m > chain.m) r (ratio)
             WHERE chain.m <= prefixroute._max_partitions())
        SELECT m FROM chain WHERE m <= prefixroute._max_partitions() ORDER BY m);

-- The smallest of the moduli at which some remainder within the prefix's partition has few
-- enough rows of others in each table, and the best such remainder.  Half the promised 1% leaves
-- room for the rows that are still to come.
CREATE FUNCTION prefixroute._choose_isolation(
        tbl regclass, rule prefixroute._rules, prefix text, base numeric, moduli integer[],
        OUT modulus integer, OUT remainder integer)
    LANGUAGE sql VOLATILE STRICT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp SET enable_partitionwise_aggregate = off
    SET enable_nestloop = off SET jit = off
BEGIN ATOMIC
    WITH counted AS MATERIALIZED (
        SELECT r.tbl AS member, c.slot, c.n
          FROM unnest(prefixroute._group_of(_choose_isolation.tbl)) one,
               prefixroute._routing(one) r, prefixroute.partitions_for(r.tbl, prefix) leaf,
               prefixroute._read_as_owner(leaf, format($query$
                   SELECT CASE WHEN %1$s.%2$I(t.%3$I::text) = %4$L THEN -1
                               ELSE coalesce(prefixroute._remainder(%5$s, t.%3$I::text, %6$s, -1), 0)
                          END, count(*)
                     FROM %7$s t GROUP BY 1
                   $query$, rule.schema::regnamespace, rule.name, r.key_column, prefix,
                   rule.hash_function, moduli[cardinality(moduli)], leaf)
               ) c (slot integer, n bigint)
    ), own AS (
        SELECT member, sum(n) AS n FROM counted WHERE slot = -1 GROUP BY member
    ), shares AS (
        SELECT m, slot % m AS r, member, sum(counted.n) AS others,
               sum(counted.n) / (sum(counted.n) + min(own.n)) AS share
          FROM counted LEFT JOIN own USING (member), unnest(moduli) m
         WHERE slot >= 0 GROUP BY 1, 2, 3)
    SELECT m, r
      FROM (SELECT m, generate_series((base % moduli[1])::integer, m - 1, moduli[1]) AS r
              FROM unnest(moduli) m) choices
      LEFT JOIN shares USING (m, r)
     WHERE EXISTS (SELECT FROM own WHERE own.member = _choose_isolation.tbl)
     GROUP BY m, r HAVING coalesce(max(share), 0) < 0.01
     ORDER BY coalesce(max(share), 0) >= 0.005 AND m > moduli[1], m, r <> base % m,
              coalesce(sum(others), 0), r
     LIMIT 1;
END;

CREATE FUNCTION prefixroute._plan_isolation(tbl regclass, prefix text,
                                            OUT steps prefixroute.step[],
                                            OUT requests prefixroute._request[])
    LANGUAGE plpgsql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
    SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    rule constant prefixroute._rules :=
        prefixroute._rule_to_change((prefixroute._routing(tbl)).opclass);
    action constant text := format('isolate prefix %L in table %s', left(prefix, 80), tbl);
    base numeric;
    home record;
    moduli integer[];
    chosen record;
    slot numeric;
    bounds record;
BEGIN
    PERFORM prefixroute._check_prefix(rule, prefix);
    base := prefixroute._base(rule.hash_function, prefix);
    SELECT b.modulus, b.remainder INTO home
      FROM prefixroute._bounds(tbl) b WHERE base % b.modulus = b.remainder;
    moduli := prefixroute._moduli_above(tbl, home.modulus);
    SELECT * INTO chosen FROM prefixroute._choose_isolation(tbl, rule, prefix, base, moduli);
    IF chosen.modulus IS NULL THEN
        RAISE EXCEPTION 'cannot %', action
            USING ERRCODE = 'object_not_in_prerequisite_state',
                  DETAIL = format('The prefix has no rows, or too few: even with a modulus of up '
                                  'to %s, others would have 1%% of its partition or more.',
                                  prefixroute._max_partitions()),
                  HINT = 'prefixroute.top_prefixes() lists the largest prefixes.';
    END IF;

    -- The pin keeps the high part of the prefix's hash, as those of rebalance do.
    slot := base - base % chosen.modulus + chosen.remainder;
    slot := CASE WHEN slot >= 18446744073709551616 THEN slot - chosen.modulus ELSE slot END;
    requests := prefixroute._changes_request(rule, jsonb_build_object(
        prefix, jsonb_strip_nulls(jsonb_build_object('span', 0, 'pin', nullif(slot, base)))));
    steps := ARRAY(SELECT (NULL, 'pin', NULL, prefix, NULL, NULL, 0, 0,
                           'slot ' || slot)::prefixroute.step WHERE slot <> base);

    -- At each modulus, the other parts of what held the prefix before; at the last, its own too.
    SELECT array_agg(m.modulus) AS moduli, array_agg(r) AS remainders INTO bounds
      FROM unnest(moduli[2:], moduli) m (modulus, before),
           generate_series(chosen.remainder % m.before, m.modulus - 1, m.before) r
     WHERE m.modulus <= chosen.modulus
       AND (r <> chosen.remainder % m.modulus OR m.modulus = chosen.modulus);
    IF bounds.moduli IS NOT NULL THEN
        requests := requests || prefixroute._new_request(
            'kind', 'reshape', 'action', action, 'tbl', tbl::oid::text,
            'replaces', ARRAY[home.modulus, home.remainder]::text,
            'moduli', bounds.moduli::text, 'remainders', bounds.remainders::text);
    END IF;
END
$$;

CREATE FUNCTION prefixroute.isolate(tbl regclass, prefix text, dry_run boolean DEFAULT false)
    RETURNS SETOF prefixroute.step
    LANGUAGE sql VOLATILE CALLED ON NULL INPUT PARALLEL UNSAFE
BEGIN ATOMIC
    SELECT prefixroute._begin_move(dry_run);
    SELECT s.* FROM prefixroute._plan_isolation(tbl, prefix) p,
                    prefixroute._numbered(p.steps || prefixroute._run_moves(p.requests, dry_run)) s;
END;
COMMENT ON FUNCTION prefixroute.isolate IS
    'gives one prefix a partition in which under 1% of the rows are others''';
