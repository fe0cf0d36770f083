import { AlreadyFinishedError, LeaseLostError } from "./errors.js";
import type * as pb from "./gen/semel/v1/idempotency.js";
import { keeper } from "./keeper.js";
import { sharedNow } from "./keeper-thread.js";
import type { WireName } from "./keys.js";
import type { Session } from "./session.js";
import { renewalTryMs } from "./transport.js";
import * as wire from "./wire.js";

/**
 * Renews one grant's lease until `end`. The event loop does that, and the keeper's thread steps in
 * when the loop is blocked.
 */
export class Lease {
  readonly #session: Session;
  readonly #request: pb.RenewRequest;
  readonly #ms: number;
  readonly #job: number;
  readonly #left = { aborted: false };
  // Made on first use, since most work never looks and a controller is slow to make.
  #takeover: AbortController | undefined;
  #timer: NodeJS.Timeout | undefined;
  #ends: number;

  constructor(session: Session, owner: WireName & { token: string }, ms: number, since: number) {
    this.#session = session;
    this.#request = { ...owner, lease: wire.duration("leaseMs", ms) };
    this.#ms = ms;
    this.#ends = since + ms;
    this.#job = keeper.add(session, { renew: this.#request }, ({ leaseEnds = 0 }) => {
      this.#ends = Math.max(this.#ends, leaseEnds - sharedNow() + performance.now());
    });
    this.#renewAt(since + ms / 3);
  }

  get lost(): boolean {
    if (performance.now() > this.#ends) keeper.readReports();
    return !!this.#takeover?.signal.aborted || performance.now() > this.#ends;
  }

  get signal(): AbortSignal {
    this.#takeover ??= new AbortController();
    return this.#takeover.signal;
  }

  /** Returns when the new lease began. */
  async renew(checkpoint?: pb.Checkpoint): Promise<number> {
    try {
      const { reply, since } = await this.#session.transport.send({
        operation: { renew: { ...this.#request, checkpoint } },
        timeoutMs: this.#session.timeoutMs,
        tryMs: renewalTryMs(this.#ms),
        gone: checkpoint ? undefined : this.#left,
      });
      this.#ends = Math.max(this.#ends, since + wire.readMs(reply.renew?.lease));
      keeper.postpone(this.#job);
      return since;
    } catch (error) {
      if (error instanceof LeaseLostError && !(error instanceof AlreadyFinishedError)) {
        this.#takeover ??= new AbortController();
        this.#takeover.abort(error);
      }
      throw error;
    }
  }

  /** Stops renewing from this thread, whose open stream would keep the process from exiting. */
  leaveToKeeper(): void {
    this.#left.aborted = true;
    clearTimeout(this.#timer);
  }

  end(): void {
    this.leaveToKeeper();
    keeper.drop(this.#job);
  }

  /** Keeps trying through an outage, since a lapsed lease is ours until another attempt takes it. */
  #renewAt(due: number): void {
    if (this.#left.aborted) return;
    const renew = () =>
      this.renew().then(
        (since) => this.#renewAt(since + this.#ms / 3),
        (error) => {
          if (error instanceof LeaseLostError) return;
          this.#renewAt(performance.now() + Math.min(this.#ms / 10, 1000));
        },
      );
    this.#timer = setTimeout(renew, Math.max(1, Math.floor(due - performance.now()))).unref();
  }
}
