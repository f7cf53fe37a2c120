
-- Removing a table's old duplicates while it is in use. Of the rows with one key, one is kept and
-- the others are surplus.

-- Whatever reads or writes a user's table goes through this, so that a superuser who cleans up
-- runs none of the owner's expressions and triggers with its own rights. The path is the search_path
-- of the clean-up's caller, on which "keep" and the table's triggers may rely.
CREATE FUNCTION advisory_ingest.run_as_owner(target regclass, statement text, path text) RETURNS bigint
LANGUAGE c SET row_security = off SET jit = off AS 'MODULE_PATHNAME', 'advisory_ingest_run_as_owner';
COMMENT ON FUNCTION advisory_ingest.run_as_owner IS
    'internal: runs a statement as a table''s owner, if the caller may be that role, and counts its rows';

CREATE FUNCTION advisory_ingest.note_progress(index regclass, keys_left bigint) RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_note_progress';
COMMENT ON FUNCTION advisory_ingest.note_progress IS
    'internal: notes how far a clean-up has come, or with null that it begins';

-- The one pass over the table. The batches then find their rows through the index.
CREATE FUNCTION advisory_ingest.start_clean_up(index regclass) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    target regclass := advisory_ingest.indexed_table(index);
    keys bigint;
BEGIN
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = target), 'USAGE') THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', target);
    ELSIF current_setting('transaction_isolation') NOT LIKE 'read %' THEN
        RAISE invalid_transaction_state USING
            MESSAGE = 'remove_duplicates needs the isolation level READ COMMITTED',
            DETAIL = 'It has to see the references to a row that are added while it runs.';
    ELSIF EXISTS (SELECT FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid
                  WHERE inhparent = target AND NOT c.relispartition) THEN
        RAISE feature_not_supported USING
            MESSAGE = format('cannot remove duplicates from %s, which has inheritance children', target),
            HINT = 'advisory_ingest.find_duplicates() lists them.';
    END IF;

    DROP TABLE IF EXISTS pg_temp.advisory_ingest_keys, pg_temp.advisory_ingest_surplus;
    CREATE TEMPORARY TABLE advisory_ingest_surplus (part oid, tid tid, kept_part oid, kept_tid tid);
    EXECUTE format('CREATE TEMPORARY TABLE advisory_ingest_keys AS'
                   ' SELECT row_number() OVER () AS "key number", *'
                   ' FROM advisory_ingest.duplicated_keys($1) AS ("key text" text, "key copies" bigint, %s)',
                   string_agg(format('"key %s" %s', ordinality, format_type(type, -1)), ', '))
    FROM advisory_ingest.key_columns(index) WITH ORDINALITY
    USING index;
    GET DIAGNOSTICS keys = ROW_COUNT;
    CREATE INDEX ON pg_temp.advisory_ingest_keys ("key number");
    ANALYZE pg_temp.advisory_ingest_keys ("key number");
    -- For the owners, in this connection.
    GRANT SELECT ON pg_temp.advisory_ingest_keys TO PUBLIC;
    GRANT SELECT, INSERT ON pg_temp.advisory_ingest_surplus TO PUBLIC;
    RETURN keys;
END
$$;
COMMENT ON FUNCTION advisory_ingest.start_clean_up IS
    'internal: lists the duplicated keys in a temporary table, and counts them';

-- Later runs add to the same archive, as long as it has the table's owner and columns. Two tables can
-- lead to one name, and only the comment tells their archives apart in a dump of 0.1.0. An archive
-- whose comment has changed is left as it is, and a new one is begun.
CREATE FUNCTION advisory_ingest.archive_for(index regclass) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := advisory_ingest.indexed_table(index);
    source pg_class := c FROM pg_class c WHERE oid = target;
    stem text := (SELECT concat_ws('_', nullif(n.nspname, 'public'), c.relname)
                  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = index);
    archive text;
    existing pg_class;
