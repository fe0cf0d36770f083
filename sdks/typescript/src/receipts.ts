/** The table of receipts, which every language shares. docs/reference/client-formats.md specifies it. */

import {
  InvalidArgumentError,
  MismatchError,
  messageOf,
  OutcomeUnknownError,
  ReceiptError,
} from "./errors.js";
import * as pb from "./gen/semel/v1/idempotency.js";
import { describe, digest, type WireName } from "./keys.js";
import type { Result } from "./model.js";
import * as wire from "./wire.js";

/** What Semel uses of `pg.PoolClient`. */
export interface Connection {
  query(text: string, values?: unknown[]): Promise<{ rows: unknown[]; rowCount: number | null }>;
  release(destroy?: boolean): void;
  on(event: "error", listener: () => void): unknown;
  off(event: "error", listener: () => void): unknown;
}

/** What Semel uses of `pg.Pool`. The second `connect` lets TypeScript infer C from pg's first. */
export interface Pool<C extends Connection = Connection> {
  readonly totalCount: number;
  connect(): Promise<C>;
  connect(callback: never): void;
}

// A receipt of this version holds a serialized Result.
const RESULT_VERSION = 1;
// One of this version says that writes have committed, and has no result.
const PENDING_VERSION = 2;

const CREATE_TABLE = `
  SELECT pg_advisory_xact_lock(hashtext('semel_receipts'));
  CREATE TABLE IF NOT EXISTS semel_receipts (
    id          bytea PRIMARY KEY,
    namespace   text NOT NULL,
    scope       text NOT NULL,
    key         text NOT NULL,
    fingerprint text NOT NULL,
    version     smallint NOT NULL,
    result      bytea NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp()
  );
  CREATE INDEX IF NOT EXISTS semel_receipts_by_age ON semel_receipts (namespace, created_at)`;
// Every column is text, since an application may have its own parsers for other types.
const READ = `
  SELECT fingerprint, version::text, encode(result, 'hex') AS result
  FROM semel_receipts WHERE id = $1`;
// Semel is told of the receipt's commit, so the insert makes that commit durable.
const INSERT = `
  INSERT INTO semel_receipts (id, namespace, scope, key, fingerprint, version, result)
  SELECT $1, $2, $3, $4, $5, $6, $7
  WHERE set_config('synchronous_commit',
    replace(current_setting('synchronous_commit'), 'off', 'on'), true) IS NOT NULL
  ON CONFLICT (id) DO NOTHING`;

/** Makes the table `semel_receipts` if it is missing. Many workers may call it at once. */
export async function createReceiptTable(pool: Pool): Promise<void> {
  checkPool(pool);
  await withConnection(pool, async (connection) => {
    // Making an index would block the table's writers even when the index is there.
    const exists = await connection.query("SELECT WHERE to_regclass('semel_receipts') IS NOT NULL");
    if (!exists.rowCount) await connection.query(CREATE_TABLE);
  });
}

export function checkPool(pool: Pool): void {
  if (typeof pool?.connect !== "function" || typeof pool.totalCount !== "number") {
    throw new InvalidArgumentError(
      "a receipt needs a pg.Pool, not a client: each call takes a connection of its own",
    );
  }
}

/** Lends a connection. If `use` throws, its transaction is rolled back, or else it is destroyed. */
export async function withConnection<C extends Connection, T>(
  pool: Pool<C>,
  use: (connection: C) => Promise<T>,
): Promise<T> {
  const connection = await pool.connect();
  let broken = false;
  // With no listener, a connection that breaks between two queries would end the process.
  const onError = () => {
    broken = true;
  };
  connection.on("error", onError);
  try {
    return await use(connection);
  } catch (error) {
    await connection.query("ROLLBACK").catch(onError);
    throw error;
  } finally {
    if (!broken) connection.off("error", onError);
    connection.release(broken);
  }
}

/** One key's row. */
export class Receipt {
  readonly #id: Buffer;

  constructor(
    private readonly name: WireName,
    private readonly fingerprint: string,
  ) {
    this.#id = digest("semel.receipt.v1", name.namespace, name.scope, name.key);
  }

  /** Throws if the receipt is for another payload, or is pending. */
  async read(connection: Connection): Promise<Result | undefined> {
    const { rows } = await connection.query(READ, [this.#id]).catch((cause) => {
      const message = "cannot read semel_receipts, which createReceiptTable makes";
      throw new ReceiptError(`${message}: ${messageOf(cause)}`, { cause });
    });
    const row = rows[0] as Record<"fingerprint" | "version" | "result", string> | undefined;
    if (!row) return undefined;
    const version = Number(row.version);
    if (version !== RESULT_VERSION && version !== PENDING_VERSION) {
      throw new ReceiptError(`the receipt has version ${version}, which needs a newer client`);
    }
    const key = describe(this.name);
    if (row.fingerprint !== this.fingerprint) {
      throw new MismatchError(`${key} has a receipt for another payload`);
    }
    if (version === PENDING_VERSION) {
      throw new OutcomeUnknownError(
        `${key} is held: an earlier attempt committed, and left no result`,
      );
    }
    return wire.readResult(pb.Result.decode(Buffer.from(row.result, "hex")));
  }

  /**
   * Waits for any open transaction that has inserted this receipt, and returns false if that one
   * won. With no result, it writes a pending receipt.
   */
  async insert(connection: Connection, result: Partial<Result> | undefined): Promise<boolean> {
    const { namespace, scope, key } = this.name;
    const version = result ? RESULT_VERSION : PENDING_VERSION;
    const data = Buffer.from(pb.Result.encode(wire.resultMessage(result ?? {})).finish());
    const row = [this.#id, namespace, scope, key, this.fingerprint, version, data];
    return (await connection.query(INSERT, row)).rowCount === 1;
  }
}
