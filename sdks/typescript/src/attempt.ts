import {
  AlreadyFinishedError,
  InvalidArgumentError,
  LeaseLostError,
  messageOf,
  UnavailableError,
} from "./errors.js";
import type * as pb from "./gen/semel/v1/idempotency.js";
import { parse, stringify } from "./json.js";
import { checkText, describe, downstreamKey, type WireName } from "./keys.js";
import type { Checkpoint, FailureKind, Grant, Result } from "./model.js";
import { onAbort, type Session } from "./session.js";
import { type Call, TRY_MS } from "./transport.js";
import * as wire from "./wire.js";

// Once its caller has left, an ending gets this long to land before it goes on in the background.
const ENDING_GRACE_MS = 2000;
const SHORTEST_TRY_MS = 300;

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

/** An attempt as `once` holds it. It renews the lease from the grant until the ending has landed. */
export class OwnedAttempt implements Attempt {
  readonly attempt: number;
  readonly previousUnknown: boolean;

  readonly #session: Session;
  readonly #name: WireName;
  readonly #grant: Grant;
  readonly #ended = { aborted: false };
  // Made on first use, since most work never looks and a controller is slow to make.
  #takeover: AbortController | undefined;
  #renewer: NodeJS.Timeout | undefined;
  #leaseEnds: number;
  #checkpoint: Checkpoint | undefined;
  #sequence: bigint;

  constructor(session: Session, name: WireName, grant: Grant, since: number) {
    this.attempt = grant.attempt;
    this.previousUnknown = grant.previousUnknown;
    this.#session = session;
    this.#name = name;
    this.#grant = grant;
    this.#leaseEnds = since + grant.leaseMs;
    this.#checkpoint = grant.checkpoint;
    this.#sequence = grant.checkpoint?.sequence ?? 0n;
    this.#renewAt(since + grant.leaseMs / 3);
  }

  get leaseLost(): boolean {
    return !!this.#takeover?.signal.aborted || performance.now() > this.#leaseEnds;
  }

  get signal(): AbortSignal {
    this.#takeover ??= new AbortController();
    return this.#takeover.signal;
  }

  downstreamKey(step: string): string {
    return downstreamKey(this.#name, checkText("step", step, 0, 1 << 20));
  }

  loadCheckpoint<T>(): T | undefined {
    return this.#checkpoint && (parse(this.#checkpoint.data) as T);
  }

  async saveCheckpoint(value: unknown): Promise<void> {
    const data = checkpointData(value);
    // A save that timed out may still land, so its sequence is never used again.
    const checkpoint = { sequence: ++this.#sequence, data };
    await this.#renew(wire.checkpointMessage(checkpoint));
    if ((this.#checkpoint?.sequence ?? -1n) < checkpoint.sequence) this.#checkpoint = checkpoint;
  }

  complete(result: Partial<Result>, signal: AbortSignal | undefined): Promise<void> {
    const complete = { ...this.#owner(), result: wire.resultMessage(result) };
    return this.#end({ operation: { complete }, timeoutMs: this.#session.recordTimeoutMs }, signal);
  }

  /** Never rejects, since the work's own error matters more. */
  async fail(
    kind: FailureKind,
    message: string,
    result: Partial<Result> | undefined,
    signal: AbortSignal | undefined,
  ): Promise<void> {
    const fail = {
      ...this.#owner(),
      kind: wire.FAILURE_KINDS[kind],
      message,
      result: result && wire.resultMessage(result),
    };
    const timeoutMs = result ? this.#session.recordTimeoutMs : this.#session.timeoutMs;
    await this.#end({ operation: { fail }, timeoutMs }, signal).catch(() => {});
  }

  #owner() {
    return { ...this.#name, token: this.#grant.token };
  }

  /** Keeps trying through an outage, since a lapsed lease is ours until another attempt takes it. */
  #renewAt(due: number): void {
    if (this.#ended.aborted) return;
    const { leaseMs } = this.#grant;
    const renew = () =>
      this.#renew().then(
        (since) => this.#renewAt(since + leaseMs / 3),
        (error) => {
          if (error instanceof LeaseLostError) return;
          this.#renewAt(performance.now() + Math.min(leaseMs / 10, 1000));
        },
      );
    this.#renewer = setTimeout(renew, Math.max(1, Math.floor(due - performance.now()))).unref();
  }

  async #renew(checkpoint?: pb.Checkpoint): Promise<number> {
    const { leaseMs } = this.#grant;
    const renew = { ...this.#owner(), lease: wire.duration("leaseMs", leaseMs), checkpoint };
    try {
      const { reply, since } = await this.#session.transport.send({
        operation: { renew },
        timeoutMs: this.#session.timeoutMs,
        // A stalled replica must not use up a short lease.
        tryMs: Math.min(TRY_MS, Math.max(leaseMs / 4, SHORTEST_TRY_MS)),
        gone: checkpoint ? undefined : this.#ended,
      });
      this.#leaseEnds = Math.max(this.#leaseEnds, since + wire.readMs(reply.renew?.lease));
      return since;
    } catch (error) {
      if (error instanceof LeaseLostError && !(error instanceof AlreadyFinishedError)) {
        this.#takeover ??= new AbortController();
        this.#takeover.abort(error);
      }
      throw error;
    }
  }

  /** The ending goes out, and the lease is kept, whether or not the caller's signal has aborted. */
  #end(call: Call, signal: AbortSignal | undefined): Promise<void> {
    const landed = this.#land(call);
    if (!signal) return landed;
    return new Promise((resolve, reject) => {
      let timer: NodeJS.Timeout | undefined;
      const stopListening = onAbort(signal, () => {
        const message = "the caller has left, and recording goes on in the background";
        timer = setTimeout(() => reject(new UnavailableError(message)), ENDING_GRACE_MS);
      });
      landed.then(resolve, reject).finally(() => {
        stopListening();
        clearTimeout(timer);
      });
    });
  }

  async #land(call: Call): Promise<void> {
    try {
      await this.#session.transport.send(call);
    } catch (error) {
      const which = `attempt ${this.attempt} at ${describe(this.#name)}`;
      this.#session.warn(`The end of ${which} is not recorded: ${messageOf(error)}`);
      throw error;
    } finally {
      this.#ended.aborted = true;
      clearTimeout(this.#renewer);
    }
  }
}

/** A checkpoint has no header that could restore a Date, bytes or a small bigint. */
function checkpointData(value: unknown): Buffer {
  let problem: string;
  try {
    const { text, revivals } = stringify(value);
    if (!revivals[0]) return Buffer.from(text);
    problem = `JSON would not give back its ${revivals[0][0]}`;
  } catch (error) {
    problem = messageOf(error);
  }
  throw new InvalidArgumentError(`the checkpoint cannot be stored: ${problem}`);
}
