import { setTimeout as sleep } from "node:timers/promises";
import { errorFrom, type Status, UnavailableError, worthResending } from "./errors.js";
import * as pb from "./gen/semel/v1/idempotency.js";
import type { Replicas } from "./replicas.js";
import { STREAM_OVER, TIMED_OUT } from "./stream.js";
import { duration } from "./wire.js";

// A try that takes longer is taken for a stalled replica. Each timeout doubles the next bound, so
// that a service that is merely slow still gets to answer.
const TRY_MS = 2000;
const SHORTEST_TRY_MS = 300;
// A wait is cut into slices, so that a stalled replica cannot use it all up.
const WAIT_SLICE_MS = 2000;
const WAIT_SPACING_MS = 50;
const FIRST_BACKOFF_MS = 20;
const LAST_BACKOFF_MS = 1000;

/** One operation with all its tries. */
export interface Call {
  operation: pb.Operation;
  timeoutMs: number;
  waitMs?: number;
  /** Replaces the usual bound on the first try. */
  tryMs?: number | undefined;
  /** Says that nobody wants the answer any more. */
  gone?: { readonly aborted: boolean } | undefined;
  /** Is told of each try that fails, and whether it may have been applied all the same. */
  onFailedTry?: (inDoubt: boolean) => void;
}

/** The bound on a Renew's first try. A stalled replica must not use up a short lease. */
export function renewalTryMs(leaseMs: number): number {
  return Math.min(TRY_MS, Math.max(leaseMs / 4, SHORTEST_TRY_MS));
}

/** A lease in the reply counts from `since`, on the clock of `performance.now()`. */
export interface Answer {
  reply: pb.Reply;
  since: number;
}

/** Sends a client's calls until they are answered. Every request is safe to repeat. */
export class Transport {
  #unfinished = 0;
  #onQuiet: (() => void)[] = [];

  constructor(private readonly replicas: Replicas) {}

  send(call: Call): Promise<Answer> {
    return this.track(this.#resend(call));
  }

  /** Makes `quiet` wait for the promise. */
  async track<T>(promise: Promise<T>): Promise<T> {
    this.#unfinished++;
    try {
      return await promise;
    } finally {
      if (--this.#unfinished === 0) for (const tell of this.#onQuiet.splice(0)) tell();
    }
  }

  /** Resolves when no call is on its way. */
  quiet(): Promise<void> {
    return new Promise((resolve) => (this.#unfinished ? this.#onQuiet.push(resolve) : resolve()));
  }

  close(): void {
    this.replicas.close();
  }

  /** A call that its caller has left is not sent again. */
  async #resend(call: Call): Promise<Answer> {
    const { operation, timeoutMs, waitMs = 0, gone } = call;
    let { tryMs = TRY_MS } = call;
    const waitUntil = performance.now() + waitMs;
    let deadline = performance.now() + timeoutMs;
    let backoffMs = FIRST_BACKOFF_MS;
    let waiting = false;
    let last: Status | undefined;
    for (;;) {
      const sentAt = performance.now();
      const sliceMs = waiting ? Math.max(0, Math.min(waitUntil - sentAt, WAIT_SLICE_MS)) : 0;
      const sent = {
        operation: sliceMs ? withWait(operation, sliceMs) : operation,
        waitMs: sliceMs,
        deadline: Math.min(sentAt + sliceMs + tryMs, deadline),
        written: false,
      };
      const { reply, status } = await this.replicas.send(sent, tryMs);
      const now = performance.now();
      let pauseMs = 0;
      if (reply) {
        if (!isBusy(reply) || now >= waitUntil) return { reply, since: sliceMs ? now : sentAt };
        if (waiting) pauseMs = Math.min(sentAt + WAIT_SPACING_MS, waitUntil) - now;
        waiting = true;
        deadline = waitUntil + timeoutMs;
        last = undefined;
      } else {
        if (!worthResending(status)) throw errorFrom(status);
        call.onFailedTry?.(sent.written && status.reason !== "OVERLOADED");
        if (status === TIMED_OUT) {
          tryMs *= 2;
        } else if (status !== STREAM_OVER) {
          // The last pause shrinks, so that there is still a try near the deadline.
          const longestMs = Math.max((deadline - now) / 2, FIRST_BACKOFF_MS);
          pauseMs = Math.min((backoffMs * (1 + Math.random())) / 2, longestMs);
          backoffMs = Math.min(2 * backoffMs, LAST_BACKOFF_MS);
        }
        if (!last || status !== TIMED_OUT) last = status; // A timeout says less than a refusal.
        if (now + pauseMs >= deadline) {
          const message = `Semel did not answer within ${timeoutMs} ms: ${last.message}`;
          throw errorFrom({ ...last, message });
        }
      }
      if (pauseMs > 0) await sleep(pauseMs);
      if (gone?.aborted)
        throw new UnavailableError("Semel has not answered, and the caller has left");
    }
  }
}

function isBusy({ claim, lookup }: pb.Reply): boolean {
  return (
    claim?.outcome === pb.Outcome.OUTCOME_IN_PROGRESS || lookup?.state === pb.State.STATE_STARTED
  );
}

function withWait({ claim, lookup }: pb.Operation, waitMs: number): pb.Operation {
  const wait = duration("waitMs", waitMs);
  return claim ? { claim: { ...claim, wait } } : { lookup: { ...lookup, wait } };
}
