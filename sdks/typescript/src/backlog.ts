import { isLastWord, messageOf } from "./errors.js";
import * as exit from "./exit.js";
import type * as pb from "./gen/semel/v1/idempotency.js";
import { keeper } from "./keeper.js";
import { describe, type WireName } from "./keys.js";
import type { Lease } from "./lease.js";
import type { Unrecorded } from "./model.js";
import type { Session } from "./session.js";

const BACKLOG_BYTES = 64 << 20;
// What an entry costs beside its result.
const ENTRY_BYTES = 4 << 10;

/** A Complete or a Fail. One with no attempt withdraws a claim whose work never began. */
export interface Ending {
  operation: pb.Operation;
  attempt?: number;
  /** It is renewed until sending ends. */
  lease?: Lease;
}

interface Entry extends Ending {
  size: number;
  /** It counts against the bound. */
  admitted: boolean;
  /** The keeper's job, once the keeper has it. */
  job?: number;
}

/** Keeps sending a client's results and withdrawals until Semel has them, within a bound on memory. */
export class Backlog implements exit.Unfinished {
  readonly #entries = new Set<Entry>();
  readonly #counts: Unrecorded = { results: 0, withdrawals: 0, size: 0, dropped: 0, abandoned: 0 };
  #onEmpty: (() => void)[] = [];

  constructor(private readonly session: Session) {}

  get counts(): Unrecorded {
    return { ...this.#counts };
  }

  get patienceMs(): number {
    return this.session.recordTimeoutMs;
  }

  /**
   * Sends the ending for up to `waitMs`, or until `gone` says that its caller has left. If this then
   * rejects, the keeper goes on sending.
   */
  async send(ending: Ending, waitMs: number, gone?: { aborted: boolean }): Promise<void> {
    const entry = { ...ending, size: sizeOf(ending.operation), admitted: false };
    if (this.#entries.size === 0) exit.watch(this);
    this.#entries.add(entry);
    this.#counts[entry.attempt ? "results" : "withdrawals"]++;
    this.#admit(entry);
    const isGone = () => !!gone?.aborted || !this.#entries.has(entry);
    try {
      await this.session.transport.send({
        operation: entry.operation,
        timeoutMs: waitMs,
        gone: {
          get aborted() {
            return isGone();
          },
        },
        onFailedTry: exit.watchSignals,
      });
      this.#finish(entry);
    } catch (error) {
      if (isLastWord(error)) this.#finish(entry, messageOf(error));
      else this.#keep(entry);
      throw error;
    }
  }

  /** Resolves when nothing is left to send. */
  emptied(): Promise<void> {
    return new Promise((resolve) => (this.#entries.size ? this.#onEmpty.push(resolve) : resolve()));
  }

  leaveToKeeper(): void {
    for (const entry of this.#entries) this.#handOver(entry);
  }

  abandon(why: string): void {
    this.#counts.abandoned += this.#counts.results;
    for (const entry of this.#entries) {
      this.#remove(entry);
      this.session.warn(`Abandoned ${subject(entry)}, since ${why}`);
    }
  }

  /** Withdrawals leave most of the room to results. */
  #admit(entry: Entry): boolean {
    const limit = entry.attempt ? BACKLOG_BYTES : BACKLOG_BYTES / 4;
    if (!entry.admitted && this.#counts.size + entry.size <= limit) {
      entry.admitted = true;
      this.#counts.size += entry.size;
    }
    return entry.admitted;
  }

  #keep(entry: Entry): void {
    if (!this.#entries.has(entry)) return;
    if (this.#admit(entry)) {
      this.#handOver(entry);
    } else {
      this.#remove(entry);
      if (entry.attempt) this.#counts.dropped++;
      this.session.warn(`Dropped ${subject(entry)}, since too many wait to be recorded`);
    }
  }

  #handOver(entry: Entry): void {
    entry.lease?.leaveToKeeper();
    entry.job ??= keeper.add(this.session, entry.operation, ({ refusal }) =>
      this.#finish(entry, refusal),
    );
  }

  #finish(entry: Entry, refusal?: string): void {
    if (this.#remove(entry) && refusal) {
      this.session.warn(`Semel refused ${subject(entry)}: ${refusal}`);
    }
  }

  /** Says whether the entry was still there. */
  #remove(entry: Entry): boolean {
    if (!this.#entries.delete(entry)) return false;
    this.#counts[entry.attempt ? "results" : "withdrawals"]--;
    if (entry.admitted) this.#counts.size -= entry.size;
    if (entry.job) keeper.drop(entry.job);
    entry.lease?.end();
    if (this.#entries.size === 0) {
      exit.unwatch(this);
      for (const tell of this.#onEmpty.splice(0)) tell();
    }
    return true;
  }
}

/** Both threads hold a copy of the result. */
function sizeOf({ complete, fail }: pb.Operation): number {
  const { body, headers = [] } = (complete ?? fail)?.result ?? {};
  const text = headers.reduce((sum, { name = "", value = "" }) => sum + (name + value).length, 0);
  return 2 * ((body?.length ?? 0) + text) + ENTRY_BYTES;
}

function subject({ operation, attempt }: Ending): string {
  const key = describe((operation.complete ?? operation.fail) as WireName);
  return attempt
    ? `the result of attempt ${attempt} at ${key}`
    : `the withdrawal of a claim on ${key}`;
}
