-- Who may use a stream.

CREATE FUNCTION advisory_ingest.stream_arbiter(name text) RETURNS text[]
    LANGUAGE c STRICT AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.stream_arbiter IS
    'Internal: the columns of the target''s unique index on the key, or null.';

CREATE FUNCTION advisory_ingest.grant_stream(name text, role name)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target CONSTANT regclass := (SELECT s.target FROM advisory_ingest.stream_settings s WHERE s.name = name);
    needed text;
BEGIN
    PERFORM advisory_ingest.require_ledger_owner('stream', name);
    PERFORM advisory_ingest.require_argument('role', role);
    EXECUTE format('GRANT INSERT ON %s TO %I', advisory_ingest.storage('stream', name, 'pages'), role);
    PERFORM advisory_ingest.grant_schemas(role, target);

    FOR needed IN
        SELECT format('INSERT ON %s', target) WHERE target IS NOT NULL
        UNION
        SELECT format('USAGE ON SEQUENCE %s', s.oid::regclass)
        FROM pg_attrdef d
        JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
                      AND refclassid = 'pg_class'::regclass
        JOIN pg_class s ON s.oid = refobjid AND s.relkind = 'S'
        WHERE d.adrelid = target
        UNION
        -- ON CONFLICT reads these.
        SELECT format('SELECT (%I) ON %s', c, target) FROM unnest(advisory_ingest.stream_arbiter(name)) c
    LOOP
        EXECUTE format('GRANT %s TO %I', needed, role);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.grant_stream IS 'Gives a role all that ingesting into the stream needs.';

CREATE FUNCTION advisory_ingest.revoke_stream(name text, role name)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    target CONSTANT regclass := (SELECT s.target FROM advisory_ingest.stream_settings s WHERE s.name = name);
    arbiter_column text;
BEGIN
    PERFORM advisory_ingest.require_ledger_owner('stream', name);
    PERFORM advisory_ingest.require_argument('role', role);
    EXECUTE format('REVOKE INSERT ON %s FROM %I', advisory_ingest.storage('stream', name, 'pages'), role);

    IF target IS NOT NULL AND NOT EXISTS (
        SELECT FROM advisory_ingest.stream_settings s
        WHERE s.target = target AND s.name <> name
          AND has_table_privilege(role, advisory_ingest.storage('stream', s.name, 'pages'), 'INSERT'))
    THEN
        EXECUTE format('REVOKE INSERT ON %s FROM %I', target, role);
        FOR arbiter_column IN SELECT unnest(advisory_ingest.stream_arbiter(name)) LOOP
            EXECUTE format('REVOKE SELECT (%I) ON %s FROM %I', arbiter_column, target, role);
        END LOOP;
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.revoke_stream IS
    'Takes the stream from a role, and its target too unless another stream of the role needs it.';
