"""Plain INSERT and COPY into a stream."""

import json
import random

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked

RAW_COPY = r"(FORMAT csv, QUOTE e'\x01', DELIMITER e'\x02')"
COLUMNS = """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
             WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""


@pytest.fixture
def conn(conn):
    conn.execute(
        """CREATE TABLE t (k text, n int DEFAULT 7 CHECK (n >= 0), id serial, body jsonb);
           SELECT advisory_ingest.create_stream('s', 't', '{k}', 'body');
           SELECT advisory_ingest.create_inlet('rows_in', 's'),
                  advisory_ingest.create_inlet('lines_in', 's', raw => true)"""
    )
    return conn


def copy(conn, statement, data):
    with conn.cursor() as cursor:
        with cursor.copy(f"COPY {statement}") as stream:
            stream.write(data)
        return cursor.rowcount


def stored(conn, columns="k, n"):
    return conn.rows(f"SELECT {columns} FROM t ORDER BY id")


def alter(conn, settings):
    conn.execute(f"SELECT advisory_ingest.alter_stream('s', {settings})")


def test_the_first_of_equal_keys_wins_and_the_tag_counts_all(conn):
    insert = "INSERT INTO rows_in (k, n) VALUES ('b', 1), ('a', 2), ('b', 3) ON CONFLICT DO NOTHING"
    assert conn.execute(insert).rowcount == 3
    assert copy(conn, "rows_in (n, k) FROM STDIN (FORMAT csv)", "4,a\n5,c\n") == 2
    assert conn.execute("INSERT INTO rows_in (k) SELECT k || '!' FROM t WHERE k <> 'c'").rowcount == 2
    assert not conn.value("SELECT ingest_once('c', NULL, 's')")
    assert stored(conn) == [("b", 1), ("a", 2), ("c", 5), ("b!", 7), ("a!", 7)]
    conn.execute("TRUNCATE rows_in")
    assert conn.rows("SELECT FROM rows_in LEFT JOIN lines_in ON true UNION SELECT FROM lines_in") == []


def test_an_absent_column_takes_its_default_and_a_duplicate_draws_none(conn):
    conn.execute("INSERT INTO rows_in VALUES ('a', DEFAULT), ('a', 1), ('b', NULL), ('c', DEFAULT)")
    conn.execute("INSERT INTO rows_in VALUES ('d', DEFAULT, DEFAULT, NULL)")
    copy(conn, "rows_in (k, n) FROM STDIN", "a\t1\ne\t\\N\n")
    expected = [("a", 7, 1), ("b", None, 2), ("c", 7, 3), ("d", 7, 4), ("e", None, 5)]
    assert stored(conn, "k, n, id") == expected


def test_a_default_does_not_carry_over_to_another_row_or_statement(conn):
    conn.execute(
        """CREATE FUNCTION inner_key() RETURNS jsonb LANGUAGE sql
               AS $$INSERT INTO rows_in (k, n) VALUES ('inner', NULL); SELECT '1'::jsonb$$;
           INSERT INTO rows_in (k, n, body) VALUES ('outer', DEFAULT, inner_key());
           WITH first AS (INSERT INTO rows_in (k, n) VALUES ('with', NULL))
           INSERT INTO rows_in (k, n) VALUES ('main', DEFAULT)"""
    )
    expected = {("inner", None), ("outer", 7), ("with", None), ("main", 7)}
    if conn.info.server_version >= 160000:
        statement = "rows_in (k, n) FROM STDIN (FORMAT csv, DEFAULT 'D') WHERE k <> 'skipped'"
        copy(conn, statement, "skipped,D\nnext,\nlast,D\n")
        expected |= {("next", None), ("last", 7)}
    assert set(stored(conn)) == expected


def test_a_view_of_it_can_have_defaults_of_its_own(conn):
    conn.execute("CREATE VIEW sink AS TABLE rows_in; ALTER VIEW sink ALTER n SET DEFAULT 1")
    conn.execute("INSERT INTO sink (k) VALUES ('a'), ('b')")
    assert stored(conn, "k, n, id") == [("a", 1, 1), ("b", 1, 2)]


def test_it_is_changed_as_its_owner(db, conn):
    conn.execute("CREATE ROLE team LOGIN; GRANT CREATE ON SCHEMA advisory_ingest, public TO team")
    team = db.connect(user="team")
    team.execute(
        """CREATE FUNCTION only_as_team() RETURNS boolean LANGUAGE sql RETURN current_user = 'team';
           CREATE DOMAIN checked AS int CHECK (only_as_team());
           CREATE TABLE own (k int, n int);
           SELECT advisory_ingest.create_stream('own', 'own', '{k}');
           SELECT advisory_ingest.create_inlet('own_in', 'own');
           ALTER FOREIGN TABLE own_in ADD CHECK (n > 0 OR '{1}'::checked[] IS NULL)"""
    )
    conn.execute("ALTER TABLE own ALTER n TYPE bigint")
    assert conn.rows(COLUMNS, ["own_in"]) == conn.rows(COLUMNS, ["own"])


def test_no_setting_makes_it_drop_rows(conn):
    conn.execute("SET session_replication_role = replica; INSERT INTO rows_in (k) VALUES ('a')")
    copy(conn, "rows_in (k) FROM STDIN", "b\n")
    assert stored(conn, "k") == [("a",), ("b",)]


@pytest.mark.parametrize(
    "statement, error",
    [
        ("INSERT INTO rows_in (k) VALUES ('a') RETURNING id", errors.FeatureNotSupported),
        ("INSERT INTO rows_in (k, n) VALUES ('a', 1), ('b', -1)", errors.CheckViolation),
        ("INSERT INTO rows_in (k) VALUES ('a'), (NULL)", errors.NullValueNotAllowed),
        ("INSERT INTO rows_in DEFAULT VALUES", errors.NullValueNotAllowed),
        ("DELETE FROM rows_in", errors.FeatureNotSupported),
        ("""INSERT INTO lines_in VALUES ('{"k": "a"}'), ('[]')""", errors.InvalidParameterValue),
        ("SELECT advisory_ingest.drop_inlet('t')", errors.WrongObjectType),
        ("SELECT advisory_ingest.drop_inlet('none')", errors.UndefinedTable),
        ("SELECT advisory_ingest.create_inlet('t', 's')", errors.DuplicateTable),
        ("SELECT advisory_ingest.create_inlet('x', 'none')", errors.UndefinedObject),
        (
            "SELECT advisory_ingest.create_stream('keys'), advisory_ingest.create_inlet('x', 'keys')",
            errors.ObjectNotInPrerequisiteState,
        ),
        (
            """SELECT advisory_ingest.alter_stream('s', columns => '{}');
               INSERT INTO rows_in (k, n) VALUES ('a', 1)""",
            errors.UndefinedColumn,
        ),
        (
            """CREATE TABLE whole (LIKE rows_in) PARTITION BY LIST (k);
               ALTER TABLE whole ATTACH PARTITION rows_in DEFAULT;
               INSERT INTO whole VALUES ('a')""",
            errors.FeatureNotSupported,
        ),
    ],
)
def test_what_is_refused_spends_no_key(conn, statement, error):
    with pytest.raises(error):
        conn.execute(statement)
    assert conn.value("SELECT claim_once('a', 's')")


def test_a_long_statement_is_several_calls_that_count_its_rows_on(conn):
    alter(conn, "on_error => 'reject'")
    rows = "".join(f"{i % 15000},{-1 if i == 12345 else i}\n" for i in range(25000))
    assert copy(conn, "rows_in (k, n) FROM STDIN (FORMAT csv)", rows) == 25000
    assert stored(conn, "n") == [(i,) for i in range(15000) if i != 12345]
    assert conn.rows("SELECT position, payload, sqlstate FROM advisory_ingest.s_rejects") == [
        (12346, '{"k": "12345", "n": -1}', "23514")
    ]


def test_an_error_names_its_row_and_undoes_the_earlier_calls(conn):
    lines = "".join(f'{{"k": {i}}}\n' for i in range(10500)) + '{"k": "x", "n": "y"}\n'
    with pytest.raises(errors.InvalidTextRepresentation, match='row 10501 of inlet "lines_in"'):
        copy(conn, f"lines_in FROM STDIN {RAW_COPY}", lines)
    assert conn.value("SELECT claim_once('0', 's')")


def test_a_rejected_row_can_be_sent_again(conn):
    conn.execute("ALTER TABLE t ADD at timestamptz, ADD tags text[], ADD CONSTRAINT few CHECK (n < 9)")
    alter(conn, "on_error => 'reject'")
    row = """('a', 9, '{"x": [1]}', '2027-01-02 03:04:05.678+01', '{"q,r",NULL}')"""
    conn.execute(f"SET DateStyle = German; INSERT INTO rows_in (k, n, body, at, tags) VALUES {row}")
    conn.execute("ALTER TABLE t DROP CONSTRAINT few")
    assert conn.value("SELECT ingest_rows(payload, 's') FROM advisory_ingest.s_rejects") == [True]
    assert conn.value(f"SELECT (k, n, body, at, tags) = {row} FROM t")


def test_a_row_that_comes_back_changed_is_a_mismatch(conn):
    conn.execute("ALTER TABLE t ADD at timestamptz")
    alter(conn, "on_mismatch => 'error'")
    insert = "INSERT INTO rows_in (k, n, at) VALUES ('a', %s, '2027-01-02 03:04+00')"
    conn.execute(insert, [1])
    conn.execute("SET TimeZone = 'Asia/Tokyo'")
    conn.execute(insert, [1])
    with pytest.raises(errors.Error, match='row 1 of inlet "rows_in" with another payload'):
        conn.execute(insert, [2])
    conn.execute("""SELECT ingest_rows('{"k": "b", "n": 1}', 's'), ingest_once('c', '[1]', 's')""")
    conn.execute("INSERT INTO rows_in (k, n, body) VALUES ('b', 1, DEFAULT), ('c', 5, '[1.0]')")
    assert stored(conn, "k") == [("a",), ("b",), ("c",)]


def test_files_as_windows_saves_them(conn):
    copy(conn, "rows_in (k, n) FROM STDIN (FORMAT csv)", '\ufeff"a",1\r\nb,2\r\na,3\r\n')
    lines = '\ufeff{"k": "a"}\r\n\r\n  \r\n{"K": "c", "note": "\\u00e9\\n\\"\\\\"}\r\n'
    assert copy(conn, f"lines_in FROM STDIN {RAW_COPY}", lines) == 4
    assert stored(conn, "k, body->>'note'") == [("a", None), ("b", None), ("c", 'é\n"\\')]


def test_the_text_format_of_copy_mangles_no_json(conn):
    line = json.dumps({"k": "é"})
    with pytest.raises(errors.BadCopyFileFormat):
        copy(conn, "lines_in FROM STDIN", line + "\n")
    with conn.cursor().copy("COPY lines_in FROM STDIN") as stream:
        stream.write_row([line])
    assert stored(conn, "k") == [("é",)]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t ADD more numeric(5,2) NOT NULL DEFAULT 1.5",
        "ALTER TABLE t RENAME k TO key; ALTER TABLE t RENAME n TO k",
        "ALTER TABLE t ALTER n TYPE bigint, ALTER k TYPE varchar(9)",
        "ALTER TABLE t DROP n, ADD n int DEFAULT 7",
        "CREATE TYPE e AS ENUM (); ALTER TABLE t ADD e e; DROP TYPE e CASCADE",
        "CREATE TABLE parent (k text); ALTER TABLE t INHERIT parent; ALTER TABLE parent ADD p date",
        "ALTER TABLE t ADD g int GENERATED ALWAYS AS (1) STORED, ADD z int;"
        " ALTER TABLE t ALTER g DROP EXPRESSION; ALTER TABLE t ALTER g SET DEFAULT 1",
    ],
)
def test_it_follows_the_columns_of_the_target(conn, change):
    conn.execute("INSERT INTO rows_in VALUES ('a')")
    conn.execute(change)
    assert conn.rows(COLUMNS, ["rows_in"]) == conn.rows(COLUMNS, ["t"])
    defaults = ", DEFAULT" * (len(conn.rows(COLUMNS, ["t"])) - 1)
    conn.execute(f"INSERT INTO rows_in VALUES ('a'{defaults}), ('b'{defaults})")
    first, second = conn.rows("SELECT to_jsonb(t) - 'id' - 'key' FROM t ORDER BY id")
    assert second[0] | {"k": None} == first[0] | {"k": None}


def test_a_domain_is_checked_by_the_stream(conn):
    conn.execute("CREATE DOMAIN d AS int NOT NULL DEFAULT 1 CHECK (VALUE > 0); ALTER TABLE t ADD d d")
    alter(conn, "on_error => 'reject'")
    conn.execute("INSERT INTO rows_in (k, d) VALUES ('a', DEFAULT), ('b', 0), ('c', NULL), ('d', 2)")
    assert stored(conn, "k, d") == [("a", 1), ("d", 2)]


@pytest.mark.parametrize("change", ["ALTER TABLE t ADD more int", "DROP TABLE t"])
def test_ddl_on_the_target_waits_for_a_statement_that_has_only_reached_the_inlet(db, conn, change):
    sender, admin = db.connect(autocommit=False), db.connect()
    sender.execute("EXPLAIN INSERT INTO rows_in (k) VALUES ('a')")
    done = in_thread(admin.execute, change)
    wait_until_blocked(conn, admin)
    sender.execute("INSERT INTO rows_in (k) VALUES ('a')")
    sender.commit()
    done.result()


@pytest.mark.parametrize(
    "drop",
    [
        "SELECT advisory_ingest.drop_stream('s')",
        "DROP TABLE t",
        "SELECT advisory_ingest.drop_inlet('rows_in'), advisory_ingest.drop_inlet('lines_in'::regclass)",
    ],
)
def test_it_goes_with_its_stream(conn, drop):
    conn.execute(drop)
    assert conn.rows("TABLE pg_foreign_table") == []
    conn.execute("SELECT advisory_ingest.drop_inlet('rows_in', if_exists => true)")


def test_it_is_dumped_with_the_schema(db, conn):
    conn.execute("ALTER TABLE t DROP id; INSERT INTO rows_in (k) VALUES ('a')")
    restored = db.cluster.create_database("copy", extension=False)
    restored.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", input=db.run("pg_dump"))
    restored.execute(
        """ALTER TABLE t ALTER body SET DEFAULT '0'; ALTER TABLE t ADD more int;
           INSERT INTO rows_in VALUES ('a', 1, NULL, 1), ('b', DEFAULT, DEFAULT, 2)"""
    )
    assert restored.rows("TABLE t") == [("a", 7, None, None), ("b", 7, 0, 2)]


def test_it_has_the_rights_of_the_sender(db, conn):
    conn.execute(
        """CREATE ROLE feeder LOGIN; CREATE ROLE stranger LOGIN; GRANT INSERT ON rows_in TO stranger;
           SELECT advisory_ingest.grant_stream('s', 'feeder');
           CREATE SCHEMA app; SELECT advisory_ingest.create_inlet('app."Later"', 's');
           ALTER TABLE t ENABLE ROW LEVEL SECURITY;
           CREATE POLICY own ON t WITH CHECK (k LIKE current_user || '%' AND n > 0)"""
    )
    feeder, stranger = db.connect(user="feeder"), db.connect(user="stranger")
    feeder.execute("""INSERT INTO app."Later" (k) VALUES ('feeder 1')""")
    for values in ("('other', 1)", "('feeder 2', 0)"):
        with pytest.raises(errors.InsufficientPrivilege, match="row-level security"):
            feeder.execute(f"INSERT INTO rows_in VALUES {values}")
    with pytest.raises(errors.InsufficientPrivilege, match='stream "s"'):
        stranger.execute("INSERT INTO rows_in VALUES ('stranger')")
    with pytest.raises(errors.InsufficientPrivilege):
        feeder.execute("SELECT advisory_ingest.drop_inlet('rows_in')")
    conn.execute("SELECT advisory_ingest.revoke_stream('s', 'feeder')")
    assert not conn.value("""SELECT has_table_privilege('feeder', 'app."Later"', 'INSERT')""")
    assert stored(conn, "k") == [("feeder 1",)]


def test_statements_of_ten_thousand_rows_in_any_order_do_not_deadlock(db, conn):
    def send(seed):
        with db.connect() as sender:
            for round in range(3):
                keys = [f"{round}-{i}\n" for i in random.Random(seed).sample(range(10000), 10000)]
                copy(sender, "rows_in (k) FROM STDIN", "".join(keys))

    for thread in [in_thread(send, seed) for seed in range(3)]:
        thread.result()
    assert conn.rows("SELECT count(*), count(DISTINCT k) FROM t") == [(30000, 30000)]


@pytest.mark.parametrize("inlet, row", [("rows_in (k)", "{}"), ("lines_in", '{{"k": {}}}')])
def test_memory_does_not_grow_with_the_rows(conn, inlet, row):
    def peak_after(count):
        with conn.transaction(force_rollback=True):
            copy(conn, f"{inlet} FROM STDIN", "".join(row.format(i % 999) + "\n" for i in range(count)))
            status = open(f"/proc/{conn.pid}/status").read()
            return int(status.split("VmHWM:")[1].split()[0]) * 1024

    small = peak_after(30_000)
    assert peak_after(400_000) - small < 4 << 20
