-- The everyday functions of counters. Where there are two forms, the one that takes text gets the
-- request ids that a driver sends without a type, and the other gets the rest.

CREATE FUNCTION @extschema@.sharded_incr(
    product anycompatible, request_id text, amount bigint DEFAULT 1,
    counter text DEFAULT 'default')
    RETURNS boolean LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_incr(anycompatible, text, bigint, text) IS
    'Adds the amount once for each product and request id. True if it did.';
CREATE FUNCTION @extschema@.sharded_incr(
    product anycompatible, request_id anyelement, amount bigint DEFAULT 1,
    counter text DEFAULT 'default')
    RETURNS boolean LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_incr(anycompatible, anyelement, bigint, text) IS
    'Adds the amount once for each product and request id. True if it did.';

CREATE FUNCTION @extschema@.sharded_incr_batch(
    products anycompatiblearray, request_ids text, amounts bigint[] DEFAULT NULL,
    counter text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_incr_batch(anycompatiblearray, text, bigint[], text) IS
    'Adds the amounts of the requests that are new. One answer for each.';
CREATE FUNCTION @extschema@.sharded_incr_batch(
    products anycompatiblearray, request_ids anyarray, amounts bigint[] DEFAULT NULL,
    counter text DEFAULT 'default')
    RETURNS boolean[] LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_incr_batch(anycompatiblearray, anyarray, bigint[], text) IS
    'Adds the amounts of the requests that are new. One answer for each.';

CREATE FUNCTION @extschema@.sharded_take(
    product anycompatible, request_id text, amount bigint DEFAULT 1,
    counter text DEFAULT 'default', hold interval DEFAULT NULL)
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_take(anycompatible, text, bigint, text, interval) IS
    'Takes units from a bounded counter, once: taken, already_taken, released, expired or refused.';
CREATE FUNCTION @extschema@.sharded_take(
    product anycompatible, request_id anyelement, amount bigint DEFAULT 1,
    counter text DEFAULT 'default', hold interval DEFAULT NULL)
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_take(anycompatible, anyelement, bigint, text, interval) IS
    'Takes units from a bounded counter, once: taken, already_taken, released, expired or refused.';

CREATE FUNCTION @extschema@.sharded_take_all(
    products anycompatiblearray, request_id text, amounts bigint[] DEFAULT NULL,
    counter text DEFAULT 'default', hold interval DEFAULT NULL)
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_take_all(anycompatiblearray, text, bigint[], text, interval) IS
    'Takes a whole cart or nothing, once: taken, already_taken, released, expired or refused.';
CREATE FUNCTION @extschema@.sharded_take_all(
    products anycompatiblearray, request_id anyelement, amounts bigint[] DEFAULT NULL,
    counter text DEFAULT 'default', hold interval DEFAULT NULL)
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_take_all(anycompatiblearray, anyelement, bigint[], text, interval) IS
    'Takes a whole cart or nothing, once: taken, already_taken, released, expired or refused.';

CREATE FUNCTION @extschema@.sharded_confirm(
    product anycompatible, request_id text, counter text DEFAULT 'default')
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_confirm(anycompatible, text, text) IS
    'Makes a hold a take: confirmed, expired, released or unknown.';
CREATE FUNCTION @extschema@.sharded_confirm(
    product anycompatible, request_id anyelement, counter text DEFAULT 'default')
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_confirm(anycompatible, anyelement, text) IS
    'Makes a hold a take: confirmed, expired, released or unknown.';

CREATE FUNCTION @extschema@.sharded_confirm_all(
    products anycompatiblearray, request_id text, counter text DEFAULT 'default')
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_confirm_all(anycompatiblearray, text, text) IS
    'Makes all holds of a cart takes, or none: confirmed, expired, released or unknown.';
CREATE FUNCTION @extschema@.sharded_confirm_all(
    products anycompatiblearray, request_id anyelement, counter text DEFAULT 'default')
    RETURNS text LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_confirm_all(anycompatiblearray, anyelement, text) IS
    'Makes all holds of a cart takes, or none: confirmed, expired, released or unknown.';

CREATE FUNCTION @extschema@.sharded_release(
    product anycompatible, request_id text, counter text DEFAULT 'default', keep bigint DEFAULT 0)
    RETURNS bigint LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_release(anycompatible, text, text, bigint) IS
    'Gives back all but "keep" units of a take, once, and returns how many.';
CREATE FUNCTION @extschema@.sharded_release(
    product anycompatible, request_id anyelement, counter text DEFAULT 'default', keep bigint DEFAULT 0)
    RETURNS bigint LANGUAGE c SUPPORT advisory_ingest.check_call_position AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_release(anycompatible, anyelement, text, bigint) IS
    'Gives back all but "keep" units of a take, once, and returns how many.';

-- Volatile, so that it sees an increment made earlier in the same statement.
CREATE FUNCTION @extschema@.sharded_value(product anycompatible, counter text DEFAULT 'default')
    RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.sharded_value(anycompatible, text) IS 'The exact total of a product.';

CREATE FUNCTION advisory_ingest.drop_products(products anycompatiblearray, counter text DEFAULT 'default')
    RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'counter_drop_products';
COMMENT ON FUNCTION advisory_ingest.drop_products IS
    'Deletes the totals of products, and returns how many had one. For the counter''s owner.';

CREATE PROCEDURE advisory_ingest.compact_counter(name text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'counter_compact';
COMMENT ON PROCEDURE advisory_ingest.compact_counter IS
    'Folds each product''s shards into one row, without blocking writers. For the counter''s owner.';
