import { InvalidArgumentError, messageOf, UnavailableError } from "./errors.js";
import type * as pb from "./gen/semel/v1/idempotency.js";
import { parse, stringify } from "./json.js";
import { downstreamKey, type WireName } from "./keys.js";
import { Lease } from "./lease.js";
import type { Checkpoint, FailureKind, Grant, Result } from "./model.js";
import { onAbort, type Session } from "./session.js";
import * as wire from "./wire.js";

// Once its caller has left, an ending gets this long to land before it goes on in the background.
const ENDING_GRACE_MS = 2000;

/** What running work knows of its claim. */
export interface Attempt {
  /** Counts the key's grants from 1. It can serve as a fencing token. */
  readonly attempt: number;
  /** An earlier attempt may have acted. */
  readonly previousUnknown: boolean;
  /** Another attempt has the key, or may have: the lease ran out and is not yet renewed. */
  readonly leaseLost: boolean;
  /** Aborts, with a LeaseLostError, when another attempt has taken the key. */
  readonly signal: AbortSignal;
  /** An idempotency key for a provider: a UUID that is the same on every attempt. */
  downstreamKey(step: string): string;
  /** The value that this attempt or an earlier one saved last, or undefined if there is none. */
  loadCheckpoint<T = unknown>(): T | undefined;
  /** Stores the value as JSON for later attempts. Rejects with LeaseLostError after a takeover. */
  saveCheckpoint(value: unknown): Promise<void>;
}

/** How an attempt failed. */
export interface Failure {
  kind: FailureKind;
  /** A note for operators. */
  message: string;
  result?: Partial<Result> | undefined;
  /** Frees the key for another payload. */
  unbind?: boolean;
}

/** An attempt as `once` holds it. Its lease is renewed from the grant until the ending has landed. */
export class OwnedAttempt implements Attempt {
  readonly attempt: number;
  readonly previousUnknown: boolean;
  /** Where the result came from, if it may be an earlier attempt's. */
  source: keyof typeof wire.SOURCES | undefined;

  readonly #session: Session;
  readonly #owner: WireName & { token: string };
  readonly #lease: Lease;
  #checkpoint: Checkpoint | undefined;
  #sequence: bigint;

  constructor(session: Session, name: WireName, grant: Grant, since: number) {
    this.attempt = grant.attempt;
    this.previousUnknown = grant.previousUnknown;
    this.#session = session;
    this.#owner = { ...name, token: grant.token };
    this.#lease = new Lease(session, this.#owner, grant.leaseMs, since);
    this.#checkpoint = grant.checkpoint;
    this.#sequence = grant.checkpoint?.sequence ?? 0n;
  }

  get leaseLost(): boolean {
    return this.#lease.lost;
  }

  get signal(): AbortSignal {
    return this.#lease.signal;
  }

  downstreamKey(step: string): string {
    const { namespace, scope, key } = this.#owner;
    return downstreamKey(namespace, scope, key, step);
  }

  loadCheckpoint<T>(): T | undefined {
    return this.#checkpoint && (parse(this.#checkpoint.data) as T);
  }

  async saveCheckpoint(value: unknown): Promise<void> {
    const data = checkpointData(value);
    // A save that timed out may still land, so its sequence is never used again.
    const checkpoint = { sequence: ++this.#sequence, data };
    await this.#lease.renew(wire.checkpointMessage(checkpoint));
    if ((this.#checkpoint?.sequence ?? -1n) < checkpoint.sequence) this.#checkpoint = checkpoint;
  }

  /** For a grant that lapsed before it was read. Rejects, and withdraws it, unless it is still ours. */
  async confirm(): Promise<void> {
    try {
      await this.#lease.renew();
    } catch (error) {
      this.#lease.end();
      this.#session.withdraw(this.#owner, { token: this.#owner.token });
      throw error;
    }
  }

  complete(result: Partial<Result>, signal: AbortSignal | undefined): Promise<void> {
    const complete = { ...this.#owner, result: wire.resultMessage(result) };
    return this.#end({ complete }, this.#session.recordTimeoutMs, signal);
  }

  /** For a result that a receipt holds. It stands whatever Semel says, so this never rejects. */
  async recordBriefly(stored: Partial<Result>): Promise<void> {
    const request = { ...this.#owner, result: wire.resultMessage(stored) };
    const kind = wire.FAILURE_KINDS.final;
    const operation = stored.failed ? { fail: { ...request, kind } } : { complete: request };
    const waitMs = Math.min(ENDING_GRACE_MS, this.#session.recordTimeoutMs);
    await this.#end(operation, waitMs, undefined).catch(() => {});
  }

  /** Never rejects, since the work's own error matters more. */
  async fail({ kind, result, ...rest }: Failure, signal: AbortSignal | undefined): Promise<void> {
    const fail = {
      ...this.#owner,
      ...rest,
      kind: wire.FAILURE_KINDS[kind],
      result: result && wire.resultMessage(result),
    };
    const waitMs = result ? this.#session.recordTimeoutMs : this.#session.timeoutMs;
    await this.#end({ fail }, waitMs, signal).catch(() => {});
  }

  /** The ending goes out, and the lease is kept, whether or not the caller's signal has aborted. */
  #end(operation: pb.Operation, waitMs: number, signal: AbortSignal | undefined): Promise<void> {
    const request = operation.complete ?? operation.fail;
    if (this.source && request?.result) request.source = wire.SOURCES[this.source];
    const ending = { operation, attempt: this.attempt, lease: this.#lease };
    const gone = { aborted: false };
    const landed = this.#session.backlog.send(ending, waitMs, gone);
    if (!signal) return landed;
    return new Promise((resolve, reject) => {
      let timer: NodeJS.Timeout | undefined;
      const leave = () => {
        gone.aborted = true;
        reject(
          new UnavailableError("the caller has left, and recording goes on in the background"),
        );
      };
      const stopListening = onAbort(signal, () => {
        timer = setTimeout(leave, ENDING_GRACE_MS);
      });
      landed.then(resolve, reject).finally(() => {
        stopListening();
        clearTimeout(timer);
      });
    });
  }
}

/** A checkpoint has no header that could restore a Date, bytes or a small bigint. */
function checkpointData(value: unknown): Buffer {
  let problem: string;
  try {
    const { text, revivals } = stringify(value, { toJSON: false });
    if (!revivals[0]) return Buffer.from(text);
    problem = `JSON would not give back its ${revivals[0][0]}`;
  } catch (error) {
    problem = messageOf(error);
  }
  throw new InvalidArgumentError(`the checkpoint cannot be stored: ${problem}`);
}
