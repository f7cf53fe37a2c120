"""Streams: what an operator does with one."""

import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from psycopg import errors

from pgcluster import Connection, Database

from ..inputs import SERIAL, UUID, Keys, batches
from ..model import (
    PEAK_MEMORY,
    SECONDS,
    SLOWEST,
    Figures,
    Load,
    Measurement,
    Scenario,
    Side,
    Size,
    Timing,
    at_most,
    faster,
)
from .stream_scale import LOG, MAINTENANCE_WORK_MEM_MB
from .stream_scale_large import numbered

CREATE = "SELECT advisory_ingest.create_stream('bench', 'events', '{key}', learn => false);"
LEARN = "CALL advisory_ingest.learn_keys('bench')"
BUILD_INDEX = "CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS btree ON events (key)"


def filled_table(count: int, keys: Keys = UUID) -> str:
    return f"""CREATE TABLE events AS SELECT {keys.expression} AS key, now() AS at
               FROM (SELECT generate_series(0::bigint, {count - 1}) AS i) numbers;"""


def learn(count: int, label: str, keys: Keys = UUID) -> Timing:
    """The stream knows some keys already, as it does when its writers have been moved over."""
    known = count // 100_000
    return Timing(
        name=f"running/learn-{label}",
        title=f"`learn_keys`, {label.split('-')[0]} {keys.description} keys",
        suite="scale",
        inputs=filled_table(count, keys),
        keep=True,
        in_place=True,
        rows=count,
        ours=Side(
            "`learn_keys`",
            LEARN,
            setup=f"""SELECT advisory_ingest.drop_stream('bench', true); {CREATE}
                INSERT INTO {LOG}
                SELECT now(), false, NULL, {numbered(keys, f"{count} - n * 100::bigint", 100)}
                FROM generate_series(1, {known}) n""",
            check=f"SELECT sum(cardinality(key_1)) = {count} FROM {LOG}",
        ),
        peer=Side(
            "`CREATE UNIQUE INDEX CONCURRENTLY`", BUILD_INDEX, setup="DROP INDEX IF EXISTS btree"
        ),
        targets=[faster(1), at_most(PEAK_MEMORY, MAINTENANCE_WORK_MEM_MB)],
    )


def look_up(count: int, label: str, size: Size) -> Load:
    """Known keys from all over the history, which are the dearest for the stream."""
    calls = size(400)
    key = f"(SELECT {UUID.expression} FROM (SELECT abs(hashint8extended(i, 3)) % {count}) n (i))"
    from_btree = """SELECT ARRAY(SELECT (SELECT {} FROM events WHERE key = k) FROM unnest(keys) k)
                    FROM batches WHERE n = :n"""
    return Load(
        name=f"running/seen-at-{label}",
        title=f"`seen_at`, 1,000 of {label} keys a call",
        suite="scale",
        inputs=filled_table(count),
        keep=True,
        in_place=True,
        prepare=f"""{CREATE.replace("false", "false, if_not_exists => true")}
            SELECT $${LEARN}$$ FROM advisory_ingest.streams WHERE state = 'learning' \\gexec
            {BUILD_INDEX}; DROP TABLE IF EXISTS batches;
            {batches(calls * size.rounds, 1000, keys=key)} VACUUM ANALYZE batches""",
        transactions=calls,
        rows_per_transaction=1000,
        ours=Side(
            "`seen_at`",
            "SELECT seen_at(keys, 'bench') FROM batches WHERE n = :n",
            check="""SELECT bool_and(array_position(seen_at(keys, 'bench'), NULL) IS NULL)
                     FROM batches WHERE n < 10""",
        ),
        peer=Side("a B-tree", from_btree.format("at")),
        others=[Side("a B-tree alone, without the time", from_btree.format("true"))],
        targets=[faster(1)],
    )


