
-- Finding a table's old duplicates: see src/guard/duplicated_keys.h.

-- An index that a change of collation has damaged would hide the very rows that are sought.
CREATE FUNCTION advisory_ingest.find_duplicates(index regclass)
RETURNS TABLE (key text, copies bigint)
LANGUAGE c STABLE SET search_path = pg_catalog, pg_temp SET row_security = off
AS 'MODULE_PATHNAME', 'advisory_ingest_find_duplicates';
COMMENT ON FUNCTION advisory_ingest.find_duplicates IS
    'the keys of an index that more than one row holds, read from the table';

CREATE FUNCTION advisory_ingest.duplicated_keys(index regclass) RETURNS SETOF record
LANGUAGE c STABLE SET search_path = pg_catalog, pg_temp SET row_security = off
AS 'MODULE_PATHNAME', 'advisory_ingest_duplicated_keys';
COMMENT ON FUNCTION advisory_ingest.duplicated_keys IS
    'internal: the keys that find_duplicates finds, in their own types';

-- Pieces of SQL about an index's key. In a list of keys, the columns are "key 1", "key 2" and so on.
CREATE FUNCTION advisory_ingest.key_sql(
    index regclass,
    OUT target regclass,
    OUT source text,     -- the table, for FROM
    OUT columns text,    -- the column definitions of a list of keys
    -- An expression over a listed key. Its value is a condition on the table's rows: that they have
    -- the key in "listed". An index can serve it, as keys with other nulls get other conditions.
    OUT has_key text,
    OUT key_as_text text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    predicate text;
BEGIN
    IF index IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'argument "index" must not be null';
    END IF;
    SELECT i.indrelid, advisory_ingest.table_source(i.indrelid),
           coalesce(pg_get_expr(i.indpred, i.indrelid), 'true')
    INTO target, source, predicate
    FROM pg_index i
    JOIN pg_class c ON c.oid = i.indexrelid
    JOIN pg_am am ON am.oid = c.relam AND am.amname = 'btree'
    WHERE i.indexrelid = key_sql.index;
    IF NOT FOUND THEN
        RAISE wrong_object_type USING MESSAGE = format('%s is not a B-tree index', index);
    END IF;

    WITH part AS (
        SELECT n, format('%I', 'key ' || n) AS name,
               format_type(CASE WHEN t.typtype = 'p' THEN a.atttypid ELSE t.oid END, -1) AS type,
               format('(%s)', pg_get_indexdef(i.indexrelid, n, false))
               || CASE WHEN t.typtype = 'p' THEN '' ELSE '::' || format_type(t.oid, -1) END
               || coalesce(' COLLATE ' || nullif(i.indcollation[n - 1], 0)::regcollation, '') AS value,
               (SELECT advisory_ingest.operator_sql(amopopr) FROM pg_amop
                WHERE (amopfamily, amoplefttype, amoprighttype, amopstrategy)
                      = (class.opcfamily, t.oid, t.oid, 3)) AS equal
        FROM pg_index i
        CROSS JOIN generate_series(1, i.indnkeyatts) AS n
        JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indexrelid, n)
        JOIN pg_opclass class ON class.oid = i.indclass[n - 1]
        JOIN pg_type t ON t.oid = class.opcintype
        WHERE i.indexrelid = key_sql.index)
    SELECT string_agg(format('%s %s', name, type), ', ' ORDER BY n),
           quote_literal(predicate) || string_agg(
               format(' || CASE WHEN %s IS DISTINCT FROM NULL THEN %L ELSE %L END', name,
                      format(' AND (%s) %s listed.%s', value, equal, name),
                      format(' AND (%s) IS NOT DISTINCT FROM NULL AND listed.%s IS NOT DISTINCT FROM NULL',
                             value, name)), ''),
           format(CASE WHEN count(*) > 1 THEN 'ROW(%s)' ELSE '%s' END || '::pg_catalog.text',
                  string_agg(name, ', ' ORDER BY n))
    INTO columns, has_key, key_as_text
    FROM part;
END
$$;
COMMENT ON FUNCTION advisory_ingest.key_sql IS 'internal: pieces of SQL about an index''s key';
