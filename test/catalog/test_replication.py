"""Standbys and logical replication. Each change of server is followed by a replay of every event."""

import psycopg
import pytest

from pgcluster import in_thread, wait_until, wait_until_blocked
from shop import Shop, create_roles


def states(db):
    return db.rows(
        """SELECT state FROM advisory_ingest.streams
           UNION SELECT state FROM advisory_ingest.counters"""
    )


@pytest.mark.parametrize("altered", [False, True])
def test_promotion_and_a_switch_back(new_cluster, altered):
    first = new_cluster()
    shop = Shop.open(first.create_database(), altered=altered)
    second = new_cluster(standby_of=first)
    shop = shop.replay(first.database("test"))

    # A clean stop leaves the old primary an index that says "complete", and soon is not.
    for old, new in [(first, second), (second, first)]:
        new.catch_up_with(old)
        old.stop()
        new.promote()
        old.follow(new)
        assert states(new.database("test")) == [("ready",)]
        shop = shop.replay(new.database("test"))


def test_a_standby_reads_and_then_writes_on_the_same_connection(new_cluster):
    primary = new_cluster()
    db = primary.create_database()
    shop = Shop.open(db)
    standby = new_cluster(standby_of=primary)
    shop = shop.replay(db)
    db.execute("SELECT claim_once(-1, 'hooks')")
    prepared = db.connect()
    prepared.execute("BEGIN; SELECT claim_once(-2, 'hooks'); PREPARE TRANSACTION 'in doubt'")
    standby.catch_up_with(primary)

    copy = standby.database("test")
    shop.check_contents(copy)
    assert states(copy) == [("ready",)]
    conn = copy.connect()
    for view in conn.column("SELECT viewname FROM pg_views WHERE schemaname = 'advisory_ingest'"):
        conn.execute(f'TABLE advisory_ingest."{view}"')
    for query in (
        "SELECT claim_once(-1, 'hooks')",
        "SELECT ingest_once('k', '{}')",
        "SELECT sharded_incr(1, 'r')",
        "SELECT sharded_take(0, 'r', 1, 'stock')",
        "SELECT advisory_ingest.verify('default')",
        "CALL advisory_ingest.prune()",
    ):
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            conn.execute(query)

    primary.crash()
    standby.promote()
    assert not conn.value("SELECT claim_once(-1, 'hooks')")
    answer = in_thread(conn.value, "SELECT claim_once(-2, 'hooks')")
    wait_until_blocked(copy.connect(), conn)
    copy.execute("COMMIT PREPARED 'in doubt'")
    assert not answer.result()
    shop.replay(copy)


def subscribe(source, target, binary):
    source.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    target.run(
        "psql",
        "--no-psqlrc",
        "--set=ON_ERROR_STOP=1",
        input=source.run("pg_dump", "--schema-only", "--no-publications"),
    )
    target.execute(
        psycopg.sql.SQL(
            "CREATE SUBSCRIPTION everything CONNECTION {} PUBLICATION everything WITH (binary = {})"
        ).format(source.conninfo(), binary)
    )
    synchronized = "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"
    with target.connect() as conn:
        wait_until(lambda: conn.value(synchronized), "the tables' first copy")


def cut_over(source, target):
    source.execute("INSERT INTO last_word VALUES (true)")
    wait_until(lambda: target.rows("TABLE last_word"), "the subscriber to catch up")
    target.execute("DROP SUBSCRIPTION everything")
    # Logical replication leaves sequences behind.
    for sequence, value in source.rows(
        "SELECT format('%I.%I', schemaname, sequencename), last_value FROM pg_sequences"
    ):
        target.execute("SELECT setval(%s, %s)", [sequence, value])


@pytest.mark.parametrize("binary", [False, True])
def test_logical_replication_and_a_cut_over(new_cluster, binary):
    source = new_cluster({"wal_level": "logical"}).create_database()
    subscriber = new_cluster({"wal_retrieve_retry_interval": "10ms"})
    target = subscriber.create_database(extension=False)
    create_roles(subscriber)
    source.execute(
        """CREATE TABLE last_word (said boolean);
           SELECT advisory_ingest.create_stream('brief', key_type => 'text', remember => '1 ms');
           SELECT advisory_ingest.create_counter('brief', 'int', 'int', remember => '1 ms')"""
    )
    shop = Shop.open(source, altered=True)
    subscribe(source, target, binary)
    # An index that is complete from here on has to hear of each row that is applied.
    for name in ("default", "New orders", "hooks", "paths", "likes", "stock"):
        assert target.rows("SELECT advisory_ingest.verify(%s)", [name]) == []

    with source.connect() as conn:
        long_key = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"
        conn.execute(f"SELECT claim_once({long_key}, 'brief')")
        for start in range(0, 5000, 250):
            keys = list(range(start, start + 250))
            conn.execute("SELECT claim_batch(%s::int[], 'brief')", [keys])
            conn.execute(
                "SELECT sharded_incr_batch(%s::int[], %s::int[], NULL, 'brief')", [[1] * 250, keys]
            )
        shop = shop.replay(source)
        conn.execute("CALL advisory_ingest.prune()")
        conn.execute("CALL advisory_ingest.compact_counter('likes')")
        conn.execute("CALL advisory_ingest.compact_counter('stock')")
    shop = shop.replay(source)
    cut_over(source, target)

    for log in ("stream_brief_log", "counter_brief_log"):
        assert target.value(f"SELECT count(*) FROM advisory_ingest.{log}") == 0
    assert target.value("SELECT sharded_value(1, 'brief')") == 5000
    shop.replay(target)


@pytest.mark.parametrize("binary", [False, True])
def test_learned_keys_stay_so_on_a_subscriber(new_cluster, binary):
    source = new_cluster({"wal_level": "logical"}).create_database()
    target = new_cluster({"wal_retrieve_retry_interval": "10ms"}).create_database(extension=False)
    source.execute(
        """CREATE TABLE last_word (said boolean); CREATE TABLE t AS SELECT generate_series(1, 2) k;
           SELECT advisory_ingest.create_stream('s', 't', '{k}')"""
    )
    subscribe(source, target, binary)
    source.execute("INSERT INTO t VALUES (3); SELECT claim_once(4, 's')")
    source.execute("CALL advisory_ingest.learn_keys('s')")
    source.execute("SELECT advisory_ingest.forget('{2}', 's')")
    source.execute("CALL advisory_ingest.prune()")
    cut_over(source, target)
    assert target.value("SELECT advisory_ingest.forget_between('-infinity', 'infinity', 's')") == 1
    assert target.value("SELECT claim_batch('{1,2,3,4}', 's')") == [False, True, False, True]
