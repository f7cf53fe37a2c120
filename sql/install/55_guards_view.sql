
CREATE VIEW advisory_ingest.guards AS
SELECT g.index_name::text AS name, g.target, g.on_duplicate, g.nulls_distinct, size.partitions,
       size.index_bytes, s.state, progress.keys_left AS duplicated_keys,
       CASE
           WHEN g.index IS NULL THEN format('-- create index %I again', g.index_name)
           WHEN NOT i.indisvalid THEN format('-- make index %I valid', g.index_name)
           WHEN inheritance.has_children THEN '-- none: a guard cannot cover inheritance children'
           WHEN s.state = 'broken' THEN format('SELECT advisory_ingest.guard_unique(%L, %L, %L)',
                                               g.index, g.on_duplicate, g.nulls_distinct)
           WHEN s.state <> 'clean' THEN format('CALL advisory_ingest.remove_duplicates(%L)', g.index)
           ELSE coalesce('-- none, the guard stays: ' || advisory_ingest.promotion_obstacle(g.index),
                         format('SELECT advisory_ingest.promote(%L)', g.index))
       END AS next_step
FROM advisory_ingest.guard_definitions g
LEFT JOIN pg_index i ON i.indexrelid = g.index
CROSS JOIN LATERAL (
    SELECT count(*) FILTER (WHERE tree.is_leaf AND tree.member <> g.index) AS partitions,
           sum(tree.pages) FILTER (WHERE tree.is_leaf) * current_setting('block_size')::bigint
               AS index_bytes,
           bool_and((SELECT count(*) = 2 FROM pg_trigger t
                     WHERE t.tgrelid = member_index.indrelid AND t.tgenabled = 'A'
                       AND t.tgname IN (g.trigger_name, (g.trigger_name || '_verdict')::name)))
               AS always_fires
    FROM advisory_ingest.index_tree(g.index) AS tree
    JOIN pg_index member_index ON member_index.indexrelid = tree.member) AS size
CROSS JOIN LATERAL (
    SELECT EXISTS (SELECT FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
                   WHERE inhparent = g.target AND NOT c.relispartition)) AS inheritance (has_children)
CROSS JOIN LATERAL (
    SELECT CASE WHEN note[2] = advisory_ingest.key_fingerprint(g.index) THEN note[1]::bigint END
    FROM regexp_match(g.progress, '^duplicated keys left: (\d{1,18}), as of (\w+)$') AS note
    OFFSET 0) AS progress (keys_left)
CROSS JOIN LATERAL (
    SELECT CASE WHEN (i.indisvalid AND size.always_fires) IS NOT TRUE OR inheritance.has_children
                    THEN 'broken'
                WHEN progress.keys_left IS NULL THEN 'unchecked'
                WHEN progress.keys_left > 0 THEN 'cleaning'
                ELSE 'clean' END) AS s (state)
WHERE has_any_column_privilege(g.target, 'SELECT, INSERT, UPDATE')
   OR pg_has_role('pg_read_all_stats', 'USAGE');
COMMENT ON VIEW advisory_ingest.guards IS
    'the guards on tables that the role may use: settings, size, state and next step';
GRANT SELECT ON advisory_ingest.guards TO PUBLIC;
