"""A call's memory is in line with its input, however that is shaped."""

import json
import re
from pathlib import Path

import pytest

from ledgers import create

HUGE = "1e131000"
# Each case took several hundred.
MAX_MEGABYTES = 100


def peak_megabytes(conn):
    status = Path(f"/proc/{conn.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


@pytest.fixture
def send(new_cluster):
    """Sends rows to a new stream on a table with those columns. Shared buffers count too."""
    db = new_cluster({"shared_buffers": "8MB", "fsync": "off"}).create_database()

    def run(columns, options, rows):
        db.execute(f"CREATE TABLE t (k int, {columns})")
        create(db, f"'t', '{{k}}', {options}")
        conn = db.connect()
        conn.execute("SELECT ingest_rows('[]', 's')")
        before = peak_megabytes(conn)
        answers = conn.value("SELECT ingest_rows(%s, 's')", [rows])
        assert peak_megabytes(conn) - before < MAX_MEGABYTES
        return set(answers)

    return run


def test_the_digest_of_huge_numbers(send):
    rows = f'{{"k": 1, "body": [{",".join([HUGE] * 2000)}]}}'
    assert send("body jsonb", "'body', on_mismatch => 'error'", rows) == {True}


@pytest.mark.parametrize("type, answer", [("numeric", True), ("int", None)])
def test_fields_that_are_huge_numbers(send, type, answer):
    rows = "[" + ",".join(f'{{"k": {k}, "n": {HUGE}}}' for k in range(2000)) + "]"
    assert send(f"n {type}", "on_error => 'reject'", rows) == {answer}


@pytest.mark.parametrize("default, fields", [("NULL", 0), ("NULL", 1), ("7", 1)])
def test_short_rows_into_a_wide_table(send, default, fields):
    columns = ", ".join(f"c{i} int DEFAULT {default}" for i in range(1599))
    rows = [{"k": k} | {f"c{k % 1599}": 1 for _ in range(fields)} for k in range(20_000)]
    assert send(columns, "NULL", json.dumps(rows)) == {True}


def test_redrive_of_rejects_that_came_in_turn_in_different_ways(new_cluster):
    conn = new_cluster({"shared_buffers": "8MB", "fsync": "off"}).create_database().connect()
    conn.execute("CREATE TABLE t (k int)")
    create(conn, "'t', '{k}', on_error => 'reject'")
    conn.execute(
        """INSERT INTO advisory_ingest.s_rejects
           SELECT clock_timestamp(), 1, NULL, json_build_object('k', k), '', '', NULL,
                  (ARRAY['row', 'object'])[k % 2 + 1]
           FROM generate_series(1, 40000) k"""
    )
    before = peak_megabytes(conn)
    assert conn.value("SELECT accepted FROM advisory_ingest.redrive('s')") == 40_000
    assert peak_megabytes(conn) - before < MAX_MEGABYTES
