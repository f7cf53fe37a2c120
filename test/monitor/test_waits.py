"""Each kind of wait is staged, and then looked for in lock_waits and sample_waits."""

import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
from psycopg import errors
from psycopg.rows import namedtuple_row

from pgcluster import in_thread, wait_until, wait_until_blocked

TABLES = """
    CREATE TABLE hits (page int PRIMARY KEY, hits int);
    INSERT INTO hits VALUES (1, 0);
    CREATE TABLE "Audit log" (id serial PRIMARY KEY);
    CREATE TABLE visits (page int REFERENCES hits);
    CREATE TABLE users (id serial PRIMARY KEY, nick text);
    CREATE INDEX users_nick ON users (nick);
    SELECT advisory_ingest.guard_unique('users_nick');
    SELECT advisory_ingest.create_stream('audit_log');
    SELECT advisory_ingest.create_counter('stock', bounded => true);
    SELECT sharded_incr('p', 'restock', 1, 'stock');
"""
AUDIT = 'INSERT INTO "Audit log" DEFAULT VALUES;'
UPSERT = "INSERT INTO hits VALUES (1, 1) ON CONFLICT (page) DO UPDATE SET hits = hits.hits + 1"
MANY = "ARRAY(SELECT generate_series(1, 50000))"
SAMPLE = "SELECT * FROM advisory_ingest.sample_waits('50 ms', '10 ms')"


def records(connection, query, parameters=None):
    return connection.cursor(row_factory=namedtuple_row).execute(query, parameters).fetchall()


def lock_waits(connection):
    return {w.waiter: w for w in records(connection, "TABLE advisory_ingest.lock_waits")}


def start_waiting(db, statement, **options):
    waiter = db.connect(**options)
    in_thread(waiter.execute, statement)
    with db.connect() as observer:
        wait_until_blocked(observer, waiter)
    return waiter


def stage(db, holding, waiting, **options):
    holder = db.connect(autocommit=False, **options)
    holder.execute(holding)
    return SimpleNamespace(holder=holder, waiter=start_waiting(db, waiting, **options))


# What one backend holds, what another then runs, and the event and the words for its wait.
WAITS = {
    "update": ("UPDATE hits SET hits = 1", None, "transactionid", "a row in table public.hits"),
    "upsert": (UPSERT, None, "transactionid", "a row in table public.hits"),
    "upsert after other writes": (
        AUDIT + UPSERT,
        None,
        "transactionid",
        "a row in table public.hits",
    ),
    "unique index": (
        'INSERT INTO "Audit log" VALUES (1)',
        None,
        "transactionid",
        'a row in table public."Audit log"',
    ),
    "foreign key": (
        "SELECT FROM hits FOR UPDATE",
        "INSERT INTO visits VALUES (1)",
        "transactionid",
        "a row in table public.hits",
    ),
    "table": ("LOCK hits", "TABLE hits", "relation", "table public.hits"),
    "index": ("REINDEX INDEX hits_pkey", "TABLE hits", "relation", "index public.hits_pkey"),
    "object": ("COMMENT ON SCHEMA public IS ''", None, "object", "schema public"),
    "advisory": ("SELECT pg_advisory_xact_lock(-42)", None, "advisory", "advisory lock -42"),
    "advisory pair": (
        "SELECT pg_advisory_xact_lock(7, -1)",
        None,
        "advisory",
        "advisory lock (7, -1)",
    ),
    "stream": ("SELECT ingest_once('k', '{}')", None, "transactionid", 'a key in stream "default"'),
    "named stream": (
        "SELECT claim_batch('{a,b}', 'audit_log')",
        None,
        "transactionid",
        'a key in stream "audit_log"',
    ),
    "stream's storage": (
        "LOCK advisory_ingest.stream_audit_log_log",
        "SELECT claim_once('k', 'audit_log')",
        "relation",
        'stream "audit_log"',
    ),
    "counter": ("SELECT sharded_incr(1, 'r')", None, "transactionid", 'a key in counter "default"'),
    "last unit": (
        "SELECT sharded_take('p', 'first', 1, 'stock')",
        "SELECT sharded_take('p', 'second', 1, 'stock')",
        "transactionid",
        'a row in counter "stock"',
    ),
    "guard": (
        "INSERT INTO users (nick) VALUES ('al')",
        None,
        "transactionid",
        'a key in guard "users_nick"',
    ),
    "get or create": (
        "SELECT get_or_create_id('users', 'al')",
        None,
        "transactionid",
        'a key in guard "users_nick"',
    ),
    "key": ("SELECT lock_keys('{1}')", None, "advisory", 'a key in namespace "default"'),
    "key among a thousand": (
        "SELECT lock_keys('{77}', 'Größe \"μ\" of accounts')",
        f"SELECT lock_keys(({MANY})[:1000], 'Größe \"μ\" of accounts')",
        "advisory",
        'a key in namespace "Größe "μ" of accounts"',
    ),
    "long namespace": (
        "SELECT lock_keys('{1}', repeat('é', 100))",
        None,
        "advisory",
        f'a key in namespace "{"é" * 31}"',
    ),
    "coarse holder": (
        f"SELECT lock_keys({MANY}, 'n')",
        "SELECT lock_keys('{1}', 'n')",
        "advisory",
        'the whole of namespace "n"',
    ),
    "coarse waiter": (
        "SELECT lock_keys('{1}', 'n')",
        f"SELECT lock_keys({MANY}, 'n')",
        "advisory",
        'the whole of namespace "n"',
    ),
}


