"""A claim that stands still at its worst moment, while others seal, merge and delete."""

import contextlib

import pytest
from psycopg import errors

from ledgers import LOG, QUICK_RECOVERY, RUNS, claim, claim_range, create, create_number_type
from ledgers import layout, problems, seal_until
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


def test_vacuum_spares_a_new_run_with_the_id_of_a_dead_one(db, conn):
    """Another hash function stands for a new version of a collation, which starts the index over."""
    create_number_type(conn, "SELECT $1::int")
    conn.execute("SELECT advisory_ingest.drop_stream('s')")
    create(conn, "key_type => 'number'")
    claim_range(conn, 1, 6000, "i::text")
    conn.execute(f"REINDEX INDEX {RUNS}")
    assert problems(conn) == []
    conn.execute(f"DELETE FROM {LOG} WHERE ctid < '(1,0)'")
    kept = conn.value(f"SELECT sum(cardinality(key_1)) FROM {LOG}")

    vacuum = db.connect()
    vacuum.execute("LOAD 'advisory_ingest'")
    with Breakpoint(vacuum, "locks::acquire") as point:
        done = in_thread(vacuum.execute, f"VACUUM {LOG}")
        point.wait()
        conn.execute(
            """CREATE FUNCTION other_hash(number) RETURNS int RETURN -$1::int;
            UPDATE pg_amproc SET amproc = 'other_hash'::regproc WHERE amproc = 'number_hash'::regproc"""
        )
        updated = db.connect()
        assert problems(updated) == []
        point.release()
    done.result()
    assert claim_range(updated, 1, 6000, "i::text") == 6000 - kept > 0


def test_the_key_moves_from_a_run_that_is_dropped_to_the_tail(db, conn):
    claim(conn, 0, *range(1, 100))
    finish_a_seal(conn)
    conn.execute("SET advisory_ingest.seal_after = '24MB'")
    conn.execute(f"DELETE FROM {LOG} WHERE NOT key_1 <@ ARRAY(SELECT generate_series(0, 99::bigint))")
    claim(conn, *range(1000, 4000))  # so that the new rows go into other blocks
    conn.execute("SELECT advisory_ingest.forget(ARRAY(SELECT generate_series(1, 99)), 's')")
    # The claim finds the key, in a row that is newer than its snapshot.
    with pytest.raises(errors.SerializationFailure, match="concurrent claim"):
        with stopped_in(db, "RunStore::refresh", 0, is_new=False, skip=1):
            conn.execute("CALL advisory_ingest.prune()")
            conn.execute(f"VACUUM {LOG}")
            assert layout(conn).runs == 0
