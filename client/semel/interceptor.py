"""Server interceptors that run your own unary gRPC methods once for each idempotency key."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Unpack

import grpc

from semel import AsyncClient, Client, SemelError
from semel._middleware.accounts import Account
from semel._middleware.grpc.context import Aborted, AsyncContext, Context
from semel._middleware.grpc.rules import GrpcDoor, GrpcOptions, Reply, refuse, replay
from semel._middleware.options import finding, outlast_disconnect, require_client, resolved
from semel._middleware.refusals import Refusal, refusal_for

__all__ = ["AsyncIdempotencyInterceptor", "IdempotencyInterceptor"]


class IdempotencyInterceptor(grpc.ServerInterceptor):
    """For `grpc.server`. The key is the `idempotency-key` metadata or the `request_id` field.

    `caller` takes the ServicerContext and returns the authenticated account's id, or None for
    UNAUTHENTICATED. `on_unknown` or `reconcile` is required. docs/reference/middleware.md lists
    the options.
    """

    def __init__(
        self,
        *,
        client: Client,
        caller: Callable[[grpc.ServicerContext], Account],
        reconcile: Callable[[str, Any], object] | None = None,
        **options: Unpack[GrpcOptions],
    ) -> None:
        require_client(client, Client)
        self._client = client
        self._caller = caller
        self._reconcile = reconcile
        self._door = GrpcDoor(reconcile=reconcile, **options)

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, method = continuation(handler_call_details), handler_call_details.method
        if not (handler and handler.unary_unary and self._door.covers(method)):
            return handler

        def guarded(request: object, context: Any) -> object:
            try:
                key = self._door.key(request, context.invocation_metadata())
                if key is None:
                    return handler.unary_unary(request, context)
                reply = self._run(handler, method, key, request, context)
            except Refusal as refusal:
                reply = refuse(refusal)
            if reply.initial:
                context.send_initial_metadata(tuple(reply.initial))
            _set_trailers(reply, context)
            if reply.code is not grpc.StatusCode.OK:
                context.abort(reply.code, reply.details)
            return reply.response

        return _handler(guarded, handler)

    def _run(self, handler: Any, method: str, key: str, request: object, context: Any) -> Reply:
        door = self._door
        options = door.claim_options(self._caller(context))
        fingerprint = door.fingerprint(method, request, key)
        once = self._client.once(door.operation, key, fingerprint=fingerprint, **options)
        with ExitStack() as stack:
            try:
                attempt = stack.enter_context(once)
            except SemelError as error:
                raise refusal_for(error, once) from None
            if attempt.replay is not None:
                return replay(attempt.replay)
            held, response = Context(context), None
            if attempt.previous_unknown and self._reconcile:
                response = finding(self._reconcile(method, request))
            if response is None:
                try:
                    response = handler.unary_unary(request, held)
                except Aborted:
                    pass
                except Exception:
                    _keep_status(held.reply(None), context)
                    raise
            reply = held.reply(response)
            door.ending(reply, _serializer(handler)).record(attempt)
        return reply


class AsyncIdempotencyInterceptor(grpc.aio.ServerInterceptor):
    """The same for `grpc.aio.server`. `caller` and `reconcile` may be async."""

    def __init__(
        self,
        *,
        client: AsyncClient,
        caller: Callable[[grpc.aio.ServicerContext[Any, Any]], Account | Awaitable[Account]],
        reconcile: Callable[[str, Any], object] | None = None,
        **options: Unpack[GrpcOptions],
    ) -> None:
        require_client(client, AsyncClient)
        self._client = client
        self._caller = caller
        self._reconcile = reconcile
        self._door = GrpcDoor(reconcile=reconcile, **options)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if not (handler and handler.unary_unary and self._door.covers(method)):
            return handler

        async def guarded(request: object, context: Any) -> object:
            try:
                key = self._door.key(request, context.invocation_metadata())
                if key is not None:
                    # grpc.aio cancels a handler at its deadline or when its client leaves.
                    run = asyncio.ensure_future(self._run(handler, method, key, request, context))
                    reply = await outlast_disconnect(run)
                elif inspect.iscoroutinefunction(handler.unary_unary):
                    return await handler.unary_unary(request, context)
                else:
                    reply = await _call(handler, request, context)
            except Refusal as refusal:
                reply = refuse(refusal)
            if reply.initial:
                await context.send_initial_metadata(tuple(reply.initial))
            _set_trailers(reply, context)
            if reply.code is not grpc.StatusCode.OK:
                await context.abort(reply.code, reply.details)
            return reply.response

        return _handler(guarded, handler)

    async def _run(
        self, handler: Any, method: str, key: str, request: object, context: Any
    ) -> Reply:
        door = self._door
        options = door.claim_options(await resolved(self._caller(context)))
        fingerprint = door.fingerprint(method, request, key)
        once = self._client.once(door.operation, key, fingerprint=fingerprint, **options)
        async with AsyncExitStack() as stack:
            try:
                attempt = await stack.enter_async_context(once)
            except SemelError as error:
                raise refusal_for(error, once) from None
            if attempt.replay is not None:
                return replay(attempt.replay)
            found = None
            if attempt.previous_unknown and self._reconcile:
                found = finding(await resolved(self._reconcile(method, request)))
            reply = await _call(handler, request, context) if found is None else Reply(found)
            await door.ending(reply, _serializer(handler)).record_async(attempt)
        return reply


async def _call(handler: Any, request: object, context: Any) -> Reply:
    """Run a handler of an aio server, which also accepts plain functions."""
    is_async = inspect.iscoroutinefunction(handler.unary_unary)
    held = AsyncContext(context) if is_async else Context(context)
    try:
        if is_async:
            return held.reply(await handler.unary_unary(request, held))
        return held.reply(await asyncio.to_thread(handler.unary_unary, request, held))
    except Aborted:
        return held.reply(None)
    except Exception:
        _keep_status(held.reply(None), context)
        raise


def _set_trailers(reply: Reply, context: Any) -> None:
    if reply.trailing:
        context.set_trailing_metadata((*(context.trailing_metadata() or ()), *reply.trailing))


def _keep_status(reply: Reply, context: Any) -> None:
    """Pass on what a handler set before it raised."""
    _set_trailers(reply, context)
    if reply.code is not grpc.StatusCode.OK:
        context.set_code(reply.code)
        context.set_details(reply.details)


def _serializer(handler: Any) -> Callable[[Any], bytes]:
    serialize = handler.response_serializer or bytes
    return lambda response: response if isinstance(response, bytes) else serialize(response)


def _handler(behavior: Any, original: Any) -> Any:
    return grpc.unary_unary_rpc_method_handler(
        behavior, original.request_deserializer, _serializer(original)
    )
