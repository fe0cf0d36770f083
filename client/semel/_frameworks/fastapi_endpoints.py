"""Builds FastAPI endpoints whose parameters are copied from the app's own endpoints."""

import inspect
from collections.abc import Awaitable, Callable
from types import FunctionType
from typing import Any, TypeVar

from fastapi import Response
from fastapi.routing import APIRoute

from semel._frameworks.starlette import Message, Scope
from semel._supported import require

require("fastapi decorator")

T = TypeVar("T")


def endpoint_for(function: Callable[..., Any], run: Callable[..., Awaitable[Any]]) -> Any:
    """An endpoint that calls `run`, and has the globals of `function`.

    FastAPI 0.118 looks in an endpoint's own globals for the annotations that are text.
    """

    async def endpoint(*bound: Any, **arguments: Any) -> Any:
        return await run(*bound, **arguments)  # It must use no global name.

    names = getattr(inspect.unwrap(function), "__globals__", {})
    return FunctionType(endpoint.__code__, names, closure=endpoint.__closure__)


async def with_dependency(
    function: Callable[..., Any],
    scope: Scope,
    body: bytes,
    parameter: inspect.Parameter,
    use: Callable[[Any], Awaitable[T]],
) -> T | None:
    """Has FastAPI fill one parameter of `function` for a request, and gives the value to `use`.

    It raises what a dependency raises, and sends nothing.
    """
    outcome: T | None = None

    async def run(**arguments: Any) -> Response:
        nonlocal outcome
        outcome = await use(arguments[parameter.name])
        return Response()

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def discard(message: Message) -> None:
        pass

    endpoint = endpoint_for(function, run)
    endpoint.__signature__ = inspect.Signature([parameter])
    path = "/" + "/".join(f"{{{name}}}" for name in scope.get("path_params", ()))
    route = APIRoute(path, endpoint, dependency_overrides_provider=scope.get("app"))
    # The app's exception handlers have seen this request's error already.
    await route.app({**scope, "starlette.exception_handlers": ({}, {})}, receive, discard)
    return outcome
