
DROP VIEW advisory_ingest.old_guard_definitions;
DROP FUNCTION advisory_ingest.old_index_tree;

-- The archives of 0.1.0 have no row security. Their comments name their tables.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY%s', archive.oid::regclass,
                      CASE WHEN target.relforcerowsecurity THEN ', FORCE ROW LEVEL SECURITY' END)
        FROM pg_class archive
        JOIN pg_class target
            ON obj_description(archive.oid, 'pg_class') = 'duplicates removed from ' || target.oid::regclass
        WHERE archive.relnamespace = 'advisory_ingest'::regnamespace AND archive.relkind = 'r'
          AND target.relrowsecurity
    LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
