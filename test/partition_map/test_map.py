"""The partition map spares a guard its probes, and must never hide a key from it."""

import random

import pytest
from psycopg import errors

from ledgers import QUICK_RECOVERY, repeating
from mapped_tables import FILL, GUARD, MAP, create, insert, probes_for, size_of_map
from pgcluster import in_thread


def test_a_new_key_touches_no_other_partition_and_a_known_one_its_own(conn):
    create(conn, 1000, partitions=30)
    assert conn.value(FILL) == 0
    assert (probes_for(conn), probes_for(conn, 30)) == (0, 1)

    locked = """SELECT relname FROM pg_locks JOIN pg_class ON oid = relation
                WHERE pid = pg_backend_pid() AND relname ~ '^t[0-9]+$' ORDER BY 1"""
    with conn.transaction():
        assert insert(conn, -2) == 1
        assert conn.column(locked) == ["t0"]
        assert insert(conn, 30) == 0
        assert conn.column(locked) == ["t0"]


KEYS = {
    "bigint": ("k bigint", "i", "i", "k"),
    "descending": ("k bigint", "i", "i", "k DESC"),
    "compressed": ("k text", "repeat('x', 900 * (mod(i, 50) = 0)::int) || i", None, "k"),
    "expression": ("k text", "'key ' || i", "'KEY ' || i", "lower(k)"),
    "numeric": ("k numeric", "i", "i + 0.00", "k"),
    "interval": ("k interval", "i * interval '1 day'", "i * interval '24 hours'", "k"),
    "padded": ("k bpchar", "i::text", "i || '  '", "k"),
    "array": ("k int[]", "ARRAY[i, NULL]", None, "k"),
    "columns": ("a int, b text", "nullif(mod(i, 3), 0), i::text", None, "a DESC NULLS LAST, b"),
}


@pytest.mark.parametrize("key, stored, sent, index", KEYS.values(), ids=KEYS)
def test_writers_fill_it_in_steps_and_no_key_is_missed(db, conn, key, stored, sent, index):
    rows = 40_000
    create(conn, rows, key=key, value=stored, index=index)
    conn.execute("SELECT advisory_ingest.guard_unique('t_k', 'skip', nulls_distinct => false)")

    # Each connection takes one step, from where the last one stopped.
    probes = [probes_for(db.connect(), value=stored) for _ in range(6)]
    assert probes == sorted(probes, reverse=True) and probes[0] == 3 and probes[-1] == 0
    assert insert(conn, 1, rows, sent or stored) == 0

    conn.execute(f"REINDEX INDEX {MAP}")
    assert insert(conn, 1, rows, sent or stored) == 0
    assert probes_for(conn, value=stored) == 0


def test_a_step_gets_past_more_duplicates_than_it_can_read(db, conn):
    create(conn, 60_000, partitions=2, value="greatest(i, 50000)")
    conn.execute("ALTER INDEX t1_k_idx SET (deduplicate_items = off); REINDEX INDEX t1_k_idx")
    assert [probes_for(db.connect()) for _ in range(4)][-1] == 0
    assert insert(conn, 49_999, 60_000) == 1


@pytest.mark.parametrize("key, value", [("k name", "i::text"), ("k tsvector", "i::text::tsvector")])
def test_keys_that_it_cannot_hash_are_probed_for(conn, key, value):
    create(conn, 100, key=key, value=value)
    assert conn.value(FILL) == 4
    assert insert(conn, 1, 101, value) == 1


# Each puts key 7000 into the table with no trigger of the guard firing.
SMUGGLE = "INSERT INTO t1 (part, k) VALUES (1, 7000)"
ON_AGAIN = """DO $$ DECLARE name name; BEGIN
    FOR name IN SELECT tgname FROM pg_trigger WHERE tgrelid = 't1'::regclass LOOP
        EXECUTE format('ALTER TABLE t1 ENABLE ALWAYS TRIGGER %I', name);
    END LOOP; END $$"""
