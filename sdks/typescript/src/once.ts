/** The steps of a protected call: claim, replay or reconcile, run, and record. */

import { types } from "node:util";
import { type Attempt, OwnedAttempt } from "./attempt.js";
import {
  ExpiredError,
  InProgressError,
  InvalidArgumentError,
  MismatchError,
  messageOf,
  OutcomeUnknownError,
  SemelError,
} from "./errors.js";
import { isPlainObject } from "./json.js";
import { describe } from "./keys.js";
import type { CallOptions, ClaimTimes, FailureKind, Payload, Result } from "./model.js";
import * as results from "./results.js";
import type { Session } from "./session.js";
import * as wire from "./wire.js";

/** What `reconcile` returns when the earlier attempt did not act. */
export const NOTHING_HAPPENED = Symbol.for("semel.NOTHING_HAPPENED") as NothingHappened;

/** Not a unique symbol, which TypeScript widens when an async function returns it. */
export type NothingHappened = symbol & { readonly nothingHappened: true };

export type Work<T> = (attempt: Attempt) => T | PromiseLike<T>;

type ErrorClass<E = unknown> = abstract new (...args: never[]) => E;

/** What happens after an attempt that may have acted. */
type AfterUnknown<T> =
  | {
      /** "retry" runs the work again. "hold" keeps the key until someone finds out. */
      onUnknown: "retry" | "hold";
      reconcile?: never;
    }
  | {
      /** Finds out, and returns that attempt's result or NOTHING_HAPPENED. */
      reconcile: Work<NoInfer<T> | NothingHappened>;
      onUnknown?: never;
    };

export type OnceOptions<T = unknown, E = Error> = CallOptions &
  Payload &
  ClaimTimes &
  AfterUnknown<T> & {
    operation: string;
    /** Errors that mean that nothing happened, so a retry runs the work. */
    retryOn?: readonly ErrorClass[];
    /** Errors that are the operation's answer. Retries get a StoredError. */
    finalOn?: readonly ErrorClass<E>[];
    /** What to store of a final error, beside its name and its message. */
    errorData?: (error: E) => Record<string, unknown>;
  };

const NAMES = [
  ...["operation", "scope", "key", "payload", "fingerprint", "onUnknown", "reconcile"],
  ...["retryOn", "finalOn", "errorData", "leaseMs", "waitMs", "retentionMs", "signal"],
];

export async function once<T, E>(
  session: Session,
  options: OnceOptions<T, E>,
  work: Work<T>,
): Promise<T> {
  check(options, work);
  const { operation, reconcile, signal, leaseMs } = options;
  const name = wire.wireName(session.namespace, options);
  const { claim, since } = await session.claim(name, {
    ...options,
    onUnknown: options.onUnknown ?? "reconcile",
    waitMs: options.waitMs ?? defaultWaitMs(leaseMs),
  });
  switch (claim.outcome) {
    case "replay":
      return results.replay(operation, claim.result) as T;
    case "in_progress":
      throw new InProgressError(`${describe(name)} is in progress`, claim.retryAfterMs);
    case "mismatch":
      throw new MismatchError(`${describe(name)} was first used with another payload`);
    case "expired":
      throw new ExpiredError(`${describe(name)} was used, and its result is no longer kept`);
    case "held":
      throw new OutcomeUnknownError(`${describe(name)} is held: an earlier attempt may have acted`);
  }
  if (signal?.aborted) {
    session.release(name, claim.token);
    throw signal.reason;
  }

  const attempt = new OwnedAttempt(session, name, claim, since);
  let value: T | NothingHappened = NOTHING_HAPPENED;
  // Only the work's own errors say what it did. One while finding out says nothing of that.
  let working = false;
  try {
    if (claim.previousUnknown && reconcile) {
      value = await reconcile(attempt);
      if (value === undefined || value === null) {
        throw new TypeError("reconcile must return the result that it found, or NOTHING_HAPPENED");
      }
    }
    if (value === NOTHING_HAPPENED) {
      working = true;
      value = await work(attempt);
      working = false;
    }
    if (isUnfinished(value)) {
      throw new TypeError(`${operation} returned an iterator or promises, so it has not finished`);
    }
  } catch (error) {
    if (error instanceof SemelError) {
      // It may tell of an inner call's success, not of this one's.
      error.unrecorded = false;
      delete error.value;
    }
    const kind = working ? classify(options, error) : "unknown";
    const stored = kind === "final" ? storedError(session, options, error as E) : undefined;
    // Only the class is noted, because operators read the note and messages hold user data.
    await attempt.fail(kind, results.typeName(error), stored, signal);
    throw error;
  }

  try {
    await attempt.complete(storedValue(session, operation, value), signal);
  } catch (error) {
    (error as SemelError).unrecorded = true;
    throw Object.defineProperty(error, "value", { value, configurable: true });
  }
  return value as T;
}