class Switch:
    """The steps of docs/switching.md, beside two writers who send 100 events every 10 ms. A tenth
    of those are old."""

    VALUES = f"""ARRAY(SELECT {UUID.expression} FROM generate_series(%(first)s::bigint, %(first)s + 99) n,
                 LATERAL (SELECT CASE WHEN n %% 10 = 0 THEN n %% %(old)s ELSE n END) numbers (i))"""
    ON_CONFLICT = f"INSERT INTO events SELECT unnest({VALUES}) ON CONFLICT (key) DO NOTHING"
    STREAM = f"SELECT ingest_batch({VALUES}, array_fill(NULL::text, '{{100}}'), 'bench')"

    def __init__(self, db: Database, old_rows: int, goes_back: bool) -> None:
        self.db, self.old_rows, self.goes_back = db, old_rows, goes_back
        self.statement, self.is_done = self.ON_CONFLICT, threading.Event()
        self.firsts = itertools.count(old_rows, 100)

    def write(self) -> float:
        slowest = 0.0
        with self.db.connect() as connection:
            while not self.is_done.wait(0.01):
                start = time.perf_counter()
                connection.execute(self.statement, {"first": next(self.firsts), "old": self.old_rows})
                slowest = max(slowest, time.perf_counter() - start)
        return slowest

    def move_writers(self, statement: str) -> None:
        self.statement = statement
        time.sleep(1)

    @staticmethod
    def briefly(connection: Connection, statement: str) -> None:
        while True:
            try:
                with connection.transaction():
                    connection.execute("LOCK events IN SHARE UPDATE EXCLUSIVE MODE")
                    connection.execute(f"SET LOCAL lock_timeout = '100 ms'; {statement}")
                return
            except errors.LockNotAvailable:
                time.sleep(0.1)

    def run(self) -> Figures:
        with self.db.connect() as connection, ThreadPoolExecutor() as pool:
            writers = [pool.submit(self.write) for _ in range(2)]
            try:
                start = time.perf_counter()
                connection.execute(CREATE)
                self.move_writers(self.STREAM)
                connection.execute(LEARN)
                self.briefly(connection, "DROP INDEX btree")
                time.sleep(1)
                if self.goes_back:
                    connection.execute(BUILD_INDEX)
                    self.move_writers(self.ON_CONFLICT)
                    self.briefly(connection, "SELECT advisory_ingest.drop_stream('bench')")
                seconds = time.perf_counter() - start
            finally:
                self.is_done.set()
            slowest = max(writer.result() for writer in writers)
            expected = self.old_rows + (next(self.firsts) - self.old_rows) * 9 // 10
            if connection.value("SELECT count(*) FROM events") != expected:
                raise RuntimeError("events were lost or doubled")
        return {SLOWEST: 1000 * slowest, SECONDS: seconds}


def switch(count: int, label: str, goes_back: bool) -> Measurement:
    back = " and back" * goes_back
    return Measurement(
        name=f"running/switch-{label}",
        title=f"From a unique index on {label} rows to a stream{back}, beside writers",
        suite="scale",
        inputs=filled_table(count),
        ours=Side(
            "the steps",
            lambda db: Switch(db, count, goes_back).run(),
            setup=f"SELECT advisory_ingest.drop_stream('bench', true); {BUILD_INDEX}",
        ),
        targets=[at_most(SLOWEST, 250)],
    )


def forget_between(count: int) -> Timing:
    return Timing(
        name="running/forget-between",
        title="`forget_between`, all of 10M keys",
        suite="scale",
        inputs=f"""SELECT advisory_ingest.create_stream('bench', key_type => 'uuid');
            SELECT cardinality(claim_batch({numbered(UUID, "n * 10000::bigint", 10_000)}, 'bench'))
            FROM generate_series(0, {count // 10_000 - 1}) n""",
        max_rounds=1,
        rows=count,
        ours=Side(
            "`forget_between`",
            "SELECT advisory_ingest.forget_between('-infinity', 'infinity', 'bench')",
            check=f"SELECT count(*) = 0 FROM {LOG}",
        ),
        targets=[at_most(PEAK_MEMORY, 32)],
    )


def redrive(count: int) -> Timing:
    return Timing(
        name="running/redrive",
        title="`redrive`, 1M rejects of which 1% fail again",
        suite="scale",
        inputs=f"""CREATE TABLE events (key uuid, n int CHECK (n % 100 > 0));
            SELECT advisory_ingest.create_stream('bench', 'events', '{{key}}', on_error => 'reject');
            INSERT INTO advisory_ingest.bench_rejects
            SELECT clock_timestamp(), 1, NULL, json_build_object('key', {UUID.expression}, 'n', i),
                   '23514', 'no partition', NULL, 'object'
            FROM generate_series(1::bigint, {count}) i""",
        max_rounds=1,
        rows=count,
        ours=Side(
            "`redrive`",
            "SELECT advisory_ingest.redrive('bench')",
            check=f"SELECT count(*) = {count - count // 100} FROM events",
        ),
        targets=[at_most(PEAK_MEMORY, 32)],
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    yield learn(size(10_000_000), "10M")
    yield learn(size(10_000_000), "10M-ascending", SERIAL)
    yield replace(learn(size(100_000_000), "100M"), max_rounds=1)
    yield look_up(size(1_000_000), "1M", size)
    yield look_up(size(100_000_000), "100M", size)
    yield switch(size(10_000_000), "10M", goes_back=True)
    # It is the last to use its table, and leaves more rows there.
    yield replace(switch(size(100_000_000), "100M", goes_back=False), keep=True, max_rounds=1)
    yield forget_between(size(10_000_000))
    yield redrive(size(1_000_000))
