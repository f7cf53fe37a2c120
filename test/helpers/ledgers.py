"""What the tests of streams and of the ledger share. Their stream is called s."""

import contextlib
import threading

from psycopg.rows import namedtuple_row

from pgcluster import in_thread

LOG = "advisory_ingest.stream_s_log"
PAGES = "advisory_ingest.stream_s_pages"
INDEX = "advisory_ingest.stream_s_pages_idx"
RUNS = "advisory_ingest.stream_s_log_idx"
# Killing a server loses nothing that the kernel has, so syncing would only take time.
QUICK_RECOVERY = {"fsync": "off"}


def create(conn, arguments="key_type => 'bigint'"):
    conn.execute(f"SELECT advisory_ingest.create_stream('s', {arguments})")


def claim_range(conn, first, last, key="i"):
    """Claims `key` for each i from first to last in one batch, and returns how many were new."""
    keys = f"ARRAY(SELECT {key} FROM generate_series({first}::bigint, {last}) i)"
    return conn.value(f"SELECT cardinality(array_positions(claim_batch({keys}, 's'), true))")


def claim(conn, *keys):
    return conn.value("SELECT claim_batch(%s::text[], 's')", [list(map(str, keys))])


def is_new(conn, key):
    return conn.value("SELECT claim_once(%s::text, 's')", [key])


def log_key(conn, key, age):
    conn.execute(
        f"INSERT INTO {LOG} VALUES (now() - %s::interval, false, NULL, ARRAY[%s])", [age, key]
    )


def state(conn):
    return conn.value("SELECT state FROM advisory_ingest.streams WHERE name = 's'")


def layout(conn, log=LOG):
    cursor = conn.cursor(row_factory=namedtuple_row)
    return cursor.execute("SELECT * FROM advisory_ingest.ledger_layout(%s)", [log]).fetchone()


def seal_often(conn, after="8kB"):
    conn.execute(f"SET advisory_ingest.seal_after = '{after}'")


def seal_until(conn, is_reached):
    """Puts other keys straight into the log, which takes no lock that a claim could hold, until
    is_reached(layout)."""
    keys = "ARRAY(SELECT uuid_hash_extended(gen_random_uuid(), 0) FROM generate_series(1, 50))"
    while not is_reached(layout(conn)):
        conn.execute(f"INSERT INTO {LOG} VALUES (now(), false, NULL, {keys})")


def problems(conn):
    return conn.column("SELECT * FROM advisory_ingest.verify('s')")


def age(conn, interval):
    """Makes every claim so much older, so that no test has to wait for expiry."""
    conn.execute(
        f"WITH old AS (DELETE FROM {LOG} RETURNING *) INSERT INTO {LOG}"
        " SELECT claimed_at - %s::interval, forgotten, marks, key_1 FROM old",
        [interval],
    )


@contextlib.contextmanager
def repeating(*actions):
    """Calls each action over and over, in a thread of its own, while the block runs."""
    done = threading.Event()

    def repeat(action):
        action()
        while not done.is_set():
            action()

    threads = [in_thread(repeat, action) for action in actions]
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.result()


def create_number_type(conn, hash_body):
    """Makes `number`: an integer whose hash function is that SQL."""
    conn.execute(
        f"""CREATE TYPE number;
        CREATE FUNCTION number_in(cstring) RETURNS number LANGUAGE internal STRICT AS 'int4in';
        CREATE FUNCTION number_out(number) RETURNS cstring LANGUAGE internal STRICT AS 'int4out';
        CREATE TYPE number (INPUT = number_in, OUTPUT = number_out, LIKE = int);
        CREATE CAST (number AS int) WITHOUT FUNCTION;
        CREATE FUNCTION same(number, number) RETURNS boolean LANGUAGE internal STRICT AS 'int4eq';
        CREATE FUNCTION number_hash(number) RETURNS int LANGUAGE sql AS $${hash_body}$$;
        CREATE OPERATOR = (FUNCTION = same, LEFTARG = number, RIGHTARG = number);
        CREATE OPERATOR CLASS number_ops DEFAULT FOR TYPE number USING hash
            AS OPERATOR 1 =, FUNCTION 1 number_hash(number)"""
    )
