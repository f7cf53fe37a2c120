-- A shard's half of routing. The proxy's half, and the hash, are in proxy/advisory_ingest_proxy.sql.
--
-- A key that reached two shards would be accepted twice. So a shard refuses keys that are another's,
-- and keys whose spellings the hash would tell apart.

CREATE TABLE advisory_ingest.shard (
    number integer NOT NULL,
    shards integer NOT NULL,
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row)
);
COMMENT ON TABLE advisory_ingest.shard IS 'This database''s place behind a proxy, if it has one.';
GRANT SELECT ON advisory_ingest.shard TO PUBLIC;
SELECT pg_extension_config_dump('advisory_ingest.shard', '');

CREATE FUNCTION advisory_ingest.become_shard(number integer, shards integer) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    place advisory_ingest.shard;
    ledger record;
    has_rows boolean;
BEGIN
    IF number IS NULL OR shards IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'arguments "number" and "shards" must not be null';
    ELSIF number < 0 OR number >= shards THEN
        RAISE invalid_parameter_value USING
            MESSAGE = format('there is no shard %s of %s', number, shards),
            HINT = 'Shards are numbered from 0.';
    END IF;
    INSERT INTO advisory_ingest.shard VALUES (number, shards) ON CONFLICT DO NOTHING;
    IF FOUND AND shards > 1 THEN
        FOR ledger IN
            SELECT kind, name, storage
            FROM advisory_ingest.definitions(), unnest(ARRAY[log, shard_table]) storage WHERE storage IS NOT NULL
        LOOP
            EXECUTE format('SELECT EXISTS (TABLE %s)', ledger.storage) INTO has_rows;
            IF has_rows THEN
                RAISE object_not_in_prerequisite_state USING
                    MESSAGE = format('%s "%s" already holds keys', ledger.kind, ledger.name),
                    DETAIL = 'Most of them belong to other shards, which would accept them again.',
                    HINT = 'Start with empty shards, and send the old events through the proxy.';
            END IF;
        END LOOP;
    END IF;
    SELECT * INTO place FROM advisory_ingest.shard;
    IF (place.number, place.shards) <> (number, shards) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('this database is already shard %s of %s', place.number, place.shards),
            DETAIL = 'In another place it would not know the keys that are sent to it.';
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest.become_shard IS
    'Gives this database its place behind a proxy, for good. Shards are numbered from 0.';

-- A counter is routed by the first column of its key, the product.
CREATE FUNCTION advisory_ingest.routed_keys(kind text, name text, keys text[], hashes integer[])
    RETURNS text[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    field CONSTANT text := $re$(?:"(?:[^"\\]|\\.)*"|\\.|[^,"\\])*$re$;
    place advisory_ingest.shard;
    hash integer;
    part record;
    not_decimal text;
BEGIN
    SELECT * INTO place FROM advisory_ingest.shard;
    IF NOT FOUND THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('database "%s" is not a shard', current_database()),
            HINT = 'Call advisory_ingest.become_shard() in it.';
    END IF;
    FOREACH hash IN ARRAY hashes LOOP
        IF hash % place.shards <> place.number THEN
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = format('shard %s of %s was sent a key of shard %s',
                                 place.number, place.shards, hash % place.shards),
                HINT = 'The proxy must list every shard once, in the order of their numbers.';
        END IF;
    END LOOP;

    FOR part IN
        SELECT k.number, k.type, (SELECT collisdeterministic FROM pg_collation WHERE oid = k.id) AS is_exact
        FROM advisory_ingest.definitions(kind, name) d,
             unnest(d.key_types, d.key_collations) WITH ORDINALITY k (type, id, number)
    LOOP
        EXIT WHEN kind = 'counter' AND part.number > 1;
        IF part.type = ANY ('{smallint,integer,bigint}'::regtype[]) THEN
            -- From version 16 on, 0x2A is a spelling of 42.
            SELECT key INTO not_decimal FROM unnest(keys) key
            WHERE key COLLATE "C" ~* format('^(?:%s,){%s}[^,]*0["\\]*[box]', field, part.number - 1);
            IF FOUND THEN
                RAISE invalid_text_representation USING MESSAGE = format(
                    'an integer in a routed key must be written in decimal: "%s"', not_decimal);
            END IF;
        ELSIF part.type <> ALL ('{text,varchar,bpchar,uuid}'::regtype[]) OR NOT part.is_exact THEN
            RAISE feature_not_supported USING
                MESSAGE = format('%s "%s" cannot be sharded', kind, name),
                DETAIL = format('Equal values of type %s%s could reach different shards.', part.type,
                                CASE WHEN NOT part.is_exact THEN ' in its collation' END),
                HINT = 'Use integers, uuids, or text with a deterministic collation.';
        END IF;
    END LOOP;
    RETURN keys;
END
$$;
COMMENT ON FUNCTION advisory_ingest.routed_keys IS
    'Internal: the keys that a proxy sent, once it is sure that no other shard can get their equals.';

