"""Events go in as their senders write them, or raise an error that names the cause."""

import datetime
import json
import random

import pytest
from psycopg import errors

MARCH = datetime.datetime(2022, 3, 26, 18, 41, 47, tzinfo=datetime.UTC)


def create(conn, columns, arguments=""):
    conn.execute(f"CREATE TABLE t (id text, {columns})")
    conn.execute(f"SELECT advisory_ingest.create_stream('s', 't', '{{id}}' {arguments})")


def send(conn, rows):
    rows = rows if isinstance(rows, str | bytes) else json.dumps(rows)
    return conn.value("SELECT ingest_rows(%s, 's')", [rows])


@pytest.fixture(params=["ingest_rows", "inlet", "get_or_create"])
def store(conn, request):
    """Sends one object through one of the reader's users, and returns its column v."""

    def through(column, fields):
        create(conn, column)
        conn.execute("CREATE UNIQUE INDEX ON t (id); SELECT advisory_ingest.create_inlet('i', 's', true)")
        statement = {
            "ingest_rows": "SELECT ingest_rows(%s, 's')",
            "inlet": "INSERT INTO i VALUES (%s)",
            "get_or_create": "SELECT get_or_create(NULL::t, %s)",
        }[request.param]
        conn.execute(statement, [f'{{"id": "a", {fields}}}'])
        return conn.rows("TABLE t")[0][1:]

    return through


def test_every_user_of_the_reader_reads_alike(conn, store):
    conn.execute("SET TimeZone = 'Asia/Tokyo'")
    fields = '"userId": "7", "Sent-At": 1648320107, "n": 5.0'
    assert store("user_id int, sent_at timestamptz DEFAULT now(), n int", fields) == (7, MARCH, 5)


@pytest.mark.parametrize(
    "type, sent, expected",
    [
        ("timestamptz", "1648320107", "2022-03-26 18:41:47+00"),
        ("timestamptz", '"1648320107"', "2022-03-26 18:41:47+00"),
        ("timestamptz", "1648320107.25", "2022-03-26 18:41:47.25+00"),
        ("timestamptz", "1.648320107e9", "2022-03-26 18:41:47+00"),
        ("timestamptz", "1648320107123", "2022-03-26 18:41:47.123+00"),
        ("timestamptz", '" 1648320107123.5 "', "2022-03-26 18:41:47.1235+00"),
        ("timestamptz", "1648320107123456", "2022-03-26 18:41:47.123456+00"),
        ("timestamptz(0)", "1648320107999999999", "2022-03-26 18:41:48+00"),
        ("timestamptz", '"1648320107\\r\\n"', "2022-03-26 18:41:47+00"),
        ("timestamptz", '"20220326T184147Z"', "2022-03-26 18:41:47+00"),
        ("timestamp", "1648320107", "2022-03-26 18:41:47"),
        ("date", "1648320107", "2022-03-26"),
        ("time", "1648320107", "18:41:47"),
        ("moment", "1648320107", "2022-03-26 18:41:47+00"),
        ("date", "20220326", "2022-03-26"),
        ("timestamp", '"20220326"', "2022-03-26 00:00:00"),
        ("timestamptz", '"2022-03-26T19:41:47+01:00"', "2022-03-26 18:41:47+00"),
        ("date[]", '[[1648320107, null], ["2022-01-02", 20220103]]', "{{2022-03-26,NULL},{2022-01-02,2022-01-03}}"),
        ("visit[]", '[{"day": 1648320107, "n": 1648320107}]', '{"(2022-03-26,1648320107)"}'),
        ("int", "5.000", "5"),
        ("bigint", "1e3", "1000"),
        ("text", "5.0", "5.0"),
    ],
)
def test_values(conn, type, sent, expected):
    conn.execute("CREATE DOMAIN moment AS timestamptz; CREATE TYPE visit AS (day date, n int)")
    create(conn, f"v {type}")
    conn.execute("SET TimeZone = 'Pacific/Auckland'; SET DateStyle = 'ISO, DMY'")
    send(conn, f'{{"id": "a", "v": {sent}}}')
    conn.execute("SET TimeZone = UTC")
    assert conn.value("SELECT v::text FROM t") == expected


def test_values_that_could_mean_several_things_are_refused(conn):
    create(conn, "at timestamptz, days date[], n int")
    numbers = ["0", "220326", "164832010", "16483201071", "20220326184147", "-1648320107", "1e30"]
    fields = [f'"at": {n}' for n in numbers + ["20220326.5", '"1648320107Z"', '"+1648320107"']] + ['"days": [2203261]']
    for field in fields:
        with pytest.raises(errors.InvalidDatetimeFormat, match="which time"):
            send(conn, f'{{"id": "a", {field}}}')
    for number in ("5.5", '"1.000"'):
        with pytest.raises(errors.InvalidTextRepresentation):
            send(conn, f'{{"id": "a", "n": {number}}}')
    assert send(conn, {"id": "a"}) == [True]


def test_names(conn):
    create(conn, '"user id" int, "Size" int, size int, fixed int, "Fixed" int, body jsonb', ", 'body'")
    conn.execute("""SELECT advisory_ingest.alter_stream('s', columns => '{user id,Size,size,Fixed}')""")
    events = [
        {"ID": "a", "USER_ID": 1, "Size": 2, "size": 3},
        {"id": "b", "Id": "x", "userId": 4, "user-id": 5, "user id": 6, "fixed": 7},
    ]
    send(conn, events)
    assert conn.rows("TABLE t") == [
        ("a", 1, 2, 3, None, None, events[0]),
        ("b", 6, None, None, None, None, events[1]),
    ]
    with pytest.raises(errors.AmbiguousColumn, match='are both for column "user id"'):
        send(conn, {"id": "c", "userId": 1, "user_id": 1})
    with pytest.raises(errors.AmbiguousColumn, match='field "SIZE" .* could be for column'):
        send(conn, {"id": "c", "SIZE": 1})


