/** The steps of a protected call: claim, replay or reconcile, run, and record. */

import { types } from "node:util";
import { type Attempt, type Failure, OwnedAttempt } from "./attempt.js";
import { classify, type Errors, problemWith } from "./classify.js";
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
import { describe, type Key, type WireName } from "./keys.js";
import type { CallOptions, ClaimOptions, ClaimTimes, Labels, Payload, Result } from "./model.js";
import { refuseOuterTransaction } from "./outer-transaction.js";
import * as results from "./results.js";
import type { Session } from "./session.js";
import * as wire from "./wire.js";

/** What `reconcile` returns when the earlier attempt did not act. */
export const NOTHING_HAPPENED = Symbol.for("semel.NOTHING_HAPPENED") as NothingHappened;

/** Not a unique symbol, which TypeScript widens when an async function returns it. */
export type NothingHappened = symbol & { readonly nothingHappened: true };

export type Work<T> = (attempt: Attempt) => T | PromiseLike<T>;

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

/** What `once` and `onceInTransaction` both take. */
export type SharedOptions<T = unknown, E = Error> = CallOptions &
  Payload &
  ClaimTimes & {
    operation: string;
    /** The account, from your own authentication. "" says that keys are unique across all accounts. */
    scope: Key;
    labels?: Labels | undefined;
    /** Errors that mean that nothing happened, so a retry runs the work. */
    retryOn?: Errors;
    /** Errors that are the operation's answer. Retries get a StoredError. */
    finalOn?: Errors<E>;
    /** What to store of a final error, beside its name and its message. */
    errorData?: (error: E) => Record<string, unknown>;
    /** Stores the result in place of JSON, so that a replay has the first call's classes. */
    results?: results.Serializer<NoInfer<T>>;
  };

export type OnceOptions<T = unknown, E = Error> = SharedOptions<T, E> & AfterUnknown<T>;

/** A call that has been granted its key. */
export interface Granted {
  attempt: OwnedAttempt;
  name: WireName;
  fingerprint: string;
}

const SHARED_NAMES = [
  ...["operation", "scope", "key", "payload", "fingerprint", "retryOn", "finalOn", "errorData"],
  ...["results", "leaseMs", "waitMs", "retentionMs", "labels", "signal"],
];

export async function once<T, E>(
  session: Session,
  options: OnceOptions<T, E>,
  work: Work<T>,
): Promise<T> {
  const { reconcile, onUnknown, signal } = options;
  check("once", options, work, ["onUnknown", "reconcile"]);
  if (reconcile ? onUnknown !== undefined : onUnknown !== "retry" && onUnknown !== "hold") {
    throw new InvalidArgumentError(
      'say what to do when an attempt may have acted, with one of these: onUnknown: "retry" runs ' +
        'the work again, "hold" keeps the key until someone finds out, and reconcile finds out',
    );
  }
  if (reconcile && typeof reconcile !== "function") {
    throw new InvalidArgumentError("reconcile must be a function");
  }
  return protect(session, options, onUnknown ?? "reconcile", async ({ attempt }) => {
    let value: T | NothingHappened = NOTHING_HAPPENED;
    // Only the work's own errors say what it did, and not those of reconcile or of Semel's checks.
    let working = false;
    try {
      if (attempt.previousUnknown && reconcile) {
        value = await reconcile(attempt);
        attempt.source = value === NOTHING_HAPPENED ? "work" : "reconciled";
        if (value === undefined || value === null) {
          throw new TypeError(
            "reconcile must return the result that it found, or NOTHING_HAPPENED",
          );
        }
      }
      if (value === NOTHING_HAPPENED) {
        value = await refuseOuterTransaction(async () => {
          working = true;
          // A query builder sends its query only when it is awaited, so that is watched too.
          const returned = await work(attempt);
          working = false;
          return returned;
        });
      }
      checkFinished(options.operation, value);
    } catch (error) {
      await attempt.fail(failureOf(session, options, error, working), signal);
      throw error;
    }
    try {
      await attempt.complete(storedValue(session, options, value as T), signal);
    } catch (error) {
      (error as SemelError).unrecorded = true;
      throw Object.defineProperty(error, "value", { value, configurable: true });
    }
    return value as T;
  });
}

