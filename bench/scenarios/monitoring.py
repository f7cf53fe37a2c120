"""What watching a load costs it."""

from collections.abc import Iterator
from dataclasses import replace

from ..model import Load, Scenario, Side, Size, faster

SAMPLING = "SELECT count(*) FROM advisory_ingest.sample_waits()"

HOT_ROW = Side(
    "not watched",
    "INSERT INTO hits VALUES (1, 1) ON CONFLICT (page) DO UPDATE SET hits = hits.hits + 1",
    setup="CREATE TABLE hits (page int PRIMARY KEY, hits bigint)",
    check="SELECT hits = :rows FROM hits",
)
INSERTS = Side(
    "not watched",
    "INSERT INTO visits VALUES (:n)",
    setup="CREATE TABLE visits (id bigint PRIMARY KEY)",
    check="SELECT count(*) = :rows FROM visits",
)


def watched(size: Size, name: str, what: str, load: Side) -> Load:
    return Load(
        name=f"monitoring/{name}",
        title=f"{what} from 16 clients, under `sample_waits`",
        clients=16,
        seconds=size(10),
        ours=replace(load, label="under `sample_waits`", beside=SAMPLING),
        peer=load,
        targets=[faster(0.98)],
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    yield watched(size, "hot-row", "Upserts of one row", HOT_ROW)
    yield replace(watched(size, "inserts", "Inserts", INSERTS), suite="sweep")
