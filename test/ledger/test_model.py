"""A seeded model of a stream whose tail is so short that it seals, merges and drops all the time.

MODEL_SEED and MODEL_STEPS choose another or a longer run.
"""

import collections
import os
import random

import pytest

from ledgers import INDEX, LOG, QUICK_RECOVERY, RUNS, create, layout, problems

SEED = int(os.environ.get("MODEL_SEED", 1))
STEPS = int(os.environ.get("MODEL_STEPS", 4000))
SETTINGS = {
    **QUICK_RECOVERY,
    "advisory_ingest.seal_after": "8kB",
    "autovacuum": "off",
    "shared_buffers": "4MB",
}


class Model:
    """The log is the truth, so the model is the log: which keys each call has put there."""

    def __init__(self, cluster, padding):
        self.cluster, self.db = cluster, cluster.create_database()
        self.conn = self.db.connect()
        self.random = random.Random(SEED)
        self.padding = padding
        self.known = {}  # key: the number of the mark before which it was claimed
        self.marks = []  # times
        self.next_key = 0
        self.totals, self.seen = collections.Counter(), collections.Counter()
        self.crashes = collections.Counter()
        create(self.conn, "key_type => 'text'")

    def some_keys(self):
        """New keys rise, so that runs have narrow bounds, unless the batch also has old ones."""
        count = self.random.choice([1, 1, 20, 150, 400])
        low = max(0, self.next_key - self.random.choice([0, 0, 500, 30_000]))
        self.next_key += count
        first = self.random.randrange(low, self.next_key - count + 1)
        if self.random.random() < 0.5:
            return list(range(first, first + count))
        return self.random.sample(range(low, self.next_key), count)

    def call(self, function, keys):
        texts = (
            f"ARRAY(SELECT to_char(k, 'FM00000000') || repeat('x', {self.padding})"
            " FROM unnest(%s::int[]) k)"
        )
        return self.conn.value(f"SELECT {function}({texts}, 's')", [str(keys).translate(BRACES)])

    def check_claim(self):
        keys = self.some_keys()
        assert self.call("claim_batch", keys) == [key not in self.known for key in keys]
        return keys

    def claim(self):
        for key in self.check_claim():
            self.known.setdefault(key, len(self.marks))

    def claim_and_roll_back(self):
        with self.conn.transaction(force_rollback=True):
            self.check_claim()

    def forget(self):
        keys = self.some_keys()
        known = sum(self.known.pop(key, None) is not None for key in keys)
        assert self.call("advisory_ingest.forget", keys) == known

    def expire(self):
        """Deletes the oldest rows, as `remember` would, and lets vacuum reuse their space."""
        self.marks.append(self.conn.value("SELECT clock_timestamp()"))
        oldest = len(self.marks) - self.random.choice([3, 6, 10])
        if oldest >= 0:
            self.conn.execute(f"DELETE FROM {LOG} WHERE claimed_at < %s", [self.marks[oldest]])
            self.known = {key: mark for key, mark in self.known.items() if mark > oldest}
        self.conn.execute(f"VACUUM (INDEX_CLEANUP {self.random.choice(['on', 'off'])}) {LOG}")

    def crash(self):
        """Goes on until some upkeep is under way. The last call's commit flushes its WAL."""
        wanted = self.random.choice(["survey", "copy", "purge", "merge"])
        for _ in range(100):
            now = layout(self.conn)
            if now.seal_phase == wanted or (wanted == "merge" and now.is_merging):
                self.crashes[wanted] += 1
                break
            self.claim()
        self.cluster.crash()
        self.cluster.start()
        self.conn = self.db.connect()
        self.verify()

    def reindex(self):
        self.count_upkeep()
        self.conn.execute(f"REINDEX INDEX {self.random.choice([INDEX, RUNS])}")
        self.seen.clear()
        self.verify()

    def verify(self):
        assert problems(self.conn) == []

    def count_upkeep(self):
        now = layout(self.conn)
        for name in ("seals", "merges", "drops"):
            self.totals[name] += getattr(now, name) - self.seen[name]
            self.seen[name] = getattr(now, name)

    def run(self, steps):
        weights = {
            self.claim: 750,
            self.claim_and_roll_back: 120,
            self.forget: 80,
            self.expire: 40,
            self.verify: 5,
            self.crash: 2,
            self.reindex: 1,
        }
        self.claim()
        for action in self.random.choices(list(weights), weights.values(), k=steps):
            action()
        self.verify()
        self.count_upkeep()


BRACES = str.maketrans("[]", "{}")


# Long keys make many small runs. Short ones make runs and a filter of many pages.
@pytest.mark.timeout(120 + STEPS // 20)
@pytest.mark.parametrize("padding, steps", [(100, STEPS), (0, STEPS // 3)])
def test_answers_are_those_of_a_set(new_cluster, padding, steps):
    model = Model(new_cluster(SETTINGS), padding)
    model.run(steps)
    print(f"\nSeed {SEED}: {dict(model.totals)}, crashes in {dict(model.crashes)}")
    assert min(model.totals.values()) > steps / 100
