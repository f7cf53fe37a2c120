-- Columns, expressions, predicate, collation and operator class are the index's own.
BEGIN;
SELECT no_plan();
SET client_min_messages = warning;
CREATE TYPE mood AS ENUM ('up', 'down');
CREATE TYPE pair AS (x numeric, y int);

-- The guard and the clean-up must agree on whether the two rows are twins.
CREATE FUNCTION pg_temp.twins(expected boolean, columns text, key text, one text, other text,
                              nulls_distinct boolean DEFAULT true)
RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    label text := format('%s %s: %s, %s', columns, key, one, other);
    removed bigint;
    skipped bigint;
    archive regclass;
BEGIN
    EXECUTE format('CREATE TABLE t (%s); CREATE INDEX i ON t %s', columns, key);
    EXECUTE format('INSERT INTO t VALUES (%s), (%s)', one, other);
    PERFORM advisory_ingest.guard_unique('i', 'skip', nulls_distinct);
    RETURN NEXT is(count(*), expected::int::bigint, 'found: ' || label) FROM advisory_ingest.find_duplicates('i');
    CALL advisory_ingest.remove_duplicates('i', removed => removed, skipped => skipped, archive => archive);
    RETURN NEXT is(removed, expected::int::bigint, 'removed: ' || label);
    TRUNCATE t;
    EXECUTE format('INSERT INTO t VALUES (%s), (%s)', one, other);
    RETURN NEXT is(count(*) = 1, expected, 'skipped: ' || label) FROM t;
    DROP TABLE t;
END $$;

SELECT pg_temp.twins(expected, columns, key, one, other) FROM (VALUES
    (true, 'k numeric', '(k)', '1.0', '1.00'),
    (true, 'k float8', '(k DESC)', '0', $$'-0'$$),
    (true, 'k interval', '(k)', $$'1 day'$$, $$'24 hours'$$),
    (true, 'k bpchar', '(k)', $$'a'$$, $$'a  '$$),
    (false, 'k varchar(5)', '(k)', $$'a'$$, $$'a  '$$),
    (true, 'k name', '(k)', $$'a'$$, $$'a'$$),
    (true, 'k mood', '(k)', $$'up'$$, $$'up'$$),
    (true, 'k numeric[]', '(k)', $$'{1.0}'$$, $$'{1}'$$),
    (true, 'k jsonb', '(k)', $$'{"a":1,"b":2}'$$, $$'{"b":2,"a":1.0}'$$),
    (true, 'k tsvector', '(k)', $$'a b'$$, $$'b a'$$),
    (false, 'k bit(3)', '(k)', $$B'101'$$, $$B'100'$$),
    (true, 'k pair', '(k)', $$'(1.0,)'$$, $$'(1,)'$$),
    (false, 'k pair', '(k record_image_ops)', $$'(1.0,1)'$$, $$'(1,1)'$$),
    (true, 'k text', '(k text_pattern_ops)', $$'a'$$, $$'a'$$),
    (true, 'k text', '(k)', $$repeat('long', 5000)$$, $$repeat('long', 5000)$$),
    (true, 'k text', '(lower(k))', $$'Bob'$$, $$'bob'$$),
    (false, 'a text, b text', '(a, b)', $$'ab', 'c'$$, $$'a', 'bc'$$),
    (true, '"a b" int, "select" text', '("select" DESC NULLS LAST, "a b")', $$1, 'x'$$, $$1, 'x'$$),
    (true, 'a int, b int', '(a) INCLUDE (b)', '1, 1', '1, 2'),
    (false, 'a int, b int', '(a, b)', '1, NULL', '1, NULL'),
    (true, 'k int, live bool', '(k) WHERE live', '1, true', '1, true'),
    (false, 'k int, live bool', '(k) WHERE live', '1, true', '1, false'),
    (false, 'k int', '((1 / k)) WHERE k <> 0', '0', '0'),
    (true, 'k int', '((true))', '1', '2'),
    (true, 'k text, g text GENERATED ALWAYS AS (lower(k)) STORED', '(g)', $$'Bob'$$, $$'bob'$$),
    (false, 'k int, g bool GENERATED ALWAYS AS (k > 5) STORED', '(k) WHERE g', '1', '1')
) AS cases (expected, columns, key, one, other);

SELECT pg_temp.twins(true, 'a int, b int', '(a, b)', '1, NULL', '1, NULL', nulls_distinct => false);
SELECT pg_temp.twins(false, 'a int, b int', '(a, b)', '1, NULL', 'NULL, 1', nulls_distinct => false);

SELECT EXISTS (SELECT FROM pg_collation WHERE collname = 'und-x-icu') AS has_icu \gset
\if :has_icu
CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
SELECT pg_temp.twins(true, 'k text', '(k COLLATE blind)', $$'Bob'$$, $$'bob'$$);
SELECT pg_temp.twins(false, 'k text COLLATE blind', '(k COLLATE "C")', $$'Bob'$$, $$'bob'$$);
\else
SELECT skip('the server was built without ICU');
\endif

CREATE TABLE t (a int, b int, live boolean);
CREATE INDEX t_a ON t (a) WHERE live;
CREATE INDEX t_b ON t (b);
SELECT advisory_ingest.guard_unique('t_a'), advisory_ingest.guard_unique('t_b');
INSERT INTO t VALUES (1, 1, true), (1, 2, false);
SELECT throws_like('UPDATE t SET live = true', '%"t_a"', 'a row that enters the predicate is checked');
SELECT throws_like('INSERT INTO t VALUES (2, 1, true)', '%"t_b"', 'a table can have two guards');

-- Keys on every page of a deep index, and past its end, while it splits.
CREATE TABLE deep (k text);
CREATE INDEX deep_k ON deep (k);
SELECT advisory_ingest.guard_unique('deep_k', 'skip');
INSERT INTO deep SELECT lpad((n * 2)::text, 200) FROM generate_series(1, 3000) n, generate_series(1, 2);
INSERT INTO deep SELECT lpad(n::text, 200) FROM generate_series(1, 7000) n ORDER BY hashint4(n);
SELECT is((count(*), count(DISTINCT k))::text, '(7000,7000)') FROM deep;
CREATE TABLE uuids (k uuid);
CREATE INDEX uuids_k ON uuids (k DESC);
SELECT advisory_ingest.guard_unique('uuids_k', 'skip');
INSERT INTO uuids SELECT (left(md5(high::text), 16) || left(md5(low::text), 16))::uuid
FROM generate_series(1, 2), generate_series(1, 60) high, generate_series(1, 60) low;
SELECT is((count(*), count(DISTINCT k))::text, '(3600,3600)', 'both halves of a uuid count') FROM uuids;
TRUNCATE deep;
INSERT INTO deep VALUES ('a'), ('a');
SELECT is(count(*), 1::bigint, 'nothing is remembered of a truncated index') FROM deep;

SELECT * FROM finish();
ROLLBACK;
