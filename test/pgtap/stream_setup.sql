-- create_stream, alter_stream, drop_stream, forget and the streams view.
BEGIN;
SELECT no_plan();
SET client_min_messages = warning;
CREATE TABLE t (k varchar(9), n int, body jsonb, words text, twice int GENERATED ALWAYS AS (n * 2) STORED,
                raw json);
CREATE VIEW v AS TABLE t;
CREATE UNLOGGED TABLE unlogged (k int);
CREATE TEMPORARY TABLE temporary (k int);
CREATE VIEW storage AS
    SELECT relname AS name FROM pg_class WHERE relnamespace = 'advisory_ingest'::regnamespace
    UNION ALL SELECT typname FROM pg_type WHERE typnamespace = 'advisory_ingest'::regnamespace;
CREATE TABLE storage_before AS TABLE storage;

SELECT throws_ok(format('SELECT advisory_ingest.create_stream(%s)', arguments), state, NULL, arguments)
FROM (VALUES ($$NULL$$, '22004'), ($$''$$, '42602'), ($$repeat('x', 41)$$, '42602'), ($$'default'$$, '42710'),
             ($$'s', 't'$$, '22023'), ($$'s', 't', '{}'$$, '22023'), ($$'s', 't', '{nope}'$$, '42703'),
             ($$'s', 't', '{NULL}'$$, '42703'), ($$'s', 't', '{ctid}'$$, '42703'), ($$'s', 't', '{k,k}'$$, '42701'),
             ($$'s', 't', '{twice}'$$, '428C9'), ($$'s', 't', '{raw}'$$, '42883'),
             ($$'s', 't', '{k}', 'nope'$$, '42703'), ($$'s', 't', '{k}', 'words'$$, '42804'),
             ($$'s', 't', '{body}', 'body'$$, '42701'), ($$'s', 't', '{k}', columns => '{nope}'$$, '42703'),
             ($$'s', 't', '{k}', key_type => 'int'$$, '22023'), ($$'s', key => '{k}'$$, '22023'),
             ($$'s', 'v', '{k}'$$, '42809'), ($$'s', 'unlogged', '{k}'$$, '42809'),
             ($$'s', 'temporary', '{k}'$$, '42809'), ($$'s', remember => '0'$$, '22023'),
             ($$'s', remember => '-1 day'$$, '22023'), ($$'s', on_mismatch => 'skip'$$, '22023'),
             ($$'s', on_error => NULL$$, '22023')) bad (arguments, state);

SELECT advisory_ingest.create_stream('s', 't', '{k,n}', 'body', remember => '7 days', columns => '{words}');
PREPARE settings AS SELECT ROW(target, key, key_types, payload, remember, on_mismatch, on_error, columns)::text
                    FROM advisory_ingest.streams WHERE name = 's';
SELECT results_eq('settings',
    ARRAY['(t,"{k,n}","{""character varying(9)"",integer}",body,"7 days",ignore,error,{words})']);
SELECT is(ingest_batch(ARRAY['(a,1)', '(b,1)', '(a,1)', '(c,1)'], '{1,2,3,4}', 's'), '{t,t,f,t}');
SELECT results_eq($$SELECT state, accepted::int, duplicates::int, log_bytes > 0, index_bytes > 0
                    FROM advisory_ingest.streams WHERE name = 's'$$, $$VALUES ('ready', 3, 1, true, true)$$);
SELECT throws_ok($$SELECT advisory_ingest.create_stream('s')$$, '42710');
SELECT lives_ok($$SELECT advisory_ingest.create_stream('s', if_not_exists => true)$$);
SELECT advisory_ingest.alter_stream('s', on_error => 'reject');
SELECT advisory_ingest.alter_stream('s');
SELECT results_eq('settings',
    ARRAY['(t,"{k,n}","{""character varying(9)"",integer}",body,"7 days",ignore,reject,{words})'],
    'what is not named stays');
SELECT advisory_ingest.alter_stream('s', remember => NULL, on_mismatch => 'error', columns => '{}');
SELECT results_eq('settings', ARRAY['(t,"{k,n}","{""character varying(9)"",integer}",body,,error,reject,{})']);
SELECT throws_ok(format('SELECT advisory_ingest.alter_stream(%s)', arguments), state, NULL, arguments)
FROM (VALUES ($$'nope'$$, '42704'), ($$NULL$$, '22004'), ($$'s', remember => '0'$$, '22023'),
             ($$'s', on_error => 'x'$$, '22023'), ($$'s', columns => '{nope}'$$, '42703')) bad (arguments, state);
SELECT advisory_ingest.alter_stream('default', remember => '1 day');
SELECT is(remember, '1 day', 'the default stream can be altered') FROM advisory_ingest.streams WHERE name = 'default';
SELECT ok(ingest_once('(a,1)', '1'), 'and has its own keys');

SELECT is(advisory_ingest.forget(ARRAY['(a,1)', '(a,1)', '(never,1)'], 's'), 1::bigint, 'counts known keys, once');
SELECT is(advisory_ingest.forget(ARRAY['(a,1)'], 's'), 0::bigint);
SELECT is(advisory_ingest.forget('{}'::text[], 's'), 0::bigint);
SELECT is(count(*), 3::bigint, 'forget leaves the rows') FROM t;
SELECT is(claim_batch(ARRAY['(a,1)', '(b,1)', '(c,1)'], 's'), '{t,f,f}', 'and the other keys');
SELECT throws_ok($$SELECT advisory_ingest.forget(ARRAY['(b,1)', NULL], 's')$$, '22004');
SELECT throws_ok($$SELECT advisory_ingest.forget(ARRAY['a'], 'nope')$$, '42704');

SELECT advisory_ingest.drop_stream('s');
SELECT throws_ok($$SELECT claim_once('(a,1)', 's')$$, '42704');
SELECT throws_ok($$SELECT advisory_ingest.verify('s')$$, '42704');
SELECT throws_ok($$SELECT advisory_ingest.drop_stream('s')$$, '42704');
SELECT lives_ok($$SELECT advisory_ingest.drop_stream('s', if_exists => true)$$);
SELECT throws_ok($$SELECT advisory_ingest.drop_stream('default')$$, '2BP01');
SELECT advisory_ingest.create_stream('s', key_type => 'int[]');
SELECT is(ARRAY[claim_once(ARRAY[1, 2], 's'), claim_once('{1,2}', 's')], '{t,f}', 'the name is free again');
SELECT is(key_types, '{integer[]}') FROM advisory_ingest.streams WHERE name = 's';
SELECT advisory_ingest.drop_stream('s');

SELECT advisory_ingest.create_stream(repeat('é', 20), on_error => 'reject');
SELECT ok(claim_once('k', repeat('é', 20)), 'the longest name');
SELECT throws_ok($$SELECT claim_once('k', repeat('é', 2000))$$, '42704');
SELECT advisory_ingest.drop_stream(repeat('é', 20));
SELECT bag_eq('TABLE storage', 'TABLE storage_before', 'nothing is left behind');

SELECT * FROM finish();
ROLLBACK;
