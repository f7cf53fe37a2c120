BEGIN;
SELECT no_plan();
SET client_min_messages = warning;

CREATE TABLE t (id smallserial PRIMARY KEY, k text, note text DEFAULT 'none', n int CHECK (n > 0));
INSERT INTO t (id, k) VALUES (-5, 'twin'), (-9, 'twin'), (-7, 'twin');
CREATE INDEX t_k ON t (k);
SELECT throws_ok($$SELECT get_or_create_id('t', 'a')$$, '42704');
SELECT throws_ok($$SELECT get_or_create_id('t_k', 'a')$$, '55000');
SELECT advisory_ingest.guard_unique('t_k');

SELECT is(array_agg(DISTINCT get_or_create_id('t', 'a')), '{1}') FROM generate_series(1, 40000);
SELECT is(get_or_create_id('t_k', 'b'), 2::bigint, 'a hit draws no sequence value');
SELECT is(get_or_create_id('t', 42), get_or_create_id('t', '42'));
SELECT is(get_or_create_id('t', 'twin'), -9::bigint, 'of old duplicates, the lowest id');
SELECT is((stored).id, -9::smallint) FROM get_or_create(NULL::t, '{"k": "twin"}');
CALL advisory_ingest.remove_duplicates('t_k');
SELECT results_eq($$SELECT id::int FROM t WHERE k = 'twin'$$, 'VALUES (-9)', 'which the clean-up keeps');

SELECT results_eq(
    $$SELECT created, (stored).k, (stored).note FROM get_or_create(NULL::t,
      '[{"k": "z", "note": "first"}, {"k": "a", "note": "unused"}, {"k": "z"}, {"k": "c"}, {"k": "d", "note": null}]')$$,
    $$VALUES (true, 'z', 'first'), (false, 'a', 'none'), (false, 'z', 'first'), (true, 'c', 'none'), (true, 'd', NULL)$$,
    'one result each, in input order');
SELECT is_empty($$SELECT get_or_create(NULL::t, rows) FROM unnest('{[],"{}"}'::jsonb[]) rows$$);
SELECT ok(NOT created) FROM get_or_create(NULL::t, '{"k": "a"}'::json);
SELECT ok(NOT created) FROM get_or_create(NULL::t, '{"k": "a"}'::varchar, 't_k');

CREATE TABLE other (k int UNIQUE);
CREATE VIEW v AS TABLE t;
SELECT throws_ok('SELECT ' || call, code, NULL, call) FROM (VALUES
    ($$get_or_create_id('t', NULL)$$, '22004'),
    ($$get_or_create_id(NULL, 'a')$$, '22004'),
    ($$get_or_create_id('t', now())$$, '42804'),
    ($$get_or_create_id('t', repeat('a', 70000))$$, '54000'),
    ($$get_or_create_id('v', 'a')$$, '42809'),
    ($$get_or_create_id('other', 1)$$, '42703'),
    ($$get_or_create(NULL::int, '{"k": "a"}')$$, '42809'),
    ($$get_or_create(NULL::t, NULL::jsonb)$$, '22004'),
    ($$get_or_create(NULL::t, '7')$$, '22023'),
    ($$get_or_create(NULL::t, '[{"k": "q"}, null]')$$, '22023'),
    ($$get_or_create(NULL::t, '[{"k": "q"}, []]')$$, '22023'),
    ($$get_or_create(NULL::t, '[{"k": "q"}, {"note": "x"}]')$$, '22004'),
    ($$get_or_create(NULL::t, '[{"k": "q", "typo": 1}]')$$, '42703'),
    ($$get_or_create(NULL::t, '[{"k": "q", "n": "x"}]')$$, '22P02'),
    ($$get_or_create(NULL::t, '[{"k": "q"}, {"k": "r", "n": 0}]')$$, '23514'),
    ($$get_or_create(NULL::t, '{"k": "q"}', 'other_k_key')$$, '42809')
) AS cases (call, code);
SELECT throws_like($$SELECT get_or_create(NULL::t, '[{"k": "q"}, {"k": null}]')$$, '%"rows" at position 2%');
SELECT is_empty($$SELECT 1 FROM t WHERE k = 'q'$$, 'an error changes nothing');

