
-- Removing a table's old duplicates while it is in use.

-- The one pass over the table. The batches then find their rows through the index.
CREATE FUNCTION advisory_ingest.start_clean_up(index regclass) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key record := advisory_ingest.key_sql(index);
    keys bigint;
BEGIN
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = key.target), 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', key.target);
    END IF;
    IF current_setting('transaction_isolation') NOT LIKE 'read %' THEN
        RAISE invalid_transaction_state USING
            MESSAGE = 'remove_duplicates needs the isolation level READ COMMITTED',
            DETAIL = 'It has to see the children that a row gains while it runs.';
    END IF;
    PERFORM advisory_ingest.end_clean_up();
    CREATE TEMPORARY TABLE advisory_ingest_losers (leaf oid, tid tid, kept_leaf oid, kept_tid tid);
    EXECUTE format('CREATE TEMPORARY TABLE advisory_ingest_keys AS'
                   ' SELECT row_number() OVER () AS "key number", *'
                   ' FROM advisory_ingest.duplicated_keys($1) AS (%s)', key.columns) USING index;
    GET DIAGNOSTICS keys = ROW_COUNT;
    CREATE INDEX ON pg_temp.advisory_ingest_keys ("key number");
    ANALYZE pg_temp.advisory_ingest_keys;
    RETURN keys;
END
$$;
COMMENT ON FUNCTION advisory_ingest.start_clean_up IS
    'internal: lists the duplicated keys in a temporary table, and counts them';

CREATE FUNCTION advisory_ingest.end_clean_up() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
BEGIN
    DROP TABLE IF EXISTS pg_temp.advisory_ingest_keys, pg_temp.advisory_ingest_losers;
END
$$;
COMMENT ON FUNCTION advisory_ingest.end_clean_up IS 'internal: drops a clean-up''s temporary tables';

