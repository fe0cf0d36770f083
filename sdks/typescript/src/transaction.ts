/**
 * Commits work together with its receipt, or not at all.
 *
 * The receipt is written last. So an owner that stalls in its work does not block its successor, and
 * finds the successor's receipt in its way when it wakes. Semel is told only of a receipt that is
 * known to be committed.
 */

import type { Attempt, Failure, OwnedAttempt } from "./attempt.js";
import { MismatchError, OutcomeUnknownError, ReceiptError } from "./errors.js";
import type { Result } from "./model.js";
import * as steps from "./once.js";
import { type Connection, checkPool, type Pool, Receipt, withConnection } from "./receipts.js";
import { replay } from "./results.js";
import type { Session } from "./session.js";
import { choice } from "./wire.js";

const BEGIN = {
  "read committed": "BEGIN ISOLATION LEVEL READ COMMITTED",
  "repeatable read": "BEGIN ISOLATION LEVEL REPEATABLE READ",
  serializable: "BEGIN ISOLATION LEVEL SERIALIZABLE",
};
// A key that Semel had forgotten must not stay tied to a payload that its receipt refuses.
const REFUSED: Failure = { kind: "retryable", message: "its receipt refused it", unbind: true };
const HELD: Failure = { kind: "unknown", message: "committed with no result" };
const ENDED =
  "the work ended the transaction that its receipt belongs to: leave COMMIT and ROLLBACK to Semel";

export type TransactionOptions<T = unknown, E = Error> = steps.SharedOptions<T, E> & {
  /** By default the database's. */
  isolation?: keyof typeof BEGIN;
};

/** It runs its queries on `tx`, which it neither commits, rolls back nor releases. */
export type TransactionWork<C, T> = (tx: C, attempt: Attempt) => T | PromiseLike<T>;

export async function onceInTransaction<C extends Connection, T, E>(
  session: Session,
  pool: Pool<C>,
  options: TransactionOptions<T, E>,
  work: TransactionWork<C, T>,
): Promise<T> {
  checkPool(pool);
  steps.check("onceInTransaction", options, work, ["isolation"]);
  const begin = options.isolation ? choice("isolation", BEGIN, options.isolation) : "BEGIN";
  return steps.protect(session, options, "receipt", ({ attempt, name, fingerprint }) => {
    const receipt = new Receipt(name, fingerprint);
    return new Transaction(session, pool, options, attempt, receipt).run(begin, work);
  });
}

type Outcome<T> = { found: Result } | { value: T; result: Partial<Result> };

/** One granted call. */
class Transaction<C extends Connection, T, E> {
  /** Postgres's id for the work's transaction, once the work has begun. */
  #id: string | undefined;
  #working = false;
  #endedByWork = false;

  constructor(
    private readonly session: Session,
    private readonly pool: Pool<C>,
    private readonly options: TransactionOptions<T, E>,
    private readonly attempt: OwnedAttempt,
    private readonly receipt: Receipt,
  ) {}

  async run(begin: string, work: TransactionWork<C, T>): Promise<T> {
    let outcome: Outcome<T>;
    try {
      outcome = await withConnection(this.pool, (tx) => this.#perform(tx, begin, work));
    } catch (error) {
      if (this.#id === undefined) return this.#refuse(error);
      outcome = { found: await this.#afterRollback(error) };
    }
    if ("value" in outcome) {
      await this.attempt.recordBriefly(outcome.result);
      return outcome.value;
    }
    this.attempt.source = "receipt";
    await this.attempt.recordBriefly(outcome.found);
    return replay(this.options.operation, outcome.found, this.options.results) as T;
  }

  async #perform(tx: C, begin: string, work: TransactionWork<C, T>): Promise<Outcome<T>> {
    let found = await this.receipt.read(tx);
    if (!found && this.attempt.previousUnknown) {
      // A trial insert waits for a receipt that is written but not yet committed. A read misses
      // that one, and the work would run for nothing.
      await tx.query(BEGIN["read committed"]);
      if (!(await this.receipt.insert(tx, {}))) found = await this.receipt.read(tx);
      await tx.query("ROLLBACK");
    }
    if (found) return { found };

    await tx.query(begin);
    this.#id = await text(tx, "SELECT txid_current()::text");
    this.#working = true;
    this.attempt.source = "work";
    const value = await work(tx, this.attempt);
    this.#working = false;
    steps.checkFinished(this.options.operation, value);
    const result = steps.storedValue<T, E>(this.session, this.options, value);
    this.#endedByWork = this.#id !== (await text(tx, "SELECT txid_current()::text"));
    if (this.#endedByWork) throw new ReceiptError(ENDED);
    if (!(await this.receipt.insert(tx, result))) {
      throw new ReceiptError("another attempt's receipt was in the way, and is gone");
    }
    await tx.query("COMMIT");
    return { value, result };
  }

  /**
   * Returns the receipt that settles the key, or reports the error and throws it. An owner that wakes
   * late often fails on its successor's rows, and a commit that failed may have landed.
   */
  async #afterRollback(error: unknown): Promise<Result> {
    const failure = steps.failureOf(this.session, this.options, error, this.#working);
    const final = failure.result && { ...failure.result, failed: true };
    let settled: Result | "pending" | "final" | undefined;
    try {
      settled = await withConnection(this.pool, async (connection) => {
        const status = await text(connection, "SELECT txid_status($1)", this.#id);
        if (this.#endedByWork || status === "committed") {
          // Some of its writes may stand, so a pending receipt forbids a second run.
          if (await this.receipt.insert(connection, undefined)) return "pending";
        } else if (final && (await this.receipt.insert(connection, final))) {
          return "final";
        }
        return this.receipt.read(connection);
      });
    } catch (problem) {
      if (problem instanceof MismatchError || problem instanceof OutcomeUnknownError) {
        return this.#refuse(problem);
      }
      // The next attempt reads the receipt.
      await this.#fail({ kind: "unknown", message: failure.message });
      throw error;
    }
    if (typeof settled === "object") return settled;
    if (settled === "pending") {
      await this.#hold();
      throw this.#endedByWork ? error : new ReceiptError(ENDED, { cause: error });
    }
    await (final ? this.attempt.recordBriefly(final) : this.#fail(failure));
    throw error;
  }

  async #refuse(error: unknown): Promise<never> {
    await (error instanceof OutcomeUnknownError ? this.#hold() : this.#fail(REFUSED));
    throw error;
  }

  /**
   * Lists the key as held. Semel takes it that a receipt settles any doubt, so the key is claimed once
   * more with none. If that fails, the pending receipt still forbids a second run.
   */
  async #hold(): Promise<void> {
    await this.#fail(HELD);
    const failAgain = async ({ attempt }: steps.Granted) => {
      await attempt.fail(HELD, this.options.signal);
      return undefined as T;
    };
    const options = { ...this.options, waitMs: 0 };
    await steps.protect(this.session, options, "reconcile", failAgain).catch(() => {});
  }

  #fail(failure: Failure): Promise<void> {
    return this.attempt.fail(failure, this.options.signal);
  }
}

/** The one value that a query gives. */
async function text(connection: Connection, query: string, ...values: unknown[]): Promise<string> {
  const { rows } = await connection.query(query, values);
  return String(Object.values(rows[0] as object)[0]);
}
