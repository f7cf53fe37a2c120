-- on_mismatch, fingerprints, and the digests that the key log keeps for them.
BEGIN;
SELECT no_plan();
CREATE TABLE checked (k text, body jsonb);
INSERT INTO checked VALUES ('learned', '{"a":1}');
SELECT advisory_ingest.create_stream('checked', 'checked', '{k}', 'body', on_mismatch => 'error');

SELECT throws_ok($$SELECT ingest_batch(ARRAY['k', 'k', 'k'], ARRAY['{"a":1,"b":2}', '{"b":2,"a":1}', '{"a":9}'],
                                       'checked')$$, 'ID001', NULL, 'a third payload in one batch');
SELECT is(ingest_batch(ARRAY['k', 'k'], ARRAY['{"a":1,"b":2}', '{"b":2,"a":1}'], 'checked'), '{t,f}',
          'the order of fields is no difference');
SELECT ok(NOT ingest_once('k', ' {"a": 1.00, "b": 2e0}'::json, 'checked'), 'nor is spelling');
SELECT throws_ok(format($$SELECT ingest_once('k', %L, 'checked')$$, body), 'ID001', NULL, coalesce(body, 'NULL'))
FROM unnest(ARRAY['{"a":-1,"b":2}', '{"a":"1","b":2}', '{"a":2,"b":1}', '{"a":[1],"b":2}', '{"a":1}',
                  '[{"a":1,"b":2}]', '["a",1,"b",2]', 'null', NULL]) body;
SELECT throws_ok($$SELECT ingest_batch(ARRAY['new', 'k'], '{1,2}', 'checked')$$, 'ID001');
SELECT ok(ingest_once('new', '3', 'checked'), 'a mismatch uses up no key of its batch');
SELECT ok(NOT ingest_once('learned', '{"a":1}', 'checked'));
SELECT throws_ok($$SELECT ingest_once('learned', '{"a":2}', 'checked')$$, 'ID001', NULL, 'a learned payload');
SELECT is(ingest_rows('[{"k":"k","body":{"a":1,"b":2}}]', 'checked'), '{f}', 'ingest_rows compares the payload');
SELECT ok(NOT claim_once('k', 'checked'), 'a claim without a fingerprint has nothing to compare');
SELECT is(advisory_ingest.forget(ARRAY['k'], 'checked'), 1::bigint);
SELECT is(ARRAY[ingest_once('k', '7', 'checked'), ingest_once('k', '7', 'checked')], '{t,f}',
          'a forgotten key takes a new payload');

CREATE TABLE fields (k int, a int, b int);
SELECT advisory_ingest.create_stream('fields', 'fields', '{k}', on_mismatch => 'error');
SELECT is(ingest_rows('[{"k":1,"a":1,"b":2},{"b":2,"a":1,"k":1}]', 'fields'), '{t,f}');
SELECT throws_ok($$SELECT ingest_rows('[{"k":1,"a":1,"b":3}]', 'fields')$$, 'ID001', NULL,
                 'without a payload column, the whole object is compared');

SELECT advisory_ingest.create_stream('requests', on_mismatch => 'error');
SELECT is(ARRAY[claim_once('r', 'requests', 'abc'), claim_once('r', 'requests', 'abc'), claim_once('r', 'requests')],
          '{t,f,f}', 'the same fingerprint, or none');
SELECT throws_ok($$SELECT claim_once('r', 'requests', 'abd')$$, 'ID001');
SELECT throws_ok($$SELECT claim_once('r', 'requests', '')$$, 'ID001');
SELECT advisory_ingest.alter_stream('requests', on_mismatch => 'ignore');
SELECT is(ARRAY[claim_once('r', 'requests', 'abd'), claim_once('s', 'requests', 'one')], '{f,t}', 'ignored');
SELECT advisory_ingest.alter_stream('requests', on_mismatch => 'error');
SELECT ok(NOT claim_once('s', 'requests', 'two'), 'a key claimed while ignoring has no digest');

-- Digests are stored, so they are a format: the first 8 bytes of the SHA-256 of a fingerprint, or of
-- a payload as spelled here. Changing it would turn every redelivery after an upgrade into ID001.
SELECT is(marks, ARRAY[x'ba7816bf8f01cfea'::bigint], 'the digest of the fingerprint "abc"')
FROM advisory_ingest.stream_requests_log WHERE key_1 = '{r}';
CREATE TABLE pinned (body text, spelled bytea);
INSERT INTO pinned VALUES
    ('{"b":[1.50,true,false,null],"aa":"é"}', '{"b\000[#1.5\000tfn)"aa\000"\303\251\000)'),
    ('{}', '{)'), ('[]', '[)'), ('-0.0', '=#0\000)'), ('-1e3', '=#-1000\000)'), ('""', '="\000)'),
    ('null', '=n)');
SELECT ok(bool_and(ingest_once('pin ' || body, body, 'checked'))) FROM pinned;
SELECT is((SELECT marks[1] FROM advisory_ingest.stream_checked_log WHERE key_1 = ARRAY['pin ' || body]),
          ('x' || left(encode(sha256(spelled), 'hex'), 16))::bit(64)::bigint, 'the digest of ' || body)
FROM pinned;
SELECT ok(ingest_once('pin', NULL, 'checked'));
SELECT is(marks, '{0}', 'the digest of no payload') FROM advisory_ingest.stream_checked_log WHERE key_1 = '{pin}';

SELECT * FROM finish();
ROLLBACK;
