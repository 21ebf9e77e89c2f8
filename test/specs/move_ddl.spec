# A move's locks do not stop GRANT, REVOKE or a change to a function, so it must keep those
# that commit while it waits to swap.
setup
{
    CREATE TABLE t (key text PRIMARY KEY) PARTITION BY HASH (key prefixroute.prefix_ops);
    SELECT prefixroute.create_partitions('t', 1);
    CREATE FUNCTION edition() RETURNS integer LANGUAGE sql RETURN (SELECT 1 FROM t);
    INSERT INTO t VALUES ('t1:1');
    GRANT SELECT ON t, t_p1_0 TO PUBLIC;
}
teardown { DROP FUNCTION edition; DROP TABLE t; }

session mover
setup { SET client_min_messages = warning; }
step resize { SELECT count(*) > 0 AS moved FROM prefixroute.resize('t', 2); }
step convert { SELECT count(*) > 0 AS moved FROM prefixroute.convert_table('t', 'key', 'loose_prefix', 2); }
step check
{
    SELECT relid, has_table_privilege('public', relid, 'SELECT') AS readable, edition()
      FROM pg_partition_tree('t') ORDER BY relid::text;
}

session client
step read { BEGIN; TABLE t; }
step revoke { REVOKE SELECT ON t, t_p1_0 FROM PUBLIC; }
step replace { CREATE OR REPLACE FUNCTION edition() RETURNS integer LANGUAGE sql RETURN (SELECT 2 FROM t); }
step commit { COMMIT; }

permutation read resize revoke replace commit check
permutation read convert revoke replace commit check
