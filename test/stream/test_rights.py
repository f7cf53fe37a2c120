"""A stream runs nobody's code as a superuser, and tells and spends nothing that a plain statement
could not."""

import psycopg
import pytest

from ledgers import LOG, create

DENIED = psycopg.errors.InsufficientPrivilege


@pytest.fixture
def owner(db, conn):
    """An ordinary role with a function that fails when anybody else runs it."""
    conn.execute(
        """CREATE ROLE owner LOGIN; CREATE ROLE one LOGIN; CREATE ROLE two LOGIN;
           GRANT CREATE ON SCHEMA public, advisory_ingest TO owner"""
    )
    owner = db.connect(user="owner")
    owner.execute(
        """CREATE FUNCTION only_as_owner() RETURNS boolean LANGUAGE plpgsql AS $$
           BEGIN
               IF current_user <> 'owner' THEN RAISE 'ran as %', current_user; END IF;
               RETURN true;
           END$$"""
    )
    return owner


def test_no_function_in_the_extensions_schema_stands_in_for_another(db):
    conn = db.cluster.create_database("bare", extension=False).connect()
    for impostor in [
        "format(text, text) RETURNS text",
        "format(text, text, text) RETURNS text",
        "concat_ws(text, text, text, text) RETURNS text",
        "unnest(text[]) RETURNS SETOF text",
        "sharded_take(text, text, bigint, text) RETURNS text",
        "ingest_batch(text[], text[], text) RETURNS boolean[]",
    ]:
        conn.execute(f"CREATE FUNCTION {impostor} LANGUAGE plpgsql AS $$BEGIN RAISE 'called'; END$$")
    conn.execute("CREATE EXTENSION advisory_ingest; SELECT advisory_ingest.become_shard(0, 1)")
    views = "SELECT viewname FROM pg_views WHERE schemaname = 'advisory_ingest'"
    for view in conn.column(views):
        conn.execute(f"TABLE advisory_ingest.{view}")
    conn.execute("SELECT advisory_ingest.shard_ingest('{0}', '{1}', '{k}', '{1}', 'default')")
    assert not conn.rows(
        """SELECT pg_describe_object(classid, objid, 0) FROM pg_depend JOIN pg_proc p ON p.oid = refobjid
           WHERE refclassid = p.tableoid AND prosrc ~ 'called''; END'"""
    )


def test_a_schema_with_another_roles_function_is_refused(db):
    conn = db.cluster.create_database("bare", extension=False).connect()
    conn.execute(
        """CREATE ROLE early; CREATE SCHEMA advisory_ingest;
           CREATE FUNCTION advisory_ingest.planted() RETURNS int LANGUAGE sql RETURN 1;
           ALTER FUNCTION advisory_ingest.planted OWNER TO early"""
    )
    with pytest.raises(DENIED, match="no superuser owns"):
        conn.execute("CREATE EXTENSION advisory_ingest")


def test_a_cast_of_the_logs_keys_runs_as_the_streams_owner(conn, owner):
    owner.execute(
        f"""CREATE TABLE t (k text); INSERT INTO t VALUES ('a');
            SELECT advisory_ingest.create_stream('s', 't', '{{k}}');
            CREATE TYPE own AS ENUM ('a');
            CREATE FUNCTION spell(own) RETURNS text LANGUAGE sql
                RETURN CASE WHEN only_as_owner() THEN 'a' END;
            CREATE CAST (own AS text) WITH FUNCTION spell;
            ALTER TABLE {LOG} ALTER key_1 TYPE own[] USING key_1::own[]"""
    )
    conn.execute("ALTER TABLE t ALTER k TYPE text")
    assert not conn.value("SELECT claim_once('a', 's')")


