"""SQL expressions to pass as arguments: some that fit, so that a call gets far, and many odd ones."""

from shop import order_id

# For the names below, beside the shop's own objects.
OBJECTS = """
CREATE TABLE no_columns ();
CREATE TABLE plain (id serial PRIMARY KEY, name text UNIQUE, key text, payload json, spot point,
                    twice int GENERATED ALWAYS AS (id * 2) STORED);
CREATE TABLE twins (id serial PRIMARY KEY, name text);
INSERT INTO twins (name) VALUES ('a'), ('a'), (NULL), (NULL);
CREATE INDEX twins_name ON twins (name);
CREATE INDEX twins_hash ON twins USING hash (name);
CREATE INDEX twins_odd ON twins ((name || 'x') DESC, id) INCLUDE (name) WHERE id > 1;
CREATE TABLE childless (name text) PARTITION BY HASH (name);
CREATE INDEX childless_name ON childless (name);
CREATE UNLOGGED TABLE fleeting (key text);
CREATE VIEW a_view AS SELECT 'k' AS key;
CREATE MATERIALIZED VIEW a_matview AS SELECT 'k' AS name;
CREATE INDEX a_matview_name ON a_matview (name);
CREATE TYPE pair AS (a int, b text);
CREATE TYPE nothing AS ();
CREATE TYPE mood AS ENUM ('sad');
CREATE DOMAIN positive AS int NOT NULL CHECK (VALUE > 0);
CREATE DOMAIN pairs AS pair[];
CREATE DOMAIN one_pair AS pair;
SELECT advisory_ingest.guard_unique('twins_name');
"""


def quoted(*strings):
    return ["'" + string.replace("'", "''") + "'" for string in strings]


TABLES = quoted("plain", "twins", '"Shop".tags', '"Shop".users', '"Shop".orders')
INDEXES = quoted("twins_name", "twins_odd", '"Shop".tags_name', '"Shop".users_nick')
RELATIONS = TABLES + INDEXES + quoted(
    "0", "1", "4294967295", "no_columns", "childless", "childless_name", "fleeting", "a_view",
    "a_matview", "a_matview_name", "pair", "plain_id_seq", "plain_pkey", "plain_name_key",
    "twins_hash", '"Shop".users_1', '"Shop".users_1_lower_idx', "pg_am", "pg_am_oid_index",
    "pg_toast.pg_toast_1255", "advisory_ingest.stream_hooks_pages", "advisory_ingest.stream_hooks_log",
    "advisory_ingest.stream_hooks_log_idx", "advisory_ingest.stream_hooks_pages",
    "advisory_ingest.stream_hooks_pages_idx", "advisory_ingest.likes_totals",
)  # fmt: skip
TYPES = quoted(
    "0", "1", "4294967295", "text", "uuid", "bigint", "numeric", "json", "jsonb", "point", "xid",
    "int[]", "point[]", "name", '"char"', "int2vector", "pair", "pair[]", "pairs", "one_pair",
    "nothing", "mood", "positive", "plain", "record", "record[]", "void", "unknown", "cstring",
    "internal", "anyelement", "int4range", "pg_node_tree", "aclitem", "tsvector", "pg_statistic",
)  # fmt: skip
STREAMS = quoted("default", "New orders", "hooks", "paths")
COUNTERS = quoted("default", "likes", "stock", "stock")
DOCUMENTS = quoted(
    "{}", "[]", "null", "1", '"s"', "[null]", "[[]]", "[{}]", '{"key": "k"}', '[{"key": null}]',
    '[{"key": {"a": []}, "payload": 1e400}]', '[{"name": "a"}, {"name": "a"}, {"name": null}]',
    '[{"nick": "n", "month": 3}]', '{"id": 1, "twice": 1, "": 0, "ctid": "(0,1)"}',
    f'[{{"tenant": 1, "Order id": "{order_id(1)}", "tenant": 2}}]', '[{"key": "k"}, 1]',
)  # fmt: skip
STRINGS = DOCUMENTS + STREAMS + COUNTERS + quoted(
    "", " ", "k", "1", "-1", "%s%I%", "'\";--", "\\", "é😀", "x" * 41, "é" * 64, "(1,a)", "(,)", "()",
    "{a,b}", "{NULL}", "{{a},{b}}", "[0:0]={a}", "{", '"\\u0000"', '["\\ud800"]', "stream", "log",
    "id DESC", "1; SELECT", str(order_id(1)),
) + ["repeat('k', 70000)", "repeat('[', 100000)"]  # fmt: skip
INTEGERS = quoted("0", "1", "2", "-1", "32767", "2147483647", "-2147483648")
BIG_INTEGERS = INTEGERS + quoted("9223372036854775807", "-9223372036854775808")
INTERVALS = quoted(
    "0", "1 us", "1 ms", "-1 s", "1 day", "1 month -30 days", "1 month -29 days -25 hours",
    "178000000 years", "-178000000 years", "2147483647 days", "2562047788 hours", "infinity",
)  # fmt: skip
SCALARS = STRINGS + [
    "1", "0::int2", "9223372036854775807", "'NaN'::numeric", "1.50", "'-0'::float8", "true", "now()",
    "'infinity'::date", "'\\x00ff'::bytea", "'k'::name", "'k'::char(3)", "'k'::cstring", "'k'::\"char\"",
    "'k' COLLATE \"C\"", "point(1, 2)", "'sad'::mood", "1::positive", "int4range(1, 2)", "'1'::xid",
    "'1 2'::int2vector", "'{}'::jsonb", "'[{}]'::json", "'\"\\u0000\"'::json", "pg_sleep(0)", "ROW()",
    "ROW(1)", "ROW(NULL, NULL)", "ROW(1, 'a')", f"ROW(1, '{order_id(1)}')", "ROW(ROW(1), 2, 3)",
    "(1, 'a')::pair", "(1, 'a')::one_pair", "ROW()::nothing", "NULL::record", "NULL::plain",
    "NULL::twins", "NULL::no_columns", "NULL::a_view", "NULL::pair", "NULL::one_pair",
    'NULL::"Shop".users', "gen_random_uuid()", "(SELECT t FROM twins t LIMIT 1)",
]  # fmt: skip

