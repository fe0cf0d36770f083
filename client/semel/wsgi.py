"""Idempotency-Key middleware for WSGI apps, such as Flask."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from http.client import responses
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from semel import Client, Result
from semel._attempt.reconciled import Reconciled
from semel._middleware.accounts import Account
from semel._middleware.http.blocking import Relay, Run, read_body, rewind
from semel._middleware.http.request import Request
from semel._middleware.http.response import Headers, Response, problem_response, replay
from semel._middleware.http.rules import HttpDoor, HttpOptions, reconciled
from semel._middleware.options import require_client, resolved
from semel._middleware.refusals import Refusal

__all__ = ["IdempotencyMiddleware"]


class IdempotencyMiddleware:
    """Runs `app` once for each account and Idempotency-Key, and replays its response.

    `caller` takes the environ and returns the authenticated account's id, or None for a 401.
    `on_unknown` or `reconcile` is required. docs/reference/middleware.md lists the options.
    """

    def __init__(
        self,
        app: WSGIApplication,
        *,
        client: Client,
        caller: Callable[[WSGIEnvironment], Account | Awaitable[Account]],
        reconcile: Callable[[WSGIEnvironment, bytes], Result | Reconciled] | None = None,
        **options: Unpack[HttpOptions],
    ) -> None:
        require_client(client, Client)
        self.app = app
        self._client = client
        self._caller = caller
        self._reconcile = reconcile
        self._door = HttpDoor(reconcile=reconcile, **options)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        door, reconcile = self._door, self._reconcile
        header = environ.get("HTTP_IDEMPOTENCY_KEY")
        if not door.covers(environ["REQUEST_METHOD"], header, environ):
            return self.app(environ, start_response)
        try:
            key = door.key(header)
            # Read first: `caller` may read the body too, to check its signature.
            request = Request(
                method=environ["REQUEST_METHOD"],
                path=environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", ""),
                query=environ.get("QUERY_STRING", ""),
                content_type=environ.get("CONTENT_TYPE", ""),
                body=read_body(door, environ),
                host=environ.get("HTTP_HOST", ""),
            )
            account: object = self._caller(environ)
            if inspect.isawaitable(account):
                account = asyncio.run(resolved(account))
            run = Run(self._client, door, key, door.claim_options(account), request)
        except Refusal as refusal:
            return _answer(problem_response(refusal), start_response)
        result = run.earlier_result(
            lambda: (
                reconciled(reconcile(environ, rewind(environ, request.body))) if reconcile else None
            )
        )
        if result is not None:
            return _answer(replay(result, environ.get("HTTP_ACCEPT_ENCODING", "")), start_response)
        rewind(environ, request.body)
        try:
            return Relay(self.app(environ, _recording(start_response, run)), run)
        except BaseException as error:
            run.stopped(error)
            raise


def _recording(start_response: StartResponse, run: Run) -> StartResponse:
    def start(status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], None]:
        own_headers = list(headers)  # Outer middleware may add to the list in place.
        write = start_response(status, headers, exc_info)
        run.exchange.start(int(status[:3]), own_headers)

        def record_and_write(chunk: bytes) -> None:
            run.body(chunk, last=False)
            try:
                write(chunk)
            except OSError:
                if not run.exchange.client_left():
                    raise

        return record_and_write

    return start


def _answer(response: Response, start_response: StartResponse) -> list[bytes]:
    phrase = responses.get(response.status, "Unknown")
    start_response(f"{response.status} {phrase}", response.headers)
    return [response.body]
