"""Guards under load, and beside a real unique index."""

import random

import psycopg
import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked

TWINS = "SELECT count(*) - count(DISTINCT k) FROM t"
OWN_LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"


def create_table(conn, mode="error"):
    conn.execute(
        f"""CREATE TABLE t (id serial, k int, part int DEFAULT 0, n int DEFAULT 0)
                PARTITION BY LIST (part);
            CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0);
            CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
            CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2);
            CREATE INDEX t_k ON t (k);
            SELECT advisory_ingest.guard_unique('t_k', '{mode}');
            SET synchronous_commit = off"""
    )


def run_together(db, *works):
    """Runs each work(connection, random) on a connection of its own."""
    options = "-c synchronous_commit=off"
    running = [
        in_thread(work, db.connect(options=options), random.Random(seed))
        for seed, work in enumerate(works)
    ]
    return [each.result() for each in running]


def test_the_error_is_that_of_a_unique_index(conn):
    def diagnostics():
        conn.execute("INSERT INTO t VALUES (1)")
        with pytest.raises(errors.UniqueViolation) as raised:
            conn.execute("INSERT INTO t VALUES (1)")
        conn.execute("DROP TABLE t")
        fields = "message_primary message_detail schema_name table_name constraint_name"
        return [getattr(raised.value.diag, field) for field in fields.split()]

    conn.execute("CREATE TABLE t (k int); CREATE UNIQUE INDEX t_k ON t (k)")
    real = diagnostics()
    conn.execute("CREATE TABLE t (k int); CREATE INDEX t_k ON t (k)")
    conn.execute("SELECT advisory_ingest.guard_unique('t_k')")
    assert diagnostics() == real


@pytest.mark.parametrize("mode", ["error", "skip"])
def test_random_statements_end_as_with_a_unique_index(conn, mode):
    create_table(conn, mode)
    conn.execute(
        "CREATE TABLE model (id int, k int, part int, n int DEFAULT 0, UNIQUE (k) DEFERRABLE)"
    )
    skip = ""
    if mode == "skip":
        conn.execute("DROP TABLE model; CREATE TABLE model (LIKE t INCLUDING DEFAULTS, UNIQUE (k))")
        skip = "ON CONFLICT DO NOTHING"
    rng = random.Random(5)

    def key():
        return rng.choice(["NULL", *range(25)])

    def statement(number):
        part = rng.randrange(3)
        rows = ", ".join(
            f"({number}, {key()}, {rng.randrange(3)})" for _ in range(rng.randint(1, 3))
        )
        choices = [
            *[f"INSERT INTO {{t}} (id, k, part) VALUES {rows} {{skip}}"] * 3,
            f"UPDATE {{t}} SET k = {key()} WHERE k = {key()}",
            f"UPDATE {{t}} SET k = {key()}, part = {part} WHERE k = {key()}",
            f"UPDATE {{t}} SET part = {part}, n = n + 1 WHERE k < {key()}",
            f"DELETE FROM {{t}} WHERE k % 9 = {key()} OR k IS NULL AND part = {part}",
        ]
        if mode == "error":
            choices += [
                f"UPDATE {{t}} SET k = (k + 1) % 25 WHERE k > {key()}",
                f"""MERGE INTO {{t}} AS old USING (VALUES ({key()}::int)) AS new (k) ON old.k = new.k
                    WHEN MATCHED THEN UPDATE SET k = {key()}, part = {part}
                    WHEN NOT MATCHED THEN INSERT (id, k, part) VALUES ({number}, {key()}, {part})""",
            ]
        return rng.choice(choices)

    def outcome(sql):
        try:
            with conn.transaction():
                return conn.execute(sql).rowcount
        except errors.UniqueViolation:
            return "refused"

    seen = set()
    for batch in range(100):
        with conn.transaction(force_rollback=rng.random() < 0.2):
            for sql in [statement(batch) for _ in range(10)]:
                expected = outcome(sql.format(t="model", skip=skip))
                assert outcome(sql.format(t="t", skip="")) == expected, sql
                seen.add(expected)
            assert conn.value(OWN_LOCKS) == 0
        rows = "SELECT * FROM {} ORDER BY 1, 2, 3, 4"
        assert conn.rows(rows.format("t")) == conn.rows(rows.format("model"))
    assert {"refused", 0, 1, 2} <= seen


