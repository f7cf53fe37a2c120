-- Streams into tables of every ordinary kind.
BEGIN;
SELECT no_plan();

-- Partitions, with rows already in them
CREATE TABLE parted (id int, day date NOT NULL DEFAULT '2027-01-01', body jsonb) PARTITION BY RANGE (day);
CREATE TABLE january PARTITION OF parted FOR VALUES FROM ('2027-01-01') TO ('2027-02-01');
CREATE TABLE february (body jsonb, gone int, day date NOT NULL, id int);
ALTER TABLE february DROP gone;
ALTER TABLE parted ATTACH PARTITION february FOR VALUES FROM ('2027-02-01') TO ('2027-03-01');
INSERT INTO parted VALUES (1, '2027-01-05'), (2, '2027-02-05'), (2, '2027-02-06'), (NULL, '2027-02-07'),
                          (9, '2027-01-09');
DELETE FROM parted WHERE id = 9;
SELECT advisory_ingest.create_stream('parted', 'parted', '{id}', 'body');
SELECT is(ingest_batch(ARRAY[1, 2, 9], '{1,2,9}', 'parted'), '{f,f,t}', 'learns the live rows of every partition');
SELECT is(ingest_rows('[{"id":3,"day":"2027-01-03"},{"id":3,"day":"2027-02-03"},{"id":4,"day":"2027-02-04"}]',
                      'parted'), '{t,f,t}', 'a key is one key over all partitions');
SELECT throws_ok($$SELECT ingest_rows('[{"id":5,"day":"2027-03-01"}]', 'parted')$$, '23514');
CREATE TABLE march PARTITION OF parted FOR VALUES FROM ('2027-03-01') TO ('2027-04-01');
SELECT is(ingest_rows('[{"id":5,"day":"2027-03-01"}]', 'parted'), '{t}', 'a later partition');
DROP TABLE january;
DELETE FROM parted WHERE id = 4;
TRUNCATE march;
SELECT is(claim_batch(ARRAY[1, 3, 4, 5], 'parted'), '{f,f,f,f}', 'keys outlive their rows');
INSERT INTO parted VALUES (6, '2027-02-06');
SELECT ok(claim_once(6, 'parted'), 'a plain INSERT is not seen');

CREATE TABLE parent (k text);
CREATE TABLE child (extra int) INHERITS (parent);
INSERT INTO child VALUES ('inherited', 1);
SELECT advisory_ingest.create_stream('parent', 'parent', '{k}');
SELECT ok(NOT claim_once('inherited', 'parent'), 'learns the rows of a child table');

-- Columns that the table fills
CREATE TABLE filled (
    id bigint GENERATED ALWAYS AS IDENTITY, turn serial, k text, body json,
    size int GENERATED ALWAYS AS (length(k)) STORED, source text NOT NULL DEFAULT 'web');
SELECT advisory_ingest.create_stream('filled', 'filled', '{k}', 'body');
SELECT is(ingest_batch(ARRAY['zz', 'a', 'zz', 'mmm'], ARRAY['{"b":1,  "a":2}', NULL, '3', '4'], 'filled'),
          '{t,t,f,t}');
SELECT ok(NOT ingest_once('a', '5', 'filled'));
SELECT ok(ingest_once('b', '6', 'filled'));
SELECT results_eq('SELECT id::int, turn, k, body::text, size, source FROM filled ORDER BY id',
    $$VALUES (1, 1, 'zz', '{"b":1,  "a":2}', 2, 'web'), (2, 2, 'a', NULL, 1, 'web'),
             (3, 3, 'mmm', '4', 3, 'web'), (4, 4, 'b', '6', 1, 'web')$$,
    'input order; the first of equal keys wins; a duplicate draws no number; json stays as sent');
SELECT ok(true = ALL (ingest_batch(array_agg('n' || i), array_agg(i::text), 'filled')))
FROM generate_series(1, 5000) i;
SELECT is_empty($$SELECT FROM filled WHERE k LIKE 'n%' AND k <> 'n' || id - 4$$, 'a large batch keeps its order');

-- Constraints
CREATE TABLE owners (id int PRIMARY KEY);
INSERT INTO owners VALUES (1);
CREATE TABLE strict (k int, amount int NOT NULL DEFAULT 1 CHECK (amount > 0), owner int REFERENCES owners,
                     email text UNIQUE);
SELECT advisory_ingest.create_stream('strict', 'strict', '{k}');
SELECT throws_ok(format($$SELECT ingest_rows('[{"k":1,"email":"a"},{"k":2,%s}]', 'strict')$$, field), state,
                 NULL, field || ' fails its batch')
FROM (VALUES ('"amount":0', '23514'), ('"amount":null', '23502'), ('"owner":2', '23503'),
             ('"email":"a"', '23505')) bad (field, state);
SELECT is(ingest_rows('[{"k":1,"email":"a"},{"k":2,"owner":1}]', 'strict'), '{t,t}', 'and uses up no key');

