# Two duplicates are stored, and stop before their second checks while the key's holder changes. They
# must wait neither for each other nor for a writer that waits for them.
setup {
    CREATE TABLE t (k text, writer text);
    INSERT INTO t VALUES ('k', 'first');
    CREATE INDEX t_k ON t (k);
    SELECT FROM advisory_ingest.guard_unique('t_k');
}
teardown { DROP TABLE t; }

session a
step a_insert { INSERT INTO t VALUES ('k', 'a') RETURNING pg_advisory_xact_lock_shared(1); }

session b
step b_insert { INSERT INTO t VALUES ('k', 'b') RETURNING pg_advisory_xact_lock_shared(1); }

session c
setup { BEGIN; }
step c_update { UPDATE t SET writer = 'c'; }
step c_replace { DELETE FROM t; INSERT INTO t VALUES ('k', 'c'); }
step c_commit { COMMIT; }

session control
step shut { DO $$ BEGIN PERFORM pg_advisory_lock(1); END $$; }
step open { DO $$ BEGIN PERFORM pg_advisory_unlock(1); END $$; }
step rows { TABLE t; }

permutation shut a_insert b_insert(a_insert) c_update open c_commit rows
permutation shut a_insert c_replace(a_insert) open c_commit rows
