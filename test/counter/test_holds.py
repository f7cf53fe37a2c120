"""Holds and partial releases: time, memory, snapshots, and the tables that they need."""

import psycopg
import pytest
from psycopg import errors

from counters import HELD, HOLDS, INSTANT, LOG, pass_time
from pgcluster import in_thread, wait_until, wait_until_blocked
from requirements import skip_unless
from soak.breakpoint import Breakpoint, can_trace


def create(conn, options="", initial=10):
    conn.execute(
        f"SELECT advisory_ingest.create_counter('c', bounded => true, initial => {initial} {options})"
    )


def take(conn, request, amount=1, hold=None, product="p"):
    return conn.value("SELECT sharded_take(%s, %s, %s, 'c', %s)", [product, request, amount, hold])


def take_cart(conn, hold="1 h"):
    return conn.value("SELECT sharded_take_all('{a,b}', 'cart', '{1,2}', 'c', %s)", [hold])


def confirm(conn, request, product="p"):
    return conn.value("SELECT sharded_confirm(%s, %s, 'c')", [product, request])


def confirm_cart(conn, products="{b,a}"):
    return conn.value("SELECT sharded_confirm_all(%s::text[], 'cart', 'c')", [products])


def release(conn, request, keep=0, product="p"):
    return conn.value("SELECT sharded_release(%s, %s, 'c', %s)", [product, request, keep])


def value(conn, product="p"):
    total = conn.value("SELECT sharded_value(%s, 'c')", [product])
    shown = conn.column("SELECT value FROM advisory_ingest.c_totals WHERE product = %s", [product])
    assert shown in ([total], [])
    return total


def holds(conn):
    rows = conn.rows(f"SELECT request_id, amount FROM {HOLDS} ORDER BY 1, 2")
    assert conn.value("SELECT open_holds FROM advisory_ingest.counters WHERE name = 'c'") == len(rows)
    return rows


def rows_of_holds(conn):
    return conn.value(f"SELECT count(*) FROM {HELD}")


def writes(conn, call):
    with conn.transaction():
        call()
        return conn.value("SELECT pg_current_xact_id_if_assigned() IS NOT NULL")


def test_a_hold_runs_out_by_the_clock(conn):
    create(conn)
    assert take(conn, "r", 10, "300 ms") == "taken"
    wait_until(lambda: not conn.rows(f"TABLE {HOLDS}"))
    assert [value(conn), take(conn, "next", 10), confirm(conn, "r")] == [10, "taken", "expired"]


def test_a_refund_and_then_a_cancel_give_back_each_unit_once(conn):
    create(conn)
    take(conn, "r", 4)
    assert [release(conn, "r", keep) for keep in (9, 4, 3, 3, 1, 3)] == [0, 0, 1, 0, 2, 0]
    assert [take(conn, "r", 4), confirm(conn, "r"), value(conn)] == ["already_taken", "confirmed", 9]
    for amount in (1, 3):
        with pytest.raises(psycopg.Error, match="another amount"):
            take(conn, "r", amount)
    assert [release(conn, "r"), release(conn, "r", 1), take(conn, "r", 4)] == [1, 0, "released"]
    assert value(conn) == 10


@pytest.mark.parametrize("hold", [None, "1 h"])
def test_a_refund_that_overtakes_its_take_counts(conn, hold):
    create(conn)
    assert [release(conn, "r", 3), release(conn, "r", 5), confirm(conn, "r")] == [0, 0, "unknown"]
    take(conn, "rival", 8)
    assert take(conn, "r", 4, hold) == "refused"
    release(conn, "rival", 7)
    assert [take(conn, "r", 4, hold), take(conn, "r", 4, hold)] == ["taken", "already_taken"]
    assert [value(conn), release(conn, "r", 3), release(conn, "r")] == [0, 0, 3]


