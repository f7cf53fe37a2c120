\set VERBOSITY terse
\pset format unaligned

SELECT advisory_ingest.create_counter('stock', bounded => true);

-- A refusal is not remembered, and a restock may share a take's request id.
SELECT sharded_take('hat', 'r1', 2, 'stock');
SELECT sharded_incr('hat', 'r1', 3, 'stock'), sharded_take('hat', 'r1', 2, 'stock'),
       sharded_value('hat', 'stock');
SELECT sharded_take('hat', 'r2', 2, 'stock') AS too_many, sharded_take('hat', 'r2', 1, 'stock') AS last;

-- A success is retried after the sell-out.
SELECT sharded_take('hat', 'r1', 2, 'stock'), sharded_value('hat', 'stock');

-- Releases
SELECT sharded_release('hat', 'r1', 'stock') AS first, sharded_release('hat', 'r1', 'stock') AS again,
       sharded_take('hat', 'r1', 2, 'stock') AS retry, sharded_value('hat', 'stock');
SELECT sharded_release('hat', 'r3', 'stock') AS never_taken, sharded_take('hat', 'r3', 1, 'stock');

-- Carts
SELECT sharded_incr_batch('{cap,pin}', '{s,s}', '{5,1}', 'stock');
SELECT sharded_take_all('{cap,pin,pin}', 'c1', NULL, 'stock') AS pins_add_up;
SELECT sharded_take_all('{cap,pin,cap}', 'c1', '{1,1,2}', 'stock');
SELECT sharded_take_all('{pin,cap}', 'c1', '{1,3}', 'stock');
SELECT sharded_take_all('{pin,hat}', 'c1', '{1,1}', 'stock');
\echo :LAST_ERROR_SQLSTATE
SELECT sharded_release('cap', 'c1', 'stock'), sharded_take_all('{pin,cap}', 'c1', '{1,3}', 'stock');
SELECT sharded_take_all('{}', 'c2', '{}', 'stock');
SELECT * FROM advisory_ingest.stock_totals ORDER BY product;

-- Bad amounts
SELECT sharded_incr('hat', 'x', -1, 'stock');
SELECT sharded_take('hat', 'x', 0, 'stock');
SELECT sharded_take('hat', 'x', NULL, 'stock');
SELECT sharded_take_all('{hat,cap}', 'x', '{1,-1}', 'stock');
SELECT sharded_take_all('{hat,cap}', 'x', '{1}', 'stock');
SELECT sharded_take_all('{hat,hat}', 'x', '{9223372036854775807,1}', 'stock');

-- At the limit of bigint, a release can overflow too.
SELECT sharded_incr('sand', 1, 5, 'stock'), sharded_incr('sand', 2, 9223372036854775802, 'stock');
SELECT sharded_take('sand', 1, 9223372036854775803, 'stock'), sharded_value('sand', 'stock');
SELECT sharded_incr('sand', 3, 1, 'stock');
SELECT sharded_release('sand', 1, 'stock');
SELECT sharded_take('sand', 2, 5, 'stock'), sharded_release('sand', 1, 'stock'),
       sharded_value('sand', 'stock');

-- A quota: the initial units are given once, whatever else happens to the product.
SELECT advisory_ingest.create_counter('quota', bounded => true, initial => 10);
SELECT sharded_take('ann', 1, 11, 'quota'), sharded_value('ann', 'quota');
SELECT sharded_take('ann', 1, 6, 'quota'), sharded_take('ann', 2, 6, 'quota'),
       sharded_incr('ann', 1, 3, 'quota'), sharded_take('ann', 2, 6, 'quota');
SELECT sharded_incr('bob', 1, 5, 'quota'), sharded_take('bob', 1, 15, 'quota'),
       sharded_release('bob', 1, 'quota'), sharded_take('bob', 2, 15, 'quota');
CALL advisory_ingest.compact_counter('quota');
SELECT * FROM advisory_ingest.quota_totals ORDER BY product;
SELECT count(*) FROM advisory_ingest.counter_quota_shards;
SELECT sharded_take('bob', 3, 1, 'quota');
SELECT advisory_ingest.drop_products('{bob}', 'quota'), sharded_value('bob', 'quota');

-- Many takes in one statement
SELECT answer, count(*)
FROM generate_series(1, 25) i, sharded_take('eve', i, 1, 'quota') answer GROUP BY 1 ORDER BY 1;

SELECT advisory_ingest.drop_counter('stock'), advisory_ingest.drop_counter('quota');
