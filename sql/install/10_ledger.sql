-- The ledger, which remembers the keys of one stream or counter. Its kind is 'stream' or 'counter'.

CREATE FUNCTION advisory_ingest.ledger_log_handler(internal) RETURNS index_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.ledger_log_handler IS 'Internal: an access method''s handler.';
CREATE ACCESS METHOD advisory_ingest_log TYPE INDEX HANDLER advisory_ingest.ledger_log_handler;
COMMENT ON ACCESS METHOD advisory_ingest_log IS 'holds the logged part of a key log''s index';

CREATE FUNCTION advisory_ingest.ledger_pages_handler(internal) RETURNS index_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.ledger_pages_handler IS 'Internal: an access method''s handler.';
CREATE ACCESS METHOD advisory_ingest_pages TYPE INDEX HANDLER advisory_ingest.ledger_pages_handler;
COMMENT ON ACCESS METHOD advisory_ingest_pages IS 'holds the unlogged part of a key log''s index';

CREATE FUNCTION advisory_ingest.never(timestamptz, timestamptz) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN false;
COMMENT ON FUNCTION advisory_ingest.never IS
    'Internal: the operator of the exclusion constraints that keep a ledger''s indexes in place.';
CREATE OPERATOR advisory_ingest.&&& (
    FUNCTION = advisory_ingest.never, LEFTARG = timestamptz, RIGHTARG = timestamptz,
    COMMUTATOR = OPERATOR(advisory_ingest.&&&));
CREATE OPERATOR CLASS advisory_ingest.log_ops DEFAULT FOR TYPE timestamptz
    USING advisory_ingest_log AS OPERATOR 1 advisory_ingest.&&&;
CREATE OPERATOR CLASS advisory_ingest.pages_ops DEFAULT FOR TYPE timestamptz
    USING advisory_ingest_pages AS OPERATOR 1 advisory_ingest.&&&;

CREATE FUNCTION advisory_ingest.check_call_position(internal) RETURNS internal
    LANGUAGE c STRICT AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.check_call_position IS
    'Internal: refuses a query that could repeat a call, or drop the row that it was made for.';

CREATE FUNCTION advisory_ingest.refuse_log_update() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = format('rows of key log "%s" cannot be updated', TG_TABLE_NAME),
        HINT = 'advisory_ingest.forget() makes a stream''s keys new again.';
END
$$;
COMMENT ON FUNCTION advisory_ingest.refuse_log_update IS
    'Internal: a heap-only update would move a row without a word to the ledger''s index.';

CREATE FUNCTION advisory_ingest.ledger_layout(
    log regclass, OUT runs bigint, OUT sealed_entries bigint, OUT unsealed_blocks bigint,
    OUT seal_phase text, OUT is_merging boolean, OUT seals bigint, OUT merges bigint, OUT drops bigint)
    LANGUAGE c STRICT AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.ledger_layout IS
    'Internal: the runs of a key log''s index and their upkeep, for its owner.';

CREATE FUNCTION advisory_ingest.status_of(kind text, name text)
    RETURNS TABLE (owner oid, state text, log_bytes bigint, index_bytes bigint, shard_bytes bigint,
                   accepted bigint, duplicates bigint)
    LANGUAGE c ROWS 1 AS 'MODULE_PATHNAME', 'ledger_status';
COMMENT ON FUNCTION advisory_ingest.status_of IS
    'Internal: a ledger''s size and state; no row for a role that has nothing to do with it.';

CREATE PROCEDURE advisory_ingest.prune() LANGUAGE c AS 'MODULE_PATHNAME', 'ledger_prune_all';
COMMENT ON PROCEDURE advisory_ingest.prune IS
    'Removes the expired and forgotten keys of the caller''s streams and counters now.';

CREATE FUNCTION advisory_ingest.verify(name text) RETURNS TABLE (problem text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'ledger_verify';
COMMENT ON FUNCTION advisory_ingest.verify IS
    'Checks the index of the stream and the counter of that name against the key log. No rows if sound.';
