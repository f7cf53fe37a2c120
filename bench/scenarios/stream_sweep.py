"""Streams: one thing at a time is varied around random uuid keys, 4 clients, batches of 1,000."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import inputs
from ..model import Load, Scenario, Side, Size, Timing, faster
from ..streams import COMPOSITE, ON_CONFLICT, Work, create_events, create_stream, payload_of

# The rows that the peer takes about a second for, by the size of the batch.
ROWS = {1: 8_000, 10: 60_000, 100: 200_000, 1_000: 320_000, 10_000: 320_000, 100_000: 400_000}

KEYS = {
    "ordered-uuid": inputs.ORDERED_UUID,
    "serial": inputs.SERIAL,
    "bigint": inputs.BIGINT,
    "short-text": inputs.SHORT_TEXT,
    "long-text": inputs.LONG_TEXT,
    "composite": COMPOSITE,
}


def cell(name: str, title: str) -> dict[str, Any]:
    return {"name": f"sweep/{name}", "title": title, "suite": "sweep", "targets": [faster(1)]}


def batch_calls(size: Size) -> Iterator[Scenario]:
    for function in (Work.ingest_batch, Work.claim_batch, Work.ingest_rows):
        called = function.__name__
        for batch, rows in ROWS.items():
            name, title = f"{called}/size-{batch}", f"`{called}`, batches of {batch:,}"
            yield function(Work(size(rows), batch=batch), **cell(name, title))

    base = Work(size(ROWS[1000]))
    variants = {
        "clients-1": ("1 client", replace(base, clients=1, rows=base.rows // 2)),
        "clients-64": ("64 clients", replace(base, clients=64)),
        "duplicates-10": ("10% duplicates", replace(base, some_duplicates=True)),
        "duplicates-100": ("100% duplicates", replace(base, replay=True)),
        "payload-100": ("100-byte payloads", replace(base, payload=payload_of(100))),
        "payload-4k": ("4 kB payloads", Work(size(24_000), payload=payload_of(4096))),
    }
    for name, keys in KEYS.items():
        rows = base.rows // 3 if keys is inputs.LONG_TEXT else base.rows
        variants[f"keys-{name}"] = f"{keys.description} keys", Work(rows, keys=keys)
    for name, (title, work) in variants.items():
        yield work.ingest_batch(**cell(f"ingest_batch/{name}", f"`ingest_batch`, {title}"))


def single_calls(size: Size) -> Iterator[Scenario]:
    base = Work(size(ROWS[1]), batch=1)
    variants = {
        "clients-1": ("1 client", replace(base, clients=1, rows=base.rows // 3)),
        "clients-4": ("4 clients", base),
        "clients-64": ("64 clients", replace(base, clients=64, rows=base.rows * 3)),
        "duplicates-100": ("100% duplicates", replace(base, replay=True, rows=base.rows * 8)),
    }
    for function in (Work.ingest_once, Work.claim_once):
        called = function.__name__
        for name, (title, work) in variants.items():
            yield function(work, **cell(f"{called}/{name}", f"`{called}`, {title}"))
    yield replace(base, clients=1, rows=size(300)).ingest_once(
        **cell("ingest_once/first-call", "`ingest_once`, a new connection for every call"),
        pgbench_options=["--connect"],
    )


def loops(size: Size) -> Iterator[Scenario]:
    """The loops are those of the loads, with the call in place of the query of the inputs."""
    work = Work(size(100_000), batch=size(100_000), clients=1)
    insert = "INSERT INTO {} ON CONFLICT DO NOTHING".format
    for function, ours, peer in [
        (Work.ingest_once, "is_new := ingest_once(k, p, 'bench')", "keyed_events VALUES (k, p)"),
        (Work.claim_once, "is_new := claim_once(k, 'bench')", "inbox VALUES (k)"),
    ]:
        called = function.__name__
        load = function(work, name="", title="")
        loop = """DO $$ DECLARE k uuid; p jsonb := '{{"event": "click"}}'; is_new boolean; BEGIN
                  FOREACH k IN ARRAY (SELECT keys FROM batches) LOOP {}; END LOOP; END $$""".format
        assert load.peer
        yield Timing(
            **cell(f"{called}/loop", f"`{called}` in a PL/pgSQL loop"),
            inputs=load.inputs,
            ours=replace(load.ours, work=loop(ours)),
            peer=replace(load.peer, work=loop(insert(peer))),
            rows=work.rows,
        )


def many_streams(size: Size) -> Load:
    count, transactions = size(1000), inputs.whole_rounds(size(24_000), 4)
    work = Work(transactions * 10 * size.rounds, batch=10)
    ours = create_events("events_%1$s", "key uuid") + create_stream("events_%1$s", name="s%1$s")
    peer = create_events("keyed_events_%1$s", "key uuid PRIMARY KEY")
    numbers = f"generate_series(0, {count - 1}) AS i"
    choose = f"\\set which random(0, {count - 1})\n"

    def counted(table: str) -> str:
        counts = f"string_agg('(SELECT count(*) FROM {table}_' || i || ')', ', ')"
        total = f"'SELECT sum(c) = ' || :rows || ' FROM unnest(ARRAY[' || {counts} || ']) AS c'"
        return f"SELECT {total} FROM {numbers} \\gexec"

    return Load(
        **cell("ingest_batch/streams-1000", "`ingest_batch`, batches of 10 into 1,000 streams"),
        inputs=f"{work.inputs} SELECT format($${ours}{peer}$$, i) FROM {numbers} \\gexec\n",
        keep=True,
        ours=Side(
            "`ingest_batch`",
            f"{choose}SELECT ingest_batch(keys, payloads, 's:which')"
            " FROM batches, sample WHERE n = :n",
            check=counted("events"),
        ),
        peer=Side(
            ON_CONFLICT,
            f"""{choose}INSERT INTO keyed_events_:which (key, payload)
                SELECT unnest(keys), unnest(payloads) FROM batches, sample WHERE n = :n
                ON CONFLICT DO NOTHING""",
            check=counted("keyed_events"),
        ),
        transactions=transactions,
        rows_per_transaction=10,
        # A prepared statement cannot take the table as a parameter.
        pgbench_options=["--protocol=simple"],
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    yield from batch_calls(size)
    yield many_streams(size)
    yield from single_calls(size)
    yield from loops(size)
