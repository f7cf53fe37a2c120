"""A proxy in front of four shards on two servers, set up as docs/many-servers.md says."""

import hashlib
import random
import re
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

import psycopg
import pytest
from psycopg import sql
from psycopg.types.json import Jsonb

from pgcluster import CHECKOUT, Build, Cluster, Installation, in_thread, wait_until

MANUAL = (CHECKOUT / "docs" / "many-servers.md").read_text()
SHARD_SETUP, PROXY_SETUP = re.findall(r"^```sql\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)
SHARDS = 4


def shard_of(key):
    return route_hash(key) % SHARDS


def route_hash(key):
    kept = re.sub(rb"[^1-9a-z\x80-\xff]", b"", str(key).encode().lower())
    return int(hashlib.sha256(kept).hexdigest()[:7], 16)


def psql(database, script, **variables):
    options = [f"--set={name}={value}" for name, value in variables.items()]
    return database.run("psql", "-XqAt", "--set=ON_ERROR_STOP=1", *options, input=script)


@contextmanager
def raises(sqlstate, message=None):
    with pytest.raises(psycopg.Error, match=message) as caught:
        yield
    assert caught.value.sqlstate == sqlstate


def installation_with_plproxy():
    """Only the system's server is sure to have PL/Proxy."""
    default = Installation.default()
    if Path(default.build.config("sharedir"), "extension", "plproxy.control").exists():
        return default
    return Installation(Build("/usr/bin/pg_config"))


class Deployment:
    def __init__(self, proxy, servers):
        self.servers = servers
        self.shards = [
            servers[number % 2].create_database(f"shard{number}", extension=False)
            for number in range(SHARDS)
        ]
        for number, shard in enumerate(self.shards):
            psql(shard, SHARD_SETUP, number=number)
        self.addresses = [
            f"host={shard.cluster.host} port={shard.cluster.port} dbname={shard.name}"
            for shard in self.shards
        ]
        self.proxy = proxy.create_database("proxy", extension=False)
        variables = {f"shard{number}": address for number, address in enumerate(self.addresses)}
        self.example_output = psql(self.proxy, PROXY_SETUP, **variables)

    def on_shards(self, query):
        for shard in self.shards:
            shard.execute(query)

    def rows(self, query):
        return [row for shard in self.shards for row in shard.rows(query)]

    def create_stream(self, name, key_columns, options=""):
        key = ",".join(column.split()[0] for column in key_columns.split(","))
        self.on_shards(
            f"CREATE TABLE {name} ({key_columns}, payload jsonb);"
            f"SELECT advisory_ingest.create_stream('{name}', '{name}', '{{{key}}}', 'payload'{options})"
        )

    def set_shard_list(self, connection, addresses):
        options = [sql.SQL(f"p{n} {{}}").format(address) for n, address in enumerate(addresses)]
        connection.execute("DROP SERVER advisory_ingest CASCADE")
        create = "CREATE SERVER advisory_ingest FOREIGN DATA WRAPPER plproxy OPTIONS ({})"
        connection.execute(sql.SQL(create).format(sql.SQL(", ").join(options)))
        connection.execute("CREATE USER MAPPING FOR CURRENT_USER SERVER advisory_ingest")


@pytest.fixture(scope="module")
def deployment():
    settings = {"fsync": "off"}  # what a killed process wrote stays in the kernel's cache
    with Cluster(settings, installation=installation_with_plproxy()) as proxy:
        with Cluster(settings) as one, Cluster(settings) as other:
            yield Deployment(proxy, [one, other])


@pytest.fixture
def proxy(deployment):
    """A connection to the proxy. The tests share the shards, so each has its own streams or keys."""
    with deployment.proxy.connect() as connection:
        yield connection
    for cluster in [deployment.proxy.cluster, *deployment.servers]:
        assert cluster.new_faults() == []


def ingest(proxy, keys, stream):
    return proxy.value("SELECT ingest_batch(%s, %s, %s)", [keys, [None] * len(keys), stream])


def test_the_manuals_example(deployment):
    assert deployment.example_output.split() == ["{t,t,f}", "t"]


def test_the_hash_is_the_documented_one_and_spreads_keys(proxy):
    query = "SELECT advisory_ingest_proxy.route_hash(key) FROM unnest(%s::text[]) key"
    keys = ["", "Żółć 🙂", *(f"a{chr(code)}b" for code in range(1, 256)), *map(str, range(4000))]
    hashes = proxy.column(query, [keys])
    assert hashes == [route_hash(key) for key in keys]
    assert proxy.column(query, [["A-b 0c"]]) == [0xBA7816B]  # SHA-256 of "abc"
    assert all(0.2 < [h % SHARDS for h in hashes].count(n) / len(keys) < 0.3 for n in range(SHARDS))


def test_batches_against_a_model(deployment, proxy):
    deployment.create_stream("model", "key text")
    generator, model = random.Random(1), {}
    pool = ["NULL", "", " ", 'q"uo\\te', "{a,b}", "żółć", "A", "a", *map(str, range(300))]
    for call in range(40):
        keys = generator.choices(pool, k=generator.choice([0, 1, 2, 40]))
        payloads = [{"call": call, "place": place} for place in range(len(keys))]
        expected = [model.setdefault(key, new) is new for key, new in zip(keys, payloads)]
        arguments = [keys, [Jsonb(payload) for payload in payloads]]
        assert proxy.value("SELECT ingest_batch(%s, %s, 'model')", arguments) == expected
    for number, shard in enumerate(deployment.shards):
        expected = sorted((key, value) for key, value in model.items() if shard_of(key) == number)
        assert shard.rows("TABLE model ORDER BY key") == expected


def test_every_spelling_of_a_key_reaches_one_shard(deployment, proxy):
    deployment.create_stream("numbers", "key bigint")
    deployment.create_stream("pairs", "site varchar(6), number int")
    generator = random.Random(2)
    for n in range(1, 13):
        key, site = UUID(int=generator.getrandbits(128)), f"0xab{n:02}"
        for stream, spellings in {
            "default": [n, str(n)],
            "numbers": [n, f"00{n}", f"\t+{n} "],
            "orders": [key, str(key).upper(), key.hex, f"{{{key}}}"],
            "pairs": [(site, n), f'("{site}  ", 0{n})'],
        }.items():
            answers = [proxy.value("SELECT ingest_once(%s, '{}', %s)", [s, stream]) for s in spellings]
            assert answers == [True] + [False] * (len(spellings) - 1)
        assert not proxy.value("SELECT ingest_once(ROW(%s::text, %s), NULL, 'pairs')", [site, n])
    assert ingest(proxy, [("0xab01", 1), ('a,"b', 1)], "pairs") == [False, True]
    assert proxy.value("SELECT ingest_batch(ARRAY[ROW('0xab01', 1)], '{1}', 'pairs')") == [False]

    assert proxy.value("SELECT ingest_batch('{1}'::char(3)[], '{1}')") == [False]
    proxy.execute("CREATE DOMAIN id AS bigint")
    assert proxy.value("SELECT ingest_batch(ARRAY[1::id], '{1}') || ingest_once(2::id)") == [False] * 2

    for stream, key in [("numbers", "0x2A"), ("pairs", '("a,b",0"b"11)')]:
        with raises("22P02", "in decimal"):
            ingest(proxy, [key], stream)


@pytest.mark.parametrize(
    "name, key_type",
    [("amounts", "numeric"), ("times", "timestamptz"), ("blind", "text COLLATE blind")],
)
def test_keys_with_other_spellings_are_refused(request, deployment, proxy, name, key_type):
    if name == "blind":
        request.getfixturevalue("icu")
        options = "provider = icu, locale = 'und-u-ks-level1', deterministic = false"
        deployment.on_shards(f"CREATE COLLATION blind ({options})")
    deployment.create_stream(name, f"site text, key {key_type}")
    with raises("0A000", "cannot be sharded"):
        ingest(proxy, ["(a,20270102)"], name)


@pytest.mark.parametrize(
    "call, sqlstate, message",
    [
        ("ingest_once(NULL, '{}')", "22004", '"key"'),
        ("ingest_once('bad', '{}', NULL)", "22004", '"stream"'),
        ("ingest_once(1.5, '{}')", "42804", "numeric"),
        ("ingest_once(ARRAY['bad'], '{}')", "42804", "text"),
        ("ingest_once('bad', '{')", "22P02", "json"),
        ("ingest_once('bad', '{}', 'nowhere')", "42704", "nowhere"),
        ("ingest_batch(ARRAY[now()], '{1}')", "42804", "timestamp"),
        ("ingest_batch('[5:7]={bad,worse,NULL}', '{1,2,3}')", "22004", "position 3"),
        ("ingest_batch('{bad,worse}', '{1}')", "2202E", '"payloads"'),
        ("ingest_batch('{}', '{1}')", "2202E", '"payloads"'),
        ("ingest_batch('{{bad},{worse}}', '{1,2}')", "2202E", "one-dimensional"),
        ("ingest_batch('{bad}', NULL)", "22004", '"payloads"'),
        ("sharded_incr('bad', NULL)", "22004", "request_id"),
        ("sharded_incr('bad', 1.5)", "42804", "request_id"),
        ("sharded_incr_batch('{bad,worse}', '{1,2}', '{1,NULL}')", "22004", "position 2"),
        ("sharded_take(1, NULL, 1, 'stock')", "22004", "request_id"),
        ("sharded_value(NULL)", "22004", '"product"'),
    ],
)
def test_bad_input(deployment, proxy, call, sqlstate, message):
    with raises(sqlstate, message):
        proxy.execute(f"SELECT {call}")
    assert deployment.rows("SELECT FROM advisory_ingest.events WHERE key IN ('bad', 'worse')") == []


def test_rejected_events_answer_null(deployment, proxy):
    deployment.create_stream("lenient", "key int", ", on_error => 'reject'")
    arguments = [["1", "2", "three", "4", "1"], ["{}", "{", "{}", "{}", "{}"]]
    answers = proxy.value("SELECT ingest_batch(%s, %s, 'lenient')", arguments)
    assert answers == [True, None, None, True, False]


def test_counters_against_a_model(deployment, proxy):
    generator, model = random.Random(3), {}
    for _ in range(20):
        requests = [(generator.randrange(12), generator.randrange(20)) for _ in range(15)]
        amounts = [generator.randrange(-5, 100) for _ in requests]
        expected = []
        for request, amount in zip(requests, amounts):
            expected.append(request not in model)
            model.setdefault(request, amount)
        arguments = [*map(list, zip(*requests)), amounts]
        assert proxy.value("SELECT sharded_incr_batch(%s, %s, %s)", arguments) == expected

    for product in range(12):
        total = sum(amount for (counted, _), amount in model.items() if counted == product)
        assert proxy.value("SELECT sharded_value(%s)", [str(product)]) == total
        owner = deployment.shards[shard_of(product)]
        assert owner.value("SELECT sharded_value(%s)", [product]) == total
    assert proxy.value("SELECT sharded_incr_batch('{}', '{}')") == []
    assert proxy.value("SELECT sharded_incr_batch('{p,p}', '{1,2}')") == [True, True]
    assert proxy.value("SELECT sharded_value('p')") == 2


def test_stock(proxy):
    for product in range(1, 9):
        calls = [
            "sharded_incr(%s, 1, 5, 'stock')",
            "sharded_take('0' || %s, 2, 3, 'stock')",
            "sharded_take(%s, '2', 3, 'stock')",
            "sharded_take(%s, 3, 3, 'stock')",
            "sharded_release(%s, 2, 'stock')",
            "sharded_value(%s, 'stock')",
        ]
        answers = [proxy.value(f"SELECT {call}", [product]) for call in calls]
        assert answers == [True, "taken", "already_taken", "refused", 3, 5]


def test_holds_and_refunds_reach_the_products_shard(proxy):
    for product in range(7000, 7008):
        calls = [
            "sharded_incr(%s, 1, 5, 'stock')",
            "sharded_take(%s, 2, 5, 'stock', '1 us')",
            "sharded_take(%s, '3', 4, 'stock', hold => '1 day -1 h')",
            "sharded_confirm(%s, 2, 'stock')",
            "sharded_release(%s, 3, 'stock', keep => 3)",
            "sharded_confirm('0' || %s, '3', 'stock')",
            "sharded_release(%s, '3', 'stock', 1)",
            "sharded_value(%s, 'stock')",
        ]
        answers = [proxy.value(f"SELECT {call}", [product]) for call in calls]
        assert answers == [True, "taken", "taken", "expired", 1, "confirmed", 2, 4]
    with raises("22023", "must be positive"):
        proxy.execute("SELECT sharded_take(7000, 4, 1, 'stock', '0')")


def test_a_call_that_an_update_could_repeat_is_refused(proxy):
    proxy.execute("CREATE TEMPORARY TABLE account (n int)")
    with raises("0A000", "updates, deletes or locks"):
        proxy.execute("UPDATE account SET n = n + 1 WHERE ingest_once('repeated', '1')")


def test_no_overload_of_an_everyday_function_is_called(proxy):
    with proxy.transaction(force_rollback=True):
        for impostor in [
            "sharded_incr_batch(text[], text, bigint[], text) RETURNS boolean[]",
            "sharded_take(integer, text, bigint, text) RETURNS text",
        ]:
            proxy.execute(f"CREATE FUNCTION {impostor} LANGUAGE sql AS 'SELECT NULL::{impostor.split()[-1]}'")
        assert proxy.value("SELECT sharded_incr('overloaded', 'r')")
        assert proxy.value("SELECT sharded_take(987654, 1, 1, 'stock')") == "refused"


def test_a_rollback_on_the_proxy_undoes_nothing(proxy):
    with proxy.transaction(force_rollback=True):
        assert proxy.value("SELECT ingest_once('rolled back')")
    assert not proxy.value("SELECT ingest_once('rolled back')")


def test_a_role_has_the_rights_of_its_mapping(deployment, proxy):
    for cluster in [deployment.proxy.cluster, *deployment.servers]:
        cluster.database().execute("CREATE ROLE app LOGIN")
    proxy.execute("GRANT USAGE ON FOREIGN SERVER advisory_ingest TO app")
    proxy.execute("CREATE USER MAPPING FOR app SERVER advisory_ingest")
    with deployment.proxy.connect(user="app") as app:
        with raises("42501"):
            ingest(app, ["by app"], "default")
        deployment.on_shards("SELECT advisory_ingest.grant_stream('default', 'app')")
        assert ingest(app, ["by app"], "default") == [True]


def test_a_wrong_list_of_shards_stores_no_duplicate(deployment, proxy):
    deployment.create_stream("listed", "key int")
    keys, right = list(range(40)), deployment.addresses
    assert all(ingest(proxy, keys, "listed"))
    for wrong in [right[::-1], right[:2], right + right[::-1]]:
        with deployment.proxy.connect(autocommit=False) as misled:
            deployment.set_shard_list(misled, wrong)
            with raises("55000", "was sent a key of shard"):
                ingest(misled, keys, "listed")
            misled.rollback()
    assert sorted(deployment.rows("SELECT key FROM listed")) == [(key,) for key in keys]


def test_a_shard_keeps_its_place(deployment, db):
    with raises("55000", "is not a shard"):
        db.execute("SELECT advisory_ingest.shard_value(0, 'p', 'default')")
    with raises("22023"):
        db.execute("SELECT advisory_ingest.become_shard(4, 4)")

    psql(db, deployment.shards[1].run("pg_dump", "--data-only", "--table=advisory_ingest.shard"))
    with raises("55000", "already shard 1 of 4"):
        db.execute("SELECT advisory_ingest.become_shard(1, 8)")
    db.execute("SELECT advisory_ingest.become_shard(1, 4)")


@pytest.mark.parametrize("call", ["ingest_once('k', '{}')", "sharded_incr('p', 'r')"])
def test_a_database_with_keys_of_its_own_cannot_become_one_shard_of_many(conn, call):
    conn.execute(f"SELECT {call}")
    with raises("55000", "already holds keys"):
        conn.execute("SELECT advisory_ingest.become_shard(0, 4)")
    conn.execute("SELECT advisory_ingest.become_shard(0, 1)")


def test_a_shard_with_keys_may_be_told_its_place_again(conn):
    for _ in range(2):
        conn.execute("SELECT advisory_ingest.become_shard(0, 4), ingest_once('k', '{}')")


def test_a_server_dies_in_mid_batch(deployment, proxy):
    deployment.create_stream("crash", "key int")
    keys, victim = list(range(400)), deployment.servers[1]
    # Shard 3 stops at the last row of its part, with the others inserted and not committed.
    last = max(key for key in keys if shard_of(key) == 3)
    stalled = deployment.shards[3]
    stalled.execute(
        f"ALTER TABLE crash ADD CHECK (key <> {last} OR pg_advisory_xact_lock(1) IS NOT NULL)"
    )
    holder = stalled.connect()
    holder.execute("SELECT pg_advisory_lock(1)")

    call = in_thread(ingest, proxy, keys, "crash")
    committed = {(key,) for key in keys if shard_of(key) != 3}
    wait_until(lambda: holder.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    wait_until(lambda: set(deployment.rows("SELECT key FROM crash")) == committed)
    victim.crash()
    deployment.proxy.cluster.expect_fault("PL/Proxy")
    with raises("XX000"):
        call.result()
    assert not any(ingest(proxy, [key for key in keys if shard_of(key) in (0, 2)], "crash"))

    victim.start()
    with suppress(psycopg.errors.InternalError_):  # the idle connection to shard 1 died too
        ingest(proxy, [key for key in keys if shard_of(key) == 1], "crash")
    assert ingest(proxy, keys, "crash") == [shard_of(key) == 3 for key in keys]
    assert sorted(deployment.rows("SELECT key FROM crash")) == [(key,) for key in keys]
    assert deployment.rows("SELECT * FROM advisory_ingest.verify('crash')") == []


def test_a_shard_moves_to_a_new_server(deployment, proxy, new_cluster):
    deployment.create_stream("moved", "key int")
    assert all(ingest(proxy, list(range(50)), "moved"))
    old = deployment.servers[0]
    new = new_cluster(standby_of=old)
    old.database().execute("ALTER DATABASE shard2 ALLOW_CONNECTIONS false")
    old.database().execute(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = 'shard2'"
    )
    new.catch_up_with(old)
    new.promote()
    new.database().execute("ALTER DATABASE shard2 ALLOW_CONNECTIONS true")

    with proxy.transaction(force_rollback=True):
        address = f"host={new.host} port={new.port} dbname=shard2"
        proxy.execute(sql.SQL("ALTER SERVER advisory_ingest OPTIONS (SET p2 {})").format(address))
        assert ingest(proxy, list(range(100)), "moved") == [False] * 50 + [True] * 50
    expected = [(key,) for key in range(100) if shard_of(key) == 2]
    assert new.database("shard2").rows("SELECT key FROM moved ORDER BY key") == expected
    old.database().execute("ALTER DATABASE shard2 ALLOW_CONNECTIONS true")
