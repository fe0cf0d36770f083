"""Attaches the adapter to each FastAPI route whose endpoint has the `idempotent` decorator.

A decorator cannot reach the route that is made after it, so importing this module wraps
`APIRoute.get_route_handler`, which every route calls as it is made. Other routes are not changed.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from fastapi import Request
from fastapi.routing import APIRoute

from semel._frameworks.fastapi_calls import ProtectedEndpoint, RouteCall
from semel._frameworks.starlette import Receive, Scope, Send
from semel._middleware.http.rules import HttpRules
from semel._middleware.refusals import Problem
from semel.limits import KEY_CHARACTERS

PROTECTION = "_semel_protection"
"""The attribute that holds an endpoint's `ProtectedEndpoint`.

Other decorators copy it with `wraps`.
"""

routed: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
"""The endpoints that already have a route, without the decorator."""

_PROBLEM = {
    "type": "object",
    "required": ["type", "title", "status", "detail", "error"],
    "properties": {
        "type": {"type": "string"},
        "title": {"type": "string"},
        "status": {"type": "integer"},
        "detail": {"type": "string"},
        "error": {
            "type": "object",
            "properties": {name: {"type": "string"} for name in ("type", "code", "message")},
        },
    },
}
_DESCRIPTIONS = {
    "409": f"{Problem.IN_PROGRESS.value}, or has an unknown outcome",
    "422": "The request is not valid, or its key was used for a different request or has expired",
}
_get_route_handler = APIRoute.get_route_handler


@wraps(_get_route_handler)
def _get_protected_handler(route: APIRoute) -> Any:
    handler = _get_route_handler(route)
    protection: ProtectedEndpoint | None = getattr(route.endpoint, PROTECTION, None)
    if protection is None:
        with suppress(TypeError):
            routed.add(route.endpoint)
        return handler
    if "handle" not in vars(route):
        vars(route)["handle"] = partial(_serve, protection, route.handle)
        _document(route, protection.guard.rules)

    async def respond(request: Request) -> Any:
        return await RouteCall.of(request.scope).respond(partial(handler, request))

    return respond


async def _serve(
    protection: ProtectedEndpoint, handle: Any, scope: Scope, receive: Receive, send: Send
) -> None:
    await RouteCall(protection, scope, receive, send).serve(handle)


def _document(route: APIRoute, rules: HttpRules) -> None:
    """Adds the key's header and Semel's 409 and 422 responses to the route's OpenAPI schema."""
    extra = route.openapi_extra = dict(route.openapi_extra or {})
    responses = extra["responses"] = dict(extra.get("responses", {}))
    own = {str(status) for status in route.responses}
    for status, description in _DESCRIPTIONS.items():
        answer: dict[str, Any] = {"content": {"application/problem+json": {"schema": _PROBLEM}}}
        if status not in own:
            answer["description"] = description
        responses.setdefault(status, answer)
    parameters = extra.get("parameters", [])
    names = [each.alias for each in route.dependant.header_params]
    names += [each.get("name", "") for each in parameters]
    if rules.key is None and rules.key_header.lower() not in map(str.lower, names):
        header = {
            "name": rules.key_header,
            "in": "header",
            "required": rules.required,
            "description": "Send the same value with every retry, and the request runs once.",
            "schema": {"type": "string", "minLength": 1, "maxLength": KEY_CHARACTERS},
        }
        extra["parameters"] = [*parameters, header]


APIRoute.get_route_handler = _get_protected_handler  # type: ignore[method-assign, assignment]
