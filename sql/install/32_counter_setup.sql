-- Creating, changing, granting and dropping counters.

CREATE FUNCTION advisory_ingest.check_shards(shards integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF shards NOT BETWEEN 1 AND 1024 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('argument "shards" must be between 1 and 1024, not %s', shards);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.check_shards IS 'Internal: refuses a bad "shards".';

CREATE FUNCTION advisory_ingest.create_counter(
    name          text,
    product_type  regtype  DEFAULT 'text',
    request_type  regtype  DEFAULT 'text',
    shards        integer  DEFAULT 32,
    bounded       boolean  DEFAULT false,
    remember      interval DEFAULT NULL,
    initial       bigint   DEFAULT 0,
    if_not_exists boolean  DEFAULT false)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT advisory_ingest.should_create('counter', name, if_not_exists) THEN
        RETURN;
    END IF;
    PERFORM advisory_ingest.require_argument('product_type', product_type),
            advisory_ingest.require_argument('request_type', request_type),
            advisory_ingest.require_argument('shards', shards),
            advisory_ingest.require_argument('bounded', bounded),
            advisory_ingest.require_argument('initial', initial),
            advisory_ingest.check_key_type(product_type),
            advisory_ingest.check_key_type(request_type),
            advisory_ingest.check_shards(shards),
            advisory_ingest.check_remember(remember);
    IF bounded AND initial < 0 THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'argument "initial" must not be negative for a bounded counter';
    END IF;

    PERFORM advisory_ingest.create_counter_storage(name, product_type, request_type, bounded, initial);
    INSERT INTO advisory_ingest.own_counter_registry VALUES (name, shards, bounded, remember, initial);
END
$$;
COMMENT ON FUNCTION advisory_ingest.create_counter IS 'Creates a counter and the view of its totals.';

CREATE FUNCTION advisory_ingest.alter_counter(
    name     text,
    shards   integer  DEFAULT NULL,
    remember interval DEFAULT advisory_ingest.unchanged())
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    counter advisory_ingest.counter_registry;
BEGIN
    PERFORM advisory_ingest.require_ledger_owner('counter', name);
    PERFORM advisory_ingest.check_shards(shards);
    SELECT c.* INTO counter FROM advisory_ingest.counter_settings c WHERE c.name = name;
    IF NOT FOUND THEN
        RAISE undefined_object USING MESSAGE = format('counter "%s" has no settings', name);
    END IF;

    counter.shards := coalesce(shards, counter.shards);
    counter.remember := advisory_ingest.change_remember('counter', name, counter.remember, remember);
    UPDATE advisory_ingest.own_counter_registry r
    SET shards = counter.shards, remember = counter.remember
    WHERE r.name = name;
    IF NOT FOUND THEN
        INSERT INTO advisory_ingest.own_counter_registry SELECT (counter).*;
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.alter_counter IS 'Changes the settings that are named, beside writers.';

CREATE FUNCTION advisory_ingest.drop_counter(name text, if_exists boolean DEFAULT false)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF advisory_ingest.should_drop('counter', name, if_exists) THEN
        -- In the order in which readers and writers lock them.
        EXECUTE 'DROP VIEW IF EXISTS ' || advisory_ingest.totals_name(name);
        EXECUTE 'DROP TABLE IF EXISTS ' || advisory_ingest.storage_name('counter', name, 'shards');
        PERFORM advisory_ingest.drop_ledger('counter', name);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.drop_counter IS 'Drops a counter with its totals and request ids.';

CREATE FUNCTION advisory_ingest.revoke_counter(name text, role name)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM advisory_ingest.require_ledger_owner('counter', name);
    PERFORM advisory_ingest.require_argument('role', role);
    EXECUTE format('REVOKE SELECT, INSERT ON %s FROM %I', advisory_ingest.granted_relations(name), role);
END
$$;
COMMENT ON FUNCTION advisory_ingest.revoke_counter IS 'Takes from a role what grant_counter gave it.';

CREATE FUNCTION advisory_ingest.granted_relations(counter text) RETURNS text
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN concat_ws(', ', advisory_ingest.totals_name(counter),
                     advisory_ingest.storage_name('counter', counter, 'shards'),
                     advisory_ingest.storage_name('counter', counter, 'pages'));
COMMENT ON FUNCTION advisory_ingest.granted_relations IS
    'Internal: what a reader of a counter may select from.';

CREATE FUNCTION advisory_ingest.grant_counter(name text, role name, read_only boolean DEFAULT false)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    pages CONSTANT text := advisory_ingest.storage_name('counter', name, 'pages');
BEGIN
    PERFORM advisory_ingest.require_ledger_owner('counter', name);
    PERFORM advisory_ingest.require_argument('role', role),
            advisory_ingest.require_argument('read_only', read_only);
    PERFORM advisory_ingest.grant_schemas(role);
    EXECUTE format('GRANT SELECT ON %s TO %I', advisory_ingest.granted_relations(name), role);
    EXECUTE format(CASE WHEN read_only THEN 'REVOKE INSERT ON %s FROM %I' ELSE 'GRANT INSERT ON %s TO %I' END,
                   pages, role);
END
$$;
COMMENT ON FUNCTION advisory_ingest.grant_counter IS
    'Lets a role read a counter''s totals and, unless read_only, change them.';
