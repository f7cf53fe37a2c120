"""Each kind of call, while the server throws its caches away at every chance.

That is a hundred times as slow, so the set-up runs without it. Only a server with assertions has
the setting: see `make test-assert`."""

import pytest

from shop import Shop, send

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(autouse=True)
def needs_assertions(conn):
    if conn.value("SHOW debug_assertions") == "off":
        pytest.skip("needs a server with assertions")


def discarding(db, role="postgres"):
    conn = db.connect()
    conn.execute(f'SET debug_discard_caches = 1; SET ROLE "{role}"')
    return conn


def test_the_everyday_calls(db):
    shop = Shop.open(db)
    answers = send(discarding(db, "writer"), [1, shop.acknowledged])
    assert all(answer == [False, True] for answer in answers.values()), answers


def test_policies_triggers_and_upkeep(db, conn):
    conn.execute(
        """CREATE ROLE one; CREATE TABLE t (tenant text, id int) PARTITION BY LIST (tenant);
           CREATE TABLE late AS SELECT 'one' AS tenant, 1 AS id;
           ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (tenant = current_user);
           SELECT advisory_ingest.create_stream('s', 't', '{tenant,id}', on_error => 'reject');
           SELECT advisory_ingest.grant_stream('s', 'one');
           ALTER TABLE t ATTACH PARTITION late DEFAULT;
           SELECT advisory_ingest.create_counter('c', bounded => true, initial => 5);
           ALTER TABLE advisory_ingest.counter_c_shards ADD CHECK (product <> '')"""
    )
    rows = """[{"tenant": "one", "id": 1}, {"tenant": "one", "id": 2}, {"id": "bad"}]"""
    assert discarding(db, "one").value("SELECT ingest_rows(%s, 's')", [rows]) == [False, True, None]

    owner = discarding(db)
    for call, answer in [
        ("advisory_ingest.forget(ARRAY['(one,1)'], 's')", 1),
        ("sharded_take('p', 'first', 2, 'c')", "taken"),
        ("advisory_ingest.drop_products('{p}', 'c')", 1),
        ("sharded_take('p', 'second', 3, 'c')", "taken"),
        ("sharded_release('p', 'first', 'c')", 0),
        ("sharded_release('p', 'second', 'c')", 3),
    ]:
        assert owner.value(f"SELECT {call}") == answer
    owner.execute("CALL advisory_ingest.compact_counter('c')")
    assert owner.value("SELECT sharded_value('p', 'c')") == 5


def test_guards_and_get_or_create(db, conn):
    conn.execute(
        """CREATE FUNCTION fold(k text) RETURNS text IMMUTABLE RETURN lower(k);
           CREATE TABLE t (id serial, k text, part int DEFAULT 0) PARTITION BY LIST (part);
           CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0); CREATE TABLE t1 (LIKE t);
           INSERT INTO t (k) VALUES ('a'), ('A'); INSERT INTO t1 VALUES (9, 'b', 1);
           CREATE INDEX t_k ON t (fold(k)); SELECT advisory_ingest.guard_unique('t_k', 'skip')"""
    )
    owner = discarding(db)
    owner.execute("ALTER TABLE t ATTACH PARTITION t1 FOR VALUES IN (1)")
    assert owner.column("INSERT INTO t (k) VALUES ('B'), ('c') RETURNING k") == ["c"]
    assert owner.execute("UPDATE t SET part = 1 WHERE id = 2").rowcount == 1
    rows = """[{"k": "B"}, {"k": "d"}, {"k": "e"}]"""
    assert owner.column("SELECT created FROM get_or_create(NULL::t, %s)", [rows]) == [False, True, True]
    assert owner.rows("SELECT * FROM advisory_ingest.find_duplicates('t_k')") == [("a", 2)]