@pytest.mark.parametrize("case", WAITS)
def test_a_wait_is_seen_and_put_in_words(db, conn, case):
    holding, waiting, event, words = WAITS[case]
    conn.execute(TABLES)
    staged = stage(db, holding, waiting or holding)

    (wait,) = lock_waits(conn).values()
    assert (wait.waiter, wait.blocker) == (staged.waiter.pid, staged.holder.pid)
    assert (wait.wait_event, wait.waiting_for) == (f"Lock/{event}", words)
    assert words.endswith(wait.object)
    assert (wait.query, wait.blocker_query) == (waiting or holding, holding)
    assert wait.blocker_state == "idle in transaction"
    assert timedelta(0) <= wait.waited < wait.blocker_xact_age

    (line,) = [line for line in records(conn, SAMPLE) if line.object]
    assert (line.wait_event, line.object) == (wait.wait_event, wait.object)
    assert (line.blocker, line.backends) == (wait.blocker, 1)


# These locks are held for a moment only, so their holder is stopped at a gate, advisory lock 1. A
# stream passes it to hash or compare keys, and a guard while a row is indexed.
GATES = """
    CREATE FUNCTION gate(p point) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM pg_advisory_xact_lock_shared(1)
        FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid) WHERE pid = pg_backend_pid();
        RETURN 0;
    END $$;
    CREATE FUNCTION same(a point, b point) RETURNS boolean RETURN gate(a) = gate(b) AND a ~= b;
    CREATE OPERATOR = (LEFTARG = point, RIGHTARG = point, FUNCTION = same);
    CREATE OPERATOR CLASS gated DEFAULT FOR TYPE point USING hash
        AS OPERATOR 1 =, FUNCTION 1 gate(point);
    SELECT advisory_ingest.create_stream('places', key_type => 'point');
    SELECT claim_once('(0,0)', 'places');
    CREATE INDEX ON users (gate(point(id, 0)));
"""
CLAIM_PLACE = "SELECT claim_once('(1,1)', 'places')"


