"""A server on loopback, as JDBC has no Unix sockets, and PgBouncer in front of it."""

import subprocess
from pathlib import Path

import psycopg
import pytest

from pgcluster import Cluster, wait_until
from pgcluster.cluster import free_port, server_account


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster(loopback=True) as cluster:
        yield cluster


@pytest.fixture
def db(db):
    db.execute(Path(__file__).with_name("schema.sql").read_text())
    return db


@pytest.fixture
def pgbouncer(db):
    """Where to connect for transaction pooling, over two server connections that take turns."""
    cluster, port = db.cluster, free_port()
    users, settings = cluster.directory / "users.txt", cluster.directory / "pgbouncer.ini"
    users.write_text('"postgres" ""\n')
    settings.write_text(
        f"""[databases]
{db.name} = host={cluster.host} port={cluster.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = {users}
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
ignore_startup_parameters = extra_float_digits
"""
    )
    address = {"host": "127.0.0.1", "port": port}
    conninfo = db.conninfo(**address).encode()
    process = subprocess.Popen(["/usr/sbin/pgbouncer", settings], **server_account())
    try:
        wait_until(lambda: psycopg.pq.PGconn.ping(conninfo) == psycopg.pq.Ping.OK, "PgBouncer")
        with db.connect(**address) as one, db.connect(**address) as other:
            with one.transaction(), other.transaction():
                pass  # makes the pool open both
        yield address
    finally:
        process.kill()
        process.wait()
