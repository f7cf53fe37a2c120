"""The locks that upsert_rows takes and the rows that it reads are in line with its input."""

import psycopg
import pytest

from pgcluster import in_thread

READS = """SELECT sum(seq_tup_read), sum(pg_stat_get_xact_blocks_fetched(relid))
           FROM pg_stat_xact_user_tables WHERE schemaname = 'public'"""


def upsert(conn, count, **fields):
    """The fields are expressions of i, from 1 to count. Returns the number of each outcome."""
    pairs = ", ".join(f"'{name}', {value}" for name, value in fields.items())
    objects = f"SELECT jsonb_agg(jsonb_build_object({pairs})) FROM generate_series(1, {count}) i"
    return dict(
        conn.rows(f"SELECT outcome, count(*) FROM upsert_rows(NULL::t, ({objects}), 'v') GROUP BY 1")
    )


def guard_partitions(conn, method, bounds):
    conn.execute(f"CREATE TABLE t (k int, v int, part int) PARTITION BY {method} (part)")
    for number, bound in enumerate(bounds):
        conn.execute(f"CREATE TABLE t_{number} PARTITION OF t FOR VALUES {bound}")
    if method != "HASH":
        conn.execute("CREATE TABLE t_rest PARTITION OF t DEFAULT")
    conn.execute("CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k')")
    conn.execute("SELECT advisory_ingest.map_guard('t_k')")


def test_large_calls_in_opposite_orders(db, conn):
    """Each has more keys than the lock table has slots."""
    count = 20_000
    guard_partitions(conn, "LIST", ["IN (0)", "IN (1)"])
    upsert(conn, count // 2, k="i * 2", v=0, part=0)
    calls = [
        in_thread(lambda k, v, part: upsert(db.connect(), count, k=k, v=v, part=part), *fields)
        for fields in [("i", "1 + i % 2", 0), (f"{count + 1} - i", "1 + i % 2", 1)]
    ]
    assert sum(call.result().get("inserted", 0) for call in calls) == count // 2
    assert conn.rows("SELECT count(*), count(DISTINCT k), min(v) FROM t") == [(count, count, 2)]


@pytest.mark.parametrize("method, bound", [("LIST", "IN ({0})"), ("RANGE", "FROM ({0}) TO ({0} + 1)")])
def test_only_the_partitions_with_its_rows_are_locked(conn, method, bound):
    guard_partitions(conn, method, [bound.format(i) for i in range(40)])
    upsert(conn, 40, k="i", v=1, part="i")
    with conn.transaction():
        assert upsert(conn, 2, k="i", v=2, part=2) == {"updated": 2}
        assert upsert(conn, 1, k=40, v=2) == {"updated": 1}
        locked = """SELECT DISTINCT relname FROM pg_locks JOIN pg_class ON oid = relation
                    WHERE pid = pg_backend_pid() AND relispartition AND relkind = 'r' ORDER BY 1"""
        assert conn.column(locked) == ["t_1", "t_2", "t_rest"]
        assert not conn.rows("SELECT FROM pg_locks WHERE locktype = 'advisory'")


def test_a_row_is_looked_for_in_one_hash_partition(db, conn):
    guard_partitions(conn, "HASH", [f"WITH (MODULUS 32, REMAINDER {i})" for i in range(32)])
    conn.execute("INSERT INTO t VALUES (0, 0, 0); ANALYZE t")
    fresh = db.connect(autocommit=False)
    assert upsert(fresh, 1, k=0, v=1) == {"updated": 1}
    upsert(conn, 1000, k="i", v=1, part="i")
    assert upsert(fresh, 1000, k="i", v=2) == {"updated": 1000}
    ((scanned, blocks),) = fresh.rows(READS)
    assert scanned == 0 and blocks < 16 * 1000


def test_a_plan_for_a_tiny_table_serves_a_large_one(db, conn):
    conn.execute("CREATE TABLE t (k int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0); ANALYZE t")
    fresh = db.connect(autocommit=False)
    fresh.execute("SET enable_tidscan = off; SET enable_nestloop = off")
    assert upsert(fresh, 1, k="i", v=1) == {"updated": 1}
    assert upsert(fresh, 4000, k="2 + i % 2000", v="i") == {"inserted": 2000, "updated": 2000}
    assert fresh.rows(READS)[0][0] == 0
    assert fresh.value("SHOW random_page_cost") == "4"


def test_one_key_many_times(db, conn):
    guard_partitions(conn, "LIST", ["IN (0)", "IN (1)"])
    fresh = db.connect(autocommit=False)
    outcomes = upsert(fresh, 6000, k=1, v="i / 2", part=0)
    assert outcomes == {"inserted": 1, "updated": 3000, "kept": 2999}
    fetched = "SELECT idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 't_0'"
    assert fresh.value(fetched) < 10


def test_a_trigger_that_keeps_undoing_the_update(conn):
    conn.execute(
        """CREATE TABLE t (k int PRIMARY KEY, v int);
           INSERT INTO t VALUES (1, 0);
           CREATE FUNCTION undo() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN
               IF TG_LEVEL = 'STATEMENT' THEN
                   DELETE FROM t;
                   INSERT INTO t VALUES (1, 0);
               END IF;
               RETURN NULL;
           END $$;
           CREATE TRIGGER skip BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION undo();
           CREATE TRIGGER undo AFTER UPDATE ON t EXECUTE FUNCTION undo()"""
    )
    with pytest.raises(psycopg.errors.TriggeredActionException):
        upsert(conn, 1, k=1, v=1)
