"""What else may work on a counter's tables: pg_repack, triggers, DDL and a new collation."""

import itertools
from pathlib import Path

import psycopg
import pytest

from counters import HELD
from ledgers import repeating
from pgcluster import Build, Installation, in_thread, wait_until, wait_until_blocked
from requirements import skip_unless

SHARDS = "advisory_ingest.counter_c_shards"
UNUSABLE = psycopg.errors.ObjectNotInPrerequisiteState


def create(conn, options=""):
    conn.execute(f"SELECT advisory_ingest.create_counter('c', bounded => true {options})")


# It may have to compile the extension for the system's server.
@pytest.mark.timeout(600)
def test_pg_repack_during_a_sale_keeps_every_take(new_cluster):
    system = Build("/usr/bin/pg_config")
    skip_unless(Path(system.config("bindir"), "pg_repack").exists(), "pg_repack")
    db = new_cluster({"fsync": "off"}, installation=Installation(system)).create_database()
    create(db)
    db.execute("CREATE EXTENSION pg_repack; SELECT sharded_incr('p', 'delivery', 1000000, 'c')")
    # Enough rows that each copy takes a while.
    db.execute("SELECT sharded_incr_batch(a, a, NULL, 'c') IS NULL"
               " FROM (SELECT ARRAY(SELECT generate_series(1, 50000))) s (a)")
    db.execute("""SELECT sharded_take_all(ARRAY(SELECT generate_series(1, 50000)), 'r', NULL, 'c', '1 h')""")
    requests, changes = itertools.count(), []

    def buyer():
        conn = db.connect()

        def buy():
            request = next(requests)
            hold = [None, "1 h", "1 h", "1 us"][request % 4]
            assert conn.value("SELECT sharded_take('p', %s, 3, 'c', %s)", [request, hold]) == "taken"
            if hold == "1 us":
                return
            if request % 4 == 1:
                assert conn.value("SELECT sharded_confirm('p', %s, 'c')", [request]) == "confirmed"
            changes.append(-3)
            if request % 3 == 0:
                changes.append(conn.value("SELECT sharded_release('p', %s, 'c')", [request]))

        return buy

    with repeating(buyer(), buyer(), buyer()):
        for _ in range(3):
            wait_until(lambda before=len(changes): len(changes) > before + 100)
            db.run("pg_repack", "--no-kill-backend", "--dbname", db.name)
    assert db.value("SELECT sharded_value('p', 'c')") == 1000000 + sum(changes)


def test_triggers_see_every_write_and_run_as_the_owner(db, conn):
    create(conn, ", initial => 10")
    conn.execute(
        f"""CREATE TABLE copy (LIKE {SHARDS} INCLUDING ALL);
            CREATE FUNCTION mirror() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN
                DELETE FROM public.copy WHERE (product, shard) = (OLD.product, OLD.shard);
                INSERT INTO public.copy SELECT NEW.* WHERE TG_OP <> 'DELETE';
                RETURN NULL;
            END$$;
            CREATE TRIGGER mirror AFTER INSERT OR UPDATE OR DELETE ON {SHARDS}
                FOR EACH ROW EXECUTE FUNCTION mirror();
            CREATE ROLE clerk LOGIN; SELECT advisory_ingest.grant_counter('c', 'clerk')"""
    )
    clerk = db.connect(user="clerk")
    for connection, statement in [
        (clerk, "SELECT sharded_incr(i % 3, i, 2, 'c') FROM generate_series(1, 30) i"),
        (clerk, "SELECT sharded_take(i % 3, i, 7, 'c') FROM generate_series(1, 30) i"),
        (clerk, "SELECT sharded_release(i % 3, i, 'c') FROM generate_series(1, 6) i"),
        (conn, "CALL advisory_ingest.compact_counter('c')"),
        (conn, "SELECT advisory_ingest.drop_products('{0}', 'c')"),
    ]:
        connection.execute(statement)
        assert sorted(conn.rows("TABLE copy")) == sorted(conn.rows(f"TABLE {SHARDS}")), statement
    assert sorted(conn.rows("TABLE advisory_ingest.c_totals")) == [("1", 16), ("2", 16)]


@pytest.mark.parametrize("body", ["RETURN NULL", "NEW.value := 99; RETURN NEW"])
@pytest.mark.parametrize("initial, call", [(0, "sharded_incr"), (10, "sharded_take")])
def test_a_trigger_cannot_change_a_total(conn, body, initial, call):
    create(conn, f", initial => {initial}")
    conn.execute(
        f"""CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body}; END$$;
            CREATE TRIGGER meddle BEFORE INSERT ON {SHARDS} FOR EACH ROW EXECUTE FUNCTION meddle();
            SET statement_timeout = '10 s'"""
    )
    with pytest.raises(UNUSABLE, match="BEFORE row trigger"):
        conn.execute(f"SELECT {call}('p', 'r', 1, 'c')")


def test_a_check_on_the_shards_applies(conn):
    create(conn)
    conn.execute(f"ALTER TABLE {SHARDS} ADD CHECK (product <> 'banned')")
    with pytest.raises(psycopg.errors.CheckViolation):
        conn.execute("SELECT sharded_incr('banned', 'r', 1, 'c')")


def test_children_of_the_shards_are_refused(conn):
    create(conn)
    conn.execute(f"CREATE TABLE child () INHERITS ({SHARDS})")
    with pytest.raises(UNUSABLE, match="children"):
        conn.execute("SELECT sharded_value('p', 'c')")


def test_a_log_that_is_retyped_during_a_wait_is_refused(db, conn):
    create(conn, ", request_type => 'int'")
    owner, caller = db.connect(autocommit=False), db.connect()
    caller.execute("SELECT sharded_incr('p', 1, 1, 'c')")
    owner.execute("ALTER TABLE advisory_ingest.counter_c_log ALTER key_2 TYPE text[]")
    answer = in_thread(caller.value, "SELECT sharded_incr('p', 2, 1, 'c')")
    wait_until_blocked(conn, caller)
    owner.commit()
    with pytest.raises(UNUSABLE, match="key log"):
        answer.result()


@pytest.mark.parametrize("product_type", ["word", "pair"])
def test_a_new_collation_version_stops_a_counter_until_the_hint_is_followed(
    db, conn, icu, product_type
):
    conn.execute(
        """CREATE COLLATION changing (provider = icu, locale = 'en');
           CREATE DOMAIN word AS text COLLATE changing; CREATE TYPE pair AS (a word)"""
    )
    create(conn, f", product_type => '{product_type}', initial => 1")
    take_all = """SELECT DISTINCT sharded_take(format('(%%s)', i), %s, 1, 'c')
                  FROM generate_series(1, 2000) i"""
    assert conn.column(take_all, ["first"]) == ["taken"]

    # As a new library would: another order, under another version.
    column = "colliculocale" if db.cluster.installation.major < 17 else "colllocale"
    conn.execute(
        f"UPDATE pg_collation SET {column} = 'en-u-kn', collversion = '1' WHERE collname = 'changing'"
    )
    with pytest.raises(UNUSABLE, match="collation") as refusal:
        db.rows(take_all, ["second"])
    reindex = [f"REINDEX TABLE {table}" for table in (SHARDS, HELD)]
    for statement in (*reindex, "ALTER COLLATION changing REFRESH VERSION"):
        assert statement in refusal.value.diag.message_hint
        db.execute(statement)
    assert db.rows(take_all, ["second"]) == [("refused",)]
