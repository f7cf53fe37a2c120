"""A stream beside what else happens to its target: DDL, triggers and indexes."""

import psycopg
import pytest

from ledgers import LOG, claim, claim_range, create, is_new, problems
from pgcluster import in_thread, wait_until_blocked

REFUSED = psycopg.errors.FeatureNotSupported


@pytest.mark.parametrize(
    "change",
    [
        "t ALTER k TYPE text USING lower(k)",
        "t ALTER k TYPE varchar USING k || '!'",
        "t ALTER k TYPE text USING other",
        "t ALTER k TYPE text USING k::varchar(1)",
        "t ADD more int, ALTER k TYPE int USING length(k)",
        "parent ALTER k TYPE text USING lower(k)",
    ],
)
def test_a_using_that_the_known_keys_would_miss_is_refused(conn, change):
    conn.execute("CREATE TABLE t (k text, other text); INSERT INTO t VALUES ('Ann', 'x')")
    if change.startswith("parent"):
        conn.execute("CREATE TABLE parent (LIKE t); ALTER TABLE t INHERIT parent")
    create(conn, "'t', '{k}'")
    with pytest.raises(REFUSED, match='in the key of stream "s"'):
        conn.execute(f"ALTER TABLE {change}")
    assert claim(conn, "Ann", "ann") == [False, True]


@pytest.mark.parametrize("using", ["k::int", "CAST(t.k AS integer)", "(k)::pg_catalog.int4"])
def test_a_using_that_only_casts_is_followed(conn, using):
    conn.execute("CREATE TABLE t (k text, other text); INSERT INTO t VALUES ('007')")
    create(conn, "'t', '{k}'")
    conn.execute(f"ALTER TABLE t ALTER k TYPE int USING {using}, ALTER other TYPE int USING 5")
    assert claim(conn, 7, 8) == [False, True]


def test_a_cast_to_a_type_on_the_users_path_is_followed(conn):
    conn.execute("CREATE EXTENSION citext; CREATE TABLE t (k text); INSERT INTO t VALUES ('Ann')")
    create(conn, "'t', '{k}'")
    conn.execute("ALTER TABLE t ALTER k TYPE citext USING k::citext")
    assert claim(conn, "ANN") == [False]


@pytest.fixture
def partitioned(conn):
    conn.execute(
        """CREATE TABLE t (k bigint, part int, body jsonb) PARTITION BY LIST (part);
           CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0);
           CREATE TABLE middle PARTITION OF t FOR VALUES IN (2) PARTITION BY LIST (part);
           CREATE TABLE late (body jsonb, gone int, part int, k bigint);
           ALTER TABLE late DROP gone"""
    )
    create(conn, "'t', '{k}', 'body', on_mismatch => 'error'")


@pytest.mark.parametrize(
    "part, attach",
    [
        (1, "ALTER TABLE t ATTACH PARTITION late FOR VALUES IN (1)"),
        (2, "ALTER TABLE middle ATTACH PARTITION late DEFAULT"),
        (
            1,
            """CREATE TABLE tree (LIKE t) PARTITION BY LIST (k);
               ALTER TABLE tree ATTACH PARTITION late DEFAULT;
               ALTER TABLE t ATTACH PARTITION tree DEFAULT""",
        ),
    ],
)
def test_the_keys_of_an_attached_table_are_learned(conn, partitioned, part, attach):
    claim_range(conn, 1, 10)
    conn.execute(
        "INSERT INTO late SELECT '5', %s, nullif(i / 2, 0) FROM generate_series(0, 50000) i", [part]
    )
    with conn.transaction(force_rollback=True):
        conn.execute(attach)
    assert claim(conn, 11) == [True]
    conn.execute(attach)
    assert claim_range(conn, 1, 25001) == 1
    assert not conn.value("SELECT ingest_once(20, '5', 's')")
    with pytest.raises(psycopg.Error, match="another payload"):
        conn.execute("SELECT ingest_once(20, '6', 's')")
    assert problems(conn) == []


@pytest.mark.parametrize("target, stream", [("t", "s"), ("advisory_ingest.events", "default")])
def test_the_keys_of_a_new_inheritance_child_are_learned(conn, target, stream):
    conn.execute("CREATE TABLE t (key text)")
    create(conn, "'t', '{key}'")
    conn.execute(f"CREATE TABLE child (LIKE {target} INCLUDING ALL); INSERT INTO child VALUES ('a')")
    conn.execute(f"ALTER TABLE child INHERIT {target}")
    assert conn.value("SELECT claim_batch('{a,b}', %s)", [stream]) == [False, True]


def test_an_attach_holds_up_only_the_writers_of_its_keys(db, conn, partitioned):
    conn.execute("INSERT INTO late VALUES ('1', 1, 1)")
    admin, writer = db.connect(autocommit=False), db.connect()
    admin.execute("ALTER TABLE t ATTACH PARTITION late FOR VALUES IN (1)")
    send = "SELECT ingest_rows(jsonb_build_object('k', %s::int, 'part', 0, 'body', 1), 's')"
    assert writer.value(send, [2]) == [True]
    answer = in_thread(writer.value, send, [1])
    wait_until_blocked(conn, writer)
    admin.commit()
    assert answer.result() == [False]


