\echo Use "CREATE EXTENSION advisory_ingest_proxy" to load this file. \quit

-- The everyday functions for a database that stores nothing and passes each call on to the shards of
-- the PL/Proxy server "advisory_ingest". The shards' half is in sql/install/80_shard.sql.

-- Others may be able to create functions in the extension's schema, so nothing here calls one there.
SET LOCAL search_path = pg_catalog, pg_temp;

CREATE SCHEMA advisory_ingest_proxy;
GRANT USAGE ON SCHEMA advisory_ingest_proxy TO PUBLIC;

-- The proxy does not know a key's type, so the hash leaves out all that can differ between two
-- spellings of an integer, a uuid or a row of them: ASCII case, blanks, punctuation and zeros.
-- Stored keys lie where this put them, so it must never change.
CREATE FUNCTION advisory_ingest_proxy.route_hash(key text) RETURNS integer
    LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE
    RETURN ('x' || left(encode(sha256(convert_to(
               regexp_replace(lower(key COLLATE "C"), '[\x01-\x30\x3a-\x60\x7b-\x7f]+', '', 'g'),
               'UTF8')), 'hex'), 7))::bit(28)::integer;
COMMENT ON FUNCTION advisory_ingest_proxy.route_hash IS
    'A key or product belongs to the shard with this number, modulo the number of shards.';

-- Arguments

CREATE FUNCTION advisory_ingest_proxy.required(argument text, value anyelement) RETURNS anyelement
    LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF num_nulls(value) = 1 THEN
        RAISE null_value_not_allowed USING MESSAGE = format('argument "%s" must not be null', argument);
    END IF;
    RETURN value;
END
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.required IS 'Internal: the value, which must not be null.';

-- Everything travels as text, where a shard could no longer see that a key was a float or a time.
CREATE FUNCTION advisory_ingest_proxy.unambiguous(argument text, value anyelement, given regtype)
    RETURNS anyelement LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (
        WITH RECURSIVE layers (type) AS (
            SELECT CASE WHEN pg_typeof(value) = 'text'::regtype THEN oid ELSE typelem END
            FROM pg_type WHERE oid = given
            UNION ALL
            SELECT typbasetype FROM layers JOIN pg_type ON oid = type AND typtype = 'd')
        SELECT FROM layers JOIN pg_type ON oid = type
        WHERE typcategory IN ('S', 'C') OR oid = ANY ('{int2,int4,int8,uuid,record}'::regtype[]))
    THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('argument "%s" cannot be of type %s on a proxy', argument, given),
            DETAIL = 'One value could have several spellings as text.',
            HINT = 'Send a string, an integer or a uuid.';
    END IF;
    RETURN advisory_ingest_proxy.required(argument, value);
END
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.unambiguous IS
    'Internal: a value already cast to text or text[], if its own type has only one spelling.';

-- PL/pgSQL takes no array of records, so what may get one is in SQL.
CREATE FUNCTION advisory_ingest_proxy.spelled(argument text, value anyelement)
    RETURNS text LANGUAGE sql STABLE AS $$
    SELECT advisory_ingest_proxy.unambiguous(
        argument, value::pg_catalog.text, pg_catalog.pg_typeof(value))
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.spelled IS 'Internal: a key as text.';

CREATE FUNCTION advisory_ingest_proxy.all_spelled(argument text, elements anyarray)
    RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT advisory_ingest_proxy.unambiguous(
        argument, elements::pg_catalog.text[], pg_catalog.pg_typeof(elements))
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.all_spelled IS 'Internal: an array of keys as texts.';

CREATE FUNCTION advisory_ingest_proxy.check_batch(
    argument text, elements anyarray, size integer DEFAULT NULL, allow_nulls boolean DEFAULT false)
    RETURNS void LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF array_ndims(advisory_ingest_proxy.required(argument, elements)) > 1 THEN
        RAISE array_subscript_error USING
            MESSAGE = format('argument "%s" must be a one-dimensional array', argument);
    ELSIF cardinality(elements) <> size THEN
        RAISE array_subscript_error USING MESSAGE = format(
            'argument "%s" must have %s elements, not %s', argument, size, cardinality(elements));
    ELSIF NOT allow_nulls AND array_position(elements, NULL) IS NOT NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = format(
            'argument "%s" at position %s must not be null', argument,
            array_position(elements, NULL) - array_lower(elements, 1) + 1);
    END IF;
END
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.check_batch IS
    'Internal: refuses a bad array before any shard commits a part of its batch.';

