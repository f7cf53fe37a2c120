"""upsert_rows has its caller's rights, and tells no more than plain statements would."""

import json

import psycopg
import pytest

COLUMNS = "(k int, v int, tenant text DEFAULT current_user, note text)"
TABLES = {
    "unique": f"CREATE TABLE t {COLUMNS}; CREATE UNIQUE INDEX ON t (k);",
    "guard": f"""
        CREATE TABLE t {COLUMNS} PARTITION BY LIST (note);
        CREATE TABLE t_moved PARTITION OF t FOR VALUES IN ('moved');
        CREATE TABLE t_rest PARTITION OF t DEFAULT;
        CREATE INDEX t_k ON t (k);
        SELECT advisory_ingest.guard_unique('t_k', 'skip');""",
}


@pytest.fixture(params=TABLES)
def ann(db, conn, request):
    conn.execute(TABLES[request.param])
    conn.execute("CREATE ROLE ann LOGIN; INSERT INTO t VALUES (1, 10, 'ann'), (2, 10, 'bob')")
    return db.connect(user="ann")


def answer(conn, k, v, **fields):
    """The outcome, or the error's SQLSTATE."""
    try:
        query = "SELECT outcome FROM upsert_rows(NULL::t, %s, 'v')"
        return conn.value(query, [json.dumps({"k": k, "v": v, **fields})])
    except psycopg.Error as error:
        return error.sqlstate


@pytest.mark.parametrize(
    "grants, new, stale, newer",
    [
        ("SELECT, INSERT, UPDATE", "inserted", "kept", "updated"),
        ("SELECT (k, v, tenant, note), INSERT (k, v, note), UPDATE (v, note)", "inserted", "kept", "updated"),
        ("SELECT, INSERT (k, v), UPDATE (v)", "42501", "kept", "42501"),
        ("SELECT, INSERT", "inserted", "kept", "42501"),
        ("SELECT, UPDATE", "42501", "kept", "updated"),
        ("SELECT", "42501", "42501", "42501"),
        ("SELECT (k, v), INSERT, UPDATE", "42501", "42501", "42501"),
    ],
)  # fmt: skip
def test_grants(conn, ann, grants, new, stale, newer):
    conn.execute(f"GRANT {grants} ON t TO ann")
    answers = [answer(ann, k, v, note="moved") for k, v in [(3, 1), (1, 5), (1, 20)]]
    assert answers == [new, stale, newer]


def test_a_kept_plan_checks_rights_again(conn, ann):
    conn.execute("GRANT ALL ON t TO ann")
    assert answer(ann, 1, 11, note="x") == "updated"
    conn.execute("REVOKE UPDATE ON t FROM ann; GRANT UPDATE (v) ON t TO ann")
    assert [answer(ann, 1, 12, note="x"), answer(ann, 1, 12)] == ["42501", "updated"]


def secure(conn, *policies):
    conn.execute("GRANT ALL ON t TO ann; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    for number, policy in enumerate(policies):
        conn.execute(f"CREATE POLICY p{number} ON t {policy}")


def test_a_hidden_row_does_not_tell_its_version(conn, ann):
    secure(conn, "USING (tenant = current_user)")
    assert [answer(ann, 2, v) for v in (5, 10, 20)] == ["23505"] * 3
    assert [answer(ann, k, 20, tenant="bob") for k in (1, 2, 3)] == ["42501"] * 3
    assert [answer(ann, k, v) for k, v in [(3, 1), (1, 5), (1, 20)]] == ["inserted", "kept", "updated"]
    assert conn.rows("SELECT k, v FROM t ORDER BY k") == [(1, 20), (2, 10), (3, 1)]


def test_an_update_that_a_policy_refuses_is_not_lost_in_silence(db, conn, ann):
    conn.execute("CREATE TABLE members AS SELECT 'ann' AS name; GRANT SELECT ON members TO ann")
    secure(
        conn,
        "FOR SELECT USING (true)",
        "FOR UPDATE USING (tenant IN (SELECT name FROM members)) WITH CHECK (v < 100)",
    )
    assert [answer(ann, 1, v) for v in (20, 100)] == ["updated", "42501"]
    # Nor does the role get to lock the row, or queue for it.
    db.connect(autocommit=False).execute("SELECT FROM t FOR UPDATE")
    ann.execute("SET lock_timeout = '5 s'")
    assert [answer(ann, 2, v) for v in (5, 20)] == ["kept", "42501"]


def test_a_policy_that_writes_the_row(conn, ann):
    """A plain UPDATE has the same error."""
    conn.execute(
        """CREATE FUNCTION touch(int) RETURNS boolean SECURITY DEFINER LANGUAGE sql
           AS 'UPDATE t SET v = v WHERE k = $1 RETURNING true'"""
    )
    secure(conn, "USING (touch(k))")
    assert answer(ann, 1, 20) == "27000"


def test_a_read_only_transaction_locks_no_row(conn, ann):
    conn.execute("SET default_transaction_read_only = on")
    assert answer(conn, 1, 20) == "25006"
    assert conn.column("SELECT DISTINCT xmax::text FROM t") == ["0"]


def test_the_search_path_does_not_matter(conn, ann):
    conn.execute("CREATE SCHEMA mine")
    for name in ["tid", "oid"]:
        conn.execute(
            f"""CREATE FUNCTION mine.never({name}, {name}) RETURNS boolean RETURN false;
                CREATE OPERATOR mine.= (LEFTARG = {name}, RIGHTARG = {name}, FUNCTION = mine.never)"""
        )
    conn.execute("CREATE TABLE mine.input_rows (); SET search_path = mine, pg_catalog, public")
    assert answer(conn, 1, 20) == "updated"
