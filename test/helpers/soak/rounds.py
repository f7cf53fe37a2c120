"""Each round puts load on a primary with a synchronous standby, causes one fault, and audits."""

import collections
import contextlib
import functools
import itertools
import os
import random
import signal
import threading

from pgcluster import in_thread, wait_until

from .breakpoint import Breakpoint
from .client import Client
from .disk import Disk
from .model import SCHEMA, Model

CLIENTS = 4
KEYS_PER_ROUND = 2000
# Enough for several splits of a new index.
BULK_KEYS = 25_000

# A function that each step of a ledger's upkeep calls, and that a load of new keys otherwise does not.
STEPS = {
    "the opening of a block": "BlockSet::add",
    "the start of a seal": "Tail::count",
    "a survey": "LogReader::key_count",
    "a seal's copy": "Tail::read",
    "a purge": "Tail::remove_epoch",
    "the writing of a run": "RunStore::append_page",
    "a merge": "RunStore::read_locked",
    "a publication": "Directory::publish",
    "a drop": "Directory::drop",
    "the filling of a filter": "RunStore::read",
}

SETTINGS = {
    "advisory_ingest.seal_after": "128kB",
    "wal_consistency_checking": "generic",
    "synchronous_standby_names": "*",
    "deadlock_timeout": "20ms",
    "restart_after_crash": "off",
    "shared_buffers": "16MB",
    "autovacuum_naptime": "1s",
    "wal_keep_size": "128MB",
    "wal_retrieve_retry_interval": "20ms",
}


