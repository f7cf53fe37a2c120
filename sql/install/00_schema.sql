\echo Use "CREATE EXTENSION advisory_ingest" to load this file. \quit

-- Set-up functions, views and storage live in one schema of a fixed name. Its owner could replace
-- any of them, so an existing one must belong to a superuser.
DO $$
BEGIN
    IF pg_catalog.to_regnamespace('advisory_ingest') IS NULL THEN
        CREATE SCHEMA advisory_ingest;
    ELSIF NOT (SELECT r.rolsuper
               FROM pg_catalog.pg_namespace n JOIN pg_catalog.pg_roles r ON r.oid = n.nspowner
               WHERE n.nspname = 'advisory_ingest') THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'schema "advisory_ingest" exists and is not owned by a superuser',
            HINT = 'Drop the schema or give it to a superuser.';
    END IF;
END
$$;

GRANT USAGE ON SCHEMA advisory_ingest TO PUBLIC;
