# Batches with the same keys in opposite orders do not deadlock. A third transaction holds the middle
# key, so that both are stopped halfway, whatever order they claim in.

setup
{
    SELECT FROM advisory_ingest.create_stream('s', key_type => 'int');
    CREATE TABLE won (k int);
    CREATE FUNCTION send(keys int[]) RETURNS void LANGUAGE sql
        AS $$INSERT INTO won SELECT k FROM unnest(keys, claim_batch(keys, 's')) u (k, new) WHERE new$$;
}
teardown { DROP TABLE won; DROP FUNCTION send; SELECT FROM advisory_ingest.drop_stream('s'); }

session a
step a_up       { SELECT FROM send(ARRAY(SELECT generate_series(1, 1000))); }
step a_done     { }

session b
step b_down     { SELECT FROM send(ARRAY(SELECT generate_series(1000, 1, -1))); }
step b_count    { SELECT count(*), count(DISTINCT k) AS keys FROM won; }

session c
setup           { BEGIN; SELECT FROM claim_once(500, 's'); }
step c_commit   { COMMIT; }
step c_rollback { ROLLBACK; }

permutation a_up b_down(a_up) c_commit a_done b_count
permutation a_up b_down(a_up) c_rollback a_done b_count
