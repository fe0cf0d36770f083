"""The clocks and the randomness of the machine that a server runs on."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_SINCE_BOOT = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def _since_boot() -> float:
    return time.clock_gettime(_SINCE_BOOT)


def _name() -> str:
    facts: list[object] = [socket.gethostname(), os.getuid()]
    # Machines and containers can share a host name. Linux tells them apart.
    with contextlib.suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text("ascii"))
        facts.append(Path("/proc/self/ns/net").readlink())
    return ascii(facts)


@dataclass(frozen=True, slots=True)
class Machine:
    """A server's clocks and source of randomness.

    A server is given these and reads no others, so that the simulator can repeat any run.
    """

    # The clocks give seconds.
    monotonic: Callable[[], float] = time.monotonic
    time_of_day: Callable[[], float] = time.time
    # Unlike the monotonic clock, this one runs while the machine is suspended.
    since_boot: Callable[[], float] = _since_boot
    random_bytes: Callable[[int], bytes] = os.urandom
    # Differs wherever one URL can lead to another place, as `localhost` does.
    name: Callable[[], str] = _name

    def random_fraction(self) -> float:
        """From 0 up to 1."""
        return int.from_bytes(self.random_bytes(4)) / 2**32


THIS_MACHINE = Machine()
