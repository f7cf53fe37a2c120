"""Key locks from several connections, and the lock table's budget."""

import random

import psycopg
import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until, wait_until_blocked

LOCK_RANGE = "SELECT lock_keys(ARRAY(SELECT generate_series(%s::int, %s::int)), %s)"
ADVISORY_LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
TAKE_OWN_LOCKS = "SELECT count(pg_advisory_xact_lock(i)) FROM generate_series(1, %s::int) i"


def held(connection, kind):
    return connection.value(
        "SELECT count(*) FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid)"
        " WHERE pid = pg_backend_pid() AND kind = %s",
        [kind],
    )


def test_the_kinds_of_lock_name_what_pg_locks_shows(conn):
    kinds = "SELECT kind FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid) ORDER BY 1"
    with conn.transaction():
        conn.execute("SELECT lock_keys(ARRAY['a'])")
        assert conn.column(kinds) == ["user_key", "user_namespace"]


@pytest.mark.parametrize("sizes", [[2, 20], [1000], [20, 1000, 5000]])
def test_calls_in_opposite_orders_exclude_each_other_and_never_deadlock(db, conn, sizes):
    conn.execute("CREATE TABLE total AS SELECT 0 AS n")

    def work(seed):
        rng = random.Random(seed)
        connection = db.connect(autocommit=False, options="-c synchronous_commit=off")
        for _ in range(40):
            keys = list(range(rng.choice(sizes)))[:: 1 if seed % 2 else -1]
            connection.execute("SELECT lock_keys(%s)", [keys])
            n = connection.value("SELECT n FROM total")
            connection.execute("UPDATE total SET n = %s", [n + 1])
            connection.commit()

    for worker in [in_thread(work, seed) for seed in range(6)]:
        worker.result()
    assert conn.value("SELECT n FROM total") == 6 * 40


def test_tries_and_savepoints_agree_with_a_model(db, conn):
    rng = random.Random(6)
    connections = [db.connect(autocommit=False) for _ in range(3)]
    levels = {connection: [set()] for connection in connections}  # the keys of each savepoint

    for _ in range(600):
        connection = rng.choice(connections)
        own = levels[connection]
        action = rng.choice(["try"] * 4 + ["savepoint"] * 2 + ["undo", "release", "commit"])
        if action == "try":
            first = rng.randrange(900)
            keys = set(range(first, first + rng.choice([1, 5, 100])))
            others = [k for c in connections if c is not connection for k in levels[c]]
            is_free = keys.isdisjoint(set().union(*others))
            assert connection.value("SELECT try_lock_keys(%s)", [list(keys)]) == is_free
            own[-1] |= keys if is_free else set()
        elif action == "savepoint":
            connection.execute("SAVEPOINT s")
            own.append(set())
        elif action == "undo" and len(own) > 1:
            connection.execute("ROLLBACK TO s")
            own[-1].clear()
        elif action == "release" and len(own) > 1:
            connection.execute("RELEASE s")
            released = own.pop()
            own[-1] |= released
        elif action == "commit":
            connection.commit()
            own[:] = [set()]

        keys_held = len(set().union(*own))
        assert held(connection, "user_key") == keys_held
        # Every lock beyond the transaction's own 32 is paid for, and no permit is kept idle.
        assert -63 < 63 * held(connection, "permit") - max(0, keys_held + 2 - 32) < 63
        assert 32 + 63 * held(connection, "permit") >= keys_held


def test_keys_with_one_hashtext_do_not_wait_for_each_other(db, conn):
    first, second = conn.value(
        "SELECT array_agg(i::text) FROM generate_series(1, 300000) i"
        " GROUP BY hashtext(i::text) HAVING count(*) = 2 LIMIT 1"
    )
    holder = db.connect(autocommit=False)
    holder.execute("SELECT lock_keys(%s)", [[first]])
    assert conn.value("SELECT try_lock_keys(%s)", [[second]])


