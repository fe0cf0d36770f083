/** Options to requests, and responses to values. JavaScript callers have no compiler to check them. */

import { types } from "node:util";
import { InvalidArgumentError, SemelError } from "./errors.js";
import { fingerprint } from "./fingerprint.js";
import type { Duration } from "./gen/google/protobuf/duration.js";
import * as pb from "./gen/semel/v1/idempotency.js";
import { isPlainObject } from "./json.js";
import { checkText, keyText, type WireName, wireScope } from "./keys.js";
import type { Checkpoint, Claim, KeyRecord, Name, Payload, Result } from "./model.js";

const RESULT_BYTES = 1 << 20;
const RESULT_HEADERS = 1000;
const CHECKPOINT_BYTES = 64 << 10;
const LONGEST_SPAN_MS = 10 * 365 * 86_400_000;
export const LONGEST_WAIT_MS = 60_000;

export const ON_UNKNOWN = {
  retry: pb.OnUnknown.ON_UNKNOWN_RETRY,
  hold: pb.OnUnknown.ON_UNKNOWN_HOLD,
  reconcile: pb.OnUnknown.ON_UNKNOWN_RECONCILE,
};

export const FAILURE_KINDS = {
  retryable: pb.FailureKind.FAILURE_KIND_RETRYABLE,
  final: pb.FailureKind.FAILURE_KIND_FINAL,
  unknown: pb.FailureKind.FAILURE_KIND_UNKNOWN,
};

export const SOURCES = {
  work: pb.Source.SOURCE_WORK,
  reconciled: pb.Source.SOURCE_RECONCILED,
  receipt: pb.Source.SOURCE_RECEIPT,
};

/** A misspelt `scope` would otherwise put every account on one record. */
export function checkNames(what: string, options: unknown, known: readonly string[]): void {
  if (!isPlainObject(options)) throw new InvalidArgumentError(`${what} takes a plain object`);
  for (const name in options) {
    if (!known.includes(name)) {
      throw new InvalidArgumentError(`${what} has no ${name}. It takes ${known.join(", ")}`);
    }
  }
}

export function choice<T>(name: string, choices: Record<string, T>, given: string): T {
  if (Object.hasOwn(choices, given)) return choices[given] as T;
  throw new InvalidArgumentError(`${name} must be one of ${Object.keys(choices).join(", ")}`);
}

export function milliseconds(name: string, value: number, most = LONGEST_SPAN_MS): number {
  if (typeof value === "number" && value >= 0 && value <= most) return value;
  throw new InvalidArgumentError(`${name} must be milliseconds, from 0 to ${most}`);
}

export function duration(name: string, value: number | undefined): Duration | undefined {
  if (value === undefined) return undefined;
  const whole = Math.round(milliseconds(name, value));
  return { seconds: BigInt(Math.floor(whole / 1000)), nanos: (whole % 1000) * 1e6 };
}

export function readMs(span: Duration | undefined): number {
  return Number(span?.seconds ?? 0) * 1000 + (span?.nanos ?? 0) / 1e6;
}

export function checkScope({ scope }: Name): void {
  if (scope !== undefined) return;
  throw new InvalidArgumentError(
    "scope is required: give the account, so that one cannot replay another's result, " +
      'or scope: "" if keys are unique across all accounts',
  );
}

export function wireName(namespace: string, name: Name): WireName {
  // `scope: user?.id` with no user is a mistake, not a wish to share keys.
  const given = "scope" in name ? keyText("scope", name.scope) : "";
  const scope = "operation" in name ? wireScope(name.operation as string, given) : given;
  return {
    namespace,
    scope: checkText("operation with scope", scope, 0, 512),
    key: checkText("key", keyText("key", name.key), 1, 255),
  };
}

export function fingerprintOf(options: Partial<Payload>): string {
  if ((options.payload === undefined) === (options.fingerprint === undefined)) {
    throw new InvalidArgumentError("give one of payload and fingerprint");
  }
  return options.payload === undefined
    ? checkText("fingerprint", options.fingerprint, 1, 255)
    : fingerprint(options.payload);
}

export function fits({ headers = [], body }: Partial<Result>): boolean {
  const size = headers.flat().reduce((sum, text) => sum + Buffer.byteLength(text), 0);
  return size + (body?.length ?? 0) <= RESULT_BYTES && headers.length <= RESULT_HEADERS;
}

