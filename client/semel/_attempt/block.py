"""The context managers that `once` returns: `Attempt` and `AsyncAttempt`."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from semel._attempt.current import Work
from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._transport import wire
from semel._transport.sync_async import finish
from semel.errors import AlreadyFinishedError
from semel.model import FailureKind, Result


class _Block(Work):
    """The logic of both context managers: claims the key on entry, and ends the attempt on exit."""

    def __init__(self, lifecycle: Lifecycle, adopt: Callable[[], Any] | None) -> None:
        super().__init__(lifecycle)
        self._lifecycle = lifecycle
        self._adopt = adopt
        self._entered = False
        self._succeeded = False
        self._replay_read = False
        self._previous_unknown_read = False

    @property
    def replay(self) -> Result | None:
        """The first result, if the operation had already finished. Then do no work."""
        self._replay_read = True
        return self._lifecycle.replay

    @property
    def previous_unknown(self) -> bool:
        """An earlier attempt may have acted. Under "reconcile", find out before you act."""
        self._previous_unknown_read = True
        return self._lifecycle.previous_unknown

    @property
    def ended(self) -> bool:
        """Whether `complete` or `fail` has been called."""
        return self._lifecycle.ended

    async def _enter(self) -> None:
        if self._entered:
            raise RuntimeError("an attempt can be entered only once: call once() again")
        self._entered = True
        lifecycle = self._lifecycle
        await lifecycle.claim()
        if lifecycle.replay is None:
            lifecycle.activate()
            lifecycle.view = self
            if self._adopt is not None:
                await self._ask_old_system()

    async def _ask_old_system(self) -> None:
        """Calls `adopt=`. A result that it finds is stored, and becomes the replay."""
        lifecycle = self._lifecycle
        try:
            found = await lifecycle.find_earlier(self._adopt, None)
            if found is NOTHING_HAPPENED:
                return
            wire.result_message(wire.within_limits(found))  # Raises if it cannot be stored.
        except BaseException as error:
            await self._exit(error)
            raise
        lifecycle.deactivate()
        await lifecycle.end(Ending.of(found))
        lifecycle.replay = found

    async def _exit(self, error: BaseException | None) -> None:
        lifecycle = self._lifecycle
        lifecycle.deactivate()
        if lifecycle.granted and not lifecycle.ended:
            if self._succeeded:  # `complete` was given a result that cannot be sent.
                await lifecycle.succeed(Result(omitted=True), None)
            elif error is None:
                await lifecycle.succeed(Result(), None)
            else:
                await lifecycle.raised(error)
        if error is None and lifecycle.protected:
            self._refuse_if_unchecked()

    def _refuse_if_unchecked(self) -> None:
        """Raises if the block has ended without reading what says whether it may act."""
        lifecycle = self._lifecycle
        if not self._replay_read:
            raise RuntimeError(
                "this block never read attempt.replay, so every retry runs its work again: "
                "do the work only `if attempt.replay is None`"
            )
        must_find_out = lifecycle.previous_unknown and lifecycle.options.on_unknown == "reconcile"
        if must_find_out and lifecycle.replay is None and not self._previous_unknown_read:
            raise RuntimeError(
                "an earlier attempt may have acted, and this block never read "
                "attempt.previous_unknown, so its work may have run twice: "
                "find out what happened `if attempt.previous_unknown`"
            )

    def _check_open(self) -> None:
        if not self._lifecycle.granted:
            raise RuntimeError("this attempt does not own its key: check attempt.replay first")
        if self.ended:
            raise AlreadyFinishedError(f"the attempt at {self._lifecycle.name} has already ended")

    async def _complete(self, result: Result) -> None:
        self._check_open()
        self._succeeded = True
        await self._lifecycle.succeed(wire.within_limits(result), result)

    async def _fail(self, kind: FailureKind, result: Result | None, message: str) -> None:
        self._check_open()
        wire.failure_kind_value(kind)
        await self._lifecycle.end(Ending(kind, result, message))


class Attempt(_Block):
    """The context manager from `Client.once`.

    Entering it claims the key, and leaving it ends the attempt.
    """

    def __enter__(self) -> Self:
        finish(self._enter())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        finish(self._exit(error))

    def complete(self, result: Result) -> None:
        """Stores the result now. One that is too large is stored as omitted."""
        finish(self._complete(result))

    def fail(self, kind: FailureKind, result: Result | None = None, message: str = "") -> None:
        """Ends the attempt now, without success. `result` is for "final" only."""
        finish(self._fail(kind, result, message))


class AsyncAttempt(_Block):
    """The async context manager from `AsyncClient.once`.

    Cancellation never stops an ending that is being sent.
    """

    async def __aenter__(self) -> Self:
        await self._enter()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._exit(error)

    async def complete(self, result: Result) -> None:
        """Stores the result now. One that is too large is stored as omitted."""
        await self._complete(result)

    async def fail(
        self, kind: FailureKind, result: Result | None = None, message: str = ""
    ) -> None:
        """Ends the attempt now, without success. `result` is for "final" only."""
        await self._fail(kind, result, message)
