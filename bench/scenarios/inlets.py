"""Plain COPY and INSERT into an inlet, beside the usual ways to drop duplicates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..inputs import RANDOM_HEX, UUID, batches, whole_rounds
from ..model import PEAK_MEMORY, WAL, Load, Scenario, Side, Size, Timing, at_most, faster, ratio_at_most

AS_LINES = r"(FORMAT csv, QUOTE e'\x01', DELIMITER e'\x02')"


@dataclass(frozen=True)
class Shape:
    """The columns beside the key, each with its type and an expression of `i`."""

    words: str
    columns: dict[str, tuple[str, str]]

    @property
    def names(self) -> str:
        return ", ".join(["key", *self.columns])

    @property
    def values(self) -> str:
        return ", ".join(value for _, value in self.columns.values())

    def table(self, name: str, key: str = "") -> str:
        others = ", ".join(f"{column} {type}" for column, (type, _) in self.columns.items())
        return f"CREATE TABLE {name} (key uuid {key}, {others}, at timestamptz DEFAULT now());"

    def ours(self, label: str, work: str, check: str, options: str = "", raw: bool = False) -> Side:
        setup = f"""{self.table("events")}
            SELECT advisory_ingest.create_stream('bench', 'events', '{{key}}' {options});
            SELECT advisory_ingest.create_inlet('inlet', 'bench', {raw})"""
        return Side(label, work, setup=setup, check=f"SELECT count(*) = {check} FROM events")

    def peer(self, label: str, work: str, check: str) -> Side:
        setup = self.table("events", "PRIMARY KEY")
        return Side(label, work, setup=setup, check=f"SELECT count(*) = {check} FROM events")


NARROW = Shape("3 columns", {"event": ("text", "'click'"), "user_id": ("bigint", "i")})
WIDE = Shape(
    "21 columns",
    {f"n{n}": ("bigint", f"i + {n}") for n in range(10)}
    | {f"t{n}": ("text", RANDOM_HEX) for n in range(10)},
)


def file_of(name: str, rows: int, columns: str, options: str) -> str:
    """In the data directory, where COPY finds it by its name. Its last tenth repeats its first."""
    numbers = f"(SELECT n % {new_rows(rows)} FROM generate_series(0::bigint, {rows - 1}) n) AS n (i)"
    return rf"""
        SELECT $$COPY (SELECT {columns} FROM {numbers}) TO $$
               || quote_literal(current_setting('data_directory') || '/{name}')
               || $$ {options}$$ \gexec
    """


def new_rows(rows: int) -> int:
    return rows - rows // 10


def copy_csv(name: str, shape: Shape, rows: int) -> Timing:
    file, new = f"{name}.csv", str(new_rows(rows))
    return Timing(
        name=f"inlet/{name}",
        title=f"`COPY` of {rows:,} rows of {shape.words}",
        inputs=file_of(file, rows, f"{UUID.expression}, {shape.values}", "(FORMAT csv)"),
        rows=rows,
        ours=shape.ours("inlet", f"COPY inlet ({shape.names}) FROM '{file}' (FORMAT csv)", new),
        peer=shape.peer(
            "temporary table, `ON CONFLICT`",
            f"""CREATE TEMP TABLE incoming AS SELECT {shape.names} FROM events LIMIT 0;
                COPY incoming FROM '{file}' (FORMAT csv);
                INSERT INTO events ({shape.names}) TABLE incoming ON CONFLICT DO NOTHING""",
            new,
        ),
        targets=[faster(2.5), ratio_at_most(WAL, 0.5)],
    )


def copy_lines(rows: int) -> Timing:
    event = f"""json_build_object('meta', json_build_object('id', {UUID.expression}),
                                  'event', 'click', 'userId', i)"""
    fields = """, fields => '{"key": "$.meta.id"}'"""
    new = str(new_rows(rows))
    return Timing(
        name="inlet/ndjson",
        title=f"`COPY` of {rows:,} lines of JSON, through `fields`",
        inputs=file_of("lines.json", rows, event, AS_LINES),
        rows=rows,
        ours=NARROW.ours("raw inlet", f"COPY inlet FROM 'lines.json' {AS_LINES}", new, fields, True),
        peer=NARROW.peer(
            "temporary table, `->>`, `ON CONFLICT`",
            f"""CREATE TEMP TABLE incoming (line jsonb);
                COPY incoming FROM 'lines.json' {AS_LINES};
                INSERT INTO events ({NARROW.names})
                SELECT (line->'meta'->>'id')::uuid, line->>'event', (line->>'userId')::bigint
                FROM incoming ON CONFLICT DO NOTHING""",
            new,
        ),
        targets=[faster(2)],
    )


def inserts(name: str, shape: Shape, rows: int, batch: int, target: float) -> Load:
    transactions = whole_rounds(rows // batch, 4)
    source = f"""({shape.names}) SELECT key, {shape.values}
                 FROM batches, unnest(keys) WITH ORDINALITY AS sent (key, i) WHERE n = :n"""
    return Load(
        name=f"inlet/{name}",
        title=f"`INSERT` of {batch:,} row{'s' * (batch > 1)} of {shape.words}",
        inputs=batches(transactions, batch, keys=UUID.expression),
        transactions=transactions,
        rows_per_transaction=batch,
        ours=shape.ours("inlet", f"INSERT INTO inlet {source}", ":rows"),
        peer=shape.peer("`ON CONFLICT`", f"INSERT INTO events {source} ON CONFLICT DO NOTHING", ":rows"),
        targets=[faster(target)],
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    yield copy_csv("copy", NARROW, size(1_000_000))
    yield replace(copy_csv("copy-wide", WIDE, size(300_000)), suite="sweep", targets=[faster(1)])
    yield replace(
        copy_csv("copy-20M", NARROW, size(20_000_000)),
        peer=None,
        suite="scale",
        max_rounds=1,
        targets=[at_most(PEAK_MEMORY, 64)],
    )
    yield copy_lines(size(1_000_000))
    yield inserts("insert-1000", NARROW, size(1_000_000), 1000, 2)
    yield replace(inserts("insert-1000-wide", WIDE, size(200_000), 1000, 1), suite="sweep")
    yield replace(inserts("insert-10", NARROW, size(200_000), 10, 1), suite="sweep")
    yield inserts("insert-1", NARROW, size(30_000), 1, 0.9)
