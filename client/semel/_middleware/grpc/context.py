"""Stand-ins for gRPC's ServicerContext, which a protected handler is given."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn

from grpc import StatusCode
from grpc.aio import AbortError

from semel._middleware.grace import Grace
from semel._middleware.grpc.replies import CODES, Metadata, Reply


class Aborted(AbortError):
    """Unwinds a handler that called `abort`."""


class HandlerContext:
    """Keeps a handler's answer back until it has been recorded, and hides that its client left.

    A handler that knows that nobody listens returns anything at all, often an empty message.
    """

    def __init__(self, context: Any, grace_seconds: float) -> None:
        self._context = context
        self._reply = Reply()
        self._grace = Grace(grace_seconds)
        self._answered = threading.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def reply(self, response: object) -> Reply:
        reply = replace(self._reply, response=response, cut_short=self._grace.over)
        self._answered.set()
        return reply

    def is_active(self) -> bool:
        return bool(self._context.is_active() or self._hidden_for())

    def time_remaining(self) -> float | None:
        seconds: float | None = self._context.time_remaining()
        return self._hidden_for() if seconds == 0 else seconds

    def add_callback(self, callback: Callable[[], object]) -> bool:
        def wait_then_call() -> None:
            while seconds := self._hidden_for():
                self._answered.wait(seconds)
            callback()

        def ended(*_: object) -> None:
            if self._answered.is_set():
                callback()
            else:
                threading.Thread(target=wait_then_call, daemon=True).start()

        if not hasattr(self._context, "add_callback"):  # An aio server has another name for it.
            self._context.add_done_callback(ended)
        elif not self._context.add_callback(ended):
            ended()
        return True

    def _hidden_for(self) -> float:
        return 0 if self._answered.is_set() else self._grace.client_left()

    def code(self) -> StatusCode:
        return self._reply.code

    def details(self) -> str:
        return self._reply.details

    def trailing_metadata(self) -> Metadata:
        return self._reply.trailing

    def set_code(self, code: StatusCode | int) -> None:
        self._reply.code = code if isinstance(code, StatusCode) else CODES[code]

    def set_details(self, details: str | bytes) -> None:
        self._reply.details = details.decode() if isinstance(details, bytes) else details

    def set_trailing_metadata(self, metadata: Iterable[Any] | None) -> None:
        self._reply.trailing = [(name, value) for name, value in metadata or ()]

    def send_initial_metadata(self, metadata: Iterable[Any] | None) -> Any:
        self._reply.initial = [(name, value) for name, value in metadata or ()]

    def abort(
        self, code: StatusCode, details: str = "", trailing_metadata: Iterable[Any] = ()
    ) -> NoReturn:
        self.set_code(StatusCode.UNKNOWN if code is StatusCode.OK else code)
        self.set_details(details or self._reply.details)
        self.set_trailing_metadata(trailing_metadata or self._reply.trailing)
        raise Aborted

    def abort_with_status(self, status: Any) -> NoReturn:
        self.abort(status.code, status.details, status.trailing_metadata)


class AsyncHandlerContext(HandlerContext):
    """`HandlerContext` for `async def` handlers, where the first abort settles the call."""

    _aborted: Reply | None = None

    def reply(self, response: object) -> Reply:
        return self._aborted or super().reply(response)

    async def send_initial_metadata(self, metadata: Iterable[Any] | None) -> None:
        super().send_initial_metadata(metadata)

    async def abort(  # type: ignore[override]
        self, code: StatusCode, details: str = "", trailing_metadata: Iterable[Any] = ()
    ) -> NoReturn:
        try:
            super().abort(code, details, trailing_metadata)
        finally:
            self._aborted = self.reply(None)

    async def abort_with_status(self, status: Any) -> NoReturn:  # type: ignore[override]
        await self.abort(status.code, status.details, status.trailing_metadata)
