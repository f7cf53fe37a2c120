"""Each finding of advise is staged for real, and its statement is run."""

import pytest
from psycopg import errors

from pgcluster import in_thread

BLOCKS = "index blocks HOT updates"
FILLFACTOR = "fillfactor leaves no room for HOT updates"


def make_table(conn, *statements, fillfactor=40, rows=1500):
    conn.execute(
        "CREATE TABLE t (id int PRIMARY KEY, a int, b int, hits int)"
        f" WITH (fillfactor = {fillfactor}, autovacuum_enabled = off)"
    )
    conn.execute(f"INSERT INTO t SELECT i, i, i, i FROM generate_series(1, {rows}) i")
    run(conn, *statements)


def run(conn, *statements):
    for statement in statements:
        conn.execute(statement)


def scan(conn, condition):
    conn.execute("SET enable_seqscan = off")
    conn.execute(f"SELECT * FROM t WHERE {condition}")
    conn.execute("RESET enable_seqscan")


def advise(conn, table="t"):
    conn.execute("SELECT pg_stat_force_next_flush()")
    return conn.rows("SELECT * FROM advisory_ingest.advise(%s)", [table])


def fixes(conn, finding, table="t"):
    return [fix for name, _, fix in advise(conn, table) if name == finding]


def drop(index):
    return f"DROP INDEX CONCURRENTLY IF EXISTS public.{index};"


def indexes(conn):
    return conn.column("SELECT indexname FROM pg_indexes WHERE tablename = 't' ORDER BY 1")


def test_a_healthy_table_has_no_findings(conn):
    make_table(conn, "CREATE INDEX ON t (a)", "UPDATE t SET hits = hits + 1")
    scan(conn, "a = 1")
    advise(conn)  # so that VACUUM comes after the update in the statistics too
    conn.execute("VACUUM t")
    assert advise(conn) == []


def test_a_new_table_has_no_findings(conn):
    make_table(conn, "CREATE INDEX ON t (a)", "UPDATE t SET a = -a", fillfactor=100, rows=10)
    assert advise(conn) == []


def test_dead_rows(conn):
    make_table(conn, "DELETE FROM t WHERE id > 100")
    ((finding, detail, fix),) = advise(conn)
    assert finding == "dead rows" and "1400 dead rows beside 100" in detail
    conn.execute(fix)
    assert advise(conn) == []


def test_fillfactor(conn):
    make_table(conn, "CREATE INDEX ON t (a)", "UPDATE t SET hits = hits + 1", fillfactor=100)
    assert fixes(conn, BLOCKS) == []
    (fix,) = fixes(conn, FILLFACTOR)
    conn.execute(fix)
    assert fixes(conn, FILLFACTOR) == []


@pytest.mark.parametrize(
    "definition", ["(hits)", "(b, hits)", "((hits + 1))", "(b) WHERE hits > 0"]
)
def test_an_index_on_a_changing_column_is_told_from_an_innocent_one(conn, definition):
    make_table(
        conn,
        "CREATE INDEX innocent ON t (a)",
        f"CREATE INDEX guilty ON t {definition}",
        "UPDATE t SET hits = hits + 1",
    )
    assert fixes(conn, BLOCKS) == [drop("guilty")]
    assert fixes(conn, FILLFACTOR) == []


@pytest.mark.parametrize("need", ["scanned", "foreign key"])
def test_an_index_that_is_needed_is_blamed_but_not_dropped(conn, need):
    make_table(conn, "CREATE INDEX needed ON t (hits)")
    if need == "scanned":
        scan(conn, "hits = 1")
    else:
        conn.execute("ALTER TABLE t ADD FOREIGN KEY (hits) REFERENCES t")
    conn.execute("UPDATE t SET hits = 1501 - hits")
    ((detail, fix),) = [(detail, fix) for name, detail, fix in advise(conn) if name == BLOCKS]
    assert drop("needed") in detail and "DROP" not in fix


