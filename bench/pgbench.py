"""Runs one side of a Load."""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy

from pgcluster import Database

from . import model
from .model import Figures, Load, Side
from .observers import polling

NUMBERING = """
\\set n :first + :step * :clients + :client_id
\\set step :step + 1
"""

LOCK_WAITERS = """
    SELECT count(*), count(*) FILTER (WHERE wait_event = 'transactionid')
    FROM pg_stat_activity WHERE wait_event_type = 'Lock'
"""

TIMELINE_POINTS = 40


def arguments(load: Load, round_number: int) -> list[str]:
    share = max(1, load.transactions // load.clients)
    first = round_number * share * load.clients if load.keep else 0
    return [
        "--no-vacuum",
        "--protocol=prepared",
        f"--client={load.clients}",
        f"--jobs={min(load.clients, os.cpu_count() or 1)}",
        f"--time={load.seconds}" if load.seconds else f"--transactions={share}",
        f"--random-seed={round_number + 1}",
        f"--define=first={first}",
        f"--define=clients={load.clients}",
        "--define=step=0",
        *([f"--rate={load.rate}"] if load.rate else []),
        *load.pgbench_options,
    ]


def read_logs(directory: Path) -> tuple[list[float], list[float], int]:
    """When each transaction ended, its milliseconds, and the number that failed."""
    ends, latencies, failures = [], [], 0
    for log in directory.glob("log.*"):
        for line in log.read_text().splitlines():
            _, _, latency, _, second, microsecond, *_ = line.split()
            if latency.isdigit():
                ends.append(int(second) + int(microsecond) / 1e6)
                latencies.append(int(latency) / 1e3)
            else:
                failures += 1
    return ends, latencies, failures


def p99_timeline(ends: list[float], latencies: list[float]) -> list[tuple[float, float]]:
    start = min(ends)
    windows = numpy.array_split(numpy.array(sorted(zip(ends, latencies))), TIMELINE_POINTS)
    return [(w[-1, 0] - start, float(numpy.percentile(w[:, 1], 99))) for w in windows if len(w)]


def growth_of(timeline: list[tuple[float, float]]) -> float:
    fifths = numpy.array_split([value for _, value in timeline], 5)
    return float(numpy.median(fifths[4]) / numpy.median(fifths[2]))


def run_load(db: Database, load: Load, side: Side, round_number: int) -> tuple[Figures, int]:
    """Returns the figures and the number of transactions that committed."""
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "script.sql")
        script.write_text(f"{NUMBERING}{side.work}\n")
        files = [f"--file={script}", "--log", f"--log-prefix={directory}/log"]
        with ExitStack() as stack:
            waits = stack.enter_context(polling(db, LOCK_WAITERS, 0.1)) if load.sample_locks else []
            polled = {
                name: stack.enter_context(polling(db, query, 0.25))
                for name, query in side.timelines.items()
            }
            output = db.run("pgbench", *arguments(load, round_number), *files)
        ends, latencies, failures = read_logs(Path(directory))

    tps = float(re.findall(r"^tps = ([\d.]+)", output, re.MULTILINE)[0])
    figures: Figures = {model.ROWS_PER_SECOND: tps * load.rows_per_transaction}
    figures.update(
        zip([model.P50, model.P95, model.P99], numpy.percentile(latencies, [50, 95, 99]))
    )
    if any(target.figure == model.SLOWEST for target in load.targets):
        figures[model.SLOWEST] = max(latencies)
    figures[model.FAILURES] = failures
    if waits:
        means = numpy.mean([counts for _, counts in waits], axis=0)
        figures.update(zip([model.LOCK_WAITS, model.TRANSACTION_WAITS], means))

    timelines = {name: [(at, row[0]) for at, row in samples] for name, samples in polled.items()}
    if timelines:
        timelines[model.P99] = p99_timeline(ends, latencies)
    for name, timeline in timelines.items():
        figures[f"{name} over time"] = timeline
        figures[model.growth(name)] = growth_of(timeline)
    return figures, len(latencies)
