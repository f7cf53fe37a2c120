"""What docs/operations.md tells an operator to watch, and to leave out of a copy."""

import re
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest

from ledgers import claim, create, state
from pgcluster import CHECKOUT, in_thread, wait_until, wait_until_blocked
from pgcluster.cluster import free_port
from requirements import skip_unless

EXPORTER = "prometheus-postgres-exporter"
STATES = "SELECT state FROM advisory_ingest.streams UNION SELECT state FROM advisory_ingest.counters"
GUARDED = """CREATE TABLE g (k int, part int) PARTITION BY LIST (part);
    CREATE TABLE g1 PARTITION OF g FOR VALUES IN (1); CREATE TABLE g2 PARTITION OF g FOR VALUES IN (2);
    CREATE INDEX g_k ON g (k); SELECT advisory_ingest.guard_unique('g_k')"""


@pytest.fixture
def monitor(db, conn):
    conn.execute("CREATE ROLE monitor LOGIN IN ROLE pg_monitor")
    return db.connect(user="monitor")


def test_all_that_is_healthy_is_ready(db, conn):
    assert conn.column(STATES) == ["ready"]
    create(conn)
    conn.execute("SELECT advisory_ingest.create_counter('c')")
    assert conn.column(STATES) == ["ready"]
    claim(conn, 1)
    copy = db.cluster.create_database("copy", extension=False)
    copy.run("psql", "-Xq", "--set=ON_ERROR_STOP=on", input=db.run("pg_dump"))
    conn.execute("SELECT advisory_ingest.reset_stream('s')")
    assert conn.rows(STATES) == copy.rows(STATES) == [("ready",)]


def test_a_stream_that_refuses_events_is_not(conn):
    conn.execute("CREATE TABLE t (k int) PARTITION BY LIST (k)")
    create(conn, "'t', '{k}'")
    conn.execute("CREATE UNLOGGED TABLE fleeting PARTITION OF t DEFAULT")
    assert state(conn) == "unusable"


