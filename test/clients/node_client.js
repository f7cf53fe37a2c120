// Usage: node node_client.js default|prepared
// Calls every everyday function from node-postgres, in the database that the PG* variables name.
const assert = require('node:assert/strict');
const { randomUUID } = require('node:crypto');
const { after, before, test } = require('node:test');
const { Client } = require('pg');

const AWKWARD = ['NULL', '', ' a ', 'q"uo\\te', '{a,b}', '(a,b)', "it's", 'żółć 🙂'];

const client = new Client();
before(() => client.connect());
after(() => client.end());

const statementNames = new Map();

async function rows(text, ...values) {
  if (process.argv[2] === 'prepared' && !statementNames.has(text))
    statementNames.set(text, `statement_${statementNames.size}`);
  const name = statementNames.get(text);
  return (await client.query({ name, text, values, rowMode: 'array' })).rows;
}

const value = async (...call) => (await rows(...call))[0][0];
const gives = async (expected, ...call) => assert.deepEqual(await value(...call), expected);
const raises = (code, ...call) => assert.rejects(rows(...call), { code });
const stored = (key) => value('SELECT payload FROM advisory_ingest.events WHERE key = $1', key);

test('examples', async () => {
  await gives(true, 'SELECT ingest_once($1, $2)', 'evt-1', { event: 'click' });

  await gives([false, true], 'SELECT ingest_batch($1, $2)', ['evt-1', 'evt-2'], [{ n: 1 }, { n: 2 }]);

  await gives([true], "SELECT ingest_rows($1, 'orders')", [{ id: randomUUID(), total: 9.5 }]);

  await gives(true, "SELECT ingest_once(ROW($1::text, $2::bigint), $3, 'readings')", 'oslo', 7, { t: 3 });

  await client.query('BEGIN');
  if (await value("SELECT claim_once($1, 'webhooks')", randomUUID()))
    await client.query('INSERT INTO orders (id) VALUES ($1)', [randomUUID()]);
  await client.query('COMMIT');

  await gives('1', "SELECT get_or_create_id('users', $1)", 'alice');

  await gives(true, 'SELECT sharded_incr($1, $2)', 4242, randomUUID());
  await gives('1', 'SELECT sharded_value($1)', 4242);
});

test('single events', async () => {
  const call = 'SELECT ingest_once($1, $2)';
  for (const [key, payload, expected] of [
    [42, { a: [1] }, { a: [1] }],
    [2n ** 60n, JSON.stringify([1, 2]), [1, 2]],
    [randomUUID(), null, null],
    ['undefined', undefined, null],
  ]) {
    await gives(true, call, key, payload);
    await gives(false, call, String(key), payload);
    assert.deepEqual(await stored(key), expected);
  }
  await gives(true, 'SELECT ingest_once($1::int, $2::jsonb, $3)', 43, {}, 'default');
  await raises('22004', call, null, {});
  await raises('22P02', call, 'a bare array', [1, 2]);
});

test('batches', async () => {
  const call = 'SELECT ingest_batch($1, $2)';
  await gives([], call, [], []);
  await gives([true, true, false], call, [1, 2, 1], ['{"a": 1}', null, {}]);
  assert.deepEqual([await stored(1), await stored(2)], [{ a: 1 }, null]);
  await gives([true], 'SELECT ingest_batch($1::uuid[], $2::jsonb[])', [randomUUID()], [{}]);
  await gives(AWKWARD.map(() => true), call, AWKWARD, AWKWARD.map((key) => ({ key })));
  for (const key of AWKWARD) assert.deepEqual(await stored(key), { key });
  await raises('22004', call, ['a', undefined], [{}, {}]);
  await raises('2202E', call, ['a'], []);
});

test('rows', async () => {
  const call = 'SELECT ingest_rows($1, $2)';
  const order = { id: randomUUID(), note: AWKWARD.join() };
  await gives([true, false], call, [order, order], 'orders');
  await gives([false, true], call, JSON.stringify([order, { id: randomUUID() }]), 'orders');
  await gives([false], call, order, 'orders');
  await gives([], call, [], 'orders');
  await gives(order.note, 'SELECT note FROM orders WHERE id = $1', order.id);
  await raises('22004', call, null, 'orders');
  await raises('22004', call, [order, null], 'orders');
});

