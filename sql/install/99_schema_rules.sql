-- A role that creates streams needs CREATE on the schema. With that alone it could overload a function
-- here, and have its own code run by whoever calls that name, the event triggers among them. A call
-- with one argument can also be read as a cast, which runs a domain's checks.

CREATE FUNCTION advisory_ingest.refuse_overloads() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    intruder text;
BEGIN
    -- The commands on types and extensions can put objects in a schema that they do not report.
    IF NOT EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
                   WHERE classid <> 'pg_proc'::regclass OR schema_name = 'advisory_ingest') THEN
        RETURN;
    END IF;

    SELECT pg_describe_object(d.classid, d.objid, 0) INTO intruder
    FROM pg_depend d
    LEFT JOIN pg_proc p ON d.classid = 'pg_proc'::regclass AND p.oid = d.objid
    LEFT JOIN pg_type t ON d.classid = 'pg_type'::regclass AND t.oid = d.objid AND t.typrelid = 0
    JOIN pg_roles r ON r.oid = coalesce(p.proowner, t.typowner) AND NOT r.rolsuper
    WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = 'advisory_ingest'::regnamespace
      AND EXISTS (SELECT FROM pg_proc
                  WHERE proname = coalesce(p.proname, t.typname) AND pronamespace = d.refobjid)
      AND NOT EXISTS (SELECT FROM pg_depend m JOIN pg_extension e ON e.oid = m.refobjid
                      WHERE m.classid = d.classid AND m.objid = d.objid AND m.deptype = 'e'
                        AND e.extname = 'advisory_ingest');
    IF FOUND THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('%s must belong to a superuser', intruder),
            DETAIL = 'It could be called in place of a function of the extension.',
            HINT = 'Put it in another schema.';
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.refuse_overloads IS
    'Internal: an event trigger that keeps ordinary roles'' functions out of this schema.';

-- Event triggers fire in the order of their names, and this one must come before the others.
CREATE EVENT TRIGGER advisory_ingest ON ddl_command_end
    WHEN TAG IN ('CREATE FUNCTION', 'CREATE PROCEDURE', 'CREATE AGGREGATE', 'CREATE TYPE', 'CREATE DOMAIN',
                 'ALTER FUNCTION', 'ALTER PROCEDURE', 'ALTER AGGREGATE', 'ALTER TYPE', 'ALTER DOMAIN',
                 'ALTER ROUTINE', 'ALTER EXTENSION')
    EXECUTE FUNCTION advisory_ingest.refuse_overloads();
ALTER EVENT TRIGGER advisory_ingest ENABLE ALWAYS;
