"""Usage: psycopg_client.py MODE

Calls every everyday function from psycopg, in the database that the PG* variables name."""

import json
import sys
from decimal import Decimal
from uuid import uuid4

import psycopg
from psycopg.types.json import Json, Jsonb

MODES = {
    "default": {},
    "prepared": {"prepare_threshold": 0},
    "unprepared": {"prepare_threshold": None},
    "client-side": {"cursor_factory": psycopg.ClientCursor},
}
conn = psycopg.connect(autocommit=True, **MODES[sys.argv[1]])

AWKWARD = ["NULL", "", " a ", 'q"uo\\te', "{a,b}", "(a,b)", "it's", "żółć 🙂"]


def value(query, *parameters):
    return conn.execute(query, parameters).fetchone()[0]


def sqlstate(query, *parameters):
    try:
        conn.execute(query, parameters)
    except psycopg.Error as error:
        return error.sqlstate


def stored(key):
    return value("SELECT payload FROM advisory_ingest.events WHERE key = %s", key)


def examples():
    assert value("SELECT ingest_once(%s, %s)", "evt-1", Jsonb({"event": "click"}))

    keys, payloads = ["evt-1", "evt-2"], [Jsonb({"n": 1}), Jsonb({"n": 2})]
    assert value("SELECT ingest_batch(%s, %s)", keys, payloads) == [False, True]

    orders = [{"id": str(uuid4()), "total": 9.5}]
    assert value("SELECT ingest_rows(%s, 'orders')", Jsonb(orders)) == [True]

    assert value("SELECT ingest_once(%s, %s, 'readings')", ("oslo", 7), Jsonb({"t": 3}))

    with conn.transaction():
        if value("SELECT claim_once(%s, 'webhooks')", uuid4()):
            conn.execute("INSERT INTO orders (id) VALUES (%s)", [uuid4()])

    assert value("SELECT get_or_create_id('users', %s)", "alice") == 1

    assert value("SELECT sharded_incr(%s, %s)", 4242, uuid4())
    assert value("SELECT sharded_value(%s)", 4242) == 1


def single_events():
    call, key = "SELECT ingest_once(%s, %s)", uuid4()
    for same, other, payload, expected in [
        (42, "42", Json({"a": 1}), {"a": 1}),
        (2**40, str(2**40), json.dumps([1, 2]), [1, 2]),
        (-1, "-1", Jsonb("text"), "text"),
        (key, str(key), None, None),
    ]:
        assert value(call, same, payload) and not value(call, other, payload)
        assert stored(other) == expected
    assert value("SELECT ingest_once(%b, %b, %b)", "binary", Jsonb({}), "default")
    assert value("SELECT ingest_once(key => %s, stream => %s, payload => %s)", "n", "default", "1")
    assert sqlstate(call, None, "{}") == "22004"
    assert sqlstate(call, 1.5, "{}") == "42804"
    assert sqlstate(call, Decimal("1.5"), "{}") == "42804"
    assert sqlstate(call, "broken", "{") == "22P02"


def batches():
    call = "SELECT ingest_batch(%s, %s)"
    assert value(call, [], []) == []
    assert value(call, [1, 2, 1], ['{"a": 1}', None, "{}"]) == [True, True, False]
    assert (stored("1"), stored("2")) == ({"a": 1}, None)
    assert value(call, [uuid4(), uuid4()], [None, None]) == [True, True]
    assert value(call, ["j1", "j2"], [Json([1]), None]) == [True, True]
    assert value("SELECT ingest_batch(%b, %b)", ["j2", "j3"], [Jsonb(1)] * 2) == [False, True]
    assert all(value(call, AWKWARD, [Jsonb({"key": key}) for key in AWKWARD]))
    assert all(stored(key) == {"key": key} for key in AWKWARD)
    assert sqlstate(call, ["a", None], ["1", "2"]) == "22004"
    assert sqlstate(call, ["a"], []) == "2202E"


def rows():
    call = "SELECT ingest_rows(%s, %s)"
    for wrap in (Jsonb, Json, json.dumps):
        order = {"id": str(uuid4()), "note": None}
        assert value(call, wrap([order, order]), "orders") == [True, False]
        assert value(call, [wrap(order), wrap({"id": str(uuid4())})], "orders") == [False, True]
        assert value(call, wrap([]), "orders") == []
    assert value(call, [], "orders") == []
    assert sqlstate(call, None, "orders") == "22004"


