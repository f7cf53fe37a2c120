-- Streams follow what happens to their targets.
BEGIN;
SELECT no_plan();
SET client_min_messages = warning;
CREATE SCHEMA first;
CREATE SCHEMA second;
CREATE TABLE first.t (spare int, k int, body jsonb, note text);
SELECT advisory_ingest.create_stream('s', 'first.t', '{k}', 'body');
SELECT advisory_ingest.create_stream('narrow', 'first.t', '{k}', columns => '{note,spare}');

CREATE SEQUENCE keys;
CREATE FUNCTION works_after(statement text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    key CONSTANT int := nextval('keys');
BEGIN
    EXECUTE statement;
    RETURN is(ingest_batch(ARRAY[key - 1, key], '{1,2}', 's') || ingest_once(-key, '3', 's'), '{f,t,t}', statement);
END
$$;
SELECT ok(ingest_once(0, '0', 's'));
SELECT works_after(statement) FROM unnest(ARRAY[
    'SELECT',
    'ALTER TABLE first.t RENAME TO "New name"',
    'CREATE TABLE first.t (k int, body jsonb)',
    'ALTER SCHEMA first RENAME TO renamed',
    'ALTER TABLE renamed."New name" SET SCHEMA second',
    'ALTER TABLE second."New name" RENAME TO t',
    'ALTER TABLE second.t RENAME k TO "The key"',
    'ALTER TABLE second.t RENAME body TO k',
    'ALTER VIEW second.t RENAME COLUMN k TO body',
    'ALTER TABLE second.t RENAME body TO k',
    'ALTER TABLE second.t RENAME note TO remark',
    'ALTER TABLE second.t DROP spare',
    'ALTER TABLE second.t ADD added int NOT NULL DEFAULT 5',
    'ALTER TABLE second.t ALTER "The key" TYPE bigint',
    'ALTER TABLE second.t ALTER "The key" TYPE numeric(10,2)',
    'ALTER TABLE second.t ALTER "The key" TYPE int',
    'ALTER TABLE second.t ALTER "The key" TYPE varchar(5)',
    'ALTER TABLE second.t ALTER "The key" TYPE varchar(9)',
    'ALTER TABLE second.t ALTER "The key" TYPE text COLLATE "POSIX"',
    'ALTER TABLE second.t ALTER k TYPE json',
    'CREATE UNIQUE INDEX on_key ON second.t ("The key")',
    'CLUSTER second.t USING on_key',
    'DROP INDEX second.on_key']) statement;
SELECT is(count(*), 1 + 2 * currval('keys'), 'every row went to the target') FROM second.t;
SELECT is_empty('TABLE renamed.t', 'and none to the table that took its name');
SELECT results_eq($$SELECT key, payload, columns FROM advisory_ingest.streams WHERE name <> 'default' ORDER BY name$$,
    $$VALUES (ARRAY['The key'], NULL, ARRAY['remark']), (ARRAY['The key'], 'k', NULL)$$);
SELECT is(ingest_rows('[{"The key":"new","added":6}]', 's'), '{t}');
SELECT is(added, 6, 'a new column can be set') FROM second.t WHERE "The key" = 'new';

SAVEPOINT renaming;
ALTER TABLE second.t RENAME "The key" TO undone;
DO $$BEGIN PERFORM ingest_once('undone', '1', 's'); END$$;
ROLLBACK TO renaming;
SELECT ok(ingest_once('undone', '1', 's'), 'a rename that is rolled back');

SELECT throws_ok('ALTER TABLE second.t DROP "The key"', '2BP01');
TRUNCATE second.t;
SELECT throws_ok('ALTER TABLE second.t ALTER "The key" TYPE varchar(1)', '22001', NULL,
                 'known keys are not cut short');
ALTER TABLE second.t DROP k;
SELECT throws_ok($$SELECT ingest_once('x', '{}', 's')$$, '55000', NULL, 'the payload column is gone');
SELECT is(ingest_rows('[{"The key":"1"},{"The key":"x"}]', 's'), '{f,t}');

DROP SCHEMA second CASCADE;
SELECT throws_ok($$SELECT ingest_once('y', NULL, 's')$$, '42704', NULL, 'the target takes its streams with it');
SELECT is_empty($$SELECT FROM pg_class WHERE relname ~ '^stream_(s|narrow)_'$$);

-- A change of the key's meaning
CREATE EXTENSION citext;
CREATE TABLE names (k text);
SELECT advisory_ingest.create_stream('names', 'names', '{k}');
SELECT is(claim_batch(ARRAY['Bob', 'BOB'], 'names'), '{t,t}');
ALTER TABLE names ALTER k TYPE citext;
SELECT ok(NOT claim_once('bob', 'names'), 'known keys follow the new equality');
SELECT is(advisory_ingest.forget(ARRAY['bob'], 'names'), 1::bigint);
SELECT ok(claim_once('Bob', 'names'), 'and are forgotten together');

CREATE TABLE lists (k int[]);
SELECT advisory_ingest.create_stream('lists', 'lists', '{k}');
SELECT ok(ingest_once('{1,2}', NULL, 'lists'));
SELECT throws_ok('ALTER TABLE lists ALTER k TYPE bigint[]', '0A000', NULL,
                 'a change that cannot be followed is refused, and does not break the stream');
SELECT throws_ok('ALTER TABLE lists ALTER k TYPE text', '0A000');
SELECT throws_ok('ALTER TABLE names ALTER k TYPE text[] USING ARRAY[k]', '0A000');
ALTER TABLE lists ADD other int;
SELECT ok(NOT ingest_once('{1,2}', NULL, 'lists'));

-- A target that is a partition hears of its parent's changes.
CREATE TABLE whole (k int, body jsonb) PARTITION BY LIST ((body IS NULL));
CREATE TABLE part PARTITION OF whole DEFAULT;
SELECT advisory_ingest.create_stream('part', 'part', '{k}', 'body');
SELECT ok(ingest_once(1, '1', 'part'));
ALTER TABLE whole RENAME k TO id;
ALTER TABLE whole ALTER id TYPE bigint;
SELECT is(ingest_batch(ARRAY[1, 5000000000], '{1,2}', 'part'), '{f,t}');
SELECT throws_ok('ALTER TABLE whole DROP id', '2BP01');
DROP TABLE whole;
SELECT throws_ok($$SELECT claim_once(1, 'part')$$, '42704');

CREATE TYPE shape AS (k int, body jsonb);
CREATE TABLE of_type OF shape;
SELECT advisory_ingest.create_stream('of_type', 'of_type', '{k}', 'body');
SELECT ok(ingest_once(1, '1', 'of_type'));
ALTER TYPE shape RENAME ATTRIBUTE k TO id CASCADE;
ALTER TYPE shape ALTER ATTRIBUTE id TYPE bigint CASCADE;
SELECT is(ingest_batch(ARRAY[1, 5000000000], '{1,2}', 'of_type'), '{f,t}', 'a typed table');

-- A field more or less changes the hash of every value of a row type.
CREATE TYPE inner_part AS (a int);
CREATE TYPE outer_part AS (parts inner_part[]);
CREATE TABLE nested (k outer_part);
SELECT advisory_ingest.create_stream('nested', 'nested', '{k}');
SELECT is(ingest_rows('{"k":{"parts":[{"a":1}]}}', 'nested'), '{t}');
ALTER TYPE inner_part ADD ATTRIBUTE b int;
SELECT is(ingest_rows('[{"k":{"parts":[{"a":1}]}},{"k":{"parts":[{"a":2,"b":2}]}}]', 'nested'), '{f,t}',
          'a field is added to a type within the key');
ALTER TYPE inner_part DROP ATTRIBUTE b, ADD ATTRIBUTE b int;
SELECT is(ingest_rows('{"k":{"parts":[{"a":2}]}}', 'nested'), '{f}', 'and is replaced');

CREATE DOMAIN code AS text;
CREATE TYPE color AS ENUM ('red');
CREATE TABLE coded (k code, color color);
SELECT advisory_ingest.create_stream('coded', 'coded', '{k,color}');
SELECT ok(ingest_once('(long,red)', NULL, 'coded'));
ALTER DOMAIN code ADD CHECK (VALUE <> 'bad');
ALTER TYPE color RENAME VALUE 'red' TO 'rot';
SELECT throws_ok($$SELECT claim_once('(bad,rot)', 'coded')$$, '23514', NULL, 'a domain''s new constraint');
SELECT ok(NOT claim_once('(long,rot)', 'coded'), 'a renamed label');
SELECT throws_ok('DROP TYPE color CASCADE', '2BP01');

-- Dropping a stream's own tables by hand
SELECT advisory_ingest.create_stream('by_hand', on_error => 'reject');
DROP TABLE advisory_ingest.stream_by_hand_log, advisory_ingest.stream_by_hand_pages;
SELECT throws_ok($$SELECT claim_once('k', 'by_hand')$$, '42704');
SELECT lives_ok($$SELECT advisory_ingest.create_stream('by_hand')$$, 'the name can be used again');

SELECT * FROM finish();
ROLLBACK;
