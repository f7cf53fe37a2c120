"""Streams: ledgers of hundreds of millions of keys, and their recovery.

Each ledger has grown through calls, so its runs are those of a stream in use. Its target starts
empty: a table with no index takes rows at the same speed whatever its size.
"""

import functools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pgcluster import Cluster, Database

from ..inputs import ORDERED_UUID, UUID, Keys, batches, whole_rounds
from ..model import (
    P99,
    PEAK_MEMORY,
    SECONDS,
    SLOWEST,
    WAL,
    Figures,
    Load,
    Measurement,
    Scenario,
    Side,
    Size,
    Timing,
    at_most,
    faster,
    growth,
    ratio_at_most,
)
from ..streams import CLICK, Work, create_events, create_stream, sample
from .stream_scale import INDEX_BYTES, LOG, MAINTENANCE_WORK_MEM_MB, PAGES, STORED, index_size

BIG_BUFFERS = {"shared_buffers": "4GB"}


def numbered(keys: Keys, first: str, count: int) -> str:
    return f"ARRAY(SELECT {keys.expression} FROM generate_series({first}, {first} + {count - 1}) i)"


def grown_ledger(count: int, keys: Keys = UUID, batch: int = 1000) -> str:
    """The sequence `unused` hands out ranges of key numbers that lie above all earlier ones."""
    return f"""{create_events("events", "key uuid")} {create_stream()}
        CREATE SEQUENCE unused START {count} INCREMENT 100000000;
        DO $$ BEGIN FOR n IN 0 .. {count // batch - 1} LOOP
            PERFORM claim_batch({numbered(keys, f"n * {batch}::bigint", batch)}, 'bench');
            IF n % {max(1, 100_000 // batch)} = 0 THEN COMMIT; END IF;
        END LOOP; END $$;
    """


def grown_with_peer(count: int, keys: Keys = UUID) -> str:
    # A B-tree that grew by random inserts is about 70% full, not the 90% of a fresh build.
    return f"""{grown_ledger(count, keys)} {create_events("keyed_events", "key uuid")}
        INSERT INTO keyed_events (key, ingested_at)
        SELECT {keys.expression}, NULL FROM (SELECT generate_series(0::bigint, {count - 1}) AS i) n;
        ALTER TABLE keyed_events ADD PRIMARY KEY (key) WITH (fillfactor = {70 if keys is UUID else 90});
        ALTER INDEX keyed_events_pkey RESET (fillfactor);
    """


def new_batches(work: Work, rounds: int, first: str = "nextval('unused')") -> str:
    return f"""DROP TABLE IF EXISTS batches, sample, start;
        CREATE TABLE start AS SELECT now() AS at;
        SELECT {first} AS first \\gset
        {batches(work.transactions * rounds, work.batch, ":first", keys=work.keys.expression)}
        {sample(work.batch, payloads=CLICK)}
        VACUUM ANALYZE batches, sample;
    """


def added_rows(table: str, expected: str = ":rows") -> str:
    """Reads the whole table, because after a vacuum new rows also fill gaps far from its end."""
    return f"SELECT count(*) = {expected} FROM {table} WHERE ingested_at > (TABLE start)"


