"""Times the extension beside what a user would write instead, on a throwaway server with stock
settings. Figures are medians over the rounds."""

import argparse
import sys
import time
from collections.abc import Sequence

from pgcluster import Build, Cluster
from pgcluster.installation import clean_up_when_terminated

from . import results, tables
from .model import Scenario, Size
from .runner import Runner, progress
from .scenarios import declared


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="such as stream or 'stream/new-*'")
    add(
        "--suite",
        choices=["default", "sweep", "scale", "all"],
        help="without it: all suites if a pattern is given, else the default one",
    )
    add("--rounds", type=int, default=Size().rounds, help="runs of each side (%(default)s)")
    add("--size", type=float, default=1, help="factor on the work, such as 0.1 for a trial")
    add("--perf", choices=["ours", "peer"], help="profile that side with perf, in one round")
    add("--list", action="store_true", help="only list the scenarios")
    add("--publish", action="store_true", help="only write the latest results into the manual")
    return parser.parse_args()


def can_run(scenario: Scenario) -> bool:
    needed = scenario.settings.get("shared_preload_libraries")
    if needed and not Build().has_extension(needed):
        progress(f"{scenario.name} is left out: the server has no {needed}")
        return False
    return True


def run(queue: Sequence[Scenario], size: Size, profiled: str | None) -> bool:
    """Returns whether every scenario ran and left the right rows."""
    clean_up_when_terminated()
    queue = [scenario for scenario in queue if can_run(scenario)]
    outcomes = []
    with Cluster() as cluster:
        machine = results.describe_machine(cluster.installation.build)
        runner = Runner(cluster, queue, profiled)
        runner.warm_up(size)
        for position, scenario in enumerate(queue, 1):
            progress(f"[{position}/{len(queue)}] {scenario.name}: {scenario.title}")
            start = time.monotonic()
            try:
                result = results.Result(machine, size.factor, runner.run(scenario, size.rounds))
            except RuntimeError as error:
                progress(f"  FAILED: {error}")
                continue
            progress(f"  took {time.monotonic() - start:.0f} s")
            outcomes.append((scenario, result))
            print(tables.details(outcomes[-1:]), end="\n\n", flush=True)
            if not profiled:
                results.save(results.LATEST, results.load(results.LATEST) | {scenario.name: result})
    if outcomes:
        print(tables.machines(outcomes), tables.verdicts(outcomes), sep="\n\n")
    return len(outcomes) == len(queue)


def main() -> str | None:
    options = parse_arguments()
    patterns = options.patterns or ["*"]
    if options.publish:
        from .publish import publish  # only this needs matplotlib, which is slow to load

        publish(patterns)
        return None

    size = Size(options.size, 1 if options.perf else options.rounds)
    suite = options.suite or ("all" if options.patterns else "default")
    queue = [s for s in declared(size) if s.matches(patterns) and suite in ("all", s.suite)]
    if not queue:
        return "no scenario matches; --list --suite=all shows them"
    if options.list:
        print(
            tables.table(["Name", "Suite", "Work"], [(s.name, s.suite, s.title) for s in queue], 3)
        )
        return None
    return None if run(queue, size, options.perf) else "some scenarios failed"


sys.exit(main())
