"""Calls every entry point in the catalog with odd arguments. Any answer or error will do, except a
crash or an internal error. FUZZ_SEED and FUZZ_CALLS (for each routine) widen the search."""

import functools
import itertools
import os
import random

import psycopg
import pytest

from odd_values import FITTING, OBJECTS, odd_value
from shop import Shop

SEED = int(os.environ.get("FUZZ_SEED", 1))
CALLS = int(os.environ.get("FUZZ_CALLS", 40))
ROLES = ["postgres", "shop owner"]

pytestmark = pytest.mark.timeout(120 + CALLS)

ROUTINES = """
SELECT format('%s.%I', pronamespace::regnamespace, proname), prokind = 'p', prorettype::regtype::text,
       pronamespace = 'public'::regnamespace, pronargs - pronargdefaults,
       ARRAY(SELECT ARRAY[coalesce(name, ''), format_type(type, NULL)]
             FROM unnest(coalesce(proallargtypes, proargtypes::oid[]), proargnames, proargmodes)
                  AS argument (type, name, mode)
             WHERE coalesce(mode, 'i') IN ('i', 'b', 'v') OR prokind = 'p')
FROM pg_proc p JOIN pg_depend ON classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e'
WHERE refobjid = (SELECT oid FROM pg_extension WHERE extname = 'advisory_ingest')
ORDER BY p.oid"""

FIELDS = """
SELECT format_type(atttypid, NULL) FROM pg_attribute JOIN pg_type t ON typrelid = attrelid
WHERE t.oid = %s::regtype AND attnum > 0 ORDER BY attnum"""

WRITES = [
    "INSERT INTO twins (name) VALUES ('a'), ('b')",
    "UPDATE twins SET name = 'c'",
    "DELETE FROM twins",
    "TRUNCATE twins",
]


class Fuzzer:
    def __init__(self, db, role):
        Shop.open(db)
        db.execute('GRANT CREATE ON SCHEMA public TO "shop owner"')
        db.connect(user="shop owner").execute(OBJECTS)
        self.conn = db.connect(user=role, options="-c statement_timeout=300ms -c jit=off")
        self.random = random.Random(f"{SEED} {role}")
        self.routines = db.rows(ROUTINES)
        self.fields_of = functools.cache(lambda name: db.connect().column(FIELDS, [name]))
        self.internal_errors = {}

    def run(self, *statements):
        """Whether they succeeded. Nothing is kept."""
        script = "; ".join(statements)
        try:
            with self.conn.transaction(force_rollback=True):
                self.conn.execute(script)
            return True
        except psycopg.Error as error:
            assert not self.conn.broken, f"crashed: {script}"
            if error.sqlstate == "XX000":
                self.internal_errors.setdefault(error.diag.message_primary, script)
            return False

    def call(self, name, is_procedure, required, arguments):
        odds = self.random.choice([0.1, 0.4, 1])
        values = []
        for number, (argument, type_name) in enumerate(arguments):
            is_odd = self.random.random() < odds
            if number >= required and not is_odd and self.random.random() < 0.5:
                continue
            if argument in FITTING and not is_odd:
                value = self.random.choice(FITTING[argument])
            elif is_odd or number < required:
                value = odd_value(self.random, type_name, self.fields_of)
            else:
                continue
            values.append(f'"{argument}" => {value}' if argument else value)
        verb = "CALL" if is_procedure else self.random.choice(["SELECT", "SELECT * FROM"])
        return f"{verb} {name}({', '.join(values)})"

    def returning(self, type_name):
        return [name for name, _, result, *_ in self.routines if result == type_name]


@pytest.fixture(params=ROLES)
def fuzzer(db, request):
    fuzzer = Fuzzer(db, request.param)
    yield fuzzer
    assert not fuzzer.internal_errors, "\n".join(map(str, fuzzer.internal_errors.items()))


def test_odd_arguments(fuzzer):
    everyday, succeeded = set(), set()
    for name, is_procedure, _, is_everyday, required, arguments in fuzzer.routines:
        if is_everyday:
            everyday.add(name)
        for _ in range(CALLS * (4 if is_everyday else 1) if arguments else 2):
            call = fuzzer.call(name, is_procedure, required, arguments)
            if fuzzer.run(call):
                succeeded.add(name)
                fuzzer.run(call, call)  # the second meets what the first has stored
    assert everyday - succeeded == set(), "the fuzzer never got past these functions' checks"


