-- The counters' settings and storage, and the default counter.

CREATE TABLE advisory_ingest.counter_registry (
    name     text COLLATE "C" PRIMARY KEY,
    shards   integer NOT NULL CHECK (shards BETWEEN 1 AND 1024),
    bounded  boolean NOT NULL,
    remember interval,
    initial  bigint NOT NULL CHECK (initial >= 0 OR NOT bounded)
);
COMMENT ON TABLE advisory_ingest.counter_registry IS 'Internal: the settings of counters.';
CREATE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON advisory_ingest.counter_registry
    FOR EACH ROW EXECUTE FUNCTION advisory_ingest.registry_changed();
ALTER TABLE advisory_ingest.counter_registry ENABLE ALWAYS TRIGGER changed;
GRANT SELECT ON advisory_ingest.counter_registry TO PUBLIC;

CREATE VIEW advisory_ingest.own_counter_registry WITH (security_barrier, check_option = local) AS
    SELECT * FROM advisory_ingest.counter_registry
    WHERE advisory_ingest.owns(advisory_ingest.storage('counter', name, 'log'));
COMMENT ON VIEW advisory_ingest.own_counter_registry IS 'Internal: the settings that a role may change.';
GRANT SELECT, INSERT (name, shards, bounded, remember, initial), UPDATE (shards, remember)
    ON advisory_ingest.own_counter_registry TO PUBLIC;

-- Like the default stream, the default counter has no row until it is altered.
CREATE VIEW advisory_ingest.counter_settings AS
    TABLE advisory_ingest.counter_registry
    UNION ALL
    SELECT 'default', 32, false, NULL, 0
    WHERE NOT EXISTS (SELECT FROM advisory_ingest.counter_registry WHERE name = 'default');
COMMENT ON VIEW advisory_ingest.counter_settings IS 'Internal: the registry, with the default counter.';
GRANT SELECT ON advisory_ingest.counter_settings TO PUBLIC;

CREATE FUNCTION advisory_ingest.totals_name(name text) RETURNS text
    LANGUAGE sql STABLE PARALLEL SAFE RETURN format('advisory_ingest.%I', name || '_totals');
COMMENT ON FUNCTION advisory_ingest.totals_name IS 'Internal: the quoted name of a counter''s view.';

CREATE FUNCTION advisory_ingest.create_counter_storage(
    name text, product_type regtype, request_type regtype, bounded boolean, initial bigint)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    shards CONSTANT text := advisory_ingest.storage_name('counter', name, 'shards');
    totals CONSTANT text := advisory_ingest.totals_name(name);
BEGIN
    -- The third column tells a restock from a take.
    PERFORM advisory_ingest.create_ledger('counter', name, ARRAY(
        SELECT (t.oid, -1, t.typcollation)::advisory_ingest.key_column
        FROM unnest(ARRAY[product_type, request_type, CASE WHEN bounded THEN '"char"'::regtype END])
            WITH ORDINALITY part (type, number)
        JOIN pg_type t ON t.oid = part.type
        ORDER BY part.number));
    -- No index on the value keeps updates HOT, given room for a batch that changes a whole page.
    EXECUTE format('CREATE TABLE %s (product %s, shard integer, value bigint NOT NULL,
                        PRIMARY KEY (product, shard))
                    USING heap WITH (fillfactor = 50, toast_tuple_target = 4080)',
                   shards, format_type(product_type, -1));
    EXECUTE format('CREATE VIEW %s AS
                    SELECT product, (sum(value) + %s)::bigint AS value FROM %s GROUP BY product',
                   totals, initial, shards);
    EXECUTE format('COMMENT ON VIEW %s IS %L', totals, format('The totals of counter "%s".', name));
END
$$;
COMMENT ON FUNCTION advisory_ingest.create_counter_storage IS 'Internal: creates a counter''s relations.';

SELECT advisory_ingest.create_counter_storage('default', 'text', 'text', false, 0);

SELECT pg_extension_config_dump('advisory_ingest.counter_registry', '');
SELECT pg_extension_config_dump('advisory_ingest.counter_default_log', '');
SELECT pg_extension_config_dump('advisory_ingest.counter_default_shards', '');

CREATE VIEW advisory_ingest.counters WITH (security_barrier) AS
    SELECT c.name, product.atttypid::regtype AS product_type,
           (SELECT t.typelem::regtype FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
            WHERE a.attrelid = advisory_ingest.storage('counter', c.name, 'log')
              AND a.attname = 'key_2') AS request_type,
           c.shards, c.bounded, c.remember, c.initial, status.*,
           pg_total_relation_size(shard_table) AS shard_bytes,
           round((pg_stat_get_tuples_hot_updated(shard_table)
                  + pg_stat_get_xact_tuples_hot_updated(shard_table))::numeric
                 / nullif(pg_stat_get_tuples_updated(shard_table)
                          + pg_stat_get_xact_tuples_updated(shard_table), 0), 4) AS hot_ratio
    FROM advisory_ingest.counter_settings c
    CROSS JOIN advisory_ingest.ledger_status('counter', c.name) status
    CROSS JOIN advisory_ingest.storage('counter', c.name, 'shards') shard_table
    LEFT JOIN pg_attribute product ON product.attrelid = shard_table AND product.attname = 'product';
COMMENT ON VIEW advisory_ingest.counters IS 'Each counter''s settings, size, state, counts and HOT ratio.';
GRANT SELECT ON advisory_ingest.counters TO PUBLIC;
