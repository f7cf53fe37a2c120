"""remove_duplicates on tables that are out of the ordinary."""

import pytest
from psycopg import errors


def clean_up(conn, options=""):
    return conn.rows(f"CALL advisory_ingest.remove_duplicates('i'{options})")[0][:2]


@pytest.mark.parametrize("rows", [1, 3000])
def test_it_removes_what_a_damaged_unique_index_has_let_in(db, conn, rows):
    fold = "CREATE OR REPLACE FUNCTION fold(k text) RETURNS text IMMUTABLE LANGUAGE sql RETURN {}"
    conn.execute(
        f"""{fold.format("k")};
            CREATE TABLE t (id serial PRIMARY KEY, k text); CREATE UNIQUE INDEX i ON t (fold(k));
            INSERT INTO t (k) SELECT letter || n FROM unnest('{{a,A}}'::text[]) letter, generate_series(1, {rows}) n;
            INSERT INTO t (k) SELECT n FROM generate_series(1, 5000) n; ANALYZE t;
            {fold.format("lower(k)")}"""
    )
    cleaner = db.connect()
    assert clean_up(cleaner, ", dry_run => true") == (rows, 0)
    assert clean_up(cleaner) == (rows, 0)
    cleaner.execute("REINDEX INDEX i")


@pytest.mark.parametrize(
    "name", ["listed", "l", "p", "ranked", "copies", "removed", "keys", "surplus", "kept", "child"]
)
def test_the_names_in_its_own_statements_are_free(conn, name):
    conn.execute(
        f"""CREATE TABLE {name} (id int PRIMARY KEY, {name} text, place int, part int, tid int, kept_tid int,
                                 "key number" int);
            CREATE INDEX i ON {name} ({name}); INSERT INTO {name} VALUES (1, 'a'), (2, 'a');
            CREATE TABLE below ({name} int REFERENCES {name}); INSERT INTO below VALUES (2)"""
    )
    assert clean_up(conn, f", keep => '{name}.id', repoint => true") == (1, 0)
    assert conn.column("TABLE below") == [1]


@pytest.mark.parametrize(
    "kind, bound, below, setting",
    [
        ("timestamptz", "2027-01-01 12:00Z", "2027-01-01 11:00Z", "DateStyle = SQL; SET TimeZone = 'Asia/Shanghai'"),
        ("float8", "1.96", "1.9", "extra_float_digits = -14"),
    ],
)
def test_a_predicate_means_the_same_under_any_setting(conn, kind, bound, below, setting):
    conn.execute(
        f"""CREATE TABLE t (id serial, k int, v {kind}); CREATE INDEX i ON t (k) WHERE v < '{bound}';
            INSERT INTO t (k, v) VALUES (1, '{below}'), (1, '{below}'), (2, '{bound}'), (2, '{bound}');
            SELECT advisory_ingest.guard_unique('i')"""
    )
    definition = "SELECT pg_get_expr(indpred, indrelid) FROM pg_index WHERE indexrelid = 'i'::regclass"
    before = conn.value(definition)
    conn.execute(f"SET {setting}")
    assert clean_up(conn) == (1, 0)
    for statement in conn.column("SELECT advisory_ingest.promote('i')"):
        conn.execute(statement)
    new_row = f"""SELECT created FROM get_or_create(NULL::t, '{{"k": 3, "v": "{below}"}}')"""
    assert conn.value(new_row)
    conn.execute("RESET ALL")
    assert conn.value(definition) == before


def test_a_predicate_that_is_read_under_another_path_is_refused(conn):
    conn.execute(
        """CREATE TABLE t (id serial, k int, tags int[] DEFAULT '{1}'); CREATE INDEX i ON t (k) WHERE tags @> '{1}';
           SELECT advisory_ingest.guard_unique('i');
           CREATE FUNCTION never(int[], int[]) RETURNS boolean IMMUTABLE LANGUAGE sql RETURN false;
           CREATE OPERATOR @> (LEFTARG = int[], RIGHTARG = int[], FUNCTION = never)"""
    )
    build, finish = conn.column("SELECT advisory_ingest.promote('i')")
    conn.execute(build)
    with pytest.raises(errors.DuplicateTable):
        conn.execute(finish)

    conn.execute("DROP INDEX i_unique; SET search_path = pg_catalog")
    conn.execute(build)
    conn.execute(f"{finish}; RESET search_path")
    with pytest.raises(errors.InvalidColumnReference):
        conn.execute("SELECT get_or_create_id('t', 1)")


def test_children_keep_their_periods(conn):
    if conn.info.server_version < 180000:
        pytest.skip("PERIOD came with PostgreSQL 18")
    conn.execute(
        """CREATE TABLE t (id int4range, valid int4range, k text, PRIMARY KEY (id, valid WITHOUT OVERLAPS));
           CREATE TABLE child (parent int4range, valid int4range, FOREIGN KEY (parent, PERIOD valid) REFERENCES t);
           INSERT INTO t VALUES ('[1,2)', '[0,100)', 'a'), ('[2,3)', '[0,50)', 'a'),
                                ('[3,4)', '[0,10)', 'b'), ('[4,5)', '[0,50)', 'b');
           INSERT INTO child VALUES ('[2,3)', '[10,20)'), ('[4,5)', '[30,40)');
           CREATE INDEX i ON t (k)"""
    )
    assert clean_up(conn, ", repoint => true") == (1, 1)
    assert conn.rows("SELECT parent::text, valid::text FROM child ORDER BY 1") == [
        ("[1,2)", "[10,20)"),
        ("[4,5)", "[30,40)"),
    ]
