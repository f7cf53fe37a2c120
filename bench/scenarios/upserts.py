"""`upsert_rows`, beside what a user would write for each kind of table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..inputs import TEXT, UUID, Keys, uncompressed, whole_rounds
from ..model import Load, Scenario, Side, Size, faster

PARTITIONS = 12
STORED_VERSION = 1000

UNIQUE_INDEX = "CREATE UNIQUE INDEX ON t (id);"
PLAIN_INDEX = "CREATE INDEX t_id ON t (id);"
GUARD = f"""{PLAIN_INDEX}
    SELECT advisory_ingest.guard_unique('t_id');
    SELECT advisory_ingest.map_guard('t_id');
"""

# Each key has one row, with the greatest version that was sent or stored.
CHECK = f"""
    SELECT (SELECT count(*) = count(DISTINCT id) FROM t) AND NOT EXISTS (
        SELECT FROM (SELECT id, max(version) AS version
                     FROM batches, jsonb_populate_recordset(NULL::t, events) GROUP BY id) sent
        LEFT JOIN t USING (id)
        WHERE t.version IS DISTINCT FROM greatest(sent.version, {STORED_VERSION}))"""


@dataclass(frozen=True)
class Mix:
    """`kind` tells what event `i` is: 0 for a new key, 1 for a newer version, 2 for a stale one."""

    description: str
    kind: str


MIXED = Mix("new, newer and stale", "i % 3")
NEW, NEWER, STALE = Mix("all new", "0"), Mix("all newer", "1"), Mix("all stale", "2")


def inputs(keys: Keys, is_partitioned: bool, stored: int, mix: Mix, calls: int, batch: int) -> str:
    """The table `t`, and `batches` of events. One newer event in twenty changes its row's month."""
    partitions = f"""PARTITION BY LIST (month);
        SELECT format('CREATE TABLE t_%s PARTITION OF t FOR VALUES IN (%1$s)', month)
        FROM generate_series(0, {PARTITIONS - 1}) AS month \\gexec"""
    events = f"""
        SELECT event / {batch} AS n, jsonb_agg(jsonb_build_object(
            'id', {keys.expression},
            'version', CASE kind WHEN 2 THEN 1 ELSE {STORED_VERSION + 1} + event END,
            'month', (i + (kind = 1 AND event % 20 = 0)::int) % {PARTITIONS},
            'status', 'shipped', 'amount', event % 10000)) AS events
        FROM (SELECT i AS event, {mix.kind} AS kind
              FROM generate_series(0::bigint, {calls * batch - 1}) AS i) kinds,
             LATERAL (SELECT CASE kind WHEN 0 THEN {stored} + event
                             ELSE abs(hashint8extended(event, 3) % {stored}) END AS i) numbers
        GROUP BY 1"""
    return f"""
        CREATE TABLE t (id {keys.type} NOT NULL, version bigint, month int, status text, amount int)
        {partitions if is_partitioned else ";"}
        INSERT INTO t SELECT {keys.expression}, {STORED_VERSION}, i % {PARTITIONS}, 'placed', 0
        FROM generate_series(0::bigint, {stored - 1}) AS i;
        {uncompressed("batches", events)}
        ALTER TABLE batches ADD PRIMARY KEY (n);
    """


def sorted_events(source: str, batch: int) -> str:
    """Neither statement takes a key twice, and unsorted ones would deadlock."""
    if batch == 1:
        return f"SELECT * FROM jsonb_populate_record(NULL::t, {source} -> 0)"
    return f"""SELECT DISTINCT ON (id) * FROM jsonb_populate_recordset(NULL::t, {source})
               ORDER BY id, version DESC"""


def assignments(source: str) -> str:
    return ", ".join(f"{name} = {source}.{name}" for name in ["version", "month", "status", "amount"])


def on_conflict(batch: int) -> Side:
    return Side(
        "sorted `ON CONFLICT DO UPDATE`",
        f"""INSERT INTO t {sorted_events("(SELECT events FROM batches WHERE n = :n)", batch)}
            ON CONFLICT (id) DO UPDATE SET {assignments("excluded")}
            WHERE excluded.version > t.version""",
        UNIQUE_INDEX,
        CHECK,
    )


def lock_and_merge(batch: int, label: str, index: str) -> Side:
    lock = (
        "hashtextextended(events -> 0 ->> 'id', 0))"
        if batch == 1
        else """hash) FROM (SELECT hashtextextended(event ->> 'id', 0) AS hash
                            FROM jsonb_array_elements(events) event ORDER BY 1) hashes"""
    )
    return Side(
        label,
        "SELECT apply(events) FROM batches WHERE n = :n",
        f"""{index}
        CREATE FUNCTION apply(events jsonb) RETURNS void LANGUAGE plpgsql
        SET plan_cache_mode = force_generic_plan AS $$
        BEGIN
            PERFORM pg_advisory_xact_lock({lock};
            MERGE INTO t USING ({sorted_events("events", batch)}) e ON t.id = e.id
            WHEN MATCHED AND e.version > t.version THEN UPDATE SET {assignments("e")}
            WHEN NOT MATCHED THEN INSERT VALUES (e.id, e.version, e.month, e.status, e.amount);
        END $$;""",
        CHECK,
    )


def upserts(
    name: str,
    size: Size,
    is_guarded: bool,
    batch: int,
    mix: Mix = MIXED,
    keys: Keys = UUID,
    stored: int = 300_000,
) -> Load:
    calls = whole_rounds(size(min(20_000, 300_000 // batch)), 4)
    table = f"{PARTITIONS} partitions, guarded" if is_guarded else "unique index"
    return Load(
        name=f"upsert/{name}",
        title=f"{table}, {batch:,} a call, {mix.description}",
        inputs=inputs(keys, is_guarded, size(stored), mix, calls, batch),
        transactions=calls,
        rows_per_transaction=batch,
        ours=Side(
            "`upsert_rows`",
            "SELECT count(*) FROM batches, upsert_rows(NULL::t, events, 'version') WHERE n = :n",
            GUARD if is_guarded else UNIQUE_INDEX,
            CHECK,
        ),
        peer=(
            lock_and_merge(batch, "sorted advisory locks, then `MERGE`", GUARD)
            if is_guarded
            else on_conflict(batch)
        ),
    )


def sweep(size: Size) -> Iterator[Load]:
    yield upserts("unique-single", size, False, 1)
    yield upserts("guarded-stale", size, True, 1000, STALE)
    yield upserts("unique-new", size, False, 1000, NEW)
    yield upserts("unique-newer", size, False, 1000, NEWER)
    small = upserts("unique-text-20", size, False, 20, keys=TEXT, stored=20_000)
    yield replace(small, title=f"{small.title}, text keys, 20,000 rows")


def scenarios(size: Size) -> Iterator[Scenario]:
    yield replace(upserts("guarded", size, True, 1000), targets=[faster(2)])
    yield replace(upserts("guarded-single", size, True, 1), targets=[faster(1.3)])
    yield replace(upserts("unique", size, False, 1000), targets=[faster(0.9)])
    yield replace(upserts("unique-stale", size, False, 1000, STALE), targets=[faster(1.5)])
    yield from (replace(scenario, suite="sweep") for scenario in sweep(size))
