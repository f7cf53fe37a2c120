"""A claim that stands still at its worst moment, while others seal, merge and delete."""

import contextlib

import pytest

from ledgers import LOG, QUICK_RECOVERY, claim, create, layout, problems, seal_until
from pgcluster import in_thread
from requirements import skip_unless
from soak.breakpoint import Breakpoint, can_trace


@pytest.fixture
def db(new_cluster):
    skip_unless(can_trace(), "the right to attach gdb to a backend")
    settings = {**QUICK_RECOVERY, "advisory_ingest.seal_after": "16kB", "autovacuum": "off"}
    db = new_cluster(settings).create_database()
    create(db)
    return db


@contextlib.contextmanager
def stopped_in(db, function, key, is_new, skip=0, isolation="SERIALIZABLE"):
    """Under SERIALIZABLE a claim probes only once, so that probe decides."""
    conn = db.connect()
    conn.execute(f"LOAD 'advisory_ingest'; SET default_transaction_isolation = '{isolation}'")
    with Breakpoint(conn, function, skip=skip) as point:
        answer = in_thread(claim, conn, key)
        point.wait()
        yield
        point.release()
    assert answer.result() == [is_new]


def finish_a_seal(conn):
    seals = layout(conn).seals
    seal_until(conn, lambda now: now.seals > seals and now.seal_phase == "none")


def test_the_key_moves_from_the_tail_to_a_run(db, conn):
    claim(conn, 0)
    with stopped_in(db, "Tail::find", 0, is_new=False):
        finish_a_seal(conn)


@pytest.mark.parametrize("function", ["RunFilter::narrow", "RunStore::read"])
def test_the_run_is_merged_and_its_pages_are_reused(db, conn, function):
    claim(conn, 0)
    finish_a_seal(conn)
    assert problems(conn) == []  # which also fills the filter
    with stopped_in(db, function, 0, is_new=False):
        seal_until(conn, lambda now: now.merges > 5)
        assert problems(conn) == []


def test_a_writer_who_is_an_epoch_late(db, conn):
    claim(conn, -1)
    with stopped_in(db, "LedgerIndex::add", 0, is_new=True):
        finish_a_seal(conn)
    finish_a_seal(conn)
    db.cluster.crash()
    db.cluster.start()
    assert claim(db, 0) == [False]


def test_the_latest_row_is_superseded_and_deleted(db, conn):
    """What is left of the rows that the claim has found says that the key is known."""
    tombstone = f"INSERT INTO {LOG} VALUES (clock_timestamp(), true, NULL, '{{0}}')"
    claim(conn, 0)
    conn.execute(tombstone)
    with stopped_in(db, "LogReader::visit", 0, is_new=True, isolation="READ COMMITTED"):
        conn.execute(f"WITH old AS (DELETE FROM {LOG} WHERE forgotten) {tombstone}")
