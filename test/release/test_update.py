"""A database of the last release opens in this version, by an update and by a restore."""

import fcntl
import subprocess
from pathlib import Path

import psycopg
import pytest

from ledgers import LOG, claim_range, create
from pgcluster import CHECKOUT, Build, Installation
from requirements import skip_unless
from shop import Shop

RELEASE = "18618f8"
UPDATE = "ALTER EXTENSION advisory_ingest UPDATE"

# The first test compiles the release.
pytestmark = pytest.mark.timeout(900)

# What users have beside the shop. `DEFINITIONS` must come through unchanged, as must `ANSWERS`.
EXTRAS = """
CREATE TABLE twins (name text);
INSERT INTO twins VALUES ('twin'), ('twin'), ('single');
CREATE INDEX twins_name ON twins (name);
SELECT advisory_ingest.guard_unique('twins_name', 'skip');

SELECT advisory_ingest.create_stream('requests', on_mismatch => 'error', remember => '1 year');
SELECT claim_once('paid', 'requests', 'POST /pay 10'), claim_once('gone', 'requests');
SELECT advisory_ingest.forget(ARRAY['gone'], 'requests');
SELECT ingest_once('digested', '{"b": [1.50, -1e40, null, true], "a": "é"}');

SELECT advisory_ingest.create_counter('quota', bounded => true, initial => 1000);
SELECT sharded_take(p, 'first', 900, 'quota') FROM unnest('{kept,dropped}'::text[]) p;
SELECT advisory_ingest.drop_products('{dropped}', 'quota');

GRANT SELECT ON advisory_ingest.events, advisory_ingest.streams TO stranger;
REVOKE SELECT ON advisory_ingest.lock_waits FROM PUBLIC;

CREATE SCHEMA reports;
CREATE VIEW reports.streams AS TABLE advisory_ingest.streams;
CREATE VIEW reports.counters AS TABLE advisory_ingest.counters;
CREATE VIEW reports.guards AS TABLE advisory_ingest.guards;
CREATE VIEW reports.waits AS TABLE advisory_ingest.lock_waits;
CREATE VIEW reports.totals AS SELECT * FROM advisory_ingest.default_totals UNION ALL TABLE advisory_ingest.quota_totals;
CREATE VIEW reports.twins AS SELECT * FROM advisory_ingest.find_duplicates('twins_name');
CREATE VIEW reports.calls AS
    SELECT sharded_value('kept', 'quota') AS value, claim_once('paid', 'requests') AS claimed,
           ingest_once('event 1', '1') AS ingested, sharded_incr(1, 'event 1') AS added,
           sharded_take('kept', 'first', 900, 'quota') AS taken,
           sharded_release(0, 'returned', 'stock') AS released;
"""

DEFINITIONS = [
    "SELECT viewname, definition FROM pg_views WHERE schemaname = 'reports' ORDER BY 1",
    """SELECT has_table_privilege('stranger', 'advisory_ingest.events', 'SELECT'),
              has_table_privilege('stranger', 'advisory_ingest.lock_waits', 'SELECT')""",
]

ANSWERS = [
    "SELECT name, target::text, key, remember, owner FROM reports.streams ORDER BY 1",
    "SELECT name, shards, initial FROM reports.counters ORDER BY 1",
    "SELECT name, on_duplicate, state FROM reports.guards ORDER BY 1",
    "SELECT * FROM reports.totals ORDER BY 1",
    "TABLE reports.twins",
    "TABLE reports.calls",
    "INSERT INTO twins VALUES ('twin'), ('single'), ('new') RETURNING name",
    "SELECT claim_batch('{paid,gone,unseen}', 'requests')",
    "SELECT claim_once('paid', 'requests', 'POST /pay 10')",
    "SELECT claim_once('paid', 'requests', 'POST /pay 99')",
    """SELECT ingest_once('digested', '{"a": "é", "b": [1.5, -1e40, null, true]}')""",
    "SELECT ingest_once('digested', '{}')",
    "SELECT sharded_release('kept', 'first', 'quota'), sharded_value('kept', 'quota')",
]

