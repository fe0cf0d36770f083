import { status } from "@grpc/grpc-js";

/** The base of Semel's errors. They have the names of the Python client's. */
export class SemelError extends Error {
  override name = "SemelError";
  /** A stable name, such as "LEASE_LOST". */
  reason = "";
  /** The gRPC status, if there was one. */
  code: number | undefined;
  /** The work succeeded, but its result is not stored yet. */
  unrecorded = false;
  /** With `unrecorded`, what the work returned. It is not enumerable, so loggers pass it over. */
  declare value?: unknown;
}

/** Another attempt owns the key. */
export class InProgressError extends SemelError {
  override name = "InProgressError";
  override reason = "IN_PROGRESS";

  constructor(
    message: string,
    readonly retryAfterMs: number,
  ) {
    super(message);
  }
}

/** The key was first used with another payload. */
export class MismatchError extends SemelError {
  override name = "MismatchError";
  override reason = "MISMATCH";
}

/** The key was used, and its result is no longer kept. */
export class ExpiredError extends SemelError {
  override name = "ExpiredError";
  override reason = "EXPIRED";
}

/** An earlier attempt may have acted. The key is held until someone finds out. */
export class OutcomeUnknownError extends SemelError {
  override name = "OutcomeUnknownError";
  override reason = "HELD";
}

/** The replay of a final failure. `message` is the first error's. */
export class StoredError extends SemelError {
  override name = "StoredError";
  override reason = "STORED_ERROR";

  constructor(
    readonly typeName: string,
    message: string,
    readonly data: Record<string, unknown>,
  ) {
    super(message);
  }
}

/** The operation has finished, but its result was not stored or cannot be rebuilt. */
export class ResultOmittedError extends SemelError {
  override name = "ResultOmittedError";
  override reason = "RESULT_OMITTED";
}

/** This attempt no longer owns the key. */
export class LeaseLostError extends SemelError {
  override name = "LeaseLostError";
  override reason = "LEASE_LOST";
}

/** This attempt has already ended in another way. */
export class AlreadyFinishedError extends LeaseLostError {
  override name = "AlreadyFinishedError";
  override reason = "ALREADY_FINISHED";
}

/** The service gave no answer in time. A write may have landed. */
export class UnavailableError extends SemelError {
  override name = "UnavailableError";
  override reason = "UNAVAILABLE";
}

/** An input or a setting is malformed or over its limit. Nothing was changed. */
export class InvalidArgumentError extends SemelError {
  override name = "InvalidArgumentError";
  override reason = "INVALID_ARGUMENT";
}

/** The server has no such namespace. */
export class UnknownNamespaceError extends SemelError {
  override name = "UnknownNamespaceError";
  override reason = "UNKNOWN_NAMESPACE";
}

/** The bearer token is missing or unknown, or lacks the namespace or the role. */
export class AuthError extends SemelError {
  override name = "AuthError";
}

/** A receipt could not be read or written, or the work ended the transaction that it belongs to. */
export class ReceiptError extends SemelError {
  override name = "ReceiptError";
  override reason = "RECEIPT";
}

/** Why a try failed. It becomes an error only if no resend follows. */
export interface Status {
  code: number;
  reason: string;
  message: string;
}

const BY_REASON = new Map<string, typeof SemelError>([
  ["LEASE_LOST", LeaseLostError],
  ["ALREADY_FINISHED", AlreadyFinishedError],
  ["UNKNOWN_NAMESPACE", UnknownNamespaceError],
]);

const BY_CODE = new Map<number, typeof SemelError>([
  [status.INVALID_ARGUMENT, InvalidArgumentError],
  [status.UNAUTHENTICATED, AuthError],
  [status.PERMISSION_DENIED, AuthError],
  [status.UNAVAILABLE, UnavailableError],
  [status.DEADLINE_EXCEEDED, UnavailableError],
  [status.RESOURCE_EXHAUSTED, UnavailableError],
  // gRPC's core sheds load as CANCELLED, and reports a broken stream as INTERNAL or UNKNOWN.
  [status.CANCELLED, UnavailableError],
  [status.INTERNAL, UnavailableError],
  [status.UNKNOWN, UnavailableError],
]);

export function worthResending({ code }: Status): boolean {
  return BY_CODE.get(code) === UnavailableError;
}

/**
 * Says that sending an ending again cannot change the answer. A token or a namespace that is refused
 * may be back after the server's next reload.
 */
export function isLastWord(error: unknown): boolean {
  return error instanceof LeaseLostError || error instanceof InvalidArgumentError;
}

export function errorFrom({ code, reason, message }: Status): SemelError {
  const error = new (BY_REASON.get(reason) ?? BY_CODE.get(code) ?? SemelError)(message);
  error.code = code;
  error.reason = reason || (status[code] ?? "");
  return error;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
