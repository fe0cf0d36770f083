"""A decorator for FastAPI routes, which runs after their dependencies and validation."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar, Unpack, cast

from fastapi import Depends, Request, params
from fastapi.concurrency import run_in_threadpool

from semel import AsyncClient, Result
from semel._frameworks.fastapi_calls import ProtectedEndpoint, RouteCall
from semel._frameworks.fastapi_endpoints import endpoint_for
from semel._frameworks.fastapi_routes import PROTECTION, routed
from semel._middleware.http.guard import HttpGuard
from semel._middleware.http.rules import HttpOptions, route_rules
from semel._signatures import signature_of
from semel.receipts._database import check_supported

__all__ = ["idempotent"]

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


def idempotent(
    client: AsyncClient,
    operation: str,
    *,
    caller: Callable[..., object] | params.Depends | None = None,
    receipt: str | None = None,
    after: Callable[[Result], object] | None = None,
    reconcile: Callable[[Request, bytes], object] | None = None,
    adopt: Callable[[Request, bytes], object] | None = None,
    **options: Unpack[HttpOptions],
) -> Callable[[Endpoint], Endpoint]:
    """Runs an endpoint once for each account and Idempotency-Key, and replays its response.

    Put it under the route's decorator. `caller` is a dependency that gives the account's id, or an
    object with an `id`. `receipt` names the parameter that holds the database session, whose
    commit then carries a receipt. Without it, give `on_unknown` or `reconcile`. `after` is given
    a successful response once that has committed, at least once.
    docs/how-to/fastapi.md has the steps.
    """
    dependency = caller.dependency if isinstance(caller, params.Depends) else caller
    rules = route_rules(
        operation,
        dependency,
        receipt,
        _awaitable(after),
        _awaitable(reconcile),
        _awaitable(adopt),
        options,
    )
    guard = HttpGuard(client, AsyncClient, rules)
    depends_on_caller = caller if isinstance(caller, params.Depends) else Depends(rules.caller)

    keyword = inspect.Parameter.KEYWORD_ONLY
    account = inspect.Parameter("account", keyword, default=depends_on_caller)

    async def find_call(request: Request, account: object = depends_on_caller) -> RouteCall:
        call = RouteCall.of(request.scope)
        call.knows(account)
        return call

    def decorate(function: Endpoint) -> Endpoint:
        signature = signature_of(function)
        _check(function, signature, receipt)
        guard.declare(function, after)
        endpoint = _awaitable(function)

        async def run(*bound: Any, _semel: RouteCall, **arguments: Any) -> Any:
            if answer := await _semel.enter(arguments[receipt] if receipt else None):
                return answer
            value = await endpoint(*bound, **arguments)
            await _semel.flush()
            return value

        own = inspect.Parameter("_semel", keyword, default=Depends(find_call))
        parameters = sorted([*signature.parameters.values(), own], key=lambda each: each.kind)
        protected = update_wrapper(endpoint_for(function, run), function)
        vars(protected)["__signature__"] = signature.replace(parameters=parameters)
        session = signature.parameters[receipt] if receipt else None
        vars(protected)[PROTECTION] = ProtectedEndpoint(guard, function, account, session)
        return cast(Endpoint, protected)

    return decorate


def _awaitable(function: Any) -> Any:
    """Makes a plain function async by running it in a thread, as FastAPI would."""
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
    if hasattr(function, PROTECTION):
        raise TypeError("this endpoint has @idempotent twice")
    inner = inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError("@idempotent takes no generator: return a StreamingResponse")
    if receipt is not None:
        if receipt not in signature.parameters:
            raise TypeError(f"receipt={receipt!r} names no parameter of {function.__name__}")
        check_supported(signature.parameters[receipt].annotation)
