
-- They would call functions that are still those of 0.1.0. Others take their place below.
DROP EVENT TRIGGER advisory_ingest, advisory_ingest_triggers, advisory_ingest_ledger_drops,
    advisory_ingest_stream_columns, advisory_ingest_stream_key_types, advisory_ingest_stream_drops,
    advisory_ingest_guard_start, advisory_ingest_guard_end, advisory_ingest_guard_drop;
