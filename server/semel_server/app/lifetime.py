"""The start-up and shutdown that the server, the gateway and the console share."""

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from typing import Self


class Lifetime(ABC):
    """The base of a service that runs inside `async with`. A failed start undoes its steps."""

    _cleanup: AsyncExitStack

    @abstractmethod
    async def _start(self) -> None:
        """Start the service, and push onto `_cleanup` whatever undoes each step."""

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            self._cleanup = cleanup
            await self._start()
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._cleanup.aclose()
