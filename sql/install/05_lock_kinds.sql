
CREATE FUNCTION advisory_ingest.list_lock_kinds() RETURNS TABLE (kind text, objsubid smallint)
    LANGUAGE c IMMUTABLE PARALLEL SAFE ROWS 15 AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.list_lock_kinds IS 'Internal: the rows of lock_kinds.';

CREATE VIEW advisory_ingest.lock_kinds AS SELECT * FROM advisory_ingest.list_lock_kinds();
COMMENT ON VIEW advisory_ingest.lock_kinds IS
    'the kinds of advisory lock that the extension takes, by their objsubid in pg_locks';
GRANT SELECT ON advisory_ingest.lock_kinds TO PUBLIC;
