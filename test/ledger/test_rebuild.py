"""The ledger's index is rebuilt from the key log whenever it could lack a key."""

import psycopg
import pytest

from ledgers import INDEX, LOG, PAGES, claim, claim_range, create, create_number_type
from ledgers import QUICK_RECOVERY, RUNS, is_new, log_key, problems, seal_often, state
from pgcluster import in_thread, wait_until_blocked

NEEDS_REBUILD = "rebuilds on first use"
LOG_CONSTRAINT = (
    "stream_s_log_idx EXCLUDE USING advisory_ingest_log"
    " (claimed_at WITH OPERATOR(advisory_ingest.&&&))"
)


@pytest.fixture
def filled(conn):
    """Keys 1 to 5000, behind dead rows, so that a rewrite moves every row."""
    create(conn)
    seal_often(conn, "16kB")
    with conn.transaction(force_rollback=True):
        claim_range(conn, 1, 3000)
    assert claim_range(conn, 1, 5000) == 5000
    return conn


def test_prepared_claims_survive_a_crash(new_cluster):
    cluster = new_cluster(QUICK_RECOVERY)
    db = cluster.create_database()
    conn = db.connect()
    create(conn)
    claim_range(conn, 1, 30_000)
    cluster.restart()
    conn = db.connect()
    assert state(conn) == "ready"

    for key in (-1, -2):
        conn.execute(f"BEGIN; SAVEPOINT s; SELECT claim_once({key}, 's')")
        conn.execute(f"PREPARE TRANSACTION '{key}'")
    conn.execute("BEGIN; SELECT claim_once(-3, 's')")
    db.execute("CHECKPOINT")
    claim_range(db.connect(), 30_001, 31_000)
    cluster.crash()
    cluster.start()

    conn = db.connect()
    assert state(conn) == "ready"
    for key, outcome, is_new in ((-1, "COMMIT", False), (-2, "ROLLBACK", True)):
        waiter = db.connect()
        answer = in_thread(claim, waiter, key)
        wait_until_blocked(conn, waiter)
        conn.execute(f"{outcome} PREPARED '{key}'")
        assert answer.result() == [is_new]
    assert claim(conn, -3) == [True]
    assert claim_range(conn, 1, 31_001) == 1
    assert (state(conn), problems(conn)) == ("ready", [])


@pytest.mark.parametrize("seal_after", ["24MB", "16kB"])
def test_a_rebuild_keeps_its_progress_when_cancelled(db, conn, seal_after):
    # Hashing sleeps now and then, so that a whole rebuild outlasts the timeout on any machine.
    create_number_type(
        conn,
        "SELECT pg_sleep(0.01) WHERE $1::int % 500 = 0 AND current_setting('statement_timeout') <> '0';"
        " SELECT $1::int",
    )
    create(conn, "key_type => 'number'")
    claim_range(conn, 1, 20_000, "i::text")
    conn.execute(f"REINDEX INDEX {INDEX}")

    impatient = db.connect(
        options=f"-c statement_timeout=200 -c advisory_ingest.seal_after={seal_after}"
    )
    states = []
    for _ in range(200):
        try:
            assert claim(impatient, 1, 19_999) == [False, False]
            break
        except psycopg.errors.QueryCanceled:
            states.append(state(conn))
    assert "rebuilding" in states
    assert state(conn) == "ready"
    assert claim_range(conn, 1, 20_001, "i::text") == 1


@pytest.mark.parametrize(
    "statement",
    [
        f"VACUUM FULL {LOG}",
        f"VACUUM FULL {PAGES}",
        f"TRUNCATE {PAGES}",
        f"REINDEX TABLE {LOG}",
        f"REINDEX TABLE {PAGES}",
        f"ALTER TABLE {LOG} ALTER key_1 TYPE numeric[]",
        f"ALTER TABLE {LOG} SET UNLOGGED; ALTER TABLE {LOG} SET LOGGED",
    ],
)
def test_a_rewrite_provokes_a_rebuild(db, filled, statement):
    db.execute(statement)
    assert state(filled) == NEEDS_REBUILD
    assert claim_range(filled, 1, 5001) == 1
    assert problems(filled) == []


def test_truncating_the_log_forgets_everything(db, filled):
    db.execute(f"TRUNCATE {LOG}")
    assert claim_range(filled, 1, 5000) == 5000
    assert claim_range(filled, 1, 5000) == 0


@pytest.mark.parametrize("claims_meanwhile", [False, True])
@pytest.mark.parametrize(
    "statement",
    [
        f"TRUNCATE {LOG}",
        f"TRUNCATE {PAGES}",
        f"TRUNCATE {LOG}, {PAGES}",
        f"REINDEX INDEX {RUNS}",
        f"ALTER TABLE {LOG} ALTER key_1 TYPE numeric[]",
    ],
)
def test_a_rewrite_that_is_rolled_back_loses_nothing(db, filled, statement, claims_meanwhile):
    other = db.connect()
    assert claim(other, 1) == [False]
    with filled.transaction():
        assert claim(filled, 5001) == [True]
        with filled.transaction(force_rollback=True):
            filled.execute(statement)
            if claims_meanwhile:
                assert claim(filled, 5002) == [True]
    assert claim_range(other, 1, 5002) == 1
    assert claim_range(filled, 1, 5002) == 0


