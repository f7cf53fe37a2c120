"""What a ledger stores and reads stays in line with the keys that it remembers."""

import contextlib

import pytest

from ledgers import LOG, RUNS, claim, claim_range, create, layout, problems, seal_often
from requirements import skip_unless
from soak.disk import Disk, can_make_disks


def pages_read(conn, statement, relation=LOG):
    fetched = f"SELECT pg_stat_get_xact_blocks_fetched('{relation}'::regclass)"
    with conn.transaction():
        before = conn.value(fetched)
        conn.execute(statement)
        return conn.value(fetched) - before


@pytest.mark.parametrize("end", ["COMMIT", "NULL"])
@pytest.mark.parametrize("keys", ["ARRAY[1]", "ARRAY[1, 2, 3]"])
def test_keys_that_are_claimed_and_forgotten_over_and_over(conn, keys, end):
    create(conn)
    claim_range(conn, 1, 1000)
    seal_often(conn, "256kB")
    conn.execute("SET synchronous_commit = off")
    conn.execute(
        f"""DO $$BEGIN FOR i IN 1..3000 LOOP
            ASSERT advisory_ingest.forget({keys}, 's') = cardinality({keys});
            ASSERT true = ALL (claim_batch({keys}, 's'));
            {end};
        END LOOP; END$$"""
    )
    assert conn.value(f"SELECT count(*) FROM {LOG} WHERE 1 = ANY (key_1)") < 40
    assert pages_read(conn, "SELECT claim_once(1, 's')") < 40
    assert claim_range(conn, 0, 1000) == 1
    assert problems(conn) == []


def test_a_key_that_the_target_holds_many_times_is_logged_once(conn):
    conn.execute("CREATE TABLE t AS SELECT i % 2 * i AS k FROM generate_series(1, 100000) i")
    create(conn, "'t', '{k}'")
    assert conn.value(f"SELECT count(*) FROM {LOG}, unnest(key_1) k WHERE k = 0") == 1
    assert claim_range(conn, 0, 100_000) == 50_000


def test_a_key_that_the_log_holds_many_times_hides_no_other(conn):
    """0.1.0 has made such logs. In a run, the key pushes its neighbours far from their pages."""
    create(conn)
    seal_often(conn, "512kB")
    conn.execute(
        f"""INSERT INTO {LOG} SELECT now(), false, NULL, array_agg(i % 2 * i)
        FROM generate_series(1, 520000) i GROUP BY i / 200"""
    )
    conn.execute("SET statement_timeout = '60 s'")
    assert problems(conn) == []
    conn.execute(f"REINDEX INDEX {RUNS}")
    assert claim_range(conn, 0, 520_000) == 260_000
    assert problems(conn) == []


def test_the_runs_of_expired_keys_make_room_for_new_ones(conn):
    create(conn)
    seal_often(conn, "32kB")
    sizes, times = [], []
    for hour in range(40):
        times.append(conn.value("SELECT clock_timestamp()"))
        claim_range(conn, hour * 10_000, hour * 10_000 + 9999)
        conn.execute(f"DELETE FROM {LOG} WHERE claimed_at < %s", [times[max(0, hour - 9)]])
        conn.execute(f"VACUUM {LOG}")
        sizes.append(conn.value(f"SELECT pg_relation_size('{RUNS}')"))
    assert layout(conn).merges > 0
    # Seals end at random points, so the largest merge, of a third of all entries, may come late.
    assert sizes[-1] < 1.4 * sizes[19] and sizes[-1] < 24 * 100_000
    assert claim_range(conn, 290_000, 399_999) == 10_000


def test_no_call_has_to_fill_much_of_the_filter(conn):
    """The filter grows, is crowded by merges and shrinks. Each call also has some known keys."""
    create(conn)
    seal_often(conn, "512kB")
    conn.execute("SET synchronous_commit = off")
    key = "hashint8extended(i, 1)"

    def call(first, known):
        numbers = f"""(SELECT generate_series({first}, {first + 199})
                       UNION ALL SELECT generate_series({known}, {known + 9})) AS n (i)"""
        answers = f"claim_batch(ARRAY(SELECT {key} FROM {numbers}), 's')"
        check = f"DO $$BEGIN ASSERT cardinality(array_positions({answers}, true)) = 200; END$$"
        return pages_read(conn, check, RUNS)

    claim_range(conn, 0, 499_999, key)
    middle = conn.value("SELECT clock_timestamp()")
    claim_range(conn, 500_000, 799_999, key)
    assert problems(conn) == []
    reads = [call(first, first - 300_000) for first in range(800_000, 1_100_000, 200)]
    conn.execute(f"DELETE FROM {LOG} WHERE claimed_at < %s", [middle])
    conn.execute(f"VACUUM {LOG}")
    assert layout(conn).sealed_entries < 700_000
    reads += [call(first, first - 300_000) for first in range(1_100_000, 1_250_000, 200)]
    assert max(reads) < 1500
    assert problems(conn) == []


def test_single_calls_after_a_vacuum_write_no_old_pages(conn):
    create(conn)
    for first in range(0, 400_000, 1000):
        claim_range(conn, first, first + 999)
    conn.execute(f"VACUUM {LOG}")
    conn.execute("CHECKPOINT")
    calls = "SELECT count(claim_once(-i, 's')) FROM generate_series(1, 1000) i"
    (explained,) = conn.value(f"EXPLAIN (ANALYZE, WAL, FORMAT JSON) {calls}")
    assert explained["Plan"]["WAL Bytes"] < 200 * 1000


# The few keys are all on a head page, and the many are in runs too.
@pytest.mark.parametrize("keys", [100, 20_000])
def test_vacuum_frees_a_full_disk(new_cluster, keys):
    skip_unless(can_make_disks(), "user namespaces, for a file system to fill")
    cluster = new_cluster({"autovacuum": "off", "advisory_ingest.seal_after": "64kB"}, start=False)
    with contextlib.closing(Disk(cluster)) as disk, contextlib.ExitStack() as stack:
        stack.callback(cluster.stop, "immediate")
        cluster.start()
        conn = cluster.create_database().connect()
        create(conn)
        claim_range(conn, 1, keys)
        # The server's own maps of the table, which a vacuum could not create on a full disk.
        conn.execute(f"VACUUM {LOG}")
        conn.execute(f"DELETE FROM {LOG}")
        conn.execute("SELECT pg_switch_wal(); CHECKPOINT")
        disk.leave_free(0)
        conn.execute(f"VACUUM {LOG}")
        assert conn.value(f"SELECT pg_relation_size('{LOG}')") == 0
        assert layout(conn).runs == 0
        disk.make_room()
        assert claim(conn, 1) == [True]
