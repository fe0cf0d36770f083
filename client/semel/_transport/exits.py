"""Closes every client before its process ends, so that results still on their way are recorded.

`atexit` covers most programs, gunicorn's workers among them. `watch` covers those that skip it.
"""

import asyncio
import atexit
import signal
import sys
import time
from functools import wraps
from typing import Any

from semel._transport import fork


@atexit.register
def close_all(**_: object) -> None:
    """All clients share one wait. It takes the arguments of a Celery signal, and ignores them."""
    residents = fork.residents()
    for resident in residents:
        resident.drain()
    since = time.monotonic()
    for resident in residents:
        resident.finish(since)


def watch() -> None:
    """Hooks the exits of the libraries that the program has imported. It may be called again."""
    # A child of multiprocessing runs its own finalizers, and then `os._exit`.
    if parent_process := _imported("multiprocessing", "parent_process"):
        finalize = _imported("multiprocessing.util", "Finalize")
        if finalize and parent_process():
            finalize(None, close_all, exitpriority=0)
    # A child of Celery's prefork pool sends this signal, and then calls `os._exit`.
    if shutdown := _imported("celery.signals", "worker_process_shutdown"):
        shutdown.connect(close_all, weak=False, dispatch_uid=__name__)
    server = _imported("uvicorn.server", "Server")
    if server and not hasattr(server.shutdown, "closes_semel"):
        server.shutdown = _closing_after(server.shutdown)


def _imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _closing_after(shutdown: Any) -> Any:
    """uvicorn raises SIGTERM again once it has shut down, which kills the process on the spot.

    A lifespan handler would miss the apps that have no lifespan, such as Django's, and those that
    use Semel with no middleware.
    """

    @wraps(shutdown)
    async def shut_down_and_close(server: Any, *args: Any, **kwargs: Any) -> None:
        try:
            await shutdown(server, *args, **kwargs)
        finally:
            if signal.SIGTERM in getattr(server, "_captured_signals", ()):
                await asyncio.to_thread(close_all)

    shut_down_and_close.closes_semel = True  # type: ignore[attr-defined]
    return shut_down_and_close
