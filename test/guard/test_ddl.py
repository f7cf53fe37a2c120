"""A guard holds through DDL, or refuses it, and its state never claims more than is known."""

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked

PLAIN = "CREATE TABLE t (id serial, k text, part int DEFAULT 0)"
PARTITIONED = f"""{PLAIN} PARTITION BY LIST (part);
    CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0);
    CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1)"""
both_tables = pytest.mark.parametrize("table", [PLAIN, PARTITIONED], ids=["plain", "partitioned"])
CLEAN_UP = "CALL advisory_ingest.remove_duplicates('t_k')"
STATE = "SELECT state FROM advisory_ingest.guards"


def guard(key="(k)", mode="error"):
    return f"CREATE INDEX t_k ON t {key}; SELECT advisory_ingest.guard_unique('t_k', '{mode}')"


def function(result, language="sql", name="norm"):
    body = f"SELECT {result}" if language == "sql" else f"BEGIN RETURN {result}; END"
    return f"""CREATE OR REPLACE FUNCTION public.{name}(k text) RETURNS text IMMUTABLE
               LANGUAGE {language} AS $${body}$$"""


@both_tables
@pytest.mark.parametrize("reindex", ["INDEX t_k", "INDEX CONCURRENTLY t_k", "TABLE t"])
@pytest.mark.parametrize("key", ["(norm(k))", "(k) WHERE norm(k) = 'ann'"])
def test_an_old_connection_follows_a_replaced_function(db, conn, table, reindex, key):
    conn.execute(f"{function('k')}; {table}; {guard(key)}")
    conn.execute("""SELECT get_or_create_id('t', 'ann'); DELETE FROM t""")
    db.execute(function("lower(k)"))
    db.execute(f"REINDEX {reindex}")
    db.execute("SELECT advisory_ingest.map_guard('t_k')")

    first = conn.value("INSERT INTO t (k) VALUES ('Ann') RETURNING id")
    for writer in conn, db:
        with pytest.raises(errors.UniqueViolation):
            writer.execute("INSERT INTO t (k, part) VALUES ('Ann', 1)")
        assert writer.value("SELECT get_or_create_id('t', 'Ann')") == first


@both_tables
@pytest.mark.parametrize("languages", [("plpgsql", "sql"), ("sql", "plpgsql")], ids="-".join)
def test_a_function_changes_its_language(db, conn, table, languages):
    # A subquery keeps it from being inlined.
    conn.execute(f"{function('(SELECT lower(k))', languages[0])}; {table}; {guard('(norm(k))')}")
    for number, language in enumerate(languages * 2):
        db.execute(function("(SELECT lower(k))", language))
        conn.execute("INSERT INTO t (k) VALUES (%s)", [f"Ann {number}"])
        assert conn.value("SELECT get_or_create_id('t', 'ANN 0')") == 1


CHILDREN = [
    "CREATE TABLE child () INHERITS (t)",
    "CREATE TABLE child (LIKE t); ALTER TABLE child INHERIT t",
    "CREATE SCHEMA s; SET LOCAL search_path = s, public; CREATE TABLE t () INHERITS (t); RESET search_path",
    "CREATE SCHEMA s CREATE TABLE child () INHERITS (public.t)",
    "CREATE FOREIGN TABLE child () INHERITS (t) SERVER nowhere",
    """CREATE FOREIGN TABLE child (id int NOT NULL, k text, part int) SERVER nowhere;
       ALTER FOREIGN TABLE child INHERIT t""",
]


@pytest.mark.parametrize("child", CHILDREN)
@pytest.mark.parametrize("guard_first", [True, False])
def test_inheritance_children_are_refused(conn, child, guard_first):
    conn.execute(
        f"""{PLAIN}; CREATE FOREIGN DATA WRAPPER nothing;
            CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing"""
    )
    conn.execute(guard() if guard_first else child)
    with pytest.raises(errors.FeatureNotSupported) as raised:
        conn.execute(child if guard_first else guard())
    assert "stream" in raised.value.diag.message_hint


def test_a_child_that_came_without_an_event_shows(conn):
    """As TimescaleDB makes a chunk, with copies of the table's triggers."""
    conn.execute(f"{PLAIN}; {guard()}")
    conn.execute(CLEAN_UP)
    conn.execute(
        """ALTER EVENT TRIGGER advisory_ingest_before DISABLE;
           CREATE TABLE chunk () INHERITS (t)"""
    )
    assert conn.value(STATE) == "broken"
    for trigger in conn.column("SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = 't'::regclass"):
        conn.execute(trigger.replace("ON public.t", "ON chunk"))
    with pytest.raises(errors.FeatureNotSupported, match="inheritance"):
        conn.execute("INSERT INTO chunk (k) VALUES ('a')")
    with pytest.raises(errors.FeatureNotSupported, match="inheritance"):
        conn.execute(CLEAN_UP)


