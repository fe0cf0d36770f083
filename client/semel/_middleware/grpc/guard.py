"""Protects a unary gRPC call, on a blocking server or an aio one."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message

from semel._api.client import AsyncClient, Client
from semel._attempt import labels
from semel._attempt.current import Unprotected
from semel._attempt.lifecycle import Lifecycle
from semel._middleware.endings import stored, unknown
from semel._middleware.grpc.context import Aborted, AsyncHandlerContext, HandlerContext
from semel._middleware.grpc.fingerprints import fingerprints
from semel._middleware.grpc.replies import Reply, refuse, replay, result_of
from semel._middleware.grpc.rules import KEY_METADATA, GrpcRules
from semel._middleware.refusals import Refusal, log
from semel._middleware.sequence import WORK_ON_LOOP_BYTES, BaseGuard
from semel.model import Result


class GrpcGuard(BaseGuard):
    """Claims a gRPC call's key, and replays its reply or runs its handler and records that.

    Both interceptors and the gateway use it.
    """

    def __init__(
        self, client: object, kind: type[Client] | type[AsyncClient], rules: GrpcRules
    ) -> None:
        super().__init__(client, kind, rules)
        self.rules = rules
        self._warned_of: set[str] = set()

    def covers(self, handler: Any, details: Any) -> bool:
        if not handler or not self.rules.covers(details.method):
            return False
        if handler.unary_unary:
            return True
        has_key = any(name == KEY_METADATA for name, _ in details.invocation_metadata or ())
        if has_key and details.method not in self._warned_of:
            self._warned_of.add(details.method)
            log.warning("%s streams, so its idempotency keys protect nothing", details.method)
        return False

    def key(self, request: object, context: Any) -> str | Reply | None:
        """Return the call's key, or its refusal, or None if it passes through."""
        try:
            return self.rules.key(request, context.invocation_metadata() or [])
        except Refusal as refusal:
            return None if self.lets_through(refusal) else refuse(refusal)

    async def answer(
        self, handler: Any, method: str, key: str, request: object, context: Any
    ) -> Reply | None:
        """Return the reply of a call that has a key, or None if it is to run unprotected."""
        serialize = serializer(handler)
        try:
            attempt = await self._begin(method, key, request, context, serialize)
        except Exception as error:
            if self.lets_through(error):
                return None
            if isinstance(error, Refusal):
                return refuse(error)
            raise
        if isinstance(attempt, Result):
            return replay(attempt)
        ending = unknown("the handler was cancelled")
        try:
            reply = await self.run(handler, request, context)
            try:
                ending = self.rules.ending(reply, serialize, may_have_acted=attempt.may_have_acted)
            except Exception as error:
                ending = unknown(f"the reply could not be stored: {type(error).__name__}")
                if not self.lets_through(error):
                    raise
            return reply
        finally:
            attempt.deactivate()
            await self.record(attempt, ending)

    async def _begin(
        self, method: str, key: str, request: object, context: Any, serialize: Callable[..., bytes]
    ) -> Result | Lifecycle:
        rules = self.rules
        scope = await self.scope(key, method, lambda: self.call(rules.caller, context))
        metadata = context.invocation_metadata() or []
        heavy = (
            self.driver.suspends
            and isinstance(request, Message)
            and len(request.SerializePartialToString()) > WORK_ON_LOOP_BYTES
        )
        compared = rules.compare_headers, rules.ignore_fields, self.types()
        return await self.begin(
            scope,
            key,
            await self._compute(heavy, fingerprints, method, request, key, metadata, *compared),
            lambda: (method, request),
            lambda found: stored(result_of(Reply(found), serialize), failed=False, message="found"),
            {labels.RPC: labels.fitted(method), **labels.of_headers(dict(metadata).get)},
        )

    def types(self) -> DescriptorPool | None:
        """The pool that describes the types in a request's `Any` fields.

        None is the default pool.
        """
        return None

    async def run(self, handler: Any, request: object, context: Any) -> Reply:
        """Run a handler, and keep its answer back. An aio server also accepts plain functions."""
        behavior = handler.unary_unary
        is_async = self.driver.suspends and inspect.iscoroutinefunction(behavior)
        kind = AsyncHandlerContext if is_async else HandlerContext
        held = kind(context, self.rules.timings.grace)
        try:
            if is_async:
                return held.reply(await behavior(request, held))
            if self.driver.suspends:
                return held.reply(await asyncio.to_thread(behavior, request, held))
            return held.reply(behavior(request, held))
        except Aborted:
            return held.reply(None)
        except Exception as error:
            reply = held.reply(None)
            reply.error = error
            return reply


def keyless(context: object) -> AbstractContextManager[object]:
    """Lets a handler call `semel.current()` for a call that has no key."""
    return nullcontext() if isinstance(context, HandlerContext) else Unprotected()


def serializer(handler: Any) -> Callable[[Any], bytes]:
    serialize = handler.response_serializer or _as_bytes
    return lambda response: response if isinstance(response, bytes) else serialize(response)


def _as_bytes(response: Any) -> bytes:
    return bytes(memoryview(response))  # `bytes` alone would accept a number, or run a generator.
