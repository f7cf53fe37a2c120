
-- Finding a table's old duplicates: see src/duplicates/duplicates.h.

CREATE FUNCTION advisory_ingest.find_duplicates(index regclass)
RETURNS TABLE (key text, copies bigint)
LANGUAGE c STABLE SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'advisory_ingest_find_duplicates';
COMMENT ON FUNCTION advisory_ingest.find_duplicates IS
    'the keys of an index that more than one row holds, read from the table';

CREATE FUNCTION advisory_ingest.duplicated_keys(index regclass) RETURNS SETOF record
LANGUAGE c STABLE SET search_path = pg_catalog, pg_temp
AS 'MODULE_PATHNAME', 'advisory_ingest_duplicated_keys';
COMMENT ON FUNCTION advisory_ingest.duplicated_keys IS
    'internal: the result of find_duplicates, followed by the key''s columns in their own types';

CREATE FUNCTION advisory_ingest.key_columns(index regclass)
RETURNS TABLE (target regclass, predicate text, type oid, value text, equal text)
LANGUAGE c STABLE ROWS 2 AS 'MODULE_PATHNAME', 'advisory_ingest_key_columns';
COMMENT ON FUNCTION advisory_ingest.key_columns IS
    'internal: each column of a B-tree index''s key, as pieces of SQL';

CREATE FUNCTION advisory_ingest.indexed_table(index regclass) RETURNS regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN (SELECT target FROM advisory_ingest.key_columns(index) LIMIT 1);
COMMENT ON FUNCTION advisory_ingest.indexed_table IS 'internal: the table of a B-tree index, or an error';

-- A function that the key calls may call others, which the catalogs do not show. A change to those
-- is seen only by the REINDEX that has to follow it.
CREATE FUNCTION advisory_ingest.key_fingerprint(index regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH used AS (
        SELECT refclassid, refobjid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = index)
    SELECT to_hex(hashtextextended(concat(
        (SELECT pg_database_collation_actual_version(oid) FROM pg_database
         WHERE datname = current_database()),
        ARRAY(SELECT pg_collation_actual_version(refobjid) FROM used
              WHERE refclassid = 'pg_collation'::regclass ORDER BY 1),
        ARRAY(SELECT concat(prosrc, prosqlbody) FROM used JOIN pg_proc ON oid = refobjid
              WHERE refclassid = 'pg_proc'::regclass ORDER BY oid),
        ARRAY(SELECT pg_relation_filenode(member) FROM advisory_ingest.index_tree(index)
              WHERE EXISTS (SELECT FROM used
                            WHERE refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass))
              ORDER BY 1)) COLLATE "C", 0))
$$;
COMMENT ON FUNCTION advisory_ingest.key_fingerprint IS
    'internal: changes when a new function or collation may have made an index''s keys equal';
