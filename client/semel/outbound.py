"""gRPC client interceptors that give each unary call a key, and retry it under that key."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from semel._outbound import RETRY_FOR, LogicalCall, OutboundPolicy, SendOutcome
from semel.model import Span

__all__ = ["AsyncIdempotencyClientInterceptor", "IdempotencyClientInterceptor"]

_KEY = "idempotency-key"
_TRANSIENT_CODES = frozenset({grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED})


class _CallDetails(NamedTuple):
    """What a blocking channel's interceptor passes on. gRPC has no public class for it."""

    method: str
    timeout: float | None
    metadata: Any
    credentials: grpc.CallCredentials | None
    wait_for_ready: bool | None
    compression: grpc.Compression | None


class IdempotencyClientInterceptor(grpc.UnaryUnaryClientInterceptor):
    """Gives each unary call an `idempotency-key`, and retries it under that key.

    Use it with `grpc.intercept_channel`, towards a service that honours the key.

    Retries stop `retry_for` seconds after the first failure. `when` takes a method's full name,
    and narrows which calls get a key.
    """

    def __init__(
        self, *, retry_for: Span = RETRY_FOR, when: Callable[[str], bool] | None = None
    ) -> None:
        self._policy = OutboundPolicy(retry_for, when)

    def intercept_unary_unary(
        self, continuation: Callable[[Any, Any], Any], client_call_details: Any, request: Any
    ) -> Any:
        method = client_call_details.method
        if not _covers(self._policy, method):
            return continuation(client_call_details, request)
        given = (getattr(client_call_details, name, None) for name in _CallDetails._fields)
        details = _CallDetails._make(given)
        with _keyed(self._policy, method, details.metadata, request) as (call, metadata):
            details = details._replace(metadata=metadata)
            while True:
                sent = continuation(details, request)
                pause = call.pause_after(_outcome_of(sent.code(), sent.trailing_metadata()))
                if pause is None:
                    return sent
                time.sleep(pause)


class AsyncIdempotencyClientInterceptor(grpc.aio.UnaryUnaryClientInterceptor):
    """`IdempotencyClientInterceptor` for the `interceptors=` of a `grpc.aio` channel."""

    def __init__(
        self, *, retry_for: Span = RETRY_FOR, when: Callable[[str], bool] | None = None
    ) -> None:
        self._policy = OutboundPolicy(retry_for, when)

    async def intercept_unary_unary(
        self, continuation: Callable[[Any, Any], Any], client_call_details: Any, request: Any
    ) -> Any:
        details = client_call_details
        method = details.method.decode() if isinstance(details.method, bytes) else details.method
        if not _covers(self._policy, method):
            return await continuation(details, request)
        with _keyed(self._policy, method, details.metadata, request) as (call, metadata):
            details = details._replace(metadata=grpc.aio.Metadata(*metadata))
            while True:
                sent = await continuation(details, request)
                try:
                    # Shielded, since a cancelled wait would spoil the status for the call itself.
                    code = await asyncio.shield(sent.code())
                except asyncio.CancelledError:
                    sent.cancel()
                    raise
                pause = call.pause_after(_outcome_of(code, await sent.trailing_metadata()))
                if pause is None:
                    return sent
                await asyncio.sleep(pause)


def _covers(policy: OutboundPolicy, method: str) -> bool:
    return not method.startswith("/grpc.") and policy.covers(method)


@contextmanager
def _keyed(
    policy: OutboundPolicy, method: str, metadata: Iterable[Any] | None, request: object
) -> Iterator[tuple[LogicalCall, list[Any]]]:
    """Starts a logical call, and yields it with the metadata that carries its key.

    A `request_id` is the caller's own key, which metadata would override at the callee.
    """
    entries = list(metadata or ())
    given = next((value for name, value in entries if name == _KEY), None)
    if given is None and isinstance(request_id := getattr(request, "request_id", None), str):
        given = request_id or None
    with policy.call(method, lambda: _content(request), given) as call:
        yield call, (entries if given is not None else [*entries, (_KEY, call.key)])


def _content(request: object) -> bytes:
    if isinstance(request, Message):
        return request.SerializeToString(deterministic=True)
    return repr(request).encode()


def _outcome_of(code: grpc.StatusCode, trailers: Iterable[Any] | None) -> SendOutcome:
    named = dict(iter(trailers or ()))
    pushback = named.get("grpc-retry-pushback-ms", "")
    return SendOutcome(
        succeeded=code is grpc.StatusCode.OK,
        transient=code in _TRANSIENT_CODES,
        problem=named.get("idempotency-problem", ""),
        replayed=named.get("idempotent-replayed") == "true",
        retry_after=float(pushback) / 1000 if pushback.isdecimal() else 0.0,
    )
