
-- The definitions of streams and counters: see src/catalog/ledger_definition.h.

CREATE FUNCTION advisory_ingest.definition() RETURNS trigger
    LANGUAGE plpgsql AS $$BEGIN RETURN NULL; END$$;
COMMENT ON FUNCTION advisory_ingest.definition IS
    'Internal: marks the triggers that hold a definition. They never fire.';

-- It shows nothing that the catalogs do not.
CREATE FUNCTION advisory_ingest.definitions(
    of_kind text DEFAULT NULL, of_name text DEFAULT NULL, of_relation oid DEFAULT NULL)
    RETURNS TABLE (kind text, name text, pages regclass, log regclass, remember interval,
                   key_types regtype[], key_modifiers integer[], key_collations oid[],
                   target regclass, key text[], payload text, on_mismatch text, on_error text, columns text[],
                   fields jsonb, on_unknown text, shard_table regclass, shards integer, bounded boolean, initial bigint)
    LANGUAGE c STABLE ROWS 10 AS 'MODULE_PATHNAME', 'ledger_definitions';
COMMENT ON FUNCTION advisory_ingest.definitions IS
    'Internal: the latest definitions: all, those of a kind, one by name, or those that use a relation.';

CREATE FUNCTION advisory_ingest.unchanged() RETURNS interval
    LANGUAGE c IMMUTABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'ledger_unchanged';
COMMENT ON FUNCTION advisory_ingest.unchanged IS
    'Internal: the default for "remember" in the alter functions, where null means for ever.';

CREATE FUNCTION advisory_ingest.lock_for_grant(kind text, name text, role name) RETURNS regclass
    LANGUAGE c AS 'MODULE_PATHNAME', 'ledger_lock_definition';
COMMENT ON FUNCTION advisory_ingest.lock_for_grant IS
    'Internal: locks a stream or counter that the caller owns, and returns its table of pages.';

CREATE FUNCTION advisory_ingest.grant_schemas(role name, target regclass DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    needed regnamespace;
BEGIN
    FOR needed IN
        SELECT schema
        FROM (SELECT relnamespace FROM pg_class WHERE oid = target
              UNION SELECT extnamespace FROM pg_extension WHERE extname = 'advisory_ingest') used (schema)
        WHERE NOT has_schema_privilege(role, schema, 'USAGE')
    LOOP
        EXECUTE format('GRANT USAGE ON SCHEMA %s TO %I', needed, role);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.grant_schemas IS
    'Internal: lets a role use the schemas of the everyday functions and of a target.';
