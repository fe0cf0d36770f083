/** Names derived from an operation and its key. They are stored, so they never change. */

import { createHash } from "node:crypto";
import { InvalidArgumentError } from "./errors.js";

/** A number must be a safe integer, and counts as its decimal digits. */
export type Key = string | number | bigint;

/** A record's name as the service sees it. */
export interface WireName {
  namespace: string;
  scope: string;
  key: string;
}

/** Returns the scope that the service sees, and that `semel lookup` takes. */
export function wireScope(operation: string, scope: Key = ""): string {
  if (typeof operation !== "string" || !operation) {
    throw new InvalidArgumentError("operation must be a string that is not empty");
  }
  const name = operation.replaceAll("%", "%25").replaceAll(":", "%3A");
  const text = keyText("scope", scope);
  return text ? `${name}:${text}` : name;
}

/** Spells a key or a scope. Anything else, such as undefined, would put strangers on one record. */
export function keyText(name: string, value: unknown): string {
  if (typeof value === "string" || typeof value === "bigint" || Number.isSafeInteger(value)) {
    return String(value);
  }
  throw new InvalidArgumentError(`${name} must be a string, a safe integer or a bigint`);
}

/** UTF-8 has no form for half of a surrogate pair, so two such strings would become one. */
export function isWellFormed(text: string): boolean {
  return !/\p{Surrogate}/u.test(text);
}

export function checkText(name: string, text: unknown, least: number, most: number): string {
  if (
    typeof text !== "string" ||
    text.length < least ||
    (text.length > most && (text.length > 2 * most || [...text].length > most)) ||
    !isWellFormed(text)
  ) {
    throw new InvalidArgumentError(`${name} must be ${least} to ${most} characters of valid text`);
  }
  return text;
}

/** Keeps the start of a text, in a form that UTF-8 can carry. */
export function truncate(text: string, length: number): string {
  return Buffer.from(text.slice(0, length)).toString();
}

/** Shows a hash in place of the key, as the server's logs and `semel hash` do. */
export function describe({ scope, key }: WireName): string {
  const hash = createHash("sha256").update(key).digest("hex").slice(0, 16);
  return `the key with hash ${hash} in scope ${JSON.stringify(scope)}`;
}

/** Hashes each part after its length, so that no two lists of parts give the same input. */
export function digest(...parts: string[]): Buffer {
  const hash = createHash("sha256");
  for (const part of parts) {
    const length = Buffer.alloc(4);
    length.writeUInt32BE(Buffer.byteLength(part));
    hash.update(length).update(part);
  }
  return hash.digest();
}

/**
 * Returns what `attempt.downstreamKey` gave the work, for code outside it, such as a reconciler's
 * endpoint. `scope` is the record's `wireScope`.
 */
export function downstreamKey(namespace: string, scope: string, key: Key, step: string): string {
  const id = digest(
    "semel.downstream.v1",
    checkText("namespace", namespace, 1, 255),
    checkText("scope", scope, 0, 512),
    checkText("key", keyText("key", key), 1, 255),
    checkText("step", step, 0, 1 << 20),
  );
  id.writeUInt8((id.readUInt8(6) & 0x0f) | 0x80, 6);
  id.writeUInt8((id.readUInt8(8) & 0x3f) | 0x80, 8);
  return id.toString("hex", 0, 16).replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}
