"""The stream functions and their peers as loads, for the scenarios to vary."""

from dataclasses import dataclass
from typing import Any

from .inputs import RANDOM_HEX, UUID, Keys, batches, uncompressed, whole_rounds
from .model import Load, Side

ON_CONFLICT = "`ON CONFLICT`"
CLICK = "jsonb_build_object('event', 'click', 'user', i)"
COMPOSITE = Keys("(int, uuid)", "tenant_key", f"ROW(i % 100, {UUID.expression})::tenant_key")


def payload_of(size: int) -> str:
    """A jsonb value of about `size` bytes that does not compress."""
    numbers = f"generate_series(i * 1000, i * 1000 + {size // 32}) AS i"
    text = f"(SELECT string_agg({RANDOM_HEX}, '') FROM {numbers})"
    return f"jsonb_build_object('body', left({text}, {size - 20}))"


def create_stream(target: str = "events", key: str = "key", name: str = "bench") -> str:
    return f"SELECT advisory_ingest.create_stream('{name}', '{target}', '{{{key}}}', 'payload');"


def create_inbox_stream(key_type: str = "uuid", remember: str = "NULL") -> str:
    options = f"key_type => '{key_type}', remember => {remember}"
    return f"SELECT advisory_ingest.create_stream('bench', {options});"


def create_events(table: str, key_columns: str) -> str:
    columns = f"{key_columns}, payload jsonb, ingested_at timestamptz DEFAULT now()"
    return f"CREATE TABLE {table} ({columns});"


def sample(batch: int, **columns: str) -> str:
    """One row of arrays that goes with every batch. A table of distinct payloads would fill the
    shared buffers, which those of a real client do not."""
    arrays = [
        f"ARRAY(SELECT {value} FROM generate_series(0::bigint, {batch - 1}) AS i) AS {name}"
        for name, value in columns.items()
    ]
    return uncompressed("sample", f"SELECT {', '.join(arrays)}")


