"""How many locks and how much memory a guard takes, and beside which DDL it must not deadlock."""

import pytest
from psycopg import errors

from ledgers import repeating
from pgcluster import in_thread, wait_until_blocked

GUARD = "CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k')"
FILL = "SELECT advisory_ingest.map_guard('t_k')"
OWN_LOCKS = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()"
MEMORY = "SELECT sum(total_bytes)::bigint FROM pg_backend_memory_contexts"
PARENT = "CREATE TABLE t (id serial, k int, part int DEFAULT 0) PARTITION BY LIST (part)"


def add_partition(part):
    return f"CREATE TABLE t{part} PARTITION OF t FOR VALUES IN ({part})"


def create(conn, partitions):
    conn.execute(f"SET synchronous_commit = off; {PARENT}; {GUARD}")
    for part in range(partitions):
        conn.execute(add_partition(part))


@pytest.mark.timeout(400)
@pytest.mark.parametrize("partitions", [365, 3000])
def test_a_writer_keeps_a_few_locks_however_many_partitions_there_are(db, conn, partitions):
    create(conn, partitions)
    writer = db.connect()
    upsets = ["SELECT", "ANALYZE t7", "CREATE TEMPORARY TABLE aside ()", FILL, "ANALYZE t9"]
    for key, upset in enumerate(upsets):
        conn.execute(upset)
        with writer.transaction():
            writer.execute(f"INSERT INTO t (k, part) VALUES ({key}, 1)")
            writer.execute(f"SELECT get_or_create_id('t', {key}), get_or_create_id('t', -1 - {key})")
            assert writer.value(OWN_LOCKS) < 20


def test_a_hit_under_row_security_locks_one_partition_and_no_index(db, conn):
    create(conn, 30)
    conn.execute(
        f"""INSERT INTO t (k, part) VALUES (1, 7); {FILL}; CREATE ROLE reader; GRANT SELECT (id, k) ON t TO reader;
            ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY seventh ON t USING (part = 7)"""
    )
    conn.execute("SET ROLE reader; BEGIN")
    assert conn.value("SELECT get_or_create_id('t', 1)") == 1
    locked = "SELECT relation::regclass::text FROM pg_locks WHERE pid = pg_backend_pid() ORDER BY 1"
    assert [name for name in conn.column(locked) if name and name.startswith("t")] == ["t", "t7"]


def test_memory_grows_in_line_with_the_partitions_that_a_transaction_adds(db, conn):
    create(conn, 0)
    sizes = []
    with conn.transaction():
        for part in range(601):
            conn.execute(f"{add_partition(part)}; INSERT INTO t (k, part) VALUES ({part}, {part})")
            if part % 300 == 0:
                sizes.append(conn.value(MEMORY))
        with pytest.raises(errors.UniqueViolation), conn.transaction():
            conn.execute("INSERT INTO t (k, part) VALUES (300, 0)")
    assert sizes[2] - sizes[1] < 1.5 * (sizes[1] - sizes[0])


@pytest.mark.parametrize("index", [GUARD, "CREATE UNIQUE INDEX t_k ON t (k)"], ids=["guard", "unique"])
def test_get_or_create_beside_reindex(db, conn, index):
    conn.execute(f"CREATE TABLE t (id serial, k int); {index}")
    caller, admin = db.connect(), db.connect()
    assert caller.value("SELECT get_or_create_id('t', 1)") == 1
    # The state of REINDEX TABLE before it comes to the index.
    admin.execute("BEGIN; LOCK t IN SHARE MODE")
    answer = in_thread(caller.value, "SELECT get_or_create_id('t', 2)")
    wait_until_blocked(conn, caller)
    admin.execute("REINDEX TABLE t; COMMIT")
    assert answer.result() == 2


@pytest.mark.parametrize("insert", ["INSERT INTO t (k) VALUES (1), (2)", "SELECT get_or_create_id('t', 1)"])
def test_an_insert_beside_reindex_of_its_partition(db, conn, insert):
    create(conn, 2)
    writer, admin = db.connect(), db.connect()
    admin.execute("BEGIN; LOCK t0 IN SHARE MODE")
    writer.execute("BEGIN; INSERT INTO t (k, part) VALUES (9, 1)")
    written = in_thread(writer.execute, f"{insert}; COMMIT")
    wait_until_blocked(conn, writer)
    admin.execute("REINDEX TABLE t0; COMMIT")
    written.result()


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("command", ["TRUNCATE t", "REINDEX TABLE t", "REINDEX INDEX t_k", "LOCK t"])
def test_an_insert_into_a_partition_beside_a_command_on_its_parent(db, conn, command, is_mapped):
    create(conn, 2)
    writer, admin = db.connect(), db.connect()
    # Too many for a writer's step to map.
    conn.execute("INSERT INTO t (k) SELECT generate_series(100, 30000)")
    conn.execute(FILL if is_mapped else "REINDEX TABLE t0")
    # The server itself locks the parent for a connection's first row in a partition.
    writer.execute("INSERT INTO t1 (k, part) VALUES (1, 1)")

    writer.execute("BEGIN; INSERT INTO t1 (k, part) SELECT 0, 1 WHERE false")
    done = in_thread(admin.execute, f"BEGIN; {command}; COMMIT" if command == "LOCK t" else command)
    wait_until_blocked(conn, admin)
    writer.execute("INSERT INTO t1 (k, part) VALUES (2, 1); COMMIT")
    done.result()


