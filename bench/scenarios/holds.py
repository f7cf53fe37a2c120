"""Holds, beside a row of stock, a table of holds and a sweeper."""

from collections.abc import Iterator
from typing import Any

from ..inputs import whole_rounds
from ..model import FAILURES, SECONDS, Load, Scenario, Side, Size, Timing, at_most, faster
from .counters import NTH_REQUEST, PLENTY, REQUEST, create_counter

PEER = "`UPDATE stock`, holds and a sweeper"
SOLD = "sold"
SWEEP = """
    WITH expired AS (DELETE FROM holds WHERE expires_at <= now() RETURNING product, amount)
    UPDATE stock SET n = n + units
    FROM (SELECT product, sum(amount) FROM expired GROUP BY 1) e (product, units)
    WHERE stock.product = e.product"""


def our_stock(units: int) -> str:
    return f"""{create_counter("bounded => true")}
        SELECT sharded_incr(1, gen_random_uuid(), {units}, 'bench');"""


def plain_stock(units: int) -> str:
    """A confirmed hold stays, without a deadline, so that a retry takes nothing."""
    return f"""
        CREATE TABLE stock (product bigint PRIMARY KEY, n bigint) WITH (fillfactor = 70);
        CREATE TABLE holds (request uuid PRIMARY KEY, product bigint, amount bigint,
                            expires_at timestamptz);
        CREATE INDEX ON holds (expires_at) WHERE expires_at IS NOT NULL;
        INSERT INTO stock VALUES (1, {units});"""


def plain_hold(request: str, span: str) -> str:
    return f"""WITH taken AS (UPDATE stock SET n = n - 1 WHERE product = 1 AND n > 0
                           AND NOT EXISTS (SELECT FROM holds WHERE request = {request}) RETURNING 1),
             held AS (INSERT INTO holds SELECT {request}, 1, 1, now() + '{span}' FROM taken RETURNING 1)
        SELECT count(*) AS held FROM held"""


def sale(buyers: int, units: int, span: str, payers: int, **fields: Any) -> Load:
    """Of every two buyers who get a hold, `payers` confirm it."""

    def script(hold: str, confirm: str) -> str:
        return f"{hold} \\gset\n\\if :held = 1 AND random(1, 2) <= {payers}\n{confirm};\n\\endif"

    our_sales = f"""SELECT {units} - value - (SELECT count(*) FROM advisory_ingest.bench_holds)
                    FROM advisory_ingest.bench_totals"""
    plain_sales = "SELECT count(*) FROM holds WHERE expires_at IS NULL"
    expected = "= :rows" if payers == 2 else f"BETWEEN 1 AND {units}"
    return Load(
        ours=Side(
            "`sharded_take`, `sharded_confirm`",
            script(
                f"SELECT (sharded_take(1, {REQUEST}, 1, 'bench', '{span}') = 'taken')::int AS held",
                f"SELECT sharded_confirm(1, {REQUEST}, 'bench')",
            ),
            setup=our_stock(units),
            check=f"SELECT ({our_sales}) {expected}",
            figures={SOLD: our_sales},
        ),
        peer=Side(
            PEER,
            script(
                plain_hold(REQUEST, span),
                f"UPDATE holds SET expires_at = NULL WHERE request = {REQUEST} AND expires_at > now()",
            ),
            setup=plain_stock(units),
            check=f"SELECT ({plain_sales}) {expected}",
            figures={SOLD: plain_sales},
            beside=f"SELECT pg_sleep(0.1); COMMIT; {SWEEP}",
        ),
        clients=64,
        transactions=whole_rounds(buyers, 64),
        **fields,
    )


def hold_all(holds: int, span: str) -> str:
    return f"""{our_stock(holds)}
        SELECT count(sharded_take(1, {NTH_REQUEST}, 1, 'bench', {span}))
        FROM generate_series(1, {holds}) AS i;"""


def scenarios(size: Size) -> Iterator[Scenario]:
    buyers, holds, reads = size(24_000), size(100_000), size(200_000)
    yield sale(
        buyers,
        PLENTY,
        "10 min",
        payers=2,
        name="holds/confirm",
        title="Hold, then confirm, 64 clients",
        targets=[faster(3), at_most(FAILURES, 0)],
    )
    yield sale(
        buyers,
        buyers * 2 // 5,
        "250 ms",
        payers=1,
        name="holds/scarce",
        title="The same; half abandon, and the stock runs out",
        targets=[faster(2), at_most(FAILURES, 0)],
    )

    read = f"""DO $$ DECLARE total bigint; BEGIN
        FOR i IN 1..{reads} LOOP total := sharded_value(1, 'bench'); END LOOP; END $$"""
    tidy = "VACUUM advisory_ingest.counter_bench_shards, advisory_ingest.counter_bench_held"
    yield Timing(
        name="holds/value",
        title=f"`sharded_value` with {holds:,} open holds; the peer has none",
        ours=Side("with holds", read, setup=hold_all(holds, "'1 h'") + tidy),
        peer=Side("with none", read, setup=our_stock(holds) + tidy),
        rows=reads,
        targets=[faster(0.5)],
    )

    # All have one deadline, so that none is returned while the others are made.
    deadline = f"statement_timestamp() + '{1 + holds // 20_000} s' - clock_timestamp()"
    yield Timing(
        name="holds/expired",
        title=f"The first take after {holds:,} holds have expired",
        inputs=f"""{hold_all(holds, deadline)} {plain_stock(0)}
            INSERT INTO holds SELECT {NTH_REQUEST}, 1, 1, now() FROM generate_series(1, {holds}) AS i;
            SELECT pg_sleep_until(max(expires_at)) FROM advisory_ingest.bench_holds""",
        ours=Side(
            "`sharded_take`",
            "SELECT sharded_take(1, gen_random_uuid(), 1, 'bench')",
            check=f"SELECT sharded_value(1, 'bench') = {holds - 1}",
        ),
        peer=Side(
            PEER,
            f"{SWEEP}; {plain_hold('md5(0::text)::uuid', '10 min')}",
            check=f"SELECT n = {holds - 1} FROM stock",
        ),
        targets=[at_most(SECONDS, 0.05)],
    )
