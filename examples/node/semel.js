// A complete Semel caller, built from the proto alone: claim, renew, complete or fail, resend.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTO = fileURLToPath(new URL("../../protos/semel/v1/idempotency.proto", import.meta.url));
const { IdempotencyService } = grpc.loadPackageDefinition(
  protoLoader.loadSync(PROTO, { enums: String, longs: Number, defaults: true }),
).semel.v1;

const CALL_MS = 5_000; // the deadline of one send, beyond any wait
const RESEND_MS = 60_000; // how long an outage is ridden out
const WAIT_SECONDS = 10; // how long a Claim waits for another owner
const TRANSIENT = new Set([
  grpc.status.UNAVAILABLE,
  grpc.status.DEADLINE_EXCEEDED,
  grpc.status.RESOURCE_EXHAUSTED,
  grpc.status.CANCELLED,
]);

/** Thrown by work that is known to have done nothing. The next Claim may run it again. */
export class NothingHappened extends Error {}

/** The work did not run. `outcome` says why: in progress, mismatch, expired or held. */
export class Refused extends Error {
  constructor(outcome) {
    super(outcome);
    this.outcome = outcome;
  }
}

/** The work ran and gave `result`, but Semel did not confirm that it is stored. */
export class NotRecorded extends Error {
  constructor(result, cause) {
    super(`the work ran, but its result was not recorded: ${cause.message}`, { cause });
    this.result = result;
  }
}

export class Semel {
  #stub;
  #metadata = new grpc.Metadata();

  /** `ca` is a PEM certificate, and turns TLS on. */
  constructor(address, { token, ca } = {}) {
    const credentials = ca ? grpc.credentials.createSsl(ca) : grpc.credentials.createInsecure();
    this.#stub = new IdempotencyService(address, credentials, {
      "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ round_robin: {} }] }),
      "grpc.max_reconnect_backoff_ms": 1_000,
      "grpc.enable_http_proxy": 0,
    });
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  close() {
    this.#stub.close();
  }

  /**
   * Runs `work` unless the key has a result, and returns `{ result, replayed }`.
   *
   * `work(grant, signal)` returns a Result or nothing, with `failed` set for an error that should
   * replay. A `body` that is a string is stored as UTF-8.
   * `signal` aborts when the key is no longer ours. If `work` throws anything but NothingHappened,
   * its outcome is unknown and `onUnknown` decides whether it may run again.
   */
  async once({ namespace = "", scope = "", key, jsonPayload, onUnknown }, work) {
    if (!onUnknown) throw new TypeError("onUnknown is required");
    const name = { namespace, scope, key };
    // Protobuf would send every object as "[object Object]", and put strangers on one record.
    for (const [field, value] of Object.entries({ ...name, jsonPayload })) {
      if (typeof value !== "string") throw new TypeError(`${field} must be a string`);
    }
    // One id for every resend, so that a grant whose reply was lost is given again.
    const claim = { ...name, jsonPayload, onUnknown, attemptId: randomUUID() };
    const grant = await this.#send("Claim", { ...claim, wait: { seconds: WAIT_SECONDS } });
    if (grant.outcome === "OUTCOME_REPLAY") return { result: grant.result, replayed: true };
    if (grant.outcome !== "OUTCOME_ACQUIRED") throw new Refused(grant.outcome);

    const owner = { ...name, token: grant.token };
    const ended = new AbortController();
    const lost = new AbortController();
    this.#keepLease(owner, grant.lease, ended.signal).catch((error) => {
      if (!ended.signal.aborted) lost.abort(error);
    });
    try {
      const given = await this.#run(owner, () => work(grant, lost.signal));
      const result = await this.#record(owner, given).catch((error) => {
        throw new NotRecorded(given, error);
      });
      return { result, replayed: false };
    } finally {
      ended.abort();
    }
  }

  async #run(owner, work) {
    try {
      return await work();
    } catch (error) {
      const kind =
        error instanceof NothingHappened ? "FAILURE_KIND_RETRYABLE" : "FAILURE_KIND_UNKNOWN";
      // If the Fail is lost the lease lapses, which counts as unknown. The work's error matters more.
      await this.#send("Fail", { ...owner, kind }).catch(() => {});
      throw error;
    }
  }

  async #record(owner, given) {
    // The key must still finish when its result is malformed, or too large to store.
    let kept = { code: given?.code, failed: given?.failed, omitted: true };
    try {
      const result = asStored(given);
      if (fits(result)) kept = result;
      return result;
    } finally {
      await (kept.failed
        ? this.#send("Fail", { ...owner, kind: "FAILURE_KIND_FINAL", result: kept })
        : this.#send("Complete", { ...owner, result: kept }));
    }
  }

  async #keepLease(owner, lease, signal) {
    const interval = (lease.seconds * 1e3 + lease.nanos / 1e6) / 3;
    for (;;) {
      await sleep(interval, undefined, { signal });
      try {
        await this.#call("Renew", { ...owner, lease });
      } catch (error) {
        // A lapsed lease can be renewed until another attempt takes it, so keep trying.
        if (!TRANSIENT.has(error.code)) throw error;
      }
    }
  }

  /** Sends the same request until it is answered. Every Semel request is safe to resend. */
  async #send(method, request) {
    const giveUp = performance.now() + RESEND_MS;
    for (let backoff = 50; ; backoff = Math.min(backoff * 2, 1_000)) {
      try {
        return await this.#call(method, request);
      } catch (error) {
        if (!TRANSIENT.has(error.code) || performance.now() > giveUp) throw error;
      }
      await sleep(Math.random() * backoff);
    }
  }

  #call(method, request) {
    const deadline = Date.now() + CALL_MS + (request.wait?.seconds ?? 0) * 1e3;
    return new Promise((resolve, reject) => {
      this.#stub[method](request, this.#metadata, { deadline }, (error, response) =>
        error ? reject(error) : resolve(response),
      );
    });
  }
}

/** Gives the first caller what a replay will give. Protobuf would read a string body as base64. */
function asStored(result) {
  const { code = 0, headers = [], body = "", failed = false, omitted = false } = result ?? {};
  const pairs = headers.map(({ name, value }) => ({ name, value: String(value) }));
  return { code, headers: pairs, body: Buffer.from(body), failed, omitted };
}

function fits({ body, headers }) {
  const parts = [body, ...headers.flatMap(({ name, value }) => [name, value])];
  const size = parts.reduce((sum, part) => sum + Buffer.byteLength(part), 0);
  return size <= 2 ** 20 && headers.length <= 1_000;
}
