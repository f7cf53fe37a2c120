
-- The default stream and counter: see src/ddl/default_ledgers.h.

CREATE TABLE advisory_ingest.events (
    key         text NOT NULL,
    payload     jsonb,
    ingested_at timestamptz NOT NULL DEFAULT now()
);
ALTER TABLE advisory_ingest.events REPLICA IDENTITY FULL;

-- It has its table of rejects from the start.
SELECT advisory_ingest.create_stream('default', 'advisory_ingest.events', '{key}', 'payload', on_error => 'reject');
SELECT advisory_ingest.alter_stream('default', on_error => 'error');
SELECT advisory_ingest.create_counter('default');

DO $$
DECLARE
    member text;
BEGIN
    COMMENT ON TABLE advisory_ingest.events IS 'The rows of the default stream.';
    FOREACH member IN ARRAY '{events, default_rejects, stream_default_log, stream_default_pages,
                              counter_default_log, counter_default_pages, counter_default_shards}'::text[] LOOP
        EXECUTE format('ALTER EXTENSION advisory_ingest DROP TABLE advisory_ingest.%I', member);
    END LOOP;
    ALTER EXTENSION advisory_ingest DROP VIEW advisory_ingest.default_totals;
END
$$;
