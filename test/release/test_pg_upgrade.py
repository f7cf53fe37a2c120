"""pg_upgrade across major versions, followed by a replay of every event."""

import shutil

import pytest

from pgcluster import Installation
from requirements import skip_unless
from shop import Shop

# Both come from conda-forge, as pg_upgrade needs two servers that were built alike.
OLD, NEW = 16, 18


# The first run fetches both servers and compiles the extension for each.
@pytest.mark.timeout(900)
@pytest.mark.parametrize("mode, altered", [("--copy", False), ("--link", True)])
def test_pg_upgrade(new_cluster, mode, altered):
    skip_unless(shutil.which("micromamba"), "micromamba, to fetch two servers")
    checksums = ["--data-checksums"]
    old = new_cluster(installation=Installation.of_version(OLD), initdb=checksums)
    new = new_cluster(installation=Installation.of_version(NEW), initdb=checksums, start=False)
    shop = Shop.open(old.create_database(), altered=altered)
    old.stop()

    new.run_as_server(
        "pg_upgrade",
        *(mode, "--no-sync", "--socketdir", new.directory),
        *("--old-bindir", old.installation.bindir, "--old-datadir", old.data),
        *("--new-bindir", new.installation.bindir, "--new-datadir", new.data),
    )
    new.start()
    db = new.database("test")
    assert db.rows("SELECT DISTINCT state FROM advisory_ingest.streams") == [("ready",)]
    shop.replay(db)
