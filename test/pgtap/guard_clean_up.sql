-- remove_duplicates inside a transaction. duplicates/test_remove.py has it commit.
BEGIN;
SELECT no_plan();
SET client_min_messages = error;

CREATE FUNCTION pg_temp.clean_up(arguments text DEFAULT '') RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    result record;
BEGIN
    EXECUTE format('CALL advisory_ingest.remove_duplicates(''t_k''%s)', ', ' || nullif(arguments, '')) INTO result;
    RETURN result;
END $$;

CREATE TABLE t (id int PRIMARY KEY, k text, score int, code int UNIQUE, boss int, children int DEFAULT 0);
CREATE INDEX t_k ON t (k);
CREATE PROCEDURE pg_temp.refill() LANGUAGE sql AS $$
    SELECT advisory_ingest.drop_guard('t_k', true);
    DELETE FROM t;
    INSERT INTO t (id, k, score) VALUES (3, 'a', 9), (2, 'a', 5), (1, 'a', 1), (4, 'b', 1), (5, 'b', 1),
                                        (6, 'c', 1), (7, NULL, 1), (8, NULL, 1);
    SELECT advisory_ingest.guard_unique('t_k');
$$;
CREATE VIEW ids AS SELECT array_agg(id ORDER BY id) FROM t;
CALL pg_temp.refill();

SELECT results_eq($$SELECT * FROM advisory_ingest.find_duplicates('t_k')$$, $$VALUES ('a', 3::bigint), ('b', 2)$$);
SELECT throws_ok($$SELECT advisory_ingest.promote('t_k')$$, '55000');
SELECT throws_ok($$SELECT advisory_ingest.finish_promotion('t_k')$$, '55000');
SELECT throws_ok($$SELECT pg_temp.clean_up('batch_size => 0')$$, '22023');
SELECT throws_ok($$SELECT pg_temp.clean_up('dry_run => NULL')$$, '22004');
SELECT throws_ok($$SELECT pg_temp.clean_up('keep => ''typo''')$$, '42703');
SELECT is(pg_temp.clean_up('dry_run => true'), '(3,0,)');
SELECT is((TABLE ids), '{1,2,3,4,5,6,7,8}', 'a dry run removes nothing');
SELECT is(state, 'unchecked') FROM advisory_ingest.guards;

SET lock_timeout = '7s';
SELECT is(pg_temp.clean_up(), '(3,0,advisory_ingest.t_k_removed)');
SELECT is(current_setting('lock_timeout'), '7s');
SELECT is((TABLE ids), '{1,4,6,7,8}', 'the lowest id stays');
SELECT set_eq('SELECT id, k, score FROM advisory_ingest.t_k_removed', $$VALUES (2, 'a', 5), (3, 'a', 9), (5, 'b', 1)$$);
SELECT is((state, duplicated_keys)::text, '(clean,0)') FROM advisory_ingest.guards;
SELECT is(pg_temp.clean_up(), '(0,0,)');

CALL pg_temp.refill();
CREATE FUNCTION worth(score int) RETURNS int LANGUAGE sql RETURN score * 2;
SELECT is(pg_temp.clean_up($$keep => 'worth(t.score) DESC', batch_size => 1$$), '(3,0,advisory_ingest.t_k_removed)');
SELECT is((TABLE ids), '{3,4,6,7,8}', 'keep chooses, and the id breaks ties');

-- Foreign keys
CALL pg_temp.refill();
ALTER TABLE t ADD FOREIGN KEY (boss) REFERENCES t ON DELETE CASCADE;
CREATE TABLE child (parent int REFERENCES t ON DELETE CASCADE, tag text, UNIQUE (parent, tag)) PARTITION BY LIST (tag);
CREATE TABLE child_rest PARTITION OF child DEFAULT;
CREATE FUNCTION count_child() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE t SET children = (SELECT count(*) FROM child WHERE parent = id) WHERE id IN (OLD.parent, NEW.parent);
    RETURN NULL;
END $$;
CREATE TRIGGER count_child AFTER UPDATE ON child FOR EACH ROW EXECUTE FUNCTION count_child();
INSERT INTO child VALUES (2, 'x'), (3, 'y'), (4, 'x'), (5, 'x');
UPDATE t SET boss = 3 WHERE id IN (1, 2, 6);
SELECT throws_ok('SELECT pg_temp.clean_up()', '23503');
SELECT is(pg_temp.clean_up('repoint => true'), '(2,1,advisory_ingest.t_k_removed)',
          'a key whose children collide is skipped');
SELECT bag_eq('TABLE child', $$VALUES (1, 'x'), (1, 'y'), (4, 'x'), (5, 'x')$$);
SELECT set_eq('SELECT id, boss, children FROM t WHERE boss > 0', 'VALUES (1, 1, 2), (6, 1, 0)');
SELECT is((state, duplicated_keys)::text, '(cleaning,1)') FROM advisory_ingest.guards;

