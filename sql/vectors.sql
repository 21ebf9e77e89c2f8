-- Routing format 1.  These values can never change.  NULL stands for a refused key.
CREATE SCHEMA vectors;
SET search_path = vectors;
CREATE TABLE vector (options jsonb, key text, prefix text, slot numeric, of_16 int, of_113 int);
INSERT INTO vector VALUES
('{}', 'acme:order:1', 'acme', 4948779126678378721, 1, 41),
('{}', 'acme:order:2', 'acme', 4948779126678378721, 1, 41),
('{}', 'acme:', 'acme', 4948779126678378721, 1, 41),
('{}', 'globex:1', 'globex', 1451303885184493359, 15, 14),
('{}', ':x', '', 3244421341483603138, 2, 56),
('{}', ':', '', 3244421341483603138, 2, 56),
('{}', 'Acme:1', 'Acme', 17477921049428870612, 4, 99),
('{}', ' acme :1', ' acme ', 447800053324720624, 0, 18),
('{}', 'müller:1', 'müller', 16531733211666214876, 12, 39),
('{}', '東京:1', '東京', 5087795124118550966, 6, 70),
('{}', 'a:b:c', 'a', 16629034431890738719, 15, 98),
('{}', 'acme', NULL, NULL, NULL, NULL),
('{}', '', NULL, NULL, NULL, NULL),
('{}', repeat('p', 17) || ':1', repeat('p', 17), 14264817658163787630, 14, 8),
('{}', repeat('p', 129) || ':1', repeat('p', 129), 13281371791961638603, 11, 82),
('{}', repeat('p', 241) || ':1', repeat('p', 241), 15073735692368994169, 9, 93),
('{"missing": "whole_key"}', 'acme', 'acme', 4948779126678378721, 1, 41),
('{"missing": "whole_key"}', 'acme:1', 'acme', 4948779126678378721, 1, 41),
('{"missing": "whole_key"}', '', '', 3244421341483603138, 2, 56),
('{"delimiter": "|"}', 'acme|1', 'acme', 4948779126678378721, 1, 41),
('{"delimiter": "|"}', 'acme:1', NULL, NULL, NULL, NULL),
('{"delimiter": "::"}', 'a:b::c', 'a:b', 3865638370100626521, 9, 110),
('{"delimiter": "::"}', 'a:::b', 'a', 16629034431890738719, 15, 98),
('{"delimiter": "::"}', 'a:b', NULL, NULL, NULL, NULL),
('{"delimiter": "#", "segments": [1, 2]}', 'TENANT#1#ORDER#2', 'TENANT#1', 582644470911315848, 8, 45),
('{"delimiter": "#", "segments": [1, 2]}', 'TENANT#1', 'TENANT#1', 582644470911315848, 8, 45),
('{"delimiter": "#", "segments": [1, 2]}', 'TENANT#2#ORDER#2', 'TENANT#2', 14206268535600786586, 10, 44),
('{"delimiter": "#", "segments": [1, 2]}', 'TENANT', NULL, NULL, NULL, NULL),
('{"segments": [2]}', 'user:42:cart', '42', 1303733993043075473, 1, 89),
('{"segments": [2]}', 'user:42', '42', 1303733993043075473, 1, 89),
('{"segments": [2]}', 'user', NULL, NULL, NULL, NULL),
('{"segments": [1, 3], "missing": "whole_key"}', 'eu:order:acme:7', 'eu:acme', 4593512667650843126, 6, 70),
('{"segments": [1, 3], "missing": "whole_key"}', 'eu:acme', 'eu:acme', 4593512667650843126, 6, 70),
('{"delimiter": "/", "segments": [4], "missing": "whole_key"}', '/registry/pods/ns1/web', 'ns1', 5101052037416847461, 5, 73),
('{"delimiter": "/", "segments": [4], "missing": "whole_key"}', '/registry/pods', '/registry/pods', 7592936580379680007, 7, 71),
('{"take": "suffix", "delimiter": "@", "missing": "whole_key"}', 'order1@acme', 'acme', 4948779126678378721, 1, 41),
('{"take": "suffix", "delimiter": "@", "missing": "whole_key"}', 'x@y@z', 'y@z', 3976591051176762788, 4, 9),
('{"take": "suffix", "delimiter": "@", "missing": "whole_key"}', 'x@', '', 3244421341483603138, 2, 56),
('{"take": "suffix", "delimiter": "@", "missing": "whole_key"}', 'acme', 'acme', 4948779126678378721, 1, 41),
('{"take": "tag", "missing": "whole_key"}', 'cart:{acme}:1', 'acme', 4948779126678378721, 1, 41),
('{"take": "tag", "missing": "whole_key"}', '{acme}', 'acme', 4948779126678378721, 1, 41),
('{"take": "tag", "missing": "whole_key"}', 'x{}{acme}', 'x{}{acme}', 9963900728602011877, 5, 37),
('{"take": "tag", "missing": "whole_key"}', 'x{{acme}}', '{acme', 12741769982083437840, 0, 106),
('{"take": "tag", "missing": "whole_key"}', 'x{acme', 'x{acme', 5366929787472735123, 3, 94),
('{"take": "chars", "chars": 3}', 'NYC0001', 'NYC', 8995975826620092551, 7, 62),
('{"take": "chars", "chars": 3}', '東京都庁', '東京都', 12473252945173308929, 1, 45),
('{"take": "chars", "chars": 3}', 'NY', NULL, NULL, NULL, NULL),
('{"span": 3}', 'acme:1', 'acme', 4948779126678378724, 4, 44),
('{"span": 3}', 'acme:2', 'acme', 4948779126678378724, 4, 44),
('{"span": 3}', 'acme:3', 'acme', 4948779126678378724, 4, 44),
('{"span": 3}', 'acme:4', 'acme', 4948779126678378721, 1, 41),
('{"span": 3}', 'acme:5', 'acme', 4948779126678378721, 1, 41),
('{"span": 3}', 'acme:6', 'acme', 4948779126678378723, 3, 43),
('{"span": 3}', 'acme:7', 'acme', 4948779126678378722, 2, 42),
('{"span": 3}', 'acme:8', 'acme', 4948779126678378723, 3, 43);

