"""Changes to code and catalogs that could leave a key out of the partition map."""

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked
from mapped_tables import FILL, GUARD, create, insert, probes_for


def test_an_update_of_an_extension_leaves_the_keys_known(db, conn):
    """citext 1.6 brings a hash function that takes a seed."""
    conn.execute("CREATE EXTENSION citext VERSION '1.5'")
    create(conn, 100, key="k citext", value="i::text")
    assert conn.value(FILL) == 0
    conn.execute("ALTER EXTENSION citext UPDATE")
    assert insert(db.connect(), 1, 101, "i::text") == 1


def define_normal(conn, result):
    conn.execute(
        f"""CREATE OR REPLACE FUNCTION normal(raw text) RETURNS text IMMUTABLE
            LANGUAGE sql AS 'SELECT {result}'"""
    )


def create_with_generated_key(conn):
    define_normal(conn, "raw")
    create(conn, key="raw text, k text GENERATED ALWAYS AS (normal(raw)) STORED", value="NULL")
    assert conn.value(FILL) == 0


def test_an_update_recomputes_a_generated_key_with_a_new_function(db, conn):
    create_with_generated_key(conn)
    conn.execute("INSERT INTO t VALUES (1, 'Ann')")
    define_normal(conn, "lower(raw)")
    later = db.connect()
    later.execute("UPDATE t SET raw = raw")
    later.execute("INSERT INTO t VALUES (2, 'ann')")
    assert conn.column("SELECT k FROM t") == ["ann"]


def test_an_old_connection_generates_a_key_with_a_new_function(db, conn):
    create_with_generated_key(conn)
    conn.execute("INSERT INTO t VALUES (1, 'bob')")
    define_normal(conn, "lower(raw)")
    conn.execute("INSERT INTO t VALUES (1, 'Ann')")
    db.execute("INSERT INTO t VALUES (2, 'ann')")
    assert conn.column("SELECT k FROM t ORDER BY k") == ["ann", "bob"]


def test_an_old_connection_skips_no_row_for_the_key_of_an_old_function(db, conn):
    create_with_generated_key(conn)
    define_normal(conn, "lower(raw)")
    conn.execute("INSERT INTO t VALUES (1, 'ann')")
    define_normal(db, "raw")
    assert conn.execute("INSERT INTO t VALUES (1, 'Ann')").rowcount == 1


def test_old_duplicates_with_a_generated_key_can_be_updated_but_not_moved(conn):
    create_with_generated_key(conn)
    conn.execute("SELECT advisory_ingest.drop_guard('t_k')")
    conn.execute(f"INSERT INTO t VALUES (1, 'ann'), (1, 'ann'); {GUARD}")
    assert conn.execute("UPDATE t SET raw = raw").rowcount == 2
    with pytest.raises(errors.UniqueViolation):
        conn.execute("UPDATE t SET part = 2")


def test_a_function_is_replaced_while_a_statement_generates_keys_with_it(db, conn):
    create_with_generated_key(conn)
    define_normal(conn, "lower(raw)")
    conn.execute("SELECT pg_advisory_lock(1)")
    writer = db.connect()
    written = in_thread(
        writer.execute,
        """INSERT INTO t VALUES (1, 'Ann'), (1, 'Bob' || pg_advisory_xact_lock(1)::text), (1, 'Eve')""",
    )
    wait_until_blocked(conn, writer)
    define_normal(conn, "raw")
    conn.execute("SELECT pg_advisory_unlock(1)")
    written.result()
    assert conn.execute("INSERT INTO t SELECT 2, k FROM t").rowcount == 0


def test_a_guard_is_set_and_mapped_by_a_statement_that_writes_a_partition(conn):
    create(conn)
    conn.execute(
        f"""SELECT advisory_ingest.drop_guard('t_k');
            CREATE FUNCTION set_guard() RETURNS bigint LANGUAGE sql
            AS $$ {GUARD}; {FILL}; SELECT 7::bigint $$"""
    )
    conn.execute("INSERT INTO t1 SELECT 1, set_guard()")
    assert insert(conn, 7) == 0


def test_connections_agree_after_the_catalog_of_triggers_is_rewritten(db, conn):
    create(conn, 100)
    conn.execute(FILL)
    insert(conn, -1)
    db.execute("VACUUM FULL pg_trigger")
    newer = db.connect()
    newer.execute(FILL)
    assert probes_for(newer) == 0
    insert(conn, -2, part=1)
    assert probes_for(newer) == 0


def test_a_rebuild_of_the_map_that_waits_holds_up_no_other_guard(db, conn):
    create(conn, 10)
    conn.execute(
        """CREATE TABLE u (id serial, k int) PARTITION BY HASH (id);
           CREATE TABLE u0 PARTITION OF u FOR VALUES WITH (MODULUS 1, REMAINDER 0);
           CREATE INDEX u_k ON u (k); SELECT advisory_ingest.guard_unique('u_k');
           INSERT INTO u (k) VALUES (1); SET lock_timeout = '1s'"""
    )
    writer, upkeep = db.connect(), db.connect()
    with writer.transaction():
        insert(writer, 500)
        rebuilt = in_thread(upkeep.execute, "REINDEX SCHEMA advisory_ingest")
        wait_until_blocked(conn, upkeep)
        assert conn.value("SELECT get_or_create_id('u', 1)") == 1
    rebuilt.result()