class Soak(contextlib.ExitStack):
    def __init__(self, new_cluster, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.model = Model()
        self.figures = collections.Counter()
        self.receipts = itertools.count(1)
        self.keys = range(0)
        self.clients = []
        self.disks = {}
        self.steps = collections.defaultdict(
            lambda: itertools.cycle(self.random.sample(list(STEPS), len(STEPS)))
        )

        initdb = ["--data-checksums", "--wal-segsize=1"]
        self.primary = self._start_on_a_disk(new_cluster(SETTINGS, initdb=initdb, start=False))
        self.standby = self._start_on_a_disk(new_cluster(standby_of=self.primary, start=False))
        self.primary.create_database().execute(SCHEMA)

    def _start_on_a_disk(self, cluster):
        self.disks[cluster] = self.enter_context(contextlib.closing(Disk(cluster)))
        self.callback(cluster.stop, "immediate")
        cluster.start()
        return cluster

    @property
    def db(self):
        return self.primary.database("test")

    def faults(self):
        """Every kind once, in a random order."""
        faults = [
            self.cancel_and_terminate,
            self.kill,
            self.kill_in_a_split,
            self.kill_in_a_rebuild,
            self.interrupt_a_split,
            self.kill_in_a_step,
            self.interrupt_a_step,
            self.fill_the_disk_in_a_step,
            self.fail_over_in_a_step,
            self.fill_the_disk,
            self.fail_over,
            self.switch_over,
        ]
        return self.random.sample(faults, len(faults))

    def run_round(self, fault):
        self.keys = range(self.keys.stop, self.keys.stop + KEYS_PER_ROUND)
        fault()
        self.figures["rounds"] += 1
        # A commit whose wait for the standby was cut short counts only once it has arrived there.
        self.standby.catch_up_with(self.primary)
        with self.db.connect() as conn:
            self._settle(conn)
            self.model.audit(conn, self.keys.start)
            old_keys = self.random.sample(range(self.keys.stop), 500)
            self.model.replay(conn, list({*self.keys, *old_keys}))
        assert self.primary.new_faults() + self.standby.new_faults() == []

    def finish(self):
        with self.db.connect() as conn:
            self.model.audit(conn, 0)
            for start in range(0, self.keys.stop, 50_000):
                self.model.replay(conn, list(range(self.keys.stop)[start : start + 50_000]))
        self.figures["keys accepted"] += sum(map(len, self.model.winners.values()))

    def _settle(self, conn):
        """Finds out which transactions committed, and tells the model."""
        transactions = [t for client in self.clients for t in client.transactions]
        query = "SELECT id FROM receipts WHERE id = ANY (%s)"
        committed = set(conn.column(query, [[t.receipt for t in transactions]]))
        for t in transactions:
            if t.outcome != "in doubt":
                assert (t.receipt in committed) == (t.outcome == "acknowledged"), t.outcome
            self.figures[f"transactions {t.outcome}"] += 1
        self.model.apply([t for t in transactions if t.receipt in committed])
        for sqlstate in (error for client in self.clients for error in client.errors):
            self.figures[f"errors: {sqlstate or 'no connection'}"] += 1
        self.clients = []

    # Load

    def _new_client(self):
        self.clients.append(Client(self.db, self.random.random(), self.keys, self.receipts))
        return self.clients[-1]

    @contextlib.contextmanager
    def _load(self):
        stop = threading.Event()
        self._threads = [in_thread(self._new_client().run, stop) for _ in range(CLIENTS)]
        try:
            yield
        finally:
            stop.set()
        for thread in self._threads:
            thread.result()
        self.primary.close_connections()

    def _let_clients_work(self, at_most=120):
        def attempts():
            for thread in self._threads:
                if thread.done():
                    thread.result()
            return sum(len(client.transactions) + len(client.errors) for client in self.clients)

        goal = attempts() + self.random.randint(at_most // 4, at_most)
        wait_until(lambda: attempts() >= goal, "the clients to make progress")

    def _crash(self):
        self.primary.crash()
        self.figures["kills"] += 1

    def _renew_young_stream(self):
        """An index splits ever more rarely as it grows, so the faults that need a split start anew."""
        self.db.execute(
            """SELECT advisory_ingest.drop_stream('young');
               SELECT advisory_ingest.create_stream('young', key_type => 'bigint')"""
        )
        self.figures["keys accepted"] += len(self.model.winners["young"])
        self.model.winners["young"].clear()

    def _send_bulk(self, client):
        """The keys are negative, so that no other client waits for them."""
        for start in range(-BULK_KEYS, 0, 5000):
            step = functools.partial(client.claim, "young", list(range(start, start + 5000)))
            client.attempt(lambda: client.transact([step]))

    def _breakpoint(self, client, function, **options):
        client.connect().execute("LOAD 'advisory_ingest'")
        return Breakpoint(client.conn, function, **options)

    @contextlib.contextmanager
    def _in_a_split(self, figure):
        """Yields the pid of a backend that is stopped somewhere in a split, beside other clients."""
        self._renew_young_stream()
        client = self._new_client()
        pid = client.connect().pid
        client.conn.execute("SET advisory_ingest.seal_after = '24MB'")
        with self._breakpoint(
            client, "Group::split", instructions=self.random.randrange(150)
        ) as point:
            with self._load():
                sender = in_thread(self._send_bulk, client)
                self.figures[figure] += point.wait()
                yield pid
                point.release()
                sender.result()

    def _keep_upkeep_busy(self, client, done):
        """Half of the batches roll back, which leaves runs for the vacuum to drop."""
        for number in itertools.count(1):
            keys = list(range(-3000 * number, -3000 * (number - 1)))
            client.random.shuffle(keys)
            step = functools.partial(client.claim, "young", keys)
            client.attempt(lambda: client.transact([step], commit=number % 4 < 2))
            client.attempt(lambda: client.conn.execute("VACUUM advisory_ingest.stream_young_log"))
            if done.is_set():
                return

    @contextlib.contextmanager
    def _in_a_step(self, fault):
        """Yields the pid of a backend that is stopped in the next kind of step for that fault."""
        name = next(self.steps[fault])
        self._renew_young_stream()
        client, done = self._new_client(), threading.Event()
        pid = client.connect().pid
        client.conn.execute("SET advisory_ingest.seal_after = '8kB'")
        options = {"skip": self.random.randrange(3), "instructions": self.random.randrange(40)}
        with self._breakpoint(client, STEPS[name], **options) as point, self._load():
            sender = in_thread(self._keep_upkeep_busy, client, done)
            point.wait()
            self.figures[f"{fault} inside {name}"] += 1
            done.set()
            yield pid
            point.release()
            sender.result()

    def _go_on_after_a_full_disk(self, log):
        """With no room for WAL the server aborts. Otherwise it goes on with the index that it has."""
        self.figures["full disks"] += 1
        if "PANIC" in log:
            self.figures["full disks that stopped the server"] += 1
            self.primary.stop("immediate")
            self.primary.expect_fault("terminated by signal 6")
            self.primary.start()

    # Faults

    def cancel_and_terminate(self):
        victims = (
            "SELECT pid FROM pg_stat_activity WHERE application_name = 'soak' AND state = 'active'"
        )
        with self._load(), self.db.connect() as admin:
            for _ in range(30):
                self._let_clients_work(8)
                verb = self.random.choice(["cancel", "terminate"])
                signalled = admin.column(
                    f"SELECT pg_{verb}_backend(pid) FROM ({victims} LIMIT 1) v"
                )
                self.figures[f"signals to {verb}"] += sum(signalled)

    def kill(self):
        with self._load():
            self._let_clients_work()
            self._crash()
        self.primary.start()
        with self._load():
            self._let_clients_work(40)

    def kill_in_a_split(self):
        with self._in_a_split("kills inside a split"):
            self._crash()
        self.primary.start()

    def interrupt_a_split(self):
        with self._in_a_split("signals inside a split") as pid:
            os.kill(pid, self.random.choice([signal.SIGINT, signal.SIGTERM]))

    def kill_in_a_step(self):
        with self._in_a_step("kills"):
            self._crash()
        self.primary.start()

    def interrupt_a_step(self):
        with self._in_a_step("signals") as pid:
            os.kill(pid, self.random.choice([signal.SIGINT, signal.SIGTERM]))

    def fill_the_disk_in_a_step(self):
        disk, logged = self.disks[self.primary], len(self.primary.log())
        with self._in_a_step("full disks"):
            disk.leave_free(0)
        disk.make_room()
        self._go_on_after_a_full_disk(self.primary.log()[logged:])

    def fail_over_in_a_step(self):
        with self._in_a_step("failovers"):
            self._crash()
        self._swap_roles(rewind=True)
        self.figures["failovers"] += 1

    def kill_in_a_rebuild(self):
        with self._load():
            self._send_bulk(self._new_client())
            self._crash()
        self.primary.start()

        client = self._new_client()
        step = functools.partial(client.claim, "young", [-1])
        # The rebuild of the runs writes at least four here. That of the tail can be over at once.
        function, skip = "RunFilter::create", 0
        if self.random.random() < 0.5:
            self.db.execute("REINDEX TABLE advisory_ingest.stream_young_log")
            function, skip = "Directory::plan_run", self.random.randrange(4)
        with self._breakpoint(client, function, skip=skip) as point:
            sender = in_thread(client.attempt, lambda: client.transact([step]))
            point.wait()
            state = "SELECT state FROM advisory_ingest.streams WHERE name = 'young'"
            self.figures["kills inside a rebuild"] += self.db.value(state) == "rebuilding"
            with self._load():
                self._let_clients_work(4)
                self._crash()
                point.release()
                sender.result()
        self.primary.start()

    def fill_the_disk(self):
        self._renew_young_stream()
        disk, logged = self.disks[self.primary], len(self.primary.log())
        index = self.db.value(
            "SELECT pg_relation_filepath('advisory_ingest.stream_young_pages_idx')"
        )
        room = self.random.randrange(16, 400) * 1024

        def is_full():
            disk.leave_free(room)  # again, as checkpoints and vacuum free space
            return "No space left" in self.primary.log()[logged:]

        disk.leave_free(room)
        with self._load():
            self._send_bulk(self._new_client())
            wait_until(is_full, "the disk to fill")
            self._let_clients_work(40)
            disk.make_room()
        log = self.primary.log()[logged:]
        self.figures["full disks that stopped an index from growing"] += f'"{index}"' in log
        self._go_on_after_a_full_disk(log)

    def fail_over(self):
        with self._load():
            self._let_clients_work()
            self._crash()
        self._swap_roles(rewind=True)
        self.figures["failovers"] += 1

    def switch_over(self):
        with self._load():
            self._let_clients_work()
            self.primary.stop()
        self._swap_roles(rewind=False)
        self.figures["switchovers"] += 1

    def _swap_roles(self, rewind):
        self.primary, self.standby = self.standby, self.primary
        self.primary.promote()
        # Until its first checkpoint, a promoted server leaves out page images that a replay from the
        # other's last checkpoint would need. After pg_rewind, wal_consistency_checking can so meet a
        # page of zeros in a relation that is dropped later, and fail. It does on a plain table too.
        self.db.execute("CHECKPOINT")
        self.standby.follow(self.primary, rewind=rewind)
        with self._load():
            self._let_clients_work(40)
