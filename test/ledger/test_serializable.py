"""An answer of "known" is a read, under SERIALIZABLE as any other."""

import psycopg
import pytest

from ledgers import claim_range, create


def begin(db):
    conn = db.connect()
    conn.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1")
    return conn


@pytest.fixture
def shop(conn):
    conn.execute(
        """CREATE TABLE shipments (id int);
           SELECT advisory_ingest.create_counter('c', bounded => true, initial => 5);
           SELECT sharded_take('p', 'r', 1, 'c'), claim_once('k')"""
    )


@pytest.mark.parametrize("reader_commits_first", [True, False])
@pytest.mark.parametrize(
    "read, undo",
    [
        ("sharded_take('p', 'r', 1, 'c') = 'already_taken'", "sharded_release('p', 'r', 'c')"),
        ("NOT claim_once('k')", "advisory_ingest.forget('{k}')"),
    ],
)
def test_write_skew_over_a_key_fails(db, shop, read, undo, reader_commits_first):
    shipper, canceller = begin(db), begin(db)
    assert canceller.value("SELECT count(*) FROM shipments") == 0
    assert shipper.value(f"SELECT {read}")
    shipper.execute("INSERT INTO shipments VALUES (1)")
    with pytest.raises(psycopg.errors.SerializationFailure):
        if reader_commits_first:
            shipper.execute("COMMIT")
        canceller.execute(f"SELECT {undo}; COMMIT")
        shipper.execute("COMMIT")


def test_a_key_that_was_forgotten_after_the_snapshot_fails(db, conn, shop):
    late = begin(db)
    conn.execute("SELECT advisory_ingest.forget('{k}')")
    with pytest.raises(psycopg.errors.SerializationFailure):
        late.execute("SELECT claim_once('k')")


def test_a_key_that_forget_found_unknown_cannot_be_claimed_beside_it(db, shop):
    forgetter, claimer = begin(db), begin(db)
    assert forgetter.value("SELECT advisory_ingest.forget('{new}')") == 0
    forgetter.execute("COMMIT")
    with pytest.raises(psycopg.errors.SerializationFailure):
        claimer.execute("SELECT claim_once('new')")


def test_replays_and_unrelated_new_keys_never_fail(db, conn):
    create(conn)
    claim_range(conn, 1, 5000)
    writers = [begin(db) for _ in range(3)]
    for round in range(1, 3):
        for number, writer in enumerate(writers):
            assert claim_range(writer, 1, 5000) == 0
            first = 10_000 * (3 * round + number)
            assert claim_range(writer, first, first + 999) == 1000
    for writer in writers:
        writer.execute("COMMIT")


def test_unrelated_releases_never_fail(db, conn, shop):
    conn.execute("SELECT sharded_take('q', 'r', 1, 'c')")
    clerks = {product: begin(db) for product in "pq"}
    for call in ("sharded_take(%s, 'r', 1, 'c')", "sharded_release(%s, 'r', 'c')"):
        for product, clerk in clerks.items():
            clerk.execute(f"SELECT {call}", [product])
    for clerk in clerks.values():
        clerk.execute("COMMIT")
