/** These need a server at SEMEL_ADDRESS, and an empty database at POSTGRES_URL. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, test } from "node:test";
import * as pg from "pg";
import * as semel from "../src/index.js";

const client = new semel.Client({ timeoutMs: 60_000 });
const pool = new pg.Pool({ connectionString: process.env.POSTGRES_URL, max: 2 });
after(() => Promise.all([client.close(), pool.end()]));

const fresh = () => ({ operation: "pay", scope: "acct_1", key: randomUUID(), payload: 100 });
const never = () => assert.fail("the work ran");

test("a missing table is named, and leaves the key free", async () => {
  const options = fresh();
  const refusal = { name: "ReceiptError", message: /createReceiptTable/ };
  await assert.rejects(client.onceInTransaction(pool, options, never), refusal);
  await Promise.all([semel.createReceiptTable(pool), semel.createReceiptTable(pool)]);
  assert.equal(await client.onceInTransaction(pool, { ...options, payload: 101 }, () => 1), 1);
});

test("a client in place of a pool is refused, and so is onUnknown", async () => {
  await assert.rejects(client.onceInTransaction(new pg.Client() as never, fresh(), never), /Pool/);
  const holding = { ...fresh(), onUnknown: "hold" };
  await assert.rejects(client.onceInTransaction(pool, holding, never), /onUnknown/);
});

test("the work gets the isolation level that it asks for", async () => {
  const options = { ...fresh(), isolation: "serializable" } as const;
  const rows = await client.onceInTransaction(pool, options, async (tx) => {
    return (await tx.query<{ transaction_isolation: string }>("SHOW transaction_isolation")).rows;
  });
  assert.deepEqual(rows, [{ transaction_isolation: "serializable" }]);
});

test("work that swallows a failed statement is no success, and runs again", async () => {
  const options = fresh();
  const swallowing = (tx: pg.PoolClient) => tx.query("SELECT 1/0").catch(() => "paid");
  await assert.rejects(client.onceInTransaction(pool, options, swallowing), /aborted/);
  assert.equal(await client.onceInTransaction(pool, options, () => "again"), "again");
});

test("more calls than the pool has connections, some failing, give them all back", async () => {
  const calls = Array.from({ length: 20 }, (_, i) =>
    client.onceInTransaction(pool, fresh(), (tx) => tx.query(`SELECT 1/${i % 2}`).then(() => i)),
  );
  const ended = await Promise.allSettled(calls);
  assert.equal(ended.filter(({ status }) => status === "fulfilled").length, 10);
  assert.equal(pool.idleCount, pool.totalCount);
});
