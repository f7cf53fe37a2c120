BEGIN;
SELECT plan(12);

SELECT columns_are('advisory_ingest', 'lock_headroom',
    ARRAY['capacity', 'in_use', 'available', 'key_budget', 'key_budget_available']);
SELECT columns_are('advisory_ingest', 'lock_waits',
    ARRAY['waiter', 'blocker', 'object', 'waiting_for', 'wait_event', 'mode', 'waited',
          'blocker_state', 'blocker_xact_age', 'query', 'blocker_query', 'blockers', 'database']);

CREATE ROLE monitor_plain;
CREATE TABLE public.monitor_mine (id int PRIMARY KEY, a int);
CREATE INDEX monitor_extra ON public.monitor_mine (id);
ALTER TABLE public.monitor_mine OWNER TO monitor_plain;
CREATE TABLE public.monitor_theirs (id int);

-- A role that was granted nothing, with temporary objects in the way of the catalogs.
SET ROLE monitor_plain;
CREATE TEMP TABLE pg_index ();
CREATE TEMP TABLE pg_stat_activity ();

SELECT lives_ok($$SELECT lock_keys(ARRAY(SELECT generate_series(1, 1000)))$$, 'anyone may lock keys');
SELECT ok(try_lock_keys(ARRAY[1]), 'a transaction does not block itself');
SELECT cmp_ok(in_use, '>', 1000::bigint, 'the keys take up slots')
FROM advisory_ingest.lock_headroom;
SELECT cmp_ok(key_budget - key_budget_available, '>', 900::bigint, 'and draw on the budget')
FROM advisory_ingest.lock_headroom;
SELECT is_empty('TABLE advisory_ingest.lock_waits', 'nobody waits');
SELECT is_empty($$SELECT * FROM advisory_ingest.sample_waits('5 ms', '1 ms')$$,
    'the profile leaves out the backend that makes it');

SELECT results_eq($$SELECT finding, fix FROM advisory_ingest.advise('monitor_mine')$$,
    $$VALUES ('redundant index', 'DROP INDEX CONCURRENTLY IF EXISTS public.monitor_extra;')$$,
    'an owner gets advice');
SELECT throws_ok($$SELECT advisory_ingest.advise('monitor_theirs')$$, '42501', NULL,
    'but not on a table that it may not read');
SELECT throws_ok($$SELECT advisory_ingest.advise(0)$$, '42809', NULL, 'nor on nothing');

RESET ROLE;
SELECT is_empty($$SELECT * FROM advisory_ingest.advise('advisory_ingest.stream_default_log')$$,
    'the extension''s own storage is healthy');

SELECT * FROM finish();
ROLLBACK;
