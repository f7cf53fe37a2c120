
-- The archives of 0.1.0 have no row security. Their comments name their tables.
DO $$
BEGIN
    PERFORM advisory_ingest.protect_archive(archive.oid, target.oid)
    FROM pg_class archive
    JOIN pg_class target
        ON obj_description(archive.oid, 'pg_class') = 'duplicates removed from ' || target.oid::regclass
    WHERE archive.relnamespace = 'advisory_ingest'::regnamespace AND archive.relkind = 'r';
END
$$;
