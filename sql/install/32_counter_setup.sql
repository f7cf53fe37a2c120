
-- Creating, changing, granting and dropping counters.

CREATE FUNCTION advisory_ingest.create_counter(
    name          text,
    product_type  regtype  DEFAULT 'text',
    request_type  regtype  DEFAULT 'text',
    shards        integer  DEFAULT 32,
    bounded       boolean  DEFAULT false,
    remember      interval DEFAULT NULL,
    initial       bigint   DEFAULT 0,
    if_not_exists boolean  DEFAULT false)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'counter_create';
COMMENT ON FUNCTION advisory_ingest.create_counter IS 'Creates a counter and the views of its totals and holds.';

CREATE FUNCTION advisory_ingest.alter_counter(
    name     text,
    shards   integer  DEFAULT NULL,
    remember interval DEFAULT advisory_ingest.unchanged())
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'counter_alter';
COMMENT ON FUNCTION advisory_ingest.alter_counter IS 'Changes the settings that are named, without blocking writers.';

CREATE FUNCTION advisory_ingest.reset_counter(name text)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'counter_reset';
COMMENT ON FUNCTION advisory_ingest.reset_counter IS
    'Forgets all totals, holds and request ids of a counter. Its settings and grants stay.';

CREATE FUNCTION advisory_ingest.drop_counter(name text, if_exists boolean DEFAULT false)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'counter_drop';
COMMENT ON FUNCTION advisory_ingest.drop_counter IS 'Drops a counter with its totals and request ids.';

CREATE FUNCTION advisory_ingest.grant_counter(name text, role name, read_only boolean DEFAULT false)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'counter_grant';
COMMENT ON FUNCTION advisory_ingest.grant_counter IS
    'Lets a role read a counter''s totals and holds and, unless read_only, change them.';

CREATE FUNCTION advisory_ingest.revoke_counter(name text, role name)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'counter_revoke';
COMMENT ON FUNCTION advisory_ingest.revoke_counter IS 'Takes from a role what grant_counter gave it.';

CREATE FUNCTION advisory_ingest.open_holds(name text) RETURNS bigint
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'counter_open_holds';
COMMENT ON FUNCTION advisory_ingest.open_holds IS
    'Internal: counts a counter''s open holds; null while their table is locked.';

CREATE VIEW advisory_ingest.counters WITH (security_barrier) AS
    SELECT d.name COLLATE "C" AS name, d.key_types[1] AS product_type, d.key_types[2] AS request_type,
           d.shards, d.bounded, d.remember, d.initial, pg_get_userbyid(s.owner) AS owner,
           s.state, s.log_bytes, s.index_bytes, s.accepted, s.duplicates, s.shard_bytes,
           round((pg_stat_get_tuples_hot_updated(d.shard_table)
                  + pg_stat_get_xact_tuples_hot_updated(d.shard_table))::numeric
                 / nullif(pg_stat_get_tuples_updated(d.shard_table)
                          + pg_stat_get_xact_tuples_updated(d.shard_table), 0), 4) AS hot_ratio,
           advisory_ingest.open_holds(d.name) AS open_holds
    FROM advisory_ingest.definitions('counter') d, advisory_ingest.status_of(d.kind, d.name) s;
COMMENT ON VIEW advisory_ingest.counters IS 'Each counter''s settings, size, state, counts, HOT ratio and open holds.';
GRANT SELECT ON advisory_ingest.counters TO PUBLIC;
