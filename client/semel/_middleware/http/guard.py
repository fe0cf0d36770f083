"""Protects an HTTP request, whichever framework received it."""

import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from semel._api.client import AsyncClient, Client
from semel._attempt import labels
from semel._attempt.current import Unprotected
from semel._attempt.declared import Declared, declare, name_of
from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.observing import count
from semel._middleware.endings import Verdict, unknown
from semel._middleware.grace import Grace
from semel._middleware.http import json_rpc
from semel._middleware.http.keys import checked_key
from semel._middleware.http.replays import is_rewritten, replay
from semel._middleware.http.request import Request
from semel._middleware.http.response import Response, ResponseBuffer
from semel._middleware.http.rules import HttpRules, ending_of_found
from semel._middleware.refusals import Refusal, log
from semel._middleware.sequence import WORK_ON_LOOP_BYTES, BaseGuard, RunAsync
from semel.model import Result

ATTEMPT = "semel.attempt"
"""The key under which a protected request's scope or environ holds its attempt."""
_SECONDS_BETWEEN_WARNINGS = 60


def keyless(notes: MutableMapping[str, Any]) -> AbstractContextManager[object]:
    """Lets a handler call `semel.current()` for a request that has no key."""
    # An outer middleware may have found a key elsewhere, and its attempt must stay in view.
    return nullcontext() if ATTEMPT in notes else Unprotected()


def _labels_of(request: Request) -> dict[str, str]:
    """A request's own labels. The query is left out, since it may hold credentials."""
    path = request.path
    if not path.isascii():
        path = path.encode("latin-1", "replace").decode(errors="replace")
    own = labels.of_headers(request.header)
    own[labels.METHOD], own[labels.PATH] = labels.fitted(request.method), labels.fitted(path)
    return own


class Incoming(Protocol):
    """One request, as a framework hands it to `HttpGuard.admit`."""

    request: Request
    notes: MutableMapping[str, Any]
    """The ASGI scope or WSGI environ, where Semel keeps what it notes about the request."""

    async def read_body(self, rules: HttpRules) -> bytes:
        """Read the body, or refuse one over `max_body`. What is read is kept for the app."""

    def rewind(self) -> None:
        """Let the next reader have the whole body."""

    async def account(self, guard: "HttpGuard") -> object:
        """Return the request's account, from the user's `caller`."""


class HttpGuard(BaseGuard):
    """Claims an HTTP request's key, and decides whether to replay, refuse or run the app.

    Every HTTP middleware and framework adapter uses it.
    """

    _next_warning_at = 0.0

    def __init__(
        self,
        client: object,
        kind: type[Client] | type[AsyncClient],
        rules: HttpRules,
        run_async: RunAsync | None = None,
    ) -> None:
        super().__init__(client, kind, rules, run_async)
        self.rules = rules

    def declare(self, route: object, after: Callable[[Result], object] | None) -> None:
        """Lets a reconciler in this process run the route's `after=`."""
        name = name_of(route)
        self.rules.attempt_options.belong_to(name)
        self._declared = declare(Declared(self._client, self.rules.operation, name, None, after))

    async def admit(self, incoming: Incoming) -> "Response | HttpRun | None":
        """Return a replay or a refusal to send, or the app's run, or None if there is no key."""
        try:
            return await self._admit(incoming)
        except Exception as error:
            if self.lets_through(error):
                return None
            if not isinstance(error, Refusal):
                raise
            return self.rules.refusal_response(incoming.request, error)
        finally:
            incoming.rewind()

    async def _admit(self, incoming: Incoming) -> "Response | HttpRun | None":
        rules, request = self.rules, incoming.request
        key = None
        if rules.key is None and (key := rules.header_key(request)) is None:
            return None
        # Before `caller`, which may read the body too, to check its signature.
        body = await incoming.read_body(rules)
        encoded = bool(request.header("content-encoding"))
        heavy = encoded or len(body) > WORK_ON_LOOP_BYTES
        content = await self._compute(True, rules.content, request, body) if encoded else body

        def arguments() -> tuple[object, bytes]:
            incoming.rewind()
            return request.native, body

        if rules.key_fields is not None:
            key = await self._compute(heavy, rules.key_fields.read, request, content or body)
        elif callable(rules.key):
            key = checked_key(await self.call(rules.key, request.native, content or body))
            incoming.rewind()
        if key is None:
            rules.no_key(request)
            self._note_missing_field()
            return None
        scope = await self.scope(key, request.native, lambda: incoming.account(self))
        key = rules.record_key(request, key)
        if content:
            request.json_rpc_id = json_rpc.request_id(request.header("content-type") or "", content)
        fingerprints = await self._compute(heavy, rules.fingerprints, request, body, content)
        own = _labels_of(request)
        begun = await self.begin(scope, key, fingerprints, arguments, ending_of_found, own)
        if isinstance(begun, Result):
            return await self.replay(begun, request)
        incoming.notes[ATTEMPT] = begun
        return HttpRun(self, begun, scope)

    def _note_missing_field(self) -> None:
        """Count and warn of a request that lacks its key's field.

        A mistyped pointer would otherwise leave a route unprotected in silence.
        """
        rules = self.rules
        if rules.key_fields is None:
            return
        names = " and ".join(rules.key_fields.names)
        count(rules.attempt_options, "no_key", names)
        if (now := time.monotonic()) >= self._next_warning_at:
            self._next_warning_at = now + _SECONDS_BETWEEN_WARNINGS
            # Formatted here, because the gateway's log leaves out a message's arguments.
            warning = f"a request to {rules.operation} runs unprotected: its key needs {names}"
            log.warning(warning)

    def replay(self, result: Result, request: Request) -> Awaitable[Response]:
        return self._compute(is_rewritten(result, request), replay, result, request)