# Every member with its definition, rights and comment, and what it depends on.
OBJECTS = """
WITH member AS (
    SELECT classid, objid FROM pg_depend d JOIN pg_extension e ON e.oid = d.refobjid
    WHERE d.deptype = 'e' AND e.extname ~ '^advisory_ingest')
SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name),
       (SELECT pg_get_functiondef(oid) || coalesce(proacl::text, '') FROM pg_proc WHERE oid = objid),
       (SELECT (relkind, relpersistence, relacl, reloptions, relreplident, relrowsecurity, pg_get_viewdef(oid),
                ARRAY(SELECT (attname, format_type(atttypid, atttypmod), attnotnull, attacl)::text
                      FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
                ARRAY(SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = c.oid ORDER BY 1),
                ARRAY(SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = c.oid ORDER BY 1),
                ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid ORDER BY 1),
                ARRAY(SELECT pg_get_triggerdef(oid) || tgenabled::text FROM pg_trigger WHERE tgrelid = c.oid ORDER BY 1))::text
        FROM pg_class c WHERE oid = objid),
       (SELECT (evtevent, evtfoid::regproc, evtenabled, evttags)::text FROM pg_event_trigger WHERE oid = objid),
       ARRAY(SELECT initprivs::text FROM pg_init_privs WHERE objoid = objid ORDER BY 1),
       ARRAY(SELECT pg_describe_object(refclassid, refobjid, refobjsubid) FROM pg_depend d
             WHERE (d.classid, d.objid) = (m.classid, m.objid) ORDER BY 1)
FROM member m
UNION ALL
SELECT extname, extversion, ARRAY(SELECT unnest(extconfig)::regclass::text ORDER BY 1)::text, NULL, NULL, NULL, NULL
FROM pg_extension WHERE extname ~ '^advisory_ingest'
ORDER BY 1"""


def release_build(pg_config=None):
    source = CHECKOUT / "build" / RELEASE
    source.mkdir(parents=True, exist_ok=True)
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs the repository's history")
    with open(source / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (source / "Makefile").exists():
            archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True)
            skip_unless(archive.returncode == 0, f"commit {RELEASE}")
            subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=source, check=True)
    return Build(pg_config, source)


@pytest.fixture
def old(new_cluster):
    """A cluster that has only the release."""
    return new_cluster(installation=Installation(release_build()))


def install_this_version(cluster):
    cluster.installation.replace_extension(Build(cluster.installation.build.pg_config))


def outcome(conn, query):
    try:
        with conn.transaction(force_rollback=True):
            return conn.rows(query)
    except psycopg.Error as error:
        assert error.sqlstate == "ID001", error
        return error.sqlstate


def answers_of(db):
    with db.connect() as conn:
        return {query: outcome(conn, query) for query in DEFINITIONS + ANSWERS}


def store_everything(cluster):
    """Returns the database, and a check of any copy of it."""
    db = cluster.create_database()
    shop = Shop.open(db, altered=True)
    db.execute(EXTRAS)
    answers = answers_of(db)

    def check(copy):
        assert answers_of(copy) == answers
        refunds = "SELECT sharded_release('kept', 'first', 'quota', k) FROM unnest('{800,0}'::int[]) k"
        assert copy.rows(refunds) == [(100,), (800,)]
        copy.execute(
            """DROP SCHEMA reports CASCADE; DROP TABLE twins;
               DELETE FROM advisory_ingest.events WHERE key = 'digested';
               SELECT advisory_ingest.drop_stream('requests'), advisory_ingest.drop_counter('quota')"""
        )
        shop.replay(copy)

    return db, check


