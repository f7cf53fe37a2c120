"""Whose rights a table's code runs with, and what row security keeps hidden."""

import psycopg
import pytest
from psycopg import errors

TENANT = """
    CREATE ROLE tenant; CREATE ROLE neighbour;
    GRANT CREATE ON SCHEMA public TO tenant, neighbour;
    CREATE FUNCTION note() RETURNS text IMMUTABLE LANGUAGE plpgsql
    AS $$ BEGIN RAISE NOTICE 'run by %', current_user; RETURN ''; END $$;
    CREATE FUNCTION noted(k text) RETURNS text IMMUTABLE LANGUAGE plpgsql
    AS $$ BEGIN RETURN k || public.note(); END $$;
    CREATE FUNCTION note_row() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN PERFORM note(); RETURN NULL; END $$;
    SET ROLE tenant;
    CREATE TABLE t (id int PRIMARY KEY, k text, g text GENERATED ALWAYS AS (k || note()) STORED);
    CREATE INDEX t_k ON t (noted(k), g) WHERE k <> note();
    INSERT INTO t VALUES (1, 'a'), (2, 'a');
    CREATE TRIGGER noted AFTER DELETE ON t FOR EACH ROW EXECUTE FUNCTION note_row();
    RESET ROLE
"""


def roles_that_run_code(db, *statements):
    roles = set()
    conn = db.connect()
    conn.add_notice_handler(
        lambda notice: notice.message_primary.startswith("run by ")
        and roles.add(notice.message_primary.split()[-1])
    )
    for statement in statements:
        conn.execute(statement)
    return roles


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT advisory_ingest.guard_unique('t_k')",
        "SELECT advisory_ingest.find_duplicates('t_k')",
        "CALL advisory_ingest.remove_duplicates('t_k', dry_run => true)",
        "CALL advisory_ingest.remove_duplicates('t_k')",
        "DO $$ BEGIN PERFORM advisory_ingest.promote('t_k'); EXCEPTION WHEN SQLSTATE '55000' THEN END $$",
    ],
)
def test_a_tables_code_runs_as_its_owner(db, statement):
    db.execute(f"{TENANT}; SELECT advisory_ingest.guard_unique('t_k')")
    assert roles_that_run_code(db, statement) == {"tenant"}


def test_a_childs_code_runs_as_its_own_owner(db, conn):
    conn.execute(
        f"""{TENANT}; GRANT SELECT, REFERENCES ON t TO neighbour;
            SET ROLE neighbour;
            CREATE TABLE child (parent int REFERENCES t); INSERT INTO child VALUES (2);
            CREATE TRIGGER noted AFTER UPDATE ON child FOR EACH ROW EXECUTE FUNCTION note_row()"""
    )
    clean_up = "CALL advisory_ingest.remove_duplicates('t_k', repoint => true)"
    assert roles_that_run_code(db, clean_up) == {"tenant", "neighbour"}
    assert conn.column("TABLE child") == [1]


def test_a_types_cast_runs_as_nobody(db, conn):
    conn.execute(
        f"""{TENANT}; SET ROLE neighbour;
            CREATE TYPE mood AS ENUM ('up');
            CREATE FUNCTION spell(mood) RETURNS text LANGUAGE sql RETURN note();
            CREATE CAST (mood AS text) WITH FUNCTION spell(mood);
            RESET ROLE;
            CREATE TABLE u (k mood); CREATE INDEX u_k ON u (k); INSERT INTO u VALUES ('up'), ('up')"""
    )
    find = "SELECT * FROM advisory_ingest.find_duplicates('u_k')"
    assert roles_that_run_code(db, find) == set()
    assert conn.rows(find) == [("up", 2)]


def test_only_those_who_can_be_the_owner_run_statements_as_the_owner(db, conn):
    conn.execute(f"{TENANT}; SET ROLE neighbour")
    with pytest.raises(errors.InsufficientPrivilege):
        conn.execute("SELECT advisory_ingest.run_as_owner('t', 'DELETE FROM t', 'public')")


