"""redrive."""

import json

import pytest
from psycopg import errors

from ledgers import age, create, is_new
from pgcluster import in_thread, wait_until_blocked

REJECTS = "advisory_ingest.s_rejects"


def redrive(conn):
    return conn.rows("SELECT * FROM advisory_ingest.redrive('s')")[0]


def start(conn, columns="k int, body jsonb", options="'{k}', 'body'"):
    """Every row is refused, until mend()."""
    conn.execute(f"CREATE TABLE t ({columns}, CONSTRAINT closed CHECK (false))")
    create(conn, f"'t', {options}, on_error => 'reject'")
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")
    conn.execute("SELECT advisory_ingest.create_inlet('lines', 's', raw => true)")


def mend(conn):
    conn.execute("ALTER TABLE t DROP CONSTRAINT closed")


def test_each_goes_the_way_that_it_came(conn):
    start(conn, options="""'{k}', 'body', fields => '{"k": "$.id"}', on_mismatch => 'error'""")
    conn.execute(
        """SELECT ingest_batch('{1,2,1}', ARRAY['"one"', NULL, '"one"'], 's');
        SELECT ingest_rows('{"id": 3}', 's');
        INSERT INTO lines VALUES ('{"id": 4}');
        INSERT INTO t_in VALUES (5, '{"id": 0}');
        SELECT claim_once('six', 's', '[6]'), claim_once('seven', 's')"""
    )
    before = conn.rows(f"SELECT rejected_at, position, key, payload, sent_as FROM {REJECTS}")
    ways = ["event"] * 3 + ["object"] * 2 + ["row"] + ["claim"] * 2
    assert [row[-1] for row in before] == ways
    for _ in range(2):
        assert redrive(conn) == (0, 0, 8)
    assert before == conn.rows(
        f"SELECT rejected_at, position, key, payload, sent_as FROM {REJECTS} ORDER BY 1"
    )

    mend(conn)
    assert redrive(conn) == (5, 1, 2)
    rows = [(1, "one"), (2, None), (3, {"id": 3}), (4, {"id": 4}), (5, {"id": 0})]
    assert conn.rows("TABLE t") == rows


def test_a_claim_is_left_to_its_sender(conn):
    conn.execute("CREATE DOMAIN small AS int CONSTRAINT closed CHECK (VALUE < 5)")
    create(conn, "key_type => 'small', on_error => 'reject'")
    assert is_new(conn, 7) is None
    conn.execute("ALTER DOMAIN small DROP CONSTRAINT closed")
    assert redrive(conn) == (0, 0, 1) and is_new(conn, 7)


def test_a_mismatch_does_not_go_in_once_its_key_has_expired(conn):
    start(conn, options="'{k}', 'body', on_mismatch => 'error', remember => '1 hour'")
    mend(conn)
    assert conn.value("SELECT ingest_batch('{1,1}', '{1,2}', 's')") == [True, None]
    age(conn, "2 hours")
    assert redrive(conn) == (0, 0, 1) and conn.rows("TABLE t") == [(1, 1)]


def test_edits_count_and_errors_are_those_of_now(conn):
    start(conn, "k int, n int", "'{k}'")
    conn.execute("""INSERT INTO t_in VALUES (1, 1), (2, 2), (3, 3), (4, 4), (4, 5)""")
    conn.execute("""SELECT ingest_rows('[{"k": 5, "n": "x"}, {"k": 6}, 7]', 's')""")
    mend(conn)
    edits = ['{"k": 1, "n": "10"}', '{"k": 2, "m": 2}', "{", '{"k": 4, "n": 40}']
    for position, payload in enumerate(edits, 1):
        edit = f"UPDATE {REJECTS} SET payload = %s WHERE sent_as = 'row' AND position = %s"
        conn.execute(edit, [payload, position])
    conn.execute(f"""UPDATE {REJECTS} SET payload = replace(payload, '"x"', '50')""")
    assert redrive(conn) == (4, 1, 3)
    assert conn.rows("TABLE t") == [(1, 10), (4, 40), (5, 50), (6, None)]
    assert conn.column(f"SELECT sqlstate FROM {REJECTS} ORDER BY rejected_at") == [
        "42703",
        "22P02",
        "22023",
    ]


VALUES = {
    "jsonb": ["null", '"text"', "1.50", '{"a": [null]}', None],
    "json": ['{"b":  1, "b": 2}', '"\\u0041"', "null"],
    "float8": ["-0", "NaN", "1e+300", "0.1"],
    "numeric": ["1.500", "NaN"],
    "int[]": ["[0:1]={1,NULL}", "{{1},{2}}"],
    "text": ["", "null", '"\\', "12"],
    "bytea": ["\\x00ff"],
    "boolean": ["true"],
    "timestamptz": ["2020-02-01 03:04:05.678+09", "infinity", "0044-03-15 BC"],
    "interval": ["-1 mon +2 days"],
    "int4range": ["[1,3)"],
    "pair": ['(1,"a b")', "(,)"],
    "hstore": ["a=>1"],
}


