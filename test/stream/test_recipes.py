"""The Python examples of docs/stream-recipes.md, taken from the page."""

import threading
from types import SimpleNamespace

import pytest

from doc_examples import code_blocks, run_sql
from pgcluster import CHECKOUT, in_thread

PAGE = CHECKOUT / "docs" / "stream-recipes.md"


@pytest.fixture
def recipes(db):
    run_sql(PAGE, db)
    names = {}
    exec("\n".join(code_blocks(PAGE, "python")), names)
    return SimpleNamespace(**names)


class Consumer:
    """Stands in for confluent_kafka's: delivers from the committed offset."""

    def __init__(self, events):
        self.events, self.is_down = events, True

    def consume(self, num_messages, timeout):
        return [self.message(*event) for event in self.events]

    @staticmethod
    def message(id, body):
        headers = id and [("event-id", id)]
        return SimpleNamespace(error=lambda: None, headers=lambda: headers, value=lambda: body)

    def commit(self, asynchronous):
        if self.is_down:
            raise ConnectionError
        self.events = []


def test_the_kafka_consumer_survives_a_lost_commit_and_bad_messages(conn, recipes):
    bad = [(None, b"2"), (b"c", b"{"), (b"d", b'"\xff\x00"')]
    consumer = Consumer([(b"a", b"1"), *bad, (b"b", None), (b"a", b"1")])
    with pytest.raises(ConnectionError):
        recipes.consume_batch(consumer, conn)
    consumer.is_down = False
    for _ in range(2):
        recipes.consume_batch(consumer, conn)
    assert consumer.events == []
    assert conn.rows("SELECT event_id, body FROM orders") == [("a", 1), ("b", None)]
    rejected = conn.column("SELECT DISTINCT key FROM advisory_ingest.orders_rejects ORDER BY 1")
    assert rejected == ["c", "d", None]


def test_the_idempotency_key(db, conn, recipes):
    def never():
        pytest.fail("the work ran twice")

    def work():
        assert recipes.handle(db.connect(), "k", "pay", never) == (409, "still in progress")
        return "paid"

    with pytest.raises(ZeroDivisionError):
        recipes.handle(conn, "k", "pay", lambda: 1 / 0)
    assert recipes.handle(conn, "k", "pay", work) == (200, "paid")
    assert recipes.handle(conn, "k", "pay", never) == (200, "paid")
    assert recipes.handle(conn, "k", "refund", never)[0] == 422
    conn.execute("SELECT advisory_ingest.forget(ARRAY['k'], 'requests')")
    assert recipes.handle(conn, "k", "refund", lambda: "refunded") == (200, "refunded")


def test_stored_responses_are_cleaned_up_and_may_be_gone(conn, recipes):
    for key in ("old", "returning", "new"):
        recipes.handle(conn, key, "pay", lambda: "paid")
    conn.execute("UPDATE responses SET stored_at = now() - interval '2 days' WHERE key <> 'new'")
    conn.execute("SELECT advisory_ingest.forget('{returning}', 'requests')")
    recipes.handle(conn, "returning", "pay", lambda: "paid again")
    recipes.clean_up(conn)
    assert conn.column("SELECT key FROM responses ORDER BY 1") == ["new", "returning"]
    assert recipes.handle(conn, "old", "pay", lambda: pytest.fail("the work ran twice"))[0] == 410


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_the_retry_loop(db, recipes, level):
    both_hold_one = threading.Barrier(2)

    def send(first, second):
        conn, attempts = db.connect(), []
        conn.execute(f"SET default_transaction_isolation = '{level}'; SET deadlock_timeout = 10")

        def work():
            attempts.append([conn.value("SELECT claim_once(%s)", [first])])
            if len(attempts) == 1:
                both_hold_one.wait()
            return attempts[-1] + [conn.value("SELECT claim_once(%s)", [second])]

        return recipes.in_transaction(conn, work), len(attempts) > 1

    calls = [in_thread(send, "a", "b"), in_thread(send, "b", "a")]
    (loser, loser_retried), (winner, winner_retried) = sorted(call.result() for call in calls)
    assert (loser, winner) == ([False, False], [True, True])
    assert loser_retried or winner_retried
