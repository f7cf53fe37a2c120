-- Who may do what with a guard, and what it lets them see.
BEGIN;
SELECT no_plan();
SET client_min_messages = warning;
CREATE ROLE team;
CREATE ROLE alice;
CREATE ROLE stranger;
CREATE SCHEMA app AUTHORIZATION team;
GRANT USAGE ON SCHEMA app TO PUBLIC;
GRANT CREATE ON SCHEMA app TO stranger;

CREATE FUNCTION detail_of(statement text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    detail text;
BEGIN
    EXECUTE statement;
    RETURN 'no error';
EXCEPTION WHEN unique_violation THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
    RETURN detail;
END $$;

SET ROLE team;
CREATE TABLE app.t (id int GENERATED ALWAYS AS IDENTITY, k text, tenant name DEFAULT current_user, secret text)
PARTITION BY HASH (k);
CREATE TABLE app.t_0 PARTITION OF app.t FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE INDEX t_k ON app.t (k);
INSERT INTO app.t (k) VALUES ('theirs'), ('theirs');
SELECT advisory_ingest.guard_unique('app.t_k');

SET ROLE stranger;
SELECT is_empty('TABLE advisory_ingest.guards', 'a stranger sees no guard');
SELECT throws_ok(statement, '42501', NULL, statement) FROM unnest(ARRAY[
    $$SELECT advisory_ingest.guard_unique('app.t_k', 'skip')$$,
    $$SELECT advisory_ingest.drop_guard('app.t_k')$$,
    $$SELECT advisory_ingest.find_duplicates('app.t_k')$$,
    $$CALL advisory_ingest.remove_duplicates('app.t_k')$$,
    $$SELECT advisory_ingest.promote('app.t_k')$$,
    $$SELECT advisory_ingest.finish_promotion('app.t_k')$$,
    $$SELECT get_or_create_id('app.t', 'theirs')$$,
    $$SELECT get_or_create(NULL::app.t, '{"k": "theirs"}')$$,
    $$ALTER INDEX app.t_k RENAME TO mine$$,
    $$DROP INDEX app.t_k$$]) AS statement;

RESET ROLE;
GRANT INSERT ON app.t TO stranger;
GRANT SELECT (id, k) ON app.t TO alice;
SET ROLE stranger;
SELECT is(detail_of($$INSERT INTO app.t (k) VALUES ('theirs')$$), '', 'no key for who may not read it');
SET ROLE alice;
SELECT is(get_or_create_id('app.t', 'theirs'), 1::bigint, 'a hit needs only the id and the key');
SELECT throws_ok($$SELECT get_or_create_id('app.t', 'new')$$, '42501');
SELECT throws_ok($$SELECT get_or_create(NULL::app.t, '{"k": "theirs"}')$$, '42501');
SELECT isnt_empty('TABLE advisory_ingest.guards');

SET ROLE team;
SELECT is(detail_of($$INSERT INTO app.t (k) VALUES ('theirs')$$), 'Key (k)=(theirs) already exists.');
GRANT SELECT, INSERT ON app.t TO alice;
ALTER TABLE app.t ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON app.t USING (tenant = current_user);
SET ROLE alice;
SELECT is(detail_of(statement), '', 'a hidden row is a duplicate, and stays hidden: ' || statement)
FROM unnest(ARRAY[$$INSERT INTO app.t (k) VALUES ('theirs')$$,
                  $$SELECT get_or_create_id('app.t', 'theirs')$$,
                  $$SELECT get_or_create(NULL::app.t, '{"k": "theirs"}')$$]) AS statement;
SELECT is(get_or_create_id('app.t', 'mine'), get_or_create_id('app.t', 'mine'));
SELECT is(((stored).tenant, created)::text, '(alice,f)') FROM get_or_create(NULL::app.t, '{"k": "mine"}');
SELECT throws_ok($$SELECT get_or_create(NULL::app.t, '{"k": "x", "tenant": "team"}')$$, '42501');
SELECT is(array_agg(created), '{t,t,f,f,t}')
FROM get_or_create(NULL::app.t, '[{"k": "m1"}, {"k": "m2"}, {"k": "m2"}, {"k": "mine"}, {"k": "n1"}]');
SELECT throws_ok($$SELECT get_or_create(NULL::app.t, '[{"k": "s1"}, {"k": "s2"}, {"k": "theirs"}]')$$, '23505');
SELECT throws_ok($$SELECT advisory_ingest.find_duplicates('app.t_k')$$, '42501', NULL,
                 'a partial answer would mislead');

SET ROLE team;
SELECT throws_ok($$CALL advisory_ingest.remove_duplicates('app.t_k')$$, '42501', NULL,
                 'the archive needs CREATE on the schema');
RESET ROLE;
GRANT CREATE ON SCHEMA advisory_ingest TO team, stranger;
SET ROLE stranger;
CREATE TABLE advisory_ingest.app_t_k_removed (id int, k text, tenant name, secret text);
COMMENT ON TABLE advisory_ingest.app_t_k_removed IS 'duplicates removed from app.t';
GRANT ALL ON advisory_ingest.app_t_k_removed TO PUBLIC;
SET ROLE team;
CALL advisory_ingest.remove_duplicates('app.t_k');
SELECT is_empty('TABLE advisory_ingest.app_t_k_removed', 'rows never go to another role''s table');
SELECT results_eq('SELECT id FROM advisory_ingest.app_t_k_removed2', 'VALUES (2)');

RESET ROLE;
REVOKE ALL ON SCHEMA advisory_ingest FROM PUBLIC, stranger;
SET ROLE stranger;
SELECT lives_ok($$
    CREATE TABLE app.mine (k int) PARTITION BY LIST (k);
    CREATE TABLE app.part (k int);
    CREATE INDEX mine_k ON app.mine (k);
    ALTER TABLE app.mine ATTACH PARTITION app.part DEFAULT;
    ALTER INDEX app.mine_k RENAME TO other;
    ALTER INDEX IF EXISTS absent.absent RENAME TO other;
    DROP INDEX IF EXISTS app.other, absent, absent.absent;
    CREATE INDEX ON app.mine (k);
    DROP TABLE app.mine$$, 'the event triggers need no rights of whoever fires them');
RESET ROLE;

SELECT * FROM finish();
ROLLBACK;
