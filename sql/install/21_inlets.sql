
-- Inlets: see src/stream/inlet_wrapper.cpp.

CREATE FUNCTION advisory_ingest.inlet_handler() RETURNS fdw_handler LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.inlet_handler IS 'Internal: a foreign-data wrapper''s handler.';
-- @since 0.2.0
CREATE FOREIGN DATA WRAPPER advisory_ingest_inlets HANDLER advisory_ingest.inlet_handler;
-- @since 0.2.0
CREATE SERVER advisory_ingest_inlets FOREIGN DATA WRAPPER advisory_ingest_inlets;
COMMENT ON SERVER advisory_ingest_inlets IS 'passes the rows of inlets to their streams, in this database';
-- @since 0.2.0
GRANT USAGE ON FOREIGN SERVER advisory_ingest_inlets TO PUBLIC;

CREATE FUNCTION advisory_ingest.absent(type anyelement, name name) RETURNS anyelement
    LANGUAGE c AS 'MODULE_PATHNAME', 'inlet_absent';
COMMENT ON FUNCTION advisory_ingest.absent IS
    'Internal: the default of an inlet''s column, which stands for that of the target.';
CREATE FUNCTION advisory_ingest.note_input_row(ordinal integer) RETURNS boolean
    LANGUAGE c STRICT AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.note_input_row IS 'Internal: tells a stream which row its INSERT is at.';
CREATE FUNCTION advisory_ingest.input_rows() RETURNS SETOF record LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.input_rows IS 'Internal: the rows of a stream''s INSERT into a table of Citus.';
-- Writers call these, whatever the default privileges.
-- @since 0.2.0
GRANT EXECUTE ON FUNCTION advisory_ingest.absent, advisory_ingest.note_input_row, advisory_ingest.input_rows TO PUBLIC;

CREATE FUNCTION advisory_ingest.create_inlet(name text, stream text, raw boolean DEFAULT false)
    RETURNS regclass LANGUAGE c AS 'MODULE_PATHNAME', 'inlet_create';
COMMENT ON FUNCTION advisory_ingest.create_inlet IS
    'Creates a table whose INSERT and COPY feed the stream: rows of its target or, if raw, JSON objects.';

CREATE FUNCTION advisory_ingest.drop_inlet(inlet regclass, if_exists boolean DEFAULT false)
    RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inlet_drop';
COMMENT ON FUNCTION advisory_ingest.drop_inlet(regclass, boolean) IS 'Drops an inlet. Its stream stays.';
CREATE FUNCTION advisory_ingest.drop_inlet(inlet text, if_exists boolean DEFAULT false)
    RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'inlet_drop';
COMMENT ON FUNCTION advisory_ingest.drop_inlet(text, boolean) IS 'Drops an inlet. Its stream stays.';

CREATE FUNCTION advisory_ingest.inlets_of(stream text) RETURNS SETOF regclass
    LANGUAGE c STABLE ROWS 2 AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.inlets_of IS 'Internal: a stream''s inlets.';

CREATE FUNCTION advisory_ingest.grant_inlets(stream text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    inlet regclass;
    sender name;
BEGIN
    FOR inlet, sender IN
        SELECT i, CASE acl.grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(acl.grantee) END
        FROM advisory_ingest.inlets_of(stream) i, advisory_ingest.definitions('stream', stream) d
        JOIN pg_class pages ON pages.oid = d.pages, aclexplode(pages.relacl) acl
        WHERE acl.privilege_type = 'INSERT' AND acl.grantee <> pages.relowner
    LOOP
        EXECUTE format('GRANT INSERT ON %s TO %I', inlet, sender);
        PERFORM advisory_ingest.grant_schemas(sender, inlet);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.grant_inlets IS 'Internal: opens a stream''s inlets to all who may use it.';
