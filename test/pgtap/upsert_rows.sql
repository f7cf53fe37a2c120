BEGIN;
SELECT no_plan();
SET client_min_messages = warning;

-- The outcome and the stored row of each object.
CREATE FUNCTION send(template anyelement, objects text, newer text = 'v', index regclass = NULL)
RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(outcome || stored::text, ' ') FROM upsert_rows(template, objects, newer, index)
$$;

CREATE TABLE indexed (k text UNIQUE, v int, part int DEFAULT 1, note text DEFAULT 'none' CHECK (note <> 'bad'));
CREATE TABLE guarded (LIKE indexed INCLUDING DEFAULTS INCLUDING CONSTRAINTS);
CREATE TABLE listed (LIKE guarded INCLUDING ALL) PARTITION BY LIST (part);
CREATE TABLE listed_1 PARTITION OF listed FOR VALUES IN (1);
CREATE TABLE listed_2 (gone int, note text, part int, v int, k text, CONSTRAINT indexed_note_check CHECK (note <> 'bad'));
ALTER TABLE listed_2 DROP gone;
ALTER TABLE listed ATTACH PARTITION listed_2 FOR VALUES IN (2);
CREATE TABLE listed_rest PARTITION OF listed DEFAULT;
CREATE TABLE nested (LIKE guarded INCLUDING ALL) PARTITION BY RANGE ((part * 10));
CREATE TABLE nested_low PARTITION OF nested FOR VALUES FROM (0) TO (20);
CREATE TABLE nested_high PARTITION OF nested DEFAULT PARTITION BY HASH (part, note);
CREATE TABLE nested_high_0 PARTITION OF nested_high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE nested_high_1 PARTITION OF nested_high FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE hashed (LIKE indexed INCLUDING ALL) PARTITION BY HASH (k);
CREATE TABLE hashed_0 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE hashed_1 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE INDEX guarded_k ON guarded (k);
CREATE INDEX listed_k ON listed (k);
CREATE INDEX nested_k ON nested (k);
SELECT advisory_ingest.guard_unique('guarded_k'), advisory_ingest.guard_unique('listed_k', 'skip'),
       advisory_ingest.guard_unique('nested_k');

CREATE TABLE fired (n serial, what text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO fired (what) VALUES (concat_ws(':', TG_OP, coalesce(NEW.k, 'statement'), OLD.v, NEW.v));
    RETURN NULL;
END $$;
CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.note = 'skip' THEN
        RETURN NULL;
    ELSIF NEW.note = 'rename' THEN
        NEW.k := upper(NEW.k);
    ELSIF NEW.note LIKE 'run %' AND TG_WHEN = 'AFTER' AND pg_trigger_depth() = 1 THEN
        EXECUTE format(substr(NEW.note, 5), coalesce(pg_partition_root(TG_RELID), TG_RELID));
    END IF;
    RETURN NEW;
END $$;

CREATE FUNCTION check_table(t anyelement) RETURNS SETOF text LANGUAGE plpgsql AS $f$
DECLARE
    tab CONSTANT regclass := pg_typeof(t)::text;
    large CONSTANT text := (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 500) i);
    versions CONSTANT text := format('SELECT k, ctid::text AS place, xmax::text AS locker FROM %s ORDER BY k', tab);
