"""find_duplicates beside GROUP BY, and beside a query in what it may see."""

import random

import pytest
from psycopg import errors

from pgcluster import in_thread, wait_until_blocked

FIND = "SELECT * FROM advisory_ingest.find_duplicates('i')"
LITTLE_MEMORY = "SET maintenance_work_mem = '1MB'; SET work_mem = '64kB'"
TWINS = "CREATE TABLE t (k int, other int); CREATE INDEX i ON t (k); INSERT INTO t VALUES (1), (1), (2)"

TYPES = """
    CREATE EXTENSION citext;
    CREATE TYPE pair AS (x numeric, y text);
    CREATE TYPE mood AS ENUM ('up', 'down', 'flat');
    CREATE DOMAIN label AS varchar(20);
    CREATE DOMAIN numbers AS int[]
"""
# A type, and its value for the number v. Where equal values can be spelt differently, the row's
# number n chooses how.
VALUES = {
    "bigint": "v * 4294967297",
    "smallint": "v % 30000",
    "boolean": "v % 2 = 0",
    "uuid": "md5(v::text)::uuid",
    "date": "date '2000-01-01' + v",
    "text": "repeat('x', v % 200) || v",
    "bytea": "(repeat('long', CASE WHEN v % 100 = 1 THEN 6000 ELSE 0 END) || v)::bytea",
    "name": "v::text",
    "label": "v::text",
    "char(12)": "v || repeat(' ', n % 3)",
    "citext": "CASE WHEN n % 2 = 0 THEN 'Ab' ELSE 'aB' END || v",
    "numeric": "round(v, n % 3)",
    "float8": "CASE v % 50 WHEN 0 THEN 'NaN' WHEN 1 THEN 0::float8 * (n % 2 - 0.5) ELSE v END",
    "interval": "CASE WHEN n % 2 = 0 THEN v * interval '1 day' ELSE v * interval '24 hours' END",
    "inet": "inet '10.0.0.0' + v",
    "jsonb": "jsonb_build_object('a', round(v, n % 2))",
    "numrange": "numrange(round(v, n % 2), NULL)",
    "numbers": "ARRAY[v, nullif(v % 2, 0)]",
    "pair": "(round(v, n % 2), NULL)",
    "mood": "(enum_range(NULL::mood))[v % 3 + 1]",
    # These have no hash.
    "money": "v",
    "varbit": "v::bit(20)",
    "tsvector": "('w' || v)::tsvector",
    "money[]": "ARRAY[v::money]",
}
LAYOUTS = [
    "CREATE TABLE t ({columns})",
    """CREATE TABLE t ({columns}) PARTITION BY HASH (n);
       CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0) PARTITION BY LIST (n);
       CREATE TABLE t00 PARTITION OF t0 DEFAULT;
       CREATE TABLE t1 (gone int, {reversed});
       ALTER TABLE t1 DROP gone;
       ALTER TABLE t ATTACH PARTITION t1 FOR VALUES WITH (MODULUS 2, REMAINDER 1)""",
]


