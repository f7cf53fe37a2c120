"""What "remember" means, and that a change of it revives no key."""

import pytest

from ledgers import create, is_new, log_key
from pgcluster import in_thread, wait_until_blocked


def remember_for_ever(conn):
    conn.execute("SELECT advisory_ingest.alter_stream('s', remember => NULL)")


def test_a_transaction_meets_rows_that_it_has_removed_itself(conn):
    create(conn, "remember => '1 h'")
    log_key(conn, "old", "2 h")
    with conn.transaction():
        for call in range(3):
            conn.execute(
                "SELECT claim_batch(array_agg(%s || '/' || i), 's') FROM generate_series(1, 1000) i",
                [str(call)],
            )
        conn.execute("CALL advisory_ingest.prune()")


def test_an_expired_key_is_new_in_the_transaction_that_lengthens_the_memory(conn):
    create(conn, "remember => '1 h'")
    log_key(conn, "old", "2 h")
    with conn.transaction():
        remember_for_ever(conn)
        assert is_new(conn, "old")


def test_a_longer_memory_revives_no_key_whose_remover_rolls_back(db, conn):
    create(conn, "remember => '1 h'")
    log_key(conn, "old", "2 h")
    remover, admin = db.connect(autocommit=False), db.connect()
    remover.execute("CALL advisory_ingest.prune()")
    altered = in_thread(remember_for_ever, admin)
    wait_until_blocked(conn, admin)
    remover.rollback()
    altered.result()
    assert is_new(conn, "old")


def test_an_open_transaction_hears_of_a_longer_memory(db, conn):
    create(conn, "remember => '1 h'")
    writer = db.connect(autocommit=False)
    is_new(writer, "first")
    remember_for_ever(conn)
    log_key(conn, "old", "2 h")
    assert not is_new(writer, "old")


def test_prune_goes_by_the_latest_setting_whatever_its_snapshot(db, conn):
    create(conn, "remember => '1 h'")
    pruner = db.connect()
    pruner.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    remember_for_ever(conn)
    log_key(conn, "old", "2 h")
    pruner.execute("CALL advisory_ingest.prune(); COMMIT")
    assert not is_new(conn, "old")


@pytest.mark.parametrize(
    ("remember", "known", "expired"),
    [("1 year", "365 days 23 h", "366 days 1 h"), ("1 month", "30 days 23 h", "31 days 1 h")],
)
def test_no_key_expires_before_the_calendar_says_so(conn, remember, known, expired):
    create(conn, f"remember => '{remember}'")
    log_key(conn, "known", known)
    log_key(conn, "expired", expired)
    assert (is_new(conn, "known"), is_new(conn, "expired")) == (False, True)


def test_a_change_from_thirty_days_to_a_month_revives_nothing(conn):
    create(conn, "remember => '30 days'")
    log_key(conn, "expired", "30 days 12 h")
    conn.execute("SELECT advisory_ingest.alter_stream('s', remember => '1 month')")
    assert is_new(conn, "expired")
