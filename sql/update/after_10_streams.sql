
SELECT advisory_ingest.hide_as_target_does(name) FROM advisory_ingest.stream_settings;