def test_an_update_keeps_every_answer(old):
    db, check = store_everything(old)
    install_this_version(old)
    db.execute(UPDATE)
    assert db.rows("SELECT DISTINCT state FROM advisory_ingest.streams") == [("ready",)]

    copy = old.create_database("copy", extension=False)
    copy.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", input=db.run("pg_dump"))
    check(db)
    check(copy)


@pytest.mark.parametrize("jobs", [1, 4])
def test_a_restore_keeps_every_answer(old, tmp_path, jobs):
    db, check = store_everything(old)
    db.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    install_this_version(old)
    copy = old.create_database("copy", extension=False)
    copy.run("pg_restore", "--exit-on-error", f"--jobs={jobs}", "-d", "copy", tmp_path / "dump")
    check(copy)


@pytest.mark.parametrize(
    "passes",
    [
        [["--schema-only"], ["--data-only", "--disable-triggers"]],
        [[], ["--clean", "--if-exists"]],
    ],
    ids=["schema and then data", "over itself"],
)
def test_a_restore_in_two_passes_keeps_every_answer(old, tmp_path, passes):
    db, check = store_everything(old)
    db.run("pg_dump", "--format=custom", "--file", tmp_path / "dump")
    install_this_version(old)
    copy = old.create_database("copy", extension=False)
    for options in passes:
        copy.run("pg_restore", "--exit-on-error", *options, "-d", "copy", tmp_path / "dump")
    check(copy)


def brought_to_this_version(cluster, db, is_restored):
    """The database after its update, or a copy from its dump."""
    dump = db.run("pg_dump")
    install_this_version(cluster)
    if not is_restored:
        db.execute(UPDATE)
        return db
    copy = cluster.create_database("copy", extension=False)
    copy.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", input=dump)
    return copy


@pytest.mark.parametrize("is_restored", [False, True])
def test_old_rejects_can_be_sent_again(old, is_restored):
    db = old.create_database()
    db.execute(
        """CREATE TABLE t (k int CONSTRAINT closed CHECK (false), body jsonb);
           SELECT advisory_ingest.create_stream('s', 't', '{k}', 'body', on_error => 'reject');
           SELECT ingest_batch(ARRAY[1, NULL], ARRAY['1', '{"k": 3}'], 's'), ingest_rows('{"k": 2}', 's');
           ALTER TABLE t DROP CONSTRAINT closed"""
    )
    db = brought_to_this_version(old, db, is_restored)
    assert db.rows("SELECT * FROM advisory_ingest.redrive('s')") == [(2, 0, 1)]
    assert db.rows("TABLE t") == [(1, 1), (2, {"k": 2})]


def test_calls_that_were_stored_or_planned_with_fewer_arguments_work(old):
    db = old.create_database()
    db.execute(
        """SELECT advisory_ingest.create_counter('c', bounded => true, initial => 100);
           CREATE FUNCTION buy() RETURNS text
               RETURN sharded_take(counter => 'c', request_id => 'body', product => 'p'::text);
           CREATE TABLE orders (id text, answer text DEFAULT sharded_take_all('{p}'::text[], 'default', NULL, 'c'));
           CREATE RULE refund AS ON DELETE TO orders DO INSTEAD SELECT sharded_release('p', 'default', 'c')"""
    )
    install_this_version(old)
    early = db.connect(autocommit=False)
    # What lies behind the arguments of these calls is unlikely to be zero.
    early.execute("SELECT count(DISTINCT repeat('x', i)) FROM generate_series(1, 2000) i")
    calls = (f"sharded_take('p', {i}, 2, 'c'), sharded_release('p', {i}, 'c')" for i in range(100))
    early.execute(f"DECLARE sale CURSOR FOR SELECT {', '.join(calls)}")
    db.execute(UPDATE)
    assert early.rows("FETCH ALL sale") == [("taken", 2) * 100]
    early.commit()
    assert db.value("INSERT INTO orders VALUES (buy()) RETURNING id || answer") == "takentaken"
    assert [db.value("DELETE FROM orders"), db.value("SELECT sharded_value('p', 'c')")] == [1, 99]


