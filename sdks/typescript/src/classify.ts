/** Decides what an error of the work means, by `finalOn` and `retryOn`. */

import { types } from "node:util";
import type { FailureKind } from "./model.js";

type ErrorClass<E> = abstract new (...args: never[]) => E;

// biome-ignore lint/suspicious/noExplicitAny: as in a promise's catch, anything may be thrown.
type Predicate = (error: any) => boolean;

/** Error classes and predicates, or one predicate. */
export type Errors<E = unknown> = readonly (ErrorClass<E> | Predicate)[] | Predicate;

interface Lists {
  finalOn?: Errors;
  retryOn?: Errors;
}

// A minifier gives shorter names to many classes.
const SHORTEST_NAME = 3;

// The names and codes of errors after which the other side may have acted on what it was sent.
const LOST_ANSWERS = new Set<unknown>([
  ...["TimeoutError", "AbortError", "ETIMEDOUT", "ECONNRESET", "ECONNABORTED", "EPIPE"],
  ...["UND_ERR_SOCKET", "UND_ERR_HEADERS_TIMEOUT", "UND_ERR_BODY_TIMEOUT"],
]);

/** Returns what is wrong with the two options, if anything is. */
export function problemWith({ finalOn = [], retryOn = [] }: Lists): string | undefined {
  const isValid = (errors: Errors) =>
    Array.isArray(errors)
      ? errors.every((item) => typeof item === "function")
      : typeof errors === "function" && !isClass(errors);
  if (!isValid(finalOn) || !isValid(retryOn)) {
    return "retryOn and finalOn must each be a predicate, or an array of classes and predicates";
  }
  const retryable = [retryOn].flat();
  const inBoth = [finalOn].flat().some((item) => retryable.includes(item));
  return inBoth ? "a class or a predicate is in both retryOn and finalOn" : undefined;
}

/** Predicates come first. Then the listed class that is nearest to the error's own decides. */
export function classify({ finalOn = [], retryOn = [] }: Lists, error: unknown): FailureKind {
  const [final, retryable] = [[finalOn].flat(), [retryOn].flat()];
  const accepts = (item: unknown) => {
    const answer = !isClass(item) && (item as Predicate)(error);
    return answer && !types.isPromise(answer);
  };
  try {
    if (final.some(accepts)) return "final";
    if (retryable.some(accepts)) return "retryable";
  } catch {
    return "unknown"; // The work's own error matters more than the predicate's.
  }
  for (let level = Object(error); level !== null; level = Object.getPrototypeOf(level)) {
    if (final.some((kind) => kind.prototype === level)) return "final";
    if (retryable.some((kind) => kind.prototype === level)) {
      return isLostAnswer(error) && !isOwnClass(level, error) ? "unknown" : "retryable";
    }
    // A likeness is not proof enough that nothing happened.
    if (retryable.some((kind) => isTwin(kind.prototype, level))) return "unknown";
    if (final.some((kind) => isTwin(kind.prototype, level))) return "final";
  }
  return "unknown";
}

/** Whether an error is, or was caused by, a timeout or a broken connection. */
function isLostAnswer(error: unknown): boolean {
  const layers = new Set([Object(error)]);
  for (const layer of layers) {
    if (LOST_ANSWERS.has(layer.name) || LOST_ANSWERS.has(layer.code)) return true;
    if (layer.cause) layers.add(Object(layer.cause));
  }
  return false;
}

/** Node's network errors are plain Errors, and those of fetch TypeErrors, so those say nothing. */
function isOwnClass(prototype: object, error: unknown): boolean {
  const isGeneral = [Error, TypeError, DOMException].some((kind) => kind.prototype === prototype);
  return !isGeneral && Object.getPrototypeOf(error) === prototype;
}

function isClass(item: unknown): boolean {
  const { prototype } = item as { prototype?: object };
  return (
    prototype !== undefined &&
    ("message" in prototype || /^class\b/.test(Function.prototype.toString.call(item)))
  );
}

/**
 * A package's ESM and CommonJS builds each define its classes. Two prototypes count as one class's
 * if they and their ancestors have the same names and members.
 */
function isTwin(a: object | null | undefined, b: object | null): boolean {
  if (!a || !b || a === b) return a === b;
  const name = a.constructor?.name ?? "";
  return (
    name.length >= SHORTEST_NAME &&
    name === b.constructor?.name &&
    String(Object.getOwnPropertyNames(a)) === String(Object.getOwnPropertyNames(b)) &&
    isTwin(Object.getPrototypeOf(a), Object.getPrototypeOf(b))
  );
}
