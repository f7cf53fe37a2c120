# Takes, carts and releases on scarce stock.

setup
{
    SELECT advisory_ingest.create_counter('s', bounded => true, shards => 5);
    SELECT advisory_ingest.create_counter('q', bounded => true, initial => 1);
    SELECT sharded_incr_batch(ARRAY['p1', 'p2', 'p3', 'many'], ARRAY['s', 's', 's', 's'], ARRAY[1, 1, 1, 100], 's');
    INSERT INTO advisory_ingest.counter_s_shards SELECT 'five', generate_series(0, 4), 1;
    CREATE FUNCTION take(product text, request text, amount bigint = 1) RETURNS text
        RETURN sharded_take(product, request, amount, 's');
    CREATE FUNCTION cart(products text[], request text) RETURNS text
        RETURN sharded_take_all(products, request, NULL, 's');
}
teardown
{
    DROP FUNCTION take, cart;
    SELECT advisory_ingest.drop_counter('s'), advisory_ingest.drop_counter('q');
}

session a
setup               { BEGIN; }
step a_serializable { SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; }
step a_p1           { SELECT take('p1', 'a'); }
step a_p2           { SELECT take('p2', 'a'); }
step a_many         { SELECT take('many', 'a'); }
step a_one_of_five  { SELECT take('five', 'a'); }
step a_two          { SELECT take('gap', 'a', 2); }
step a_both         { SELECT cart(ARRAY['p1', 'p2'], 'a'); }
step a_quota        { SELECT sharded_take('ann', 'a', 1, 'q'); }
step a_release      { SELECT sharded_release('p1', 'c', 's'); }
step a_compact      { CALL advisory_ingest.compact_counter('s'); }
step a_commit       { COMMIT; }
step a_rollback     { ROLLBACK; }

session b
setup               { BEGIN; }
step b_snapshot     { SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS started; }
step b_serializable { SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; }
step b_p1           { SELECT take('p1', 'b'); }
step b_twin         { SELECT take('p1', 'a'); }
step b_many         { SELECT take('many', 'b'); }
step b_five         { SELECT take('five', 'b', 5); }
step b_three        { SELECT take('gap', 'b', 3); }
step b_cart         { SELECT cart(ARRAY['p1', 'p2'], 'b'); }
step b_quota        { SELECT sharded_take('ann', 'b', 1, 'q'); }
step b_other_quota  { SELECT sharded_take('bob', 'b', 1, 'q'), sharded_take('eve', 'b', 1, 'q'); }
step b_release      { SELECT sharded_release('p1', 'c', 's'); }
step b_release_a    { SELECT sharded_release('p1', 'a', 's'); }
step b_no_trace     { SELECT pg_current_xact_id_if_assigned() IS NULL AS wrote_nothing; }
step b_commit       { COMMIT; }

session c
step c_p1           { SELECT take('p1', 'c'); }
step c_many         { SELECT take('many', 'c'); }
step c_five         { SELECT take('five', 'c', 5); }
step c_more         { SELECT take('many', 'c2'); }
step c_far_rows     { INSERT INTO advisory_ingest.counter_s_shards VALUES ('gap', 1030, 1), ('gap', 1031, 2); }
step c_near_row     { SELECT sharded_incr('gap', 'c', 2, 's'); }
step c_three        { SELECT take('gap', 'c', 3); }
step c_hold_up      { DO $$ BEGIN LOCK advisory_ingest.counter_s_shards IN SHARE MODE; END $$; }
step c_cart         { SELECT cart(ARRAY['p2', 'p1'], 'c'); }
step c_restock      { SELECT sharded_incr_batch(ARRAY['p1', 'five'], ARRAY['c', 'c'], NULL, 's'); }
step c_drop         { SELECT advisory_ingest.drop_products(ARRAY['p2', 'p1'], 's'); }
step c_left         { SELECT string_agg(product || '=' || value, ' ' ORDER BY product) AS left
                      FROM advisory_ingest.s_totals; }

# The last unit: the second buyer waits to see whether it comes back. A refusal is not remembered.
permutation a_p1 b_p1 a_rollback b_commit c_left
permutation a_p1 b_p1 a_commit c_restock b_p1 b_commit c_left
permutation a_p1 b_twin a_commit b_commit c_left
# The twin commits just before the total is read.
permutation a_p1 c_hold_up b_twin(c_hold_up) a_commit b_commit c_left

# A restock waits for no taker, and its units are free at once.
permutation a_p1 c_restock b_p1 a_commit b_commit c_left

# Sold out: no write, and no wait for an open transaction that brings units back.
permutation c_p1 a_release b_p1 b_no_trace a_commit b_commit c_left

# Five shards hold one unit each.
permutation b_five b_commit a_commit c_left
permutation a_one_of_five b_five a_rollback b_commit c_left
permutation a_one_of_five b_five a_commit b_commit c_left
# The missing unit arrives, in a new row, while the buyer waits.
permutation a_one_of_five b_five c_restock a_commit b_commit c_left
permutation a_one_of_five b_five c_five a_rollback b_commit c_left
permutation a_compact b_five a_commit b_commit c_left
# A row arrives ahead of those that one buyer holds, and a second buyer wants them all.
permutation c_far_rows a_two b_three c_near_row c_three a_commit b_commit c_left

# Once two takers have met, the stock is spread and the next ones pass each other.
permutation a_many c_many a_commit b_many c_more b_commit c_left

# Carts in opposite orders, and a drop, queue up behind one holder.
permutation a_both b_cart c_cart a_rollback b_commit c_left
permutation a_both b_cart c_drop a_rollback b_commit c_left
# A cart that loses its second product gives back the first.
permutation a_p2 b_cart a_commit b_commit c_left

# The initial units are there once.
permutation a_quota b_quota a_commit b_commit
permutation a_quota b_quota a_rollback b_commit

# Two releases of one take; a release of a take that is still open
permutation c_p1 a_release b_release a_commit b_commit c_p1 c_left
permutation c_p1 a_release b_release a_rollback b_commit c_left
permutation a_p1 b_release_a a_commit b_commit c_left
permutation a_p1 b_release_a a_rollback b_commit c_left

# With one snapshot, an answer that contradicts it is a serialization failure.
permutation b_snapshot c_p1 b_p1 b_commit a_commit
permutation c_p1 b_snapshot c_restock b_p1 b_commit a_commit
permutation a_serializable b_serializable a_quota b_other_quota a_p2 b_p1 a_commit b_commit
