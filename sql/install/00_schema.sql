\echo Use "CREATE EXTENSION advisory_ingest" to load this file. \quit

-- The server puts the extension's schema on the path. Others may be able to create a function there
-- that fits a call better than the built-in one, and views and SQL bodies would keep it.
SET LOCAL search_path = pg_catalog, pg_temp;

-- Set-up functions, views and storage live in one schema of a fixed name. Its owner could replace
-- any of them, so an existing one must belong to a superuser.
DO $$
BEGIN
    IF to_regnamespace('advisory_ingest') IS NULL THEN
        CREATE SCHEMA advisory_ingest;
    ELSIF NOT (SELECT r.rolsuper
               FROM pg_namespace n JOIN pg_roles r ON r.oid = n.nspowner
               WHERE n.nspname = 'advisory_ingest') THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'schema "advisory_ingest" exists and is not owned by a superuser',
            HINT = 'Drop the schema or give it to a superuser.';
    ELSIF EXISTS (SELECT FROM (SELECT pronamespace, proowner FROM pg_proc
                               UNION ALL
                               SELECT typnamespace, typowner FROM pg_type WHERE typtype = 'd') o (schema, owner)
                  JOIN pg_roles r ON r.oid = o.owner AND NOT r.rolsuper
                  WHERE o.schema = 'advisory_ingest'::regnamespace) THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'schema "advisory_ingest" holds a function or domain that no superuser owns',
            DETAIL = 'It could be called in place of a function of the extension.';
    END IF;
END
$$;

GRANT USAGE ON SCHEMA advisory_ingest TO PUBLIC;