def test_a_cart_is_confirmed_whole_or_not_at_all(conn):
    create(conn)
    take_cart(conn)
    assert [confirm_cart(conn, "{a,b,other}"), len(holds(conn))] == ["unknown", 2]
    release(conn, "cart", product="b")
    assert [confirm_cart(conn), holds(conn)] == ["released", [("cart", 1)]]
    assert [confirm_cart(conn, "{a,a}"), confirm_cart(conn, "{}"), holds(conn)] == ["confirmed"] * 2 + [[]]
    pass_time(conn, 7200)
    assert [value(conn, "a"), value(conn, "b")] == [9, 10]


def test_a_sold_out_product_with_open_holds_is_not_written_to(conn):
    create(conn)
    take(conn, "brief", 1, INSTANT)
    take(conn, "long", 9, "1 h")
    assert not writes(conn, lambda: take(conn, "greedy", 2))
    assert take(conn, "last") == "taken"
    for call in (
        lambda: take(conn, "late"),
        lambda: take(conn, "late", hold="1 h"),
        lambda: take(conn, "long", 9, "1 h"),
        lambda: confirm(conn, "brief"),
        lambda: confirm(conn, "late"),
    ):
        assert not writes(conn, call)


def test_a_hold_is_remembered_from_its_deadline(conn):
    create(conn, ", remember => '1 min'")
    for request in ("paid", "left", "cut"):
        take(conn, request, 3, "1 h")
    release(conn, "cut", 2)
    pass_time(conn, 3000)
    conn.execute("CALL advisory_ingest.prune()")
    assert [take(conn, "left", 3), take(conn, "cut", 3), confirm(conn, "paid")] == [
        "already_taken", "already_taken", "confirmed"]
    pass_time(conn, 630)
    conn.execute("CALL advisory_ingest.prune()")
    assert [take(conn, "left", 3), confirm(conn, "paid"), value(conn)] == ["expired", "unknown", 7]
    pass_time(conn, 60)
    conn.execute("CALL advisory_ingest.prune()")
    assert conn.value(f"SELECT count(*) FROM {LOG}") == 0
    # The row of its first hold is still there.
    assert [take(conn, "cut", 1, "1 h"), confirm(conn, "cut"), value(conn)] == ["taken", "confirmed", 6]


@pytest.mark.parametrize(
    "witness",
    [
        lambda conn: take(conn, "rival", 10) == "taken" and release(conn, "rival") == 10,
        lambda conn: confirm(conn, "r") == "expired",
        lambda conn: take(conn, "r", 4) == "expired",
        lambda conn: release(conn, "r", 1) == 0,
        lambda conn: conn.execute("CALL advisory_ingest.compact_counter('c')"),
    ],
    ids=["a rival", "a confirmation", "a retry", "a refund", "a compaction"],
)
def test_a_hold_stays_expired_when_the_clock_goes_back(conn, witness):
    create(conn)
    take(conn, "r", 4, "1 h")
    pass_time(conn, 4000)
    assert witness(conn)
    pass_time(conn, -4000)
    assert [confirm(conn, "r"), take(conn, "r", 4), release(conn, "r")] == ["expired", "expired", 0]
    assert [value(conn), holds(conn)] == [10, []]


def test_a_drop_takes_the_holds_and_settles_what_a_refund_kept(conn):
    create(conn, ", remember => '1 h'")
    take(conn, "open", 2, "1 day")
    take(conn, "over", 2, INSTANT)
    take(conn, "cut", 4)
    conn.execute("SELECT advisory_ingest.drop_products('{p}', 'c')")
    assert [value(conn), rows_of_holds(conn), confirm(conn, "open")] == [10, 0, "expired"]
    pass_time(conn, 3000)
    assert [release(conn, "cut", 3), take(conn, "new")] == [0, "taken"]
    pass_time(conn, 3000)
    assert [release(conn, "cut"), release(conn, "open"), value(conn)] == [0, 0, 9]


