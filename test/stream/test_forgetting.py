"""seen_at, forget_between, and the erasure of forgotten keys by prune."""

import random

import pytest
from psycopg import errors

from doc_examples import code_blocks
from ledgers import LOG, age, claim, claim_range, create, create_number_type, is_new, problems
from ledgers import repeating, seal_often
from pgcluster import CHECKOUT, in_thread, wait_until_blocked

PRUNE = "CALL advisory_ingest.prune()"


def seen_at(conn, *keys):
    return conn.value("SELECT seen_at(%s::text[], 's')", [list(map(str, keys))])


def now(conn):
    return conn.value("SELECT clock_timestamp()")


def forget(conn, *keys):
    return conn.value("SELECT advisory_ingest.forget(%s::text[], 's')", [list(map(str, keys))])


def forget_between(conn, since="-infinity", until="infinity"):
    return conn.value("SELECT advisory_ingest.forget_between(%s, %s, 's')", [since, until])


def logged(conn):
    return sorted(conn.column(f"SELECT unnest(key_1) FROM {LOG}"))


def test_seen_at_tells_the_first_sight_and_writes_nothing(db, conn):
    create(conn, "key_type => 'bigint', remember => '1 hour'")
    before = now(conn)
    claim(conn, 1, 2)
    after = now(conn)
    claim(conn, 1)
    forget(conn, 2)
    db.connect(autocommit=False).execute("SELECT claim_once(3, 's')")
    with conn.transaction():
        conn.execute("SET TRANSACTION READ ONLY")
        first, *others, again = seen_at(conn, 1, 2, 3, 4, 1)
        assert conn.value("SELECT pg_current_xact_id_if_assigned()") is None
    assert before < first < after and again == first and others == [None] * 3
    assert seen_at(conn) == [] and conn.value("SELECT seen_at('{1}', 's')") == [first]
    age(conn, "2 hours")
    assert seen_at(conn, 1) == [None]
    with pytest.raises(errors.NullValueNotAllowed, match="position 2"):
        conn.execute("SELECT seen_at(ARRAY[1, NULL], 's')")


def test_seen_at_on_a_standby(new_cluster):
    primary = new_cluster()
    conn = primary.create_database().connect()
    create(conn)
    standby = new_cluster(standby_of=primary)
    claim_range(conn, 1, 3000)
    forget(conn, 2, 3)
    claim(conn, 3)
    standby.catch_up_with(primary)
    keys = [1, 2, 3, 1, 3000, 3001]
    assert seen_at(standby.database("test"), *keys) == seen_at(conn, *keys)


def test_seen_at_tells_only_what_a_claim_would(db, conn):
    conn.execute(
        """CREATE ROLE ann LOGIN; CREATE TABLE t (tenant name, k int);
        INSERT INTO t VALUES ('ann', 1), ('bob', 1);
        ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON t USING (tenant = current_user)"""
    )
    create(conn, "'t', '{tenant,k}'")
    ann = db.connect(user="ann")
    with pytest.raises(errors.InsufficientPrivilege):
        seen_at(ann, "(ann,1)")
    conn.execute("SELECT advisory_ingest.grant_stream('s', 'ann')")
    assert seen_at(ann, "(ann,1)") != [None]
    for refused in (lambda: seen_at(ann, "(bob,1)"), lambda: forget_between(ann)):
        with pytest.raises(errors.InsufficientPrivilege):
            refused()


def test_forget_between_takes_its_start_and_not_its_end(conn):
    create(conn)
    for key in (1, 2, 3):
        claim(conn, key)
    _, second, third = seen_at(conn, 1, 2, 3)
    with conn.transaction(force_rollback=True):
        claim(conn, 4)
        assert forget_between(conn) == 4 and all(claim(conn, 1, 2, 3, 4))
    assert forget_between(conn, second, third) == 1
    assert claim(conn, 1, 2, 3) == [False, True, False]
    with pytest.raises(errors.InvalidParameterValue):
        forget_between(conn, third, second)


