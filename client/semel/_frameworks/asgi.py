"""Adapts ASGI's requests and responses to `HttpGuard`."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from typing import Self

from semel._attempt.current import Activity
from semel._frameworks.starlette import Message, Receive, RouteWatcher, Scope, Send
from semel._middleware.http.guard import HttpGuard, HttpRun
from semel._middleware.http.request import Request, latin1
from semel._middleware.http.response import Headers, Response
from semel._middleware.http.rules import HttpRules
from semel._middleware.refusals import Problem, Refusal

VERDICT = "semel.verdict"
"""The key in `http.response.start` for the gateway's verdict on that response, or None.

An app that sets it has nothing left to commit.
"""
ENDS_BY_CLOSING = "semel.ends_by_closing"
"""The key in `http.response.start` by which the gateway sets `HttpRun.ends_by_closing`."""
# ASGI extensions with which an app could send part of its response past the middleware, unrecorded.
_BYPASSES = {"http.response.pathsend", "http.response.zerocopysend", "http.response.trailers"}


def request_of(scope: Scope, native: object) -> Request:
    joined: dict[bytes, bytes] = {}

    def headers() -> dict[bytes, bytes]:
        if not joined:  # Not sooner: a GET is never asked for one.
            for sent, value in scope["headers"]:
                earlier = joined.get(sent := sent.lower())
                joined[sent] = value if earlier is None else earlier + b"," + value
        return joined

    def header(name: str) -> str | None:
        found = (joined or headers()).get(name.encode())
        return None if found is None else found.decode("latin-1")

    def header_names(prefix: str) -> list[str]:
        start = prefix.encode()
        return [name.decode("latin-1") for name in headers() if name.startswith(start)]

    path, query = latin1(scope["path"]), scope.get("query_string", b"").decode("latin-1")
    varies = bool(scope.get("path_params"))
    return Request(scope["method"], path, query, header, header_names, native, path_varies=varies)


class AsgiIncoming:
    """An ASGI request, for `HttpGuard.admit`. Its `receive` is the one to give the app."""

    error: Exception | None = None
    """What the server's `receive` raised."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.notes = scope
        self.request = request_of(scope, scope)
        self._receive = receive
        self._unread: deque[Message] = deque()

    async def read_body(self, rules: HttpRules) -> bytes:
        rules.declared_length(self.request.header("content-length"))
        collected, more = bytearray(), True
        try:
            while more and len(collected) <= rules.max_body:
                message = await self._receive()
                if message["type"] != "http.request":
                    self._unread.append(message)
                    raise Refusal(Problem.BODY_UNREADABLE, "The body ended early.")
                collected += message.get("body", b"")
                more = message.get("more_body", False)
        except Exception as error:
            self.error = None if isinstance(error, Refusal) else error
            raise
        finally:
            body = bytes(collected)
            self._unread.appendleft({"type": "http.request", "body": body, "more_body": more})
        rules.check_size(len(body))
        return body

    def rewind(self) -> None:
        """Does nothing: callbacks get the scope, so they cannot use up the body."""

    async def account(self, guard: HttpGuard) -> object:
        return await guard.call(guard.rules.caller, self.notes)

    async def receive(self) -> Message:
        return self._unread.popleft() if self._unread else await self._receive()


def encoded_headers(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def decoded_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


async def send_response(response: Response, send: Send) -> None:
    headers = encoded_headers(response.headers)
    with suppress(OSError):  # The client has left, and nothing depends on this answer.
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body})


class _HiddenAttempt(Activity):
    """Hides an attempt from the server for the length of a `with` block.

    uvicorn resumes a connection from within `send` and `receive`, and its next requests inherit
    that context. Behind a proxy they are other users', and a background task may keep the attempt
    active for long.
    """

    def __init__(self, attempt: Activity) -> None:
        self.outer = attempt.outer

    def __enter__(self) -> None:
        self.activate()
        self.active = False  # So `running` goes on to `outer`.

    def __exit__(self, *exception: object) -> None:
        self.deactivate()


class AsgiRelay:
    """Relays ASGI messages between the app and the server, and records the response.

    Its `async with` block is one run of the app.

    It hides a disconnect until the response is whole, and stores the response before the client
    has its end. If the app may still commit after it has responded, the response is stored only
    once the app has returned, and its end waits a moment for that.
    """

    _is_proxied = False
    _held: deque[Message] | None = None
    _timer: asyncio.TimerHandle | None = None
    _releasing: "asyncio.Task[None] | None" = None

    def __init__(
        self, run: HttpRun, watcher: RouteWatcher, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if extensions := scope.get("extensions"):
            scope["extensions"] = {k: v for k, v in extensions.items() if k not in _BYPASSES}
        self._run = run
        self._watcher = watcher
        self._receive = receive
        self._send = send
        self._answered = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
        try:
            await self._run.close(error or self._watcher.error)
        finally:
            self._answered.set()
            await (self._releasing or self._release())

    async def receive(self) -> Message:
        with _HiddenAttempt(self._run.attempt):
            message = await self._receive()
        if message["type"] == "http.disconnect":
            while not self._answered.is_set() and (seconds := self._run.grace.client_left()):
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._answered.wait()
        return message

    async def send(self, message: Message) -> None:
        if self._run.ended:
            self._answered.set()
        if not self._answered.is_set() and self._completes(message):
            await self._store_or_hold()
            self._answered.set()
        if self._held is not None:
            self._held.append(message)
        else:
            await self._pass_on(message)

    def _completes(self, message: Message) -> bool:
        """Shows a message to the run, and returns whether the response is now whole."""
        run = self._run
        if message["type"] == "http.response.body":
            return run.add(message.get("body", b""), last=not message.get("more_body", False))
        if message["type"] != "http.response.start":
            return False
        status = message["status"]
        message["headers"] = headers = list(message.get("headers", ()))
        run.start(status, decoded_headers(headers))
        self._is_proxied = VERDICT in message
        run.declared = message.pop(VERDICT, None)
        run.ends_by_closing = ENDS_BY_CLOSING in message
        run.handler_ran = status not in self._watcher.refusals
        return run.add(b"")  # A 204 is whole already.

    async def _store_or_hold(self) -> None:
        """Records the response, or holds its end back for a moment if the app may yet commit."""
        run = self._run
        ending = run.ending(self._watcher.error)
        if ending.finishes and not self._is_proxied and self._watcher.may_commit_later:
            self._held = deque()
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(run.timings.last_word, self._stop_holding)
        else:
            await run.record(ending)

    def _stop_holding(self) -> None:
        self._releasing = asyncio.create_task(self._release())

    async def _release(self) -> None:
        while self._held:
            await self._pass_on(self._held.popleft())
        self._held = None

    async def _pass_on(self, message: Message) -> None:
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        try:
            with _HiddenAttempt(self._run.attempt) if is_last else nullcontext():
                await self._send(message)
        except OSError:
            if not (self._run.whole or self._run.grace.client_left()):
                raise
            await asyncio.sleep(0)  # A stream that never waits must not hold the event loop.
