-- The everyday functions of streams. Where there are two forms, the one that takes text gets the
-- arguments that a driver sends without a type, and the other gets the rest.

CREATE FUNCTION @extschema@.ingest_once(
    key anycompatible, payload text DEFAULT NULL, stream text DEFAULT 'default')
    RETURNS boolean LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.ingest_once(anycompatible, text, text) IS
    'Inserts the event unless the stream has seen its key. True if it did.';
CREATE FUNCTION @extschema@.ingest_once(
    key anycompatible, payload anyelement, stream text DEFAULT 'default')
    RETURNS boolean LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.ingest_once(anycompatible, anyelement, text) IS
    'Inserts the event unless the stream has seen its key. True if it did.';

CREATE FUNCTION @extschema@.ingest_batch(
    keys anycompatiblearray, payloads text, stream text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.ingest_batch(anycompatiblearray, text, text) IS
    'Inserts the events whose keys are new, in input order. One answer for each.';
CREATE FUNCTION @extschema@.ingest_batch(
    keys anycompatiblearray, payloads anyarray, stream text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.ingest_batch(anycompatiblearray, anyarray, text) IS
    'Inserts the events whose keys are new, in input order. One answer for each.';

CREATE FUNCTION @extschema@.ingest_rows(rows text, stream text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.ingest_rows(text, text) IS
    'Inserts the objects of a JSON array whose keys are new, field by column. One answer for each.';
CREATE FUNCTION @extschema@.ingest_rows(rows anyelement, stream text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.ingest_rows(anyelement, text) IS
    'Inserts the objects of a JSON array whose keys are new, field by column. One answer for each.';

CREATE FUNCTION @extschema@.claim_once(
    key anycompatible, stream text DEFAULT 'default', fingerprint text DEFAULT NULL)
    RETURNS boolean LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.claim_once(anycompatible, text, text) IS
    'Records the key and inserts nothing. True if it was new.';

CREATE FUNCTION @extschema@.claim_batch(keys anycompatiblearray, stream text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.claim_batch(anycompatiblearray, text) IS
    'Records the keys and inserts nothing. True for each new one.';

CREATE FUNCTION @extschema@.seen_at(keys anycompatiblearray, stream text DEFAULT 'default')
    RETURNS timestamptz[] LANGUAGE c AS 'MODULE_PATHNAME', 'stream_seen_at';
COMMENT ON FUNCTION @extschema@.seen_at(anycompatiblearray, text) IS
    'When the stream first saw each key; null for one that it does not know. Records nothing.';

CREATE FUNCTION advisory_ingest.forget(keys anycompatiblearray, stream text DEFAULT 'default')
    RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'stream_forget';
COMMENT ON FUNCTION advisory_ingest.forget IS
    'Makes keys new again, and returns how many were known. For the stream''s owner.';

CREATE FUNCTION advisory_ingest.forget_between(
    since timestamptz, until timestamptz, stream text DEFAULT 'default')
    RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'stream_forget_between';
COMMENT ON FUNCTION advisory_ingest.forget_between IS
    'Makes the keys that were first seen in that time new again, but for learned ones. For the stream''s owner.';

CREATE FUNCTION advisory_ingest.redrive(
    stream text DEFAULT 'default', OUT accepted bigint, OUT duplicates bigint, OUT rejected bigint)
    LANGUAGE c AS 'MODULE_PATHNAME', 'stream_redrive';
COMMENT ON FUNCTION advisory_ingest.redrive IS
    'Sends the stream''s rejects again. Those that still fail stay in their table. For the stream''s owner.';
