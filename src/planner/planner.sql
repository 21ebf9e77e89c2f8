-- What the planner puts into plans: see src/planner/README.

CREATE FUNCTION prefixroute._hint_holds(key text, slot internal) RETURNS boolean
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_hint_holds';

CREATE FUNCTION prefixroute._hint_hash(slot internal, seed bigint) RETURNS bigint
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_hint_hash';

-- hint.h says what the arguments are.
CREATE FUNCTION prefixroute._hint_slot(spec internal, probe oid, arm integer, arms integer,
                                       value "any", upper text) RETURNS bigint
    LANGUAGE c STABLE CALLED ON NULL INPUT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_hint_slot';

CREATE FUNCTION prefixroute._hint_for_support(internal) RETURNS internal
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_hint_for_support';

-- Volatile and not strict, so that only its support function ever simplifies it.
CREATE FUNCTION prefixroute._hint_for(relid internal, key "any", hint boolean) RETURNS boolean
    LANGUAGE c VOLATILE CALLED ON NULL INPUT PARALLEL SAFE
    SUPPORT prefixroute._hint_for_support
    AS 'MODULE_PATHNAME', 'prefixroute_hint_holds';

CREATE FUNCTION prefixroute._range_start(pattern text, is_regex boolean) RETURNS text
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_range_start';

CREATE FUNCTION prefixroute._range_end(head text) RETURNS bytea
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_range_end';

CREATE FUNCTION prefixroute._range_tail(head text) RETURNS text
    LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_range_tail';

CREATE FUNCTION prefixroute._fixed_prefix(kind internal, probe oid, value text, upper text)
    RETURNS text LANGUAGE c STABLE STRICT PARALLEL SAFE
    AS 'MODULE_PATHNAME', 'prefixroute_fixed_prefix';

