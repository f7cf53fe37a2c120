"""With on_error => 'reject', nothing sinks a batch, and no good event is set aside."""

import json
import random

import pytest
from psycopg import errors

REJECTS = "SELECT position, sqlstate FROM advisory_ingest.s_rejects"


def create(conn, columns, arguments=""):
    conn.execute(f"CREATE TABLE t (id int, {columns})")
    conn.execute(
        f"SELECT advisory_ingest.create_stream('s', 't', '{{id}}', on_error => 'reject' {arguments})"
    )


def send(conn, rows):
    rows = rows if isinstance(rows, str | bytes) else json.dumps(rows)
    return conn.value("SELECT ingest_rows(%s, 's')", [rows])


@pytest.mark.parametrize(
    "type, bad",
    [
        ("ltree", '"a..b"'),
        ("hstore", '"a=>"'),
        ("regclass", '"none"'),
        ("jsonpath", '"$$"'),
        ("picky", "0"),
        ("jsonb", "[" * 20000 + "]" * 20000),
        ("text", r'"\u0000"'),
    ],
    ids=lambda value: value[:10],
)
@pytest.mark.parametrize("layout", ["[{}, {}, {}]", "{}\n{}\n{}"], ids=["array", "lines"])
def test_whatever_a_value_raises_sets_its_event_aside_whole(conn, type, bad, layout):
    conn.execute(
        """CREATE EXTENSION ltree; CREATE EXTENSION hstore; SET max_stack_depth = '1MB';
           CREATE FUNCTION refuse(n int) RETURNS boolean LANGUAGE plpgsql
               AS $$BEGIN IF n = 0 THEN RAISE 'no'; END IF; RETURN true; END$$;
           CREATE DOMAIN picky AS int CHECK (refuse(VALUE))"""
    )
    create(conn, f"v {type}")
    event = f'{{"v": {bad}, "id": 2}}'
    assert send(conn, layout.format('{"id": 1}', event, '{"id": 3}')) == [True, None, True]
    assert conn.column("SELECT payload FROM advisory_ingest.s_rejects") == [event]


