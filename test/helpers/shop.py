"""A small application that uses every feature, for tests that move or outlive its database.

It handles numbered events. `Shop.replay` sends all of them again, with some new ones, and checks
every answer and everything that is stored.
"""

import dataclasses
import hashlib
import random
import uuid

import psycopg
import pytest

ROLES = ("shop owner", "writer", "reader", "stranger")
PRODUCTS = 7
STOCK = 100_000
# Does not compress, so it is stored out of line.
LONG_KEY = random.Random(0).randbytes(5000).hex()

OWNED_OBJECTS = """
CREATE TABLE "Shop".orders (
    dropped int, tenant int, "Order id" uuid, body jsonb, line bigserial) PARTITION BY HASH (tenant);
ALTER TABLE "Shop".orders DROP dropped;
CREATE TABLE "Shop".orders_0 PARTITION OF "Shop".orders FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE "Shop".orders_1 PARTITION OF "Shop".orders FOR VALUES WITH (MODULUS 2, REMAINDER 1);
SELECT advisory_ingest.create_stream('New orders', '"Shop".orders', '{tenant,"Order id"}', 'body',
                                     on_mismatch => 'error', on_error => 'reject');
SELECT advisory_ingest.create_stream('hooks', key_type => 'bigint', remember => '30 days');
SELECT advisory_ingest.create_stream('paths', key_type => 'int[]');
SELECT advisory_ingest.grant_stream(name, 'writer') FROM unnest('{New orders,hooks,paths}'::text[]) name;

SELECT advisory_ingest.create_counter('likes', 'int', 'uuid', shards => 4);
SELECT advisory_ingest.create_counter('stock', 'int', bounded => true);
SELECT advisory_ingest.grant_counter(name, 'writer') FROM unnest('{likes,stock}'::text[]) name;
SELECT advisory_ingest.grant_counter('likes', 'reader', read_only => true);

CREATE TABLE "Shop".users (nick text, month int) PARTITION BY LIST (month);
CREATE TABLE "Shop".users_1 PARTITION OF "Shop".users FOR VALUES IN (1);
CREATE TABLE "Shop".users_2 PARTITION OF "Shop".users FOR VALUES IN (2);
CREATE INDEX users_nick ON "Shop".users (lower(nick));
SELECT advisory_ingest.guard_unique('"Shop".users_nick');
CREATE TABLE "Shop".tags (id serial PRIMARY KEY, name text);
CREATE INDEX tags_name ON "Shop".tags (name);
SELECT advisory_ingest.guard_unique('"Shop".tags_name', 'skip');
GRANT SELECT, INSERT ON "Shop".users, "Shop".users_2, "Shop".tags TO writer;
GRANT USAGE ON "Shop".tags_id_seq TO writer;
"""

SETTINGS = [
    """SELECT name, target::text, key, key_types, payload, remember, on_mismatch, on_error, columns,
              owner FROM advisory_ingest.streams ORDER BY 1""",
    """SELECT name, shards, bounded, remember, initial, owner
       FROM advisory_ingest.counters ORDER BY 1""",
    """SELECT name, target::text, on_duplicate, nulls_distinct, state
       FROM advisory_ingest.guards ORDER BY 1""",
]

HOLDS = """SELECT request_id, amount, value
           FROM advisory_ingest.stock_holds JOIN advisory_ingest.stock_totals USING (product)"""


def create_roles(cluster):
    for role in ROLES:
        cluster.database().execute(f'CREATE ROLE "{role}" LOGIN')


def settings_of(db):
    return [db.rows(query) for query in SETTINGS]


def order_id(event):
    return uuid.UUID(bytes=hashlib.md5(str(event).encode()).digest())


def event_key(event):
    return LONG_KEY if event == 0 else f"event {event}"