def test_streams_and_counters_of_odd_types(fuzzer):
    def odd(type_name):
        return odd_value(fuzzer.random, type_name, fuzzer.fields_of)

    successes = 0
    for _ in range(CALLS * 4):
        key = odd("anyelement")
        kind = f"pg_typeof({key})" if fuzzer.random.random() < 0.7 else odd("regtype")
        successes += fuzzer.run(
            f"SELECT advisory_ingest.create_stream('new', key_type => {kind})",
            f"SELECT claim_once({key}, 'new'), claim_once({key}, 'new')",
            "REINDEX TABLE advisory_ingest.stream_new_pages",
            f"SELECT advisory_ingest.verify('new'), claim_batch(ARRAY[{key}], 'new')",
        )
        successes += fuzzer.run(
            f"SELECT advisory_ingest.create_counter('new', {kind}, {kind})",
            f"SELECT sharded_incr({key}, {key}, 1, 'new'), sharded_value({key}, 'new')",
        )
    assert successes > 0


def test_trigger_functions_in_the_wrong_place(fuzzer):
    arguments = [
        "",
        "'twins_name'",
        "'twins_name', 'skip', 'nulls distinct'",
        "'twins_hash', '', ''",
    ]
    places = itertools.product(["BEFORE", "AFTER"], ["ROW", "STATEMENT"], arguments, WRITES)
    attached = 0
    for function, (when, level, argument, write) in itertools.product(
        fuzzer.returning("trigger"), places
    ):
        create = f"""CREATE TRIGGER odd {when} {write.split()[0]} ON twins
                     FOR EACH {level} EXECUTE FUNCTION {function}({argument})"""
        attached += fuzzer.run(create, "TABLE advisory_ingest.guards")
        fuzzer.run(create, write)
    assert attached > 0

    events = ["ddl_command_start", "ddl_command_end", "sql_drop", "table_rewrite"]
    for function, event in itertools.product(fuzzer.returning("event_trigger"), events):
        fuzzer.run(
            f"CREATE EVENT TRIGGER odd ON {event} EXECUTE FUNCTION {function}()",
            "ALTER TABLE fleeting SET LOGGED; GRANT SELECT ON plain TO PUBLIC; DROP TABLE twins",
        )


def test_access_methods_and_storage_in_the_wrong_hands(fuzzer):
    """After each change, a stream is used in every way."""
    log, pages = "advisory_ingest.stream_hooks_log", "advisory_ingest.stream_hooks_pages"
    changes = [
        f"INSERT INTO {pages} VALUES (now())",
        *(f"INSERT INTO {log} VALUES ('{time}', false, {marks}, '{keys}')"
          for time in ("infinity", "-infinity")
          for marks in ("NULL", "'{}'", "'{1,NULL}'")
          for keys in ("{}", "{1}", "{1,NULL}", "{{1},{2}}")),
        f"ALTER TABLE {log} ADD extra int",
        f"ALTER TABLE {log} ADD extra text[] DEFAULT '{{a}}'",
        f"ALTER TABLE {log} DROP marks",
        f"ALTER TABLE {log} DROP key_1",
        f"ALTER TABLE {log} ALTER key_1 TYPE text[]",
        f"ALTER TABLE {log} ALTER key_1 TYPE point[] USING '{{}}'",
        f"ALTER TABLE {log} SET UNLOGGED",
        f"ALTER TABLE {log} DROP CONSTRAINT stream_hooks_log_idx",
        f"ALTER TABLE {pages} SET LOGGED",
        f"ALTER INDEX {pages}_idx SET (fillfactor = 10)",
        f"CREATE INDEX ON {log} (claimed_at)",
        f"CLUSTER {log} USING stream_hooks_log_idx",
        f"TRUNCATE {log}",
        f"TRUNCATE {pages}",
        f"DROP TABLE {pages}",
        f"DROP TABLE {pages}; CREATE VIEW {pages} AS SELECT",
        f"DROP TABLE {log}; CREATE SEQUENCE {log}",
    ]  # fmt: skip
    for persistence, method in itertools.product(["", "UNLOGGED", "TEMP"], ["log", "pages"]):
        index = f"""CREATE {persistence} TABLE odd_log (at timestamptz);
                    CREATE INDEX odd_idx ON odd_log USING advisory_ingest_{method} (at)"""
        changes += [
            f"{index}; INSERT INTO odd_log VALUES (now())",
            f"{index}; SELECT * FROM odd_log WHERE at OPERATOR(advisory_ingest.&&&) now()",
            f"{index}; SELECT advisory_ingest.ledger_state('odd_log', 'odd_idx')",
        ]
    uses = [
        "SELECT claim_batch(ARRAY[1, -1], 'hooks')",
        "SELECT advisory_ingest.forget(ARRAY[1], 'hooks')",
        "SELECT advisory_ingest.verify('hooks')",
        "CALL advisory_ingest.prune()",
        "TABLE advisory_ingest.streams",
        "SELECT advisory_ingest.drop_stream('hooks')",
    ]
    assert all(map(fuzzer.run, uses))
    for change, use in itertools.product(changes, uses):
        fuzzer.run(uses[0], change, use)