def test_an_escape_that_the_database_cannot_hold(db):
    db.execute("CREATE DATABASE ascii ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    conn = db.cluster.database("ascii").connect()
    conn.execute("CREATE EXTENSION advisory_ingest")
    create(conn, "v text")
    assert send(conn, [{"id": 1, "v": "é"}, {"id": 2}]) == [None, True]


@pytest.mark.parametrize(
    "file, answers, kept",
    [
        (b'{"id": 1, "v\n{"id": 2}\nnull\n{"id": 3', [None, True, None, None], '{"id": 1, "v'),
        (b'{"id": 1, "v": "\xff"}\n{"id": 2}', [None, True], "\\x" + b'{"id": 1, "v": "\xff"}'.hex()),
        (b'[{"id": 1, "v": "\xc3\xa9", "x": 1}, {"id": 2, "v": "\xff"}, {"id": 3}]', [None, None, True], '{"id": 1, "v": "é", "x": 1}'),
        (b'{"id": 1}\n{\n "v":\n  {"id": 9}\n,"id": 2}', [True, True], None),
        (b'{"id": 1, "v": [\n{"id": 9}\n{"id": 2}', [None, True], '{"id": 1, "v": [\n{"id": 9}'),
        (b'{\n"v": [\n{"id": 1}\n', [None], '{\n"v": [\n{"id": 1}'),
    ],
)
def test_a_broken_line_takes_no_other_with_it(conn, file, answers, kept):
    create(conn, "v text")
    assert send(conn, file) == answers
    assert conn.column("SELECT payload FROM advisory_ingest.s_rejects")[:1] == [kept] * bool(kept)


def test_a_broken_policy_is_no_fault_of_the_events(db, conn):
    create(conn, "v text")
    conn.execute(
        """CREATE ROLE feeder LOGIN; SELECT advisory_ingest.grant_stream('s', 'feeder');
           ALTER TABLE t ENABLE ROW LEVEL SECURITY;
           CREATE POLICY own ON t WITH CHECK (id::text = current_setting('app.unset' || id))"""
    )
    with pytest.raises(errors.UndefinedObject):
        send(db.connect(user="feeder"), [{"id": 1}])


def test_a_mismatch_is_set_aside(conn):
    create(conn, "n int CHECK (n > 0)", ", on_mismatch => 'error'")
    send(conn, [{"id": 1, "n": 1}])
    events = [(1, 2), (1, 1), (2, 0), (2, 1), (2, 2)]
    assert send(conn, [{"id": id, "n": n} for id, n in events]) == [None, False, None, True, None]
    assert conn.rows(REJECTS) == [(1, "ID001"), (3, "23514"), (5, "ID001")]
    assert conn.value("SELECT claim_once(1, 's', 'other')") is None
    assert conn.rows("SELECT key, payload FROM advisory_ingest.s_rejects")[-1] == ("1", "other")


def test_a_bad_repeat_of_a_good_event_is_only_a_duplicate(conn):
    create(conn, "n int CHECK (n > 0)")
    events = [{"id": id, "n": n} for id, n in [(1, 1), (2, 0), (1, 0)]]
    assert send(conn, events) == [True, None, False]


def test_one_bad_event_that_is_repeated_is_claimed_only_a_few_times(conn):
    create(conn, "n int CHECK (n > 0)")
    logged = "SELECT pg_stat_get_xact_tuples_inserted('advisory_ingest.stream_s_log'::regclass)"
    with conn.transaction():
        assert send(conn, [{"id": 1, "n": 0}] * 600) == [None] * 600
        assert conn.value(logged) <= 3


def test_text_after_an_array_is_no_source_of_events(conn):
    create(conn, "v text")
    with pytest.raises(errors.InvalidTextRepresentation):
        send(conn, '[{"id": 1}] {"v": {"id": 9}}')


def test_a_row_without_a_parent_takes_neither_key_nor_unique_value_from_another(conn):
    conn.execute("CREATE TABLE p (id int PRIMARY KEY)")
    create(conn, "parent int REFERENCES p, mail text UNIQUE", ", on_mismatch => 'error'")
    events = [{"id": 1, "parent": 9}, {"id": 1}, {"id": 2, "parent": 9, "mail": "a"}, {"id": 3, "mail": "a"}]
    assert send(conn, events) == [None, True, None, True]
    assert [position for position, _ in conn.rows(REJECTS)] == [1, 3]


def test_a_conflict_under_row_security_is_blamed_on_its_own_row(db, conn):
    create(conn, "mail text UNIQUE, PRIMARY KEY (id)")
    conn.execute(
        """CREATE ROLE feeder LOGIN; SELECT advisory_ingest.grant_stream('s', 'feeder');
           ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY blind ON t FOR INSERT WITH CHECK (true)"""
    )
    events = [{"id": id, "mail": mail} for id, mail in enumerate("abca")]
    assert send(db.connect(user="feeder"), events) == [True, True, True, None]


def test_a_shuffled_chain_beside_an_orphan_takes_few_attempts(conn):
    create(conn, "parent int REFERENCES t (id), PRIMARY KEY (id)")
    events = [{"id": id, "parent": id - 1 if id else None} for id in range(200)] + [{"id": 500, "parent": -1}]
    random.Random(4).shuffle(events)
    before = conn.value("SELECT pg_current_xact_id()::text::bigint")
    assert send(conn, events) == [event["id"] < 500 or None for event in events]
    assert conn.value("SELECT pg_current_xact_id()::text::bigint") - before < 3 * len(events)


NEEDS_EARLIER_PARENT = """
CREATE FUNCTION needs_parent() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.parent IS NOT NULL AND NOT EXISTS (SELECT FROM t WHERE id = NEW.parent) THEN
        RAISE foreign_key_violation;
    END IF;
    RETURN NEW;
END$$;
CREATE TRIGGER needs_parent BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION needs_parent()"""


def good_with_foreign_key(events):
    good = {event["id"]: event for event in events if event["n"] > 0}
    while orphans := [id for id, e in good.items() if e["parent"] not in [None, *good]]:
        del good[orphans[0]]
    return set(good)


def good_with_trigger(events):
    good = {}
    for event in events:
        if event["n"] > 0 and event["parent"] in [None, *good]:
            good[event["id"]] = event
    return set(good)


def good_with_unique(events):
    return set({event["n"]: event["id"] for event in reversed(events) if event["n"] > 0}.values())


@pytest.mark.parametrize(
    "rule, model",
    [
        ("ALTER TABLE t ADD UNIQUE (id), ADD FOREIGN KEY (parent) REFERENCES t (id)", good_with_foreign_key),
        (NEEDS_EARLIER_PARENT, good_with_trigger),
        ("ALTER TABLE t ADD UNIQUE (n)", good_with_unique),
    ],
    ids=["foreign key", "trigger", "unique"],
)
def test_just_the_rows_that_a_model_refuses_are_set_aside(conn, rule, model):
    create(conn, "n int CHECK (n > 0), parent int")
    conn.execute(rule)
    chance = random.Random(2)
    for round in range(40):
        ids = range(round * 100, round * 100 + chance.randrange(1, 30))
        parents = [None, None, None, -1, *ids]
        events = [{"id": id, "n": chance.randrange(30), "parent": chance.choice(parents)} for id in ids]
        good = model(events)
        assert send(conn, events) == [id in good or None for id in ids], events
        assert conn.column("DELETE FROM t RETURNING id") == sorted(good)


def test_a_few_bad_rows_cost_one_more_pass(conn):
    create(conn, "n int CHECK (n > 0), note text")
    marks = """SELECT pg_current_wal_insert_lsn() - '0/0', pg_relation_size('t'),
                      pg_snapshot_xmax(pg_current_snapshot())::text::bigint"""
    chance = random.Random(3)

    def cost(first, bad_in_1000):
        before = conn.rows(marks)[0]
        for start in range(first, first + 10000, 1000):
            bad = chance.sample(range(start, start + 1000), bad_in_1000)
            send(conn, [{"id": i, "n": int(i not in bad), "note": "x" * 40} for i in range(start, start + 1000)])
        return [after - earlier for after, earlier in zip(conn.rows(marks)[0], before)]

    conn.execute("ALTER TABLE t SET (autovacuum_enabled = off)")
    (clean_wal, clean_heap, _), (wal, heap, ids) = cost(0, 0), cost(10000, 10)
    assert wal / clean_wal <= 2.2 and heap / clean_heap <= 2.2 and ids <= 3 * 100
