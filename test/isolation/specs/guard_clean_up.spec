# A duplicate gains a child, or changes, while the clean-up runs.
setup {
    CREATE TABLE t (id int PRIMARY KEY, k text);
    CREATE TABLE child (parent int REFERENCES t ON DELETE CASCADE);
    INSERT INTO t VALUES (1, 'a'), (2, 'a');
    CREATE INDEX t_k ON t (k);
    SELECT FROM advisory_ingest.guard_unique('t_k');
}
teardown { DROP TABLE IF EXISTS child, t, advisory_ingest.t_k_removed; }

session writer
setup { BEGIN; }
step add_child { INSERT INTO child VALUES (2); }
step delete_survivor { DELETE FROM t WHERE id = 1; }
step rekey_survivor { UPDATE t SET k = 'b' WHERE id = 1; }
step commit { COMMIT; }

session cleaner
setup { SET client_min_messages = warning; }
step remove { CALL advisory_ingest.remove_duplicates('t_k'); }
step repoint { CALL advisory_ingest.remove_duplicates('t_k', repoint => true); }
step rows { SELECT * FROM t FULL JOIN child ON parent = id ORDER BY id; }

permutation add_child remove commit rows
permutation add_child repoint commit rows
permutation delete_survivor remove commit rows
permutation rekey_survivor remove commit rows