def test_truncating_in_the_creating_transaction(conn):
    """The server then empties the files in place, so their numbers tell nothing."""
    with conn.transaction():
        create(conn)
        claim_range(conn, 1, 2000)
        conn.execute(f"TRUNCATE {LOG}")
        assert claim_range(conn, 1001, 3000) == 2000
        conn.execute(f"TRUNCATE {PAGES}")
        assert claim_range(conn, 1, 3000) == 1000


def test_rows_that_arrive_while_the_log_has_no_index(filled):
    filled.execute(f"ALTER TABLE {LOG} DROP CONSTRAINT stream_s_log_idx")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        claim(filled, 1)
    filled.execute(f"INSERT INTO {LOG} VALUES (now(), false, NULL, '{{-1}}')")
    filled.execute(f"ALTER TABLE {LOG} ADD CONSTRAINT {LOG_CONSTRAINT}")
    assert claim(filled, -1, 1, -2) == [False, False, True]


def test_a_copy_of_the_database_has_its_own_keys(db, filled):
    db.cluster.close_connections()
    db.cluster.database().execute(f"CREATE DATABASE copy TEMPLATE {db.name}")
    for database in (db, db.cluster.database("copy")):
        assert claim_range(database.connect(), 1, 5001) == 1


@pytest.mark.parametrize("restarts_first, seal_after", [(True, "24MB"), (False, "8kB")])
def test_pg_resetwal_after_a_crash_leaves_no_stale_index(new_cluster, restarts_first, seal_after):
    cluster = new_cluster({"advisory_ingest.seal_after": seal_after})
    db = cluster.create_database()
    create(db)
    assert claim_range(db, 1, 1000) == 1000
    if restarts_first:
        cluster.restart()
        assert state(db) == "ready"
    assert claim_range(db, 1001, 2000) == 1000
    # Writes the log's pages, and not those of the unlogged index.
    db.execute("CHECKPOINT")
    cluster.crash()
    (cluster.data / "postmaster.pid").unlink()
    cluster.run_as_server("pg_resetwal", "--force", "-D", cluster.data)
    cluster.start()

    assert state(db) == ("ready" if restarts_first else NEEDS_REBUILD)  # by the log's size
    assert claim_range(db, 1, 2001) == 1
    assert db.value("SELECT claim_once('in a stream that was never used')")
    cluster.restart()
    assert state(db) == "ready"


def test_resetting_the_statistics_leaves_the_index_ready(conn):
    create(conn)
    claim_range(conn, 1, 10)
    conn.execute("SELECT pg_stat_reset_shared('archiver')")
    assert state(conn) == "ready"


def test_a_removal_that_is_undone_keeps_its_keys_through_a_rebuild(conn):
    create(conn, "NULL")
    is_new(conn, "k")
    conn.execute("REINDEX INDEX advisory_ingest.stream_s_pages_idx")
    with conn.transaction(force_rollback=True):
        conn.execute(f"DELETE FROM {LOG}")
        assert is_new(conn, "k")
    assert not is_new(conn, "k")


def test_keys_that_are_loaded_while_the_hashing_differs_are_known_afterwards(conn):
    create(conn, "NULL")
    is_new(conn, "first")
    conn.execute(f'ALTER TABLE {LOG} ALTER key_1 TYPE text[] COLLATE "C"')
    log_key(conn, "loaded", "0")
    conn.execute(f'ALTER TABLE {LOG} ALTER key_1 TYPE text[] COLLATE "default"')
    assert not is_new(conn, "loaded")


def test_an_update_of_an_extension_leaves_the_keys_known(db, conn):
    """citext 1.6 brings a hash function that takes a seed."""
    conn.execute("CREATE EXTENSION citext VERSION '1.5'; CREATE TABLE events (k citext)")
    conn.execute("SELECT advisory_ingest.create_stream('s', 'events', '{k}')")
    send = """SELECT ingest_rows('[{"k": "a"}]', 's')"""
    conn.execute(send)
    conn.execute("ALTER EXTENSION citext UPDATE")
    db.execute(send)
    assert conn.value("SELECT count(*) FROM events") == 1


def test_a_move_of_the_runs_that_is_rolled_back_loses_nothing(new_cluster):
    """The keys of the tail are sealed into the file that the rollback removes."""
    conn = new_cluster({"allow_in_place_tablespaces": "on"}).create_database().connect()
    conn.execute("CREATE TABLESPACE elsewhere LOCATION ''")
    create(conn)
    claim_range(conn, 1, 1000)
    with conn.transaction(force_rollback=True):
        conn.execute(f"ALTER INDEX {RUNS} SET TABLESPACE elsewhere")
        seal_often(conn)
        claim_range(conn, 1001, 5000)
    assert claim_range(conn, 1, 1001) == 1
