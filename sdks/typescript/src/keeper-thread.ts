/**
 * The keeper's own thread. It renews the leases that a blocked event loop cannot, and resends the
 * endings that nobody waits for, without keeping the process from exiting. keeper.ts talks to it.
 */

import { setTimeout as sleep } from "node:timers/promises";
import { type MessagePort, workerData } from "node:worker_threads";
import { Endpoint } from "./endpoint.js";
import { isLastWord, LeaseLostError, messageOf, UnavailableError } from "./errors.js";
import type * as pb from "./gen/semel/v1/idempotency.js";
import { Replicas } from "./replicas.js";
import { renewalTryMs, Transport } from "./transport.js";
import { readMs } from "./wire.js";

// Overdue endings take turns, so that a long outage does not become a flood. Once Semel answers, a
// whole request's worth go at once, or the queue could grow faster than it drains.
const TURNS_IN_AN_OUTAGE = 64;
const TURNS_WHILE_ANSWERED = 1000;
const TURN_MS = 10_000;
const PAUSE_MS = 1000;

/** A Renew is repeated until it is dropped. Any other operation is sent until Semel has it. */
export interface Job {
  id: number;
  /** The JSON of an endpoint's options. */
  endpoint: string;
  operation: pb.Operation;
}

/** A job replaces the one with its id. An id alone drops that job. */
export type Order = Job | number;

export interface Report {
  id: number;
  /** For a Renew, when the lease ends, by `sharedNow`. */
  leaseEnds?: number;
  /** For an ending, why Semel refused it. */
  refusal?: string;
}

/** Milliseconds on a clock that all threads share. */
export function sharedNow(): number {
  return Number(process.hrtime.bigint()) / 1e6;
}

interface Running extends Job {
  aborted: boolean;
  timer?: NodeJS.Timeout;
}

/** Carries out the orders that arrive on a port. */
export class Jobs {
  readonly #running = new Map<number, Running>();
  readonly #transports = new Map<string, Transport>();
  readonly #queue = new Set<Running>();
  #inFlight = 0;
  #turns = TURNS_IN_AN_OUTAGE;

  constructor(private readonly port: MessagePort) {
    port.on("message", (order: Order) => this.#obey(order));
  }

  #obey(order: Order): void {
    const isDrop = typeof order === "number";
    this.#drop(isDrop ? order : order.id);
    if (isDrop) return;
    const job = { ...order, aborted: false };
    this.#running.set(job.id, job);
    if (job.operation.renew) {
      // The main thread renews after a third of the lease, and gives this order again as it does.
      this.#renewAfter(job, readMs(job.operation.renew.lease) / 2);
    } else {
      this.#queue.add(job);
      this.#takeTurns();
    }
  }

  #drop(id: number): void {
    const job = this.#running.get(id);
    if (!job) return;
    job.aborted = true;
    clearTimeout(job.timer);
    this.#running.delete(id);
    this.#queue.delete(job);
    if (this.#running.size > 0) return;
    for (const transport of this.#transports.values()) transport.close();
  }

  #renewAfter(job: Running, delayMs: number): void {
    if (job.aborted) return;
    job.timer = setTimeout(async () => {
      const leaseMs = readMs(job.operation.renew?.lease);
      try {
        const { since } = await this.#send(job, renewalTryMs(leaseMs));
        const leftMs = since + leaseMs - performance.now();
        this.#report({ id: job.id, leaseEnds: sharedNow() + leftMs });
        this.#renewAfter(job, Math.max(1, leftMs - (2 * leaseMs) / 3));
      } catch (error) {
        if (error instanceof LeaseLostError) return;
        this.#renewAfter(job, Math.min(leaseMs / 10, PAUSE_MS));
      }
    }, delayMs).unref();
  }

  #takeTurns(): void {
    for (const job of this.#queue) {
      if (this.#inFlight >= this.#turns) return;
      this.#queue.delete(job);
      this.#inFlight++;
      this.#deliver(job).then((done) => {
        this.#inFlight--;
        this.#turns = done ? TURNS_WHILE_ANSWERED : TURNS_IN_AN_OUTAGE;
        if (done) this.#drop(job.id);
        else if (!job.aborted) this.#queue.add(job);
        this.#takeTurns();
      });
    }
  }

  async #deliver(job: Running): Promise<boolean> {
    try {
      await this.#send(job);
      this.#report({ id: job.id });
      return true;
    } catch (error) {
      if (isLastWord(error)) this.#report({ id: job.id, refusal: messageOf(error) });
      else if (!(error instanceof UnavailableError)) await sleep(PAUSE_MS);
      return isLastWord(error);
    }
  }

  #send(job: Running, tryMs?: number) {
    let transport = this.#transports.get(job.endpoint);
    if (!transport) {
      transport = new Transport(new Replicas(new Endpoint(JSON.parse(job.endpoint))));
      this.#transports.set(job.endpoint, transport);
    }
    return transport.send({ operation: job.operation, timeoutMs: TURN_MS, tryMs, gone: job });
  }

  #report(report: Report): void {
    this.port.postMessage(report);
  }
}

if (workerData?.semelKeeper) new Jobs(workerData.semelKeeper);
