"""Where in a query a call that spends a key may stand."""

import psycopg
import pytest

from pgcluster import in_thread, wait_until_blocked


@pytest.fixture
def tables(conn):
    conn.execute(
        """CREATE TABLE account (id int PRIMARY KEY, n bigint); INSERT INTO account VALUES (1, 0);
           CREATE TABLE waiting AS SELECT id, -id AS x FROM generate_series(1, 3) id;
           CREATE TABLE done (id int);
           CREATE VIEW fresh AS SELECT * FROM waiting WHERE claim_once(id);
           CREATE FUNCTION is_new(key int) RETURNS boolean LANGUAGE sql RETURN claim_once(key);
           CREATE FUNCTION coin() RETURNS boolean LANGUAGE sql RETURN random() < 2;
           SELECT advisory_ingest.create_counter('stock', bounded => true, initial => 5)"""
    )


@pytest.mark.parametrize(
    "call",
    [
        "claim_once('e')",
        "(claim_batch('{e}'))[1]",
        "ingest_once('e', '1')",
        "ingest_once('e', '1'::jsonb)",
        "(ingest_batch('{e}', '{1}'))[1]",
        """(ingest_rows('{"key": "e"}'))[1]""",
        "sharded_incr('p', 'e')",
        "(sharded_incr_batch('{p}', '{e}'))[1]",
        "sharded_take('p', 'e', 1, 'stock') = 'taken'",
        "sharded_take_all('{p}', 7, NULL, 'stock') = 'taken'",
        "sharded_release('p', 'e', 'stock') = 0",
    ],
)
def test_no_call_can_be_the_condition_of_an_update(conn, tables, call):
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="updates, deletes or locks"):
        conn.execute(f"UPDATE account SET n = n + 10 WHERE id = 1 AND {call}")
    assert conn.value(f"SELECT {call}")


