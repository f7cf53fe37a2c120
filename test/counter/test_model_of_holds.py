"""Seeded random holds, confirmations and refunds, compared with a model."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

import psycopg
import pytest

from counters import HOLDS, INSTANT, create, pass_time
from pgcluster import in_thread, wait_until

PRODUCTS = ["a", "B", "c"]
TAKE = "SELECT sharded_take_all(%s::text[], %s, %s::bigint[], 'c', %s)"
CONFIRM = "SELECT sharded_confirm_all(%s::text[], %s, 'c')"
RELEASE = "SELECT sharded_release(%s, %s, 'c', %s)"
COMPACT = "CALL advisory_ingest.compact_counter('c')"


def lines_of(request):
    rng = random.Random(request)
    return {p: rng.choice([1, 1, 2, 5]) for p in rng.sample(PRODUCTS, rng.choice([1, 1, 2, 3]))}


def take(conn, request, hold):
    lines = lines_of(request)
    return conn.value(TAKE, [list(lines), str(request), list(lines.values()), hold])


@dataclass
class Line:
    phase: str = "unknown"
    units: int = 99  # that it has, or may get
    hours: int = 0  # left of a hold


class Model:
    def __init__(self, stocked):
        self.stocked, self.lines = stocked, {}

    def cart(self, request):
        return {p: self.lines.setdefault((request, p), Line()) for p in lines_of(request)}

    def free(self, product):
        return self.stocked - sum(
            line.units
            for (_, p), line in self.lines.items()
            if p == product and line.phase in ("held", "taken")
        )

    def first_of(self, request, *phases):
        present = {line.phase for line in self.cart(request).values()}
        return next((phase for phase in phases if phase in present), None)

    def take(self, request, hours):
        if phase := self.first_of(request, "released", "expired", "held", "taken"):
            return phase if phase in ("released", "expired") else "already_taken"
        cart = self.cart(request)
        wanted = {p: min(amount, cart[p].units) for p, amount in lines_of(request).items()}
        if any(self.free(p) < units for p, units in wanted.items()):
            return "refused"
        for p, line in cart.items():
            line.phase = {None: "taken", 0: "expired"}.get(hours, "held")
            line.units, line.hours = wanted[p], hours
        return "taken"

    def confirm(self, request):
        if phase := self.first_of(request, "released", "expired", "unknown"):
            return phase
        for line in self.cart(request).values():
            line.phase = "taken"
        return "confirmed"

    def release(self, request, product, keep):
        line = self.cart(request)[product]
        units = max(0, line.units - keep) if line.phase in ("held", "taken") else 0
        line.units = min(line.units, keep)
        line.phase = line.phase if keep else "released"
        return units

    def pass_an_hour(self):
        for line in self.lines.values():
            if line.phase == "held":
                line.hours -= 1
                line.phase = "held" if line.hours else "expired"


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_every_answer_is_the_models_when_connections_take_turns(db, conn, level):
    create(conn, 10)
    rng, model, seen = random.Random(level), Model(10), Counter()
    option = "-c default_transaction_isolation=" + level.replace(" ", "\\ ")
    clients = [db.connect(options=option) for _ in range(3)]
    for step in range(1500):
        client, request, dice = rng.choice(clients), step // 5 + rng.randrange(-6, 2), rng.random()
        products = list(lines_of(request))
        if dice < 0.45:
            hours = rng.choice([None, 0, 1, 1, 2])
            answer = take(client, request, {None: None, 0: INSTANT}.get(hours, f"{hours} h"))
            assert answer == model.take(request, hours)
            seen["take", answer] += 1
        elif dice < 0.65:
            answer = client.value(CONFIRM, [products, str(request)])
            assert answer == model.confirm(request)
            seen["confirm", answer] += 1
        elif dice < 0.9:
            request -= rng.choice([0, 10, 10, 20])
            product, keep = rng.choice(list(lines_of(request))), rng.choice([0, 0, 1, 1, 3])
            answer = client.value(RELEASE, [product, str(request), keep])
            assert answer == model.release(request, product, keep)
        elif dice < 0.95:
            with client.transaction(force_rollback=True):
                take(client, request, "1 h")
                client.value(CONFIRM, [products, str(request)])
                client.value(RELEASE, [products[0], str(request), 1])
        elif dice < 0.96:
            client.execute(COMPACT)
        elif dice < 0.98:
            client.execute("SELECT sharded_incr(p, %s, 2, 'c') FROM unnest(%s::text[]) p", [step, PRODUCTS])
            model.stocked += 2
        else:
            pass_time(conn, 3600)
            model.pass_an_hour()
        assert client.value("SELECT sharded_value(%s, 'c')", products[:1]) == model.free(products[0])
    assert set(conn.rows(f"SELECT request_id::int, product, amount FROM {HOLDS}")) == {
        (*key, line.units) for key, line in model.lines.items() if line.phase == "held"
    }
    assert len(seen) == 9, seen


# A sale is booked with the call that makes it, so one snapshot shows every unit.
BOOKS = f"""
    CREATE TABLE sold (request int, product text, units bigint);
    CREATE VIEW stocked AS
        SELECT product, sum(units) AS units, min(units) FILTER (WHERE is_free) AS free
        FROM (SELECT product, value, true FROM advisory_ingest.c_totals
              UNION ALL SELECT product, amount, false FROM {HOLDS}
              UNION ALL SELECT product, units, false FROM sold) parts (product, units, is_free)
        GROUP BY product"""


def shop(conn, seed, steps, calls, seen):
    """Each transaction makes one call, or is about one request. Any error, a deadlock too, fails."""
    rng = random.Random(seed)
    for _ in range(steps):
        request = next(calls) // 3 + rng.randrange(-5, 2)
        lines, dice = lines_of(request), rng.random()
        is_plain = request % 5 == 0
        book = "INSERT INTO sold SELECT %s, * FROM unnest(%s::text[], %s::bigint[])"
        sale = [request, list(lines), list(lines.values())]
        with conn.transaction(force_rollback=rng.random() < 0.1):
            if dice < 0.5:
                answer = take(conn, request, None if is_plain else f"{rng.choice([1, 10, 50, 200])} ms")
                if answer == "taken" and is_plain:
                    conn.execute(book, sale)
            elif dice < 0.75:
                answer = conn.value(CONFIRM, [list(lines), str(request)])
                if answer == "confirmed" and not is_plain:
                    conn.execute(f"{book} ON CONFLICT DO NOTHING", sale)
            elif dice < 0.98:
                # Only sales that are in the books, which a refund then cannot overtake.
                answer = "refund"
                for request, product in conn.rows(
                    "SELECT request, product FROM sold WHERE units > 0 ORDER BY random() LIMIT 1"
                ):
                    units = conn.value(RELEASE, [product, str(request), rng.choice([0, 0, 1])])
                    conn.execute(
                        "UPDATE sold SET units = units - %s WHERE (request, product) = (%s, %s)",
                        [units, request, product],
                    )
            else:
                answer = conn.execute(COMPACT).statusmessage
        seen[answer] += 1


def open_shop(conn):
    create(conn, 20)
    conn.execute(f"{BOOKS}; ALTER TABLE sold ADD PRIMARY KEY (request, product)")


def audit(conn):
    assert not conn.rows("SELECT * FROM stocked WHERE units <> 20 OR free < 0")


def close_shop(conn):
    """Every unit that was not sold can be, and no more."""
    wait_until(lambda: not conn.rows(f"TABLE {HOLDS}"))
    audit(conn)
    for product, free in conn.rows("SELECT product, free FROM stocked"):
        last = "SELECT sharded_take(%s, 'last', %s, 'c')"
        assert conn.value(last, [product, free + 1]) == "refused"
        assert free == 0 or conn.value(last, [product, free]) == "taken"
    assert not conn.rows("TABLE advisory_ingest.counter_c_held")


def test_every_snapshot_of_a_busy_shop_has_all_units(db, conn):
    open_shop(conn)
    calls, seen = itertools.count(), Counter()
    workers = [in_thread(shop, db.connect(), seed, 300, calls, seen) for seed in range(10)]
    while not all(worker.done() for worker in workers):
        audit(conn)
    for worker in workers:
        worker.result()
    close_shop(conn)
    assert min(seen[answer] for answer in ("taken", "refused", "confirmed", "expired")) > 10, seen


def test_a_crash_of_a_busy_shop_loses_no_unit(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database()
    open_shop(db.connect())
    calls, seen = itertools.count(), Counter()
    workers = [in_thread(shop, db.connect(), seed, 10**6, calls, seen) for seed in range(6)]
    wait_until(lambda: seen.total() > 600)
    cluster.crash()
    for worker in workers:
        with pytest.raises(psycopg.OperationalError) as cut:
            worker.result()
        assert cut.value.sqlstate in (None, "57P01", "57P02")
    cluster.start()
    conn = db.connect()
    audit(conn)
    shop(conn, 0, 100, itertools.count(next(calls) - 30), seen)
    close_shop(conn)