def test_rejects_are_counted_for_one_who_cannot_read_them(db, conn, monitor):
    conn.execute("CREATE TABLE t (k int); ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    create(conn, "'t', '{k}', on_error => 'reject'")
    conn.execute("SELECT advisory_ingest.create_stream('plain'), claim_batch('{a,1,b}', 's')")
    rejected = "SELECT rejected FROM advisory_ingest.streams ORDER BY name"
    assert monitor.column(rejected) == [0, 0, 2]
    with conn.transaction():
        conn.execute("LOCK advisory_ingest.s_rejects")
        assert monitor.column(rejected) == [0, 0, None]
    conn.execute("CREATE ROLE stranger LOGIN")
    assert db.connect(user="stranger").value("SELECT advisory_ingest.count_rejects('s')") is None


def test_unmapped_partitions(conn, monitor):
    counts = "SELECT partitions, unmapped_partitions FROM advisory_ingest.guards ORDER BY name"
    conn.execute(f"{GUARDED}; CREATE TABLE plain (k int); CREATE INDEX plain_k ON plain (k)")
    conn.execute("SELECT advisory_ingest.guard_unique('plain_k')")
    assert monitor.rows(counts) == [(2, 2), (0, 0)]
    conn.execute("SELECT advisory_ingest.map_guard('g_k')")
    assert monitor.rows(counts) == [(2, 0), (0, 0)]
    conn.execute("CREATE TABLE g3 PARTITION OF g DEFAULT")
    with monitor.transaction():
        assert monitor.rows(counts) == [(3, 1), (0, 0)]
        with conn.transaction():
            conn.execute("LOCK g NOWAIT")
            assert monitor.rows(counts) == [(3, None), (0, 0)]


@pytest.fixture(scope="module")
def exporter():
    """Debian's package is only unpacked, since installing it would start a service."""
    directory = CHECKOUT / "build" / EXPORTER
    program = shutil.which(EXPORTER) or directory / "usr" / "bin" / EXPORTER
    if not shutil.which(program) and shutil.which("apt-get"):
        directory.mkdir(parents=True, exist_ok=True)
        unpack = f"apt-get download {EXPORTER} && dpkg-deb --extract {EXPORTER}_*.deb ."
        subprocess.run(unpack, shell=True, cwd=directory, capture_output=True, check=False)
    skip_unless(shutil.which(program), EXPORTER)
    return program


def scrape(exporter, db):
    """The extension's metrics, by their name and the name of their object."""
    address, pages = f"127.0.0.1:{free_port()}", []
    queries = CHECKOUT / "docs" / "postgres_exporter.yaml"
    options = [f"--web.listen-address={address}", f"--extend.query-path={queries}"]
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch():
        try:
            pages.append(without_proxy.open(f"http://{address}/metrics").read().decode())
        except urllib.error.URLError:
            pass
        return pages

    source = {"DATA_SOURCE_NAME": db.conninfo(user="monitor", sslmode="disable")}
    with subprocess.Popen([exporter, *options], env=source) as process:
        try:
            wait_until(fetch, "the exporter", timeout=20)
        finally:
            process.terminate()
    assert "\npg_exporter_last_scrape_error 0\n" in pages[0]
    lines = re.findall(r'^advisory_ingest_(\w+)\{.*?(?:\bname="(\w+)".*)?\} (.+)$', pages[0], re.M)
    return {(metric, name): float(value) for metric, name, value in lines}


def test_the_exporter_has_every_alerts_metric(db, conn, monitor, exporter):
    conn.execute(f"{GUARDED}; ALTER TABLE g1 DISABLE TRIGGER USER; CREATE TABLE t (k int UNIQUE)")
    create(conn, "'t', '{k}', on_error => 'reject', learn => false")
    conn.execute("SELECT ingest_once('bad', NULL, 's')")
    holder, waiter = db.connect(autocommit=False), db.connect()
    holder.execute("SELECT claim_once('k')")
    wait = in_thread(waiter.execute, "SELECT claim_once('k')")
    wait_until_blocked(conn, waiter)
    metrics = scrape(exporter, db)
    holder.commit()
    wait.result()

    assert (metrics["stream_ready", "default"], metrics["stream_ready", "s"]) == (1, 0)
    assert metrics["counter_ready", "default"] == metrics["stream_rejected", "s"] == 1
    assert metrics["guard_broken", "g_k"] == 1
    assert metrics["locks_longest_wait_seconds", ""] > 0 and 0 < metrics["locks_used_ratio", ""] < 1
    page = (CHECKOUT / "docs" / "operations.md").read_text()
    documented = set(re.findall(r"`advisory_ingest_(\w+) [=>]", page))
    assert len(documented) == 6 and documented <= {metric for metric, _ in metrics}


@pytest.mark.parametrize("has_rows", [False, True])
def test_a_staging_copy(db, conn, has_rows):
    conn.execute("CREATE TABLE t (k int); SELECT advisory_ingest.create_counter('c')")
    create(conn, "'t', '{k}', on_error => 'reject'")
    send = "SELECT ingest_batch('{1,x}', '{NULL,NULL}', 's'), sharded_incr('p', 'r', 1, 'c')"
    conn.execute(send)
    names = ["stream_s_log", "s_rejects", "counter_c_log", "counter_c_shards"]
    tables = [f"advisory_ingest.{name}" for name in names]
    options = [f"--exclude-table-data={name}" for name in tables + ["t"] * (not has_rows)]
    copy = db.cluster.create_database("copy", extension=False)
    copy.run("psql", "-Xq", "--set=ON_ERROR_STOP=on", input=db.run("pg_dump", *options))
    if has_rows:
        copy.execute("CALL advisory_ingest.learn_keys('s')")
    assert copy.rows(send) == [([not has_rows, None], True)]
    assert copy.rows("SELECT count(*), sharded_value('p', 'c') FROM t") == [(1, 1)]
