"""remember, the clean-up that calls do as they go, and prune."""

import random

import psycopg
import pytest

from ledgers import INDEX, LOG, age, claim, claim_range, create, problems


def logged_keys(conn):
    return conn.value(f"SELECT coalesce(sum(cardinality(key_1)), 0) FROM {LOG}")


def remember(conn, interval):
    conn.execute("SELECT advisory_ingest.alter_stream('s', remember => %s)", [interval])


def test_a_key_expires_by_the_clock(conn):
    create(conn, "remember => '50 ms'")
    with conn.transaction():
        assert claim(conn, 1) == [True]
        conn.execute("SELECT pg_sleep(0.06)")
        assert claim(conn, 1) == [False], "not while its transaction runs"
    assert claim(conn, 1) == [True]


def test_expiry_against_a_model(conn):
    """Time goes in whole hours, and a key's time runs from its first sight."""
    create(conn, "key_type => 'int', remember => '150 min'")
    choose, ages, hours = random.Random(3), {}, 3
    for _ in range(400):
        keys = choose.sample(range(40), 6)
        match choose.choice(["claim"] * 4 + ["age", "age", "forget", "prune", "alter", "upkeep"]):
            case "claim":
                assert claim(conn, *keys) == [key not in ages for key in keys]
                ages = dict.fromkeys(keys, 0) | ages
            case "age":
                age(conn, "1 h")
                ages = {key: old + 1 for key, old in ages.items()}
            case "forget":
                forgotten = conn.value("SELECT advisory_ingest.forget(%s, 's')", [keys])
                assert forgotten == sum(ages.pop(key, None) is not None for key in keys)
            case "prune":
                conn.execute("CALL advisory_ingest.prune()")
            case "alter":
                hours = choose.randint(1, 6)
                remember(conn, f"{hours * 60 - 30} min")
            case "upkeep":
                conn.execute(choose.choice([f"VACUUM {LOG}", f"REINDEX INDEX {INDEX}"]))
        ages = {key: old for key, old in ages.items() if old < hours}
    assert problems(conn) == []


@pytest.mark.parametrize("interval", [None, "200000 years", "170000000 years"])
def test_remembering_longer_revives_nothing(conn, interval):
    create(conn, "remember => '1 h'")
    claim(conn, "expired")
    age(conn, "2 h")
    claim(conn, "known")
    remember(conn, interval)
    age(conn, "1000 years")
    assert claim(conn, "expired", "known") == [True, False]


@pytest.mark.parametrize("batch", [1, 1000])
def test_calls_keep_the_log_level(conn, batch):
    create(conn, "key_type => 'bigint', remember => '90 min'")
    per_hour = 2000 if batch == 1 else 20_000
    for hour in range(8):
        conn.execute(
            "SELECT claim_batch(array_agg(i), 's') IS NULL"
            " FROM generate_series(%s::int, %s::int) i GROUP BY i / %s",
            [hour * per_hour, (hour + 1) * per_hour - 1, batch],
        )
        kept = logged_keys(conn)
        age(conn, "1 h")
        conn.execute(f"VACUUM FULL {LOG}")
    assert 2 * per_hour <= kept <= 3.5 * per_hour


def test_calls_soon_find_the_expired_part_of_a_long_log(conn):
    """A sweep that read every block would get less than half way there."""
    create(conn, "key_type => 'bigint', remember => '1 h'")
    conn.execute(
        f"""INSERT INTO {LOG}
        SELECT now() - (n BETWEEN 4000 AND 4199)::int * interval '2 h', false, NULL,
               ARRAY(SELECT generate_series(n * 200, n * 200 + 199))
        FROM generate_series(0::bigint, 4999) n"""
    )
    for first in range(-50_000, 0, 1000):
        claim_range(conn, first, first + 999)
    expired = f"SELECT count(*) FROM {LOG} WHERE claimed_at < now() - interval '1 h'"
    assert conn.value(expired) < 160
    assert logged_keys(conn) == 1_010_000 + 200 * conn.value(expired)


