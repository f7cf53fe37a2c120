"""Exactly once under load: many connections, large transactions, cancels, kills and crashes."""

import collections
import contextlib
import itertools
import json
import random
import time

import psycopg
import pytest
from psycopg import errors

from ledgers import LOG, QUICK_RECOVERY, claim_range, create, problems, repeating
from pgcluster import in_thread, wait_until

TABLE = "CREATE TABLE t (k bigint, body jsonb)"


def send(conn, keys, tag=0, form="batch"):
    """Returns the keys that were new."""
    if form == "once":
        answers = [conn.value("SELECT ingest_once(%s, %s, 's')", [k, str(tag)]) for k in keys]
    elif form == "rows":
        rows = json.dumps([{"k": key, "body": tag} for key in keys])
        answers = conn.value("SELECT ingest_rows(%s, 's')", [rows])
    else:
        query = "SELECT ingest_batch(%s::bigint[], array_fill(%s::text, ARRAY[%s::int]), 's')"
        answers = conn.value(query, [keys, tag, len(keys)])
    return list(itertools.compress(keys, answers))


def test_opposite_orders_never_deadlock(db, conn):
    conn.execute(TABLE)
    create(conn, "'t', '{k}', 'body'")
    up, down = db.connect(), db.connect()
    for first in range(0, 50_000, 1000):
        keys = list(range(first, first + 1000))
        calls = [in_thread(send, up, keys), in_thread(send, down, keys[::-1])]
        assert sorted(calls[0].result() + calls[1].result()) == keys
    assert conn.rows("SELECT count(*), count(DISTINCT k) FROM t") == [(50_000, 50_000)]


def test_large_open_transactions_leave_the_lock_table_alone(db, conn):
    conn.execute(TABLE)
    create(conn, "'t', '{k}', 'body'")
    writers = [db.connect(autocommit=False) for _ in range(22)]
    batch = (
        "SELECT true = ALL (ingest_batch(array_agg(i), array_agg('1'::jsonb), 's'))"
        " FROM generate_series(%s::int, %s::int) i"
    )
    singles = "SELECT bool_and(ingest_once(-i, '1', 's')) FROM generate_series(1, 200000) i"
    calls = [in_thread(writers[0].value, singles)]
    calls += [in_thread(writers[1].value, batch, [1_000_001, 2_000_000])]
    calls += [
        in_thread(writer.value, batch, [n * 5000, n * 5000 + 4999])
        for n, writer in enumerate(writers[2:])
    ]
    assert all(call.result() for call in calls)

    assert conn.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0
    conn.execute("SELECT pg_advisory_xact_lock(i) FROM generate_series(1, 64) i")
    for writer in writers:
        writer.commit()
    assert conn.value("SELECT count(*) FROM t") == 1_300_000
    assert claim_range(conn, -200_001, 100_000) == 2


class Client:
    """Sends overlapping keys in transactions that may end in any way, and keeps the model: for each
    transaction's id, the keys that it was told were new, less those of undone savepoints."""

    def __init__(self, db, seed):
        self.db = db
        self.random = random.Random(seed)
        self.won = {}
        self.sent = {}
        self.conn = None

    def run(self, transactions):
        for number in range(transactions):
            try:
                if not self.conn or self.conn.closed:
                    self.conn = self.db.connect(application_name="client")
                    # The driver loses track of its prepared statements when they are cancelled.
                    self.conn.prepare_threshold = None
                    self.conn.execute("SET deadlock_timeout = '20 ms'")
                self.conn.execute("ROLLBACK")
                self.transact(number)
            except (errors.DeadlockDetected, errors.SerializationFailure, errors.QueryCanceled):
                pass
            except errors.AdminShutdown:
                self.conn.close()
            except psycopg.OperationalError:
                if self.conn and not self.conn.closed:
                    raise
        if self.conn:
            self.conn.close()

    def transact(self, number):
        conn, choose = self.conn, self.random
        level = choose.choice(["READ COMMITTED"] * 4 + ["REPEATABLE READ", "SERIALIZABLE"])
        conn.execute(f"BEGIN ISOLATION LEVEL {level}")
        xid = int(conn.value("SELECT pg_current_xact_id()::text"))
        won, sent = self.won.setdefault(xid, []), self.sent.setdefault(xid, [])
        for _ in range(choose.choice([1, 1, 1, 2, 3])):
            form = choose.choice(["once", "batch", "rows"])
            size = 2 if form == "once" else choose.choice([1, 10, 300])
            keys = choose.choices(range(number * 150, number * 150 + 1000), k=size)
            conn.execute("SAVEPOINT s")
            new = send(conn, keys, xid, form)
            if choose.random() < 0.2:
                conn.execute("ROLLBACK TO s")
            else:
                won += new
                sent += keys
        conn.execute("ROLLBACK" if choose.random() < 0.2 else "COMMIT")


