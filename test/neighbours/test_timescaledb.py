"""Hypertables, with compression and retention. Skipped unless the server has TimescaleDB."""

import itertools
import json

import pytest
from psycopg import errors

from doc_examples import run_sql, section_of
from pgcluster import CHECKOUT, Build, Cluster, in_thread, wait_until_blocked
from racers import Racers, despite_deadlocks

pytestmark = pytest.mark.skipif(
    not Build().has_extension("timescaledb"), reason="the server has no TimescaleDB"
)

SETTINGS = {
    "shared_preload_libraries": "timescaledb",
    "timescaledb.telemetry_level": "off",
    "timescaledb.max_background_workers": 0,
    "fsync": "off",
}


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster(SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def db(db):
    db.execute("CREATE EXTENSION timescaledb")
    db.execute(
        """CREATE TABLE t (id bigint, at timestamptz NOT NULL, n int DEFAULT 1 CHECK (n > 0));
           SELECT create_hypertable('t', 'at', chunk_time_interval => interval '1 day');
           ALTER TABLE t SET (timescaledb.compress, timescaledb.compress_orderby = 'at');
           INSERT INTO t SELECT g, '2020-01-01Z'::timestamptz + g * interval '1 hour'
           FROM generate_series(1, 100) g"""
    )
    return db


def compress(conn):
    assert conn.column("SELECT compress_chunk(c) FROM show_chunks('t') c")


def create_stream(conn, options=""):
    conn.execute(f"SELECT advisory_ingest.create_stream('s', 't', '{{id}}' {options})")


def event(key, day=2, **fields):
    return {"id": key, "at": f"2020-01-{day:02}T00:00Z", **fields}


def send(conn, *events):
    return conn.value("SELECT ingest_rows(%s, 's')", [json.dumps(events)])


def ids(conn):
    return conn.column("SELECT id FROM t ORDER BY id")


def test_a_stream_learns_the_keys_of_compressed_chunks(conn):
    compress(conn)
    conn.execute("INSERT INTO t VALUES (101, '2020-01-02Z'), (102, '2020-01-20Z')")
    create_stream(conn)
    assert send(conn, *(event(key, 9) for key in range(1, 104))) == [False] * 102 + [True]


def test_keys_are_learned_beside_writers_that_need_new_chunks(db, conn):
    conn.execute("CREATE UNIQUE INDEX ON t (id, at)")
    compress(conn)
    create_stream(conn, ", learn => false")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="learn"):
        send(conn, event(1, 9))
    learner, writer = db.connect(), db.connect(autocommit=False)
    writer.execute("INSERT INTO t VALUES (101, '2020-01-02Z')")
    learning = in_thread(learner.execute, "CALL advisory_ingest.learn_keys('s')")
    wait_until_blocked(conn, learner)
    conn.execute("SET lock_timeout = '10s'; INSERT INTO t VALUES (102, '2020-01-20Z')")
    writer.execute("INSERT INTO t VALUES (103, '2020-01-21Z')")
    writer.commit()
    learning.result()
    assert send(conn, *(event(key, 9) for key in range(1, 105))) == [False] * 103 + [True]


def test_payloads_of_compressed_chunks_are_compared(conn):
    conn.execute("ALTER TABLE t ADD body jsonb; UPDATE t SET body = to_jsonb(id)")
    compress(conn)
    create_stream(conn, ", 'body', on_mismatch => 'error'")
    assert send(conn, event(1, body=1)) == [False]
    with pytest.raises(errors.Error, match="another payload"):
        send(conn, event(2, body=1))


def test_a_key_is_unique_without_the_time(conn):
    create_stream(conn)
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")
    compress(conn)
    assert send(conn, event(1, 20), event(101, 2), event(101, 21)) == [False, True, False]
    assert [send(conn, event(102, day)) for day in (22, 2)] == [[True], [False]]
    with conn.cursor().copy("COPY t_in (id, at) FROM STDIN") as copy:
        for key in range(1, 201):
            copy.write_row(tuple(event(key, key % 28 + 1).values()))
    assert ids(conn) == list(range(1, 201))
    assert conn.value("SELECT count(*) FROM ONLY t") == 0


