"""A real server on a thread of the current process, for tests."""

import asyncio
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, Self, TypeVar

from semel_server.app.server import Server
from semel_server.config import Config
from semel_server.core.timings import Timings
from semel_server.stores.base import Store

T = TypeVar("T")


class BackgroundServer:
    """Runs a server on its own thread and event loop, for the length of a `with` block."""

    def __init__(
        self,
        config: Config,
        stores: Mapping[str, Store] | None = None,
        timings: Timings | None = None,
    ) -> None:
        self.server = Server(config, timings or Timings(), stores)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="semel", daemon=True)

    @property
    def address(self) -> str:
        return self.server.address

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the server's event loop."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self.call(self.server.__aenter__())
        except BaseException:
            self._stop_loop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.call(self.server.__aexit__())
        finally:
            self._stop_loop()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
