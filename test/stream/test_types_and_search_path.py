"""Streams work whatever the driver's types, the search_path and the extension's schema."""

import datetime
import decimal
import uuid

import pytest
from psycopg import errors
from psycopg.types.json import Json, Jsonb

from ledgers import create

ID = uuid.UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
BODY = {"text": 'a "quote", a \\ and a {brace}'}
BODY_TEXT = '{"text": "a \\"quote\\", a \\\\ and a {brace}"}'


@pytest.mark.parametrize("placeholder", ["%s", "%t", "%b"])
def test_arguments_as_psycopg_sends_them(conn, placeholder):
    def call(function, *arguments):
        with conn.transaction(force_rollback=True):
            placeholders = ", ".join([placeholder] * len(arguments))
            answer = conn.value(f"SELECT {function}({placeholders}, 's')", arguments)
            return answer, conn.rows("TABLE t")

    for key_type, stored, forms in [
        ("text", "42", [42, "42"]),
        ("text", str(ID), [ID, str(ID)]),
        ("uuid", ID, [ID, str(ID).upper(), ID.hex]),
        ("bigint", 2**40, [2**40, str(2**40), decimal.Decimal(2**40), float(2**40)]),
        ("date", datetime.date(2027, 1, 2), [datetime.date(2027, 1, 2), "2027-01-02"]),
    ]:
        conn.execute(f"DROP TABLE IF EXISTS t; CREATE TABLE t (k {key_type}, body jsonb)")
        create(conn, "'t', '{k}', 'body'")
        row = [(stored, BODY)]
        for key in forms:
            for body in (BODY_TEXT, Json(BODY), Jsonb(BODY)):
                assert call("ingest_once", key, body) == (True, row)
                assert call("ingest_batch", [key, key], [body, body]) == ([True, False], row)
            assert call("ingest_batch", [key], [None]) == ([True], [(stored, None)])
            assert call("claim_once", key) == (True, [])
            assert call("claim_batch", [key, key]) == ([True, False], [])

    objects = [{"k": "2027-01-02", "body": BODY}] * 2
    texts = ['{"k": "2027-01-02", "body": %s}' % BODY_TEXT] * 2
    for rows in (Json(objects), Jsonb(objects), list(map(Jsonb, objects)), texts):
        assert call("ingest_rows", rows) == ([True, False], row)
    assert call("ingest_rows", []) == call("claim_batch", []) == ([], [])
    assert call("ingest_batch", [], []) == ([], [])
    with pytest.raises(errors.DatatypeMismatch):
        conn.execute(f"SELECT claim_once({placeholder})", [1.5])


def test_a_key_does_not_depend_on_settings(conn):
    conn.execute("CREATE TABLE t (at timestamptz, x float8, raw bytea)")
    create(conn, "'t', '{at,x,raw}'")
    query = "SELECT claim_once((timestamptz '2027-01-02 03:04+00', %s::float8, bytea 'é'), 's')"
    assert conn.value(query, [0.1 + 0.2])
    conn.execute("SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'SQL, DMY'")
    conn.execute("SET extra_float_digits = -5; SET bytea_output = escape")
    assert not conn.value(query, [0.1 + 0.2])
    assert conn.value(query, [0.3])


# A function or an operator that raises, in front of each of the server's own that a stream could use.
SHADOWS = """
CREATE SCHEMA shadow;
CREATE DOMAIN shadow.text AS int; CREATE DOMAIN shadow.json AS int; CREATE DOMAIN shadow.jsonb AS int;
CREATE DOMAIN shadow.regclass AS int; CREATE DOMAIN pg_temp.text AS int;
CREATE TEMP TABLE pg_class (); CREATE TEMP TABLE pg_attribute (); CREATE TEMP TABLE pg_type ();
CREATE TEMP TABLE input_rows (); CREATE TEMP TABLE stream_registry (); CREATE TEMP TABLE t ();
DO $do$
DECLARE
    f record;
BEGIN
    FOR f IN SELECT DISTINCT proname, oidvectortypes(proargtypes) AS arguments FROM pg_catalog.pg_proc
             WHERE pronamespace = 'pg_catalog'::regnamespace AND proname IN (
                 'format', 'to_regclass', 'to_regtype', 'pg_has_role', 'format_type', 'unnest', 'now',
                 'cardinality', 'clock_timestamp', 'json_array_elements', 'jsonb_populate_record',
                 'has_table_privilege', 'array_remove', 'array_replace', 'octet_length', 'texteq', 'oideq',
                 'int4eq', 'nameeqtext', 'textcat') AND NOT 'internal'::regtype = ANY (proargtypes)
                 AND NOT '"any"'::regtype = ANY (proargtypes)
    LOOP
        EXECUTE format($$CREATE FUNCTION shadow.%I(%s) RETURNS boolean LANGUAGE plpgsql
                         AS 'BEGIN RAISE ''shadow called''; END'$$, f.proname, f.arguments);
    END LOOP;
END
$do$;
CREATE OPERATOR shadow.= (FUNCTION = shadow.texteq, LEFTARG = pg_catalog.text, RIGHTARG = pg_catalog.text);
CREATE OPERATOR shadow.= (FUNCTION = shadow.oideq, LEFTARG = oid, RIGHTARG = oid);
CREATE OPERATOR shadow.= (FUNCTION = shadow.int4eq, LEFTARG = int, RIGHTARG = int);
CREATE OPERATOR shadow.|| (FUNCTION = shadow.textcat, LEFTARG = pg_catalog.text, RIGHTARG = pg_catalog.text);
SET search_path = pg_temp, shadow, pg_catalog
"""


