"""Handles one request to a FastAPI route that has the `idempotent` decorator."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import fastapi

from semel._frameworks.asgi import (
    AsgiIncoming,
    AsgiRelay,
    decoded_headers,
    encoded_headers,
    request_of,
    send_response,
)
from semel._frameworks.fastapi_endpoints import with_dependency
from semel._frameworks.starlette import App, Message, Receive, RouteWatcher, Scope, Send
from semel._middleware.http.guard import HttpGuard, HttpRun, keyless
from semel._middleware.http.response import Response
from semel._middleware.http.retries import RetryLookup, may_be_stopped_retry
from semel._middleware.http.rules import HttpRules
from semel._middleware.http.transactions import RouteTransaction, streams_error, transaction_for
from semel._middleware.refusals import Refusal, log
from semel._transport.sync_async import finish
from semel.receipts._routes import route_handle

_CALL = "semel.route_call"
_UNKNOWN = object()


@dataclass(frozen=True)
class ProtectedEndpoint:
    """A decorated endpoint: its guard, and its parameters for the account and the session."""

    guard: HttpGuard
    function: Callable[..., Any]
    caller: inspect.Parameter
    receipt: inspect.Parameter | None


class RouteCall(AsgiIncoming):
    """Follows the request through the three places where the adapter meets FastAPI.

    `serve` is around the whole route, and records what is sent. `respond` is around dependencies,
    endpoint and serialisation, and commits the receipt. `enter` is just before the endpoint, and
    claims the key.
    """

    _body = b""
    _account: object = _UNKNOWN
    _relay: AsgiRelay | None = None
    _transaction: RouteTransaction | None = None
    _responding = False
    _entered = False
    _replaced = False
    """The route's own answer is being dropped for the key's."""

    def __init__(
        self, protection: ProtectedEndpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        super().__init__(scope, receive)
        self.request = request_of(scope, fastapi.Request(scope))
        self._protection = protection
        self._guard = guard = protection.guard
        self._send = send
        self._covered = guard.rules.covers(self.request)
        self._watcher = RouteWatcher()
        self._exits = AsyncExitStack()
        scope[_CALL] = self

    @staticmethod
    def of(scope: Scope) -> "RouteCall":
        if _CALL not in scope:
            raise RuntimeError(
                "this route cannot see semel.fastapi.idempotent: put it directly under the "
                "route's own decorator"
            )
        call: RouteCall = scope[_CALL]
        return call

    async def serve(self, route: App) -> None:
        rules = self._guard.rules
        if self._covered and rules.looks_for_key(self.request):
            try:  # Read it now, because FastAPI keeps no copy of a form.
                self._body = await super().read_body(rules)
            except Refusal as refusal:
                if not self._guard.lets_through(refusal):
                    answer = rules.refusal_response(self.request, refusal)
                    return await send_response(answer, self._send)
                self._covered = False
        async with self._exits:
            await route(self.notes, self._next_message, self._pass_on)

    async def _next_message(self) -> Message:
        return await (self._relay or self).receive()

    async def _pass_on(self, message: Message) -> None:
        if self._relay is not None:
            self._watcher.sends(message, self.notes)
            return await self._relay.send(message)
        starts = not self._entered and message["type"] == "http.response.start"
        if starts and (answer := await self._answer_if_retry(message["status"])):
            self._replaced = True
            await send_response(answer, self._send)
        elif not self._replaced:
            await self._send(message)

    async def _answer_if_retry(self, status: int) -> Response | None:
        """Returns the key's answer if a dependency or validation has stopped a retry."""
        rules, protection = self._guard.rules, self._protection
        keyed = rules.key or self.request.header(rules.key_header.lower()) is not None
        if not (keyed and self._covered and may_be_stopped_retry(rules, status)):
            return None
        retry = RetryLookup(self._guard, self)

        async def know(account: object) -> None:
            self.knows(account)

        async def answer(handle: object) -> Response | None:
            return await retry.answer(route_handle(handle), _in_a_thread)

        solve = partial(with_dependency, protection.function, self.notes, self._body)
        if self._account is _UNKNOWN:
            with suppress(Exception):  # The request has no account.
                await solve(protection.caller, know)
        try:
            if self._account is _UNKNOWN or not await retry.is_known():
                return None
            if retry.can_find_out and protection.receipt is not None:
                return await solve(protection.receipt, answer)
            return await retry.answer(None, _in_a_thread)
        except Exception:
            log.exception("could not tell whether a refused request is a retry")
            return None

    def knows(self, account: object) -> None:
        """Notes the account that the `caller` dependency gave."""
        self._account = account

    async def respond(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        self._responding = True
        try:
            response = await handler()
            if self._transaction is None:
                return response
            if not hasattr(response, "body"):
                raise streams_error()
            headers = decoded_headers(response.raw_headers)
            own = Response(response.status_code, headers, bytes(response.body))
            rival = await self._transaction.settle(own)
        except BaseException as error:
            if self._transaction is None:
                raise
            with anyio.CancelScope(shield=True):
                rival = await self._transaction.abort()
            if rival is None or not isinstance(error, Exception):
                raise
        return response if rival is None else _fastapi_response(rival)

    async def enter(self, session: object | None) -> fastapi.Response | None:
        """Claim the key. Return the answer to send in place of the endpoint's, if there is one."""
        if not self._responding:
            raise RuntimeError("this route's class does not call APIRoute.get_route_handler")
        self._entered = True
        handle = None if self._protection.receipt is None else route_handle(session)
        run = await self._guard.admit(self) if self._covered else None
        if isinstance(run, Response):
            return _fastapi_response(run)
        self._follow(run)
        if handle is None:
            return None
        transaction = transaction_for(handle, _in_a_thread, self._guard, self.request, run)
        if (answer := await transaction.begin()) is not None:
            return _fastapi_response(answer)
        self._transaction = transaction
        return None

    def _follow(self, run: HttpRun | None) -> None:
        if run is None:
            self._exits.enter_context(keyless(self.notes))
        else:
            self._relay = AsgiRelay(run, self._watcher, self.notes, self.receive, self._send)
            self._exits.push_async_exit(self._relay)

    async def flush(self) -> None:
        """Give an ORM's new rows their ids, before FastAPI serialises them."""
        if self._transaction is not None:
            await self._transaction.flush()

    async def read_body(self, rules: HttpRules) -> bytes:
        return self._body

    async def account(self, guard: HttpGuard) -> object:
        """The account's id. A dependency such as `current_user` usually gives the whole user."""
        account = self._account
        # All of a tuple counts, since an id may be unique only within its tenant.
        return account if isinstance(account, tuple) else getattr(account, "id", account)


def _in_a_thread(step: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
    # Not in FastAPI's pool, whose threads may all be waiting for the connection that this frees.
    return anyio.to_thread.run_sync(finish, step, limiter=anyio.CapacityLimiter(1))


def _fastapi_response(answer: Response) -> fastapi.Response:
    response = fastapi.Response(answer.body, answer.status)
    response.raw_headers = encoded_headers(answer.headers)
    return response
