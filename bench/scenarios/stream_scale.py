"""Streams: ledgers that outgrow the shared buffers, and loads that go on."""

from collections.abc import Iterator
from dataclasses import replace

from ..inputs import UUID, batches, whole_rounds
from ..model import (
    P99,
    PEAK_MEMORY,
    WAL,
    Load,
    Scenario,
    Side,
    Size,
    Timing,
    at_most,
    faster,
    growth,
    ratio_at_most,
)
from ..streams import (
    CLICK,
    ON_CONFLICT,
    Work,
    create_events,
    create_inbox_stream,
    create_stream,
    sample,
)

INDEX_BYTES = "index B/key"
STORED = "stored MB"
MAINTENANCE_WORK_MEM_MB = 64
LOG = "advisory_ingest.stream_bench_log"
PAGES = "advisory_ingest.stream_bench_pages"


def index_size() -> str:
    return f"(pg_indexes_size('{LOG}') + pg_indexes_size('{PAGES}'))"


def history(keys: int) -> str:
    """A table of old events. Their payloads would only slow the set-up."""
    numbers = f"(SELECT generate_series(0::bigint, {keys - 1}) AS i) AS numbers"
    return f"""{create_events("events", "key uuid")}
        INSERT INTO events (key, ingested_at) SELECT {UUID.expression}, NULL FROM {numbers};
    """


def creation(keys: int, label: str) -> Timing:
    btree = Side(
        "`CREATE UNIQUE INDEX`",
        "CREATE UNIQUE INDEX btree ON events (key)",
        setup="DROP INDEX IF EXISTS btree",
    )
    known = "SELECT bool_and(NOT claim_once(key, 'bench')) FROM events TABLESAMPLE SYSTEM (0.5)"
    within_memory = at_most(PEAK_MEMORY, MAINTENANCE_WORK_MEM_MB)
    return Timing(
        name=f"scale/create-{label}",
        title=f"`create_stream` on {label} rows",
        suite="scale",
        inputs=history(keys),
        keep=True,
        rows=keys,
        ours=Side(
            "`create_stream`",
            create_stream(),
            setup="SELECT advisory_ingest.drop_stream('bench', if_exists => true)",
            check=known,
        ),
        peer=btree,
        targets=[faster(1), within_memory],
    )


def on_top_of(keys: int, work: Work, rounds: int, **fields: object) -> Load:
    """Each round adds the keys of `work`."""
    load = work.ingest_batch(suite="scale", **fields)
    assert load.peer
    # A B-tree that grew by random inserts is about 70% full, not the 90% of a fresh build.
    inputs = f"""{history(keys)}
        {create_stream()}
        CREATE TABLE keyed_events (LIKE events INCLUDING DEFAULTS);
        INSERT INTO keyed_events TABLE events;
        ALTER TABLE keyed_events ADD PRIMARY KEY (key) WITH (fillfactor = 70);
        ALTER INDEX keyed_events_pkey RESET (fillfactor);
        {batches(work.transactions * rounds, work.batch, first=keys, keys=UUID.expression)}
        {sample(work.batch, payloads=CLICK)}
    """

    def preloaded(side: Side, table: str, index: str) -> Side:
        check = f"SELECT count(*) = {keys} + :rows FROM {table}"
        size = f"SELECT {index}::float / ({keys} + :rows)"
        return Side(side.label, side.work, check=check, figures={INDEX_BYTES: size})

    return replace(
        load,
        inputs=inputs,
        keep=True,
        ours=preloaded(load.ours, "events", index_size()),
        peer=preloaded(load.peer, "keyed_events", "pg_indexes_size('keyed_events')"),
    )


def steady(remember: int) -> Load:
    """Space is reused only after a vacuum. Autovacuum comes once a minute, so this run, which
    stands for one sixty times as long, has it come once a second."""
    rate, batch = 400, 100
    work = Work(whole_rounds(5 * remember * rate, 4) * batch, batch=batch)
    stored = "SELECT sum(pg_total_relation_size(t)) / 2^20 FROM unnest('{{{}}}'::regclass[]) AS t"
    expired = f"seen_at < now() - interval '{remember} s'"
    return work.load(
        Side(
            "`claim_batch`",
            "SELECT claim_batch(keys, 'bench') FROM batches WHERE n = :n",
            setup=create_inbox_stream(remember=f"'{remember} s'"),
            check=f"""SELECT true <> ALL (claim_batch(keys, 'bench')) FROM batches
                      WHERE n = {work.transactions - 1}""",
            timelines={STORED: stored.format(f"{LOG}, {PAGES}")},
        ),
        Side(
            f"inbox table, {ON_CONFLICT}, a `DELETE` every second",
            """INSERT INTO inbox SELECT unnest(keys) FROM batches WHERE n = :n
               ON CONFLICT DO NOTHING""",
            setup="""CREATE TABLE inbox (key uuid PRIMARY KEY, seen_at timestamptz DEFAULT now());
                     CREATE INDEX ON inbox (seen_at)""",
            beside=f"SELECT pg_sleep(1); DELETE FROM inbox WHERE {expired}",
            timelines={STORED: stored.format("inbox")},
        ),
        name="scale/steady",
        title=f"40,000 keys a second for 5 x `remember` of {remember} s, autovacuum every second",
        settings={"autovacuum_naptime": "1s"},
        suite="scale",
        rate=rate,
        max_rounds=1,
        targets=[at_most(growth(STORED), 1.2), at_most(growth(P99), 1.5), ratio_at_most(P99, 1)],
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    yield creation(size(10_000_000), "10M")
    yield on_top_of(
        size(10_000_000),
        Work(size(1_000_000)),
        size.rounds,
        name="scale/new-10M",
        title="1M new keys on top of 10M, batches of 1,000",
        targets=[faster(3), ratio_at_most(WAL, 0.35), at_most(INDEX_BYTES, 20)],
    )
    yield on_top_of(
        size(10_000_000),
        Work(size(200_000), batch=100),
        size.rounds,
        name="scale/growing",
        title="40,000 new keys a second on top of 10M, batches of 100",
        rate=400,
        targets=[ratio_at_most(P99, 1)],
    )
    yield steady(remember=size(6))
