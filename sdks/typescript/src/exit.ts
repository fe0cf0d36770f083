/** Makes a stopping process wait for the results that Semel does not have yet. */

import { keeper } from "./keeper.js";

const SIGNALS = ["SIGTERM", "SIGINT"] as const;
const POLL_MS = 10;

/** A backlog that is not empty. */
export interface Unfinished {
  /** How long an exit waits for it. */
  readonly patienceMs: number;
  leaveToKeeper(): void;
  abandon(why: string): void;
}

const unfinished = new Set<Unfinished>();
let watchingExit = false;
let watchingSignals = false;

export function watch(backlog: Unfinished): void {
  unfinished.add(backlog);
  if (!watchingExit) process.on("exit", finish);
  watchingExit = true;
}

export function unwatch(backlog: Unfinished): void {
  unfinished.delete(backlog);
  if (watchingSignals && unfinished.size === 0) stopWatchingSignals();
}

/**
 * With no listener, a signal ends Node at once and there is no exit event. These listeners are
 * there only while a result is late, so that signals otherwise behave as they do without Semel.
 */
export function watchSignals(): void {
  if (watchingSignals || unfinished.size === 0) return;
  watchingSignals = true;
  for (const signal of SIGNALS) process.prependListener(signal, onSignal);
}

function stopWatchingSignals(): void {
  watchingSignals = false;
  for (const signal of SIGNALS) process.off(signal, onSignal);
}

function onSignal(signal: NodeJS.Signals): void {
  stopWatchingSignals();
  if (process.listenerCount(signal) > 0) return; // The application decides when it exits.
  finish();
  process.kill(process.pid, signal);
}

/** The event loop will not turn again, so this thread blocks while the keeper's thread sends. */
function finish(): void {
  const began = performance.now();
  const cell = new Int32Array(new SharedArrayBuffer(4));
  for (const backlog of unfinished) backlog.leaveToKeeper();
  while (unfinished.size > 0) {
    Atomics.wait(cell, 0, 0, POLL_MS);
    keeper.readReports();
    for (const backlog of unfinished) {
      if (keeper.hasThread && performance.now() < began + backlog.patienceMs) continue;
      backlog.abandon("the process is exiting");
    }
  }
}