def test_an_include_column_that_changes_is_left_out_of_a_new_index(conn):
    make_table(
        conn,
        'CREATE INDEX "Wide one" ON t (a DESC) INCLUDE (hits, b) WHERE a > 0',
        "UPDATE t SET hits = hits + 1",
    )
    create, dropping = fixes(conn, BLOCKS)
    assert create == (
        "CREATE INDEX CONCURRENTLY ON public.t USING btree (a DESC) INCLUDE (b) WHERE (a > 0);"
    )
    run(conn, create, "UPDATE t SET hits = hits + 1")
    assert fixes(conn, BLOCKS) == [dropping]
    assert not any("t_a_b_idx" in fix for _, _, fix in advise(conn))

    run(conn, dropping, "VACUUM t", "BEGIN", "UPDATE t SET hits = hits + 1")
    assert conn.value("SELECT pg_stat_get_xact_tuples_hot_updated('t'::regclass)") >= 1500


def test_a_low_hot_ratio_without_traces_offers_a_second_look_that_finds_them(db, conn):
    make_table(conn, "CREATE INDEX guilty ON t (hits)", "UPDATE t SET hits = hits + 1", "VACUUM t")
    ((_, detail, look_again),) = [row for row in advise(conn) if row[0] == "low HOT ratio"]
    assert "0% of 1500 updates" in detail and "public.guilty" in detail
    assert fixes(conn, BLOCKS) == []

    conn.execute("UPDATE t SET hits = hits + 1")
    assert BLOCKS in [finding for finding, _, _ in conn.rows(look_again)]


def test_updates_that_were_rolled_back_blame_no_index(conn):
    make_table(conn, "CREATE INDEX ON t (hits)")
    run(conn, "BEGIN", "ALTER TABLE t ADD c text", "UPDATE t SET hits = 0, c = 'c'", "ROLLBACK")
    assert conn.rows("SELECT * FROM advisory_ingest.cold_updates('t')") == []


def test_advising_is_safe_beside_updates_and_vacuum(db, conn):
    make_table(conn, "CREATE INDEX guilty ON t (hits)", fillfactor=100)
    churn = ["UPDATE t SET hits = hits + 1", "DELETE FROM t WHERE id % 97 = 0", "VACUUM t"] * 30
    writer = in_thread(run, db.connect(), *churn)
    seen = set()
    while not writer.done():
        seen |= set(conn.column("SELECT changed_columns::text FROM advisory_ingest.cold_updates('t')"))
    writer.result()
    assert seen == {"{4}"}


@pytest.mark.parametrize(
    ("narrow", "wide", "is_redundant"),
    [
        ("(a)", "(a, b)", True),
        ("(a)", "(a) INCLUDE (b)", True),
        ("(a) INCLUDE (b)", "(a, b)", True),
        ("((a + 1))", "((a + 1), b)", True),
        ("(a) WHERE b > 0", "(a, b) WHERE b > 0", True),
        ("(b)", "(a, b)", False),
        ("(a) INCLUDE (hits)", "(a, b)", False),
        ("((a + 1))", "((a + 2), b)", False),
        ("(a)", "(a, b) WHERE b > 0", False),
        ("(a, b DESC)", "(a, b, hits)", False),
        ("((a::text) text_pattern_ops)", "((a::text), b)", False),
        ('((a::text) COLLATE "POSIX")', "((a::text), b)", False),
        ("USING hash (a)", "(a, b)", False),
    ],
)
def test_redundant_indexes(conn, narrow, wide, is_redundant):
    make_table(conn, f"CREATE INDEX narrow ON t {narrow}", f"CREATE INDEX wide ON t {wide}", rows=1)
    assert fixes(conn, "redundant index") == ([drop("narrow")] if is_redundant else [])


def test_one_of_several_copies_remains(conn):
    make_table(conn, *(f"CREATE INDEX copy_{n} ON t (a)" for n in range(3)))
    conn.execute("CREATE INDEX like_the_key ON t (id)")
    scan(conn, "a = 1")
    run(conn, *(fix for _, _, fix in advise(conn)))
    assert indexes(conn) == ["copy_0", "t_pkey"]


def test_an_unused_index(conn):
    make_table(conn, "CREATE INDEX used ON t (a)", "CREATE INDEX idle ON t (b)")
    scan(conn, "a = 1")
    assert [(finding, fix) for finding, _, fix in advise(conn)] == [("unused index", drop("idle"))]