REFUSED = [
    # A wait for a row would repeat the call.
    "UPDATE account SET n = n + claim_once('e')::int",
    "DELETE FROM waiting WHERE claim_once(id)",
    "UPDATE waiting SET x = 0 WHERE (SELECT claim_once(id))",
    "UPDATE waiting SET x = 0 WHERE true IN (SELECT claim_once('e'))",
    "UPDATE account SET n = 1 FROM (SELECT claim_once('e') AS new) c WHERE new",
    "UPDATE waiting SET x = 0 WHERE is_new(id)",
    "WITH u AS (UPDATE waiting SET x = 0 WHERE claim_once(id)) SELECT",
    "MERGE INTO account a USING waiting w ON a.id = w.id WHEN MATCHED AND claim_once(w.id) THEN DELETE",
    "SELECT claim_once(id) FROM waiting FOR UPDATE SKIP LOCKED",
    "SELECT * FROM waiting WHERE claim_once(id) FOR SHARE",
    "UPDATE waiting SET x = 0 WHERE (SELECT (SELECT claim_once(id)))",
    # Rows would be dropped after the call.
    "WITH c AS (SELECT * FROM waiting WHERE claim_once(id)) SELECT * FROM c ORDER BY x LIMIT 1",
    "SELECT * FROM unnest('{1,2}'::int[], claim_batch('{1,2}')) u (id, new) ORDER BY id LIMIT 1",
    "SELECT * FROM waiting WHERE x = 5 OR (claim_once(id) AND x = -1)",
    "SELECT * FROM waiting WHERE NOT (NOT claim_once(id) OR x <> -1)",
    "SELECT * FROM (SELECT row_number() OVER () AS n FROM waiting WHERE claim_once(id)) s WHERE n = 1",
    "SELECT * FROM (SELECT *, claim_once(id) AS new FROM waiting) s WHERE new AND id NOT IN (TABLE done)",
    "SELECT claim_once(id) FROM waiting ORDER BY x FETCH FIRST 1 ROW WITH TIES",
    "(SELECT id FROM waiting WHERE claim_once(id) INTERSECT SELECT 1) UNION SELECT 1",
    "SELECT claim_once(id), id FROM waiting GROUP BY 1, 2 ORDER BY 2 DESC LIMIT 1",
    "INSERT INTO done SELECT 1 WHERE now() < '2000-01-01' AND claim_once('e')",
    "INSERT INTO done SELECT id FROM waiting WHERE claim_once(id) ORDER BY x LIMIT 1",
    "SELECT * FROM waiting WHERE claim_once(id) OFFSET 1",
    "SELECT * FROM waiting JOIN account USING (id) WHERE claim_once(waiting.id)",
    "SELECT * FROM waiting w JOIN account a ON a.id = w.id AND claim_once(w.id)",
    "SELECT * FROM waiting WHERE x = -1 AND claim_once(id)",
    "SELECT * FROM waiting WHERE claim_once(id) AND id IN (SELECT id FROM account)",
    "SELECT * FROM account WHERE id IN (SELECT id FROM waiting WHERE claim_once(id))",
    "SELECT * FROM waiting WHERE (SELECT claim_once(id)) ORDER BY x LIMIT 1",
    "SELECT * FROM waiting WHERE is_new(id) ORDER BY x LIMIT 1",
    "SELECT * FROM fresh ORDER BY x LIMIT 1",
    "SELECT * FROM (SELECT * FROM waiting WHERE claim_once(id) ORDER BY x) s LIMIT 1",
    "SELECT * FROM (SELECT *, claim_once(id) AS new FROM waiting) s WHERE new ORDER BY x LIMIT 1",
    "SELECT * FROM waiting, claim_once(id) new WHERE new ORDER BY x LIMIT 1",
    "SELECT * FROM waiting w, account, claim_once(w.id)",
    "SELECT DISTINCT ON (x > 0) claim_once(id) FROM waiting",
    "SELECT claim_once(id) FROM waiting ORDER BY 1 LIMIT 1",
    "SELECT claim_once(id) FROM waiting OFFSET 1",
    "SELECT id FROM waiting WHERE claim_once(id) GROUP BY id HAVING count(*) > 1",
    "SELECT id FROM waiting GROUP BY id HAVING claim_once(id) AND count(*) > 1",
    "SELECT id FROM waiting WHERE claim_once(id) INTERSECT SELECT 1",
    "SELECT WHERE claim_once('a') AND claim_once('b')",
    # One key would be claimed for each row.
    "INSERT INTO done SELECT id FROM waiting WHERE claim_once('batch')",
    "SELECT * FROM waiting, (SELECT claim_once('batch') AS new) c WHERE new",
    "SELECT * FROM waiting, (VALUES (claim_once('a')), (claim_once('b'))) v",
]


def test_forms_that_could_lose_an_event_are_refused(conn, tables):
    for query in REFUSED:
        with pytest.raises(psycopg.errors.FeatureNotSupported) as refusal:
            conn.execute(query)
            pytest.fail(query)
        assert "WITH query" in refusal.value.diag.message_hint, query
    assert conn.value("SELECT count(*) FROM advisory_ingest.stream_default_log") == 0


