"""A server of one's own, and a database in it."""

from __future__ import annotations

import atexit
import contextlib
import os
import pwd
import re
import shlex
import shutil
import signal
import socket
import subprocess
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import psutil
import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from .connection import Connection, Parameters, wait_until
from .installation import Installation, scratch_directory

Settings = Mapping[str, object]

SUPERUSER = "postgres"
STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}

# What only a bug makes the server log. Signal 9 is missing because tests send it.
FAULT = re.compile(
    r"terminated by signal (?!9\b)|TRAP:|\] XX000 (ERROR|FATAL|PANIC)|runtime error:"
    r"|WARNING: .*(leak|was not closed|you don't own a lock|problem in alloc|past chunk end)"
)


def server_account() -> dict[str, Any]:
    """Arguments for `subprocess` that leave root, as whom the server refuses to run."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def has_ended(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


class Cluster:
    """A data directory and its server: UTF8, C locale, stock settings, a private Unix socket.

    `with Cluster() as cluster` starts it, and removes it afterwards.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        installation: Installation | None = None,
        initdb: Sequence[str] = (),
        loopback: bool = False,
        standby_of: Cluster | None = None,
    ) -> None:
        self.installation = installation or Installation.default()
        self.directory = scratch_directory()
        self.data = self.directory / "data"
        self.log_file = self.directory / "server.log"
        self.host = str(self.directory)
        self.port = free_port() if loopback else 5432
        self._postmaster: subprocess.Popen[bytes] | None = None
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._expected_faults: list[str] = []
        self._log_checked = 0

        self.directory.chmod(0o700)
        if account := server_account():
            os.chown(self.directory, account["user"], account["group"])
        atexit.register(self.remove)

        if standby_of:
            options = ["--write-recovery-conf", "--checkpoint=fast", "-d", standby_of.conninfo()]
            self.run_as_server("pg_basebackup", "-D", self.data, "--no-sync", *options)
        else:
            options = ["--encoding=UTF8", "--locale=C", "--auth=trust", "-U", SUPERUSER, *initdb]
            self.run_as_server("initdb", "-D", self.data, "--no-sync", *options)
        self._settings = {
            "listen_addresses": "127.0.0.1" if loopback else "",
            "unix_socket_directories": self.host,
            "port": self.port,
            "log_line_prefix": "%m [%p] %e ",
            **(settings or {}),
        }
        self.configure(self._settings)

    def __enter__(self) -> Cluster:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def configure(self, settings: Settings) -> None:
        """Takes effect at the next start or reload."""
        with open(self.data / "postgresql.conf", "a") as file:
            for name, value in settings.items():
                quoted = str(value).replace("\\", "\\\\").replace("'", "''")
                file.write(f"{name} = '{quoted}'\n")

    # Starting and stopping

    @property
    def pid(self) -> int:
        if not self._postmaster:
            raise RuntimeError("the server is not running")
        return self._postmaster.pid

    def start(self) -> None:
        """Returns once connections are accepted. The server that PG_CONFIG names runs under
        $SERVER_WRAPPER; another, such as a proxy, might not start under it."""
        is_under_test = self.installation.build.is_for_tested_server
        wrapper = shlex.split(os.environ.get("SERVER_WRAPPER", "")) if is_under_test else []
        with open(self.log_file, "ab") as log:
            self._postmaster = subprocess.Popen(
                [*wrapper, self.program("postgres"), "-D", self.data],
                cwd=self.directory,
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **server_account(),
            )
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            if not self._postmaster or self._postmaster.poll() is not None:
                raise RuntimeError(f"the server has exited:\n{self.log()[-4000:]}")
            return psycopg.pq.PGconn.ping(self.conninfo().encode()) == psycopg.pq.Ping.OK

        wait_until(ready, "the server to accept connections", timeout=600)

    def stop(self, mode: Literal["smart", "fast", "immediate"] = "fast") -> None:
        if self._postmaster:
            self._postmaster.send_signal(STOP_SIGNALS[mode])
            self._postmaster.wait()
            self._postmaster = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def crash(self) -> None:
        """Sends SIGKILL to all of the server's processes. `start` then runs recovery."""
        postmaster = psutil.Process(self.pid)
        postmaster.suspend()  # or it could fork a child that we miss
        wait_until(lambda: postmaster.status() == psutil.STATUS_STOPPED, "the server to pause")
        processes = [*postmaster.children(recursive=True), postmaster]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(map(has_ended, processes)), "the server's processes to end")
        self.stop()

    def remove(self) -> None:
        self.stop("immediate")
        self.close_connections()
        shutil.rmtree(self.directory, ignore_errors=True)

    # Replication

    def promote(self) -> None:
        self.run_as_server("pg_ctl", "promote", "--wait", "-D", self.data)

    def follow(self, primary: Cluster, *, rewind: bool = False) -> None:
        """Starts a former primary as a standby. One that was killed needs `rewind`."""
        if rewind:
            primary.database().execute("CHECKPOINT")  # which makes its new timeline known
            source = ["--source-server", primary.conninfo()]
            self.run_as_server("pg_rewind", "-D", self.data, "--no-sync", *source)
            self.configure(self._settings)  # the source's have replaced them
        (self.data / "postgresql.auto.conf").write_text("")
        self.configure({"primary_conninfo": primary.conninfo()})
        subprocess.run(["touch", self.data / "standby.signal"], check=True, **server_account())
        self.start()

    def catch_up_with(self, primary: Cluster) -> None:
        """Waits until this standby has replayed all that `primary` has flushed."""
        position = primary.database().value("SELECT pg_current_wal_flush_lsn()")
        query = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        with self.connect() as connection:
            wait_until(lambda: connection.value(query, [position]), "the standby to catch up")

    # Clients

    def conninfo(self, dbname: str = "postgres", **options: Any) -> str:
        defaults = {"host": self.host, "port": self.port, "user": SUPERUSER, "dbname": dbname}
        return make_conninfo("", **{**defaults, **options})

    def environment(self, dbname: str = "postgres") -> dict[str, str]:
        """For client programs. The caller's own PG* variables could lead to another server."""
        return {
            **{name: value for name, value in os.environ.items() if not re.match("PG[A-Z]", name)},
            "PATH": f"{self.installation.bindir}{os.pathsep}{os.environ['PATH']}",
            "PGHOST": self.host,
            "PGPORT": str(self.port),
            "PGUSER": SUPERUSER,
            "PGDATABASE": dbname,
        }

    def connect(
        self, dbname: str = "postgres", *, autocommit: bool = True, **options: Any
    ) -> Connection:
        """`options` are libpq's, such as `user`."""
        connection = Connection.connect(self.conninfo(dbname, **options), autocommit=autocommit)
        assert isinstance(connection, Connection)
        self._connections.add(connection)
        return connection

    def close_connections(self) -> None:
        for connection in list(self._connections):
            # A thread may still be reading the error that ended its query.
            with connection.lock:
                connection.close()

    def database(self, name: str = "postgres") -> Database:
        return Database(self, name)

    def create_database(self, name: str = "test", *, extension: bool = True) -> Database:
        self.database().execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        if extension:
            self.database(name).execute("CREATE EXTENSION advisory_ingest")
        return self.database(name)

    def program(self, name: str) -> Path:
        return self.installation.program(name)

    def run_as_server(self, program: str, *arguments: str | Path) -> str:
        """Runs a program that works on data directories, such as pg_upgrade or pg_rewind."""
        return self.database().run(program, *arguments, cwd=self.directory, **server_account())

    # The log

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def expect_fault(self, pattern: str) -> None:
        """Makes the next `new_faults` pass over the lines that match."""
        self._expected_faults.append(pattern)

    def new_faults(self) -> list[str]:
        """Crashes, failed assertions, internal errors and leaks logged since the last call."""
        log = self.log()
        lines = log[self._log_checked :].splitlines()
        expected, self._expected_faults = self._expected_faults, []
        self._log_checked = len(log)
        faults = filter(FAULT.search, lines)
        return [line for line in faults if not any(re.search(p, line) for p in expected)]


