
-- What the clean-up, promotion and the view guards read from the catalogs.

CREATE FUNCTION advisory_ingest.may_commit() RETURNS boolean
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_may_commit';
COMMENT ON FUNCTION advisory_ingest.may_commit IS
    'internal: whether the calling procedure is allowed to COMMIT';

CREATE FUNCTION advisory_ingest.table_source(target oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN (SELECT format('%s%s.%I', CASE WHEN relkind <> 'p' THEN 'ONLY ' END,
                      relnamespace::regnamespace, relname)
        FROM pg_class WHERE oid = target);
COMMENT ON FUNCTION advisory_ingest.table_source IS
    'internal: a FROM item for the rows that a table''s indexes and foreign keys cover';

-- Eight characters take at most 32 bytes.
CREATE FUNCTION advisory_ingest.name_with_suffix(stem text, suffix text) RETURNS name
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp
RETURN CASE WHEN (stem || suffix)::name::text = stem || suffix THEN stem || suffix
            ELSE left(stem, 8) || '_' || to_hex(hashtextextended(stem, 0)) || suffix END;
COMMENT ON FUNCTION advisory_ingest.name_with_suffix IS
    'internal: a name that fits an identifier, and still differs from those of other stems';

-- Unlike pg_partition_tree it takes no locks, so that a view never waits.
CREATE FUNCTION advisory_ingest.index_tree(index regclass)
RETURNS TABLE (member regclass, has_storage boolean, pages integer)
LANGUAGE sql STABLE ROWS 10 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree (oid) AS (
        SELECT index::oid
        UNION ALL
        SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
    SELECT oid, relkind = 'i', relpages FROM tree JOIN pg_class USING (oid)
$$;
COMMENT ON FUNCTION advisory_ingest.index_tree IS 'internal: an index and all of its partitions';

CREATE FUNCTION advisory_ingest.always_fires(index regclass, trigger name) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT bool_and((SELECT count(*) = 2 FROM pg_trigger WHERE tgrelid = indrelid AND tgenabled = 'A'
                                                           AND starts_with(tgname, trigger)))
    FROM advisory_ingest.index_tree(index) JOIN pg_index ON indexrelid = member
$$;
COMMENT ON FUNCTION advisory_ingest.always_fires IS 'internal: whether a guard''s triggers are on everywhere';

-- A function that the key calls may call others, which the catalogs do not show. A change to those
-- is seen only by the REINDEX that has to follow it.
CREATE FUNCTION advisory_ingest.key_basis(index regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE used AS (
        SELECT * FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = index
    ), types (oid) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = index
        UNION SELECT atttypid FROM pg_attribute JOIN used ON (attrelid, attnum) = (refobjid, refobjsubid)
        UNION SELECT unnest(ARRAY[typelem, typbasetype]
                            || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)
                            || ARRAY(SELECT rngsubtype FROM pg_range WHERE oid IN (rngtypid, rngmultitypid)))
        FROM types JOIN pg_type USING (oid))
    SELECT to_hex(hashtextextended(concat(
        (pg_control_system()).system_identifier,
        (SELECT pg_database_collation_actual_version(oid) FROM pg_database
         WHERE datname = current_database()),
        ARRAY(SELECT pg_collation_actual_version(refobjid) FROM used
              WHERE refclassid = 'pg_collation'::regclass ORDER BY 1),
        (SELECT count(*) FROM types JOIN pg_type USING (oid)
         JOIN pg_attribute ON attrelid = typrelid AND attisdropped),
        ARRAY(SELECT concat(prosrc, prosqlbody) FROM used JOIN pg_proc ON oid = refobjid
              WHERE refclassid = 'pg_proc'::regclass ORDER BY oid),
        ARRAY(SELECT pg_relation_filenode(member) FROM advisory_ingest.index_tree(index)
              WHERE EXISTS (SELECT FROM used
                            WHERE refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass))
              ORDER BY 1)) COLLATE "C", 0))
$$;
COMMENT ON FUNCTION advisory_ingest.key_basis IS
    'internal: changes when a function, collation or row type may have made an index''s keys equal';

-- No dump has its rows. Without one a guard is merely unchecked.
-- @since 0.2.0
CREATE TABLE advisory_ingest.clean_ups (guard oid, backend int, key_basis text, keys_left bigint) USING heap;
-- @since 0.2.0
ALTER TABLE advisory_ingest.clean_ups REPLICA IDENTITY FULL;
COMMENT ON TABLE advisory_ingest.clean_ups IS
    'internal: how far each guard''s last clean-up came, by the OID of the guard''s first trigger';

CREATE FUNCTION advisory_ingest.guards_of(target regclass)
RETURNS TABLE (trigger text, index text, on_duplicate text, nulls_distinct boolean)
LANGUAGE c STABLE ROWS 1 AS 'MODULE_PATHNAME', 'advisory_ingest_guards_of';
COMMENT ON FUNCTION advisory_ingest.guards_of IS 'internal: a table''s guards, as read from its triggers';

-- Starts from pg_depend, which has an index on the function where pg_trigger has none.
CREATE VIEW advisory_ingest.guard_definitions AS
SELECT t.tgrelid::regclass AS target, t.tgname AS trigger_name, t.oid AS trigger_oid,
       g.index::name COLLATE "C" AS index_name, i.indexrelid::regclass AS index,
       g.on_duplicate COLLATE "C" AS on_duplicate, g.nulls_distinct,
       (SELECT min(keys_left) FROM advisory_ingest.clean_ups WHERE guard = t.oid
          AND key_basis = (SELECT advisory_ingest.key_basis(i.indexrelid))) AS keys_left
FROM pg_depend d
JOIN pg_trigger t ON t.oid = d.objid AND t.tgparentid = 0
JOIN advisory_ingest.guards_of(t.tgrelid) g ON g.trigger = t.tgname
LEFT JOIN (pg_index i JOIN pg_class c ON c.oid = i.indexrelid)
    ON i.indrelid = t.tgrelid AND c.relname = g.index::name
WHERE d.classid = 'pg_trigger'::regclass AND d.refclassid = 'pg_proc'::regclass
  AND d.refobjid = 'advisory_ingest.guard_claim()'::regprocedure;
COMMENT ON VIEW advisory_ingest.guard_definitions IS 'internal: all guards of the database';
-- @since 0.2.0
GRANT SELECT ON advisory_ingest.guard_definitions TO PUBLIC;
