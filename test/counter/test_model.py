"""Seeded random work on a bounded counter, compared with a model."""

import random
from collections import Counter
from dataclasses import dataclass, field

import psycopg
import pytest

from counters import create
from pgcluster import in_thread, wait_until

PRODUCTS = ["a", "B", "c", "D"]
TAKE = "SELECT sharded_take_all(%s::text[], %s, %s::bigint[], 'c')"
RELEASE = "SELECT sharded_release(%s, %s, 'c')"
RESTOCK = "SELECT sharded_incr_batch(%s::text[], %s::text[], %s::bigint[], 'c')"
COMPACT = "CALL advisory_ingest.compact_counter('c')"


def lines_of(request):
    """A request always has the same products and amounts, whoever sends it."""
    rng = random.Random(request)
    return {p: rng.choice([1, 1, 1, 2, 7]) for p in rng.sample(PRODUCTS, rng.choice([1, 1, 2, 4]))}


def take(conn, request, rng):
    lines = list(lines_of(request).items())
    products, amounts = zip(*rng.sample(lines, len(lines)))
    return conn.value(TAKE, [list(products), str(request), list(amounts)])


def restock(conn, request):
    lines = lines_of(request)
    answers = conn.value(RESTOCK, [list(lines), [str(request)] * len(lines), list(lines.values())])
    assert len(set(answers)) == 1
    return answers[0]


def totals(conn):
    return {product: conn.value("SELECT sharded_value(%s, 'c')", [product]) for product in PRODUCTS}


def assert_no_row_is_overdrawn(conn, initial):
    assert not conn.rows(
        """SELECT * FROM advisory_ingest.counter_c_shards
           WHERE value < CASE shard WHEN 0 THEN -%s ELSE 0 END""",
        [initial],
    )


@pytest.mark.parametrize("initial", [0, 9])
def test_every_answer_is_the_models_when_connections_take_turns(db, conn, initial):
    create(conn, initial)
    rng = random.Random(initial)
    clients = [db.connect() for _ in range(5)]
    units, held, stocked, seen = dict.fromkeys(PRODUCTS, initial), {}, set(), Counter()
    released = set()
    for step in range(1200):
        client, request, dice = rng.choice(clients), rng.randrange(step + 1), rng.random()
        lines = lines_of(request)
        if dice < 0.5:
            if request in released:
                expected = "released"
            elif request in held:
                expected = "already_taken"
            elif any(units[p] < amount for p, amount in lines.items()):
                expected = "refused"
            else:
                expected, held[request] = "taken", dict(lines)
                units.update({p: units[p] - amount for p, amount in lines.items()})
            assert take(client, request, rng) == expected
            seen[expected] += 1
        elif dice < 0.7:
            product = rng.choice(list(lines))
            expected = held.get(request, {}).get(product, 0)
            assert client.value(RELEASE, [product, str(request)]) == expected
            released.add(request)
            if expected:
                held[request][product] = 0
                units[product] += expected
        elif dice < 0.9:
            assert restock(client, request) == (request not in stocked)
            if request not in stocked:
                stocked.add(request)
                units.update({p: units[p] + amount for p, amount in lines.items()})
        elif dice < 0.96:
            with client.transaction(force_rollback=True):
                restock(client, request + 1)
                take(client, request, rng)
        elif dice < 0.99:
            client.execute(COMPACT)
        else:
            client.execute("SELECT advisory_ingest.drop_products(%s::text[], 'c')", [list(lines)])
            units.update(dict.fromkeys(lines, initial))
            for amounts in held.values():
                amounts.update(dict.fromkeys(amounts.keys() & lines, 0))
    assert totals(conn) == units
    assert_no_row_is_overdrawn(conn, initial)
    assert len(seen) == 4


@dataclass
class Event:
    """A call that changed totals or was refused. Times are ticks of one clock."""

    kind: str
    request: int
    changes: dict
    start: int
    end: int


