"""alter_stream(target =>)."""

import itertools

import pytest
from psycopg import errors

from ledgers import claim, create, repeating, state
from pgcluster import in_thread, wait_until, wait_until_blocked


def point_at(conn, table, options=""):
    conn.execute(f"SELECT advisory_ingest.alter_stream('s', target => '{table}' {options})")


@pytest.fixture(autouse=True)
def stream(conn):
    conn.execute("CREATE TABLE t (k int, body jsonb); INSERT INTO t VALUES (1)")
    create(conn, "'t', '{k}', 'body'")
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")


def test_keys_grants_and_inlets_follow(db, conn):
    for role in ("writer", "claimer"):
        conn.execute(f"CREATE ROLE {role} LOGIN; SELECT advisory_ingest.grant_stream('s', '{role}')")
    conn.execute("REVOKE INSERT ON t FROM claimer")
    conn.execute("CREATE TABLE u (id serial, body json, k int); INSERT INTO u (k) VALUES (2)")
    writer = db.connect(user="writer")
    writer.execute("INSERT INTO t_in (k) VALUES (0)")
    point_at(conn, "u")
    conn.execute("DROP TABLE t")
    writer.execute("INSERT INTO t_in (k) VALUES (0), (1), (2), (3)")
    assert conn.rows("SELECT id, k FROM u") == [(1, 2), (2, 3)]
    assert not conn.value("SELECT has_table_privilege('claimer', 'u', 'INSERT')")
    conn.execute("DROP TABLE u")
    assert conn.column("SELECT name FROM advisory_ingest.streams") == ["default"]


def test_it_need_not_read_the_table(conn):
    conn.execute("CREATE TABLE u AS SELECT 2 AS k, NULL::jsonb AS body")
    point_at(conn, "u", ", learn => false")
    assert state(conn) == "ready" and claim(conn, 1, 2) == [False, True]


@pytest.mark.parametrize(
    "relation, error",
    [
        ("TABLE u (k bigint, body jsonb)", errors.DatatypeMismatch),
        ("TABLE u (id int, body jsonb)", errors.UndefinedColumn),
        ("TABLE u (k int)", errors.UndefinedColumn),
        ("UNLOGGED TABLE u (LIKE t)", errors.WrongObjectType),
        ("VIEW u AS TABLE t", errors.WrongObjectType),
    ],
)
def test_an_unfit_table_is_refused(conn, relation, error):
    conn.execute(f"CREATE {relation}")
    with pytest.raises(error):
        point_at(conn, "u")
    assert conn.value("SELECT ingest_once(2, NULL, 's')") and conn.column("SELECT k FROM t") == [1, 2]


def test_it_needs_a_target_to_replace_and_a_table_of_ones_own(db, conn):
    conn.execute("CREATE ROLE team LOGIN; GRANT CREATE ON SCHEMA public, advisory_ingest TO team")
    team = db.connect(user="team")
    team.execute("CREATE TABLE own (k int); SELECT advisory_ingest.create_stream('a', 'own', '{k}')")
    with pytest.raises(errors.InsufficientPrivilege):
        team.execute("SELECT advisory_ingest.alter_stream('a', target => 't')")
    team.execute("SELECT advisory_ingest.create_stream('bare', key_type => 'int')")
    with pytest.raises(errors.ObjectNotInPrerequisiteState):
        team.execute("SELECT advisory_ingest.alter_stream('bare', target => 'own')")


def test_no_row_reaches_the_old_table_after_the_commit(db, conn):
    conn.execute("CREATE TABLE u (LIKE t)")
    writer, changer = db.connect(autocommit=False), db.connect()
    writer.execute("SELECT ingest_once(2, NULL, 's')")
    change = in_thread(point_at, changer, "u")
    wait_until_blocked(conn, changer)
    writer.commit()
    change.result()
    assert writer.value("SELECT ingest_batch('{2,3}', '{0,0}', 's')") == [False, True]
    assert writer.column("SELECT k FROM u") == [3]


def test_a_swap_beside_writers(db, conn):
    numbers, caller, inserter = itertools.count(2), db.connect(), db.connect()

    def send(writer, statement):
        key = next(numbers)
        for _ in range(2):
            writer.execute(statement, [key])

    with repeating(
        lambda: send(caller, "SELECT ingest_once(%s::int, NULL, 's')"),
        lambda: send(inserter, "INSERT INTO t_in VALUES (%s)"),
    ):
        for _ in range(5):
            rows = conn.value("SELECT count(*) FROM t")
            wait_until(lambda: conn.value("SELECT count(*) FROM t") > rows + 4)
            with conn.transaction():
                conn.execute("ALTER TABLE t RENAME TO old; CREATE TABLE t AS TABLE old")
                point_at(conn, "t")
            conn.execute("DROP TABLE old")
    assert conn.column("SELECT k FROM t ORDER BY k") == list(range(1, next(numbers)))


def test_senders_are_not_freed_from_row_security(conn):
    conn.execute("CREATE ROLE writer; SELECT advisory_ingest.grant_stream('s', 'writer')")
    conn.execute("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE TABLE u (LIKE t INCLUDING ALL)")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="row security"):
        point_at(conn, "u")
    conn.execute("ALTER TABLE u ENABLE ROW LEVEL SECURITY")
    point_at(conn, "u")
    assert conn.value("SELECT has_table_privilege('writer', 'u', 'INSERT')")
