"""upsert_rows against a dictionary, alone and in races. MODEL_SEED and MODEL_STEPS widen the search."""

import json
import os
import random
from collections import Counter, defaultdict

import psycopg
import pytest

from pgcluster import in_thread

SEED = int(os.environ.get("MODEL_SEED", 1))
STEPS = int(os.environ.get("MODEL_STEPS", 120))
PARTS = 4

TABLE = "CREATE TABLE t (id serial, k int, v int, part int DEFAULT 0, note text DEFAULT 'none')"
GUARD = "CREATE INDEX t_k ON t (k); SELECT advisory_ingest.guard_unique('t_k', '{}');"


def partitioned(method, bound):
    return f"{TABLE} PARTITION BY {method};" + "".join(
        f"CREATE TABLE t_{i} PARTITION OF t FOR VALUES {bound.format(i)};" for i in range(PARTS)
    )


HASHED = f"WITH (MODULUS {PARTS}, REMAINDER {{}})"
TABLES = {
    "unique": f"{TABLE}; CREATE UNIQUE INDEX ON t (k)",
    "unique, hashed": partitioned("HASH (k)", HASHED) + "CREATE UNIQUE INDEX ON t (k)",
    "guard, listed": partitioned("LIST (part)", "IN ({})") + GUARD.format("error"),
    "skip, hashed": partitioned("HASH (part)", HASHED) + GUARD.format("skip"),
    # The guard then checks each row again, and claims the key of a row that moves.
    "guard, late trigger": partitioned("LIST (part)", "IN ({})")
    + GUARD.format("error")
    + """CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
         CREATE TRIGGER "~late" BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION pass()""",
}


@pytest.fixture(params=TABLES)
def table(conn, request):
    conn.execute(TABLES[request.param])


def some_objects(rng, keys, version):
    objects = []
    for _ in range(rng.choice([1, 3, 10, 60])):
        optional = {"part": rng.randrange(PARTS), "note": rng.choice(["a", "b", None])}
        fields = {name: value for name, value in optional.items() if rng.random() < 0.7}
        objects.append({"k": rng.randrange(keys), "v": version(), **fields})
    return objects


def upsert(conn, objects, newer="v"):
    query = "SELECT outcome, to_jsonb(stored) - 'id' FROM upsert_rows(NULL::t, %s, %s)"
    return conn.rows(query, [json.dumps(objects), newer])


def apply(model, sent, newer):
    row = model.get(sent["k"])
    if row is not None and newer and sent["v"] <= row["v"]:
        return "kept", row
    model[sent["k"]] = (row or {"part": 0, "note": "none"}) | sent
    return "inserted" if row is None else "updated", model[sent["k"]]


def test_one_caller(conn, table):
    rng, model, outcomes = random.Random(SEED), {}, Counter()
    for step in range(STEPS):
        objects = some_objects(rng, 40, lambda: step + rng.randrange(12))
        newer = rng.choice(["v", "v", "v", None])
        expected = [apply(model, sent, newer) for sent in objects]
        assert upsert(conn, objects, newer) == expected
        outcomes.update(outcome for outcome, _ in expected)
        for key in conn.column("DELETE FROM t WHERE k %% 13 = %s RETURNING k", [rng.randrange(26)]):
            del model[key]
    assert dict(conn.rows("SELECT k, to_jsonb(t) - 'id' FROM t")) == model
    assert conn.value("SELECT last_value FROM t_id_seq") == outcomes["inserted"]
    assert len(outcomes) == 3


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_racing_callers_movers_and_deleters(db, conn, table, isolation):
    """A row's id tells one life of a key from the next. Each life ends with the greatest version
    that met it, and each change in it rests on the one before."""
    keys = 50

    def send(seed):
        rng, history = random.Random(f"{SEED} {seed}"), []
        own = db.connect()
        own.execute(f"SET default_transaction_isolation = '{isolation}'")
        query = "SELECT outcome, (stored).id, (stored).v FROM upsert_rows(NULL::t, %s, 'v')"
        for step in range(STEPS):
            objects = some_objects(rng, keys, lambda: step * 10 + rng.randrange(200))
            commits = rng.random() < 0.9
            try:
                with own.transaction(force_rollback=not commits):
                    answers = own.rows(query, [json.dumps(objects)])
            except psycopg.errors.SerializationFailure:
                assert isolation != "read committed"
                continue
            history += zip(objects, answers) if commits else []
        return history

    def meddle():
        rng, deleted, own = random.Random(SEED), [], db.connect()
        while not all(sender.done() for sender in senders):
            key = rng.randrange(keys)
            try:
                if rng.random() < 0.5:
                    own.execute(f"UPDATE t SET part = (part + 1) % {PARTS} WHERE k = {key}")
                else:
                    deleted += own.rows(f"DELETE FROM t WHERE k = {key} RETURNING id, k, v")
            except psycopg.errors.SerializationFailure:
                pass  # a plain statement fails when its row moves
        return deleted

    senders = [in_thread(send, seed) for seed in range(4)]
    deleted = in_thread(meddle).result()
    lives = defaultdict(list)
    for sender in senders:
        for sent, (outcome, row_id, version) in sender.result():
            assert version >= sent["v"] if outcome == "kept" else version == sent["v"]
            lives[row_id, sent["k"]].append((sent["v"], outcome))

    stored = conn.rows("SELECT id, k, v FROM t")
    assert len({key for _, key, _ in stored}) == len(stored)
    assert deleted
    assert sorted(stored + deleted) == sorted((*life, max(met)[0]) for life, met in lives.items())
    for met in lives.values():
        writes = sorted(each for each in met if each[1] != "kept")
        assert [outcome for _, outcome in writes] == ["inserted"] + ["updated"] * (len(writes) - 1)
        assert len({version for version, _ in writes}) == len(writes)