@pytest.mark.parametrize("revival", ["a longer memory", "the clock"])
@pytest.mark.parametrize("sale", ["late take", "late confirmation", "late refund"])
def test_a_drop_that_is_past_remembering_swallows_no_later_release(conn, sale, revival):
    create(conn, ", remember => '1 h'")
    # An older key keeps the drop's row in the log.
    take(conn, "old", 1, "1 day", product="other")
    take(conn, "before")
    conn.execute("SELECT advisory_ingest.drop_products('{p}', 'c')")
    if sale != "late take":
        take(conn, "r", 4, "1 day" if sale == "late confirmation" else None)
    pass_time(conn, 3000)
    if sale == "late refund":
        assert release(conn, "r", 3) == 1
    pass_time(conn, 1000)
    if sale == "late take":
        take(conn, "r", 4)
    assert confirm(conn, "r") == "confirmed"
    if revival == "the clock":
        conn.execute("CALL advisory_ingest.prune()")
        pass_time(conn, -900)
    else:
        conn.execute("SELECT advisory_ingest.alter_counter('c', remember => '1 day')")
    assert [release(conn, "before"), release(conn, "r") > 0, value(conn)] == [0, True, 10]


def test_a_hold_comes_back_to_the_largest_stock_beside_a_spread(db, conn):
    most = 2**63 - 1
    create(conn, initial=most)
    take(conn, "over", 1, INSTANT)
    first, second = db.connect(autocommit=False), db.connect(autocommit=False)
    take(first, "first")
    spread = in_thread(take, second, "second")
    wait_until_blocked(conn, second)
    first.commit()
    assert [spread.result(), confirm(conn, "over")] == ["taken", "expired"]
    second.commit()
    assert value(conn) == most - 2


@pytest.mark.parametrize("amount", [1, 3])
def test_expired_holds_are_returned_a_batch_at_a_time(conn, amount):
    create(conn, initial=6000)
    conn.execute("SELECT sharded_take('p', i, 1, 'c', '1 h') FROM generate_series(1, 6000) i")
    pass_time(conn, 4000)
    assert take(conn, "first", amount) == "taken"
    assert rows_of_holds(conn) > 4900
    sale = "SELECT DISTINCT sharded_take('p', -i, %s, 'c') FROM generate_series(2, 6000 / %s) i"
    assert conn.column(sale, [amount, amount]) == ["taken"]
    assert [value(conn), rows_of_holds(conn), take(conn, "late")] == [0, 0, "refused"]


def test_expired_holds_do_not_pile_up_where_stock_is_plenty(conn):
    create(conn, initial=10**6)
    conn.execute(f"SELECT sharded_take('p', i, 1, 'c', '{INSTANT}') FROM generate_series(1, 12000) i")
    assert rows_of_holds(conn) < 6000
    assert value(conn) == 10**6


def test_a_retry_that_a_confirmation_overtakes_is_not_told_that_it_expired(db, conn):
    skip_unless(can_trace(), "the right to attach gdb to a backend")
    create(conn)
    retrier = db.connect()
    take(retrier, "r", 1, "1 h")
    with Breakpoint(retrier, "HoldTable::HoldTable") as point:
        answer = in_thread(take, retrier, "r", 1, "1 h")
        point.wait()
        assert confirm(conn, "r") == "confirmed"
        point.release()
    assert answer.result() == "already_taken"


@pytest.mark.parametrize("answer", ["unknown", "confirmed"])
def test_serializable_sees_what_a_confirmation_has_read(db, conn, answer):
    create(conn)
    conn.execute("CREATE TABLE notes (n int)")
    if answer == "confirmed":
        take(conn, "r")
    first, second = db.connect(), db.connect()
    second.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE notes")
    first.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    assert confirm(first, "r") == answer
    first.execute("INSERT INTO notes VALUES (1); COMMIT")
    with pytest.raises(errors.SerializationFailure):
        release(second, "r") if answer == "confirmed" else take(second, "r")
        second.execute("COMMIT")
    assert take(conn, "r") == ("taken" if answer == "unknown" else "already_taken")


