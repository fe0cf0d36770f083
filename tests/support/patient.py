"""Timeouts that no stall on a busy machine reaches, for tests that are not about them.

With the real ones a late Redis is a miss, a late store is an error, and a pause of the server
gives every lease a grace. Run as a script, this is the `semel` command with the long ones.
"""

import json
import os
import sys
from dataclasses import asdict, replace

from semel_server.__main__ import main
from semel_server.core.timings import Timings

LAUNCHER = (sys.executable, "-P", __file__)
_CHANGES = "PATIENT_TIMINGS"


def patient_timings() -> Timings:
    return Timings(
        store_call=30,
        longest_silence=300,
        redis_call=30,
        redis_probe=30,
        sentinel_call=30,
        cluster_map=30,
        # These tests move the store's clock by days, and have no other server to wait for.
        clock_step=float("inf"),
        settling=0,
        settling_when_new=0,
        witness_wait=0,
    )


def launcher(**timings: float) -> tuple[str, ...]:
    """LAUNCHER, with some of its timings changed."""
    return ("env", f"{_CHANGES}={json.dumps(timings)}", *LAUNCHER)


def restore_defaults(timings: Timings) -> None:
    """Gives whatever holds `timings` the real ones from here on, once a test's set-up is over."""
    for name, seconds in asdict(Timings()).items():
        setattr(timings, name, seconds)


if __name__ == "__main__":
    main(replace(patient_timings(), **json.loads(os.environ.get(_CHANGES, "{}"))))
