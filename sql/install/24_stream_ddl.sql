-- Streams follow what happens to their targets. The registry names columns, because their numbers
-- change on restore.

CREATE FUNCTION advisory_ingest.streams_of_altered_tables()
    RETURNS SETOF advisory_ingest.stream_registry LANGUAGE sql
BEGIN ATOMIC
    WITH RECURSIVE altered (relation) AS (
        SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass
        UNION
        SELECT typed.oid
        FROM pg_event_trigger_ddl_commands() c JOIN pg_type t ON t.typrelid = c.objid
        JOIN pg_depend d ON d.refclassid = 'pg_type'::regclass AND d.refobjid = t.oid
        JOIN pg_class typed ON typed.oid = d.objid AND typed.reloftype = t.oid
        UNION
        SELECT inhrelid FROM pg_inherits JOIN altered ON inhparent = relation)
    SELECT * FROM advisory_ingest.stream_registry WHERE target::oid IN (TABLE altered);
END;
COMMENT ON FUNCTION advisory_ingest.streams_of_altered_tables IS
    'Internal: in an event trigger, the streams whose targets the command changed.';

CREATE FUNCTION advisory_ingest.lost_columns(stream advisory_ingest.stream_registry)
    RETURNS SETOF text LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT unnest(array_remove((stream).key || (stream).payload || (stream).columns, NULL))
    EXCEPT
    SELECT unnest(advisory_ingest.table_columns((stream).target));
END;
COMMENT ON FUNCTION advisory_ingest.lost_columns IS
    'Internal: the columns that a stream names and its target lacks.';

CREATE FUNCTION advisory_ingest.follow_renamed_columns() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    new_name CONSTANT text := (
        SELECT min(attname::text)
        FROM pg_event_trigger_ddl_commands() JOIN pg_attribute ON attrelid = objid AND attnum = objsubid
        WHERE classid = 'pg_class'::regclass);
BEGIN
    IF new_name IS NOT NULL THEN
        UPDATE advisory_ingest.stream_registry r
        SET key = array_replace(r.key, old_name, new_name),
            payload = CASE r.payload WHEN old_name THEN new_name ELSE r.payload END,
            columns = array_replace(r.columns, old_name, new_name)
        FROM advisory_ingest.streams_of_altered_tables() s, advisory_ingest.lost_columns(s) old_name
        WHERE r.name = s.name;
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.follow_renamed_columns IS 'Internal: an event trigger of streams.';

CREATE FUNCTION advisory_ingest.retype_log(log regclass, "column" name, type oid, typmod integer, "collation" oid)
    RETURNS void LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'stream_retype_log';
COMMENT ON FUNCTION advisory_ingest.retype_log IS 'Internal: casts a column of known keys, as their owner.';

CREATE FUNCTION advisory_ingest.follow_key_types() RETURNS event_trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    change record;
BEGIN
    -- A role that is shut out of the extension must still be able to alter its tables. If it changes
    -- a stream's key, that stream's calls say so.
    IF NOT has_schema_privilege('advisory_ingest', 'USAGE') THEN
        RETURN;
    ELSIF NOT has_function_privilege('advisory_ingest.streams_of_altered_tables()', 'EXECUTE') THEN
        RETURN;
    END IF;

    FOR change IN
        SELECT s.name, a.attrelid::regclass AS log, a.attname, k.type, k.typmod, k."collation",
               t.typarray = 0 OR logged.type <> element.oid AS involves_array,
               -- Whoever owns either type chooses the cast.
               (SELECT r.rolsuper FROM pg_class c JOIN pg_roles r ON r.oid = c.relowner WHERE c.oid = a.attrelid)
                   AND EXISTS (SELECT FROM pg_roles WHERE oid IN (t.typowner, element.typowner) AND NOT rolsuper)
                   AS would_lend_superuser
        FROM advisory_ingest.streams_of_altered_tables() s
        CROSS JOIN unnest(advisory_ingest.target_key(s.target, s.key))
            WITH ORDINALITY k (type, typmod, "collation", number)
        JOIN pg_attribute a ON a.attrelid = advisory_ingest.storage('stream', s.name, 'log')
                           AND a.attname = 'key_' || k.number
        JOIN pg_type element ON element.typarray = a.atttypid
        JOIN unnest(advisory_ingest.logged_key('stream', s.name))
            WITH ORDINALITY logged (type, typmod, "collation", number) ON logged.number = k.number
        JOIN pg_type t ON t.oid = k.type
        WHERE (logged.type, logged.typmod, logged."collation") <> (k.type, k.typmod, k."collation")
          AND NOT EXISTS (SELECT FROM advisory_ingest.lost_columns(s))
    LOOP
        IF NOT advisory_ingest.owns(change.log) THEN
            RAISE insufficient_privilege USING
                MESSAGE = format('must be owner of stream "%s" to change the type of its key', change.name);
        ELSIF change.involves_array THEN
            RAISE feature_not_supported USING
                MESSAGE = format('cannot change the key of stream "%s" from or to an array type', change.name),
                HINT = 'Drop the stream first, and create it again afterwards.';
        ELSIF change.would_lend_superuser THEN
            RAISE insufficient_privilege USING
                MESSAGE = format('cannot cast the keys of stream "%s" from or to another role''s type', change.name),
                DETAIL = 'The cast would run as the stream''s owner, who is a superuser.',
                HINT = 'Drop the stream first, and create it again afterwards.';
        END IF;
        PERFORM advisory_ingest.retype_log(change.log, change.attname, change.type, change.typmod, change."collation");
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.follow_key_types IS 'Internal: an event trigger of streams.';

