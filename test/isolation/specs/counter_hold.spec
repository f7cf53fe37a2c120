# Holds where a confirmation, a release, a rival and a drop meet. Each product has two units.

setup
{
    SELECT advisory_ingest.create_counter('s', bounded => true, initial => 2);
    CREATE FUNCTION take(product text, request text, amount bigint, hold interval = NULL) RETURNS text
        RETURN sharded_take(product, request, amount, 's', hold);
}
teardown
{
    DROP FUNCTION take;
    SELECT advisory_ingest.drop_counter('s');
}

session a
setup               { BEGIN; }
step a_hold         { SELECT take('p', 'c', 2, '1 h'); }
step a_confirm      { SELECT sharded_confirm('p', 'c', 's'); }
step a_confirm_cart { SELECT sharded_confirm_all(ARRAY['p', 'q'], 'c', 's'); }
step a_refund       { SELECT sharded_release('p', 'c', 's', 1); }
step a_one          { SELECT take('p', 'a', 1); }
step a_instant      { SELECT take('p', 'a', 2, '1 us'); }
step a_commit       { COMMIT; }
step a_rollback     { ROLLBACK; }

session b
setup               { BEGIN; }
step b_snapshot     { SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1 AS started; }
step b_one          { SELECT take('p', 'b', 1); }
step b_two          { SELECT take('p', 'b', 2); }
step b_retry        { SELECT take('p', 'c', 2, '1 h'); }
step b_confirm      { SELECT sharded_confirm('p', 'c', 's'); }
step b_confirm_cart { SELECT sharded_confirm_all(ARRAY['q', 'p'], 'c', 's'); }
step b_release      { SELECT sharded_release('p', 'c', 's'); }
step b_drop         { SELECT advisory_ingest.drop_products(ARRAY['p'], 's'); }
step b_commit       { COMMIT; }

session c
step c_hold         { SELECT take('p', 'c', 2, '1 h'); }
step c_cart         { SELECT sharded_take_all(ARRAY['p', 'q'], 'c', NULL, 's', '1 h'); }
step c_brief        { SELECT take('p', 'c', 2, '1.5 s'); }
step c_wait         { SELECT pg_sleep_until(expires_at + '1 ms') FROM advisory_ingest.counter_s_held; }
step c_expired      { SELECT take('p', 'c', 2, '1 us'); }
step c_two_expired  { DO $$ BEGIN
                          PERFORM take('p', 'c', 1, '200 ms'), take('p', 'd', 1, '200 ms'), pg_sleep(0.21);
                      END $$; }
step c_take         { SELECT take('p', 'other', 2); }
step c_left         { SELECT sharded_value('p', 's') AS free,
                             (SELECT sum(amount) FROM advisory_ingest.s_holds) AS held; }

# The deadline passes while a confirmation is open. A rival waits to see what becomes of it.
permutation c_brief a_confirm c_wait b_one a_commit b_commit c_left
permutation c_brief a_confirm c_wait b_two a_rollback b_commit c_left
# The rival comes first.
permutation c_expired a_one b_confirm a_commit b_commit c_left
permutation c_expired a_one b_confirm a_rollback b_commit c_left

# Two rivals for one expired hold; for two, they pass each other, unless one wants both.
permutation c_expired a_one b_one a_commit b_commit c_left
permutation c_expired a_one b_two a_commit b_commit c_left
permutation c_two_expired a_one b_one a_commit b_commit c_left
permutation c_two_expired a_one b_two a_rollback b_commit c_left
permutation c_two_expired a_one b_two a_commit b_commit c_left

# Calls about one request queue up.
permutation a_hold b_confirm a_commit b_commit c_left
permutation a_hold b_confirm a_rollback b_commit c_left
permutation c_hold a_confirm b_retry a_commit b_commit c_left
permutation c_hold a_confirm b_release a_commit b_commit c_left
permutation c_hold a_refund b_confirm a_commit b_release b_commit c_left
permutation c_hold b_release a_confirm b_commit a_commit c_left
permutation c_cart a_confirm_cart b_confirm_cart a_rollback b_commit c_left

# A drop finds the units that move while it waits.
permutation c_expired a_one b_drop a_commit b_commit c_left
permutation c_hold a_refund b_drop a_commit b_commit c_left
permutation c_expired a_instant b_drop a_commit b_commit c_left
permutation c_hold b_drop a_confirm b_commit a_commit c_left

# With one snapshot, an answer that contradicts it is a serialization failure.
permutation c_expired b_snapshot c_take b_one b_commit a_commit c_left
permutation b_snapshot c_expired b_one b_commit a_commit c_left
permutation c_hold b_snapshot a_refund a_commit b_confirm b_commit c_left
