"""Guards through dumps, rebuilds, clean-ups and promotion, with writers going."""

import threading
from contextlib import contextmanager

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until, wait_until_blocked

USERS = """
    CREATE TABLE t (id serial PRIMARY KEY, k int, note text);
    INSERT INTO t (k) SELECT n % 100 FROM generate_series(0, 199) n;
    CREATE INDEX t_k ON t (k);
    SELECT advisory_ingest.guard_unique('t_k')
"""
PARTITIONED = """
    CREATE TABLE t (id serial, k int, note text) PARTITION BY HASH (k);
    CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO t (k) SELECT n % 100 FROM generate_series(0, 199) n;
    CREATE INDEX t_k ON t (k);
    SELECT advisory_ingest.guard_unique('t_k')
"""
both_tables = pytest.mark.parametrize("table", [USERS, PARTITIONED], ids=["plain", "partitioned"])
TWINS = "SELECT count(*) - count(DISTINCT k) FROM t"
CLEAN_UP = "CALL advisory_ingest.remove_duplicates('t_k', batch_size => 10)"


@contextmanager
def writers(db):
    """Three connections race for the same new keys. None may fail, or get a wrong id."""
    stop = threading.Event()
    progress = {}

    def write(target):
        connection = db.connect(options="-c synchronous_commit=off")
        ids = {}
        while not stop.is_set():
            key = 50 + len(ids)
            try:
                ids[key] = connection.value(f"SELECT get_or_create_id('{target}', %s)", [key])
            except (errors.UndefinedTable, errors.UndefinedObject) as error:
                # The server turns a name into an OID before the call, and locks nothing for it.
                if target != "t_k" or "with OID" not in str(error):
                    raise
            progress[connection.pid] = len(ids)
        return ids

    def catch_up():
        goal = max(progress.values(), default=0) + 100
        wait_until(
            lambda: any(each.done() for each in running)
            or (len(progress) == 3 and min(progress.values()) > goal)
        )

    running = [in_thread(write, target) for target in ["t", "t", "t_k"]]
    try:
        catch_up()
        yield
        catch_up()
    finally:
        stop.set()
    answers = [each.result() for each in running]
    stored = dict(db.rows("SELECT k, min(id) FROM t GROUP BY k"))
    assert all(ids.items() <= stored.items() for ids in answers)


def promote(conn):
    steps = conn.column("SELECT advisory_ingest.promote('t_k')")
    for step in steps:
        conn.execute(step)
    return steps


@both_tables
def test_the_whole_road_with_writers_going(db, conn, table):
    conn.execute(table)
    with writers(db):
        assert conn.rows(CLEAN_UP) == [(100, 0, "advisory_ingest.t_k_removed")]
        promote(conn)
    assert conn.value(
        "SELECT indisunique AND indisvalid FROM pg_index WHERE indexrelid = 't_k'::regclass"
    )
    assert conn.rows("TABLE advisory_ingest.guards") == []
    assert promote(conn) == []


@both_tables
def test_reindex_concurrently_and_renames_with_writers_going(db, conn, table):
    conn.execute(table)
    with writers(db):
        for _ in range(40):
            conn.execute("REINDEX INDEX CONCURRENTLY t_k")
        conn.execute("ALTER TABLE t RENAME note TO remark")
    assert conn.value(TWINS) == 100


def test_promotion_resumes_after_a_cancelled_build(db, conn):
    conn.execute(USERS)
    conn.execute(CLEAN_UP)
    build, finish = conn.column("SELECT advisory_ingest.promote('t_k')")
    blocker, builder = db.connect(autocommit=False), db.connect()
    blocker.execute("INSERT INTO t (k) VALUES (-1)")
    building = in_thread(builder.execute, build)
    wait_until_blocked(conn, builder)
    builder.cancel()
    with pytest.raises(errors.QueryCanceled):
        building.result()
    blocker.commit()

    with pytest.raises(errors.ObjectNotInPrerequisiteState):
        conn.execute(finish)
    with pytest.raises(errors.UniqueViolation, match='"t_k"'):
        conn.execute("INSERT INTO t (k) VALUES (-1)")
    with writers(db):
        assert promote(conn) == ["DROP INDEX CONCURRENTLY public.t_k_unique", build, finish]
    assert conn.value(TWINS) == 0


def test_a_clean_up_commits_as_it_goes_and_resumes(db, conn):
    conn.execute(USERS)
    blocker = db.connect(autocommit=False)
    cleaner = db.connect(options="-c default_transaction_isolation=serializable")
    blocker.execute("UPDATE t SET note = 'busy' WHERE k = 35")
    cleaning = in_thread(cleaner.execute, CLEAN_UP)

    # It narrows down to the busy key, and meanwhile holds no other.
    wait_until(lambda: conn.value("SELECT duplicated_keys FROM advisory_ingest.guards") == 65)
    blocker.execute("UPDATE t SET note = 'busy' WHERE k = 36")
    wait_until_blocked(conn, cleaner)
    cleaner.cancel()
    with pytest.raises(errors.QueryCanceled):
        cleaning.result()
    blocker.commit()

    assert conn.value(TWINS) == 65
    assert cleaner.rows(CLEAN_UP)[0][:2] == (65, 0)
    assert conn.value("SELECT count(*) FROM advisory_ingest.t_k_removed") == 100