@pytest.mark.parametrize(
    ("preparation", "statement", "words"),
    [
        ("", CLAIM_PLACE, 'a turn to write to stream "places"'),
        (
            "REINDEX TABLE advisory_ingest.stream_places_log",
            CLAIM_PLACE,
            'the rebuild or upkeep of stream "places"',
        ),
        ("", "INSERT INTO users (nick) VALUES ('al')", 'a key in guard "users_nick"'),
    ],
)
def test_a_wait_for_a_brief_lock_is_put_in_words(db, conn, preparation, statement, words):
    conn.execute(TABLES + GATES)
    conn.execute(preparation)
    conn.execute("SELECT pg_advisory_lock(1)")
    holder, waiter = start_waiting(db, statement), start_waiting(db, statement)
    wait = lock_waits(conn)[waiter.pid]
    assert (wait.wait_event, wait.waiting_for, wait.blocker) == ("Lock/advisory", words, holder.pid)


def test_a_queue_shows_who_blocks_whom(db, conn):
    conn.execute(TABLES)
    staged = stage(db, "TABLE hits", "BEGIN; LOCK hits")
    reader = start_waiting(db, "TABLE hits")
    waits = lock_waits(conn)
    assert waits[reader.pid].blocker == staged.waiter.pid
    for pid, wait in waits.items():
        assert wait.blockers == conn.value("SELECT pg_blocking_pids(%s)", [pid])


def test_the_second_in_line_for_a_row_waits_for_the_first(db, conn):
    conn.execute(TABLES)
    staged = stage(db, "UPDATE hits SET hits = 1", "UPDATE hits SET hits = 2")
    second = start_waiting(db, "UPDATE hits SET hits = 3")
    wait = lock_waits(conn)[second.pid]
    assert (wait.wait_event, wait.waiting_for) == ("Lock/tuple", "a row in table public.hits")
    assert wait.blocker == staged.waiter.pid


def test_a_prepared_transaction_is_seen_to_block(db, conn):
    conn.execute(TABLES)
    db.execute(f"BEGIN; {UPSERT}; PREPARE TRANSACTION 'p'")
    waiter = start_waiting(db, UPSERT)
    wait = lock_waits(conn)[waiter.pid]
    assert (wait.blocker, wait.blocker_state, wait.object) == (0, "prepared", "table public.hits")


def test_a_wait_in_another_database_is_not_named_from_this_catalog(db, conn):
    conn.execute(TABLES)
    other = db.cluster.create_database("other")
    other.execute("CREATE TABLE t ()")
    staged = stage(other, "LOCK t", "TABLE t")
    assert lock_waits(conn)[staged.waiter.pid].object == 'something in database "other"'
    staged.holder.rollback()


def test_a_label_is_gone_after_the_wait(db, conn):
    staged = stage(db, "SELECT lock_keys('{1}')", "BEGIN; SELECT lock_keys('{1}')")
    kinds = (
        "SELECT kind FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid)"
        " WHERE pid = %s ORDER BY kind"
    )
    assert "label" in conn.column(kinds, [staged.waiter.pid])
    staged.holder.rollback()
    assert staged.waiter.column(kinds, [staged.waiter.pid]) == ["user_key", "user_namespace"]


def test_a_role_sees_only_its_own_waits_unless_it_may_read_all_statistics(db, conn):
    conn.execute("CREATE ROLE app LOGIN; CREATE ROLE stranger LOGIN")
    conn.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    holder = db.connect(autocommit=False)
    holder.execute("SELECT lock_keys('{secret}')")
    waiter = start_waiting(db, "SELECT lock_keys('{secret}')", user="app")

    stranger = db.connect(user="stranger")
    assert lock_waits(stranger) == {}
    assert records(stranger, SAMPLE) == []
    assert stranger.value("SELECT in_use FROM advisory_ingest.lock_headroom") > 0

    own = lock_waits(db.connect(user="app"))[waiter.pid]
    assert (own.blocker, own.blocker_state) == (holder.pid, None)
    assert "secret" in own.query and "secret" not in own.blocker_query
    assert "secret" in lock_waits(db.connect(user="watcher"))[waiter.pid].blocker_query


