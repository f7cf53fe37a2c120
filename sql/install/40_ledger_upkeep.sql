-- Expiry and checks for all ledgers.

CREATE VIEW advisory_ingest.expiring_ledgers AS
    SELECT log, remember
    FROM (SELECT 'stream' AS kind, name, remember FROM advisory_ingest.stream_registry
          UNION ALL
          SELECT 'counter', name, remember FROM advisory_ingest.counter_registry) ledgers,
         advisory_ingest.storage(kind, name, 'log') log
    WHERE remember IS NOT NULL AND advisory_ingest.owns(log);
COMMENT ON VIEW advisory_ingest.expiring_ledgers IS 'Internal: the caller''s ledgers whose keys expire.';
GRANT SELECT ON advisory_ingest.expiring_ledgers TO PUBLIC;

CREATE PROCEDURE advisory_ingest.prune() LANGUAGE c AS 'MODULE_PATHNAME', 'ledger_prune_all';
COMMENT ON PROCEDURE advisory_ingest.prune IS
    'Removes the expired keys of the caller''s streams and counters now.';

CREATE FUNCTION advisory_ingest.prune_ledger(log regclass) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'ledger_prune_one';
COMMENT ON FUNCTION advisory_ingest.prune_ledger IS 'Internal: removes one ledger''s expired keys.';

CREATE FUNCTION advisory_ingest.change_remember(kind text, name text, current interval, wanted interval)
    RETURNS interval LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF wanted = advisory_ingest.unchanged() THEN
        RETURN current;
    END IF;
    PERFORM advisory_ingest.check_remember(wanted);
    -- Or keys that have expired, but are not removed yet, would be known again. Months and years last
    -- longer than the comparison reckons.
    IF wanted IS NULL OR wanted > current OR date_trunc('month', wanted) <> interval '0' THEN
        PERFORM advisory_ingest.prune_ledger(advisory_ingest.storage(kind, name, 'log'));
    END IF;
    RETURN wanted;
END
$$;
COMMENT ON FUNCTION advisory_ingest.change_remember IS
    'Internal: prepares a ledger for a new "remember", and returns the value to store.';

CREATE FUNCTION advisory_ingest.verify(name text) RETURNS TABLE (problem text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'ledger_verify';
COMMENT ON FUNCTION advisory_ingest.verify IS
    'Checks the index of the stream and the counter of that name against the key log. No rows if sound.';

CREATE FUNCTION advisory_ingest.follow_ledger_drops() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    ledger text[];
BEGIN
    FOR ledger IN
        SELECT kind_and_name
        FROM pg_event_trigger_dropped_objects(),
             regexp_match(object_name, '^(stream|counter)_(.+)_log$') kind_and_name
        WHERE object_type = 'table' AND schema_name = 'advisory_ingest' AND kind_and_name IS NOT NULL
    LOOP
        EXECUTE format('DELETE FROM advisory_ingest.%I WHERE name = $1', ledger[1] || '_registry')
            USING ledger[2];
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.follow_ledger_drops IS
    'Internal: an event trigger that deletes the settings of a stream or counter whose log is dropped.';
CREATE EVENT TRIGGER advisory_ingest_ledger_drops ON sql_drop
    EXECUTE FUNCTION advisory_ingest.follow_ledger_drops();
ALTER EVENT TRIGGER advisory_ingest_ledger_drops ENABLE ALWAYS;
