
CREATE FUNCTION advisory_ingest.count_unmapped(index regclass) RETURNS bigint
LANGUAGE c STABLE STRICT AS 'MODULE_PATHNAME', 'advisory_ingest_count_unmapped';
COMMENT ON FUNCTION advisory_ingest.count_unmapped IS
    'internal: how many of a guard''s partitions every probe visits, as the map lacks them';

CREATE VIEW advisory_ingest.guards AS
SELECT g.index_name::text AS name, g.target, g.on_duplicate, g.nulls_distinct, size.partitions,
       size.index_bytes, s.state, g.keys_left AS duplicated_keys,
       CASE
           WHEN g.index IS NULL THEN format('-- create index %I again', g.index_name)
           WHEN NOT i.indisvalid THEN format('-- make index %I valid', g.index_name)
           WHEN has_children THEN '-- none: a guard cannot cover inheritance children'
           WHEN s.state = 'broken' THEN format('SELECT advisory_ingest.guard_unique(%L, %L, %L)',
                                               g.index, g.on_duplicate, g.nulls_distinct)
           WHEN s.state <> 'clean' THEN format('CALL advisory_ingest.remove_duplicates(%L)', g.index)
           ELSE coalesce('-- none, the guard stays: ' || advisory_ingest.promotion_obstacle(g.index),
                         format('SELECT advisory_ingest.promote(%L)', g.index))
       END AS next_step,
       advisory_ingest.count_unmapped(g.index) AS unmapped_partitions
FROM (TABLE advisory_ingest.guard_definitions OFFSET 0) g
LEFT JOIN pg_index i ON i.indexrelid = g.index,
LATERAL (SELECT count(*) FILTER (WHERE member <> g.index) AS partitions,
                sum(pages) * current_setting('block_size')::bigint AS index_bytes
         FROM advisory_ingest.index_tree(g.index) WHERE has_storage) AS size,
LATERAL (SELECT count(*) > 0 AS has_children FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
         WHERE inhparent = g.target AND NOT c.relispartition) AS inheritance,
LATERAL (SELECT CASE WHEN (i.indisvalid AND advisory_ingest.always_fires(g.index, g.trigger_name)) IS NOT TRUE
                          OR has_children THEN 'broken'
                     WHEN g.keys_left IS NULL THEN 'unchecked'
                     WHEN g.keys_left > 0 THEN 'cleaning'
                     ELSE 'clean' END OFFSET 0) AS s (state)
WHERE has_any_column_privilege(g.target, 'SELECT, INSERT, UPDATE')
   OR pg_has_role('pg_read_all_stats', 'USAGE');
COMMENT ON VIEW advisory_ingest.guards IS
    'the guards on tables that the role may use: settings, size, state and next step';
GRANT SELECT ON advisory_ingest.guards TO PUBLIC;
