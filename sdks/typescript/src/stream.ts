import * as grpc from "@grpc/grpc-js";
import type { Status } from "./errors.js";
import * as pb from "./gen/semel/v1/idempotency.js";

const REQUEST_OPERATIONS = 1000;
const REQUEST_BYTES = 4 << 20;
// With more unanswered, tries queue here, where endings can overtake claims.
const MOST_UNANSWERED = 1000;
// How long tries may wait for company while the server is busy with earlier ones.
const LONGEST_LINGER_MS = 4;
// An open stream keeps Node from exiting.
const IDLE_MS = 1000;

export const TIMED_OUT: Status = {
  code: grpc.status.DEADLINE_EXCEEDED,
  reason: "",
  message: "the replica did not answer",
};

/** The server ended the stream in good order, as it does when it drains. */
export const STREAM_OVER: Status = {
  code: grpc.status.UNAVAILABLE,
  reason: "",
  message: "the replica ended the stream",
};

/** One sending of a call, on one stream. */
export interface Try {
  operation: pb.Operation;
  waitMs: number;
  deadline: number;
  /** It may have reached the replica. */
  written: boolean;
}

export type TryOutcome = { reply: pb.Reply; status?: never } | { status: Status; reply?: never };

interface Pending {
  id: bigint;
  sent: Try;
  timer: NodeJS.Timeout;
  resolve: (outcome: TryOutcome) => void;
}

/** One Stream RPC. The tries of one turn of the event loop leave together in one request. */
export class Stream {
  readonly openedAt = performance.now();
  heardAt: number | undefined;
  /** Why it ended, once it has. */
  ended: Status | undefined;
  /** It gets no more tries. Those that it has may still be answered. */
  retired = false;

  readonly #rpc: grpc.ClientDuplexStream<Buffer, pb.StreamResponse>;
  readonly #pending = new Map<bigint, Pending>();
  // Renewals and endings, which protect work that has begun.
  readonly #urgent = new Set<Pending>();
  readonly #queue = new Set<Pending>();
  readonly #idle: NodeJS.Timeout;
  #linger: NodeJS.Timeout | undefined;
  #lastId = 0n;
  #unanswered = 0;
  #writing = false;

  constructor(channel: grpc.Client, metadata: grpc.Metadata, onEnd: () => void) {
    const { path, responseDeserialize } = pb.IdempotencyServiceService.stream;
    this.#rpc = channel.makeBidiStreamRequest(
      path,
      (b: Buffer) => b,
      responseDeserialize,
      metadata,
    );
    this.#rpc.on("data", (response: pb.StreamResponse) => this.#read(response));
    this.#rpc.on("error", (error: grpc.ServiceError) => this.#end(statusOf(error)));
    this.#rpc.on("end", () => this.#end(this.#orderlyEnd()));
    this.#rpc.on("status", onEnd);
    this.#idle = setTimeout(() => this.#pending.size || this.retire(), IDLE_MS).unref();
    // Its answer shows that the replica is alive.
    this.#write([]);
  }

  send(sent: Try): Promise<TryOutcome> {
    return new Promise((resolve) => {
      const id = ++this.#lastId;
      // After the event loop was blocked, timers come first, and the answer may be waiting unread.
      const expire = () => setImmediate(() => this.#settle(id, { status: TIMED_OUT }));
      const timer = setTimeout(expire, Math.max(1, Math.ceil(sent.deadline - performance.now())));
      const pending = { id, sent, timer, resolve };
      this.#pending.set(id, pending);
      (sent.operation.claim || sent.operation.lookup ? this.#queue : this.#urgent).add(pending);
      this.#flushSoon();
    });
  }

  retire(): void {
    if (this.retired) return;
    this.retired = true;
    this.#finishIfDone();
  }

  /**
   * Holds a few tries back while many are unanswered. A request costs the server several times what
   * an operation does, so one for each would keep it behind.
   */
  #flushSoon(): void {
    const queued = this.#urgent.size + this.#queue.size;
    if (this.#writing || queued === 0) return;
    if (queued < this.#unanswered) {
      this.#linger ??= setTimeout(() => this.#flush(), LONGEST_LINGER_MS);
    } else {
      clearTimeout(this.#linger);
      this.#writing = true;
      setImmediate(() => this.#flush());
    }
  }

  #flush(): void {
    this.#linger = undefined;
    this.#writing = false;
    const parts = this.#nextRequest();
    if (parts.length > 0) this.#write(parts);
  }

  /** Requests of one operation each. Joined, they are one request with all the operations. */
  #nextRequest(): Uint8Array[] {
    const parts: Uint8Array[] = [];
    const now = performance.now();
    let size = 0;
    for (const queue of [this.#urgent, this.#queue]) {
      for (const pending of queue) {
        if (parts.length === REQUEST_OPERATIONS || this.#unanswered >= MOST_UNANSWERED)
          return parts;
        const { id, sent } = pending;
        const timeoutMs = Math.max(1, Math.floor(sent.deadline - now));
        const operations = [{ id, operation: sent.operation, timeoutMs }];
        const part = pb.StreamRequest.encode({ operations }).finish();
        size += part.length;
        if (size > REQUEST_BYTES) return parts;
        parts.push(part);
        queue.delete(pending);
        sent.written = true;
        if (!sent.waitMs) this.#unanswered++;
      }
    }
    return parts;
  }

  #write(parts: Uint8Array[]): void {
    this.#writing = true;
    this.#rpc.write(Buffer.concat(parts), () => {
      this.#writing = false;
      this.#flushSoon();
    });
  }

  #read({ replies = [] }: pb.StreamResponse): void {
    this.heardAt = performance.now();
    for (const { id = 0n, reply = {} } of replies) {
      if (reply.error) {
        const { code = grpc.status.UNKNOWN, reason = "", message = "" } = reply.error;
        this.#settle(id, { status: { code, reason, message } });
      } else {
        this.#settle(id, { reply });
      }
    }
  }

  #settle(id: bigint, outcome: TryOutcome): void {
    const pending = this.#pending.get(id);
    if (!pending) return;
    this.#pending.delete(id);
    this.#urgent.delete(pending);
    this.#queue.delete(pending);
    clearTimeout(pending.timer);
    if (pending.sent.written && !pending.sent.waitMs) this.#unanswered--;
    pending.resolve(outcome);
    if (this.#pending.size === 0) this.#idle.refresh();
    this.#flushSoon();
    this.#finishIfDone();
  }

  /** Leaves a live server a moment to end the stream in order. */
  #finishIfDone(): void {
    if (this.retired && !this.ended && this.#pending.size === 0) {
      this.#rpc.end();
      setTimeout(() => this.#rpc.cancel(), 100).unref();
    }
  }

  #orderlyEnd(): Status {
    // To resend at once would be to spin on a server that takes nothing.
    const answeredNothing = this.#pending.size > 0 && BigInt(this.#pending.size) === this.#lastId;
    return answeredNothing ? { ...STREAM_OVER } : STREAM_OVER;
  }

  #end(status: Status): void {
    if (this.ended) return;
    this.ended = status;
    clearTimeout(this.#idle);
    for (const id of this.#pending.keys()) this.#settle(id, { status });
  }
}

function statusOf({ code, details }: grpc.ServiceError): Status {
  if (code === grpc.status.UNIMPLEMENTED) {
    return {
      code,
      reason: "",
      message: "the server has no Stream call: upgrade the servers first",
    };
  }
  return { code, reason: /^([A-Z_]+): /.exec(details)?.[1] ?? "", message: details };
}
