"""Which errors of a target are an event's own, and what a rejected event leaves behind."""

import pytest
from psycopg import errors

from ledgers import create


def test_a_used_up_sequence_is_no_fault_of_the_events(conn):
    conn.execute("CREATE TABLE t (id smallserial, k int); SELECT setval('t_id_seq', 32767)")
    create(conn, "'t', '{k}', on_error => 'reject'")
    with pytest.raises(errors.SequenceGeneratorLimitExceeded):
        conn.execute("SELECT ingest_once(1, NULL, 's')")


def test_an_event_that_is_rejected_over_and_over_leaves_nothing_in_the_ledger(conn):
    conn.execute("CREATE TABLE t (k int, p jsonb CHECK (p <> '0'))")
    conn.execute("SELECT advisory_ingest.create_stream('s', 't', '{k}', 'p', on_error => 'reject')")
    for good in range(1, 101):
        answers = conn.value("SELECT ingest_batch(ARRAY[0, %s], '{0,1}', 's')", [good])
        assert answers == [None, True]
    logged = conn.column("SELECT unnest(key_1) FROM advisory_ingest.stream_s_log ORDER BY 1")
    assert logged == list(range(1, 101))


def test_a_batch_that_goes_in_only_in_parts_is_kept(conn):
    conn.execute(
        """CREATE TABLE t (k int, p jsonb);
        CREATE FUNCTION at_most_two() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF (SELECT count(*) FROM added) > 2 THEN RAISE check_violation; END IF;
            RETURN NULL;
        END $$;
        CREATE TRIGGER small AFTER INSERT ON t REFERENCING NEW TABLE added
            EXECUTE FUNCTION at_most_two();
        SELECT advisory_ingest.create_stream('s', 't', '{k}', 'p', on_error => 'reject')"""
    )
    send = "SELECT ingest_batch(ARRAY[1, 2, 3, 4, 1], '{1,2,3,4,1}', 's')"
    assert conn.value(send) == [True, True, True, True, False]
    assert conn.value(send) == [False] * 5
    assert conn.column("SELECT k FROM t") == [1, 2, 3, 4]
