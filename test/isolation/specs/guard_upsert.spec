# Two like upserts give one row a new key. The first stops with the row locked, before its update.
setup {
    CREATE TABLE t (id int PRIMARY KEY, k text, writer text);
    INSERT INTO t VALUES (1, 'old');
    CREATE INDEX t_k ON t (k);
    SELECT FROM advisory_ingest.guard_unique('t_k');
}
teardown { DROP TABLE t; }

session a
step a_upsert {
    INSERT INTO t VALUES (1, 'new') ON CONFLICT (id)
    DO UPDATE SET k = excluded.k, writer = 'a' || pg_advisory_xact_lock_shared(1)::text;
}

session b
step b_upsert { INSERT INTO t VALUES (1, 'new') ON CONFLICT (id) DO UPDATE SET k = excluded.k, writer = 'b'; }

session control
step shut { DO $$ BEGIN PERFORM pg_advisory_lock(1); END $$; }
step open { DO $$ BEGIN PERFORM pg_advisory_unlock(1); END $$; }
step rows { TABLE t; }

permutation shut a_upsert b_upsert(a_upsert) open rows
