"""Takes and releases that come late, twice, out of order, or around a drop."""

import psycopg
import pytest

from pgcluster import in_thread, wait_until_blocked
from requirements import skip_unless
from soak.breakpoint import Breakpoint, can_trace

LOG = "advisory_ingest.counter_c_log"


def create(conn, options=""):
    conn.execute(
        f"SELECT advisory_ingest.create_counter('c', bounded => true, initial => 1000 {options})"
    )


def take(conn, request, amount=1, product="p"):
    return conn.value("SELECT sharded_take(%s, %s, %s, 'c')", [product, request, amount])


def take_cart(conn, amounts="{1,2}"):
    return conn.value("SELECT sharded_take_all('{a,b}', 'cart', %s, 'c')", [amounts])


def release(conn, request, product="p"):
    return conn.value("SELECT sharded_release(%s, %s, 'c')", [product, request])


def value(conn, product="p"):
    return conn.value("SELECT sharded_value(%s, 'c')", [product])


def drop(conn):
    return conn.value("SELECT advisory_ingest.drop_products('{p}', 'c')")


def shift_log(conn, interval, order="claimed_at"):
    """Moves every claim in time, and lays the rows out in that order."""
    conn.execute(
        f"""CREATE TEMPORARY TABLE shifted AS TABLE {LOG}; TRUNCATE {LOG};
            INSERT INTO {LOG} SELECT claimed_at + '{interval}', forgotten, marks, key_1, key_2, key_3
                              FROM shifted ORDER BY {order};
            DROP TABLE shifted"""
    )


def test_a_release_that_overtakes_its_take_cancels_it(conn):
    create(conn)
    assert release(conn, "late") == 0
    assert [take(conn, "late"), take(conn, "late", 5000), release(conn, "late")] == ["released"] * 2 + [0]
    assert release(conn, "cart", "b") == 0
    assert [take_cart(conn), take_cart(conn), release(conn, "cart", "a")] == ["released"] * 2 + [0]
    assert [value(conn, product) for product in "pab"] == [1000] * 3


def test_a_take_waits_for_an_open_release(db, conn):
    create(conn)
    releaser, taker = db.connect(autocommit=False), db.connect()
    assert release(releaser, "r") == 0
    answer = in_thread(take, taker, "r")
    wait_until_blocked(conn, taker)
    releaser.commit()
    assert answer.result() == "released"


@pytest.mark.parametrize("amount", [500, 5000])
def test_a_take_that_is_retried_for_another_amount_is_refused(conn, amount):
    create(conn)
    assert [take(conn, "r"), take_cart(conn)] == ["taken", "taken"]
    for retry in (lambda: take(conn, "r", amount), lambda: take_cart(conn, f"{{1,{amount}}}")):
        with pytest.raises(psycopg.Error, match="another amount") as mismatch:
            retry()
        assert mismatch.value.sqlstate == "ID001"
    assert [take(conn, "r"), take_cart(conn), value(conn)] == ["already_taken"] * 2 + [999]


def test_a_cart_stays_released_when_its_other_product_expires(conn):
    create(conn, ", remember => '90 min'")
    take_cart(conn)
    shift_log(conn, "-1 h")
    assert release(conn, "cart", "a") == 1
    shift_log(conn, "-1 h")
    assert [take_cart(conn), release(conn, "cart", "b")] == ["released", 0]
    assert [value(conn, "a"), value(conn, "b")] == [1000, 998]


def test_the_products_of_a_cart_expire_together(conn):
    create(conn)
    conn.execute("SELECT sharded_take_all(ARRAY(SELECT generate_series(1, 500)), 'r', NULL, 'c')")
    assert conn.value(f"SELECT count(DISTINCT claimed_at) FROM {LOG}") == 1


@pytest.mark.parametrize("revival", ["a longer memory", "the clock"])
def test_a_release_is_never_forgotten_before_its_take(db, conn, revival):
    create(conn, ", remember => '1 h'")
    each = "FROM generate_series(1, 1000) i"
    conn.execute(f"SELECT sharded_take('p', i, 1, 'c') {each}")
    assert conn.value(f"SELECT sum(sharded_release('p', i, 'c')) {each}") == 1000
    admin = db.connect(autocommit=False)
    if revival == "a longer memory":
        admin.execute("SELECT advisory_ingest.alter_counter('c', remember => '1 day')")
    # As after a vacuum, the newer rows lie first. The open transaction rules out TRUNCATE.
    conn.execute(
        f"""WITH old AS (DELETE FROM {LOG} RETURNING *)
            INSERT INTO {LOG} SELECT claimed_at - interval '2 h', forgotten, marks, key_1, key_2, key_3
            FROM old ORDER BY claimed_at DESC"""
    )
    # Writers move the sweep along, until it has deleted some rows and not others.
    expired = f"SELECT count(*) FROM {LOG} WHERE claimed_at < now() - interval '1 h'"
    for request in range(100_000):
        conn.execute("SELECT sharded_incr('other', %s, 1, 'c')", [request])
        if conn.value(expired) < 1800:
            break
    admin.commit()
    if revival == "the clock":
        shift_log(conn, "2 h")
    conn.execute(f"SELECT sharded_release('p', i, 'c') {each}")
    assert value(conn) == 1000


