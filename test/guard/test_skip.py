"""'skip' drops a row only where that loses nothing."""

import random

import pytest
from psycopg import errors

COLUMNS = "(id int, k text, part int DEFAULT 0, note text, PRIMARY KEY (id, part))"
TABLES = {
    "plain": (f"CREATE TABLE t {COLUMNS}", "t"),
    "routed": (f"CREATE TABLE t {COLUMNS} PARTITION BY LIST (part); CREATE TABLE t0 PARTITION OF t DEFAULT", "t"),
}
TABLES["direct"] = (TABLES["routed"][0], "t0")
GUARD = "CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k', 'skip')"


@pytest.fixture(params=TABLES)
def target(conn, request):
    """The table to write to. It has 'a' once and 'twin' twice."""
    create, name = TABLES[request.param]
    conn.execute(f"{create}; INSERT INTO t VALUES (1, 'a'), (2, 'twin'), (3, 'twin'); {GUARD}")
    return name


@pytest.mark.parametrize(
    "form", ["{}", "WITH done AS ({}) SELECT", "DO $$ BEGIN {}; END $$"], ids=["plain", "with", "nested"]
)
def test_an_upsert_that_meets_its_key_is_refused(db, conn, target, form):
    upsert = f"""INSERT INTO {target} VALUES (%d, '%s', 0, 'new')
                 ON CONFLICT (id, part) DO UPDATE SET note = excluded.note"""
    for number in 1, 9:
        # Each is the first statement of its connection, which has yet to load the library.
        with pytest.raises(errors.UniqueViolation, match='"t_k"'):
            db.execute(form.format(upsert % (number, "a")))
    db.execute(form.format(upsert % (1, "b")))
    assert conn.rows("SELECT k, note FROM t WHERE id IN (1, 9)") == [("a", "new")]


def test_a_merge_that_could_update_is_refused(conn, target):
    merge = f"""MERGE INTO {target} AS old USING (VALUES (8, 'b'), (9, 'b')) AS new (id, k) ON old.k = new.k
                %s WHEN NOT MATCHED THEN INSERT VALUES (new.id, new.k)"""
    with pytest.raises(errors.UniqueViolation):
        conn.execute(merge % "WHEN MATCHED THEN UPDATE SET note = 'again'")
    assert conn.execute(merge % "").rowcount == 1


@pytest.mark.parametrize(
    "statement",
    [
        "WITH gone AS (DELETE FROM t WHERE id = 1) INSERT INTO {} VALUES (9, 'a')",
        """MERGE INTO {} AS old USING (VALUES (9), (1)) AS new (id) ON old.id = new.id
           WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (new.id, 'a')""",
        "WITH changed AS (UPDATE t SET k = 'b' WHERE id = 1) INSERT INTO {} VALUES (9, 'a')",
    ],
    ids=["with", "merge", "update"],
)
def test_a_row_does_not_give_way_to_one_that_its_statement_takes_away(conn, target, statement):
    # So that MERGE takes its source in order.
    conn.execute("SET enable_hashjoin = off; SET enable_mergejoin = off")
    with pytest.raises(errors.UniqueViolation, match="can also update or delete"):
        conn.execute(statement.format(target))


def test_statements_that_only_insert_still_skip(conn, target):
    conn.execute("CREATE TABLE other (n int UNIQUE)")
    insert = f"INSERT INTO {target} VALUES (1, 'a'), (9, 'twin')"
    for statement in [
        insert,
        f"{insert} ON CONFLICT DO NOTHING",
        f"WITH also AS (INSERT INTO other VALUES (1) ON CONFLICT (n) DO UPDATE SET n = 2) {insert}",
        f"INSERT INTO {target} SELECT id + 10, k FROM t FOR UPDATE",
    ]:
        assert conn.execute(statement).rowcount == 0
    with conn.cursor().copy(f"COPY {target} (id, k) FROM STDIN") as copy:
        copy.write("1\ta\n9\tb\n")
    assert conn.value("SELECT count(*) FROM t") == 4


