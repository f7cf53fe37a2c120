
-- Other tables take these names. Deleting the rows instead would reach a subscriber that has 0.1.0.
ALTER TABLE advisory_ingest.stream_registry RENAME TO old_stream_registry;
ALTER TABLE advisory_ingest.counter_registry RENAME TO old_counter_registry;