BY_TYPE = {
    "text": STRINGS,
    "name": STRINGS,
    "json": DOCUMENTS,
    "jsonb": DOCUMENTS,
    "boolean": ["true", "false"],
    "integer": INTEGERS,
    "smallint": INTEGERS[:5],
    "bigint": BIG_INTEGERS,
    "numeric": BIG_INTEGERS + quoted("NaN", "Infinity", "0.5"),
    "double precision": BIG_INTEGERS + quoted("NaN", "Infinity", "0.5"),
    "interval": INTERVALS,
    "timestamp with time zone": quoted("now", "infinity", "-infinity"),
    "regclass": RELATIONS,
    "regtype": TYPES,
    "oid": [f"{name}::regclass" for name in RELATIONS] + [f"{name}::regtype" for name in TYPES],
}

# By an argument's name.
FITTING = {
    "name": STREAMS + COUNTERS + quoted("new", "new", "new"),
    "kind": quoted("stream", "counter"),
    "stream": STREAMS,
    "counter": COUNTERS,
    "role": quoted("writer", "stranger"),
    "target": TABLES,
    "index": INDEXES,
    "template": ["NULL::twins", 'NULL::"Shop".tags'],
    "key": quoted("1", "{key}", "{name}"),
    "keys": ["ARRAY[1, 2]"],
    "product": ["0", "1"],
    "products": ["ARRAY[0, 1]"],
    "request_id": quoted("returned", str(order_id(1))),
    "request_ids": quoted("{a,b}"),
    "amount": ["1"],
    "amounts": quoted("{1,2}"),
    "payload": quoted("{}", "payload"),
    "payloads": quoted("{1,2}"),
    "rows": quoted('[{"key": "k"}]', '[{"name": "a"}]'),
    "newer": quoted("name", "id"),
    "on_duplicate": quoted("error", "skip"),
    "on_mismatch": quoted("error", "ignore"),
    "on_error": quoted("error", "reject"),
    "duration": quoted("1 ms"),
    "every": quoted("1 ms"),
}


def odd_array(random, elements):
    first, second = random.choice(elements), random.choice(elements)
    return random.choice(
        [
            f"ARRAY[{first}]",
            f"ARRAY[{first}, {first}]",
            f"ARRAY[{first}, {second}]",
            f"ARRAY[{first}, NULL]",
            f"ARRAY[[{first}], [{first}]]",
            f"(ARRAY[{first}])[2:]",
            f"array_fill({first}, '{{2}}', '{{2147483645}}')",
            f"array_fill({first}, '{{300}}', '{{-5}}')",
        ]
    )


def odd_value(random, type_name, fields_of):
    """`fields_of` gives the types of a composite type's fields."""
    if random.random() < 0.1:
        return "NULL" if type_name.startswith("any") else f"NULL::{type_name}"
    if type_name in ("anyarray", "anycompatiblearray"):
        return odd_array(random, SCALARS)
    if type_name.startswith("any"):
        return random.choice([random.choice(SCALARS)] * 4 + [odd_array(random, SCALARS)])
    if type_name.endswith("[]"):
        elements = [odd_value(random, type_name[:-2], fields_of) for _ in range(2)]
        return f"({odd_array(random, elements)})::{type_name}"
    if fields := fields_of(type_name):
        return f"ROW({', '.join(odd_value(random, f, fields_of) for f in fields)})::{type_name}"
    return f"({random.choice(BY_TYPE.get(type_name, STRINGS))})::{type_name}"