@both_tables
@pytest.mark.parametrize("key", ["(k)", "((k::text))", "(part) WHERE length(k::char(9)) = 1"])
@pytest.mark.parametrize("change", ["int USING k::int", "text USING ltrim(k, '0')"])
def test_a_new_type_must_not_make_keys_equal(conn, table, key, change):
    conn.execute(f"{table}; INSERT INTO t (k) VALUES ('1'), ('01'); {guard(key)}")
    with pytest.raises(errors.UniqueViolation, match='"t_k"'):
        conn.execute(f"ALTER TABLE t ALTER k TYPE {change}")
    conn.execute("DELETE FROM t WHERE k = '01'")
    conn.execute(f"ALTER TABLE t ALTER k TYPE {change}")


def test_old_duplicates_survive_a_new_type_and_new_ones_do_not(db, conn):
    conn.execute(f"{PLAIN}; INSERT INTO t (k) VALUES ('1'), ('1'), ('2'); {guard()}")
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    db.execute("INSERT INTO t (k) VALUES ('02')")
    with pytest.raises(errors.UniqueViolation):
        conn.execute("ALTER TABLE t ALTER k TYPE int USING k::int")
    conn.execute("ROLLBACK; DELETE FROM t WHERE k = '02'")
    conn.execute("ALTER TABLE t ALTER k TYPE int USING k::int")
    assert conn.column("SELECT k FROM t ORDER BY k") == [1, 1, 2]


@pytest.mark.parametrize(
    "kind, key, rows, change",
    [
        ("text", "(k)", "a a b c", "text USING CASE WHEN id > 2 THEN 'b' ELSE id::text END"),
        ("numeric", "(k)", "1 1.0 2.51 2.52", "varchar(3) USING k::varchar(3)"),
        ("text", "(k) WHERE length(k) <> 4 AND k <> 'aaa'", "aaaaa aaaaa 1000 1001", "text USING k::varchar(3)"),
    ],
    ids=["using", "equal but not identical", "predicate"],
)
def test_a_new_type_that_parts_old_duplicates_must_not_make_new_ones(conn, kind, key, rows, change):
    conn.execute(f"CREATE TABLE t (id serial, k {kind}); INSERT INTO t (k) SELECT string_to_table('{rows}', ' ')::{kind}")
    conn.execute(guard(key))
    with pytest.raises(errors.UniqueViolation):
        conn.execute(f"ALTER TABLE t ALTER k TYPE {change}")


@pytest.mark.parametrize("which", ["min", "max"])
def test_a_guards_triggers_keep_their_names(conn, which):
    conn.execute(f"{PLAIN}; {guard()}")
    name = conn.value(f"SELECT {which}(tgname::text) FROM pg_trigger WHERE tgrelid = 't'::regclass")
    with pytest.raises(errors.FeatureNotSupported, match='guard "t_k"'):
        conn.execute(f'ALTER TRIGGER "{name}" ON t RENAME TO other')


def test_a_new_type_must_not_rename_the_guarded_index_of_a_partition(conn):
    conn.execute(
        f"""{PARTITIONED}; CREATE INDEX ON t (k); ALTER INDEX t0_k_idx RENAME TO own;
            SELECT advisory_ingest.guard_unique('own')"""
    )
    with pytest.raises(errors.DependentObjectsStillExist):
        conn.execute("ALTER TABLE t ALTER k TYPE varchar")


@pytest.mark.parametrize("kind, value", [("pair", "{}"), ("pair[]", "ARRAY[{}]"), ("wrapped", "ROW({})::wrapped")])
def test_a_dropped_attribute_of_the_key_makes_it_unchecked(conn, kind, value):
    conn.execute(
        f"""CREATE TYPE pair AS (a int, b int); CREATE TYPE wrapped AS (p pair); CREATE TABLE t (k {kind});
            INSERT INTO t SELECT {value.format('(1, n)::pair')} FROM generate_series(1, 2) n; {guard()}"""
    )
    conn.execute(CLEAN_UP)
    assert conn.value(STATE) == "clean"
    conn.execute("ALTER TYPE pair DROP ATTRIBUTE b")
    assert conn.value(STATE) == "unchecked"


