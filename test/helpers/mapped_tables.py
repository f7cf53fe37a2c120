"""A guarded, partitioned table `t`, and what its writers cost."""

import itertools

MAP = "advisory_ingest.key_map_idx"
FILL = "SELECT advisory_ingest.map_guard('t_k')"
GUARD = "SELECT advisory_ingest.guard_unique('t_k', 'skip')"
PROBES = """SELECT sum(pg_stat_get_xact_numscans(member)) FROM advisory_ingest.index_tree('t_k')"""
UNUSED_KEYS = itertools.count(1_000_000)


def create(conn, rows=0, partitions=4, key="k bigint", value="i", index="k"):
    """Rows 1 to `rows` are there before the guard, in all partitions but t0."""
    conn.execute(f"CREATE TABLE t (part int, {key}) PARTITION BY LIST (part)")
    for part in range(partitions):
        conn.execute(f"CREATE TABLE t{part} PARTITION OF t FOR VALUES IN ({part})")
    conn.execute(
        f"""INSERT INTO t SELECT 1 + mod(i, {partitions - 1}), {value} FROM generate_series(1, {rows}) i;
            CREATE INDEX t_k ON t ({index}); {GUARD}; SET synchronous_commit = off"""
    )


def insert(conn, first, last=None, value="i", part=0):
    """Returns how many of the keys were taken for new."""
    keys = f"generate_series({first}, {first if last is None else last}) i"
    return conn.execute(f"INSERT INTO t SELECT {part}, {value} FROM {keys}").rowcount


def probes_for(conn, key=None, value="i"):
    """By default for a key that was never sent, since a rollback leaves its entry in the map."""
    key = key or next(UNUSED_KEYS)
    with conn.transaction(force_rollback=True):
        before = conn.value(PROBES)
        insert(conn, key, value=value)
        return conn.value(PROBES) - before


def size_of_map(conn):
    return conn.value(f"SELECT pg_relation_size('{MAP}')")
