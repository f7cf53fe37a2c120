"""The README's example runs after each way of installing. `make test-packages` runs these tests,
which compile the last commit four times."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from pgcluster import CHECKOUT, Build, Installation
from pgcluster.installation import link_missing

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(900)]

CONTROL_FILE = (CHECKOUT / "advisory_ingest.control").read_text()
VERSION = re.search(r"default_version = '(.*)'", CONTROL_FILE)[1]
DIST = CHECKOUT / "build" / "dist"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


class NoExtension(Build):
    """Leaves a private server with real directories to install into, and with its headers."""

    def make(self, _target, destination):
        self.root = Path(destination.removeprefix("DESTDIR="))
        for directory in ("pkglibdir", "sharedir", "includedir-server"):
            self.staged(directory).mkdir(parents=True)
        (self.staged("sharedir") / "extension").mkdir()
        link_missing(Path(self.config("includedir-server")), self.staged("includedir-server"))

    def staged(self, directory):
        return self.root / Path(self.config(directory)).relative_to("/")


@pytest.fixture
def cluster(new_cluster):
    build = NoExtension()
    installation = Installation(build)
    for directory in (build.staged("pkglibdir"), build.staged("sharedir") / "extension"):
        for link in directory.glob("advisory_ingest*"):
            link.unlink()
    for directory in ("pkglibdir", "sharedir"):
        reported = run(installation.program("pg_config"), f"--{directory}").strip()
        assert Path(reported) == build.staged(directory), "would install into the real server"
    return new_cluster({"max_prepared_transactions": 0}, installation=installation)


def check_example(cluster):
    db = cluster.create_database()
    call = """SELECT ingest_once('a1b2c3d4', '{"event":"click"}')"""
    assert [db.value(call), db.value(call)] == [True, False]
    versions = "SELECT name, default_version FROM pg_available_extensions WHERE name ~ '^advisory_'"
    assert dict(db.rows(versions)) == {"advisory_ingest": VERSION, "advisory_ingest_proxy": VERSION}


def install_from_source(cluster, source):
    # The package and every other test are built with optimisation, which takes most of the time.
    environment = cluster.environment() | {"PG_CXXFLAGS": "-O0", "MAKEFLAGS": f"-j{os.cpu_count()}"}
    environment.pop("PG_CONFIG", None)
    run("make", cwd=source, env=environment)
    run("make", "install", cwd=source, env=environment)
    check_example(cluster)
    run("make", "installcheck", cwd=source, env=environment | {"MAKEFLAGS": ""})


def test_from_the_archive(cluster, tmp_path):
    run("make", "dist", cwd=CHECKOUT)
    run("unzip", DIST / f"advisory_ingest-{VERSION}.zip", cwd=tmp_path)
    source = tmp_path / f"advisory_ingest-{VERSION}"

    meta = json.loads((source / "META.json").read_text())
    assert meta["version"] == VERSION
    for extension in meta["provides"].values():
        assert extension["version"] == VERSION
        assert (source / extension["file"]).is_file()
    install_from_source(cluster, source)


def test_from_a_clone(cluster, tmp_path):
    run("git", "clone", CHECKOUT.as_uri(), tmp_path)
    install_from_source(cluster, tmp_path)
    assert run("git", "status", "--porcelain", cwd=tmp_path) == ""


def check_debian_package(cluster, directory, unpacked):
    name = f"postgresql-{cluster.installation.major}-advisory-ingest"
    (package,) = directory.glob(f"{name}_{VERSION}_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert f"postgresql-{cluster.installation.major}" in depends and "libstdc++" not in depends

    run("dpkg-deb", "--extract", package, unpacked)
    shutil.copytree(unpacked / "usr", cluster.installation.build.root / "usr", dirs_exist_ok=True)
    check_example(cluster)

    links = [
        page.parent / link
        for page in (unpacked / "usr/share/doc" / name).rglob("*.md")
        for link in re.findall(r"\]\((?!http)([^)#]+)[^)]*\)", page.read_text())
    ]
    assert len(links) > 50 and [link for link in links if not link.exists()] == []


def test_from_the_debian_package(cluster, tmp_path):
    run("make", "deb", cwd=CHECKOUT, env=os.environ | {"PG_CXXFLAGS": "-O0"})
    check_debian_package(cluster, DIST, tmp_path)


def test_dpkg_buildpackage_in_a_clone(cluster, tmp_path):
    clone = tmp_path / "clone"
    run("git", "clone", CHECKOUT.as_uri(), clone)
    run("dpkg-buildpackage", cwd=clone)
    check_debian_package(cluster, tmp_path, tmp_path / "unpacked")
    # On a system with other versions of PostgreSQL, that file is written anew.
    assert run("git", "status", "--porcelain", ":!debian/control", cwd=clone) == ""