/** Claims the key, and calls `run` if it is granted. `run` ends the attempt. */
export async function protect<T, E>(
  session: Session,
  options: SharedOptions<T, E>,
  afterUnknown: NonNullable<ClaimOptions["onUnknown"]> | "receipt",
  run: (granted: Granted) => Promise<T>,
): Promise<T> {
  const { operation, signal, leaseMs, waitMs = defaultWaitMs(leaseMs) } = options;
  const name = wire.wireName(session.namespace, options);
  const hasReceipt = afterUnknown === "receipt";
  const request = {
    ...options,
    waitMs,
    onUnknown: hasReceipt ? "reconcile" : afterUnknown,
  } as const;
  const { claim, fingerprint, since } = await session.claim(name, request, hasReceipt);
  switch (claim.outcome) {
    case "replay":
      return results.replay(operation, claim.result, options.results) as T;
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
    session.withdraw(name, { token: claim.token });
    throw signal.reason;
  }
  const attempt = new OwnedAttempt(session, name, claim, since);
  // Other work may have blocked the event loop while the grant lay unread.
  if (attempt.leaseLost) await attempt.confirm();
  return run({ attempt, name, fingerprint });
}

export function check<T, E>(
  method: string,
  options: SharedOptions<T, E>,
  work: unknown,
  moreNames: string[],
): void {
  wire.checkNames(method, options, [...SHARED_NAMES, ...moreNames]);
  wire.checkScope(options);
  const { operation, errorData, results: serializer = JSON } = options;
  let problem: string | undefined;
  if (operation === undefined) {
    problem = 'name the operation, as in operation: "charge"';
  } else if ([work, errorData ?? work].some((f) => typeof f !== "function")) {
    problem = "the work and errorData must be functions";
  } else if (types.isGeneratorFunction(work)) {
    problem = "a generator does its work after it returns, so it cannot be protected";
  } else if ([serializer?.stringify, serializer?.parse].some((f) => typeof f !== "function")) {
    problem = "results must have the functions stringify and parse";
  } else {
    problem = problemWith(options);
  }
  if (problem) throw new InvalidArgumentError(problem);
}

/** Outlasts one lease, so that a duplicate takes over from an owner that has died. */
function defaultWaitMs(leaseMs: number | undefined): number {
  // Only the server knows the namespace's lease.
  if (leaseMs === undefined) return wire.LONGEST_WAIT_MS;
  return Math.min(Math.max(leaseMs + 5000, 10_000), wire.LONGEST_WAIT_MS);
}

export function checkFinished(operation: string, value: unknown): void {
  if (isUnfinished(value)) {
    throw new TypeError(`${operation} returned an iterator or promises, so it has not finished`);
  }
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

/** What to tell Semel of an error. Only one that the work itself threw can be final or retryable. */
export function failureOf<T, E>(
  session: Session,
  options: SharedOptions<T, E>,
  error: unknown,
  fromWork: boolean,
): Failure {
  if (error instanceof SemelError) {
    // It may tell of an inner call's success, not of this one's.
    error.unrecorded = false;
    delete error.value;
  }
  const kind = fromWork ? classify(options, error) : "unknown";
  const result = kind === "final" ? storedError(session, options, error as E) : undefined;
  // Only the class is noted, because operators read the note and messages hold user data.
  return { kind, message: results.typeName(error), result };
}

/** Never throws: the work has run, and must be recorded as finished whatever it returned. */
export function storedValue<T, E>(
  session: Session,
  { operation, results: serializer }: SharedOptions<T, E>,
  value: T,
): Partial<Result> {
  try {
    return results.fromValue(value, serializer);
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
  options: SharedOptions<T, E>,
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