class HttpRun:
    """One run of the app for a claimed key, which collects the response and records its ending.

    The framework's adapter calls `start`, `add` and then `close`.
    """

    whole = False
    """The response is complete as far as the client can tell."""
    handler_ran = True
    """False only if the framework shows that it refused the request by itself."""
    declared: Verdict | None = None
    """The app's own verdict on this response, which outranks `classify`."""
    ends_by_closing = False
    """The response has neither a length nor chunks, so its sender's death looks like its end."""
    doubt: str | None = None
    """Why the response must not be stored, whatever it says."""
    recorded_by: Callable[[Ending], Coroutine[Any, Any, None]] | None = None
    """Takes the place of `record`, for a route whose receipt must get the response first."""
    _judged: Ending | None = None

    def __init__(self, guard: HttpGuard, attempt: Lifecycle, scope: str) -> None:
        self.attempt = attempt
        self.account_scope = scope
        self.timings = guard.rules.timings
        self.grace = Grace(self.timings.grace)
        self._guard = guard
        self._buffer: ResponseBuffer | None = None

    @property
    def ended(self) -> bool:
        return self.attempt.ended

    def start(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self._buffer = ResponseBuffer(status, headers)
        self.whole = False
        self._judged = None
        self.attempt.answered()

    def add(self, chunk: bytes, *, last: bool = False) -> bool:
        """Take a chunk. True means that the response is whole, so end the run before sending it."""
        if not (self.whole or self.ended or self._buffer is None):
            # An app that was told of the disconnect may end its stream early and cleanly.
            self.whole = self._buffer.add(chunk) or (last and not self.grace.over)
        return self.whole

    def ending(self, error: BaseException | None = None) -> Ending:
        """Return the ending for the response, or for the app's exception if it raised one."""
        buffer = self._buffer
        if error is None:
            if self._judged is None:
                result = buffer.result(self.ends_by_closing) if buffer and self.whole else None
                if result is None:
                    return unknown("the response was not whole")
                self._judged = self._judge(result, buffer, f"HTTP {result.code}")
            ending = self.attempt.against_writes(self._judged)
            return unknown(self.doubt) if ending.finishes and self.doubt else ending
        message = f"the app raised {type(error).__name__}"
        if buffer is None and isinstance(error, Exception):
            # Flask and Django turn this into a 500 before the middleware sees it.
            try:
                return self._judge(Result(code=500, omitted=True), None, message)
            except Exception as broken:
                error.add_note(f"classify(500) also failed: {broken!r}")
        return unknown(message)

    def _judge(self, result: Result, buffer: ResponseBuffer | None, message: str) -> Ending:
        try:
            return self._guard.rules.ending(
                result,
                buffer.headers if buffer else [],
                message=message,
                declared=self.declared,
                handler_ran=self.handler_ran,
                may_have_acted=self.attempt.may_have_acted,
            )
        except Exception as error:
            if self._guard.lets_through(error):
                return unknown("classify failed")
            raise

    def record(self, ending: Ending) -> Coroutine[Any, Any, None]:
        if self.recorded_by is not None and not self.ended:
            return self.recorded_by(ending)
        return self._guard.record(self.attempt, ending)

    async def close(self, error: BaseException | None = None) -> None:
        """End the run when the app is done: record `ending`, unless one is recorded already."""
        self.attempt.deactivate()
        try:
            if not self.ended:
                await self.record(self.ending(error))
        finally:
            if not self.ended:
                await self.record(unknown("the response could not be judged"))