def test_no_state_is_kept_in_a_comment(conn):
    conn.execute(f"{PLAIN}; {guard()}")
    conn.execute(CLEAN_UP)
    assert conn.column("SELECT description FROM pg_description WHERE classoid = 'pg_trigger'::regclass") == []
    conn.execute("TRUNCATE advisory_ingest.clean_ups")
    assert conn.value(STATE) == "unchecked"


def test_a_typed_table_is_checked_too(conn):
    conn.execute(
        f"""CREATE TYPE price AS (k numeric); CREATE TABLE t OF price;
            INSERT INTO t VALUES (1.1), (1.2); {guard()}"""
    )
    with pytest.raises(errors.UniqueViolation):
        conn.execute("ALTER TYPE price ALTER ATTRIBUTE k TYPE int CASCADE")


def test_a_new_collation_must_not_make_keys_equal(conn, icu):
    conn.execute(
        f"""CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
            {PLAIN}; INSERT INTO t (k) VALUES ('a'), ('A'); {guard()}"""
    )
    with pytest.raises(errors.UniqueViolation):
        conn.execute("ALTER TABLE t ALTER k TYPE text COLLATE blind")


def test_a_wider_varchar_that_loses_its_collation_is_checked(conn, icu):
    conn.execute(
        f"""CREATE TABLE t (k varchar(5) COLLATE "tr-x-icu"); INSERT INTO t VALUES ('I'), ('i');
            {guard('(lower(k))')}"""
    )
    with pytest.raises(errors.UniqueViolation):
        conn.execute("ALTER TABLE t ALTER k TYPE varchar(9)")


def test_a_new_expression_must_not_make_keys_equal(conn):
    if conn.info.server_version < 170000:
        pytest.skip("SET EXPRESSION came with PostgreSQL 17")
    conn.execute(
        f"""CREATE TABLE t (raw text, k text GENERATED ALWAYS AS (raw) STORED);
            INSERT INTO t VALUES ('a'), ('A'); {guard()}"""
    )
    with pytest.raises(errors.UniqueViolation):
        conn.execute("ALTER TABLE t ALTER k SET EXPRESSION AS (lower(raw))")


def test_a_wider_varchar_reads_no_rows(conn):
    conn.execute(f"CREATE TABLE t (k varchar(5), n varchar(5)); INSERT INTO t VALUES ('a'); {guard()}")
    read = "SELECT pg_stat_get_xact_tuples_returned('t'::regclass)"
    with conn.transaction():
        before = conn.value(read)
        conn.execute("ALTER TABLE t ALTER k TYPE varchar(9), ALTER n TYPE text")
        assert conn.value(read) == before


@pytest.mark.parametrize(
    "table, switched", [(PLAIN, "t"), (PARTITIONED, "t"), (PARTITIONED, "t0")], ids=["plain", "parent", "partition"]
)
def test_triggers_that_have_been_off_make_it_unchecked(conn, table, switched):
    conn.execute(f"{table}; {guard()}")
    conn.execute(CLEAN_UP)
    assert conn.value(STATE) == "clean"
    conn.execute(f"ALTER TABLE {switched} DISABLE TRIGGER USER")
    conn.execute("INSERT INTO t (k) VALUES ('a'), ('a')")
    conn.execute(f"ALTER TABLE {switched} ENABLE TRIGGER USER")
    assert conn.value(STATE) == "unchecked"

    conn.execute(f"ALTER TABLE {switched} DISABLE TRIGGER USER")
    conn.execute(CLEAN_UP)
    conn.execute("INSERT INTO t (k) VALUES ('a')")
    conn.execute(f"ALTER TABLE {switched} ENABLE TRIGGER USER")
    assert conn.value(STATE) == "unchecked"


def test_triggers_that_are_off_during_a_clean_up_leave_it_unchecked(db, conn):
    conn.execute(f"{PARTITIONED}; INSERT INTO t (k) VALUES ('a'), ('a'); {guard()}")
    blocker, cleaner = db.connect(), db.connect()
    blocker.execute("BEGIN; LOCK ONLY t IN SHARE MODE")
    cleaning = in_thread(cleaner.execute, CLEAN_UP)
    wait_until_blocked(conn, cleaner)
    blocker.execute(
        """ALTER TABLE t1 DISABLE TRIGGER USER; INSERT INTO t1 (k, part) VALUES ('b', 1), ('b', 1);
           ALTER TABLE t1 ENABLE TRIGGER USER; COMMIT"""
    )
    cleaning.result()
    assert conn.value(STATE) == "unchecked"


