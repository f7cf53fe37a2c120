"""The ledger's index under upkeep, bad hashes and meddling."""

import itertools

import psutil
import psycopg
import pytest
from psycopg import errors

from ledgers import INDEX, LOG, PAGES, claim, claim_range, create, create_number_type
from ledgers import is_new, problems, repeating, seal_often, state
from pgcluster import in_thread

# Enough for the first group to split several times.
KEYS = 80_000


def write_beside(db, *upkeep):
    """Three writers send the same keys, and roll a batch back now and then. One of them seals."""

    def write(conn, size):
        seal_often(conn, "256kB" if size == 500 else "24MB")
        won = 0
        for number, first in enumerate(range(0, KEYS, size)):
            if number % 4 == 0:
                with conn.transaction(force_rollback=True):
                    claim_range(conn, first, first + size - 1)
            won += claim_range(conn, first, first + size - 1)
        return won

    with repeating(*upkeep):
        writers = [in_thread(write, db.connect(), size) for size in (500, 2000, 8000)]
        assert sum(writer.result() for writer in writers) == KEYS


@pytest.mark.parametrize(
    "statement",
    [
        f"VACUUM (INDEX_CLEANUP ON) {LOG}, {PAGES}",
        f"VACUUM FULL {LOG}",
        "REINDEX SCHEMA advisory_ingest",
        "REINDEX DATABASE test",
        "REINDEX DATABASE CONCURRENTLY test",
    ],
)
def test_upkeep_beside_writers(db, conn, statement):
    create(conn)
    upkeep = db.connect()
    write_beside(db, lambda: upkeep.execute(statement).execute("SELECT pg_sleep(0.01)"))
    assert claim_range(conn, 0, KEYS) == 1
    assert problems(conn) == []


def test_forgetting_one_key_of_a_batch_beside_writers(db, conn):
    create(conn)
    claim_range(conn, -10_000, -1)
    keys, checker = itertools.cycle(range(-100, 0)), db.connect()

    def forget_and_claim_again():
        key = next(keys)
        assert conn.value("SELECT advisory_ingest.forget(ARRAY[%s::int], 's')", [key]) == 1
        assert claim_range(conn, -200, -1) == 1

    def check():
        assert claim_range(checker, -10_000, -101) == 0
        assert problems(checker) == []

    write_beside(db, forget_and_claim_again, check)


def test_stale_entries_after_vacuum(conn):
    create(conn, "key_type => 'text'")
    claim_range(conn, 1, 100)
    # A rewrite is no way to this state, as it starts a new index. So the index is made deaf to one
    # vacuum, which is passed over while the two tables have different owners.
    conn.execute("CREATE ROLE other")

    def leave_stale_entries(first, last):
        with conn.transaction(force_rollback=True):
            claim_range(conn, first, last)
        conn.execute(f"ALTER TABLE {PAGES} OWNER TO other")
        conn.execute(f"VACUUM (INDEX_CLEANUP ON) {LOG}")
        conn.execute(f"ALTER TABLE {PAGES} OWNER TO CURRENT_USER")
        assert state(conn) == "ready"

    leave_stale_entries(1001, 30_000)
    assert conn.value(f"SELECT pg_relation_size('{LOG}')") == 8192
    with conn.transaction(force_rollback=True):
        assert claim_range(conn, 29_001, 30_000) == 1000, "past the log's end"

    conn.execute(f"VACUUM (INDEX_CLEANUP ON) {LOG}")
    conn.execute("SELECT count(claim_once(-i, 's')) FROM generate_series(1, 3000) i")
    assert claim_range(conn, 1, 30_000) == 29_900, "in slots that now hold other and shorter rows"
    assert claim_range(conn, -3000, 30_000) == 1
    assert problems(conn) == []


def test_vacuum_frees_the_entries_of_dead_rows(conn):
    create(conn)
    sizes = []
    for first in range(0, 8 * 30_000, 30_000):
        with conn.transaction(force_rollback=True):
            assert claim_range(conn, first, first + 29_999) == 30_000
        conn.execute(f"VACUUM (INDEX_CLEANUP ON) {LOG}")
        sizes.append(conn.value(f"SELECT pg_relation_size('{INDEX}')"))
    assert sizes[-1] < 2 * sizes[0]


