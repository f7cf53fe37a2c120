"""The harness does what the other tests rely on."""

import psycopg
import pytest

from pgcluster import in_thread, wait_until_blocked


def test_a_blocked_statement_resumes(db, conn):
    holder, waiter = db.connect(autocommit=False), db.connect()
    holder.execute("SELECT pg_advisory_xact_lock(1)")
    answer = in_thread(waiter.value, "SELECT 7 FROM pg_advisory_xact_lock(1)")
    wait_until_blocked(conn, waiter)
    assert not answer.done()
    holder.commit()
    assert answer.result() == 7


def test_an_internal_error_is_a_fault(db):
    with pytest.raises(psycopg.errors.InternalError_):
        db.execute("DO $$ BEGIN RAISE internal_error; END $$")
    assert len(db.cluster.new_faults()) == 1


def test_crash_and_failover(new_cluster):
    primary = new_cluster()
    db = primary.create_database()
    db.execute("CREATE TABLE kept AS SELECT 1; CREATE UNLOGGED TABLE lost AS SELECT 1")
    primary.crash()
    primary.start()
    assert db.rows("TABLE lost") == []

    standby = new_cluster(standby_of=primary)
    db.execute("INSERT INTO kept VALUES (2)")
    standby.catch_up_with(primary)
    standby.promote()
    promoted = standby.database(db.name)
    assert promoted.value("INSERT INTO kept SELECT count(*) FROM kept RETURNING *") == 2
