
-- Finding a table's old duplicates.

-- Pieces of SQL about an index's key. In a list of keys, the columns are "key 1", "key 2" and so on.
CREATE FUNCTION advisory_ingest.key_sql(
    index regclass,
    OUT target regclass,
    OUT source text,     -- the table, for FROM
    OUT duplicates text, -- a query for the list of duplicated keys, with their copies
    -- An expression over a listed key. Its value is a condition on the table's rows: that they have
    -- the key in "listed". An index can serve it, as keys with other nulls get other conditions.
    OUT has_key text,
    OUT key_as_text text)
-- Its callers turn index scans off, but not for the catalogs' sake.
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_indexscan = on SET jit = off AS $$
DECLARE
    nulls_distinct boolean;
    predicate text;
BEGIN
    IF index IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'argument "index" must not be null';
    END IF;
    SELECT i.indrelid, advisory_ingest.table_source(i.indrelid),
           coalesce(g.nulls_distinct, NOT i.indnullsnotdistinct),
           coalesce(pg_get_expr(i.indpred, i.indrelid), 'true')
    INTO target, source, nulls_distinct, predicate
    FROM pg_index i
    JOIN pg_class c ON c.oid = i.indexrelid
    JOIN pg_am am ON am.oid = c.relam AND am.amname = 'btree'
    LEFT JOIN advisory_ingest.guard_definitions g ON g.index = i.indexrelid
    WHERE i.indexrelid = key_sql.index;
    IF NOT FOUND THEN
        RAISE wrong_object_type USING MESSAGE = format('%s is not a B-tree index', index);
    END IF;

    WITH part AS (
        SELECT n, format('%I', 'key ' || n) AS name, operators.*,
               format('(%s)', pg_get_indexdef(i.indexrelid, n, false))
               || CASE WHEN t.typtype = 'p' THEN '' ELSE '::' || format_type(t.oid, -1) END
               || coalesce(' COLLATE ' || nullif(i.indcollation[n - 1], 0)::regcollation, '') AS value
        FROM pg_index i
        CROSS JOIN generate_series(1, i.indnkeyatts) AS n
        JOIN pg_opclass class ON class.oid = i.indclass[n - 1]
        JOIN pg_type t ON t.oid = class.opcintype
        CROSS JOIN LATERAL (
            SELECT min(advisory_ingest.operator_sql(amopopr)) FILTER (WHERE amopstrategy = 1) AS less,
                   min(advisory_ingest.operator_sql(amopopr)) FILTER (WHERE amopstrategy = 3) AS equal
            FROM pg_amop
            WHERE (amopfamily, amoplefttype, amoprighttype) = (class.opcfamily, t.oid, t.oid)
        ) AS operators
        WHERE i.indexrelid = key_sql.index)
    -- GROUP BY takes its equality from ORDER BY, and so from the index's operator class.
    SELECT format('SELECT %s, count(*) AS copies FROM %s WHERE %s %s'
                  ' GROUP BY %s HAVING count(*) > 1 ORDER BY %s',
                  string_agg(format('%s AS %s', value, name), ', ' ORDER BY n), source, predicate,
                  string_agg(format('AND (%s) IS DISTINCT FROM NULL', value), ' ')
                      FILTER (WHERE nulls_distinct),
                  string_agg(n::text, ', '),
                  string_agg(format('%s USING %s', n, less), ', ' ORDER BY n)),
           quote_literal(predicate) || string_agg(
               format(' || CASE WHEN %s IS DISTINCT FROM NULL THEN %L ELSE %L END', name,
                      format(' AND (%s) %s listed.%s', value, equal, name),
                      format(' AND (%s) IS NOT DISTINCT FROM NULL AND listed.%s IS NOT DISTINCT FROM NULL',
                             value, name)), ''),
           format(CASE WHEN count(*) > 1 THEN 'ROW(%s)' ELSE '%s' END || '::pg_catalog.text',
                  string_agg(name, ', ' ORDER BY n))
    INTO duplicates, has_key, key_as_text
    FROM part;
END
$$;
COMMENT ON FUNCTION advisory_ingest.key_sql IS 'internal: pieces of SQL about an index''s key';

-- An index that a change of collation has damaged would hide the very rows that are sought, and so
-- would row security.
CREATE FUNCTION advisory_ingest.find_duplicates(index regclass)
RETURNS TABLE (key text, copies bigint)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET row_security = off
SET enable_indexscan = off SET enable_indexonlyscan = off SET enable_bitmapscan = off AS $$
BEGIN
    RETURN QUERY EXECUTE (SELECT format('SELECT %s, copies FROM (%s) AS listed', key_as_text, duplicates)
                          FROM advisory_ingest.key_sql(index));
END
$$;
COMMENT ON FUNCTION advisory_ingest.find_duplicates IS
    'the keys of an index that more than one row holds, read from the table';
