"""How a wait for a key ends, and what its errors say."""

import pytest
from psycopg import errors

from ledgers import claim, create
from pgcluster import in_thread, wait_until_blocked


@pytest.mark.parametrize("outcome, is_new", [("COMMIT", False), ("ROLLBACK", True)])
def test_waiting_for_a_prepared_transaction(db, conn, outcome, is_new):
    create(conn)
    conn.execute("BEGIN; SELECT claim_once(1, 's'); PREPARE TRANSACTION 'p'")
    waiter = db.connect()
    answer = in_thread(claim, waiter, 1, 2)
    wait_until_blocked(conn, waiter)
    conn.execute(f"{outcome} PREPARED 'p'")
    assert answer.result() == [is_new, True]


def test_a_killed_holder_frees_its_key(db, conn):
    create(conn)
    holder, waiter = db.connect(autocommit=False), db.connect()
    claim(holder, 1)
    answer = in_thread(claim, waiter, 1)
    wait_until_blocked(conn, waiter)
    conn.execute("SELECT pg_terminate_backend(%s)", [holder.pid])
    assert answer.result() == [True]


@pytest.mark.parametrize("waits_in", ["the ledger", "the target"])
@pytest.mark.parametrize(
    "error", [errors.LockNotAvailable, errors.QueryCanceled, errors.DeadlockDetected]
)
def test_an_ended_wait_is_raised_and_never_set_aside(db, conn, error, waits_in):
    conn.execute("CREATE TABLE t (k int, other int UNIQUE)")
    create(conn, "'t', '{k}', on_error => 'reject'")
    holder, waiter = db.connect(autocommit=False), db.connect(autocommit=False)
    holder.execute("SET deadlock_timeout = '1 h'")
    holder.execute("""SELECT ingest_rows('{"k":1,"other":1}', 's')""")
    waiter.execute("SET deadlock_timeout = '10 ms'")
    rows = '[{"k":5},{"k":1}]' if waits_in == "the ledger" else '[{"k":5},{"k":2,"other":1}]'

    if error is errors.LockNotAvailable:
        waiter.execute("SET lock_timeout = '10 ms'")
    elif error is errors.DeadlockDetected:
        claim(waiter, 9)
        holders_answer = in_thread(claim, holder, 9)
        wait_until_blocked(conn, holder)
    answer = in_thread(waiter.value, "SELECT ingest_rows(%s, 's')", [rows])
    if error is errors.QueryCanceled:
        wait_until_blocked(conn, waiter)
        waiter.cancel()

    with pytest.raises(error) as raised:
        answer.result()
    assert (
        'stream "s"' if waits_in == "the ledger" else "t_other_key"
    ) in raised.value.diag.context
    waiter.rollback()
    if error is errors.DeadlockDetected:
        assert holders_answer.result() == [True]
    holder.commit()
    assert claim(conn, 1, 2, 5) == [False, True, True]
    assert conn.rows("TABLE advisory_ingest.s_rejects") == []


def test_advisory_locks_of_applications_are_apart(db, conn):
    create(conn)
    application = db.connect()
    application.execute(
        "SELECT pg_advisory_lock(log::int, slot), pg_advisory_lock(log::bigint << 32 | slot)"
        " FROM CAST('advisory_ingest.stream_s_log'::regclass AS oid) log,"
        " generate_series(0, 63) slot"
    )
    application.execute("BEGIN")
    conn.execute("SET lock_timeout = '1 s'")
    assert all(claim(conn, *range(1, 500)))

    assert claim(application, 0) == [True]
    application.execute("SELECT pg_advisory_unlock_all()")
    conn.execute("SET lock_timeout = '10 ms'")
    with pytest.raises(errors.LockNotAvailable):
        claim(conn, 0)