@pytest.mark.parametrize("mode", ["error", "skip"])
def test_inserters_beside_updaters_and_movers(db, conn, mode):
    create_table(conn, mode)
    conn.execute("CREATE INDEX ON t (n); INSERT INTO t (k) SELECT generate_series(0, 3)")

    def repeat(statement):
        # In the server, so that the time goes to the race and not to Python.
        return lambda connection, _: connection.execute(
            f"""DO $$ BEGIN FOR i IN 1 .. 4000 LOOP
                    BEGIN {statement};
                    EXCEPTION WHEN unique_violation OR serialization_failure THEN NULL; END;
                    COMMIT;
                END LOOP; END $$"""
        )

    insert = repeat("INSERT INTO t (k, part) VALUES (i % 4, i % 3)")
    update = repeat("UPDATE t SET n = n + 1 WHERE k = i % 2")
    move = repeat("UPDATE t SET part = (part + 2) % 3 WHERE k = 1 + i % 3")
    run_together(db, insert, insert, insert, update, move, move)
    assert conn.column("SELECT id FROM t ORDER BY id") == [1, 2, 3, 4]


@pytest.mark.parametrize("mode", ["error", "skip"])
def test_racing_inserters_never_deadlock(db, conn, mode):
    create_table(conn, mode)

    def insert(connection, rng):
        connection.execute(
            f"""DO $$ BEGIN FOR i IN 1 .. 3000 LOOP
                    BEGIN INSERT INTO t (k, part) VALUES (i, {rng.randrange(3)});
                    EXCEPTION WHEN unique_violation THEN ASSERT '{mode}' = 'error'; END;
                    COMMIT;
                END LOOP; END $$"""
        )

    run_together(db, *[insert] * 6)
    assert conn.rows("SELECT count(*), count(DISTINCT k) FROM t") == [(3000, 3000)]


def test_batches_in_any_order_create_each_key_once(db, conn):
    create_table(conn)

    def ask(connection, rng):
        answers = []
        for first in range(0, 2000, 100):
            keys = rng.sample(range(first, first + 100), 100)
            rows = connection.rows(
                "SELECT (stored).k, (stored).id, created FROM get_or_create(NULL::t, %s)",
                [psycopg.types.json.Jsonb([{"k": k, "part": rng.randrange(3)} for k in keys])],
            )
            assert [k for k, _, _ in rows] == keys
            answers += rows
        return answers

    answers = [row for each in run_together(db, *[ask] * 4) for row in each]
    assert sorted(k for k, _, created in answers if created) == list(range(2000))
    assert {(k, id) for k, id, _ in answers} == set(conn.rows("SELECT k, id FROM t"))
    assert conn.value("SELECT last_value FROM t_id_seq") == 2000


def test_a_long_copy_holds_a_handful_of_locks(conn):
    conn.execute("CREATE TABLE t (k int, locks bigint); CREATE INDEX t_k ON t (k)")
    conn.execute("SELECT advisory_ingest.guard_unique('t_k')")
    conn.execute(
        f"""CREATE FUNCTION count_locks() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN NEW.locks := ({OWN_LOCKS}); RETURN NEW; END $$;
            CREATE TRIGGER "~~" BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.k = 999999)
            EXECUTE FUNCTION count_locks()"""
    )
    with conn.transaction():
        with conn.cursor().copy("COPY t (k) FROM STDIN") as copy:
            copy.write("\n".join(map(str, range(1_000_000))))
        assert conn.value(OWN_LOCKS) == 0
    assert conn.rows("SELECT count(*), max(locks) FROM t") == [(1_000_000, 1)]


def test_a_prepared_transaction_keeps_its_key(db, conn):
    create_table(conn)
    conn.execute("BEGIN; INSERT INTO t (k) VALUES (1); PREPARE TRANSACTION 'held'")
    waiter = db.connect(options="-c lock_timeout=20ms")
    with pytest.raises(errors.LockNotAvailable, match='guard "t_k"'):
        waiter.execute("INSERT INTO t (k, part) VALUES (1, 1)")
    waiter.execute("SET lock_timeout = 0")
    answer = in_thread(waiter.value, "SELECT created FROM get_or_create(NULL::t, '{\"k\": 1}')")
    wait_until_blocked(conn, waiter)
    conn.execute("ROLLBACK PREPARED 'held'")
    assert answer.result()
    assert conn.value(TWINS) == 0
