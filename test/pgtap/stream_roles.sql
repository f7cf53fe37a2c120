-- Who may do what with a stream.
BEGIN;
SELECT no_plan();
SET client_min_messages = warning;
CREATE ROLE team;
CREATE ROLE "Feed er";
CREATE ROLE stranger;
CREATE SCHEMA app AUTHORIZATION team;
CREATE TABLE not_theirs (k int);
GRANT ALL ON not_theirs TO team;

SET ROLE team;
CREATE TABLE app.t (id serial, k text PRIMARY KEY, tenant text DEFAULT current_user, body jsonb);
SELECT throws_ok($$SELECT advisory_ingest.create_stream('s', 'app.t', '{k}')$$, '42501', NULL,
                 'creating needs CREATE on the schema');
RESET ROLE;
GRANT CREATE ON SCHEMA advisory_ingest TO team, stranger;
SET ROLE team;
SELECT throws_ok($$SELECT advisory_ingest.create_stream('s', 'not_theirs', '{k}')$$, '42501');
SELECT advisory_ingest.create_stream('s', 'app.t', '{k}', 'body', on_error => 'reject', remember => '1 day');
SELECT advisory_ingest.create_stream('second', 'app.t', '{k}', 'body');
SELECT ok(ingest_once('a', '1', 's'), 'an ordinary role owns a stream');
SELECT lives_ok('CALL advisory_ingest.prune()');

CREATE FUNCTION pg_temp.use_is_refused(stream text) RETURNS SETOF text LANGUAGE sql AS $f$
    SELECT throws_ok(format('SELECT ' || call, stream), '42501', NULL, current_user || ': ' || call)
    FROM unnest(ARRAY[$$ingest_once('a', '1', %L)$$, $$ingest_batch(ARRAY['a'], '{1}', %L)$$,
                      $$ingest_rows('[]', %L)$$, $$claim_once('a', %L)$$, $$claim_batch(ARRAY['a'], %L)$$,
                      'advisory_ingest.verify(%L)']) call$f$;
CREATE FUNCTION pg_temp.management_is_refused(stream text) RETURNS SETOF text LANGUAGE sql AS $f$
    SELECT throws_ok(format(call, stream), '42501', NULL, current_user || ': ' || call)
    FROM unnest(ARRAY[$$SELECT advisory_ingest.forget(ARRAY['a'], %L)$$,
                      $$SELECT advisory_ingest.alter_stream(%L, remember => '1 s')$$,
                      'SELECT advisory_ingest.drop_stream(%L)',
                      $$SELECT advisory_ingest.grant_stream(%L, 'stranger')$$,
                      $$SELECT advisory_ingest.revoke_stream(%L, 'team')$$,
                      'TABLE advisory_ingest.stream_%s_log', 'DELETE FROM advisory_ingest.stream_%s_log',
                      'TABLE advisory_ingest.%s_rejects',
                      'DROP TRIGGER settings ON advisory_ingest.stream_%s_pages',
                      'INSERT INTO advisory_ingest.stream_registry (name) VALUES (%L)']) call$f$;

SET ROLE stranger;
SELECT pg_temp.use_is_refused(stream) FROM unnest('{default,s}'::text[]) stream;
SELECT pg_temp.management_is_refused(stream) FROM unnest('{default,s}'::text[]) stream;
SELECT is_empty('TABLE advisory_ingest.streams', 'a stranger sees no stream');

SET ROLE team;
SELECT throws_ok($$SELECT advisory_ingest.grant_stream('s', 'nobody at all')$$, '42704');
SELECT advisory_ingest.grant_stream(stream, 'Feed er') FROM unnest('{s,second}'::text[]) stream;
SELECT is(advisory_ingest.forget(ARRAY['a'], 's'), 1::bigint);
SET ROLE "Feed er";
SELECT is(ingest_batch(ARRAY['a', 'b', 'c'], ARRAY['1', '2', '{'], 's'), '{f,t,NULL}',
          'one grant covers the schema, table, sequence, unique index and rejects');
