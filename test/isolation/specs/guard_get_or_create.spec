setup {
    CREATE TABLE t (id serial PRIMARY KEY, k text, note text);
    CREATE INDEX t_k ON t (k);
    SELECT FROM advisory_ingest.guard_unique('t_k');
    CREATE FUNCTION pause() RETURNS text LANGUAGE sql RETURN pg_advisory_xact_lock_shared(1)::text;
}
teardown { DROP TABLE t; DROP FUNCTION pause; }

session a
step a_begin { BEGIN; }
step a_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step a_create { SELECT get_or_create_id('t', 'k'); }
step a_more { SELECT get_or_create_id('t', 'l'); }
step a_insert { INSERT INTO t (k, note) VALUES ('k', 'plain'); }
step a_update { UPDATE t SET note = 'busy'; }
step a_delete { DELETE FROM t; }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

session b
step b_snapshot { BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT; }
step b_get { SELECT created, (stored).id FROM get_or_create(NULL::t, jsonb_build_object('k', 'k')); }
step b_batch {
    SELECT created, (stored).k, (stored).note
    FROM get_or_create(NULL::t, (SELECT jsonb_agg(row) FROM (VALUES ('l'), ('k'), ('j')) row (k)));
}
step b_other { SELECT get_or_create_id('t', 'other'); }
step b_commit { COMMIT; }

session control
step unique {
    DO $$ BEGIN PERFORM advisory_ingest.drop_guard('t_k'); END $$;
    CREATE UNIQUE INDEX ON t (k);
}
# Stops an insert between the probe and the write.
step shut { ALTER TABLE t ALTER note SET DEFAULT pause(); DO $$ BEGIN PERFORM pg_advisory_lock(1); END $$; }
# The same for the middle row of a batch.
step shut_k {
    CREATE TRIGGER pause BEFORE INSERT ON t FOR EACH ROW WHEN (CASE WHEN NEW.k = 'k' AND NEW.note IS NULL THEN pause() IS NULL END)
        EXECUTE FUNCTION suppress_redundant_updates_trigger();
    DO $$ BEGIN PERFORM pg_advisory_lock(1); END $$;
}
step open { DO $$ BEGIN PERFORM pg_advisory_unlock(1); END $$; }
step ids_drawn { SELECT last_value, (SELECT count(*) FROM t) AS rows FROM t_id_seq; }

permutation a_begin a_create b_get a_commit ids_drawn
permutation a_begin a_create b_get a_rollback ids_drawn
permutation a_begin a_create b_get a_delete a_commit ids_drawn
permutation unique a_begin a_create b_get a_commit ids_drawn

# A hit waits for nobody.
permutation a_create a_begin a_update b_get a_commit

# The loser of a race draws no id.
permutation shut a_create b_get(a_create) open ids_drawn
# A plain writer takes no lock where the index is really unique.
permutation unique shut b_get a_insert open ids_drawn

permutation b_snapshot a_create b_get b_commit
permutation b_snapshot a_serializable a_create b_other a_more a_commit b_commit ids_drawn

# A batch that waits in the middle of its statement has neither locked nor written a later key.
permutation a_begin a_create b_batch a_more a_commit ids_drawn
permutation unique a_begin a_create b_batch a_more a_commit ids_drawn
permutation a_begin a_create b_batch a_rollback ids_drawn
permutation b_snapshot a_create b_batch b_commit
# The next row's result is not taken for that of a row that lost to a plain writer.
permutation unique shut_k b_batch a_insert open ids_drawn