def test_learned_keys_stay_through_a_cast_an_erasure_and_a_restore(db, conn):
    conn.execute(
        """CREATE TABLE t (k int) PARTITION BY RANGE (k);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1), (2);
        CREATE TABLE high AS SELECT 11 AS k;
        CREATE TABLE u AS TABLE t"""
    )
    create(conn, "'t', '{k}'")
    conn.execute("ALTER TABLE t ATTACH PARTITION high DEFAULT; INSERT INTO t VALUES (3)")
    claim(conn, 4)
    conn.execute("CALL advisory_ingest.learn_keys('s')")
    conn.execute("SELECT advisory_ingest.alter_stream('s', target => 'u')")
    conn.execute("ALTER TABLE u ALTER k TYPE text")
    forget(conn, 2)
    conn.execute(PRUNE)
    copy = db.cluster.create_database("copy", extension=False)
    copy.run("psql", "-Xq", "--set=ON_ERROR_STOP=on", input=db.run("pg_dump"))
    for each in (conn, copy):
        assert forget_between(each) == 1
        assert claim(each, 1, 2, 3, 4, 11) == [False, True, False, True, False]


def test_an_older_row_does_not_take_over(conn):
    create(conn)
    claim(conn, 1)
    forget(conn, 1)
    since = now(conn)
    claim(conn, 1)
    conn.execute(f"DELETE FROM {LOG} WHERE forgotten")  # as a writer does to a long history
    assert forget_between(conn, since) == 1 and is_new(conn, 1)


def test_it_waits_for_claims_of_that_time_and_holds_up_no_writer(db, conn):
    create(conn)
    writer, forgetter = db.connect(autocommit=False), db.connect(autocommit=False)
    claim(conn, 0)
    until = now(conn)
    claim_range(writer, 1, 1000)
    assert forget_between(conn, until=until) == 1
    count = in_thread(forget_between, forgetter)
    wait_until_blocked(conn, forgetter)
    writer.commit()
    assert count.result() == 1000
    assert claim(conn, 1, 2000) == [False, True]
    forgetter.commit()
    assert claim_range(conn, 1, 1000) == 1000 and not is_new(conn, 2000)


def test_the_manuals_replay_stores_each_event_once_beside_writers(db, conn):
    blocks = code_blocks(CHECKOUT / "docs" / "running-streams.md", "sql")
    (replay,) = (block.split("COMMIT")[0] for block in blocks if "forget_between" in block)
    conn.execute("CREATE TABLE signups (email text, at timestamptz DEFAULT now())")
    conn.execute("SELECT advisory_ingest.create_stream('signups', 'signups', '{email}')")
    send = "SELECT ingest_once(%s::text, NULL, 'signups')"
    writer, operator = db.connect(autocommit=False), db.connect()
    writer.execute(send, ["before"])
    call = in_thread(operator.execute, replay)
    wait_until_blocked(conn, operator)
    conn.execute(send, ["meanwhile"])
    writer.commit()
    call.result()
    operator.execute("COMMIT")
    for email in ("before", "meanwhile"):
        conn.execute(send, [email])
    assert sorted(conn.column("SELECT email FROM signups")) == ["before", "meanwhile"]


def test_an_erasure_hides_no_forget_from_an_older_snapshot(db, conn):
    create(conn)
    claim(conn, 1)
    older = db.connect()
    older.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT")
    conn.execute("SET default_transaction_isolation = 'serializable'")
    forget(conn, 1)
    conn.execute(PRUNE)
    with pytest.raises(errors.SerializationFailure):
        is_new(older, 1)
    older.execute("ROLLBACK")
    conn.execute(PRUNE)
    assert logged(conn) == []


def test_serializable_sees_the_conflict(db, conn):
    conn.execute("CREATE TABLE shipped (k int)")
    create(conn)
    claim(conn, 1)
    reader, forgetter = db.connect(), db.connect()
    forgetter.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE shipped")
    reader.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    assert not is_new(reader, 1)
    reader.execute("INSERT INTO shipped VALUES (1); COMMIT")
    with pytest.raises(errors.SerializationFailure):
        forget_between(forgetter)
        forgetter.execute("COMMIT")


def test_prune_erases_a_key_and_leaves_its_neighbours_as_they_were(conn):
    conn.execute("CREATE TABLE t (k text, body jsonb)")
    create(conn, "'t', '{k}', 'body', on_mismatch => 'error'")
    keys = [f"{i}@example.org" for i in range(500)] + [random.Random(1).randbytes(9000).hex()]
    send = "SELECT ingest_batch(%s, %s, 's')"
    conn.execute(send, [keys, list(map(str, range(501)))])
    before = seen_at(conn, *keys)
    assert forget(conn, keys[0], keys[-1]) == 2
    conn.execute(PRUNE)
    assert logged(conn) == sorted(keys[1:-1])
    assert seen_at(conn, *keys) == [None, *before[1:-1], None]
    assert sum(conn.value(send, [keys, list(map(str, range(501)))])) == 2
    assert problems(conn) == []