def test_keys_outlast_the_retention_of_their_rows(conn):
    create_stream(conn)
    compress(conn)
    conn.execute("SELECT drop_chunks('t', older_than => '2020-01-03Z'::timestamptz)")
    assert send(conn, event(1, 1), event(101, 1)) == [False, True]
    assert ids(conn) == list(range(48, 102))


def test_writers_go_on_beside_compression_and_retention(db, conn):
    def write(own, keys, generator):
        days = sorted(generator.randrange(10, 14) for _ in keys)
        return list(itertools.compress(keys, send(own, *map(event, keys, days))))

    create_stream(conn)
    racers = Racers(db, write)
    with racers.running():
        for day in (3, 5, 7):
            statements = [
                *conn.column("SELECT format('SELECT compress_chunk(%L)', show_chunks('t'))"),
                f"SELECT drop_chunks('t', older_than => '2020-01-0{day}Z'::timestamptz)",
            ]
            for statement in statements:
                racers.wait_for_more()
                despite_deadlocks(conn.execute, statement)
    assert ids(conn) == sorted(racers.stored) == sorted(set(racers.stored) - set(range(1, 101)))


def test_the_hypertables_own_index_and_checks_apply(conn):
    conn.execute("CREATE UNIQUE INDEX ON t (id, at)")
    create_stream(conn, ", on_error => 'reject'")
    conn.execute("INSERT INTO t VALUES (102, '2020-01-02Z')")
    compress(conn)
    events = [event(101, 20), event(102), event(103, 21, n=0), {"id": 104}, event(105, 21)]
    assert send(conn, *events) == [True, False, None, None, True]
    assert ids(conn) == [*range(1, 103), 105]


def test_a_continuous_aggregate_sees_late_events(conn):
    create_stream(conn)
    conn.execute(
        "CREATE MATERIALIZED VIEW daily WITH (timescaledb.continuous) AS"
        " SELECT time_bucket('1 day', at), count(*) FROM t GROUP BY 1"
    )
    assert send(conn, event(1), event(101), event(102)) == [False, True, True]
    conn.execute("CALL refresh_continuous_aggregate('daily', NULL, NULL)")
    assert conn.value("SELECT sum(count) FROM daily") == 102


def test_a_stream_goes_on_when_its_target_becomes_a_hypertable_and_changes(conn):
    conn.execute(
        """CREATE TABLE u (id bigint, at timestamptz NOT NULL);
           SELECT advisory_ingest.create_stream('s', 'u', '{id}');
           SELECT advisory_ingest.create_inlet('u_in', 's')"""
    )
    assert send(conn, event(1), event(2)) == [True, True]
    conn.execute("SELECT create_hypertable('u', 'at', migrate_data => true)")
    assert send(conn, event(2), event(3), event(4)) == [False, True, True]
    conn.execute("ALTER TABLE u RENAME id TO key; ALTER TABLE u ADD note text")
    conn.execute("INSERT INTO u_in VALUES (4, now(), ''), (5, now(), '')")
    assert conn.rows("SELECT count(*), (SELECT count(*) FROM ONLY u) FROM u") == [(5, 0)]


def test_a_dump_keeps_the_stream(db, conn):
    create_stream(conn)
    compress(conn)
    copy = db.cluster.create_database("copy", extension=False)
    copy.execute("CREATE EXTENSION timescaledb; SELECT timescaledb_pre_restore()")
    copy.run("psql", "-X", "--set=ON_ERROR_STOP=on", input=db.run("pg_dump"))
    copy.execute("SELECT timescaledb_post_restore()")
    assert send(copy, event(100), event(101)) == [False, True]
    assert ids(copy.connect()) == list(range(1, 102))


def test_nothing_is_stored_or_learned_during_a_restore(conn):
    """Rows would go into the hypertable's own heap, which no query reads afterwards."""
    create_stream(conn)
    compress(conn)
    assert send(conn, event(101), event(102)) == [True, True]
    conn.execute("SET timescaledb.restoring = on")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="TimescaleDB"):
        send(conn, event(103), event(104))
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="TimescaleDB"):
        conn.execute("SELECT advisory_ingest.create_stream('other', 't', '{id}')")
    conn.execute("RESET timescaledb.restoring")
    assert send(conn, event(103), event(104)) == [True, True]
    assert ids(conn) == list(range(1, 105))


