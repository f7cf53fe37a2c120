"""In transaction mode a server connection passes from client to client, and must carry nothing."""

import random

import psycopg
import pytest

from pgcluster import in_thread, wait_until

ADVISORY_LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
WAITERS = "SELECT count(*) FROM pg_locks WHERE NOT granted"

# Each is true if it finds its key unused.
CALLS = [
    "SELECT ingest_once('k', '{}')",
    "SELECT claim_batch('{1,2,3}', 'offsets') = '{t,t,t}'",
    "SELECT created FROM get_or_create(NULL::users, '{\"nick_name\": \"alice\"}')",
    "INSERT INTO users (nick_name) VALUES ('bob') RETURNING true",
    "SELECT sharded_incr('page', 'request')",
    "SELECT sharded_take(1, md5('order'), 1, 'stock') = 'taken'",
    "SELECT try_lock_keys('{a,b}')",
]


@pytest.fixture
def connect(db, pgbouncer):
    def make():
        client = db.connect(**pgbouncer)
        client.prepare_threshold = None
        return client

    return make


def fail(client):
    with pytest.raises(psycopg.errors.NullValueNotAllowed):
        client.execute("SELECT claim_batch('{4,NULL}', 'offsets')")
    client.execute("ROLLBACK")


def roll_back(client):
    client.execute("ROLLBACK")


def disconnect(client):
    client.close()


@pytest.mark.parametrize("end", [fail, roll_back, disconnect])
def test_an_unfinished_transaction_leaves_nothing(conn, connect, end):
    conn.execute("SELECT sharded_incr(1, md5('delivery'), 1, 'stock')")
    first, second = connect(), connect()
    first.execute("BEGIN")
    assert all(first.value(call) for call in CALLS)
    assert conn.value(ADVISORY_LOCKS) > 0
    answer = in_thread(second.value, CALLS[0])
    wait_until(lambda: conn.value(WAITERS), "the second client to wait")

    end(first)
    assert answer.result()
    wait_until(lambda: conn.value(ADVISORY_LOCKS) == 0, "the locks to go", timeout=10)
    assert all(second.value(call) for call in CALLS[1:])
    assert conn.value(ADVISORY_LOCKS) == 0


def test_a_call_that_times_out_leaves_no_lock(conn, connect):
    client = connect()
    with conn.transaction(force_rollback=True):
        conn.execute("SELECT claim_once(50, 'offsets')")
        with pytest.raises(psycopg.errors.LockNotAvailable), client.transaction():
            client.execute("SET LOCAL lock_timeout = '20ms'")
            client.execute("SELECT claim_batch(%s, 'offsets')", [list(range(100))])
    assert conn.value(ADVISORY_LOCKS) == 0
    assert all(client.value("SELECT claim_batch(%s, 'offsets')", [list(range(100))]))


def test_answers_do_not_depend_on_the_server_connection(connect):
    client = connect()
    call = "SELECT pg_backend_pid(), claim_once('01', 's'), claim_once('1', 's')"
    backends = set()
    for key_type, is_another_key in [("text", True), ("bigint", False)]:
        client.execute("SELECT advisory_ingest.create_stream('s', key_type => %s)", [key_type])
        answers = [client.rows(call)[0] for _ in range(3)]
        assert [row[1:] for row in answers] == [(True, is_another_key), *[(False, False)] * 2]
        backends.update(row[0] for row in answers)
        client.execute("SELECT advisory_ingest.drop_stream('s')")
    assert len(backends) == 2


def test_many_clients_that_fail_and_hang_up(conn, connect):
    def work(seed):
        generator, client, acknowledged = random.Random(seed), connect(), []
        for _ in range(40):
            keys = generator.sample(range(400), 5)
            client.execute("BEGIN")
            answers = client.value("SELECT ingest_batch(%s, %s)", [keys, [None] * len(keys)])
            new = [key for key, is_new in zip(keys, answers) if is_new]
            client.execute("SELECT sharded_incr('rows', gen_random_uuid(), %s)", [len(new)])
            if end := generator.choice([None, None, fail, disconnect]):
                end(client)
                client = connect() if client.closed else client
            else:
                client.execute("COMMIT")
                acknowledged += new
        return acknowledged

    workers = [in_thread(work, seed) for seed in range(6)]
    acknowledged = sorted(key for worker in workers for key in worker.result())
    assert conn.column("SELECT key::int FROM advisory_ingest.events ORDER BY 1") == acknowledged
    assert len(set(acknowledged)) == len(acknowledged) == conn.value("SELECT sharded_value('rows')")
    wait_until(lambda: conn.value(ADVISORY_LOCKS) == 0, "the locks to go", timeout=10)
