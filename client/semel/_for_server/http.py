"""The HTTP rules that the gateway and the console share with the middleware. Needs `[http]`."""

from typing import Any

from semel._frameworks.asgi import ENDS_BY_CLOSING, VERDICT, encoded_headers, request_of
from semel._frameworks.starlette import App, Message, Scope
from semel._middleware.accounts import Account, is_jwt
from semel._middleware.http.bodies import member
from semel._middleware.http.classify import classifier
from semel._middleware.http.codings import Undecodable, decode
from semel._middleware.http.keys import document_of
from semel._middleware.http.response import problem_document
from semel._middleware.options import MiddlewareTimings
from semel._middleware.refusals import NoAccount, Problem, Refusal
from semel.asgi import IdempotencyMiddleware

__all__ = [
    "ENDS_BY_CLOSING",
    "VERDICT",
    "Account",
    "Message",
    "MiddlewareTimings",
    "NoAccount",
    "Problem",
    "Refusal",
    "RouteMiddleware",
    "Undecodable",
    "classifier",
    "decode",
    "document_of",
    "is_jwt",
    "member",
    "problem_document",
    "request_of",
]


class RouteMiddleware(IdempotencyMiddleware):
    """The middleware of one of the gateway's routes, whose pattern is known."""

    def __init__(self, app: App, path_varies: bool, **options: Any) -> None:
        super().__init__(app, **options)
        self._path_varies = path_varies

    def cors_headers(self, scope: Scope) -> list[tuple[bytes, bytes]]:
        """Return the CORS headers that a refusal of this request has."""
        return encoded_headers(self._guard.rules.cors_headers(request_of(scope, scope)))