@pytest.mark.parametrize("moved", ["id = 3", "k = 'twin'"])
@pytest.mark.parametrize(
    "move",
    [
        "WITH gone AS (DELETE FROM t WHERE {moved} RETURNING *) INSERT INTO {target} TABLE gone",
        """CREATE TEMPORARY TABLE aside AS SELECT * FROM t WHERE {moved};
           DELETE FROM t WHERE {moved}; INSERT INTO {target} TABLE aside""",
    ],
    ids=["one statement", "two"],
)
def test_an_old_duplicate_is_not_lost_in_a_move(conn, target, moved, move):
    with pytest.raises(errors.UniqueViolation):
        conn.execute(move.format(moved=moved, target=target))
    conn.execute(move.format(moved="k = 'a'", target=target))
    assert conn.value("SELECT count(*) FROM t") == 3


@pytest.mark.parametrize(
    "removal",
    [
        "TRUNCATE t",
        "TRUNCATE t1",
        "TRUNCATE t1; UPDATE aside SET part = 0",
        "ALTER TABLE t DETACH PARTITION t1",
        "DROP TABLE t1",
    ],
)
def test_an_old_duplicate_is_not_lost_when_its_partition_is_reloaded(conn, removal):
    conn.execute(
        f"""{TABLES['routed'][0]}; CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1);
            INSERT INTO t VALUES (1, 'a', 1), (2, 'a', 1); {GUARD}"""
    )
    reload = f"CREATE TEMPORARY TABLE aside AS TABLE t; {removal}; INSERT INTO t SELECT a.* FROM aside a"
    with pytest.raises(errors.UniqueViolation, match="not clean"):
        conn.execute(reload)
    assert conn.execute("INSERT INTO t VALUES (3, 'a', 1)").rowcount == 0

    conn.execute("CALL advisory_ingest.remove_duplicates('t_k')")
    conn.execute(f"{reload}, generate_series(1, 2)")
    assert conn.rows("SELECT id, k FROM t") == [(1, "a")]


@pytest.mark.parametrize(
    "constraint, error",
    [
        ("ALTER note SET NOT NULL", errors.NotNullViolation),
        ("ADD CHECK (note IS NOT NULL)", errors.CheckViolation),
        ("ADD loud text NOT NULL GENERATED ALWAYS AS (upper(note)) STORED", errors.NotNullViolation),
    ],
)
def test_a_skipped_row_must_meet_the_tables_constraints(conn, target, constraint, error):
    conn.execute(f"UPDATE t SET note = ''; ALTER TABLE t {constraint}")
    with pytest.raises(error):
        conn.execute(f"INSERT INTO {target} VALUES (9, 'a')")
    with pytest.raises(error), conn.cursor().copy(f"COPY {target} (id, k) FROM STDIN") as copy:
        copy.write_row([9, "a"])
    assert conn.execute(f"INSERT INTO {target} VALUES (9, 'a', 0, '')").rowcount == 0


def test_nor_is_one_that_the_same_transaction_wrote_before_the_guard(conn):
    conn.execute(f"BEGIN; CREATE TABLE t {COLUMNS}; INSERT INTO t VALUES (1, 'a'), (2, 'a'); {GUARD}")
    conn.execute("DELETE FROM t WHERE id = 2; UPDATE t SET note = 'seen'")
    with pytest.raises(errors.UniqueViolation):
        conn.execute("INSERT INTO t VALUES (2, 'a')")


def test_random_moves_lose_no_row(conn, target):
    rng = random.Random(3)
    conn.execute(
        f"""SELECT advisory_ingest.drop_guard('t_k'); DROP INDEX t_k;
            INSERT INTO t SELECT i, (i * i % 37)::text FROM generate_series(4, 30) i; {GUARD}"""
    )
    rows, refusals = conn.rows("TABLE t ORDER BY id"), 0
    for _ in range(100):
        ids = rng.sample(range(1, 31), rng.randint(1, 2))
        try:
            with conn.transaction():
                conn.execute("UPDATE t SET note = note WHERE id = %s", [rng.choice(ids)])
                gone = conn.rows("DELETE FROM t WHERE id = ANY (%s) RETURNING id, k", [ids])
                for row in gone * 2:
                    conn.execute(f"INSERT INTO {target} VALUES (%s, %s)", row)
        except errors.UniqueViolation:
            refusals += 1
        assert conn.rows("TABLE t ORDER BY id") == rows
    assert 0 < refusals < 100


