"""A stream or counter is part of the schema: it is dumped with it, and follows DDL as it does."""

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked
from shop import Shop, create_roles

PSQL = ["psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1"]
STREAM_TABLES = "SELECT relname FROM pg_class WHERE relname ~ '^(stream_s_|s_rejects)'"


def copy_of(db, *options):
    copy = db.cluster.create_database("copy", extension=False)
    copy.run(*PSQL, input=db.run("pg_dump", *options))
    return copy


def schema_of(db):
    lines = db.run("pg_dump", "--schema-only").splitlines()
    return [line for line in lines if "restrict " not in line]


@pytest.mark.parametrize("altered", [False, True])
def test_a_dump_of_the_schema_gives_everything_empty(db, altered):
    settings = Shop.open(db, altered=altered).settings
    copy = copy_of(db, "--schema-only")
    assert schema_of(copy) == schema_of(db)
    Shop(settings).trade(copy)


def test_a_dump_as_rails_makes_it(db):
    db.execute(
        """CREATE TABLE t (k int); SELECT advisory_ingest.create_stream('s', 't', '{k}');
           SELECT ingest_once(1, NULL, 's')"""
    )
    copy = copy_of(db, "--schema-only", "--no-privileges", "--no-owner")
    copy.execute("SELECT advisory_ingest.create_stream('s', 't', '{k}', if_not_exists => true)")
    assert copy.value("SELECT ingest_batch('{1,1}', '{NULL,NULL}', 's')") == [True, False]


@pytest.mark.parametrize("empty", ["TRUNCATE {} CASCADE", "DELETE FROM {}"])
def test_every_table_is_emptied(db, conn, empty):
    settings = Shop.open(db, altered=True).settings
    tables = conn.column(
        "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND oid >= 16384"
    )
    for table in tables:
        conn.execute(empty.format(table))
    Shop(settings).trade(db)


@pytest.mark.parametrize("style", ["sql_standard", "iso_8601", "postgres_verbose"])
def test_odd_names_and_settings_come_through_a_dump(db, conn, style):
    name, column = "a'b\\=\"é\n", "c'\\,=\"{}"
    conn.execute(f"""SET IntervalStyle = {style}; CREATE TABLE t ("c'\\,=""{{}}" text, "NULL" int)""")
    conn.execute(
        "SELECT advisory_ingest.create_stream(%s, 't', %s, remember => '+2 days -1 hour',"
        " columns => ARRAY['NULL'])",
        [name, [column]],
    )
    shown = "SELECT name, key, columns, remember = '47 hours' FROM advisory_ingest.streams"
    assert (name, [column], ["NULL"], True) in copy_of(db).rows(shown)


def test_changes_to_the_table_of_events_are_followed_and_restored(db, conn):
    create_roles(db.cluster)
    conn.execute(
        """ALTER TABLE advisory_ingest.events ADD source text DEFAULT 'web';
           ALTER TABLE advisory_ingest.events RENAME key TO id;
           CREATE INDEX by_time ON advisory_ingest.events (ingested_at);
           ALTER TABLE advisory_ingest.events ENABLE ROW LEVEL SECURITY;
           GRANT SELECT ON advisory_ingest.events TO reader;
           SELECT ingest_once('a', '1')"""
    )
    copy = copy_of(db)
    assert schema_of(copy) == schema_of(db)
    assert copy.value("SELECT ingest_batch('{a,b}', '{1,2}')") == [False, True]
    assert copy.rows("SELECT id, source FROM advisory_ingest.events") == [("a", "web"), ("b", "web")]
    assert copy.connect(user="reader").rows("TABLE advisory_ingest.events") == []