def test_a_standby_counts_expired_units_and_carries_on_after_a_failover(new_cluster):
    primary = new_cluster()
    conn = primary.create_database().connect()
    create(conn)
    standby = new_cluster(standby_of=primary)
    take(conn, "open", 3, "1 h")
    take(conn, "over", 7, INSTANT)
    conn.execute("BEGIN; SELECT sharded_confirm('p', 'open', 'c'); PREPARE TRANSACTION 'paying'")
    standby.catch_up_with(primary)
    copy = standby.database("test").connect()
    assert [value(copy), holds(copy)] == [7, [("open", 3)]]
    primary.crash()
    standby.promote()
    copy.execute("ROLLBACK PREPARED 'paying'")
    assert [take(copy, "new", 7), confirm(copy, "over"), confirm(copy, "open")] == [
        "taken", "expired", "confirmed"]
    assert [value(copy), holds(copy)] == [0, []]


@pytest.mark.parametrize(
    "kind, request_id",
    [
        ("text", "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 1500) i)"),
        ("int[]", "ARRAY[1, 2]"),
        ("xid", "'7'::xid"),
        ("numeric", "1.0"),
    ],
    ids=["long", "array", "unsortable", "numeric"],
)
def test_any_request_id_can_hold(conn, kind, request_id):
    create(conn, f", request_type => '{kind}'")
    assert conn.value(f"SELECT sharded_take('p', {request_id}, 3, 'c', '1 h')") == "taken"
    assert conn.value(f"SELECT sharded_release('p', {request_id}, 'c', 2)") == 1
    assert conn.value(f"SELECT request_id = {request_id} FROM {HOLDS}")
    assert conn.value(f"SELECT sharded_confirm('p', {request_id}, 'c')") == "confirmed"


@pytest.mark.parametrize(
    "change",
    [
        f"ALTER TABLE {HELD} ADD note text",
        f"DROP VIEW {HOLDS}; ALTER TABLE {HELD} ALTER request_id TYPE int USING 1",
        f"ALTER TABLE {HELD} DROP CONSTRAINT counter_c_held_pkey",
        f"ALTER TABLE {HELD} SET UNLOGGED",
        f"ALTER TABLE {HELD} ENABLE ROW LEVEL SECURITY",
        f"ALTER TABLE {HELD} OWNER TO pg_monitor",
        f"CREATE INDEX ON {HELD} (amount)",
    ],
)
def test_a_table_of_holds_that_changes_during_a_wait_is_refused(db, conn, change):
    create(conn)
    owner, caller = db.connect(autocommit=False), db.connect()
    take(caller, "r", 1, "1 h")
    owner.execute(f"LOCK {HELD}; {change}")
    assert conn.value("SELECT open_holds FROM advisory_ingest.counters WHERE name = 'c'") is None
    assert take(conn, "plain") == "taken"
    answer = in_thread(confirm, caller, "r")
    wait_until_blocked(conn, caller)
    owner.commit()
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="table of holds"):
        answer.result()


def test_a_counter_without_its_table_of_holds_is_refused_and_can_be_dropped(conn):
    create(conn)
    take(conn, "r", 1, "1 h")
    conn.execute(f"DROP TABLE {HELD} CASCADE")
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="tables is missing"):
        confirm(conn, "r")
    conn.execute("SELECT advisory_ingest.drop_counter('c')")
    create(conn)


def test_a_take_that_waits_for_a_rewrite_of_the_holds_sees_their_rows(db, conn):
    create(conn)
    cart = "SELECT sharded_take_all('{a,b}', %s, '{10,10}', 'c', %s)"
    conn.execute(cart, ["over", INSTANT])
    owner, taker = db.connect(autocommit=False), db.connect()
    owner.execute(f"ALTER TABLE {HELD} ALTER id TYPE bigint USING id + 0")
    answer = in_thread(taker.value, cart, ["r", None])
    wait_until_blocked(conn, taker)
    owner.commit()
    assert answer.result() == "taken"


def test_a_wait_for_a_hold_names_the_counter(db, conn):
    create(conn)
    take(conn, "over", 10, INSTANT)
    first, second = db.connect(autocommit=False), db.connect()
    take(first, "first", 10)
    answer = in_thread(take, second, "second", 10)
    wait_until_blocked(conn, second)
    assert conn.value("SELECT waiting_for FROM advisory_ingest.lock_waits") == 'a row in counter "c"'
    first.rollback()
    assert answer.result() == "taken"


