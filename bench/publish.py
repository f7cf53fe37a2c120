"""Writes results into the manual, between markers such as

    <!-- bench summary stream/new-* stream/replay-* -->
    <!-- /bench -->

The first word is `summary`, `details`, `machine`, `ratios:NAME` or `timelines:NAME`; the last two
draw docs/charts/NAME.png. The rest are patterns of scenario names.
"""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pgcluster import CHECKOUT

from . import charts, results, tables
from .model import Size
from .results import Outcome
from .scenarios import declared

PAGES = [CHECKOUT / "docs" / "performance.md", CHECKOUT / "README.md"]
BLOCK = re.compile(r"(<!-- bench (\S+) ([^>]*?) -->\n).*?(<!-- /bench -->)", re.DOTALL)
TEXTS = {"summary": tables.summary, "details": tables.details, "machine": tables.machines}
CHARTS = {"ratios": charts.ratios, "timelines": charts.timelines}


def render(page: Path, outcomes: Sequence[Outcome], block: re.Match[str]) -> str:
    opening, kind, patterns, closing = block.groups()
    kind, _, name = kind.partition(":")
    chosen = [outcome for outcome in outcomes if outcome[0].matches(patterns.split())]
    if not chosen:
        print(f"{page.name}: no results for {patterns}")
        return opening + closing
    if kind in TEXTS:
        return f"{opening}{TEXTS[kind](chosen)}\n{closing}"
    image = CHECKOUT / "docs" / "charts" / f"{name}.png"
    image.parent.mkdir(exist_ok=True)
    CHARTS[kind](chosen, image)
    return f"{opening}![Chart of {kind}: {name}]({os.path.relpath(image, page.parent)})\n{closing}"


def publish(patterns: Sequence[str]) -> None:
    """Adopts the latest full-size results that match, and rewrites every block."""
    published, latest = results.load(results.PUBLISHED), results.load(results.LATEST)
    outcomes = []
    for scenario in declared(Size()):
        result = latest.get(scenario.name)
        if not (result and result.size == 1 and scenario.matches(patterns)):
            result = published.get(scenario.name)
        if result:
            outcomes.append((scenario, result))
    results.save(results.PUBLISHED, {scenario.name: result for scenario, result in outcomes})
    for page in filter(Path.exists, PAGES):
        page.write_text(BLOCK.sub(functools.partial(render, page, outcomes), page.read_text()))
