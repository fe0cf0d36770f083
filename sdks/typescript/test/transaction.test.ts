/** These need a server at SEMEL_ADDRESS, and an empty database at POSTGRES_URL. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { EventEmitter, once } from "node:events";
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

const held = () => ({ ...fresh(), onUnknown: "hold" as const });

/** Runs `use` inside a transaction of the caller's, which then rolls back. */
async function inTransaction(use: (tx: pg.PoolClient) => Promise<unknown>): Promise<void> {
  const tx = await pool.connect();
  try {
    await tx.query("BEGIN");
    await use(tx);
  } finally {
    await tx.query("ROLLBACK");
    tx.release();
  }
}

const USES: Record<string, (tx: pg.PoolClient) => unknown> = {
  "a write": (tx) => tx.query("CREATE TABLE paid ()").then(() => "paid"),
  "a callback": (tx) => new Promise((done) => tx.query("CREATE TABLE paid ()", () => done("paid"))),
  "a swallowed error": (tx) => tx.query("SELECT 1/0").catch(() => "paid"),
  "a query builder": (tx) => ({
    // biome-ignore lint/suspicious/noThenProperty: Knex's and Drizzle's queries are sent by `then`.
    then: (done: (value: string) => void) => tx.query("SELECT 1").then(() => done("paid")),
  }),
  "an inner once": (tx) => client.once(held(), () => tx.query("SELECT 1")).catch(() => "paid"),
};

for (const [name, use] of Object.entries(USES)) {
  test(`once stores no success for ${name} in its caller's transaction`, async () => {
    const options = held();
    const refusal = { name: "InvalidArgumentError", message: /use onceInTransaction/ };
    await inTransaction((tx) =>
      assert.rejects(
        client.once(options, () => use(tx)),
        refusal,
      ),
    );
    await assert.rejects(client.once(options, never), semel.OutcomeUnknownError);
  });
}

for (const option of ["retryOn", "finalOn"]) {
  test(`${option} does not judge the refusal of work that has returned`, async () => {
    const options = { ...held(), [option]: [Error] };
    await inTransaction((tx) =>
      assert.rejects(
        client.once(options, () => tx.query("SELECT 1")),
        semel.InvalidArgumentError,
      ),
    );
    await assert.rejects(client.once(options, never), semel.OutcomeUnknownError);
  });
}

test("once allows work that leaves its caller's transaction alone, or commits it", async () => {
  await inTransaction(async (tx) => {
    const apart = () => pool.query("SELECT 1").then(() => 1);
    assert.equal(await client.once(held(), apart), 1);
    assert.equal(await client.once(held(), () => tx.query("COMMIT").then(() => 2)), 2);
    const own = () => tx.query("BEGIN").then(() => tx.query("COMMIT").then(() => 3));
    assert.equal(await client.once(held(), own), 3);
  });
});

test("once allows another request's transaction on a connection that the work gave back", async () => {
  const shared = await pool.connect();
  const steps = new EventEmitter();
  const call = client.once(held(), async () => {
    await shared.query("SELECT 1");
    steps.emit("given back");
    await once(steps, "begun");
    return "paid";
  });
  await once(steps, "given back");
  await shared.query("BEGIN");
  steps.emit("begun");
  const value = await call.finally(() => shared.query("ROLLBACK").then(() => shared.release()));
  assert.equal(value, "paid");
});
