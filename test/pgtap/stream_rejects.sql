-- on_error => 'reject'.
BEGIN;
SELECT no_plan();
CREATE TABLE owners (id int PRIMARY KEY);
CREATE TABLE picky (k int, day int DEFAULT 1, amount int CHECK (amount > 0), owner int REFERENCES owners,
                    email text, body jsonb, UNIQUE (email, day)) PARTITION BY LIST (day);
CREATE TABLE day_1 PARTITION OF picky FOR VALUES IN (1);
SELECT advisory_ingest.create_stream('picky', 'picky', '{k}', 'body', on_error => 'reject');
CREATE FUNCTION take_rejects() RETURNS text[] LANGUAGE sql AS $$
    WITH taken AS (DELETE FROM advisory_ingest.picky_rejects RETURNING *)
    SELECT ARRAY(SELECT position || ':' || sqlstate FROM taken ORDER BY position)$$;

SELECT is(ingest_batch(ARRAY['1', '2', '3', 'x', NULL, '1', '4'],
                       ARRAY['1', '{broken', '"\u0000"', '4', '5', '6', '7'], 'picky'),
          '{t,NULL,NULL,NULL,NULL,f,t}', 'inputs that cannot be read');
SELECT results_eq('SELECT position, key, payload, sqlstate FROM advisory_ingest.picky_rejects ORDER BY 1',
    $$VALUES (2, '2', '{broken', '22P02'), (3, '3', '"\u0000"', '22P05'), (4, 'x', '4', '22P02'),
             (5, NULL, '5', '22004')$$, 'are kept as they were sent');
SELECT is(error, 'invalid input syntax for type integer: "x"', 'with their errors')
FROM advisory_ingest.picky_rejects WHERE position = 4;
SELECT is(cardinality(take_rejects()), 4);
SELECT is(ingest_batch(ARRAY[2, 3], '{2,3}', 'picky'), '{t,t}', 'and leave their keys unclaimed');

SELECT is(ingest_rows('[{"k":10,"email":"a"},{"k":11,"day":2},{"k":12,"amount":0},{"k":13},{"k":14,"owner":9},
                        {"k":15,"email":"a"},7,{"k":16,"amount":"x"},{"k":17,"s":"\u0000"},{"k":1,"amount":0},
                        {"k":18}]', 'picky'),
          '{t,NULL,NULL,t,NULL,NULL,NULL,NULL,NULL,f,t}', 'rows that the table refuses');
SELECT is(take_rejects(), '{2:23514,3:23514,5:23503,6:23505,7:22023,8:22P02,9:22P05}');
SELECT results_eq('SELECT k FROM picky WHERE k >= 10 ORDER BY ctid', ARRAY[10, 13, 18], 'the rest, in order');
SELECT is(claim_batch(ARRAY[10, 11, 12, 13, 14, 15, 16, 17, 18], 'picky'), '{f,t,t,f,t,t,t,t,f}');

SELECT is(ingest_once(20, '{', 'picky'), NULL, 'a single call');
SELECT is(ingest_rows('{"k":20,"amount":0}', 'picky'), '{NULL}');
SELECT is(ingest_rows('{"k":20,"s":"\u0000"}', 'picky'), '{NULL}');
SELECT is(claim_batch(ARRAY['x', '21'], 'picky'), '{NULL,t}', 'a claim');
SELECT is(cardinality(take_rejects()), 4);

SELECT advisory_ingest.alter_stream('picky', on_mismatch => 'error');
SELECT is(ingest_rows('[{"k":30,"amount":0},{"k":30,"amount":1},{"k":30,"amount":1}]', 'picky'), '{NULL,t,f}',
          'a rejected event passes its key on to the next');
SELECT is(ingest_rows('[{"k":30,"amount":1}]', 'picky'), '{f}', 'whose payload is the one remembered');
SELECT is(ingest_rows('[{"k":30,"amount":2}]', 'picky'), '{NULL}', 'a mismatch is set aside');
SELECT is(ingest_rows('[{"k":31,"amount":0},{"k":31,"amount":-1}]', 'picky'), '{NULL,NULL}');
SELECT is(take_rejects(), '{1:23514,1:ID001,1:23514,2:23514}');

-- An event that is too big fails each time it comes, like any other bad one.
CREATE TABLE indexed (k text PRIMARY KEY, body jsonb);
SELECT advisory_ingest.create_stream('indexed', 'indexed', '{k}', 'body', on_error => 'reject');
SELECT is(ingest_batch(ARRAY['a', repeat('x', 70000), string_agg(md5(i::text), ''), 'b', 'c'],
                       ARRAY['1', '2', '3', repeat('[', 100000), '5'], 'indexed'),
          '{t,NULL,NULL,NULL,t}', 'too long for a key, too long for the table''s index, too deep')
FROM generate_series(1, 200) i;

-- What is wrong with the call, and not with one event, is raised.
SELECT throws_ok($$SELECT ingest_rows('[{"k":40},{"k"', 'picky')$$, '22P02');
SELECT throws_ok($$SELECT ingest_batch(ARRAY[40], '{1,2}', 'picky')$$, '2202E');
SELECT throws_ok($$SELECT ingest_batch(ARRAY[now()], '{1}', 'picky')$$, '42804');
CREATE FUNCTION raise_state() RETURNS trigger LANGUAGE plpgsql AS
    $$BEGIN RAISE USING ERRCODE = NEW.email; END$$;
CREATE TRIGGER raise_state BEFORE INSERT ON picky
    FOR EACH ROW WHEN (NEW.email IS NOT NULL) EXECUTE FUNCTION raise_state();
SELECT throws_ok(format($$SELECT ingest_rows('[{"k":40},{"k":41,"email":"%s"}]', 'picky')$$, state), state, NULL,
                 state || ' is not set aside')
FROM unnest(ARRAY['40P01', '40001', '42501', '55P03', '53100', 'P0001', '42703']) state;
SELECT is(take_rejects(), '{}');
SELECT is(ingest_rows('[{"k":40},{"k":41,"email":"22000"}]', 'picky'), '{t,NULL}', 'a trigger''s data error is');

-- The cost in subtransactions, each of which stamps its rows with an id of its own
CREATE TABLE counted (k int CHECK (k <> 1500));
SELECT advisory_ingest.create_stream('counted', 'counted', '{k}', on_error => 'reject');
SELECT is(cardinality(array_positions(ingest_rows(jsonb_agg(jsonb_build_object('k', k)), 'counted'), true)),
          1000 - k / 1000)
FROM generate_series(0, 1999) k GROUP BY k / 1000;
SELECT is(count(DISTINCT xmin::text), 1::bigint, 'a clean batch takes one') FROM counted WHERE k < 1000;
SELECT cmp_ok(count(DISTINCT xmin::text), '<=', 10::bigint, 'a bad row takes one for each halving')
FROM counted WHERE k >= 1000;

SELECT advisory_ingest.alter_stream('default', on_error => 'reject');
SELECT is(ingest_once('k', '{'), NULL, 'the default stream');
SELECT is(count(*), 1::bigint) FROM advisory_ingest.default_rejects;
SELECT advisory_ingest.alter_stream('default', on_error => 'error');
SELECT throws_ok($$SELECT ingest_once('k', '{')$$, '22P02');

SELECT * FROM finish();
ROLLBACK;
