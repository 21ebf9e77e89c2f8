-- Where keys and prefixes belong.

CREATE FUNCTION prefixroute.slot_of(rule text, key text) RETURNS numeric
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_slot_of';
COMMENT ON FUNCTION prefixroute.slot_of IS 'a key''s slot; its remainder is slot mod modulus';

CREATE FUNCTION prefixroute.partition_of(tbl regclass, key text) RETURNS regclass
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_partition_of';
COMMENT ON FUNCTION prefixroute.partition_of IS 'the partition for a key, stored or not';

CREATE FUNCTION prefixroute.locate(tbl regclass, key text, OUT prefix text, OUT slot numeric,
                                   OUT modulus integer, OUT remainder integer,
                                   OUT partition regclass, OUT server name)
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    AS 'MODULE_PATHNAME', 'prefixroute_locate';
COMMENT ON FUNCTION prefixroute.locate IS 'each step from a key to its partition';

CREATE FUNCTION prefixroute.partitions_for(tbl regclass, prefix text) RETURNS SETOF regclass
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED ROWS 1
    AS 'MODULE_PATHNAME', 'prefixroute_partitions_for';
COMMENT ON FUNCTION prefixroute.partitions_for IS 'every leaf partition that can hold a prefix';

