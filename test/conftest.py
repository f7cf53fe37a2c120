"""Fixtures. A test fails if a server that it used logs a crash, an internal error or a leak."""

import pytest
from psycopg import sql

from pgcluster import Cluster, Installation
from pgcluster.installation import clean_up_when_terminated

# Standbys have no slot, so a checkpoint could remove WAL that a slow one still needs.
SETTINGS = {"max_prepared_transactions": 10, "wal_keep_size": "1GB"}


def pytest_sessionstart():
    clean_up_when_terminated()


def pytest_collection_finish(session):
    """Builds before the first test, whose time limit is not meant for the compiler."""
    if session.items and not session.config.option.collectonly:
        Installation.default()


def fail_on(faults):
    if faults:
        pytest.fail("faults in the server's log:\n" + "\n".join(faults[:20]), pytrace=False)


def drop_database_and_roles(database):
    cluster = database.cluster
    cluster.wait_until_ready()
    with database.connect() as admin:
        admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        for gid in admin.column("SELECT gid FROM pg_prepared_xacts"):
            admin.execute(sql.SQL("ROLLBACK PREPARED {}").format(gid))
    cluster.close_connections()
    with cluster.connect() as admin:
        for name in admin.column("SELECT datname FROM pg_database WHERE oid >= 16384"):
            admin.execute(sql.SQL("DROP DATABASE {} (FORCE)").format(sql.Identifier(name)))
        for name in admin.column("SELECT rolname FROM pg_roles WHERE oid >= 16384"):
            admin.execute(sql.SQL("DROP ROLE {}").format(sql.Identifier(name)))


@pytest.fixture(scope="session")
def shared_cluster():
    with Cluster(SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def db(shared_cluster):
    """A fresh database with the extension. Connections, databases and roles end with the test."""
    database = shared_cluster.create_database()
    yield database
    drop_database_and_roles(database)
    fail_on(shared_cluster.new_faults())


@pytest.fixture
def conn(db):
    """A superuser's connection to `db`, in autocommit mode."""
    return db.connect()


@pytest.fixture
def icu(conn):
    """Skips the test on a server that was built without ICU, as conda-forge's 16 is."""
    if not conn.column("SELECT 1 FROM pg_collation WHERE collname = 'und-x-icu'"):
        pytest.skip("the server was built without ICU")


@pytest.fixture
def new_cluster():
    """Makes running clusters for this test alone. Takes the arguments of `Cluster`."""
    clusters = []

    def make(settings=None, *, start=True, **options):
        inherited = {} if options.get("standby_of") else SETTINGS
        cluster = Cluster({**inherited, **(settings or {})}, **options)
        clusters.append(cluster)
        if start:
            cluster.start()
        return cluster

    yield make
    faults = [line for cluster in clusters for line in cluster.new_faults()]
    for cluster in reversed(clusters):
        cluster.remove()
    fail_on(faults)