CREATE FUNCTION advisory_ingest_proxy.route(keys text[], OUT hashes integer[], OUT places integer[])
    LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT array_agg(advisory_ingest_proxy.route_hash(key) ORDER BY place),
           array_agg(place::integer ORDER BY place)
    FROM unnest(keys) WITH ORDINALITY input (key, place);
END;
COMMENT ON FUNCTION advisory_ingest_proxy.route IS 'Internal: each key''s hash and place in its batch.';

-- Remote calls

CREATE FUNCTION advisory_ingest_proxy.shard_ingest(
    hashes integer[], places integer[], keys text[], payloads text[], stream text)
    RETURNS TABLE (place integer, answer boolean) LANGUAGE plproxy AS $$
    CLUSTER 'advisory_ingest';
    SPLIT hashes, places, keys, payloads;
    RUN ON hashes;
    TARGET advisory_ingest.shard_ingest;
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.shard_ingest IS 'Internal: calls its namesake on the shards.';

CREATE FUNCTION advisory_ingest_proxy.shard_incr(
    hashes integer[], places integer[], products text[], request_ids text[], amounts bigint[], counter text)
    RETURNS TABLE (place integer, answer boolean) LANGUAGE plproxy AS $$
    CLUSTER 'advisory_ingest';
    SPLIT hashes, places, products, request_ids, amounts;
    RUN ON hashes;
    TARGET advisory_ingest.shard_incr;
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.shard_incr IS 'Internal: calls its namesake on the shards.';

CREATE FUNCTION advisory_ingest_proxy.shard_value(hash integer, product text, counter text)
    RETURNS bigint LANGUAGE plproxy AS $$
    CLUSTER 'advisory_ingest';
    RUN ON hash;
    TARGET advisory_ingest.shard_value;
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.shard_value IS 'Internal: calls its namesake on the shards.';

CREATE FUNCTION advisory_ingest_proxy.shard_take(
    hash integer, product text, request_id text, amount bigint, counter text, hold interval)
    RETURNS text LANGUAGE plproxy AS $$
    CLUSTER 'advisory_ingest';
    RUN ON hash;
    TARGET advisory_ingest.shard_take;
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.shard_take IS 'Internal: calls its namesake on the shards.';

CREATE FUNCTION advisory_ingest_proxy.shard_confirm(hash integer, product text, request_id text, counter text)
    RETURNS text LANGUAGE plproxy AS $$
    CLUSTER 'advisory_ingest';
    RUN ON hash;
    TARGET advisory_ingest.shard_confirm;
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.shard_confirm IS 'Internal: calls its namesake on the shards.';

CREATE FUNCTION advisory_ingest_proxy.shard_release(
    hash integer, product text, request_id text, counter text, keep bigint)
    RETURNS bigint LANGUAGE plproxy AS $$
    CLUSTER 'advisory_ingest';
    RUN ON hash;
    TARGET advisory_ingest.shard_release;
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.shard_release IS 'Internal: calls its namesake on the shards.';

CREATE FUNCTION advisory_ingest_proxy.ingest(keys text[], payloads text[], stream text)
    RETURNS boolean[] LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM advisory_ingest_proxy.check_batch('keys', keys),
            advisory_ingest_proxy.check_batch('payloads', payloads, cardinality(keys), allow_nulls => true),
            advisory_ingest_proxy.required('stream', stream);
    RETURN ARRAY(
        SELECT answer
        FROM advisory_ingest_proxy.route(keys),
             advisory_ingest_proxy.shard_ingest(hashes, places, keys, payloads, stream)
        ORDER BY place);
END
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.ingest IS 'Internal: ingest_batch for texts.';

CREATE FUNCTION advisory_ingest_proxy.incr(products text[], request_ids text[], amounts bigint[], counter text)
    RETURNS boolean[] LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    size CONSTANT integer := cardinality(products);
BEGIN
    amounts := coalesce(amounts, array_fill(1::bigint, ARRAY[size]));
    PERFORM advisory_ingest_proxy.check_batch('products', products),
            advisory_ingest_proxy.check_batch('request_ids', request_ids, size),
            advisory_ingest_proxy.check_batch('amounts', amounts, size),
            advisory_ingest_proxy.required('counter', counter);
    RETURN ARRAY(
        SELECT answer
        FROM advisory_ingest_proxy.route(products),
             advisory_ingest_proxy.shard_incr(hashes, places, products, request_ids, amounts, counter)
        ORDER BY place);
