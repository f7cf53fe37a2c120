# The key map or a partition changes while a row is on its way. January is too large for the step
# of upkeep that a connection's first write takes, so that February stays out of the map.
setup {
    CREATE FUNCTION pause() RETURNS boolean LANGUAGE plpgsql AS $$
    BEGIN
        IF current_setting('test.pause', true) = 'on' THEN
            PERFORM pg_advisory_xact_lock_shared(1);
        END IF;
        RETURN true;
    END $$;
    CREATE TABLE t (k int, month int, CHECK (pause())) PARTITION BY RANGE (month);
    CREATE TABLE january PARTITION OF t FOR VALUES FROM (1) TO (2);
    CREATE TABLE february PARTITION OF t FOR VALUES FROM (2) TO (3);
    CREATE TABLE spring PARTITION OF t FOR VALUES FROM (3) TO (6) PARTITION BY LIST (month);
    INSERT INTO t SELECT k, 1 FROM generate_series(100, 20000) k;
    CREATE INDEX t_k ON t (k);
    SELECT FROM advisory_ingest.guard_unique('t_k', 'skip');
}
teardown { DROP TABLE t; DROP FUNCTION pause; }

session slow
setup { SET test.pause = on; }
step slow_insert { INSERT INTO t VALUES (7, 2); }

session other
step warm_up { INSERT INTO t VALUES (1, 2); }
step insert_new { INSERT INTO t VALUES (7, 1); }
step insert_february { INSERT INTO t VALUES (8, 2); }
step insert_old { INSERT INTO t VALUES (100, 2); }

session control
step shut { DO $$ BEGIN PERFORM pg_advisory_lock(1); END $$; }
step open { DO $$ BEGIN PERFORM pg_advisory_unlock(1); END $$; }
step fill { SELECT advisory_ingest.map_guard('t_k'); }
step lock_january { BEGIN; LOCK january; }
step insert_old_too { INSERT INTO t VALUES (100, 1); }
step empty_january { TRUNCATE january; }
step add_march {
    BEGIN;
    CREATE TABLE march PARTITION OF spring FOR VALUES IN (3);
    INSERT INTO march VALUES (7, 3);
}
step commit { COMMIT; }
step rows { SELECT * FROM t WHERE k <= 100 ORDER BY k; }

# February's B-tree is read after the row's probe, and before the row is in it.
permutation shut slow_insert fill open insert_new rows
# A locked partition holds up only its own keys, and their locks are free meanwhile.
permutation fill warm_up lock_january insert_february insert_old insert_old_too commit rows
permutation fill warm_up lock_january insert_old empty_january commit rows
# A partition that others cannot see yet has the key.
permutation fill warm_up add_march insert_new commit rows
