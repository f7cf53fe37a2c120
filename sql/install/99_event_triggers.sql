
-- Following DDL: see src/ddl/follower.cpp.

CREATE FUNCTION advisory_ingest.follow_ddl() RETURNS event_trigger LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.follow_ddl IS
    'Internal: follows, checks or refuses the DDL that touches a stream, counter or guard.';

-- Not for ALTER EXTENSION, which must be able to start while the library is ahead of the database.
CREATE EVENT TRIGGER advisory_ingest_before ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA', 'ALTER TABLE', 'ALTER FOREIGN TABLE',
                 'ALTER INDEX', 'ALTER TRIGGER', 'ALTER TYPE', 'DROP TABLE', 'DROP INDEX', 'DROP EXTENSION')
    EXECUTE FUNCTION advisory_ingest.follow_ddl();
-- Each command of the first line can rename a table's column. The others can make an overload or a definition.
CREATE EVENT TRIGGER advisory_ingest_after ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW', 'ALTER TYPE',
                 'CREATE FUNCTION', 'CREATE PROCEDURE', 'CREATE AGGREGATE', 'CREATE TYPE', 'CREATE DOMAIN',
                 'ALTER FUNCTION', 'ALTER PROCEDURE', 'ALTER AGGREGATE', 'ALTER ROUTINE', 'ALTER DOMAIN',
                 'ALTER EXTENSION', 'CREATE TRIGGER')
    EXECUTE FUNCTION advisory_ingest.follow_ddl();
CREATE EVENT TRIGGER advisory_ingest_drops ON sql_drop EXECUTE FUNCTION advisory_ingest.follow_ddl();
ALTER EVENT TRIGGER advisory_ingest_before ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_after ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_drops ENABLE ALWAYS;
