"""pg_partman makes, fills and retires partitions while writers race for keys."""

import contextlib
import datetime
import itertools
import json

import pytest
from psycopg import errors

from pgcluster import Build, Cluster
from racers import SETTINGS, Racers, despite_deadlocks
from requirements import skip_unless

STREAM = "SELECT advisory_ingest.create_stream('s', 't', '{id}')"
GUARD = "SELECT advisory_ingest.guard_unique('t_id', '{}')"
MOVE = "SELECT partman.partition_data_time('public.t', p_analyze => false)"
MAINTAIN = "SELECT partman.run_maintenance('public.t', p_analyze => false)"


@pytest.fixture(scope="module")
def shared_cluster():
    skip_unless(Build().has_extension("pg_partman"), "pg_partman")
    with Cluster(SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def conn(conn):
    conn.execute(
        """CREATE SCHEMA partman; CREATE SCHEMA retired; CREATE EXTENSION pg_partman SCHEMA partman;
           CREATE TABLE t (id int, at timestamptz NOT NULL) PARTITION BY RANGE (at);
           CREATE INDEX t_id ON t (id)"""
    )
    return conn


def manage(conn):
    """Rows from before yesterday go to the default partition."""
    conn.execute(
        """SELECT partman.create_parent('public.t', 'at', p_interval => '1 day', p_premake => 1,
                      p_type => CASE WHEN extversion < '5' THEN 'native' ELSE 'range' END)
           FROM pg_extension WHERE extname = 'pg_partman'"""
    )


def days_ago(days):
    return str(datetime.date.today() - datetime.timedelta(days))


def ingest(conn, keys, generator):
    rows = [{"id": key, "at": days_ago(generator.randrange(2))} for key in keys]
    return list(itertools.compress(keys, conn.value("SELECT ingest_rows(%s, 's')", [json.dumps(rows)])))


def insert(conn, keys, generator):
    stored = []
    for key in keys:
        with contextlib.suppress(errors.UniqueViolation):
            row = [key, days_ago(generator.randrange(2))]
            stored += despite_deadlocks(conn.column, "INSERT INTO t VALUES (%s, %s) RETURNING id", row)
    return stored


@pytest.mark.parametrize(
    "protection, write",
    [(STREAM, ingest), (GUARD.format("error"), insert), (GUARD.format("skip"), insert)],
    ids=["stream", "error guard", "skip guard"],
)
def test_maintenance_loses_no_row_and_doubles_none(db, conn, protection, write):
    manage(conn)
    old = conn.column(
        "INSERT INTO t SELECT g, current_date - 3 - g / 4 % 5 FROM generate_series(0, 9999, 4) g RETURNING id"
    )
    conn.execute(protection)
    racers = Racers(db, write)

    def beside_writers(statement):
        racers.wait_for_more()
        result = despite_deadlocks(conn.value, statement)
        assert conn.rows("SELECT id FROM t GROUP BY id HAVING count(*) > 1") == []
        return result

    with racers.running():
        moved = sum(iter(lambda: beside_writers(MOVE), 0))
        conn.execute("UPDATE partman.part_config SET premake = 4")
        beside_writers(MAINTAIN)
        conn.execute("UPDATE partman.part_config SET retention = '2 days', retention_schema = 'retired'")
        beside_writers(MAINTAIN)
        racers.wait_for_more()

    retired = conn.column("SELECT tablename FROM pg_tables WHERE schemaname = 'retired'")
    assert moved == len(old) and len(retired) >= 2
    assert conn.value("SELECT count(*) FROM pg_partition_tree('t') WHERE isleaf") >= 7
    tables = ["t", *(f"retired.{name}" for name in retired)]
    ids = [key for table in tables for key in conn.column(f"SELECT id FROM {table}")]
    assert sorted(ids) == sorted(old + racers.stored)
    # A guard frees the keys of rows that have left, and a stream does not.
    distinct = ids if protection == STREAM else conn.column("SELECT id FROM t")
    assert len(distinct) == len(set(distinct))


@pytest.mark.parametrize("on_duplicate", ["error", "skip"])
def test_old_duplicates_stop_a_move_and_are_not_lost(conn, on_duplicate):
    manage(conn)
    conn.execute("INSERT INTO t VALUES (1, %s), (1, %s)", [days_ago(5)] * 2)
    conn.execute(GUARD.format(on_duplicate))
    with pytest.raises(errors.UniqueViolation):
        conn.execute(MOVE)
    assert conn.column("SELECT id FROM t") == [1, 1]
    conn.execute("CALL advisory_ingest.remove_duplicates('t_id')")
    assert conn.value(MOVE) == 1
