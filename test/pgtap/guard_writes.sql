-- Every way to write a row meets the guard.
BEGIN;
SELECT no_plan();
SET client_min_messages = warning;

CREATE TABLE t (id serial, k text, month int, note text, PRIMARY KEY (id, month)) PARTITION BY LIST (month);
CREATE TABLE january PARTITION OF t FOR VALUES IN (1);
-- Other column numbers, and a level further down.
CREATE TABLE february (gone int, note text, month int NOT NULL, k text, id int NOT NULL) PARTITION BY HASH (id);
ALTER TABLE february DROP gone;
CREATE TABLE february_0 PARTITION OF february FOR VALUES WITH (MODULUS 1, REMAINDER 0);
ALTER TABLE t ATTACH PARTITION february FOR VALUES IN (2);
CREATE INDEX t_k ON t (k);
INSERT INTO t (k, month) VALUES ('twin', 1), ('twin', 2), ('a', 1), ('b', 2);
SELECT advisory_ingest.guard_unique('t_k');
CREATE TABLE march PARTITION OF t FOR VALUES IN (3);

CREATE FUNCTION pg_temp.is_refused(statement text) RETURNS text LANGUAGE sql
RETURN throws_ok(statement, '23505', NULL, statement);
CREATE FUNCTION pg_temp.months(key text) RETURNS int[] LANGUAGE sql
RETURN ARRAY(SELECT month FROM t WHERE k = key ORDER BY 1);

SELECT pg_temp.is_refused(statement) FROM unnest(ARRAY[
    $$INSERT INTO t (k, month) VALUES ('a', 1)$$,
    $$INSERT INTO t (k, month) VALUES ('a', 2)$$,
    $$INSERT INTO t (k, month) VALUES ('twin', 3)$$,
    $$INSERT INTO t (k, month) VALUES ('new', 1), ('new', 2)$$,
    $$INSERT INTO t (k, month) VALUES ('a', 2) ON CONFLICT DO NOTHING$$,
    $$INSERT INTO march (k, month) VALUES ('b', 3)$$,
    $$INSERT INTO february_0 (id, k, month) VALUES (99, 'a', 2)$$,
    $$UPDATE t SET k = 'a' WHERE k = 'b'$$,
    $$UPDATE t SET k = 'a', month = 3 WHERE k = 'b'$$,
    $$UPDATE t SET k = 'same' WHERE k IN ('a', 'b')$$,
    $$MERGE INTO t USING (SELECT) s ON false WHEN NOT MATCHED THEN INSERT (k, month) VALUES ('a', 3)$$,
    $$MERGE INTO t USING (SELECT) s ON k = 'b' WHEN MATCHED THEN UPDATE SET k = 'a'$$,
    $$WITH one AS (INSERT INTO t (k, month) VALUES ('new', 1)) INSERT INTO t (k, month) VALUES ('new', 2)$$,
    $$INSERT INTO t VALUES (4, 'x', 2) ON CONFLICT (id, month) DO UPDATE SET k = 'a'$$,
    $$SET session_replication_role = replica; INSERT INTO march (k, month) VALUES ('a', 3)$$
]) AS statement;

INSERT INTO t VALUES (3, 'a', 1, 'upserted') ON CONFLICT (id, month) DO UPDATE SET note = excluded.note;
SELECT is((SELECT note FROM t WHERE k = 'a'), 'upserted', 'an upsert on another index updates');
SELECT lives_ok($$UPDATE t SET note = 'seen', k = k WHERE k = 'twin'$$, 'old duplicates can be updated');
SELECT lives_ok($$INSERT INTO t (k, month) VALUES (NULL, 1), (NULL, 1)$$, 'nulls are distinct');
UPDATE t SET k = translate(k, 'ab', 'ba') WHERE k IN ('a', 'b');
SELECT is(pg_temp.months('a'), '{2}', 'one statement can swap two keys');
DELETE FROM t WHERE k = 'a';
SELECT lives_ok($$INSERT INTO t (k, month) VALUES ('a', 1)$$, 'a deleted key is free');
UPDATE t SET month = month + 1 WHERE k IN ('a', 'twin');
SELECT is(pg_temp.months('a') || pg_temp.months('twin'), '{2,2,3}', 'rows move, old duplicates too');

