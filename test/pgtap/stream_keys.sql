-- Which keys are one key, and which are two.
BEGIN;
SELECT no_plan();
CREATE EXTENSION citext;
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE TYPE pair AS (tenant int, name citext);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE DOMAIN short_code AS varchar(3);

CREATE TABLE spellings (n serial, type text, first text, same text, other text);
INSERT INTO spellings (type, first, same, other) VALUES
    ('numeric', '1.0', '1.00', '-1'),
    ('numeric(4,1)', '1.04', '1.0', '1.05'),
    ('citext', 'Bob', 'bob', 'bob '),
    ('text', '', '', ' '),
    ('varchar(3)', 'abc', 'abc  ', 'ab'),
    ('char(5)', 'ab', 'ab  ', ' ab'),
    ('bpchar', 'ab', 'ab  ', ' ab'),
    ('name', 'ab', 'ab', 'AB'),
    ('uuid', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11',
             'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a12'),
    ('smallint', '-7', ' -007', '7'),
    ('bigint', '4294967297', '+4294967297', '8589934594'),
    ('float8', '0', '-0', '5e-324'),
    ('real', 'NaN', '-NaN', 'Infinity'),
    ('boolean', 'yes', 'true', 'no'),
    ('bytea', '\x0061', '\000a', '\x006100'),
    ('date', '2027-01-02', 'January 2, 2027', 'infinity'),
    ('timestamptz', '2027-01-02 12:00+00', '2027-01-02 13:00+01', '2027-01-02 12:00+01'),
    ('timestamp(0)', '2027-01-02 12:00:00.4', '2027-01-02 12:00', '2027-01-02 12:00:00.6'),
    ('timetz', '12:00+01', '12:00:00+01:00', '13:00+02'),
    ('interval', '1 day', '24 hours', '25 hours'),
    ('inet', '10.0.0.1', '10.0.0.1/32', '10.0.0.1/8'),
    ('macaddr', '08:00:2b:01:02:03', '0800.2B01.0203', '08:00:2b:01:02:04'),
    ('bit varying', '101', 'b101', '1010'),
    ('jsonb', '{"a":1,"b":2}', '{"b":2.0,"a":1}', '{"a":-1,"b":2}'),
    ('numrange', '[1,2)', '[1.0,2.00)', '[1,2]'),
    ('numeric[]', '{1,NULL}', '{1.0,null}', '{NULL,1}'),
    ('varchar(2)[]', '{ab}', '{"ab "}', '{a,b}'),
    ('mood', 'sad', 'sad', 'glad'),
    ('pair', '(1,Bob)', '(01,bob)', '(2,Bob)'),
    ('positive', '1', '01', '2'),
    ('short_code', 'abc', 'abc ', 'ab');

SELECT EXISTS (SELECT FROM pg_collation WHERE collname = 'und-x-icu') AS has_icu \gset
\if :has_icu
CREATE COLLATION case_blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
INSERT INTO spellings (type, first, same, other) VALUES
    ('text COLLATE case_blind', 'Ärger', 'äRGER', 'arger');
\else
SELECT skip('the server was built without ICU');
\endif

CREATE FUNCTION try_spellings(s spellings) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    name CONSTANT text := 't' || s.n;
    stored bigint;
BEGIN
    EXECUTE format('CREATE TABLE %I (k %s)', name, s.type);
    PERFORM advisory_ingest.create_stream(name, name::regclass, '{k}');
    RETURN NEXT is(ingest_batch(ARRAY[s.first, s.same], '{NULL,NULL}', name)
                   || ingest_once(s.same, NULL, name) || ingest_once(s.other, NULL, name)
                   || ingest_rows(jsonb_build_object('k', CASE s.type WHEN 'jsonb' THEN s.same::jsonb
                                                          ELSE to_jsonb(s.same) END), name),
                   '{t,f,f,t,f}', s.type || ': in one batch, in later calls and as a field');
    EXECUTE format('SELECT count(*) FROM %I', name) INTO stored;
    RETURN NEXT is(stored, 2::bigint, s.type || ': one row for each key');

    PERFORM advisory_ingest.create_stream(name || '_again', name::regclass, '{k}');
    RETURN NEXT is(claim_batch(ARRAY[s.same, s.other], name || '_again'), '{f,f}',
                   s.type || ': learned from the rows');
    EXECUTE format('SELECT count(*) FROM %I WHERE claim_once(k, %1$L)', name) INTO stored;
    RETURN NEXT is(stored, 0::bigint, s.type || ': sent with its own type');
    RETURN NEXT is_empty(format('SELECT advisory_ingest.verify(%L)', name), s.type || ': verifies');
END
$$;
SELECT try_spellings(s) FROM spellings s;

-- Conversion to the key's type
SELECT is(ARRAY[claim_once(42), claim_once('42'), claim_once(42::bigint), claim_once(42::smallint),
                claim_once('42'::varchar), claim_once('42'::char(5)), claim_once('42'::name)],
          '{t,f,f,f,f,f,f}', 'integers and strings are one text key');
