"""A stream into a hypertable, beside the unique index that TimescaleDB allows, which needs the time."""

from collections.abc import Iterator

from ..inputs import UUID, batches, whole_rounds
from ..model import Load, Scenario, Side, Size

# Without workers it runs no job of its own, and so sends no telemetry.
SETTINGS = {"shared_preload_libraries": "timescaledb", "max_worker_processes": "0"}


def hypertable(name: str, constraint: str = "") -> str:
    return f"""
        CREATE TABLE {name} (id uuid, time timestamptz NOT NULL, device int, value float8 {constraint});
        SELECT create_hypertable('{name}', 'time');
        ALTER TABLE {name} SET (timescaledb.compress, timescaledb.compress_orderby = 'time');
    """


OURS = f"""{hypertable("ours")}
    SELECT advisory_ingest.create_stream('bench', 'ours', '{{id}}');
    SELECT advisory_ingest.create_inlet('inlet', 'bench');"""
PEERS = hypertable("peers", ", UNIQUE (id, time)")


def events(batch: int, which: str = "n = :n") -> str:
    """One a second, so that a million fill two or three chunks."""
    return f"""SELECT id, to_timestamp(1.8e9::float8 + n * {batch} + i), i % 100, i
               FROM batches, unnest(keys) WITH ORDINALITY AS sent (id, i) WHERE {which}"""


def load(name: str, title: str, rows: int, batch: int, replay: bool = False) -> Load:
    transactions = whole_rounds(rows // batch, 4)
    inputs = "CREATE EXTENSION timescaledb;" + batches(transactions, batch, keys=UUID.expression)
    if replay:
        inputs += f"""{OURS} {PEERS}
            INSERT INTO inlet {events(batch, "true")};
            INSERT INTO peers TABLE ours;
            SELECT compress_chunk(show_chunks('ours')), compress_chunk(show_chunks('peers'));"""

    def side(label: str, statement: str, setup: str, table: str) -> Side:
        check = f"SELECT count(*) = :rows FROM {table}"
        return Side(label, statement, setup="" if replay else setup, check=check)

    return Load(
        name=f"timescaledb/{name}",
        title=title,
        suite="sweep",
        settings=SETTINGS,
        inputs=inputs,
        transactions=transactions,
        rows_per_transaction=batch,
        ours=side("inlet", f"INSERT INTO inlet {events(batch)}", OURS, "ours"),
        peer=side(
            "`ON CONFLICT (id, time)`",
            f"INSERT INTO peers {events(batch)} ON CONFLICT (id, time) DO NOTHING",
            PEERS,
            "peers",
        ),
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    yield load("new", "New events into a hypertable, 1,000 at a time", size(1_000_000), 1000)
    yield load("single", "New events into a hypertable, one at a time", size(20_000), 1)
    title = "Replay into compressed chunks, 1,000 at a time"
    yield load("replay", title, size(500_000), 1000, replay=True)
