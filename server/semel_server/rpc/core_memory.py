"""Makes gRPC's core refuse new calls before those that it has queued fill the server's memory.

The core takes in the start of every request, and queues thousands of calls, before admission sees
any of them. Its own bound on that is a resource quota, which grpcio gives no way to set.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from semel_server.core.limits import MIB

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# The core refuses calls once it holds this share of its default quota, which is `sys.maxsize`.
THRESHOLD = "GRPC_EXPERIMENTAL_MEMORY_PRESSURE_THRESHOLD"
# For the rest of the server, with its budgets for requests, waiters and replies in use.
_KEPT_BACK = 224 * MIB
_LEAST = 64 * MIB


def bound_core_memory(memory_limit: int | None) -> None:
    """Call it before the process makes its first channel or server: the core looks only once."""
    # Outside a container there is no such file, and in one without a limit it says "max".
    with suppress(OSError, ValueError):
        limit = memory_limit or int(CONTAINER_LIMIT.read_text())
        os.environ[THRESHOLD] = repr(max(limit - _KEPT_BACK, _LEAST) / sys.maxsize)
