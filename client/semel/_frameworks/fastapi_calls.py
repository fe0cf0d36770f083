"""One request to a FastAPI route that has the `idempotent` decorator."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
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
from semel._frameworks.starlette import App, Message, Receive, RouteSighting, Scope, Send
from semel._middleware.http.guard import HttpGuard, HttpRun, keyless
from semel._middleware.http.response import Response, problem_response
from semel._middleware.http.rules import HttpRules
from semel._middleware.http.transactions import Transaction, streams_error, transaction_for
from semel._middleware.refusals import Refusal
from semel._transport.sync_async import finish
from semel.receipts._database import database_for

_CALL = "semel.route_call"


class RouteCall(AsgiIncoming):
    """Follows the request through the three places where the adapter meets FastAPI.

    `serve` is around the whole route, and records what is sent. `respond` is around dependencies,
    endpoint and serialisation, and commits the receipt. `enter` is just before the endpoint, and
    claims the key.
    """

    _body = b""
    _account: object = None
    _relay: AsgiRelay | None = None
    _transaction: Transaction | None = None
    _session: Any = None

    def __init__(self, guard: HttpGuard, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive)
        self.request = request_of(scope, fastapi.Request(scope))
        self._guard = guard
        self._send = send
        self._covered = guard.rules.covers(self.request)
        self._sighting = RouteSighting()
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
            try:  # Now, because FastAPI keeps no copy of a form.
                self._body = await super().read_body(rules)
            except Refusal as refusal:
                if not self._guard.lets_through(refusal):
                    return await send_response(problem_response(refusal), self._send)
                self._covered = False
        async with self._exits:
            await route(self.notes, self._next_message, self._pass_on)

    async def _next_message(self) -> Message:
        return await (self._relay or self).receive()

    async def _pass_on(self, message: Message) -> None:
        if self._relay is None:
            return await self._send(message)
        self._sighting.sends(message, self.notes)
        await self._relay.send(message)

    async def respond(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        try:
            response = await handler()
            if self._transaction is None:
                return response
            if not hasattr(response, "body"):
                raise streams_error()
            headers = decoded_headers(response.raw_headers)
            own = Response(response.status_code, headers, bytes(response.body))
            rival = await self._transaction.settle(own)
        except BaseException:
            if self._transaction is not None:
                with anyio.CancelScope(shield=True):
                    await self._transaction.undo()
            raise
        return response if rival is None else _fastapi_response(rival)

    async def enter(self, account: object, handle: object | None) -> fastapi.Response | None:
        """Return the answer to send in place of the endpoint's, if there is one."""
        self._account = account
        database = None if handle is None else database_for(handle)
        if database is not None:
            database.check()
        run = await self._guard.admit(self) if self._covered else None
        if isinstance(run, Response):
            return _fastapi_response(run)
        self._follow(run)
        if database is None:
            return None
        self._step = _awaited if database.suspends else _in_a_thread
        self._session = handle
        transaction = transaction_for(database, self.request, self._step, self._guard, run)
        if (answer := await transaction.begin()) is not None:
            return _fastapi_response(answer)
        self._transaction = transaction
        return None

    def _follow(self, run: HttpRun | None) -> None:
        if run is None:
            self._exits.enter_context(keyless(self.notes))
        else:
            self._relay = AsgiRelay(run, self._sighting, self.notes, self.receive, self._send)
            self._exits.push_async_exit(self._relay)

    async def flush(self) -> None:
        """Give an ORM's new rows their ids, before FastAPI serialises them."""
        if (flush := getattr(self._session, "flush", None)) is not None:
            await self._step(_called(flush))

    async def read_body(self, rules: HttpRules) -> bytes:
        return self._body

    async def account(self, guard: HttpGuard) -> object:
        """A dependency such as `current_user` usually gives the user, and not just an id."""
        account = self._account
        # All of a tuple counts, since an id may be unique only within its tenant.
        return account if isinstance(account, tuple) else getattr(account, "id", account)


async def _called(function: Callable[[], Awaitable[None] | None]) -> None:
    if (pending := function()) is not None:
        await pending


def _awaited(step: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
    return step


def _in_a_thread(step: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
    # Not in FastAPI's pool, whose threads may all be waiting for the connection that this frees.
    return anyio.to_thread.run_sync(finish, step, limiter=anyio.CapacityLimiter(1))


def _fastapi_response(answer: Response) -> fastapi.Response:
    response = fastapi.Response(answer.body, answer.status)
    response.raw_headers = encoded_headers(answer.headers)
    return response
