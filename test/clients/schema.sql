-- What the client programs work on, beside the default stream and the default counter.

CREATE TABLE orders (id uuid NOT NULL, total numeric, note text DEFAULT 'none');
SELECT advisory_ingest.create_stream('orders', 'orders', key => '{id}');

CREATE TABLE readings (site text, number bigint, payload jsonb);
SELECT advisory_ingest.create_stream('readings', 'readings', '{site,number}', 'payload');

SELECT advisory_ingest.create_stream('webhooks', key_type => 'uuid', on_mismatch => 'error');
SELECT advisory_ingest.create_stream('offsets', key_type => 'bigint');

CREATE TABLE users (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, nick_name text);
CREATE INDEX users_nick_idx ON users (nick_name);
SELECT advisory_ingest.guard_unique('users_nick_idx');

SELECT advisory_ingest.create_counter('stock', 'bigint', 'uuid', bounded => true);
