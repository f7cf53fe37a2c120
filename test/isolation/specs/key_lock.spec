# Who waits for whom among callers of lock_keys, with a lock per key and with the coarse lock.

setup
{
    CREATE FUNCTION many() RETURNS int[] RETURN ARRAY(SELECT generate_series(1, 50000));
    CREATE VIEW my_locks AS
        SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();
}
teardown { DROP FUNCTION many; DROP VIEW my_locks; }

session a
setup             { BEGIN; SET LOCAL deadlock_timeout = '1 h'; }
step a_lock       { SELECT lock_keys(ARRAY[1, 2]); }
step a_thousand   { SELECT lock_keys((many())[1:1000]); }
step a_many       { SELECT lock_keys(many()); }
step a_savepoint  { SAVEPOINT s; }
step a_undo       { ROLLBACK TO s; }
step a_commit     { COMMIT; }
step a_rollback   { ROLLBACK; }

session b
setup             { BEGIN; SET LOCAL deadlock_timeout = '10 ms'; }
step b_lock       { SELECT lock_keys(ARRAY['2', '3']); }
step b_other      { SELECT lock_keys(ARRAY['other']); }
step b_thousand   { SELECT lock_keys((many())[1001:2000]); }
step b_many       { SELECT lock_keys(many()); }
step b_elsewhere  { SELECT lock_keys(many(), 'elsewhere'); }
step b_try        { SELECT try_lock_keys((many())[2:900]); }
step b_try_many   { SELECT try_lock_keys(many()); }
step b_count      { TABLE my_locks; }
step b_commit     { COMMIT; }

permutation a_lock b_lock a_commit b_commit
permutation a_lock b_lock a_rollback b_commit
permutation a_savepoint a_lock b_lock a_undo b_commit a_commit

# Disjoint callers, and other namespaces, go ahead.
permutation a_thousand b_thousand a_commit b_commit
permutation a_many b_elsewhere a_commit b_commit

# The coarse lock and the fine ones exclude each other, both ways.
permutation a_many b_lock a_commit b_commit
permutation a_lock b_many a_commit b_commit

# A failed try holds nothing new, and keeps what was held.
permutation a_lock b_try b_try_many b_count b_other b_try b_try_many b_count a_commit b_try b_commit
permutation a_many b_try b_count a_commit b_commit

# Two that outgrow the lock table in their second call deadlock, and the server says so.
permutation a_lock b_other a_many(b_many) b_many(*) b_commit a_commit
