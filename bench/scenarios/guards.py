"""Guards, get-or-create and the clean-up, each beside what a user would write."""

from collections.abc import Iterator
from dataclasses import replace

from ..inputs import ORDERED_UUID, UUID, Keys, whole_rounds
from ..model import Load, Scenario, Side, Size, Timing, at_most, faster

POSSIBLE_KEYS = 5_000_000
PASSES = "table passes"

GUARD = "CREATE INDEX t_key ON t (key); SELECT advisory_ingest.guard_unique('t_key'{});"
# Like the peer's key table, the map has the old keys before the clock starts.
MAP = "SELECT advisory_ingest.map_guard('t_key');"
UNIQUE_INDEX = "CREATE UNIQUE INDEX t_key ON t (key);"
NO_DUPLICATES = "SELECT count(*) = count(DISTINCT key) FROM t"

GROUP_BY = "SELECT key, count(*) FROM t GROUP BY key HAVING count(*) > 1"
# With the memory that maintenance_work_mem gives to find_duplicates.
AS_FIND_DUPLICATES = "SET enable_indexscan = off; SET work_mem = '64MB'; SET jit = off;"

BY_HAND = "trigger and key table"
# It has the same index as a guard, without which no row could be found by its key.
KEY_TABLE = """
    CREATE INDEX t_key ON t (key);
    CREATE TABLE keys AS SELECT key FROM t;
    ALTER TABLE keys ADD PRIMARY KEY (key);
    CREATE FUNCTION note_key() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        INSERT INTO keys VALUES (NEW.key);
        RETURN NEW;
    END $$;
    CREATE TRIGGER note_key BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION note_key();
"""
CHANGING_KEY_TABLE = f"""{KEY_TABLE}
    CREATE FUNCTION change_key() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        UPDATE keys SET key = NEW.key WHERE key = OLD.key;
        RETURN NULL;
    END $$;
    CREATE TRIGGER change_key AFTER UPDATE OF key ON t FOR EACH ROW EXECUTE FUNCTION change_key();
"""

LOCK_AND_CHECK = """
    CREATE INDEX t_key ON t (key);
    CREATE FUNCTION id_for(wanted text) RETURNS bigint LANGUAGE plpgsql AS $$
    DECLARE
        found_id bigint;
    BEGIN
        SELECT id INTO found_id FROM t WHERE key = wanted;
        IF NOT FOUND THEN
            PERFORM pg_advisory_xact_lock(hashtextextended(wanted, 0));
            SELECT id INTO found_id FROM t WHERE key = wanted;
            IF NOT FOUND THEN
                INSERT INTO t (key) VALUES (wanted) RETURNING id INTO found_id;
            END IF;
        END IF;
        RETURN found_id;
    END $$;
"""


def guard(options: str = "") -> str:
    return GUARD.format(options and f", {options}")


def users(count: int) -> str:
    return f"""
        CREATE TABLE t (id bigserial PRIMARY KEY, key text NOT NULL, note text);
        INSERT INTO t (key) SELECT 'user ' || i FROM generate_series(0, {count - 1}) AS i;
    """


def id_calls(name: str, size: Size, calls: int, transactions: int, possible: int) -> Load:
    """52 clients draw from `possible` keys. A million of them exist, or all."""
    key = f"'user ' || abs(hashint8extended(i, 0) % {possible})"
    keys = f"SELECT {key} AS key FROM generate_series(:n::bigint * {calls}, :n * {calls} + {calls - 1}) i"
    # Many calls in a transaction would deadlock on either side unless their keys are in order.
    source = (
        f"({keys} ORDER BY 1) keys"
        if calls > 1
        else f"(SELECT {key} AS key FROM CAST(:n AS bigint) i) k"
    )
    check = f"""
        SELECT ({NO_DUPLICATES}) AND NOT EXISTS (
            SELECT FROM generate_series(0::bigint, :rows - 1) i
            WHERE NOT EXISTS (SELECT FROM t WHERE key = {key}))"""
    return Load(
        name=f"guard/{name}",
        title=f"`get_or_create_id`, {possible:,} possible keys, 52 clients, {calls} a statement",
        inputs=users(min(possible, size(1_000_000))),
        clients=52,
        transactions=whole_rounds(size(transactions), 52),
        rows_per_transaction=calls,
        ours=Side(
            "`get_or_create_id`",
            f"SELECT count(get_or_create_id('t', key)) FROM {source}",
            setup=guard(),
            check=check,
        ),
        peer=Side(
            "PL/pgSQL check, lock, check, insert",
            f"SELECT count(id_for(key)) FROM {source}",
            LOCK_AND_CHECK,
            check=check,
        ),
    )


