"""Streams: the headline cases."""

from collections.abc import Iterator

from ..inputs import TEXT, UUID, batches
from ..model import P99, WAL, Load, Scenario, Side, Size, at_most, faster, ratio_at_most
from ..streams import CLICK, ON_CONFLICT, Work, create_events, sample

COUNTED = "SELECT count(*) = :rows FROM events"

PLAIN_INSERT = Side(
    "`INSERT`, no deduplication",
    """INSERT INTO events (key, payload)
       SELECT unnest(keys), unnest(payloads) FROM batches, sample WHERE n = :n""",
    setup=create_events("events", "key uuid"),
    check=COUNTED,
)


def lock_recipes(key_type: str) -> list[Side]:
    table = create_events("events", f"key {key_type} PRIMARY KEY")
    lock_then_insert = """
        BEGIN;
        SELECT pg_advisory_xact_lock(hashtext(keys[1]::text)) FROM batches WHERE n = :n;
        INSERT INTO events (key, payload)
        SELECT keys[1], payloads[1] FROM batches, sample WHERE n = :n ON CONFLICT DO NOTHING;
        COMMIT;
    """
    try_lock_function = f"""
        CREATE FUNCTION ingest(k {key_type}, p jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
        BEGIN
            IF EXISTS (SELECT FROM events WHERE key = k) THEN RETURN false; END IF;
            IF NOT pg_try_advisory_xact_lock(hashtext(k::text)) THEN RETURN false; END IF;
            IF EXISTS (SELECT FROM events WHERE key = k) THEN RETURN false; END IF;
            INSERT INTO events (key, payload) VALUES (k, p);
            RETURN true;
        END $$;
    """
    return [
        Side(f"advisory lock, then {ON_CONFLICT}", lock_then_insert, setup=table, check=COUNTED),
        Side(
            "PL/pgSQL check, try-lock, re-check, insert",
            "SELECT ingest(keys[1], payloads[1]) FROM batches, sample WHERE n = :n",
            setup=table + try_lock_function,
            check=COUNTED,
        ),
    ]


def partitioned(work: Work, partitions: int, days: int, name: str, title: str) -> Load:
    """Each batch has rows for the last `days` of the partitions."""
    table = f"""
        CREATE TABLE events (key uuid, day date, payload jsonb) PARTITION BY RANGE (day);
        SELECT format('CREATE TABLE events_%s PARTITION OF events FOR VALUES FROM (%L) TO (%L)',
                      age, date '2026-12-31' - age, date '2027-01-01' - age)
        FROM generate_series(0, {partitions - 1}) AS age \\gexec
    """
    columns = "unnest(keys) AS key, unnest(days) AS day, unnest(payloads) AS payload"
    ours = Side(
        "`claim_batch`, then `INSERT`",
        f"""INSERT INTO events SELECT key, day, payload
            FROM (SELECT {columns}, unnest(claim_batch(keys, 'bench')) AS new
                  FROM batches, sample WHERE n = :n) AS input
            WHERE new""",
        setup="SELECT advisory_ingest.create_stream('bench', 'events', '{key}')",
        check=COUNTED,
    )
    peer = Side(
        f"key table, {ON_CONFLICT} in a CTE",
        # IS TRUE makes it a hash lookup. A join, planned for ten rows, could be a nested loop.
        f"""WITH new AS (INSERT INTO seen SELECT unnest(keys) FROM batches WHERE n = :n
                         ON CONFLICT DO NOTHING RETURNING key)
            INSERT INTO events
            SELECT * FROM (SELECT {columns} FROM batches, sample WHERE n = :n) AS input
            WHERE (key IN (SELECT key FROM new)) IS TRUE""",
        setup="CREATE TABLE seen (key uuid PRIMARY KEY)",
        check=COUNTED,
    )
    ceiling = Side(
        PLAIN_INSERT.label,
        f"INSERT INTO events SELECT {columns} FROM batches, sample WHERE n = :n",
        check=COUNTED,
    )
    inputs = batches(work.transactions, work.batch, keys=UUID.expression)
    inputs += sample(work.batch, payloads=CLICK, days=f"date '2026-12-31' - (i % {days})::int")
    return work.load(
        ours, peer, inputs + table, name=name, title=title, others=[ceiling], targets=[faster(3)]
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    million = size(1_000_000)
    for keys in (UUID, TEXT):
        kind = keys.type
        yield Work(million, keys=keys).ingest_batch(
            name=f"stream/new-{kind}",
            title=f"1M new {kind} keys, batches of 1,000",
            others=[PLAIN_INSERT] if keys is UUID else [],
            targets=[faster(4), ratio_at_most(WAL, 0.6)] if keys is UUID else [faster(4)],
        )
        yield Work(million, keys=keys, replay=True).ingest_batch(
            name=f"stream/replay-{kind}",
            title=f"1M known {kind} keys, batches of 1,000",
            targets=[faster(3)],
        )
        yield Work(million, batch=100, keys=keys).ingest_batch(
            name=f"stream/batch-100-{kind}",
            title=f"1M new {kind} keys, batches of 100",
            targets=[faster(2.2)],
        )
        yield Work(size(150_000), batch=10, keys=keys).ingest_batch(
            name=f"stream/batch-10-{kind}",
            title=f"150,000 new {kind} keys, batches of 10",
            targets=[faster(1)],
        )
        yield Work(size(40_000), batch=1, clients=16, keys=keys).ingest_once(
            name=f"stream/single-{kind}",
            title=f"40,000 new {kind} keys, single calls from 16 clients",
            others=lock_recipes(kind) if keys is UUID else [],
            targets=[faster(1)],
        )
        yield Work(size(320_000), batch=100, keys=keys).ingest_batch(
            name=f"stream/paced-{kind}",
            title=f"80,000 new {kind} keys a second, batches of 100",
            rate=800,
            targets=[at_most(P99, 10), ratio_at_most(P99, 1)],
        )

    yield Work(million).claim_batch(
        name="stream/claim-batch",
        title="`claim_batch`, 1M new keys, batches of 1,000",
        targets=[faster(5)],
    )
    work = Work(size(500_000))
    yield work.ingest_rows(
        name="stream/rows",
        title="`ingest_rows`, 500,000 objects, batches of 1,000",
        targets=[faster(2)],
    )
    for count in (30, 365):
        title = f"500,000 rows, each batch of 1,000 over all of {count} partitions"
        yield partitioned(work, count, count, f"stream/partitions-{count}", title)
    title = "500,000 rows, each batch of 1,000 over the last 2 of 365 partitions"
    yield partitioned(work, 365, 2, "stream/partitions-365-recent", title)
