"""Results, and the JSON files in which they are kept by scenario."""

from __future__ import annotations

import json
import math
import os
import re
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from pgcluster import CHECKOUT, Build

from .model import ROWS_PER_SECOND, Figures, Scenario, Side, Target

LATEST = CHECKOUT / "build" / "bench.json"
PUBLISHED = CHECKOUT / "bench" / "results.json"


@dataclass(frozen=True)
class Result:
    machine: str
    size: float
    rounds: dict[str, list[Figures]]  # by the side's label

    def medians(self, side: Side) -> dict[str, float]:
        values: dict[str, list[float]] = {}
        for figures in self.rounds.get(side.label, []):
            for name, value in figures.items():
                if not isinstance(value, list):
                    values.setdefault(name, []).append(value)
        return {name: statistics.median(each) for name, each in values.items()}

    def median(self, side: Side | None, figure: str) -> float:
        return self.medians(side).get(figure, math.nan) if side else math.nan

    def ratio(self, ours: Side, other: Side | None, figure: str) -> float:
        return self.median(ours, figure) / (self.median(other, figure) or math.nan)

    def speedup(self, scenario: Scenario, other: Side | None) -> float:
        if scenario.is_paced or other is scenario.ours:
            return math.nan
        return self.ratio(scenario.ours, other, ROWS_PER_SECOND)

    def reached(self, scenario: Scenario, target: Target) -> float:
        if target.relative:
            return self.ratio(scenario.ours, scenario.peer, target.figure)
        return self.median(scenario.ours, target.figure)


Outcome = tuple[Scenario, Result]


def describe_machine(build: Build) -> str:
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = processors[0] if processors else os.uname().machine
    memory = psutil.virtual_memory().total / 2**30
    server = " ".join(build.version.split()[:2])
    return f"{server}, {os.cpu_count()} cores ({processor}), {memory:.0f} GB of memory"


def load(path: Path) -> dict[str, Result]:
    saved = json.loads(path.read_text()) if path.exists() else {}
    return {name: Result(**fields) for name, fields in saved.items()}


def save(path: Path, results: dict[str, Result]) -> None:
    """Writes a line a scenario, so that a partial run changes only its own lines."""
    lines = [f"{json.dumps(name)}: {json.dumps(asdict(results[name]))}" for name in sorted(results)]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    path.write_text(re.sub(r"(\.\d{4})\d+", r"\1", text))