def test_the_index_that_replaces_a_used_one_is_not_dropped_with_it(conn):
    make_table(conn, "CREATE INDEX narrow ON t (a)")
    scan(conn, "a = 1")
    conn.execute("CREATE INDEX wide ON t (a, b)")
    run(conn, *(fix for _, _, fix in advise(conn)))
    assert indexes(conn) == ["t_pkey", "wide"]


@pytest.mark.parametrize(
    "rule",
    [
        "CREATE UNIQUE INDEX rule ON t (hits)",
        "ALTER TABLE t ADD CONSTRAINT rule UNIQUE (a) INCLUDE (hits)",
        "ALTER TABLE t ADD CONSTRAINT rule EXCLUDE (hits WITH =)",
        "CREATE INDEX rule ON t (hits); SELECT advisory_ingest.guard_unique('rule')",
    ],
)
def test_an_index_that_enforces_something_is_never_offered_for_dropping(conn, rule):
    make_table(conn, rule, "CREATE INDEX ON t (hits, a)", "CREATE INDEX ON t (a, hits)")
    conn.execute("UPDATE t SET hits = -hits")
    findings = advise(conn)
    assert any("public.rule" in detail for _, detail, _ in findings)
    assert not any("rule" in fix or "t_pkey" in fix for _, _, fix in findings)


def test_the_index_of_a_foreign_key_is_not_called_unused(conn):
    make_table(conn, "ALTER TABLE t ADD FOREIGN KEY (a) REFERENCES t", "CREATE INDEX ON t (a)")
    assert advise(conn) == []


@pytest.mark.parametrize("target", ["t", "part"])
def test_a_partitioned_table(conn, target):
    run(
        conn,
        "CREATE TABLE t (id int, hits int) PARTITION BY RANGE (id)",
        "CREATE TABLE part (hits int, id int) WITH (autovacuum_enabled = off)",
        "ALTER TABLE t ATTACH PARTITION part DEFAULT",
        "CREATE INDEX whole ON t (id) INCLUDE (hits)",
        "INSERT INTO t SELECT i, i FROM generate_series(1, 1500) i",
        "UPDATE t SET hits = -hits",
    )
    assert fixes(conn, BLOCKS, target) == [
        "CREATE INDEX ON public.t USING btree (id);",
        "DROP INDEX IF EXISTS public.whole;",
    ]
    assert fixes(conn, "dead rows", target) == ["VACUUM (ANALYZE) public.part;"]
    run(conn, *(fix for _, _, fix in advise(conn, target)))
    assert indexes(conn) == ["t_id_idx"]


def test_advice_is_for_tables_that_the_role_may_read(db, conn):
    make_table(conn, "CREATE ROLE reader LOGIN", "UPDATE t SET id = -id")
    expected = advise(conn)
    reader = db.connect(user="reader")
    for function in ("advise", "cold_updates"):
        with pytest.raises(errors.InsufficientPrivilege):
            reader.execute(f"SELECT advisory_ingest.{function}('t')")
    conn.execute("GRANT SELECT ON t TO reader")
    assert advise(reader) == expected != []
    with pytest.raises(errors.WrongObjectType):
        advise(conn, "t_pkey")
    with pytest.raises(errors.NullValueNotAllowed):
        advise(conn, None)


@pytest.mark.parametrize("target", ["t", "part"])
def test_rows_under_row_security_are_not_sampled(db, conn, target):
    run(
        conn,
        "CREATE TABLE t (hits int) PARTITION BY RANGE (hits)",
        "CREATE TABLE part PARTITION OF t DEFAULT WITH (autovacuum_enabled = off)",
        "CREATE INDEX ON t (hits)",
        "INSERT INTO t VALUES (1)",
        "UPDATE t SET hits = 2",
        f"CREATE ROLE tenant LOGIN; GRANT SELECT ON {target} TO tenant",
    )
    tenant, sample = db.connect(user="tenant"), "SELECT FROM advisory_ingest.cold_updates('part')"
    assert len(tenant.rows(sample)) == 1
    conn.execute(f"ALTER TABLE {target} ENABLE ROW LEVEL SECURITY")
    assert tenant.rows(sample) == []
    assert len(conn.rows(sample)) == 1