function check<T, E>(options: OnceOptions<T, E>, work: unknown): void {
  wire.checkNames("once", options, NAMES);
  const { operation, onUnknown, reconcile, errorData, retryOn = [], finalOn = [] } = options;
  let problem: string | undefined;
  if (operation === undefined) {
    problem = 'name the operation, as in operation: "charge"';
  } else if (reconcile ? onUnknown !== undefined : onUnknown !== "retry" && onUnknown !== "hold") {
    problem =
      'say what to do when an attempt may have acted, with one of these: onUnknown: "retry" runs ' +
      'the work again, "hold" keeps the key until someone finds out, and reconcile finds out';
  } else if ([work, reconcile ?? work, errorData ?? work].some((f) => typeof f !== "function")) {
    problem = "the work, reconcile and errorData must be functions";
  } else if (types.isGeneratorFunction(work)) {
    problem = "a generator does its work after it returns, so it cannot be protected";
  } else if (![retryOn, finalOn].every((list) => Array.isArray(list) && list.every(isClass))) {
    problem = "retryOn and finalOn must be arrays of classes";
  } else if (finalOn.some((kind) => retryOn.includes(kind))) {
    problem = "a class is in both retryOn and finalOn";
  }
  if (problem) throw new InvalidArgumentError(problem);
}

/** Outlasts one lease, so that a duplicate takes over from an owner that has died. */
function defaultWaitMs(leaseMs: number | undefined): number {
  // Only the server knows the namespace's lease.
  if (leaseMs === undefined) return wire.LONGEST_WAIT_MS;
  return Math.min(Math.max(leaseMs + 5000, 10_000), wire.LONGEST_WAIT_MS);
}

function isClass(kind: unknown): boolean {
  return typeof kind === "function" && kind.prototype !== undefined;
}

/** Such as what `items.map(async …)` returns without Promise.all. */
function isUnfinished(value: unknown): boolean {
  if (typeof value !== "object" || value === null) return false;
  if ("next" in value && typeof value.next === "function") {
    return Symbol.iterator in value || Symbol.asyncIterator in value;
  }
  const isData = Array.isArray(value) || isPlainObject(value);
  return isData && Object.values(value).some(types.isPromise);
}

/** The listed class that is nearest to the error's own decides. */
function classify<T, E>(options: OnceOptions<T, E>, error: unknown): FailureKind {
  for (let level = Object(error); level !== null; level = Object.getPrototypeOf(level)) {
    if (options.finalOn?.some((kind) => kind.prototype === level)) return "final";
    if (options.retryOn?.some((kind) => kind.prototype === level)) return "retryable";
  }
  return "unknown";
}

/** Never throws: the work has run, and must be recorded as finished whatever it returned. */
function storedValue(session: Session, operation: string, value: unknown): Partial<Result> {
  try {
    return results.fromValue(value);
  } catch (error) {
    session.warn(
      `Retries of ${operation} will get ResultOmittedError, since its result cannot be stored: ` +
        messageOf(error),
    );
    return { omitted: true };
  }
}

function storedError<T, E>(
  session: Session,
  options: OnceOptions<T, E>,
  error: E,
): Partial<Result> {
  try {
    return results.fromError(error, options.errorData?.(error) ?? {});
  } catch (problem) {
    session.warn(
      `A final error of ${options.operation} is stored without its data: ${messageOf(problem)}`,
    );
    return results.fromError(error, {});
  }
}
