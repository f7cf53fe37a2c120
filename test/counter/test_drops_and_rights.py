"""Counters where a drop, a snapshot or a right meets a call."""

import psycopg
import pytest

from pgcluster import in_thread, wait_until_blocked


def test_a_refused_cart_leaves_no_units_in_a_product_that_is_being_dropped(db, conn):
    conn.execute("SELECT advisory_ingest.create_counter('stock', bounded => true, shards => 1)")
    rival, buyer, owner = db.connect(autocommit=False), db.connect(), db.connect()
    # The open restock sends the delivery to another row than a later increment would choose.
    rival.execute("SELECT sharded_incr('other', 'delivery', 1, 'stock')")
    conn.execute("SELECT sharded_incr_batch('{a,b}', '{delivery,delivery}', '{5,1}', 'stock')")
    rival.commit()

    assert rival.value("SELECT sharded_take('b', 'first', 1, 'stock')") == "taken"
    cart = in_thread(buyer.value, "SELECT sharded_take_all('{a,b}', 'cart', '{3,1}', 'stock')")
    wait_until_blocked(conn, buyer)
    dropped = in_thread(owner.value, "SELECT advisory_ingest.drop_products('{a}', 'stock')")
    wait_until_blocked(conn, owner)
    rival.commit()
    assert (cart.result(), dropped.result()) == ("refused", 1)
    assert conn.value("SELECT sharded_value('a', 'stock')") == 0


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("amount", [10, 11])
def test_an_old_snapshot_cannot_take_the_initial_units_of_a_dropped_product_again(
    db, conn, level, amount
):
    conn.execute("SELECT advisory_ingest.create_counter('quota', bounded => true, initial => 10)")
    conn.execute("SELECT sharded_take('p', 'first', 10, 'quota')")
    late = db.connect()
    late.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
    conn.execute("SELECT advisory_ingest.drop_products('{p}', 'quota')")
    late.execute("SELECT sharded_incr('p', 'bonus', 1, 'quota')")
    with pytest.raises(psycopg.errors.SerializationFailure):
        late.execute("SELECT sharded_take('p', 'second', %s, 'quota')", [amount])


def test_a_grant_covers_the_schema_of_the_extension(db):
    conn = db.cluster.create_database("apart", extension=False).connect()
    conn.execute(
        """CREATE SCHEMA tools; CREATE EXTENSION advisory_ingest SCHEMA tools;
           BEGIN; CREATE ROLE clerk; CREATE ROLE auditor;
           SELECT advisory_ingest.grant_counter('default', 'clerk'),
                  advisory_ingest.grant_counter('default', 'auditor', read_only => true)"""
    )
    conn.execute("SET ROLE clerk")
    assert conn.value("SELECT tools.sharded_incr('p', 'r')")
    conn.execute("SET ROLE auditor")
    assert conn.value("SELECT tools.sharded_value('p')") == 1
    conn.execute("ROLLBACK")


def test_row_security_on_the_shards_is_refused_and_not_passed_over(conn):
    conn.execute("SELECT sharded_incr('secret', 'r')")
    conn.execute("ALTER TABLE advisory_ingest.counter_default_shards ENABLE ROW LEVEL SECURITY")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="row security"):
        conn.execute("SELECT sharded_value('secret')")


@pytest.mark.parametrize("call", ["sharded_take('p', i, 1, 's')", "sharded_value('p', 's')"])
@pytest.mark.parametrize("deliveries", [1, 3])
def test_reading_rows_that_a_long_transaction_has_emptied_stays_cheap(db, conn, call, deliveries):
    conn.execute("SELECT advisory_ingest.create_counter('s', bounded => true)")
    suppliers = [db.connect(autocommit=False) for _ in range(deliveries)]
    for number, supplier in enumerate(suppliers):
        supplier.execute("SELECT sharded_incr('p', %s, %s, 's')", [number, 9000 // deliveries])
    for supplier in suppliers:
        supplier.commit()
    with conn.transaction():
        sale = "SELECT DISTINCT sharded_take('p', -i, 1, 's') FROM generate_series(1, 9000) i"
        assert conn.column(sale) == ["taken"]
        calls = f"SELECT {call} FROM generate_series(1, 100) i"
        assert set(conn.column(calls)) in ({"refused"}, {0})
        plan = conn.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {calls}")[0]["Plan"]
        # The old versions fill some fifty pages.
        assert plan["Shared Hit Blocks"] < 100 * 30
        conn.execute("SAVEPOINT s; SELECT sharded_release('p', -1, 's')")
        assert conn.value("SELECT sharded_value('p', 's')") == 1
        conn.execute("ROLLBACK TO s")
        assert conn.value("SELECT sharded_value('p', 's')") == 0
