"""Starting and stopping, as the server, the gateway and the console all do it."""

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from typing import Self


class Lifetime(ABC):
    """Runs inside `async with`. A start that fails undoes the steps that it has taken."""

    _cleanup: AsyncExitStack

    @abstractmethod
    async def _start(self) -> None:
        """Push onto `_cleanup` whatever undoes each step."""

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            self._cleanup = cleanup
            await self._start()
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._cleanup.aclose()
