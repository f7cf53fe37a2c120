"""A stream that is dropped, or made again, while connections use it."""

import pytest

from ledgers import create
from pgcluster import in_thread, wait_until_blocked


@pytest.mark.parametrize("old", ["NULL", "'before', '{k}'"])
def test_a_first_call_that_waits_while_its_stream_is_replaced_uses_the_new_one(db, conn, old):
    conn.execute("CREATE TABLE before (k int); CREATE TABLE after (k int)")
    create(conn, old)
    admin, writer = db.connect(autocommit=False), db.connect()
    admin.execute("SELECT advisory_ingest.drop_stream('s')")
    answer = in_thread(writer.value, "SELECT ingest_once(1, NULL, 's')")
    wait_until_blocked(conn, writer)
    create(admin, "'after', '{k}'")
    admin.commit()
    assert answer.result()
    assert (conn.column("TABLE before"), conn.column("TABLE after")) == ([], [1])


def test_a_stream_is_made_again_on_its_target_beside_a_writer(db, conn):
    conn.execute("CREATE TABLE t (k int)")
    create(conn, "'t', '{k}'")
    admin, writer = db.connect(autocommit=False), db.connect()
    admin.execute("SELECT advisory_ingest.drop_stream('s')")
    answer = in_thread(writer.value, "SELECT ingest_once(1, NULL, 's')")
    wait_until_blocked(conn, writer)
    create(admin, "'t', '{k}'")
    admin.commit()
    assert answer.result()


def test_a_connection_lets_go_of_dropped_streams(conn):
    for number in range(20):
        conn.execute("SELECT advisory_ingest.create_stream(%s)", [f"s{number}"])
        conn.execute("SELECT claim_once('k', %s)", [f"s{number}"])
        conn.execute("SELECT advisory_ingest.drop_stream(%s)", [f"s{number}"])
    kept = "SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'advisory_ingest object'"
    assert conn.value(kept) <= 1
