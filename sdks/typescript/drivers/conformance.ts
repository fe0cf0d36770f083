/** The TypeScript client's driver. sdks/conformance/README.md has the protocol. */

import { EventEmitter, on, once } from "node:events";
import { createInterface } from "node:readline";
import { Pool, type PoolClient } from "pg";
import {
  type Attempt,
  Client,
  createReceiptTable,
  downstreamKey,
  NOTHING_HAPPENED,
  SemelError,
  StoredError,
} from "../src/index.js";
import { parse, stringify } from "../src/json.js";

interface Command {
  call: string;
  do: string;
  env: Record<string, string>;
  timeout_ms: number;
  record_timeout_ms: number;
  operation: string;
  namespace: string;
  scope: string;
  labels?: Record<string, string>;
  key: string;
  payload: string;
  on_unknown: "retry" | "hold" | "reconcile";
  lease_ms?: number;
  wait_ms?: number;
  value: string;
  kind: string;
  message: string;
  data: string;
  step: string;
  receipt?: string;
  statement: string;
}

class WorkError extends Error {}
class NotSent extends WorkError {}
class CardDeclined extends WorkError {
  data: Record<string, unknown> = {};
}

const read = (text: string) => parse(Buffer.from(text));
const write = (value: unknown) => (value instanceof Map ? "null" : stringify(value).text);
const commands = new EventEmitter();
const callers = new Map<string, AbortController>();
let client: Client | undefined;
let refusal: unknown;

function say(call: string, event: string, fields: object = {}): void {
  console.log(JSON.stringify({ call, event, ...fields }));
}

function open({ env, timeout_ms, record_timeout_ms }: Command): void {
  for (const name in process.env) if (name.startsWith("SEMEL_")) delete process.env[name];
  Object.assign(process.env, env);
  client = undefined;
  try {
    const times = { timeoutMs: timeout_ms, recordTimeoutMs: record_timeout_ms };
    client = new Client({ ...times, onWarning() {} });
  } catch (error) {
    refusal = error;
  }
}

async function protect(command: Command, signal: AbortSignal): Promise<unknown> {
  if (!client) throw refusal;
  const { call, operation, scope, key, on_unknown: onUnknown } = command;
  const reconcile = (attempt: Attempt) => work(call, "reconcile", attempt, signal);
  const options = {
    ...{ operation, scope, key, signal, payload: read(command.payload) },
    labels: command.labels,
    leaseMs: command.lease_ms,
    waitMs: command.wait_ms,
    retryOn: [NotSent],
    finalOn: [CardDeclined],
    errorData: (error: CardDeclined) => error.data,
  };
  if (command.receipt) {
    const pool = new Pool({ connectionString: command.receipt }).on("error", () => {});
    try {
      await createReceiptTable(pool);
      return await client.onceInTransaction(pool, options, (tx, attempt) =>
        work(call, "work", attempt, signal, tx),
      );
    } finally {
      await pool.end();
    }
  }
  return client.once(
    { ...options, ...(onUnknown === "reconcile" ? { reconcile } : { onUnknown }) },
    (attempt) => work(call, "work", attempt, signal),
  );
}

async function work(
  call: string,
  event: string,
  attempt: Attempt,
  signal: AbortSignal,
  tx?: PoolClient,
) {
  const saved = attempt.loadCheckpoint();
  say(call, event, {
    attempt: attempt.attempt,
    previous_unknown: attempt.previousUnknown,
    checkpoint: saved === undefined ? null : write(saved),
  });
  for await (const [command] of on(commands, call) as AsyncIterable<[Command]>) {
    switch (command.do) {
      case "return":
        return read(command.value);
      case "return_unstorable":
        return new Map([["paid", true]]);
      case "nothing_happened":
        return NOTHING_HAPPENED;
      case "raise":
        if (command.kind === "retryable") throw new NotSent();
        if (command.kind !== "final") throw new WorkError("a secret");
        throw Object.assign(new CardDeclined(command.message), { data: read(command.data) });
      case "stop":
        throw signal.reason;
      case "sql":
        await tx?.query(command.statement);
        say(call, "executed");
        break;
      case "downstream_key":
        say(call, "downstream_key", { key: attempt.downstreamKey(command.step) });
        break;
      case "await_lease_lost":
        if (!attempt.signal.aborted) await once(attempt.signal, "abort");
        if (attempt.leaseLost) say(call, "lease_lost");
        break;
      case "checkpoint":
        await attempt.saveCheckpoint(read(command.value)).then(
          () => say(call, "saved"),
          (error) => say(call, "not_saved", describe(error)),
        );
    }
  }
  throw new Error("the commands have ended");
}

function describe(error: Error): object {
  if (error instanceof StoredError) {
    const { name, typeName: type, message, data } = error;
    return { error: name, type, message, data: write(data) };
  }
  if (error instanceof SemelError) {
    const { name, unrecorded, value } = error;
    return { error: name, unrecorded, value: unrecorded ? write(value) : null };
  }
  if (error instanceof WorkError) return { error: "WorkError" };
  return { error: error.name === "AbortError" ? "Cancelled" : error.stack };
}

createInterface({ input: process.stdin }).on("line", async (line) => {
  const command: Command = JSON.parse(line);
  const { call } = command;
  if (command.do === "open") {
    open(command);
  } else if (command.do === "close") {
    await client?.close();
    say(call, "closed");
  } else if (command.do === "once") {
    const caller = new AbortController();
    callers.set(call, caller);
    await protect(command, caller.signal).then(
      (value) => say(call, "returned", { value: write(value) }),
      (error) => say(call, "raised", describe(error)),
    );
  } else if (command.do === "derive_key") {
    const { namespace, scope, key, step } = command;
    say(call, "downstream_key", { key: downstreamKey(namespace, scope, key, step) });
  } else if (command.do === "cancel") {
    callers.get(call)?.abort();
  } else {
    commands.emit(call, command);
  }
});
