"""reset_stream."""

import pytest
from psycopg import errors

from ledgers import QUICK_RECOVERY, claim_range, create, is_new, layout, problems, seal_often, state
from pgcluster import in_thread, wait_until_blocked

RESET = "SELECT advisory_ingest.reset_stream('s')"


def test_all_keys_go_and_the_rest_stays(db, conn):
    conn.execute("CREATE TABLE t (k bigint); INSERT INTO t VALUES (0); CREATE ROLE writer LOGIN")
    create(conn, "'t', '{k}', on_error => 'reject'")
    conn.execute("SELECT advisory_ingest.grant_stream('s', 'writer')")
    writer = db.connect(user="writer")
    assert writer.value("SELECT ingest_rows('[{\"k\": 1}, {}]', 's')") == [True, None]
    with pytest.raises(errors.InsufficientPrivilege):
        writer.execute(RESET)
    conn.execute(RESET)
    assert claim_range(writer, 0, 1) == 2
    assert conn.column("TABLE t") == [0, 1]
    assert conn.value("SELECT count(*) FROM advisory_ingest.s_rejects") == 1


def test_a_rollback_brings_the_keys_back_and_a_crash_does_not(new_cluster):
    cluster = new_cluster(QUICK_RECOVERY)
    db = cluster.create_database()
    conn = db.connect()
    create(conn)
    seal_often(conn)
    assert claim_range(conn, 1, 20_000) == 20_000 and layout(conn).runs > 0
    with conn.transaction(force_rollback=True):
        for _ in range(2):  # the second empties the same file
            conn.execute(RESET)
            assert claim_range(conn, 15_001, 25_000) == 10_000
    assert claim_range(conn, 1, 25_000) == 5000
    conn.execute(RESET)
    cluster.crash()
    cluster.start()
    assert claim_range(db, 1, 25_000) == 25_000
    assert state(db) == "ready" and problems(db.connect()) == []


def test_it_waits_for_a_writer_and_makes_the_next_one_wait(db, conn):
    conn.execute("CREATE TABLE t (k int)")
    create(conn, "'t', '{k}'")
    first, resetter, second = db.connect(autocommit=False), db.connect(autocommit=False), db.connect()
    assert is_new(first, 1)
    reset = in_thread(resetter.execute, RESET)
    wait_until_blocked(conn, resetter)
    first.commit()
    reset.result()
    answer = in_thread(is_new, second, 1)
    wait_until_blocked(conn, second)
    resetter.execute("TRUNCATE t")
    resetter.commit()
    assert answer.result()


def test_serializable_sees_the_conflict(db, conn):
    conn.execute("CREATE TABLE shipped (k int)")
    create(conn)
    assert is_new(conn, 1)
    reader, resetter = db.connect(), db.connect()
    resetter.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE shipped")
    reader.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    assert not is_new(reader, 1)
    reader.execute("INSERT INTO shipped VALUES (1); COMMIT")
    with pytest.raises(errors.SerializationFailure):
        resetter.execute(f"{RESET}; COMMIT")