def test_bigints_with_equal_halves(conn):
    """The server's own hash is the same for all of them, which would take quadratic time."""
    create(conn)
    conn.execute("SET statement_timeout = '60 s'")
    assert claim_range(conn, 1, 300_000, "i << 32 | i") == 300_000
    assert claim_range(conn, 0, 300_000, "i << 32 | i") == 1


def test_more_equal_hashes_than_a_group_holds(conn):
    create_number_type(conn, "SELECT 0")
    conn.execute("CREATE TABLE t (k number)")
    conn.execute("INSERT INTO t SELECT i::text::number FROM generate_series(1, 11500) i")
    create(conn, "'t', '{k}'")
    backend = psutil.Process(conn.pid)
    before = backend.memory_info().data
    with conn.transaction(force_rollback=True):
        claim_range(conn, 20_001, 20_040, "i::text")
    peak = before

    def watch():
        nonlocal peak
        peak = max(peak, backend.memory_info().data)

    with repeating(watch):
        assert claim_range(conn, 11_401, 12_000, "i::text") == 500
    assert peak - before < 50e6, "memory must not grow with keys times entries"

    for upkeep in ("SELECT", f"VACUUM (INDEX_CLEANUP ON) {LOG}", f"REINDEX INDEX {INDEX}"):
        conn.execute(upkeep)
        assert claim_range(conn, 1, 60, "(i * 200)::text") == 0
    assert problems(conn) == []
    assert claim(conn, 20_001, 12_001, 12_001) == [True, True, False]


def test_a_key_that_comes_and_goes(conn):
    create(conn)
    conn.execute(
        """DO $$BEGIN FOR i IN 1..300 LOOP
            ASSERT claim_once(1, 's') AND NOT claim_once(1, 's');
            ROLLBACK;
            ASSERT claim_once(1, 's') AND advisory_ingest.forget(ARRAY[1], 's') = 1;
        COMMIT; END LOOP; END$$"""
    )
    assert claim(conn, 1, 1) == [True, False]


def test_direct_inserts_into_the_log_are_claims(conn):
    create(conn)
    claim(conn, 0)
    conn.execute("SET session_replication_role = replica")
    conn.execute(f"INSERT INTO {LOG} VALUES (now(), false, NULL, '{{1,2,3}}')")
    with conn.cursor().copy(f"COPY {LOG} FROM STDIN") as copy:
        copy.write("now\tf\t\\N\t{4}\nnow\tf\t{7,8}\t[5:6]={5,6}\n")
    conn.execute(f"INSERT INTO {LOG} VALUES (clock_timestamp(), true, NULL, '{{2}}')")
    assert state(conn) == "ready"
    assert claim(conn, 1, 2, 3, 4, 5, 6, 7) == [False, True, False, False, False, False, True]

    too_many = "ARRAY(SELECT generate_series(1, 257))"
    for marks, keys in [
        ("NULL", "'{}'"),
        ("NULL", "'{8,NULL}'"),
        ("NULL", "'{{8},{9}}'"),
        ("'{1}'", "'{8,9}'"),
        ("NULL", too_many),
    ]:
        with pytest.raises(errors.DataCorrupted):
            conn.execute(f"INSERT INTO {LOG} VALUES (now(), false, {marks}, {keys})")
    with pytest.raises(errors.FeatureNotSupported):
        conn.execute(f"UPDATE {LOG} SET key_1 = '{{8}}'")
    conn.execute(f"REINDEX INDEX {INDEX}")
    assert claim(conn, 1, 2, 8) == [False, False, True]


