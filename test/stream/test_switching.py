"""The steps of docs/switching.md, taken from the page, while writers send events twice over."""

import itertools
import random

from psycopg import errors

from doc_examples import code_blocks
from ledgers import repeating
from pgcluster import CHECKOUT, wait_until

TABLE, _, CREATE, _, LEARN, DROP_INDEX, BUILD_INDEX, DROP_STREAM = code_blocks(
    CHECKOUT / "docs" / "switching.md", "sql"
)
ON_CONFLICT = """WITH new AS (INSERT INTO payments SELECT unnest(%s::bigint[]), '{}'
                              ON CONFLICT (id) DO NOTHING RETURNING id) SELECT id FROM new"""
STREAM = """SELECT id FROM (SELECT %s::bigint[]) sent (ids), unnest(
                ids, ingest_batch(ids, array_fill('{}'::text, ARRAY[cardinality(ids)]), 'payments')
            ) AS answers (id, is_new) WHERE is_new"""
OLD_ROWS = 200_000


class Writer:
    def __init__(self, db, seed, numbers):
        self.conn, self.chance, self.numbers = db.connect(user="app"), random.Random(seed), numbers
        self.statement, self.calls, self.stored = ON_CONFLICT, 0, []

    def send(self):
        """New events, some that another writer may be sending too, and some of any age."""
        new = [next(self.numbers) for _ in range(10)]
        again = [self.chance.randint(first, new[-1]) for first in (1, new[-1] - 40) for _ in range(5)]
        # In order, or ON CONFLICT would deadlock.
        self.stored += self.conn.column(self.statement, [sorted(new + again)])
        self.calls += 1

    def go_on(self):
        calls = self.calls
        wait_until(lambda: self.calls > calls + 20, "a writer", timeout=20)


def test_there_and_back(db, conn):
    conn.execute(TABLE)
    conn.execute(f"INSERT INTO payments SELECT generate_series(1, {OLD_ROWS})")
    conn.execute("SET maintenance_work_mem = '1MB'; SET advisory_ingest.seal_after = '1MB'")
    numbers = itertools.count(OLD_ROWS + 1)
    writers = [Writer(db, seed, numbers) for seed in range(3)]

    def run(step):
        while True:
            try:
                conn.execute(step)
                break
            except errors.LockNotAvailable:
                conn.execute("ROLLBACK")
        for writer in writers:
            writer.go_on()

    def move(statement):
        for writer in writers:
            writer.statement = statement
            writer.go_on()

    with repeating(*(writer.send for writer in writers)):
        run(CREATE)
        move(STREAM)
        run(LEARN)
        run(DROP_INDEX)
        assert conn.rows("SELECT FROM pg_index WHERE indrelid = 'payments'::regclass") == []
        run(BUILD_INDEX)
        move(ON_CONFLICT)
        run(DROP_STREAM)

    end = next(numbers)
    assert conn.column("SELECT id FROM payments ORDER BY id") == list(range(1, end))
    assert sorted(id for writer in writers for id in writer.stored) == list(range(OLD_ROWS + 1, end))