SELECT results_eq('SELECT name::text COLLATE "default" FROM advisory_ingest.streams ORDER BY 1', ARRAY['s', 'second']);
SELECT throws_ok('SELECT body FROM app.t', '42501', NULL, 'but not reading the payloads');
SELECT pg_temp.management_is_refused('s');
SELECT pg_temp.use_is_refused('default');

SET ROLE team;
SELECT is(tenant, 'Feed er', 'rows go in as the caller') FROM app.t WHERE k = 'b';
ALTER TABLE app.t ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_rows ON app.t FOR INSERT WITH CHECK (tenant = current_user);
SET ROLE "Feed er";
SELECT throws_ok($$SELECT ingest_rows('[{"k":"d"},{"k":"e","tenant":"team"}]', 's')$$, '42501', NULL,
                 'row security applies, and is not set aside');
SELECT is(ingest_rows('[{"k":"d"},{"k":"e"},{"k":"b"}]', 's'), '{t,t,f}', 'an INSERT policy is enough');
SET ROLE team;
CREATE POLICY read_little ON app.t FOR SELECT USING (body = '"public"');
SET ROLE "Feed er";
SELECT is(ingest_rows('[{"k":"f"},{"k":"g"}]', 's'), '{t,t}', 'a SELECT policy does not narrow what may go in');
SET ROLE team;
INSERT INTO app.t (k, body) VALUES ('shown', '"public"'), ('hidden', '1');
SET ROLE "Feed er";
SELECT is(ingest_batch(ARRAY['shown', 'new'], ARRAY['"public"', '"public"'], 's'), '{f,t}',
          'a key that only the table holds is false under row security too');
SELECT throws_ok($$SELECT ingest_once('hidden', '1', 'second')$$, '23505', NULL,
                 'unless the caller could not read its own row');

SET ROLE team;
ALTER TABLE app.t FORCE ROW LEVEL SECURITY;
SELECT advisory_ingest.create_stream('third', 'app.t', '{k}');
SELECT ok(NOT ingest_once('d', NULL, 'third'), 'rows that a policy hides are learned too');
ALTER TABLE app.t DISABLE ROW LEVEL SECURITY;

SELECT advisory_ingest.revoke_stream('s', 'Feed er');
SET ROLE "Feed er";
SELECT pg_temp.use_is_refused('s');
SELECT ok(ingest_once('h', '1', 'second'), 'another stream into the table still works');
SET ROLE team;
REVOKE INSERT ON app.t FROM "Feed er";
SET ROLE "Feed er";
SELECT throws_ok($$SELECT ingest_once('i', '1', 'second')$$, '42501', NULL, 'the table''s grants apply');
SET ROLE team;
SELECT advisory_ingest.grant_stream('second', 'Feed er');
SELECT advisory_ingest.revoke_stream('second', 'Feed er');
SELECT ok(NOT has_any_column_privilege('Feed er', 'app.t', 'INSERT, SELECT'), 'the last revoke takes the table');

RESET ROLE;
SELECT advisory_ingest.grant_stream('default', 'public');
SET ROLE stranger;
SELECT ok(ingest_once('a', '1'), 'the default stream, granted to everybody');

-- Changes of owner
RESET ROLE;
ALTER TABLE app.t OWNER TO stranger;
SET ROLE team;
SELECT lives_ok($$SELECT advisory_ingest.alter_stream('s', remember => '2 days')$$,
                'a stream stays with its owner when the target changes hands');
RESET ROLE;
REASSIGN OWNED BY team TO stranger;
SET ROLE stranger;
SELECT is(ingest_batch(ARRAY['b', 'j', 'k'], ARRAY['1', '2', '{'], 's'), '{f,t,NULL}', 'REASSIGN OWNED moves it');
RESET ROLE;
DROP OWNED BY stranger;
SELECT results_eq('SELECT count(*)::int FROM advisory_ingest.streams', ARRAY[1], 'DROP OWNED drops it');

SELECT * FROM finish();
ROLLBACK;
