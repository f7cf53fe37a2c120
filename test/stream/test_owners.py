"""A role that may create streams of its own gains nothing over others."""

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked

BODY = "LANGUAGE plpgsql AS $$BEGIN RAISE 'ran as %', current_user; END$$"


@pytest.fixture
def team(db, conn):
    conn.execute("CREATE ROLE team LOGIN; GRANT CREATE ON SCHEMA advisory_ingest, public TO team")
    return db.connect(user="team")


@pytest.mark.parametrize(
    "statement",
    [
        f"CREATE FUNCTION advisory_ingest.grant_schemas(text) RETURNS text {BODY}",
        f"CREATE FUNCTION advisory_ingest.of_a_later_version() RETURNS text {BODY}",
        f"CREATE PROCEDURE advisory_ingest.prune(int = 0) {BODY}",
        "CREATE AGGREGATE advisory_ingest.verify(oid) (sfunc = oidlarger, stype = oid)",
        f"CREATE FUNCTION owns(oid) RETURNS boolean {BODY};"
        " ALTER ROUTINE owns(oid) SET SCHEMA advisory_ingest",
        "CREATE DOMAIN advisory_ingest.verify AS oid",
        "CREATE DOMAIN advisory_ingest.d AS oid; ALTER TYPE advisory_ingest.d RENAME TO verify",
        "CREATE TYPE r AS RANGE (subtype = text, multirange_type_name = advisory_ingest.verify)",
    ],
)
def test_nothing_can_stand_in_for_a_function_of_the_extension(team, statement):
    with pytest.raises(errors.InsufficientPrivilege, match="advisory_ingest"):
        team.execute(statement)


def test_a_role_still_creates_its_own_functions_and_streams_of_arrays(team):
    team.execute(f"CREATE FUNCTION owns(oid) RETURNS boolean {BODY}")
    team.execute("SELECT advisory_ingest.create_stream('s', key_type => 'int[]')")
    assert team.value("SELECT claim_once('{1,2}', 's')")


def test_set_up_calls_nothing_in_the_schema_of_the_everyday_functions(conn, team):
    team.execute(f"CREATE FUNCTION public.lock_keys(text[], text) RETURNS void {BODY}")
    conn.execute("SELECT advisory_ingest.create_stream('s')")
    assert conn.value("SELECT claim_once('k', 's')")


def test_a_dropped_stream_takes_no_table_of_another_role_with_it(conn, team):
    conn.execute("CREATE TABLE advisory_ingest.s_rejects ()")
    team.execute("CREATE TABLE t (k int); SELECT advisory_ingest.create_stream('s', 't', '{k}')")
    team.execute("DROP TABLE t")
    assert conn.rows("TABLE advisory_ingest.s_rejects") == []


def define(team, table, arguments, **links):
    """Writes a definition by hand."""
    fires = "FOR EACH ROW EXECUTE FUNCTION advisory_ingest.definition"
    team.execute(f"CREATE TABLE IF NOT EXISTS advisory_ingest.{table} ()")
    on = f"AFTER UPDATE ON advisory_ingest.{table}"
    team.execute(f"CREATE OR REPLACE TRIGGER settings {on} {fires}({arguments})")
    for link, other in links.items():
        team.execute(f"CREATE CONSTRAINT TRIGGER {link} {on} FROM {other} {fires}()")


@pytest.mark.parametrize(
    "table, arguments",
    [
        ("mine", "'stream', 'default', 'remember=1 ms'"),
        ("stream_" + "n" * 63, f"'stream', '{'n' * 63}'"),
        ("other_x_pages", "'other', 'x'"),
        ("stream_x_pages", "'stream'"),
        ("stream_x_pages", "'stream', 'x', 'key={{{{{{{{a}}}}}}}}'"),
        ("counter_x_pages", "'counter', 'x', 'shards=many'"),
    ],
)
def test_a_forged_definition_disturbs_nobody(conn, team, table, arguments):
    define(team, table, arguments)
    assert conn.rows("SELECT name, remember FROM advisory_ingest.streams") == [("default", None)]
    assert conn.column("SELECT name FROM advisory_ingest.counters") == ["default"]
    conn.execute("CALL advisory_ingest.prune()")


