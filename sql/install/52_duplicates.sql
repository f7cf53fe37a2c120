
-- Finding a table's old duplicates: see src/duplicates/duplicates.h.

CREATE FUNCTION advisory_ingest.find_duplicates(index regclass)
RETURNS TABLE (key text, copies bigint)
LANGUAGE c STABLE SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'advisory_ingest_find_duplicates';
COMMENT ON FUNCTION advisory_ingest.find_duplicates IS
    'the keys of an index that more than one row holds, read from the table';

CREATE FUNCTION advisory_ingest.duplicated_keys(index regclass) RETURNS SETOF record
LANGUAGE c STABLE SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'advisory_ingest_find_duplicates';
COMMENT ON FUNCTION advisory_ingest.duplicated_keys IS
    'internal: the result of find_duplicates, followed by the key''s columns in their own types';

CREATE FUNCTION advisory_ingest.key_columns(index regclass)
RETURNS TABLE (target regclass, predicate text, oldest_first text, type oid, value text, equal text)
LANGUAGE c STABLE ROWS 2 AS 'MODULE_PATHNAME', 'advisory_ingest_key_columns';
COMMENT ON FUNCTION advisory_ingest.key_columns IS
    'internal: each column of a B-tree index''s key, as pieces of SQL, with the order in which rows are kept';

CREATE FUNCTION advisory_ingest.indexed_table(index regclass) RETURNS regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN (SELECT target FROM advisory_ingest.key_columns(index) LIMIT 1);
COMMENT ON FUNCTION advisory_ingest.indexed_table IS 'internal: the table of a B-tree index, or an error';
