"""Timeouts that no stall on a busy machine reaches, for tests that are not about them.

With the real ones a late Redis is a miss, a late store is an error, and a pause of the server
gives every lease a grace. Run as a script, this is the `semel` command with the long ones.
"""

import sys
from collections.abc import Callable
from pkgutil import resolve_name

from semel_server.__main__ import main

LAUNCHER = (sys.executable, "-P", __file__)
_SECONDS = 30


def lengthen_timeouts(assign: Callable[[object, str, object], None] = setattr) -> None:
    def module(name: str) -> object:
        return resolve_name(f"semel_server.{name}")

    connecting = vars(module("stores.postgres.connect"))["_DEFAULTS"]
    for place, name, value in [
        ("engine.link", "LONGEST_SILENCE", 10 * _SECONDS),
        ("engine.link", "_WRITE_WINDOW", _SECONDS * 1_000_000),
        ("stores.postgres.connect", "_DEFAULTS", connecting | {"connect_timeout": str(_SECONDS)}),
        ("stores.postgres.session", "TIMEOUT", _SECONDS),
        ("stores.redis.front", "PROBE_TIMEOUT", _SECONDS),
        ("stores.redis.front", "TIMEOUT", _SECONDS),
        ("stores.redis.master", "_SENTINEL_TIMEOUT", _SECONDS),
        ("stores.redis.store", "TIMEOUT", _SECONDS),
        ("stores.sqlite.store", "TIMEOUT", _SECONDS),
    ]:
        assign(module(place), name, value)


if __name__ == "__main__":
    lengthen_timeouts()
    main()
