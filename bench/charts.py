"""Results as pictures."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .results import Outcome
from .tables import times

OURS, SLOWER, PEER = "#2a6f97", "#c8553d", "#8d99ae"


def ratios(outcomes: Sequence[Outcome], path: Path) -> None:
    """A bar a scenario: our speed as a multiple of the peer's."""
    bars = [(s.title, result.speedup(s, s.peer)) for s, result in outcomes]
    bars = [(textwrap.fill(title, 56), ratio) for title, ratio in bars if not math.isnan(ratio)]
    figure = Figure(figsize=(9, 0.8 + 0.38 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        range(len(bars)),
        [ratio for _, ratio in bars],
        color=[OURS if ratio >= 1 else SLOWER for _, ratio in bars],
        tick_label=[title.replace("`", "") for title, _ in bars],
        height=0.65,
    )
    axes.bar_label(drawn, [times(ratio) for _, ratio in bars], padding=3)
    axes.axvline(1, color=PEER, linestyle="--", linewidth=1, zorder=0)
    axes.set_xlabel("rows a second, as a multiple of the peer's (dashed)")
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.margins(x=0.1)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def timelines(outcomes: Sequence[Outcome], path: Path) -> None:
    """A panel a timeline and a line a side, from the last round."""
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for scenario, result in outcomes:
        for side in scenario.sides:
            for name, points in result.rounds[side.label][-1].items():
                if isinstance(points, list):
                    panels.setdefault(name, {})[side.label.replace("`", "")] = points
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels):
        axes.set_prop_cycle(color=[OURS, PEER, SLOWER])
        for label, points in panels[name].items():
            axes.plot(*zip(*points), label=label)
        axes.set(title=name, xlabel="seconds", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="upper left", bbox_to_anchor=(0, -0.2))
    figure.savefig(path, dpi=110)