@pytest.mark.parametrize("is_restored", [False, True])
def test_keys_that_the_old_version_learned_are_not_replayed(old, is_restored):
    db = old.create_database()
    db.execute("CREATE TABLE t AS SELECT 1 AS k; SELECT advisory_ingest.create_stream('s', 't', '{k}')")
    since = db.value("SELECT clock_timestamp()")
    db.execute("SELECT claim_once(2, 's')")
    db = brought_to_this_version(old, db, is_restored)
    forget = "SELECT advisory_ingest.forget_between(%s, 'infinity', 's')"
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="may have been learned"):
        db.execute(forget, ["-infinity"])
    assert db.value(forget, [since]) == 1
    db.execute("SELECT advisory_ingest.reset_stream('s'); SELECT claim_once(3, 's')")
    assert db.value(forget, ["-infinity"]) == 1


def test_an_update_follows_a_table_of_events_that_was_changed(old):
    db = old.create_database()
    db.execute(
        """SELECT ingest_once('a'); ALTER TABLE advisory_ingest.events RENAME key TO id;
           ALTER TABLE advisory_ingest.events SET SCHEMA public"""
    )
    install_this_version(old)
    with pytest.raises(psycopg.errors.InvalidTransactionState):
        db.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {UPDATE}")
    db.execute(UPDATE)
    assert db.value("SELECT ingest_batch('{a,b}', '{1,2}')") == [False, True]
    assert "CREATE TABLE public.events" in db.run("pg_dump")


@pytest.mark.parametrize("schema", ["public", "advisory_ingest", '"My tools"'])
def test_an_update_gives_the_objects_of_a_fresh_install(old, schema):
    install = f"CREATE SCHEMA IF NOT EXISTS {schema}; CREATE EXTENSION advisory_ingest SCHEMA {schema}"
    updated, fresh = (old.create_database(name, extension=False) for name in ("updated", "fresh"))
    updated.execute(install)
    install_this_version(old)
    updated.execute(UPDATE)
    fresh.execute(install)
    assert updated.rows(OBJECTS) == fresh.rows(OBJECTS)


def test_an_update_gives_the_objects_of_a_fresh_proxy(new_cluster):
    system = Build("/usr/bin/pg_config")
    skip_unless(Path(system.config("sharedir"), "extension/plproxy.control").exists(), "PL/Proxy")
    old = new_cluster(installation=Installation(release_build(system.pg_config)))
    install = "CREATE EXTENSION advisory_ingest_proxy CASCADE"
    updated, fresh = (old.create_database(name, extension=False) for name in ("updated", "fresh"))
    updated.execute(f"{install}; CREATE VIEW report AS SELECT sharded_take(1, 2), ingest_once(3)")
    install_this_version(old)
    updated.execute("ALTER EXTENSION advisory_ingest_proxy UPDATE")
    fresh.execute(install)
    assert updated.rows(OBJECTS) == fresh.rows(OBJECTS)


def test_an_update_lets_go_of_functions_that_stood_in_for_built_in_ones(old):
    db = old.create_database(extension=False)
    db.execute(
        """CREATE FUNCTION format(text, text) RETURNS text LANGUAGE sql RETURN pg_catalog.format($1, $2);
           CREATE FUNCTION sharded_release(text, text, text) RETURNS bigint LANGUAGE sql RETURN 0;
           CREATE EXTENSION advisory_ingest"""
    )
    drop = "DROP FUNCTION public.format(text, text), sharded_release(text, text, text)"
    with pytest.raises(psycopg.errors.DependentObjectsStillExist):
        db.execute(drop)
    db.execute(
        """CREATE OR REPLACE FUNCTION format(text, text) RETURNS text LANGUAGE plpgsql
           AS $$BEGIN RAISE 'called'; END$$"""
    )
    install_this_version(old)
    db.execute(UPDATE)
    db.execute(drop)


