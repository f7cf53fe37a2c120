"""The soak. By default it meets each kind of fault once; `make soak` runs it for long."""

import os

import pytest

from requirements import skip_unless
from soak.breakpoint import can_trace
from soak.disk import can_make_disks
from soak.rounds import Soak

KILLS = int(os.environ.get("SOAK_KILLS", 1))
SEED = int(os.environ.get("SOAK_SEED", 1))


@pytest.mark.timeout(240 + 30 * KILLS)
def test_nothing_is_lost_or_doubled(new_cluster):
    skip_unless(can_make_disks(), "user namespaces, for a file system to fill")
    skip_unless(can_trace(), "the right to attach gdb to a backend")
    with Soak(new_cluster, SEED) as soak:
        while soak.figures["kills"] < KILLS:
            for fault in soak.faults():
                soak.run_round(fault)
        soak.finish()

    print(
        f"\nSeed {SEED}:",
        *(f"{n:>12,} {name}" for name, n in sorted(soak.figures.items())),
        sep="\n",
    )
    for figure in ("transactions acknowledged", "kills inside a split", "kills inside a rebuild"):
        assert soak.figures[figure] > 0
