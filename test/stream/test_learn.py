"""create_stream(learn => false) and learn_keys."""

import psycopg
import pytest
from psycopg import errors

from ledgers import LOG, QUICK_RECOVERY, claim_range, create, is_new, layout, problems
from ledgers import repeating, seal_often, state
from pgcluster import in_thread, wait_until, wait_until_blocked

LEARN = "CALL advisory_ingest.learn_keys('s')"
LOGGED = f"SELECT coalesce(sum(cardinality(key_1)), 0) FROM {LOG}"
REFUSED = errors.ObjectNotInPrerequisiteState
ROWS = 100_000


def start(conn, rows=10, table="t (k bigint)", options=""):
    conn.execute(f"CREATE TABLE {table}; INSERT INTO t (k) SELECT generate_series(1, {rows})")
    create(conn, f"'t', '{{k}}', learn => false {options}")


def send(conn, key):
    return conn.value("SELECT ingest_once(%s::bigint, NULL, 's')", [key])


def in_small_steps(conn):
    conn.execute("SET maintenance_work_mem = '1MB'")
    seal_often(conn, "64kB")
    return conn


def stop_after_a_step(db, conn):
    """Returns the learner and its call, and a connection whose commit lets it go on."""
    learner, reader, gate = in_small_steps(db.connect()), db.connect(), db.connect()
    reader.execute("BEGIN; LOCK t IN ROW EXCLUSIVE MODE")
    call = in_thread(learner.execute, LEARN)
    wait_until_blocked(conn, learner)
    # The two lockers queue behind each other, and the learner gets one step in between.
    first = db.connect()
    first_lock = in_thread(first.execute, "BEGIN; LOCK t IN SHARE MODE")
    wait_until_blocked(conn, first)
    reader.execute("COMMIT")
    first_lock.result()
    wait_until_blocked(conn, learner)
    lock = in_thread(gate.execute, "BEGIN; LOCK t IN SHARE MODE")
    wait_until_blocked(conn, gate)
    first.execute("COMMIT")
    lock.result()
    wait_until_blocked(conn, learner)
    assert 0 < conn.value(LOGGED) < ROWS
    return learner, call, gate


def test_calls_are_refused_until_it_has_finished(db, conn):
    conn.execute("CREATE TABLE t (k bigint); INSERT INTO t VALUES (1), (NULL)")
    writer = db.connect(autocommit=False)
    writer.execute("INSERT INTO t VALUES (2)")
    create(conn, "'t', '{k}', learn => false, on_error => 'reject'")  # waits for no writer
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")
    assert state(conn) == "learning" and conn.value(LOGGED) == 0
    for call in (
        "SELECT ingest_once(1, NULL, 's')",
        "SELECT claim_once(1, 's')",
        "SELECT seen_at(ARRAY[1], 's')",
        "INSERT INTO t_in VALUES (1)",
    ):
        with pytest.raises(REFUSED, match="learn_keys"):
            conn.execute(call)

    learner = db.connect()
    call = in_thread(learner.execute, LEARN)
    wait_until_blocked(conn, learner)
    writer.commit()
    call.result()
    assert state(conn) == "ready"
    assert [send(conn, key) for key in (1, 2, 3)] == [False, False, True]


def test_a_unique_index_stands_in_for_calls_that_insert(conn):
    start(conn, table="t (k bigint CONSTRAINT u UNIQUE)")
    assert [send(conn, key) for key in (1, 11, 11)] == [False, True, False]
    for call in ("SELECT claim_once(2, 's')", "SELECT seen_at('{2}', 's')"):
        with pytest.raises(REFUSED):
            conn.execute(call)
    conn.execute("ALTER TABLE t DROP CONSTRAINT u")
    with pytest.raises(REFUSED):
        send(conn, 2)
    conn.execute(LEARN)
    assert claim_range(conn, 1, 12) == 1


@pytest.mark.parametrize("on_error", ["error", "reject"])
def test_a_key_that_the_index_refused_counts_as_learned(conn, on_error):
    start(conn, table="t (k bigint CONSTRAINT u UNIQUE)", options=f", on_error => '{on_error}'")
    assert conn.value("SELECT ingest_batch('{1,11,11}', '{NULL,NULL,NULL}', 's')") == [False, True, False]
    conn.execute(LEARN)
    conn.execute("ALTER TABLE t DROP CONSTRAINT u")
    assert conn.value("SELECT advisory_ingest.forget_between('-infinity', 'infinity', 's')") == 1
    assert [send(conn, key) for key in (1, 11)] == [False, True]


