"""A decorator for FastAPI routes, which runs after their dependencies and validation."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, Unpack, cast

from fastapi import Depends, Request, params
from fastapi.concurrency import run_in_threadpool

from semel import AsyncClient
from semel._frameworks.fastapi_calls import RouteCall
from semel._frameworks.fastapi_routes import GUARD, routed
from semel._middleware.http.guard import HttpGuard
from semel._middleware.http.rules import HttpOptions, route_rules

__all__ = ["idempotent"]

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def idempotent(
    client: AsyncClient,
    operation: str,
    *,
    caller: Callable[..., object] | params.Depends | None = None,
    receipt: str | None = None,
    reconcile: Callable[[Request, bytes], object] | None = None,
    adopt: Callable[[Request, bytes], object] | None = None,
    **options: Unpack[HttpOptions],
) -> Callable[[Endpoint], Endpoint]:
    """Runs an endpoint once for each account and Idempotency-Key, and replays its response.

    Put it under the route's decorator. `caller` is a dependency that gives the account's id, or an
    object with an `id`. `receipt` names the parameter that holds the database session, which then
    commits together with the response. Without it, give `on_unknown` or `reconcile`.
    docs/how-to/fastapi.md has the steps.
    """
    dependency = caller.dependency if isinstance(caller, params.Depends) else caller
    rules = route_rules(
        operation, dependency, receipt, _awaitable(reconcile), _awaitable(adopt), options
    )
    guard = HttpGuard(client, AsyncClient, rules)
    depends_on_caller = caller if isinstance(caller, params.Depends) else Depends(rules.caller)

    async def find_call(request: Request, account: object = depends_on_caller) -> object:
        return RouteCall.of(request.scope), account

    def decorate(function: Endpoint) -> Endpoint:
        signature = inspect.signature(function)
        _check(function, signature, receipt)
        endpoint = _awaitable(function)

        @wraps(function)
        async def protected(*bound: Any, _semel: tuple[RouteCall, object], **arguments: Any) -> Any:
            call, account = _semel
            if answer := await call.enter(account, arguments[receipt] if receipt else None):
                return answer
            value = await endpoint(*bound, **arguments)
            await call.flush()
            return value

        keyword = inspect.Parameter.KEYWORD_ONLY
        own = inspect.Parameter("_semel", keyword, default=Depends(find_call))
        parameters = sorted([*signature.parameters.values(), own], key=lambda each: each.kind)
        vars(protected)["__signature__"] = signature.replace(parameters=parameters)
        vars(protected)[GUARD] = guard
        return cast(Endpoint, protected)

    return decorate


def _awaitable(function: Any) -> Any:
    """A plain function runs in a thread, as FastAPI would run it."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        return function

    async def call(*arguments: object, **keywords: object) -> Any:
        value = await run_in_threadpool(partial(function, *arguments, **keywords))
        return await value if inspect.isawaitable(value) else value

    return call


def _check(function: Callable[..., Any], signature: inspect.Signature, receipt: str | None) -> None:
    if function in routed:
        raise TypeError(
            "put @idempotent under the route's decorator: above it, it protects nothing"
        )
    if hasattr(function, GUARD):
        raise TypeError("this endpoint has @idempotent twice")
    inner = inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError("@idempotent takes no generator: return a StreamingResponse")
    if receipt is not None and receipt not in signature.parameters:
        raise TypeError(f"receipt={receipt!r} names no parameter of {function.__name__}")
