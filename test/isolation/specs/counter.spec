# Increments: who waits, and what is counted.

setup
{
    SELECT advisory_ingest.create_counter('c', shards => 1);
    CREATE FUNCTION incr(product text, request text, amount bigint = 1) RETURNS boolean
        RETURN sharded_incr(product, request, amount, 'c');
}
teardown { DROP FUNCTION incr; SELECT advisory_ingest.drop_counter('c'); }

session a
setup               { BEGIN; }
step a_serializable { SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; }
step a_p1           { SELECT incr('p1', 'a'); }
step a_p2           { SELECT incr('p2', 'a'); }
step a_huge         { SELECT incr('p1', 'a', 9223372036854775807); }
step a_compact      { CALL advisory_ingest.compact_counter('c'); }
step a_commit       { COMMIT; }
step a_rollback     { ROLLBACK; }

session b
setup               { BEGIN; }
step b_snapshot     { SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT sharded_value('p1', 'c'); }
step b_serializable { SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; }
step b_p1           { SELECT incr('p1', 'b'), sharded_value('p1', 'c'); }
step b_p2           { SELECT incr('p2', 'b'); }
step b_p3           { SELECT incr('p3', 'b'); }
step b_twin         { SELECT incr('p1', 'a'); }
step b_twin_p2      { SELECT incr('p2', 'a'); }
step b_compact      { CALL advisory_ingest.compact_counter('c'); }
step b_commit       { COMMIT; }

session c
step c_p1           { SELECT incr('p1', 'c'); }
step c_again        { SELECT incr('p1', 'c2'); }
step c_widen        { SELECT advisory_ingest.alter_counter('c', shards => 8); }
step c_compact      { CALL advisory_ingest.compact_counter('c'); }
step c_drop         { SELECT advisory_ingest.drop_products(ARRAY['p1'], 'c'); }
step c_far_row      { INSERT INTO advisory_ingest.counter_c_shards VALUES ('p1', 5, 100); }
step c_totals       { SELECT * FROM advisory_ingest.c_totals ORDER BY 1; }

# A twin waits for the outcome, also when the number of shards changes. Another product counts.
permutation a_p1 c_widen b_twin_p2 b_twin a_commit b_commit c_totals
permutation a_p1 b_twin a_rollback b_commit c_totals

# Opposite orders, and more open transactions than shards: nobody waits.
permutation a_p1 b_p2 a_p2 b_p1 c_p1 a_commit b_commit c_totals

# A row that changed after the snapshot is passed over; only the same request is a conflict.
permutation c_p1 b_snapshot a_p1 a_commit b_p1 b_commit c_totals
permutation b_snapshot a_p1 a_commit b_twin b_commit c_totals
permutation a_serializable b_serializable a_p1 b_p2 a_p2 b_p3 a_commit b_commit c_totals

# Two transactions that overflow a total only together, in either order
permutation a_huge b_p1 a_commit b_commit c_totals
permutation b_p1 a_huge a_commit b_commit c_totals

# Compaction waits for no adder, and no adder for it.
permutation a_p1 b_p1 c_p1 b_commit c_compact a_commit c_totals
permutation b_p1 c_p1 b_commit a_compact c_again a_commit c_totals

# A drop waits for the rows that it deletes, and for a compaction.
permutation c_p1 a_p1 c_drop b_p1 a_commit b_commit c_totals
permutation b_p1 c_p1 b_commit a_compact c_drop a_commit c_totals
# Meanwhile no compaction moves old units into a row that the drop cannot see.
permutation c_far_row c_p1 a_p1 c_drop b_p1 b_commit b_compact(c_drop) a_commit c_totals