@pytest.mark.parametrize("first_type", VALUES)
def test_it_agrees_with_group_by(conn, first_type):
    choose = random.Random(first_type)
    types = [first_type, *choose.sample(sorted(VALUES), choose.choice([0, 0, 1, 2]))]
    names = [f"k{number}" for number in range(len(types))]
    key = ", ".join(names)
    columns = ["n int", *(f"{name} {type_}" for name, type_ in zip(names, types))]
    rows = choose.choice([300, 30_000])
    possible_keys = rows * choose.choice([1, 30, 3000]) // 100
    predicate = choose.choice(["true", "n % 3 > 0"])
    nulls_distinct = choose.choice([True, False])

    values = (f"CASE WHEN random() > 0.02 THEN ({VALUES[type_]})::{type_} END" for type_ in types)
    layout = choose.choice(LAYOUTS)
    conn.execute(f"""
        {TYPES};
        {layout.format(columns=", ".join(columns), reversed=", ".join(reversed(columns)))};
        SELECT setseed({choose.random()});
        INSERT INTO t SELECT n, {", ".join(values)}
        FROM (SELECT n, (random() * {possible_keys})::int FROM generate_series(1, {rows}) n) r (n, v);
        DELETE FROM t WHERE n % 10 = 0;
        CREATE INDEX i ON t ({key}) WHERE {predicate};
        SELECT advisory_ingest.guard_unique('i', nulls_distinct => {nulls_distinct});
        {LITTLE_MEMORY}""")

    conditions = [predicate, f"num_nulls({key}) = 0" if nulls_distinct else "true"]
    grouped = f"FROM t WHERE {' AND '.join(conditions)} GROUP BY {key} HAVING count(*) > 1"
    # Any of a key's spellings may be reported, so its text is read back and compared as a key.
    conn.execute(f"CREATE TYPE key AS ({', '.join(columns[1:])})")
    parsed = "key::key" if len(types) > 1 else f"ROW(key::{first_type})::key"
    wrong = f"""
        SELECT count(*), count(*) FILTER (WHERE (expected.*) IS DISTINCT FROM (found.*))
        FROM (SELECT row_number() OVER (ORDER BY {key}), ROW({key})::key, count(*) {grouped})
             AS expected (place, key, copies)
        FULL JOIN (SELECT ordinality, {parsed}, copies
                   FROM advisory_ingest.find_duplicates('i') WITH ORDINALITY)
             AS found (place, key, copies) USING (place)"""
    ((duplicates, mismatches),) = conn.rows(wrong)
    assert duplicates > 0 and mismatches == 0


@pytest.mark.parametrize("key", ["n", "n / 2", "0", "n::money"])
def test_a_table_far_beyond_the_memory_limit_is_read_once(conn, key):
    conn.execute(f"""
        CREATE TABLE t AS SELECT {key} AS k
        FROM generate_series(0, 299999) n, generate_series(0, (n % 999 = 0)::int);
        CREATE INDEX i ON t (k)""")
    expected = conn.rows("SELECT k::text, count(*) FROM t GROUP BY k HAVING count(*) > 1 ORDER BY t.k")
    rows = conn.value("SELECT count(*) FROM t")
    conn.execute(f"{LITTLE_MEMORY}; SET max_parallel_workers_per_gather = 0")
    read = "SELECT seq_tup_read, idx_scan FROM pg_stat_xact_user_tables WHERE relname = 't'"
    with conn.transaction():
        ((rows_read, index_scans),) = conn.rows(read)
        assert conn.rows(FIND) == expected
        assert conn.rows(read) == [(rows_read + rows, index_scans)]


def test_its_memory_does_not_grow_with_the_table(conn):
    conn.execute(f"""
        CREATE FUNCTION watched(k text, n int) RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            IF n % 50000 = 0 THEN
                RAISE NOTICE '%', (SELECT sum(total_bytes) FROM pg_backend_memory_contexts);
            END IF;
            RETURN k;
        END $$;
        CREATE TABLE t AS SELECT n, lpad((n / 2)::text, 100) AS k FROM generate_series(0, 150000) n;
        CREATE INDEX i ON t (watched(k, n));
        {LITTLE_MEMORY}""")
    sizes = []
    conn.add_notice_handler(lambda notice: sizes.append(int(notice.message_primary)))
    assert len(conn.rows(FIND)) == 75_000
    assert len(sizes) == 4 and max(sizes) - sizes[0] < 2 * 1024 * 1024


def test_it_sees_what_the_callers_snapshot_sees(db, conn):
    conn.execute(TWINS)
    writer = db.connect(autocommit=False)
    writer.execute("INSERT INTO t VALUES (2)")
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert conn.rows(FIND) == [("1", 2)]
    writer.commit()
    conn.execute("INSERT INTO t VALUES (1)")
    assert conn.rows(FIND) == [("1", 3)]
    conn.execute("COMMIT")
    assert conn.rows(FIND) == [("1", 3), ("2", 2)]


def test_it_finds_what_a_damaged_unique_index_has_let_in(db, conn):
    fold = "CREATE OR REPLACE FUNCTION fold(k text) RETURNS text IMMUTABLE LANGUAGE sql RETURN {}"
    conn.execute(f"""
        {fold.format("k")};
        CREATE TABLE t (k text, stored text GENERATED ALWAYS AS (fold(k)) STORED UNIQUE);
        CREATE UNIQUE INDEX i ON t (fold(k));
        INSERT INTO t VALUES ('a'), ('A');
        {fold.format("lower(k)")}""")
    assert db.rows(FIND) == [("a", 2)]
    assert db.rows("SELECT * FROM advisory_ingest.find_duplicates('t_stored_key')") == []


