import { Endpoint, type EndpointOptions, setting } from "./endpoint.js";
import { InvalidArgumentError } from "./errors.js";
import { threadFile } from "./keeper.js";
import { checkText, truncate } from "./keys.js";
import type * as model from "./model.js";
import { type OnceOptions, once, type Work } from "./once.js";
import type { Connection, Pool } from "./receipts.js";
import { Session } from "./session.js";
import { onceInTransaction, type TransactionOptions, type TransactionWork } from "./transaction.js";
import * as wire from "./wire.js";

export interface ClientOptions extends EndpointOptions {
  /** One that the server has configured. SEMEL_NAMESPACE, or "default". */
  namespace?: string | undefined;
  /** Bounds a call with all its resends, apart from its wait. 10 s by default. */
  timeoutMs?: number | undefined;
  /** How long `once`, `close` and an exit wait for a result to be stored. 60 s by default. */
  recordTimeoutMs?: number | undefined;
  /** Is told of results that were omitted or not recorded. By default, console.error is. */
  onWarning?: ((message: string) => void) | undefined;
}

const CLIENT_NAMES = [
  ...["address", "namespace", "token", "tls", "tlsCa", "tlsCert", "tlsKey"],
  ...["timeoutMs", "recordTimeoutMs", "onWarning"],
];
const CALL_NAMES = ["operation", "scope", "key", "signal"];
const DAY_MS = 86_400_000;

/**
 * Talks to Semel. Make one and share it: calls that overlap travel together. It connects on its
 * first call.
 *
 * `once` protects a function or a message handler. The other methods are the service's own calls,
 * for an attempt that outlives a function.
 */
export class Client {
  readonly #session: Session;

  constructor(options: ClientOptions = {}) {
    wire.checkNames("Client", options, CLIENT_NAMES);
    threadFile();
    const timeoutMs = wire.milliseconds("timeoutMs", options.timeoutMs ?? 10_000, DAY_MS);
    const recordMs = wire.milliseconds(
      "recordTimeoutMs",
      options.recordTimeoutMs ?? 60_000,
      DAY_MS,
    );
    if (!timeoutMs || !recordMs) {
      throw new InvalidArgumentError("timeoutMs and recordTimeoutMs must be more than 0");
    }
    this.#session = new Session(
      new Endpoint(options),
      checkText("namespace", options.namespace || setting("NAMESPACE") || "default", 1, 255),
      timeoutMs,
      recordMs,
      options.onWarning,
    );
  }

  get namespace(): string {
    return this.#session.namespace;
  }

  /**
   * Runs the work for the first call with a key, and returns its result to every retry. An error
   * that is in neither `retryOn` nor `finalOn` means that the work may have acted.
   *
   * If `signal` aborts before the work starts, the key stays free. Work that has started is left
   * to finish, and its ending is always sent.
   */
  once<T, E = Error>(options: OnceOptions<T, E>, work: Work<T>): Promise<T> {
    return once(this.#session, options, work);
  }

  /**
   * `once` for work in PostgreSQL. It begins a transaction, hands it to the work, and commits it
   * together with a receipt that holds the result. So the work's rows are committed once, wherever
   * the process dies. `createReceiptTable` makes the table.
   *
   * An error rolls the work back. A retry then runs it again, unless the error is in `finalOn`.
   */
  onceInTransaction<C extends Connection, T, E = Error>(
    pool: Pool<C>,
    options: TransactionOptions<T, E>,
    work: TransactionWork<C, T>,
  ): Promise<T> {
    return onceInTransaction(this.#session, pool, options, work);
  }

  /** Asks for the right to run an operation. Every outcome is returned, not thrown. */
  async claim(options: model.ClaimOptions): Promise<model.Claim> {
    const names = ["payload", "fingerprint", "onUnknown", "leaseMs", "waitMs", "retentionMs"];
    const name = this.#name("claim", options, [...names, "labels"]);
    wire.checkScope(options);
    return (await this.#session.claim(name, options)).claim;
  }

  /** Stores the result. Returns when its retention ends, or undefined for never. */
  async complete(options: model.CompleteOptions): Promise<Date | undefined> {
    const owner = this.#owner("complete", options, ["result"]);
    const complete = { ...owner, result: wire.resultMessage(options.result ?? {}) };
    return (await this.#session.call({ complete }, options.signal)).reply.complete?.expiresAt;
  }

  /** Ends the attempt without success. */
  async fail(options: model.FailOptions): Promise<void> {
    const fail = {
      ...this.#owner("fail", options, ["kind", "result", "message"]),
      kind: wire.choice("kind", wire.FAILURE_KINDS, options.kind),
      result: options.result && wire.resultMessage(options.result),
      message: truncate(String(options.message ?? ""), 1024),
    };
    await this.#session.call({ fail }, options.signal);
  }

  /** Extends the lease, and can save a recovery point. Returns the lease in milliseconds. */
  async renew(options: model.RenewOptions): Promise<number> {
    const renew = {
      ...this.#owner("renew", options, ["leaseMs", "checkpoint"]),
      lease: wire.duration("leaseMs", options.leaseMs),
      checkpoint: options.checkpoint && wire.checkpointMessage(options.checkpoint),
    };
    return wire.readMs((await this.#session.call({ renew }, options.signal)).reply.renew?.lease);
  }

  /** Reads a key's state. With `waitMs`, it first waits for a running attempt to end. */
  async lookup(options: model.LookupOptions): Promise<model.KeyRecord> {
    const name = this.#name("lookup", options, ["payload", "fingerprint", "waitMs"]);
    const compares = options.payload !== undefined || options.fingerprint !== undefined;
    const lookup = { ...name, fingerprint: compares ? wire.fingerprintOf(options) : undefined };
    const { reply } = await this.#session.call({ lookup }, options.signal, options.waitMs);
    return wire.readLookup(reply.lookup);
  }

  /** Counts what the client has yet to tell Semel, for your metrics. */
  unrecorded(): model.Unrecorded {
    return this.#session.backlog.counts;
  }

  /**
   * Waits up to `recordTimeoutMs` for results that are not yet stored, logs each one that it
   * abandons, and closes the connections. A later call opens them again, so work that is still
   * running does not lose its result.
   */
  close(): Promise<void> {
    return this.#session.close();
  }

  #name(method: string, options: model.Name, names: string[]) {
    wire.checkNames(method, options, [...CALL_NAMES, ...names]);
    return wire.wireName(this.namespace, options);
  }

  #owner(method: string, options: model.Name & { token: string }, names: string[]) {
    const name = this.#name(method, options, ["token", ...names]);
    return { ...name, token: checkText("token", options.token, 1, 255) };
  }
}