BEGIN
    FOR number IN 1 .. 9999 LOOP
        archive := format('advisory_ingest.%I',
                          advisory_ingest.name_with_suffix(stem, concat('_removed', nullif(number, 1))));
        IF to_regclass(archive) IS NULL THEN
            EXECUTE format('CREATE TABLE %s AS TABLE %s WITH NO DATA', archive, target);
            EXECUTE format('COMMENT ON TABLE %s IS %L', archive, 'duplicates removed from ' || target);
            EXECUTE format('ALTER TABLE %s OWNER TO %s', archive, source.relowner::regrole);
            -- Default privileges know nothing of who may read the table.
            EXECUTE format('REVOKE ALL ON %s FROM PUBLIC%s', archive, string_agg(', ' || grantee::regrole, ''))
            FROM pg_class, aclexplode(relacl) WHERE oid = archive::regclass AND grantee NOT IN (0, relowner);
        END IF;
        SELECT * INTO existing FROM pg_class WHERE oid = archive::regclass;
        CONTINUE WHEN (existing.relowner, existing.relkind, obj_description(existing.oid, 'pg_class'))
                      IS DISTINCT FROM (source.relowner, 'r', 'duplicates removed from ' || target)
            OR (SELECT count(DISTINCT columns) > 1
                FROM (SELECT array_agg((attname, atttypid, atttypmod)::text ORDER BY attnum) AS columns
                      FROM pg_attribute
                      WHERE attrelid IN (target, existing.oid) AND attnum > 0 AND NOT attisdropped
                      GROUP BY attrelid) AS shapes);
        -- With no policy, only those who can see all of the table's rows see any.
        IF source.relrowsecurity > existing.relrowsecurity
           OR source.relforcerowsecurity > existing.relforcerowsecurity THEN
            EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY%s', archive,
                           CASE WHEN source.relforcerowsecurity THEN ', FORCE ROW LEVEL SECURITY' END);
        END IF;
        RETURN existing.oid;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.archive_for IS
    'internal: the table that receives an index''s removed duplicates, created if need be';

-- Keys with other nulls get other conditions, so that the index can serve each. If it finds fewer
-- rows than the pass over the table did, it may be damaged: COALESCE then hides it from the planner,
-- and that it is unique.
CREATE FUNCTION advisory_ingest.list_surplus(
    index regclass, keep text, path text, locking boolean, first_key bigint, last_key bigint)
RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := advisory_ingest.indexed_table(index);
    listed text := format('(SELECT * FROM pg_temp.advisory_ingest_keys'
                          ' WHERE "key number" BETWEEN %s AND %s) AS "listed keys"', first_key, last_key);
    oldest_first text := nullif(min(k.oldest_first), '') FROM advisory_ingest.key_columns(index) k;
    form text;
    conditions text[];
    surplus bigint;
BEGIN
    FOREACH form IN ARRAY ARRAY['%s', 'COALESCE(%s, %1$s)'] LOOP
        EXECUTE format('SELECT array_agg(DISTINCT %L%s) FROM %s', min(predicate), string_agg(
            format(' || CASE WHEN %s IS DISTINCT FROM NULL THEN %L ELSE %L END', name,
                   format(' AND %s %s %s', sought, equal, name),
                   format(' AND %s IS NOT DISTINCT FROM NULL AND %s IS NOT DISTINCT FROM NULL', sought, name)),
            ''), listed)
        FROM advisory_ingest.key_columns(index) WITH ORDINALITY,
             format('"listed keys"."key %s"', ordinality) AS name, format(form, value) AS sought
        INTO conditions;

        TRUNCATE pg_temp.advisory_ingest_surplus;
        -- FOR UPDATE waits for whoever is giving a row a child, and lets nobody give it another.
        SELECT advisory_ingest.run_as_owner(target, 'INSERT INTO pg_temp.advisory_ingest_surplus' || string_agg(format(
            ' SELECT part, tid, kept_part, kept_tid FROM ('
            '   SELECT tableoid AS part, ctid AS tid, pg_catalog.row_number() OVER copies AS place,'
            '          pg_catalog.first_value(tableoid) OVER copies AS kept_part,'
            '          pg_catalog.first_value(ctid) OVER copies AS kept_tid'
            '   FROM (SELECT "listed keys"."key number" AS "advisory_ingest key", tableoid, ctid, %1$I.*'
            '         FROM %2$s, %3$s WHERE %4$s %5$s) AS %1$I'
            '   WINDOW copies AS (PARTITION BY "advisory_ingest key" ORDER BY %6$s)) AS ranked'
            ' WHERE place > 1',
            relname, advisory_ingest.table_source(target), listed, has_key,
            CASE WHEN locking THEN format('FOR UPDATE OF %I', relname) END,
            concat_ws(E'\n, ', keep, oldest_first, 'tableoid, ctid')), ' UNION ALL'), path)
        INTO surplus FROM unnest(coalesce(conditions, '{false}')) AS has_key, pg_class WHERE oid = target;
        EXIT WHEN surplus >= (SELECT sum("key copies" - 1) FROM pg_temp.advisory_ingest_keys
                              WHERE "key number" BETWEEN first_key AND last_key);
    END LOOP;
    RETURN surplus;
END
$$;
COMMENT ON FUNCTION advisory_ingest.list_surplus IS
    'internal: lists and counts the rows to remove for a range of listed keys';

