setup {
    CREATE TABLE t (k int, v int, month int DEFAULT 1) PARTITION BY LIST (month);
    CREATE TABLE january PARTITION OF t FOR VALUES IN (1);
    CREATE TABLE february PARTITION OF t FOR VALUES IN (2);
    CREATE INDEX t_k ON t (k);
    SELECT FROM advisory_ingest.guard_unique('t_k');
    INSERT INTO t VALUES (1, 10), (2, 10);
    -- Takes pairs of a key and a version.
    CREATE FUNCTION send(VARIADIC pairs int[]) RETURNS text LANGUAGE sql AS $$
        SELECT string_agg(outcome || stored::text, ' ') FROM upsert_rows(NULL::t, (
            SELECT jsonb_agg(jsonb_build_object('k', pairs[i], 'v', pairs[i + 1]))
            FROM generate_series(1, cardinality(pairs), 2) i), 'v')
    $$;
}
teardown { DROP TABLE t; DROP FUNCTION send; }

session a
setup { BEGIN; }
step a_new { SELECT send(3, 20); }
step a_lower { SELECT send(1, 15); }
step a_higher { SELECT send(1, 30); }
step a_second { SELECT send(2, 30); }
step a_move { UPDATE t SET month = 2 WHERE k = 1; }
step a_delete { DELETE FROM t WHERE k = 1; }
step a_rekey { UPDATE t SET k = 9 WHERE k = 1; }
step a_lock { SELECT k FROM t WHERE k = 1 FOR UPDATE NOWAIT; }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

session b
step b_begin { BEGIN; }
step b_snapshot { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT; }
step b_send { SELECT send(1, 20); }
step b_stale { SELECT send(1, 5); }
step b_new { SELECT send(3, 10, 3, 30); }
step b_batch { SELECT send(3, 10, 2, 20, 1, 5, 1, 20); }
step b_commit { COMMIT; }

session c
step unique { DROP TABLE t; CREATE TABLE t (k int PRIMARY KEY, v int, month int DEFAULT 1); INSERT INTO t VALUES (1, 10), (2, 10); }
step c_lock { SELECT k FROM t WHERE k = 1 FOR UPDATE NOWAIT; }
step rows { SELECT string_agg(t::text, ' ' ORDER BY k) FROM t; }

# The version is compared with that of the writer for whom the call has waited.
permutation a_lower b_send a_commit rows
permutation a_higher b_send a_rollback rows
permutation a_new b_new a_commit rows
permutation a_new b_new a_rollback rows
permutation unique a_new b_new a_commit rows
# A row that turns out to be newer is left unlocked.
permutation a_higher b_begin b_send a_commit c_lock b_commit rows
permutation unique a_higher b_begin b_send a_commit c_lock b_commit rows

# The row moves, goes or loses its key during the wait.
permutation a_move b_send a_commit rows
permutation a_move a_higher b_send a_commit rows
permutation a_delete b_send a_commit rows
permutation unique a_delete b_send a_commit rows
permutation a_delete b_send a_rollback rows
permutation a_delete a_higher b_send a_commit rows
permutation a_rekey b_send a_commit rows
permutation a_lock b_send a_commit rows

# A stale object waits for nobody, and holds up nobody.
permutation a_higher b_stale a_commit rows
permutation b_begin b_stale a_lock a_commit b_commit

# A call that waits has neither locked nor written a later key, even if its first object was stale.
permutation a_lower b_batch a_second a_new a_commit rows
permutation unique a_lower b_batch a_second a_new a_commit rows

# Above READ COMMITTED
permutation b_snapshot a_lower a_commit b_send b_commit
permutation b_snapshot a_lower a_commit b_stale b_commit
permutation b_snapshot a_move a_commit b_stale b_commit
permutation b_snapshot a_delete a_commit b_stale b_commit
permutation b_snapshot a_new a_commit b_new b_commit
permutation unique b_snapshot a_new b_new a_commit b_commit
permutation b_snapshot a_lower b_send a_commit b_commit
permutation b_snapshot a_lower b_send a_rollback b_commit rows
permutation b_snapshot a_lock a_second a_commit b_send b_commit rows