-- Skipping
SELECT advisory_ingest.guard_unique('t_k', 'skip');
WITH kept AS (INSERT INTO t (k, month) VALUES ('a', 1), ('c', 3), ('c', 1) RETURNING k, month)
SELECT is(array_agg(k || month), '{c3}', 'duplicates are skipped, and the first new row wins') FROM kept;
UPDATE t SET month = month - 1 WHERE k IN ('a', 'twin');
SELECT is(pg_temp.months('a') || pg_temp.months('twin'), '{1,1,2}', 'a row that moves is not skipped');
SELECT pg_temp.is_refused($$UPDATE t SET k = 'a' WHERE k = 'c'$$);
SELECT pg_temp.is_refused($$UPDATE t SET k = 'a', month = 2 WHERE k = 'c'$$);
PREPARE merge (text) AS MERGE INTO t USING (VALUES (1), (99), (3)) s (id) ON t.id = s.id
WHEN MATCHED THEN UPDATE SET month = 3
WHEN NOT MATCHED THEN INSERT (k, month) VALUES ($1, 1);
SELECT pg_temp.is_refused($$EXECUTE merge('twin')$$);
EXECUTE merge('merged');
SELECT is(pg_temp.months('twin'), '{2,3}', 'MERGE tells its moves from its inserts');
CREATE TABLE child (id int, month int, FOREIGN KEY (id, month) REFERENCES t ON UPDATE CASCADE);
INSERT INTO child SELECT id, month FROM t WHERE k = 'twin';
UPDATE t SET month = month - 1 WHERE k = 'twin';
SELECT is(pg_temp.months('twin'), '{1,2}', 'rows with children move');

CREATE FUNCTION leave_copy() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO t (k, month) VALUES (NEW.note, 1);
    RETURN NEW;
END $$;
CREATE TRIGGER leave_copy BEFORE INSERT ON march FOR EACH ROW EXECUTE FUNCTION leave_copy();
SELECT pg_temp.is_refused($$UPDATE t SET month = 3, note = k WHERE k = 'a'$$);
SELECT lives_ok($$UPDATE t SET month = 3, note = 'other' WHERE k = 'a'$$,
                'a row moves while a trigger takes another key');

CREATE TABLE lone (k text, month int);
CREATE INDEX lone_k ON lone (k);
SELECT advisory_ingest.guard_unique('lone_k', 'skip');
CREATE TABLE parent (LIKE lone) PARTITION BY LIST (month);
CREATE TABLE sibling PARTITION OF parent FOR VALUES IN (2);
ALTER TABLE parent ATTACH PARTITION lone FOR VALUES IN (1);
INSERT INTO parent VALUES ('a', 1), ('a', 2);
SELECT pg_temp.is_refused('UPDATE parent SET month = 1');
SELECT is_empty($$INSERT INTO parent VALUES ('a', 1) RETURNING k$$, 'a table skips as a partition too');

-- A partition in another schema, with a guard of its own under the same names
CREATE SCHEMA tenant;
CREATE TABLE same (a int, b int) PARTITION BY LIST (a);
CREATE TABLE tenant.same PARTITION OF same DEFAULT;
CREATE INDEX same_key ON tenant.same (b);
CREATE INDEX same_key ON same (a);
SELECT advisory_ingest.guard_unique('tenant.same_key');
SELECT advisory_ingest.guard_unique('same_key');
INSERT INTO same VALUES (1, 1);
SELECT pg_temp.is_refused('INSERT INTO same VALUES (1, 2)');
SELECT pg_temp.is_refused('INSERT INTO same VALUES (2, 1)');