CREATE TABLE rule AS
SELECT options, 'r' || row_number() OVER () AS name FROM (SELECT DISTINCT options FROM vector) o;
DO $$
DECLARE
    r rule;
    modulus int;
BEGIN
    FOR r IN TABLE rule LOOP
        EXECUTE format('SELECT prefixroute.create_rule(%L%s)', r.name,
                       (SELECT string_agg(format(', %s => %L', key, translate(value, '[]', '{}')), '')
                          FROM jsonb_each_text(r.options)));
        FOREACH modulus IN ARRAY '{16, 113}'::int[] LOOP
            EXECUTE format('CREATE TABLE %1$s_%2$s (key text) PARTITION BY HASH (key %1$s_ops)',
                           r.name, modulus);
            PERFORM prefixroute.create_partitions(format('%s_%s', r.name, modulus), modulus);
        END LOOP;
        COMMIT;
    END LOOP;
END $$;

-- The remainder of the partition that really takes the key.
CREATE FUNCTION lands_in(tbl text, key text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    leaf oid;
BEGIN
    EXECUTE format('INSERT INTO %s VALUES ($1) RETURNING tableoid', tbl) INTO leaf USING key;
    RETURN (SELECT substring(pg_get_expr(relpartbound, oid) FROM 'remainder (\d+)')
              FROM pg_class WHERE oid = leaf);
END $$;

SELECT count(*) AS accepted,
       count(*) FILTER (WHERE test.answer(format('SELECT %s(%L)', name, key))
                              = test.answer(format('SELECT %L', prefix))) AS prefix,
       count(*) FILTER (WHERE prefixroute.slot_of(name, key) = slot) AS slot,
       count(*) FILTER (WHERE lands_in(name || '_16', key) = of_16) AS of_16,
       count(*) FILTER (WHERE lands_in(name || '_113', key) = of_113) AS of_113,
       count(*) FILTER (WHERE (SELECT (l.prefix, l.slot, l.remainder) = (v.prefix, v.slot, v.of_113)
                                 FROM prefixroute.locate(name || '_113', key) l)) AS locate
  FROM vector v JOIN rule USING (options) WHERE slot IS NOT NULL;

SELECT options, key,
       test.sqlstate(format('SELECT %s(%L)', name, key)) AS prefix,
       test.sqlstate(format('SELECT prefixroute.slot_of(%L, %L)', name, key)) AS slot,
       test.sqlstate(format('INSERT INTO %s_16 VALUES (%L)', name, key)) AS insert
  FROM vector JOIN rule USING (options) WHERE slot IS NULL ORDER BY options::text, key;

SELECT count(*) AS classes, bool_and(amvalidate(opclass)) AS valid FROM prefixroute._rules;

-- One table at a time, to stay within the default number of locks.
\set ECHO none
SELECT format('DROP TABLE %1$s_16, %1$s_113', name) FROM rule \gexec
\set ECHO all
CALL test.drop_schema('vectors');