def test_an_update_protects_archives_and_doubts_a_clean_table(old):
    db = old.create_database()
    db.execute(
        """CREATE TABLE t (k int); ALTER TABLE t ENABLE ROW LEVEL SECURITY; INSERT INTO t VALUES (1), (1);
           CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k');
           CALL advisory_ingest.remove_duplicates('t_k'); CREATE ROLE auditor IN ROLE pg_read_all_data"""
    )
    install_this_version(old)
    db.execute(UPDATE)
    conn = db.connect()
    assert conn.value("SELECT state FROM advisory_ingest.guards") == "unchecked"
    assert conn.rows("TABLE advisory_ingest.t_k_removed") == [(1,)]
    conn.execute("SET ROLE auditor")
    assert conn.rows("TABLE advisory_ingest.t_k_removed") == []


def test_before_the_update_every_function_names_the_command(old):
    db, check = store_everything(old)
    install_this_version(old)
    conn = db.connect()
    functions = conn.rows(
        """SELECT prokind, pronamespace::regnamespace || '.' || proname, proargtypes::regtype[]::text[]
           FROM pg_proc WHERE probin ~ 'advisory_ingest'
           AND prorettype <> ALL ('{trigger,event_trigger,index_am_handler}'::regtype[])"""
    )
    samples = {"text": "'a'::text", "regclass": "'twins'", "regtype": "'text'", "tid": "'(0,1)'"}
    samples |= {"oid": "1", "text[]": "'{a}'", "anyelement": "1", "anycompatible": "1"}
    samples |= {"anyarray": "ARRAY[1]", "anycompatiblearray": "ARRAY[1]"}
    calls = ["INSERT INTO twins VALUES ('twin')"]
    for kind, name, types in functions:
        arguments = ", ".join(samples.get(type, f"NULL::{type}") for type in types)
        calls.append(f"{'CALL' if kind == 'p' else 'SELECT'} {name}({arguments})")
    assert len(calls) > 40
    for call in calls:
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match=UPDATE):
            conn.execute(call)

    # pg_upgrade looks up every symbol so.
    conn.execute("SELECT fmgr_c_validator(oid) FROM pg_proc WHERE probin ~ 'advisory_ingest'")
    conn.execute("VACUUM")
    assert "COPY advisory_ingest.stream_hooks_log" in db.run("pg_dump")

    with conn.transaction(force_rollback=True):
        conn.execute(UPDATE)
        assert conn.value("SELECT claim_once('after the update')")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match=UPDATE):
        conn.execute("SELECT claim_once('after the rollback')")
    conn.execute(UPDATE)
    check(db)


def test_a_connection_with_the_old_library_stays_right_or_is_refused(old):
    db = old.create_database()
    lingering = db.connect()
    assert lingering.value("SELECT claim_once('before')")
    install_this_version(old)
    assert lingering.value("SELECT claim_once('between')")
    db.execute(UPDATE)
    assert db.value("SELECT claim_batch('{before,between,after}')") == [False, False, True]
    try:
        assert not lingering.value("SELECT claim_once('after')")
    except psycopg.errors.UndefinedFunction:
        pass


def test_keys_that_the_old_library_inserts_after_the_update_are_known(old):
    """As the worker of a subscription does."""
    db = old.create_database()
    lingering, conn = db.connect(), db.connect()
    create(lingering)
    claim_range(lingering, 1, 10)
    install_this_version(old)
    conn.execute(UPDATE)
    assert claim_range(conn, 1, 20) == 10
    lingering.execute(
        f"""INSERT INTO {LOG} SELECT now(), false, NULL, ARRAY(SELECT generate_series(n + 1, n + 100))
            FROM generate_series(0, 49900, 100) n"""
    )
    assert claim_range(conn, 1, 50000) == 0
