"""Key locks, beside advisory locks taken in SQL."""

from collections.abc import Iterator
from dataclasses import replace

from ..inputs import TEXT, batches, whole_rounds
from ..model import Load, Scenario, Side, Size, faster

BATCHES = 64
BATCH = f"FROM batches WHERE n = :n % {BATCHES}"

# A stock lock table overflows at a few times this, so a user would let keys share locks.
MOST_LOCKS = 1024

ROW_BY_ROW = Side(
    "the same, ordered by key, a result row each",
    f"SELECT pg_advisory_xact_lock(hashtext(k)) FROM unnest((SELECT keys {BATCH})) k ORDER BY k",
)


def hash_of_key(keys: int) -> str:
    return "hashtext(k)" if keys <= MOST_LOCKS else f"hashtext(k) & {MOST_LOCKS - 1}"


def in_sql(keys: int, waits: bool) -> Side:
    distinct = "" if keys <= MOST_LOCKS else "DISTINCT "
    hashes = f"SELECT {distinct}{hash_of_key(keys)} AS h FROM unnest(keys) k"
    if waits:
        label = f"sorted `pg_advisory_xact_lock({hash_of_key(keys)})`"
        locks = f"SELECT count(pg_advisory_xact_lock(h)) FROM ({hashes} ORDER BY h) hashes"
    else:
        label = f"`pg_try_advisory_xact_lock({hash_of_key(keys)})`"
        locks = f"SELECT bool_and(pg_try_advisory_xact_lock(h)) FROM ({hashes}) hashes"
    return Side(label, f"SELECT ({locks}) {BATCH}")


def locking(size: Size, function: str, keys: int, clients: int = 1) -> Load:
    return Load(
        name=f"key-locks/{function}-{keys}" + (f"-{clients}-clients" if clients > 1 else ""),
        title=f"`{function}`, {keys:,} a call" + (f", {clients} clients" if clients > 1 else ""),
        suite="sweep",
        inputs=batches(BATCHES, keys, keys=TEXT.expression),
        clients=clients,
        transactions=whole_rounds(size(min(50_000, 5_000_000 // keys)), clients),
        rows_per_transaction=keys,
        ours=Side(f"`{function}`", f"SELECT {function}(keys) {BATCH}"),
        peer=in_sql(keys, waits=function == "lock_keys"),
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    for function in ("lock_keys", "try_lock_keys"):
        for keys in (1, 10, 100, 1000, 10_000, 100_000):
            load = locking(size, function, keys)
            is_headline = (function, keys) == ("lock_keys", 1000)
            if is_headline:
                load = replace(load, suite="default", targets=[faster(1.5)], others=[ROW_BY_ROW])
            yield load
    for clients in (2, 4):
        yield locking(size, "lock_keys", 1000, clients)
