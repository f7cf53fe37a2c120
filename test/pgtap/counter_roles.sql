-- Who may do what with a counter, and what its view shows.
BEGIN;
SELECT no_plan();
CREATE ROLE counter_owner;
CREATE ROLE counter_writer;
CREATE ROLE counter_reader;
CREATE ROLE counter_stranger;
GRANT CREATE ON SCHEMA advisory_ingest TO counter_owner;

SET ROLE counter_stranger;
SELECT throws_ok($$SELECT sharded_incr('p', 'r')$$, '42501', 'permission denied for counter "default"');
SELECT throws_ok($$SELECT advisory_ingest.create_counter('mine')$$, '42501');

SET ROLE counter_owner;
SELECT advisory_ingest.create_counter('quota', bounded => true, initial => 10);
SELECT advisory_ingest.grant_counter('quota', 'counter_writer');
SELECT advisory_ingest.grant_counter('quota', 'counter_reader', read_only => true);

SET ROLE counter_writer;
SELECT is(sharded_take('p', 1, 2, 'quota'), 'taken', 'a writer takes');
SELECT is(sharded_take_all('{p}', 1, '{2}', 'quota'), 'already_taken', 'and retries');
SELECT is(sharded_release('p', 1, 'quota'), 2::bigint, 'releases');
SELECT ok(sharded_incr('p', 1, 5, 'quota'), 'and restocks');
SELECT throws_ok(statement, '42501', NULL, 'a writer may not ' || statement) FROM unnest(ARRAY[
    $$UPDATE advisory_ingest.counter_quota_shards SET value = 99$$,
    $$TABLE advisory_ingest.counter_quota_log$$,
    $$SELECT advisory_ingest.drop_products('{p}', 'quota')$$,
    $$CALL advisory_ingest.compact_counter('quota')$$,
    $$SELECT advisory_ingest.alter_counter('quota', shards => 2)$$,
    $$SELECT advisory_ingest.grant_counter('quota', 'counter_stranger')$$,
    $$SELECT advisory_ingest.drop_counter('quota')$$]) statement;

SET ROLE counter_reader;
SELECT is(sharded_value('p', 'quota'), 15::bigint, 'a reader reads a total');
SELECT results_eq('TABLE advisory_ingest.quota_totals', $$VALUES ('p', 15::bigint)$$, 'and all totals');
SELECT results_eq(
    'SELECT name COLLATE "default", owner::text COLLATE "default", state, accepted, duplicates,
            hot_ratio, shard_bytes > 0 FROM advisory_ingest.counters',
    $$VALUES ('quota', 'counter_owner', 'ready', 2::bigint, 1::bigint, 1.0, true)$$,
    'and sees only this counter');
SELECT throws_ok(statement, '42501', NULL, 'a reader may not ' || statement) FROM unnest(ARRAY[
    $$SELECT sharded_incr('p', 2, 1, 'quota')$$,
    $$SELECT sharded_incr_batch('{}', '{}', NULL, 'quota')$$,
    $$SELECT sharded_take('p', 1, 99, 'quota')$$,
    $$SELECT sharded_take_all('{p}', 1, NULL, 'quota')$$,
    $$SELECT sharded_release('p', 1, 'quota')$$]) statement;

SET ROLE counter_owner;
SELECT advisory_ingest.grant_counter('quota', 'counter_writer', read_only => true);
SELECT advisory_ingest.revoke_counter('quota', 'counter_reader');
SET ROLE counter_writer;
SELECT throws_ok($$SELECT sharded_incr('p', 2, 1, 'quota')$$, '42501', NULL, 'a writer is made a reader');
SET ROLE counter_reader;
SELECT throws_ok($$SELECT sharded_value('p', 'quota')$$, '42501', NULL, 'a revoked role cannot read');
SELECT throws_ok('TABLE advisory_ingest.quota_totals', '42501', NULL, 'by either way');
SELECT is_empty('TABLE advisory_ingest.counters', 'and sees no counter');

SET ROLE counter_owner;
SELECT throws_ok($$SELECT advisory_ingest.alter_counter('default', shards => 2)$$, '42501');
SELECT lives_ok($$CALL advisory_ingest.compact_counter('quota')$$, 'the owner compacts');
RESET ROLE;
DROP OWNED BY counter_owner;
SELECT is(array_agg(name), '{default}', 'the settings go with the tables') FROM advisory_ingest.counters;

SELECT * FROM finish();
ROLLBACK;
