
-- Small tools of the clean-up and of promotion.

CREATE FUNCTION advisory_ingest.oldest_first(target regclass) RETURNS text
LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'advisory_ingest_oldest_first';
COMMENT ON FUNCTION advisory_ingest.oldest_first IS
    'internal: the ORDER BY list that puts first the twin that get-or-create returns';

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

CREATE FUNCTION advisory_ingest.operator_sql(operator_oid oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
RETURN (SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
        FROM pg_operator WHERE oid = operator_oid);
COMMENT ON FUNCTION advisory_ingest.operator_sql IS 'internal: an operator with its schema';

-- Eight characters take at most 32 bytes.
CREATE FUNCTION advisory_ingest.name_with_suffix(stem text, suffix text) RETURNS name
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp
RETURN CASE WHEN (stem || suffix)::name::text = stem || suffix THEN stem || suffix
            ELSE left(stem, 8) || '_' || to_hex(hashtextextended(stem, 0)) || suffix END;
COMMENT ON FUNCTION advisory_ingest.name_with_suffix IS
    'internal: a name that fits an identifier, and still differs from those of other stems';

-- Unlike pg_partition_tree it takes no locks, so that a view never waits.
CREATE FUNCTION advisory_ingest.index_tree(index regclass)
RETURNS TABLE (member regclass, is_leaf boolean, pages integer)
LANGUAGE sql STABLE ROWS 10 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE tree (oid) AS (
        SELECT index::oid
        UNION ALL
        SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
    SELECT oid, relkind = 'i', relpages FROM tree JOIN pg_class USING (oid)
$$;
COMMENT ON FUNCTION advisory_ingest.index_tree IS 'internal: an index and all of its partitions';