-- Others may be able to overload the everyday functions in their own schema.
CREATE FUNCTION advisory_ingest.local_ingest(keys text[], payloads text[], stream text)
    RETURNS boolean[] LANGUAGE c AS 'MODULE_PATHNAME', 'ingest_batch';
COMMENT ON FUNCTION advisory_ingest.local_ingest IS 'Internal: ingest_batch for texts.';
CREATE FUNCTION advisory_ingest.local_incr(products text[], request_ids text[], amounts bigint[], counter text)
    RETURNS boolean[] LANGUAGE c AS 'MODULE_PATHNAME', 'sharded_incr_batch';
COMMENT ON FUNCTION advisory_ingest.local_incr IS 'Internal: sharded_incr_batch for texts.';
CREATE FUNCTION advisory_ingest.local_value(product text, counter text)
    RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'sharded_value';
COMMENT ON FUNCTION advisory_ingest.local_value IS 'Internal: sharded_value for a text.';
CREATE FUNCTION advisory_ingest.local_take(
    product text, request_id text, amount bigint, counter text, hold interval)
    RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'sharded_take';
COMMENT ON FUNCTION advisory_ingest.local_take IS 'Internal: sharded_take for texts.';
CREATE FUNCTION advisory_ingest.local_confirm(product text, request_id text, counter text)
    RETURNS text LANGUAGE c AS 'MODULE_PATHNAME', 'sharded_confirm';
COMMENT ON FUNCTION advisory_ingest.local_confirm IS 'Internal: sharded_confirm for texts.';
CREATE FUNCTION advisory_ingest.local_release(product text, request_id text, counter text, keep bigint)
    RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'sharded_release';
COMMENT ON FUNCTION advisory_ingest.local_release IS 'Internal: sharded_release for texts.';

CREATE FUNCTION advisory_ingest.shard_ingest(
    hashes integer[], places integer[], keys text[], payloads text[], stream text)
    RETURNS TABLE (place integer, answer boolean) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM unnest(places, advisory_ingest.local_ingest(
        advisory_ingest.routed_keys('stream', stream, keys, hashes), payloads, stream));
END
$$;
COMMENT ON FUNCTION advisory_ingest.shard_ingest IS 'Internal: a shard''s part of ingest_batch.';

CREATE FUNCTION advisory_ingest.shard_incr(
    hashes integer[], places integer[], products text[], request_ids text[], amounts bigint[], counter text)
    RETURNS TABLE (place integer, answer boolean) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM unnest(places, advisory_ingest.local_incr(
        advisory_ingest.routed_keys('counter', counter, products, hashes), request_ids, amounts, counter));
END
$$;
COMMENT ON FUNCTION advisory_ingest.shard_incr IS 'Internal: a shard''s part of sharded_incr_batch.';

CREATE FUNCTION advisory_ingest.routed_product(counter text, product text, hash integer)
    RETURNS text LANGUAGE sql STABLE
    RETURN (advisory_ingest.routed_keys('counter', counter, ARRAY[product], ARRAY[hash]))[1];
COMMENT ON FUNCTION advisory_ingest.routed_product IS 'Internal: routed_keys for one product.';

CREATE FUNCTION advisory_ingest.shard_value(hash integer, product text, counter text)
    RETURNS bigint LANGUAGE sql
    RETURN advisory_ingest.local_value(advisory_ingest.routed_product(counter, product, hash), counter);
COMMENT ON FUNCTION advisory_ingest.shard_value IS 'Internal: sharded_value for a proxy.';

-- The defaults let shards be updated before their proxy.
CREATE FUNCTION advisory_ingest.shard_take(
    hash integer, product text, request_id text, amount bigint, counter text, hold interval DEFAULT NULL)
    RETURNS text LANGUAGE sql
    RETURN advisory_ingest.local_take(
        advisory_ingest.routed_product(counter, product, hash), request_id, amount, counter, hold);
COMMENT ON FUNCTION advisory_ingest.shard_take IS 'Internal: sharded_take for a proxy.';

CREATE FUNCTION advisory_ingest.shard_confirm(hash integer, product text, request_id text, counter text)
    RETURNS text LANGUAGE sql
    RETURN advisory_ingest.local_confirm(
        advisory_ingest.routed_product(counter, product, hash), request_id, counter);
COMMENT ON FUNCTION advisory_ingest.shard_confirm IS 'Internal: sharded_confirm for a proxy.';

CREATE FUNCTION advisory_ingest.shard_release(
    hash integer, product text, request_id text, counter text, keep bigint DEFAULT 0)
    RETURNS bigint LANGUAGE sql
    RETURN advisory_ingest.local_release(
        advisory_ingest.routed_product(counter, product, hash), request_id, counter, keep);
COMMENT ON FUNCTION advisory_ingest.shard_release IS 'Internal: sharded_release for a proxy.';