def test_a_tables_owner_attaches_to_the_target_of_anothers_stream(db, conn, partitioned):
    conn.execute(
        """CREATE ROLE keeper LOGIN; ALTER TABLE t OWNER TO keeper; ALTER TABLE late OWNER TO keeper;
           INSERT INTO late VALUES ('1', 1, 1)"""
    )
    keeper = db.connect(user="keeper")
    keeper.execute("ALTER TABLE t ATTACH PARTITION late FOR VALUES IN (1)")
    assert claim(conn, 1) == [False]


def test_a_foreign_partition_is_refused(conn, partitioned):
    conn.execute(
        """CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
           CREATE FOREIGN TABLE remote PARTITION OF t FOR VALUES IN (5) SERVER far"""
    )
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="foreign table"):
        claim(conn, 1)
    conn.execute("ALTER TABLE t DETACH PARTITION remote")
    with pytest.raises(psycopg.errors.WrongObjectType, match="foreign table"):
        conn.execute("ALTER TABLE t ATTACH PARTITION remote DEFAULT")


def create_claiming_trigger(conn, key, options=""):
    conn.execute(
        f"""CREATE TABLE t (k int);
            CREATE FUNCTION only_new() RETURNS trigger LANGUAGE plpgsql
                AS $$BEGIN RETURN CASE WHEN claim_once({key}, 's') THEN NEW END; END$$;
            CREATE TRIGGER only_new BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION only_new()"""
    )
    create(conn, f"'t', '{{k}}' {options}")


@pytest.mark.parametrize("options", ["", ", on_error => 'reject'"])
@pytest.mark.parametrize("rows", ['{"k": 1}', '[{"k": 1}, {"k": 2}]'])
def test_a_trigger_that_claims_the_rows_own_key_loses_no_event(conn, rows, options):
    create_claiming_trigger(conn, "NEW.k", options)
    with pytest.raises(REFUSED, match="inserting its row"):
        conn.execute("SELECT ingest_rows(%s, 's')", [rows])
    assert conn.column("INSERT INTO t VALUES (1), (1), (2) RETURNING k") == [1, 2]


def test_a_trigger_may_claim_other_keys(conn):
    create_claiming_trigger(conn, "-NEW.k")
    assert conn.value("SELECT ingest_batch('{1,2}', '{NULL,NULL}', 's')") == [True, True]
    assert conn.column("TABLE t") == [1, 2]


def test_a_unique_index_with_a_looser_equality_spends_no_key(conn):
    conn.execute("CREATE TABLE t (k text); CREATE UNIQUE INDEX loose ON t (k bpchar_ops)")
    create(conn, "'t', '{k}'")
    assert conn.value("SELECT ingest_once('ann', NULL, 's')")
    with pytest.raises(psycopg.errors.UniqueViolation):
        conn.execute("SELECT ingest_once('ann ', NULL, 's')")
    conn.execute("DROP INDEX loose; CREATE UNIQUE INDEX ON t (k text_pattern_ops)")
    conn.execute("INSERT INTO t VALUES ('direct')")
    assert conn.value("SELECT ingest_batch(ARRAY['ann ', 'direct'], '{NULL,NULL}', 's')") == [True, False]


def test_a_trigger_on_the_log_is_refused_and_not_passed_over(conn):
    create(conn)
    conn.execute(
        f"""CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RETURN NULL; END$$;
            CREATE TRIGGER audit AFTER INSERT ON {LOG} FOR EACH ROW EXECUTE FUNCTION audit()"""
    )
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="no trigger"):
        claim(conn, 1)


def test_a_conflict_under_another_collation_is_an_error_and_uses_up_no_key(conn, icu):
    conn.execute(
        "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);"
        "CREATE TABLE t (k text PRIMARY KEY);"
        "CREATE UNIQUE INDEX ON t (k COLLATE blind)"
    )
    create(conn, "'t', '{k}'")
    assert conn.value("SELECT ingest_once('bob', NULL, 's')")
    with pytest.raises(psycopg.errors.UniqueViolation):
        conn.execute("SELECT ingest_once('Bob', NULL, 's')")
    assert is_new(conn, "Bob")


@pytest.mark.parametrize(
    ("index", "answer"),
    [
        ("ALTER TABLE t ADD UNIQUE (k), ADD UNIQUE (k) DEFERRABLE", True),
        ("""CREATE UNIQUE INDEX ON t (k COLLATE "C"); INSERT INTO t VALUES ('k')""", False),
    ],
)
def test_unusual_unique_indexes_on_the_key_block_no_event(conn, index, answer):
    conn.execute("CREATE TABLE t (k text)")
    create(conn, "'t', '{k}'")
    conn.execute(index)
    assert conn.value("SELECT ingest_once('k', NULL, 's')") == answer


def test_a_target_that_was_made_unlogged_is_refused(conn):
    conn.execute("CREATE TABLE t (k int); SELECT advisory_ingest.create_stream('s', 't', '{k}')")
    conn.execute("ALTER TABLE t SET UNLOGGED")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="is unlogged"):
        conn.execute("SELECT ingest_once(1, NULL, 's')")
    conn.execute("ALTER TABLE t SET LOGGED")
    assert conn.value("SELECT ingest_once(1, NULL, 's')")
