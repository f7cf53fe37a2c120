
-- Advice on a table

CREATE FUNCTION advisory_ingest.findings(target regclass)
RETURNS TABLE (rank integer, finding text, detail text, fix text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
WITH minimum AS (
    -- Fewer rows than this say nothing, and a smaller share of a sample is no cause.
    SELECT 1000 AS rows, 0.2 AS share
), tables AS MATERIALIZED (
    SELECT c.oid::regclass AS relation,
           pg_stat_get_tuples_updated(c.oid) AS updates, pg_stat_get_tuples_hot_updated(c.oid) AS hot_updates,
           pg_stat_get_live_tuples(c.oid) AS live_rows, pg_stat_get_dead_tuples(c.oid) AS dead_rows,
           coalesce((SELECT option_value::numeric FROM pg_options_to_table(c.reloptions)
                     WHERE option_name = 'fillfactor'), 100)::integer AS fillfactor
    FROM advisory_ingest.with_partitions(target) t JOIN pg_class c ON c.oid = t
    WHERE c.relkind <> 'p'
), indexes AS MATERIALIZED (
    SELECT * FROM advisory_ingest.index_facts(target)
), cold AS (
    SELECT t.*,
           format('%s%% of %s updates of %s were HOT.', 100 * hot_updates / updates, updates,
                  relation) AS ratio,
           -- The statement's snapshot keeps old row versions from being pruned meanwhile.
           format('SELECT a.* FROM pg_sleep(2), LATERAL advisory_ingest.advise(%L) a;', relation)
               AS look_again
    FROM tables t, minimum WHERE updates >= minimum.rows AND hot_updates < updates / 2
), sample AS MATERIALIZED (
    SELECT relation, left_page, count(*) AS updates,
           advisory_ingest.quoted_columns(relation, changed_columns) AS changed
    FROM cold, advisory_ingest.cold_updates(relation)
    GROUP BY relation, left_page, changed_columns
), covers AS MATERIALIZED (
    SELECT i.index, t AS relation FROM indexes i, advisory_ingest.with_partitions(i.relation) t
), changing AS (
    -- For each index, those of its columns that a good part of the sampled updates changed.
    SELECT i.index, name
    FROM indexes i JOIN covers c USING (index) JOIN sample s ON s.relation = c.relation, minimum,
         LATERAL (SELECT DISTINCT unnest(i.searched_columns || i.included_columns)) n (name)
    GROUP BY i.index, name, minimum.share
    HAVING sum(s.updates) FILTER (WHERE name = ANY (s.changed)) >= minimum.share * sum(s.updates)
), blocking AS (
    SELECT i.*, c.names, c.names && i.searched_columns AS in_key,
           format('%s They change %s, which index %s %s.',
                  (SELECT ratio FROM cold JOIN covers v USING (relation)
                   WHERE v.index = i.index ORDER BY updates DESC LIMIT 1),
                  array_to_string(c.names, ', '), index,
                  CASE WHEN c.names && i.searched_columns THEN 'is built on' ELSE 'includes' END)
               AS cause,
           (SELECT look_again FROM cold JOIN covers v USING (relation)
            WHERE v.index = i.index ORDER BY updates DESC LIMIT 1) AS look_again,
           -- Losing an index that searches rely on can cost far more than HOT updates save.
           must_stay OR c.names && i.searched_columns AND (scans > 0 OR serves_foreign_key) AS stays
    FROM indexes i
    JOIN (SELECT index, array_agg(name ORDER BY name) FROM changing GROUP BY index) c (index, names)
        USING (index)
), crowded AS (
    -- Where no old versions are left to look at, room is the one cure that can do no harm.
    SELECT c.* FROM cold c, minimum
    WHERE fillfactor > 90
      AND (SELECT coalesce(sum(s.updates) FILTER (WHERE left_page AND changed = '{}'), 0)
                  >= minimum.share * coalesce(sum(s.updates), 0)
           FROM sample s WHERE s.relation = c.relation)
), redundant AS (
    SELECT DISTINCT ON (i.index) i.*, wider.index AS wider
    FROM indexes i JOIN indexes wider
      ON wider.index <> i.index AND wider.relation = i.relation AND wider.method = i.method
     AND wider.predicate IS NOT DISTINCT FROM i.predicate
     AND wider.stored_columns @> i.stored_columns
     AND i.keys = CASE i.method WHEN 'btree' THEN wider.keys[:cardinality(i.keys)] ELSE wider.keys END
    WHERE NOT i.must_stay
      -- Of two that cover each other, one must remain.
      AND (wider.must_stay OR wider.index < i.index OR wider.keys <> i.keys
           OR NOT i.stored_columns @> wider.stored_columns)
      AND NOT EXISTS (SELECT FROM blocking b WHERE b.index = wider.index AND NOT b.must_stay)
    ORDER BY i.index, cardinality(wider.keys) DESC, cardinality(wider.stored_columns) DESC,
             wider.must_stay DESC, wider.index
)
SELECT 1, 'index blocks HOT updates',
       cause || ' Build it again without that, then drop it.',
       advisory_ingest.index_without(index, included_columns, names)
FROM blocking b
WHERE NOT in_key AND NOT must_stay
  AND NOT EXISTS (SELECT FROM indexes twin
                  WHERE (twin.relation, twin.method, twin.keys) = (b.relation, b.method, b.keys)
                    AND twin.predicate IS NOT DISTINCT FROM b.predicate
                    AND twin.index NOT IN (SELECT index FROM blocking)
                    AND twin.stored_columns || b.names @> b.stored_columns)
UNION ALL
SELECT 2, 'index blocks HOT updates',
       cause || CASE WHEN in_key
                     THEN ' It has not been scanned on this server. Drop it if no standby needs it.'
                     ELSE ' Drop it once its replacement is built.' END,
       drop_statement
FROM blocking WHERE NOT stays
UNION ALL
SELECT 3, 'index blocks HOT updates',
       cause || CASE WHEN must_stay THEN ' It enforces a rule and must stay.'
                     WHEN scans > 0 THEN format(' It has served %s scans.', scans)
                     ELSE ' It serves a foreign key.' END
             || ' Change that less often, then look again.'
             || CASE WHEN must_stay THEN ''
                     ELSE ' Or, if its searches can do without it: ' || drop_statement END,
       look_again
FROM blocking WHERE stays
UNION ALL
SELECT 4, 'fillfactor leaves no room for HOT updates',
       format('%s At fillfactor %s a page has little room for a row''s next version. A lower one '
              'applies to new pages, and to all after a rewrite.', ratio, fillfactor),
       format('ALTER TABLE %s SET (fillfactor = 70);', relation)
FROM crowded
UNION ALL
SELECT 5, 'low HOT ratio',
       ratio || ' The table''s recent row versions show no index to be the cause.'
           || coalesce(' An update cannot be HOT if it changes a column of '
                       || (SELECT string_agg(index::text, ', ' ORDER BY index::text)
                           FROM covers v WHERE v.relation = c.relation) || '.', '')
           || ' Look again while the updates are running.',
       look_again
FROM cold c
WHERE NOT EXISTS (SELECT FROM blocking JOIN covers v USING (index) WHERE v.relation = c.relation)
  AND NOT (relation IN (SELECT relation FROM crowded) AND relation IN (SELECT relation FROM sample))
UNION ALL
SELECT 6, 'redundant index',
       format('Index %s (%s) can serve no search that %s cannot.', index, size, wider),
       drop_statement
FROM redundant
UNION ALL
SELECT 7, 'unused index',
       format('Index %s (%s) has not been scanned on this server, while the table took %s writes. '
              'Make sure that it is not new, and that no standby or rare job needs it.',
              index, size, writes),
       drop_statement
FROM indexes, minimum
WHERE scans = 0 AND writes >= minimum.rows AND NOT must_stay AND NOT serves_foreign_key
  AND index NOT IN (SELECT index FROM redundant)
  -- It is about to take over another's work.
  AND index NOT IN (SELECT wider FROM redundant WHERE scans > 0 OR serves_foreign_key)
  AND NOT EXISTS (SELECT FROM blocking b
                  WHERE b.keys = indexes.keys AND b.index <> indexes.index AND NOT b.in_key)
UNION ALL
SELECT 8, 'dead rows',
       format('%s has %s dead rows beside %s live ones. If VACUUM leaves them, an old transaction '
              'or replication slot still needs them.', relation, dead_rows, live_rows),
       format('VACUUM (ANALYZE) %s;', relation)
FROM tables, minimum WHERE dead_rows >= minimum.rows AND dead_rows > minimum.share * live_rows
$$;
COMMENT ON FUNCTION advisory_ingest.findings IS 'internal: the findings of advise, unsorted';

CREATE FUNCTION advisory_ingest.advise(target regclass)
RETURNS TABLE (finding text, detail text, fix text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF target IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'argument "target" must not be null';
    ELSIF NOT EXISTS (SELECT FROM pg_class WHERE oid = target AND relkind IN ('r', 'p', 'm')) THEN
        RAISE wrong_object_type USING MESSAGE = format('%s is not a table', target);
    ELSIF NOT has_table_privilege(target, 'SELECT')
          OR NOT has_schema_privilege((SELECT relnamespace FROM pg_class WHERE oid = target), 'USAGE') THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('permission denied for table %s', target);
    END IF;
    RETURN QUERY SELECT f.finding, f.detail, f.fix
                 FROM advisory_ingest.findings(target) f ORDER BY f.rank, f.fix;
END
$$;
COMMENT ON FUNCTION advisory_ingest.advise IS
    'what slows down the writes to a table, with a statement to run for each finding';