def test_headroom_counts_slots(db, conn):
    headroom = "TABLE advisory_ingest.lock_headroom"
    holders = [db.connect(autocommit=False) for _ in range(2)]
    for holder in holders:
        holder.execute("SELECT pg_advisory_xact_lock_shared(i) FROM generate_series(1, 500) i")
    (now,) = records(conn, headroom)
    assert 500 <= now.in_use < 520  # two holders share a slot, and autovacuum may have a few
    assert now.available == now.capacity - now.in_use
    assert now.capacity % 64 == 0 and now.capacity > 64 * 110
    assert now.key_budget_available == now.key_budget <= now.capacity / 2


def test_a_hot_upsert_tops_the_profile(db, conn):
    conn.execute(TABLES)
    stop = threading.Event()

    def load(client):
        connection = db.connect()
        for step in range(client, 10**9, 8):
            if stop.is_set():
                return
            # Constants in the text, and a transaction that lasts even where commits are instant.
            connection.execute(f"{UPSERT} + {step} * 0; SELECT pg_sleep(0.002)")

    workers = [in_thread(load, client) for client in range(8)]
    wait_until(lambda: len(lock_waits(conn)) >= 5)
    profile = records(conn, "SELECT * FROM advisory_ingest.sample_waits('1 s', '20 ms')")
    stop.set()
    for worker in workers:
        worker.result()

    top = profile[0]
    assert (top.wait_event, top.object) == ("Lock/transactionid", "table public.hits")
    assert top.query.startswith("INSERT INTO hits VALUES (?) ON CONFLICT")
    assert top.share > 0.3
    assert float(sum(line.share for line in profile)) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("query", "shape"),
    [
        ("'it''s', -1.5e3, ARRAY[1,2, 3]", "?, ARRAY[?]"),
        ('1 AS "a\'1", 2 AS b2,\n\t3 AS é1', '? AS "a\'1", ? AS b2, ? AS é1'),
        ("1 FROM (VALUES (1, 'a'), (2, 'b'), (3, 'c')) v", "? FROM (VALUES (?)) v"),
        (f"'{'cut short ' * 200}'", "?"),
    ],
)
def test_the_profile_shows_other_waits_and_the_shape_of_their_queries(db, conn, query, shape):
    sleeper = db.connect()
    in_thread(sleeper.execute, f"SELECT pg_sleep(100), {query}")
    wait_until(lambda: is_sleeping(conn, sleeper))
    (line,) = [line for line in records(conn, SAMPLE) if line.wait_event == "Timeout/PgSleep"]
    assert (line.query, line.object, line.blocker) == (f"SELECT pg_sleep(?), {shape}", None, None)


def is_sleeping(observer, connection):
    event = "SELECT wait_event FROM pg_stat_activity WHERE pid = %s"
    return observer.value(event, [connection.pid]) == "PgSleep"


LONG_SAMPLE = "advisory_ingest.sample_waits('1 h', '1 h')"
# A built-in function that runs a query: it gives the value of hits as a tsquery.
READ_HITS = "ts_rewrite('a', $$SELECT 'a'::tsquery, hits::text::tsquery FROM hits$$)"
HOUR_FROM_HITS = f"sign(length({READ_HITS}::text)) * interval '1 h'"


