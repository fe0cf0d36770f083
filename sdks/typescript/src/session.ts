import { randomUUID } from "node:crypto";
import { InvalidArgumentError, messageOf } from "./errors.js";
import * as pb from "./gen/semel/v1/idempotency.js";
import { describe, type WireName } from "./keys.js";
import type { Claim, ClaimOptions } from "./model.js";
import type { Answer, Transport } from "./transport.js";
import * as wire from "./wire.js";

/** A client's settings and transport. Its methods, `once` and each attempt send through it. */
export class Session {
  constructor(
    readonly transport: Transport,
    readonly namespace: string,
    readonly timeoutMs: number,
    readonly recordTimeoutMs: number,
    readonly warn: (message: string) => void,
  ) {}

  /** Also returns when the lease began. */
  async claim(name: WireName, options: ClaimOptions): Promise<{ claim: Claim; since: number }> {
    const claim = {
      ...name,
      fingerprint: wire.fingerprintOf(options),
      // One id for every resend, so that a grant whose reply was lost is given again.
      attemptId: randomUUID(),
      onUnknown: wire.choice("onUnknown", wire.ON_UNKNOWN, options.onUnknown ?? "retry"),
      lease: wire.duration("leaseMs", options.leaseMs),
      retention: wire.duration("retentionMs", options.retentionMs),
    };
    const { reply, since } = await this.call({ claim }, options.signal, options.waitMs);
    return { claim: wire.readClaim(reply.claim), since };
  }

  /** Sends an operation for a caller who may leave. A grant that comes after that is given back. */
  call(operation: pb.Operation, signal?: AbortSignal, waitMs = 0): Promise<Answer> {
    wire.milliseconds("waitMs", waitMs, wire.LONGEST_WAIT_MS);
    if (signal !== undefined && typeof signal?.throwIfAborted !== "function") {
      throw new InvalidArgumentError("signal must be an AbortSignal");
    }
    signal?.throwIfAborted();
    const sending = this.transport.send({
      operation,
      waitMs,
      timeoutMs: this.timeoutMs,
      gone: signal,
    });
    if (!signal) return sending;
    return new Promise((resolve, reject) => {
      const stopListening = onAbort(signal, () => reject(signal.reason));
      const answered = async (answer: Answer) => {
        const { outcome, token = "" } = answer.reply.claim ?? {};
        if (!signal.aborted) resolve(answer);
        else if (outcome === pb.Outcome.OUTCOME_ACQUIRED) {
          await this.release(operation.claim as WireName, token);
        }
      };
      this.transport.track(sending.then(answered, reject).finally(stopListening));
    });
  }

  /** Gives back a grant that nobody is waiting for, which would otherwise lapse into doubt. */
  async release({ namespace, scope, key }: WireName, token: string): Promise<void> {
    const name = { namespace, scope, key };
    const fail = { ...name, token, kind: wire.FAILURE_KINDS.retryable, message: "never started" };
    try {
      await this.transport.send({ operation: { fail }, timeoutMs: this.timeoutMs });
    } catch (error) {
      this.warn(`The unused grant of ${describe(name)} was not given back: ${messageOf(error)}`);
    }
  }
}

// Node warns of a leak when one signal, such as a shutdown's, has more than ten listeners.
const abortListeners = new WeakMap<AbortSignal, Set<() => void>>();

/** Calls the listener when the signal aborts, or at once if it has. Returns what removes it. */
export function onAbort(signal: AbortSignal, listener: () => void): () => void {
  if (signal.aborted) {
    listener();
    return () => {};
  }
  const listeners = abortListeners.get(signal) ?? new Set();
  if (listeners.size === 0) {
    abortListeners.set(signal, listeners);
    signal.addEventListener("abort", tellListeners);
  }
  listeners.add(listener);
  return () => {
    listeners.delete(listener);
    if (listeners.size === 0) signal.removeEventListener("abort", tellListeners);
  };
}

function tellListeners(this: AbortSignal): void {
  for (const listener of abortListeners.get(this) ?? []) listener();
}
