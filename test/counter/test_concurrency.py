"""Counters with many connections, and over time."""

import threading
from collections import Counter

import psycopg
import pytest

from pgcluster import in_thread, wait_until, wait_until_blocked


def at_once(connections, work):
    barrier = threading.Barrier(len(connections))

    def run(number):
        barrier.wait()
        return work(connections[number], number)

    return [call.result() for call in [in_thread(run, n) for n in range(len(connections))]]


def stock(conn, units, options=""):
    conn.execute(f"SELECT advisory_ingest.create_counter('stock', bounded => true {options})")
    conn.execute("SELECT sharded_incr('p', 'delivery', %s, 'stock')", [units])


def test_one_request_from_ten_connections_counts_once_for_each_product(db, conn):
    clients = [db.connect() for _ in range(10)]

    def accepted(product):
        call = "SELECT sharded_incr(%s, 'r')"
        return sum(at_once(clients, lambda client, _: client.value(call, [product])))

    assert accepted("p1") == 1
    conn.execute("SELECT advisory_ingest.alter_counter('default', shards => 3)")
    assert accepted("p1") == 0
    assert accepted("p2") == 1
    assert sorted(conn.rows("TABLE advisory_ingest.default_totals")) == [("p1", 1), ("p2", 1)]


def test_more_open_transactions_than_shards_do_not_wait_and_compact_to_one_row(db, conn):
    conn.execute("SELECT advisory_ingest.alter_counter('default', shards => 2)")
    clients = [db.connect(autocommit=False, options="-c lock_timeout=5s") for _ in range(8)]
    batch = "SELECT sharded_incr_batch(array_agg(p), array_agg(%s)) FROM generate_series(1, 600) p"
    for number, client in enumerate(clients):
        client.execute(batch, [number])
    for client in clients:
        client.commit()
    rows = "SELECT count(*), sum(value) FROM advisory_ingest.counter_default_shards"
    assert conn.rows(rows) == [(4800, 4800)]
    conn.execute("CALL advisory_ingest.compact_counter('default')")
    assert conn.rows(rows) == [(600, 4800)]


def test_a_hundred_buyers_get_exactly_the_ten_units(db, conn):
    stock(conn, 10)

    def buy(client, number):
        take = "SELECT sharded_take('p', %s, 1, 'stock')"
        return [client.value(take, [f"{number}-{turn}"]) for turn in range(4)]

    answers = Counter(sum(at_once([db.connect() for _ in range(25)], buy), []))
    assert answers == {"taken": 10, "refused": 90}
    assert conn.value("SELECT sharded_value('p', 'stock')") == 0


def test_refusing_a_sold_out_product_writes_nothing(conn):
    stock(conn, 1)
    assert conn.value("SELECT sharded_take('p', 0, 1, 'stock')") == "taken"
    refusals = "SELECT sharded_take('p', i, 1, 'stock') FROM generate_series(1, 500) i"
    with conn.transaction():
        plan = conn.value(f"EXPLAIN (ANALYZE, WAL, FORMAT JSON) {refusals}")[0]["Plan"]
        assert set(conn.column(refusals)) == {"refused"}
        assert conn.value("SELECT pg_current_xact_id_if_assigned()") is None
    assert plan["WAL Records"] == 0


@pytest.mark.parametrize(
    "call",
    [
        "sharded_incr('p', i, 1, 'stock')",
        "sharded_take('p', i, 1, 'stock')",
        "sharded_take('p', i, 1, 'stock') || sharded_release('p', i, 'stock')",
    ],
)
def test_a_long_transaction_keeps_few_locks_and_its_calls_stay_cheap(conn, call):
    stock(conn, 10**6)
    calls = f"SELECT {call} FROM generate_series(%s::int, %s) i"

    def pages_read(first, last):
        plan = conn.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {calls}", [first, last])
        return plan[0]["Plan"]["Shared Hit Blocks"]

    with conn.transaction():
        early = pages_read(1, 1000)
        pages_read(1001, 20_000)
        assert pages_read(20_001, 21_000) < early * 2
        # A shard's, and the one that holds off drop_products.
        assert conn.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") <= 2


def test_a_wait_for_stock_names_the_counter(db, conn):
    stock(conn, 1)
    holder, waiter = db.connect(autocommit=False), db.connect()
    holder.execute("SELECT sharded_take('p', 'a', 1, 'stock')")
    answer = in_thread(waiter.value, "SELECT sharded_take('p', 'b', 1, 'stock')")
    wait_until_blocked(conn, waiter)
    assert "stock" in conn.value("SELECT waiting_for FROM advisory_ingest.lock_waits")
    conn.execute("SELECT pg_cancel_backend(%s)", [waiter.pid])
    with pytest.raises(psycopg.errors.QueryCanceled, match='updating counter "stock"'):
        answer.result()


def test_an_index_that_appears_during_a_wait_is_refused(db, conn):
    builder, waiter = db.connect(autocommit=False), db.connect()
    builder.execute("LOCK advisory_ingest.counter_default_shards IN SHARE MODE")
    answer = in_thread(waiter.value, "SELECT sharded_incr('p', 'r')")
    wait_until_blocked(conn, waiter)
    builder.execute("CREATE INDEX ON advisory_ingest.counter_default_shards (value, product)")
    builder.commit()
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        answer.result()