NEW_PARTITIONS = [
    f"{add_partition(5)}; INSERT INTO t5 (k, part) VALUES (7, 5)",
    """CREATE TABLE t5 (LIKE t); INSERT INTO t5 VALUES (0, 7, 5);
       ALTER TABLE t ATTACH PARTITION t5 FOR VALUES IN (5)""",
]


@pytest.mark.parametrize("add", NEW_PARTITIONS, ids=["created", "attached"])
@pytest.mark.parametrize("writer_first", [True, False])
def test_a_writer_that_passes_a_busy_table_meets_a_new_partition(db, conn, add, writer_first):
    create(conn, 2)
    writer, admin = db.connect(), db.connect()
    writer.execute("INSERT INTO t1 (k, part) VALUES (1, 1); SET lock_timeout = '10s'")
    writer.execute("BEGIN")
    admin.execute("BEGIN; LOCK ONLY t IN SHARE MODE")
    steps = [(writer, "INSERT INTO t1 (k, part) VALUES (7, 1)"), (admin, add)]
    (first, first_step), (second, second_step) = steps if writer_first else reversed(steps)

    first.execute(first_step)
    late = in_thread(second.execute, second_step)
    wait_until_blocked(conn, second)
    first.execute("COMMIT")
    with pytest.raises(errors.UniqueViolation):
        late.result()


def test_a_writer_does_not_pass_a_table_that_is_getting_a_partition(db, conn):
    create(conn, 2)
    writer, admin = db.connect(), db.connect()
    writer.execute("INSERT INTO t1 (k, part) VALUES (1, 1)")
    admin.execute(f"BEGIN; {add_partition(5)}")
    written = in_thread(writer.execute, "INSERT INTO t1 (k, part) VALUES (2, 1); TABLE t")
    wait_until_blocked(conn, writer)
    admin.execute("INSERT INTO t5 (k, part) VALUES (7, 5); COMMIT")
    written.result()


@pytest.mark.parametrize("is_mappable", [True, False])
def test_racing_writers_while_partitions_come_go_and_are_rebuilt(db, conn, is_mappable):
    create(conn, 4)
    if not is_mappable:
        conn.execute("ALTER TABLE t ALTER k TYPE money USING k::money")
    keys = 10_000

    def write(statement):
        db.connect(options="-c synchronous_commit=off -c deadlock_timeout=20ms").execute(
            f"""DO $$ BEGIN FOR i IN 1 .. {keys} LOOP
                    LOOP
                        BEGIN {statement}; EXIT;
                        EXCEPTION WHEN unique_violation THEN EXIT; WHEN deadlock_detected THEN END;
                        COMMIT;
                    END LOOP;
                    COMMIT;
                END LOOP; END $$"""
        )

    def upset(*statements):
        admin = db.connect(options="-c synchronous_commit=off -c deadlock_timeout=1min")
        return lambda: [admin.execute(statement) for statement in statements]

    with repeating(
        upset(
            f"{add_partition(9)}; INSERT INTO t9 (k, part) VALUES (-1, 9)",
            "ALTER TABLE t DETACH PARTITION t9",
            "ALTER TABLE t ATTACH PARTITION t9 FOR VALUES IN (9)",
            "DROP TABLE t9",
            "ANALYZE t0",
            "REINDEX TABLE t1",
            "REINDEX TABLE CONCURRENTLY t2",
            "VACUUM FULL t2",
            "TRUNCATE t3",
        )
    ):
        statements = [
            "INSERT INTO t1 (k, part) VALUES (i, 1)",
            "INSERT INTO t (k, part) VALUES (i, 2)",
            "PERFORM get_or_create_id('t', i)",
        ]
        for writer in [in_thread(write, statement) for statement in statements]:
            writer.result()
    assert conn.rows("SELECT count(*), count(DISTINCT k) FROM t") == [(keys, keys)]
