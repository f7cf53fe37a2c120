\set VERBOSITY terse
\pset format unaligned

-- The default counter counts a request once for each product.
SELECT sharded_incr(4242, 'req-1') AS first, sharded_incr(4242, 'req-1') AS again,
       sharded_incr('4242', 'req-1') AS as_text, sharded_incr(7, 'req-1') AS other_product,
       sharded_value(4242) AS value, sharded_value('unknown') AS unknown;
SELECT sharded_incr(4242, 2, -5), sharded_incr(4242, '2', -5), sharded_value(4242);
SELECT sharded_incr_batch(ARRAY['a', 'b', 'a', 'a'], ARRAY[1, 1, 2, 1], '{10,20,30,40}');
SELECT sharded_incr_batch('{a,c}', '{2,2}');
SELECT sharded_incr_batch('{}', '{}');
SELECT * FROM advisory_ingest.default_totals ORDER BY product COLLATE "C";

-- Counts go with the transaction and the savepoint.
BEGIN;
SELECT sharded_incr('undo', 1);
SAVEPOINT s;
SELECT count(sharded_incr('undo', i)), sharded_value('undo') FROM generate_series(2, 5) i;
ROLLBACK TO s;
SELECT sharded_incr('undo', 2), sharded_value('undo');
ROLLBACK;
SELECT sharded_incr('undo', 1), sharded_value('undo');

-- Bad input
SELECT sharded_incr(NULL, 'r');
SELECT sharded_incr('p', NULL);
SELECT sharded_incr('p', 'r', NULL);
SELECT sharded_incr('p', 'r', 1, NULL);
SELECT sharded_incr('p', 'r', 1, 'nothing');
SELECT sharded_incr(1.5, 'r');
SELECT sharded_incr(repeat('p', 2601), 'r');
SELECT sharded_incr('p', repeat('r', 70000));
SELECT sharded_incr_batch('{p,q}', '{r}');
SELECT sharded_incr_batch('{p,q}', '{r,s}', '{1}');
SELECT sharded_incr_batch('{p,q}', '{r,s}', '{1,NULL}');
SELECT sharded_incr_batch('{p,NULL}', '{r,s}');
SELECT sharded_take('p', 'r');
SELECT sharded_release('p', 'r');
BEGIN READ ONLY;
SELECT sharded_value('p');
SELECT sharded_incr('p', 'r');
ROLLBACK;

-- The longest product, which does not compress
SELECT string_agg(md5(i::text), '')::varchar(2600) AS long FROM generate_series(1, 90) i \gset
SELECT sharded_incr(:'long', 1), sharded_incr(:'long', 2), sharded_value(:'long');

-- Overflow changes nothing, and does not use up the request id.
SELECT sharded_incr('big', 1), sharded_incr('big', 2, 9223372036854775806), sharded_value('big');
SELECT sharded_incr('big', 3);
SELECT sharded_incr('big', 3, -7), sharded_value('big');
SELECT sharded_incr_batch('{low,low}', '{1,2}', '{-9223372036854775808,-1}');
SELECT sharded_incr('low', 1, '-9223372036854775808'), sharded_value('low');
SELECT sharded_incr('low', 2, -1);
CALL advisory_ingest.compact_counter('default');
SELECT count(*), sum(value) FROM advisory_ingest.counter_default_shards WHERE product = 'big';

-- An initial value
SELECT advisory_ingest.create_counter('high', initial => 9223372036854775805);
SELECT sharded_value('p', 'high'), sharded_incr('p', 1, 2, 'high'), sharded_value('p', 'high');
SELECT sharded_incr('p', 2, 1, 'high');
TABLE advisory_ingest.high_totals;
SELECT advisory_ingest.drop_products('{p,p,q}', 'high'), sharded_value('p', 'high');
SELECT sharded_incr('p', 1, 2, 'high') AS request_is_still_known;

-- Products and request ids are compared as values of their types.
CREATE TYPE visit AS (page int, day date);
SELECT advisory_ingest.create_counter('prices', 'numeric', 'uuid'),
       advisory_ingest.create_counter('Visits "x"', 'visit', 'bigint'),
       advisory_ingest.create_counter('paths', 'int[]', 'int[]');
SELECT sharded_incr(1.0, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 1, 'prices'),
       sharded_incr(1.00, 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11', 1, 'prices'),
       sharded_incr(1, gen_random_uuid(), 1, 'prices');
TABLE advisory_ingest.prices_totals;
SELECT sharded_incr(1, 'no uuid', 1, 'prices');
SELECT sharded_incr(ROW(1, date '2027-01-02'), 1, 1, 'Visits "x"'),
       sharded_incr('(1,2027-01-02)', '2', 1, 'Visits "x"'),
       sharded_value((1, '2027-01-02')::visit, 'Visits "x"');
SELECT sharded_incr(ARRAY[1, 2], ARRAY[3], 1, 'paths'), sharded_incr('{1,2}', '{3}', 1, 'paths'),
       sharded_value('{1,2}', 'paths');

-- Set-up
SELECT advisory_ingest.create_counter('high');
SELECT advisory_ingest.create_counter('high', if_not_exists => true);
SELECT advisory_ingest.create_counter('bad', shards => 0);
SELECT advisory_ingest.create_counter('bad', shards => NULL);
SELECT advisory_ingest.create_counter('bad', 'json');
SELECT advisory_ingest.create_counter('bad', bounded => true, initial => -1);
SELECT advisory_ingest.create_counter('bad', remember => '0');
SELECT advisory_ingest.alter_counter('high', shards => 1025);
SELECT advisory_ingest.alter_counter('high', remember => '1 day');
SELECT advisory_ingest.alter_counter('high', shards => 4);
SELECT name, product_type, request_type, shards, bounded, remember, initial
FROM advisory_ingest.counters ORDER BY name;

-- A table of shards that has been tampered with is refused.
CREATE INDEX extra ON advisory_ingest.counter_high_shards (value);
SELECT sharded_incr('p', 5, 1, 'high');
DROP INDEX advisory_ingest.extra;
ALTER TABLE advisory_ingest.counter_high_shards ADD note text;
SELECT sharded_value('p', 'high');

SELECT advisory_ingest.drop_counter('default');
SELECT advisory_ingest.drop_counter('nothing');
SELECT advisory_ingest.drop_counter('nothing', if_exists => true);
SELECT count(advisory_ingest.drop_counter(name)) FROM unnest('{high,prices,paths,"Visits \"x\""}'::text[]) name;
SELECT name FROM advisory_ingest.counters;
SELECT sharded_value('p', 'high');
DROP TYPE visit;
