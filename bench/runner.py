"""Runs scenarios: the sides in turn, round after round, each from the same start."""

from __future__ import annotations

import hashlib
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from pgcluster import Cluster, Database

from . import model
from .model import Figures, Load, Scenario, Side, Size, Timing
from .observers import private_megabytes, profiling, repeating, sampling
from .pgbench import run_load
from .tables import number

WARM_UP_WAL_MB = 480
READ_AT_START = ("max_worker_processes", "shared_buffers", "shared_preload_libraries")


def psql(db: Database, script: str, **variables: int) -> str:
    options = [f"--set={name}={value}" for name, value in {"ON_ERROR_STOP": 1, **variables}.items()]
    return db.run("psql", "--no-psqlrc", "-qAt", *options, input=script).strip()


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_timing(db: Database, timing: Timing, statement: str) -> Figures:
    with db.connect() as connection:
        pid = connection.pid
        idle = private_megabytes(pid)
        with sampling(lambda: private_megabytes(pid) - idle, every=0.02) as memory:
            start = time.perf_counter()
            connection.execute(statement)
            seconds = time.perf_counter() - start
    return {
        model.ROWS_PER_SECOND: timing.rows / seconds,
        model.SECONDS: seconds,
        model.PEAK_MEMORY: max((megabytes for _, megabytes in memory), default=0),
    }


class Runner:
    def __init__(self, cluster: Cluster, queue: Sequence[Scenario], profiled: str | None) -> None:
        self.cluster = cluster
        self.admin = cluster.database()
        self.db = cluster.database("bench")
        self.profiled = profiled
        self.remaining_uses = Counter(scenario.inputs for scenario in queue)
        self.templates: set[str] = set()
        self.settings_at_start: dict[str, str] = {}

    def warm_up(self, size: Size) -> None:
        """A server in use recycles its WAL files. On a new one, the first side would pay for
        creating them."""
        message = "pg_logical_emit_message(false, 'bench', repeat(' ', 1024 * 1024))"
        self.admin.execute(f"SELECT {message} FROM generate_series(1, {size(WARM_UP_WAL_MB)})")
        self.admin.execute("CHECKPOINT")

    def run(self, scenario: Scenario, rounds: int) -> dict[str, list[Figures]]:
        """Returns each side's figures, round by round."""
        rounds = min(rounds, scenario.max_rounds or rounds)
        self.configure(scenario.settings)
        self.remaining_uses[scenario.inputs] -= 1
        template = self.template_for(scenario.inputs)
        last_use = not self.remaining_uses[scenario.inputs]
        try:
            if scenario.keep:
                self.start_from(template, consume=last_use or scenario.in_place)
                psql(self.db, scenario.prepare)
            return self.take_turns(scenario, template, rounds)
        finally:
            if scenario.in_place:
                self.admin.execute(f"ALTER DATABASE bench RENAME TO {template}")
            else:
                self.admin.execute("DROP DATABASE IF EXISTS bench (FORCE)")
            if last_use:
                self.admin.execute(f"DROP DATABASE IF EXISTS {template}")

    def take_turns(
        self, scenario: Scenario, template: str, rounds: int
    ) -> dict[str, list[Figures]]:
        results: dict[str, list[Figures]] = {side.label: [] for side in scenario.sides}
        committed: Counter[str] = Counter()
        for round_number in range(rounds):
            # Reversing the order every round cancels a drift of the machine.
            for side in scenario.sides[:: -1 if round_number % 2 else 1]:
                if not scenario.keep:
                    self.start_from(template)
                    committed.clear()
                figures, transactions = self.measure(scenario, side, round_number)
                committed[side.label] += transactions
                if not scenario.keep or round_number == rounds - 1:
                    figures |= self.inspect(scenario, side, committed[side.label])
                results[side.label].append(figures)
                name, value = next(iter(figures.items()))
                headline = "" if isinstance(value, list) else f"{number(value)} {name}"
                progress(f"  round {round_number + 1}/{rounds}  {side.label}: {headline}")
        return results

    def configure(self, settings: Mapping[str, str]) -> None:
        changes = [f"ALTER SYSTEM SET {name} = '{value}'" for name, value in settings.items()]
        psql(self.admin, ";".join(["ALTER SYSTEM RESET ALL", *changes, "SELECT pg_reload_conf()"]))
        at_start = {name: settings[name] for name in READ_AT_START if name in settings}
        if at_start != self.settings_at_start:
            self.settings_at_start = at_start
            self.cluster.restart()

    def template_for(self, inputs: str) -> str:
        name = f"inputs_{hashlib.sha256(inputs.encode()).hexdigest()[:12]}"
        if name not in self.templates:
            start = time.monotonic()
            template = self.cluster.create_database(name)
            psql(template, f"SET maintenance_work_mem = '1GB';\n{inputs};\nVACUUM ANALYZE;")
            self.templates.add(name)
            progress(f"  inputs made in {time.monotonic() - start:.1f} s")
        return name

    def start_from(self, template: str, consume: bool = False) -> None:
        self.admin.execute("DROP DATABASE IF EXISTS bench (FORCE)")
        if consume:
            self.admin.execute(f"ALTER DATABASE {template} RENAME TO bench")
        else:
            self.admin.execute(f"CREATE DATABASE bench TEMPLATE {template} STRATEGY file_copy")

    def recover(self, promote: bool) -> None:
        self.cluster.crash()
        if promote:
            (self.cluster.data / "standby.signal").touch()
        self.cluster.start()
        if promote:
            self.cluster.promote()

    def measure(self, scenario: Scenario, side: Side, round_number: int) -> tuple[Figures, int]:
        psql(self.db, f"{side.setup};\nCHECKPOINT;")
        if isinstance(scenario, Load) and scenario.after:
            self.recover(promote=scenario.after == "promotion")
        wal_position = "SELECT pg_current_wal_insert_lsn() - '0/0'"
        with ExitStack() as stack:
            if self.profiled and side is getattr(scenario, self.profiled):
                stack.enter_context(profiling(self.cluster, f"{scenario.name}-{self.profiled}"))
            if side.beside:
                stack.enter_context(repeating(self.db, side.beside))
            wal_before = self.admin.value(wal_position)
            if callable(side.work):
                return side.work(self.db), 0
            if isinstance(scenario, Load):
                figures, transactions = run_load(self.db, scenario, side, round_number)
            else:
                assert isinstance(scenario, Timing)
                figures, transactions = run_timing(self.db, scenario, side.work), 1
            wal = self.admin.value(wal_position) - wal_before
        figures[model.WAL] = float(wal) / rows_in(scenario, transactions)
        return figures, transactions

    def inspect(self, scenario: Scenario, side: Side, transactions: int) -> Figures:
        done = {"transactions": transactions, "rows": rows_in(scenario, transactions)}
        if side.check and psql(self.db, side.check, **done) != "t":
            raise RuntimeError(f"{side.label} left a wrong result after {done}: {side.check}")
        if faults := self.cluster.new_faults():
            raise RuntimeError("faults in the server's log:\n" + "\n".join(faults))
        return {name: float(psql(self.db, query, **done)) for name, query in side.figures.items()}


def rows_in(scenario: Scenario, transactions: int) -> int:
    if isinstance(scenario, Load):
        return transactions * scenario.rows_per_transaction
    return transactions * scenario.rows if isinstance(scenario, Timing) else 0
