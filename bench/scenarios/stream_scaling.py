"""Streams: how far the bucket locks would let writers scale, derived from one writer."""

import functools
import statistics
import time
from collections.abc import Iterator

from pgcluster import Database

from ..inputs import UUID, batches
from ..model import Figures, Measurement, Scenario, Side, Size, at_least
from ..observers import polling
from ..streams import CLICK, create_events, create_stream, sample

BUCKETS = 16
LOCK_CEILING = "derived: keys/s that the locks admit"
HELD_BUCKETS = """SELECT count(*) FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid)
                  WHERE locktype = 'advisory' AND kind = 'ledger_bucket'"""


def derive(count: int, batch: int, db: Database) -> Figures:
    """A bucket can be held all the time at most, so its use by one writer bounds all writers."""
    with db.connect() as writer, polling(db, HELD_BUCKETS, every=0.0003) as samples:
        start = time.perf_counter()
        writer.execute(
            f"""DO $$ BEGIN FOR number IN 0..{count - 1} LOOP
                    PERFORM ingest_batch(keys, payloads, 'bench')
                    FROM batches, sample WHERE n = number;
                    COMMIT;
                END LOOP; END $$"""
        )
        rate = count * batch / (time.perf_counter() - start)
    held = [values[0] for _, values in samples]
    admitted = rate * BUCKETS / statistics.mean(held)
    return {
        "keys/s, one writer": rate,
        "% of time under bucket locks": 100 * statistics.mean(buckets > 0 for buckets in held),
        LOCK_CEILING: admitted,
        **{f"derived: keys/s, {cores} cores": min(cores * rate, admitted) for cores in (16, 64)},
    }


def scenarios(size: Size) -> Iterator[Scenario]:
    known = size(5_000_000)
    for batch, count in ((1000, size(2000)), (100, size(10_000))):
        numbers = f"(SELECT generate_series(0::bigint, {known - 1}) AS i) AS numbers"
        yield Measurement(
            name=f"scale/ceiling-{batch}",
            title=f"New keys on top of 5M, batches of {batch:,}",
            suite="scale",
            inputs=f"""{create_events("events", "key uuid")}
                INSERT INTO events (key) SELECT {UUID.expression} FROM {numbers};
                {create_stream()}
                TRUNCATE events;
                {batches(count, batch, first=known, keys=UUID.expression)}
                {sample(batch, payloads=CLICK)}""",
            ours=Side(
                "`ingest_batch`",
                functools.partial(derive, count, batch),
                check=f"SELECT count(*) = {count * batch} FROM events",
            ),
            targets=[at_least(LOCK_CEILING, 10_000_000)],
        )
