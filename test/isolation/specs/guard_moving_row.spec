# A row moves into a partition that a probe has passed, before the probe reaches the one it left.
# The index's comparison stops the inserter once the key map has named March alone.
setup {
    CREATE FUNCTION pausing_compare(a int, b int) RETURNS int LANGUAGE plpgsql AS $$
    BEGIN
        IF current_setting('test.pause', true) = 'on' THEN
            PERFORM pg_advisory_xact_lock_shared(1);
        END IF;
        RETURN btint4cmp(a, b);
    END $$;
    CREATE OPERATOR CLASS pausing_ops FOR TYPE int USING btree AS
        OPERATOR 1 <, OPERATOR 2 <=, OPERATOR 3 =, OPERATOR 4 >=, OPERATOR 5 >,
        FUNCTION 1 pausing_compare(int, int);
    CREATE TABLE t (k int, month int) PARTITION BY LIST (month);
    CREATE TABLE january PARTITION OF t FOR VALUES IN (1);
    CREATE TABLE february PARTITION OF t FOR VALUES IN (2);
    CREATE TABLE march PARTITION OF t FOR VALUES IN (3);
    CREATE INDEX t_k ON t (k pausing_ops);
    INSERT INTO t VALUES (0, 2), (7, 3);
    SELECT FROM advisory_ingest.guard_unique('t_k');
}
teardown { DROP TABLE t; DROP OPERATOR FAMILY pausing_ops USING btree; DROP FUNCTION pausing_compare; }

session inserter
setup { SET test.pause = on; }
step insert { INSERT INTO t VALUES (7, 3); }

session mover
step shut { DO $$ BEGIN PERFORM pg_advisory_lock(1); END $$; }
step move { UPDATE t SET month = 1 WHERE k = 7; }
step open { DO $$ BEGIN PERFORM pg_advisory_unlock(1); END $$; }
step rows { SELECT * FROM t WHERE k = 7; }

permutation shut insert move open rows