def test_a_tombstone_stays_while_its_key_may(db, conn):
    create(conn)
    claim(conn, 1)
    forget(conn, 1)
    deleter = db.connect(autocommit=False)
    deleter.execute(f"DELETE FROM {LOG} WHERE NOT forgotten")
    conn.execute(PRUNE)
    deleter.rollback()
    assert seen_at(conn, 1) == [None]
    conn.execute(PRUNE)
    assert logged(conn) == []


def test_a_probe_that_overlaps_the_erasure_does_not_take_the_key_for_known(db, conn):
    """The reader stops while it compares the key's first row, and then meets no tombstone."""
    create_number_type(conn, "SELECT $1::int")
    conn.execute(
        """CREATE OR REPLACE FUNCTION same(number, number) RETURNS boolean LANGUAGE sql AS $$
            SELECT pg_advisory_xact_lock_shared(1) WHERE current_setting('application_name') = 'slow';
            SELECT $1::int = $2::int$$"""
    )
    create(conn, "key_type => 'number'")
    claim(conn, 1)
    forget(conn, 1)
    conn.execute("SELECT pg_advisory_lock(1)")
    reader = db.connect(application_name="slow")
    answer = in_thread(is_new, reader, 1)
    wait_until_blocked(conn, reader)
    conn.execute(PRUNE)
    assert logged(conn) == []
    conn.execute("SELECT pg_advisory_unlock(1)")
    assert answer.result()


def test_neighbours_stay_known_beside_erasures(db, conn):
    create(conn)
    seal_often(conn)
    claim_range(conn, 1, 2000)
    writer, reader = db.connect(), db.connect()

    def replay():
        assert claim_range(writer, 1, 1000) == 0

    def look():
        assert None not in seen_at(reader, *range(1, 1001))

    with repeating(replay, look):
        for first in range(1001, 2001, 20):
            forget(conn, *range(first, first + 20))
            conn.execute(PRUNE)
            conn.execute(f"VACUUM {LOG}")
    conn.execute(PRUNE)
    assert logged(conn) == list(range(1, 1001))


@pytest.mark.parametrize("seed", range(3))
def test_against_a_model(conn, seed):
    """The model has each known key's time, and whether it was learned."""
    chance = random.Random(seed)
    conn.execute("SET synchronous_commit = off; CREATE TABLE t (k int)")
    create(conn, "'t', '{k}'")
    seal_often(conn)
    everything, known, times = range(80), {}, [now(conn)]
    for _ in range(250):
        keys = chance.sample(everything, chance.choice([1, 3, 40]))
        action = chance.choices(["claim", "forget", "between", "prune", "learn"], [9, 6, 2, 1, 1])[0]
        is_undone = chance.random() < 0.2
        after = dict(known)
        with conn.transaction(force_rollback=is_undone):
            if action == "claim":
                assert claim(conn, *keys) == [key not in known for key in keys]
                after = {key: (len(times), False) for key in keys} | known
            elif action == "forget":
                assert forget(conn, *keys) == sum(bool(after.pop(key, None)) for key in keys)
            elif action == "between":
                since, until = sorted(chance.choices(range(len(times))[-12:], k=2))
                after = {k: v for k, v in known.items() if v[1] or not since < v[0] <= until}
                assert forget_between(conn, times[since], times[until]) == len(known) - len(after)
            elif action == "prune":
                conn.execute(PRUNE)
                assert set(logged(conn)) == set(known)
            else:
                conn.execute("TRUNCATE t")
                conn.execute("INSERT INTO t SELECT unnest(%s::int[])", [keys[:5]])
                conn.execute("CALL advisory_ingest.learn_keys('s')")
                after = {key: (len(times), True) for key in keys[:5]} | known
        known = known if is_undone else after
        times.append(now(conn))
        for key, time in zip(everything, seen_at(conn, *everything)):
            step = known.get(key, [0])[0]
            assert times[step - 1] < time < times[step] if step else time is None
        if chance.random() < 0.05:
            conn.execute(f"VACUUM {LOG}")
    assert problems(conn) == []
