
-- Guards: see src/catalog/guard_definition.h and src/guard/row_triggers.h. Every dump of a guard
-- names the three functions of its triggers, so they keep their names and arguments.

CREATE FUNCTION advisory_ingest.guard_claim() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_guard_claim';
COMMENT ON FUNCTION advisory_ingest.guard_claim IS
    'internal: claims a row''s key before the row is stored';

CREATE FUNCTION advisory_ingest.guard_needs_verdict(guard text, leaf oid, place tid) RETURNS boolean
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'advisory_ingest_guard_needs_verdict';
COMMENT ON FUNCTION advisory_ingest.guard_needs_verdict IS
    'internal: releases a stored row''s lock, and tells whether its key may be a duplicate';
-- Every writer calls it, whatever the default privileges.
GRANT EXECUTE ON FUNCTION advisory_ingest.guard_needs_verdict TO PUBLIC;

CREATE FUNCTION advisory_ingest.guard_verdict() RETURNS trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_guard_verdict';
COMMENT ON FUNCTION advisory_ingest.guard_verdict IS
    'internal: raises unique_violation if a stored row''s key is a duplicate';

CREATE FUNCTION advisory_ingest.guard_unique(
    index regclass, on_duplicate text DEFAULT 'error', nulls_distinct boolean DEFAULT true)
RETURNS void
LANGUAGE c SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'advisory_ingest_guard_unique';
COMMENT ON FUNCTION advisory_ingest.guard_unique IS
    'makes a B-tree index behave as if it were unique, across all partitions, from now on';

CREATE FUNCTION advisory_ingest.drop_guard(index regclass, if_exists boolean DEFAULT false)
RETURNS void
LANGUAGE c SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'advisory_ingest_drop_guard';
COMMENT ON FUNCTION advisory_ingest.drop_guard IS 'removes an index''s guard, and keeps the index';

CREATE UNLOGGED TABLE advisory_ingest.key_map (
    unused timestamptz,
    CONSTRAINT key_map_idx EXCLUDE USING advisory_ingest_pages (unused WITH OPERATOR(advisory_ingest.&&&))
) USING heap;
COMMENT ON TABLE advisory_ingest.key_map IS
    'internal: its index tells guards which partitions may hold a key';

CREATE FUNCTION advisory_ingest.map_guard(index regclass) RETURNS integer
LANGUAGE c SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'advisory_ingest_map_guard';
COMMENT ON FUNCTION advisory_ingest.map_guard IS
    'maps a guard''s keys to their partitions now, and returns how many partitions cannot be mapped';

CREATE FUNCTION advisory_ingest.guard_ddl() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_guard_ddl';
COMMENT ON FUNCTION advisory_ingest.guard_ddl IS
    'internal: follows, checks or refuses the DDL that touches a guard';

CREATE EVENT TRIGGER advisory_ingest_guard_start ON ddl_command_start
    WHEN TAG IN ('ALTER INDEX', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER TYPE', 'DROP INDEX',
                 'DROP TABLE', 'CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA')
    EXECUTE FUNCTION advisory_ingest.guard_ddl();
CREATE EVENT TRIGGER advisory_ingest_guard_end ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'ALTER TYPE')
    EXECUTE FUNCTION advisory_ingest.guard_ddl();
CREATE EVENT TRIGGER advisory_ingest_guard_drop ON sql_drop
    EXECUTE FUNCTION advisory_ingest.guard_ddl();
ALTER EVENT TRIGGER advisory_ingest_guard_start ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_guard_end ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_guard_drop ENABLE ALWAYS;