CREATE FUNCTION advisory_ingest.note_clean_up(index regclass, keys_left bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    guard record;
BEGIN
    FOR guard IN SELECT * FROM advisory_ingest.guard_definitions g WHERE g.index = note_clean_up.index
    LOOP
        EXECUTE format('COMMENT ON TRIGGER %I ON %s IS %L', guard.trigger_name, guard.target,
                       'duplicated keys left: ' || keys_left);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.note_clean_up IS
    'internal: keeps a clean-up''s progress with the guard, for the view guards';

-- Later runs add to the same archive, as long as it is the caller's and has the table's columns.
CREATE FUNCTION advisory_ingest.archive_for(index regclass) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := (SELECT indrelid FROM pg_index WHERE indexrelid = index);
    stem text := (SELECT concat_ws('_', nullif(n.nspname, 'public'), c.relname)
                  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = index);
    archive text;
BEGIN
    FOR number IN 1 .. 9999 LOOP
        archive := format('advisory_ingest.%I',
                          advisory_ingest.name_with_suffix(stem, concat('_removed', nullif(number, 1))));
        IF to_regclass(archive) IS NULL THEN
            EXECUTE format('CREATE TABLE %s AS TABLE %s WITH NO DATA', archive, target);
            EXECUTE format('COMMENT ON TABLE %s IS %L', archive, 'duplicates removed from ' || target);
        END IF;
        IF (SELECT pg_get_userbyid(relowner) = current_user
                   AND obj_description(oid, 'pg_class') = 'duplicates removed from ' || target
            FROM pg_class WHERE oid = archive::regclass)
           AND (SELECT count(DISTINCT columns) = 1
                FROM (SELECT array_agg((attname, atttypid, atttypmod)::text ORDER BY attnum) AS columns
                      FROM pg_attribute
                      WHERE attrelid IN (target, archive::regclass) AND attnum > 0 AND NOT attisdropped
                      GROUP BY attrelid) AS shapes) THEN
            RETURN archive::regclass;
        END IF;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.archive_for IS
    'internal: the table that receives an index''s removed duplicates, created if need be';

-- The statements of one batch. They are run under the caller's search_path, on which "keep" and
-- the table's triggers may rely.
CREATE FUNCTION advisory_ingest.batch_sql(
    index regclass, keep text, locking boolean, first_key bigint, last_key bigint,
    OUT lock_table text, OUT list_losers text, OUT remove text, OUT archive regclass)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key record := advisory_ingest.key_sql(index);
    conditions text[];
BEGIN
    EXECUTE format('SELECT array_agg(DISTINCT %s) FROM pg_temp.advisory_ingest_keys'
                   ' WHERE "key number" BETWEEN $1 AND $2', key.has_key)
    INTO conditions USING first_key, last_key;
    -- FOR UPDATE waits for whoever is giving a row a child, and lets nobody give it another.
    SELECT 'INSERT INTO pg_temp.advisory_ingest_losers' || string_agg(format(
        ' SELECT leaf, tid, kept_leaf, kept_tid FROM pg_temp.advisory_ingest_keys AS listed, LATERAL ('
        '   SELECT tableoid AS leaf, ctid AS tid, pg_catalog.row_number() OVER twins AS place,'
        '          pg_catalog.first_value(tableoid) OVER twins AS kept_leaf,'
        '          pg_catalog.first_value(ctid) OVER twins AS kept_tid'
        '   FROM (SELECT tableoid, ctid, * FROM %s WHERE %s %s) AS %I'
        '   WINDOW twins AS (ORDER BY %s)) AS ranked'
        ' WHERE "key number" BETWEEN $1 AND $2 AND place > 1',
        key.source, has_key, CASE WHEN locking THEN 'FOR UPDATE' END,
        (SELECT relname FROM pg_class WHERE oid = key.target),
        concat_ws(E'\n, ', keep, advisory_ingest.oldest_first(key.target))), ' UNION ALL')
    INTO list_losers FROM unnest(coalesce(conditions, '{false}')) AS has_key;
    IF locking THEN
        lock_table := format('LOCK %s IN ROW EXCLUSIVE MODE', key.source);
        archive := advisory_ingest.archive_for(index);
        remove := format(
            'WITH removed AS (DELETE FROM %s'
            '   WHERE ctid = ANY (ARRAY(SELECT tid FROM pg_temp.advisory_ingest_losers))'
            '     AND (tableoid, ctid) IN (SELECT leaf, tid FROM pg_temp.advisory_ingest_losers)'
            '   RETURNING *)'
            ' INSERT INTO %s TABLE removed', key.source, archive);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.batch_sql IS 'internal: the statements of a clean-up''s batch';

-- A survivor with a null where the loser is referred to cannot take its children.
CREATE FUNCTION advisory_ingest.foreign_key_sql(index regclass)
RETURNS TABLE (description text, find_child text, move_children text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('foreign key "%s" of table %s', c.conname, c.conrelid::regclass),
           -- An outer EXISTS would be planned for an early match, and usually there is none.
           format('SELECT count(*) > 0 FROM %s WHERE EXISTS (SELECT FROM %s AS child WHERE %s)',
                  losers, child, refers),
           format('UPDATE %s AS child SET %s FROM %s,'
                  ' LATERAL (SELECT %s FROM %s WHERE tableoid = l.kept_leaf AND ctid = l.kept_tid'
                  '          OFFSET 0) AS kept WHERE %s AND (kept.*) IS NOT NULL',
                  child, assignments, losers, referenced, parent, refers)
    FROM pg_index i
    JOIN pg_constraint c ON c.contype = 'f' AND c.conparentid = 0
     AND c.confrelid IN (SELECT i.indrelid
                         UNION SELECT relid FROM pg_partition_tree(i.indrelid)
                         UNION SELECT relid FROM pg_partition_ancestors(i.indrelid))
    CROSS JOIN LATERAL (
        SELECT string_agg(format('%I', theirs.attname), ', ') AS referenced,
               string_agg(format('%I = kept.%I', ours.attname, theirs.attname), ', ') AS assignments,
               string_agg(format('loser.%I %s child.%I%s', theirs.attname,
                                 advisory_ingest.operator_sql(pair.equal), ours.attname,
                                 ' COLLATE ' || CASE WHEN theirs.attcollation <> ours.attcollation
                                                     THEN theirs.attcollation::regcollation END),
                          ' AND ') AS refers
        FROM unnest(c.conkey, c.confkey, c.conpfeqop) AS pair (our_number, their_number, equal)
        JOIN pg_attribute ours ON (ours.attrelid, ours.attnum) = (c.conrelid, our_number)
        JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (c.confrelid, their_number)
    ) AS columns
    CROSS JOIN advisory_ingest.table_source(c.conrelid) AS child
    CROSS JOIN advisory_ingest.table_source(c.confrelid) AS parent
    CROSS JOIN format('pg_temp.advisory_ingest_losers AS l,'
                      ' LATERAL (SELECT %s FROM %s WHERE tableoid = l.leaf AND ctid = l.tid'
                      '          OFFSET 0) AS loser', referenced, parent) AS losers
    WHERE i.indexrelid = index
    ORDER BY c.conrelid, c.conname
$$;
COMMENT ON FUNCTION advisory_ingest.foreign_key_sql IS
    'internal: for each foreign key to an index''s table, the statements that find and move children';

CREATE FUNCTION advisory_ingest.require_childless_losers(index regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    foreign_key record;
    has_child boolean;
BEGIN
    FOR foreign_key IN SELECT * FROM advisory_ingest.foreign_key_sql(index) LOOP
        EXECUTE foreign_key.find_child INTO has_child;
        IF has_child THEN
            RAISE foreign_key_violation USING
                MESSAGE = format('%s refers to a duplicate', foreign_key.description),
                HINT = 'With repoint => true, children move to the row that is kept.';
        END IF;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.require_childless_losers IS
    'internal: raises if a foreign key refers to a row that is about to be removed';

CREATE FUNCTION advisory_ingest.remove_batch(
    index regclass, keep text, repoint boolean, first_key bigint, last_key bigint,
    OUT removed bigint, OUT archive regclass)
LANGUAGE plpgsql SET row_security = off SET jit = off AS $$
DECLARE
    batch record := advisory_ingest.batch_sql(index, keep, true, first_key, last_key);
    callers_timeout text := pg_catalog.current_setting('lock_timeout');
    foreign_key record;
    losers bigint;
BEGIN
    -- Holds off new foreign keys.
    EXECUTE batch.lock_table;
    -- Waiting with many rows locked would stall their writers, or deadlock with one.
    IF last_key > first_key THEN
        SET LOCAL lock_timeout = '50ms';
    END IF;
    TRUNCATE pg_temp.advisory_ingest_losers;
    EXECUTE batch.list_losers USING first_key, last_key;
    GET DIAGNOSTICS losers = ROW_COUNT;

    FOR foreign_key IN SELECT * FROM advisory_ingest.foreign_key_sql(index) WHERE repoint LOOP
        EXECUTE foreign_key.move_children;
        -- A twin has a new version if it is a child itself, or if a child's trigger touched it.
        UPDATE pg_temp.advisory_ingest_losers
        SET tid = pg_catalog.currtid2(leaf::pg_catalog.regclass::pg_catalog.text, tid),
            kept_tid = pg_catalog.currtid2(kept_leaf::pg_catalog.regclass::pg_catalog.text, kept_tid);
    END LOOP;
    PERFORM advisory_ingest.require_childless_losers(index);

    EXECUTE batch.remove;
    GET DIAGNOSTICS removed = ROW_COUNT;
    IF removed <> losers THEN
        RAISE integrity_constraint_violation USING MESSAGE = 'a trigger kept a duplicate in place';
    END IF;
    archive := batch.archive;
    PERFORM pg_catalog.set_config('lock_timeout', callers_timeout, true);
END
$$;
COMMENT ON FUNCTION advisory_ingest.remove_batch IS
    'internal: moves the duplicates of a range of listed keys to the archive';

CREATE FUNCTION advisory_ingest.count_losers(index regclass, keep text, keys bigint) RETURNS bigint
LANGUAGE plpgsql SET row_security = off SET jit = off AS $$
DECLARE
    losers bigint;
BEGIN
    EXECUTE (advisory_ingest.batch_sql(index, keep, false, 1, keys)).list_losers USING 1::bigint, keys;
    GET DIAGNOSTICS losers = ROW_COUNT;
    RETURN losers;
END
$$;
COMMENT ON FUNCTION advisory_ingest.count_losers IS
    'internal: lists and counts the rows that a clean-up would remove, without locking them';

-- A procedure that commits cannot have a SET clause.
CREATE PROCEDURE advisory_ingest.remove_duplicates(
    index regclass, keep text DEFAULT NULL, repoint boolean DEFAULT false,
    dry_run boolean DEFAULT false, batch_size int DEFAULT 1000,
    INOUT removed bigint DEFAULT NULL, INOUT skipped bigint DEFAULT NULL,
    INOUT archive regclass DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    may_commit boolean := advisory_ingest.may_commit();
    keys bigint;
    done bigint := 0;
    size bigint := batch_size;
    batch record;
    key text;
BEGIN
    IF repoint IS NULL OR dry_run IS NULL OR batch_size IS NULL THEN
        RAISE null_value_not_allowed USING
            MESSAGE = 'arguments "repoint", "dry_run" and "batch_size" must not be null';
    ELSIF batch_size < 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "batch_size" must be at least 1';
    END IF;
    removed := 0;
    skipped := 0;
    archive := NULL;
    IF may_commit THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    keys := advisory_ingest.start_clean_up(index);

    IF dry_run THEN
        removed := advisory_ingest.count_losers(index, keep, keys);
        BEGIN
            PERFORM advisory_ingest.require_childless_losers(index) WHERE NOT repoint;
        EXCEPTION WHEN foreign_key_violation THEN
            RAISE WARNING '%', SQLERRM USING HINT = 'A real run refuses, unless repoint is true.';
        END;
        PERFORM advisory_ingest.end_clean_up();
        RETURN;
    END IF;
    -- Refuses before anything has changed, where it can.
    IF NOT repoint AND EXISTS (SELECT FROM advisory_ingest.foreign_key_sql(index)) THEN
        PERFORM advisory_ingest.count_losers(index, keep, keys);
        PERFORM advisory_ingest.require_childless_losers(index);
    END IF;

    -- A batch that fails is halved, until the one key that cannot go stands alone.
    LOOP
        PERFORM advisory_ingest.note_clean_up(index, keys - done + skipped);
        IF may_commit THEN
            COMMIT;
            SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            SET CONSTRAINTS ALL IMMEDIATE;
        END IF;
        EXIT WHEN done = keys;
        size := least(size, keys - done);
        BEGIN
            batch := advisory_ingest.remove_batch(index, keep, repoint, done + 1, done + size);
            removed := removed + batch.removed;
            archive := batch.archive;
            done := done + size;
            size := least(size * 2, batch_size);
            RAISE NOTICE '% of % keys done, % rows removed', done, keys, removed;
        EXCEPTION WHEN integrity_constraint_violation OR transaction_rollback OR lock_not_available THEN
            IF SQLSTATE = '23503' AND NOT repoint THEN
                RAISE;
            ELSIF size > 1 THEN
                size := size / 2;
            ELSE
                done := done + 1;
                skipped := skipped + 1;
                EXECUTE 'SELECT ' || (advisory_ingest.key_sql(index)).key_as_text
                        || ' FROM pg_temp.advisory_ingest_keys WHERE "key number" = $1'
                INTO key USING done;
                RAISE WARNING 'skipped key %: %', key, SQLERRM;
            END IF;
        END;
    END LOOP;
    PERFORM advisory_ingest.end_clean_up();
END
$$;
COMMENT ON PROCEDURE advisory_ingest.remove_duplicates IS
    'keeps one row for each key of an index and moves the others to an archive, in batches';