-- Other triggers
CREATE TABLE u (id int PRIMARY KEY, k text, note text);
CREATE INDEX u_k ON u (k);
INSERT INTO u VALUES (1, 'a'), (2, 'twin'), (3, 'twin');
SELECT advisory_ingest.guard_unique('u_k');
CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.k := lower(NEW.k);
    IF NEW.note = 'echo' THEN
        INSERT INTO u VALUES (-NEW.id, NEW.k);
    ELSIF NEW.note = 'rekey' THEN
        NEW.k := 'a';
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER "~~last" BEFORE INSERT OR UPDATE ON u FOR EACH ROW EXECUTE FUNCTION meddle();
SELECT pg_temp.is_refused($$INSERT INTO u VALUES (4, 'A')$$);
SELECT pg_temp.is_refused($$INSERT INTO u VALUES (4, 'b', 'echo')$$);
SELECT pg_temp.is_refused($$UPDATE u SET note = 'rekey' WHERE id = 2$$);
SELECT lives_ok($$UPDATE u SET k = 'TWIN' WHERE id = 2$$, 'a later trigger can restore the key');
SELECT advisory_ingest.guard_unique('u_k', 'skip');
INSERT INTO u VALUES (10, 'c');
SET LOCAL session_replication_role = replica;
INSERT INTO u VALUES (11, 'D');
RESET session_replication_role;
INSERT INTO u VALUES (12, 'D');
SELECT is((SELECT k FROM u WHERE id = 12), 'd', 'a row is not skipped for a key that it does not keep');
SELECT pg_temp.is_refused($$INSERT INTO u VALUES (13, 'c')$$);
ALTER TABLE u DISABLE TRIGGER "~~last";
SELECT is_empty($$INSERT INTO u VALUES (13, 'c') RETURNING id$$, 'a disabled trigger changes no key');
ALTER TABLE u ENABLE TRIGGER "~~last";
SELECT advisory_ingest.guard_unique('u_k');
ALTER TRIGGER "~~last" ON u RENAME TO zzz;
SELECT pg_temp.is_refused($$INSERT INTO u VALUES (4, 'A')$$);
SELECT pg_temp.is_refused($$INSERT INTO u VALUES (4, 'b', 'echo')$$);
SELECT pg_temp.is_refused($$SELECT get_or_create(NULL::u, '{"id": 4, "k": "b", "note": "echo"}')$$);
DROP TRIGGER zzz ON u;

-- A CHECK runs after all triggers.
CREATE FUNCTION echo(id int, k text) RETURNS boolean LANGUAGE sql
AS 'INSERT INTO u VALUES (-id, k) RETURNING true';
ALTER TABLE u ADD CHECK (CASE WHEN note = 'echo' THEN echo(id, k) END);
SELECT pg_temp.is_refused($$INSERT INTO u VALUES (4, 'b', 'echo')$$);

CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE u SET note = 'touched' WHERE id = NEW.id;
    RETURN NULL;
END $$;
CREATE TRIGGER touch AFTER INSERT ON u FOR EACH ROW EXECUTE FUNCTION touch();
SELECT pg_temp.is_refused($$INSERT INTO u VALUES (4, 'a')$$);

CREATE VIEW own_key_locks AS
SELECT FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid) WHERE kind = 'guard_key' AND pid = pg_backend_pid();

-- No lock outlives its statement, even if its row is never stored.
INSERT INTO u VALUES (1, 'never stored') ON CONFLICT DO NOTHING;
DO $$
BEGIN
    INSERT INTO u VALUES (1, 'nor this') ON CONFLICT DO NOTHING;
    ASSERT NOT EXISTS (SELECT FROM own_key_locks);
END $$;
SELECT throws_ok($$INSERT INTO u VALUES (1, 'fails')$$, '23505');
SELECT is_empty($$SELECT 1 FROM own_key_locks$$);

SELECT * FROM finish();
ROLLBACK;