test('composite keys', async () => {
  await gives(false, "SELECT claim_once($1, 'readings')", '(oslo,7)');
  await gives([false, true], "SELECT claim_batch($1, 'readings')", ['(oslo,07)', '(oslo,8)']);
  const readings = [{ site: 'oslo', number: 8 }, { site: 'a,b', number: 8 }];
  await gives([false, true], "SELECT ingest_rows($1, 'readings')", readings);
  await raises('22P02', "SELECT claim_once($1, 'readings')", ['oslo', 7]);
  await raises('2202E', "SELECT claim_batch($1, 'readings')", [['oslo', 7]]);
});

test('claims', async () => {
  const call = 'SELECT claim_once($1, $2, $3)';
  const key = randomUUID();
  await gives(true, call, key, 'webhooks', 'body');
  await gives(false, call, key.toUpperCase(), 'webhooks', null);
  await raises('ID001', call, key, 'webhooks', 'other body');
  await gives([false, true], 'SELECT claim_batch($1, $2)', [key, randomUUID()], 'webhooks');
  await gives([true, true, false], "SELECT claim_batch($1, 'offsets')", [1, 2n ** 60n, '01']);
  await gives([], "SELECT claim_batch($1, 'offsets')", []);
  await raises('22P02', "SELECT claim_once($1, 'offsets')", 1.5);
});

test('guards', async () => {
  const call = 'SELECT created, (stored).nick_name FROM get_or_create(NULL::users, $1)';
  const [alice, bob] = [{ nick_name: 'alice' }, { nick_name: 'bob' }];
  await gives('1', 'SELECT get_or_create_id($1, $2)', 'users', 'alice');
  assert.deepEqual(await rows(call, JSON.stringify([alice])), [[false, 'alice']]);
  assert.deepEqual(await rows(call, alice), [[false, 'alice']]);
  assert.deepEqual(await rows(call, []), []);
  assert.deepEqual(await rows(call, [bob, alice]), [[true, 'bob'], [false, 'alice']]);
  await raises('23505', 'INSERT INTO users (nick_name) VALUES ($1)', 'alice');
});

test('counters', async () => {
  const call = 'SELECT sharded_incr_batch($1, $2, $3)';
  await gives(true, 'SELECT sharded_incr($1, $2, $3, $4)', 'page', 1, 5, 'default');
  await gives([false, true], call, ['page', 'page'], ['1', '2'], [5, 10]);
  await gives([true, true], call, [7, 7], [randomUUID(), randomUUID()], null);
  await gives([], call, [], [], []);
  await gives('15', 'SELECT sharded_value($1)', 'page');
  await gives('2', 'SELECT sharded_value($1)', '7');
  await raises('22004', 'SELECT sharded_incr($1, $2)', 'page', undefined);
});

test('stock', async () => {
  const [order, cart] = [randomUUID(), randomUUID()];
  const takeAll = "SELECT sharded_take_all($1, $2, $3, 'stock')";
  await gives([true, true], "SELECT sharded_incr_batch($1, $2, $3, 'stock')", [1, 2], [cart, cart], [3, 3]);
  await gives('taken', 'SELECT sharded_take($1, $2, $3, $4)', 1, order, 2, 'stock');
  await gives('refused', takeAll, [1, 2], cart, [2, 2]);
  await gives('2', 'SELECT sharded_release($1, $2, $3)', 1, order, 'stock');
  await gives('taken', takeAll, [1, 2], cart, [2, 2]);
  await gives('1', 'SELECT sharded_value($1, $2)', 2, 'stock');
});

test('key locks', async () => {
  const held = "SELECT count(*)::int FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
  await client.query('BEGIN');
  await rows('SELECT lock_keys($1, $2)', [1, 2], 'accounts');
  const count = await value(held);
  await gives(true, 'SELECT try_lock_keys($1, $2)', ['2', '3'], 'accounts');
  await gives(true, 'SELECT try_lock_keys($1, $2)', [], 'accounts');
  await gives(count + 1, held);
  await client.query('COMMIT');
});
