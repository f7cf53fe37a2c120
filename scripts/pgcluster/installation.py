"""Builds the extension out of tree and stages it in a private copy of a server."""

from __future__ import annotations

import atexit
import fcntl
import functools
import hashlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]

# These find the server's files relative to their own real path, so a link to them will not do.
RELOCATED_PROGRAMS = ("postgres", "initdb", "pg_ctl", "pg_config", "pg_rewind", "pg_upgrade")
FLAG_VARIABLES = ("PG_CXXFLAGS", "SHLIB_LINK")


def scratch_directory() -> Path:
    """A directory that the server's user can reach, removed when this process ends."""
    path = Path(tempfile.mkdtemp(prefix="ingest-"))
    path.chmod(0o755)
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path


def clean_up_when_terminated() -> None:
    """Makes SIGTERM and SIGHUP unwind the program as Ctrl-C does, which stops its servers."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


def link_missing(source: Path, target: Path) -> None:
    """Completes the tree at `target` with links into the tree at `source`."""
    for entry in source.iterdir():
        mirror = target / entry.name
        if not os.path.lexists(mirror):
            mirror.symlink_to(entry)
        elif mirror.is_dir() and not mirror.is_symlink():
            link_missing(entry, mirror)


class Build:
    """The extension's build directory for one server and one set of compiler flags."""

    def __init__(self, pg_config: str | Path | None = None, source: Path = CHECKOUT) -> None:
        self.pg_config = str(pg_config or os.environ.get("PG_CONFIG", "pg_config"))
        self.version = self.config("version")
        self.major = int(self.version.split()[1][:2])
        bindir = self.config("bindir")
        self.is_for_tested_server: bool = not pg_config or bindir == Build().config("bindir")
        # A sanitizer's flags are for that server alone: another is started without its runtime.
        left_out = () if self.is_for_tested_server else FLAG_VARIABLES
        self._environment = {name: os.environ[name] for name in os.environ if name not in left_out}
        flags = [self._environment.get(name) for name in ("CXX", *FLAG_VARIABLES)]
        digest = hashlib.sha256(repr([bindir, flags]).encode()).hexdigest()
        self.directory = source / "build" / f"{self.major}-{digest[:6]}"

    def config(self, item: str) -> str:
        return subprocess.check_output([self.pg_config, f"--{item}"], text=True).strip()

    def has_extension(self, name: str) -> bool:
        """Whether the server has another extension."""
        return Path(self.config("sharedir"), "extension", f"{name}.control").exists()

    def make(self, *arguments: str) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        command = [
            "make",
            "--silent",
            "--jobs=2",
            "--makefile=../../Makefile",
            f"PG_CONFIG={self.config('bindir')}/pg_config",
            # A conda-forge server names the cross compiler that built it.
            f"CC={os.environ.get('CC', 'gcc')}",
            f"CXX={os.environ.get('CXX', 'g++')}",
            # Through VPATH, make would pick up the objects of an in-tree build for another server.
            "VPATH=",
            "--eval=vpath %.cpp ../..",
            "--eval=vpath advisory_ingest.control ../..",
            *arguments,
        ]
        with open(self.directory / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            environment = {**self._environment, "MAKEFLAGS": ""}
            if status := subprocess.call(command, cwd=self.directory, env=environment):
                raise SystemExit(status)  # make has said why


class Installation:
    """A private copy of a server with the extension in it. The original is only read."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.major = build.major
        self._root = scratch_directory()
        self.bindir = self._staged("bindir")

        self._install_extension()
        for program in RELOCATED_PROGRAMS:
            self._copy_program(program)
        for item in ("bindir", "pkglibdir", "sharedir"):
            link_missing(Path(build.config(item)), self._staged(item))
        self._borrow_pgtap()

    @staticmethod
    @functools.cache
    def default() -> Installation:
        """The server that PG_CONFIG names."""
        return Installation(Build())

    @staticmethod
    @functools.cache
    def of_version(major: int) -> Installation:
        """A conda-forge server, which is fetched on first use."""
        script = CHECKOUT / "scripts" / "install-server"
        pg_config = subprocess.check_output([script, str(major)], text=True)
        return Installation(Build(pg_config.strip()))

    def replace_extension(self, build: Build) -> None:
        """As a package manager would: connections that have loaded the library keep the old one."""
        for item in ("pkglibdir", "sharedir"):
            for file in list(self._staged(item).rglob("advisory_ingest*")):
                file.unlink()
        self.build = build
        self._install_extension()

    def _install_extension(self) -> None:
        # The server may run as another user, who must be able to read all of this.
        umask = os.umask(0o022)
        self.build.make("install", f"DESTDIR={self._root}")
        self.bindir.mkdir(parents=True, exist_ok=True)
        os.umask(umask)

    def program(self, name: str) -> Path:
        return self.bindir / name

    def _staged(self, item: str) -> Path:
        return self._root / Path(self.build.config(item)).relative_to("/")

    def _copy_program(self, name: str) -> None:
        """conda writes its prefix into programs, padded with zeros, which stops them from
        following a move. The padding leaves room to name the staged directories instead."""
        copy = Path(shutil.copy(Path(self.build.config("bindir"), name), self.bindir))
        if (Path(self.build.config("bindir")).parent / "conda-meta").exists():
            image, root = copy.read_bytes(), bytes(self._root)
            for item in ("sharedir", "pkglibdir"):
                path = os.fsencode(self.build.config(item)) + b"\0"
                image = image.replace(path + bytes(len(root)), root + path)
            copy.write_bytes(image)

    def _borrow_pgtap(self) -> None:
        """pgTAP is plain SQL, so Debian's copy serves a server that has none."""
        extensions = self._staged("sharedir") / "extension"
        for file in Path("/usr/share/postgresql").glob("*/extension/pgtap*"):
            if not (extensions / file.name).exists():
                (extensions / file.name).symlink_to(file)
