# Above READ COMMITTED, a key committed after the snapshot raises 40001, and no other key does.

setup
{
    CREATE TABLE events (k int);
    SELECT FROM advisory_ingest.create_stream('s', 'events', ARRAY['k']);
    SELECT FROM ingest_once(0, NULL, 's');
}
teardown { SET client_min_messages = warning; DROP TABLE events; }

session a
step a_begin        { BEGIN; }
step a_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step a_savepoint    { SAVEPOINT s; }
step a_send         { SELECT ingest_once(1, NULL, 's'); }
step a_more         { SELECT ingest_batch(ARRAY[0, 3, 3], array_fill(NULL::jsonb, ARRAY[3]), 's'); }
step a_commit       { COMMIT; }
step a_rollback     { ROLLBACK; }

session b
step b_committed    { BEGIN ISOLATION LEVEL READ COMMITTED; SELECT 1 AS snapshot; }
step b_repeatable   { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS snapshot; }
step b_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1 AS snapshot; }
step b_send         { SELECT ingest_once(1, NULL, 's'); }
step b_others       { SELECT ingest_batch(ARRAY[0, 2, 2], array_fill(NULL::jsonb, ARRAY[3]), 's'); }
step b_commit       { COMMIT; }
step b_rows         { TABLE events ORDER BY k; }

permutation b_committed a_send b_send b_commit b_rows
permutation b_repeatable a_send b_send b_commit b_repeatable b_send b_commit b_rows
permutation b_serializable a_send b_send b_commit b_rows

# The writer was running, in a subtransaction, when the snapshot was taken.
permutation a_begin a_savepoint a_send b_repeatable b_send a_commit b_commit b_rows
permutation a_begin a_send b_repeatable b_send a_rollback b_commit b_rows

# Old keys, one's own keys and unrelated keys raise nothing.
permutation b_repeatable a_send b_others b_others b_commit
permutation a_serializable b_serializable a_send b_others a_more b_others a_commit b_commit b_rows
