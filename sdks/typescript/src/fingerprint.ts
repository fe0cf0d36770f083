/** The canonical form is a stored format, specified in docs/reference/fingerprint.md. */

import { createHash } from "node:crypto";
import { types } from "node:util";
import { InvalidArgumentError } from "./errors.js";
import { base64, canonicalNumber, isPlainObject, kindOf } from "./json.js";
import { isWellFormed } from "./keys.js";

const DEEPEST = 100;
const LONGEST_NUMBER = 1000;

/**
 * Returns the digest by which Semel tells a retry from another request. It is that of the
 * payload's JSON, and the same in every language.
 */
export function fingerprint(payload: unknown): string {
  return `v1:${createHash("sha256").update(canonical(payload, 0)).digest("hex")}`;
}

function canonical(value: unknown, depth: number): string {
  if (value === null || typeof value === "boolean") return String(value);
  if (typeof value === "string") {
    return isWellFormed(value) ? JSON.stringify(value) : refuse("an unpaired surrogate");
  }
  if (typeof value === "bigint") {
    const digits = String(value);
    return digits.length > LONGEST_NUMBER
      ? refuse("a number longer than 1,000 characters")
      : canonicalNumber(digits);
  }
  if (typeof value === "number") {
    if (Number.isSafeInteger(value)) return String(value);
    if (!Number.isFinite(value)) refuse("NaN or Infinity");
    // JSON.parse gives the same number for two such ids.
    if (Number.isInteger(value)) {
      refuse("a number beyond 2^53, which may have been rounded. Give it as a bigint");
    }
    return canonicalNumber(String(value));
  }
  if (typeof value !== "object") refuse(`${kindOf(value)}, which is not JSON`);
  if (depth === DEEPEST) refuse(`more than ${DEEPEST} levels, or contains itself`);
  if (Array.isArray(value)) {
    return `[${Array.from(value, (item) => canonical(item, depth + 1)).join(",")}]`;
  }
  if (types.isUint8Array(value)) return `"${base64(value)}"`;
  if (types.isDate(value) && Number.isNaN(value.getTime())) refuse("an invalid Date");
  if ("toJSON" in value && typeof value.toJSON === "function") {
    return canonical(value.toJSON(), depth + 1);
  }
  // Its private fields and its getters would go unseen.
  if (!isPlainObject(value)) refuse(`${kindOf(value)}. Give a plain object or an array`);
  const members = Object.entries(value)
    .filter(([, item]) => item !== undefined)
    .sort(([a], [b]) => byCodePoint(a, b))
    .map(([name, item]) => `${canonical(name, depth)}:${canonical(item, depth + 1)}`);
  return `{${members.join(",")}}`;
}

/** JavaScript's own order is that of UTF-16, which differs beyond U+FFFF. */
function byCodePoint(a: string, b: string): number {
  let i = 0;
  while (i < a.length && a[i] === b[i]) i++;
  return (a.codePointAt(i) ?? -1) - (b.codePointAt(i) ?? -1);
}

function refuse(what: string): never {
  throw new InvalidArgumentError(`payload cannot be fingerprinted: it has ${what}`);
}