@pytest.mark.parametrize("schema", ["public", "advisory_ingest", '"Odd schema"'])
def test_any_schema_and_a_hostile_search_path(db, schema):
    conn = db.cluster.create_database("bare", extension=False).connect()
    conn.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}; CREATE ROLE feeder")
    conn.execute("CREATE TABLE t (k text UNIQUE, n int CHECK (n > 0), tags text[], body jsonb)")
    conn.execute("SET search_path = pg_catalog, pg_temp")
    conn.execute(SHADOWS)
    conn.execute(f"CREATE EXTENSION advisory_ingest SCHEMA {schema}")

    create(conn, "'public.t', '{k}', 'body', on_error => 'reject', remember => '1 h'")
    conn.execute(
        "SELECT advisory_ingest.alter_stream('s', remember => '2 h', on_mismatch => 'error')"
    )
    conn.execute("SELECT advisory_ingest.grant_stream('s', 'feeder')")
    conn.execute("SET ROLE feeder")
    assert conn.value(f"SELECT {schema}.ingest_once('a', '1', 's')")
    rows = r'[{"k":"b","tags":["x"]},{"k":"c","n":0},{"k":"\u0000"},{"k":"a","body":1}]'
    answers = conn.value(f"SELECT {schema}.ingest_rows(%s, 's')", [rows])
    assert answers == [True, None, None, False]
    conn.execute("RESET ROLE")
    assert conn.value(f"SELECT {schema}.ingest_once('a', '1')")
    conn.execute("ALTER TABLE public.t RENAME k TO id; ALTER TABLE public.t ALTER id TYPE varchar")
    assert conn.value("SELECT advisory_ingest.forget('{a}', 's')") == 1
    assert conn.value(f"SELECT {schema}.ingest_batch('{{a,d}}', '{{1,1}}', 's')") == [False, True]
    conn.execute("CALL advisory_ingest.prune()")
    assert conn.rows("SELECT advisory_ingest.verify('s')") == []
    assert conn.column("SELECT state FROM advisory_ingest.streams") == ["ready", "ready"]
    conn.execute("SELECT advisory_ingest.revoke_stream('s', 'feeder')")
    conn.execute("DROP TABLE public.t")
    assert conn.column("SELECT name FROM advisory_ingest.streams") == ["default"]

    # The same connection outlives the extension.
    conn.execute("DROP EXTENSION advisory_ingest CASCADE")
    conn.execute(f"CREATE EXTENSION advisory_ingest SCHEMA {schema}")
    assert conn.value(f"SELECT {schema}.ingest_once('a', '1')")


def test_a_schema_that_an_ordinary_role_prepared_is_refused(db):
    conn = db.cluster.create_database("bare", extension=False).connect()
    conn.execute("CREATE ROLE other; CREATE SCHEMA advisory_ingest AUTHORIZATION other")
    with pytest.raises(errors.InsufficientPrivilege):
        conn.execute("CREATE EXTENSION advisory_ingest")


@pytest.mark.parametrize(
    "change, undo",
    [
        ("ALTER TABLE leaf SET UNLOGGED", "ALTER TABLE leaf SET LOGGED"),
        ("CREATE UNLOGGED TABLE more PARTITION OF branch DEFAULT", "DROP TABLE more"),
    ],
)
def test_an_unlogged_partition_stops_the_stream_and_costs_no_key(db, conn, change, undo):
    conn.execute(
        """CREATE TABLE t (k int) PARTITION BY LIST (k);
           CREATE TABLE branch PARTITION OF t DEFAULT PARTITION BY LIST (k);
           CREATE TABLE leaf PARTITION OF branch FOR VALUES IN (1, 2)"""
    )
    create(conn, "'t', '{k}'")
    send = "SELECT ingest_rows(jsonb_build_array(jsonb_build_object('k', %s)), 's')"
    assert conn.value(send, [1]) == [True]
    db.execute(change)
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="which is unlogged"):
        conn.execute(send, [2])
    db.execute(undo)
    assert conn.value(send, [2]) == [True]