def composite_keys():
    assert not value("SELECT ingest_once(ROW(%s::text, %s), NULL, 'readings')", "oslo", 7)
    keys = [("oslo", 7), *((site, 1) for site in AWKWARD)]
    answers = value("SELECT ingest_batch(%s, %s, 'readings')", keys, [None] * len(keys))
    assert answers == [False] + [True] * len(AWKWARD)
    assert conn.execute("SELECT site, number FROM readings").fetchall() == keys
    assert sqlstate("SELECT claim_once(%s, 'readings')", ("oslo", None)) == "22004"


def claims():
    call, key = "SELECT claim_once(%s, %s, %s)", uuid4()
    assert value(call, key, "webhooks", "body")
    assert not value(call, str(key).upper(), "webhooks", "body")
    assert not value(call, key.hex, "webhooks", None)
    assert sqlstate(call, key, "webhooks", "other body") == "ID001"
    assert value("SELECT claim_batch(%s, %s)", [key, uuid4()], "webhooks") == [False, True]
    assert value("SELECT claim_batch(%s, 'offsets')", [1, 2**40]) == [True, True]
    assert value("SELECT claim_batch(%s, 'offsets')", ["01", "2"]) == [False, True]
    assert value("SELECT claim_batch(%s, 'offsets')", []) == []
    assert not value("SELECT claim_once(%s, 'offsets')", Decimal(2))


def guards():
    call = "SELECT created, (stored).nick_name FROM get_or_create(NULL::users, %s)"
    assert value("SELECT get_or_create_id(%s, %s)", "users", "alice") == 1
    for wrap in (Jsonb, Json, json.dumps):
        new, old = {"nick_name": wrap.__name__}, {"nick_name": "alice"}
        found = conn.execute(call, [wrap([new, old])]).fetchall()
        assert found == [(True, wrap.__name__), (False, "alice")]
        assert conn.execute(call, [wrap(old)]).fetchall() == [(False, "alice")]
        assert conn.execute(call, [[wrap(old), wrap(old)]]).fetchall() == [(False, "alice")] * 2
    assert conn.execute(call, [[]]).fetchall() == []
    assert sqlstate("INSERT INTO users (nick_name) VALUES (%s)", "alice") == "23505"


def counters():
    call = "SELECT sharded_incr_batch(%s, %s, %s)"
    assert value("SELECT sharded_incr(%s, %s, %s, %s)", "page", 1, 5, "default")
    assert value(call, ["page", "page"], ["1", "2"], [5, 2**40]) == [False, True]
    assert value(call, [7, 7], [uuid4(), uuid4()], None) == [True, True]
    assert value(call, [], [], []) == []
    assert value("SELECT sharded_value(%s)", "page") == 5 + 2**40
    assert value("SELECT sharded_value(%s)", "7") == 2
    assert sqlstate("SELECT sharded_incr(%s, %s)", "page", None) == "22004"


def stock():
    order, cart = uuid4(), uuid4()
    assert all(value("SELECT sharded_incr_batch(%s, %s, %s, 'stock')", [1, 2], [cart] * 2, [3, 3]))
    assert value("SELECT sharded_take(%s, %s, %s, %s)", 1, order, 2, "stock") == "taken"
    assert value("SELECT sharded_take(%s, %s, %s, 'stock')", "1", str(order), 2) == "already_taken"
    take_all = "SELECT sharded_take_all(%s, %s, %s, 'stock')"
    assert value(take_all, [1, 2], cart, [2, 2]) == "refused"
    assert value("SELECT sharded_release(%s, %s, %s)", 1, order, "stock") == 2
    assert value(take_all, ["1", "2"], str(cart), [2, 2]) == "taken"
    assert value("SELECT sharded_value(%s, %s)", 2, "stock") == 1


def key_locks():
    held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    with conn.transaction():
        conn.execute("SELECT lock_keys(%s, %s)", [[1, 2], "accounts"])
        before = value(held)
        assert value("SELECT try_lock_keys(%s, %s)", ["1", "2"], "accounts")
        assert value("SELECT try_lock_keys(%s, %s)", [], "accounts")
        assert value(held) == before
        assert value("SELECT try_lock_keys(%s, 'accounts')", [uuid4()])
        assert value(held) == before + 1


examples()
single_events()
batches()
rows()
composite_keys()
claims()
guards()
counters()
stock()
key_locks()
