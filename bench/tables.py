"""Results as Markdown tables, which also read well on a terminal."""

import math
from collections.abc import Sequence

from tabulate import tabulate

from .model import Scenario, Target
from .results import Outcome, Result


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if math.isnan(value):
        return ""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{round(rounded, 3):g}"


def times(ratio: float) -> str:
    return "" if math.isnan(ratio) else f"{ratio:.2f}x"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    alignment = ["left"] * text_columns + ["right"] * (len(header) - text_columns)
    return tabulate(rows, header, "pipe", colalign=alignment, disable_numparse=True)


def verdict(scenario: Scenario, result: Result, target: Target) -> str:
    bound = f"{target.comparison} {number(target.bound)}{'x' if target.relative else ''}"
    met = target.is_met_by(result.reached(scenario, target))
    return f"{bound}, {'met' if met else '**missed**'}"


def figures_of(scenario: Scenario, result: Result) -> list[str]:
    """Those that have a target, or else the first."""
    judged = list(dict.fromkeys(target.figure for target in scenario.targets))
    return judged or [next(iter(result.medians(scenario.ours)))]


def summary(outcomes: Sequence[Outcome]) -> str:
    """A row a scenario: its first figure on both sides, and any others in which they differ."""
    rows = []
    for scenario, result in outcomes:
        (first, *compared), *others = (
            (
                figure,
                number(result.median(scenario.ours, figure)),
                number(result.median(scenario.peer, figure)),
                times(result.ratio(scenario.ours, scenario.peer, figure)),
            )
            for figure in figures_of(scenario, result)
        )
        remarks = [
            f"{figure}: {ours}" + (f" against {peer}" if peer else "")
            for figure, ours, peer, _ in others
            if ours != peer
        ]
        rows.append([scenario.title, first, *compared, "; ".join(remarks)])
    lines = [["Work", "Figure", "Ours", "Peer", "Ratio", "Also"]]
    lines += [["---", "---", "--:", "--:", "--:", "---"], *rows]
    filled = [column for column in zip(*lines) if any(column[2:])]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*filled))


def verdicts(outcomes: Sequence[Outcome]) -> str:
    """A row a target: our median, the peer's, their ratio and the verdict."""
    rows = []
    for scenario, result in outcomes:
        judged = [(each.figure, verdict(scenario, result, each)) for each in scenario.targets]
        title = scenario.title
        for figure, judgement in judged or [(figures_of(scenario, result)[0], "")]:
            ours, peer = (result.median(side, figure) for side in (scenario.ours, scenario.peer))
            ratio = result.ratio(scenario.ours, scenario.peer, figure)
            rows.append([title, figure, number(ours), number(peer), times(ratio), judgement])
            title = ""
    return table(["Work", "Figure", "Ours", "Peer", "Ratio", "Target"], rows, text_columns=2)


def details(outcomes: Sequence[Outcome]) -> str:
    """A row a side, with the median of every figure."""
    medians = [result.medians(side) for scenario, result in outcomes for side in scenario.sides]
    figures = list(dict.fromkeys(name for each in medians for name in each))
    rows = []
    for scenario, result in outcomes:
        for side in scenario.sides:
            title = scenario.title if side is scenario.ours else ""
            values = [number(result.median(side, figure)) for figure in figures]
            rows.append([title, side.label, *values, times(result.speedup(scenario, side))])
    return table(["Work", "Way", *figures, "Our speed"], rows, text_columns=2)


def machines(outcomes: Sequence[Outcome]) -> str:
    return "; ".join(dict.fromkeys(result.machine for _, result in outcomes)) + "."
