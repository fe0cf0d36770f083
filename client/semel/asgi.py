"""Idempotency-Key middleware for ASGI apps, such as FastAPI and Starlette."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import AsyncExitStack, suppress
from typing import Any, Unpack

from semel import AsyncAttempt, AsyncClient, Result, SemelError
from semel._attempt.reconciled import Reconciled
from semel._middleware.accounts import Account
from semel._middleware.http.request import Request
from semel._middleware.http.response import Headers, Response, problem_response, replay
from semel._middleware.http.rules import Exchange, HttpDoor, HttpOptions, reconciled
from semel._middleware.options import Ending, require_client, resolved
from semel._middleware.refusals import Problem, Refusal, refusal_for

__all__ = ["IdempotencyMiddleware"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Finding = Result | Reconciled

# With these an app could send part of its response where the middleware cannot record it.
_BYPASSES = {"http.response.pathsend", "http.response.zerocopysend", "http.response.trailers"}
_FINGERPRINT_ON_LOOP_BYTES = 16 * 1024


class IdempotencyMiddleware:
    """Runs `app` once for each account and Idempotency-Key, and replays its response.

    `caller` takes the scope and returns the authenticated account's id, or None for a 401. It may
    be async. `on_unknown` or `reconcile` is required. docs/reference/middleware.md lists the
    options.
    """

    def __init__(
        self,
        app: App,
        *,
        client: AsyncClient,
        caller: Callable[[Scope], Account | Awaitable[Account]],
        reconcile: Callable[[Scope, bytes], Finding | Awaitable[Finding]] | None = None,
        **options: Unpack[HttpOptions],
    ) -> None:
        require_client(client, AsyncClient)
        self.app = app
        self._client = client
        self._caller = caller
        self._reconcile = reconcile
        self._door = HttpDoor(reconcile=reconcile, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not self._door.covers(
            scope["method"], _header(scope, b"idempotency-key"), scope
        ):
            return await self.app(scope, receive, send)
        async with AsyncExitStack() as stack:
            try:
                attempt, request = await self._claim(scope, receive, stack)
            except Refusal as refusal:
                return await _answer(problem_response(refusal), send)
            result = attempt.replay
            if result is None and attempt.previous_unknown and self._reconcile:
                found: Finding = await resolved(self._reconcile(scope, request.body))
                if ending := reconciled(found):
                    await ending.record_async(attempt)
                    result = ending.result
            if result is not None:
                return await _answer(replay(result, _header(scope, b"accept-encoding") or ""), send)
            if extensions := scope.get("extensions"):
                scope["extensions"] = {k: v for k, v in extensions.items() if k not in _BYPASSES}
            exchange = Exchange(self._door, request)
            await _Run(attempt, exchange, request.body, receive, send).call(self.app, scope)

    async def _claim(
        self, scope: Scope, receive: Receive, stack: AsyncExitStack
    ) -> tuple[AsyncAttempt, Request]:
        door = self._door
        key = door.key(_header(scope, b"idempotency-key"))
        options = door.claim_options(await resolved(self._caller(scope)))
        door.declared_length(_header(scope, b"content-length"))
        request = Request(
            method=scope["method"],
            path=scope["path"].encode(errors="surrogatepass").decode("latin-1"),
            query=scope.get("query_string", b"").decode("latin-1"),
            content_type=_header(scope, b"content-type") or "",
            body=await _read_body(door, receive),
            host=_header(scope, b"host") or "",
        )
        if len(request.body) <= _FINGERPRINT_ON_LOOP_BYTES:
            fingerprint = request.fingerprint(door.ignore_fields)
        else:
            fingerprint = await asyncio.to_thread(request.fingerprint, door.ignore_fields)
        once = self._client.once(door.operation, key, fingerprint=fingerprint, **options)
        try:
            return await stack.enter_async_context(once), request
        except SemelError as error:
            raise refusal_for(error, once) from None


class _Run:
    """Stands between the app and the server. It hides a disconnect until the response is stored."""

    def __init__(
        self, attempt: AsyncAttempt, exchange: Exchange, body: bytes, receive: Receive, send: Send
    ) -> None:
        self._attempt = attempt
        self._exchange = exchange
        self._body: bytes | None = body
        self._receive = receive
        self._send = send
        self._recorded = asyncio.Event()

    async def call(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self.receive, self.send)
        except BaseException as error:
            await self._record(self._exchange.stopped(error))
            raise
        await self._record(self._exchange.stopped(None))

    async def receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        message = await self._receive()
        if message["type"] == "http.disconnect":
            while not self._recorded.is_set() and (seconds := self._exchange.client_left()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._recorded.wait()
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = list(message.get("headers", ()))
            self._exchange.start(message["status"], _text(message["headers"]))
            await self._record(self._exchange.body(b"", last=False))  # A 204 is whole already.
        elif message["type"] == "http.response.body":
            last = not message.get("more_body", False)
            await self._record(self._exchange.body(message.get("body", b""), last=last))
        try:
            await self._send(message)
        except OSError:
            if not self._exchange.client_left():
                raise
            await asyncio.sleep(0)  # A stream that never waits must not hold the event loop.

    async def _record(self, ending: Ending | None) -> None:
        if ending is not None:
            await ending.record_async(self._attempt)
            self._recorded.set()


def _header(scope: Scope, name: bytes) -> str | None:
    values = [value for other, value in scope["headers"] if other.lower() == name]
    return b",".join(values).decode("latin-1") if values else None


def _text(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


async def _read_body(door: HttpDoor, receive: Receive) -> bytes:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        chunk = message.get("body", b"")
        door.check_size(len(body) + len(chunk))
        body += chunk
        if not message.get("more_body", False):
            return bytes(body)
    raise Refusal(Problem.BODY_UNREADABLE, "The body ended early.")


async def _answer(response: Response, send: Send) -> None:
    headers = [(n.lower().encode("latin-1"), v.encode("latin-1")) for n, v in response.headers]
    with suppress(OSError):  # The client has left, and nothing depends on this answer.
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body})