# Each returns as many rows as it spends keys.
SAFE = [
    "SELECT claim_once(id) FROM waiting",
    "SELECT claim_once(id) FROM waiting ORDER BY x LIMIT 2",
    "SELECT claim_once(w.id) FROM waiting w JOIN account USING (id)",
    "SELECT claim_once(id) FROM waiting WHERE coin() LIMIT 2",
    "SELECT claim_once(id) FROM (SELECT * FROM waiting LIMIT 2 FOR UPDATE SKIP LOCKED) q",
    "SELECT * FROM waiting WHERE claim_once(id) ORDER BY x",
    "SELECT * FROM waiting WHERE claim_once(id) AND now() > '2000-01-01'",
    "SELECT * FROM waiting WHERE CASE WHEN x = -1 THEN claim_once(id) END",
    "SELECT * FROM waiting WHERE is_new(id)",
    "TABLE fresh",
    "SELECT * FROM fresh LIMIT ALL OFFSET 0",
    "SELECT * FROM (SELECT claim_once('e')) s LIMIT 1",
    "SELECT * FROM claim_once('e') LIMIT 1",
    "WITH c AS (SELECT claim_once('e')) SELECT * FROM c LIMIT 1",
    "SELECT 1 WHERE CASE WHEN now() > '2000-01-01' THEN claim_once('e') END",
    "SELECT * FROM waiting, claim_once(id) new WHERE new",
    "SELECT * FROM (SELECT *, claim_once(id) AS new FROM waiting) s WHERE new",
    "SELECT id FROM waiting GROUP BY id HAVING claim_once(id)",
    "SELECT 1 WHERE claim_once('e') LIMIT 1",
    "INSERT INTO done SELECT 1 WHERE claim_once('e') RETURNING id",
    "INSERT INTO done SELECT id FROM waiting WHERE claim_once(id) RETURNING id",
    "INSERT INTO done VALUES (claim_once('a')::int), (claim_once('b')::int) RETURNING id",
    "INSERT INTO account VALUES (1) ON CONFLICT (id) DO UPDATE SET n = 1 WHERE claim_once('e') RETURNING id",
    """INSERT INTO done SELECT id FROM (SELECT array_agg(id) AS ids FROM waiting GROUP BY id / 2) batch,
       unnest(ids, claim_batch(ids)) u (id, new) WHERE new RETURNING id""",
    """WITH chosen AS MATERIALIZED (SELECT * FROM waiting JOIN account USING (id) ORDER BY x LIMIT 1)
       INSERT INTO done SELECT id FROM chosen WHERE claim_once(id) RETURNING id""",
    "UPDATE waiting SET x = 0 RETURNING claim_once(id)",
    "SELECT * FROM account WHERE id = 1 AND (SELECT claim_once('e')) AND coin() LIMIT 1",
]


def test_safe_forms_use_every_key_that_they_spend(conn, tables):
    spent = "SELECT sum(cardinality(key_1)) FROM advisory_ingest.stream_default_log"
    for query in SAFE:
        with conn.transaction(force_rollback=True):
            assert len(conn.rows(query)) == conn.value(spent), query


@pytest.mark.parametrize(
    "update",
    [
        "UPDATE account SET n = n + 10 WHERE id = 1 AND (SELECT claim_once('e'))",
        "UPDATE account SET n = n + 10 FROM claim_once('e') new WHERE id = 1 AND new",
        """WITH claimed AS (SELECT id FROM waiting WHERE claim_once(id))
           UPDATE account a SET n = n + 10 FROM claimed c WHERE a.id = c.id""",
    ],
)
def test_the_hinted_forms_apply_once_after_a_wait_for_the_row(db, conn, tables, update):
    holder, waiter = db.connect(autocommit=False), db.connect()
    holder.execute("UPDATE account SET n = n + 1")
    done = in_thread(waiter.execute, update)
    wait_until_blocked(conn, waiter)
    holder.commit()
    done.result()
    conn.execute(update)
    assert conn.value("SELECT n FROM account") == 11


def test_calls_outside_a_query_are_left_alone(conn, tables):
    conn.execute("ALTER TABLE done ADD new boolean DEFAULT claim_once('default')")
    with conn.cursor().copy("COPY done (id) FROM STDIN WHERE claim_once(id)") as copy:
        copy.write("1\n1\n2\n")
    assert conn.column("SELECT id FROM done") == [1, 2]


@pytest.mark.parametrize(
    "source",
    [
        "LATERAL (SELECT claim_once(id) AS new) c",
        "LATERAL (SELECT sharded_take('p', id, 1, 'stock') = 'taken' AS new) c",
        "unnest(claim_batch(ids)) new",
        "LATERAL (VALUES (claim_once(id)), (false)) v (new)",
    ],
)
def test_an_answer_is_not_reused_for_a_later_row(conn, tables, source):
    conn.execute(
        """CREATE TABLE repeats AS SELECT i % 3 AS id, ARRAY[i % 3] AS ids FROM generate_series(1, 10000) i;
           ANALYZE repeats"""
    )
    assert conn.value(f"SELECT count(*) FROM repeats, {source} WHERE new") == 3
    assert conn.value("SHOW enable_memoize") == "on"