END
$$;
COMMENT ON FUNCTION advisory_ingest_proxy.incr IS 'Internal: sharded_incr_batch for texts.';

CREATE FUNCTION advisory_ingest_proxy.check_call_position(internal) RETURNS internal
    LANGUAGE c STRICT AS '$libdir/advisory_ingest';
COMMENT ON FUNCTION advisory_ingest_proxy.check_call_position IS
    'Internal: refuses a query that could repeat a call, or drop the row that it was made for.';

-- The everyday functions. As on a shard, the form that takes text gets the arguments that a driver
-- sends without a type, and the other gets the rest.

CREATE FUNCTION @extschema@.ingest_batch(
    keys anycompatiblearray, payloads text, stream text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.ingest(
        advisory_ingest_proxy.all_spelled('keys', keys), payloads::text[], stream)
$$;
COMMENT ON FUNCTION @extschema@.ingest_batch(anycompatiblearray, text, text) IS
    'Inserts the events whose keys are new, each on its shard. One answer for each, in input order.';

CREATE FUNCTION @extschema@.ingest_batch(
    keys anycompatiblearray, payloads anyarray, stream text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.ingest(
        advisory_ingest_proxy.all_spelled('keys', keys), payloads::text[], stream)
$$;
COMMENT ON FUNCTION @extschema@.ingest_batch(anycompatiblearray, anyarray, text) IS
    'Inserts the events whose keys are new, each on its shard. One answer for each, in input order.';

CREATE FUNCTION @extschema@.ingest_once(
    key anycompatible, payload text DEFAULT NULL, stream text DEFAULT 'default')
    RETURNS boolean LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT (advisory_ingest_proxy.ingest(
        ARRAY[advisory_ingest_proxy.spelled('key', key)], ARRAY[payload::text], stream))[1]
$$;
COMMENT ON FUNCTION @extschema@.ingest_once(anycompatible, text, text) IS
    'Inserts the event on its shard, unless the stream has seen its key. True if it did.';

CREATE FUNCTION @extschema@.ingest_once(
    key anycompatible, payload anyelement, stream text DEFAULT 'default')
    RETURNS boolean LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT (advisory_ingest_proxy.ingest(
        ARRAY[advisory_ingest_proxy.spelled('key', key)], ARRAY[payload::text], stream))[1]
$$;
COMMENT ON FUNCTION @extschema@.ingest_once(anycompatible, anyelement, text) IS
    'Inserts the event on its shard, unless the stream has seen its key. True if it did.';

CREATE FUNCTION @extschema@.sharded_incr_batch(
    products anycompatiblearray, request_ids text, amounts bigint[] DEFAULT NULL,
    counter text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.incr(
        advisory_ingest_proxy.all_spelled('products', products), request_ids::text[], amounts, counter)
$$;
COMMENT ON FUNCTION @extschema@.sharded_incr_batch(anycompatiblearray, text, bigint[], text) IS
    'Adds each amount once, on its product''s shard. One answer for each, in input order.';

CREATE FUNCTION @extschema@.sharded_incr_batch(
    products anycompatiblearray, request_ids anyarray, amounts bigint[] DEFAULT NULL,
    counter text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.incr(
        advisory_ingest_proxy.all_spelled('products', products),
        advisory_ingest_proxy.all_spelled('request_ids', request_ids), amounts, counter)
$$;
COMMENT ON FUNCTION @extschema@.sharded_incr_batch(anycompatiblearray, anyarray, bigint[], text) IS
    'Adds each amount once, on its product''s shard. One answer for each, in input order.';

CREATE FUNCTION @extschema@.sharded_incr(
    product anycompatible, request_id text, amount bigint DEFAULT 1, counter text DEFAULT 'default')
    RETURNS boolean LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT (advisory_ingest_proxy.incr(
        ARRAY[advisory_ingest_proxy.spelled('product', product)], ARRAY[request_id], ARRAY[amount], counter))[1]
$$;
COMMENT ON FUNCTION @extschema@.sharded_incr(anycompatible, text, bigint, text) IS
    'Adds the amount once per product and request id, on the product''s shard.';

CREATE FUNCTION @extschema@.sharded_incr(
    product anycompatible, request_id anyelement, amount bigint DEFAULT 1, counter text DEFAULT 'default')
    RETURNS boolean LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT (advisory_ingest_proxy.incr(
        ARRAY[advisory_ingest_proxy.spelled('product', product)],
        ARRAY[advisory_ingest_proxy.spelled('request_id', request_id)], ARRAY[amount], counter))[1]
$$;
COMMENT ON FUNCTION @extschema@.sharded_incr(anycompatible, anyelement, bigint, text) IS
    'Adds the amount once per product and request id, on the product''s shard.';

CREATE FUNCTION @extschema@.sharded_value(product anycompatible, counter text DEFAULT 'default')
    RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    spelling CONSTANT text := advisory_ingest_proxy.spelled('product', product);
BEGIN
    RETURN advisory_ingest_proxy.shard_value(
        advisory_ingest_proxy.route_hash(spelling), spelling, counter);
END
$$;
COMMENT ON FUNCTION @extschema@.sharded_value(anycompatible, text) IS
    'A product''s total, from its shard.';

CREATE FUNCTION @extschema@.sharded_take(
    product anycompatible, request_id text, amount bigint DEFAULT 1, counter text DEFAULT 'default',
    hold interval DEFAULT NULL)
    RETURNS text LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.shard_take(
        advisory_ingest_proxy.route_hash(spelling), spelling, request_id, amount, counter, hold)
    FROM advisory_ingest_proxy.spelled('product', product) spelling
$$;
COMMENT ON FUNCTION @extschema@.sharded_take(anycompatible, text, bigint, text, interval) IS
    'Takes units of a bounded counter, on the product''s shard.';

CREATE FUNCTION @extschema@.sharded_take(
    product anycompatible, request_id anyelement, amount bigint DEFAULT 1, counter text DEFAULT 'default',
    hold interval DEFAULT NULL)
    RETURNS text LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.shard_take(
        advisory_ingest_proxy.route_hash(spelling), spelling,
        advisory_ingest_proxy.spelled('request_id', request_id), amount, counter, hold)
    FROM advisory_ingest_proxy.spelled('product', product) spelling
$$;
COMMENT ON FUNCTION @extschema@.sharded_take(anycompatible, anyelement, bigint, text, interval) IS
    'Takes units of a bounded counter, on the product''s shard.';

CREATE FUNCTION @extschema@.sharded_confirm(
    product anycompatible, request_id text, counter text DEFAULT 'default')
    RETURNS text LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.shard_confirm(
        advisory_ingest_proxy.route_hash(spelling), spelling, request_id, counter)
    FROM advisory_ingest_proxy.spelled('product', product) spelling
$$;
COMMENT ON FUNCTION @extschema@.sharded_confirm(anycompatible, text, text) IS
    'Makes a hold a take, on the product''s shard.';

CREATE FUNCTION @extschema@.sharded_confirm(
    product anycompatible, request_id anyelement, counter text DEFAULT 'default')
    RETURNS text LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.shard_confirm(
        advisory_ingest_proxy.route_hash(spelling), spelling,
        advisory_ingest_proxy.spelled('request_id', request_id), counter)
    FROM advisory_ingest_proxy.spelled('product', product) spelling
$$;
COMMENT ON FUNCTION @extschema@.sharded_confirm(anycompatible, anyelement, text) IS
    'Makes a hold a take, on the product''s shard.';

CREATE FUNCTION @extschema@.sharded_release(
    product anycompatible, request_id text, counter text DEFAULT 'default', keep bigint DEFAULT 0)
    RETURNS bigint LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.shard_release(
        advisory_ingest_proxy.route_hash(spelling), spelling, request_id, counter, keep)
    FROM advisory_ingest_proxy.spelled('product', product) spelling
$$;
COMMENT ON FUNCTION @extschema@.sharded_release(anycompatible, text, text, bigint) IS
    'Gives back all but "keep" units of a take, on the product''s shard.';

CREATE FUNCTION @extschema@.sharded_release(
    product anycompatible, request_id anyelement, counter text DEFAULT 'default', keep bigint DEFAULT 0)
    RETURNS bigint LANGUAGE sql SUPPORT advisory_ingest_proxy.check_call_position
    SET search_path = pg_catalog, pg_temp AS $$
    SELECT advisory_ingest_proxy.shard_release(
        advisory_ingest_proxy.route_hash(spelling), spelling,
        advisory_ingest_proxy.spelled('request_id', request_id), counter, keep)
    FROM advisory_ingest_proxy.spelled('product', product) spelling
$$;
COMMENT ON FUNCTION @extschema@.sharded_release(anycompatible, anyelement, text, bigint) IS
    'Gives back all but "keep" units of a take, on the product''s shard.';