@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
def test_the_end_of_a_transaction_releases_everything(db, conn, ending):
    holder = db.connect(autocommit=False)
    holder.execute(LOCK_RANGE, [1, 1000, "fine"])
    holder.execute(LOCK_RANGE, [1, 50_000, "coarse"])
    assert conn.value(ADVISORY_LOCKS) > 1000
    getattr(holder, ending)()
    wait_until(lambda: conn.value(ADVISORY_LOCKS) == 0)


def test_a_prepared_transaction_keeps_its_keys_and_permits_over_a_crash(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database()
    with db.connect() as holder:
        holder.execute("BEGIN")
        holder.execute(LOCK_RANGE, [1, 1000, "default"])
        holder.execute("PREPARE TRANSACTION 'p'")
        holder.execute("BEGIN")
        holder.execute(LOCK_RANGE, [1001, 2000, "default"])
        assert held(holder, "permit") == 16  # the last transaction's are not its own
        holder.execute("ROLLBACK")
    cluster.crash()
    cluster.start()
    spent = "SELECT key_budget - key_budget_available FROM advisory_ingest.lock_headroom"
    assert db.value(spent) == 16 * 63
    assert not db.value("SELECT try_lock_keys('{1000}')")
    db.execute("COMMIT PREPARED 'p'")
    assert db.value(spent) == 0
    assert db.value("SELECT try_lock_keys('{1000}')")


def test_twenty_greedy_connections_in_several_databases_leave_a_bystander_its_share(db, conn):
    databases = [db, *(db.cluster.create_database(f"other_{i}") for i in range(3))]

    def grab(number):
        connection = databases[number % 4].connect(autocommit=False)
        for step, count in enumerate([1000, 1000, 500, 60, 1_000_000 if number < 2 else 5000]):
            first = step * 1000
            connection.execute(LOCK_RANGE, [first, first + count - 1, f"namespace {number}"])
        return connection

    holders = [future.result() for future in [in_thread(grab, number) for number in range(20)]]
    capacity, in_use = conn.rows("SELECT capacity, in_use FROM advisory_ingest.lock_headroom")[0]
    assert 2000 < in_use <= capacity / 2 + len(holders) * 32
    assert conn.value(TAKE_OWN_LOCKS, [64]) == 64
    assert conn.value("SELECT try_lock_keys(ARRAY(SELECT generate_series(1, 1000)))")
    assert not conn.value("SELECT try_lock_keys('{7}', 'namespace 0')")


def test_single_calls_outgrow_the_budget_and_leave_room_for_a_thousand_keys(db):
    greedy, other = db.connect(autocommit=False), db.connect(autocommit=False)
    greedy.execute("SELECT count(lock_keys(ARRAY[i])) FROM generate_series(1, 200000) i")
    assert not other.value("SELECT try_lock_keys('{200000}')")
    other.execute(LOCK_RANGE, [1, 1000, "other"])
    assert held(other, "user_key") == 1000


def test_the_smallest_lock_table_is_enough(new_cluster):
    db = new_cluster({"max_locks_per_transaction": 10, "max_connections": 5}).create_database()
    holder, other = db.connect(autocommit=False), db.connect()
    for count in (1, 10, 1000):
        holder.execute(LOCK_RANGE, [1, count, "n" * 100])
        assert not other.value("SELECT try_lock_keys(ARRAY[%s], %s)", [count, "n" * 100])


def test_a_timeout_names_the_namespace_and_leaves_nothing(db, conn):
    holder = db.connect(autocommit=False)
    holder.execute("SELECT lock_keys('{500}', 'accounts')")
    before = conn.value(ADVISORY_LOCKS)
    conn.execute("SET lock_timeout = '10 ms'")
    with pytest.raises(errors.LockNotAvailable, match='locking keys in namespace "accounts"'):
        conn.execute(LOCK_RANGE, [1, 1000, "accounts"])
    assert conn.value(ADVISORY_LOCKS) == before


def test_a_parallel_worker_takes_no_locks_that_would_end_with_it(conn):
    conn.execute(
        """CREATE TABLE jobs WITH (parallel_workers = 2) AS SELECT generate_series(1, 10) id;
           CREATE FUNCTION grab(id int) RETURNS boolean PARALLEL SAFE LANGUAGE plpgsql
               AS 'BEGIN RETURN try_lock_keys(ARRAY[id]); END';
           SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
           SET parallel_leader_participation = off"""
    )
    with pytest.raises(errors.InvalidTransactionState, match="parallel worker"):
        conn.execute("SELECT count(*) FROM jobs WHERE grab(id)")
    with conn.transaction():
        assert conn.value("SELECT count(*) FROM jobs WHERE try_lock_keys(ARRAY[id])") == 10
        assert held(conn, "user_key") == 10


def test_the_extension_may_live_in_its_own_schema(db):
    other = db.cluster.create_database("own_schema", extension=False)
    other.execute("CREATE SCHEMA advisory_ingest")
    other.execute("CREATE EXTENSION advisory_ingest SCHEMA advisory_ingest")
    assert other.value("SELECT advisory_ingest.try_lock_keys('{1}')")


# What docs/key-locks.md says of advisory locks, the server's own and these alike.

BOTH_KINDS = pytest.mark.parametrize(
    "lock", ["SELECT pg_advisory_xact_lock(%s)", "SELECT lock_keys(ARRAY[%s])"]
)


@BOTH_KINDS
def test_the_deadlock_detector_sees_advisory_locks(db, conn, lock):
    first = db.connect(autocommit=False, options="-c deadlock_timeout=1h")
    second = db.connect(autocommit=False, options="-c deadlock_timeout=10ms")
    first.execute(lock, [1])
    second.execute(lock, [2])
    survivor = in_thread(first.execute, lock, [2])
    wait_until_blocked(conn, first)
    with pytest.raises(errors.DeadlockDetected, match="advisory lock"):
        second.execute(lock, [1])
    survivor.result()


def test_max_locks_per_transaction_sizes_a_pool_and_caps_no_transaction(new_cluster):
    db = new_cluster().create_database()
    greedy, bystander = db.connect(autocommit=False), db.connect()
    assert greedy.value("SHOW max_locks_per_transaction") == "64"
    assert greedy.value(TAKE_OWN_LOCKS, [5000]) == 5000

    # Session locks outlast the error, so the pool stays full and the bystander pays.
    with pytest.raises(psycopg.OperationalError, match="out of shared memory"):
        greedy.execute("SELECT count(pg_advisory_lock(i)) FROM generate_series(1, 1000000) i")
    with pytest.raises(errors.OutOfMemory):
        bystander.execute("SELECT pg_advisory_xact_lock(-i) FROM generate_series(1, 64) i")


@BOTH_KINDS
def test_a_released_savepoint_frees_no_lock(db, conn, lock):
    holder = db.connect(autocommit=False)
    holder.execute("SAVEPOINT outermost")
    holder.execute("SAVEPOINT s")
    holder.execute(lock, [1])
    holder.execute("RELEASE s")
    waiter = db.connect()
    waiting = in_thread(waiter.execute, lock, [1])
    wait_until_blocked(conn, waiter)
    holder.execute("ROLLBACK TO outermost")
    waiting.result()


@pytest.mark.parametrize("function", ["lock_keys", "try_lock_keys"])
@pytest.mark.parametrize(
    "key", ["'Ann'::citext", "'Ann'::nick", "ROW('Ann'::citext)", "'Ann' COLLATE blind"]
)
def test_keys_with_an_equality_of_their_own_are_refused(conn, icu, function, key):
    conn.execute(
        """CREATE EXTENSION citext; CREATE DOMAIN nick AS citext;
           CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"""
    )
    with pytest.raises(errors.DatatypeMismatch):
        conn.execute(f"SELECT {function}(ARRAY[{key}], current_user)")
    conn.execute(f"""SELECT {function}(ARRAY[lower(({key})::text) COLLATE "C"])""")
