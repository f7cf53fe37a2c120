# A key that an open transaction holds makes others wait for its outcome, and no other key does.

setup
{
    CREATE TABLE events (k text, body jsonb);
    SELECT FROM advisory_ingest.create_stream('s', 'events', ARRAY['k'], 'body', on_mismatch => 'error');
    SELECT FROM ingest_once('old', '0', 's');
}
teardown { SET client_min_messages = warning; DROP TABLE events; }

session a
setup             { BEGIN; SET LOCAL deadlock_timeout = '1 h'; }
step a_send       { SELECT ingest_once('k', '1', 's'); }
step a_send_j     { SELECT ingest_once('j', '1', 's'); }
step a_twin       { SELECT claim_once('8348', 's'); }
step a_many       { SELECT true = ALL (claim_batch(ARRAY(SELECT generate_series(-5000, -1)), 's')) AS new; }
step a_old        { SELECT ingest_once('old', '0', 's'); }
step a_forget     { SELECT advisory_ingest.forget(ARRAY['old'], 's'); }
step a_savepoint  { SAVEPOINT s; }
step a_release    { RELEASE s; }
step a_undo       { ROLLBACK TO s; }
step a_commit     { COMMIT; }
step a_rollback   { ROLLBACK; }

session b
setup             { SET deadlock_timeout = '10 ms'; RESET lock_timeout; }
step b_begin      { BEGIN; }
step b_impatient  { SET lock_timeout = '10 ms'; }
step b_send       { SELECT ingest_once('k', '1', 's'); }
step b_send_j     { SELECT ingest_once('j', '1', 's'); }
step b_differ     { SELECT ingest_once('k', '2', 's'); }
step b_batch      { SELECT ingest_batch(ARRAY['x', 'k', 'y'], ARRAY['1', '1', '1'], 's'); }
step b_twin       { SELECT claim_once('260297', 's'); }
step b_old        { SELECT ingest_once('old', '0', 's'); }
step b_forget     { SELECT advisory_ingest.forget(ARRAY['k'], 's'); }
step b_commit     { COMMIT; }
step b_rows       { TABLE events ORDER BY k; }

session c
step c_send       { SELECT ingest_once('k', '1', 's'); }
step c_many       { SELECT true = ALL (claim_batch(ARRAY(SELECT generate_series(1, 5000)), 's')) AS new; }

permutation a_send b_send a_commit b_rows
permutation a_send b_send a_rollback b_rows
permutation a_send b_batch a_commit b_rows
permutation a_savepoint a_send b_send a_undo a_send a_commit b_rows
permutation a_savepoint a_send a_release b_send a_commit b_rows

# The payload is compared with the one that commits.
permutation a_send b_differ a_commit b_rows
permutation a_send b_differ a_rollback b_rows

# Nobody waits for other keys, even twins with the same hashtext; nor behind a waiter; nor for a duplicate.
permutation a_twin a_many b_twin c_many a_commit
permutation a_send b_send c_many a_commit
permutation a_old b_old a_commit

# Forgetting is a claim like any other.
permutation a_forget b_old a_commit
permutation a_forget b_old a_rollback
permutation a_send b_forget a_commit c_send

# A wait can time out, and then uses up no key of its batch.
permutation a_send b_impatient b_batch(*) b_rows a_rollback b_batch

# Over several calls, opposite orders deadlock, as they do with a unique index.
permutation a_send b_begin b_send_j a_send_j(b_send) b_send(*) b_commit a_commit b_rows
