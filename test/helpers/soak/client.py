"""Clients that send random transactions, and note what they were told."""

import dataclasses
import random

import psycopg

from .model import CLAIMS, PRODUCTS, units_of

# All that a fault or another client may cause. A lost connection has no SQLSTATE.
EXPECTED_ERRORS = {None, "40001", "40P01", "53100", "57014", "57P01", "57P02", "57P03"}

UPKEEP = [
    "VACUUM advisory_ingest.stream_brief_log, advisory_ingest.stream_orders_log",
    "VACUUM advisory_ingest.stream_young_log, advisory_ingest.counter_likes_log, users",
    "VACUUM advisory_ingest.counter_stock_held",
    "CALL advisory_ingest.prune()",
    "CALL advisory_ingest.compact_counter('likes')",
    "CALL advisory_ingest.compact_counter('stock')",
    "SELECT advisory_ingest.alter_counter('likes', shards => 1 + (random() * 7)::int)",
    "CHECKPOINT",
]


@dataclasses.dataclass
class Transaction:
    """It inserts its receipt, which tells afterwards whether a commit in doubt went through."""

    receipt: int
    facts: list = dataclasses.field(default_factory=list)  # (name, key, answer)
    outcome: str = "rolled back"  # or "in doubt", or "acknowledged"


class Client:
    def __init__(self, db, seed, keys, receipts):
        """`keys` is the range that all clients of a round compete for."""
        self.db, self.keys, self.receipts = db, keys, receipts
        self.random = random.Random(seed)
        self.conn = None
        self.transactions, self.errors = [], []

    def run(self, stop):
        while not stop.is_set():
            self.attempt(self._upkeep if self.random.random() < 0.04 else self._mixed_transaction)
            if self.conn is None:
                stop.wait(0.02)

    def connect(self):
        if self.conn is None:
            self.conn = self.db.connect(application_name="soak", prepare_threshold=None)
        return self.conn

    def attempt(self, work):
        try:
            self.connect()
            work()
        except psycopg.OperationalError as error:
            if error.sqlstate not in EXPECTED_ERRORS:
                raise
            self.errors.append(error.sqlstate)
            self._recover()

    def _recover(self):
        try:
            if self.conn is not None:
                self.conn.execute("ROLLBACK")
        except psycopg.OperationalError:
            self.conn.close()
            self.conn = None

    def transact(self, steps, isolation="READ COMMITTED", commit=True):
        transaction = Transaction(next(self.receipts))
        self.transactions.append(transaction)
        self.conn.execute(f"BEGIN ISOLATION LEVEL {isolation}")
        for step in steps:
            transaction.facts += step(transaction.receipt)
        self.conn.execute("INSERT INTO receipts VALUES (%s)", [transaction.receipt])
        if commit:
            transaction.outcome = "in doubt"
            self.conn.execute("COMMIT")
            transaction.outcome = "acknowledged"
        else:
            self.conn.execute("ROLLBACK")

    def claim(self, name, keys, receipt):
        answers = self.conn.value(CLAIMS[name], {"keys": keys, "receipt": receipt})
        return [(name, key, answer) for key, answer in zip(keys, answers, strict=True)]

    def _upkeep(self):
        self.conn.execute(self.random.choice(UPKEEP))

    def _mixed_transaction(self):
        kinds = [self._claim] * 5 + [self._take] * 2
        kinds += [self._hold, self._hold, self._confirm, self._refund]
        kinds += [self._release, self._tag, self._move_users, self._expiring, self._undone]
        self.transact(
            self.random.choices(kinds, k=self.random.choice([1, 1, 2, 3])),
            self.random.choices(["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"], [8, 1, 1])[
                0
            ],
            commit=self.random.random() < 0.9,
        )

    def _some_keys(self, count, among=None):
        """Mostly this round's, and some retries from earlier rounds."""
        recent, old = self.keys[:among], range(self.keys.stop)
        keys = (
            self.random.choice(old if self.random.random() < 0.2 else recent) for _ in range(count)
        )
        return list(dict.fromkeys(keys))

    def _claim(self, receipt):
        name = self.random.choice(list(CLAIMS))
        sizes = [1, 5] if name == "restocks" else [1, 1, 10, 300]
        return self.claim(name, self._some_keys(self.random.choice(sizes)), receipt)

    def _take(self, _):
        (key,) = self._some_keys(1, among=30)
        query = "SELECT sharded_take(%s, %s, %s, 'stock')"
        return [("take", key, self.conn.value(query, [key % PRODUCTS, key, units_of(key)]))]

    def _release(self, _):
        (key,) = self._some_keys(1, among=30)
        query = "SELECT sharded_release(%s, %s, 'stock')"
        return [("release", key, self.conn.value(query, [key % PRODUCTS, key]))]

    def _about_a_hold(self, name, call, argument):
        """Their request ids are negative, and so apart from those of plain takes."""
        (key,) = self._some_keys(1, among=30)
        values = {"product": key % PRODUCTS, "id": -1 - key, "units": units_of(key), "x": argument}
        return [(name, key, (argument, self.conn.value(f"SELECT {call}", values)))]

    def _hold(self, _):
        call = "sharded_take(%(product)s, %(id)s, %(units)s, 'stock', %(x)s)"
        return self._about_a_hold("hold", call, self.random.choice(["5 ms", "300 ms", "5 s"]))

    def _confirm(self, _):
        return self._about_a_hold("confirm", "sharded_confirm(%(product)s, %(id)s, 'stock')", None)

    def _refund(self, _):
        call = "sharded_release(%(product)s, %(id)s, 'stock', %(x)s)"
        return self._about_a_hold("refund", call, self.random.choice([0, 1, 1, 2]))

    def _tag(self, _):
        (key,) = self._some_keys(1, among=10)
        return [("tags", key, self.conn.value("SELECT get_or_create_id('tags', %s)", [key]))]

    def _move_users(self, _):
        query = "UPDATE users SET month = 1 - month WHERE key = ANY (%s)"
        self.conn.execute(query, [self._some_keys(20)])
        return []

    def _expiring(self, _):
        self.conn.execute("SELECT claim_batch(%s::bigint[], 'brief')", [self._some_keys(300)])
        return []

    def _undone(self, receipt):
        self.conn.execute("SAVEPOINT undone")
        self._claim(receipt)
        self.conn.execute("ROLLBACK TO undone")
        return []
