"""`Client` and `AsyncClient`, the entry points for blocking and async code."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast

from semel._api import decorator, operations
from semel._api.batch import AsyncBatch, Batch
from semel._api.consumer import Consumer, ConsumerOptions, Delivery
from semel._api.decorator import DecoratorOptions, Protected
from semel._api.once import OnceOptions, prepare
from semel._api.reconciling.loop import AsyncReconciler, Reconciler, ReconcilerOptions
from semel._attempt.block import AsyncAttempt, Attempt
from semel._attempt.doubt import Doubt
from semel._transport.call import Call
from semel._transport.session import BaseClient, Session
from semel._transport.sync_async import BLOCKING, SUSPENDING, finish
from semel._values.keys import Key

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M")
Function = TypeVar("Function", bound=Callable[..., Any])
AsyncFunction = TypeVar("AsyncFunction", bound=Callable[..., Awaitable[Any]])


def _check_name(operation: object) -> None:
    if not isinstance(operation, str):
        raise TypeError('name the operation, as in @client.idempotent("charge", key=...)')


def _blocking(
    build: Callable[Concatenate[Session, P], Call[T]],
) -> Callable[Concatenate[BaseClient, P], T]:
    """Turns a function that builds a call into a method that sends it and blocks for the result."""

    @wraps(build)
    def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        session = self._session()
        call = build(session, *args, **kwargs)
        try:
            session.transport.run(call)
        finally:
            call.stop_waiting()
        return call.result()

    return method


def _suspending(
    build: Callable[Concatenate[Session, P], Call[T]],
) -> Callable[Concatenate[BaseClient, P], Coroutine[Any, Any, T]]:
    """Turns a function that builds a call into a method that sends it and awaits the result."""

    @wraps(build)
    async def method(self: BaseClient, /, *args: P.args, **kwargs: P.kwargs) -> T:
        session = self._session()
        call = build(session, *args, **kwargs)
        try:
            await session.transport.run_async(call)
        finally:
            call.stop_waiting()
        return call.result()

    return method


class Client(BaseClient):
    """A client for blocking code. Share one between threads, and make it before or after fork."""

    claim = _blocking(operations.claim)
    complete = _blocking(operations.complete)
    fail = _blocking(operations.fail)
    lookup = _blocking(operations.lookup)
    renew = _blocking(operations.renew)

    def idempotent(
        self, operation: str, **options: Unpack[DecoratorOptions]
    ) -> Callable[[Function], Function]:
        """Makes a function run once per key, and return the first result to every retry.

        `key=` picks the key from the call's arguments, and `scope=` the account that it belongs
        to. One of `on_unknown=`, `receipt=` and `reconcile=` must say what happens when an attempt
        may have acted.
        """
        _check_name(operation)

        def decorate(function: Function) -> Function:
            call = Protected(self, BLOCKING, operation, function, **options).call

            @wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return finish(call(args, kwargs))

            return cast(Function, wrapper)

        return decorate

    def once(self, operation: str | None, key: Key, **options: Unpack[OnceOptions]) -> Attempt:
        """Protects a `with` block. Do the work only if the attempt's `replay` is None.

        With `operation=None`, `scope` is sent as it is.
        """
        return Attempt(*prepare(self, BLOCKING, operation, key, **options))

    def consume(
        self,
        operation: str,
        messages: Iterable[M],
        handler: Callable[[M], object],
        **options: Unpack[ConsumerOptions],
    ) -> list[Delivery[M]]:
        """Claims all the messages at once, and runs `handler` on each new one, in order."""
        decorator.check_function(BLOCKING, handler)
        run = Consumer(self, BLOCKING, operation, handler, **options)
        return finish(run.consume(messages))

    def reconciler(
        self, operation: str, find: Callable[[Doubt], Any], **options: Unpack[ReconcilerOptions]
    ) -> Reconciler:
        """Settles the operation's keys in doubt by asking `find`. It needs the reconciler role.

        `find` returns the result that the key's callers should get, or `semel.NOTHING_HAPPENED`.
        Raising means that it is not known yet. Call `run` or `run_once` on what this returns.
        """
        return Reconciler(self, operation, find, **options)

    def batch(self) -> Batch:
        """Collects low-level operations to send together."""
        return Batch(self._session())

    def close(self) -> None:
        """Waits up to `record_timeout` for unrecorded results, then closes the connections."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """A client for asyncio. One can serve any number of event loops, before and after fork."""

    claim = _suspending(operations.claim)
    complete = _suspending(operations.complete)
    fail = _suspending(operations.fail)
    lookup = _suspending(operations.lookup)
    renew = _suspending(operations.renew)

    def idempotent(
        self, operation: str, **options: Unpack[DecoratorOptions]
    ) -> Callable[[AsyncFunction], AsyncFunction]:
        """`Client.idempotent` for an `async def`."""
        _check_name(operation)

        def decorate(function: AsyncFunction) -> AsyncFunction:
            call = Protected(self, SUSPENDING, operation, function, **options).call

            @wraps(function)
            async def wrapper(*args: Any, **kwargs: Any) -> Any:
                return await call(args, kwargs)

            return cast(AsyncFunction, wrapper)

        return decorate

    def once(self, operation: str | None, key: Key, **options: Unpack[OnceOptions]) -> AsyncAttempt:
        """`Client.once` for an `async with` block."""
        return AsyncAttempt(*prepare(self, SUSPENDING, operation, key, **options))

    async def consume(
        self,
        operation: str,
        messages: Iterable[M],
        handler: Callable[[M], Awaitable[object]],
        **options: Unpack[ConsumerOptions],
    ) -> list[Delivery[M]]:
        """`Client.consume` for an async handler."""
        decorator.refuse_generator(handler)
        run = Consumer(self, SUSPENDING, operation, handler, **options)
        return await run.consume(messages)

    def reconciler(
        self, operation: str, find: Callable[[Doubt], Any], **options: Unpack[ReconcilerOptions]
    ) -> AsyncReconciler:
        """`Client.reconciler`, whose `run` and `run_once` are awaited."""
        return AsyncReconciler(self, operation, find, **options)

    def batch(self) -> AsyncBatch:
        """Collects low-level operations to send together."""
        return AsyncBatch(self._session())

    async def close(self) -> None:
        """Waits up to `record_timeout` for unrecorded results, then closes the connections."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
