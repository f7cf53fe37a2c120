-- The ledger, which remembers the keys of one stream or counter. Its kind is 'stream' or 'counter'.

CREATE FUNCTION advisory_ingest.ledger_log_handler(internal) RETURNS index_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.ledger_log_handler IS 'Internal: an access method''s handler.';
CREATE ACCESS METHOD advisory_ingest_log TYPE INDEX HANDLER advisory_ingest.ledger_log_handler;
COMMENT ON ACCESS METHOD advisory_ingest_log IS 'passes a key log''s changes on to its hash index';

CREATE FUNCTION advisory_ingest.ledger_pages_handler(internal) RETURNS index_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.ledger_pages_handler IS 'Internal: an access method''s handler.';
CREATE ACCESS METHOD advisory_ingest_pages TYPE INDEX HANDLER advisory_ingest.ledger_pages_handler;
COMMENT ON ACCESS METHOD advisory_ingest_pages IS 'holds the hash index of a key log';

CREATE FUNCTION advisory_ingest.never(timestamptz, timestamptz) RETURNS boolean
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN false;
COMMENT ON FUNCTION advisory_ingest.never IS
    'Internal: the operator of the exclusion constraints that keep a ledger''s indexes in place.';
CREATE OPERATOR advisory_ingest.&&& (
    FUNCTION = advisory_ingest.never, LEFTARG = timestamptz, RIGHTARG = timestamptz,
    COMMUTATOR = OPERATOR(advisory_ingest.&&&));
CREATE OPERATOR CLASS advisory_ingest.log_ops DEFAULT FOR TYPE timestamptz
    USING advisory_ingest_log AS OPERATOR 1 advisory_ingest.&&&;
CREATE OPERATOR CLASS advisory_ingest.pages_ops DEFAULT FOR TYPE timestamptz
    USING advisory_ingest_pages AS OPERATOR 1 advisory_ingest.&&&;

CREATE FUNCTION advisory_ingest.check_call_position(internal) RETURNS internal
    LANGUAGE c STRICT AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.check_call_position IS
    'Internal: refuses a query that could repeat a call, or drop the row that it was made for.';

CREATE FUNCTION advisory_ingest.storage_name(kind text, name text, part text) RETURNS text
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN format('advisory_ingest.%I', kind || '_' || name || '_' || part);
COMMENT ON FUNCTION advisory_ingest.storage_name IS
    'Internal: the quoted name of one of a stream''s or counter''s relations.';

CREATE FUNCTION advisory_ingest.storage(kind text, name text, part text) RETURNS regclass
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN to_regclass(advisory_ingest.storage_name(kind, name, part));
COMMENT ON FUNCTION advisory_ingest.storage IS
    'Internal: one of a stream''s or counter''s relations, or null.';

CREATE FUNCTION advisory_ingest.owns(relation regclass) RETURNS boolean
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN EXISTS (SELECT FROM pg_class WHERE oid = relation AND pg_has_role(relowner, 'USAGE'));
COMMENT ON FUNCTION advisory_ingest.owns IS
    'Internal: whether the caller has the rights of the relation''s owner.';

CREATE FUNCTION advisory_ingest.require_argument(argument text, value anyelement) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF value IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = format('argument "%s" must not be null', argument);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.require_argument IS 'Internal: refuses a null argument.';

CREATE FUNCTION advisory_ingest.unchanged() RETURNS interval
    LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN interval '-178000000 years';
COMMENT ON FUNCTION advisory_ingest.unchanged IS
    'The default for "remember" in the alter functions, where null means for ever.';

CREATE FUNCTION advisory_ingest.check_remember(remember interval) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF remember <= interval '0' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "remember" must be positive, not "%s"', remember),
            HINT = 'Pass null to remember keys for ever.';
    ELSIF date_trunc('month', remember) < interval '0' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "remember" must not have negative months or years: "%s"', remember),
            DETAIL = 'Their length varies, so the whole could come to nothing.';
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.check_remember IS 'Internal: refuses a bad "remember".';

