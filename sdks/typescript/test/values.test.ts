import assert from "node:assert/strict";
import { test } from "node:test";
import { runInNewContext } from "node:vm";
import { fingerprint, InvalidArgumentError, ResultOmittedError } from "../src/index.js";
import { fromValue, replay } from "../src/results.js";

class Money {
  #cents = 100;
  get cents() {
    return this.#cents;
  }
}

const cycle: unknown[] = [];
cycle.push(cycle);
const empty = { code: 0, headers: [], body: Buffer.alloc(0), failed: false, omitted: false };
const read = (text: string) => replay("charge", { ...empty, body: Buffer.from(text) });

test("what JSON would lose is refused as a payload and is not stored as a result", () => {
  const lossy = [Number.NaN, 1 / 0, new Map(), new Set(), new Money(), new Error("x"), /x/, cycle];
  for (const part of [...lossy, () => 1, Symbol("x"), new Date("x"), new Float64Array(1)]) {
    assert.throws(() => fingerprint({ part }), InvalidArgumentError);
    assert.throws(() => fromValue({ part }));
  }
});

test("a payload that may already have lost something is refused", () => {
  for (const payload of [JSON.parse("9007199254740993"), "\ud800", { "\udc00": 1 }, [undefined]]) {
    assert.throws(() => fingerprint(payload), InvalidArgumentError);
  }
});

test("payloads count by their JSON", () => {
  const pairs = [
    [{ a: 1n, b: undefined }, { a: 1 }],
    [new Date(0), "1970-01-01T00:00:00.000Z"],
    [new URL("https://shop.example/a"), "https://shop.example/a"],
    [Buffer.from([0xff]), new Uint8Array([0xff])],
    [Object.assign(Object.create(null), { a: [1] }), runInNewContext("({ a: [1] })")],
  ];
  for (const [a, b] of pairs) assert.equal(fingerprint(a), fingerprint(b));
  assert.notEqual(fingerprint(9007199254740992n), fingerprint(9007199254740993n));
});

test("results replay with their types", () => {
  const values = [
    ...[undefined, null, -0, 5n, 2n ** 53n, -(10n ** 40n), 2 ** 53, 1e21, 5e-324, "\ud800"],
    { at: new Date(0), rows: [{ id: 1n, pdf: Buffer.from([0, 0xff]) }, undefined] },
    { text: '"9007199254740993" 9007199254740993 \\', id: 9007199254740993n },
    { ["__proto__"]: { ["__proto__"]: 1n } },
  ];
  for (const value of values) {
    assert.deepEqual(replay("charge", { ...empty, ...fromValue(value) }), value);
  }
});

test("a result's body is plain JSON", () => {
  const { body } = fromValue({ id: 5n, at: new Date(0), pdf: Buffer.from("a"), gone: undefined });
  assert.equal(String(body), '{"id":5,"at":"1970-01-01T00:00:00.000Z","pdf":"YQ=="}');
});

test("another client's number is read exactly or not at all", () => {
  assert.deepEqual(read("[9007199254740991, 1.50000000000000000, 1e100]"), [
    2 ** 53 - 1,
    1.5,
    1e100,
  ]);
  for (const text of ["0.10000000000000001", "9007199254740993.0", "1e400", "1e-400"]) {
    assert.throws(() => read(text), ResultOmittedError);
  }
});

test("a stored header cannot reach a prototype", () => {
  const headers: [string, string][] = [["semel-js-1", '[["undefined","__proto__","toString"]]']];
  const result = { ...empty, headers, body: Buffer.from("{}") };
  assert.throws(() => replay("charge", result), ResultOmittedError);
  assert.equal(typeof {}.toString, "function");
});