def test_rows_that_are_compressed_at_once_are_stored(conn):
    conn.execute("ALTER TABLE t ADD body text; SET timescaledb.enable_direct_compress_insert = on")
    create_stream(conn)
    events = [event(key, 20, body=str(key) * 1000) for key in range(1, 301)]
    assert [sum(send(conn, *events)) for _ in range(2)] == [200, 0]
    assert conn.value("SELECT count(*) FROM t WHERE body = repeat(id::text, 1000)") == 200


def test_a_compressed_chunk_is_not_taken_for_an_empty_table(conn):
    conn.execute("CREATE UNIQUE INDEX ON t (id, at)")
    compress(conn)
    chunk = conn.value("SELECT min(c::text) FROM show_chunks('t') c")
    conn.execute("SELECT advisory_ingest.create_stream('s', %s, '{id}')", [chunk])
    assert send(conn, event(1, 1)) == [False]
    with pytest.raises(errors.FeatureNotSupported, match="hypertable"):
        conn.execute(f"SELECT * FROM get_or_create(NULL::{chunk}, %s)", [json.dumps(event(1, 1))])


def test_a_plain_child_that_has_left_its_first_parent_is_a_target(conn):
    conn.execute(
        """CREATE TABLE a (id bigint); CREATE TABLE b (at timestamptz);
           CREATE TABLE child () INHERITS (a, b); ALTER TABLE child NO INHERIT a;
           SELECT advisory_ingest.create_stream('s', 'child', '{id}')"""
    )
    assert send(conn, event(1), event(1)) == [True, False]


def test_an_unlogged_chunk_is_refused(conn):
    create_stream(conn)
    assert send(conn, event(101, 20)) == [True]
    chunk = conn.value("SELECT tableoid::regclass::text FROM t WHERE id = 101")
    conn.execute(f"ALTER TABLE {chunk} SET UNLOGGED")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="unlogged"):
        send(conn, event(102, 20))


def test_duplicates_are_found_in_compressed_chunks(conn):
    conn.execute(
        "CREATE INDEX t_id ON t (id); INSERT INTO t VALUES (1, '2020-01-04Z'), (2, '2020-01-01Z')"
    )
    compress(conn)
    conn.execute("INSERT INTO t VALUES (1, '2020-01-02Z')")
    found = conn.rows("SELECT * FROM advisory_ingest.find_duplicates('t_id')")
    assert found == [("1", 3), ("2", 2)]


def test_all_that_reads_an_index_is_refused(conn):
    conn.execute("CREATE INDEX t_id ON t (id); CREATE UNIQUE INDEX ON t (id, at)")
    for statement in [
        """SELECT * FROM get_or_create(NULL::t, '{"id": 1, "at": "2020-01-01 01:00Z"}')""",
        """SELECT * FROM upsert_rows(NULL::t, '{"id": 1, "at": "2020-01-01 01:00Z"}')""",
        "SELECT advisory_ingest.guard_unique('t_id')",
        "CALL advisory_ingest.remove_duplicates('t_id')",
    ]:
        with pytest.raises(errors.FeatureNotSupported, match="hypertable|inheritance children"):
            conn.execute(statement)


def test_a_guarded_table_that_becomes_a_hypertable_takes_no_row(conn):
    conn.execute(
        """CREATE TABLE g (LIKE t); CREATE INDEX g_id ON g (id);
           SELECT advisory_ingest.guard_unique('g_id'), create_hypertable('g', 'at')"""
    )
    with pytest.raises(errors.FeatureNotSupported, match="hypertable"):
        conn.execute("INSERT INTO g VALUES (1, now())")
    conn.execute("SELECT advisory_ingest.drop_guard('g_id'); INSERT INTO g VALUES (1, now())")


def test_the_manual(db, tmp_path):
    run_sql(section_of(CHECKOUT / "docs" / "neighbours.md", "TimescaleDB", tmp_path), db)