OFF = "ALTER TABLE t1 DISABLE TRIGGER ALL"
ROUTES = {
    "triggers off": f"{OFF}; {SMUGGLE}",
    "off and on": f"{OFF}; {SMUGGLE}; {ON_AGAIN}",
    "off and on twice": f"{OFF}; {ON_AGAIN}; {FILL}; {OFF}; {SMUGGLE}; {ON_AGAIN}",
    "replica role": f"""ALTER TABLE t1 ENABLE TRIGGER ALL; {FILL};
        SET LOCAL session_replication_role = replica; {SMUGGLE}""",
    "no guard": f"SELECT advisory_ingest.drop_guard('t_k'); {SMUGGLE}; {GUARD}",
    "detached": f"""ALTER TABLE t DETACH PARTITION t1; {SMUGGLE};
        ALTER TABLE t ATTACH PARTITION t1 FOR VALUES IN (1)""",
    "attached": """CREATE TABLE t9 AS SELECT 9 AS part, 7000::bigint AS k;
        ALTER TABLE t ATTACH PARTITION t9 FOR VALUES IN (9)""",
    "rewritten": "ALTER TABLE t ALTER k TYPE bigint USING k * 1000",
    "changed by a later trigger": """
        CREATE FUNCTION rekey() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.k := 7000; RETURN NEW; END';
        CREATE TRIGGER "~~" BEFORE INSERT ON t1 FOR EACH ROW EXECUTE FUNCTION rekey();
        INSERT INTO t VALUES (1, -5)""",
    "index renamed": f"ALTER INDEX t_k RENAME TO other; {SMUGGLE}; ALTER INDEX other RENAME TO t_k",
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_row_that_came_round_the_triggers_is_found(db, conn, route):
    create(conn, 10)
    conn.execute(FILL)
    assert probes_for(conn) == 0
    db.execute(route)
    assert insert(conn, 7000) == 0
    db.execute(FILL)
    assert insert(conn, 7000) == 0


def test_a_change_to_a_row_type_changes_the_hashes(conn):
    conn.execute("CREATE TYPE pair AS (a int, b int)")
    create(conn, 100, key="k pair", value="ROW(i, 0)::pair")
    assert conn.value(FILL) == 0
    conn.execute("ALTER TYPE pair ADD ATTRIBUTE c int")
    assert insert(conn, 1, 101, "ROW(i, 0, NULL)::pair") == 1


def test_a_truncation_that_is_rolled_back_loses_no_key(db, conn):
    create(conn, 9000)
    conn.execute(FILL)
    assert insert(conn, 1) == 0
    other = db.connect()
    with other.transaction(force_rollback=True):
        other.execute(f"TRUNCATE t1; {FILL}")
        # Enough to fill the groups, which then drop the entries from before the truncation.
        insert(other, 10_001, 50_000, part=1)
    assert insert(conn, 1, 9000) == 0


def test_new_and_rebuilt_partitions_leave_the_others_mapped(conn):
    create(conn, 90_000)
    conn.execute(FILL)
    conn.execute("CREATE TABLE t9 PARTITION OF t FOR VALUES IN (9); DROP TABLE t3")
    conn.execute("VACUUM ANALYZE t")
    assert probes_for(conn) == 0
    conn.execute("REINDEX INDEX CONCURRENTLY t1_k_idx")
    assert probes_for(conn) == 1


def test_it_stays_small_while_keys_come_and_go(conn):
    create(conn)
    sizes = []
    for first in range(0, 200_000, 2000):
        assert insert(conn, first, first + 1999) == 2000
        conn.execute(f"DELETE FROM t WHERE k < {first}")
        conn.execute("VACUUM t0")
        sizes.append(size_of_map(conn))
    assert sizes[-1] <= sizes[50] < 1_000_000
    assert insert(conn, 198_000, 199_999) == 0


def test_it_stays_small_while_partitions_come_and_go(conn):
    create(conn)
    sizes = []
    for part in range(10, 50):
        conn.execute(f"CREATE TABLE t{part} PARTITION OF t FOR VALUES IN ({part})")
        assert insert(conn, part * 4000, part * 4000 + 3999, part=part) == 4000
        conn.execute(f"DROP TABLE IF EXISTS t{part - 2}")
        sizes.append(size_of_map(conn))
    assert sizes[-1] <= sizes[20] < 1_000_000
    assert insert(conn, 48 * 4000, 50 * 4000 - 1) == 0


def test_one_key_that_comes_and_goes_adds_one_entry(conn):
    create(conn)
    churn = "DO $$ BEGIN FOR i IN 1 .. {} LOOP INSERT INTO t VALUES (0, 1); DELETE FROM t; COMMIT; END LOOP; END $$"
    conn.execute(churn.format(1))
    before = size_of_map(conn)
    conn.execute(churn.format(1000))
    assert size_of_map(conn) == before


def test_random_writes_and_ddl_end_as_a_set_does(db, conn):
    create(conn, 12_000)
    rng = random.Random(11)
    model = set(range(1, 12_001))
    connections = [conn, db.connect(options="-c synchronous_commit=off")]
    upsets = [
        FILL,
        GUARD,
        f"REINDEX INDEX {MAP}",
        "REINDEX TABLE t2",
        f"{OFF}; {ON_AGAIN}",
        "UPDATE t SET part = mod(part + 1, 4) WHERE mod(k, 97) = 5",
    ]
    for _ in range(120):
        writer, keys = rng.choice(connections), set(model)
        undone, has_truncated = rng.random() < 0.25, False
        with writer.transaction(force_rollback=undone):
            for _ in range(3):
                first, part = rng.randrange(20_000), rng.randrange(4)
                wanted = set(range(first, first + 300))
                choice = rng.random()
                if choice < 0.6:
                    if has_truncated:
                        writer.execute("CALL advisory_ingest.remove_duplicates('t_k')")
                    assert insert(writer, first, first + 299, part=part) == len(wanted - keys)
                    keys |= wanted
                elif choice < 0.8:
                    writer.execute(f"DELETE FROM t WHERE k BETWEEN {first} AND {first + 299}")
                    keys -= wanted
                elif choice < 0.83:
                    has_truncated = True
                    keys -= set(writer.column(f"SELECT k FROM t{part}"))
                    writer.execute(f"TRUNCATE t{part}")
                else:
                    writer.execute(rng.choice(upsets))
        model = model if undone else keys
    assert conn.column("SELECT k FROM t ORDER BY k") == sorted(model)


def test_racing_writers_while_it_is_emptied_and_filled(db, conn):
    create(conn, 20_000)

    def write(part):
        db.connect(options="-c synchronous_commit=off").execute(
            f"""DO $$ BEGIN FOR i IN 0 .. 399 LOOP
                    INSERT INTO t SELECT {part}, k FROM generate_series(i * 100 + 1, i * 100 + 100) k;
                    COMMIT;
                END LOOP; END $$"""
        )

    def upset(statement, connection):
        return lambda: connection.execute(statement) and connection.execute(FILL)

    with repeating(
        upset(f"REINDEX INDEX {MAP}", db.connect()),
        upset("REINDEX INDEX CONCURRENTLY t1_k_idx", db.connect()),
    ):
        for writer in [in_thread(write, part) for part in range(3)]:
            writer.result()
    assert conn.rows("SELECT count(*), count(DISTINCT k) FROM t") == [(40_000, 40_000)]


def test_a_crash_empties_it_and_a_restart_does_not(new_cluster):
    cluster = new_cluster(QUICK_RECOVERY)
    db = cluster.create_database()
    conn = db.connect()
    create(conn, 60_000)
    conn.execute(FILL)
    cluster.restart()
    conn = db.connect()
    assert probes_for(conn) == 0

    conn.execute("BEGIN; INSERT INTO t VALUES (1, 0); PREPARE TRANSACTION 'held'")
    cluster.crash()
    cluster.start()
    conn = db.connect()
    assert probes_for(conn) == 3
    conn.execute(FILL)
    conn.execute("COMMIT PREPARED 'held'")
    assert insert(conn, 0, 60_001) == 1


def test_a_standby_does_without_it_until_it_is_promoted(new_cluster):
    primary = new_cluster(QUICK_RECOVERY)
    conn = primary.create_database().connect()
    create(conn, 100)
    conn.execute(FILL)
    standby = new_cluster(standby_of=primary)
    insert(conn, 101, 200)
    conn.execute("CHECKPOINT")
    standby.catch_up_with(primary)

    reader = standby.connect("test")
    assert reader.value("""SELECT created FROM get_or_create(NULL::t, '{"k": 150}')""") is False
    with pytest.raises(errors.ReadOnlySqlTransaction):
        reader.execute(FILL)
    standby.promote()
    assert insert(reader, 1, 201) == 1
    assert probes_for(reader, -1) == 0


def test_map_guard_is_for_the_owner_of_a_guard(conn):
    create(conn)
    conn.execute("CREATE INDEX t_part ON t (part); CREATE ROLE visitor")
    with pytest.raises(errors.UndefinedObject, match='"t_part" has no guard'):
        conn.execute("SELECT advisory_ingest.map_guard('t_part')")
    conn.execute("CREATE TABLE plain (k int); CREATE INDEX plain_k ON plain (k)")
    conn.execute("SELECT advisory_ingest.guard_unique('plain_k')")
    assert conn.value("SELECT advisory_ingest.map_guard('plain_k')") == 0
    conn.execute("SET ROLE visitor")
    with pytest.raises(errors.InsufficientPrivilege):
        conn.execute(FILL)