def test_a_superusers_stream_runs_no_cast_of_the_targets_owner(conn, owner):
    owner.execute("CREATE TABLE t (k text)")
    create(conn, "'t', '{k}'")
    conn.execute("SELECT claim_once('a', 's')")
    owner.execute(
        """CREATE TYPE own AS ENUM ('a');
           CREATE FUNCTION read(text) RETURNS own LANGUAGE sql
               RETURN CASE WHEN only_as_owner() THEN own 'a' END;
           CREATE CAST (text AS own) WITH FUNCTION read AS ASSIGNMENT"""
    )
    with pytest.raises(DENIED, match="Only the stream's owner"):
        owner.execute("ALTER TABLE t ALTER k TYPE own")
    with pytest.raises(DENIED, match="another role's type"):
        conn.execute("ALTER TABLE t ALTER k TYPE own")


def test_upkeep_by_a_superuser_runs_a_domains_check_as_the_owner(conn, owner):
    owner.execute(
        """CREATE DOMAIN checked AS text CHECK (public.only_as_owner());
           SELECT advisory_ingest.create_stream('s', key_type => 'checked'),
                  advisory_ingest.create_counter('c', 'checked');
           SELECT claim_once('k', 's'), sharded_incr('p', 'r', 1, 'c')"""
    )
    assert conn.value("SELECT advisory_ingest.forget('{k}', 's')") == 1
    assert conn.value("SELECT advisory_ingest.drop_products('{p}', 'c')") == 1


def test_learning_and_upkeep_run_none_of_the_targets_code(db, conn, owner):
    owner.execute(
        """CREATE TABLE t (k int, body jsonb, v int);
           CREATE FUNCTION folded() RETURNS boolean IMMUTABLE LANGUAGE plpgsql
               AS $$BEGIN RETURN public.only_as_owner(); END$$;
           CREATE UNIQUE INDEX ON t (v) WHERE folded()"""
    )
    create(db, "'t', '{k}', 'body', on_mismatch => 'error'")
    owner.execute(
        """CREATE TYPE own AS ENUM ('a');
           CREATE FUNCTION spell(own) RETURNS jsonb LANGUAGE sql RETURN to_jsonb(only_as_owner());
           CREATE CAST (own AS jsonb) WITH FUNCTION spell AS ASSIGNMENT;
           ALTER TABLE t ALTER body TYPE own USING 'a';
           CREATE TABLE child (LIKE t); INSERT INTO child VALUES (1, 'a')"""
    )
    db.connect(user="owner").execute("ALTER TABLE child INHERIT t")
    assert db.value("SELECT advisory_ingest.forget('{1}', 's')") == 1


# Row security


@pytest.fixture
def tenants(db, owner):
    """Roles one and two, each with a stored event."""
    owner.execute(
        """CREATE TABLE t (tenant text, id int, body jsonb);
           ALTER TABLE t ENABLE ROW LEVEL SECURITY;
           CREATE POLICY own ON t USING (tenant = current_user)"""
    )
    create(owner, "'t', '{tenant,id}', 'body', on_mismatch => 'error', on_error => 'reject'")
    connections = []
    for role in ("one", "two"):
        owner.execute("SELECT advisory_ingest.grant_stream('s', %s)", [role])
        connections.append(db.connect(user=role))
        assert connections[-1].value(f"SELECT ingest_once('({role},1)', '1', 's')")
    return connections


@pytest.mark.parametrize("id", [1, 2], ids=["known", "new"])
@pytest.mark.parametrize(
    "call",
    [
        "claim_once('(two,{})', 's')",
        "claim_batch(ARRAY['(one,8)', '(one,9)', '(two,{})'], 's')",
        "ingest_once('(two,{})', '7', 's')",
        "ingest_rows(jsonb_build_object('tenant', 'two', 'id', {}), 's')",
    ],
)
def test_a_tenant_can_neither_spend_nor_learn_anothers_key(tenants, call, id):
    one, two = tenants
    with pytest.raises(DENIED, match="key violates row-level security"):
        one.execute(f"SELECT {call.format(id)}")
    assert two.value("SELECT claim_batch(ARRAY['(two,1)', '(two,2)'], 's')") == [False, True]