@dataclass(frozen=True)
class Work:
    """So many keys, sent so. Each method gives the load of one function."""

    rows: int
    batch: int = 1000
    clients: int = 4
    keys: Keys = UUID
    payload: str = CLICK
    # One batch element in ten repeats a key that its client sent in the batch before.
    some_duplicates: bool = False
    # Every key is known before the clock starts.
    replay: bool = False

    @property
    def transactions(self) -> int:
        return whole_rounds(self.rows // self.batch, self.clients)

    @property
    def new_rows(self) -> int:
        every = self.transactions * self.batch
        return every - len(range(self.clients * self.batch, every, 10)) * self.some_duplicates

    @property
    def key_expression(self) -> str:
        if not self.some_duplicates:
            return self.keys.expression
        lap = self.clients * self.batch
        earlier = f"CASE WHEN i >= {lap} AND (i - {lap}) % 10 = 0 THEN i - {lap} + 1 ELSE i END"
        return f"(SELECT {self.keys.expression} FROM (SELECT {earlier}) AS earlier (i))"

    @property
    def inputs(self) -> str:
        key_type = "CREATE TYPE tenant_key AS (tenant int, key uuid);" * (self.keys is COMPOSITE)
        keys = batches(self.transactions, self.batch, keys=self.key_expression)
        return key_type + keys + sample(self.batch, payloads=self.payload)

    def counted(self, table: str) -> str:
        return f"SELECT count(*) = {self.new_rows} FROM {table}"

    def load(self, ours: Side, peer: Side, inputs: str = "", **fields: Any) -> Load:
        inputs = inputs or self.inputs
        if self.replay:
            inputs += "".join(self._first_delivery(side) for side in (ours, peer))
            ours, peer = (
                Side(side.label, f"\\set n :n % {self.transactions}\n{side.work}", check=side.check)
                for side in (ours, peer)
            )
        return Load(
            ours=ours,
            peer=peer,
            inputs=inputs,
            keep=self.replay,
            clients=self.clients,
            transactions=self.transactions,
            rows_per_transaction=self.batch,
            **fields,
        )

    def _first_delivery(self, side: Side) -> str:
        return f"""{side.setup};
            BEGIN;
            SELECT replace($work${side.work}$work$, ':n', n::text) FROM batches ORDER BY n \\gexec
            COMMIT;
        """

    def _ingest(self, function: str, arguments: str, source: str, **fields: Any) -> Load:
        """`source` is a query for the peer's rows, with the columns `k` and `payload`."""
        if self.keys is COMPOSITE:
            names, columns, values = "tenant, key", "tenant int, key uuid", "(k).*"
        else:
            names, columns, values = "key", f"key {self.keys.type}", "k"
        ours = Side(
            f"`{function}`",
            f"SELECT {function}({arguments}, 'bench') FROM batches, sample WHERE n = :n",
            setup=create_events("events", columns) + create_stream(key=names),
            check=self.counted("events"),
        )
        peer = Side(
            ON_CONFLICT,
            f"""INSERT INTO keyed_events ({names}, payload)
                SELECT {values}, payload FROM ({source} FROM batches, sample WHERE n = :n) AS input
                ON CONFLICT DO NOTHING""",
            setup=create_events("keyed_events", f"{columns}, PRIMARY KEY ({names})"),
            check=self.counted("keyed_events"),
        )
        return self.load(ours, peer, **fields)

    def ingest_batch(self, **fields: Any) -> Load:
        source = "SELECT unnest(keys) AS k, unnest(payloads) AS payload"
        return self._ingest("ingest_batch", "keys, payloads", source, **fields)

    def ingest_once(self, **fields: Any) -> Load:
        source = "SELECT keys[1] AS k, payloads[1] AS payload"
        return self._ingest("ingest_once", "keys[1], payloads[1]", source, **fields)

    def _claim(self, function: str, argument: str, source: str, **fields: Any) -> Load:
        ours = Side(
            f"`{function}`",
            f"SELECT {function}({argument}, 'bench') FROM batches WHERE n = :n",
            setup=create_inbox_stream(self.keys.type),
            check="""SELECT true <> ALL (claim_batch(array_agg(key), 'bench'))
                     FROM (SELECT unnest(keys) AS key FROM batches) AS sent""",
        )
        peer = Side(
            f"inbox table, {ON_CONFLICT}",
            f"""INSERT INTO inbox SELECT {source} FROM batches WHERE n = :n
                ON CONFLICT DO NOTHING""",
            setup=f"CREATE TABLE inbox (key {self.keys.type} PRIMARY KEY)",
            check=self.counted("inbox"),
        )
        return self.load(ours, peer, **fields)

    def claim_batch(self, **fields: Any) -> Load:
        return self._claim("claim_batch", "keys", "unnest(keys)", **fields)

    def claim_once(self, **fields: Any) -> Load:
        return self._claim("claim_once", "keys[1]", "keys[1]", **fields)

    def ingest_rows(self, **fields: Any) -> Load:
        event = f"jsonb_build_object('key', {self.key_expression}, 'event', 'click', 'user_id', i)"
        inputs = batches(self.transactions, self.batch, objects=event)
        inputs += uncompressed("documents", "SELECT n, to_jsonb(objects) AS document FROM batches")
        inputs += "ALTER TABLE documents ADD PRIMARY KEY (n); ALTER TABLE batches DROP objects;"
        columns = "event text, user_id bigint, ingested_at timestamptz DEFAULT now()"
        ours = Side(
            "`ingest_rows`",
            "SELECT ingest_rows(document, 'bench') FROM documents WHERE n = :n",
            setup=f"""CREATE TABLE events (key {self.keys.type}, {columns});
                      SELECT advisory_ingest.create_stream('bench', 'events', '{{key}}')""",
            check=self.counted("events"),
        )
        peer = Side(
            f"`jsonb_populate_recordset`, {ON_CONFLICT}",
            """INSERT INTO keyed_events (key, event, user_id)
               SELECT key, event, user_id
               FROM documents, jsonb_populate_recordset(NULL::keyed_events, document) WHERE n = :n
               ON CONFLICT DO NOTHING""",
            setup=f"CREATE TABLE keyed_events (key {self.keys.type} PRIMARY KEY, {columns})",
            check=self.counted("keyed_events"),
        )
        return self.load(ours, peer, inputs, **fields)
