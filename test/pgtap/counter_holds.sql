-- The arguments of holds, and who may see them.
BEGIN;
SELECT no_plan();
CREATE ROLE holds_owner;
CREATE ROLE holds_heir;
CREATE ROLE holds_reader;
CREATE ROLE holds_stranger;
CREATE ROLE holds_monitor IN ROLE pg_monitor;
GRANT CREATE ON SCHEMA advisory_ingest TO holds_owner;

SET ROLE holds_owner;
SELECT advisory_ingest.create_counter('My seats', 'int', 'uuid', bounded => true, initial => 10);
SELECT advisory_ingest.grant_counter('My seats', 'holds_reader', read_only => true);
\set request '''00000000-0000-0000-0000-000000000001'''

SELECT throws_ok(format($$SELECT sharded_take(1, %L, 1, 'My seats', %L)$$, :request, hold),
                 '22023', NULL, 'a hold of ' || hold)
FROM unnest('{0,-1 min,-1 year 361 days,1 day -25 h}'::text[]) hold;
SELECT throws_ok(format($$SELECT sharded_take(1, %L, 1, 'My seats', '1000000 years')$$, :request), '22008');
SELECT throws_ok(format($$SELECT sharded_release(1, %L, 'My seats', -1)$$, :request),
                 '22023', 'argument "keep" must be zero or more, not -1');
SELECT throws_ok(format($$SELECT sharded_release(1, %L, 'My seats', NULL)$$, :request), '22004');
SELECT throws_ok(format($$SELECT sharded_confirm_all('{1,NULL}', %L, 'My seats')$$, :request), '22004');

SELECT is(sharded_take(1, :request, counter => 'My seats', hold => '10 min'), 'taken', 'a hold by name');
SELECT is(sharded_take(2, :request, 2, 'My seats', NULL), 'taken', 'a null hold is none');
SELECT results_eq(
    $$SELECT product, amount, expires_at - statement_timestamp() BETWEEN '5 min' AND '10 min'
      FROM advisory_ingest."My seats_holds"$$,
    'VALUES (1, 1::bigint, true)', 'the view has the hold alone');

SET ROLE holds_reader;
SELECT is(count(*), 1::bigint, 'a reader sees holds') FROM advisory_ingest."My seats_holds";
SELECT throws_ok(statement, '42501', NULL, 'a reader may not ' || statement) FROM unnest(ARRAY[
    format($$SELECT sharded_confirm(1, %L, 'My seats')$$, :request),
    $$DELETE FROM advisory_ingest."My seats_holds"$$,
    $$TABLE advisory_ingest."My seats_holds" FOR UPDATE$$,
    $$TABLE advisory_ingest."counter_My seats_held"$$]) statement;

SET ROLE holds_stranger;
SELECT throws_ok('TABLE advisory_ingest."My seats_holds"', '42501');
SELECT throws_ok('EXPLAIN SELECT FROM advisory_ingest."My seats_holds" WHERE product = 1', '42501');
SELECT is(advisory_ingest.open_holds('My seats'), NULL, 'a stranger is not told their number');

SET ROLE holds_monitor;
SELECT results_eq('SELECT open_holds FROM advisory_ingest.counters ORDER BY name', 'VALUES (1::bigint), (0)',
                  'a monitor is');
SELECT throws_ok('TABLE advisory_ingest."My seats_holds"', '42501');

RESET ROLE;
CREATE VIEW held_products AS SELECT product FROM advisory_ingest."My seats_holds";
GRANT SELECT ON held_products TO holds_stranger;
SET ROLE holds_stranger;
SELECT results_eq('TABLE held_products', 'VALUES (1)', 'a view over the holds has its owner''s rights');

RESET ROLE;
DROP VIEW held_products;
SELECT throws_ok(statement, '55000', 'counter "default" is not bounded') FROM unnest(ARRAY[
    $$SELECT sharded_take('p', 'r', hold => '1 min')$$,
    $$SELECT sharded_confirm('p', 'r')$$,
    $$SELECT sharded_release('p', 'r', keep => 1)$$]) statement;
REASSIGN OWNED BY holds_owner TO holds_heir;

SET ROLE holds_heir;
SELECT is(sharded_confirm(1, :request, 'My seats'), 'confirmed', 'holds pass to a new owner');
SELECT advisory_ingest.revoke_counter('My seats', 'holds_reader');
SET ROLE holds_reader;
SELECT throws_ok('TABLE advisory_ingest."My seats_holds"', '42501');
SET ROLE holds_heir;
SELECT advisory_ingest.drop_counter('My seats');
SELECT is_empty($$SELECT relname FROM pg_class WHERE relname ~ 'My seats'$$, 'a drop leaves nothing');

RESET ROLE;
SELECT finish();
ROLLBACK;