@dataclass
class History:
    events: list = field(default_factory=list)
    clock: list = field(default_factory=lambda: iter(range(10**9)))

    def call(self, conn, kind, request, product, rng):
        lines, start = lines_of(request), next(self.clock)
        if kind == "take":
            kind = take(conn, request, rng)
            changes = {p: -n for p, n in lines.items()} if kind == "taken" else {}
        elif kind == "restock":
            changes = lines if restock(conn, request) else {}
        else:
            units = conn.value(RELEASE, [product, str(request)])
            assert units in (0, lines[product])
            changes = {product: units} if units else {}
        return Event(kind, request, changes, start, next(self.clock))

    def least_total(self, product, initial, during):
        """No total at any moment of that call can have been lower."""
        return initial + sum(
            change
            for event in self.events
            if (change := event.changes.get(product, 0))
            and (event.end < during.start if change > 0 else event.start < during.end)
        )


def work(conn, history, seed, steps):
    """Returns the call that a crash cut short, if any. Any other error, a deadlock too, fails."""
    rng = random.Random(seed)
    for _ in range(steps):
        # Connections draw from the same moving range, so they often send the same request at once.
        request = len(history.events) // 2 + rng.randrange(-12, 4)
        kind = rng.choices(["take", "restock", "release", "compact"], [11, 4, 4, 1])[0]
        call = kind, request, rng.choice(list(lines_of(request)))
        rolls_back = rng.random() < 0.15
        try:
            if kind == "compact":
                conn.execute(COMPACT)
            elif rolls_back:
                with conn.transaction(force_rollback=True):
                    history.call(conn, *call, rng)
            else:
                history.events.append(history.call(conn, *call, rng))
        except psycopg.OperationalError:
            if not conn.closed:
                raise
            return None if kind == "compact" or rolls_back else call
    return None


def model_totals(events, initial):
    return {p: initial + sum(event.changes.get(p, 0) for event in events) for p in PRODUCTS}


@pytest.mark.parametrize("initial", [0, 30])
def test_concurrent_calls_are_exact_and_never_falsely_refused(db, conn, initial):
    create(conn, initial)
    history = History()
    workers = [in_thread(work, db.connect(), history, seed, 250) for seed in range(12)]
    for worker in workers:
        assert worker.result() is None

    applied = Counter((e.kind, e.request, p) for e in history.events for p in e.changes)
    assert set(applied.values()) == {1}
    assert totals(conn) == model_totals(history.events, initial)
    assert_no_row_is_overdrawn(conn, initial)
    refusals = [event for event in history.events if event.kind == "refused"]
    assert len(refusals) > 20
    for refusal in refusals:
        lines = lines_of(refusal.request)
        assert any(history.least_total(p, initial, refusal) < n for p, n in lines.items()), refusal


def was_taken(conn, request, answer):
    """A release can come first, so only the log tells. A claim that was undone has a tombstone."""
    return answer != "released" or conn.value(
        """SELECT count(*) FILTER (WHERE mark > 0) > count(*) FILTER (WHERE forgotten)
           FROM advisory_ingest.counter_c_log, unnest(marks, key_2, key_3) k (mark, request, kind)
           WHERE request = %s AND kind = 't'""",
        [str(request)],
    )


def test_totals_are_exact_after_a_crash(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database()
    create(db.connect(), 30)
    history = History()
    workers = [in_thread(work, db.connect(), history, seed, 10**6) for seed in range(8)]
    wait_until(lambda: len(history.events) > 600)
    cluster.crash()
    cut_short = [call for worker in workers if (call := worker.result())]
    cluster.start()

    # A client that got no answer sends its request again, and then knows that it has happened.
    conn, rng = db.connect(), random.Random(0)
    happened = {(e.kind, e.request, p): n for e in history.events for p, n in e.changes.items()}
    for kind, request, product in sorted(cut_short, key=lambda call: call[0] == "release"):
        answer, lines = history.call(conn, kind, request, product, rng).kind, lines_of(request)
        if kind == "restock":
            happened |= {("restock", request, p): n for p, n in lines.items()}
        elif kind == "take" and answer != "refused" and was_taken(conn, request, answer):
            happened |= {("taken", request, p): -n for p, n in lines.items()}
        elif kind == "release" and ("taken", request, product) in happened:
            happened["release", request, product] = lines[product]

    expected = {p: 30 + sum(n for key, n in happened.items() if key[2] == p) for p in PRODUCTS}
    assert totals(conn) == expected
    assert_no_row_is_overdrawn(conn, 30)
    for kind, request, product in happened:
        again = history.call(conn, "take" if kind == "taken" else kind, request, product, rng)
        assert not again.changes and again.kind != "refused"
    assert not conn.rows("SELECT * FROM advisory_ingest.verify('c')")
