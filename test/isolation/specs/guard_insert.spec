# Two writers of one key. A row whose note is 'pause' stops after its probe and before it is stored,
# for as long as the gate is shut.
setup {
    CREATE TABLE t (k text, month int, note text) PARTITION BY LIST (month);
    CREATE TABLE january PARTITION OF t FOR VALUES IN (1);
    CREATE TABLE february PARTITION OF t FOR VALUES IN (2);
    ALTER TABLE t ADD CHECK (CASE WHEN note = 'pause' THEN pg_advisory_xact_lock_shared(1) IS NOT NULL END);
    CREATE INDEX t_k ON t (k);
    INSERT INTO t VALUES ('old', 1);
    SELECT FROM advisory_ingest.guard_unique('t_k');
    CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF NEW.note = 'pause' THEN
            INSERT INTO t VALUES ('nested', 1);
        END IF;
        NEW.k := lower(NEW.k);
        RETURN NEW;
    END $$;
}
teardown { DROP TABLE t; DROP FUNCTION meddle; }

session a
step a_begin { BEGIN; }
step a_insert { INSERT INTO t VALUES ('k', 1); }
step a_paused { INSERT INTO t VALUES ('k', 1, 'pause'); }
step a_delete { DELETE FROM t WHERE k = 'old'; }
step a_savepoint { SAVEPOINT s; }
step a_undo { ROLLBACK TO s; }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

session b
step b_snapshot { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM t; }
step b_insert { INSERT INTO february VALUES ('k', 2); }
step b_capital { INSERT INTO february VALUES ('K', 2); }
step b_other { INSERT INTO t VALUES ('other', 2); }
step b_old { INSERT INTO t VALUES ('old', 2); }
step b_rekey { UPDATE t SET k = 'k' WHERE k = 'old'; }
step b_commit { COMMIT; }

session control
step skip { DO $$ BEGIN PERFORM advisory_ingest.guard_unique('t_k', 'skip'); END $$; }
step meddle_1 { CREATE TRIGGER "~~" BEFORE INSERT ON january FOR EACH ROW EXECUTE FUNCTION meddle(); }
step meddle_2 { CREATE TRIGGER "~~" BEFORE INSERT ON february FOR EACH ROW EXECUTE FUNCTION meddle(); }
step shut { DO $$ BEGIN PERFORM pg_advisory_lock(1); END $$; }
step open { DO $$ BEGIN PERFORM pg_advisory_unlock(1); END $$; }
step rows { SELECT k, month FROM t ORDER BY 1, 2; }

# The second writer waits for the outcome of the first; other keys do not.
permutation a_begin a_insert b_other b_insert a_commit rows
permutation a_begin a_insert b_insert a_rollback rows
permutation a_begin a_savepoint a_insert b_insert a_undo a_commit rows
permutation a_begin a_insert b_rekey a_commit rows
permutation skip a_begin a_insert b_insert a_commit rows
permutation skip a_begin a_insert b_insert a_rollback rows

# Likewise for a deleter.
permutation skip a_begin a_delete b_old a_commit rows
permutation a_begin a_delete b_old a_rollback rows

# A key that is newer than the snapshot.
permutation b_snapshot a_insert b_insert b_commit rows
permutation skip b_snapshot a_insert b_other b_insert b_commit rows

# The gap between probe and write.
permutation shut a_paused b_insert(a_paused) open rows
permutation skip shut a_paused b_insert(a_paused) open rows
# A later trigger makes B's key equal to A's, so B has locked the wrong one.
permutation meddle_2 shut a_paused b_capital(a_paused) open rows
# A trigger's own insert does not release the lock of the row that fired it.
permutation skip meddle_1 shut a_paused b_insert(a_paused) open rows
