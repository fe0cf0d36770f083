"""The gateway's fixed timings, in seconds. Tests pass in their own."""

from dataclasses import dataclass, field

from semel._for_server.http import MiddlewareTimings


@dataclass(frozen=True)
class GatewayTimings:
    # How often connections are checked for slow clients, and certificate files for changes.
    sweep: float = 0.5
    # Longer than balancers keep an idle connection (Google Cloud's: 600 s), so they close first.
    client_idle: float = 620.0
    # The same when connections are nearly at their limit, so that idle ones keep nobody out.
    client_idle_when_crowded: float = 75.0
    # How long a refused client may go on sending. To close at once could destroy its answer.
    linger: float = 2.0
    connect: float = 5.0
    # An upstream that closes a connection just as it is reused looks like one that may have acted.
    # So this is shorter than any common server's limit (gunicorn: 2 s).
    upstream_idle: float = 1.0
    # For the check of Semel's token and namespace at start.
    first_call: float = 3.0
    keys_fetch: float = 5.0
    keys_refresh: float = 300.0
    # The least time between two reads of the JWT keys, however many unknown ids clients send.
    keys_cooldown: float = 5.0
    # The same three for a gRPC service's types, which are read from its reflection.
    types_fetch: float = 5.0
    types_refresh: float = 60.0
    types_cooldown: float = 1.0
    # What a drain gives to requests that nothing protects, some of which never end.
    drain_unprotected: float = 10.0
    middleware: MiddlewareTimings = field(default_factory=MiddlewareTimings)
