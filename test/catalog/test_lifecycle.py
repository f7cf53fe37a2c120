"""Copies, restarts, rewrites, changes of owner and removal."""

import dataclasses

import psycopg
import pytest

from shop import Shop, settings_of

# What is left in a database, apart from the system's own objects.
OBJECTS = """
SELECT DISTINCT pg_describe_object(classid, objid, 0) FROM pg_depend WHERE objid >= 16384
UNION SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_' ORDER BY 1"""


@pytest.mark.parametrize("strategy, altered", [("wal_log", False), ("file_copy", True)])
def test_a_template_copy_goes_its_own_way(db, strategy, altered):
    shop = Shop.open(db, altered=altered)
    db.cluster.database().execute(f"CREATE DATABASE copy TEMPLATE {db.name} STRATEGY {strategy}")
    shop.replay(db.cluster.database("copy"), new_events=300)
    shop.replay(db)


def test_checksums_hold_over_restarts_and_crashes(new_cluster):
    # So few buffers that pages are written and read again all the time.
    settings = {"shared_buffers": "1MB", "advisory_ingest.seal_after": "64kB"}
    cluster = new_cluster(settings, initdb=["--data-checksums"])
    db = cluster.create_database()
    shop = Shop.open(db)
    many = "SELECT true = ANY (claim_batch(ARRAY(SELECT generate_series(-100000, -1)), 'hooks'))"
    assert db.value(many)

    for stop in (cluster.stop, cluster.crash):
        stop()
        cluster.start()
        assert db.rows("SELECT DISTINCT state FROM advisory_ingest.streams") == [("ready",)]
        assert not db.value(many)
        shop = shop.replay(db)
    cluster.stop()
    cluster.run_as_server("pg_checksums", "--check", "-D", cluster.data)


@pytest.mark.parametrize(
    "command",
    ["VACUUM FREEZE", "VACUUM FULL", "REINDEX DATABASE test", "REINDEX DATABASE CONCURRENTLY test"],
)
def test_maintenance_of_the_whole_database(db, command):
    shop = Shop.open(db)
    db.execute(command)
    shop.replay(db)


def test_reassign_owned(db):
    shop = Shop.open(db)
    db.execute(
        """CREATE ROLE heir LOGIN;
           REASSIGN OWNED BY "shop owner" TO heir;
           DROP OWNED BY "shop owner";
           DROP ROLE "shop owner" """
    )
    inherited = [
        [tuple("heir" if value == "shop owner" else value for value in row) for row in view]
        for view in shop.settings
    ]
    dataclasses.replace(shop, settings=inherited).replay(db)
    db.connect(user="heir").execute(
        "SELECT advisory_ingest.drop_stream('paths'), advisory_ingest.drop_counter('likes')"
    )


def test_drop_owned_takes_the_owners_streams_counters_and_guards(db):
    objects, settings = db.rows(OBJECTS), settings_of(db)
    Shop.open(db)
    db.execute('DROP OWNED BY "shop owner"; DROP ROLE "shop owner"')

    assert (db.rows(OBJECTS), settings_of(db)) == (objects, settings)
    writer = db.connect(user="writer")
    assert not writer.value("SELECT ingest_once('event 1', '1')")
    with pytest.raises(psycopg.errors.UndefinedObject):
        writer.execute("SELECT claim_once(1, 'hooks')")


def test_drop_owned_by_a_writer_takes_only_its_grants(db):
    shop = Shop.open(db)
    db.execute("DROP OWNED BY writer; DROP ROLE writer")
    shop.check_contents(db)


def test_drop_extension_leaves_nothing_behind(db):
    bare = db.cluster.create_database("bare", extension=False)
    conn = db.connect()
    for _ in range(2):
        assert conn.value("SELECT ingest_once('k', '{}') AND sharded_incr(1, 'r')")
        conn.execute("SELECT advisory_ingest.alter_stream('default', remember => '1 day')")
        conn.execute("TRUNCATE advisory_ingest.events, advisory_ingest.counter_default_shards")
        conn.execute("DROP EXTENSION advisory_ingest")
        assert db.rows(OBJECTS) == bare.rows(OBJECTS)
        conn.execute("CREATE EXTENSION advisory_ingest")


def test_drop_extension_spares_the_users_tables(db):
    shop = Shop.open(db)
    with pytest.raises(psycopg.errors.DependentObjectsStillExist):
        db.execute("DROP EXTENSION advisory_ingest")
    shop = shop.replay(db)

    writer = db.connect(user="writer")
    writer.execute("""INSERT INTO "Shop".users VALUES ('bob', 1)""")
    db.execute("DROP EXTENSION advisory_ingest CASCADE")
    writer.execute("""INSERT INTO "Shop".users VALUES ('bob', 2)""")
    assert db.value('SELECT count(*) FROM "Shop".orders') == shop.acknowledged
    assert [name for (name,) in db.rows(OBJECTS) if "ingest" in name or "trigger" in name] == []

    db.execute('DROP SCHEMA "Shop" CASCADE; CREATE EXTENSION advisory_ingest')
    Shop.install(db).trade(db)