def test_meddling_is_refused_or_stops_claims(conn):
    create(conn)
    claim(conn, 1)
    for statement in [
        f"DROP INDEX {INDEX}",
        f"REINDEX INDEX CONCURRENTLY {INDEX}",
        "REINDEX INDEX CONCURRENTLY advisory_ingest.stream_s_log_idx",
        f"ALTER TABLE {PAGES} SET LOGGED",
        f"INSERT INTO {PAGES} VALUES (now())",
    ]:
        with pytest.raises(psycopg.DatabaseError):
            conn.execute(statement)
        assert claim(conn, 1) == [False], statement

    conn.execute("CREATE ROLE other")
    for statement in [
        f"ALTER TABLE {LOG} SET UNLOGGED",
        f"ALTER TABLE {LOG} ADD extra int",
        f"ALTER TABLE {LOG} DROP marks",
        f"ALTER TABLE {LOG} OWNER TO other",
        f"CREATE INDEX ON {LOG} (claimed_at)",
        f"CREATE INDEX ON {PAGES} USING advisory_ingest_pages (unused)",
        f"DROP TABLE {LOG}",
    ]:
        with pytest.raises(errors.ObjectNotInPrerequisiteState), conn.transaction():
            conn.execute(statement)
            claim(conn, 2)
    assert claim(conn, 1, 2) == [False, True]


def test_a_refused_concurrent_build_stops_nothing(conn):
    """pg_repack --only-indexes tries one, and leaves the invalid index behind."""
    create(conn)
    claim(conn, 1)
    with pytest.raises(errors.FeatureNotSupported):
        conn.execute(f"CREATE INDEX CONCURRENTLY ON {LOG} USING advisory_ingest_log (claimed_at)")
    conn.execute(f"VACUUM {LOG}")
    assert (state(conn), claim(conn, 1, 2)) == ("ready", [False, True])
    conn.execute(f"CREATE INDEX ON {LOG} (claimed_at)")
    assert state(conn) == "unusable"


def test_a_foreign_index_of_our_access_methods(db, conn):
    """Anybody may name them, but reaches nobody else's pages that way."""
    create(conn)
    claim(conn, 1)
    conn.execute("CREATE ROLE other LOGIN; GRANT CREATE ON SCHEMA public, advisory_ingest TO other")
    other = db.connect(user="other")
    other.execute("CREATE TABLE plain (at timestamptz); INSERT INTO plain VALUES (now())")
    with pytest.raises(errors.ObjectNotInPrerequisiteState):
        other.execute("CREATE INDEX ON plain USING advisory_ingest_pages (at)")
    other.execute("CREATE INDEX ON plain USING advisory_ingest_log (at)")
    other.execute("INSERT INTO plain VALUES (now())")
    other.execute("SET enable_seqscan = off")
    assert other.value("SELECT count(*) FROM plain WHERE at <= now()") == 2
    other.execute("DELETE FROM plain")
    other.execute("VACUUM (INDEX_CLEANUP ON, ANALYZE) plain")

    # A table that takes the log's name, while the real one has another.
    conn.execute(f"ALTER TABLE {LOG} RENAME TO away")
    other.execute(
        f"CREATE TABLE {LOG} (claimed_at timestamptz, forgotten bool, marks int8[], key_1 int8[])"
    )
    other.execute(f"CREATE INDEX ON {LOG} USING advisory_ingest_log (claimed_at)")
    assert state(conn) == "ready"
    assert claim(conn, 1, 2) == [False, True]


@pytest.mark.parametrize("change", ["DROP TYPE color CASCADE", f"ALTER TABLE {LOG} ADD more json[]"])
def test_a_log_in_disorder_stops_neither_vacuum_nor_the_view(conn, change):
    conn.execute("CREATE TYPE color AS ENUM ('red')")
    create(conn, "key_type => 'color'")
    with conn.transaction(force_rollback=True):
        is_new(conn, "red")
    conn.execute(change)
    conn.execute(f"VACUUM (INDEX_CLEANUP ON) {LOG}")
    assert conn.value("SELECT state FROM advisory_ingest.streams WHERE name = 's'") == "unusable"
    with pytest.raises(errors.ObjectNotInPrerequisiteState):
        is_new(conn, "red")