DELETE FROM child;
CREATE TABLE by_code (code int REFERENCES t (code) ON DELETE SET NULL);
UPDATE t SET code = 55 WHERE id = 5;
INSERT INTO by_code VALUES (55);
SELECT is(pg_temp.clean_up('repoint => true'), '(0,1,)', 'a child cannot move to a null');
UPDATE t SET code = 44 WHERE id = 4;
CREATE FUNCTION spare() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER spare BEFORE DELETE ON t FOR EACH ROW EXECUTE FUNCTION spare();
SELECT is(pg_temp.clean_up('repoint => true'), '(0,1,)', 'a row that a trigger spares is not counted');
DROP TRIGGER spare ON t;
ALTER TABLE t ADD later int;
SELECT is(pg_temp.clean_up('repoint => true'), '(1,0,advisory_ingest.t_k_removed2)', 'new columns, new archive');
SELECT results_eq('TABLE by_code', 'VALUES (44)');

-- What can never be promoted
SELECT advisory_ingest.guard_unique('t_k', 'skip');
SELECT throws_like($$SELECT advisory_ingest.promote('t_k')$$, '%cannot skip%');
SELECT advisory_ingest.guard_unique('t_k');
CREATE INDEX t_k_unique ON t (score);
SELECT throws_ok($$SELECT advisory_ingest.promote('t_k')$$, '42P07');
DROP TABLE t CASCADE;

CREATE TABLE t (id serial, k text, month int, PRIMARY KEY (id, month)) PARTITION BY LIST (month);
CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2);
CREATE TABLE note (id int, month int, FOREIGN KEY (id, month) REFERENCES t ON DELETE CASCADE);
CREATE INDEX t_k ON t (k);
INSERT INTO t (k, month) VALUES ('a', 2), ('b', 1), ('a', 1), ('c', 2);
INSERT INTO note VALUES (3, 1);
SELECT advisory_ingest.guard_unique('t_k');
SELECT alike(pg_temp.clean_up('repoint => true'), '(1,0,%');
SELECT set_eq('SELECT id FROM t', ARRAY[1, 2, 4], 'a row at the same place in another partition stays');
SELECT results_eq('TABLE note', 'VALUES (1, 2)');
SELECT throws_like($$SELECT advisory_ingest.promote('t_k')$$, '%must include the partition key%');
SELECT alike(next_step, '-- none%partition key%') FROM advisory_ingest.guards;

-- The work grows no faster than the job.
CREATE TABLE big (id int PRIMARY KEY, k int);
CREATE INDEX big_k ON big (k);
INSERT INTO big SELECT i, i % 2000 FROM generate_series(1, 3000) AS i;
CREATE TABLE big_child (id int REFERENCES big);
INSERT INTO big_child SELECT i % 20 + 1 FROM generate_series(1, 1000) AS i;
ANALYZE big, big_child;
CREATE FUNCTION pg_temp.vain_comparisons(query text) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
    plan jsonb;
BEGIN
    EXECUTE 'EXPLAIN (ANALYZE, FORMAT JSON) ' || query INTO plan;
    RETURN (SELECT coalesce(sum(n::numeric), 0)
            FROM jsonb_path_query(plan, 'strict $.**."Rows Removed by Join Filter"') AS n);
END $$;
SELECT advisory_ingest.list_surplus('big_k', NULL, '', false, 1, advisory_ingest.start_clean_up('big_k'));
SELECT cmp_ok(pg_temp.vain_comparisons(find_child), '<', 10000.0, 'not every surplus row meets every child')
FROM advisory_ingest.foreign_key_sql('big_k');

CREATE TABLE folder (id serial PRIMARY KEY, parent int, name int);
CREATE INDEX folder_key ON folder (parent, name);
INSERT INTO folder (parent, name)
SELECT parent, name FROM (VALUES (NULL), (1)) AS p (parent), generate_series(1, 2),
                         (SELECT generate_series(1, 500) UNION ALL SELECT NULL) AS n (name);
ANALYZE folder;
SELECT advisory_ingest.guard_unique('folder_key', nulls_distinct => false);
CALL advisory_ingest.remove_duplicates('folder_key');
SELECT cmp_ok(seq_tup_read + idx_tup_fetch, '<', 50000::bigint, 'a key does not read every row with a null')
FROM pg_stat_xact_user_tables WHERE relid = 'folder'::regclass;
SELECT results_eq('SELECT count(*), count(DISTINCT (parent, name)) FROM folder',
                  'VALUES (1002::bigint, 1002::bigint)');

SELECT * FROM finish();
ROLLBACK;
