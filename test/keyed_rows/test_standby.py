"""A standby finds the row that its snapshot shows, whatever the primary has done to the index."""

from pgcluster import wait_until


def test_an_entry_that_the_primary_has_marked_dead(new_cluster):
    primary = new_cluster({"autovacuum": "off"})
    db = primary.create_database()
    conn = db.connect()
    conn.execute(
        """CREATE TABLE t (id int PRIMARY KEY, k int UNIQUE) WITH (fillfactor = 10);
           INSERT INTO t VALUES (1, 7)"""
    )
    standby = new_cluster(standby_of=primary).database(db.name)
    reader = standby.connect()
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")

    conn.execute("UPDATE t SET id = 2")
    conn.execute("SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT * FROM t WHERE k = 7")
    # The mark travels in the image of the page.
    conn.execute("CHECKPOINT")
    conn.execute("INSERT INTO t VALUES (3, 8)")
    wait_until(lambda: standby.value("SELECT count(*) = 2 FROM t"))
    assert reader.value("SELECT get_or_create_id('t', 7)") == 1
