
-- A dump of 0.1.0 copies its definitions into these two tables. They stay empty: see src/ddl/registries.cpp.

CREATE FUNCTION advisory_ingest.define_from_registry() RETURNS trigger LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.define_from_registry IS 'Internal: stores a row of 0.1.0 as a definition.';

-- @since 0.2.0
DO $$
DECLARE
    kind text;
BEGIN
    CREATE TABLE advisory_ingest.stream_registry (
        name text, target regclass, key text[], payload text, remember interval,
        on_mismatch text, on_error text, columns text[]);
    CREATE TABLE advisory_ingest.counter_registry (
        name text, shards integer, bounded boolean, remember interval, initial bigint);
    FOREACH kind IN ARRAY '{stream, counter}'::text[] LOOP
        EXECUTE format('CREATE TRIGGER define BEFORE INSERT ON advisory_ingest.%1$s_registry
                            FOR EACH ROW EXECUTE FUNCTION advisory_ingest.define_from_registry(%1$L);
                        ALTER TABLE advisory_ingest.%1$s_registry
                            ENABLE ALWAYS TRIGGER define, REPLICA IDENTITY FULL', kind);
    END LOOP;
END
$$;
COMMENT ON TABLE advisory_ingest.stream_registry IS 'Internal: takes the streams of a dump of 0.1.0.';
COMMENT ON TABLE advisory_ingest.counter_registry IS 'Internal: takes the counters of a dump of 0.1.0.';