-- Real unique indexes, expressions, predicates and defaults
CREATE DOMAIN required AS int NOT NULL DEFAULT 7;
CREATE TABLE u (id bigint GENERATED ALWAYS AS IDENTITY, tenant int DEFAULT 1, email text,
                live boolean DEFAULT true, code int, level required);
CREATE UNIQUE INDEX u_email ON u (tenant, lower(email)) WHERE live;
INSERT INTO u (email, live, code) VALUES ('bob@x', false, 1);
SELECT is(get_or_create_id('u', ROW(1, 'Bob@X')), 2::bigint);
SELECT is(get_or_create_id('u', '(1,BOB@x)'), 2::bigint);
SELECT is((created, stored)::text, '(f,"(2,1,Bob@X,t,,7)")') FROM get_or_create(NULL::u, '{"email": "bob@x"}');
SELECT throws_ok($$SELECT get_or_create(NULL::u, '{"email": "bob@x", "live": false}')$$, '22023');
CREATE UNIQUE INDEX u_code ON u (code);
SELECT throws_ok($$SELECT get_or_create_id('u', 1)$$, '42P08');
SELECT is(get_or_create_id('u_code', 1), 1::bigint);
SELECT throws_ok($$SELECT get_or_create(NULL::u, '{"email": "eve@x", "code": 1}', 'u_email')$$, '23505', NULL,
                 'another index''s violation is not swallowed');

CREATE TABLE w (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), name text,
                folded text GENERATED ALWAYS AS (lower(name)) STORED UNIQUE NULLS NOT DISTINCT);
SELECT is(array_agg(created), '{t,f,t,f}')
FROM get_or_create(NULL::w, '[{"name": "Al"}, {"name": "al"}, {"name": null}, {}]');
CREATE TABLE pairs (id serial, a int, b int, UNIQUE NULLS NOT DISTINCT (a, b));
SELECT ok(created) FROM get_or_create(NULL::pairs, '{"a": 1}');
SELECT throws_ok($$SELECT get_or_create_id('pairs', ROW(1, NULL::int))$$, '22004');
SELECT throws_ok($$SELECT get_or_create(NULL::w, '{"name": "x"}', 'w_pkey')$$, '22004');
CREATE FUNCTION drop_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER drop_row BEFORE INSERT ON w FOR EACH ROW EXECUTE FUNCTION drop_row();
SELECT throws_ok($$SELECT get_or_create(NULL::w, '{"name": "x"}')$$, '09000');

-- Partitions with other column numbers, columns added later, and values stored out of line
CREATE TABLE p (id serial, k text, month int DEFAULT 1, body text) PARTITION BY LIST (month);
CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
CREATE TABLE p2 (body text, month int, k text, id int NOT NULL);
ALTER TABLE p2 ALTER body SET STORAGE EXTERNAL;
INSERT INTO p2 VALUES (repeat('x', 10000), 2, 'a', 50);
ALTER TABLE p ATTACH PARTITION p2 FOR VALUES IN (2);
CREATE INDEX p_k ON p (k);
SELECT advisory_ingest.guard_unique('p_k');
SELECT is(ARRAY[get_or_create_id('p', 'a'), get_or_create_id('p', 'b')], '{50,1}');
ALTER TABLE p ADD later int DEFAULT 3, ADD gone int;
ALTER TABLE p DROP gone;
SELECT is(stored, (SELECT p FROM p WHERE k = 'a')) FROM get_or_create(NULL::p, '{"k": "a"}');
SELECT is(stored::text, '(2,c,2,,3)') FROM get_or_create(NULL::p, '{"k": "c", "month": 2}');

-- The new rows of a call share a statement, on a guard and on a unique index
CREATE TABLE guarded (id serial PRIMARY KEY, k text, note text);
CREATE INDEX guarded_k ON guarded (k);
SELECT advisory_ingest.guard_unique('guarded_k');
CREATE TABLE indexed (id serial PRIMARY KEY, k text UNIQUE, note text);
CREATE SEQUENCE attempts;
CREATE TABLE statements (relation regclass);
CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_LEVEL = 'STATEMENT' THEN
        INSERT INTO statements VALUES (TG_RELID);
    ELSIF NEW.note = 'never' OR NEW.note = 'shy' AND nextval('attempts') % 8 > 0 THEN
        RETURN NULL;
    ELSIF NEW.note = 'rename' THEN
        NEW.k := upper(NEW.k);
    ELSIF NEW.note = 'ask' THEN
        EXECUTE format('SELECT get_or_create(NULL::%I, $1)', TG_TABLE_NAME) USING '[{"k": "n3"}, {"k": "n4"}]'::text;
    ELSIF NEW.note = 'locks' THEN
        NEW.note := (SELECT count(*) FROM pg_locks JOIN advisory_ingest.lock_kinds USING (objsubid)
                     WHERE kind = 'guard_key' AND pid = pg_backend_pid());
    END IF;
    RETURN NEW;
