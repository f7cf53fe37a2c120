# Expired keys beside open transactions.

setup
{
    SELECT FROM advisory_ingest.create_stream('s', remember => '1 h');
    INSERT INTO advisory_ingest.stream_s_log VALUES (now() - interval '2 h', false, NULL, ARRAY['expired']);
}
teardown { SELECT FROM advisory_ingest.drop_stream('s'); }

session a
setup             { BEGIN; }
step a_prune      { CALL advisory_ingest.prune(); }
step a_claim      { SELECT claim_once('expired', 's'); }
step a_long_ago   { INSERT INTO advisory_ingest.stream_s_log VALUES (now() - interval '2 h', false, NULL, ARRAY['slow']); }
step a_slow       { SELECT claim_once('slow', 's'); }
step a_commit     { COMMIT; }
step a_rollback   { ROLLBACK; }

session b
step b_repeatable { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS snapshot; }
step b_claim      { SELECT claim_once('expired', 's'); }
step b_slow       { SELECT claim_once('slow', 's'); }
step b_prune      { CALL advisory_ingest.prune(); }
step b_commit     { COMMIT; }

# Whatever its deleter does, an expired key is new, once, and nobody waits for the deleter.
permutation a_prune b_prune b_claim a_rollback b_claim
permutation a_prune b_claim a_commit b_claim
permutation b_repeatable a_prune a_commit b_prune b_claim b_commit
permutation a_claim b_claim a_commit

# A claim does not expire while its transaction runs.
permutation a_long_ago a_slow b_prune b_slow a_commit