def send(writer, events):
    """Returns the answers of each stream and counter."""
    keys = [event_key(event) for event in events]
    ids = [order_id(event) for event in events]
    products = [event % PRODUCTS for event in events]
    orders = [
        {"tenant": product, "Order id": str(id), "body": {"n": event}}
        for event, product, id in zip(events, products, ids)
    ]
    calls = {
        "default stream": (
            "SELECT ingest_batch(%s::text[], %s::jsonb[])",
            keys,
            list(map(str, events)),
        ),
        "orders": ("SELECT ingest_rows(%s, 'New orders')", psycopg.types.json.Jsonb(orders)),
        "hooks": ("SELECT claim_batch(%s::bigint[], 'hooks')", events),
        "paths": (
            "SELECT array_agg(claim_once(ARRAY[n, 1], 'paths')) FROM unnest(%s::int[]) n",
            events,
        ),
        "default counter": ("SELECT sharded_incr_batch(%s::int[], %s::text[])", products, keys),
        "likes": (
            "SELECT sharded_incr_batch(%s::int[], %s, %s::bigint[], 'likes')",
            products,
            ids,
            events,
        ),
        "stock": (
            """SELECT array_agg(sharded_take(0, key, 2, 'stock') = 'taken')
               FROM unnest(%s::text[]) key""",
            keys,
        ),
    }
    answers = {name: writer.value(query, values) for name, (query, *values) in calls.items()}
    added = set(
        writer.column(
            'INSERT INTO "Shop".tags (name) SELECT %s || n FROM unnest(%s::int[]) n'
            " RETURNING name",
            ["tag ", events],
        )
    )
    return {**answers, "tags": [f"tag {event}" in added for event in events]}