def test_a_clean_up_reads_the_table_once(conn):
    conn.execute(USERS)
    conn.execute("INSERT INTO t (k) SELECT generate_series(100, 50000); ANALYZE t")
    read = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 't'"
    with conn.transaction():
        conn.execute("SET LOCAL max_parallel_workers_per_gather = 0")
        rows = conn.value("SELECT count(note IS NULL) FROM t")
        before = conn.value(read)
        conn.execute(CLEAN_UP)
        assert conn.value(read) - before == rows


@pytest.mark.parametrize("how", ["plain", "parallel", "over itself"])
def test_a_guard_survives_dump_and_restore_with_old_duplicates(db, conn, tmp_path, how):
    conn.execute(PARTITIONED)
    conn.execute("SELECT advisory_ingest.guard_unique('t_k', 'skip')")
    copy = db if how == "over itself" else db.cluster.create_database("copy", extension=False)
    if how == "plain":
        copy.run("psql", "-X", "--set=ON_ERROR_STOP=on", input=db.run("pg_dump"))
    else:
        db.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
        options = ["--clean", "--if-exists"] if copy is db else ["--jobs=4"]
        copy.run("pg_restore", "--exit-on-error", *options, "-d", copy.name, tmp_path / "dump")

    assert copy.rows("SELECT name, on_duplicate, state FROM advisory_ingest.guards") == [
        ("t_k", "skip", "unchecked")
    ]
    copy.execute("INSERT INTO t (k) VALUES (1), (100), (100)")
    assert copy.rows("SELECT count(*), count(DISTINCT k) FROM t") == [(201, 101)]


def test_the_extension_can_live_in_its_own_schema_and_be_dropped(db):
    conn = db.cluster.create_database("own", extension=False).connect()
    conn.execute(
        "CREATE SCHEMA advisory_ingest; CREATE EXTENSION advisory_ingest SCHEMA advisory_ingest"
    )
    conn.execute(USERS)
    assert conn.value("SELECT advisory_ingest.get_or_create_id('t', 0)") == 1
    with pytest.raises(errors.DependentObjectsStillExist):
        conn.execute("DROP EXTENSION advisory_ingest")
    conn.execute(
        "DROP EXTENSION advisory_ingest CASCADE; INSERT INTO t (k) VALUES (0); DROP INDEX t_k"
    )


def test_a_standby_answers_hits(new_cluster):
    primary = new_cluster()
    primary.create_database().execute(USERS)
    standby = new_cluster(standby_of=primary).connect("test")
    for _ in range(2):
        assert standby.value("SELECT get_or_create_id('t', 0)") == 1
        with pytest.raises(errors.ReadOnlySqlTransaction):
            standby.value("SELECT get_or_create_id('t', 100)")


def test_a_virtual_column_has_its_value(conn):
    if conn.info.server_version < 180000:
        pytest.skip("virtual columns came with PostgreSQL 18")
    conn.execute("CREATE TABLE t (k int UNIQUE, twice int GENERATED ALWAYS AS (k * 2) VIRTUAL)")
    ask = """SELECT (stored).twice FROM get_or_create(NULL::t, '[{"k": 2}, {"k": 2}]')"""
    assert conn.column(ask) == [4, 4]


def test_a_subscriber_never_skips(new_cluster):
    cluster = new_cluster({"wal_level": "logical"})
    source, copy = cluster.create_database("source"), cluster.create_database("copy")
    for db in source, copy:
        db.execute("CREATE TABLE t (id int PRIMARY KEY, k int); CREATE INDEX t_k ON t (k)")
    copy.execute("SELECT advisory_ingest.guard_unique('t_k', 'skip')")
    source.execute("CREATE PUBLICATION p FOR TABLE t")
    source.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
    copy.execute(
        f"CREATE SUBSCRIPTION s CONNECTION '{source.conninfo()}' PUBLICATION p"
        " WITH (create_slot = false, copy_data = false)"
    )
    source.execute("INSERT INTO t VALUES (1, 1), (2, 2); UPDATE t SET k = 3 WHERE id = 2")
    source.execute("INSERT INTO t VALUES (3, 1)")
    wait_until(lambda: 'violates unique constraint "t_k"' in cluster.log())
    assert copy.rows("TABLE t") == [(1, 1), (2, 3)]


def test_a_partition_can_be_detached_concurrently(db, conn):
    conn.execute(PARTITIONED.replace("n % 100", "n"))
    reader, admin = db.connect(autocommit=False), db.connect()
    key = reader.value("SELECT min(k) FROM t WHERE tableoid = 't0'::regclass")
    detaching = in_thread(admin.execute, "ALTER TABLE t DETACH PARTITION t0 CONCURRENTLY")
    wait_until_blocked(conn, admin)
    with pytest.raises(errors.UniqueViolation):
        conn.execute("INSERT INTO t0 (k) VALUES (%s)", [key])
    reader.commit()
    detaching.result()
    conn.execute("INSERT INTO t0 (k) VALUES (%s)", [key])


def test_a_restore_loads_a_partition_while_it_creates_the_triggers(db, conn):
    conn.execute(PARTITIONED.split("INSERT")[0])
    conn.execute(
        "CREATE TRIGGER claim BEFORE INSERT OR UPDATE ON t FOR EACH ROW"
        " EXECUTE FUNCTION advisory_ingest.guard_claim('t_k', 'skip', 'nulls distinct')"
    )
    conn.execute("BEGIN; LOCK ONLY t IN SHARE ROW EXCLUSIVE MODE")
    loader = db.connect(options="-c check_function_bodies=off -c lock_timeout=5s")
    assert loader.execute("INSERT INTO t0 (k) VALUES (1), (1)").rowcount == 2
