
-- Key locks

CREATE FUNCTION @extschema@.lock_keys(keys anycompatiblearray, namespace text DEFAULT 'default')
RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_lock_keys';
COMMENT ON FUNCTION @extschema@.lock_keys(anycompatiblearray, text) IS
    'locks any number of keys until the transaction ends, in one global order';

CREATE FUNCTION @extschema@.try_lock_keys(keys anycompatiblearray, namespace text DEFAULT 'default')
RETURNS boolean
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_try_lock_keys';
COMMENT ON FUNCTION @extschema@.try_lock_keys(anycompatiblearray, text) IS
    'locks all of the keys until the transaction ends, or none, without waiting';

CREATE FUNCTION advisory_ingest.key_lock_id(
    key anycompatible, namespace text DEFAULT 'default',
    OUT database oid, OUT classid oid, OUT objid oid, OUT objsubid smallint)
LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'advisory_ingest_key_lock_id';
COMMENT ON FUNCTION advisory_ingest.key_lock_id IS 'a key''s lock, as pg_locks shows it';

CREATE FUNCTION advisory_ingest.namespace_lock_id(
    namespace text DEFAULT 'default',
    OUT database oid, OUT classid oid, OUT objid oid, OUT objsubid smallint)
LANGUAGE c STABLE PARALLEL SAFE AS 'MODULE_PATHNAME', 'advisory_ingest_namespace_lock_id';
COMMENT ON FUNCTION advisory_ingest.namespace_lock_id IS
    'the lock on a whole namespace of keys, as pg_locks shows it';