def test_a_key_that_is_forgotten_between_its_steps_stays_so(db, conn):
    start(conn, ROWS)
    _, call, gate = stop_after_a_step(db, conn)
    gate.execute(f"DELETE FROM t WHERE k = {ROWS}")
    eraser = db.connect()
    erasure = in_thread(eraser.execute, f"SELECT advisory_ingest.forget(ARRAY[{ROWS}], 's')")
    wait_until_blocked(conn, eraser)
    gate.execute("COMMIT")
    erasure.result()
    call.result()
    assert send(conn, ROWS)


def test_a_call_outlives_the_index_that_it_began_with(db, conn):
    start(conn, table="t (k bigint); CREATE UNIQUE INDEX u ON t (k)")
    conn.execute(LEARN)
    first, second, dropper = db.connect(autocommit=False), db.connect(), db.connect()
    send(first, 11)
    answer = in_thread(send, second, 11)
    wait_until_blocked(conn, second)
    drop = in_thread(dropper.execute, "DROP INDEX CONCURRENTLY u")
    wait_until_blocked(conn, dropper)
    first.rollback()
    assert answer.result()
    drop.result()


@pytest.mark.parametrize(
    "table",
    [
        "t (k bigint, day serial, UNIQUE (k, day))",
        "t (k bigint UNIQUE DEFERRABLE)",
        "t (k bigint UNIQUE); CREATE TABLE child () INHERITS (t)",
    ],
)
def test_an_index_that_could_let_a_key_in_twice_does_not(conn, table):
    start(conn, table=table)
    with pytest.raises(REFUSED):
        send(conn, 1)


def test_nor_does_one_whose_table_gets_a_child(conn):
    start(conn, table="t (k bigint UNIQUE)")
    for child in ("first", "second"):
        assert not send(conn, 1)
        conn.execute(f"CREATE TABLE {child} () INHERITS (t)")
        with pytest.raises(REFUSED):
            send(conn, 1)
        conn.execute(f"DROP TABLE {child}")


def test_it_can_be_cancelled_and_goes_on_from_there(db, conn):
    start(conn, ROWS)
    learner, call, gate = stop_after_a_step(db, conn)
    learner.cancel()
    with pytest.raises(errors.QueryCanceled):
        call.result()
    gate.execute("COMMIT")
    assert state(conn) == "learning"
    assert conn.rows("SELECT * FROM pg_ls_tmpdir()") == []
    for _ in range(2):
        learner.execute(LEARN)
        assert conn.value(LOGGED) == ROWS
    assert layout(conn).runs > 0 and problems(conn) == []
    assert claim_range(conn, 1, ROWS + 1) == 1


def test_the_state_survives_a_crash_and_a_restore(new_cluster):
    cluster = new_cluster(QUICK_RECOVERY)
    db = cluster.create_database()
    start(db.connect(), ROWS)
    _, call, _ = stop_after_a_step(db, db.connect())
    dump = db.run("pg_dump")
    cluster.crash()
    cluster.start()
    with pytest.raises(psycopg.OperationalError):
        call.result()
    copy = cluster.create_database("copy", extension=False)
    copy.run("psql", "-Xq", "--set=ON_ERROR_STOP=on", input=dump)
    for each in (db, copy):
        conn = each.connect()
        with pytest.raises(REFUSED):
            send(conn, ROWS)
        conn.execute(LEARN)
        assert conn.value(LOGGED) == ROWS and claim_range(conn, 1, ROWS + 1) == 1


def test_it_ends_only_after_a_dump_that_would_lack_keys(db, conn):
    start(conn)
    dumper, learner = db.connect(), db.connect()
    dumper.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    call = in_thread(learner.execute, LEARN)
    wait_until_blocked(conn, learner)
    assert state(conn) == "learning"
    dumper.execute("COMMIT")
    call.result()
    assert state(conn) == "ready"


@pytest.mark.parametrize(
    "change", ["SELECT advisory_ingest.reset_stream('s')", "ALTER TABLE t ALTER k TYPE text"]
)
def test_a_change_between_its_steps_stops_it(db, conn, change):
    start(conn, ROWS)
    _, call, gate = stop_after_a_step(db, conn)
    gate.execute(f"{change}; COMMIT")
    with pytest.raises(REFUSED, match="was changed"):
        call.result()
    assert state(conn) == "learning"
    conn.execute(LEARN)
    assert claim_range(conn, 1, ROWS + 1) == 1


