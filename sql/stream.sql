-- The everyday calls on the default stream, with the forms of their arguments and their messages.
\pset format unaligned
\pset tuples_only on
\pset null NULL

SELECT ingest_once('a1b2c3d4', '{"event":"click"}');
SELECT ingest_once('a1b2c3d4', '{"event":"other"}');
SELECT ingest_batch(ARRAY['c', 'a1b2c3d4', 'b', 'c'], ARRAY['1', '2', NULL, '4']);
SELECT ingest_rows('[{"key":"d","n":1},{"key":"b"},{"key":"e","payload":[1]}]');
SELECT claim_once('f'), claim_once('f'), claim_once('d'), claim_batch(ARRAY['f', 'g', 'g']);
SELECT key, payload, ingested_at IS NOT NULL FROM advisory_ingest.events;

-- Empty batches, and arrays that do not start at 1
SELECT ingest_batch('{}', '{}'), claim_batch('{}'), claim_batch('{}'::uuid[]), ingest_rows('[]'), ingest_rows('{}');
SELECT ingest_batch('[5:6]={c,h}'::text[], '[0:1]={1,2}'::jsonb[]);

-- Claims go with their transaction or savepoint.
BEGIN;
SELECT ingest_once('kept', '1');
SAVEPOINT s;
SELECT ingest_batch(ARRAY['kept', 'undone'], '{1,2}');
ROLLBACK TO s;
SELECT claim_batch(ARRAY['kept', 'undone']);
ROLLBACK;
SELECT claim_batch(ARRAY['kept', 'undone']);

-- Each form of the same arguments names the same key.
SELECT ingest_once(42, '{}'), ingest_once('42', '{}'::jsonb), ingest_once(42::bigint, '{}'::json),
       ingest_once('42'::varchar, '{}'::varchar), ingest_once('42'::text, '{}'::text), ingest_once('42', NULL),
       ingest_once(stream => 'default', payload => '{}', key => 42);
SELECT ingest_batch('{42}', '{1}'), ingest_batch(ARRAY[42], ARRAY['1']), ingest_batch('{42}', ARRAY['1'::jsonb]),
       ingest_batch(ARRAY['42'::varchar], ARRAY['1'::json]), ingest_batch(ARRAY[42::bigint], '{1}'::varchar),
       ingest_batch(payloads => '{"{\"a\": 1}"}', keys => '{42}');
PREPARE untyped AS SELECT ingest_once($1, $2, $3), ingest_batch($4, $5), ingest_rows($6), claim_once($7, $8, $9),
                          claim_batch($10), advisory_ingest.forget($11);
EXECUTE untyped('42', '1', 'default', '{42}', '{1}', '[{"key":42}]', '42', 'default', 'print', '{42}', '{0}');
PREPARE typed (int, jsonb, bigint[], jsonb[], varchar) AS
    SELECT ingest_once($1, $2, $5), ingest_batch($3, $4, $5), ingest_rows($2, $5), claim_batch($3, $5);
EXECUTE typed(42, '{"key":42}', '{42}', '{1}', 'default');

-- Bad input names the argument and the position.
SELECT advisory_ingest.create_stream('uuids', key_type => 'uuid');
SELECT ingest_once(NULL, '1');
SELECT ingest_once('new', '{broken');
SELECT ingest_once('new', '1', NULL);
SELECT ingest_once('new', '1', 'nope');
SELECT ingest_once(now(), '1');
SELECT ingest_batch(ARRAY['new', NULL], '{1,2}');
\echo :SQLSTATE
SELECT ingest_batch(ARRAY['new', 'newer'], '{1}');
\echo :SQLSTATE
SELECT ingest_batch(ARRAY['new', 'newer'], ARRAY['1', '{']);
SELECT ingest_batch(ARRAY['new'], NULL);
SELECT claim_batch(ARRAY['new', repeat('x', 65537)]);
\echo :SQLSTATE
SELECT claim_batch(ARRAY['a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'x'], 'uuids');
SELECT claim_batch(NULL);
SELECT ingest_rows('[{"key":"new"},{"id":1}]');
SELECT ingest_rows('[{"key":"new"},{"key":"newer","ingested_at":"soon"}]');
SELECT advisory_ingest.alter_stream('uuids', on_mismatch => 'error');
SELECT claim_once('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'uuids', print) FROM unnest('{a,b}'::text[]) print;
BEGIN READ ONLY;
SELECT claim_once('new');
ROLLBACK;
-- None of that changed anything.
SELECT claim_batch(ARRAY['new', 'newer']), claim_once('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'uuids');

-- No lock outlives a call.
BEGIN;
SELECT true = ALL (claim_batch(ARRAY(SELECT generate_series(1000, 9999))));
SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();
ROLLBACK;

SELECT advisory_ingest.drop_stream('uuids');
TRUNCATE advisory_ingest.events, advisory_ingest.stream_default_log;