def events(keys: Keys, partitions: int, stored: int, new: int) -> str:
    """The table `t` with equal partitions, and `incoming`, whose rows belong in the last one."""
    rows = f"SELECT {keys.expression} AS key, {{}}::int AS day, 'click' AS note FROM {{}} AS i"
    old_rows = rows.format(
        f"(i * {partitions} / {stored})", f"generate_series(0::int8, {stored - 1})"
    )
    new_rows = rows.format(partitions - 1, f"generate_series({stored}::int8, {stored + new - 1})")
    return f"""
        CREATE TABLE t (key {keys.type} NOT NULL, day int, note text) PARTITION BY LIST (day);
        SELECT format('CREATE TABLE t_%s PARTITION OF t FOR VALUES IN (%1$s)', day)
        FROM generate_series(0, {partitions - 1}) AS day \\gexec
        INSERT INTO t {old_rows};
        CREATE TABLE incoming AS {new_rows};
    """


def partitioned_insert(name: str, keys: Keys, partitions: int, stored: int, new: int) -> Timing:
    work, check = "INSERT INTO t TABLE incoming", f"SELECT count(*) = {stored + new} FROM t"
    return Timing(
        name=f"guard/{name}",
        title=f"bulk insert, {partitions} partition{'s' * (partitions > 1)}, {keys.description}",
        inputs=events(keys, partitions, stored, new),
        rows=new,
        ours=Side("guard", work, guard() + MAP, check),
        peer=Side(BY_HAND, work, KEY_TABLE, check),
    )


def single_inserts(size: Size, partitions: int) -> Load:
    work = f"INSERT INTO t SELECT {UUID.expression}, 0, 'click' FROM CAST(-1 - :n AS bigint) AS i"
    return Load(
        name=f"guard/single-inserts-{partitions}",
        title=f"one row a transaction, {partitions} partitions",
        inputs=events(UUID, partitions, size(200_000), 1),
        transactions=whole_rounds(size(20_000), 4),
        ours=Side("guard", work, guard() + MAP, NO_DUPLICATES),
        peer=Side(BY_HAND, work, KEY_TABLE, NO_DUPLICATES),
    )


def copy(name: str, keys: Keys, rows: int) -> Timing:
    work, check = "COPY t FROM 'rows.tsv'", f"SELECT count(*) = {rows} FROM t"
    file = f"""
        SELECT current_setting('data_directory') || '/rows.tsv' AS file \\gset
        COPY (SELECT {keys.expression}, now(), 'click' FROM generate_series(1::int8, {rows}) AS i)
        TO :'file';
    """
    return Timing(
        name=f"guard/{name}",
        title=f"`COPY` into one table, {keys.description}",
        inputs=f"CREATE TABLE t (key {keys.type} NOT NULL, at timestamptz, note text)",
        rows=rows,
        ours=Side("guard", work, file + guard(), check),
        peer=Side("unique index", work, file + UNIQUE_INDEX, check),
        others=[Side(BY_HAND, work, file + KEY_TABLE, check)],
        targets=[faster(0.7)],
    )


def with_duplicates(rows: int, key: str = "CASE WHEN i % 100 = 0 THEN i - 1 ELSE i END") -> str:
    return f"""
        CREATE TABLE t (id bigint, key bigint NOT NULL, note text);
        INSERT INTO t SELECT i, {key}, 'click'
        FROM generate_series(1, {rows}) AS i;
        ALTER TABLE t ADD PRIMARY KEY (id);
        {guard()}
    """


def clean_up(name: str, rows: int) -> Timing:
    check = f"SELECT count(*) = {rows - rows // 100} FROM t"
    # The check above has read the table once by then.
    passes = {
        PASSES: f"""SELECT (seq_tup_read - {rows - rows // 100}) / {rows}.0
                    FROM pg_stat_user_tables WHERE relname = 't'"""
    }
    return Timing(
        name=f"guard/{name}",
        title=f"`remove_duplicates`, {rows:,} rows, 1% duplicates",
        inputs=with_duplicates(rows),
        rows=rows,
        ours=Side(
            "`remove_duplicates`",
            "CALL advisory_ingest.remove_duplicates('t_key')",
            "SELECT pg_stat_reset()",
            check,
            passes,
        ),
        peer=Side(
            "one `DELETE` into an archive",
            """WITH gone AS (
                DELETE FROM t WHERE id IN (
                    SELECT id FROM (SELECT id, row_number() OVER (PARTITION BY key ORDER BY id) FROM t) r
                    WHERE row_number > 1)
                RETURNING *)
            INSERT INTO archive TABLE gone""",
            "CREATE TABLE archive (LIKE t)",
            check,
        ),
        targets=[at_most(PASSES, 1.1)],
    )


