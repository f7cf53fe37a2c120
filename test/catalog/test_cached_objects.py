"""Changes to functions, domains and tables while connections have them cached or in use."""

import contextlib
import json

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked

CALL = "SELECT count(*) FROM get_or_create(NULL::t, %s::jsonb) WHERE created"
MEMORY = "SELECT sum(total_bytes) FROM pg_backend_memory_contexts"


def create_partitioned(conn, partitions):
    conn.execute("CREATE TABLE t (k int, part int DEFAULT 0) PARTITION BY LIST (part)")
    for part in range(partitions):
        conn.execute(f"CREATE TABLE t{part} PARTITION OF t FOR VALUES IN ({part})")
    conn.execute("CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k')")


def test_a_dropped_constraint_of_a_domain_binds_no_longer(conn):
    conn.execute(
        """CREATE DOMAIN code AS text CONSTRAINT short CHECK (length(VALUE) < 3);
           CREATE TABLE t (raw text, k code GENERATED ALWAYS AS (lower(raw)) STORED);
           CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k')"""
    )
    conn.execute("INSERT INTO t VALUES ('A')")
    conn.execute("ALTER DOMAIN code DROP CONSTRAINT short")
    assert conn.execute("INSERT INTO t VALUES ('LONG')").rowcount == 1


def test_unrelated_functions_do_not_grow_a_writers_memory(db, conn):
    create_partitioned(conn, 100)
    other = db.connect()
    with conn.transaction():
        conn.execute("INSERT INTO t VALUES (0)")
        before = conn.value(MEMORY)
        for k in range(1, 201):
            other.execute(f"CREATE OR REPLACE FUNCTION pg_temp.f() RETURNS int RETURN {k}")
            conn.execute(f"INSERT INTO t VALUES ({k})")
        assert conn.value(MEMORY) - before < 1_000_000


def test_a_call_holds_no_key_while_it_waits_for_the_map(db, conn):
    create_partitioned(conn, 2)
    writer, rebuilder, caller = db.connect(), db.connect(), db.connect()
    for each in (writer, rebuilder, caller):
        each.execute("SET deadlock_timeout = '1min'")
    with writer.transaction():
        writer.execute("INSERT INTO t VALUES (1)")
        rebuild = in_thread(rebuilder.execute, "REINDEX TABLE advisory_ingest.key_map")
        wait_until_blocked(conn, rebuilder)
        call = in_thread(caller.value, CALL, ['{"k": 2}'])
        wait_until_blocked(conn, caller)
        writer.execute("SET LOCAL lock_timeout = '2s'; INSERT INTO t VALUES (2)")
    rebuild.result()
    assert call.result() == 0


def test_a_trigger_empties_a_partition_in_mid_call(conn):
    conn.execute(
        """CREATE TABLE t (k int UNIQUE) PARTITION BY RANGE (k);
           CREATE TABLE old PARTITION OF t FOR VALUES FROM (0) TO (10000);
           CREATE TABLE new PARTITION OF t DEFAULT;
           INSERT INTO t SELECT generate_series(1, 5000);
           CREATE FUNCTION rotate() RETURNS trigger LANGUAGE plpgsql
               AS 'BEGIN TRUNCATE old; RETURN NEW; END';
           CREATE TRIGGER rotate BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.k = 10005)
               EXECUTE FUNCTION rotate()"""
    )
    assert conn.value(CALL, [json.dumps([{"k": k} for k in range(10000, 10010)])]) == 10


def test_a_new_default_of_a_domain_completes_the_key(conn):
    conn.execute(
        """CREATE DOMAIN season AS int DEFAULT 1;
           CREATE TABLE t (k int, s season, UNIQUE (k, s))"""
    )
    season = """SELECT (stored).s FROM get_or_create(NULL::t, '{"k": 1}')"""
    assert conn.value(season) == 1
    conn.execute("ALTER DOMAIN season SET DEFAULT 2")
    assert conn.value(season) == 2


def test_a_function_is_replaced_while_rows_move(db, conn):
    """The statement goes on with the function that it has inlined, and the guard does not."""
    define = "CREATE OR REPLACE FUNCTION normal(raw text) RETURNS text IMMUTABLE RETURN {}"
    conn.execute(define.format("raw"))
    conn.execute(
        """CREATE TABLE t (part int, raw text, k text GENERATED ALWAYS AS (normal(raw)) STORED)
               PARTITION BY LIST (part);
           CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0);
           CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
           CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k');
           INSERT INTO t VALUES (0, '1'), (0, 'ann'), (1, 'ANN');
           CREATE TABLE gate ();
           CREATE FUNCTION through_gate(raw text) RETURNS text LANGUAGE plpgsql
               AS $$BEGIN IF raw = 'ann' THEN LOCK gate; END IF; RETURN upper(raw); END$$"""
    )
    mover = db.connect()
    with conn.transaction():
        conn.execute("LOCK gate")
        move = in_thread(
            mover.execute, "UPDATE t SET part = 1, raw = through_gate(raw) WHERE part = 0"
        )
        wait_until_blocked(conn, mover)
        conn.execute(define.format("lower(raw)"))
    with contextlib.suppress(errors.UniqueViolation):
        move.result()
    assert conn.rows("SELECT * FROM advisory_ingest.find_duplicates('t_k')") == []


def test_a_domain_under_a_streams_key_changes(conn):
    conn.execute(
        """CREATE DOMAIN small AS int CONSTRAINT below_ten CHECK (VALUE < 10);
           CREATE DOMAIN number AS small;
           SELECT advisory_ingest.create_stream('s', key_type => 'number')"""
    )
    assert conn.value("SELECT claim_once(1, 's')")
    with pytest.raises(errors.CheckViolation):
        conn.execute("SELECT claim_once(20, 's')")
    conn.execute("ALTER DOMAIN small DROP CONSTRAINT below_ten")
    assert conn.value("SELECT claim_once(20, 's')")