def test_calls_soon_find_the_blocks_that_expired_after_their_neighbours(conn):
    """A page takes four of these rows, and the sweep goes by 16 pages."""
    create(conn, "key_type => 'bigint', remember => '1 h'")
    conn.execute(
        f"""INSERT INTO {LOG}
        SELECT now() - (n < 1280 AND n / 4 % 16 = 15)::int * interval '2 h', false, NULL,
               ARRAY(SELECT generate_series(n * 200, n * 200 + 199))
        FROM generate_series(0::bigint, 4199) n"""
    )
    expired = f"SELECT count(*) FROM {LOG} WHERE claimed_at < now() - interval '1 h'"
    assert conn.value(expired) == 80
    for first in range(-200_000, 0, 1000):
        claim_range(conn, first, first + 999)
    assert conn.value(expired) < 16


@pytest.mark.parametrize(
    "call",
    [
        "CALL advisory_ingest.prune()",
        "BEGIN; CALL advisory_ingest.prune(); COMMIT",
        "DO $$BEGIN CALL advisory_ingest.prune(); END$$",
        "DO $$BEGIN CALL advisory_ingest.prune(); EXCEPTION WHEN no_data_found THEN END$$",
        "CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql"
        " AS $$BEGIN CALL advisory_ingest.prune(); END$$; SELECT f()",
    ],
)
def test_prune_removes_only_expired_keys(conn, call):
    conn.execute("SELECT advisory_ingest.alter_stream('default', remember => '1 h')")
    create(conn, "remember => '1 h'")
    claim_range(conn, 1, 3000)
    claim(conn, random.Random(1).randbytes(5000).hex())
    age(conn, "40 min")
    claim_range(conn, 3001, 3100)
    age(conn, "40 min")
    conn.execute(call)
    assert logged_keys(conn) == 100
    assert claim_range(conn, 1, 3100) == 3000


def test_a_granted_role_cleans_up_as_it_goes_but_cannot_prune(db, conn):
    create(conn, "remember => '1 h'")
    conn.execute("CREATE ROLE feeder LOGIN; SELECT advisory_ingest.grant_stream('s', 'feeder')")
    claim_range(conn, 1, 1000)
    age(conn, "2 h")
    feeder = db.connect(user="feeder")
    feeder.execute("CALL advisory_ingest.prune()")
    assert logged_keys(conn) == 1000
    claim_range(feeder, 1001, 6000)
    assert logged_keys(conn) == 5000


def test_an_expired_key_that_a_unique_index_holds_is_false(conn):
    conn.execute("CREATE TABLE t (k int PRIMARY KEY)")
    create(conn, "'t', '{k}', remember => '1 h'")
    assert conn.value("""SELECT ingest_rows('[{"k":1},{"k":2}]', 's')""") == [True, True]
    age(conn, "2 h")
    conn.execute("DELETE FROM t WHERE k = 2")
    answers = conn.value("""SELECT ingest_rows('[{"k":1},{"k":2},{"k":3}]', 's')""")
    assert answers == [False, True, True]


@pytest.mark.parametrize("interval", ["-1 year 361 days", "-1 mon 31 days", "1 mon -30 days", "0"])
def test_a_memory_that_could_come_to_nothing_is_refused(conn, interval):
    for call in ("create_stream('s'", "alter_stream('default'", "create_counter('c'"):
        with pytest.raises(psycopg.errors.InvalidParameterValue, match="remember"):
            conn.execute(f"SELECT advisory_ingest.{call}, remember => %s)", [interval])


def test_such_a_memory_that_was_stored_is_for_ever(conn):
    create(conn, "remember => '1 h'")
    conn.execute(
        """INSERT INTO advisory_ingest.stream_registry (name, remember, on_mismatch, on_error)
           VALUES ('s', '-1 year 361 days', 'ignore', 'error')"""
    )
    assert conn.value("SELECT remember <> '1 h' FROM advisory_ingest.streams WHERE name = 's'")
    assert claim(conn, 1) + claim(conn, 1) == [True, False]


def test_a_forgotten_key_stays_so_when_the_clock_goes_back(db, conn):
    create(conn, "remember => '1 h'")
    claim(conn, 1)
    conn.execute("SELECT advisory_ingest.forget('{1}', 's')")
    age(conn, "2 h")
    # The sweep passes over a row that another transaction holds.
    holder = db.connect(autocommit=False)
    holder.execute(f"SELECT FROM {LOG} WHERE NOT forgotten FOR UPDATE")
    conn.execute("CALL advisory_ingest.prune()")
    holder.rollback()
    age(conn, "-2 h")
    assert claim(conn, 1) == [True]