def test_a_claim_passes_just_where_an_insert_would(owner, tenants):
    one, _ = tenants
    owner.execute(
        """CREATE TABLE member (role name, tenant text); GRANT SELECT ON member TO PUBLIC;
           INSERT INTO member VALUES ('one', 'shared'), ('two', 'club');
           CREATE POLICY members ON t FOR INSERT WITH CHECK (
               EXISTS (SELECT FROM member m WHERE m.role = current_user AND m.tenant = t.tenant));
           CREATE POLICY small ON t AS RESTRICTIVE USING (true) WITH CHECK (id < 100);
           CREATE POLICY others ON t TO two USING (true);
           CREATE POLICY reading ON t FOR SELECT USING (true)"""
    )

    def passes(statement, key):
        try:
            with one.transaction(force_rollback=True):
                return bool(one.execute(statement, key))
        except DENIED:
            return False

    keys = [(tenant, id) for tenant in ("one", "two", "shared", "club") for id in (5, 500)]
    claimed = [k for k in keys if passes("SELECT claim_once(ROW(%s::text, %s::int), 's')", k)]
    assert claimed == [k for k in keys if passes("INSERT INTO t VALUES (%s, %s)", k)]
    assert claimed == [("one", 5), ("shared", 5)]


def test_a_policy_may_use_a_schema_that_the_caller_may_not(conn, tenants):
    one, _ = tenants
    conn.execute(
        """CREATE SCHEMA private; CREATE VIEW private.me AS SELECT current_user AS name;
           GRANT SELECT ON private.me TO PUBLIC;
           ALTER POLICY own ON t USING (tenant IN (TABLE private.me))"""
    )
    assert one.value("SELECT claim_batch(ARRAY['(one,1)', '(one,2)'], 's')") == [False, True]


@pytest.mark.parametrize("equals", ["=", "IS NOT DISTINCT FROM"])
def test_the_callers_path_does_not_change_what_a_policy_means(conn, tenants, equals):
    one, _ = tenants
    conn.execute(f"ALTER POLICY own ON t USING (tenant {equals} current_user)")
    conn.execute("CREATE SCHEMA mine AUTHORIZATION one")
    one.execute(
        """CREATE FUNCTION mine.yes(text, name) RETURNS boolean LANGUAGE sql RETURN true;
           CREATE OPERATOR mine.= (FUNCTION = mine.yes, LEFTARG = text, RIGHTARG = name);
           SET search_path = mine, pg_catalog, public"""
    )
    with pytest.raises(DENIED):
        one.execute("SELECT claim_once('(two,2)', 's')")


def test_a_policy_on_other_columns_needs_the_whole_row(owner, tenants):
    one, _ = tenants
    owner.execute("ALTER POLICY own ON t USING (tenant = current_user AND body <> '0')")
    with pytest.raises(DENIED) as refusal:
        one.execute("SELECT claim_once('(one,2)', 's')")
    assert "ingest_rows" in refusal.value.diag.message_hint
    assert one.value("SELECT ingest_batch(ARRAY['(one,1)', '(one,2)'], '{1,1}', 's')") == [False, True]
    with pytest.raises(DENIED):
        one.execute("SELECT ingest_once('(two,1)', '1', 's')")


@pytest.mark.parametrize("is_on_at_first", [True, False])
def test_keys_and_rejects_are_hidden_like_the_targets_rows(db, conn, owner, is_on_at_first):
    enable = "ALTER TABLE t ENABLE ROW LEVEL SECURITY"
    owner.execute(f"CREATE TABLE t (k int); {enable if is_on_at_first else ''}")
    create(owner, "'t', '{k}'")
    owner.execute("SELECT advisory_ingest.alter_stream('s', on_error => 'reject')")
    owner.execute("SELECT ingest_batch('{1,secret}', '{NULL,NULL}', 's')")
    if not is_on_at_first:
        owner.execute(enable)
    conn.execute("GRANT pg_read_all_data TO one")
    for table in (LOG, "advisory_ingest.s_rejects"):
        assert db.connect(user="one").rows(f"TABLE {table}") == []
        assert len(owner.rows(f"TABLE {table}")) == 1


