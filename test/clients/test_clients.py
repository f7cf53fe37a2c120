"""Runs each driver's program, on a direct connection and through PgBouncer."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pgcluster import CHECKOUT

HERE = Path(__file__).parent
PROGRAMS = {"python": "psycopg_client.py", "java": "JdbcClient.java", "js": "node_client.js"}
JDBC_DRIVER = "/usr/share/java/postgresql.jar"


@pytest.fixture
def address(request, db):
    if request.param == "pgbouncer":
        return request.getfixturevalue("pgbouncer")
    return {"host": "127.0.0.1", "port": db.cluster.port}


@pytest.fixture(scope="module")
def java_classes(tmp_path_factory):
    classes = tmp_path_factory.mktemp("java")
    options = ["-encoding", "UTF-8", "-cp", JDBC_DRIVER, "-d", classes]
    subprocess.run(["javac", *options, HERE / PROGRAMS["java"]], check=True)
    return classes


@pytest.fixture(scope="module")
def node_modules():
    directory = CHECKOUT / "build" / "node"
    directory.mkdir(exist_ok=True)
    shutil.copy(HERE / "package.json", directory)
    options = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(["npm", "install", *options], cwd=directory, check=True)
    return directory / "node_modules"


def run_client(db, address, command, **variables):
    variables.update(PGHOST=address["host"], PGPORT=str(address["port"]))
    subprocess.run(command, env=db.environment() | variables, check=True)
    assert db.value("SELECT sharded_value(2, 'stock')") == 1, "the program stopped early"


@pytest.mark.parametrize(
    "address, mode",
    [
        ("direct", "default"),
        ("direct", "prepared"),
        ("direct", "client-side"),
        ("pgbouncer", "unprepared"),
    ],
    indirect=["address"],
)
def test_psycopg(db, address, mode):
    run_client(db, address, [sys.executable, HERE / PROGRAMS["python"], mode])


@pytest.mark.parametrize(
    "address, option",
    [
        ("direct", ""),
        ("direct", "prepareThreshold=-1"),
        ("direct", "stringtype=unspecified"),
        ("pgbouncer", "prepareThreshold=0"),
    ],
    indirect=["address"],
)
def test_jdbc(db, address, option, java_classes):
    url = f"jdbc:postgresql://{address['host']}:{address['port']}/{db.name}?user=postgres&{option}"
    run_client(db, address, ["java", "-cp", f"{java_classes}:{JDBC_DRIVER}", "JdbcClient", url])


@pytest.mark.parametrize(
    "address, mode",
    [("direct", "default"), ("direct", "prepared"), ("pgbouncer", "default")],
    indirect=["address"],
)
def test_node_postgres(db, address, mode, node_modules):
    run_client(db, address, ["node", HERE / PROGRAMS["js"], mode], NODE_PATH=str(node_modules))


@pytest.mark.parametrize("language, program", PROGRAMS.items())
def test_the_manual_quotes_the_program(language, program):
    manual = (CHECKOUT / "docs" / "clients.md").read_text()
    examples = re.findall(rf"^```{language}\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    assert examples
    for example in examples:
        assert " ".join(example.split()) in " ".join((HERE / program).read_text().split())
