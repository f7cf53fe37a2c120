"""After a crash or a promotion the runs are there, and only the tail of the log is read again."""

import pytest

from ledgers import LOG, QUICK_RECOVERY, claim, claim_range, create, layout, problems, seal_until
from pgcluster import in_thread, wait_until_blocked

SHORT_TAIL = {**QUICK_RECOVERY, "advisory_ingest.seal_after": "64kB", "autovacuum": "off"}
KEYS = 400_000


def fill(conn):
    create(conn)
    for first in range(1, KEYS, 10_000):
        claim_range(conn, first, first + 9999)


def assert_recovers_from_the_tail(db):
    conn = db.connect()
    with conn.transaction():
        assert claim(conn, 0) == [True]
        read = conn.value(f"SELECT pg_stat_get_xact_blocks_fetched('{LOG}'::regclass)")
    assert read < 30 < conn.value(f"SELECT pg_relation_size('{LOG}') / 8192") / 10
    assert claim_range(conn, 0, KEYS + 1) == 1
    assert problems(conn) == []


def test_a_crash(new_cluster):
    cluster = new_cluster(SHORT_TAIL)
    db = cluster.create_database()
    fill(db.connect())
    cluster.crash()
    cluster.start()
    assert_recovers_from_the_tail(db)


def test_a_promotion(new_cluster):
    """The standby also compares each page that it replays with the primary's."""
    primary = new_cluster({**SHORT_TAIL, "wal_consistency_checking": "all"})
    standby = new_cluster(standby_of=primary)
    conn = primary.create_database().connect()
    fill(conn)
    with conn.transaction(force_rollback=True):
        claim_range(conn, -50_000, -1)
    conn.execute(f"VACUUM {LOG}")
    assert min(layout(conn).merges, layout(conn).drops) > 0
    conn.execute("CHECKPOINT")
    standby.catch_up_with(primary)
    primary.crash()
    standby.promote()
    assert_recovers_from_the_tail(standby.database("test"))


def test_a_crash_after_a_load_that_skipped_the_wal(new_cluster):
    cluster = new_cluster({**SHORT_TAIL, "wal_level": "minimal", "max_wal_senders": 0})
    db = cluster.create_database()
    with db.connect(autocommit=False) as conn:
        fill(conn)
    cluster.crash()
    cluster.start()
    assert_recovers_from_the_tail(db)


def test_sealed_claims_of_open_and_prepared_transactions(new_cluster):
    cluster = new_cluster(SHORT_TAIL)
    db = cluster.create_database()
    conn = db.connect()
    create(conn)
    for key in (-1, -2):
        conn.execute(f"BEGIN; SELECT claim_once({key}, 's'); PREPARE TRANSACTION '{key}'")
    unfinished = db.connect(autocommit=False)
    claim(unfinished, -3)
    seal_until(conn, lambda now: now.merges > 0)
    conn.execute(f"VACUUM {LOG}")
    cluster.crash()
    cluster.start()

    conn = db.connect()
    for key, outcome, is_new in ((-1, "COMMIT", False), (-2, "ROLLBACK", True)):
        waiter = db.connect()
        answer = in_thread(claim, waiter, key)
        wait_until_blocked(conn, waiter)
        conn.execute(f"{outcome} PREPARED '{key}'")
        assert answer.result() == [is_new]
    assert claim(conn, -3) == [True]


@pytest.mark.parametrize("phase", ["none", "copy"])
def test_a_crash_after_writing_into_scattered_pages(new_cluster, phase):
    """The directory notes their neighbours with them. So the tail comes back with more entries than
    a seal has room for."""
    cluster = new_cluster({**SHORT_TAIL, "advisory_ingest.seal_after": "3MB"})
    db = cluster.create_database()
    conn = db.connect()
    create(conn)
    claim_range(conn, -400_000, -1)
    conn.execute(f"DELETE FROM {LOG} WHERE (ctid::text::point)[0]::int % 2 = 0")
    conn.execute(f"VACUUM {LOG}")
    conn.execute(f"REINDEX TABLE {LOG}")
    claim_range(conn, 1, 130_000)
    seal_until(conn, lambda now: now.seal_phase == phase)
    cluster.crash()
    cluster.start()

    conn = db.connect()
    assert problems(conn) == []
    seal_until(conn, lambda now: now.seals > 0 and now.seal_phase == "none")
    assert problems(conn) == []
    assert claim_range(conn, 1, 130_001) == 1


def test_holes_all_over_the_log_do_not_lengthen_a_recovery(conn):
    """Batches that were rolled back leave such holes, more than the directory can note."""
    create(conn, "key_type => 'text'")
    key = "lpad(i::text, 1900)"  # four to a page
    claim_range(conn, -56_000, -1, key)
    conn.execute(f"DELETE FROM {LOG} WHERE (ctid::text::point)[0]::int % 32 = 0")
    conn.execute(f"VACUUM {LOG}")
    conn.execute(f"REINDEX TABLE {LOG}")
    longest = 0
    for first in range(1, 1700, 10):
        claim_range(conn, first, first + 9, key)
        longest = max(longest, layout(conn).unsealed_blocks)
    seal_after = conn.value("SELECT setting::int FROM pg_settings WHERE name ~ 'seal_after'")
    assert longest < 1.5 * seal_after
    assert claim_range(conn, 1, 1701, key) == 1


def test_toasted_keys_count_towards_a_seal(conn):
    """Their rows fill few blocks of the log, but a recovery reads the keys too."""
    create(conn, "key_type => 'text'")
    conn.execute("SET advisory_ingest.seal_after = '1MB'")
    key = "(SELECT string_agg(md5(i || '-' || j), '') FROM generate_series(1, 130) j)"
    assert claim_range(conn, 1, 2000, key) == 2000
    assert layout(conn).sealed_entries > 500
    assert claim_range(conn, 1, 2001, key) == 1


def test_so_do_those_that_are_inserted_into_the_log(conn):
    """As logical replication and a restore do."""
    create(conn, "key_type => 'text'")
    conn.execute("SET advisory_ingest.seal_after = '1MB'")
    key = "(SELECT string_agg(md5(i || '-' || j), '') FROM generate_series(1, 130) j)"
    conn.execute(
        f"INSERT INTO {LOG} SELECT now(), false, NULL, ARRAY[{key}] FROM generate_series(1, 2000) i"
    )
    assert layout(conn).sealed_entries > 500
    assert claim_range(conn, 1, 2001, key) == 1
