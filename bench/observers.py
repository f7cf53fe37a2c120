"""What watches the server while a side works."""

from __future__ import annotations

import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import psutil

from pgcluster import CHECKOUT, Cluster, Database, in_thread

T = TypeVar("T")


@contextmanager
def sampling(probe: Callable[[], T], every: float) -> Iterator[list[tuple[float, T]]]:
    """Collects (second, value) until the block ends."""
    samples: list[tuple[float, T]] = []
    finished = threading.Event()
    start = time.monotonic()

    def sample() -> None:
        while not finished.wait(every):
            samples.append((round(time.monotonic() - start, 2), probe()))

    sampler = in_thread(sample)
    try:
        yield samples
    finally:
        finished.set()
    sampler.result()


@contextmanager
def polling(db: Database, query: str, every: float) -> Iterator[list[tuple[float, list[float]]]]:
    """Samples a query that returns one row of numbers."""
    with db.connect() as connection:
        with sampling(lambda: [float(v) for v in connection.rows(query)[0]], every) as samples:
            yield samples


@contextmanager
def repeating(db: Database, statement: str) -> Iterator[None]:
    with db.connect() as connection, sampling(lambda: connection.execute(statement), every=0):
        yield


def private_megabytes(pid: int) -> float:
    """A backend's own resident memory, without the shared buffers that it has touched."""
    memory = psutil.Process(pid).memory_info()
    return float(memory.rss - memory.shared) / 2**20


@contextmanager
def profiling(cluster: Cluster, name: str) -> Iterator[None]:
    """Records the backends that start within the block, and prints where they spent their time."""
    output = Path(CHECKOUT, "build", f"{name.replace('/', '-')}.perf")
    command = ["perf", "record", "--quiet", "-g", f"--pid={cluster.pid}", f"--output={output}"]
    with subprocess.Popen(command) as recorder:
        time.sleep(0.5)  # perf gives no sign of having attached
        try:
            yield
        finally:
            recorder.send_signal(signal.SIGINT)
    options = ["--stdio", "--quiet", "--no-children", "--call-graph=none", "--percent-limit=0.5"]
    subprocess.run(["perf", "report", f"--input={output}", "--sort=dso,sym", *options], check=True)
    print(f"The profile is in {output}", flush=True)