@pytest.mark.parametrize("seed, on_error", [(1, "error"), (2, "reject")])
def test_many_connections_against_a_model(db, conn, seed, on_error):
    conn.execute(TABLE)
    create(conn, f"'t', '{{k}}', 'body', on_error => '{on_error}'")
    clients = [Client(db, f"{seed} {number}") for number in range(8)]
    choose, upkeep = random.Random(seed), db.connect()

    def disturb():
        time.sleep(0.01)
        pids = conn.column("SELECT pid FROM pg_stat_activity WHERE application_name = 'client'")
        if pids:
            action = choose.choice(["cancel", "cancel", "terminate"])
            conn.execute(f"SELECT pg_{action}_backend({choose.choice(pids)})")

    def vacuum():
        time.sleep(0.1)
        upkeep.execute(f"VACUUM (INDEX_CLEANUP ON, TRUNCATE OFF) {LOG}")

    with repeating(disturb, vacuum):
        for thread in [in_thread(client.run, 120) for client in clients]:
            thread.result()
    clients_left = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'client'"
    wait_until(lambda: conn.value(clients_left) == 0)

    winners, sent, outcomes = [], set(), collections.Counter()
    for client in clients:
        for xid, keys in client.won.items():
            outcome = conn.value("SELECT pg_xact_status(%s::text::xid8)", [xid])
            outcomes[outcome] += 1
            if outcome == "committed":
                winners += [(key, xid) for key in keys]
                sent.update(client.sent[xid])
    assert outcomes["committed"] > 20 and outcomes["aborted"] > 20
    assert len(winners) == len(dict(winners)), "a key was true twice"
    assert sent <= dict(winners).keys(), "a key was false, but nobody committed it"
    assert sorted(conn.rows("SELECT k, body FROM t")) == sorted(winners)
    assert claim_range(conn, 0, 19_999) == 20_000 - len(winners)
    assert problems(conn) == []
    if on_error == "reject":
        assert conn.rows("TABLE advisory_ingest.s_rejects") == []


def test_kill_the_server_under_load_and_replay(new_cluster):
    cluster = new_cluster(QUICK_RECOVERY)
    db = cluster.create_database()
    db.execute(TABLE)
    create(db, "'t', '{k}', 'body'")
    acknowledged, won, reached = set(), [], [0]

    def write(conn, start, size):
        with contextlib.suppress(psycopg.OperationalError):
            for first in itertools.count(start, size):
                reached.append(first + size)
                keys = list(range(first, first + size))
                won.extend(send(conn, keys))
                acknowledged.update(keys)

    for crash in range(3):
        start, goal = max(0, max(reached) - 5000), len(acknowledged) + 20_000
        writers = [in_thread(write, db.connect(), start, size) for size in (1, 50, 700, 1000)]
        if crash == 1:
            db.execute("CHECKPOINT")
        wait_until(lambda: len(acknowledged) > goal)
        cluster.crash()
        for writer in writers:
            writer.result()
        cluster.start()

    conn, everything = db.connect(), list(range(max(reached)))
    stored = set(conn.column("SELECT k FROM t"))
    assert acknowledged <= stored
    assert len(won) == len(set(won))
    assert set(send(conn, everything)) == set(everything) - stored
    assert conn.column("SELECT k FROM t ORDER BY k") == everything
    assert problems(conn) == []