-- A kept row with a null where the surplus one is referred to cannot take its children. The last
-- column of a PERIOD key only has to overlap, and stays the child's own.
CREATE FUNCTION advisory_ingest.foreign_key_sql(index regclass)
RETURNS TABLE (child_table regclass, description text, find_child text, move_children text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.conrelid, format('foreign key "%s" of table %s', c.conname, c.conrelid::regclass),
           -- An outer EXISTS would be planned for an early match, and usually there is none.
           format('SELECT FROM %s WHERE EXISTS (SELECT FROM %s AS child WHERE %s)'
                  ' HAVING pg_catalog.count(*) > 0', surplus, child, refers),
           format('UPDATE %s AS child SET %s FROM %s,'
                  ' LATERAL (SELECT %s FROM %s AS p WHERE tableoid = l.kept_part AND ctid = l.kept_tid'
                  '          OFFSET 0) AS kept WHERE %s AND (kept.*) IS NOT NULL',
                  child, assignments, surplus, referenced, parent, refers)
    FROM pg_index i
    JOIN pg_constraint c ON c.contype = 'f' AND c.conparentid = 0
     AND c.confrelid IN (SELECT i.indrelid
                         UNION SELECT relid FROM pg_partition_tree(i.indrelid)
                         UNION SELECT relid FROM pg_partition_ancestors(i.indrelid))
    CROSS JOIN LATERAL (
        SELECT string_agg(format('%I', theirs.attname), ', ') AS referenced,
               string_agg(format('%I = kept.%I', ours.attname, theirs.attname), ', ')
                   FILTER (WHERE place < cardinality(c.conkey) OR NOT to_jsonb(c) @> '{"conperiod": true}')
                   AS assignments,
               string_agg(format('surplus.%I OPERATOR(%s.%s) child.%I%s', theirs.attname,
                                 oprnamespace::regnamespace, oprname, ours.attname,
                                 ' COLLATE ' || CASE WHEN theirs.attcollation <> ours.attcollation
                                                     THEN theirs.attcollation::regcollation END),
                          ' AND ') AS refers
        FROM unnest(c.conkey, c.confkey, c.conpfeqop) WITH ORDINALITY
             AS pair (our_number, their_number, equal, place)
        JOIN pg_operator o ON o.oid = pair.equal
        JOIN pg_attribute ours ON (ours.attrelid, ours.attnum) = (c.conrelid, our_number)
        JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (c.confrelid, their_number)
    ) AS columns
    CROSS JOIN advisory_ingest.table_source(c.conrelid) AS child
    CROSS JOIN advisory_ingest.table_source(c.confrelid) AS parent
    CROSS JOIN format('pg_temp.advisory_ingest_surplus AS l,'
                      ' LATERAL (SELECT %s FROM %s AS p WHERE tableoid = l.part AND ctid = l.tid'
                      '          OFFSET 0) AS surplus', referenced, parent) AS surplus
    WHERE i.indexrelid = index
    ORDER BY c.conrelid, c.conname
$$;
COMMENT ON FUNCTION advisory_ingest.foreign_key_sql IS
    'internal: for each foreign key to an index''s table, the statements that find and move children';

CREATE FUNCTION advisory_ingest.clear_of_children(index regclass, repoint boolean, path text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    foreign_key record;
BEGIN
    FOR foreign_key IN SELECT * FROM advisory_ingest.foreign_key_sql(index) WHERE repoint LOOP
        PERFORM advisory_ingest.run_as_owner(foreign_key.child_table, foreign_key.move_children, path);
        -- A row has a new version if it is a child itself, or if a child's trigger touched it.
        UPDATE pg_temp.advisory_ingest_surplus
        SET tid = currtid2(part::regclass::text, tid), kept_tid = currtid2(kept_part::regclass::text, kept_tid);
    END LOOP;
    FOR foreign_key IN SELECT * FROM advisory_ingest.foreign_key_sql(index) LOOP
        IF advisory_ingest.run_as_owner(foreign_key.child_table, foreign_key.find_child, 'pg_catalog, pg_temp') > 0 THEN
            RAISE foreign_key_violation USING
                MESSAGE = format('%s refers to a duplicate', foreign_key.description),
                HINT = 'With repoint => true, references move to the row that is kept.';
        END IF;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.clear_of_children IS
    'internal: moves the children of the surplus rows if asked to, and raises if any remain';

CREATE FUNCTION advisory_ingest.remove_batch(
    index regclass, keep text, path text, repoint boolean, first_key bigint, last_key bigint,
    OUT removed bigint, OUT archive regclass)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass := advisory_ingest.indexed_table(index);
    callers_timeout text := current_setting('lock_timeout');
    surplus bigint;
BEGIN
    archive := advisory_ingest.archive_for(index);
    -- Holds off new foreign keys.
    EXECUTE format('LOCK %s IN ROW EXCLUSIVE MODE', advisory_ingest.table_source(target));
    -- Waiting with many rows locked would stall their writers, or deadlock with one.
    IF last_key > first_key THEN
        SET LOCAL lock_timeout = '50ms';
    END IF;
    surplus := advisory_ingest.list_surplus(index, keep, path, true, first_key, last_key);
    PERFORM advisory_ingest.clear_of_children(index, repoint, path);
    removed := advisory_ingest.run_as_owner(target, format(
        'WITH removed AS (DELETE FROM %s'
        '   WHERE ctid = ANY (ARRAY(SELECT tid FROM pg_temp.advisory_ingest_surplus))'
        '     AND (tableoid, ctid) IN (SELECT part, tid FROM pg_temp.advisory_ingest_surplus) RETURNING *)'
        ' INSERT INTO %s TABLE removed', advisory_ingest.table_source(target), archive), path);
    IF removed <> surplus THEN
        RAISE integrity_constraint_violation USING MESSAGE = 'a trigger kept a duplicate in place';
    END IF;
    PERFORM set_config('lock_timeout', callers_timeout, true);
END
$$;
COMMENT ON FUNCTION advisory_ingest.remove_batch IS
    'internal: moves the duplicates of a range of listed keys to the archive';

-- A procedure that commits cannot have a SET clause. Wherever search_path is the caller's, types need
-- their schema too: the owner's code can create a temporary domain of any name.
CREATE PROCEDURE advisory_ingest.remove_duplicates(
    index regclass, keep text DEFAULT NULL, repoint boolean DEFAULT false,
    dry_run boolean DEFAULT false, batch_size int DEFAULT 1000,
    INOUT removed bigint DEFAULT NULL, INOUT skipped bigint DEFAULT NULL,
    INOUT archive regclass DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    may_commit boolean := advisory_ingest.may_commit();
    path pg_catalog.text := pg_catalog.current_setting('search_path');
    keys bigint;
    done bigint := 0;
    size bigint := batch_size;
    batch pg_catalog.record;
BEGIN
    IF repoint IS NULL OR dry_run IS NULL OR batch_size IS NULL THEN
        RAISE null_value_not_allowed USING
            MESSAGE = 'arguments "repoint", "dry_run" and "batch_size" must not be null';
    ELSIF batch_size < 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'argument "batch_size" must be at least 1';
    END IF;
    SELECT 0, 0, NULL INTO removed, skipped, archive;
    PERFORM advisory_ingest.note_progress(index, NULL) WHERE NOT dry_run;
    IF may_commit THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    keys := advisory_ingest.start_clean_up(index);

    -- Refuses before anything has changed, where it can.
    IF dry_run OR NOT repoint AND EXISTS (SELECT FROM advisory_ingest.foreign_key_sql(index)) THEN
        PERFORM advisory_ingest.list_surplus(index, keep, path, false, 1, keys);
        BEGIN
            PERFORM advisory_ingest.clear_of_children(index, false, path) WHERE NOT repoint;
        EXCEPTION WHEN foreign_key_violation THEN
            IF NOT dry_run THEN
                RAISE;
            END IF;
            RAISE WARNING '%', SQLERRM USING HINT = 'A real run refuses, unless repoint is true.';
        END;
        removed := (SELECT pg_catalog.count(*) FROM pg_temp.advisory_ingest_surplus WHERE dry_run);
    END IF;

    -- A batch that fails is halved, until the one key that cannot go stands alone.
    WHILE NOT dry_run LOOP
        PERFORM advisory_ingest.note_progress(index, keys - done + skipped);
        IF may_commit THEN
            COMMIT;
            SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            SET CONSTRAINTS ALL IMMEDIATE;
        END IF;
        EXIT WHEN done = keys;
        size := least(size, keys - done);
        BEGIN
            batch := advisory_ingest.remove_batch(index, keep, path, repoint, done + 1, done + size);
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
                RAISE WARNING 'skipped key %: %',
                    (SELECT "key text" FROM pg_temp.advisory_ingest_keys WHERE "key number" = done), SQLERRM;
            END IF;
        END;
    END LOOP;
    DROP TABLE pg_temp.advisory_ingest_keys, pg_temp.advisory_ingest_surplus;
END
$$;
COMMENT ON PROCEDURE advisory_ingest.remove_duplicates IS
    'keeps one row for each key of an index and moves the others to an archive, in batches';
