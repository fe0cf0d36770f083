/** JSON that loses nothing: it is exact for large integers, and throws where it cannot be. */

import { randomUUID } from "node:crypto";
import { types } from "node:util";

type Path = (string | number)[];

/** A part of a value that its JSON alone does not give back: its type, then its path. */
export type Revival = [type: "bigint" | "Date" | "Buffer" | "undefined", ...path: Path];

const DEEPEST = 500;
const PLAIN_DIGITS = 20;
const MAY_BE_INEXACT = /[\d.]{16}|\d[eE][+-]?\d{3}/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const utf8 = new TextDecoder("utf-8", { fatal: true });

/** With `toJSON`, an object that has that method is written as what the method returns. */
export function stringify(
  value: unknown,
  { toJSON = true } = {},
): { text: string; revivals: Revival[] } {
  const revivals: Revival[] = [];
  const path: Path = [];

  function part(step: string | number, item: unknown): string {
    if (path.push(step) > DEEPEST)
      throw new TypeError("it contains itself, or is nested too deeply");
    const text = write(item);
    path.pop();
    return text;
  }

  function revived(type: Revival[0], text: string): string {
    revivals.push([type, ...path]);
    return text;
  }

  function write(item: unknown, converted = false): string {
    if (item === null || typeof item === "boolean" || typeof item === "string") {
      return JSON.stringify(item);
    }
    if (item === undefined) return revived("undefined", "null");
    if (typeof item === "number" && Number.isFinite(item)) {
      if (Object.is(item, -0)) return "-0";
      // Digits alone would be read back as a bigint.
      return Math.abs(item) > Number.MAX_SAFE_INTEGER ? item.toExponential() : String(item);
    }
    if (typeof item === "bigint") {
      return Number.isSafeInteger(Number(item)) ? revived("bigint", String(item)) : String(item);
    }
    if (Array.isArray(item)) return `[${Array.from(item, (v, i) => part(i, v)).join(",")}]`;
    if (types.isDate(item)) return revived("Date", `"${item.toISOString()}"`);
    if (types.isUint8Array(item)) return revived("Buffer", `"${base64(item)}"`);
    const convert = (item as { toJSON?: unknown }).toJSON;
    if (toJSON && !converted && typeof convert === "function") {
      return write(convert.call(item, String(path.at(-1) ?? "")), true);
    }
    if (!isPlainObject(item)) {
      throw new TypeError(`it has ${kindOf(item)}, which JSON would not give back`);
    }
    const members = Object.entries(item).filter(([, v]) => v !== undefined);
    return `{${members.map(([name, v]) => `${JSON.stringify(name)}:${part(name, v)}`).join(",")}}`;
  }

  return { text: write(value), revivals };
}

/** An integer beyond 2^53 becomes a bigint. Any other number that would be rounded is an error. */
export function parse(bytes: Uint8Array, revivals: Revival[] = []): unknown {
  const text = utf8.decode(bytes);
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch {
    throw new TypeError("it is not JSON"); // The parser's own message quotes the text.
  }
  const root = { value: MAY_BE_INEXACT.test(text) ? parseExactly(text) : value };
  for (const [type, ...path] of revivals) {
    let holder: Record<string | number, unknown> = root;
    let last: string | number = "value";
    for (const step of path) {
      holder = holder[last] as typeof holder;
      last = step;
      if (!Object.hasOwn(holder, step))
        throw new TypeError("it lacks a part that its header names");
    }
    holder[last] = revive(type, holder[last] as string);
  }
  return root.value;
}

function revive(type: Revival[0], stored: string): unknown {
  switch (type) {
    case "bigint":
      return BigInt(stored);
    case "Date":
      return new Date(stored);
    case "Buffer":
      return Buffer.from(stored, "base64");
    case "undefined":
      return undefined;
    default:
      throw new TypeError("its header names a type that this client does not know");
  }
}

/** Before Node 21 a reviver does not see a number's digits, so they travel as a marked string. */
function parseExactly(text: string): unknown {
  const mark = randomUUID();
  const marked = text.replace(STRING_OR_NUMBER, (token) => {
    if (token.startsWith('"')) return token;
    if (!/[.eE]/.test(token)) {
      return Number.isSafeInteger(Number(token)) ? token : `"${mark}${token}"`;
    }
    if (canonicalNumber(token) === canonicalNumber(String(Number(token)))) return token;
    throw new TypeError("it has a number that JavaScript would round");
  });
  return JSON.parse(marked, (_, item) =>
    typeof item === "string" && item.startsWith(mark) ? BigInt(item.slice(mark.length)) : item,
  );
}

/** Gives one spelling for each exact decimal value, by moving digits. */
export function canonicalNumber(literal: string): string {
  const [mantissa = "", power = "0"] = literal.toLowerCase().split("e");
  const [whole = "", fraction = ""] = mantissa.split(".");
  const padded = (whole + fraction).replace(/^[-0]+/, "");
  let length = padded.length;
  while (padded[length - 1] === "0") length--;
  if (length === 0) return "0";
  const digits = (literal.startsWith("-") ? "-" : "") + padded.slice(0, length);
  const exponent = Number(power) + padded.length - length - fraction.length;
  return exponent >= 0 && exponent <= PLAIN_DIGITS - length
    ? digits + "0".repeat(exponent)
    : `${digits}e${exponent}`;
}

/** It does not compare with Object.prototype, of which a test runner's sandbox has its own. */
export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

export function kindOf(value: unknown): string {
  if (value === undefined || typeof value === "number") return String(value);
  return typeof value === "object"
    ? `an instance of ${value?.constructor?.name}`
    : `a ${typeof value}`;
}

export function base64(bytes: Uint8Array): string {
  return Buffer.from(bytes).toString("base64");
}
