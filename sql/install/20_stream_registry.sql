-- The streams' settings, and the default stream.

CREATE TABLE advisory_ingest.stream_registry (
    name        text COLLATE "C" PRIMARY KEY CHECK (octet_length(name) <= 40),
    target      regclass,
    key         text[],
    payload     text,
    remember    interval,
    on_mismatch text NOT NULL,
    on_error    text NOT NULL,
    columns     text[]
);
COMMENT ON TABLE advisory_ingest.stream_registry IS 'Internal: the settings of streams.';
CREATE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON advisory_ingest.stream_registry
    FOR EACH ROW EXECUTE FUNCTION advisory_ingest.registry_changed();
ALTER TABLE advisory_ingest.stream_registry ENABLE ALWAYS TRIGGER changed;
-- Like a catalog, it holds definitions and no data.
GRANT SELECT ON advisory_ingest.stream_registry TO PUBLIC;

-- Set-up functions run with their caller's rights and write through these views. Grants on columns give
-- no right to lock the table.
CREATE VIEW advisory_ingest.own_stream_registry WITH (security_barrier) AS
    SELECT * FROM advisory_ingest.stream_registry
    WHERE advisory_ingest.owns(advisory_ingest.storage('stream', name, 'log'));
COMMENT ON VIEW advisory_ingest.own_stream_registry IS 'Internal: the settings that a role may change.';
GRANT SELECT, UPDATE (remember, on_mismatch, on_error, columns)
    ON advisory_ingest.own_stream_registry TO PUBLIC;

CREATE VIEW advisory_ingest.new_stream_registry WITH (check_option = cascaded) AS
    SELECT * FROM advisory_ingest.own_stream_registry WHERE target IS NULL OR advisory_ingest.owns(target);
COMMENT ON VIEW advisory_ingest.new_stream_registry IS 'Internal: the settings that a role may add.';
GRANT INSERT (name, target, key, payload, remember, on_mismatch, on_error, columns)
    ON advisory_ingest.new_stream_registry TO PUBLIC;

CREATE FUNCTION advisory_ingest.create_rejects_table(name text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rejects CONSTANT text := format('advisory_ingest.%I', name || '_rejects');
BEGIN
    IF advisory_ingest.owns(to_regclass(rejects)) THEN
        RETURN;
    END IF;
    EXECUTE format('CREATE TABLE %s (rejected_at timestamptz NOT NULL, position integer NOT NULL,
                        key text, payload text, sqlstate text NOT NULL, error text NOT NULL, detail text)',
                   rejects);
    EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL, OWNER TO %s', rejects,
                   (SELECT relowner::regrole FROM pg_class
                    WHERE oid = advisory_ingest.storage('stream', name, 'log')));
END
$$;
COMMENT ON FUNCTION advisory_ingest.create_rejects_table IS
    'Internal: creates the table for a stream''s bad events, unless it has one.';

CREATE TABLE advisory_ingest.events (
    key         text NOT NULL,
    payload     jsonb,
    ingested_at timestamptz NOT NULL DEFAULT now()
);
COMMENT ON TABLE advisory_ingest.events IS 'The rows of the default stream.';
ALTER TABLE advisory_ingest.events REPLICA IDENTITY FULL;
SELECT advisory_ingest.create_ledger('stream', 'default',
    ARRAY[('text'::regtype::oid, -1, '"default"'::regcollation::oid)::advisory_ingest.key_column]);
SELECT advisory_ingest.create_rejects_table('default');

SELECT pg_extension_config_dump('advisory_ingest.stream_registry', '');
SELECT pg_extension_config_dump('advisory_ingest.events', '');
SELECT pg_extension_config_dump('advisory_ingest.stream_default_log', '');
SELECT pg_extension_config_dump('advisory_ingest.default_rejects', '');

-- A row that the install script put in the registry would collide with its own copy on restore, so the
-- default stream has none until it is altered.
CREATE VIEW advisory_ingest.stream_settings AS
    TABLE advisory_ingest.stream_registry
    UNION ALL
    SELECT 'default', 'advisory_ingest.events', '{key}', 'payload', NULL, 'ignore', 'error', NULL
    WHERE NOT EXISTS (SELECT FROM advisory_ingest.stream_registry WHERE name = 'default');
COMMENT ON VIEW advisory_ingest.stream_settings IS 'Internal: the registry, with the default stream.';
GRANT SELECT ON advisory_ingest.stream_settings TO PUBLIC;

CREATE VIEW advisory_ingest.streams WITH (security_barrier) AS
    SELECT s.name, s.target, s.key,
           ARRAY(SELECT format_type(k.type, k.typmod)
                 FROM unnest(advisory_ingest.logged_key('stream', s.name)) k) AS key_types,
           s.payload, s.remember, s.on_mismatch, s.on_error, s.columns, status.*
    FROM advisory_ingest.stream_settings s, advisory_ingest.ledger_status('stream', s.name) status;
COMMENT ON VIEW advisory_ingest.streams IS 'Each stream''s settings, size, state and counts.';
GRANT SELECT ON advisory_ingest.streams TO PUBLIC;
