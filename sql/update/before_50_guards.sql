
DROP FUNCTION advisory_ingest.guard_drops(),
    advisory_ingest.key_sql(regclass),
    advisory_ingest.note_clean_up(regclass, bigint),
    advisory_ingest.batch_sql(regclass, text, boolean, bigint, bigint),
    advisory_ingest.foreign_key_sql(regclass),
    advisory_ingest.count_losers(regclass, text, bigint);
