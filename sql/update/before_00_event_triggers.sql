
-- They are created again below. Until then they would call functions that are still those of 0.1.0.
DO $$
DECLARE
    trigger_name name;
BEGIN
    FOR trigger_name IN
        SELECT t.evtname
        FROM pg_event_trigger t
        JOIN pg_depend d ON d.classid = t.tableoid AND d.objid = t.oid AND d.deptype = 'e'
        JOIN pg_extension e ON e.oid = d.refobjid AND e.extname = 'advisory_ingest'
    LOOP
        EXECUTE format('DROP EVENT TRIGGER %I', trigger_name);
    END LOOP;
END
$$;