SELECT is(ARRAY[claim_once('A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid),
                claim_once('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11')], '{t,f}', 'so are a uuid and its text');
SELECT throws_ok(format('SELECT claim_once(%s)', key), '42804', NULL, key || ' is no text key')
FROM unnest(ARRAY['now()', 'current_date', '1.5', '1::numeric', '1::float8', '''1 day''::interval',
                  '''\x01''::bytea']) key;
SELECT throws_ok('SELECT claim_batch(ARRAY[1.5])', '42804');

SELECT advisory_ingest.create_stream('ints', key_type => 'int');
SELECT is(ARRAY[claim_once(7, 'ints'), claim_once(7::bigint, 'ints'), claim_once('7', 'ints'),
                claim_once(7.0, 'ints'), claim_once(7::float8, 'ints')], '{t,f,f,f,f}', 'one integer key');
SELECT throws_ok($$SELECT claim_once(7.4, 'ints')$$, '22P02', NULL, 'a fraction is not rounded');
SELECT throws_ok($$SELECT claim_once(7.4::float8, 'ints')$$, '22P02');
SELECT throws_ok($$SELECT claim_once(4294967303, 'ints')$$, '22003', NULL, 'nor is a bigint cut short');
SELECT throws_ok($$SELECT claim_once(now(), 'ints')$$, '42804');

SELECT throws_ok(format('SELECT claim_once(%s, ''t%s'')', key, n), state, NULL, key || ' is no ' || type)
FROM spellings JOIN (VALUES ('varchar(3)', '''abcd''', '22001'), ('varchar(3)', '1234', '22001'),
                            ('varchar(3)', '''abcd''::char(4)', '22001'), ('short_code', '''abcd''', '22001'),
                            ('positive', '0', '23514'), ('numeric(4,1)', '1000', '22003'),
                            ('mood', '''mad''', '22P02')) bad (type, key, state) USING (type);

SELECT throws_ok(format('SELECT advisory_ingest.create_stream(''s'', key_type => %L)', type), state, NULL,
                 type || ' is no key type')
FROM (VALUES ('json', '42883'), ('point', '42883'), ('json[]', '42883'), ('record', '22023'),
             ('void', '22023')) unfit (type, state);

\if :has_icu
CREATE DOMAIN nick AS varchar(3) COLLATE case_blind;
SELECT advisory_ingest.create_stream('nicks', key_type => 'nick');
SELECT is(claim_batch(ARRAY['Bob', 'bob'], 'nicks'), '{t,f}', 'a domain as key_type brings its collation');
SELECT throws_ok($$SELECT claim_once('Bobby', 'nicks')$$, '22001', NULL, 'and its modifier');
\endif

-- Several columns
CREATE TABLE two (a text, b text);
SELECT advisory_ingest.create_stream('two', 'two', '{a,b}');
SELECT is(ingest_batch(ARRAY[ROW('ab'::text, 'c'::text), ROW('a'::text, 'bc'::text), ROW('c'::text, 'ab'::text)],
                       '{NULL,NULL,NULL}', 'two'), '{t,t,t}', 'parts do not run together');
SELECT is(ARRAY[claim_once(ROW('ab', 'c'), 'two'), claim_once('(ab,c)', 'two'),
                claim_once(ROW('ab', 'c')::two, 'two'), claim_once('("a","bc")', 'two')],
          '{f,f,f,f}', 'a row, a typed row and a record literal');
SELECT is(claim_batch(ARRAY['(ab,c)', '("","")'], 'two'), '{f,t}', 'a batch of record literals');
SELECT throws_ok($$SELECT claim_once(ROW('a', NULL), 'two')$$, '22004');
SELECT throws_ok($$SELECT claim_once('(a,)', 'two')$$, '22004');
SELECT throws_ok($$SELECT claim_once(ROW('a'), 'two')$$, '42804');
SELECT throws_ok($$SELECT claim_once(ROW('a', 'b', 'c'), 'two')$$, '42804');
SELECT throws_ok($$SELECT claim_once(ROW('a', 1.5), 'two')$$, '42804');
SELECT throws_ok($$SELECT claim_once('a', 'two')$$, '22P02');
SELECT throws_ok($$SELECT claim_batch('{{a,b},{c,d}}'::text[], 'two')$$, '2202E');

SELECT advisory_ingest.create_stream('pairs', key_type => 'pair');
SELECT is(ARRAY[claim_once(ROW(1, 'Bob'), 'pairs'), claim_once('(1,BOB)', 'pairs'),
                claim_once((1, 'bob')::pair, 'pairs'), claim_once(ROW(2::bigint, 'bob'), 'pairs')],
          '{t,f,f,t}', 'a composite key type');

-- Long keys
CREATE TABLE noise AS SELECT string_agg(md5(i::text), '') AS text FROM generate_series(1, 2100) i;
SELECT is(claim_batch(ARRAY[left(text, 10239) || 'a', left(text, 10239) || 'b', 'short', left(text, 65536)]),
          '{t,t,t,t}', 'long keys that differ in the last byte') FROM noise;
SELECT is(claim_batch(ARRAY[left(text, 10239) || 'a', left(text, 10239) || 'c', 'short', left(text, 65536)]),
          '{f,t,f,f}', 'are known again') FROM noise;
SELECT throws_ok($$SELECT claim_once(repeat('x', 65537))$$, '54000');
SELECT throws_ok($$SELECT claim_once(ROW(repeat('x', 40000), repeat('x', 40000)), 'two')$$, '54000');
CREATE TABLE toasted AS
    SELECT repeat('compressible', 3000) AS k UNION ALL SELECT left(text, 9000) FROM noise;
SELECT advisory_ingest.create_stream('toasted', 'toasted', '{k}');
SELECT is(claim_batch(ARRAY[repeat('compressible', 3000), left(text, 9000)], 'toasted'), '{f,f}',
          'toasted keys are learned') FROM noise;
SELECT is(array_agg(claim_once(k, 'toasted')), '{f,f}', 'and can be sent from a table') FROM toasted;

SELECT * FROM finish();
ROLLBACK;