def test_a_memory_that_prune_could_not_read_is_refused(team):
    with pytest.raises(errors.InvalidDatetimeFormat):
        define(team, "stream_x_pages", "'stream', 'x', 'remember=soon'")


def test_the_right_to_create_triggers_is_not_enough_for_a_definition(conn, team):
    conn.execute(
        """CREATE TABLE secret (k text);
           GRANT TRIGGER ON secret, advisory_ingest.stream_default_pages TO team"""
    )
    with pytest.raises(errors.InsufficientPrivilege, match="owner of table secret"):
        define(team, "stream_x_pages", "'stream', 'x', 'key={k}'", target="secret")
    with pytest.raises(errors.InsufficientPrivilege, match="owner of table stream_default_pages"):
        define(team, "stream_default_pages", "'stream', 'default', 'remember=1 us'")


def test_a_rename_reaches_no_table_that_has_taken_the_name_meanwhile(db, conn):
    conn.execute(
        """CREATE TABLE orders (id text, customer text);
           SELECT advisory_ingest.create_stream('orders', 'orders', '{id}');
           CREATE ROLE other LOGIN; GRANT CREATE ON DATABASE test TO other"""
    )
    renamer, holder = db.connect(user="other"), db.connect(user="other", autocommit=False)
    renamer.execute(
        """CREATE SCHEMA mine; CREATE TABLE mine.orders (id text);
           CREATE TABLE mine.child () INHERITS (mine.orders); SET search_path = mine, public"""
    )
    holder.execute("LOCK mine.child")
    rename = in_thread(renamer.execute, "ALTER TABLE orders RENAME id TO customer")
    wait_until_blocked(conn, renamer)
    holder.execute("ALTER SCHEMA mine RENAME TO gone")
    holder.commit()
    rename.result()
    assert conn.value("SELECT key FROM advisory_ingest.streams WHERE name = 'orders'") == ["id"]


def test_only_its_owner_replaces_the_unused_default_stream(team):
    with pytest.raises(errors.DuplicateTable):
        team.execute("SET check_function_bodies = off; CREATE TABLE advisory_ingest.events ()")


def test_a_caller_does_not_choose_what_the_owner_s_triggers_call(conn, team):
    conn.execute(
        "SELECT advisory_ingest.alter_stream('default', on_error => 'reject');"
        "SELECT advisory_ingest.grant_stream('default', 'team');"
        "CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql"
        " AS $$BEGIN NEW.key := lower(NEW.key); RETURN NEW; END$$;"
        "CREATE TRIGGER tidy BEFORE INSERT ON advisory_ingest.default_rejects"
        " FOR EACH ROW EXECUTE FUNCTION tidy()"
    )
    team.execute(f"CREATE FUNCTION lower(text) RETURNS text {BODY}")
    team.execute("SET search_path = public, pg_catalog")
    assert team.value("SELECT ingest_once('K', '{')") is None
    assert conn.column("SELECT key FROM advisory_ingest.default_rejects") == ["k"]


@pytest.mark.parametrize(
    "hardening",
    [
        "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;"
        " DROP EXTENSION advisory_ingest; CREATE EXTENSION advisory_ingest",
        "REVOKE ALL ON SCHEMA advisory_ingest FROM PUBLIC, team",
    ],
)
def test_a_role_without_rights_in_the_extension_still_alters_its_tables(conn, team, hardening):
    conn.execute(hardening)
    team.execute("CREATE TABLE t (k int); ALTER TABLE t ALTER k TYPE bigint")
    team.execute("ALTER TABLE t RENAME k TO id; CREATE DOMAIN d AS int; DROP TABLE t")
