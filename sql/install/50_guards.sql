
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
