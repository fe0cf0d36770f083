/** These need a server at SEMEL_ADDRESS. What every client must do is in sdks/conformance. */

import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { randomUUID } from "node:crypto";
import { getEventListeners, once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { after, test } from "node:test";
import { inspect } from "node:util";
import { Decimal } from "decimal.js";
import * as semel from "../src/index.js";

assert(process.env.SEMEL_ADDRESS, "set SEMEL_ADDRESS to a server that tests may write to");
const warnings: string[] = [];
const client = new semel.Client({ timeoutMs: 60_000, onWarning: (text) => warnings.push(text) });
after(() => client.close());

const fresh = () =>
  ({ operation: "charge", scope: "", key: randomUUID(), payload: 100, onUnknown: "hold" }) as const;
const never = () => assert.fail("the work ran");
const raise = (error: unknown) => () => Promise.reject(error);

test("the low-level calls", async () => {
  const options = fresh();
  const name = { operation: options.operation, key: options.key };
  const first = await client.claim(options);
  assert(first.outcome === "acquired");
  const owner = { ...name, token: first.token };
  const checkpoint = { sequence: 2n ** 62n, data: new Uint8Array([1]) };
  assert.equal(await client.renew({ ...owner, leaseMs: 3_600_000, checkpoint }), 3_600_000);
  await client.fail({ ...owner, kind: "unknown", message: "timeout" });
  const { state, held, matches, message } = await client.lookup({ ...name, payload: 101 });
  assert.deepEqual([state, held, matches, message], ["unknown", true, false, "timeout"]);

  const second = await client.claim({ ...options, onUnknown: "reconcile" });
  assert(second.outcome === "acquired" && second.previousUnknown);
  assert.deepEqual(second.checkpoint, checkpoint);
  await assert.rejects(client.complete(owner), semel.LeaseLostError);
  owner.token = second.token;
  for (const result of [{ chargeId: "ch_1" }, { body: [1] }, "paid", { headers: { a: "b" } }]) {
    const completing = client.complete({ ...owner, result: result as never });
    await assert.rejects(completing, semel.InvalidArgumentError);
  }
  // Node's http module gives a header's bytes as Latin-1.
  const headers: [string, string][] = [["b", Buffer.from([0xe9]).toString("latin1")]];
  const result = { code: 201, headers, body: new Uint8Array([255]), failed: false, omitted: false };
  const expiresAt = await client.complete({ ...owner, result });
  assert(expiresAt && expiresAt > new Date());
  assert.deepEqual(await client.claim(options), {
    outcome: "replay",
    attempt: 2,
    result,
    expiresAt,
  });
});

test("bad options are refused by name, before the claim", async () => {
  const good = fresh();
  const mistakes: [string, unknown][] = [
    ["onUnknown", undefined],
    ["onUnknown", "reconcile"],
    ["operation", undefined],
    ["key", undefined],
    ["key", 2 ** 53],
    ["key", "\ud800"],
    ["scope", undefined],
    ["scope", { id: 1 }],
    ["scopes", "acct_1"],
    ["payload", undefined],
    ["reconcile", () => 1],
    ["finalOn", Error],
    ["leaseMs", "30"],
    ["waitMs", 60_001],
    ["signal", new AbortController()],
  ];
  for (const [name, value] of mistakes) {
    const error = { name: "InvalidArgumentError", message: new RegExp(name) };
    await assert.rejects(client.once({ ...good, [name]: value }, never), error);
  }
  const generating = client.once(good, async function* () {});
  await assert.rejects(generating, semel.InvalidArgumentError);
  assert.equal(await client.once(good, () => 1), 1);
  assert.throws(() => new semel.Client({ adress: "x" } as never), /adress/);
});

test("work that has not finished when it returns is never recorded as done", async () => {
  for (const lazy of [
    [1].values(),
    [1].map(async () => 1),
    { id: Promise.resolve(1) },
    (async function* () {})(),
  ]) {
    const options = fresh();
    await assert.rejects(
      client.once(options, () => lazy),
      TypeError,
    );
    await assert.rejects(client.once(options, never), semel.OutcomeUnknownError);
  }
});

test("a reconcile that returns nothing leaves the key held", async () => {
  const { onUnknown, ...options } = fresh();
  await assert.rejects(client.once({ ...options, onUnknown }, raise("not even an Error")));
  for (const nothing of [undefined, null]) {
    const reconciling = client.once<unknown>({ ...options, reconcile: () => nothing }, never);
    await assert.rejects(reconciling, /NOTHING_HAPPENED/);
  }
  const charge: { id: string } = await client.once(
    { ...options, reconcile: async () => semel.NOTHING_HAPPENED },
    async () => ({ id: "ch_1" }),
  );
  assert.equal(charge.id, "ch_1");
});

test("the nearest listed class decides, and a final error stores only what is asked for", async () => {
  class ProviderError extends Error {
    apiKey = "sk_live";
  }
  class Declined extends ProviderError {}
  const options = { ...fresh(), retryOn: [ProviderError], finalOn: [Declined] };
  await assert.rejects(client.once(options, raise(new ProviderError())), ProviderError);
  await assert.rejects(client.once(options, raise(new Declined("no funds"))), Declined);
  const stored = { name: "StoredError", typeName: "Declined", message: "no funds", data: {} };
  await assert.rejects(client.once(options, never), stored);

  const broken = { ...options, key: randomUUID(), errorData: () => ({ x: new Map() }) };
  await assert.rejects(client.once(broken, raise(new Declined("no funds"))), Declined);
  await assert.rejects(client.once(broken, never), stored);
  assert.match(warnings.pop() ?? "", /without its data.*Map/);
});

test("a scope must be given, and an empty one is the operation's own", async () => {
  const { scope, ...options } = fresh();
  await assert.rejects(client.once(options as never, never), /scope is required.*scope: ""/);
  await assert.rejects(client.claim(options as never), /scope is required/);
  await client.once({ ...options, scope }, () => 1);
  assert.equal((await client.lookup({ scope: "charge", key: options.key })).state, "completed");
});

test("a class from another build of its package is final, and so is what a predicate accepts", async () => {
  const build = () => {
    class ProviderError extends Error {}
    class CardError extends ProviderError {
      code = "declined";
    }
    return { ProviderError, CardError };
  };
  const [esm, cjs] = [build(), build()];
  const retry = async (lists: object, error: Error) => {
    const options = { ...fresh(), ...lists };
    await assert.rejects(client.once(options, raise(error)), error);
    return client.once(options, () => "ran").catch((refusal) => refusal.name);
  };
  const declined = (error: { code?: string }) => error.code === "declined";
  for (const [lists, error, expected] of [
    [{ finalOn: [esm.CardError] }, new cjs.CardError(), "StoredError"],
    [{ finalOn: [esm.ProviderError] }, new cjs.CardError(), "StoredError"],
    [{ finalOn: declined, retryOn: [cjs.CardError] }, new cjs.CardError(), "StoredError"],
    [{ retryOn: [declined] }, new cjs.CardError(), "ran"],
    [{ finalOn: declined }, new Error(), "OutcomeUnknownError"],
    [{ finalOn: [esm.CardError] }, new (class CardError extends Error {})(), "OutcomeUnknownError"],
    [{ retryOn: [esm.CardError] }, new cjs.CardError(), "OutcomeUnknownError"],
    [{ retryOn: async () => false }, new Error(), "OutcomeUnknownError"],
    [{ retryOn: () => JSON.parse("{") }, new Error(), "OutcomeUnknownError"],
  ] as const) {
    assert.equal(await retry(lists, error), expected, inspect(lists));
  }
});

test("a Decimal replays by its toJSON, and an entity by the caller's serializer", async () => {
  const options = fresh();
  await client.once(options, () => ({ total: new Decimal("19.90"), id: 5n }));
  assert.deepEqual(await client.once(options, never), { total: "19.9", id: 5n });

  class Invoice {
    constructor(readonly total: Decimal) {}
  }
  const results = {
    stringify: (invoice: Invoice) => invoice.total.toFixed(),
    parse: (text: string) => new Invoice(new Decimal(text)),
  };
  const own = fresh();
  const first = await client.once({ ...own, results }, () => new Invoice(new Decimal("0.1")));
  assert.deepEqual(await client.once<Invoice>({ ...own, results }, never), first);
  await assert.rejects(client.once(own, never), semel.ResultOmittedError);
});

test("an inner call's success is not reported as the outer one's", async () => {
  const inner = Object.assign(new semel.UnavailableError("x"), {
    unrecorded: true,
    value: "secret",
  });
  const outer = client.once(fresh(), raise(inner));
  await assert.rejects(outer, (error: semel.SemelError) => {
    return !error.unrecorded && !inspect(error).includes("secret");
  });
});

test("work runs in its caller's async context", async () => {
  const storage = new AsyncLocalStorage<number>();
  const call = (n: number) => storage.run(n, () => client.once(fresh(), () => storage.getStore()));
  assert.deepEqual(await Promise.all([1, 2, 3].map(call)), [1, 2, 3]);
});

test("a checkpoint that would come back changed is refused", async () => {
  await client.once(fresh(), async (attempt) => {
    await assert.rejects(attempt.saveCheckpoint({ at: new Date() }), /Date/);
    await assert.rejects(attempt.saveCheckpoint(new Decimal(1)), /Decimal/);
    assert.equal(attempt.loadCheckpoint(), undefined);
  });
});

test("a signal ends the wait for a server that is silent", async () => {
  const server = createServer((socket) => socket.resume().unref()).listen(0, "127.0.0.1");
  await once(server, "listening");
  const address = `127.0.0.1:${(server.address() as AddressInfo).port}`;
  const stranded = new semel.Client({ address, timeoutMs: 3_600_000, recordTimeoutMs: 100 });
  const signal = AbortSignal.timeout(100);
  const calls = Array.from({ length: 20 }, () => stranded.once({ ...fresh(), signal }, never));
  assert.equal(getEventListeners(signal, "abort").length, 1);
  await Promise.all(calls.map((call) => assert.rejects(call, { name: "TimeoutError" })));
  await stranded.close();
  server.close();
});

test("more calls at once than one request holds", async () => {
  const calls = Array.from({ length: 1200 }, async (_, i) => {
    const options = fresh();
    const value = String(i).repeat(i < 6 ? 1_000_000 : 1);
    await client.once(options, () => value);
    assert((await client.once(options, never)) === value);
  });
  await Promise.all(calls);
});

test("a base class in retryOn does not cover a timeout or a broken connection", async () => {
  class NotSent extends Error {}
  const failure = (code: string) => Object.assign(new Error(code), { code });
  const cases = [
    [failure("ECONNRESET"), Error, "unknown"],
    [new DOMException("late", "TimeoutError"), Error, "unknown"],
    [new TypeError("fetch failed", { cause: failure("UND_ERR_SOCKET") }), TypeError, "unknown"],
    [failure("ECONNREFUSED"), Error, "failed"],
    [new NotSent("connecting", { cause: failure("ETIMEDOUT") }), NotSent, "failed"],
  ] as const;
  for (const [error, kind, state] of cases) {
    const options = fresh();
    await assert.rejects(client.once({ ...options, retryOn: [kind] }, raise(error)));
    const { operation, key } = options;
    assert.equal((await client.lookup({ operation, key })).state, state, error.message);
  }
});
