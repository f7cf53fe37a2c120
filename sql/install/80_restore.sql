-- What a restore of data alone, or a subscription's first copy, needs from the extension.

CREATE FUNCTION advisory_ingest.replace_settings() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- Set-up functions insert with their caller's rights, and have made sure that the name is free.
    IF has_table_privilege(TG_RELID, 'DELETE') THEN
        EXECUTE format('DELETE FROM %s WHERE name = $1', TG_RELID::regclass) USING NEW.name;
    END IF;
    RETURN NEW;
END
$$;
COMMENT ON FUNCTION advisory_ingest.replace_settings IS
    'Internal: lets restored settings replace those that the same migrations have made already.';

CREATE TRIGGER restored BEFORE INSERT ON advisory_ingest.stream_registry
    FOR EACH ROW EXECUTE FUNCTION advisory_ingest.replace_settings();
ALTER TABLE advisory_ingest.stream_registry ENABLE ALWAYS TRIGGER restored;
CREATE TRIGGER restored BEFORE INSERT ON advisory_ingest.counter_registry
    FOR EACH ROW EXECUTE FUNCTION advisory_ingest.replace_settings();
ALTER TABLE advisory_ingest.counter_registry ENABLE ALWAYS TRIGGER restored;

-- pg_restore --disable-triggers ends with ENABLE TRIGGER ALL, which would leave ours switched off for
-- replicas. It may disable a guard, to let old duplicates in, but not a registry's triggers.
CREATE FUNCTION advisory_ingest.keep_triggers_firing() RETURNS event_trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    command text;
BEGIN
    FOR command IN
        SELECT format('ALTER TABLE %s %s', t.tgrelid::regclass,
                      string_agg(DISTINCT format('ENABLE ALWAYS TRIGGER %I', t.tgname), ', '))
        FROM pg_event_trigger_ddl_commands() c
        JOIN pg_trigger t ON c.classid = 'pg_class'::regclass AND t.tgrelid = c.objid
        JOIN pg_proc p ON p.oid = t.tgfoid AND p.pronamespace = 'advisory_ingest'::regnamespace
        WHERE t.tgenabled = 'O'
           OR t.tgenabled <> 'A' AND p.proname IN ('registry_changed', 'replace_settings')
        GROUP BY t.tgrelid
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.keep_triggers_firing IS
    'Internal: makes ENABLE TRIGGER mean ENABLE ALWAYS TRIGGER for the extension''s triggers.';

CREATE EVENT TRIGGER advisory_ingest_triggers ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
    EXECUTE FUNCTION advisory_ingest.keep_triggers_firing();
ALTER EVENT TRIGGER advisory_ingest_triggers ENABLE ALWAYS;
