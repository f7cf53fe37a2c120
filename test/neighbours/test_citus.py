"""A Citus coordinator with two workers, all on loopback. Skipped unless the server has Citus."""

import contextlib
import itertools
import json
import random

import psycopg
import pytest
from psycopg import errors

from doc_examples import run_sql, section_of
from pgcluster import CHECKOUT, Build, Cluster, in_thread, wait_until_blocked

pytestmark = pytest.mark.skipif(not Build().has_extension("citus"), reason="the server has no Citus")

SETTINGS = {
    "shared_preload_libraries": "citus",
    "citus.enable_statistics_collection": "off",
    "citus.local_hostname": "127.0.0.1",
    "citus.node_conninfo": "sslmode=disable",
    "citus.shard_count": 4,
    "wal_level": "logical",
    "fsync": "off",
}
LAYOUTS = {
    "distributed": "create_distributed_table('t', 'tenant')",
    "single shard": "create_distributed_table('t', NULL)",
    "reference": "create_reference_table('t')",
    "local": "citus_add_local_table_to_metadata('t')",
}
database_names = (f"test{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def servers():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Cluster(SETTINGS, loopback=True)) for _ in range(3)]


@pytest.fixture
def nodes(servers):
    """The coordinator's database, then those of the workers."""
    name = next(database_names)
    nodes = [server.create_database(name, extension=False) for server in servers]
    for node in nodes:
        node.execute("CREATE EXTENSION citus")
    nodes[0].execute("SELECT citus_set_coordinator_host('127.0.0.1', %s)", [servers[0].port])
    for worker in servers[1:]:
        nodes[0].execute("SELECT citus_add_node('127.0.0.1', %s)", [worker.port])
    nodes[0].execute("CREATE EXTENSION advisory_ingest")
    yield nodes
    faults = [line for server in servers for line in server.new_faults()]
    for server in servers:
        server.close_connections()
        server.database().execute(f"DROP DATABASE {name} (FORCE)")
    assert faults == []


@pytest.fixture
def db(nodes):
    nodes[0].execute("CREATE TABLE t (id bigint, tenant int, n int DEFAULT 1 CHECK (n > 0))")
    return nodes[0]


def distribute(conn, layout="distributed"):
    conn.execute(f"SELECT {LAYOUTS[layout]}")


def create_stream(conn, options=""):
    conn.execute(f"SELECT advisory_ingest.create_stream('s', 't', '{{id}}' {options})")


def fill(conn, rows):
    conn.execute("INSERT INTO t SELECT g, g %% 7 FROM generate_series(1, %s::int) g", [rows])


def send(conn, *events):
    rows = [row if isinstance(row, dict) else {"id": row, "tenant": row % 7} for row in events]
    return conn.value("SELECT ingest_rows(%s, 's')", [json.dumps(rows)])


def ids(conn):
    return conn.column("SELECT id FROM t ORDER BY id")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stream_learns_the_keys_in_the_shards(conn, layout):
    distribute(conn, layout)
    fill(conn, 100)
    create_stream(conn)
    assert [send(conn, key) for key in (1, 100, 101)] == [[False], [False], [True]]


def test_keys_are_learned_beside_writers(db, conn):
    distribute(conn)
    fill(conn, 100)
    create_stream(conn, ", learn => false")
    learner, writer = db.connect(), db.connect(autocommit=False)
    writer.execute("INSERT INTO t VALUES (101, 1), (102, 2), (103, 3)")
    learning = in_thread(learner.execute, "CALL advisory_ingest.learn_keys('s')")
    wait_until_blocked(conn, learner)
    conn.execute("INSERT INTO t VALUES (104, 4)")
    writer.commit()
    learning.result()
    assert send(conn, *range(1, 106)) == [False] * 104 + [True]


def test_a_policy_that_binds_the_owner_hides_no_key(conn):
    conn.execute("CREATE ROLE keeper LOGIN")
    conn.execute("ALTER TABLE t OWNER TO keeper, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    distribute(conn)
    fill(conn, 10)
    with pytest.raises(errors.InsufficientPrivilege, match="row-level security"):
        create_stream(conn)
    conn.execute("ALTER TABLE t NO FORCE ROW LEVEL SECURITY")
    create_stream(conn)
    assert send(conn, 10, 11) == [False, True]


def test_a_partition_can_be_created_and_not_attached(conn):
    conn.execute("DROP TABLE t; CREATE TABLE t (id bigint, tenant int) PARTITION BY RANGE (id)")
    distribute(conn)
    create_stream(conn)
    conn.execute("CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10)")
    conn.execute("CREATE TABLE high (LIKE t); INSERT INTO high VALUES (10, 3)")
    with pytest.raises(errors.FeatureNotSupported, match="Citus"):
        conn.execute("ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (10) TO (20)")
    assert send(conn, 1, 2, 1) == [True, True, False]
    assert ids(conn) == [1, 2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batches_and_inlets_reach_the_shards(conn, layout):
    distribute(conn, layout)
    create_stream(conn)
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")
    assert send(conn, 1, 2, {"id": 1, "tenant": 5}, 3) == [True, True, False, True]
    conn.execute("INSERT INTO t_in VALUES (3, 0), (4, 1), (5, 2)")
    with conn.cursor().copy("COPY t_in (id, tenant) FROM STDIN") as copy:
        for key in range(1, 12001):
            copy.write_row((key, key % 5))
    with conn.transaction(force_rollback=True):
        assert send(conn, 20000, 20001) == [True, True]
    assert ids(conn) == list(range(1, 12001))
    assert conn.value("SELECT sum(n) FROM t") == 12000
    assert send(conn, 20000) == [True]


def test_an_inlet_takes_the_rows_of_a_distributed_query(conn):
    distribute(conn)
    create_stream(conn)
    conn.execute(
        """SELECT advisory_ingest.create_inlet('t_in', 's');
           CREATE TABLE staged (LIKE t); SELECT create_distributed_table('staged', 'tenant');
           INSERT INTO staged SELECT g % 50, g, 1 FROM generate_series(1, 200) g"""
    )
    conn.execute("INSERT INTO t_in TABLE staged")
    assert ids(conn) == list(range(50))


def test_values_arrive_as_they_were_sent(conn):
    conn.execute(
        """CREATE TYPE mood AS ENUM ('up', 'down');
           CREATE TABLE v (id text, serial bigserial, code char(3), bits bit(4), m mood, list int[],
                           body text);
           SELECT create_distributed_table('v', 'id');
           SELECT advisory_ingest.create_stream('s', 'v', '{id}')"""
    )
    row = {"code": "abc", "bits": "1010", "m": "up", "list": [1, 2], "body": "é\t\\" * 50000}
    keys = ["a", "k" * 5000]
    assert send(conn, *({"id": key, **row} for key in keys)) == [True, True]
    assert conn.column("SELECT to_jsonb(v) FROM v ORDER BY id") == [
        {"id": key, "serial": serial, **row} for serial, key in enumerate(keys, 1)
    ]


def test_racing_writers_store_each_event_once(db, conn):
    distribute(conn)
    create_stream(conn)

    def write(seed):
        own, generator = db.connect(), random.Random(seed)
        keys = generator.sample(range(1000), 1000)
        rows = [{"id": key, "tenant": generator.randrange(100)} for key in keys]
        return sum(sum(send(own, *rows[at : at + 50])) for at in range(0, 1000, 50))

    assert sum(writer.result() for writer in [in_thread(write, seed) for seed in range(4)]) == 1000
    assert ids(conn) == list(range(1000))


@pytest.mark.parametrize("keys", [[1], [1, 8]], ids=["one row", "two rows for one shard"])
def test_a_commit_that_fails_on_the_coordinator_leaves_no_row_on_a_worker(db, conn, keys):
    distribute(conn)
    create_stream(conn)
    conn.execute("CREATE TABLE skew (n int)")
    loser, winner = db.connect(autocommit=False), db.connect(autocommit=False)
    for own in (loser, winner):
        own.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        own.execute("INSERT INTO skew SELECT count(*) FROM skew")
    assert all(send(loser, *keys))
    winner.commit()
    with pytest.raises(errors.SerializationFailure):
        loser.commit()
    assert all(send(conn, *keys))
    assert ids(conn) == keys


def test_answers_are_right_when_the_targets_own_index_knows_a_key(conn):
    conn.execute("ALTER TABLE t ADD UNIQUE (id, tenant)")
    distribute(conn)
    create_stream(conn)
    conn.execute("INSERT INTO t SELECT g, g % 7 FROM generate_series(3, 100, 3) g")
    assert send(conn, *range(1, 101)) == [key % 3 != 0 for key in range(1, 101)]
    assert ids(conn) == list(range(1, 101))


def test_a_row_that_a_worker_refuses_is_the_one_set_aside(conn):
    distribute(conn)
    create_stream(conn, ", on_error => 'reject'")
    rows = [{"id": key, "tenant": key, "n": 1} for key in range(600)]
    rows[3]["n"], rows[400]["tenant"] = 0, None
    assert send(conn, *rows) == [None if key in (3, 400) else True for key in range(600)]
    assert ids(conn) == [key for key in range(600) if key not in (3, 400)]
    conn.execute("ALTER TABLE t DROP CONSTRAINT t_n_check")
    assert conn.rows("SELECT * FROM advisory_ingest.redrive('s')") == [(1, 0, 1)]


def test_neither_owner_nor_sender_is_a_superuser(db, conn):
    for statement in [
        "CREATE ROLE owner LOGIN",
        "CREATE ROLE sender LOGIN",
        "GRANT CREATE ON SCHEMA public, advisory_ingest TO owner",
        "ALTER TABLE t OWNER TO owner",
    ]:
        conn.execute(statement)
    owner = db.connect(user="owner")
    distribute(owner)
    create_stream(owner)
    owner.execute("SELECT advisory_ingest.grant_stream('s', 'sender')")
    assert send(db.connect(user="sender"), 1, 2, 1) == [True, True, False]
    assert ids(conn) == [1, 2]


def test_a_stream_goes_on_as_its_target_is_distributed_altered_and_moved(nodes, conn):
    create_stream(conn)
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")
    assert send(conn, 1, 2) == [True, True]
    distribute(conn)
    assert send(conn, 2, 3) == [False, True]
    conn.execute("ALTER TABLE t RENAME n TO amount")
    conn.execute("ALTER TABLE t ADD note text")
    conn.execute(
        "SELECT citus_drain_node('127.0.0.1', %s, 'block_writes')", [nodes[1].cluster.port]
    )
    conn.execute("INSERT INTO t_in (id, tenant, amount, note) VALUES (3, 1, 1, ''), (4, 1, 1, '')")
    assert ids(conn) == [1, 2, 3, 4]


REFERENCE = """CREATE TABLE tenants AS SELECT generate_series(0, 5) AS id;
               ALTER TABLE tenants ADD PRIMARY KEY (id); SELECT create_reference_table('tenants')"""
REFER = "ALTER TABLE t ADD FOREIGN KEY (tenant) REFERENCES tenants"


@pytest.mark.parametrize(
    "takeover",
    [
        REFER,
        "SELECT citus_add_local_table_to_metadata('t')",
        "SELECT create_distributed_table_concurrently('t', 'tenant')",
        "SELECT citus_add_local_table_to_metadata('t_in')",
        "SELECT citus_add_local_table_to_metadata('advisory_ingest.stream_s_log')",
    ],
)
def test_no_table_of_a_stream_becomes_a_shard(conn, takeover):
    """The stream would go on writing to the shard, which loses its sequences and can be replaced."""
    conn.execute(f"ALTER TABLE t ADD serial serial; {REFERENCE}")
    create_stream(conn)
    conn.execute("SELECT advisory_ingest.create_inlet('t_in', 's')")
    with pytest.raises(errors.DependentObjectsStillExist, match='stream "s"'):
        conn.execute(takeover)
    conn.execute("INSERT INTO t_in (id) VALUES (1), (1)")
    conn.execute("ALTER TABLE t RENAME TO t_202701")
    conn.execute("DO $$ BEGIN ALTER TABLE t_202701 RENAME TO t; END $$")
    assert conn.rows("SELECT id, n, serial FROM t") == [(1, 1, 1)]


def test_a_stream_into_a_table_that_refers_to_a_reference_table(conn):
    conn.execute(f"ALTER TABLE t ADD serial serial; {REFERENCE}")
    conn.execute(REFER)
    create_stream(conn)
    assert send(conn, 1, 2, 1) == [True, True, False]
    with pytest.raises(errors.ForeignKeyViolation):
        send(conn, 6)
    # Citus would make it a plain table again.
    with pytest.raises(errors.DependentObjectsStillExist, match='stream "s"'):
        conn.execute("DROP TABLE tenants CASCADE")
    assert send(conn, 1) == [False]
    assert conn.rows("SELECT id, serial FROM t ORDER BY id") == [(1, 1), (2, 2)]


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_keys_are_not_learned_with_a_workers_old_snapshot(db, conn, level):
    distribute(conn)
    conn.execute(f"BEGIN ISOLATION LEVEL {level}; TABLE t")
    fill(db.connect(), 10)
    with pytest.raises(errors.FeatureNotSupported, match="isolation level"):
        create_stream(conn)
    conn.execute("ROLLBACK")


@pytest.mark.parametrize(
    "conversion", ["alter_distributed_table('t', shard_count => 6)", "undistribute_table('t')"]
)
def test_a_conversion_does_not_drop_the_stream(conn, conversion):
    distribute(conn)
    create_stream(conn)
    assert send(conn, 1) == [True]
    with pytest.raises(errors.DependentObjectsStillExist, match='stream "s"'):
        conn.execute(f"SELECT {conversion}")
    assert send(conn, 1) == [False]

    with conn.transaction():
        conn.execute("SELECT advisory_ingest.drop_stream('s')")
        conn.execute(f"SELECT {conversion}")
        create_stream(conn)
    assert send(conn, 1, 2) == [False, True]
    conn.execute("DROP TABLE t CASCADE")
    assert conn.column("SELECT name FROM advisory_ingest.streams") == ["default"]


CALLS = ["sharded_incr('p', id)", "claim_once(id)", "ingest_once(id, '{}')"]


@pytest.mark.parametrize("call", [*CALLS, "sharded_value(id)", "try_lock_keys(ARRAY[id])"])
def test_a_call_that_would_run_on_a_worker_is_refused(nodes, conn, call):
    distribute(conn)
    fill(conn, 20)
    with pytest.raises(errors.FeatureNotSupported, match="Citus"):
        conn.execute(f"SELECT {call} FROM t")
    with pytest.raises(errors.FeatureNotSupported, match="Citus"):
        nodes[1].execute(f"SELECT {call} FROM (SELECT 1) one (id)")


@pytest.mark.parametrize("begins", [False, True], ids=["over a connection", "in the same process"])
def test_a_call_in_a_shard_on_the_coordinator_is_refused(nodes, conn, begins):
    """Each shard would apply the limit, and the coordinator would then drop claimed rows."""
    for node in nodes:
        conn.execute(
            "SELECT citus_set_node_property('127.0.0.1', %s, 'shouldhaveshards', %s)",
            [node.cluster.port, node is nodes[0]],
        )
    distribute(conn)
    fill(conn, 20)
    with pytest.raises(errors.FeatureNotSupported, match="Citus"):
        with conn.transaction() if begins else contextlib.nullcontext():
            conn.execute("SELECT claim_once(id) FROM t LIMIT 2")


def test_calls_on_rows_that_were_brought_to_the_coordinator_work(conn):
    distribute(conn)
    fill(conn, 20)
    conn.execute("SELECT advisory_ingest.create_counter('c', bounded => true)")
    conn.execute("SELECT sharded_incr_batch(array_agg(tenant), array_agg(id), NULL, 'c') FROM t")
    assert conn.value("SELECT sum(value) FROM advisory_ingest.c_totals") == 20
    query = "WITH r AS MATERIALIZED (TABLE t) SELECT count(*) FROM r WHERE claim_once(id)"
    assert [conn.value(query), conn.value(query)] == [20, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_duplicates_are_found_and_all_that_reads_an_index_is_refused(conn, layout):
    conn.execute("CREATE INDEX t_id ON t (id); CREATE UNIQUE INDEX t_key ON t (tenant, id)")
    distribute(conn, layout)
    conn.execute("INSERT INTO t VALUES (1, 1), (1, 2), (2, 1), (1, 3)")
    assert conn.rows("SELECT * FROM advisory_ingest.find_duplicates('t_id')") == [("1", 3)]
    for statement in [
        """SELECT * FROM get_or_create(NULL::t, '{"id": 1, "tenant": 1}')""",
        """SELECT * FROM upsert_rows(NULL::t, '{"id": 1, "tenant": 1}')""",
        "SELECT advisory_ingest.guard_unique('t_id')",
        "CALL advisory_ingest.remove_duplicates('t_id')",
    ]:
        with pytest.raises(errors.FeatureNotSupported, match="Citus"):
            conn.execute(statement)


def test_a_guarded_table_stays_out_of_citus(db, conn):
    db.cluster.expect_fault("because it has triggers")
    conn.execute("CREATE INDEX t_id ON t (id); SELECT advisory_ingest.guard_unique('t_id')")
    with pytest.raises(errors.InternalError_, match="has triggers"):
        distribute(conn)
    with pytest.raises(errors.FeatureNotSupported, match='guard "t_id'):
        distribute(conn, "local")
    with pytest.raises(errors.UniqueViolation):
        conn.execute("INSERT INTO t VALUES (1, 1), (1, 2)")


@pytest.mark.parametrize("part", ["shards", "held"])
def test_a_counter_whose_table_was_distributed_is_refused(conn, part):
    conn.execute("SELECT advisory_ingest.create_counter('c', bounded => true)")
    conn.execute(f"SELECT create_distributed_table('advisory_ingest.counter_c_{part}', 'product')")
    with pytest.raises(errors.FeatureNotSupported, match="Citus"):
        conn.execute("SELECT sharded_take('p', 'r', 1, 'c', hold => '1 hour')")


def test_the_manual(db, tmp_path):
    run_sql(section_of(CHECKOUT / "docs" / "neighbours.md", "Citus", tmp_path), db)