def test_rows_that_move_meanwhile_are_learned(db, conn):
    conn.execute(
        f"""CREATE TABLE t (k bigint, side int) PARTITION BY LIST (side);
        CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0);
        CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
        CREATE INDEX ON t (k);
        INSERT INTO t SELECT k, k % 2 FROM generate_series(1, {ROWS}) k"""
    )
    create(conn, "'t', '{k}', learn => false")
    mover = db.connect()
    mover.execute("SET synchronous_commit = off")
    move = "UPDATE t SET side = 1 - side WHERE k = (SELECT 1 + (random() * %s)::int)"
    with repeating(lambda: mover.execute(move, [ROWS])):
        for _ in range(3):
            conn.execute("SELECT advisory_ingest.reset_stream('s')")
            in_small_steps(conn).execute(LEARN)
            assert claim_range(conn, 1, ROWS) == 0


def test_it_keeps_what_the_stream_knows_and_revives_what_it_has_forgotten(conn):
    start(conn, 3, "t (k bigint UNIQUE, body jsonb DEFAULT '1')", ", payload => 'body'")
    conn.execute("SELECT advisory_ingest.alter_stream('s', on_mismatch => 'error')")
    conn.execute("SELECT ingest_batch('{4,5}', '{1,1}', 's')")
    conn.execute("SELECT advisory_ingest.forget('{5}', 's')")
    before = conn.value("SELECT clock_timestamp()")
    with conn.transaction():  # where it cannot commit
        conn.execute(LEARN)
    assert conn.value("SELECT seen_at('{4}', 's')")[0] < before
    assert conn.value("SELECT ingest_batch('{1,5}', '{1,1}', 's')") == [False, False]
    with pytest.raises(psycopg.DatabaseError, match="another payload"):
        conn.execute("SELECT ingest_once(2, '2', 's')")


def test_long_keys_of_several_columns(conn):
    long = "(SELECT string_agg(md5(k || '.' || i), '') FROM generate_series(1, k * 9) i)"
    conn.execute(f"CREATE TABLE t AS SELECT k, {long} AS v FROM generate_series(1, 200) k")
    create(conn, "'t', '{k,v}', learn => false")
    in_small_steps(conn).execute(LEARN)
    assert not any(conn.value("SELECT claim_batch(array_agg(t), 's') FROM t"))


def test_a_query_reads_what_is_no_plain_heap_whatever_the_policies(db, conn):
    conn.execute("CREATE ROLE team LOGIN; GRANT CREATE ON SCHEMA public, advisory_ingest TO team")
    team = db.connect(user="team")
    team.execute(
        """CREATE TABLE t (k bigint); CREATE TABLE child () INHERITS (t);
        INSERT INTO child VALUES (1), (2);
        CREATE FUNCTION who() RETURNS int IMMUTABLE LANGUAGE plpgsql AS
            $$BEGIN ASSERT current_user = 'team'; RETURN 0; END$$;
        CREATE INDEX ON child (k) WHERE k > who();
        ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"""
    )
    create(team, "'t', '{k}', learn => false")
    db.connect().execute(LEARN)
    assert conn.value(LOGGED) == 2


def test_it_is_for_the_owner_of_a_stream_with_a_target(db, conn):
    start(conn)
    conn.execute("CREATE ROLE writer LOGIN; SELECT advisory_ingest.grant_stream('s', 'writer')")
    with pytest.raises(errors.InsufficientPrivilege):
        db.connect(user="writer").execute(LEARN)
    conn.execute("SELECT advisory_ingest.create_stream('bare', learn => false)")
    assert conn.value("SELECT claim_once('k', 'bare')")
    with pytest.raises(REFUSED, match="no target"):
        conn.execute("CALL advisory_ingest.learn_keys('bare')")


def test_two_at_once_beside_a_writer(db, conn):
    start(conn, ROWS, "t (k bigint UNIQUE)")
    writer, keys = in_small_steps(db.connect()), iter(range(ROWS - 500, 10**9, 50))
    batch = "SELECT ingest_batch(array_agg(k), array_agg(NULL::text), 's') FROM generate_series(%s::int, %s::int) k"
    with repeating(lambda: writer.execute(batch, [first := next(keys), first + 49])):
        wait_until(lambda: conn.value(LOGGED) > 0)
        for call in [in_thread(in_small_steps(db.connect()).execute, LEARN) for _ in range(2)]:
            call.result()
    assert claim_range(conn, 1, next(keys) - 1) == 0 and problems(conn) == []
