-- Creating, changing, granting and dropping streams.

CREATE FUNCTION advisory_ingest.table_columns(target regclass) RETURNS text[]
    LANGUAGE sql STABLE
    RETURN ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE attrelid = target AND attnum > 0 AND NOT attisdropped);
COMMENT ON FUNCTION advisory_ingest.table_columns IS 'Internal: the names of a table''s columns.';

-- The log takes a domain's base type, as ALTER DOMAIN refuses one that is stored in arrays.
CREATE FUNCTION advisory_ingest.target_key(target regclass, key text[])
    RETURNS advisory_ingest.key_column[] LANGUAGE sql STABLE
BEGIN ATOMIC
    WITH RECURSIVE layers (number, type, typmod, "collation") AS (
        SELECT k.number, a.atttypid, a.atttypmod, a.attcollation
        FROM unnest(key) WITH ORDINALITY k (name, number)
        JOIN pg_attribute a ON a.attrelid = target AND a.attname = k.name
        UNION ALL
        SELECT l.number, t.typbasetype, t.typtypmod, l."collation"
        FROM layers l JOIN pg_type t ON t.oid = l.type AND t.typtype = 'd')
    SELECT array_agg((l.type, l.typmod, l."collation")::advisory_ingest.key_column ORDER BY l.number)
    FROM layers l JOIN pg_type t ON t.oid = l.type AND t.typtype <> 'd';
END;
COMMENT ON FUNCTION advisory_ingest.target_key IS 'Internal: the types of a target''s key columns.';

CREATE FUNCTION advisory_ingest.type_key(key_type regtype)
    RETURNS advisory_ingest.key_column[] LANGUAGE sql STABLE
    RETURN (SELECT CASE WHEN typtype = 'c'
                        THEN ARRAY(SELECT (atttypid, atttypmod, attcollation)::advisory_ingest.key_column
                                   FROM pg_attribute
                                   WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
                                   ORDER BY attnum)
                        ELSE ARRAY[(oid, -1, typcollation)::advisory_ingest.key_column] END
            FROM pg_type WHERE oid = key_type);
COMMENT ON FUNCTION advisory_ingest.type_key IS
    'Internal: the key columns for a type; one for each field of a composite type.';

CREATE FUNCTION advisory_ingest.check_stream_settings(stream advisory_ingest.stream_registry)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unknown record;
BEGIN
    PERFORM advisory_ingest.check_remember(stream.remember);
    IF (stream.on_mismatch IN ('ignore', 'error')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'argument "on_mismatch" must be ''ignore'' or ''error'', not %L', stream.on_mismatch);
    ELSIF (stream.on_error IN ('error', 'reject')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'argument "on_error" must be ''error'' or ''reject'', not %L', stream.on_error);
    ELSIF stream.target IS NULL THEN
        IF num_nonnulls(stream.key, stream.payload, stream.columns) > 0 THEN
            RAISE invalid_parameter_value USING
                MESSAGE = 'arguments "key", "payload" and "columns" need a target';
        END IF;
        RETURN;
    END IF;

    SELECT name INTO unknown
    FROM unnest(ARRAY(SELECT unnest(stream.key) UNION ALL SELECT unnest(stream.columns))
                || array_remove(ARRAY[stream.payload], NULL)) name
    WHERE (name = ANY (advisory_ingest.table_columns(stream.target))) IS NOT TRUE;
    IF FOUND THEN
        RAISE undefined_column USING MESSAGE = format(
            'column %s of table %s does not exist', coalesce('"' || unknown.name || '"', 'NULL'), stream.target);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.check_stream_settings IS 'Internal: refuses bad settings.';