def test_the_table_of_events_can_move_but_not_go(db, conn):
    with pytest.raises(errors.DependentObjectsStillExist, match="default stream"):
        conn.execute("DROP TABLE advisory_ingest.events")
    conn.execute("ALTER TABLE advisory_ingest.events SET SCHEMA public; SELECT ingest_once('a')")
    copy = copy_of(db)
    assert schema_of(copy) == schema_of(db)
    assert copy.value("SELECT ingest_batch('{a,b}', '{1,2}')") == [False, True]
    copy.execute("DROP EXTENSION advisory_ingest")
    assert copy.rows("SELECT key FROM events") == [("a",), ("b",)]


USES = {
    "events": "SELECT ingest_once('k')",
    "counter_default_shards": "SELECT sharded_incr('p', 'r')",
    "default_rejects": "SELECT advisory_ingest.alter_stream('default', on_error => 'reject'),"
    " ingest_once('k', '{')",
}


@pytest.mark.parametrize("table", USES)
def test_only_cascade_drops_rows_with_the_extension(db, conn, table):
    conn.execute(USES[table])
    with pytest.raises(errors.DependentObjectsStillExist, match=f"{table} has rows"):
        conn.execute("DROP EXTENSION advisory_ingest")
    assert len(conn.rows(f"TABLE advisory_ingest.{table}")) == 1
    conn.execute("DROP EXTENSION advisory_ingest CASCADE; CREATE EXTENSION advisory_ingest")


def test_a_row_that_is_on_its_way_in_stops_the_drop_of_the_extension(db, conn):
    writer, admin = db.connect(autocommit=False), db.connect()
    admin.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    writer.execute("SELECT ingest_once('k')")
    drop = in_thread(admin.execute, "DROP EXTENSION advisory_ingest")
    wait_until_blocked(conn, admin)
    writer.commit()
    with pytest.raises(errors.DependentObjectsStillExist):
        drop.result()


@pytest.mark.parametrize(
    "before", ["SELECT 1", "SELECT claim_once('k'); SET check_function_bodies = off"]
)
def test_the_default_stream_gives_way_only_to_a_restore_and_only_if_unused(conn, before):
    conn.execute(before)
    with pytest.raises(errors.DuplicateTable):
        conn.execute("CREATE TABLE advisory_ingest.events (key text)")


@pytest.mark.parametrize("table", ["stream_default_log", "counter_default_shards"])
def test_the_defaults_keep_their_tables(conn, table):
    with pytest.raises(errors.DependentObjectsStillExist, match="default"):
        conn.execute(f"DROP TABLE advisory_ingest.{table} CASCADE")


@pytest.fixture(params=["REPEATABLE READ", "SERIALIZABLE"])
def older(db, conn, request):
    """A transaction that is older than the stream s."""
    conn.execute("CREATE TABLE t (k int, body jsonb, other int); INSERT INTO t VALUES (1)")
    connection = db.connect()
    connection.execute(f"BEGIN ISOLATION LEVEL {request.param}; SELECT 1")
    conn.execute(
        """SELECT advisory_ingest.create_stream(
               's', 't', '{k}', 'body', on_error => 'reject', columns => '{other}')"""
    )
    return connection


def test_an_older_transaction_cannot_drop_the_key(older):
    with pytest.raises(errors.DependentObjectsStillExist):
        older.execute("ALTER TABLE t DROP k")


def test_an_older_transaction_drops_the_stream_with_its_target(conn, older):
    older.execute("DROP TABLE t; COMMIT")
    assert conn.rows(STREAM_TABLES) == []


def test_an_older_transaction_changes_the_columns(conn, older):
    older.execute(
        """ALTER TABLE t RENAME k TO id; ALTER TABLE t ALTER id TYPE bigint, DROP other, DROP body;
           SELECT advisory_ingest.alter_stream('s', on_mismatch => 'error'); COMMIT"""
    )
    assert conn.rows(
        """SELECT key, key_types, payload, columns, on_mismatch
           FROM advisory_ingest.streams WHERE name = 's'"""
    ) == [(["id"], ["bigint"], None, [], "error")]
    assert conn.value("SELECT claim_batch('{1,5000000000}', 's')") == [False, True]


