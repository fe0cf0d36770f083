/** The arguments and the answers of the low-level calls. */

import type { Key } from "./keys.js";

/** Names a record within the client's namespace. */
export interface Name {
  /** Names the work, such as "charge". Without it, `scope` is sent as it is. */
  operation?: string;
  /**
   * The tenant or the account, from your own authentication. Whoever gives the same operation,
   * scope and key gets the same result.
   */
  scope?: Key;
  /** The idempotency key: 1 to 255 characters. */
  key: Key;
}

export interface CallOptions extends Name {
  /** Stops the wait for Semel. The call then rejects with the signal's reason. */
  signal?: AbortSignal | undefined;
}

/** What a retry must repeat. Only a digest of it leaves the process. */
export type Payload =
  { payload: unknown; fingerprint?: never } | { fingerprint: string; payload?: never };

export interface ClaimTimes {
  /** How long the key stays taken if this process dies: 100 ms to 24 h. By default the namespace's. */
  leaseMs?: number | undefined;
  /** How long to wait for another attempt to end: 60 s at most. */
  waitMs?: number | undefined;
  /** How long the result replays, if longer than the namespace's retention. */
  retentionMs?: number | undefined;
}

/**
 * What a key is for, to operators and reconcilers: 8 at most. A name is 1 to 64 of A-Z, a-z, 0-9, "_",
 * "-" and ".". A value is up to 256 characters, with no control characters. An undefined one is left out.
 */
export type Labels = Record<string, Key | undefined>;

export type ClaimOptions = CallOptions &
  Payload &
  ClaimTimes & {
    scope: Key;
    labels?: Labels | undefined;
    onUnknown?: "retry" | "hold" | "reconcile";
  };

export interface CompleteOptions extends CallOptions {
  token: string;
  result?: Partial<Result>;
}

export interface FailOptions extends CallOptions {
  token: string;
  kind: FailureKind;
  /** The error to replay, with "final" only. */
  result?: Partial<Result>;
  /** A note for operators. Its first 1,024 characters are kept. */
  message?: string;
}

export interface RenewOptions extends CallOptions {
  token: string;
  leaseMs?: number | undefined;
  checkpoint?: Checkpoint;
}

/** With a payload or a fingerprint, the answer's `matches` says whether the key was used for it. */
export type LookupOptions = CallOptions & Partial<Payload> & Pick<ClaimTimes, "waitMs">;

/** What a failed attempt is known to have done: nothing, its final answer, or who knows what. */
export type FailureKind = "retryable" | "final" | "unknown";

/** What an operation produced. The body and the headers may take 1 MiB in all. */
export interface Result {
  code: number;
  headers: [name: string, value: string][];
  body: Uint8Array;
  /** The result is a final error. `fail` sets it. */
  failed: boolean;
  /** The operation finished, but its body is not stored. */
  omitted: boolean;
}

/** A recovery point. The one with the highest sequence is handed to later attempts. */
export interface Checkpoint {
  sequence: bigint;
  data: Uint8Array;
}

export interface Grant {
  outcome: "acquired";
  /** A secret that proves ownership. */
  token: string;
  attempt: number;
  leaseMs: number;
  previousUnknown: boolean;
  checkpoint: Checkpoint | undefined;
}

/** What a client has yet to tell Semel. */
export interface Unrecorded {
  /** Attempts that have ended, and wait for Semel to store that. */
  results: number;
  /** Claims whose work never began, and that wait to be taken back. */
  withdrawals: number;
  /** The bytes that both hold, 64 MiB at most. */
  size: number;
  /** Results that were lost because they did not fit. */
  dropped: number;
  /** Results that were lost because `close` gave them up. */
  abandoned: number;
}

/** The answer to a claim. Do the work only if the outcome is "acquired". */
export type Claim =
  | Grant
  | { outcome: "replay"; attempt: number; result: Result; expiresAt: Date | undefined }
  | { outcome: "in_progress"; retryAfterMs: number }
  | { outcome: "mismatch" | "expired" | "held" };

/** The answer to a lookup. All times are the store's. */
export interface KeyRecord {
  state: "absent" | "started" | "completed" | "failed" | "unknown" | "expired";
  attempt: number;
  previousUnknown: boolean;
  held: boolean;
  matches: boolean | undefined;
  result: Result | undefined;
  checkpoint: Checkpoint | undefined;
  message: string;
  labels: Record<string, string>;
  createdAt: Date | undefined;
  updatedAt: Date | undefined;
  leaseExpiresAt: Date | undefined;
  expiresAt: Date | undefined;
  forgottenAt: Date | undefined;
}