def test_a_counter_follows_its_table_of_holds_and_drops_no_namesake(db, conn):
    create(conn)
    take(conn, "r", 4, "1 h")
    conn.execute(f"ALTER TABLE {HELD} RENAME TO moved; CREATE TABLE {HELD} AS SELECT 'unrelated'::text")
    assert [holds(conn), confirm(db.connect(), "r"), value(conn)] == [[("r", 4)], "confirmed", 6]
    conn.execute("SELECT advisory_ingest.reset_counter('c'), advisory_ingest.drop_counter('c')")
    assert conn.value("SELECT to_regclass('advisory_ingest.moved')") is None
    conn.execute("SELECT advisory_ingest.create_counter('c'), advisory_ingest.drop_counter('c')")
    assert conn.value(f"TABLE {HELD}") == "unrelated"


def test_a_reset_waits_for_a_writer_and_leaves_only_settings_and_grants(db, conn):
    create(conn)
    conn.execute("CREATE ROLE cashier LOGIN; SELECT advisory_ingest.grant_counter('c', 'cashier')")
    writer, owner = db.connect(user="cashier"), db.connect()
    reset = "SELECT advisory_ingest.reset_counter('c')"
    with pytest.raises(errors.InsufficientPrivilege):
        writer.execute(reset)
    take(writer, "over", 2, INSTANT)
    with owner.transaction(force_rollback=True):
        owner.execute(reset)
    assert take(writer, "over", 2) == "expired"
    with writer.transaction():
        take(writer, "open", 3, "1 h")
        done = in_thread(owner.execute, reset)
        wait_until_blocked(conn, owner)
    done.result()
    assert [value(writer), rows_of_holds(conn), confirm(writer, "open")] == [10, 0, "unknown"]
    assert take(writer, "over", 10) == "taken"

    conn.execute("CREATE TABLE advisory_ingest.counter_default_held AS SELECT 'unrelated'::text")
    conn.execute("SELECT sharded_incr('p', 'r'); SELECT advisory_ingest.reset_counter('default')")
    assert conn.value("TABLE advisory_ingest.counter_default_held") == "unrelated"
    assert conn.rows("SELECT sharded_value('p'), sharded_incr('p', 'r')") == [(0, True)]


BIGINT_MAX = 2**63 - 1


def restock(conn, request, amount):
    return conn.value("SELECT sharded_incr('p', %s, %s, 'c')", [request, amount])


@pytest.mark.parametrize(
    "initial, stock, held",
    [(100, 0, 100), (0, 100, 100), (0, BIGINT_MAX - 1, BIGINT_MAX - 1), (BIGINT_MAX - 1, 0, 2**62)],
)
@pytest.mark.parametrize("hold", ["1 h", INSTANT])
def test_a_restock_leaves_room_for_held_units(conn, initial, stock, held, hold):
    create(conn, initial=initial)
    # In two rows, so that a take of all has to gather them.
    restock(conn, "small", min(stock, 1))
    restock(conn, "large", stock - min(stock, 1))
    assert take(conn, "held", held, hold) == "taken"

    room = BIGINT_MAX - initial - stock
    with pytest.raises(errors.NumericValueOutOfRange):
        restock(conn, "more", room + 1)
    assert restock(conn, "more", room)
    pass_time(conn, 7200)
    assert value(conn) == BIGINT_MAX
    conn.execute("CALL advisory_ingest.compact_counter('c')")
    assert value(conn) == BIGINT_MAX


def test_a_restock_leaves_room_for_holds_that_are_not_committed(db, conn):
    create(conn, initial=0)
    other = db.connect(autocommit=False)
    for request in "abc":
        restock(other, request, 2**61)
        assert take(other, request, 2**61, "1 h") == "taken"
    with pytest.raises(errors.NumericValueOutOfRange):
        restock(conn, "more", 2**61)
    other.commit()
    pass_time(conn, 7200)
    assert value(conn) == 3 * 2**61
