"""Counters, beside an inbox table and an upsert into shard rows, in one statement."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..inputs import batches, whole_rounds
from ..model import (
    FAILURES,
    P99,
    TRANSACTION_WAITS,
    WAL,
    Load,
    Scenario,
    Side,
    Size,
    Timing,
    at_least,
    at_most,
    faster,
    ratio_at_most,
)

HOT = "HOT %"
PLENTY = 10**9
# The request id of transaction :n, and the same for a column i. A client would send it ready-made.
REQUEST = "md5(:n)::uuid"
NTH_REQUEST = "md5(i::text)::uuid"
# Every tenth call repeats the request that its client sent before.
RETRYING = "\\set n CASE WHEN :step % 10 = 0 THEN :n - :clients ELSE :n END\n"

RECIPE_TABLES = """
    CREATE TABLE inbox (request uuid PRIMARY KEY);
    CREATE TABLE shards (product bigint, shard int, value bigint NOT NULL,
                         PRIMARY KEY (product, shard)) WITH (fillfactor = 70);
"""
ADD = "ON CONFLICT (product, shard) DO UPDATE SET value = shards.value + excluded.value"


def create_counter(options: str = "shards => 32") -> str:
    return f"SELECT advisory_ingest.create_counter('bench', 'bigint', 'uuid', {options});"


def hot_share(table: str) -> dict[str, str]:
    share = "coalesce(100.0 * n_tup_hot_upd / nullif(n_tup_upd, 0), 100)"
    return {HOT: f"SELECT {share} FROM pg_stat_user_tables WHERE relname = '{table}'"}


def our_side(function: str, work: str, counted: str = ":rows", shards: int = 32) -> Side:
    return Side(
        f"`{function}`",
        work,
        setup=create_counter(f"shards => {shards}"),
        check=f"SELECT sum(value) = {counted} FROM advisory_ingest.bench_totals",
        figures=hot_share("counter_bench_shards"),
    )


def recipe_side(label: str, work: str, counted: str = ":rows") -> Side:
    return Side(
        label,
        work,
        setup=RECIPE_TABLES,
        check=f"SELECT sum(value) = {counted} FROM shards",
        figures=hot_share("shards"),
    )


def into_inbox(source: str) -> str:
    return f"new AS (INSERT INTO inbox SELECT {source} ON CONFLICT DO NOTHING RETURNING request)"


def recipe(request: str, product: str, shards: int = 32) -> str:
    return f"""WITH {into_inbox(request)}
        INSERT INTO shards SELECT {product}, uuid_hash(request) & {shards - 1}, 1 FROM new {ADD}"""


def recipe_label(shards: int) -> str:
    return "inbox and one row" if shards == 1 else f"inbox and {shards} shard rows"


def increments(
    calls: int,
    clients: int = 64,
    products: int = 1,
    shards: int = 32,
    retries: bool = False,
    pause: bool = False,
    ceiling: bool = False,
    **fields: Any,
) -> Load:
    calls = whole_rounds(calls, clients)
    counted = str(calls - calls // clients // 10 * clients * retries)

    def script(statement: str) -> str:
        choose = f"{RETRYING * retries}\\set product random(1, {products})\n"
        return choose + (f"BEGIN;\n{statement};\n\\sleep 5 ms\nCOMMIT;" if pause else statement)

    call = f"SELECT sharded_incr(:product::bigint, {REQUEST}, 1, 'bench')"
    upsert = recipe(REQUEST, ":product::bigint", shards)
    bare = Side(
        "the ceiling: an `INSERT` with no index and no count",
        script(f"INSERT INTO requests VALUES ({REQUEST})"),
        setup="CREATE TABLE requests (request uuid)",
    )
    return Load(
        ours=our_side("sharded_incr", script(call), counted, shards),
        peer=recipe_side(recipe_label(shards), script(upsert), counted),
        others=[bare] if ceiling else [],
        clients=clients,
        transactions=calls,
        sample_locks=True,
        **fields,
    )


def batch_recipe(label: str, shard: str) -> Side:
    """Both inserts are sorted, or concurrent batches would deadlock."""
    return recipe_side(
        label,
        f"""WITH input AS (SELECT unnest(products) AS product, unnest(requests) AS request
                           FROM batches WHERE n = :n),
                 {into_inbox("request FROM input ORDER BY 1")}
            INSERT INTO shards SELECT product, {shard}, count(*) FROM input JOIN new USING (request)
            GROUP BY 1, 2 ORDER BY 1, 2 {ADD}""",
    )


def batch_increments(
    rows: int, batch: int = 1000, clients: int = 4, products: int = 100, **fields: Any
) -> Load:
    calls = whole_rounds(rows // batch, clients)
    product = f"(hashint8(i) & 2147483647) % {products}::bigint"
    call = "SELECT sharded_incr_batch(products, requests, NULL, 'bench') FROM batches WHERE n = :n"
    return Load(
        inputs=batches(calls, batch, products=product, requests=NTH_REQUEST),
        ours=our_side("sharded_incr_batch", call),
        peer=batch_recipe(recipe_label(32), "uuid_hash(request) & 31"),
        others=[batch_recipe("the same, one shard for each client", ":client_id::int")],
        clients=clients,
        transactions=calls,
        rows_per_transaction=batch,
        sample_locks=True,
        **fields,
    )


def our_stock(function: str, work: str, left: str, products: int = 1, units: int = PLENTY) -> Side:
    return Side(
        f"`{function}`",
        work,
        setup=f"""{create_counter("bounded => true")}
            SELECT count(sharded_incr(p, gen_random_uuid(), {units}, 'bench'))
            FROM generate_series(1, {products}) AS p;""",
        check=f"SELECT sum(value) = {left} FROM advisory_ingest.bench_totals",
        figures=hot_share("counter_bench_shards"),
    )


def plain_stock(work: str, left: str, products: int = 1, units: int = PLENTY) -> Side:
    return Side(
        "inbox and `UPDATE ... WHERE n > 0`",
        work,
        setup=f"""CREATE TABLE inbox (request uuid PRIMARY KEY);
            CREATE TABLE stock (product bigint PRIMARY KEY, n bigint) WITH (fillfactor = 70);
            INSERT INTO stock SELECT generate_series(1, {products}), {units};""",
        check=f"SELECT sum(n) = {left} FROM stock",
        figures=hot_share("stock"),
    )


def plain_take(request: str) -> str:
    return f"""WITH {into_inbox(request)}
        UPDATE stock SET n = n - 1 WHERE product = 1 AND n > 0 AND EXISTS (TABLE new)"""


def takes(calls: int, clients: int = 64, sold_out: bool = False, **fields: Any) -> Load:
    units, left = (0, "0") if sold_out else (PLENTY, f"{PLENTY} - :rows")
    call = f"SELECT sharded_take(1, {REQUEST}, 1, 'bench')"
    return Load(
        ours=our_stock("sharded_take", call, left, units=units),
        peer=plain_stock(plain_take(REQUEST), left, units=units),
        clients=clients,
        transactions=whole_rounds(calls, clients),
        sample_locks=True,
        **fields,
    )


def carts(rows: int, lines: int, clients: int, **fields: Any) -> Load:
    products = max(100, lines)
    choose = f"\\set low random(1, {products - lines + 1})\n\\set high :low + {lines - 1}\n"
    cart = "ARRAY(SELECT generate_series(:low::bigint, :high::bigint))"
    call = f"SELECT sharded_take_all({cart}, {REQUEST}, NULL, 'bench')"
    # Rows are locked in order, or carts would deadlock.
    update = f"""WITH {into_inbox(REQUEST)},
            locked AS (SELECT product FROM stock JOIN unnest({cart}) AS product USING (product)
                       WHERE EXISTS (TABLE new) ORDER BY 1 FOR UPDATE OF stock)
        UPDATE stock SET n = n - 1 FROM locked WHERE stock.product = locked.product AND n > 0"""
    left = f"{products * PLENTY} - :rows"
    return Load(
        ours=our_stock("sharded_take_all", choose + call, left, products),
        peer=plain_stock(choose + update, left, products),
        clients=clients,
        transactions=whole_rounds(rows // lines, clients),
        rows_per_transaction=lines,
        **fields,
    )


def releases(calls: int, clients: int, **fields: Any) -> Load:
    calls = whole_rounds(calls, clients)
    taken = f"generate_series(0::bigint, {calls - 1}) AS i"
    ours = our_stock(
        "sharded_release", f"SELECT sharded_release(1, {REQUEST}, 'bench')", ":rows"
    )
    take_all = f"SELECT count(sharded_take(1, {NTH_REQUEST}, 1, 'bench')) FROM {taken};"
    peer = plain_stock(
        f"""WITH cancelled AS (UPDATE inbox SET held = false
                               WHERE request = {REQUEST} AND held RETURNING 1)
            UPDATE stock SET n = n + 1 WHERE product = 1 AND EXISTS (TABLE cancelled)""",
        ":rows",
        units=0,
    )
    fill_inbox = f"""ALTER TABLE inbox ADD held boolean;
                     INSERT INTO inbox SELECT {NTH_REQUEST}, true FROM {taken}; ANALYZE inbox;"""
    return Load(
        ours=replace(ours, setup=our_stock("", "", "", units=calls).setup + take_all),
        peer=replace(peer, label="inbox and `UPDATE`", setup=peer.setup + fill_inbox),
        clients=clients,
        transactions=calls,
        **fields,
    )


def reads(calls: int, clients: int = 64, **fields: Any) -> Load:
    """Each of 100 products has all its 32 rows, on both sides."""
    rows = "SELECT p, s, 1 FROM generate_series(0, 31) AS s, generate_series(1, 100) AS p"
    choose = "\\set product random(1, 100)\n"
    table = "advisory_ingest.counter_bench_shards"
    return Load(
        ours=Side(
            "`sharded_value`",
            f"{choose}SELECT sharded_value(:product::bigint, 'bench')",
            setup=f"{create_counter()} INSERT INTO {table} {rows}; VACUUM ANALYZE {table}",
            check="SELECT sharded_value(1, 'bench') = 32",
        ),
        peer=Side(
            "`sum`",
            f"{choose}SELECT sum(value) FROM shards WHERE product = :product",
            setup=f"{RECIPE_TABLES} INSERT INTO shards {rows}; VACUUM ANALYZE shards",
        ),
        clients=clients,
        transactions=whole_rounds(calls, clients),
        **fields,
    )


def headline(size: Size) -> Iterator[Scenario]:
    calls = size(64_000)
    sound = [at_most(FAILURES, 0), at_least(HOT, 95)]
    hot = [faster(2), ratio_at_most(P99, 0.5), at_most(TRANSACTION_WAITS, 0), *sound]
    yield increments(
        calls, ceiling=True, name="counter/hot", title="One hot product, 64 clients", targets=hot
    )
    yield increments(
        calls,
        retries=True,
        name="counter/hot-retries",
        title="One hot product, 10% retries",
        targets=hot,
    )
    yield increments(
        calls // 4,
        pause=True,
        ceiling=True,
        name="counter/hot-5ms",
        title="One hot product, 5 ms of other work before the commit",
        targets=[faster(2), ratio_at_most(P99, 0.2), *sound],
    )
    yield increments(
        calls,
        products=100,
        ceiling=True,
        name="counter/products-100",
        title="100 products, 64 clients",
        targets=[faster(1.3), *sound],
    )
    yield batch_increments(
        size(400_000),
        name="counter/batch",
        title="Batches of 1,000 over 100 products, 4 clients",
        targets=[faster(3), *sound],
    )
    yield takes(
        calls // 4,
        name="counter/take",
        title="Takes from one product, 64 clients",
        targets=[faster(4), *sound],
    )
    yield takes(
        calls,
        sold_out=True,
        name="counter/sold-out",
        title="Takes from a sold-out product, 64 clients",
        # The server writes a few bytes of its own in any stretch of time.
        targets=[at_most(WAL, 1)],
    )
    yield reads(calls, name="counter/value", title="Reading a total", targets=[faster(1)])


def cell(name: str, title: str) -> dict[str, Any]:
    return {"name": f"sweep/{name}", "title": title, "suite": "sweep", "targets": [faster(1)]}


def shard_counts(size: Size) -> Iterator[Scenario]:
    for shards in (1, 8, 16, 32, 64):
        yield increments(
            size(16_000 if shards == 1 else 48_000),
            shards=shards,
            name=f"counter-shards/{shards}",
            title=f"One hot product, `shards => {shards}`",
            suite="sweep",
        )


def loops(size: Size) -> Iterator[Scenario]:
    calls = size(10_000)

    def loop(side: Side, statement: str) -> Side:
        work = f"""DO $$ DECLARE id uuid; answer text; BEGIN
            FOREACH id IN ARRAY (SELECT ids FROM batches) LOOP {statement}; END LOOP; END $$"""
        return replace(side, work=work, figures={})

    cancel = """WITH cancelled AS (UPDATE inbox SET held = false WHERE request = id AND held
                                   RETURNING 1)
                UPDATE stock SET n = n + 1 WHERE product = 1 AND EXISTS (TABLE cancelled)"""
    total = "answer := sum(value) FROM shards WHERE product = 1"
    unnamed: dict[str, Any] = {"clients": 1, "name": "", "title": ""}
    for function, load, arguments, peer in [
        ("sharded_incr", increments(calls, **unnamed), "1, id, 1", recipe("id", "1")),
        ("sharded_take", takes(calls, **unnamed), "1, id, 1", plain_take("id")),
        ("sharded_release", releases(calls, **unnamed), "1, id", cancel),
        ("sharded_value", reads(calls, **unnamed), "1", total),
    ]:
        yield Timing(
            **cell(f"{function}/loop", f"`{function}` in a PL/pgSQL loop"),
            inputs=batches(1, calls, ids=NTH_REQUEST),
            ours=loop(load.sides[0], f"answer := {function}({arguments}, 'bench')"),
            peer=loop(load.sides[1], peer),
            rows=calls,
        )


def sweep(size: Size) -> Iterator[Scenario]:
    def case(function: str, name: str, title: str) -> dict[str, Any]:
        return cell(f"{function}/{name}", f"`{function}`, {title}")

    for clients in (1, 4, 64):
        which = f"clients-{clients}", f"{clients} client{'s' * (clients > 1)}"
        calls = size(3000 if clients == 1 else 8000)
        yield increments(calls, clients, **case("sharded_incr", *which))
        yield takes(calls, clients, **case("sharded_take", *which))
        yield carts(calls * 3, 3, clients, **case("sharded_take_all", *which))
        yield releases(calls, clients, **case("sharded_release", *which))
        yield reads(calls * 5, clients, **case("sharded_value", *which))
        yield batch_increments(size(192_000), clients=clients, **case("sharded_incr_batch", *which))

    for batch in (1, 10, 100, 1000, 10_000, 100_000):
        rows = size(min(400_000, 8000 * batch))
        which = f"size-{batch}", f"batches of {batch:,}"
        yield batch_increments(rows, batch, **case("sharded_incr_batch", *which))
        yield carts(rows // 4, batch, 4, **case("sharded_take_all", *which))
    yield batch_increments(
        size(200_000),
        products=10**9,
        **case("sharded_incr_batch", "new-products", "every product new"),
    )


def scenarios(size: Size) -> Iterator[Scenario]:
    yield from headline(size)
    yield from shard_counts(size)
    yield from sweep(size)
    yield from loops(size)
