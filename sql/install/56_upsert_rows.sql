
-- Upserts: see src/keyed_rows/upsert.h.

CREATE FUNCTION @extschema@.upsert_rows(
    template anyelement, rows jsonb, newer text DEFAULT NULL, index regclass DEFAULT NULL)
RETURNS TABLE (outcome text, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_upsert_rows';
COMMENT ON FUNCTION @extschema@.upsert_rows(anyelement, jsonb, text, regclass) IS
    'inserts each JSON object, or updates the row with its key if the object is newer';

CREATE FUNCTION @extschema@.upsert_rows(
    template anyelement, rows json, newer text DEFAULT NULL, index regclass DEFAULT NULL)
RETURNS TABLE (outcome text, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_upsert_rows';
COMMENT ON FUNCTION @extschema@.upsert_rows(anyelement, json, text, regclass) IS
    'upsert_rows for drivers that send json';

CREATE FUNCTION @extschema@.upsert_rows(
    template anyelement, rows text, newer text DEFAULT NULL, index regclass DEFAULT NULL)
RETURNS TABLE (outcome text, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_upsert_rows';
COMMENT ON FUNCTION @extschema@.upsert_rows(anyelement, text, text, regclass) IS
    'upsert_rows for drivers that send text';

CREATE FUNCTION @extschema@.upsert_rows(
    template anyelement, rows anycompatiblearray, newer text DEFAULT NULL, index regclass DEFAULT NULL)
RETURNS TABLE (outcome text, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_upsert_rows';
COMMENT ON FUNCTION @extschema@.upsert_rows(anyelement, anycompatiblearray, text, regclass) IS
    'upsert_rows for drivers that send an array of objects';

CREATE FUNCTION @extschema@.upsert_rows(
    template anyelement, rows bytea, newer text DEFAULT NULL, index regclass DEFAULT NULL)
RETURNS TABLE (outcome text, stored anyelement)
LANGUAGE c ROWS 10 AS 'MODULE_PATHNAME', 'advisory_ingest_upsert_rows';
COMMENT ON FUNCTION @extschema@.upsert_rows(anyelement, bytea, text, regclass) IS
    'upsert_rows for the bytes of a file';