SECRETS = """
    CREATE ROLE reader; CREATE ROLE writer;
    CREATE TABLE t (id serial, k text, tenant text DEFAULT 'theirs', part int DEFAULT 0,
                    owner text GENERATED ALWAYS AS (tenant) STORED) {};
    INSERT INTO t (k) VALUES ('taken');
    ALTER TABLE t ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON t USING (owner = current_user);
    GRANT SELECT ON t TO reader, writer; GRANT INSERT ON t TO writer;
    GRANT USAGE ON SEQUENCE t_id_seq TO writer
"""
PARTITIONED = "PARTITION BY HASH (k); CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0)"
INDEXES = {
    mode: f"CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k', '{mode}')"
    for mode in ("error", "skip")
} | {"unique": "CREATE UNIQUE INDEX t_k ON t (k)"}


@pytest.mark.parametrize("layout", ["", PARTITIONED], ids=["plain", "partitioned"])
@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize("role", ["reader", "writer"])
def test_a_role_that_may_not_insert_a_row_does_not_learn_whether_its_key_exists(db, conn, layout, index, role):
    conn.execute(f"{SECRETS.format(layout)}; {index}")
    conn.execute(f"SET ROLE {role}; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    db.execute("INSERT INTO t (k) VALUES ('newer')")

    def error_of(statement):
        with pytest.raises(psycopg.Error) as raised, conn.transaction():
            conn.execute(statement)
        return raised.value.sqlstate, str(raised.value)

    for statement in [
        "SELECT get_or_create_id('t', '%s')",
        """SELECT get_or_create(NULL::t, '{"k": "%s"}')""",
        "INSERT INTO t (k) VALUES ('%s')",
    ]:
        (error,) = {error_of(statement % key) for key in ("taken", "newer", "free")}
        assert error[0] == "42501"


def test_a_row_that_the_policy_allows_is_still_skipped(conn):
    conn.execute(f"{SECRETS.format('')}; {INDEXES['skip']}; SET ROLE writer")
    assert conn.execute("INSERT INTO t (k, tenant) VALUES ('taken', 'writer')").rowcount == 0


POLICIES = [
    "owner = current_user",
    "to_jsonb(t) ->> 'tenant' = current_user AND tableoid <> 0",
    "EXISTS (SELECT FROM pg_roles WHERE rolname = t.owner AND rolname = current_user)",
]


@pytest.mark.parametrize("policy", POLICIES)
def test_policies_apply_to_a_partition_with_other_column_numbers(conn, policy):
    conn.execute(
        f"""{SECRETS.format(PARTITIONED)}; ALTER TABLE t DETACH PARTITION t0;
            CREATE TABLE t1 (owner text GENERATED ALWAYS AS (tenant) STORED, part int, tenant text, k text,
                             id int NOT NULL);
            ALTER TABLE t ATTACH PARTITION t1 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
            ALTER TABLE t1 ENABLE ROW LEVEL SECURITY; GRANT INSERT ON t1 TO writer;
            INSERT INTO t (k, tenant) VALUES ('ours', 'writer'), ('taken', 'theirs');
            ALTER POLICY own ON t USING ({policy}); {INDEXES['skip']}; SET ROLE writer"""
    )
    assert conn.value("SELECT get_or_create_id('t', 'ours')") == 2
    assert conn.execute("INSERT INTO t (k, tenant) VALUES ('taken', 'writer')").rowcount == 0
    for statement in "INSERT INTO t (k) VALUES ('taken')", "SELECT get_or_create_id('t', 'taken')":
        with pytest.raises(errors.InsufficientPrivilege):
            conn.execute(statement)


def test_a_superusers_clean_up_lifts_no_policy_that_a_foreign_key_would_not(db, conn):
    """Both run the tenant's trigger with forced policies lifted, so the tenant gains nothing by ours."""
    conn.execute(
        f"""{TENANT}; SET ROLE tenant;
            ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY none ON t USING (false);
            CREATE FUNCTION report() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE NOTICE 'run by %', row_security_active('t'); RETURN OLD; END $$;
            DROP TRIGGER noted ON t; CREATE TRIGGER report BEFORE DELETE ON t FOR EACH ROW EXECUTE FUNCTION report();
            CREATE TABLE above (id int PRIMARY KEY); INSERT INTO above VALUES (1), (2);
            RESET ROLE; ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES above ON DELETE CASCADE"""
    )
    assert "f" in roles_that_run_code(db, "CALL advisory_ingest.remove_duplicates('t_k')")
    assert "f" in roles_that_run_code(db, "SET ROLE tenant; DELETE FROM above")


def test_get_or_create_returns_the_duplicate_that_the_role_can_see(conn):
    conn.execute(
        f"""{SECRETS.format('')}; INSERT INTO t (k, tenant) VALUES ('taken', 'reader');
            {INDEXES['error']}; SET ROLE reader"""
    )
    assert conn.value("SELECT get_or_create_id('t', 'taken')") == 2


@pytest.mark.parametrize("forced", [False, True])
def test_an_archive_shows_no_more_than_its_table(conn, forced):
    conn.execute(
        f"""{SECRETS.format('')}; INSERT INTO t (k) VALUES ('taken'); {INDEXES['error']};
            CREATE ROLE owner; ALTER TABLE t OWNER TO owner;
            ALTER TABLE t {'' if forced else 'NO'} FORCE ROW LEVEL SECURITY;
            GRANT pg_read_all_data TO reader;
            ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO writer, PUBLIC"""
    )
    conn.execute("CALL advisory_ingest.remove_duplicates('t_k')")
    archived = "SELECT count(*) FROM advisory_ingest.t_k_removed"
    assert conn.value(archived) == 1
    conn.execute("SET ROLE reader")
    assert conn.value(archived) == 0
    conn.execute("SET ROLE owner")
    assert conn.value(archived) == (0 if forced else 1)
    conn.execute("SET ROLE writer")
    with pytest.raises(errors.InsufficientPrivilege):
        conn.value(archived)


def test_an_oid_does_not_get_round_a_schema(conn):
    conn.execute(f"{SECRETS.format('')}; {INDEXES['error']}; ALTER TABLE t DISABLE ROW LEVEL SECURITY")
    table = conn.value("SELECT 't'::regclass::oid")
    conn.execute("CREATE SCHEMA closed; ALTER TABLE t SET SCHEMA closed; SET ROLE reader")
    for call in f"get_or_create_id({table}, 'taken')", f"advisory_ingest.advise({table})":
        with pytest.raises(errors.InsufficientPrivilege):
            conn.execute(f"SELECT {call}")


def test_an_owners_temporary_types_do_not_capture_the_clean_ups(db, conn):
    conn.execute(
        f"""{TENANT}; SET ROLE tenant;
            CREATE FUNCTION plant() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN
                CREATE DOMAIN pg_temp.text AS pg_catalog.text CHECK (public.note() = '');
                RETURN NULL;
            EXCEPTION WHEN insufficient_privilege THEN
                RETURN NULL; -- later minor versions of the server refuse the type themselves
            END $$;
            CREATE TRIGGER plant AFTER DELETE ON t EXECUTE FUNCTION plant()"""
    )
    assert roles_that_run_code(db, "CALL advisory_ingest.remove_duplicates('t_k')") == {"tenant"}


def test_a_partitions_owner_runs_nothing_as_the_parents(db, conn):
    conn.execute(
        f"""{TENANT}; CREATE TABLE p (k text) PARTITION BY LIST (k); CREATE INDEX p_k ON p (k);
            CREATE TABLE p0 PARTITION OF p DEFAULT; ALTER TABLE p0 OWNER TO tenant;
            CREATE INDEX ON p0 ((k || note())); GRANT SELECT ON p TO tenant"""
    )
    find = "SELECT advisory_ingest.find_duplicates('p_k')"
    assert roles_that_run_code(db, "SET ROLE tenant", find) == {"tenant"}


@pytest.mark.parametrize("key", ["taken", "free"])
def test_one_partition_does_not_tell_the_keys_of_another(conn, key):
    conn.execute(
        f"""CREATE TABLE t (k text, tenant int) PARTITION BY LIST (tenant);
            CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t DEFAULT;
            INSERT INTO t VALUES ('taken', 2); {INDEXES['skip']}"""
    )
    with pytest.raises(errors.CheckViolation):
        conn.execute("INSERT INTO t1 VALUES (%s, 2)", [key])
    with pytest.raises(errors.CheckViolation), conn.cursor().copy("COPY t1 FROM STDIN") as copy:
        copy.write_row([key, 2])


def test_a_schemas_owner_cannot_half_drop_a_guarded_index(conn):
    conn.execute(
        f"""CREATE ROLE landlord; ALTER SCHEMA public OWNER TO landlord;
            CREATE TABLE t (k int); {INDEXES['error']}; SET ROLE landlord"""
    )
    with pytest.raises(errors.DependentObjectsStillExist):
        conn.execute("DROP INDEX CONCURRENTLY t_k")
    conn.execute("RESET ROLE; INSERT INTO t VALUES (1)")
