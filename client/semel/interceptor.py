"""Server interceptors that run your own unary gRPC methods once for each idempotency key."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

import grpc

from semel import AsyncClient, Client
from semel._middleware.accounts import Account
from semel._middleware.grace import outlast_disconnect
from semel._middleware.grpc.guard import GrpcGuard, keyless, serializer
from semel._middleware.grpc.replies import Reply
from semel._middleware.grpc.rules import GrpcOptions, GrpcRules
from semel._middleware.options import require_operation
from semel._transport.sync_async import finish

__all__ = ["AsyncIdempotencyInterceptor", "IdempotencyInterceptor"]


class IdempotencyInterceptor(grpc.ServerInterceptor):
    """Runs each unary method of a `grpc.server` once for each key, and replays its reply.

    The key is the `idempotency-key` metadata or the `request_id` field.

    `operation` names the service. `caller` takes the ServicerContext and returns the
    authenticated account's id, or None for UNAUTHENTICATED. `on_unknown` or `reconcile` is
    required. docs/reference/middleware.md lists the options.
    """

    def __init__(
        self,
        *,
        client: Client,
        operation: str | None = None,
        caller: Callable[[grpc.ServicerContext], Account],
        reconcile: Callable[[str, Any], object] | None = None,
        adopt: Callable[[str, Any], object] | None = None,
        **options: Unpack[GrpcOptions],
    ) -> None:
        name = require_operation(operation, "grpc")
        rules = GrpcRules(
            operation=name, caller=caller, reconcile=reconcile, adopt=adopt, **options
        )
        self._guard = GrpcGuard(client, Client, rules)

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        guard, method = self._guard, handler_call_details.method
        handler = continuation(handler_call_details)
        if not guard.covers(handler, handler_call_details):
            return handler

        def guarded(request: object, context: Any) -> object:
            reply = guard.key(request, context)
            if isinstance(reply, str):
                reply = finish(guard.answer(handler, method, reply, request, context))
            if reply is None:
                with keyless(context):
                    return handler.unary_unary(request, context)
            if reply.initial:
                context.send_initial_metadata(tuple(reply.initial))
            if _set_status(reply, context):
                context.abort(reply.code, reply.details)
            return reply.response

        return _handler(guarded, handler)


class AsyncIdempotencyInterceptor(grpc.aio.ServerInterceptor):
    """`IdempotencyInterceptor` for `grpc.aio.server`.

    `caller`, `reconcile` and `adopt` may be async.
    """

    def __init__(
        self,
        *,
        client: AsyncClient,
        operation: str | None = None,
        caller: Callable[[grpc.aio.ServicerContext[Any, Any]], Account | Awaitable[Account]],
        reconcile: Callable[[str, Any], object] | None = None,
        adopt: Callable[[str, Any], object] | None = None,
        **options: Unpack[GrpcOptions],
    ) -> None:
        name = require_operation(operation, "grpc")
        rules = GrpcRules(
            operation=name, caller=caller, reconcile=reconcile, adopt=adopt, **options
        )
        self._guard = GrpcGuard(client, AsyncClient, rules)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        guard, method = self._guard, handler_call_details.method
        handler = await continuation(handler_call_details)
        if not guard.covers(handler, handler_call_details):
            return handler

        async def guarded(request: object, context: Any) -> object:
            reply = guard.key(request, context)
            if isinstance(reply, str):
                # grpc.aio cancels a handler at its deadline or when its client leaves.
                run = asyncio.ensure_future(guard.answer(handler, method, reply, request, context))
                reply = await outlast_disconnect(run, guard.rules.timings.grace)
            if reply is None:
                with keyless(context):
                    if inspect.iscoroutinefunction(handler.unary_unary):
                        return await handler.unary_unary(request, context)
                    reply = await guard.run(handler, request, context)
            if reply.initial:
                await context.send_initial_metadata(tuple(reply.initial))
            if _set_status(reply, context):
                await context.abort(reply.code, reply.details)
            return reply.response

        return _handler(guarded, handler)


def _set_status(reply: Reply, context: Any) -> bool:
    """Pass on the trailers, and what a handler raised. True means that the call must abort."""
    if reply.trailing:
        context.set_trailing_metadata((*(context.trailing_metadata() or ()), *reply.trailing))
    failed = reply.code is not grpc.StatusCode.OK
    if reply.error is not None:
        if failed:
            context.set_code(reply.code)
            context.set_details(reply.details)
        raise reply.error
    return failed


def _handler(behavior: Any, original: Any) -> Any:
    return grpc.unary_unary_rpc_method_handler(
        behavior, original.request_deserializer, serializer(original)
    )
