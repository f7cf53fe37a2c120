
DO $$
BEGIN
    IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE invalid_transaction_state USING
            MESSAGE = 'the update must run at READ COMMITTED',
            DETAIL = 'An older snapshot could miss a stream or counter.';
    END IF;
END
$$;

-- Other tables take these names. Deleting the rows instead would reach a subscriber that has 0.1.0.
ALTER TABLE advisory_ingest.stream_registry RENAME TO old_stream_registry;
ALTER TABLE advisory_ingest.counter_registry RENAME TO old_counter_registry;

-- These get more arguments.
DROP FUNCTION advisory_ingest.create_stream, advisory_ingest.alter_stream;
