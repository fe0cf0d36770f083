import { randomUUID } from "node:crypto";
import { setImmediate } from "node:timers/promises";
import { Backlog } from "./backlog.js";
import type { Endpoint } from "./endpoint.js";
import { InvalidArgumentError, messageOf } from "./errors.js";
import * as pb from "./gen/semel/v1/idempotency.js";
import type { WireName } from "./keys.js";
import { labelsMessage } from "./labels.js";
import type { Claim, ClaimOptions } from "./model.js";
import { Replicas } from "./replicas.js";
import { type Answer, Transport } from "./transport.js";
import * as wire from "./wire.js";

/** The answer to a claim, with what it compared and when its lease began. */
export interface Claimed {
  claim: Claim;
  fingerprint: string;
  since: number;
}

/** A client's settings and transport. Its methods, `once` and each attempt send through it. */
export class Session {
  readonly transport: Transport;
  readonly backlog = new Backlog(this);
  /** The endpoint as JSON, for the keeper's thread. */
  readonly endpoint: string;

  constructor(
    endpoint: Endpoint,
    readonly namespace: string,
    readonly timeoutMs: number,
    readonly recordTimeoutMs: number,
    private readonly onWarning: ((message: string) => void) | undefined,
  ) {
    this.transport = new Transport(new Replicas(endpoint));
    this.endpoint = JSON.stringify(endpoint);
  }

  /** Logs at once, since the process may be exiting. A logger that throws stops no ending. */
  warn(message: string): void {
    try {
      (this.onWarning ?? logToConsole)(message);
    } catch (error) {
      logToConsole(`${message} (and onWarning threw: ${messageOf(error)})`);
    }
  }

  async claim(name: WireName, options: ClaimOptions, hasReceipt = false): Promise<Claimed> {
    const claim = {
      ...name,
      fingerprint: wire.fingerprintOf(options),
      // One id for every resend, so that a grant whose reply was lost is given again.
      attemptId: randomUUID(),
      onUnknown: wire.choice("onUnknown", wire.ON_UNKNOWN, options.onUnknown ?? "retry"),
      lease: wire.duration("leaseMs", options.leaseMs),
      retention: wire.duration("retentionMs", options.retentionMs),
      hasReceipt,
      labels: options.labels === undefined ? undefined : labelsMessage(options.labels),
    };
    const { reply, since } = await this.call({ claim }, options.signal, options.waitMs);
    return { claim: wire.readClaim(reply.claim), fingerprint: claim.fingerprint, since };
  }

  /** Sends an operation for a caller who may leave. A claim that it will not use is withdrawn. */
  call(operation: pb.Operation, signal?: AbortSignal, waitMs = 0): Promise<Answer> {
    wire.milliseconds("waitMs", waitMs, wire.LONGEST_WAIT_MS);
    if (signal !== undefined && typeof signal?.throwIfAborted !== "function") {
      throw new InvalidArgumentError("signal must be an AbortSignal");
    }
    signal?.throwIfAborted();
    const sending = this.#send(operation, signal, waitMs);
    if (!signal) return sending;
    return new Promise((resolve, reject) => {
      const stopListening = onAbort(signal, () => reject(signal.reason));
      const answered = (answer: Answer) => {
        const { outcome, token = "" } = answer.reply.claim ?? {};
        if (!signal.aborted) resolve(answer);
        else if (outcome === pb.Outcome.OUTCOME_ACQUIRED) {
          this.withdraw(operation.claim as WireName, { token });
        }
      };
      this.transport.track(sending.then(answered, reject).finally(stopListening));
    });
  }

  /** Takes back a claim whose work never began, which would otherwise lapse into doubt. */
  withdraw(name: WireName, by: { token: string } | { attemptId: string }): void {
    const { namespace, scope, key } = name;
    const kind = wire.FAILURE_KINDS.retryable;
    const fail = { namespace, scope, key, ...by, kind, message: "never started" };
    // Nobody waits, so after one try it is the keeper's. The backlog logs what goes wrong.
    this.backlog.send({ operation: { fail } }, this.timeoutMs, { aborted: true }).catch(() => {});
  }

  async close(): Promise<void> {
    let timer: NodeJS.Timeout | undefined;
    const timeUp = new Promise((resolve) => {
      timer = setTimeout(resolve, this.recordTimeoutMs);
    });
    await Promise.race([timeUp, this.transport.quiet()]);
    await setImmediate(); // A claim that has just ended may be about to be withdrawn.
    await Promise.race([timeUp, this.backlog.emptied()]);
    clearTimeout(timer);
    this.backlog.abandon("the client is closing");
    this.transport.close();
  }

  async #send(operation: pb.Operation, gone: AbortSignal | undefined, waitMs: number) {
    let inDoubt = false;
    const onFailedTry = (mayHaveLanded: boolean) => {
      inDoubt ||= mayHaveLanded;
    };
    const call = { operation, waitMs, timeoutMs: this.timeoutMs, gone, onFailedTry };
    try {
      const answer = await this.transport.send(call);
      const outcome = answer.reply.claim?.outcome;
      inDoubt &&= outcome !== pb.Outcome.OUTCOME_ACQUIRED && outcome !== pb.Outcome.OUTCOME_REPLAY;
      return answer;
    } finally {
      const { claim } = operation;
      if (inDoubt && claim) this.withdraw(claim as WireName, { attemptId: claim.attemptId ?? "" });
    }
  }
}

function logToConsole(message: string): void {
  console.error(`semel: ${message}`);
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
