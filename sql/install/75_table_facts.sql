
-- What advise needs to know of a table. A partitioned table is taken with all its partitions.

CREATE FUNCTION advisory_ingest.with_partitions(relation oid) RETURNS SETOF oid
LANGUAGE sql ROWS 5 SET search_path = pg_catalog, pg_temp AS $$
    SELECT relation UNION SELECT relid FROM pg_partition_tree(relation)
$$;
COMMENT ON FUNCTION advisory_ingest.with_partitions IS
    'internal: a table or index and all its partitions';

CREATE FUNCTION advisory_ingest.quoted_columns(relation oid, numbers integer[]) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT quote_ident(a.attname)
                 FROM unnest(numbers) WITH ORDINALITY n (number, place)
                 JOIN pg_attribute a ON a.attrelid = relation AND a.attnum = n.number
                 ORDER BY n.place)
$$;
COMMENT ON FUNCTION advisory_ingest.quoted_columns IS 'internal: the quoted names of some columns';

CREATE FUNCTION advisory_ingest.cold_updates(target regclass)
RETURNS TABLE (left_page boolean, changed_columns integer[])
LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'advisory_ingest_cold_updates';
COMMENT ON FUNCTION advisory_ingest.cold_updates IS
    'internal: a sample of the recent updates that were not HOT';

CREATE FUNCTION advisory_ingest.index_facts(target oid)
RETURNS TABLE (index regclass, relation regclass, method name, is_partitioned boolean,
               keys text[], predicate text,
               stored_columns text[], searched_columns text[], included_columns text[],
               must_stay boolean, serves_foreign_key boolean,
               scans numeric, writes numeric, size text, drop_statement text)
LANGUAGE sql ROWS 10 SET search_path = pg_catalog, pg_temp
SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3 AS $$
    WITH whole AS (
        -- An index's partition cannot be dropped alone.
        SELECT DISTINCT coalesce(pg_partition_root(i.indexrelid), i.indexrelid) AS index
        FROM advisory_ingest.with_partitions(target) t JOIN pg_index i ON i.indrelid = t
    )
    SELECT i.indexrelid, i.indrelid, am.amname, c.relkind = 'I',
           ARRAY(SELECT concat_ws(' ', pg_get_indexdef(i.indexrelid, k + 1, false), i.indclass[k],
                                  i.indcollation[k], i.indoption[k])
                 FROM generate_series(0, i.indnkeyatts - 1) k ORDER BY k),
           pg_get_expr(i.indpred, i.indrelid),
           advisory_ingest.quoted_columns(i.indrelid, stored.numbers),
           -- The columns in expressions and in the predicate show only as further dependencies.
           advisory_ingest.quoted_columns(i.indrelid, stored.numbers[:i.indnkeyatts] || ARRAY(
               SELECT unnest(depends.columns) EXCEPT ALL SELECT unnest(stored.numbers))),
           advisory_ingest.quoted_columns(i.indrelid, stored.numbers[i.indnkeyatts + 1:]),
           i.indisunique OR i.indisexclusion OR depends.on_extension
               OR c.relnamespace = 'advisory_ingest'::regnamespace
               OR EXISTS (SELECT FROM advisory_ingest.guard_definitions g
                          WHERE coalesce(pg_partition_root(g.index), g.index) = i.indexrelid),
           EXISTS (SELECT FROM pg_constraint f
                   WHERE f.conrelid = i.indrelid AND f.contype = 'f'
                     AND i.indkey[0] = ANY (f.conkey)),
           parts.scans,
           (SELECT sum(pg_stat_get_tuples_inserted(p) + pg_stat_get_tuples_updated(p))
            FROM advisory_ingest.with_partitions(i.indrelid) p),
           pg_size_pretty(parts.bytes),
           format('DROP INDEX %sIF EXISTS %s;', CASE WHEN c.relkind = 'i' THEN 'CONCURRENTLY ' END,
                  i.indexrelid::regclass)
    FROM whole
    JOIN pg_index i ON i.indexrelid = whole.index AND i.indisvalid
    JOIN pg_class c ON c.oid = i.indexrelid
    JOIN pg_am am ON am.oid = c.relam,
    LATERAL (SELECT ARRAY(SELECT unnest(i.indkey)::integer)) stored (numbers),
    LATERAL (SELECT array_agg(d.refobjsubid) FILTER (WHERE d.refobjid = i.indrelid),
                    count(*) FILTER (WHERE d.deptype = 'e') > 0
             FROM pg_depend d
             WHERE d.classid = 'pg_class'::regclass AND d.objid = i.indexrelid
            ) depends (columns, on_extension),
    LATERAL (SELECT sum(pg_stat_get_numscans(p)), sum(pg_relation_size(p))
             FROM advisory_ingest.with_partitions(i.indexrelid) p) parts (scans, bytes)
$$;
COMMENT ON FUNCTION advisory_ingest.index_facts IS
    'internal: the shape and the use of each valid index of a table';

CREATE FUNCTION advisory_ingest.index_without(index regclass, included text[], unwanted text[])
RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3 AS $$
    SELECT replace(
        -- The server chooses the name. A partitioned index cannot be built concurrently.
        replace(pg_get_indexdef(index),
                format('CREATE INDEX %I ON %s', relname, CASE WHEN relkind = 'I' THEN 'ONLY ' END),
                format('CREATE INDEX %sON ', CASE WHEN relkind = 'i' THEN 'CONCURRENTLY ' END)),
        format(' INCLUDE (%s)', array_to_string(included, ', ')),
        coalesce((SELECT ' INCLUDE (' || string_agg(name, ', ') || ')'
                  FROM unnest(included) name WHERE name <> ALL (unwanted)), '')) || ';'
    FROM pg_class WHERE oid = index
$$;
COMMENT ON FUNCTION advisory_ingest.index_without IS
    'internal: the statement that creates a copy of an index without some INCLUDE columns';
