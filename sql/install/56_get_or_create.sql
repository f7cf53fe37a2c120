
-- Get-or-create: see src/keyed_rows/keyed_call.h.

CREATE FUNCTION @extschema@.get_or_create_id(target regclass, key anycompatible) RETURNS bigint
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_get_or_create_id';
COMMENT ON FUNCTION @extschema@.get_or_create_id(regclass, anycompatible) IS
    'the id of the row with that key, which is inserted if it is absent';

CREATE FUNCTION @extschema@.get_or_create(template anyelement, rows jsonb, index regclass DEFAULT NULL)
RETURNS TABLE (created boolean, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_get_or_create';
COMMENT ON FUNCTION @extschema@.get_or_create(anyelement, jsonb, regclass) IS
    'for each JSON object, the row with its key, which is inserted if it is absent';

CREATE FUNCTION @extschema@.get_or_create(template anyelement, rows json, index regclass DEFAULT NULL)
RETURNS TABLE (created boolean, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_get_or_create';
COMMENT ON FUNCTION @extschema@.get_or_create(anyelement, json, regclass) IS
    'get_or_create for drivers that send json';

CREATE FUNCTION @extschema@.get_or_create(template anyelement, rows text, index regclass DEFAULT NULL)
RETURNS TABLE (created boolean, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_get_or_create';
COMMENT ON FUNCTION @extschema@.get_or_create(anyelement, text, regclass) IS
    'get_or_create for drivers that send text';

CREATE FUNCTION @extschema@.get_or_create(
    template anyelement, rows anycompatiblearray, index regclass DEFAULT NULL)
RETURNS TABLE (created boolean, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_get_or_create';
COMMENT ON FUNCTION @extschema@.get_or_create(anyelement, anycompatiblearray, regclass) IS
    'get_or_create for drivers that send an array of objects';

CREATE FUNCTION @extschema@.get_or_create(template anyelement, rows bytea, index regclass DEFAULT NULL)
RETURNS TABLE (created boolean, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_get_or_create';
COMMENT ON FUNCTION @extschema@.get_or_create(anyelement, bytea, regclass) IS
    'get_or_create for the bytes of a file';