@both_tables
@pytest.mark.parametrize("replaced", ["norm", "helper"])
def test_a_replaced_function_makes_it_unchecked(conn, table, replaced):
    conn.execute(
        f"""{function('k', name='helper')}; {function('public.helper(k)', 'plpgsql')};
            {table}; {guard('(norm(k))')}; INSERT INTO t (k) VALUES ('a'), ('A')"""
    )
    conn.execute(CLEAN_UP)
    assert conn.value(STATE) == "clean"
    conn.execute(function("lower(k)", name=replaced))
    conn.execute("REINDEX INDEX t_k")
    assert conn.value(STATE) == "unchecked"


def test_routine_upkeep_leaves_it_clean(conn):
    conn.execute(f"{PARTITIONED}; {guard('(lower(k))')}")
    for statement in [
        CLEAN_UP,
        "REINDEX INDEX t_k",
        "VACUUM FULL t",
        "CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2)",
        "ALTER INDEX t_k RENAME TO other",
    ]:
        conn.execute(statement)
    assert conn.value(STATE) == "clean"


@pytest.mark.parametrize(
    "table, switched", [(PLAIN, "t"), (PARTITIONED, "t"), (PARTITIONED, "t0")], ids=["plain", "parent", "partition"]
)
def test_a_rename_leaves_a_disabled_guard_off(conn, table, switched):
    conn.execute(f"{table}; {guard()}; ALTER TABLE {switched} DISABLE TRIGGER USER")
    states = "SELECT tgrelid, tgname, tgenabled FROM pg_trigger WHERE tgname ~ '^~guard' ORDER BY 1, 2"
    before = conn.rows(states)
    conn.execute("ALTER INDEX t_k RENAME TO other")
    assert conn.rows(states) == before
    conn.execute(f"ALTER TABLE {switched} ENABLE TRIGGER USER")
    with pytest.raises(errors.UniqueViolation, match='"other"'):
        conn.execute("INSERT INTO t (k) VALUES ('a'), ('a')")


@both_tables
def test_a_guarded_table_becomes_a_partition_of_one_with_its_old_names(db, conn, table):
    conn.execute(
        f"""{table}; {guard()}; INSERT INTO t (k) VALUES ('a');
            ALTER TABLE t RENAME TO old; ALTER INDEX t_k RENAME TO old_k;
            CREATE TABLE t (LIKE old INCLUDING DEFAULTS) PARTITION BY RANGE (part); {guard()};
            CREATE TABLE new PARTITION OF t FOR VALUES FROM (5) TO (9);
            ALTER TABLE t ATTACH PARTITION old FOR VALUES FROM (0) TO (5)"""
    )
    copy = db.cluster.create_database("copy", extension=False)
    copy.run("psql", "-X", "--set=ON_ERROR_STOP=on", input=db.run("pg_dump"))
    for each in conn, copy:
        assert each.rows(STATE) == [("unchecked",)] * 2
        each.execute("INSERT INTO t (k) VALUES ('b')")
        for part in 0, 5:
            with pytest.raises(errors.UniqueViolation):
                each.execute(f"INSERT INTO t (k, part) VALUES ('a', {part})")


def test_a_key_in_a_half_detached_partition_is_refused(db, conn):
    conn.execute(f"{PARTITIONED}; {guard(mode='skip')}; INSERT INTO t (k, part) VALUES ('a', 1)")
    assert conn.value("SELECT get_or_create_id('t', 'a')") == 1
    reader, admin = db.connect(autocommit=False), db.connect()
    reader.execute("TABLE t")
    detaching = in_thread(admin.execute, "ALTER TABLE t DETACH PARTITION t1 CONCURRENTLY")
    wait_until_blocked(conn, admin)
    admin.cancel()
    with pytest.raises(errors.QueryCanceled):
        detaching.result()
    reader.commit()

    for statement in ["SELECT get_or_create_id('t', 'a')", "INSERT INTO t (k) VALUES ('a')"]:
        with pytest.raises(errors.UniqueViolation):
            conn.execute(statement)
    admin.execute("ALTER TABLE t DETACH PARTITION t1 FINALIZE")
    assert conn.value("SELECT get_or_create_id('t', 'a')") > 1


@pytest.mark.parametrize("spelling", ["a", "A"])
def test_a_late_trigger_takes_the_key_of_a_row_that_is_moving(conn, spelling):
    conn.execute(
        f"""{PARTITIONED}; {guard()}; INSERT INTO t (k) VALUES ('a');
            CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN
                IF NEW.part = 1 THEN
                    INSERT INTO t (k) VALUES ('{spelling}');
                END IF;
                NEW.k := lower(NEW.k);
                RETURN NEW;
            END $$;
            CREATE TRIGGER "~~" BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION meddle()"""
    )
    with pytest.raises(errors.UniqueViolation):
        conn.execute("UPDATE t SET part = 1")