-- A unique index on the key
CREATE TABLE indexed (k text PRIMARY KEY, email text UNIQUE);
SELECT advisory_ingest.create_stream('indexed', 'indexed', '{k}');
SELECT is(ingest_rows('[{"k":"a","email":"a"},{"k":"b"}]', 'indexed'), '{t,t}');
SELECT is(advisory_ingest.forget(ARRAY['a', 'b'], 'indexed'), 2::bigint);
INSERT INTO indexed VALUES ('plain');
SELECT is(ingest_rows('[{"k":"c"},{"k":"a"},{"k":"plain"},{"k":"d"}]', 'indexed'), '{t,f,f,t}',
          'a key that only the table holds is false');
SELECT ok(NOT ingest_once('b', NULL, 'indexed'), 'in a single call too');
SELECT throws_ok($$SELECT ingest_rows('[{"k":"e","email":"a"}]', 'indexed')$$, '23505', NULL,
                 'another index''s violation is not swallowed');
SELECT ok(ingest_once('e', NULL, 'indexed'));

CREATE TABLE by_day (k int, day int, PRIMARY KEY (day, k)) PARTITION BY LIST (day);
CREATE TABLE day_1 PARTITION OF by_day FOR VALUES IN (1);
SELECT advisory_ingest.create_stream('by_day', 'by_day', '{k}');
INSERT INTO by_day VALUES (1, 1);
SELECT is(ingest_rows('[{"k":1,"day":1},{"k":2,"day":1}]', 'by_day'), '{f,t}',
          'a primary key that includes the partition column');

-- Triggers
CREATE TABLE watched (k int, note text);
CREATE TABLE seen (keys int[]);
CREATE FUNCTION annotate() RETURNS trigger LANGUAGE plpgsql AS
    $$BEGIN NEW.note := 'noted'; RETURN CASE WHEN NEW.k <> 13 THEN NEW END; END$$;
CREATE FUNCTION record_statement() RETURNS trigger LANGUAGE plpgsql AS
    $$BEGIN INSERT INTO seen SELECT array_agg(k) FROM arrived; RETURN NULL; END$$;
CREATE TRIGGER annotate BEFORE INSERT ON watched FOR EACH ROW EXECUTE FUNCTION annotate();
CREATE TRIGGER record AFTER INSERT ON watched REFERENCING NEW TABLE AS arrived
    FOR EACH STATEMENT EXECUTE FUNCTION record_statement();
SELECT advisory_ingest.create_stream('watched', 'watched', '{k}');
SELECT is(ingest_rows('[{"k":3},{"k":1,"note":"x"},{"k":3},{"k":13},{"k":2}]', 'watched'), '{t,t,f,t,t}',
          'an event that a trigger drops counts as handled');
SELECT results_eq('TABLE seen', $$VALUES ('{3,1,2}'::int[])$$, 'one statement, in input order');
SELECT is_empty($$SELECT FROM watched WHERE note IS DISTINCT FROM 'noted'$$, 'row triggers run');

CREATE TABLE chain (k int);
CREATE FUNCTION ingest_next() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM ingest_batch(ARRAY[NEW.k, NEW.k / 2, NEW.k / 3], '{NULL,NULL,NULL}', 'chain');
    -- Makes the connection load the stream again while the outer call still uses it.
    PERFORM advisory_ingest.alter_stream('chain', remember => NEW.k * interval '1 day' + '1 day');
    RETURN NULL;
END
$$;
CREATE TRIGGER next AFTER INSERT ON chain FOR EACH ROW EXECUTE FUNCTION ingest_next();
SELECT advisory_ingest.create_stream('chain', 'chain', '{k}');
SELECT is(ingest_rows('[{"k":12},{"k":6}]', 'chain'), '{t,t}');
SELECT bag_eq('TABLE chain', ARRAY[12, 6, 4, 3, 2, 1, 0], 'a trigger may call the same stream');

-- Names
CREATE SCHEMA "Odd ""schema""";
CREATE TABLE "Odd ""schema"""."input_rows; --" ("select" text UNIQUE, "Pay, load" jsonb, "%s $1" int);
SELECT advisory_ingest.create_stream('Ünï "quoted" %s''', '"Odd ""schema"""."input_rows; --"',
                                     ARRAY['select'], 'Pay, load', on_error => 'reject');
SELECT is(ingest_rows('[{"select":"a","%s $1":1},{"select":"a"},{"select":"b","%s $1":"x"},{"select":"c"}]',
                      'Ünï "quoted" %s'''), '{t,f,NULL,t}', 'names that need quoting');
SELECT lives_ok($$SELECT advisory_ingest.drop_stream('Ünï "quoted" %s''')$$);
SELECT is(count(*), 2::bigint, 'drop_stream leaves the rows') FROM "Odd ""schema"""."input_rows; --";

-- Calls that do not suit the stream
SELECT throws_ok($$SELECT ingest_once(7, '{"amount":1}', 'strict')$$, '55000', NULL,
                 'a payload with nowhere to go is not dropped');
SELECT advisory_ingest.create_stream('bare');
SELECT throws_ok($$SELECT ingest_once('k', '{}', 'bare')$$, '55000');
SELECT throws_ok($$SELECT ingest_rows('[{"k":1}]', 'bare')$$, '55000');

SELECT * FROM finish();
ROLLBACK;