def on_top(count: int, work: Work, rounds: int, old: bool = False, **fields: Any) -> Load:
    """Each round sends other keys: new ones, or old ones from the middle of the history."""
    load = (work.ingest_once if work.batch == 1 else work.ingest_batch)(suite="scale", **fields)
    assert load.peer
    expected = "0" if old else ":rows"
    ours_size = f"SELECT {index_size()}::float / sum(cardinality(key_1)) FROM {LOG}"
    peer_size = "SELECT pg_relation_size('keyed_events_pkey')::float / count(*) FROM keyed_events"

    def in_place(side: Side, table: str, size: str, *indexes: str) -> Side:
        wants_size = any(target.figure == INDEX_BYTES for target in load.targets)
        figures = {INDEX_BYTES: size} if wants_size else {}
        # Into the kernel's cache, which the other side's round may have emptied.
        setup = "".join(f"SELECT pg_prewarm('{index}', 'read');" for index in indexes)
        return Side(side.label, side.work, setup, added_rows(table, expected), figures)

    first = f"{count // 2}::bigint" if old else "nextval('unused')"
    return replace(
        load,
        inputs=grown_with_peer(count, work.keys),
        keep=True,
        in_place=True,
        prepare=f"""CREATE EXTENSION IF NOT EXISTS pg_prewarm; {load.prepare};
            {new_batches(work, rounds, first)}""",
        ours=in_place(load.ours, "events", ours_size, f"{LOG}_idx", f"{PAGES}_idx"),
        peer=in_place(load.peer, "keyed_events", peer_size, "keyed_events_pkey"),
    )


def loads(size: Size, suffix: str, note: str, settings: dict[str, str]) -> Iterator[Load]:
    count = size(100_000_000)
    load = functools.partial(on_top, count, rounds=size.rounds, settings=settings)
    # More than one seal's worth, so that every round pays for its share of the upkeep.
    many = size(1_500_000)
    yield load(
        Work(many),
        name=f"large/new{suffix}",
        title=f"1.5M new random keys on top of 100M, batches of 1,000{note}",
        targets=[faster(10), ratio_at_most(WAL, 0.1), at_most(INDEX_BYTES, 20)],
    )
    yield load(
        Work(size(1_000_000)),
        old=True,
        name=f"large/replay{suffix}",
        title=f"1M old keys of 100M, batches of 1,000{note}",
        targets=[faster(2)],
    )
    yield load(
        Work(size(80_000), batch=1, clients=16),
        prepare=f"VACUUM {LOG}",
        name=f"large/single{suffix}",
        title=f"Single calls from 16 clients on top of 100M, after a vacuum{note}",
        targets=[faster(1.2), at_most(WAL, 400)],
    )
    for event in ["crash"] if settings else ["crash", "promotion"]:
        yield load(
            Work(size(1_000_000)),
            after=event,
            max_rounds=1,
            name=f"large/after-{event}{suffix}",
            title=f"The first 1M new keys after a {event}, on top of 100M{note}",
            targets=[faster(1), at_most(SLOWEST, 1000)],
        )
    yield load(
        Work(many, keys=ORDERED_UUID),
        name=f"large/ordered{suffix}",
        title=f"1.5M new time-ordered keys on top of 100M, batches of 1,000{note}",
        targets=[faster(1.5), ratio_at_most(WAL, 0.6)],
    )


def fill_the_tail(db: Database) -> None:
    """Stops when a seal is about to publish its run, which leaves the most to read again."""
    phase = f"SELECT seal_phase FROM advisory_ingest.ledger_layout('{LOG}')"
    blocks = f"SELECT unsealed_blocks FROM advisory_ingest.ledger_layout('{LOG}')"
    with db.connect() as connection:
        first = connection.value("SELECT nextval('unused')")
        while connection.value(phase) != "copy" or connection.value(blocks) < 3072 * 1.08:
            connection.execute(f"SELECT claim_batch({numbered(UUID, str(first), 1000)}, 'bench')")
            first += 1000


def first_write(db: Database) -> Figures:
    with db.connect() as connection:
        start = time.perf_counter()
        is_new = connection.value("SELECT ingest_once(gen_random_uuid(), NULL, 'bench')")
        seconds = time.perf_counter() - start
        old_keys = numbered(UUID, "0::bigint", 1000)
        if not is_new or any(connection.value(f"SELECT claim_batch({old_keys}, 'bench')")):
            raise RuntimeError("wrong answers after the recovery")
    return {SECONDS: seconds}


def after_crash(db: Database) -> Figures:
    fill_the_tail(db)
    db.cluster.crash()
    db.cluster.start()
    return first_write(db)


