/** Values and final errors as results, and back. docs/reference/client-formats.md has the formats. */

import { messageOf, ResultOmittedError, StoredError } from "./errors.js";
import { isPlainObject, parse, stringify } from "./json.js";
import { isWellFormed, truncate } from "./keys.js";
import type { Result } from "./model.js";
import { fits } from "./wire.js";

const FORMAT = "semel-format";
const ERROR = "error/1";
const OWN_TEXT = "own-text/1";
// Restores what JSON has no type for. The body is plain JSON without it.
const REVIVALS = "semel-js-1";
const ERROR_MESSAGE_CHARACTERS = 10_000;

/** Turns a result into text and back, as `superjson` and `devalue` do. */
export interface Serializer<T> {
  stringify(value: T): string;
  parse(text: string): T;
}

/** Throws if the value cannot be stored. */
export function fromValue<T>(value: T, serializer?: Serializer<T>): Partial<Result> {
  if (!serializer) return asJson(value, []);
  const text = serializer.stringify(value);
  if (typeof text !== "string" || !isWellFormed(text)) {
    throw new TypeError("results.stringify must return valid text");
  }
  return withinLimits({ headers: [[FORMAT, OWN_TEXT]], body: Buffer.from(text) });
}

function asJson(value: unknown, headers: Result["headers"]): Partial<Result> {
  const { text, revivals } = stringify(value);
  if (revivals.length > 0) headers.push([REVIVALS, JSON.stringify(revivals)]);
  return withinLimits({ headers, body: Buffer.from(text) });
}

function withinLimits(result: Partial<Result>): Partial<Result> {
  if (!fits(result)) throw new RangeError("it takes more than 1 MiB");
  return result;
}

/** Throws only if the data cannot be stored. */
export function fromError(error: unknown, data: unknown): Partial<Result> {
  if (!isPlainObject(data)) throw new TypeError("errorData must return a plain object");
  const message = truncate(String((error as Error).message ?? ""), ERROR_MESSAGE_CHARACTERS);
  return asJson({ type: typeName(error), message, data }, [[FORMAT, ERROR]]);
}

/** A class that sets no `name` inherits Error's. */
export function typeName(error: unknown): string {
  const { name, constructor: kind } = Object(error);
  return truncate(typeof name === "string" && name !== "Error" ? name : `${kind?.name}`, 255);
}

/** Returns the first call's value, or throws its final error. */
export function replay(
  operation: string,
  result: Result,
  serializer?: Serializer<unknown>,
): unknown {
  if (result.omitted) {
    const ending = result.failed ? "failed" : "finished";
    throw new ResultOmittedError(`${operation} has ${ending}, but its result is not kept`);
  }
  const headers = new Map(result.headers);
  const format = headers.get(FORMAT);
  if (result.failed && format !== ERROR) {
    // An operator or a plain stub stored it.
    throw new StoredError("Error", Buffer.from(result.body).toString(), { code: result.code });
  }
  let value: unknown;
  try {
    if (format === OWN_TEXT) {
      if (!serializer) throw new TypeError("a serializer stored it, and this call has no results");
      return serializer.parse(Buffer.from(result.body).toString());
    }
    if (!result.failed && format !== undefined) {
      throw new TypeError(`this client does not know the format ${JSON.stringify(format)}`);
    }
    if (result.body.length > 0) {
      value = parse(result.body, JSON.parse(headers.get(REVIVALS) ?? "[]"));
    }
  } catch (error) {
    throw new ResultOmittedError(
      `${operation} has finished, but its result cannot be read: ${messageOf(error)}`,
    );
  }
  if (!result.failed) return value;
  const { type = "Error", message = "", data = {} } = Object(value);
  throw new StoredError(type, message, data);
}
