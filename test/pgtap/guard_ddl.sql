-- Setting and dropping guards, and other DDL around them.
BEGIN;
SELECT no_plan();
SET client_min_messages = warning;

CREATE TABLE t (k text, month int) PARTITION BY LIST (month);
CREATE TABLE january PARTITION OF t FOR VALUES IN (1);
CREATE TABLE spring PARTITION OF t FOR VALUES IN (3, 4) PARTITION BY LIST (month);
CREATE INDEX t_k ON t (k);
CREATE INDEX t_hash ON t USING hash (k);
CREATE INDEX t_invalid ON ONLY t (month);
CREATE UNIQUE INDEX t_unique ON t (k, month);
CREATE MATERIALIZED VIEW m AS SELECT 1 AS k;
CREATE INDEX m_k ON m (k);

SELECT throws_ok('SELECT advisory_ingest.' || call, code, NULL, call) FROM (VALUES
    ($$guard_unique(NULL)$$, '22004'),
    ($$guard_unique('t')$$, '42809'),
    ($$guard_unique(1)$$, '42704'),
    ($$guard_unique('t_hash')$$, '42809'),
    ($$guard_unique('t_unique')$$, '42809'),
    ($$guard_unique('m_k')$$, '42809'),
    ($$guard_unique('t_invalid')$$, '55000'),
    ($$guard_unique('t_k', 'ignore')$$, '22023'),
    ($$guard_unique('t_k', 'error', NULL)$$, '22004'),
    ($$drop_guard('t_k')$$, '42704'),
    ($$find_duplicates('t')$$, '42809'),
    ($$find_duplicates(NULL)$$, '22004'),
    ($$promote('t_k')$$, '42704'),
    ($$guard_claim()$$, '39P01')
) AS cases (call, code);
SELECT lives_ok($$SELECT advisory_ingest.drop_guard('t_k', if_exists => true)$$);
DROP INDEX t_hash, t_invalid, t_unique;

INSERT INTO t VALUES ('a', 1);
CREATE TEMPORARY TABLE reads AS SELECT seq_scan FROM pg_stat_xact_user_tables WHERE relname = 'january';
SELECT advisory_ingest.guard_unique('t_k', 'skip');
SELECT is(seq_scan, (TABLE reads), 'setting a guard reads no rows')
FROM pg_stat_xact_user_tables WHERE relname = 'january';
SELECT advisory_ingest.guard_unique('t_k', nulls_distinct => false);
SELECT results_eq('SELECT name COLLATE "default", on_duplicate COLLATE "default", nulls_distinct, partitions FROM advisory_ingest.guards',
                  $$VALUES ('t_k', 'error', false, 1::bigint)$$, 'a second call sets the options');

-- Attaching
CREATE TABLE march (month int, k text);
INSERT INTO march VALUES (3, 'a');
SELECT throws_ok($$UPDATE march SET month = 5; ALTER TABLE t ATTACH PARTITION march DEFAULT$$, '23505');
SELECT throws_ok('ALTER TABLE spring ATTACH PARTITION march FOR VALUES IN (3)', '23505');
UPDATE march SET k = 'b';
INSERT INTO march VALUES (3, 'b');
SELECT throws_ok('ALTER TABLE spring ATTACH PARTITION march FOR VALUES IN (3)', '23505', NULL,
                 'a new partition cannot bring its own duplicates');
TRUNCATE march;
INSERT INTO march VALUES (3, 'b');
ALTER TABLE spring ATTACH PARTITION march FOR VALUES IN (3);
SELECT throws_ok($$INSERT INTO january VALUES ('b', 1)$$, '23505');
SELECT throws_ok($$INSERT INTO march VALUES (3, 'a')$$, '23505');
ALTER TABLE spring DETACH PARTITION march;
SELECT lives_ok($$INSERT INTO january VALUES ('b', 1); INSERT INTO march VALUES (3, 'b')$$,
                'a detached table is on its own');