CREATE FUNCTION advisory_ingest.check_stream_target(target regclass, key text[], payload text)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    generated CONSTANT name := (
        SELECT min(attname::text) FROM pg_attribute
        WHERE attrelid = target AND attname = ANY (key || payload)
          AND (attgenerated <> '' OR attidentity = 'a'));
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = target AND relkind IN ('r', 'p')) THEN
        RAISE wrong_object_type USING MESSAGE = format('%s is not a table', target);
    ELSIF NOT advisory_ingest.owns(target) THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of table %s', target);
    ELSIF (SELECT relpersistence <> 'p' FROM pg_class WHERE oid = target) THEN
        RAISE wrong_object_type USING
            MESSAGE = format('table %s is temporary or unlogged', target),
            DETAIL = 'It would lose rows whose keys the stream still knows.';
    ELSIF coalesce(cardinality(key), 0) = 0 OR array_ndims(key) > 1 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "key" must list the target''s key columns',
            HINT = 'For example: key => ''{event_id}''.';
    ELSIF payload = ANY (key) OR cardinality(key) > (SELECT count(DISTINCT k) FROM unnest(key) k) THEN
        RAISE duplicate_column USING MESSAGE = 'arguments "key" and "payload" name a column twice';
    ELSIF generated IS NOT NULL THEN
        RAISE generated_always USING
            MESSAGE = format('generated column "%s" cannot be the key or the payload', generated);
    ELSIF (advisory_ingest.target_key(target, ARRAY[payload]))[1].type
          NOT IN ('json'::regtype, 'jsonb'::regtype) THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('payload column "%s" must be of type json or jsonb', payload);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.check_stream_target IS 'Internal: refuses an unfit target.';

CREATE FUNCTION advisory_ingest.learn_target_keys(name text) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'stream_learn_target_keys';
COMMENT ON FUNCTION advisory_ingest.learn_target_keys IS
    'Internal: gives a new stream the keys of the rows that its target holds.';