/** The bytes are copied, since a call may outlive its caller. */
export function resultMessage(result: Partial<Result>): pb.Result {
  checkNames("result", result, ["code", "headers", "body", "failed", "omitted"]);
  const { code = 0, headers = [], body = Buffer.alloc(0), failed, omitted } = result;
  if (!types.isUint8Array(body) || (code | 0) !== code) {
    throw new InvalidArgumentError("a result's body must be a Uint8Array, and its code an int32");
  }
  if (!Array.isArray(headers) || !headers.every((h) => Array.isArray(h) && h.length === 2)) {
    throw new InvalidArgumentError("a result's headers must be an array of [name, value] pairs");
  }
  const pairs = headers.map(([name, value]) => ({
    name: checkText("a header's name", name, 0, RESULT_BYTES),
    value: checkText("a header's value", value, 0, RESULT_BYTES),
  }));
  if (!fits(result)) {
    throw new InvalidArgumentError("a result may take 1 MiB and 1,000 headers at most");
  }
  return { code, headers: pairs, body: Buffer.from(body), failed: !!failed, omitted: !!omitted };
}

export function checkpointMessage({ sequence, data }: Checkpoint): pb.Checkpoint {
  if (typeof sequence !== "bigint" || sequence !== BigInt.asUintN(63, sequence)) {
    throw new InvalidArgumentError("a checkpoint's sequence must be a bigint, from 0 to 2^63 - 1");
  }
  if (!types.isUint8Array(data) || data.length > CHECKPOINT_BYTES) {
    throw new InvalidArgumentError("a checkpoint's data must be bytes, 64 KiB at most");
  }
  return { sequence, data: Buffer.from(data) };
}

/** The bytes are copied, since the response that holds them has other callers' results too. */
export function readResult(result: pb.Result): Result {
  return {
    code: result.code ?? 0,
    headers: (result.headers ?? []).map(({ name = "", value = "" }) => [name, value]),
    body: ownBytes(result.body),
    failed: result.failed ?? false,
    omitted: result.omitted ?? false,
  };
}

function readCheckpoint(checkpoint: pb.Checkpoint | undefined): Checkpoint | undefined {
  return checkpoint && { sequence: checkpoint.sequence ?? 0n, data: ownBytes(checkpoint.data) };
}

function ownBytes(bytes: Uint8Array | undefined): Uint8Array {
  return new Uint8Array(bytes ?? []);
}

export function readClaim(response: pb.ClaimResponse = {}): Claim {
  const attempt = Number(response.attempt);
  switch (response.outcome) {
    case pb.Outcome.OUTCOME_ACQUIRED:
      return {
        outcome: "acquired",
        token: response.token ?? "",
        attempt,
        leaseMs: readMs(response.lease),
        previousUnknown: response.previousUnknown ?? false,
        checkpoint: readCheckpoint(response.checkpoint),
      };
    case pb.Outcome.OUTCOME_REPLAY: {
      const result = readResult(response.result ?? {});
      return { outcome: "replay", attempt, result, expiresAt: response.expiresAt };
    }
    case pb.Outcome.OUTCOME_IN_PROGRESS:
      return { outcome: "in_progress", retryAfterMs: readMs(response.retryAfter) };
    case pb.Outcome.OUTCOME_MISMATCH:
      return { outcome: "mismatch" };
    case pb.Outcome.OUTCOME_EXPIRED:
      return { outcome: "expired" };
    case pb.Outcome.OUTCOME_HELD:
      return { outcome: "held" };
    default:
      throw new SemelError(`this client does not know the outcome ${response.outcome}`);
  }
}

export function readLookup(response: pb.LookupResponse = {}): KeyRecord {
  const state = pb.State[response.state ?? 0]?.replace("STATE_", "").toLowerCase();
  if (!response.state || !state) {
    throw new SemelError(`this client does not know the state ${response.state}`);
  }
  return {
    state: state as KeyRecord["state"],
    attempt: Number(response.attempt),
    previousUnknown: response.previousUnknown ?? false,
    held: response.held ?? false,
    matches: response.matches,
    result: response.result && readResult(response.result),
    checkpoint: readCheckpoint(response.checkpoint),
    message: response.message ?? "",
    labels: response.labels ?? {},
    createdAt: response.createdAt,
    updatedAt: response.updatedAt,
    leaseExpiresAt: response.leaseExpiresAt,
    expiresAt: response.expiresAt,
    forgottenAt: response.forgottenAt,
  };
}
