"""How long the server waits for things."""

from dataclasses import dataclass


@dataclass(slots=True)
class Timings:
    """The server's timeouts and intervals, in seconds.

    They are not settings: a server gets the defaults, and tests pass others.
    """

    # Connecting to a store, or one call to it. A write that arrives later than this is void.
    store_call: float = 2.0
    # A longer silence means that the store or this process was frozen, and owners could not renew.
    longest_silence: float = 2.0
    # Between a server's checks of its store: while it answers, and while it does not.
    heartbeat: float = 1.0
    heartbeat_while_down: float = 0.2
    # After the store has restarted or changed, nothing is granted for this long, so that every
    # server can look for its writes. It covers a heartbeat, a call that times out, and another.
    settling: float = 4.0
    # The same for a store that this server has just created. No call to it has had to time out.
    settling_when_new: float = 1.25
    # A server that starts on a changed store waits this long for the witness, before it grants.
    witness_wait: float = 30.0
    # Between the notes of the time that a store's servers leave. Well under `clock_step`.
    presence: float = 15.0
    # The least time between a server's reports of its writes to the witness in Redis.
    witness_interval: float = 0.05
    # How long a generation of writers lasts. The store must hold the marks of the last two.
    generation: float = 30 * 86_400.0
    # A store's clock that moves by more than this, against both of the server's, has stepped.
    clock_step: float = 60.0
    # Between the reaper's passes, on average. Servers that share a store spread their passes out.
    reaper_rest: float = 1.0
    # A store that has been down for this long may have to be restored, so its copies are prolonged.
    long_outage: float = 30.0
    # The lifetime that copies are then given. They are prolonged three times in each such span.
    prolonged_copy: float = 900.0
    # One call to the Redis front. Its node is then skipped until a probe gets through.
    redis_call: float = 0.25
    redis_probe: float = 1.0
    redis_probe_interval: float = 0.5
    # Asking a Sentinel for the master, and a Cluster for its slots.
    sentinel_call: float = 0.5
    cluster_map: float = 1.0
    # Between looks at the settings file. It is reloaded once two looks find the same change.
    settings_poll: float = 1.0
    # New work is shed only once calls have queued inside gRPC for this long.
    backlog_delay: float = 1.0
