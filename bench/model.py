"""What a scenario is made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Literal

from pgcluster import Database

# What one run of one side yields, by name. A list is a timeline of (second, value).
Figures = dict[str, float | list[tuple[float, float]]]

ROWS_PER_SECOND = "rows/s"
SECONDS = "seconds"
P50, P95, P99 = "p50 ms", "p95 ms", "p99 ms"
SLOWEST = "slowest ms"
FAILURES = "failures"
WAL = "WAL B/row"
PEAK_MEMORY = "peak MB"
LOCK_WAITS = "lock waiters"
TRANSACTION_WAITS = "transactionid waiters"


def growth(timeline: str) -> str:
    """The name of the figure that divides a timeline's last fifth by its middle fifth."""
    return f"{timeline} growth"


@dataclass(frozen=True)
class Size:
    """`size(1_000_000)` is that many at full size, and fewer in a trial."""

    factor: float = 1
    rounds: int = 3

    def __call__(self, amount: int) -> int:
        return max(1, round(amount * self.factor))


@dataclass(frozen=True)
class Target:
    """A bound on our median: on its ratio to the peer's, or on the figure itself."""

    figure: str
    comparison: Literal["≥", "≤"]
    bound: float
    relative: bool

    def is_met_by(self, value: float) -> bool:
        return value >= self.bound if self.comparison == "≥" else value <= self.bound


def faster(ratio: float) -> Target:
    return Target(ROWS_PER_SECOND, "≥", ratio, relative=True)


def ratio_at_most(figure: str, ratio: float) -> Target:
    return Target(figure, "≤", ratio, relative=True)


def at_most(figure: str, value: float) -> Target:
    return Target(figure, "≤", value, relative=False)


def at_least(figure: str, value: float) -> Target:
    return Target(figure, "≥", value, relative=False)


@dataclass(frozen=True)
class Side:
    """One way to do a scenario's work."""

    label: str
    # A pgbench script in a Load, SQL in a Timing, and a function in a Measurement.
    work: str | Callable[[Database], Figures]
    # A psql script, run before the clock starts in every round.
    setup: str = ""
    # A query that must answer true afterwards. :rows and :transactions are the work done so far.
    check: str = ""
    # Queries for further figures, run afterwards, by name. They have the same variables.
    figures: Mapping[str, str] = field(default_factory=dict)
    # Queries that are sampled all through a Load, by name. They also turn on the p99's timeline.
    timelines: Mapping[str, str] = field(default_factory=dict)
    # SQL that another connection runs over and over during the work.
    beside: str = ""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    title: str
    ours: Side
    peer: Side | None = None
    others: Sequence[Side] = ()
    # A psql script that fills a template database. Every run starts from a fresh copy of it,
    # and scenarios with the same script share the template.
    inputs: str = ""
    # All rounds and sides work in one copy, for state that is dear to copy. The sides then need
    # tables of their own, and checks and further figures are taken after the last round only.
    keep: bool = False
    # With `keep`: scenarios with the same inputs work in the template itself, one after another,
    # for state that is too large to copy. Each must leave it fit for the others.
    in_place: bool = False
    # A psql script, run once before the first round.
    prepare: str = ""
    targets: Sequence[Target] = ()
    suite: Literal["default", "sweep", "scale"] = "default"
    # A limit on the rounds, for what is long or does not vary.
    max_rounds: int | None = None
    # Departures from the stock settings, for all sides alike. The title must state them.
    settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def sides(self) -> list[Side]:
        return [self.ours, *filter(None, [self.peer]), *self.others]

    @property
    def is_paced(self) -> bool:
        """Whether all sides are held to one speed, so that only their latencies tell."""
        return isinstance(self, Load) and self.rate is not None

    def matches(self, patterns: Sequence[str]) -> bool:
        """A pattern is a name with wildcards, or the part of a name before a slash."""
        return any(fnmatch(self.name, p) or fnmatch(self.name, f"{p}/*") for p in patterns)


@dataclass(frozen=True, kw_only=True)
class Load(Scenario):
    """pgbench runs each side's script, `transactions` times in all or for `seconds`.

    The variable :n numbers the transactions from 0, each client walking its own share. With
    `keep`, it goes on from round to round. `random()` has the same seed on all sides.
    """

    clients: int = 4
    transactions: int = 0
    seconds: int = 0
    rows_per_transaction: int = 1
    # Transactions a second. Latency then counts from the moment at which one was due.
    rate: int | None = None
    # Reports the mean number of backends that wait for a lock.
    sample_locks: bool = False
    # The server is killed before each side's run, and started again: as it was, or as a standby
    # that is then promoted.
    after: Literal["crash", "promotion"] | None = None
    pgbench_options: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Timing(Scenario):
    """Each side's SQL runs once a round, on a new connection, and handles `rows` rows."""

    rows: int = 1


@dataclass(frozen=True, kw_only=True)
class Measurement(Scenario):
    """Each side is a function that returns its own figures."""
