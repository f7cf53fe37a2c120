
-- Replacing a guard by a real unique index.

CREATE FUNCTION advisory_ingest.promotion_obstacle(index regclass) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'a unique index cannot skip duplicates'
    FROM advisory_ingest.guard_definitions g
    WHERE g.index = promotion_obstacle.index AND g.on_duplicate = 'skip'
    UNION ALL
    SELECT format('a unique index must include the partition key of table %s', p.partrelid::regclass)
    FROM advisory_ingest.index_tree(index) AS tree
    JOIN pg_index i ON i.indexrelid = tree.member
    JOIN pg_partitioned_table p ON p.partrelid = i.indrelid
    CROSS JOIN generate_series(0, p.partnatts - 1) AS part
    WHERE p.partattrs[part] = 0 OR NOT EXISTS (
        SELECT FROM generate_series(0, i.indnkeyatts - 1) AS n
        WHERE i.indkey[n] = p.partattrs[part] AND i.indcollation[n] = p.partcollation[part])
    LIMIT 1
$$;
COMMENT ON FUNCTION advisory_ingest.promotion_obstacle IS
    'internal: why no unique index can ever take a guard''s place, or null';

-- Each partition's index, or the table's own, gets a unique replacement beside it. A partitioned
-- index has none, and is made anew in the end. The definitions begin at "ON table".
CREATE FUNCTION advisory_ingest.replacements(index regclass)
RETURNS TABLE (original name, new_name name, replacement text, is_valid boolean, definition text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3 AS $$
DECLARE
    guard record;
    obstacle text := advisory_ingest.promotion_obstacle(index);
    printed text;
BEGIN
    SELECT index_name, nulls_distinct INTO guard
    FROM advisory_ingest.guard_definitions g WHERE g.index = replacements.index;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('index %s has no guard', index),
            HINT = 'Call advisory_ingest.guard_unique() first.';
    ELSIF obstacle IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot promote guard "%s": %s', guard.index_name, obstacle);
    END IF;

    FOR original, new_name, replacement, printed, definition IN
        SELECT c.relname, suffixed, CASE WHEN has_storage THEN format('%s.%I', c.relnamespace::regnamespace, suffixed) END,
               body || predicate, concat(body, ' TABLESPACE ' || quote_ident(s.spcname), predicate)
        FROM advisory_ingest.index_tree(index)
        JOIN pg_index i ON i.indexrelid = member
        JOIN pg_class c ON c.oid = member
        LEFT JOIN pg_tablespace s ON s.oid = c.reltablespace,
        advisory_ingest.name_with_suffix(c.relname::text, '_unique'::text) AS suffixed,
        concat(' WHERE ' || pg_get_expr(i.indpred, i.indrelid)) AS predicate,
        substr(pg_get_indexdef(member), length(format('CREATE INDEX %I ON %s', c.relname,
                                                      CASE WHEN NOT has_storage THEN 'ONLY ' END)) + 1) AS tail,
        regexp_replace('ON ' || left(tail, length(tail) - length(predicate)),
                       '( NULLS NOT DISTINCT)?( WITH \([^()]*\))?$',
                       CASE WHEN guard.nulls_distinct THEN '\2' ELSE ' NULLS NOT DISTINCT\2' END) AS body
        WHERE has_storage OR member = index ORDER BY c.relname
    LOOP
        is_valid := (SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(replacement));
        -- Also where the statement that built it was read under other settings.
        IF to_regclass(replacement) IS NOT NULL AND pg_get_indexdef(to_regclass(replacement))
               IS DISTINCT FROM format('CREATE UNIQUE INDEX %I %s', new_name, printed) THEN
            RAISE duplicate_table USING
                MESSAGE = format('%s exists, and is not the index that promotion needs', replacement),
                HINT = 'Rename it or drop it.';
        END IF;
        RETURN NEXT;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.replacements IS
    'internal: the unique indexes that a promotion needs, and whether they are built';

CREATE FUNCTION advisory_ingest.promote(index regclass) RETURNS SETOF text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    duplicate record;
BEGIN
    -- Raises unless it is a B-tree index.
    PERFORM advisory_ingest.indexed_table(index);
    IF (SELECT indisunique FROM pg_index WHERE indexrelid = index) THEN
        RETURN;
    END IF;

    RETURN QUERY
        SELECT step
        FROM advisory_ingest.replacements(index),
        unnest(ARRAY[CASE WHEN NOT is_valid THEN 'DROP INDEX CONCURRENTLY ' || replacement END,
                     format('CREATE UNIQUE INDEX CONCURRENTLY %I %s', new_name, definition)]) AS step
        WHERE step IS NOT NULL AND replacement IS NOT NULL AND is_valid IS NOT TRUE;
    IF FOUND THEN
        FOR duplicate IN SELECT * FROM advisory_ingest.find_duplicates(index) LIMIT 1 LOOP
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('cannot promote guard %s: duplicates remain', index),
                DETAIL = format('Key %s has %s copies.', duplicate.key, duplicate.copies),
                HINT = 'Call advisory_ingest.remove_duplicates() first.';
        END LOOP;
    END IF;
    IF EXISTS (SELECT FROM pg_index own JOIN pg_index other USING (indrelid)
               WHERE own.indexrelid = index AND other.indisunique AND NOT other.indisprimary
                 AND other.indkey <> own.indkey) THEN
        RAISE WARNING 'the table has another unique index' USING
            HINT = format('Before the last statement, make get-or-create calls name index %s.', index);
    END IF;
    RETURN NEXT format('SELECT advisory_ingest.finish_promotion(%L::regclass)', index);
END
$$;
COMMENT ON FUNCTION advisory_ingest.promote IS
    'the statements still needed to replace a guard by a unique index of the same name';

-- It checks for itself, because \gexec carries on after a statement that fails.
CREATE FUNCTION advisory_ingest.finish_promotion(index regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unbuilt text;
    statements text[];
    statement text;
BEGIN
    -- Not through indexed_table(), whose weaker lock could deadlock with another caller's.
    EXECUTE format('LOCK %s IN ACCESS EXCLUSIVE MODE', advisory_ingest.table_source(coalesce(
        (SELECT indrelid FROM pg_index WHERE indexrelid = index), advisory_ingest.indexed_table(index))));
    -- A partitioned index adopts the indexes that its partitions have, and so reads no rows.
    SELECT min(replacement) FILTER (WHERE is_valid IS NOT TRUE),
           format('DROP INDEX %s', index)
           || array_agg(CASE WHEN replacement IS NULL THEN format('CREATE UNIQUE INDEX %I %s', original, definition)
                             ELSE format('ALTER INDEX %s RENAME TO %I', replacement, original) END
                        ORDER BY replacement NULLS LAST)
           || format('COMMENT ON INDEX %s IS %L', index, obj_description(index, 'pg_class'))
    INTO unbuilt, statements
    FROM advisory_ingest.replacements(index);
    IF unbuilt IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('index %s is missing or not valid', unbuilt),
            HINT = 'Run the statements of advisory_ingest.promote() again.';
    END IF;
    PERFORM advisory_ingest.drop_guard(index, false);
    FOREACH statement IN ARRAY statements LOOP
        EXECUTE statement;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.finish_promotion IS
    'the last step of promote: swaps the guard and its index for the unique index, under a brief lock';
