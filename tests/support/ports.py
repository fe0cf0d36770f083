"""Loopback ports that stay free while a server restarts."""

import random
import socket

HOST = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes the port of a stopped server,
# and low enough for Redis Cluster's bus, which listens 10,000 higher.
_PORTS = range(10_000, 16_000)
_MAX_RESERVATIONS = 200
_reservations: list[socket.socket] = []


def free_port() -> int:
    """Return an unused TCP port. Holding its UDP twin keeps parallel test runs off it."""
    # Not the global generator: runs that share a seed would all try the same ports.
    for port in random.SystemRandom().sample(_PORTS, 1000):
        twin = socket.socket(type=socket.SOCK_DGRAM)
        try:
            twin.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            twin.close()
            continue
        _reservations.append(twin)
        if len(_reservations) > _MAX_RESERVATIONS:
            _reservations.pop(0).close()
        return port
    raise OSError(f"no free port in {_PORTS}")
