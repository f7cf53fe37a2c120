
DROP FUNCTION advisory_ingest.guard_drops(),
    advisory_ingest.key_sql(regclass),
    advisory_ingest.operator_sql(oid),
    advisory_ingest.oldest_first(regclass),
    advisory_ingest.note_clean_up(regclass, bigint),
    advisory_ingest.end_clean_up(),
    advisory_ingest.batch_sql(regclass, text, boolean, bigint, bigint),
    advisory_ingest.foreign_key_sql(regclass),
    advisory_ingest.require_childless_losers(regclass),
    advisory_ingest.remove_batch,
    advisory_ingest.count_losers(regclass, text, bigint),
    advisory_ingest.unique_index_sql,
    advisory_ingest.replacements(regclass);

-- These get other columns. The view guards, on which users may have built, needs them until it is replaced.
ALTER VIEW advisory_ingest.guard_definitions RENAME TO old_guard_definitions;
ALTER FUNCTION advisory_ingest.index_tree RENAME TO old_index_tree;
