"""How long the gateway waits for a silent upstream."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from semel_server.gateway.exchange import Exchange
from semel_server.gateway.problems import GatewayProblem, Refused

T = TypeVar("T")

_STILL_RUNNING = "The request may still take effect. Retry with the same key to get its answer."


class SilenceLimit:
    """Bounds each of one request's waits for the upstream.

    After `timeout` seconds of silence, a request with no key ends. One that runs under a key loses
    only its client, who is told so. It goes on until `deadline` seconds after it was sent, since
    its answer is all that can keep the key out of doubt.
    """

    def __init__(self, exchange: Exchange, timeout: float, deadline: float) -> None:
        self._exchange = exchange
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._ends_at = self._loop.time() + deadline
        self._limit: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, upstream: Awaitable[T]) -> T:
        """Await the upstream within the limits. Raises TimeoutError when the request is to end."""
        late = self._exchange.late
        try:
            async with asyncio.timeout_at(self._ends_at if late else None) as self._limit:
                if not late:
                    self.restart()
                return await upstream
        finally:
            self.pause()
            self._limit = None

    def pause(self) -> None:
        """Stop the timer while it is the client's turn to send."""
        if self._timer is not None:
            self._timer.cancel()

    def restart(self) -> None:
        if self._limit is not None:
            self._timer = self._loop.call_later(self._timeout, self._time_out, self._limit)

    def _time_out(self, limit: asyncio.Timeout) -> None:
        now, self._limit = self._loop.time(), None
        if self._exchange.attempt and now < self._ends_at:
            self._exchange.dismiss_client(Refused(GatewayProblem.UPSTREAM_TIMEOUT, _STILL_RUNNING))
            limit.reschedule(self._ends_at)
        else:
            limit.reschedule(now)
