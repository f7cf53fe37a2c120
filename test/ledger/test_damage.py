"""verify finds a damaged index file, and the repair that it names works."""

import random

import pytest

from ledgers import INDEX, RUNS, claim_range, create, problems, seal_often, state
from pgcluster import Cluster

BLOCK = 8192
HEADER = 24
KEYS = 30_000


def wreck(block, start, filler):
    def damage(_, new):
        return new[: block * BLOCK + start] + filler(BLOCK - start) + new[(block + 1) * BLOCK :]

    return damage


def noise(size):
    return random.Random(1).randbytes(size)


DAMAGE = {
    "an older copy of the file": lambda old, _: old,
    "a file cut short": lambda _, new: new[: 3 * BLOCK],
    "a zeroed metapage": wreck(0, 0, bytes),
    "a zeroed head": wreck(1, 0, bytes),
    "a wrecked page header": wreck(1, 0, noise),
    "noise in a head": wreck(1, HEADER + 4, noise),
    "a zeroed filter": wreck(1, 1024, bytes),
    "a zeroed leaf": wreck(3, 0, bytes),
    "noise in a leaf": wreck(3, HEADER + 4, noise),
}
DAMAGE_TO_RUNS = {
    "a file cut short": lambda _, new: new[: 3 * BLOCK],
    "a wrecked metapage": wreck(0, 0, noise),
    "noise in the metapage": wreck(0, HEADER + 40, noise),
    "a zeroed page": wreck(1, 0, bytes),
    "noise in a page's bounds": wreck(1, HEADER + 16, noise),
    "noise in a page": wreck(1, HEADER + 32, noise),
}
CASES = {
    **{f"tail: {name}": (INDEX, damage) for name, damage in DAMAGE.items()},
    **{f"runs: {name}": (RUNS, damage) for name, damage in DAMAGE_TO_RUNS.items()},
}


@pytest.fixture(scope="module")
def cluster():
    """It ignores checksums, which would find the damage first."""
    with Cluster({"ignore_checksum_failure": "on", "fsync": "off"}) as cluster:
        cluster.create_database()
        yield cluster


@pytest.mark.parametrize("name", CASES)
def test_verify_finds_damage(cluster, name):
    db = cluster.database("test")
    conn = db.connect()
    index, damage = CASES[name]
    create(conn)
    if index == RUNS:
        seal_often(conn, "64kB")
    claim_range(conn, 1, KEYS - 1)
    file = cluster.data / conn.value(f"SELECT pg_relation_filepath('{index}')")
    cluster.restart()
    old = file.read_bytes()
    conn = db.connect()
    claim_range(conn, KEYS, KEYS)
    assert problems(conn) == []
    cluster.stop()
    file.write_bytes(damage(old, file.read_bytes()))
    cluster.start()

    conn = db.connect()
    try:
        (problem,) = problems(conn)
        assert state(conn) == ("damaged" if "metapage" in name else "ready")
        if "an older copy" in name:
            assert "lacks 1 of the logged keys" in problem
        conn.execute(problem.split("run: ")[1])
        assert problems(conn) == []
        assert claim_range(conn, 0, KEYS) == 1
    finally:
        conn.execute("SELECT advisory_ingest.drop_stream('s')")
    assert cluster.new_faults() == []