@pytest.mark.parametrize(
    ("statement", "keeps_snapshot"),
    [
        (f"SELECT * FROM {LONG_SAMPLE}", False),
        (f"SELECT object, sum(share) FROM {LONG_SAMPLE} GROUP BY 1 ORDER BY 2", False),
        (f"BEGIN; SELECT {LONG_SAMPLE}", False),
        (f"SELECT * FROM {LONG_SAMPLE} LEFT JOIN hits ON page = blocker", True),
        (f"SELECT DISTINCT object FROM {LONG_SAMPLE} WHERE share > 0 LIMIT 4", False),
        (f"SELECT total() FROM {LONG_SAMPLE}", False),
        ("SELECT * FROM advisory_ingest.sample_waits('1 h'::text::interval, '1 h')", False),
        (f"SELECT (SELECT hits FROM hits) FROM {LONG_SAMPLE}", True),
        # Built-in functions can read tables too, and these do so before the sampling.
        (f"SELECT {READ_HITS}, {LONG_SAMPLE}", True),
        (f"SELECT {READ_HITS}, (SELECT count(*) FROM {LONG_SAMPLE})", True),
        (f"SELECT * FROM ROWS FROM ({READ_HITS}, {LONG_SAMPLE})", True),
        (f"SELECT {LONG_SAMPLE} FROM {READ_HITS}", True),
        (f"SELECT * FROM advisory_ingest.sample_waits({HOUR_FROM_HITS}, '1 h')", True),
        (f"SELECT * FROM {LONG_SAMPLE} LIMIT length({READ_HITS}::text)", True),
        (f"SELECT * FROM {LONG_SAMPLE} WHERE obj_description(11, 'pg_namespace') <> ''", True),
        (f"EXPLAIN ANALYZE SELECT * FROM {LONG_SAMPLE}", True),
        (f"CREATE TABLE kept AS SELECT * FROM {LONG_SAMPLE}", True),
        (f"BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM {LONG_SAMPLE}", True),
        (f"BEGIN; DECLARE c CURSOR FOR SELECT * FROM {LONG_SAMPLE}; FETCH c", True),
    ],
)
def test_sampling_holds_a_snapshot_only_where_it_is_needed(db, conn, statement, keeps_snapshot):
    conn.execute(TABLES)
    conn.execute(
        "CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql"
        " AS 'BEGIN RETURN sum(hits) FROM hits; END'"
    )
    sampler = db.connect()
    sampling = in_thread(sampler.execute, statement)
    wait_until(lambda: is_sleeping(conn, sampler))
    has_xmin = "SELECT backend_xmin IS NOT NULL FROM pg_stat_activity WHERE pid = %s"
    assert conn.value(has_xmin, [sampler.pid]) == keeps_snapshot

    sampler.cancel()
    with pytest.raises(errors.QueryCanceled):
        sampling.result()
    sampler.rollback()
    assert sampler.value("SELECT total()") == 0


def test_a_statement_gets_a_snapshot_back_after_sampling(db, conn):
    conn.execute(TABLES)
    statement = (
        f"SELECT count(*), {READ_HITS}::text FROM advisory_ingest.sample_waits(%s, '1 ms') LIMIT %s"
    )
    with conn.transaction():
        conn.execute("SAVEPOINT s; UPDATE hits SET hits = 5")
        for _ in range(8):  # enough for a generic plan
            result = conn.execute(statement, [timedelta(milliseconds=2), 1], prepare=True)
            assert result.fetchone()[1] == "'5'"


def test_a_statement_and_its_transaction_go_on_after_sampling(db, conn):
    conn.execute(TABLES)
    twice = (
        "SELECT (SELECT count(*) >= 0 FROM advisory_ingest.sample_waits(%s, '1 ms'))"
        " FROM (VALUES (1)) v UNION ALL"
        " SELECT count(*) >= 0 FROM advisory_ingest.sample_waits('2 ms', '1 ms')"
    )
    with conn.transaction():
        conn.execute("UPDATE hits SET hits = 5")
        conn.execute("SAVEPOINT s")
        assert conn.column(twice, [timedelta(milliseconds=2)]) == [True, True]
        conn.execute("SET LOCAL statement_timeout = '50 ms'")
        with pytest.raises(errors.QueryCanceled):
            conn.execute(f"SELECT * FROM {LONG_SAMPLE}")
        conn.execute("ROLLBACK TO s")
        assert conn.value("SELECT hits FROM hits") == 5


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("NULL", errors.NullValueNotAllowed),
        ("'1 s', NULL", errors.NullValueNotAllowed),
        ("'-1 s'", errors.InvalidParameterValue),
        ("'1 year'", errors.InvalidParameterValue),
        ("'1 s', '0'", errors.InvalidParameterValue),
    ],
)
def test_bad_intervals_are_refused(conn, arguments, error):
    with pytest.raises(error, match="duration|every"):
        conn.execute(f"SELECT * FROM advisory_ingest.sample_waits({arguments})")