BEGIN
    RETURN NEXT is(send(t, '[{"k": "b", "v": 5, "note": "x"}, {"k": "a", "v": 5}]'),
                   'inserted(b,5,1,x) inserted(a,5,1,none)', tab::text);
    RETURN NEXT is(send(t, '[{"k": "c", "v": 1}, {"k": "b", "v": 6}, {"k": "a", "v": 5, "note": "same"}, {"k": "a", "v": 4}]'),
                   'inserted(c,1,1,none) updated(b,6,1,x) kept(a,5,1,none) kept(a,5,1,none)', 'absent fields stay');
    RETURN NEXT is(send(t, '[{"k": "a", "v": 6, "part": 2}, {"k": "b", "v": 7, "note": null}, {"k": "c", "v": 2, "part": null}]'),
                   'updated(a,6,2,none) updated(b,7,1,) updated(c,2,,none)', 'differing fields, and moves');
    RETURN NEXT is(send(t, '[{"k": "a", "v": 7, "part": 3, "note": null}, {"k": "c", "v": 3}, {"k": "a", "v": 8, "part": 1}]'),
                   'updated(a,7,3,) updated(c,3,,none) updated(a,8,1,)');
    RETURN NEXT is(send(t, '[{"k": "d", "v": 2}, {"k": "d", "v": 1}, {"k": "d", "v": 4, "note": "x"}, {"k": "b", "v": 1},
                             {"k": "d", "v": 3}, {"k": "d", "v": 5, "part": 2}, {"k": "b", "v": 8}, {"k": "d", "v": 5}]'),
                   'inserted(d,2,1,none) kept(d,2,1,none) updated(d,4,1,x) kept(b,7,1,) '
                   'kept(d,4,1,x) updated(d,5,2,x) updated(b,8,1,) kept(d,5,2,x)', 'equal keys apply in input order');
    RETURN NEXT is(send(t, '[{"k": "d", "v": 1}, {"k": "d", "v": null}, {"k": "d"}]', NULL),
                   'updated(d,1,2,x) updated(d,,2,x) updated(d,,2,x)', 'with no version, the last wins');
    RETURN NEXT is(send(t, '{"k": "d", "v": -9}'), 'updated(d,-9,2,x)', 'a row with no version is older');
    RETURN NEXT ok(send(t, format('[{"k": "e", "v": 1, "note": "%s"}, {"k": "e", "v": 2}, {"k": "e", "v": 0}]', large))
                   = format('inserted(e,1,1,%s) updated(e,2,1,%1$s) kept(e,2,1,%1$s)', large), 'a toasted value');

    EXECUTE format('CREATE TRIGGER each_row AFTER INSERT OR UPDATE ON %1$s FOR EACH ROW EXECUTE FUNCTION note();
                    CREATE TRIGGER each_statement AFTER INSERT OR UPDATE ON %1$s EXECUTE FUNCTION note();
                    TRUNCATE fired; CREATE TEMP TABLE earlier AS ', tab) || versions;
    RETURN NEXT is(send(t, '[{"k": "a", "v": 8}, {"k": "b", "v": 1, "note": "bad"}]'), 'kept(a,8,1,) kept(b,8,1,)');
    RETURN NEXT results_eq(versions, 'TABLE earlier', 'a kept row is neither written nor locked');
    RETURN NEXT is_empty('TABLE fired', 'and fires nothing');
    RETURN NEXT throws_ok(format($$SELECT send(NULL::%s, '[{"k": "f", "v": 1}, {"k": "b", "v": 9, "note": "bad"}]')$$, tab), '23514');
    RETURN NEXT results_eq(format('SELECT k, place FROM (%s) v', versions), 'SELECT k, place FROM earlier', 'an error changes nothing');
    PERFORM send(t, '[{"k": "b", "v": 9}, {"k": "a", "v": 9}, {"k": "a", "v": 10}, {"k": "f", "v": 1}]');
    RETURN NEXT is(string_agg(what, ' ' ORDER BY n),
                   'INSERT:f:1 INSERT:statement UPDATE:a:8:9 UPDATE:b:8:9 UPDATE:statement UPDATE:a:9:10 UPDATE:statement')
    FROM fired;
    DROP TABLE earlier;

    EXECUTE format('CREATE TRIGGER early BEFORE UPDATE ON %1$s FOR EACH ROW EXECUTE FUNCTION meddle();
                    CREATE TRIGGER late AFTER INSERT OR UPDATE ON %1$s FOR EACH ROW EXECUTE FUNCTION meddle()', tab);
    RETURN NEXT is(send(t, '[{"k": "a", "v": 20, "note": "skip"}, {"k": "a", "v": 11}, {"k": "b", "v": 11, "note": "y"}]'),
                   'kept(a,10,1,) updated(a,11,1,) updated(b,11,1,y)', 'a trigger skips an update');
    RETURN NEXT is(send(t, '[{"k": "f", "v": 2, "note": "rename"}, {"k": "f", "v": 1}]'),
                   'updated(F,2,1,rename) inserted(f,1,1,none)', 'or changes the key');
    RETURN NEXT matches(send(t, $$[{"k": "a", "v": 12}, {"k": "b", "v": 12}, {"k": "f", "v": 12},
        {"k": "z", "v": 1, "note": "run UPDATE %1$s SET v = v + 1 WHERE k IN ('a', 'f'); DELETE FROM %1$s WHERE k = 'b'"}]$$),
        '^kept\(a,12,1,\) inserted\(b,12,1,none\) updated\(f,12,1,none\) inserted', 'or rows that await their update');
END $f$;
SELECT check_table(NULL::indexed);
SELECT check_table(NULL::guarded);
SELECT check_table(NULL::listed);
SELECT check_table(NULL::nested);
SELECT check_table(NULL::hashed);

SELECT throws_ok($$SELECT send(NULL::listed, '[{"k": "d", "v": 50}, {"k": "zz", "v": 1, "note": "run TRUNCATE listed_2"}]')$$,
                 '55006', NULL, 'a trigger cannot give a locked row''s place to another');

-- Bad input
CREATE TABLE odd (id int GENERATED ALWAYS AS IDENTITY, k text UNIQUE, v int, spot point, spots point[], doc json,
                  twice int GENERATED ALWAYS AS (v * 2) STORED);
CREATE TABLE keyless (k text, v int);
CREATE TABLE ruled (k text UNIQUE, v int);
CREATE RULE never AS ON UPDATE TO ruled DO INSTEAD NOTHING;
CREATE VIEW a_view AS TABLE odd;
SELECT is(send(NULL::odd, '[{"k": "a", "v": 1}, {"k": "a", "v": 2}, {"k": "a", "v": 0}, {"k": "b", "v": 1}]'),
          'inserted(1,a,1,,,,2) updated(1,a,2,,,,4) kept(1,a,2,,,,4) inserted(2,b,1,,,,2)', 'only inserts draw ids');
SELECT throws_ok('SELECT upsert_rows(' || call || ')', code, NULL, call) FROM (VALUES
    ($$NULL::odd, '[{"k": "q", "v": 1}, {"k": "r"}]', 'v'$$, '22004'),
    ($$NULL::odd, '{"k": "a", "v": null}', 'v'$$, '22004'),
    ($$NULL::odd, '{"v": 1}', 'v'$$, '22004'),
    ($$NULL::odd, NULL::jsonb, 'v'$$, '22004'),
    ($$NULL::odd, '[]', 'typo'$$, '42703'),
    ($$NULL::odd, '[]', ''$$, '42703'),
    ($$NULL::odd, '[]', 'ctid'$$, '42703'),
    ($$NULL::odd, '[]', repeat('v', 500)$$, '42703'),
    ($$NULL::odd, '[]', 'spot'$$, '42883'),
    ($$NULL::odd, '[]', 'spots'$$, '42883'),
    ($$NULL::odd, '[]', 'doc'$$, '42883'),
    ($$NULL::odd, '[]', 'twice'$$, '428C9'),
    ($$NULL::odd, '[]', 'id'$$, '428C9'),
    ($$NULL::odd, '{"k": "a", "v": 0, "twice": 0}', 'v'$$, '428C9'),
    ($$NULL::odd, '{"k": "a", "v": 0, "id": 1}', 'v'$$, '428C9'),
    ($$NULL::odd, '{"k": "a", "v": "x"}', 'v'$$, '22P02'),
    ($$NULL::odd, '{"k": "a", "typo": 1}'$$, '42703'),
    ($$NULL::odd, '[7]'$$, '22023'),
    ($$NULL::odd, '[]', index => 'guarded_k'$$, '42809'),
    ($$NULL::a_view, '[]'$$, '42809'),
    ($$1, '[]'$$, '42809'),
    ($$NULL::keyless, '[]'$$, '42704'),
    ($$NULL::ruled, '[]'$$, '0A000')
) AS cases (call, code);
SELECT throws_like($$SELECT send(NULL::odd, '[{"k": "q", "v": 1}, {"k": "r"}]')$$, 'the version of %"rows" at position 2%');
SELECT is(currval('odd_id_seq'), 2::bigint, 'bad input is refused before any write');
SELECT is_empty($$SELECT upsert_rows(NULL::odd, '[]', 'v')$$);

-- Forms of input
SELECT is(outcome, 'kept') FROM upsert_rows(NULL::odd, '{"k": "a", "v": 2}'::jsonb, 'v');
SELECT is(outcome, 'kept') FROM upsert_rows(NULL::odd, '{"K": "a", "V": 2.0}'::json, 'v');
SELECT is(outcome, 'kept') FROM upsert_rows(NULL::odd, ARRAY['{"k": "a", "v": "2"}'], 'v');
SELECT is(array_agg(outcome), '{kept,updated}')
FROM upsert_rows(NULL::odd, E'{"k": "a", "v": 2}\r\n\r\n{"k": "a", "v": 10}\r\n'::bytea, 'v');

-- Keys
CREATE TABLE by_id (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, at timestamptz);
INSERT INTO by_id (at) VALUES ('2022-03-26 18:41:47+00');
SELECT is(array_agg(outcome), '{kept,kept,updated}', 'the id is the key where there is no other')
FROM upsert_rows(NULL::by_id, '[{"id": 1, "at": 1648320107}, {"id": 1, "at": "2022-03-26T19:00:00+01:00"},
                                {"id": 1, "at": 1648320107001}]', 'at');
SELECT throws_ok($$SELECT upsert_rows(NULL::by_id, '{"id": 2, "at": 1648320107}', 'at')$$, '428C9');
SELECT is(outcome, 'kept', 'such an id is never written') FROM upsert_rows(NULL::by_id, '{"id": 1}');
SELECT throws_ok($$SELECT get_or_create(NULL::by_id, '{"id": 1}')$$, '42704');

CREATE TABLE "Odd ""name" (input int DEFAULT 1, target text, in_scope boolean DEFAULT true, "V 1" text COLLATE "C", position int UNIQUE);
CREATE UNIQUE INDEX folded ON "Odd ""name" (input, lower(target)) NULLS NOT DISTINCT WHERE in_scope;
CREATE TABLE heir () INHERITS ("Odd ""name");
INSERT INTO heir VALUES (1, 'ann', true, 'A', 0);
SELECT throws_ok($$SELECT upsert_rows(NULL::"Odd ""name", '[]')$$, '42P08');
SELECT is(send(NULL::"Odd ""name", '[{"target": "ann", "V 1": "B"}, {"target": "ANN", "V 1": "a", "position": 1},
               {"target": "Ann", "V 1": "Z"}, {"V 1": "a"}, {"target": null, "V 1": "b"}]', 'V 1', 'folded'),
          'inserted(1,ann,t,B,) updated(1,ANN,t,a,1) kept(1,ANN,t,a,1) inserted(1,,t,a,) updated(1,,t,b,)',
          'expressions, predicates, nulls, collations and names');
SELECT is(send(NULL::"Odd ""name", '[{}]', NULL, 'folded'), 'kept(1,,t,b,)', 'an object with nothing to write');
SELECT results_eq('SELECT target, "V 1"::text COLLATE "default" FROM heir', $$VALUES ('ann', 'A')$$);
SELECT throws_ok($$SELECT upsert_rows(NULL::"Odd ""name", '{"position": 1}', index => 'folded')$$, '23505');

CREATE TABLE twins (id int PRIMARY KEY, k text, v int);
INSERT INTO twins VALUES (2, 'a', 1), (1, 'a', 1), (3, 'a', 1);
CREATE INDEX twins_k ON twins (k);
SELECT advisory_ingest.guard_unique('twins_k');
SELECT is(send(NULL::twins, '[{"k": "a", "v": 2}, {"k": "a", "v": 3}]'), 'updated(1,a,2) updated(1,a,3)',
          'of old duplicates, the one that the clean-up keeps');

-- Partitions with a collation of their own, and with bounds that change
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE TABLE deep (k int, v int, mood mood, name varchar(9)) PARTITION BY LIST (mood);
CREATE TABLE deep_sad PARTITION OF deep FOR VALUES IN ('sad') PARTITION BY RANGE (name COLLATE "C");
CREATE TABLE deep_upper PARTITION OF deep_sad FOR VALUES FROM ('A') TO ('a');
CREATE TABLE deep_glad PARTITION OF deep FOR VALUES IN ('glad') PARTITION BY HASH (mood, name);
CREATE TABLE deep_all PARTITION OF deep_glad FOR VALUES WITH (MODULUS 1, REMAINDER 0) PARTITION BY LIST (v);
CREATE TABLE deep_any PARTITION OF deep_all DEFAULT;
CREATE TABLE deep_none PARTITION OF deep FOR VALUES IN (NULL) PARTITION BY LIST (k);
CREATE TABLE deep_some PARTITION OF deep_none FOR VALUES IN (3);
CREATE INDEX deep_k ON deep (k);
SELECT advisory_ingest.guard_unique('deep_k');
INSERT INTO deep VALUES (1, 1, 'sad', 'Z'), (2, 1, 'glad', 'x'), (3, 1, NULL, NULL);
SELECT is(send(NULL::deep, '[{"k": 1, "v": 2}, {"k": 2, "v": 2}, {"k": 3, "v": 2}]'),
          'updated(1,2,sad,Z) updated(2,2,glad,x) updated(3,2,,)');
ALTER TABLE deep_none DETACH PARTITION deep_some;
ALTER TABLE deep_none ATTACH PARTITION deep_some FOR VALUES IN (3, 4);
SELECT is(send(NULL::deep, '[{"k": 4, "v": 1}, {"k": 4, "v": 2}]'), 'inserted(4,1,,) updated(4,2,,)');
ALTER TABLE deep RENAME v TO version;
ALTER TABLE deep ADD later int DEFAULT 7;
SELECT is(send(NULL::deep, '{"k": 1, "version": 3}', 'version'), 'updated(1,3,sad,Z,7)');

CREATE DOMAIN code AS text COLLATE "C";
CREATE TABLE coded (k code COLLATE "POSIX" PRIMARY KEY, v int) PARTITION BY HASH (k);
CREATE TABLE coded_all PARTITION OF coded FOR VALUES WITH (MODULUS 1, REMAINDER 0);
SELECT is(send(NULL::coded, '[{"k": "a", "v": 1}, {"k": "a", "v": 2}]'), 'inserted(a,1) updated(a,2)');

-- More forms than there are kept plans
CREATE TABLE wide (k int UNIQUE, c0 int, c1 int, c2 int, c3 int, c4 int, c5 int, c6 int, c7 int, c8 int);
INSERT INTO wide SELECT generate_series(1, 511);
SELECT is(count(*) FILTER (WHERE outcome = 'updated'), 511::bigint)
FROM upsert_rows(NULL::wide, (
    SELECT jsonb_agg((SELECT jsonb_object_agg('c' || b, 1 << b) FROM generate_series(0, 8) b WHERE k >> b & 1 = 1)
                     || jsonb_build_object('k', k))
    FROM generate_series(1, 511) k));
SELECT is_empty('SELECT FROM wide WHERE k <> (SELECT sum(c) FROM unnest(ARRAY[c0, c1, c2, c3, c4, c5, c6, c7, c8]) c)');

SELECT * FROM finish();
ROLLBACK;
