"""Writers that race for the same keys while another tool works on their table."""

import itertools
import random

import psycopg

from ledgers import repeating
from pgcluster import wait_until

SETTINGS = {"deadlock_timeout": "50ms", "fsync": "off"}


def despite_deadlocks(action, *arguments):
    """A tool that locks partitions one after another can deadlock with any writer."""
    while True:
        try:
            return action(*arguments)
        except psycopg.Error as error:
            if "deadlock detected" not in str(error):  # pg_partman raises it anew, as P0001
                raise


class Racers:
    """write(conn, keys, random) stores what it can of the keys, and returns those that it stored.
    Most keys are new, and each is sent several times; some are from long before."""

    def __init__(self, db, write):
        self.db, self.write = db, write
        self.stored = []
        self._front = itertools.count(0, 3)

    def running(self):
        return repeating(*(self._writer(seed) for seed in range(3)))

    def wait_for_more(self):
        before = len(self.stored)
        wait_until(lambda: len(self.stored) > before + 50, "the writers to go on")

    def _writer(self, seed):
        conn, generator = self.db.connect(), random.Random(seed)

        def write():
            front = next(self._front)
            keys = {*generator.sample(range(front, front + 20), 8), generator.randrange(front + 1)}
            self.stored.extend(despite_deadlocks(self.write, conn, sorted(keys), generator))

        return write
