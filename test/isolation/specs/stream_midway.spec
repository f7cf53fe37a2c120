# Races inside one call. The key type's functions stop a connection that asks for it: its equality
# between the probe under the lock and the write, its hash in the middle of a rebuild. All its values
# hash alike.

setup
{
    SET client_min_messages = warning;
    CREATE TYPE slow;
    CREATE FUNCTION slow_in(cstring) RETURNS slow LANGUAGE internal IMMUTABLE STRICT AS 'int4in';
    CREATE FUNCTION slow_out(slow) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS 'int4out';
    CREATE TYPE slow (INPUT = slow_in, OUTPUT = slow_out, LIKE = int);
    CREATE FUNCTION pause(place text) RETURNS void LANGUAGE sql
        AS $$SELECT pg_advisory_xact_lock_shared(1) WHERE current_setting('test.pause', true) = place$$;
    CREATE FUNCTION slow_equal(slow, slow) RETURNS boolean LANGUAGE sql
        AS $$SELECT pause('equal') FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();
             SELECT $1::text = $2::text$$;
    CREATE FUNCTION slow_hash(slow) RETURNS int LANGUAGE sql AS $$SELECT pause('hash'); SELECT 0$$;
    CREATE OPERATOR = (FUNCTION = slow_equal, LEFTARG = slow, RIGHTARG = slow);
    CREATE OPERATOR CLASS slow_ops DEFAULT FOR TYPE slow USING hash
        AS OPERATOR 1 =, FUNCTION 1 slow_hash(slow);
    SELECT FROM advisory_ingest.create_stream('s', key_type => 'slow');
    SELECT FROM claim_once('1', 's');
}
teardown { SELECT FROM advisory_ingest.drop_stream('s'); DROP TYPE slow CASCADE; DROP FUNCTION pause; }

session a
setup           { RESET test.pause; }
step a_in_probe { SET test.pause = 'equal'; }
step a_in_hash  { SET test.pause = 'hash'; }
step a_begin    { BEGIN; }
step a_new      { SELECT claim_once('2', 's'); }
step a_old      { SELECT claim_once('1', 's'); }
step a_commit   { COMMIT; }
step a_done     { }

session b
step b_begin    { BEGIN; }
step b_old      { SELECT claim_once('1', 's'); }
step b_new      { SELECT claim_once('2', 's'); }
step b_other    { SELECT claim_once('3', 's'); }
step b_insert   { INSERT INTO advisory_ingest.stream_s_log VALUES (now(), false, NULL, ARRAY['2'::slow]); }
step b_commit   { COMMIT; }
step b_rollback { ROLLBACK; }

session c
step c_hold     { SELECT FROM pg_advisory_lock(1); }
step c_go       { SELECT FROM pg_advisory_unlock(1); }
step c_empty    { REINDEX INDEX advisory_ingest.stream_s_pages_idx; }
step c_verify   { SELECT advisory_ingest.verify('s'); }

# A has found the key absent and not written it yet.
permutation c_hold a_in_probe a_new b_new(a_new) c_go a_done b_old

# An equal hash is not an equal key.
permutation a_begin a_new b_other a_commit

# A rebuild takes in the rows of running transactions.
permutation c_empty b_begin b_insert a_new b_commit c_verify
permutation c_empty b_begin b_insert a_new b_rollback c_verify

# No claim sees half an index.
permutation c_empty c_hold a_in_hash a_new b_old(a_new) c_go a_done b_new

# A row that arrives behind the rebuild's back is not missed.
permutation c_empty c_hold a_in_hash a_old b_insert(a_old) c_go a_done b_new c_verify
