CREATE TEMP VIEW held AS
SELECT kind, mode, count(*)
FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid)
WHERE pid = pg_backend_pid() GROUP BY kind, mode ORDER BY kind, mode;

-- Keys are compared as text, and repeats share a lock.
BEGIN;
SELECT lock_keys(ARRAY[1, 2, 2]);
SELECT lock_keys(ARRAY['1', '2']), lock_keys('{2}'), try_lock_keys(ARRAY[1::bigint]);
SELECT lock_keys(ARRAY['1']::varchar[]), lock_keys(ARRAY['2']::char(5)[]);
TABLE held;
SELECT key, granted
FROM generate_series(1, 3) key, advisory_ingest.key_lock_id(key)
LEFT JOIN pg_locks USING (database, classid, objid, objsubid) ORDER BY key;
SELECT mode
FROM advisory_ingest.namespace_lock_id() JOIN pg_locks USING (database, classid, objid, objsubid);
-- Another namespace has other locks.
SELECT lock_keys(ARRAY[1], namespace => 'other');
TABLE held;
-- They are apart from SQL's own advisory locks.
SELECT pg_advisory_unlock_all();
TABLE held;
COMMIT;
TABLE held;

SELECT advisory_ingest.key_lock_id('A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid)
     = advisory_ingest.key_lock_id('a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11') AS uuid_is_its_text,
       advisory_ingest.key_lock_id('ab', 'c') = advisory_ingest.key_lock_id('b', 'ca') AS run_together;

-- No keys, no locks.
BEGIN;
SELECT lock_keys('{}'), try_lock_keys('{}'::int[]);
TABLE held;
-- A thousand keys have a lock each, however often they are repeated.
SELECT lock_keys(ARRAY(SELECT i % 1000 FROM generate_series(1, 50000) i));
SELECT * FROM held WHERE kind <> 'permit';
ROLLBACK;

-- More than the lock table holds: one lock, which also covers later calls.
BEGIN;
SELECT lock_keys(ARRAY(SELECT generate_series(1, 1000000)));
SELECT lock_keys(ARRAY['more']);
TABLE held;
ROLLBACK;

-- A savepoint takes its own locks with it, and leaves those that were there before.
BEGIN;
SELECT lock_keys(ARRAY['before']);
SAVEPOINT s;
SELECT lock_keys(ARRAY(SELECT generate_series(1, 500)::text) || 'before'::text);
SELECT lock_keys(ARRAY(SELECT generate_series(1, 100000)));
ROLLBACK TO s;
TABLE held;
ROLLBACK;

-- The locks are the transaction's even if a cursor took them and then fails.
BEGIN;
DECLARE c CURSOR FOR SELECT try_lock_keys(ARRAY[1 / i]) FROM generate_series(1, 0, -1) i;
FETCH c;
SAVEPOINT s;
FETCH c;
ROLLBACK TO s;
TABLE held;
ROLLBACK;

-- Bad input
\set VERBOSITY terse
SELECT lock_keys(NULL::text[]);
\echo :SQLSTATE
SELECT lock_keys(ARRAY['a', NULL]);
\echo :SQLSTATE
SELECT try_lock_keys(ARRAY(SELECT generate_series(1, 99999)) || NULL::int);
SELECT lock_keys(ARRAY['a'], NULL);
SELECT advisory_ingest.key_lock_id(NULL);
SELECT lock_keys(ARRAY[[1, 2], [3, 4]]);
\echo :SQLSTATE
SELECT lock_keys(ARRAY[1.0]);
\echo :SQLSTATE
SELECT lock_keys(ARRAY[now()]);
SELECT lock_keys(ARRAY['a', repeat('x', 65537)]);
\echo :SQLSTATE
SELECT count(lock_keys(ARRAY[1], i::text)) FROM generate_series(1, 1000000) i;
\echo :SQLSTATE
TABLE held;