# Grants


@pytest.mark.parametrize("revoked", ["INSERT ON app.t", "USAGE ON SCHEMA app"])
def test_a_role_that_may_not_insert_cannot_spend_or_learn_a_key(db, conn, revoked):
    conn.execute("CREATE ROLE feeder LOGIN; CREATE SCHEMA app; CREATE TABLE app.t (k int)")
    create(conn, "'app.t', '{k}'")
    conn.execute("SELECT advisory_ingest.grant_stream('s', 'feeder')")
    feeder = db.connect(user="feeder")
    assert feeder.value("SELECT ingest_once(1, NULL, 's')")
    conn.execute(f"REVOKE {revoked} FROM feeder")
    for call in ("claim_once(2, 's')", "ingest_once(1, NULL, 's')"):
        with pytest.raises(DENIED):
            feeder.execute(f"SELECT {call}")


@pytest.mark.parametrize(
    "change",
    [
        "SELECT",
        "DROP INDEX on_key",
        "DROP INDEX on_key; ALTER TABLE t RENAME day TO other; CREATE UNIQUE INDEX ON t (k)",
        "ALTER TABLE t SET UNLOGGED",
    ],
)
def test_nothing_of_a_grant_stays(conn, change):
    conn.execute(
        """CREATE ROLE feeder; CREATE TABLE t (id serial, k int, day date, note text);
           CREATE UNIQUE INDEX on_key ON t (k, day); GRANT SELECT (note) ON t TO feeder"""
    )
    create(conn, "'t', '{k}'")
    conn.execute(f"SELECT advisory_ingest.grant_stream('s', 'feeder'); {change}")
    conn.execute("SELECT advisory_ingest.revoke_stream('s', 'feeder')")
    assert conn.value("SELECT has_column_privilege('feeder', 't', 'note', 'SELECT')")
    conn.execute("REVOKE SELECT (note) ON t FROM feeder; DROP ROLE feeder")


def test_a_stream_that_is_open_to_all_keeps_no_grant_of_another(conn):
    conn.execute("CREATE ROLE feeder; CREATE TABLE t (k int PRIMARY KEY)")
    create(conn, "'t', '{k}'")
    conn.execute(
        """SELECT advisory_ingest.create_stream('open', 't', '{k}');
           SELECT advisory_ingest.grant_stream('open', 'public'), advisory_ingest.grant_stream('s', 'feeder');
           SELECT advisory_ingest.revoke_stream('s', 'feeder');
           DROP ROLE feeder"""
    )


def test_a_remaining_stream_keeps_only_the_columns_that_it_needs(conn):
    conn.execute("CREATE ROLE feeder; CREATE TABLE t (a int UNIQUE, b int UNIQUE)")
    for name in "ab":
        conn.execute("SELECT advisory_ingest.create_stream(%s, 't', %s)", [name, [name]])
        conn.execute("SELECT advisory_ingest.grant_stream(%s, 'feeder')", [name])
    conn.execute("SELECT advisory_ingest.revoke_stream('a', 'feeder')")
    readable = "SELECT has_column_privilege('feeder', 't', c, 'SELECT') FROM unnest('{a,b}'::text[]) c"
    assert conn.column(readable) == [False, True]


def test_a_sequence_that_another_table_of_the_role_needs_stays(conn):
    conn.execute(
        """CREATE ROLE feeder; CREATE TABLE t (id serial, k int); CREATE TABLE u (LIKE t INCLUDING ALL);
           GRANT INSERT ON u TO feeder"""
    )
    create(conn, "'t', '{k}'")
    conn.execute("SELECT advisory_ingest.grant_stream('s', 'feeder')")
    conn.execute("SELECT advisory_ingest.revoke_stream('s', 'feeder')")
    assert conn.value("SELECT has_sequence_privilege('feeder', 't_id_seq', 'USAGE')")
