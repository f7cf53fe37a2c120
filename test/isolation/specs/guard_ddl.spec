# DDL beside writers.
setup {
    CREATE TABLE t (k text, month int) PARTITION BY LIST (month);
    CREATE TABLE january PARTITION OF t FOR VALUES IN (1);
    CREATE TABLE february (LIKE t);
    INSERT INTO february VALUES ('k', 2);
    CREATE INDEX t_k ON t (k);
}
teardown { DROP TABLE t; DROP TABLE IF EXISTS february; }

session writer
step w_begin { BEGIN; }
step w_warm_up { INSERT INTO january VALUES ('other', 1); }
step w_insert { INSERT INTO january VALUES ('k', 1); }
step w_again { INSERT INTO january VALUES ('k', 1); }
step w_rename { ALTER INDEX t_k RENAME TO renamed; }
step w_commit { COMMIT; }

session admin
step begin { BEGIN; }
step guard { DO $$ BEGIN PERFORM advisory_ingest.guard_unique('t_k'); END $$; }
step attach { ALTER TABLE t ATTACH PARTITION february FOR VALUES IN (2); }
step reindex { REINDEX INDEX CONCURRENTLY t_k; }
step drop_index { DROP INDEX CONCURRENTLY t_k; }
step commit { COMMIT; }
step rows { SELECT * FROM t WHERE k = 'k'; }

# Of an attach and an insert of one key, the later fails.
permutation guard w_begin w_insert attach w_commit rows
permutation guard w_warm_up begin attach w_insert commit rows

# A guard starts between transactions, and a rename cannot slip past it.
permutation w_begin w_insert guard w_commit w_again rows
permutation begin guard w_rename commit w_insert w_again rows

permutation guard w_begin w_insert reindex w_commit w_again rows
permutation guard w_insert drop_index w_again rows