def after_promotion(db: Database) -> Figures:
    with Cluster(standby_of=db.cluster) as standby:
        fill_the_tail(db)
        standby.catch_up_with(db.cluster)
        standby.promote()
        return first_write(standby.database(db.name))


def recoveries(inputs: str, label: str) -> Iterator[Scenario]:
    for event, work, rounds in [("crash", after_crash, 3), ("promotion", after_promotion, 1)]:
        yield Measurement(
            name=f"large/{event}-{label}",
            title=f"The first write after a {event}, {label} keys",
            suite="scale",
            inputs=inputs,
            keep=True,
            in_place=True,
            max_rounds=rounds,
            ours=Side("`ingest_once`", work),
            targets=[at_most(SECONDS, 1)],
        )


def rebuild(count: int) -> Timing:
    return Timing(
        name="large/rebuild",
        title="Rebuild after `REINDEX` or a restore, 100M keys",
        suite="scale",
        inputs=grown_with_peer(count),
        keep=True,
        in_place=True,
        max_rounds=1,
        rows=count,
        ours=Side(
            "the first claim",
            "SELECT claim_once(gen_random_uuid(), 'bench')",
            setup=f"REINDEX TABLE {LOG}",
            check=f"SELECT true <> ALL (claim_batch({numbered(UUID, '0::bigint', 1000)}, 'bench'))",
        ),
        peer=Side(
            "`CREATE UNIQUE INDEX`",
            "CREATE UNIQUE INDEX btree ON keyed_events (key)",
            setup="DROP INDEX IF EXISTS btree",
        ),
        targets=[faster(2), at_most(PEAK_MEMORY, MAINTENANCE_WORK_MEM_MB)],
    )


def steady(size: Size) -> Load:
    """The history is written with the times and the rows that this load would have given it, and
    starts to expire when the clock starts. A replay first fills the filter, as that load would
    have; the loads after a crash and a promotion show what an empty one costs."""
    count, rate, batch, keys_per_row = size(100_000_000), 80_000, 100, 14
    work = Work(whole_rounds(size(600) * rate // batch, 4) * batch, batch=batch)
    age = f"({count} - n * {keys_per_row}) * interval '1 s' / {rate}"
    oldest = f"SELECT claimed_at FROM {LOG} LIMIT 1"
    stored = f"SELECT (pg_total_relation_size('{LOG}') + pg_total_relation_size('{PAGES}')) / 2^20"
    return Load(
        name="large/steady",
        title="80,000 events a second for 10 minutes, with `remember` holding 100M keys",
        suite="scale",
        inputs=f"""{create_events("events", "key uuid")} {create_stream()}
            INSERT INTO {LOG}
            SELECT now() - {age}, false, NULL, {numbered(UUID, f"n * {keys_per_row}", keys_per_row)}
            FROM (SELECT generate_series(0::bigint, {count // keys_per_row - 1}) AS n) numbers;
            {new_batches(work, 1, f"{count}::bigint")}""",
        keep=True,
        max_rounds=1,
        transactions=work.transactions,
        rows_per_transaction=batch,
        rate=rate // batch,
        ours=Side(
            "`ingest_batch`",
            work.ingest_batch(name="", title="").ours.work,
            setup=f"""SELECT claim_batch({numbered(UUID, str(count // 2), count // 500)}, 'bench');
                      SELECT advisory_ingest.alter_stream('bench', remember =>
                          extract(epoch FROM now() - ({oldest})) * interval '1 s')""",
            check=added_rows("events"),
            timelines={STORED: stored},
        ),
        targets=[at_most(P99, 10), at_most(SLOWEST, 1000), at_most(growth(STORED), 1.05)],
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    count = size(100_000_000)
    yield from loads(size, "", "", {})
    yield from loads(size, "-4GB", ", `shared_buffers` of 4GB", BIG_BUFFERS)
    yield from recoveries(grown_with_peer(count), "100M")
    yield rebuild(count)
    yield steady(size)
    yield from recoveries(grown_ledger(5 * count, batch=count // 100), "500M")
