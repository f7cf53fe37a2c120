
-- A default stream or counter that had not been altered had no row. Its columns could be renamed.
INSERT INTO advisory_ingest.stream_registry
SELECT s.name, s.target, CASE WHEN s.name = 'default' THEN e.names[1:1] ELSE s.key END,
       CASE WHEN s.name = 'default' THEN e.names[2] ELSE s.payload END,
       s.remember, s.on_mismatch, s.on_error, s.columns
FROM advisory_ingest.stream_settings s,
     LATERAL (SELECT array_agg(CASE WHEN NOT attisdropped THEN attname::text END ORDER BY attnum) AS names
              FROM pg_attribute WHERE attrelid = s.target AND attnum > 0) e;
INSERT INTO advisory_ingest.counter_registry TABLE advisory_ingest.counter_settings;

DROP VIEW advisory_ingest.stream_settings, advisory_ingest.own_stream_registry,
    advisory_ingest.new_stream_registry, advisory_ingest.counter_settings,
    advisory_ingest.own_counter_registry, advisory_ingest.expiring_ledgers;
DROP FUNCTION advisory_ingest.streams_of_altered_tables, advisory_ingest.lost_columns,
    advisory_ingest.check_stream_settings;

-- The tables that were dumped as members, under whatever names they have now, and the defaults' others.
DO $$
DECLARE
    member regclass;
BEGIN
    FOR member IN
        SELECT unnest(extconfig) FROM pg_extension WHERE extname = 'advisory_ingest'
        UNION SELECT pages FROM advisory_ingest.definitions() WHERE name = 'default'
        EXCEPT SELECT 'advisory_ingest.shard'::regclass
    LOOP
        EXECUTE format('ALTER EXTENSION advisory_ingest DROP TABLE %s', member);
    END LOOP;
END
$$;
ALTER EXTENSION advisory_ingest DROP VIEW advisory_ingest.default_totals;
DROP TABLE advisory_ingest.old_stream_registry, advisory_ingest.old_counter_registry;
DROP FUNCTION advisory_ingest.change_remember, advisory_ingest.check_key_type, advisory_ingest.check_remember,
    advisory_ingest.check_shards, advisory_ingest.check_stream_target, advisory_ingest.create_counter_storage,
    advisory_ingest.create_ledger, advisory_ingest.create_rejects_table, advisory_ingest.drop_ledger,
    advisory_ingest.drop_stream_storage, advisory_ingest.follow_key_types, advisory_ingest.follow_ledger_drops,
    advisory_ingest.follow_renamed_columns, advisory_ingest.follow_stream_drops, advisory_ingest.granted_relations,
    advisory_ingest.guard_ddl, advisory_ingest.keep_triggers_firing, advisory_ingest.learn_target_keys,
    advisory_ingest.ledger_state, advisory_ingest.ledger_status, advisory_ingest.lock_ledger_name,
    advisory_ingest.lock_names, advisory_ingest.log_column_type, advisory_ingest.logged_key, advisory_ingest.owns,
    advisory_ingest.prune_ledger, advisory_ingest.refuse_overloads, advisory_ingest.registry_changed,
    advisory_ingest.replace_settings, advisory_ingest.require_argument, advisory_ingest.require_ledger_owner,
    advisory_ingest.should_create, advisory_ingest.should_drop, advisory_ingest.storage,
    advisory_ingest.storage_name, advisory_ingest.table_columns, advisory_ingest.target_key,
    advisory_ingest.totals_name, advisory_ingest.type_key;
DROP TYPE advisory_ingest.key_column;
