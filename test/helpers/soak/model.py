"""What the database must hold, worked out from the answers that committed transactions were given."""

import collections

PRODUCTS = 5
INITIAL_STOCK = 40

SCHEMA = f"""
CREATE TABLE receipts (id bigint PRIMARY KEY);
CREATE TABLE orders (key bigint, payload jsonb);
SELECT advisory_ingest.create_stream('orders', 'orders', '{{key}}', 'payload', remember => '1 day');
SELECT advisory_ingest.create_stream('young', key_type => 'bigint');
SELECT advisory_ingest.create_stream('brief', key_type => 'bigint', remember => '100 ms');
SELECT advisory_ingest.create_counter('likes', 'int', 'bigint', shards => 2);
SELECT advisory_ingest.create_counter('stock', 'int', 'bigint', 4, true, initial => {INITIAL_STOCK});
CREATE TABLE users (key bigint, month int) PARTITION BY LIST (month);
CREATE TABLE users_0 PARTITION OF users FOR VALUES IN (0);
CREATE TABLE users_1 PARTITION OF users FOR VALUES IN (1);
CREATE INDEX users_key ON users (key);
SELECT advisory_ingest.guard_unique('users_key', 'skip');
CREATE TABLE tags (id bigserial PRIMARY KEY, key bigint);
CREATE INDEX tags_key ON tags (key);
SELECT advisory_ingest.guard_unique('tags_key');
"""

# Each takes keys and the sender's receipt, and answers true for the keys that were new.
# A key's product is the key modulo PRODUCTS, and the amount of a like is its sender's receipt.
PRODUCTS_OF_KEYS = f"ARRAY(SELECT (k %% {PRODUCTS})::int FROM unnest(%(keys)s::bigint[]) k)"
RECEIPTS = "array_fill(%(receipt)s::bigint, ARRAY[cardinality(%(keys)s::bigint[])])"
CLAIMS = {
    "events": f"SELECT ingest_batch(%(keys)s::bigint[], {RECEIPTS}::text[])",
    "orders": f"SELECT ingest_batch(%(keys)s::bigint[], {RECEIPTS}::text[], 'orders')",
    "young": "SELECT claim_batch(%(keys)s::bigint[], 'young')",
    "likes": f"SELECT sharded_incr_batch({PRODUCTS_OF_KEYS}, %(keys)s::bigint[], {RECEIPTS}, 'likes')",
    "restocks": f"SELECT sharded_incr_batch({PRODUCTS_OF_KEYS}, %(keys)s::bigint[], NULL, 'stock')",
    "users": """
        WITH added AS (INSERT INTO users SELECT k, %(receipt)s %% 2 FROM unnest(%(keys)s::bigint[]) k
                       ORDER BY k RETURNING key)
        SELECT array_agg(k IN (TABLE added) ORDER BY n)
        FROM unnest(%(keys)s::bigint[]) WITH ORDINALITY u (k, n)""",
}

FREE_AND_HELD = f"""
SELECT coalesce((SELECT value FROM advisory_ingest.stock_totals WHERE product = %(product)s), {INITIAL_STOCK}),
       (SELECT coalesce(sum(amount), 0) FROM advisory_ingest.stock_holds WHERE product = %(product)s)"""


def units_of(take):
    return take % 3 + 1


class Model:
    def __init__(self):
        self.winners = {name: {} for name in CLAIMS}  # key: the receipt of the one that got true
        self.takes, self.releases = set(), set()
        self.cancelled = set()  # requests that had a release, before or after their take
        self.holds, self.confirmed, self.expired = set(), set(), set()
        self.kept = {}  # key: the least that any refund of its hold has left
        self.tags = {}  # key: id

    def apply(self, transactions):
        """The transactions have committed, in an unknown order."""
        facts = [(t.receipt, *fact) for t in transactions for fact in t.facts]
        for receipt, name, key, answer in facts:
            if name == "tags":
                assert self.tags.setdefault(key, answer) == answer, f"tag {key} has two ids"
            elif name in CLAIMS and answer:
                assert key not in self.winners[name], f"{name}: {key} was accepted twice"
                self.winners[name][key] = receipt
            elif name == "take" and answer == "taken":
                assert key not in self.takes, f"{key} was taken twice"
                self.takes.add(key)
            elif name == "release" and answer:
                assert key not in self.releases, f"{key} was released twice"
                assert answer == units_of(key)
                self.releases.add(key)
            if name == "release":
                self.cancelled.add(key)
            elif name in ("hold", "confirm", "refund"):
                self._apply_to_hold(name, key, *answer)

        for _, name, key, answer in facts:
            if name in CLAIMS:
                assert key in self.winners[name], f"{name}: {key} was refused, but nobody has it"
            elif name == "take" and answer != "refused":
                assert key in (self.cancelled if answer == "released" else self.takes), (key, answer)
        assert self.releases == self.takes & self.cancelled
        assert self.confirmed | self.expired <= self.holds
        assert not self.confirmed & self.expired

    def _apply_to_hold(self, name, key, argument, answer):
        if name == "refund":
            self.kept[key] = min(argument, self.kept.get(key, argument))
        elif answer == "taken":
            assert key not in self.holds, f"{key} was held twice"
            self.holds.add(key)
        elif answer in ("confirmed", "expired"):
            (self.confirmed if answer == "confirmed" else self.expired).add(key)

    def audit(self, conn, since):
        """Compares the rows from key `since` on, the number of all rows, and every total."""
        stored = {
            "SELECT key::bigint, payload::bigint FROM advisory_ingest.events": self.winners[
                "events"
            ],
            "SELECT key, payload::bigint FROM orders": self.winners["orders"],
            "SELECT key, 0 FROM users": dict.fromkeys(self.winners["users"], 0),
            "SELECT key, id FROM tags": self.tags,
        }
        for query, expected in stored.items():
            assert conn.value(f"SELECT count(*) FROM ({query}) q") == len(expected), query
            rows = conn.rows(f"SELECT * FROM ({query}) q WHERE key >= {since}")
            assert set(rows) ^ {row for row in expected.items() if row[0] >= since} == set(), query

        likes, stock = collections.Counter(), collections.Counter()
        for key, amount in self.winners["likes"].items():
            likes[key % PRODUCTS] += amount
        stock.update(key % PRODUCTS for key in self.winners["restocks"])
        for key in self.takes - self.releases:
            stock[key % PRODUCTS] -= units_of(key)
        for key in self.confirmed:
            stock[key % PRODUCTS] -= min(units_of(key), self.kept.get(key, units_of(key)))
        for product in range(PRODUCTS):
            assert conn.value("SELECT sharded_value(%s, 'likes')", [product]) == likes[product]
            ((free, held),) = conn.rows(FREE_AND_HELD, {"product": product})
            assert free + held == INITIAL_STOCK + stock[product]
            assert 0 <= free <= conn.value("SELECT sharded_value(%s, 'stock')", [product]) <= free + held

        for name in ("default", "orders", "young", "brief", "likes", "stock"):
            assert conn.column("SELECT advisory_ingest.verify(%s)", [name]) == []

    def replay(self, conn, keys):
        """Sends the keys everywhere, and rolls back. Only those with a winner may be known."""
        for name, query in CLAIMS.items():
            with conn.transaction(force_rollback=True):
                answers = conn.value(query, {"keys": keys, "receipt": 0})
            wrong = [key for key, new in zip(keys, answers) if new == (key in self.winners[name])]
            assert wrong == [], name