@pytest.mark.parametrize("style", [[], ["--inserts"]], ids=["copy", "inserts"])
def test_an_old_duplicate_is_not_lost_in_a_restore_of_data(db, conn, target, style):
    dump = ["pg_dump", "--data-only", "--table=t*", *style]
    plain, unguarded = db.run(*dump), db.run(*dump, "--disable-triggers")
    conn.execute("TRUNCATE t")
    restore = ["psql", "-X", "--set=ON_ERROR_STOP=on", "--single-transaction", "--file=-"]
    with pytest.raises(RuntimeError, match='violates unique constraint "t_k"'):
        db.run(*restore, input=plain)
    db.run(*restore, input=unguarded)
    assert conn.value("SELECT count(*) FROM t") == 3


def test_a_trigger_that_appears_in_the_middle_of_a_statement(conn):
    conn.execute(
        f"""{TABLES['routed'][0]}; CREATE INDEX t_k ON t (k);
            CREATE FUNCTION add_trigger(id int) RETURNS int LANGUAGE plpgsql AS $$
            BEGIN
                CREATE TRIGGER "~guard_1" BEFORE INSERT OR UPDATE ON t FOR EACH ROW
                EXECUTE FUNCTION advisory_ingest.guard_claim('t_k', 'skip', 'nulls distinct');
                RETURN id + 1;
            END $$"""
    )
    first = "WITH first AS (INSERT INTO t VALUES (1, 'a') RETURNING id)"
    assert conn.execute(f"{first} INSERT INTO t SELECT add_trigger(id), 'a' FROM first").rowcount == 0


def test_a_delete_through_an_inheritance_parent_counts_too(conn):
    conn.execute(f"CREATE TABLE parent (k text); CREATE TABLE t () INHERITS (parent); {GUARD}")
    conn.execute("INSERT INTO t VALUES ('a')")
    with pytest.raises(errors.UniqueViolation):
        conn.execute("WITH gone AS (DELETE FROM parent) INSERT INTO t VALUES ('a')")


def test_an_old_duplicate_is_not_lost_when_its_partition_goes_with_its_schema(conn):
    conn.execute(
        f"""CREATE SCHEMA old; CREATE TABLE t (k text, part int) PARTITION BY LIST (part);
            CREATE TABLE old.t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t0 PARTITION OF t DEFAULT;
            INSERT INTO t VALUES ('twin', 0), ('twin', 1); {GUARD}"""
    )
    with pytest.raises(errors.UniqueViolation):
        conn.execute("DROP SCHEMA old CASCADE; INSERT INTO t VALUES ('twin', 1)")


def test_a_guard_whose_second_trigger_was_gone_is_not_clean(conn):
    conn.execute(f"CREATE TABLE t (k text); {GUARD}")
    conn.execute("CALL advisory_ingest.remove_duplicates('t_k')")
    name, create = conn.rows(
        "SELECT tgname, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgname ~ '_verdict$'"
    )[0]
    conn.execute(f'DROP TRIGGER "{name}" ON t; {create}; ALTER TABLE t ENABLE TRIGGER ALL')
    assert conn.value("SELECT state FROM advisory_ingest.guards") == "unchecked"


@pytest.mark.parametrize(
    "rights, table",
    [
        ("GRANT INSERT ON t, hidden.t0 TO tenant", "t"),
        (
            """CREATE POLICY open ON t TO tenant USING (true); GRANT INSERT (note) ON t TO tenant;
               CREATE ROLE viewer; GRANT INSERT ON t TO viewer; CREATE VIEW v AS TABLE t;
               ALTER VIEW v OWNER TO viewer; GRANT INSERT ON v TO tenant""",
            "v",
        ),
    ],
    ids=["a partition out of reach", "a grant of another column"],
)
def test_a_right_that_cannot_insert_the_key_does_not_reveal_it(db, conn, rights, table):
    conn.execute(
        f"""CREATE ROLE tenant LOGIN; CREATE SCHEMA hidden;
            CREATE TABLE t (k text, note text) PARTITION BY LIST (note);
            CREATE TABLE hidden.t0 PARTITION OF t DEFAULT; INSERT INTO t VALUES ('secret'); {GUARD};
            ALTER TABLE t ENABLE ROW LEVEL SECURITY; {rights}"""
    )
    for key in ("secret", "absent"):
        with pytest.raises(errors.InsufficientPrivilege):
            db.connect(user="tenant").execute(f"INSERT INTO {table} VALUES ('{key}')")