def test_a_prepared_transaction_keeps_its_shard_and_its_units_through_a_crash(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database()
    conn = db.connect()
    stock(conn, 1, ", shards => 1")
    conn.execute(
        """BEGIN; SELECT sharded_take('p', 'a', 1, 'stock'), sharded_incr('q', 'a', 1, 'stock');
           PREPARE TRANSACTION 'a'"""
    )
    cluster.crash()
    cluster.start()
    conn, buyer = db.connect(), db.connect()
    assert conn.value("SELECT sharded_incr('q', 'b', 1, 'stock')")
    answer = in_thread(buyer.value, "SELECT sharded_take('p', 'b', 1, 'stock')")
    wait_until_blocked(conn, buyer)
    conn.execute("COMMIT PREPARED 'a'")
    assert answer.result() == "refused"
    assert sorted(conn.rows("TABLE advisory_ingest.stock_totals")) == [("p", 0), ("q", 2)]


def test_a_standby_reads_totals_and_knows_the_requests_once_promoted(new_cluster):
    primary = new_cluster()
    stock(primary.create_database().connect(), 7)
    standby = new_cluster(standby_of=primary)
    standby.catch_up_with(primary)
    conn = standby.connect("test")
    assert conn.value("SELECT sharded_value('p', 'stock')") == 7
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        conn.execute("SELECT sharded_take('p', 'r', 1, 'stock')")
    standby.promote()
    assert not conn.value("SELECT sharded_incr('p', 'delivery', 7, 'stock')")
    assert conn.value("SELECT sharded_take('p', 'r', 7, 'stock')") == "taken"


def test_a_dump_keeps_totals_settings_and_requests(db, conn):
    stock(conn, 7, ", initial => 3")
    conn.execute(
        """SELECT advisory_ingest.alter_counter('default', shards => 3), sharded_incr('p', 'r'),
                  sharded_take('p', 'kept', 2, 'stock'), sharded_take('p', 'undone', 4, 'stock'),
                  sharded_release('p', 'undone', 'stock')"""
    )
    copy = db.cluster.create_database("copy", extension=False)
    copy.run("psql", "-Xq", "--set=ON_ERROR_STOP=1", input=db.run("pg_dump"))
    assert copy.rows(
        """SELECT sharded_incr('p', 'r'), sharded_value('p'), sharded_value('p', 'stock'),
                  sharded_take('p', 'undone', 4, 'stock'), sharded_release('p', 'kept', 'stock'),
                  shards FROM advisory_ingest.counters WHERE name = 'default'"""
    ) == [(False, 1, 8, "released", 2, 3)]


def test_counters_work_with_the_extension_in_its_own_schema(db):
    conn = db.cluster.create_database("own", extension=False).connect()
    conn.execute("CREATE SCHEMA advisory_ingest")
    conn.execute("CREATE EXTENSION advisory_ingest SCHEMA advisory_ingest")
    conn.execute("SET search_path = ''")
    conn.execute("SELECT advisory_ingest.create_counter('quota', bounded => true, initial => 1)")
    assert conn.value("SELECT advisory_ingest.sharded_take('p', 'r', 1, 'quota')") == "taken"


def test_an_expired_request_is_new_and_leaves_the_total(conn):
    stock(conn, 5, ", remember => '50 ms'")
    take = "SELECT sharded_take('p', 'r', 1, 'stock')"
    assert conn.value(take) == "taken"

    def is_log_empty():
        conn.execute("CALL advisory_ingest.prune()")
        return conn.value("SELECT count(*) = 0 FROM advisory_ingest.counter_stock_log")

    wait_until(is_log_empty)
    assert conn.value("SELECT sharded_release('p', 'r', 'stock')") == 0
    wait_until(is_log_empty)
    assert conn.value(take) == "taken"
    assert conn.value("SELECT sharded_value('p', 'stock')") == 3


@pytest.mark.parametrize("bounded", [False, True])
def test_upkeep_beside_writers_never_changes_a_total(db, conn, bounded):
    """Each transaction moves a unit between two products, so every snapshot has the same sum."""
    conn.execute(
        "SELECT advisory_ingest.create_counter('c', bounded => %s, remember => '20 ms',"
        " initial => 1000000, shards => 4)",
        [bounded],
    )
    conn.execute("SELECT sharded_incr_batch('{from,to}', '{0,0}', '{0,0}', 'c')")
    remove = "sharded_take('from', r, 1, 'c')" if bounded else "sharded_incr('from', r, -1, 'c')"
    move = f"SELECT {remove}, sharded_incr('to', r, 1, 'c') FROM gen_random_uuid() r"
    compaction = ["CALL advisory_ingest.compact_counter('c')"]
    upkeep = [
        "CALL advisory_ingest.prune()",
        "VACUUM advisory_ingest.counter_c_shards",
        "REINDEX TABLE CONCURRENTLY advisory_ingest.counter_c_shards",
        "SELECT advisory_ingest.alter_counter('c', shards => (1 + random() * 8)::int)",
    ]
    writers = [
        in_thread(lambda client: [client.execute(move) for _ in range(300)], db.connect())
        for _ in range(4)
    ]

    def repeat(client, statements):
        while not all(writer.done() for writer in writers):
            for statement in statements:
                client.execute(statement)

    keepers = [in_thread(repeat, db.connect(), s) for s in (compaction, upkeep)]
    while not all(keeper.done() for keeper in keepers):
        assert conn.value("SELECT sum(value) FROM advisory_ingest.c_totals") == 2_000_000
    for call in writers + keepers:
        call.result()
    assert conn.value("SELECT sharded_value('to', 'c')") == 1_001_200
    conn.execute("SET enable_indexscan = off; SET enable_bitmapscan = off")
    assert dict(conn.rows("TABLE advisory_ingest.c_totals")) == {"from": 998_800, "to": 1_001_200}