class Database:
    """`execute`, `rows` and `value` each use a new connection, so they outlive restarts."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster = cluster
        self.name = name

    def connect(self, *, autocommit: bool = True, **options: Any) -> Connection:
        return self.cluster.connect(self.name, autocommit=autocommit, **options)

    def conninfo(self, **options: Any) -> str:
        return self.cluster.conninfo(self.name, **options)

    def environment(self) -> dict[str, str]:
        return self.cluster.environment(self.name)

    def execute(self, query: psycopg.abc.Query, parameters: Parameters = None) -> None:
        with self.connect() as connection:
            connection.execute(query, parameters)

    def rows(
        self, query: psycopg.abc.Query, parameters: Parameters = None
    ) -> list[tuple[Any, ...]]:
        with self.connect() as connection:
            return connection.rows(query, parameters)

    def value(self, query: psycopg.abc.Query, parameters: Parameters = None) -> Any:
        with self.connect() as connection:
            return connection.value(query, parameters)

    def run(self, program: str, *arguments: str | Path, **options: Any) -> str:
        """Runs a client such as psql or pg_dump and returns its output. `options` are
        those of `subprocess.run`, such as `input`."""
        command = [self.cluster.program(program), *arguments]
        done = subprocess.run(
            command, env=self.environment(), capture_output=True, text=True, **options
        )
        if done.returncode != 0:
            raise RuntimeError(f"{program} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        return str(done.stdout)
