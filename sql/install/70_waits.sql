
-- Who waits for what
--
-- The views run with their reader's rights. Like pg_stat_activity, they tell what a backend is
-- doing only to its own role and to members of pg_read_all_stats.

CREATE FUNCTION advisory_ingest.lock_table_usage(
    OUT capacity bigint, OUT in_use bigint, OUT key_budget bigint, OUT key_budget_available bigint)
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_lock_table_usage';
COMMENT ON FUNCTION advisory_ingest.lock_table_usage IS 'internal: the figures of lock_headroom';

CREATE VIEW advisory_ingest.lock_headroom AS
SELECT capacity, in_use, greatest(capacity - in_use, 0) AS available,
       key_budget, key_budget_available
FROM advisory_ingest.lock_table_usage();
COMMENT ON VIEW advisory_ingest.lock_headroom IS
    'how full the server''s lock table is, and the part of it that key locks may use';

CREATE FUNCTION advisory_ingest.lock_requests()
RETURNS TABLE (waiter integer, blockers integer[], locktype text, mode text, since timestamptz,
               objsubid smallint, relations oid[], label text, description text)
LANGUAGE c ROWS 50 AS 'MODULE_PATHNAME', 'advisory_ingest_lock_requests';
COMMENT ON FUNCTION advisory_ingest.lock_requests IS
    'internal: the locks that are waited for, from one snapshot of the lock table';

CREATE FUNCTION advisory_ingest.relations_in_words(relations oid[], kind text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    relation oid;
    words text[] := '{}';
    object record;
    ledger text;
BEGIN
    FOREACH relation IN ARRAY relations LOOP
        object := pg_identify_object('pg_class'::regclass, relation, 0);
        ledger := (SELECT min(format('%s "%s"', d.kind, d.name))
                   FROM advisory_ingest.definitions(of_relation => relation) d
                   WHERE object.schema = 'advisory_ingest' AND d.target IS DISTINCT FROM relation);
        words := words || CASE
            WHEN ledger IS NOT NULL THEN ledger
            WHEN kind IS NOT NULL AND relation IN (SELECT target FROM advisory_ingest.guard_definitions)
                THEN (SELECT string_agg(format('guard "%s"', index_name), ' or ' ORDER BY index_name)
                      FROM advisory_ingest.guard_definitions WHERE target = relation)
            ELSE object.type || ' ' || object.identity
        END;
    END LOOP;
    RETURN nullif(array_to_string(words, ' or '), '');
END
$$ SET search_path = pg_catalog, pg_temp;
COMMENT ON FUNCTION advisory_ingest.relations_in_words IS
    'internal: names the stream, counter, guard or table that a wait is about';

CREATE VIEW advisory_ingest.lock_waits AS
WITH request AS (
    SELECT r.*, k.kind
    FROM advisory_ingest.lock_requests() r LEFT JOIN advisory_ingest.lock_kinds k USING (objsubid)
), named AS MATERIALIZED (
    -- A crowd tends to wait for one thing, which is then looked up once.
    SELECT relations, kind, advisory_ingest.relations_in_words(relations, kind) AS words
    FROM request GROUP BY relations, kind
)
SELECT r.waiter,
       r.blockers[1] AS blocker,
       what.object,
       CASE WHEN r.kind IN ('waiting', 'guard_key', 'user_key') THEN 'a key in '
            WHEN r.kind = 'user_namespace' THEN 'the whole of '
            WHEN r.kind = 'ledger_bucket' THEN 'a turn to write to '
            WHEN r.kind = 'ledger_rebuild' THEN 'the rebuild or upkeep of '
            WHEN r.kind = 'counter_shard' THEN 'a shard of '
            WHEN r.locktype IN ('transactionid', 'spectoken', 'tuple') AND n.words IS NOT NULL
                THEN 'a row in '
            WHEN r.locktype = 'extend' THEN 'a new page in '
            WHEN r.locktype = 'page' THEN 'a page in '
            ELSE ''
       END || what.object AS waiting_for,
       'Lock/' || r.locktype AS wait_event,
       r.mode,
       greatest(pg_catalog.clock_timestamp() - r.since, '0') AS waited,
       CASE WHEN r.blockers[1] = 0 THEN 'prepared' ELSE b.state END AS blocker_state,
       pg_catalog.clock_timestamp() - b.xact_start AS blocker_xact_age,
       w.query,
       b.query AS blocker_query,
       r.blockers,
       w.datname AS database
FROM request r
JOIN named n ON n.relations = r.relations AND n.kind IS NOT DISTINCT FROM r.kind
JOIN pg_catalog.pg_stat_activity w ON w.pid = r.waiter
LEFT JOIN pg_catalog.pg_stat_activity b ON b.pid = r.blockers[1],
LATERAL (SELECT coalesce(
    n.words,
    'namespace "' || r.label || '"',
    CASE WHEN w.datname <> pg_catalog.current_database()
         THEN 'something in database "' || w.datname || '"' END,
    r.description)) what (object)
-- pg_stat_activity leaves this column null where it hides a backend.
WHERE w.backend_start IS NOT NULL OR b.backend_start IS NOT NULL;
COMMENT ON VIEW advisory_ingest.lock_waits IS
    'every backend that waits for a lock, with its blocker and the object in words';

CREATE VIEW advisory_ingest.busy_backends AS
SELECT a.pid,
       coalesce(l.wait_event, a.wait_event_type || '/' || a.wait_event, 'CPU') AS wait_event,
       l.object, a.query, l.blocker, l.blocker_query
FROM pg_catalog.pg_stat_activity a
LEFT JOIN advisory_ingest.lock_waits l ON l.waiter = a.pid
WHERE a.pid <> pg_catalog.pg_backend_pid()
  AND a.backend_start IS NOT NULL
  AND (l.waiter IS NOT NULL
       OR a.state IN ('active', 'fastpath function call') AND a.backend_type <> 'walsender');
COMMENT ON VIEW advisory_ingest.busy_backends IS 'internal: one sample of sample_waits';

CREATE FUNCTION advisory_ingest.sample_waits(
    duration interval DEFAULT '10 s', every interval DEFAULT '250 ms')
RETURNS TABLE (wait_event text, object text, share numeric, backends numeric, samples bigint,
               query text, blocker integer, blocker_query text)
LANGUAGE c ROWS 20 SET jit = off AS 'MODULE_PATHNAME', 'advisory_ingest_sample_waits';
COMMENT ON FUNCTION advisory_ingest.sample_waits IS
    'watches the server for a while and says where its backends spend their time';

GRANT SELECT ON advisory_ingest.lock_headroom, advisory_ingest.lock_waits,
    advisory_ingest.busy_backends TO PUBLIC;