def test_an_inlets_row_comes_back_exactly(db, conn):
    conn.execute("CREATE EXTENSION hstore; CREATE TYPE pair AS (n int, s text)")
    columns = ", ".join(f"c{i} {type}" for i, type in enumerate(VALUES))
    start(conn, f"k int, absent int DEFAULT 7, {columns}", "'{k}', on_mismatch => 'error'")
    conn.execute("CREATE TABLE direct (LIKE t INCLUDING DEFAULTS); SET DateStyle = 'SQL, DMY'")
    cells = [(i, value) for i, values in enumerate(VALUES.values()) for value in values]

    def send(table):
        for k, (i, value) in enumerate(cells):
            conn.execute(f"INSERT INTO {table} (k, c{i}) VALUES ({k}, %s)", [value])

    send("direct")
    send("t_in")
    mend(conn)
    assert redrive(db.connect(options="-c TimeZone=Asia/Tokyo")) == (len(cells), 0, 0)
    assert conn.column("SELECT t::text FROM t") == conn.column("SELECT d::text FROM direct d")
    send("t_in")
    assert conn.rows(f"TABLE {REJECTS}") == []  # so the digests are the same too


def test_a_key_comes_back_as_it_was_read(db, conn):
    start(conn, "name text, at timestamptz, body jsonb", "'{name,at}', 'body'")
    sender = db.connect(options="-c TimeZone=Asia/Tokyo -c DateStyle=ISO,DMY")
    send = "SELECT ingest_once(ROW('a, (b) '::char(9), '01/02/2020'::text), '1', 's')"
    assert sender.value(send) is None
    mend(conn)
    assert redrive(conn) == (1, 0, 0) and sender.value(send) is False


def test_a_null_key_does_not_become_one(conn):
    start(conn, "k text, body jsonb")
    mend(conn)
    assert conn.value("SELECT ingest_once(ROW(NULL::text), '1', 's')") is None
    assert redrive(conn) == (0, 0, 1)


def test_bytes_that_were_no_text(db):
    db.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    conn = db.cluster.database("latin").connect()
    conn.execute("CREATE EXTENSION advisory_ingest")
    start(conn, "k text", "'{k}'")
    conn.execute("SELECT ingest_rows(%s, 's')", ['{"k": "é"}\n'.encode() + b'{"k": "\xff"}'])
    mend(conn)
    assert redrive(conn) == (1, 0, 1) and conn.column("TABLE t") == ["é"]


def test_rows_that_do_not_say_how_they_came(conn):
    start(conn)
    conn.execute(
        """SELECT ingest_batch(ARRAY[1, 2, NULL], ARRAY['1', NULL, '{"k": 9}'], 's');
        SELECT ingest_rows('{"k": 3}', 's')"""
    )
    conn.execute(f"UPDATE {REJECTS} SET sent_as = NULL")
    mend(conn)
    warnings = []
    conn.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    assert redrive(conn) == (2, 0, 2) and redrive(conn) == (0, 0, 2)
    assert conn.column("SELECT k FROM t") == [1, 3]
    assert warnings == ["1 of the rejects were not sent, since it is not known how they came"] * 2


def test_many_in_order_whatever_on_error_is_now(conn):
    start(conn)
    objects = [{"k": k % 2500, "n": k} for k in range(3000)]
    conn.execute("SELECT ingest_rows(%s, 's')", [json.dumps(objects)])
    conn.execute("SELECT advisory_ingest.alter_stream('s', on_error => 'error')")
    conn.execute(f"UPDATE {REJECTS} SET key = NULL WHERE position < 100")  # which moves them
    conn.execute("ALTER TABLE t DROP CONSTRAINT closed, ADD CHECK (k <> 2000)")
    assert redrive(conn) == (2499, 500, 1)
    assert conn.value("SELECT bool_and((body->'n')::int = k) FROM t")
    assert conn.rows("SELECT * FROM advisory_ingest.redrive()") == [(0, 0, 0)]


def test_a_cancel_loses_nothing_and_two_at_once_send_once(db, conn):
    start(conn)
    conn.execute("SELECT ingest_batch('{1,2}', '{1,2}', 's')")
    mend(conn)
    writer, first, second = db.connect(autocommit=False), db.connect(), db.connect()
    writer.execute("SELECT ingest_once(2, '2', 's')")
    cancelled = in_thread(redrive, first)
    wait_until_blocked(conn, first)
    first.cancel()
    with pytest.raises(errors.QueryCanceled):
        cancelled.result()
    calls = []
    for each in (first, second):
        calls.append(in_thread(redrive, each))
        wait_until_blocked(conn, each)
    writer.commit()
    assert [call.result() for call in calls] == [(1, 1, 0), (0, 0, 0)]
    assert sorted(conn.column("SELECT k FROM t")) == [1, 2]


def test_it_is_for_the_owner_and_runs_as_that_role(db, conn):
    conn.execute("CREATE ROLE team LOGIN; GRANT CREATE ON SCHEMA public, advisory_ingest TO team")
    conn.execute("CREATE ROLE writer LOGIN")
    team = db.connect(user="team")
    start(team, "k int, who name DEFAULT current_user", "'{k}'")
    team.execute("SELECT advisory_ingest.grant_stream('s', 'writer')")
    writer = db.connect(user="writer")
    writer.execute("INSERT INTO t_in VALUES (1)")
    mend(team)
    with pytest.raises(errors.InsufficientPrivilege):
        redrive(writer)
    assert redrive(conn) == (1, 0, 0) and conn.rows("TABLE t") == [(1, "team")]