-- Others may be able to overload lock_keys in its own schema.
CREATE FUNCTION advisory_ingest.lock_names(keys text[], namespace text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'advisory_ingest_lock_keys';
COMMENT ON FUNCTION advisory_ingest.lock_names IS 'Internal: lock_keys, for the set-up functions.';

-- Keeps set-up calls for one name apart, so that if_not_exists and if_exists hold under concurrency.
CREATE FUNCTION advisory_ingest.lock_ledger_name(kind text, name text) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    seen oid;
BEGIN
    PERFORM advisory_ingest.require_argument('name', name);
    PERFORM advisory_ingest.lock_names(ARRAY[kind || ' ' || name], 'advisory_ingest set-up');
    -- Taking a table's lock also lets in what others have committed meanwhile.
    EXECUTE format('SELECT FROM advisory_ingest.%I LIMIT 0', kind || '_registry');
    SELECT oid INTO seen FROM pg_class
    WHERE relnamespace = 'advisory_ingest'::regnamespace AND relname = kind || '_' || name || '_log';
    -- Above READ COMMITTED, queries go on seeing the old state, and DDL the new.
    IF seen IS DISTINCT FROM advisory_ingest.storage(kind, name, 'log') THEN
        RAISE serialization_failure USING
            MESSAGE = format('could not serialize access due to a concurrent change of %s "%s"', kind, name),
            HINT = 'Retry the whole transaction.';
    END IF;
    RETURN seen IS NOT NULL;
END
$$;
COMMENT ON FUNCTION advisory_ingest.lock_ledger_name IS
    'Internal: locks a stream''s or counter''s name, and tells whether it exists.';

CREATE FUNCTION advisory_ingest.require_ledger_owner(kind text, name text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT advisory_ingest.lock_ledger_name(kind, name) THEN
        RAISE undefined_object USING MESSAGE = format('%s "%s" does not exist', kind, name);
    ELSIF NOT advisory_ingest.owns(advisory_ingest.storage(kind, name, 'log')) THEN
        RAISE insufficient_privilege USING MESSAGE = format('must be owner of %s "%s"', kind, name);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.require_ledger_owner IS
    'Internal: locks a stream''s or counter''s name, and raises unless the caller owns it.';

CREATE FUNCTION advisory_ingest.grant_schemas(role name, target regclass DEFAULT NULL) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    needed regnamespace;
BEGIN
    FOR needed IN
        SELECT schema
        FROM (SELECT relnamespace FROM pg_class WHERE oid = target
              UNION SELECT extnamespace FROM pg_extension WHERE extname = 'advisory_ingest') used (schema)
        WHERE NOT has_schema_privilege(role, schema, 'USAGE')
    LOOP
        EXECUTE format('GRANT USAGE ON SCHEMA %s TO %I', needed, role);
    END LOOP;
END
$$;
COMMENT ON FUNCTION advisory_ingest.grant_schemas IS
    'Internal: lets a role use the schemas of the everyday functions and of a target.';

CREATE FUNCTION advisory_ingest.should_create(kind text, name text, if_not_exists boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    has_settings boolean;
BEGIN
    IF NOT advisory_ingest.lock_ledger_name(kind, name) THEN
        RETURN true;
    END IF;
    EXECUTE format('SELECT EXISTS (SELECT FROM advisory_ingest.%I WHERE name = $1)', kind || '_settings')
        INTO has_settings USING name;
    IF NOT has_settings THEN
        RAISE duplicate_object USING
            MESSAGE = format('%s "%s" has tables but no settings', kind, name),
            DETAIL = 'A dump of the schema alone leaves the settings out.',
            HINT = format('Call advisory_ingest.drop_%s() first.', kind);
    ELSIF if_not_exists THEN
        RAISE NOTICE '% "%" already exists, skipping', kind, name;
        RETURN false;
    END IF;
    RAISE duplicate_object USING MESSAGE = format('%s "%s" already exists', kind, name);
END
$$;
COMMENT ON FUNCTION advisory_ingest.should_create IS
    'Internal: locks the name of a stream or counter to be created, and applies if_not_exists.';

CREATE FUNCTION advisory_ingest.should_drop(kind text, name text, if_exists boolean) RETURNS boolean
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF if_exists AND NOT advisory_ingest.lock_ledger_name(kind, name) THEN
        RAISE NOTICE '% "%" does not exist, skipping', kind, name;
        RETURN false;
    END IF;
    PERFORM advisory_ingest.require_ledger_owner(kind, name);
    IF name = 'default' THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = format('the default %s cannot be dropped', kind),
            DETAIL = 'It is part of the extension.';
    END IF;
    RETURN true;
END
$$;
COMMENT ON FUNCTION advisory_ingest.should_drop IS
    'Internal: locks the name of a stream or counter to be dropped, and applies if_exists.';

CREATE TYPE advisory_ingest.key_column AS (type oid, typmod integer, "collation" oid);
COMMENT ON TYPE advisory_ingest.key_column IS 'Internal: the type of one column of a ledger''s key.';

CREATE FUNCTION advisory_ingest.log_column_type(key advisory_ingest.key_column) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
    RETURN format_type((key).type, (key).typmod) || '[]'
        || coalesce(' COLLATE ' || nullif((key)."collation", 0)::regcollation::text, '');
COMMENT ON FUNCTION advisory_ingest.log_column_type IS
    'Internal: the declaration of the key log''s column for a key column.';

CREATE FUNCTION advisory_ingest.check_key_type(type regtype) RETURNS void
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'ledger_check_key_type';
COMMENT ON FUNCTION advisory_ingest.check_key_type IS 'Internal: refuses a type unfit for a key.';

CREATE FUNCTION advisory_ingest.refuse_log_update() RETURNS trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = format('rows of key log "%s" cannot be updated', TG_TABLE_NAME),
        HINT = 'advisory_ingest.forget() makes a stream''s keys new again.';
END
$$;
COMMENT ON FUNCTION advisory_ingest.refuse_log_update IS
    'Internal: a heap-only update would move a row without a word to the ledger''s index.';

CREATE FUNCTION advisory_ingest.create_ledger(kind text, name text, key advisory_ingest.key_column[])
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    prefix CONSTANT text := kind || '_' || name;
    log CONSTANT text := advisory_ingest.storage_name(kind, name, 'log');
    part advisory_ingest.key_column;
    wrapper text;
    columns text := '';
    no_statistics text := '';
BEGIN
    -- Leaves room for the prefixes and suffixes of the relations' names.
    IF octet_length(name) NOT BETWEEN 1 AND 40 THEN
        RAISE invalid_name USING
            MESSAGE = format('the name of a %s must have 1 to 40 bytes: "%s"', kind, name);
    ELSIF cardinality(key) NOT BETWEEN 1 AND 32 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a key must have 1 to 32 columns';
    END IF;

    FOR number IN 1 .. cardinality(key) LOOP
        part := key[number];
        PERFORM advisory_ingest.check_key_type(part.type);
        -- There are no arrays of arrays, but there are arrays of a domain over one.
        IF (SELECT typarray = 0 FROM pg_type WHERE oid = part.type) THEN
            wrapper := advisory_ingest.storage_name(kind, name, 'key_' || number);
            EXECUTE format('CREATE DOMAIN %s AS %s', wrapper, format_type(part.type, part.typmod));
            part := (wrapper::regtype::oid, -1, part."collation");
        END IF;
        columns := columns || format(', key_%s %s NOT NULL', number, advisory_ingest.log_column_type(part));
        no_statistics := no_statistics || format(', ALTER key_%s SET STATISTICS 0', number);
    END LOOP;

    EXECUTE format(
        'CREATE UNLOGGED TABLE %s (unused timestamptz, CONSTRAINT %I
             EXCLUDE USING advisory_ingest_pages (unused WITH OPERATOR(advisory_ingest.&&&))) USING heap',
        advisory_ingest.storage_name(kind, name, 'pages'), prefix || '_pages_idx');
    EXECUTE format(
        'CREATE TABLE %s (claimed_at timestamptz NOT NULL, forgotten boolean NOT NULL, marks bigint[] %s,
             CONSTRAINT %I
             EXCLUDE USING advisory_ingest_log (claimed_at WITH OPERATOR(advisory_ingest.&&&))) USING heap',
        log, columns, prefix || '_log_idx');
    EXECUTE format('CREATE TRIGGER refuse_update BEFORE UPDATE ON %s
                    FOR EACH ROW EXECUTE FUNCTION advisory_ingest.refuse_log_update()', log);
    EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL, ENABLE ALWAYS TRIGGER refuse_update,
                    ALTER marks SET STATISTICS 0 %s', log, no_statistics);
END
$$;
COMMENT ON FUNCTION advisory_ingest.create_ledger IS 'Internal: creates a ledger''s relations.';

CREATE FUNCTION advisory_ingest.logged_key(kind text, name text)
    RETURNS advisory_ingest.key_column[] LANGUAGE sql STABLE
    RETURN ARRAY(
        SELECT CASE WHEN t.oid = to_regtype(advisory_ingest.storage_name(kind, name, a.attname))
                    THEN (t.typbasetype, t.typtypmod, a.attcollation)::advisory_ingest.key_column
                    ELSE (t.oid, a.atttypmod, a.attcollation)::advisory_ingest.key_column END
        FROM pg_attribute a
        JOIN pg_type list ON list.oid = a.atttypid JOIN pg_type t ON t.oid = list.typelem
        WHERE a.attrelid = advisory_ingest.storage(kind, name, 'log') AND a.attname LIKE 'key%'
        ORDER BY a.attnum);
COMMENT ON FUNCTION advisory_ingest.logged_key IS
    'Internal: a ledger''s key columns, without the domains that wrap arrays.';

CREATE FUNCTION advisory_ingest.drop_ledger(kind text, name text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    wrappers CONSTANT text := (
        SELECT string_agg(t.oid::regtype::text, ', ')
        FROM pg_attribute a JOIN pg_type t ON t.typarray = a.atttypid
        WHERE a.attrelid = advisory_ingest.storage(kind, name, 'log')
          AND t.oid = to_regtype(advisory_ingest.storage_name(kind, name, a.attname)));
BEGIN
    EXECUTE format('DROP TABLE IF EXISTS %s, %s', advisory_ingest.storage_name(kind, name, 'log'),
                   advisory_ingest.storage_name(kind, name, 'pages'));
    IF wrappers IS NOT NULL THEN
        EXECUTE 'DROP DOMAIN ' || wrappers;
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.drop_ledger IS 'Internal: drops a ledger''s relations.';

CREATE FUNCTION advisory_ingest.registry_changed() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'ledger_registry_changed';
COMMENT ON FUNCTION advisory_ingest.registry_changed IS
    'Internal: makes every connection read a registry again.';

CREATE FUNCTION advisory_ingest.ledger_state(log regclass, pages regclass) RETURNS text
    LANGUAGE c STRICT AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION advisory_ingest.ledger_state IS 'Internal: the state of a ledger''s index.';

CREATE FUNCTION advisory_ingest.ledger_status(kind text, name text)
    RETURNS TABLE (owner name, state text, log_bytes bigint, index_bytes bigint,
                   accepted bigint, duplicates bigint)
    LANGUAGE sql ROWS 1
BEGIN ATOMIC
    SELECT pg_get_userbyid(c.relowner),
           advisory_ingest.ledger_state(c.oid, pages),
           pg_table_size(c.oid),
           pg_relation_size(pages),
           -- The second terms are this connection's counts that it has not reported yet.
           pg_stat_get_tuples_returned(pages) + pg_stat_get_xact_tuples_returned(pages),
           pg_stat_get_tuples_fetched(pages) + pg_stat_get_xact_tuples_fetched(pages)
    FROM pg_class c, advisory_ingest.storage(kind, name, 'pages_idx') pages
    WHERE c.oid = advisory_ingest.storage(kind, name, 'log')
      AND (pg_has_role('pg_read_all_stats', 'USAGE')
           OR has_table_privilege(advisory_ingest.storage(kind, name, 'pages'), 'INSERT, SELECT'));
END;
COMMENT ON FUNCTION advisory_ingest.ledger_status IS
    'Internal: a ledger''s size and state; no row for a role that has nothing to do with it.';
