import { readFileSync } from "node:fs";
import * as grpc from "@grpc/grpc-js";
import { InvalidArgumentError, messageOf } from "./errors.js";

/** How to reach Semel. What is left out comes from the variable that is named. */
export interface EndpointOptions {
  /** `host:port`, several of those, or a gRPC target. SEMEL_ADDRESS, or 127.0.0.1:50051. */
  address?: string | readonly string[] | undefined;
  /** The bearer token. SEMEL_TOKEN. */
  token?: string | undefined;
  /** Alone, it trusts the usual root certificates. SEMEL_TLS. */
  tls?: boolean | undefined;
  /** The path of a PEM file. Any of the three turns TLS on. SEMEL_TLS_CA. */
  tlsCa?: string | undefined;
  /** SEMEL_TLS_CERT. */
  tlsCert?: string | undefined;
  /** SEMEL_TLS_KEY. */
  tlsKey?: string | undefined;
}

const CHANNEL_OPTIONS: grpc.ChannelOptions = {
  "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ round_robin: {} }] }),
  "grpc.service_config_disable_resolution": 1,
  // Without a pool of its own, a new channel would reuse an old one's stalled connections.
  "grpc.use_local_subchannel_pool": 1,
  // The defaults leave a restarted server unused for up to 120 s, and a new one for 30 s.
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.dns_min_time_between_resolutions_ms": 1000,
  // The server permits a ping every 5 s, also between calls.
  "grpc.keepalive_time_ms": 6000,
  "grpc.keepalive_timeout_ms": 3000,
  "grpc.keepalive_permit_without_calls": 1,
  // The transport does the resending. With a buffer, gRPC would call a write done before it left.
  "grpc.enable_retries": 0,
  "grpc.per_rpc_retry_buffer_size": 0,
};
const LOOPBACK = /^(dns:\/*)?(localhost|127\.[\d.]+|\[::1\]):/;

export function setting(name: string): string | undefined {
  return process.env[`SEMEL_${name}`]?.trim() || undefined;
}

/** The replicas' addresses with their credentials. The transport opens its channels through it. */
export class Endpoint {
  readonly targets: string[];
  readonly #token: string | undefined;
  readonly #secure: boolean;
  readonly #files: Record<"tlsCa" | "tlsCert" | "tlsKey", string | undefined>;

  constructor(options: EndpointOptions) {
    const address = String(options.address ?? "").trim() || setting("ADDRESS") || "127.0.0.1:50051";
    const parts = address.replace(/^ipv[46]:/, "").split(",");
    this.targets = parts.map((part) => part.trim()).filter(Boolean);
    if (this.targets.length === 0 || /^(http|grpc)s?:\/\//.test(address)) {
      throw new InvalidArgumentError(
        `address must be host:port, such as 127.0.0.1:50051, not ${JSON.stringify(address)}`,
      );
    }
    this.#token = options.token?.trim() || setting("TOKEN");
    if (/[^ -~]/.test(this.#token ?? "")) {
      throw new InvalidArgumentError("token must be printable ASCII");
    }
    const variable = (name: string) => (options.tls === false ? undefined : setting(name));
    const tlsCa = options.tlsCa || variable("TLS_CA");
    const tlsCert = options.tlsCert || variable("TLS_CERT");
    const tlsKey = options.tlsKey || variable("TLS_KEY");
    if (!tlsCert !== !tlsKey) {
      throw new InvalidArgumentError("tlsCert and tlsKey must be set together");
    }
    this.#files = { tlsCa, tlsCert, tlsKey };
    this.#secure = Boolean((options.tls ?? tlsVariable()) || tlsCa || tlsCert);
    this.#credentials(); // A bad path fails here, at start.
  }

  /** Options that make the same endpoint in another thread. */
  toJSON(): EndpointOptions {
    return { address: this.targets, token: this.#token, tls: this.#secure, ...this.#files };
  }

  metadata(): grpc.Metadata {
    const metadata = new grpc.Metadata();
    if (this.#token) metadata.set("authorization", `Bearer ${this.#token}`);
    return metadata;
  }

  open(target: string): grpc.Client {
    // gRPC obeys http_proxy even for loopback.
    const proxy = { "grpc.enable_http_proxy": LOOPBACK.test(target) ? 0 : 1 };
    return new grpc.Client(target, this.#credentials(), { ...CHANNEL_OPTIONS, ...proxy });
  }

  /** Reads the PEM files afresh, so that a new channel picks up rotated ones. */
  #credentials(): grpc.ChannelCredentials {
    if (!this.#secure) return grpc.credentials.createInsecure();
    const [ca, key, cert] = (["tlsCa", "tlsKey", "tlsCert"] as const).map((name) =>
      readPem(name, this.#files[name]),
    );
    try {
      return grpc.credentials.createSsl(ca, key, cert);
    } catch (error) {
      throw new InvalidArgumentError(`tlsCert and tlsKey are not a PEM pair: ${messageOf(error)}`);
    }
  }
}

function tlsVariable(): boolean {
  const value = setting("TLS") ?? "false";
  if (/^(1|true|yes|on)$/i.test(value)) return true;
  if (/^(0|false|no|off)$/i.test(value)) return false;
  throw new InvalidArgumentError(`SEMEL_TLS must be true or false: ${JSON.stringify(value)}`);
}

function readPem(name: string, path: string | undefined): Buffer | null {
  if (!path) return null;
  // The error of a file that cannot be read would quote the key.
  if (String(path).includes("-----BEGIN ")) {
    throw new InvalidArgumentError(`${name} must be the path of a PEM file, not its content`);
  }
  let pem: Buffer;
  try {
    pem = readFileSync(path);
  } catch (error) {
    throw new InvalidArgumentError(`cannot read ${name}: ${messageOf(error)}`);
  }
  if (!pem.includes("-----BEGIN ")) {
    throw new InvalidArgumentError(`${name} is not a PEM file: ${path}`);
  }
  return pem;
}
