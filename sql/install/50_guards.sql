
-- Guards: see src/catalog/guard_definition.h and src/guard/row_triggers.h.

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

-- Starts from pg_depend, which has an index on the function where pg_trigger has none.
CREATE VIEW advisory_ingest.guard_definitions AS
SELECT t.tgrelid::regclass AS target, t.tgname AS trigger_name, t.oid AS trigger_oid,
       a.settings[1]::name AS index_name, i.indexrelid::regclass AS index,
       a.settings[2] AS on_duplicate, a.settings[3] = 'nulls distinct' AS nulls_distinct,
       obj_description(t.oid, 'pg_trigger') AS progress
FROM pg_depend d
JOIN pg_trigger t ON t.oid = d.objid AND t.tgparentid = 0 AND t.tgnargs = 3
CROSS JOIN LATERAL (
    SELECT ARRAY(SELECT convert_from(decode(part[1], 'hex'), getdatabaseencoding())
                 FROM regexp_matches(encode(t.tgargs, 'hex'), '((?:..)*?)00', 'g') AS part)
    OFFSET 0) AS a (settings)
LEFT JOIN (pg_index i JOIN pg_class c ON c.oid = i.indexrelid)
    ON i.indrelid = t.tgrelid AND c.relname = a.settings[1]::name
WHERE d.classid = 'pg_trigger'::regclass AND d.refclassid = 'pg_proc'::regclass
  AND d.refobjid = 'advisory_ingest.guard_claim()'::regprocedure;
COMMENT ON VIEW advisory_ingest.guard_definitions IS
    'internal: the guards, as read from their triggers';
-- It shows nothing that the catalogs do not.
GRANT SELECT ON advisory_ingest.guard_definitions TO PUBLIC;

CREATE FUNCTION advisory_ingest.guard_ddl() RETURNS event_trigger
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_guard_ddl';
COMMENT ON FUNCTION advisory_ingest.guard_ddl IS
    'internal: follows, checks or refuses the DDL that touches a guard';

CREATE EVENT TRIGGER advisory_ingest_guard_start ON ddl_command_start
    WHEN TAG IN ('ALTER INDEX', 'ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER TYPE', 'DROP INDEX',
                 'CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA')
    EXECUTE FUNCTION advisory_ingest.guard_ddl();
CREATE EVENT TRIGGER advisory_ingest_guard_end ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'ALTER TYPE')
    EXECUTE FUNCTION advisory_ingest.guard_ddl();
CREATE EVENT TRIGGER advisory_ingest_guard_drop ON sql_drop
    EXECUTE FUNCTION advisory_ingest.guard_ddl();
ALTER EVENT TRIGGER advisory_ingest_guard_start ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_guard_end ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_guard_drop ENABLE ALWAYS;