def row_calls(size: Size, batch: int, known_percent: int) -> Load:
    transactions = whole_rounds(size(200_000 // batch if batch > 1 else 20_000), 4)
    known = size(200_000)
    rows = f"""(
        SELECT jsonb_agg(jsonb_build_object('note', 'hello', 'key', 'user ' ||
            CASE WHEN i % 100 < {known_percent} THEN abs(hashint8(i)) % {known} ELSE {known} + i END))
        FROM generate_series(:n::bigint * {batch}, :n * {batch} + {batch - 1}) AS i)"""
    return Load(
        name=f"guard/rows-{batch}-known-{known_percent}",
        title=f"`get_or_create`, {batch:,} a call, {known_percent}% known",
        inputs=users(known),
        transactions=transactions,
        rows_per_transaction=batch,
        ours=Side(
            "`get_or_create`",
            f"SELECT count(stored) FROM get_or_create(NULL::t, {rows})",
            UNIQUE_INDEX,
            NO_DUPLICATES,
        ),
        peer=Side(
            "`ON CONFLICT DO NOTHING`, then a join",
            f"SELECT count(*) FROM rows_for({rows})",
            f"""{UNIQUE_INDEX}
            CREATE FUNCTION rows_for(wanted jsonb) RETURNS SETOF t LANGUAGE plpgsql AS $$
            BEGIN
                INSERT INTO t (key, note)
                SELECT key, note FROM jsonb_populate_recordset(NULL::t, wanted) w
                WHERE NOT EXISTS (SELECT FROM t WHERE t.key = w.key) ORDER BY key
                ON CONFLICT (key) DO NOTHING;
                RETURN QUERY SELECT t.* FROM jsonb_populate_recordset(NULL::t, wanted) w
                JOIN t USING (key);
            END $$;""",
            NO_DUPLICATES,
        ),
    )


def sweep(size: Size) -> Iterator[Scenario]:
    for label, keys in [("random", UUID), ("ordered", ORDERED_UUID)]:
        for count in [1, 4, 12, 100, 365]:
            yield partitioned_insert(
                f"partitions-{count}-{label}", keys, count, size(1_000_000), size(200_000)
            )
    cold = partitioned_insert("partitions-unmapped", UUID, 365, size(1_000_000), size(200_000))
    yield replace(
        cold, title=f"{cold.title}, as after a crash", ours=replace(cold.ours, setup=guard())
    )

    for count in [4, 100]:
        yield single_inserts(size, count)
    yield replace(
        single_inserts(size, 100),
        name="guard/single-first-call",
        title="a new connection for every row, 100 partitions",
        clients=1,
        transactions=size(300),
        pgbench_options=["--connect"],
    )

    yield copy("copy-ordered", ORDERED_UUID, size(1_000_000))
    rows = size(200_000)
    again = f"INSERT INTO t (key) SELECT 'user ' || i FROM generate_series({rows // 2}, {rows // 2 + rows - 1}) i"
    yield Timing(
        name="guard/skip",
        title="bulk insert that skips, half of the keys known",
        inputs=users(rows),
        rows=rows,
        ours=Side("guard", again, guard("'skip'"), NO_DUPLICATES),
        peer=Side("`ON CONFLICT`", f"{again} ON CONFLICT (key) DO NOTHING", UNIQUE_INDEX, NO_DUPLICATES),
    )
    for label, assignment in [("other column", "note = 'seen'"), ("key", "key = key || '.'")]:
        work = f"UPDATE t SET {assignment}"
        yield Timing(
            name=f"guard/update-{label.replace(' ', '-')}",
            title=f"`UPDATE` of every row's {label}",
            inputs=users(rows),
            rows=rows,
            ours=Side("guard", work, guard(), NO_DUPLICATES),
            peer=Side("unique index", work, UNIQUE_INDEX, NO_DUPLICATES),
            others=[Side(BY_HAND, work, CHANGING_KEY_TABLE, NO_DUPLICATES)],
        )

    yield id_calls("ids-known", size, 200, 5_000, possible=size(100_000))
    for batch in [1, 1000]:
        for known_percent in [0, 90]:
            yield row_calls(size, batch, known_percent)

    many = size(1_000_000)
    for label, rows, copies, table in [
        ("small", 1000, "1% duplicates", with_duplicates(1000)),
        ("large", many, "1% duplicates", with_duplicates(many)),
        ("copies", many, "10 of each key", with_duplicates(many, f"i % {many // 10}")),
    ]:
        yield Timing(
            name=f"guard/find-{label}",
            title=f"`find_duplicates`, {rows:,} rows, {copies}",
            inputs=table,
            rows=rows,
            ours=Side(
                "`find_duplicates`", "SELECT * FROM advisory_ingest.find_duplicates('t_key')"
            ),
            peer=Side("`GROUP BY` that reads the table", f"{AS_FIND_DUPLICATES} {GROUP_BY}"),
            others=[Side("`GROUP BY` that may read the index", GROUP_BY)],
        )
    yield replace(clean_up("clean-up-small", size(100_000)), targets=())


def scenarios(size: Size) -> Iterator[Scenario]:
    yield replace(id_calls("ids", size, 1, 100_000, POSSIBLE_KEYS), targets=[faster(1.1)])
    yield replace(id_calls("ids-200", size, 200, 5_200, POSSIBLE_KEYS), targets=[faster(1.5)])
    bulk = partitioned_insert("bulk", UUID, 4, size(400_000), size(400_000))
    yield replace(bulk, targets=[faster(1.5)])
    yield copy("copy", UUID, size(1_000_000))
    yield replace(clean_up("clean-up", size(10_000_000)), max_rounds=1)
    yield from (replace(scenario, suite="sweep") for scenario in sweep(size))
    large = partitioned_insert("partitions-large", UUID, 100, size(10_000_000), size(500_000))
    yield replace(large, title=f"{large.title}, on top of {size(10_000_000):,}", suite="scale")