-- With no policy, row security shows nothing to those who read through pg_read_all_data or default
-- privileges.
CREATE FUNCTION advisory_ingest.hide_as_target_does(stream text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    copy regclass;
BEGIN
    FOR copy IN
        SELECT c.oid
        FROM advisory_ingest.stream_settings s
        JOIN pg_class target ON target.oid = s.target AND target.relrowsecurity
        JOIN pg_class log ON log.oid = advisory_ingest.storage('stream', stream, 'log')
        JOIN pg_class c ON c.oid IN (log.oid, to_regclass(format('advisory_ingest.%I', stream || '_rejects')))
        WHERE s.name = stream AND c.relowner = log.relowner AND c.relkind = 'r' AND NOT c.relrowsecurity
        ORDER BY c.oid <> log.oid
    LOOP
        EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', copy);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.hide_as_target_does IS
    'Internal: turns row security on for a stream''s keys and rejects, if its target has it.';

CREATE FUNCTION advisory_ingest.create_stream(
    name          text,
    target        regclass DEFAULT NULL,
    key           text[]   DEFAULT NULL,
    payload       text     DEFAULT NULL,
    key_type      regtype  DEFAULT NULL,
    remember      interval DEFAULT NULL,
    on_mismatch   text     DEFAULT 'ignore',
    on_error      text     DEFAULT 'error',
    columns       text[]   DEFAULT NULL,
    if_not_exists boolean  DEFAULT false)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stream CONSTANT advisory_ingest.stream_registry :=
        (name, target, key, payload, remember, on_mismatch, on_error, columns);
BEGIN
    IF NOT advisory_ingest.should_create('stream', name, if_not_exists) THEN
        RETURN;
    END IF;

    IF target IS NOT NULL AND key_type IS NOT NULL THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "key_type" is for streams without a target',
            DETAIL = 'With a target, the key has the types of its columns.';
    END IF;
    PERFORM advisory_ingest.check_stream_settings(stream);
    IF target IS NOT NULL THEN
        PERFORM advisory_ingest.check_stream_target(target, key, payload);
        -- Waits for rows that are on their way in, as CREATE INDEX does.
        EXECUTE format('LOCK TABLE %s IN SHARE MODE', target);
    END IF;

    PERFORM advisory_ingest.create_ledger('stream', name,
        CASE WHEN target IS NULL THEN advisory_ingest.type_key(coalesce(key_type, 'text'))
             ELSE advisory_ingest.target_key(target, key) END);
    IF on_error = 'reject' THEN
        PERFORM advisory_ingest.create_rejects_table(name);
    END IF;
    INSERT INTO advisory_ingest.new_stream_registry SELECT (stream).*;
    IF target IS NOT NULL THEN
        PERFORM advisory_ingest.hide_as_target_does(name);
        PERFORM advisory_ingest.learn_target_keys(name);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.create_stream IS
    'Creates a stream into a table, whose present keys it learns, or for keys only.';

CREATE FUNCTION advisory_ingest.alter_stream(
    name        text,
    remember    interval DEFAULT advisory_ingest.unchanged(),
    on_mismatch text     DEFAULT NULL,
    on_error    text     DEFAULT NULL,
    columns     text[]   DEFAULT '{""}')
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    stream advisory_ingest.stream_registry;
BEGIN
    PERFORM advisory_ingest.require_ledger_owner('stream', name);
    SELECT s.* INTO stream FROM advisory_ingest.stream_settings s WHERE s.name = name;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('stream "%s" has no settings', name);
    END IF;

    stream.remember := advisory_ingest.change_remember('stream', name, stream.remember, remember);
    stream.on_mismatch := coalesce(on_mismatch, stream.on_mismatch);
    stream.on_error := coalesce(on_error, stream.on_error);
    IF columns IS DISTINCT FROM '{""}' THEN
        stream.columns := columns;
    END IF;
    PERFORM advisory_ingest.check_stream_settings(stream);
    IF stream.on_error = 'reject' THEN
        PERFORM advisory_ingest.create_rejects_table(name);
        PERFORM advisory_ingest.hide_as_target_does(name);
    END IF;

    UPDATE advisory_ingest.own_stream_registry r
    SET remember = stream.remember, on_mismatch = stream.on_mismatch, on_error = stream.on_error,
        columns = stream.columns
    WHERE r.name = name;
    IF NOT FOUND THEN
        INSERT INTO advisory_ingest.new_stream_registry SELECT (stream).*;
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.alter_stream IS 'Changes the settings that are named.';

CREATE FUNCTION advisory_ingest.drop_stream_storage(name text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Another role's table can have that name, and an event trigger calls this as a superuser.
    rejects CONSTANT regclass := (
        SELECT r.oid FROM pg_class r JOIN pg_class log USING (relowner)
        WHERE r.oid = to_regclass(format('advisory_ingest.%I', name || '_rejects'))
          AND log.oid = advisory_ingest.storage('stream', name, 'log'));
BEGIN
    PERFORM advisory_ingest.drop_ledger('stream', name);
    IF rejects IS NOT NULL THEN
        EXECUTE format('DROP TABLE %s', rejects);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.drop_stream_storage IS
    'Internal: drops a stream''s tables, whereupon an event trigger deletes its settings.';

CREATE FUNCTION advisory_ingest.drop_stream(name text, if_exists boolean DEFAULT false)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target regclass;
BEGIN
    IF advisory_ingest.should_drop('stream', name, if_exists) THEN
        -- Calls lock the target before the log. One that waited for the log would deadlock with
        -- whatever this transaction goes on to do with the target.
        SELECT s.target INTO target FROM advisory_ingest.stream_registry s WHERE s.name = drop_stream.name;
        IF advisory_ingest.owns(target) THEN
            EXECUTE format('LOCK TABLE ONLY %s IN SHARE MODE', target);
        END IF;
        PERFORM advisory_ingest.drop_stream_storage(name);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.drop_stream IS
    'Drops a stream with its keys and rejects. The target and its rows stay.';
