
DROP FUNCTION advisory_ingest.table_facts(oid),
    advisory_ingest.require_no_keys(),
    advisory_ingest.require_own_hashes(integer[]);