def test_it_sees_the_children_of_plain_inheritance(conn):
    conn.execute(f"{TWINS}; CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (1), (2)")
    assert conn.rows(FIND) == [("1", 3), ("2", 2)]


@pytest.mark.parametrize(
    "key, needed",
    [("(k)", "k"), ("(k) INCLUDE (other)", "k"), ("(k) WHERE other IS NULL", "k, other"),
     ("((t))", "k, other"), ("((1))", "other")],
)  # fmt: skip
def test_it_needs_the_rights_that_a_query_would(db, conn, key, needed):
    conn.execute(f"""
        CREATE ROLE reader LOGIN;
        {TWINS}; DROP INDEX i; CREATE INDEX i ON t {key};
        GRANT SELECT ({needed}) ON t TO reader""")
    reader = db.connect(user="reader")
    assert reader.rows(FIND) == conn.rows(FIND) != []
    for column in needed.split(", "):
        conn.execute(f"GRANT SELECT ({needed}) ON t TO reader; REVOKE SELECT ({column}) ON t FROM reader")
        with pytest.raises(errors.InsufficientPrivilege, match="table t"):
            reader.rows(FIND)

    index = conn.value("SELECT 'i'::regclass::oid")
    conn.execute("GRANT SELECT ON t TO reader; REVOKE USAGE ON SCHEMA public FROM PUBLIC")
    with pytest.raises(errors.InsufficientPrivilege, match="schema public"):
        reader.rows(f"SELECT * FROM advisory_ingest.find_duplicates({index})")


def test_it_refuses_rows_that_it_cannot_read(db, conn):
    conn.execute("""
        CREATE MATERIALIZED VIEW unfilled AS SELECT 1 AS k WITH NO DATA;
        CREATE INDEX i ON unfilled (k)""")
    with pytest.raises(errors.ObjectNotInPrerequisiteState):
        conn.rows(FIND)

    conn.execute("""
        DROP INDEX i;
        CREATE FOREIGN DATA WRAPPER nothing;
        CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
        CREATE TABLE t (k int) PARTITION BY LIST (k);
        CREATE FOREIGN TABLE far PARTITION OF t DEFAULT SERVER nowhere;
        CREATE INDEX i ON t (k)""")
    with pytest.raises(errors.FeatureNotSupported, match="foreign table"):
        conn.rows(FIND)

    other = db.connect()
    other.execute(TWINS.replace("TABLE", "TEMPORARY TABLE"))
    assert other.rows(FIND) == [("1", 2)]
    index = other.value("SELECT 'i'::regclass::oid")
    with pytest.raises(errors.FeatureNotSupported, match="another session"):
        conn.rows(f"SELECT * FROM advisory_ingest.find_duplicates({index})")


def test_it_runs_on_a_standby(new_cluster):
    primary = new_cluster()
    db = primary.create_database()
    db.execute(TWINS)
    standby = new_cluster(standby_of=primary)
    assert standby.database("test").rows(FIND) == [("1", 2)]
    db.execute("ALTER TABLE t SET UNLOGGED")
    standby.catch_up_with(primary)
    with pytest.raises(errors.FeatureNotSupported, match="during recovery"):
        standby.database("test").rows(FIND)


@pytest.mark.parametrize("drop", ["DROP INDEX i", "DROP TABLE t"])
def test_the_index_can_go_while_it_waits(db, conn, drop):
    conn.execute(TWINS)
    dropper, finder = db.connect(autocommit=False), db.connect()
    dropper.execute(drop)
    answer = in_thread(finder.rows, FIND)
    wait_until_blocked(conn, finder)
    dropper.commit()
    with pytest.raises(errors.WrongObjectType):
        answer.result()


@pytest.mark.parametrize("columns", ["k text", "k int, other int"])
def test_the_typed_list_refuses_other_types(conn, columns):
    conn.execute(TWINS)
    with pytest.raises(errors.DatatypeMismatch):
        conn.rows(f"SELECT * FROM advisory_ingest.duplicated_keys('i') AS (key text, copies int8, {columns})")
