// Runs a command once per key, and gives every retry the first run's output and exit status.
//
//   node main.js order-1 '{"amount": 100}' date

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { buffer } from "node:stream/consumers";
import { NothingHappened, NotRecorded, Semel } from "./semel.js";

const TRY_AGAIN = 75; // EX_TEMPFAIL: the command says that it did nothing

const [key, jsonPayload, program, ...args] = process.argv.slice(2);
if (!program) {
  console.error("usage: node main.js KEY JSON COMMAND [ARGUMENT...]");
  process.exit(2);
}

async function runCommand(_grant, signal) {
  const child = spawn(program, args, { signal, stdio: ["ignore", "pipe", "inherit"] });
  await once(child, "spawn").catch((error) => {
    throw new NothingHappened(error.message);
  });
  const [body, [code]] = await Promise.all([buffer(child.stdout), once(child, "close")]);
  if (code === TRY_AGAIN) throw new NothingHappened(`${program} asks to be run again`);
  if (code === null) throw new Error(`${program} was killed`);
  return { code, body, failed: code !== 0 };
}

const { SEMEL_ADDRESS, SEMEL_NAMESPACE, SEMEL_TOKEN, SEMEL_TLS_CA } = process.env;
const semel = new Semel(SEMEL_ADDRESS || "127.0.0.1:50051", {
  token: SEMEL_TOKEN,
  ca: SEMEL_TLS_CA && readFileSync(SEMEL_TLS_CA),
});
try {
  const request = { namespace: SEMEL_NAMESPACE, key, jsonPayload, onUnknown: "ON_UNKNOWN_HOLD" };
  const { result, replayed } = await semel.once(request, runCommand);
  console.error(replayed ? "replayed" : "ran");
  if (result.omitted) console.error("the output was not stored");
  process.stdout.write(result.body);
  process.exitCode = result.code;
} catch (error) {
  if (error instanceof NotRecorded) process.stdout.write(error.result.body);
  console.error(error.message);
  process.exitCode = 1;
} finally {
  semel.close();
}