END $$;
-- Sends key=note pairs, and tells what came back.
CREATE FUNCTION ask(template anyelement, pairs text) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(concat(CASE WHEN created THEN '+' END, to_jsonb(stored) ->> 'k', '=', to_jsonb(stored) ->> 'note'), ' ')
    FROM get_or_create(template, (
        SELECT jsonb_agg(jsonb_strip_nulls(jsonb_build_object('k', pair[1], 'note', pair[2])))
        FROM string_to_table(pairs, ' ') item, string_to_array(item, '=') pair))
$$;
CREATE FUNCTION check_batches(template anyelement) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    tab CONSTANT regclass := pg_typeof(template)::text;
    large CONSTANT text := (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 500) i);
BEGIN
    EXECUTE format('INSERT INTO %1$s (k, note) VALUES (''b'', ''old''), (''d'', ''old'');
                    CREATE TRIGGER each_row BEFORE INSERT ON %1$s FOR EACH ROW EXECUTE FUNCTION meddle();
                    CREATE TRIGGER each_statement AFTER INSERT ON %1$s EXECUTE FUNCTION meddle()', tab);
    RETURN NEXT is(ask(template, 'e=1 d=2 c=3 c=4 b=5 a=6'), '+e=1 d=old +c=3 c=3 b=old +a=6');
    RETURN NEXT is(count(*), 1::bigint, 'one statement, past hits and repeats') FROM statements WHERE relation = tab;
    RETURN NEXT is(currval(tab || '_id_seq'), 5::bigint, 'which draw no id');
    RETURN NEXT is(ask(template, 'f=1 g=2 h i j=3'), '+f=1 +g=2 +h= +i= +j=3', 'other columns');
    RETURN NEXT is(ask(template, 'k1=1 k2=shy k3=shy k4=4'), '+k1=1 +k2=shy +k3=shy +k4=4', 'dropped rows are sent again');
    RETURN NEXT throws_ok(format('SELECT ask(NULL::%s, ''l1=1 l2=never l3=3'')', tab), '09000');
    RETURN NEXT is(ask(template, 'm1=1 m2=rename m3=3'), '+m1=1 +M2=rename +m3=3', 'a changed key');
    RETURN NEXT is(ask(template, 'n1=1 n2=ask n3=3 n5=5'), '+n1=1 +n2=ask n3= +n5=5', 'a nested call');
    RETURN NEXT is(ask(template, 'o1=locks o2=locks o3=locks'), '+o1=1 +o2=1 +o3=1', 'one lock at a time');
    RETURN NEXT ok(ask(template, format('p1=%s p2=%1$s p2=2', large)) = format('+p1=%s +p2=%1$s p2=%1$s', large));
END $$;
SELECT check_batches(NULL::guarded);
SELECT check_batches(NULL::indexed);

CREATE TABLE elsewhere (LIKE guarded);
CREATE RULE twice AS ON INSERT TO guarded DO INSTEAD
    INSERT INTO elsewhere SELECT copy, NEW.k, NEW.note FROM generate_series(1, 2) copy RETURNING *;
SELECT is(ask(NULL::guarded, 'q=1 r=2 s=3'), '+q=1 +r=2 +s=3', 'a rule that returns two rows for one');

-- More sets of columns than there are kept plans
CREATE TABLE wide (k int UNIQUE, c0 int, c1 int, c2 int, c3 int, c4 int, c5 int, c6 int);
SELECT is(count(*) FILTER (WHERE created), 127::bigint)
FROM get_or_create(NULL::wide, (
    SELECT jsonb_agg((SELECT jsonb_object_agg('c' || b, b) FROM generate_series(0, 6) b WHERE k >> b & 1 = 1)
                     || jsonb_build_object('k', k))
    FROM generate_series(1, 127) k));

SELECT * FROM finish();
ROLLBACK;
