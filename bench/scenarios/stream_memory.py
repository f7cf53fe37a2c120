"""Streams: the memory of one connection."""

import functools
from collections.abc import Iterator

from pgcluster import Database

from ..inputs import TEXT
from ..model import Figures, Measurement, Scenario, Side, Size, at_most
from ..observers import private_megabytes, sampling
from ..streams import CLICK, ON_CONFLICT, create_events

BYTES_A_KEY = "B/key at 1M ÷ at 100,000"
GROWTH = "MB gained after the first 100,000"


def by_batch_size(statement: str, largest: int, db: Database) -> Figures:
    """The peak, which includes the two arrays."""
    peaks = []
    for batch in (largest // 10, largest):
        numbers = f"generate_series({batch}::bigint, {2 * batch - 1}) AS i"
        db.execute("DROP TABLE IF EXISTS input")
        db.execute(
            f"""CREATE TABLE input AS SELECT array_agg({TEXT.expression}) AS keys,
                array_agg({CLICK}) AS payloads FROM {numbers}"""
        )
        with db.connect() as connection:
            probe = functools.partial(private_megabytes, connection.pid)
            idle = probe()
            with sampling(probe, every=0.001) as samples:
                connection.execute(statement)
        peaks.append(max(megabytes for _, megabytes in samples) - idle)
    return {"MB at 100,000": peaks[0], "MB at 1M": peaks[1], BYTES_A_KEY: peaks[1] / peaks[0] / 10}


def in_one_transaction(statement: str, calls: int, db: Database) -> Figures:
    sizes = []
    with db.connect(autocommit=False) as connection:
        for tenth in range(10):
            first, last = tenth * calls // 10, (tenth + 1) * calls // 10 - 1
            connection.execute(
                f"DO $$ BEGIN FOR i IN {first}..{last} LOOP {statement}; END LOOP; END $$"
            )
            sizes.append(private_megabytes(connection.pid))
    return {"MB after 100,000": sizes[0], "MB after 1M": sizes[-1], GROWTH: sizes[-1] - sizes[0]}


def scenarios(size: Size) -> Iterator[Scenario]:
    million = size(1_000_000)
    counted = "SELECT count(*) = {} FROM {}".format
    rows = million + million // 10
    yield Measurement(
        name="stream/memory-batch",
        title="A connection's peak memory for one batch",
        ours=Side(
            "`ingest_batch`",
            functools.partial(
                by_batch_size, "SELECT ingest_batch(keys, payloads) FROM input", million
            ),
            check=counted(rows, "advisory_ingest.events"),
        ),
        peer=Side(
            ON_CONFLICT,
            functools.partial(
                by_batch_size,
                """INSERT INTO events (key, payload) SELECT unnest(keys), unnest(payloads)
                   FROM input ON CONFLICT DO NOTHING""",
                million,
            ),
            setup=create_events("events", "key text PRIMARY KEY"),
            check=counted(rows, "events"),
        ),
        targets=[at_most(BYTES_A_KEY, 1.2)],
        max_rounds=1,
    )
    yield Measurement(
        name="stream/memory-calls",
        title="A connection's memory over 1M single calls in one transaction",
        ours=Side(
            "`ingest_once`",
            functools.partial(in_one_transaction, f"PERFORM ingest_once(i, {CLICK})", million),
            check=counted(million, "advisory_ingest.events"),
        ),
        targets=[at_most(GROWTH, 1)],
        max_rounds=1,
    )