def test_a_rename_and_a_change_of_settings_both_count(db, conn):
    conn.execute("CREATE TABLE t (k int); SELECT advisory_ingest.create_stream('s', 't', '{k}')")
    renamer, changer = db.connect(autocommit=False), db.connect()
    renamer.execute("ALTER TABLE t RENAME k TO id")
    change = in_thread(changer.execute, "SELECT advisory_ingest.alter_stream('s', '1 day')")
    wait_until_blocked(conn, changer)
    renamer.commit()
    change.result()
    shown = "SELECT key, remember::text FROM advisory_ingest.streams WHERE name = 's'"
    assert conn.rows(shown) == [(["id"], "1 day")]


def test_writers_go_on_beside_a_change_of_settings(db, conn):
    writer, admin = db.connect(autocommit=False), db.connect(autocommit=False)
    write = "SET lock_timeout = '10 s'; SELECT ingest_once(random()::text), sharded_incr(1, random()::text)"
    writer.execute(write)
    admin.execute(
        """SET lock_timeout = '10 s';
           SELECT advisory_ingest.alter_stream('default', '1 day', on_mismatch => 'error'),
                  advisory_ingest.alter_counter('default', 2)"""
    )
    conn.execute(write)
    admin.commit()
    assert writer.value("SELECT ingest_once('k', '1')")
    with pytest.raises(errors.Error, match="another payload"):
        writer.execute("SELECT ingest_once('k', '2')")


@pytest.mark.parametrize("missing", ["log", "target"])
def test_a_stream_that_is_half_restored_takes_no_event_and_can_be_dropped(conn, missing):
    conn.execute("CREATE TABLE t (k int); SELECT advisory_ingest.create_stream('s', 't', '{k}')")
    conn.execute(f"DROP TRIGGER {missing} ON advisory_ingest.stream_s_pages")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="restore"):
        conn.execute("SELECT claim_once(1, 's')")
    conn.execute("SELECT advisory_ingest.drop_stream('s')")
    assert conn.rows(STREAM_TABLES) == []


@pytest.mark.parametrize(
    "view, lock, size",
    [
        ("streams", "LOCK advisory_ingest.stream_default_log", "log_bytes"),
        ("streams", "REINDEX INDEX advisory_ingest.stream_default_pages_idx", "index_bytes"),
        ("counters", "TRUNCATE advisory_ingest.counter_default_log", "log_bytes"),
    ],
)
def test_the_views_wait_for_no_lock(db, conn, view, lock, size):
    holder = db.connect(autocommit=False)
    holder.execute(f"{lock}; LOCK advisory_ingest.events, advisory_ingest.counter_default_shards")
    conn.execute("SET lock_timeout = '10 s'")
    shown = f"SELECT name, state, {size} FROM advisory_ingest.{view}"
    assert conn.rows(shown) == [("default", "locked", None)]
    holder.rollback()
    assert None not in conn.rows(shown)[0]


def test_upkeep_keeps_no_lock_and_reads_as_much_for_each_of_many_streams(conn):
    def catalog_rows_read(statement):
        read = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
                  WHERE relname ~ '^pg_(trigger|depend)'"""
        with conn.transaction():
            before = conn.value(read)
            conn.execute(statement)
            return conn.value(read) - before

    verify = "SELECT advisory_ingest.verify(name) FROM advisory_ingest.streams"
    work = []
    for first in (0, 40):
        conn.execute(
            """SELECT advisory_ingest.create_stream('s' || n, remember => '1 day')
               FROM generate_series(%s::int, %s + 39) n""",
            [first, first],
        )
        work.append(catalog_rows_read(f"CALL advisory_ingest.prune(); {verify}"))
    assert work[1] / work[0] < 2.2

    with conn.transaction():
        assert conn.rows(verify) == []
        assert conn.value("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()") < 20
