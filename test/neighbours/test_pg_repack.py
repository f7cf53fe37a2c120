"""pg_repack swaps the files of tables and indexes while writers race for keys. Counters are in
test/counter/test_storage.py."""

import contextlib
import itertools
import json

import pytest

from pgcluster import Build, Cluster
from racers import SETTINGS, Racers
from requirements import skip_unless

COLUMNS = "(serial bigserial, id int, part int, PRIMARY KEY (serial, part))"
PLAIN = f"CREATE TABLE t {COLUMNS}"
PARTITIONED = f"""{PLAIN} PARTITION BY LIST (part);
    CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0); CREATE TABLE t1 PARTITION OF t DEFAULT"""
STREAM = "SELECT advisory_ingest.create_stream('s', 't', '{id}')"
GUARD = "SELECT advisory_ingest.guard_unique('t_id', 'skip'), advisory_ingest.map_guard('t_id')"
FILES = """SELECT pg_relation_filenode(indexrelid) FROM pg_index
           WHERE indrelid::regclass::text ~ '^t[01]?$' AND pg_relation_filenode(indexrelid) > 0"""


@pytest.fixture(scope="module")
def shared_cluster():
    skip_unless(Build().has_extension("pg_repack"), "pg_repack")
    with Cluster(SETTINGS) as cluster:
        yield cluster


def repack(db, *options):
    db.run("pg_repack", "--no-kill-backend", "--no-analyze", "--dbname", db.name, *options)


def ingest(conn, keys, generator):
    rows = json.dumps([{"id": key, "part": generator.randrange(2)} for key in keys])
    return list(itertools.compress(keys, conn.value("SELECT ingest_rows(%s, 's')", [rows])))


def insert(conn, keys, generator):
    query = "INSERT INTO t (id, part) SELECT unnest(%s::int[]), %s RETURNING id"
    return conn.column(query, [keys, generator.randrange(2)])


@pytest.mark.parametrize(
    "table, protection, write",
    [(PLAIN, STREAM, ingest), (PLAIN, GUARD, insert), (PARTITIONED, GUARD, insert)],
    ids=["stream", "guard", "guard over partitions"],
)
def test_new_files_lose_no_row_and_double_none(db, conn, table, protection, write):
    conn.execute(f"CREATE EXTENSION pg_repack; {table}; CREATE INDEX t_id ON t (id); {protection}")
    tables = ["--table=t"] if table == PLAIN else ["--table=t0", "--table=t1"]
    racers = Racers(db, write)
    with racers.running():
        for options in ([], ["--only-indexes", *tables]):
            racers.wait_for_more()
            old_files = set(conn.column(FILES))
            repack(db, *options)
            assert old_files and old_files.isdisjoint(conn.column(FILES))
        racers.wait_for_more()
    ids = conn.column("SELECT id FROM t ORDER BY id")
    assert ids == sorted(racers.stored) == sorted(set(ids))


@pytest.mark.parametrize("part", ["log", "pages"])
def test_a_stream_goes_on_after_an_attempt_on_its_own_indexes(db, conn, part):
    conn.execute(f"CREATE EXTENSION pg_repack; {PLAIN}; {STREAM}")
    racers = Racers(db, ingest)
    with racers.running():
        racers.wait_for_more()
        with contextlib.suppress(RuntimeError):
            repack(db, "--only-indexes", f"--table=advisory_ingest.stream_s_{part}")
        racers.wait_for_more()
    ids = conn.column("SELECT id FROM t ORDER BY id")
    assert ids == sorted(racers.stored) == sorted(set(ids))
    assert db.value("SELECT state FROM advisory_ingest.streams WHERE name = 's'") == "ready"
    assert db.rows("SELECT * FROM advisory_ingest.verify('s')") == []