def test_prune_removes_rows_that_lie_before_those_that_they_override(conn):
    create(conn, ", remember => '1 h'")
    for request in range(300):
        take(conn, request)
        release(conn, request)
    shift_log(conn, "-2 h", order="claimed_at DESC")
    conn.execute("CALL advisory_ingest.prune()")
    assert conn.value(f"SELECT count(*) FROM {LOG}") == 0


def test_a_drop_settles_the_takes_before_it(conn):
    create(conn)
    for request in ("untouched", "touched", "twice"):
        take(conn, request, 300)
    assert drop(conn) == 1
    assert [release(conn, "untouched"), value(conn)] == [0, 1000]

    assert [take(conn, "after", 100), take(conn, "between", 50)] == ["taken", "taken"]
    assert [take(conn, "touched", 300), release(conn, "touched")] == ["already_taken", 0]
    assert [release(conn, "after"), value(conn)] == [100, 950]

    conn.execute("REINDEX TABLE advisory_ingest.counter_c_pages")
    assert drop(conn) == 1
    take(conn, "last", 7)
    assert [release(conn, request) for request in ("twice", "between", "last")] == [0, 0, 7]
    assert value(conn) == 1000
    assert conn.rows("SELECT advisory_ingest.verify('c')") == []


def test_a_drop_is_never_forgotten_before_the_takes_that_it_settled(db, conn):
    create(conn, ", remember => '1 h'")
    take(conn, "before", 900)
    drop(conn)
    shift_log(conn, "-2 h")
    # The sweep passes over a row that another transaction holds.
    holder = db.connect(autocommit=False)
    holder.execute(f"SELECT FROM {LOG} WHERE key_2 = '{{before}}' FOR UPDATE")
    conn.execute("CALL advisory_ingest.prune()")
    holder.rollback()
    take(conn, "after")
    shift_log(conn, "2 h")
    assert release(conn, "before") == 0


@pytest.mark.parametrize(
    "takes, clean_up",
    [
        (7000, "CALL advisory_ingest.prune()"),
        (300, "SELECT sharded_incr('other', random()::text, 1, 'c') FROM generate_series(1, 300)"),
    ],
)
def test_drops_expire(conn, takes, clean_up):
    create(conn, ", remember => '1 h'")
    conn.execute("SELECT sharded_take(i / 10, i, 1, 'c') FROM generate_series(1, %s) i", [takes])
    assert conn.value("SELECT advisory_ingest.drop_products('{1,2}', 'c')") == 2
    shift_log(conn, "-2 h", order="claimed_at DESC")
    for _ in range(1 if "prune" in clean_up else 20):
        conn.execute(clean_up)
    assert conn.value(f"SELECT count(*) FROM {LOG} WHERE claimed_at < now() - interval '1 h'") == 0


@pytest.mark.parametrize("commits", [True, False])
def test_calls_that_wait_for_a_drop(db, conn, commits):
    create(conn)
    take(conn, "before", 900)
    owner, taker, releaser = db.connect(autocommit=False), db.connect(), db.connect()
    drop(owner)
    assert take(conn, "elsewhere", product="q") == "taken"
    taken = in_thread(take, taker, "during", 10)
    wait_until_blocked(conn, taker)
    released = in_thread(release, releaser, "before")
    wait_until_blocked(conn, releaser)
    owner.commit() if commits else owner.rollback()
    assert (taken.result(), released.result()) == ("taken", 0 if commits else 900)
    assert [value(conn), release(conn, "during")] == [990, 10]


def test_a_drop_waits_for_an_open_release(db, conn):
    create(conn)
    take(conn, "before", 900)
    releaser, owner = db.connect(autocommit=False), db.connect()
    assert release(releaser, "before") == 900
    dropped = in_thread(drop, owner)
    wait_until_blocked(conn, owner)
    releaser.commit()
    assert (dropped.result(), value(conn)) == (1, 1000)


def test_a_cancel_stops_the_look_at_a_large_carts_stock(db, conn):
    skip_unless(can_trace(), "the right to attach gdb to a backend")
    create(conn)
    buyer = db.connect()
    buyer.execute("BEGIN; SELECT sharded_value('p', 'c'); SAVEPOINT cart")
    cart = "SELECT sharded_take_all(ARRAY(SELECT generate_series(1, 10000)), 'r', NULL, 'c')"
    with Breakpoint(buyer, "is_any_short") as point:
        answer = in_thread(buyer.value, cart)
        point.wait()
        conn.execute("SELECT pg_cancel_backend(%s)", [buyer.pid])
        point.release()
    with pytest.raises(psycopg.errors.QueryCanceled):
        answer.result()
    buyer.execute("ROLLBACK TO cart")
    scans = "SELECT pg_stat_get_xact_numscans('advisory_ingest.counter_c_shards_pkey'::regclass)"
    assert buyer.value(scans) < 100
