"""How long the server waits for things."""

from dataclasses import dataclass


@dataclass(slots=True)
class Timings:
    """In seconds. They are not settings: a server gets the defaults, and tests pass others."""

    # Connecting to a store, or one call to it. A write that arrives later than this is void.
    store_call: float = 2.0
    # A longer silence means that the store or this process was frozen, and owners could not renew.
    longest_silence: float = 2.0
    # Between the reaper's passes, on average. Servers that share a store spread their passes out.
    reaper_rest: float = 1.0
    # One call to the Redis front. Its node is then skipped until a probe gets through.
    redis_call: float = 0.25
    redis_probe: float = 1.0
    redis_probe_interval: float = 0.5
    # Asking a Sentinel for the master, and a Cluster for its slots.
    sentinel_call: float = 0.5
    cluster_map: float = 1.0
    # New work is shed only once calls have queued inside gRPC for this long.
    backlog_delay: float = 1.0
