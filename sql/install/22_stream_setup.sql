
-- Creating, changing and dropping streams.

CREATE FUNCTION advisory_ingest.create_stream(
    name          text,
    target        regclass DEFAULT NULL,
    key           text[]   DEFAULT NULL,
    payload       text     DEFAULT NULL,
    key_type      regtype  DEFAULT NULL,
    remember      interval DEFAULT NULL,
    on_mismatch   text     DEFAULT 'ignore',
    on_error      text     DEFAULT 'error',
    columns       text[]   DEFAULT NULL,
    if_not_exists boolean  DEFAULT false,
    fields        jsonb    DEFAULT NULL,
    on_unknown    text     DEFAULT 'error',
    learn         boolean  DEFAULT true)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'stream_create';
COMMENT ON FUNCTION advisory_ingest.create_stream IS
    'Creates a stream into a table, whose present keys it learns, or for keys only.';

CREATE PROCEDURE advisory_ingest.learn_keys(name text) LANGUAGE c AS 'MODULE_PATHNAME', 'stream_learn_keys';
COMMENT ON PROCEDURE advisory_ingest.learn_keys IS
    'Gives a stream the keys of its target''s rows, without blocking writers. Commits as it goes.';

CREATE FUNCTION advisory_ingest.alter_stream(
    name        text,
    remember    interval DEFAULT advisory_ingest.unchanged(),
    on_mismatch text     DEFAULT NULL,
    on_error    text     DEFAULT NULL,
    columns     text[]   DEFAULT '{""}',
    fields      jsonb    DEFAULT '"unchanged"',
    on_unknown  text     DEFAULT NULL,
    target      regclass DEFAULT NULL,
    learn       boolean  DEFAULT true)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'stream_alter';
COMMENT ON FUNCTION advisory_ingest.alter_stream IS
    'Changes the settings that are named. Only a new target blocks writers.';

CREATE FUNCTION advisory_ingest.reset_stream(name text)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'stream_reset';
COMMENT ON FUNCTION advisory_ingest.reset_stream IS
    'Forgets all keys of a stream. Its settings, grants and rejects stay, as do the target''s rows.';

CREATE FUNCTION advisory_ingest.drop_stream(name text, if_exists boolean DEFAULT false)
    RETURNS void LANGUAGE c SET search_path = pg_catalog, pg_temp AS 'MODULE_PATHNAME', 'stream_drop';
COMMENT ON FUNCTION advisory_ingest.drop_stream IS
    'Drops a stream with its keys and rejects. The target and its rows stay.';

CREATE FUNCTION advisory_ingest.count_rejects(stream text) RETURNS bigint
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'ledger_count_rejects';
COMMENT ON FUNCTION advisory_ingest.count_rejects IS
    'Internal: the rows in a stream''s table of rejects, for those who may see its status.';

CREATE VIEW advisory_ingest.streams WITH (security_barrier) AS
    SELECT d.name COLLATE "C" AS name, d.target, d.key,
           ARRAY(SELECT format_type(type, modifier)
                 FROM unnest(d.key_types, d.key_modifiers) k (type, modifier)) AS key_types,
           d.payload, d.remember, d.on_mismatch, d.on_error, d.columns, pg_get_userbyid(s.owner) AS owner,
           s.state, s.log_bytes, s.index_bytes, s.accepted, s.duplicates, d.fields, d.on_unknown,
           advisory_ingest.count_rejects(d.name) AS rejected
    FROM advisory_ingest.definitions('stream') d, advisory_ingest.status_of(d.kind, d.name) s;
COMMENT ON VIEW advisory_ingest.streams IS 'Each stream''s settings, size, state and counts.';
GRANT SELECT ON advisory_ingest.streams TO PUBLIC;
