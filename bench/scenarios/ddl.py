"""What the extension costs the DDL of tables that it has nothing to do with."""

import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator

from pgcluster import Connection, Database
from pgcluster.cluster import server_account

from ..model import Figures, Measurement, Scenario, Side, Size, at_most

TABLES = """
CREATE TABLE plain (id int, note varchar(10));
CREATE TABLE parent (id int) PARTITION BY LIST (id);
CREATE TABLE part PARTITION OF parent FOR VALUES IN (1)"""

COMMANDS = {
    "tables": (
        "`CREATE TABLE` with a primary key, and `DROP TABLE`",
        "CREATE TABLE made (id int PRIMARY KEY, note text); DROP TABLE made",
    ),
    "temporary": (
        "`CREATE TEMP TABLE` and `DROP TABLE`",
        "CREATE TEMP TABLE made (id int); DROP TABLE made",
    ),
    "columns": (
        "`ALTER TABLE`: a column's name, type and default",
        """ALTER TABLE plain RENAME note TO remark; ALTER TABLE plain ALTER remark TYPE varchar(10);
           ALTER TABLE plain ALTER remark SET DEFAULT 'none'; ALTER TABLE plain RENAME remark TO note""",
    ),
    "partitions": (
        "`DETACH PARTITION` and `ATTACH PARTITION`",
        """ALTER TABLE parent DETACH PARTITION part;
           ALTER TABLE parent ATTACH PARTITION part FOR VALUES IN (1)""",
    ),
    "indexes": (
        "`CREATE INDEX` and `DROP INDEX`",
        "CREATE INDEX made ON plain (id); DROP INDEX made",
    ),
}


RATIO = "ratio of times"
WITH_COMMIT = "with the commit"


def run_once(connection: Connection, commands: str) -> tuple[float, float]:
    """The seconds until the last command's end, and until the commit's."""
    with connection.transaction():
        start = time.perf_counter()
        for command in commands.split(";"):
            connection.execute(command, prepare=False)
        before_commit = time.perf_counter() - start
    return before_commit, time.perf_counter() - start


@contextlib.contextmanager
def tablespace_in_memory(db: Database) -> Iterator[None]:
    """On disk, the time to make a file differs between directories by more than we measure."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        if account := server_account():
            os.chown(directory, account["user"], account["group"])
        db.execute(f"CREATE TABLESPACE memory LOCATION '{directory}'")
        yield
        db.execute("DROP TABLESPACE memory")


def beside_a_bare_database(commands: str, repeats: int, db: Database) -> Figures:
    """The two take turns, since the difference is less than the machine's drift."""
    bare = db.cluster.create_database("bare", extension=False)
    with tablespace_in_memory(db), db.connect() as ours, bare.connect() as peer:
        for connection in (ours, peer):
            connection.execute(TABLES)
            connection.execute("VACUUM ANALYZE")
            connection.execute("SET default_tablespace = memory; SET temp_tablespaces = memory")
        turns = [run_once(ours, commands) + run_once(peer, commands) for _ in range(repeats)]
    db.cluster.database().execute("DROP DATABASE bare (FORCE)")
    medians: list[float] = [statistics.median(times) for times in zip(*turns)]
    with_streams, committed, without, committed_without = medians
    return {
        RATIO: with_streams / without,
        WITH_COMMIT: committed / committed_without,
        "µs": with_streams * 1e6,
        "µs with none": without * 1e6,
    }


def scenarios(size: Size) -> Iterator[Scenario]:
    streams = rf"""
        SELECT format('CREATE TABLE t%1$s (k int);
                       SELECT advisory_ingest.create_stream(''s%1$s'', ''t%1$s'', ''{{k}}'')', n)
        FROM generate_series(1, {size(1000)}) n \gexec
    """
    for name, (title, commands) in COMMANDS.items():
        work = functools.partial(beside_a_bare_database, commands, size(300))
        yield Measurement(
            name=f"ddl/{name}",
            title=title,
            inputs=streams,
            ours=Side("with 1,000 streams", work),
            targets=[at_most(RATIO, 1.1), at_most(WITH_COMMIT, 1.1)],
            suite="sweep",
        )