@dataclasses.dataclass(frozen=True)
class Shop:
    """What a database should hold: the events below `acknowledged`, under these settings."""

    settings: list
    acknowledged: int = 0
    has_holds: bool = False

    @staticmethod
    def install(db, *, altered=False):
        """Needs `create_roles`. `altered` changes the default stream's and counter's settings."""
        db.execute(
            """GRANT CREATE ON SCHEMA advisory_ingest TO "shop owner";
               CREATE SCHEMA "Shop" AUTHORIZATION "shop owner";
               SELECT advisory_ingest.grant_stream('default', 'writer');
               SELECT advisory_ingest.grant_counter('default', 'writer')"""
        )
        if altered:
            db.execute(
                """SELECT advisory_ingest.alter_stream('default', '7 days', on_mismatch => 'error');
                   SELECT advisory_ingest.alter_counter('default', shards => 3, remember => '1 day')"""
            )
        with db.connect(user="shop owner") as owner:
            owner.execute(OWNED_OBJECTS)
        return Shop(settings_of(db))

    @staticmethod
    def open(db, *, altered=False):
        """Creates the roles, installs the application and gives it a history."""
        create_roles(db.cluster)
        return Shop.install(db, altered=altered).trade(db)

    def trade(self, db):
        """Leaves behind committed, rolled-back, forgotten, rejected and released work."""
        with db.connect(user="shop owner") as owner:
            owner.execute("SELECT sharded_incr(0, 'delivery', %s, 'stock')", [STOCK])
            owner.execute("SELECT sharded_take(0, 'returned', 5, 'stock')")
            owner.execute("SELECT sharded_release(0, 'returned', 'stock')")
            owner.execute("SELECT claim_batch(ARRAY(SELECT generate_series(0, 999)), 'hooks')")
            owner.execute(
                "SELECT advisory_ingest.forget(ARRAY(SELECT generate_series(0, 999)), 'hooks')"
            )
            owner.execute(
                """SELECT ingest_rows('[{"tenant": 1, "Order id": "bad"}]', 'New orders')"""
            )
            owner.execute("""INSERT INTO "Shop".users VALUES ('alice', 1)""")
        with db.connect(user="writer") as writer, writer.transaction(force_rollback=True):
            send(writer, list(range(100, 400)))
        return self.replay(db)

    def replay(self, db, new_events=150):
        """Returns what the database should hold afterwards."""
        events = list(range(self.acknowledged + new_events))
        random.Random(self.acknowledged).shuffle(events)
        with db.connect(user="writer") as writer:
            for name, answers in send(writer, events).items():
                accepted = sorted(event for event, answer in zip(events, answers) if answer)
                assert accepted == list(range(self.acknowledged, len(events))), name
                assert None not in answers, name
            self._check_refusals(writer)
            version = "SELECT extversion FROM pg_extension WHERE extname = 'advisory_ingest'"
            if has_holds := writer.value(version) != "0.1.0":
                if not self.has_holds:
                    # A grant that 0.1.0 made does not show holds.
                    db.execute("SELECT advisory_ingest.grant_counter('stock', 'writer')")
                self._hold(writer)

        after = dataclasses.replace(self, acknowledged=len(events), has_holds=has_holds)
        after.check_contents(db)
        self._check_strangers(db)
        for name in ("default", "New orders", "hooks", "paths", "likes", "stock"):
            assert db.rows("SELECT advisory_ingest.verify(%s)", [name]) == []
        return after

    def _hold(self, writer):
        """Leaves an open hold that has been partly released, and an expired one."""
        calls = """SELECT sharded_incr(1, 'delivery', 10, 'stock'), sharded_take(1, 'open', 4, 'stock', '1 day'),
                          sharded_release(1, 'open', 'stock', 3), sharded_take(1, 'over', 6, 'stock', '1 us')"""
        with writer.transaction(force_rollback=self.has_holds):
            expected = (False, "already_taken", 0, "expired") if self.has_holds else (True, "taken", 1, "taken")
            assert writer.rows(calls) == [expected]
        assert writer.rows(HOLDS) == [("open", 3, 7)]
        with writer.transaction(force_rollback=True):
            assert writer.rows(
                """SELECT sharded_take(1, 'rest', 7, 'stock'), sharded_confirm(1, 'over', 'stock'),
                          sharded_confirm(1, 'open', 'stock')"""
            ) == [("taken", "expired", "confirmed")]

    def check_contents(self, db):
        """Only reads, so it serves a standby too."""
        events = range(self.acknowledged)
        by_product = [events[product::PRODUCTS] for product in range(PRODUCTS)]
        assert settings_of(db) == self.settings
        with db.connect() as admin:
            stored = admin.rows("SELECT key, payload FROM advisory_ingest.events ORDER BY payload")
            assert stored == [(event_key(event), event) for event in events]
            stored = admin.column("""SELECT "Order id" FROM "Shop".orders ORDER BY body->'n'""")
            assert stored == [order_id(event) for event in events]
            stored = admin.column('SELECT name FROM "Shop".tags')
            assert sorted(stored) == sorted(f"tag {event}" for event in events)
            rejects = admin.column('SELECT sqlstate FROM advisory_ingest."New orders_rejects"')
            assert rejects == ["22P02"]
            totals = admin.column(
                "SELECT value FROM advisory_ingest.default_totals ORDER BY product"
            )
            assert totals == list(map(len, by_product))
            assert admin.value("SELECT sharded_value(0, 'stock')") == STOCK - 2 * len(events)
            if self.has_holds:
                assert admin.rows(HOLDS) == [("open", 3, 7)]
        with db.connect(user="reader") as reader:
            totals = reader.column(
                "SELECT value FROM advisory_ingest.likes_totals ORDER BY product"
            )
            assert totals == list(map(sum, by_product))
            assert reader.value("SELECT sharded_value(1, 'likes')") == totals[1]

    @staticmethod
    def _check_refusals(writer):
        for table in ("users", "users_2"):
            with pytest.raises(psycopg.errors.UniqueViolation):
                writer.execute(f"""INSERT INTO "Shop".{table} VALUES ('ALICE', 2)""")
        assert writer.value("SELECT sharded_take(0, 'returned', 5, 'stock')") == "released"
        assert writer.value("SELECT sharded_take(0, 'greedy', %s, 'stock')", [STOCK]) == "refused"
        assert not writer.value("SELECT sharded_incr(0, 'delivery', %s, 'stock')", [STOCK])
        with writer.transaction(force_rollback=True):
            changed = "SELECT ingest_once(ROW(0, %s), '{}', 'New orders')"
            try:
                assert writer.value(changed, [order_id(0)]) is None
            except psycopg.Error as mismatch:  # 0.1.0 did not set it aside
                assert mismatch.sqlstate == "ID001"

    @staticmethod
    def _check_strangers(db):
        attempts = {
            "stranger": [
                "SELECT claim_once('k')",
                "SELECT claim_once(1, 'hooks')",
                "SELECT sharded_incr(1, 'r')",
                "SELECT sharded_value(1, 'likes')",
            ],
            "reader": ["SELECT sharded_incr(1, gen_random_uuid(), 1, 'likes')"],
            "writer": ["SELECT advisory_ingest.forget(ARRAY[1], 'hooks')"],
        }
        for role, queries in attempts.items():
            with db.connect(user=role) as connection:
                for query in queries:
                    with pytest.raises(psycopg.errors.InsufficientPrivilege):
                        connection.execute(query)
