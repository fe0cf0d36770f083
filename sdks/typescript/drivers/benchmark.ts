/**
 * Makes first calls for `make bench`: `node benchmark.js semel|stubs ADDRESS`. It answers the lines
 * that benchmarks/worker.py does.
 */

import { randomBytes, randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { promisify } from "node:util";
import { credentials } from "@grpc/grpc-js";
import * as pb from "../src/gen/semel/v1/idempotency.js";
import { Client } from "../src/index.js";

const RESULT_BYTES = 256;
const AMOUNT = 1999;
const KEYS_TO_RETRY = 50;

type Charge = (key: string, work: () => string) => Promise<string>;

function withClient(address: string): Charge {
  const client = new Client({ address });
  return (key, work) =>
    client.once(
      { operation: "charge", scope: "", key, payload: { key, amount: AMOUNT }, onUnknown: "retry" },
      work,
    );
}

function withStubs(address: string): Charge {
  const options = { "grpc.enable_http_proxy": 0 };
  const stub = new pb.IdempotencyServiceClient(address, credentials.createInsecure(), options);
  const claim = promisify<pb.ClaimRequest, pb.ClaimResponse>(stub.claim.bind(stub));
  const complete = promisify<pb.CompleteRequest, unknown>(stub.complete.bind(stub));
  const fingerprint = "5e".repeat(32);
  return async (key, work) => {
    const name = { scope: "charge", key };
    const { outcome, token, result } = await claim({
      ...name,
      fingerprint,
      attemptId: randomUUID(),
    });
    if (outcome !== pb.Outcome.OUTCOME_ACQUIRED) return JSON.parse(String(result?.body));
    const value = work();
    await complete({ ...name, token, result: { body: Buffer.from(JSON.stringify(value)) } });
    return value;
  };
}

async function main(system = "", address = ""): Promise<void> {
  const charge = (system === "stubs" ? withStubs : withClient)(address);
  const filler = randomBytes(RESULT_BYTES).toString("base64");
  const resultOf = (key: string) => (key + filler).slice(0, RESULT_BYTES);
  const recent: string[] = [];
  let keys = 0;
  let runs = 0;

  async function call(key: string): Promise<void> {
    const result = await charge(key, () => {
      runs++;
      return resultOf(key);
    });
    if (result !== resultOf(key)) throw new Error("a call got the wrong result");
  }

  async function measure(callers: number, seconds: number) {
    const latencies: number[] = [];
    const began = performance.now();
    async function caller(): Promise<void> {
      do {
        const key = randomUUID();
        recent[keys++ % KEYS_TO_RETRY] = key;
        const start = performance.now();
        await call(key);
        latencies.push(performance.now() - start);
      } while (performance.now() - began < seconds * 1000);
    }
    await Promise.all(Array.from({ length: callers }, caller));
    const calls = latencies.length;
    const rate = (1000 * calls) / (performance.now() - began);
    latencies.sort((a, b) => a - b);
    const [p50_ms, p99_ms] = [0.5, 0.99].map((share) => latencies[Math.floor(share * calls)]);
    return { calls, rate, p50_ms, p99_ms };
  }

  for await (const line of createInterface({ input: process.stdin })) {
    const [method, callers, replay, seconds] = JSON.parse(line);
    if (replay) throw new Error("this driver makes first calls only");
    if (method === "verify") {
      await Promise.all(recent.map(call));
      if (runs !== keys) throw new Error(`${keys} keys led to ${runs} runs`);
    }
    console.log(JSON.stringify(method === "verify" ? null : await measure(callers, seconds)));
  }
}

main(...process.argv.slice(2));