CREATE FUNCTION advisory_ingest.follow_altered_table() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'stream_follow_altered_table';
COMMENT ON FUNCTION advisory_ingest.follow_altered_table IS
    'Internal: an event trigger of streams, for USING, new partitions and row security.';

CREATE FUNCTION advisory_ingest.follow_stream_drops() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stream advisory_ingest.stream_registry;
    lost text;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_event_trigger_dropped_objects()
                   WHERE object_type IN ('table', 'table column') AND NOT is_temporary) THEN
        RETURN;
    END IF;

    FOR stream IN
        DELETE FROM advisory_ingest.stream_registry r
        USING pg_event_trigger_dropped_objects() d
        WHERE d.object_type = 'table' AND d.objid = r.target::oid
        RETURNING r.*
    LOOP
        RAISE NOTICE 'dropping stream "%" with its target', stream.name;
        PERFORM advisory_ingest.drop_stream_storage(stream.name);
    END LOOP;

    FOR stream IN
        SELECT r.* FROM advisory_ingest.stream_registry r
        WHERE r.target::oid IN (SELECT objid FROM pg_event_trigger_dropped_objects()
                                WHERE object_type = 'table column')
    LOOP
        FOR lost IN
            SELECT address_names[3] FROM pg_event_trigger_dropped_objects()
            WHERE object_type = 'table column' AND objid = stream.target::oid
        LOOP
            IF lost = ANY (stream.key) THEN
                RAISE dependent_objects_still_exist USING
                    MESSAGE = format('cannot drop column "%s" because it is in the key of stream "%s"',
                                     lost, stream.name),
                    HINT = 'Drop the stream first, with advisory_ingest.drop_stream().';
            END IF;
            UPDATE advisory_ingest.stream_registry
            SET payload = nullif(payload, lost), columns = array_remove(columns, lost)
            WHERE name = stream.name;
        END LOOP;
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.follow_stream_drops IS 'Internal: an event trigger of streams.';

-- By its name this one fires before the keys are cast, which could fail for a lesser reason.
CREATE EVENT TRIGGER advisory_ingest_stream_altered ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'ALTER FOREIGN TABLE')
    EXECUTE FUNCTION advisory_ingest.follow_altered_table();
-- Each of these commands can rename a table's column.
CREATE EVENT TRIGGER advisory_ingest_stream_columns ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'ALTER TYPE', 'ALTER FOREIGN TABLE', 'ALTER VIEW', 'ALTER MATERIALIZED VIEW')
    EXECUTE FUNCTION advisory_ingest.follow_renamed_columns();
CREATE EVENT TRIGGER advisory_ingest_stream_key_types ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'ALTER TYPE', 'ALTER FOREIGN TABLE')
    EXECUTE FUNCTION advisory_ingest.follow_key_types();
CREATE EVENT TRIGGER advisory_ingest_stream_drops ON sql_drop
    EXECUTE FUNCTION advisory_ingest.follow_stream_drops();
ALTER EVENT TRIGGER advisory_ingest_stream_columns ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_stream_key_types ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_stream_altered ENABLE ALWAYS;
ALTER EVENT TRIGGER advisory_ingest_stream_drops ENABLE ALWAYS;
