"""Programs that can only INSERT or COPY. Each sends 300 orders, of which 200 differ."""

import json
import subprocess
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

ORDERS = [(UUID(int=row % 200), Decimal(row)) for row in range(300)]


@pytest.fixture(autouse=True)
def stores_each_order_once(db):
    db.execute(
        """SELECT advisory_ingest.create_inlet('orders_in', 'orders'),
                  advisory_ingest.create_inlet('order_lines', 'orders', raw => true)"""
    )
    yield
    assert db.rows("TABLE orders ORDER BY id") == [(*order, "none") for order in ORDERS[:200]]


@pytest.fixture
def csv(tmp_path):
    file = tmp_path / "orders.csv"
    file.write_bytes(b"id,total\r\n" + "".join(f"{id},{total}\r\n" for id, total in ORDERS).encode())
    return file


def test_psql_copies_csv(db, csv):
    copy = rf"\copy orders_in (id, total) FROM '{csv}' (FORMAT csv, HEADER)"
    assert db.run("psql", "--no-psqlrc", "--command", copy) == "COPY 300\n"


def test_psql_copies_json_lines(db, tmp_path):
    file = tmp_path / "orders.ndjson"
    file.write_text("".join(json.dumps({"ID": str(id), "total": int(n)}) + "\n" for id, n in ORDERS))
    copy = rf"\copy order_lines FROM '{file}' (FORMAT csv, QUOTE e'\x01', DELIMITER e'\x02')"
    assert db.run("psql", "--no-psqlrc", "--command", copy) == "COPY 300\n"


def test_psycopg_copies_in_binary(conn):
    with conn.cursor().copy("COPY orders_in (id, total) FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["uuid", "numeric"])
        for order in ORDERS:
            copy.write_row(order)


@pytest.mark.parametrize("rewrites", ["false", "true"])
def test_jdbc_adds_a_batch(db, rewrites):
    url = f"jdbc:postgresql://127.0.0.1:{db.cluster.port}/{db.name}?user=postgres"
    program = Path(__file__).with_name("JdbcBatch.java")
    command = ["java", "-cp", "/usr/share/java/postgresql.jar", program]
    subprocess.run([*command, f"{url}&reWriteBatchedInserts={rewrites}"], check=True)


def test_pgloader_loads_csv(db, csv, tmp_path):
    load = tmp_path / "orders.load"
    load.write_text(
        f"""LOAD CSV FROM '{csv}' (id, total)
            INTO postgresql://postgres@127.0.0.1:{db.cluster.port}/{db.name}
            TARGET TABLE orders_in (id, total)
            WITH skip header = 1, fields terminated by ',';"""
    )
    subprocess.run(["pgloader", "--on-error-stop", "--root-dir", tmp_path, load], check=True)