CREATE FOREIGN DATA WRAPPER nothing;
CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
SELECT throws_ok('CREATE FOREIGN TABLE far PARTITION OF t DEFAULT SERVER nowhere', '0A000');

-- Renaming and rebuilding
CREATE SCHEMA "Else where";
ALTER INDEX t_k RENAME TO middle;
ALTER TABLE middle RENAME TO "it's \ ключ";
ALTER TABLE t RENAME k TO key;
ALTER TABLE t ALTER key TYPE varchar(10);
ALTER TABLE t RENAME TO "T";
ALTER TABLE "T" SET SCHEMA "Else where";
REINDEX TABLE january;
SELECT throws_ok($$INSERT INTO january VALUES ('a', 1)$$, '23505',
                 'duplicate key value violates unique constraint "it''s \ ключ"');
SELECT is(state, 'unchecked') FROM advisory_ingest.guards WHERE name = 'it''s \ ключ';
ALTER TABLE "Else where"."T" SET SCHEMA public;
ALTER TABLE "T" RENAME TO t;
ALTER INDEX "it's \ ключ" RENAME TO t_k;

-- Dropping
SELECT throws_ok('DROP INDEX t_k', '2BP01');
SELECT throws_ok('ALTER TABLE t DROP key', '2BP01');
SELECT throws_ok('SET session_replication_role = replica; DROP INDEX t_k', '2BP01');
ALTER TABLE january DISABLE TRIGGER USER;
SELECT is(state, 'broken', 'the view shows a trigger that is off') FROM advisory_ingest.guards;
SELECT lives_ok(next_step) FROM advisory_ingest.guards;
SELECT is(state, 'unchecked', 'and how to mend it') FROM advisory_ingest.guards;

ALTER EVENT TRIGGER advisory_ingest_before DISABLE;
ALTER EVENT TRIGGER advisory_ingest_drops DISABLE;
DROP INDEX t_k;
SELECT throws_ok($$INSERT INTO t VALUES ('z', 1)$$, '55000', NULL, 'without its index a guard refuses');
SELECT is(state, 'broken') FROM advisory_ingest.guards;
SELECT lives_ok($$SET check_function_bodies = off; INSERT INTO t VALUES ('z', 1); RESET check_function_bodies$$,
                'except in a restore');
CREATE ROLE writer;
GRANT INSERT ON t TO writer;
SELECT throws_ok($$SET ROLE writer; SET check_function_bodies = off; INSERT INTO t VALUES ('z', 1)$$,
                 '55000', NULL, 'which only an owner can claim to be');
RESET ROLE;
RESET check_function_bodies;
CREATE INDEX t_k ON t (key);
SELECT throws_ok($$INSERT INTO t VALUES ('z', 1)$$, '23505');
ALTER EVENT TRIGGER advisory_ingest_before ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_drops ENABLE ALWAYS;

SELECT advisory_ingest.drop_guard('t_k');
SELECT lives_ok($$INSERT INTO t VALUES ('a', 1)$$);
SELECT is_empty($$SELECT 1 FROM pg_trigger WHERE tgrelid IN ('t'::regclass, 'january'::regclass)$$);
SELECT advisory_ingest.guard_unique('t_k');
SELECT lives_ok('DROP TABLE t', 'a guard goes with its table');
SELECT is_empty('TABLE advisory_ingest.guards');

CREATE TABLE price (amount numeric);
CREATE INDEX price_amount ON price (amount);
INSERT INTO price VALUES (1.1), (1.2);
SELECT advisory_ingest.guard_unique('price_amount');
CALL advisory_ingest.remove_duplicates('price_amount');
SELECT throws_ok('ALTER TABLE price ALTER amount TYPE int', '23505', NULL, 'a new type can make keys equal');
ALTER TABLE price ALTER amount TYPE numeric(5, 1);
SELECT is(state, 'clean', 'unless it is checked')
FROM advisory_ingest.guards WHERE name = 'price_amount';

SELECT * FROM finish();
ROLLBACK;