def test_a_field_is_not_lost_to_one_that_is_named_like_the_payload(conn):
    create(conn, "payload jsonb", ", 'payload'")
    event = {"id": "1", "actor": "ann", "payload": {"n": 1}}
    with pytest.raises(errors.AmbiguousColumn, match='field "actor"') as refusal:
        send(conn, event)
    for number, path in enumerate(["$", "$.payload"]):
        cure = json.dumps({"payload": path})
        assert cure in refusal.value.diag.message_hint
        conn.execute("SELECT advisory_ingest.alter_stream('s', fields => %s)", [cure])
        send(conn, event | {"id": str(number)})
    assert conn.column("SELECT payload FROM t") == [event | {"id": "0"}, {"n": 1}]


def test_paths(conn):
    fields = """'{"id": "$.meta.id", "at": "$.meta.sent", "tag": "$.tags[*]"}'"""
    create(conn, "at timestamptz, tag text DEFAULT 'none', n int", f", fields => {fields}")
    events = [{"meta": {"id": 1, "sent": 1648320107}, "tags": ["x"], "n": 2}, {"meta": {"id": 2}}]
    assert send(conn, events + [{"meta": {"id": 3}, "tags": [None]}]) == [True] * 3
    assert conn.rows("TABLE t") == [("1", MARCH, "x", 2), ("2", None, "none", None), ("3", None, None, None)]
    with pytest.raises(errors.MoreThanOneSqlJsonItem, match='"tag" finds 2 values'):
        send(conn, {"meta": {"id": 4}, "tags": ["x", "y"]})
    with pytest.raises(errors.NullValueNotAllowed):
        send(conn, {"meta": 4})
    with pytest.raises(errors.UndefinedColumn, match='field "id"'):
        send(conn, {"meta": {"id": 4}, "id": 5})

    conn.execute(
        """SELECT advisory_ingest.alter_stream('s', on_unknown => 'ignore', columns => '{}');
           ALTER TABLE t RENAME id TO key; ALTER TABLE t DROP at"""
    )
    send(conn, {"meta": {"id": 4}, "id": 5, "n": 6, "tags": "z"})
    assert conn.rows("SELECT * FROM t WHERE key = '4'") == [("4", "z", None)]
    shown = "SELECT fields, on_unknown FROM advisory_ingest.streams WHERE name = 's'"
    assert conn.rows(shown) == [({"key": "$.meta.id", "tag": "$.tags[*]"}, "ignore")]
    conn.execute("SELECT advisory_ingest.alter_stream('s', fields => NULL)")
    assert conn.rows(shown) == [(None, "ignore")]


def test_a_field_on_a_path_still_goes_to_its_column(conn):
    create(conn, "user_info jsonb, city text", """, fields => '{"city": "strict $.userInfo.city"}'""")
    send(conn, [{"id": "a", "userInfo": {"city": "Oslo"}}, {"id": "b"}])
    assert conn.rows("TABLE t") == [("a", {"city": "Oslo"}, "Oslo"), ("b", None, None)]


@pytest.mark.parametrize(
    "setting, error",
    [
        ("fields => '[]'", errors.InvalidParameterValue),
        ("""fields => '{"id": 1}'""", errors.InvalidParameterValue),
        ("""fields => '{"id": "meta.id"}'""", errors.SyntaxError),
        ("""fields => '{"none": "$"}'""", errors.UndefinedColumn),
        ("""fields => '{"made": "$"}'""", errors.GeneratedAlways),
        ("on_unknown => 'drop'", errors.InvalidParameterValue),
    ],
)
def test_bad_settings(conn, setting, error):
    with pytest.raises(error):
        create(conn, "made int GENERATED ALWAYS AS IDENTITY", f", {setting}")


def test_every_layout_of_a_file_gives_its_objects(conn):
    create(conn, "body jsonb", ", 'body'")
    chance = random.Random(1)
    values = ["é🙂", "}\n{", '\\"', [], [{"id": "inner"}], {"a": {"id": "inner"}}, 1.5, None]
    for round in range(200):
        events = [
            {"id": f"{round}.{i}", "v": chance.choices(values, k=chance.randrange(3))}
            for i in range(chance.randrange(4))
        ]
        style = {"indent": chance.choice([None, None, 0, 2]), "ensure_ascii": chance.random() < 0.5}
        if chance.random() < 0.3:
            text = json.dumps(events, **style)
        else:
            text = chance.choice(["\n", "\n\n", " \n\t\n"]).join(json.dumps(e, **style) for e in events)
        text = chance.choice(["", "\ufeff", "\n"]) + text + chance.choice(["", "\n", "\n \n"])
        text = text.replace("\n", chance.choice(["\n", "\r\n", "\r"]))
        assert send(conn, text.encode() if round % 2 else text) == [True] * len(events), text
        assert conn.column("DELETE FROM t RETURNING body") == events, text


def test_bytes_are_utf_8_in_any_database(db):
    db.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    conn = db.cluster.database("latin").connect()
    conn.execute("CREATE EXTENSION advisory_ingest; SET client_encoding = UTF8")
    create(conn, "n int")
    assert send(conn, '\ufeff{"id": "é"}\n{"id": "ß"}'.encode()) == [True, True]
    assert conn.column("SELECT id FROM t") == ["é", "ß"]
    with pytest.raises(errors.CharacterNotInRepertoire, match="UTF-16"):
        send(conn, '{"id": "a"}'.encode("utf-16"))
