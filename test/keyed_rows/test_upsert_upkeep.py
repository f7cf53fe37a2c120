"""upsert_rows beside migrations, changes of partitions and VACUUM."""

import json

import pytest

from pgcluster import in_thread, wait_until_blocked
from requirements import skip_unless
from soak.breakpoint import Breakpoint, can_trace

GUARDED = """CREATE TABLE t (k int, v int) PARTITION BY LIST (v);
             CREATE TABLE leaf PARTITION OF t DEFAULT WITH (autovacuum_enabled = off);
             CREATE INDEX t_k ON t (k);
             SELECT advisory_ingest.guard_unique('t_k');"""


def upsert(conn, **fields):
    return conn.value("SELECT outcome FROM upsert_rows(NULL::t, %s, 'v')", [json.dumps(fields)])


@pytest.mark.parametrize("removal", ["DROP TABLE t_1", "ALTER TABLE mid DETACH PARTITION t_1"])
def test_a_default_partition_grows_when_its_sibling_goes(db, conn, removal):
    """The server keeps the old constraint of the default's own partitions. The trigger would let
    an update that misses its row pass for a skipped one."""
    conn.execute(
        """CREATE TABLE t (k int PRIMARY KEY, v int) PARTITION BY RANGE (k);
           CREATE TABLE mid PARTITION OF t FOR VALUES FROM (0) TO (9) PARTITION BY LIST (k);
           CREATE TABLE t_1 PARTITION OF mid FOR VALUES IN (1);
           CREATE TABLE rest PARTITION OF mid DEFAULT PARTITION BY RANGE (k);
           CREATE TABLE leaf PARTITION OF rest FOR VALUES FROM (0) TO (9);
           CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
           CREATE TRIGGER pass BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION pass()"""
    )
    assert [upsert(conn, k=2, v=v) for v in (1, 2)] == ["inserted", "updated"]
    db.connect().execute(removal)
    assert [upsert(conn, k=1, v=v) for v in (1, 2)] == ["inserted", "updated"]
    assert conn.rows("SELECT k, v FROM t ORDER BY k") == [(1, 2), (2, 2)]


@pytest.mark.parametrize("table", ["t", "leaf"])
def test_a_migration_that_builds_an_index_and_then_alters(db, conn, table):
    """As a plain statement, the call waits for its write lock while it has no weaker one."""
    conn.execute(GUARDED + "INSERT INTO t VALUES (1, 1)")
    caller, migration = db.connect(), db.connect(autocommit=False)
    migration.execute(f"CREATE INDEX ON {table} (v)")
    answer = in_thread(lambda: upsert(caller, k=1, v=2))
    wait_until_blocked(conn, caller)
    migration.execute(f"ALTER TABLE {table} ADD CHECK (v > 0)")
    migration.commit()
    assert answer.result() == "updated"


def test_vacuum_cuts_off_the_page_of_a_dead_entry(db, conn):
    """The call stops between reading the partition's index and locking the partition."""
    skip_unless(can_trace(), "the right to attach gdb to a backend")
    conn.execute(GUARDED)
    caller = db.connect()
    assert upsert(caller, k=1, v=1) == "inserted"
    conn.execute("DELETE FROM t")
    with Breakpoint(caller, "BTreePeek::may_hold", on_return=True) as point:
        answer = in_thread(lambda: upsert(caller, k=1, v=1))
        point.wait()
        conn.execute("VACUUM (INDEX_CLEANUP ON) leaf")
        assert conn.value("SELECT pg_relation_size('leaf')") == 0
        point.release()
    assert answer.result() == "inserted"
