/**
 * Refuses a result of `once` whose work ran a query in its caller's open `pg` transaction.
 *
 * That transaction could roll back after the result was stored. `pg` has no hook for queries, so
 * `Client.query` is wrapped, in programs that have loaded `pg`. The wrapper only observes.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import { InvalidArgumentError } from "./errors.js";

/** What Semel uses of `pg.Client`. */
interface PgClient {
  query(...values: unknown[]): unknown;
  getTransactionStatus(): string | null;
}

const REFUSAL =
  "the work ran a query in its caller's transaction, which could roll back after the result was " +
  "stored: use onceInTransaction, or call once outside the transaction";

const pgFile = findPg();
let watching = false;

/** For the running work, and each work around it: the connections that it has sent a query on. */
const running = new AsyncLocalStorage<Set<PgClient>[]>();

// A callback of `pg` may run in another request's context. So the order of events, and not the
// context of its BEGIN, says whose a transaction is.
let clock = 0;
/** When each connection last took a query outside a transaction. A BEGIN is such a query. */
const lastIdle = new WeakMap<PgClient, number>();

/** Runs the work, and throws if it used a transaction that began before it and is still open. */
export function refuseOuterTransaction<T>(work: () => Promise<T>): Promise<T> {
  watching ||= watchPg();
  return watching ? runWatched(work) : work();
}

async function runWatched<T>(work: () => Promise<T>): Promise<T> {
  const began = ++clock;
  const used = new Set<PgClient>();
  const value = await running.run([...(running.getStore() ?? []), used], work);
  for (const connection of used) {
    if (inTransaction(connection) && (lastIdle.get(connection) ?? 0) < began) {
      throw new InvalidArgumentError(REFUSAL);
    }
  }
  return value;
}

function inTransaction(connection: PgClient): boolean {
  const status = connection.getTransactionStatus();
  return status === "T" || status === "E";
}

/** Wraps `Client.query`. Returns false if `pg` is not loaded, or is too old to give its status. */
function watchPg(): boolean {
  const client: PgClient | undefined = pgFile && require.cache[pgFile]?.exports.Client?.prototype;
  if (!client?.getTransactionStatus) return false;
  const query = client.query;
  client.query = function (...values) {
    if (!inTransaction(this)) lastIdle.set(this, ++clock);
    for (const used of running.getStore() ?? []) used.add(this);
    return query.apply(this, values);
  };
  return true;
}

function findPg(): string | undefined {
  // With this variable, `pg.Client` is pg-native's, whose older versions throw if asked for a status.
  if (process.env.NODE_PG_FORCE_NATIVE) return undefined;
  try {
    return require.resolve("pg");
  } catch {
    return undefined;
  }
}
