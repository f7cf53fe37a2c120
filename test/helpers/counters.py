"""What the tests of bounded counters share. Their counter is called c."""

LOG = "advisory_ingest.counter_c_log"
HELD = "advisory_ingest.counter_c_held"
HOLDS = "advisory_ingest.c_holds"
# A hold that is over before the next call.
INSTANT = "1 us"


def create(conn, initial):
    conn.execute(
        "SELECT advisory_ingest.create_counter('c', bounded => true, shards => 4, initial => %s)",
        [initial],
    )


def pass_time(conn, seconds):
    """Moves all stored times the other way, as a step of the clock would seem to."""
    span = f"make_interval(secs => {seconds})"
    conn.execute(
        f"""CREATE TEMPORARY TABLE earlier AS TABLE {LOG}; TRUNCATE {LOG};
            INSERT INTO {LOG}
            SELECT claimed_at - {span}, forgotten,
                   (SELECT array_agg(CASE WHEN m < -2 THEN m + {seconds} * 1e6::bigint ELSE m END)
                    FROM unnest(marks) m), key_1, key_2, key_3
            FROM earlier;
            DROP TABLE earlier;
            UPDATE {HELD} SET expires_at = expires_at - {span}"""
    )
