# Set-up and DDL beside open transactions.

setup    { CREATE TABLE events (k int, body jsonb); }
teardown { SET client_min_messages = warning; DROP TABLE IF EXISTS events; }

session a
step a_begin      { BEGIN; }
step a_insert     { INSERT INTO events VALUES (1); }
step a_create     { SELECT FROM advisory_ingest.create_stream('s', 'events', ARRAY['k'], 'body'); }
step a_send       { SELECT ingest_once(1, '1', 's'); }
step a_rename     { ALTER TABLE events RENAME k TO id; ALTER TABLE events ALTER id TYPE bigint; }
step a_reject     { SELECT FROM advisory_ingest.alter_stream('s', on_error => 'reject'); }
step a_drop       { SELECT FROM advisory_ingest.drop_stream('s'); }
step a_commit     { COMMIT; }
step a_rollback   { ROLLBACK; }

session b
step b_repeatable { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS snapshot; }
step b_create     { SELECT FROM advisory_ingest.create_stream('s', 'events', ARRAY['k'], 'body', if_not_exists => true); }
step b_send       { SELECT ingest_batch(ARRAY[1, 2], ARRAY['1', '2'], 's'); }
step b_bad        { SELECT ingest_once(3, 'x', 's'); }
step b_reindex    { REINDEX INDEX advisory_ingest.stream_s_pages_idx; }
step b_rewrite    { VACUUM FULL advisory_ingest.stream_s_log; }
step b_drop       { SELECT FROM advisory_ingest.drop_stream('s', if_exists => true); }
step b_commit     { COMMIT; }

# create_stream learns rows that are on their way in, and rows newer than its snapshot.
permutation a_begin a_insert b_create a_commit b_send
permutation b_repeatable a_insert b_create b_commit b_send

permutation a_begin a_create b_create a_commit b_send
permutation a_begin a_create b_create a_rollback b_send
permutation b_repeatable a_create b_create b_commit b_create
permutation b_repeatable a_create b_send b_commit
permutation a_create a_begin a_drop b_drop a_commit
permutation a_create b_repeatable a_drop b_drop b_commit b_drop

# A connection that has used the stream sees each change.
permutation a_create b_send a_begin a_rename b_send a_commit
permutation a_create b_bad a_reject b_bad
permutation a_create b_send a_begin a_drop b_send a_commit
permutation a_create b_send a_begin a_drop a_create b_send a_commit

# Upkeep waits for open claims, and loses none.
permutation a_create a_begin a_send b_reindex a_commit b_send
permutation a_create a_begin a_send b_rewrite a_commit b_send
