/** The main thread's end of the keeper, of which a process has one. keeper-thread.ts is the other. */

import { existsSync } from "node:fs";
import { join } from "node:path";
import {
  MessageChannel,
  type MessagePort,
  receiveMessageOnPort,
  Worker,
} from "node:worker_threads";
import { InvalidArgumentError, messageOf } from "./errors.js";
import type * as pb from "./gen/semel/v1/idempotency.js";
import { type Job, Jobs, type Order, type Report } from "./keeper-thread.js";

/** The client that a job is for. */
export interface Employer {
  /** The JSON of its endpoint's options. */
  endpoint: string;
  warn(message: string): void;
}

/** Returns the path of the thread's file, or throws if a bundler has left that file out. */
export function threadFile(): string {
  // An ES module bundle has no __dirname.
  const file = typeof __dirname === "string" && join(__dirname, "keeper-thread.js");
  if (file && existsSync(file)) return file;
  throw new InvalidArgumentError(
    "semel's keeper-thread.js is missing, so work that blocks the event loop would lose its " +
      "lease: mark semel as external in your bundler",
  );
}

class Keeper {
  /** False if the thread could not start, so that jobs wait for this thread's event loop. */
  hasThread = true;

  readonly #jobs = new Map<number, { job: Job; listener: (report: Report) => void }>();
  #port: MessagePort | undefined;
  #lastId = 0;

  /** Returns the job's id. The first job starts the thread. */
  add(employer: Employer, operation: pb.Operation, listener: (report: Report) => void): number {
    if (!this.#port) this.#start(employer);
    const job = { id: ++this.#lastId, endpoint: employer.endpoint, operation };
    this.#jobs.set(job.id, { job, listener });
    this.#order(job);
    return job.id;
  }

  /** Tells the thread that this one is awake, and is renewing the lease itself. */
  postpone(id: number): void {
    const known = this.#jobs.get(id);
    if (known) this.#order(known.job);
  }

  drop(id: number): void {
    if (this.#jobs.delete(id)) this.#order(id);
  }

  /** Reads the thread's reports now, for a caller who cannot wait for the event loop. */
  readReports(): void {
    for (;;) {
      const received = this.#port && receiveMessageOnPort(this.#port);
      if (!received) return;
      this.#hear(received.message);
    }
  }

  #order(order: Order): void {
    this.#port?.postMessage(order);
    // With no thread, jobs go on only for as long as the event loop does.
    if (!this.hasThread) this.#port?.[this.#jobs.size > 0 ? "ref" : "unref"]();
  }

  #hear(report: Report): void {
    this.#jobs.get(report.id)?.listener(report);
  }

  #start(employer: Employer): void {
    const semelKeeper = this.#connect();
    const doWithout = (error: unknown) => {
      this.hasThread = false;
      employer.warn(
        "Semel's thread is not running, so work that blocks the event loop can lose its lease, " +
          `and process.exit cannot wait for results: ${messageOf(error)}`,
      );
      const port = this.#connect();
      new Jobs(port);
      port.unref();
      for (const { job } of this.#jobs.values()) this.#order(job);
    };
    try {
      const options = { workerData: { semelKeeper }, transferList: [semelKeeper], execArgv: [] };
      new Worker(threadFile(), options).once("error", doWithout).unref();
    } catch (error) {
      doWithout(error);
    }
  }

  /** Opens a new channel, and returns its other end. */
  #connect(): MessagePort {
    const { port1, port2 } = new MessageChannel();
    port1.on("message", (report) => this.#hear(report)).unref();
    this.#port = port1;
    return port2;
  }
}

export const keeper = new Keeper();
