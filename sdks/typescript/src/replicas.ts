import * as grpc from "@grpc/grpc-js";
import type { Endpoint } from "./endpoint.js";
import { messageOf, worthResending } from "./errors.js";
import { STREAM_OVER, Stream, TIMED_OUT, type Try, type TryOutcome } from "./stream.js";

const FIRST_REST_MS = 1000;
const LONGEST_REST_MS = 30_000;
// Each new stream goes to the next address of a name, which spreads the load over them.
const STREAM_AGE_MS = 10_000;

/**
 * Keeps a stream to each replica, and chooses one for each try of the transport. It passes over
 * replicas that failed lately or have yet to answer.
 */
export class Replicas {
  readonly #replicas: Replica[];
  #turn = 0;

  constructor(endpoint: Endpoint) {
    this.#replicas = endpoint.targets.map((target) => new Replica(endpoint, target));
  }

  /** The replica counts as silent if the try times out and it has said nothing for `patienceMs`. */
  async send(sent: Try, patienceMs: number): Promise<TryOutcome> {
    let replica: Replica;
    let stream: Stream;
    try {
      replica = this.#choose();
      stream = replica.connect();
    } catch (error) {
      // A certificate may be halfway through its rotation.
      return { status: { code: grpc.status.UNAVAILABLE, reason: "", message: messageOf(error) } };
    }
    const outcome = await stream.send(sent);
    replica.learn(stream, outcome, patienceMs);
    return outcome;
  }

  close(): void {
    for (const replica of this.#replicas) replica.dropChannel();
  }

  #choose(): Replica {
    this.#turn = (this.#turn + 1) % this.#replicas.length;
    const inTurn = [...this.#replicas.slice(this.#turn), ...this.#replicas.slice(0, this.#turn)];
    const awake = inTurn.filter((replica) => !replica.resting());
    const proven = awake.find((replica) => replica.connect().heardAt !== undefined);
    return proven ?? awake[0] ?? (inTurn[0] as Replica);
  }
}

/** A connection that stays open until it is replaced and its streams have ended. */
interface Channel {
  client: grpc.Client;
  openedAt: number;
  streams: number;
}

/** One of the endpoint's targets. */
class Replica {
  #channel: Channel | undefined;
  #stream: Stream | undefined;
  #restMs = 0;
  #restUntil = 0;

  constructor(
    private readonly endpoint: Endpoint,
    private readonly target: string,
  ) {}

  resting(): boolean {
    if (this.#broken()) this.#failed();
    return performance.now() < this.#restUntil;
  }

  connect(): Stream {
    const now = performance.now();
    const open = this.#stream;
    if (open && !open.ended && !open.retired && now - open.openedAt < STREAM_AGE_MS) return open;
    this.#dropStream();
    this.#channel ??= { client: this.endpoint.open(this.target), openedAt: now, streams: 0 };
    const channel = this.#channel;
    this.#stream = new Stream(channel.client, this.endpoint.metadata(), () => {
      if (--channel.streams === 0 && channel !== this.#channel) channel.client.close();
    });
    channel.streams++;
    return this.#stream;
  }

  learn(stream: Stream, { status }: TryOutcome, patienceMs: number): void {
    if (stream !== this.#stream || status === STREAM_OVER) return;
    const now = performance.now();
    if (status === undefined) {
      this.#restMs = this.#restUntil = 0;
    } else if (status !== TIMED_OUT) {
      if (worthResending(status)) this.#failed();
    } else if (now - (stream.heardAt ?? stream.openedAt) >= 0.9 * patienceMs) {
      this.#restUntil = now + LONGEST_REST_MS;
      this.dropChannel();
    }
  }

  /**
   * Makes the next stream use a new channel. An old one keeps choosing a frozen replica until
   * keepalive notices. A new one resolves the name, reads rotated certificates, and uses only the
   * addresses that finish a handshake.
   */
  dropChannel(): void {
    this.#dropStream();
    if (this.#channel?.streams === 0) this.#channel.client.close();
    this.#channel = undefined;
  }

  #broken(): boolean {
    const stream = this.#stream;
    return !!stream?.ended && stream.ended !== STREAM_OVER && !stream.retired;
  }

  /** Rests the replica, so that resends prefer another. */
  #failed(): void {
    const now = performance.now();
    const broken = this.#broken();
    if (broken && now - (this.#channel?.openedAt ?? now) > STREAM_AGE_MS) this.dropChannel();
    if (broken || now >= this.#restUntil) this.#dropStream();
    if (now >= this.#restUntil) {
      this.#restMs = Math.min(Math.max(2 * this.#restMs, FIRST_REST_MS), LONGEST_REST_MS);
      this.#restUntil = now + this.#restMs;
    }
  }

  #dropStream(): void {
    this.#stream?.retire();
    this.#stream = undefined;
  }
}
