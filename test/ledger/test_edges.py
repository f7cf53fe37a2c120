"""Rare turns of events in a ledger's life: each of these once gave a wrong answer or an error."""

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked

LOG = "advisory_ingest.stream_s_log"


def create(conn, arguments="NULL"):
    conn.execute(f"SELECT advisory_ingest.create_stream('s', {arguments})")


def claim(conn, key):
    return conn.value("SELECT claim_once(%s::text, 's')", [key])


def log_key(conn, key, age):
    conn.execute(
        f"INSERT INTO {LOG} VALUES (now() - %s::interval, false, NULL, ARRAY[%s])", [age, key]
    )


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
        assert claim(conn, "old")


def test_a_removal_that_is_undone_keeps_its_keys_through_a_rebuild(conn):
    create(conn)
    claim(conn, "k")
    conn.execute("REINDEX INDEX advisory_ingest.stream_s_pages_idx")
    with conn.transaction(force_rollback=True):
        conn.execute(f"DELETE FROM {LOG}")
        assert claim(conn, "k")
    assert not claim(conn, "k")


def test_a_longer_memory_revives_no_key_whose_remover_rolls_back(db, conn):
    create(conn, "remember => '1 h'")
    log_key(conn, "old", "2 h")
    remover, admin = db.connect(autocommit=False), db.connect()
    remover.execute("CALL advisory_ingest.prune()")
    altered = in_thread(remember_for_ever, admin)
    wait_until_blocked(conn, admin)
    remover.rollback()
    altered.result()
    assert claim(conn, "old")


def test_an_open_transaction_hears_of_a_longer_memory(db, conn):
    create(conn, "remember => '1 h'")
    writer = db.connect(autocommit=False)
    claim(writer, "first")
    remember_for_ever(conn)
    log_key(conn, "old", "2 h")
    assert not claim(writer, "old")


def test_prune_goes_by_the_latest_setting_whatever_its_snapshot(db, conn):
    create(conn, "remember => '1 h'")
    pruner = db.connect()
    pruner.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    remember_for_ever(conn)
    log_key(conn, "old", "2 h")
    pruner.execute("CALL advisory_ingest.prune(); COMMIT")
    assert not claim(conn, "old")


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


def test_keys_that_are_loaded_while_the_hashing_differs_are_known_afterwards(conn):
    create(conn)
    claim(conn, "first")
    conn.execute(f'ALTER TABLE {LOG} ALTER key_1 TYPE text[] COLLATE "C"')
    log_key(conn, "loaded", "0")
    conn.execute(f'ALTER TABLE {LOG} ALTER key_1 TYPE text[] COLLATE "default"')
    assert not claim(conn, "loaded")


@pytest.mark.parametrize("change", ["DROP TYPE color CASCADE", f"ALTER TABLE {LOG} ADD more json[]"])
def test_a_log_in_disorder_stops_neither_vacuum_nor_the_view(conn, change):
    conn.execute("CREATE TYPE color AS ENUM ('red')")
    create(conn, "key_type => 'color'")
    with conn.transaction(force_rollback=True):
        claim(conn, "red")
    conn.execute(change)
    conn.execute(f"VACUUM (INDEX_CLEANUP ON) {LOG}")
    assert conn.value("SELECT state FROM advisory_ingest.streams WHERE name = 's'") == "unusable"
    with pytest.raises(errors.ObjectNotInPrerequisiteState):
        claim(conn, "red")


@pytest.mark.parametrize(
    ("remember", "known", "expired"),
    [("1 year", "365 days 23 h", "366 days 1 h"), ("1 month", "30 days 23 h", "31 days 1 h")],
)
def test_no_key_expires_before_the_calendar_says_so(conn, remember, known, expired):
    create(conn, f"remember => '{remember}'")
    log_key(conn, "known", known)
    log_key(conn, "expired", expired)
    assert (claim(conn, "known"), claim(conn, "expired")) == (False, True)


def test_a_change_from_thirty_days_to_a_month_revives_nothing(conn):
    create(conn, "remember => '30 days'")
    log_key(conn, "expired", "30 days 12 h")
    conn.execute("SELECT advisory_ingest.alter_stream('s', remember => '1 month')")
    assert claim(conn, "expired")


def test_a_connection_lets_go_of_dropped_streams(conn):
    for number in range(20):
        conn.execute("SELECT advisory_ingest.create_stream(%s)", [f"s{number}"])
        conn.execute("SELECT claim_once('k', %s)", [f"s{number}"])
        conn.execute("SELECT advisory_ingest.drop_stream(%s)", [f"s{number}"])
    kept = "SELECT count(*) FROM pg_backend_memory_contexts WHERE name = 'advisory_ingest object'"
    assert conn.value(kept) <= 1


def test_a_conflict_under_another_collation_is_an_error_and_uses_up_no_key(conn, icu):
    conn.execute(
        "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);"
        "CREATE TABLE t (k text PRIMARY KEY);"
        "CREATE UNIQUE INDEX ON t (k COLLATE blind)"
    )
    create(conn, "'t', '{k}'")
    assert conn.value("SELECT ingest_once('bob', NULL, 's')")
    with pytest.raises(errors.UniqueViolation):
        conn.execute("SELECT ingest_once('Bob', NULL, 's')")
    assert claim(conn, "Bob")


@pytest.mark.parametrize(
    ("index", "answer"),
    [
        ("ALTER TABLE t ADD UNIQUE (k), ADD UNIQUE (k) DEFERRABLE", True),
        ("""CREATE UNIQUE INDEX ON t (k COLLATE "C"); INSERT INTO t VALUES ('k')""", False),
    ],
)
def test_unusual_unique_indexes_on_the_key_block_no_event(conn, index, answer):
    conn.execute("CREATE TABLE t (k text)")
    create(conn, "'t', '{k}'")
    conn.execute(index)
    assert conn.value("SELECT ingest_once('k', NULL, 's')") == answer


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


def test_a_target_that_was_made_unlogged_is_refused(conn):
    conn.execute("CREATE TABLE t (k int); SELECT advisory_ingest.create_stream('s', 't', '{k}')")
    conn.execute("ALTER TABLE t SET UNLOGGED")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="is unlogged"):
        conn.execute("SELECT ingest_once(1, NULL, 's')")
    conn.execute("ALTER TABLE t SET LOGGED")
    assert conn.value("SELECT ingest_once(1, NULL, 's')")


def test_an_update_of_an_extension_leaves_the_keys_known(db, conn):
    """citext 1.6 brings a hash function that takes a seed."""
    conn.execute("CREATE EXTENSION citext VERSION '1.5'; CREATE TABLE events (k citext)")
    conn.execute("SELECT advisory_ingest.create_stream('s', 'events', '{k}')")
    send = """SELECT ingest_rows('[{"k": "a"}]', 's')"""
    conn.execute(send)
    conn.execute("ALTER EXTENSION citext UPDATE")
    db.execute(send)
    assert conn.value("SELECT count(*) FROM events") == 1