def test_a_stream_without_rejects(conn):
    create(conn)
    assert redrive(conn) == (0, 0, 0)
    with pytest.raises(errors.UndefinedObject):
        conn.execute("SELECT advisory_ingest.redrive('none')")


def tenant(db, conn, restriction):
    """Rows of day 2 lack a partition."""
    conn.execute(
        """CREATE ROLE ann LOGIN;
        CREATE TABLE t (k int, day int, tenant text DEFAULT current_setting('app.tenant', true), n int)
            PARTITION BY LIST (day);
        CREATE TABLE first PARTITION OF t FOR VALUES IN (1)"""
    )
    create(conn, "'t', '{k}', on_error => 'reject'")
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")
    conn.execute(f"SELECT advisory_ingest.grant_stream('s', 'ann'); {restriction}")
    return db.connect(user="ann", options="-c app.tenant=a")


OWN_ROWS = """ALTER TABLE t ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON t USING (tenant = current_setting('app.tenant') AND 1 / day >= 0)"""


def test_a_row_that_its_senders_policy_refuses_stays_out(db, conn):
    ann = tenant(db, conn, OWN_ROWS)
    rows = [
        {"k": 1, "day": 2, "tenant": "a"},
        {"k": 2, "day": 2, "tenant": "b"},
        {"k": 3, "day": 2},  # whose default is the sender's
        {"k": 4, "day": 1, "tenant": "b", "later": 1},
        {"k": 5, "day": 0, "tenant": "a"},  # on which the policy fails
    ]
    assert ann.value("SELECT ingest_rows(%s, 's')", [json.dumps(rows)]) == [None] * 5
    ann.execute("INSERT INTO t_in VALUES (6, 2, 'a'), (7, 2, 'b')")
    conn.execute("CREATE TABLE rest PARTITION OF t DEFAULT; ALTER TABLE t ADD later int")
    assert redrive(conn) == (2, 0, 5) and conn.column("SELECT k FROM t") == [1, 6]
    assert conn.column(f"SELECT unchecked_sender FROM {REJECTS}") == ["ann"] * 5
    conn.execute(f"UPDATE {REJECTS} SET unchecked_sender = NULL WHERE position = 5")
    assert redrive(conn) == (1, 0, 4)


@pytest.mark.parametrize("table", ["t", "first"])
def test_nor_one_that_a_trigger_would_give_to_another_tenant(db, conn, table):
    """Policies see the row as the trigger has left it, also if that is a partition's own."""
    ann = tenant(db, conn, OWN_ROWS)
    conn.execute(
        f"""CREATE TABLE accounts (n int, tenant text); GRANT SELECT ON accounts TO ann;
        CREATE FUNCTION set_tenant() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            NEW.tenant := (SELECT tenant FROM public.accounts WHERE n = NEW.n);
            IF NEW.tenant IS NULL THEN RAISE foreign_key_violation; END IF;
            RETURN NEW;
        END$$;
        CREATE TRIGGER set_tenant BEFORE INSERT ON {table}
            FOR EACH ROW EXECUTE FUNCTION set_tenant()"""
    )
    row = {"k": 1, "day": 1, "tenant": "a", "n": 7}
    assert ann.value("SELECT ingest_rows(%s, 's')", [json.dumps(row)]) == [None]
    conn.execute("INSERT INTO accounts VALUES (7, 'b')")
    assert redrive(conn) == (0, 0, 1) and conn.column("SELECT tenant FROM t") == []


def test_nor_does_a_column_get_set_that_its_sender_may_not_set(db, conn):
    ann = tenant(db, conn, "REVOKE INSERT ON t FROM ann; GRANT INSERT (k, day) ON t TO ann")
    rows = [{"k": 1, "day": 2}, {"k": 2, "day": 1, "n": 1, "typo": 1}]
    assert ann.value("SELECT ingest_rows(%s, 's')", [json.dumps(rows)]) == [None] * 2
    conn.execute("CREATE TABLE rest PARTITION OF t DEFAULT")
    conn.execute("SELECT advisory_ingest.alter_stream('s', on_unknown => 'ignore')")
    assert redrive(conn) == (1, 0, 1) and conn.column("SELECT k FROM t") == [1]


@pytest.mark.parametrize("restriction", [OWN_ROWS, "CREATE ROLE bob; GRANT INSERT (k) ON t TO bob"])
def test_old_rejects_stay_if_some_sender_is_restricted(db, conn, restriction):
    tenant(db, conn, restriction)
    conn.execute("""SELECT ingest_rows('{"k": 1, "day": 2}', 's')""")
    conn.execute(f"UPDATE {REJECTS} SET sent_as = NULL; CREATE TABLE rest PARTITION OF t DEFAULT")
    assert redrive(conn) == (0, 0, 1)
